//! The part of a loaded program that embeds texts or reads images, and the steps by which the host gives and takes rows.

use kernels_ir::layout::padded;
use kernels_ir::task::Task;
use serde::{Deserialize, Serialize};

use super::{Slice, Step};

/// Padded rows of f32 in the host's scratch memory, which stand for those of the step from `first`.
///
/// It is stored with bincode, as is the next. Any change to them raises [`crate::CODE_VERSION`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowRun {
    pub slice: Slice,
    pub first: usize,
    pub count: usize,
    pub width: usize,
}

/// What an encoder takes and gives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duty {
    pub task: Task,
    /// The most in a step, which are whole waves.
    pub rows: usize,
    /// Whole pages, and whole tokens of an image.
    pub wave_rows: usize,
    /// Of a row of its result.
    pub width: usize,
    /// Its tokens are below this.
    pub vocabulary: usize,
}

/// An [`crate::Encoder`], once it has moved into a program.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoding {
    pub duty: Duty,
    pub steps: Vec<Step>,
    /// Each with its wave.
    pub tables: Vec<(usize, Slice)>,
    /// Pages for all its rows, which must start as zeros.
    pub caches: Vec<Slice>,
    /// The weights on a GPU that all its memory there lies over, unless it has its own. They must be put back after a step.
    pub loan: Option<Slice>,
    /// The parts of the loan that may differ from the file, such as the state of a cache of experts.
    pub changing: Vec<Slice>,
}

impl RowRun {
    pub(crate) fn fits(&self) -> bool {
        let len_bytes = (self.count as u128) * 4 * padded(self.width.min(1 << 32)) as u128;
        self.width > 0 && self.first < 1 << 32 && len_bytes <= self.slice.len_bytes.into()
    }
}

impl Duty {
    /// The rows that make one of its result.
    pub fn group(&self) -> usize {
        self.task.optics().map_or(1, |optics| optics.group())
    }
}
