//! Windows enforces locks, and keeps a file that is in use from being changed.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::{AsRawHandle, FromRawHandle};
use std::path::Path;
use std::ptr::null_mut;

use windows_sys::Win32::Foundation::{
    ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION, ERROR_USER_MAPPED_FILE, GENERIC_READ, INVALID_HANDLE_VALUE,
};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_FLAG_BACKUP_SEMANTICS, FILE_FLAG_NO_BUFFERING, FILE_SHARE_DELETE,
    FILE_SHARE_READ, FILE_SHARE_WRITE, FileBasicInfo, GetDiskFreeSpaceExW, GetFileInformationByHandle,
    GetFileInformationByHandleEx, LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx, ReOpenFile,
};
use windows_sys::Win32::System::IO::OVERLAPPED;
use windows_sys::Win32::System::Memory::VirtualUnlock;

use super::{checked, wide};
use crate::{Lock, Status};

/// Times count these from the year 1601.
const TICKS_PER_SECOND: i64 = 10_000_000;
const SECONDS_BEFORE_1970: i64 = 11_644_473_600;
/// Locks are on the one byte at this multiple of 4 GiB, which no file reaches, so they hinder no read or write.
const LOCKED_AT: u32 = 1 << 30;

/// Reads through one handle take turns, so each thread wants its own.
pub fn open_direct(file: &File) -> io::Result<File> {
    let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    // SAFETY: the handle is open, and a new one that is valid has no other owner.
    unsafe {
        match ReOpenFile(file.as_raw_handle(), GENERIC_READ, sharing, FILE_FLAG_NO_BUFFERING) {
            INVALID_HANDLE_VALUE => Err(io::Error::last_os_error()),
            handle => Ok(File::from_raw_handle(handle)),
        }
    }
}

pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_read(&mut bytes[done..], offset + done as u64)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match file.seek_write(&bytes[done..], offset + done as u64)? {
            0 => return Err(ErrorKind::WriteZero.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// A length takes its space at once, and is filled with zeros only up to where a write starts.
pub fn reserve(file: &File, len_bytes: u64) -> io::Result<()> {
    file.set_len(len_bytes)
}

/// The system starts by itself, within a second.
pub fn start_writing(_: &File, _: Range<u64>) {}

/// There is no such advice. Pages that were only read count as free.
pub fn forget_pages(_: &File, _: Range<u64>) {}

fn information(file: &File) -> io::Result<BY_HANDLE_FILE_INFORMATION> {
    let mut information = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the handle is open, and the call only writes its second argument.
    checked(unsafe { GetFileInformationByHandle(file.as_raw_handle(), &mut information) }).map(|()| information)
}

pub fn status_of(file: &File) -> io::Result<Status> {
    let (mut times, information) = (FILE_BASIC_INFO::default(), information(file)?);
    let (place, room) = ((&raw mut times).cast(), size_of::<FILE_BASIC_INFO>() as u32);
    // SAFETY: the handle is open, and the record is the one for this class.
    checked(unsafe { GetFileInformationByHandleEx(file.as_raw_handle(), FileBasicInfo, place, room) })?;
    let time = |ticks: i64| (ticks / TICKS_PER_SECOND - SECONDS_BEFORE_1970, ticks % TICKS_PER_SECOND * 100);
    Ok(Status {
        len_bytes: u64::from(information.nFileSizeHigh) << 32 | u64::from(information.nFileSizeLow),
        modified: time(times.LastWriteTime),
        // FAT has only the one time.
        changed: time(if times.ChangeTime == 0 { times.LastWriteTime } else { times.ChangeTime }),
        links: information.nNumberOfLinks.into(),
    })
}

fn lock_with(file: &File, flags: u32) -> io::Result<()> {
    let mut place = OVERLAPPED::default();
    place.Anonymous.Anonymous.OffsetHigh = LOCKED_AT;
    // SAFETY: the handle is open and synchronous, so the call is done with `place` when it returns.
    checked(unsafe { LockFileEx(file.as_raw_handle(), flags, 0, 1, 0, &mut place) })
}

pub fn try_lock(file: &File, kind: Lock) -> Result<(), TryLockError> {
    let flags = LOCKFILE_FAIL_IMMEDIATELY | if kind == Lock::Shared { 0 } else { LOCKFILE_EXCLUSIVE_LOCK };
    lock_with(file, flags).map_err(|error| match error.raw_os_error() {
        Some(code) if code as u32 == ERROR_LOCK_VIOLATION => TryLockError::WouldBlock,
        _ => TryLockError::Error(error),
    })
}

pub fn lock(file: &File) -> io::Result<()> {
    lock_with(file, LOCKFILE_EXCLUSIVE_LOCK)
}

pub fn is_in_use(error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(|code| matches!(code as u32, ERROR_SHARING_VIOLATION | ERROR_USER_MAPPED_FILE))
}

/// A virus scanner holds a new file for a moment, and a reader the old one, so it keeps trying for about a second.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    for pause_ms in (0..10).map(|attempt| 1 << attempt) {
        match std::fs::rename(from, to) {
            Err(error) if is_in_use(&error) || error.kind() == ErrorKind::PermissionDenied => {
                std::thread::sleep(std::time::Duration::from_millis(pause_ms));
            }
            outcome => return outcome,
        }
    }
    std::fs::rename(from, to)
}

/// Only administrators and developers may make one, so all users are treated alike.
pub fn link(_: &str, _: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

pub fn free_bytes(folder: &Path) -> io::Result<Option<u64>> {
    let (folder, mut free, mut total) = (wide(folder)?, 0, 0);
    // SAFETY: the path ends in NUL, and the call writes only the outputs that it is given.
    checked(unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut free, &mut total, null_mut()) })?;
    Ok((total > 0).then_some(free))
}

pub fn are_on_one_disk(one: &Path, other: &Path) -> io::Result<bool> {
    let disk = |path: &Path| {
        let file = File::options().access_mode(0).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?;
        information(&file).map(|information| information.dwVolumeSerialNumber)
    };
    Ok(disk(one)? == disk(other)?)
}

/// Nobody can write to it meanwhile, unless someone has it open for that already. Then its stamp tells of a change.
pub(crate) fn open_to_map(path: &Path) -> io::Result<File> {
    match File::options().read(true).share_mode(FILE_SHARE_READ | FILE_SHARE_DELETE).open(path) {
        Err(error) if is_in_use(&error) => File::open(path),
        outcome => outcome,
    }
}

pub(crate) fn release(map: &memmap2::Mmap, offset: usize, len_bytes: usize) {
    // SAFETY: for pages that are not locked, this only takes them out of the working set, and then reports a failure.
    unsafe { VirtualUnlock(map[offset..].as_ptr().cast(), len_bytes) };
}
