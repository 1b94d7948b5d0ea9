//! Says why a model cannot be used, and what to do about it.
//!
//! Text that comes from a file is printed quoted and escaped, so that it cannot steer a terminal.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("cannot read {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },

    #[error("{0}")]
    Write(io::Error),

    #[error("{} is {found}; {remedy}", path.display())]
    Foreign { path: PathBuf, found: &'static str, remedy: &'static str },

    #[error(
        "{} is not a GGUF file, but text that starts {start:?}; if a download left it, download the file itself",
        path.display()
    )]
    Text { path: PathBuf, start: String },

    #[error(
        "{} is truncated: it has {len_bytes} bytes and needs at least {needed_bytes}; download it again",
        path.display()
    )]
    Truncated { path: PathBuf, len_bytes: usize, needed_bytes: usize },

    #[error("{} changed on disk while it was being read; let whatever writes it finish, and try again", .0.display())]
    Changed(PathBuf),

    #[error("{} is corrupt: {problem}; download or convert it again", path.display())]
    Corrupt { path: PathBuf, problem: String },

    #[error(
        "{}, a part of this model, is missing; put all {count} parts in one folder under their original names",
        path.display()
    )]
    MissingPart { path: PathBuf, count: usize },

    #[error(
        "{} is part {number} of a model split in {count}; give the first part, under its original name ending in \
         -00001-of-{count:05}.gguf",
        path.display()
    )]
    NotFirstPart { path: PathBuf, number: usize, count: usize },

    #[error("the architecture {name:?} is not supported; use a model of one of these: {supported}")]
    UnknownArchitecture { name: String, supported: String },

    #[error("tensor {tensor:?} has type {type_name}, which is not supported; {remedy}")]
    UnsupportedType { tensor: String, type_name: String, remedy: &'static str },

    #[error("cannot quantise to {name:?}; choose one of {supported}, or use a GGUF file of that type")]
    UnknownQuant { name: String, supported: String },

    #[error(
        "the model has a tensor {0:?} that is not supported, and ignoring it would change the result; use a model \
         without it"
    )]
    UnknownTensor(String),

    #[error(
        "the model sets {key:?} to {value}, which is not supported, and ignoring it could change the result; use a \
         model without it"
    )]
    UnknownSetting { key: String, value: String },

    #[error("this is a draft model, which only guesses tokens for another; give that model, and this as --draft")]
    OnlyDrafts,

    #[error("the drafter does not fit the model: {0}; give --draft one that was made for this model, or none")]
    OtherDrafter(String),
    #[error(
        "the encoder of images does not fit the model: {0}; give --mmproj one that was made for this model, or none"
    )]
    OtherEyes(String),

    #[error(
        "it does not say how an image's tokens turn; compile the model's own GGUF file or folder, and not an artifact"
    )]
    NoAxes,

    #[error("the model's shape is not supported: {0}; use another model")]
    UnsupportedShape(String),

    #[error("the model's tokenizer is not supported: {0}; use a GGUF file of this model")]
    UnknownTokenizer(String),

    #[error("the model is inconsistent: {0}; download or convert it again")]
    Inconsistent(String),
}

impl ModelError {
    pub(crate) fn io(path: &Path, error: io::Error) -> Self {
        Self::Io { path: path.into(), error }
    }

    pub(crate) fn foreign(path: &Path, found: &'static str, remedy: &'static str) -> Self {
        Self::Foreign { path: path.into(), found, remedy }
    }

    pub(crate) fn corrupt(path: &Path, problem: impl ToString) -> Self {
        Self::Corrupt { path: path.into(), problem: clipped(&problem.to_string()) }
    }

    pub(crate) fn setting(key: impl Into<String>, value: impl ToString) -> Self {
        Self::UnknownSetting { key: clipped(&key.into()), value: clipped(&value.to_string()) }
    }
}

/// A file may hold a text of any length, and a message must stay one line.
fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(400)].into()
}
