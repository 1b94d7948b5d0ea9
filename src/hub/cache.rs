//! Knows where a repository's files go in the cache that Hugging Face's clients share.
//!
//! ```text
//! .locks/models--OWNER--REPO/HASH.lock
//! models--OWNER--REPO/blobs/HASH               the bytes; HASH.incomplete while they arrive
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     refs/main                the commit
//!                     .powerinfer/QUANT.json   ours: the files that a name stood for, once all had arrived
//!                     .powerinfer/fetched/HASH ours: we fetched this blob, and gave it the names on these lines
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::client::RemoteFile;
use super::name::RepoName;
use super::safe_names::{is_commit, is_safe_name};
use crate::cache::replace;

/// Our own folder in a repository's.
pub const RECORDS: &str = ".powerinfer";
pub const CLAIMS: &str = ".powerinfer/fetched";
/// From version 2 on, each file that we fetched has a claim. From 3 on, a folder has its settings for pooling and images.
const VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
pub struct Selection {
    #[serde(default = "first_version")]
    pub version: u32,
    pub commit: String,
    /// The file to open. Without one, the model is the snapshot's folder.
    pub entry: Option<String>,
    sizes: BTreeMap<String, u64>,
    /// Whether it has any `mmproj` that its model can use.
    #[serde(default)]
    pub sought_encoder: bool,
}

fn first_version() -> u32 {
    1
}

impl Selection {
    pub fn new(commit: String, entry: Option<String>, files: &[RemoteFile]) -> Self {
        let sizes = files.iter().map(|file| (file.name.clone(), file.len_bytes)).collect();
        Self { version: VERSION, commit, entry, sizes, sought_encoder: false }
    }

    pub fn add(&mut self, file: &RemoteFile) {
        self.sizes.insert(file.name.clone(), file.len_bytes);
    }

    pub fn read(record: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(record).ok()?).ok()
    }

    /// Those of its files that are as it recorded them, under `snapshots`.
    pub fn names_in(&self, repo: &Path) -> Vec<String> {
        let name_if_whole = |(name, &len_bytes): (&String, &u64)| {
            let name = format!("{}/{name}", self.commit);
            (is_safe_name(&name) && size_of(&repo.join("snapshots").join(&name)) == Some(len_bytes)).then_some(name)
        };
        self.sizes.iter().filter_map(name_if_whole).collect()
    }

    pub fn is_complete_in(&self, repo: &Path) -> bool {
        let folder = repo.join("snapshots").join(&self.commit);
        self.sizes.iter().all(|(name, &len_bytes)| size_of(&folder.join(name)) == Some(len_bytes))
    }
}

pub struct RepoCache {
    pub root: PathBuf,
    /// Where the model's artifact will go, if one is to follow the download.
    pub artifacts: Option<PathBuf>,
    record: PathBuf,
}

impl RepoCache {
    pub fn new(cache: &Path, name: &RepoName) -> Self {
        let folder = format!("models--{}--{}", name.owner, name.repo);
        let quant = name
            .quant
            .as_ref()
            .map_or("default".into(), |quant| quant.to_ascii_uppercase().replace('%', "%25").replace('/', "%2F"));
        let root = cache.join(folder);
        let record = root.join(RECORDS).join(format!("{quant}.json"));
        Self { record, root, artifacts: None }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.root.join("blobs").join(&file.hash)
    }

    pub fn partial_blob(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_extension("incomplete")
    }

    /// The model that this name stood for, if all its files are still there.
    pub fn recorded(&self) -> Option<PathBuf> {
        let selection = Selection::read(&self.record)?;
        selection.is_complete_in(&self.root).then(|| self.path_of(&selection))
    }

    /// The commit of a folder whose record lacks side files that are now read.
    pub fn folder_to_complete(&self) -> Option<String> {
        let selection = Selection::read(&self.record).filter(|old| old.version == 2 && old.entry.is_none())?;
        (is_commit(&selection.commit) && selection.is_complete_in(&self.root)).then_some(selection.commit)
    }

    /// A GGUF model that was fetched without a look for its encoder.
    pub fn without_encoder(&self) -> Option<Selection> {
        let selection = Selection::read(&self.record).filter(|old| old.entry.is_some() && !old.sought_encoder)?;
        (is_commit(&selection.commit) && selection.is_complete_in(&self.root)).then_some(selection)
    }

