//! Reads, writes, locks and describes files.

use std::fs::{File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::{Lock, Status};

/// Afterwards, the file's own position is anywhere. So it is for [`write_all_at`].
pub fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// The same file again, for reads that pass the system's cache by. Some file systems refuse that.
pub fn open_direct(file: &File) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECT).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

pub fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Gives an empty file its length, and where the file system can, the disk space for that.
pub fn reserve(file: &File, len_bytes: u64) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    if unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, len_bytes as _) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EOPNOTSUPP) { file.set_len(len_bytes) } else { Err(error) }
}

/// Starts these bytes on their way to the disk, so that a later sync is short.
pub fn start_writing(file: &File, range: Range<u64>) {
    let (start, len_bytes) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the descriptor is open, and the call takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, len_bytes, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Advises the system to drop these bytes from its cache.
pub fn forget_pages(file: &File, range: Range<u64>) {
    let (start, len_bytes) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the descriptor is open, and the call takes no pointer.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), start, len_bytes, libc::POSIX_FADV_DONTNEED) };
}

pub fn status_of(file: &File) -> io::Result<Status> {
    let status = file.metadata()?;
    Ok(Status {
        len_bytes: status.len(),
        modified: (status.mtime(), status.mtime_nsec()),
        changed: (status.ctime(), status.ctime_nsec()),
        links: status.nlink(),
    })
}

/// The lock lasts until the file is closed.
pub fn try_lock(file: &File, kind: Lock) -> Result<(), TryLockError> {
    if kind == Lock::Shared { file.try_lock_shared() } else { file.try_lock() }
}

/// Waits for an exclusive lock.
pub fn lock(file: &File) -> io::Result<()> {
    file.lock()
}

/// Whether a file could not be changed or removed because a process has it open.
pub fn is_in_use(_: &io::Error) -> bool {
    false
}

/// It replaces any file at `to`.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to)
}

/// Makes a symbolic link, where the file system has them. `target` has `/` between its parts.
pub fn link(target: &str, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// Some network file systems report no size at all.
pub fn free_bytes(folder: &Path) -> io::Result<Option<u64>> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok((disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize)))
}

pub fn are_on_one_disk(one: &Path, other: &Path) -> io::Result<bool> {
    Ok(one.metadata()?.dev() == other.metadata()?.dev())
}

pub(crate) fn open_to_map(path: &Path) -> io::Result<File> {
    File::open(path)
}

/// Lets the system drop the pages of a part of a read-only mapping.
pub(crate) fn release(map: &memmap2::Mmap, offset: usize, len_bytes: usize) {
    // SAFETY: the mapping is read-only, so dropping its pages loses nothing. It is only advice, and may fail.
    let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len_bytes) };
}
