//! Chooses the kernels for a product, and divides its matrices among their workgroups.

use std::array::from_fn;

use kernels_ir::layout::{Layout, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Kernel, Pointer};

use super::matmul::{self, Finish};
use super::{Gpu, matvec, mma, weights};
use crate::ops;

/// Up to this many rows, a product is bound by reading the weights, and a workgroup takes every row.
pub(super) const FEW_ROWS: usize = 8;
/// With fewer rows than this, `dp4a` keeps up with the memory.
const LEAST_MMA_ROWS: usize = 4;

/// A matrix of a product.
#[derive(Clone, Copy)]
pub(super) struct Part {
    /// The number in its parameter's name.
    pub index: usize,
    pub matrix: ops::Matrix,
    /// Where its results start in a row of `out`.
    pub first_output: usize,
}

/// The matrices of a product that one kernel takes.
pub(super) struct Parts<'a> {
    pub op: &'a ops::Product,
    parts: Vec<Part>,
}

impl Gpu {
    pub(super) fn has_mma_for(&self, layouts: impl IntoIterator<Item = Layout>) -> bool {
        self.tensor_cores && layouts.into_iter().all(Layout::is_coded)
    }
}

pub(super) fn product(gpu: &Gpu, op: &ops::Product) -> Vec<Kernel> {
    let all = Parts::new(op, 0);
    if op.rows.capacity <= FEW_ROWS {
        let with_mma = op.rows.capacity >= LEAST_MMA_ROWS && gpu.has_mma_for(op.matrices.iter().map(|m| m.layout));
        return vec![if with_mma { mma::few::product(gpu, &all) } else { matvec::product(gpu, &all) }];
    }
    let (coded, others): (Vec<Part>, _) = all.parts.into_iter().partition(|part| gpu.has_mma_for([part.matrix.layout]));
    let [coded, others] = [coded, others].map(|parts| (!parts.is_empty()).then_some(Parts { op, parts }));
    let plain = |parts: Parts<'_>| {
        // A narrow matrix, such as a router, has too few blocks to keep a large card busy.
        if 2 * matmul::grid(&parts).iter().product::<usize>() < gpu.processors {
            return matvec::product(gpu, &parts);
        }
        matmul::product(gpu, &parts, "out", if op.accumulate { Finish::Add } else { Finish::Store })
    };
    coded.map(|parts| mma::many::product(gpu, &parts)).into_iter().chain(others.map(plain)).collect()
}

pub(super) fn gated(gpu: &Gpu, op: &ops::Gated) -> Vec<Kernel> {
    match (op.rows.capacity, gpu.has_mma_for([op.gate, op.up])) {
        (LEAST_MMA_ROWS..=FEW_ROWS, true) => return vec![mma::few::gated(gpu, op)],
        (..=FEW_ROWS, _) => return vec![matvec::gated(gpu, op)],
        (_, true) => return vec![mma::many::gated(gpu, op)],
        (_, false) => {}
    }
    let hidden = if op.forms.float { "out_float" } else { "work_hidden" };
    let half = |index, layout, finish| {
        let matrices = vec![ops::Matrix { layout, rows: op.neurons }];
        let product = ops::Product { rows: op.rows, cols: op.cols, matrices, accumulate: false };
        matmul::product(gpu, &Parts::new(&product, index), hidden, finish)
    };
    let quantise = op.forms.coded.then(|| gpu.quantise(hidden, op.rows, op.neurons));
    [half(0, op.gate, Finish::Store), half(1, op.up, Finish::Gate)].into_iter().chain(quantise).collect()
}

impl ops::Gated {
    pub(super) fn name(&self) -> String {
        format!("gated_{}_{}_{}x{}_r{}", self.gate, self.up, self.neurons, self.cols, self.rows.capacity)
    }
}

impl Part {
    fn blocks(self, block_tiles: usize) -> usize {
        padded(self.matrix.rows).div_ceil(block_tiles * TILE_ROWS)
    }
}

impl<'a> Parts<'a> {
    /// All the matrices, numbered from `first_index`.
    fn new(op: &'a ops::Product, first_index: usize) -> Self {
        let mut end = 0;
        let part = |(&matrix, index): (&ops::Matrix, usize)| {
            end += padded(matrix.rows);
            Part { index, matrix, first_output: end - padded(matrix.rows) }
        };
        Self { op, parts: op.matrices.iter().zip(first_index..).map(part).collect() }
    }

    pub fn name(&self, kind: &str) -> String {
        let layouts: String = self.parts.iter().map(|part| format!("{}_", part.matrix.layout)).collect();
        format!("{kind}_{layouts}{}x{}_r{}", self.blocks(1) * TILE_ROWS, self.op.cols, self.op.rows.capacity)
    }

    /// How many blocks of so many tiles cover the matrices. No block straddles two of them.
    pub fn blocks(&self, block_tiles: usize) -> usize {
        self.parts.iter().map(|part| part.blocks(block_tiles)).sum()
    }

    /// Runs `work` with the matrix that one of those blocks lies in, its weights, and the block's first tile in it.
    pub fn with_block<'k>(
        &self,
        k: &'k Builder,
        block: Int<'k>,
        block_tiles: usize,
        work: impl Fn(Part, Pointer<'k>, Int<'k>),
    ) {
        let mut first_block = 0;
        for &part in &self.parts {
            let (own, ops::Matrix { layout, rows }) = (block - first_block, part.matrix);
            k.when(own.below(part.blocks(block_tiles)), || {
                work(part, weights::matrix(k, part.index, layout, rows, self.op.cols), own * block_tiles);
            });
            first_block += part.blocks(block_tiles);
        }
    }

    /// Stores or adds four results of a row. `quad` counts only through these matrices.
    pub fn store<'k>(&self, k: &'k Builder, row: Int<'k>, quad: Int<'k>, results: [Float<'k>; 4]) {
        let (mut output, mut first, mut end) = (quad * 4, 0, 0);
        for part in &self.parts {
            if part.first_output > end {
                output = output + quad.below(first / 4).select_int(0, part.first_output - end);
            }
            (first, end) = (first + padded(part.matrix.rows), part.first_output + padded(part.matrix.rows));
        }
        let width = self.op.out_width();
        let out = k.buffer("out", self.op.rows.capacity * width * 4).at(row * width + output);
        let old = self.op.accumulate.then(|| out.floats::<4>());
        out.set_floats::<4>(from_fn(|i| old.map_or(results[i], |old| old[i] + results[i])));
    }
}
