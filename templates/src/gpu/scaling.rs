//! Generates the scales and minimums of a span's groups, from the words that hold them.

use std::array::from_fn;

use kernels_ir::layout::{Coding, SPAN, Scale};
use kernels_ir::{Float, Int};

use crate::{codebook, scale};

/// `weight = scale × value + minimum`, for one group of one row.
#[derive(Clone, Copy)]
pub(super) struct Scaling<'k> {
    pub scale: Float<'k>,
    pub minimum: Option<Float<'k>>,
}

impl<'k> Scaling<'k> {
    /// What a weight is whose byte is 0.
    pub fn bias(&self, coding: Coding) -> Float<'k> {
        let zero = f32::from(coding.zero());
        match self.minimum {
            Some(minimum) if zero == 0.0 => minimum,
            Some(minimum) => self.scale.mul_add(-zero, minimum),
            None => self.scale * -zero,
        }
    }
}

/// Groups in a span.
pub(super) fn groups(coding: Coding) -> usize {
    SPAN / usize::from(coding.group)
}

/// What the block says for one half of the span.
fn of_block<'k, const ROWS: usize>(
    coding: Coding,
    words: &[Int<'k>],
    half: usize,
    factors: Option<[Float<'k>; ROWS]>,
) -> [Scaling<'k>; ROWS] {
    let size = coding.scale().bytes();
    let bits = |index: usize| words[index * size / 4] >> (index * size % 4 * 8);
    from_fn(|row| Scaling {
        scale: scale::widen(coding, bits(row), half, factors.map(|factors| factors[row])),
        minimum: coding.minimums.then(|| bits(ROWS + row).half_to_float()),
    })
}

/// As [`scalings`], for a codebook.
pub(super) fn point_scalings<'k, const ROWS: usize>(
    coding: Coding,
    block_words: &[Int<'k>],
    spans: &[codebook::Span<'k>; ROWS],
) -> Vec<[Scaling<'k>; ROWS]> {
    let block: [_; ROWS] = of_block(coding, block_words, 0, None);
    let scaling = |row: usize, group| Scaling { scale: spans[row].scale(block[row].scale, group), minimum: None };
    (0..groups(coding)).map(|group| from_fn(|row| scaling(row, group))).collect()
}

/// Each group's scalings, from what the methods of [`Span`](super::weights::Span) load.
pub(super) fn scalings<'k, const ROWS: usize>(
    coding: Coding,
    block_words: &[Int<'k>],
    group_words: &[Int<'k>],
    factors: Option<[Float<'k>; ROWS]>,
) -> Vec<[Scaling<'k>; ROWS]> {
    let block = of_block(coding, block_words, 0, factors);
    let of_group = |words: &[Int<'k>]| {
        from_fn(|row| Scaling {
            scale: block[row].scale * words[0].signed_byte(row).to_float(),
            minimum: block[row].minimum.map(|minimum| minimum * words[1].byte(row).to_float()),
        })
    };
    match coding.scale() {
        Scale::Float8 => vec![block, of_block(coding, block_words, 1, factors)],
        _ if coding.two_level => group_words.chunks(1 + usize::from(coding.minimums)).map(of_group).collect(),
        _ => vec![block],
    }
}
