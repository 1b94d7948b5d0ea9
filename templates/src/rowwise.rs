//! The operations that treat each row on its own. [`crate::ops`] has their conventions.

use kernels_ir::layout::padded;
use kernels_ir::{Builder, Int, Pointer};

use crate::ops::{Activation, Forms, Rows};

/// Takes `width` channels of each row through some steps. Step `i` finds its padded f32 vector in `vector{i}`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rowwise {
    pub rows: Rows,
    /// With this, the operands have so many rows, and the wanted ones are gathered from them.
    pub gathers_from: Option<usize>,
    pub width: usize,
    pub source: Operand,
    pub steps: Vec<Step>,
    pub out: Out,
}

/// The channels from `start`, which is whole spans, in the rows of `rows{buffer}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub buffer: usize,
    pub row_width: usize,
    pub start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// RMS norm of each run of channels, times the vector. All of an operation's have the same `run`, which is the
    /// whole width or else whole spans.
    Norm {
        run: usize,
        epsilon: f32,
    },
    Add(Operand),
    /// Gates the operand.
    Gate(Activation, Operand),
    Scale(f32),
    /// Multiplies by the vector's one number.
    ScaleBy,
    /// Adds the vector.
    Shift,
    /// `cap × tanh(x / cap)`.
    SoftCap(f32),
    /// `x × sigmoid(x)`.
    Silu,
    /// A norm whose vector covers all the runs.
    NormEach {
        run: usize,
        epsilon: f32,
    },
    /// Comes first. The source has only so many channels, which are whole spans, and is read again and again.
    Repeat(usize),
    /// Multiplies each run of so many channels by one of the operand's, in turn.
    Weigh(usize, Operand),
    /// Adds the operand to so many channels from the first. Both numbers are whole spans.
    AddAt([usize; 2], Operand),
    /// Takes their mean from all the channels, which are so many, and whole spans.
    Centre(usize),
    /// As [`kernels_ir::BlockOp::Gelu`].
    Gelu {
        is_exact: bool,
    },
    Clamp([f32; 2]),
    /// Multiplies by the vector.
    ScaleEach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Out {
    /// The rows of the buffer with this number. It may also be an operand, if that is all of it.
    Rows(usize),
    /// The activation `out`.
    Activation(Forms),
}

/// Fills the rows of `out` with pieces of other rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Join {
    pub rows: Rows,
    pub width: usize,
    pub pieces: Vec<Piece>,
}

/// Adjacent runs of channels, which go to places that are `stride` apart from `start`. All are whole spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub from: Operand,
    pub runs: usize,
    pub run: usize,
    pub start: usize,
    pub stride: usize,
}

impl Operand {
    pub fn whole(buffer: usize, width: usize) -> Self {
        Self { buffer, row_width: width, start: 0 }
    }

    /// Its first channel in one of so many rows.
    pub(crate) fn in_row<'k>(self, k: &'k Builder, rows: usize, row: Int<'k>) -> Pointer<'k> {
        let width = padded(self.row_width);
        k.buffer(&format!("rows{}", self.buffer), 4 * rows * width).at(row * width + self.start)
    }
}

impl Rowwise {
    pub(crate) fn norm_run(&self) -> Option<usize> {
        self.steps.iter().find_map(|step| {
            if let Step::Norm { run, .. } | Step::NormEach { run, .. } | Step::Centre(run) = step {
                Some(*run)
            } else {
                None
            }
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        if matches!(self.steps[..], [Step::Norm { .. }]) { "norm" } else { "rowwise" }
    }

    /// The vector of a step that has one.
    pub(crate) fn vector<'k>(&self, k: &'k Builder, step: usize) -> Pointer<'k> {
        let len = match self.steps[step] {
            Step::Norm { run, .. } => run,
            Step::Shift | Step::ScaleEach | Step::NormEach { .. } => self.width,
            _ => 1,
        };
        k.buffer(&format!("vector{step}"), 4 * padded(len))
    }
}
