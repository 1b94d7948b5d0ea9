//! PowerInfer's artifact format: one file with everything that serving a model needs.
//!
//! ```text
//! magic (8) | format version (u32) | manifest length (u32) | manifest's BLAKE3 (32) | manifest (JSON) | sections
//! ```
//!
//! Sections start at multiples of [`SECTION_ALIGNMENT`], and the manifest has the BLAKE3 hash of each.

mod blocks;
mod capacity;
mod check;
mod dialect;
mod draft;
mod encoder;
mod header;
mod manifest;
pub mod profile;
mod program;
mod reader;
mod recording;
mod size;
pub mod tiers;
mod writer;

use std::io;
use std::path::PathBuf;

pub use blocks::{BLOCK_BYTES, BlockReader, CHECKSUMS, Checksums, Summing};
pub use capacity::Capacity;
pub use check::{CheckError, check};
pub use dialect::{Dialect, Dot};
pub use draft::{Draft, DraftError};
pub use encoder::{ENCODER_ALIGNMENT, Encoder};
pub use manifest::{
    DrafterSummary, EncoderSummary, GpuSummary, LayerSummary, Manifest, Section, Speeds, Stated, Summary,
};
pub use program::drafting::{Drafting, Exchange, Round};
pub use program::encoding::{Duty, Encoding, RowRun};
pub use program::weights::{Bank, Grams, LookUp, Want};
pub use program::{
    Action, Buffer, BufferId, Contents, Flag, GpuCode, GpuKernel, Home, Lane, Logits, Probe, Program, Queue, Schedule,
    Slice, Step, chunk_rows,
};
pub use reader::Artifact;
pub use recording::{Recording, Tap};
pub use size::ByteSize;
pub use system::Readers;
pub use writer::{Destination, Writer};

const MAGIC: [u8; 8] = *b"PINFER\r\n";
const HEADER_BYTES: usize = 48;
const MAX_MANIFEST_BYTES: usize = 16 << 20;
/// A multiple of every page size in use, so that sections can be mapped and released by themselves.
const SECTION_ALIGNMENT: u64 = 64 << 10;

/// The version of the container and of what is kept for good: the graph, layouts and vocabulary. Earlier ones open too.
pub const FORMAT_VERSION: u32 = 5;
/// The version of the [`PROGRAM`] section: the IR, the micro-kernels' calling convention and the schedule.
pub const CODE_VERSION: u32 = 6;
/// From this version of code on, recurrent state can be taken back after a wrong guess.
pub const CODE_WITH_JOURNALS: u32 = 4;
/// From this one on, a program lists its banks.
const CODE_WITH_BANKS: u32 = 5;
/// The versions of code that run as they are, since later ones only added to them.
pub const RUNNABLE_CODE: std::ops::RangeInclusive<u32> = 1..=CODE_VERSION;

/// The section that holds the [`Program`].
pub const PROGRAM: &str = "program";
/// The section that holds the tokenizer and the chat template.
pub const VOCABULARY: &str = "vocabulary";

/// Starts the names of the probes that count a cache's experts as `u32`: wanted, fetched, and left to the CPU. A fourth
/// word is an expert's size in bytes.
pub const EXPERT_COUNTERS: &str = "expert_counters.";
/// Starts the names of probes of the same form, which count as fetched the experts that were swapped in early.
pub const EXPERT_SWAPS: &str = "expert_swaps.";
/// Starts the names of more such probes, for the experts that prefill fetched.
pub const EXPERT_READS: &str = "expert_reads.";
/// With a layer's number, a dot and a GPU's, names the probe of how the last prefill shared that GPU's cold experts, if
/// the CPU may take any: those fetched and those left to the CPU, as `u32`.
pub const EXPERT_SPLIT: &str = "expert_split.";
/// With a layer's number, names the probe of its last step's choices: an expert and a weight for each, row by row.
pub const EXPERT_CHOICES: &str = "expert_choices.";

#[derive(Debug, thiserror::Error)]
pub enum ArtifactError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {path:?}: {cause}; check that its folder exists and is writable, or choose another with -o")]
    Write { path: PathBuf, cause: io::Error },
    #[error("{path:?} exists and is not an artifact, so it is left as it is; choose another name with -o")]
    InTheWay { path: PathBuf },
    #[error("cannot write {path:?}: {}", DraftError::NotPrivate)]
    NotPrivate { path: PathBuf },
    #[error("the disk is full: {path:?} needs {needed}; free some space, or write it to another disk")]
    DiskFull { path: PathBuf, needed: ByteSize },
    #[error(
        "{path:?} is a model, not an artifact; compile it with `powerinfer-compile`, or serve it with `powerinfer up`"
    )]
    Model { path: PathBuf },
    #[error("{path:?} is not a PowerInfer artifact; make one with `powerinfer-compile MODEL`")]
    Foreign { path: PathBuf },
    #[error("{path:?} has artifact format {found}, and this release reads up to {FORMAT_VERSION}; upgrade PowerInfer")]
    Format { path: PathBuf, found: u32 },
    #[error(
        "{path:?} holds code of version {found}, and this release runs version {CODE_VERSION}; \
         run `powerinfer-compile {} --migrate -o NEW.pinfer`",
        system::shell_word(&path.to_string_lossy())
    )]
    Code { path: PathBuf, found: u32 },
    #[error("{path:?} is truncated: it has {found} bytes of {expected}; copy it again, or recompile the model")]
    Truncated { path: PathBuf, found: u64, expected: u64 },
    #[error("{path:?} is damaged: {problem}; copy it again, or recompile the model")]
    Damaged { path: PathBuf, problem: String },
}

/// Such a section may have any size, and has checksums for its blocks.
fn holds_weights(name: &str) -> bool {
    name.ends_with(".weights")
}