    /// Notes that the selection is complete, and returns its path.
    pub fn record(&self, selection: &Selection) -> Result<PathBuf> {
        // Another program's files may be found through it, and a newer commit would hide them.
        let main = self.root.join("refs/main");
        (if main.exists() { Ok(()) } else { replace(&main, selection.commit.as_bytes()) })
            .and_then(|()| replace(&self.record, &serde_json::to_vec(selection)?))
            .with_context(|| self.cannot_write())?;
        Ok(self.path_of(selection))
    }

    /// The main branch's folder and the files in it, unless a record of ours shows that one has been damaged.
    pub fn current_snapshot(&self) -> Option<(PathBuf, Vec<String>)> {
        let commit = fs::read_to_string(self.root.join("refs/main")).ok()?;
        let folder = (is_commit(commit.trim()) && !self.record.exists()).then(|| self.snapshot(commit.trim()))?;
        let mut files = Vec::new();
        list(&folder, "", &mut files);
        Some((folder, files))
    }

    /// Waits until no other process is fetching the file, and holds it until the result is dropped.
    pub fn lock(&self, file: &RemoteFile) -> io::Result<File> {
        let path = lock_path(&self.root, &file.hash);
        fs::create_dir_all(path.parent().expect("it lies in the cache"))?;
        let lock = File::options().read(true).append(true).create(true).open(path)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                eprintln!("Waiting for another process, which is downloading {}", file.name);
                lock.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        Ok(lock)
    }

    fn claim_of(&self, file: &RemoteFile) -> PathBuf {
        self.root.join(CLAIMS).join(&file.hash)
    }

    /// Notes that the blob is ours, before its first byte, so that even a part of it is listed and can be pruned.
    pub fn claim(&self, file: &RemoteFile) -> io::Result<()> {
        fs::create_dir_all(self.root.join(CLAIMS))?;
        File::options().append(true).create(true).open(self.claim_of(file)).map(drop)
    }

    /// A file that lies where this one belongs, and is not ours to replace: a person may have edited it.
    pub fn in_the_way(&self, commit: &str, file: &RemoteFile) -> Option<PathBuf> {
        let path = self.snapshot(commit).join(&file.name);
        let is_other_blob = size_of(&self.blob(file)).is_some_and(|len_bytes| len_bytes != file.len_bytes);
        if path.symlink_metadata().is_ok_and(|found| !found.is_symlink()) {
            return Some(path);
        }
        (is_other_blob && !self.claim_of(file).exists()).then(|| self.blob(file))
    }

    /// Gives a finished blob its name in the snapshot.
    pub fn link(&self, commit: &str, file: &RemoteFile) -> io::Result<()> {
        let path = self.snapshot(commit).join(&file.name);
        fs::create_dir_all(path.parent().expect("it lies in the snapshot"))?;
        if path.is_symlink() {
            fs::remove_file(&path)?;
        }
        if self.claim_of(file).exists() {
            writeln!(File::options().append(true).open(self.claim_of(file))?, "{commit}/{}", file.name)?;
        }
        let target = format!("{}blobs/{}", "../".repeat(1 + file.name.split('/').count()), file.hash);
        // Where a file system has no links, the snapshot holds the bytes themselves.
        system::link(&target, &path).or_else(|_| system::rename(&self.blob(file), &path))
    }

    pub fn cannot_write(&self) -> String {
        format!("cannot write in {}; free some space there, or set HF_HUB_CACHE to another folder", self.root.display())
    }

    pub fn path_of(&self, selection: &Selection) -> PathBuf {
        let mut path = self.snapshot(&selection.commit);
        path.extend(&selection.entry);
        path
    }
}

/// `repo` is a repository's folder in the cache.
pub fn lock_path(repo: &Path, hash: &str) -> PathBuf {
    repo.with_file_name(".locks").join(repo.file_name().unwrap_or_default()).join(format!("{hash}.lock"))
}

/// Follows links. `None` if there is no such file.
pub fn size_of(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(|found| found.is_file()).map(|found| found.len())
}

/// Adds the names of the files below a folder, each after the prefix.
pub fn list(folder: &Path, prefix: &str, files: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list(&entry.path(), &format!("{name}/"), files);
        } else if is_safe_name(&name) && entry.path().is_file() {
            files.push(name);
        }
    }
}
