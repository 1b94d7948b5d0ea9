//! The parts of a program that let weights stay on disk until a step wants them.
//!
//! They are stored with bincode. Any change to them raises [`crate::CODE_VERSION`].

use kernels_ir::layout::{Layout, padded};
use kernels_ir::table::PAGE_TOKENS;
use serde::{Deserialize, Serialize};

use super::{BufferId, Contents, Home, Program, Slice};

/// The host's copy of a layer's experts. A step wants only some of its *items*, so each may lie anywhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bank {
    pub weights: Slice,
    pub item_bytes: u64,
    /// On the GPU that caches them: for each, a `u64` that the engine writes between steps. It is the address at which the
    /// GPU can fetch the item, or else zero.
    pub reach: Option<Slice>,
    /// There too: for each, a pair of words, the first of which is all ones unless the GPU has the item.
    pub slots: Option<Slice>,
    /// Every item, with those first that are most worth the host's memory.
    pub order: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub bank: usize,
    /// Rows of `per_row` pairs of words, each an item and its weight. See [`kernels_ir::choices`] for those that are no item.
    pub list: Slice,
    pub per_row: usize,
    /// A guess is read while the disk has nothing else to do, and nothing waits for it.
    pub is_guess: bool,
}

/// Writes a padded row of f32 to `out` for each row of the step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LookUp {
    /// The tiles of a matrix with so many rows and columns.
    pub weights: Slice,
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
    /// With this it takes several of the matrix's rows, side by side, and not the token's.
    pub grams: Option<Grams>,
    pub step_table: Slice,
    pub out: Slice,
}

/// Chooses rows by hashes of the last few tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grams {
    pub hashing: kernels_ir::grams::Hashing,
    /// A part of the cache, with a word for each token.
    pub tokens: Slice,
}

impl Bank {
    pub fn count(&self) -> usize {
        self.order.len()
    }
}

impl LookUp {
    /// The bytes of a page of [`Grams::tokens`].
    pub const PAGE_BYTES: u64 = 4 * PAGE_TOKENS as u64;

    /// The slices that it uses, and whether it writes each.
    pub fn accesses(&self) -> impl Iterator<Item = (Slice, bool)> + use<> {
        let tokens = self.grams.as_ref().map(|grams| (grams.tokens, true));
        [(self.weights, false), (self.step_table, false), (self.out, true)].into_iter().chain(tokens)
    }

    /// The floats in a row of `out`.
    pub fn row_width(&self) -> usize {
        padded(self.cols * self.grams.as_ref().map_or(1, |grams| grams.hashing.heads.len()))
    }

    pub(crate) fn fits(&self, program: &Program) -> bool {
        let contents = |slice: Slice| program.buffer(slice.buffer).contents;
        let has_room = |Grams { hashing, tokens }: &Grams| {
            hashing.fits(self.rows) && contents(*tokens) == Contents::Cache && tokens.len_bytes == Self::PAGE_BYTES
        };
        (1..1 << 32).contains(&self.rows)
            && (1..1 << 20).contains(&self.cols)
            && !matches!(self.layout, Layout::Coded(coding) if !coding.is_valid() || !self.cols.is_multiple_of(self.layout.block_cols()))
            && self.layout.matrix_bytes(self.rows, self.cols) as u64 <= self.weights.len_bytes
            && self.grams.as_ref().is_none_or(has_room)
            && matches!(contents(self.step_table), Contents::Table { .. })
            && contents(self.out) == Contents::Scratch
    }
}

impl Program {
    /// Whether the buffer has weights that steps read from RAM.
    pub fn is_host_weights(&self, id: BufferId) -> bool {
        let buffer = self.buffer(id);
        buffer.contents == Contents::Section && matches!(buffer.home, Home::Host | Home::Pinned)
    }

    /// The index of the bank that the slice is.
    pub fn bank_of(&self, slice: Slice) -> Option<usize> {
        self.is_host_weights(slice.buffer).then(|| self.banks.iter().position(|bank| bank.weights == slice))?
    }
}
