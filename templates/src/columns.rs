//! The operations on matrices that are stored by column, which a KL budget calls for. [`crate::ops`] has their conventions.

use kernels_ir::layout::{Columns, SPAN};
use kernels_ir::{Int, Pointer};

use crate::ops::{Activation, Rows};

/// A part of `counters`: two counts of 64 bits. They are the bytes read, and those that skipping nothing would read.
pub const COUNTER_BYTES: usize = 16;

/// A matrix that the CPU multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    pub matrix: Columns,
    /// With this, a column is skipped when the magnitude of its activation is below the float `threshold`, except at a
    /// sequence's first position. Decoding then adds to `counters`, and counts this many bytes a row for skipping nothing.
    pub dense_bytes: Option<usize>,
    /// Whether the threshold is a multiple of the row's [`typical`] magnitude. A norm shrinks a whole row to make room
    /// for a few huge values, and a fixed threshold would then skip all the rest.
    pub is_relative: bool,
    /// The target's, for which decoding is divided. Any number of threads can run it.
    pub cores: usize,
}

/// Multiplies `in_float`, which has a value for each stored column, by `weights0`, into the rows of `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ColumnProduct {
    pub rows: Rows,
    pub factor: Factor,
    /// Whether to add to `out`, and not overwrite it.
    pub accumulate: bool,
}

/// Gates `up × in_float` with `gate × in_float`, into `out_float`. Only the CPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ColumnGated {
    pub rows: Rows,
    pub halves: Halves,
    pub activation: Activation,
}

/// How `gate` and `up` are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Halves {
    /// `weights0` has the rows of `gate`, padded, and then those of `up`.
    Stacked(Factor),
    /// As `weights0` and `weights1`.
    Apart([Factor; 2]),
}

/// A [`ColumnProduct`] for decoding on a GPU. It skips nothing, and the matrix's index is a constant of its kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HotProduct {
    pub rows: Rows,
    pub matrix: Columns,
    pub index: Vec<u32>,
    pub accumulate: bool,
}

/// Rewrites `weights0` as the tiles `out`, which have all the columns of its blocks. Those that are not stored get a
/// code of zero. Only a GPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub matrix: Columns,
}

/// Turns `in_float`, which has a value for each stored column of `weights0`, into the `out_coded` that the matrix's
/// [`Tile`] reads, with zeros for the other columns. Only a GPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub rows: Rows,
    pub matrix: Columns,
}

/// Copies the rows of `in_float` to `out`, for whoever fits thresholds. Only the CPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sample {
    pub rows: Rows,
    pub width: usize,
}

/// About the geometric mean of a row's magnitudes, which a few huge ones hardly move: the mean of their upper bits.
pub fn typical(row: &[f32]) -> f32 {
    let sum: usize = row.iter().map(|value| value.abs().to_bits() as usize >> 16).sum();
    f32::from_bits(((sum / row.len()) << 16) as u32)
}

/// The set bits of a word.
pub(crate) fn count_ones(word: Int<'_>) -> Int<'_> {
    let pairs = word - ((word >> 1) & 0x5555_5555);
    let nibbles = (pairs & 0x3333_3333) + ((pairs >> 2) & 0x3333_3333);
    (((nibbles + (nibbles >> 4)) & 0x0f0f_0f0f) * 0x0101_0101) >> 24
}

/// The stored columns of a group, from the first up to the end, by a matrix's index.
pub(crate) fn group_columns<'k>(matrix: Columns, index: Pointer<'k>, group: Int<'k>) -> [Int<'k>; 2] {
    let groups = SPAN / usize::from(matrix.coding.group);
    let [mask, start] = (index + group / groups * 8).ints();
    let end = start + count_ones(mask);
    if groups == 1 {
        return [start, end];
    }
    let (middle, is_first) = (start + count_ones(mask & 0xffff), (group % 2).equals(0));
    [is_first.select_int(start, middle), is_first.select_int(middle, end)]
}
