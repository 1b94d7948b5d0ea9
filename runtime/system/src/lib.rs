//! What PowerInfer asks of the operating system, beyond what the standard library does alike on Linux and on Windows.
//!
//! No other crate tells the two apart. Each has a folder here with the same files and the same names in them. Linux's
//! say what a name means, and Windows's only what differs.

mod mapping;
#[cfg(test)]
mod tests;

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
use linux as os;
#[cfg(windows)]
mod windows;
#[cfg(windows)]
use windows as os;
#[cfg(not(any(target_os = "linux", windows)))]
compile_error!("PowerInfer runs on Linux and on Windows");

pub use mapping::{MappedFile, Stamp};
pub use os::access::{create_file, create_nameless, give_name, is_private, make_private_folder};
pub use os::again::{
    Channel, channel_to_parent, exit_now, is_in_the_executable, is_privileged, scratch_file, start_again,
};
pub use os::disk::{
    are_on_one_disk, forget_pages, free_bytes, is_in_use, link, lock, open_direct, read_exact_at, rename, reserve,
    start_writing, status_of, try_lock, write_all_at,
};
pub use os::hardware::{anonymous, has_wddm, largest_cache_bytes, link_gbps, page_bytes, physical_cores};
pub use os::names::{
    CUDA_LIBRARY, HOME_VARIABLE, LIBRARY_FOLDERS, LLVM_REMEDY, NVML_LIBRARY, VULKAN_LIBRARY, cache_folder,
    is_file_name, path_from_bytes, shell_word, with_plain_paths,
};
pub use os::process::{Signals, limit_unacknowledged, prepare_process, processor_time, stall};

/// A read of a file from [`open_direct`] starts, in the file and in memory, at a multiple of this, and is as long as one.
pub const DIRECT_BYTES: usize = 4096;

/// Who may read a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readers {
    /// Whoever the umask, or the folder's access list, allows.
    Anyone,
    /// For a file that holds the user's text.
    Owner,
}

/// A lock only tells other processes that a file is in use. It keeps nobody from reading or writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    Shared,
    Exclusive,
}

/// What the system tells of a file's contents without reading them.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub len_bytes: u64,
    /// In seconds since 1970 and nanoseconds, like the next.
    pub modified: (i64, i64),
    /// Copying programs set the other time back, and not this one.
    pub changed: (i64, i64),
    pub links: u64,
}

/// How much host memory this process may use. The planner and the engine both go by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// What the process could have if nothing else ran.
    pub total_bytes: u64,
    /// What it can allocate now without swapping. Cached files count as free.
    pub available_bytes: u64,
}
