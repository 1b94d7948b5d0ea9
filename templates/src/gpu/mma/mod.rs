//! Products of coded weights on tensor cores.
//!
//! One `mma` multiplies a span of a tile by an *octet* of rows of activations. Its rows `g` and `g + 8` are the tile's
//! `2g` and `2g + 1`, so the weights go from memory straight into its operand. They are loaded a *run* of spans ahead
//! of their use, since a kernel with this many sums has too few threads to hide the wait.

pub(super) mod few;
pub(super) mod many;
mod operands;

use std::array::from_fn;

use kernels_ir::layout::{Coding, Layout, SPAN, padded};
use kernels_ir::{Builder, Float, Int, Pointer, Variable};
use operands::Run;

use super::weights::{Sums, Weights};

#[derive(Clone, Copy)]
pub(super) struct Tile<'k> {
    coding: Coding,
    start: Pointer<'k>,
    /// Whether its minimums are left to [`operands::add_minimums`].
    has_minimums_apart: bool,
}

/// A thread's place in its subgroup, as [`kernels_ir::Statement::Mma`] names it: `g` and `t`.
pub(super) fn lane(k: &Builder) -> (Int<'_>, Int<'_>) {
    (k.thread() % 32 / 4, k.thread() % 4)
}

fn zeros<'k>(k: &'k Builder, tiles: &[Tile<'k>]) -> Vec<Sums<'k>> {
    tiles.iter().map(|_| from_fn(|_| k.variable(0.0))).collect()
}

/// A thread's results for row `2t + side` of the octet: the tile's `2g` and `2g + 1`.
pub(super) fn results(sums: Sums<'_>, side: usize) -> [Float<'_>; 2] {
    [sums[side].get(), sums[side + 2].get()]
}

impl<'k> Tile<'k> {
    pub fn of(weights: Weights<'k>, index: Int<'k>) -> Self {
        let Layout::Coded(coding) = weights.matrix.layout else {
            unreachable!("float weights do not use tensor cores")
        };
        Self { coding, start: weights.tile(index), has_minimums_apart: false }
    }
}

/// How a subgroup goes through the columns.
#[derive(Clone, Copy)]
struct Sweep {
    spans: usize,
    /// Spans in a run. It divides both a row and a block.
    run: usize,
}

impl Sweep {
    fn new(cols: usize, longest_run: usize) -> Self {
        let spans = padded(cols) / SPAN;
        Self { spans, run: longest_run.min(1 << spans.trailing_zeros()) }
    }

    /// Calls `each` with the first span of every `stride`th run from `first_run`, and with that run of each tile.
    ///
    /// `each` also gets a function to call before its arithmetic, which starts the next run's loads.
    fn repeat<'k>(
        self,
        k: &'k Builder,
        tiles: &[Tile<'k>],
        (first_run, stride): (Int<'k>, usize),
        each: impl FnOnce(Int<'k>, &[Run<'k>], &dyn Fn()),
    ) {
        let load = |first| -> Vec<_> { tiles.iter().map(|&tile| Run::load(k, tile, first, self.run)).collect() };
        let (start, step) = (first_run * self.run, stride * self.run);
        let mut runs = load(start.min(self.spans - self.run));
        let held: Vec<Variable<'k>> =
            runs.iter_mut().flat_map(Run::words).map(|word| k.variable(word.bits_to_float())).collect();
        k.repeat(start, self.spans, step, |first| {
            runs.iter_mut().flat_map(Run::words).zip(&held).for_each(|(word, held)| *word = held.get().to_bits());
            each(first, &runs, &|| {
                k.when((first + step).below(self.spans), || {
                    let mut next = load(first + step);
                    next.iter_mut()
                        .flat_map(Run::words)
                        .zip(&held)
                        .for_each(|(word, held)| held.set(word.bits_to_float()));
                });
            });
        });
    }
}
