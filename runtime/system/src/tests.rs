//! What has to hold on both systems.

use std::fs::{self, File, TryLockError};
use std::io::Write;

use super::*;

#[test]
fn a_lock_shuts_out_other_locks_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("locked");
    let is_refused = |kind| matches!(try_lock(&File::open(&path).unwrap(), kind), Err(TryLockError::WouldBlock));
    let mut file = create_file(&path, Readers::Anyone, None).unwrap();
    try_lock(&file, Lock::Shared).unwrap();
    file.write_all(b"text").unwrap();
    assert_eq!([Lock::Shared, Lock::Exclusive].map(is_refused), [false, true]);
    drop(file);
    let file = File::open(&path).unwrap();
    lock(&file).unwrap();
    assert!(is_refused(Lock::Shared) && fs::read(&path).unwrap() == b"text");
}

#[test]
fn what_is_private_stays_so_when_it_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let [inner, old, new] = ["é a/inner", "old", "new"].map(|name| folder.path().join(name));
    make_private_folder(&inner).and_then(|()| make_private_folder(&inner)).unwrap();
    create_file(&old, Readers::Owner, None).and_then(|_| create_file(&new, Readers::Anyone, Some(&old))).unwrap();
    assert!([&inner, &old, &new].iter().all(|path| is_private(path).unwrap()));
    assert_eq!(create_file(&old, Readers::Owner, None).unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
}

#[test]
fn bytes_are_read_where_they_were_written_and_not_past_the_end() {
    let file = tempfile::tempfile().unwrap();
    reserve(&file, 100).and_then(|()| write_all_at(&file, b"abc", 97)).unwrap();
    let mut bytes = [1; 4];
    read_exact_at(&file, &mut bytes, 96).unwrap();
    assert_eq!(&bytes, b"\0abc");
    assert_eq!(read_exact_at(&file, &mut bytes, 97).unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
    let modified = std::time::UNIX_EPOCH + std::time::Duration::new(1_000_000_000, 500);
    file.set_modified(modified).unwrap();
    let status = status_of(&file).unwrap();
    assert_eq!((status.len_bytes, status.modified), (100, (1_000_000_000, 500)));
}

#[test]
fn a_write_to_a_mapped_file_is_refused_or_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mapped");
    fs::write(&path, [7; 9000]).unwrap();
    let map = MappedFile::open(&path).unwrap();
    map.release(&map[4096..]);
    match fs::write(&path, "other") {
        Ok(()) => assert!(map.may_have_changed()),
        Err(error) => assert!(is_in_use(&error) && !map.may_have_changed() && map[8999] == 7, "{error}"),
    }
}

#[test]
fn the_machine_has_cores_memory_and_a_disk() {
    assert!((1..=std::thread::available_parallelism().unwrap().get()).contains(&physical_cores()));
    let MemoryLimit { total_bytes, available_bytes } = MemoryLimit::read().unwrap();
    assert!(available_bytes > 0 && available_bytes <= total_bytes);
    let folder = tempfile::tempdir().unwrap();
    assert!(free_bytes(folder.path()).unwrap() > Some(0));
    assert!(are_on_one_disk(folder.path(), folder.path()).unwrap());
}

#[test]
fn whole_blocks_are_read_past_the_cache_from_a_file_that_is_mapped() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), Vec::from_iter((0..3 * DIRECT_BYTES).map(|i| (i / 7) as u8)));
    fs::write(folder.path().join("weights"), &bytes).unwrap();
    let mapped = MappedFile::open(&folder.path().join("weights")).unwrap();
    let (direct, mut out) = (open_direct(mapped.file()).unwrap(), anonymous(2 * DIRECT_BYTES).unwrap());
    read_exact_at(&direct, &mut out, DIRECT_BYTES as u64).unwrap();
    assert!(out[..] == bytes[DIRECT_BYTES..]);
    let past_the_end = read_exact_at(&direct, &mut out, 2 * DIRECT_BYTES as u64);
    assert_eq!(past_the_end.unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
}
