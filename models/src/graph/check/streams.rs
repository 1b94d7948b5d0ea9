//! Checks the operations of a model with several residual streams, and its indexers.

use kernels_ir::layout::SPAN;

use super::{Checked, Checker, MAX_HEAD_WIDTH};
use crate::ModelError;
use crate::graph::{Attend, Blend, Grams, Indexer, Node, Recall, TensorId};

const MAX_INDEX_HEADS: usize = 8;
const MAX_BUDGET: usize = 1 << 16;

impl Checker<'_> {
    /// The width of all the streams, which is that of the first input.
    fn streams(&self, node: &Node, streams: usize, matrices: &[TensorId]) -> Checked<usize> {
        let fits = (2..=SPAN).contains(&streams) && self.width.is_multiple_of(SPAN);
        ensure_supported!(fits, "it has {streams} streams of {}, not 2 to {SPAN} of a multiple of {SPAN}", self.width);
        for &matrix in matrices {
            ensure_supported!(!self.known(matrix)?.folded, "its streams have a Hadamard transform");
        }
        self.input(node, 0, streams * self.width).map(|()| streams * self.width)
    }

    pub(super) fn blend(&self, node: &Node, op: &Blend) -> Checked<usize> {
        let all = self.streams(node, op.streams, &Vec::from_iter([op.down, op.up].into_iter().chain(op.inject)))?;
        let rank = self.known(op.down)?.rows;
        self.norm(op.norm, all)?;
        self.shape(op.down, rank, all)?;
        self.shape(op.up, all, rank)?;
        op.inject.map_or(Ok(self.width), |inject| self.shape(inject, op.streams, all).map(|()| self.width + SPAN))
    }

    pub(super) fn grams(&self, Grams { table, hashing }: &Grams) -> Checked<usize> {
        let table = self.known(*table)?;
        ensure!(hashing.fits(table.rows), "its n-grams do not fit the {} rows of {:?}", table.rows, table.name);
        ensure_supported!(!table.folded && table.cols <= MAX_HEAD_WIDTH, "{:?} is folded, or too wide", table.name);
        Ok(hashing.heads.len() * table.cols)
    }

    pub(super) fn recall(&mut self, node: &Node, op: &Recall) -> Checked<usize> {
        self.write_slot(op.store)?;
        let all = self.streams(node, op.streams, &[op.key, op.value])?;
        ensure!((1..=8).contains(&op.dilation), "its convolution takes every {}th token", op.dilation);
        self.shape(op.key, all, self.width_of(node, 1))?;
        self.shape(op.value, self.width, self.width_of(node, 1))?;
        op.norms.iter().try_for_each(|&norm| self.norm(norm, all))?;
        self.taps(op.taps, all).map(|()| all)
    }

    /// Comes after the checks of the attention itself.
    pub(super) fn indexer(
        &self,
        node: &Node,
        op: &Attend,
        &Indexer { heads, block, budget, norms }: &Indexer,
    ) -> Checked {
        let (width, rotary) = (self.known(norms[0].weight)?.cols, self.graph.rotary(op.rotary));
        ensure!(
            budget.is_multiple_of(block) && (1..=MAX_BUDGET).contains(&budget),
            "it attends to {budget} tokens in blocks of {block}"
        );
        ensure_supported!(block == Indexer::BLOCK, "its indexer has blocks of {block} tokens, not {}", Indexer::BLOCK);
        let fits = (1..=MAX_INDEX_HEADS).contains(&heads) && width.is_multiple_of(SPAN) && width <= 512;
        ensure_supported!(
            fits,
            "its indexer has {heads} heads of {width}, not up to {MAX_INDEX_HEADS} of a multiple of {SPAN}"
        );
        let is_plain = self.graph.store(op.store).window().is_none() && op.ramp.is_none() && !rotary.adjacent_pairs;
        ensure_supported!(is_plain && norms[0].epsilon == norms[1].epsilon, "its indexer has an unusual attention");
        ensure!((1..=width / 2).contains(&rotary.frequencies.len()), "its rotation does not fit its indexer");
        norms.iter().try_for_each(|&norm| self.norm(norm, width))?;
        self.input(node, 3, heads * width)?;
        self.input(node, 4, width)
    }
}
