//! The folder of compiled artifacts and emitted kernels.
//!
//! ```text
//! artifacts/MODEL-HASH.pinfer   named for a model's content and a plan
//! records/MODEL-HASH.json       what it was compiled from; its time is that of the last use
//! digests/HASH.json             the hash of one of a model's files
//! conversations/                what `--disk-cache` keeps
//! history/chat                  what was typed into `powerinfer run`
//! servers/HASH.address          where a running server listens
//! drafts/                       notes of unfinished files, which may lie anywhere
//! kernels/HASH-LLVM.ptx
//! machine.toml
//! compiling.lock
//! ```
//!
//! The folder may also hold the user's own files, so only those with such names are listed or removed.

mod artifacts;
#[cfg(feature = "compiler")]
mod digest;
mod entry;
pub mod names;
mod record;
mod servers;

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use artifact::Draft;
pub use artifacts::{Wanted, hold};
pub use entry::trades;
pub use record::{Label, Record};

use crate::text_file::tidy;

const MAX_KERNEL_BYTES: u64 = 256 << 20;
/// The digits of a hash in a file's name.
const HASH_DIGITS: usize = 32;

pub struct Cache(PathBuf);

impl Cache {
    /// `POWERINFER_CACHE`, or else `powerinfer` in the user's cache folder.
    pub fn find() -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).and_then(tidy).map(PathBuf::from);
        let caches = || variable("XDG_CACHE_HOME").or_else(system::cache_folder);
        let root = variable("POWERINFER_CACHE").or_else(|| Some(caches()?.join("powerinfer")));
        root.map(Self).context("there is no home folder to keep compiled models in; set POWERINFER_CACHE")
    }

    pub fn kernels(&self) -> PathBuf {
        self.0.join("kernels")
    }

    pub fn conversations(&self) -> PathBuf {
        self.0.join("conversations")
    }

    /// The file for what is typed into a chat, if a folder can be made for it that only its owner can read.
    pub fn history(&self) -> Option<PathBuf> {
        let folder = self.0.join("history");
        system::make_private_folder(&folder)
            .and_then(|()| system::is_private(&folder))
            .ok()?
            .then(|| folder.join("chat"))
    }

    /// The target file that `powerinfer doctor`, or else the first `up`, last wrote.
    pub fn measurement(&self) -> PathBuf {
        self.0.join("machine.toml")
    }

    /// This machine, as far as the cache knows it.
    #[cfg(feature = "compiler")]
    pub fn machine() -> compiler::Machine {
        compiler::Machine { measurement: Self::find().ok().map(|cache| cache.measurement()), headroom_bytes: None }
    }

    /// The default options, with the cache's folders if there is a cache.
    #[cfg(feature = "compiler")]
    pub fn options() -> compiler::Options {
        let cache = Self::find().ok();
        compiler::Options {
            kernel_cache: cache.as_ref().map(Self::kernels),
            draft_notes: cache.as_ref().map(Self::draft_notes),
            ..Default::default()
        }
    }

    fn artifacts(&self) -> PathBuf {
        self.0.join("artifacts")
    }

    fn draft_notes(&self) -> PathBuf {
        self.0.join("drafts")
    }

    /// The folder of artifacts, made if need be.
    pub fn make_folder(&self) -> Result<PathBuf> {
        let folder = self.artifacts();
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make {folder:?}; set POWERINFER_CACHE to a writable folder"))?;
        Ok(folder)
    }

    pub fn kernel_files(&self) -> Vec<PathBuf> {
        let is_ours = |stem: &str| match stem.split_once('-') {
            Some((kernel, llvm)) => is_hash(kernel, HASH_DIGITS) && is_hash(llvm, 16),
            None => is_hash(stem, HASH_DIGITS),
        };
        files(&self.kernels(), "ptx", is_ours)
    }

    /// Files that are being written, or that a killed process left, wherever they are.
    pub fn unfinished_files(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = entries(&self.draft_notes()).iter().filter_map(|note| Draft::noted_in(note)).collect();
        paths.extend(entries(&self.artifacts()).into_iter().filter(|path| Draft::is_name(path)));
        let mut paths: Vec<_> = paths.iter().filter(|path| is_plain_file(path)).flat_map(fs::canonicalize).collect();
        paths.sort();
        paths.dedup();
        paths
    }

    /// Removes what killed processes left, and the oldest kernels that are over the limit. What cannot be removed now
    /// stays listed, so that is no failure.
    pub fn tidy(&self) {
        self.unfinished_files().iter().for_each(|path| drop(remove_unless_held(path)));
        let is_spent =
            |note: &PathBuf| Draft::noted_in(note).is_some_and(|draft| matches!(draft.try_exists(), Ok(false)));
        entries(&self.draft_notes()).into_iter().filter(is_spent).for_each(|note| drop(fs::remove_file(note)));
        self.remove_spent_records();
        #[cfg(feature = "compiler")]
        self.remove_spent_digests();

        let mut kernels = self.kernel_files();
        kernels.sort_by_cached_key(|path| {
            path.metadata().and_then(|file| Ok(file.accessed()?.max(file.modified()?))).ok()
        });
        let mut total_bytes = 0;
        for path in kernels.iter().rev() {
            total_bytes += len_bytes(path);
            if total_bytes > MAX_KERNEL_BYTES {
                drop(fs::remove_file(path));
            }
        }
    }
}

/// Returns whether the file is gone. A process that uses one holds a shared lock on it.
pub fn remove_unless_held(path: &Path) -> Result<bool> {
    let remove = || {
        // NFS gives this lock only to a writer.
        let file = File::options().write(true).open(path);
        let file = file.or_else(|error| if system::is_in_use(&error) { Err(error) } else { File::open(path) })?;
        // Where there are no locks it goes, and a process that has it open keeps its bytes.
        if matches!(system::try_lock(&file, system::Lock::Exclusive), Err(TryLockError::WouldBlock)) {
            return io::Result::Ok(false);
        }
        fs::remove_file(path).map(|()| true)
    };
    match remove() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(error) if system::is_in_use(&error) => Ok(false),
        outcome => outcome.with_context(|| format!("cannot remove {path:?}")),
    }
}

/// Writes a small file, and any folders that it needs. A reader sees the old contents or the new, never a part.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // A cache may be shared between users, so it gets the usual readers.
    let mut draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    draft.write_all(contents).and_then(|()| draft.as_file().sync_all())?;
    system::rename(&draft.into_temp_path(), path)
}

/// That of a file which is gone is 0.
pub fn len_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |file| file.len())
}

/// A model's name, made safe to be a file's.
pub fn file_stem(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric() && c != '.' && c != '_').filter(|word| !word.is_empty());
    let stem: String = words.collect::<Vec<_>>().join("-").trim_start_matches(['.', '-']).chars().take(48).collect();
    if stem.is_empty() { "model".into() } else { stem }
}

pub fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..HASH_DIGITS].to_owned()
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_plain_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_file())
}

/// What a folder holds, by name. One that cannot be read holds nothing.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn files(folder: &Path, extension: &str, is_ours: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let has_our_name = |path: &Path| {
        path.extension().is_some_and(|found| found == extension)
            && path.file_stem().and_then(|stem| stem.to_str()).is_some_and(&is_ours)
    };
    entries(folder).into_iter().filter(|path| has_our_name(path) && is_plain_file(path)).collect()
}
