//! Reads a checkpoint from either kind of file.

use std::path::Path;

use crate::checkpoint::{Checkpoint, Reading};
use crate::{Quant, Result, folder, gguf};

pub fn read(path: &Path, quant: Quant, reading: Reading) -> Result<Checkpoint> {
    if path.is_dir() { folder::open(path, quant, reading) } else { gguf::parts::open(path, reading) }
}

/// The name that it states, or else its file's.
pub fn name_of(checkpoint: &Checkpoint, path: &Path) -> String {
    printable(&match checkpoint.metadata.string("general.name").map(str::trim) {
        Some(name) if !name.is_empty() => name.into(),
        _ => path.file_stem().unwrap_or_default().to_string_lossy(),
    })
}

pub fn printable(name: &str) -> String {
    name.chars().filter(|c| !c.is_control()).take(200).collect()
}
