//! Runs experts for many rows: each expert is read once, for all the rows that chose it.

use kernels_ir::layout::{Layout, TILE_ROWS, padded};
use kernels_ir::{Builder, Int, Kernel, Pointer};

use super::{Compute, Gpu};
use crate::gpu::activation::{self, row_bytes};
use crate::gpu::epilogue::Epilogue;
use crate::gpu::matmul::Block;
use crate::gpu::weights::Weights;
use crate::ops::{Fold, Matrix};

pub(super) fn kernels(gpu: &Gpu, op: &Compute) -> Vec<Kernel> {
    [Some(gated(gpu, op)), op.bank.fold.map(|own| fold(gpu, op, own)), Some(down(gpu, op))]
        .into_iter()
        .flatten()
        .collect()
}

/// The list of pairs of the workgroup's task, and its length.
fn task<'k>(k: &'k Builder, op: &Compute) -> (Pointer<'k>, Int<'k>) {
    let [expert, count] = (k.buffer("tasks", op.slots * 8) + k.workgroup(2) * 8).ints();
    (k.buffer("members", op.bank.experts * op.rows.capacity * 4).at(expert * op.rows.capacity), count)
}

/// A kernel with `blocks` workgroups across the outputs, which runs `each` on blocks of every task's rows. It gets the
/// block, the expert's weights, and a way to find a row's pair.
fn kernel(
    gpu: &Gpu,
    op: &Compute,
    (name, layouts, blocks): (&str, &[Layout], usize),
    each: impl for<'k> FnOnce(&'k Builder, &Block<'k>, Pointer<'k>, &dyn Fn(Int<'k>) -> Int<'k>),
) -> Kernel {
    // Workgroups that share a task's list, so that a long one fills the card. Most are short, and more would only start and end.
    let sharing = (2 * gpu.processors).div_ceil(blocks).min(4);
    // Plain threads pass over the rows that a block lacks, so theirs may be larger.
    let usual_rows = op.pairs() / op.bank.experts * if gpu.has_mma_for(layouts.iter().copied()) { 1 } else { 2 };
    let rows = usual_rows.next_power_of_two().clamp(16, gpu.most_block_rows());
    let k = gpu.kernel(op.name(name, layouts), [sharing, blocks, op.slots], Block::THREADS);
    let (members, count) = task(&k, op);
    k.repeat(k.workgroup(0) * rows, count, sharing * rows, |first_row| {
        let block = Block::new(&k, gpu, layouts, rows, count - first_row);
        each(&k, &block, op.weights(&k, k.workgroup(2)), &|row| members.at(first_row + row).int());
    });
    k.finish()
}

fn gated(gpu: &Gpu, op: &Compute) -> Kernel {
    let (bank, tiles) = (op.bank, Block::TILES / 2);
    let blocks = padded(bank.neurons).div_ceil(tiles * TILE_ROWS);
    kernel(gpu, op, ("gated", &[bank.gate, bank.up], blocks), |k, block, weights, pair| {
        let half = |layout, start| Weights { matrix: Matrix { layout, rows: bank.neurons }, cols: bank.width, start };
        let input = |coded| activation::named(k, "in", coded, op.rows.capacity, bank.width);
        block.gated(
            [half(bank.gate, weights), half(bank.up, weights + bank.offsets()[0])],
            k.workgroup(1) * tiles,
            &|coded, row| input(coded) + pair(row) / bank.used * row_bytes(coded, bank.width),
            (Epilogue::of_up(&bank, weights), &op.gated_output(k), pair),
        );
    })
}

fn down(gpu: &Gpu, op: &Compute) -> Kernel {
    let (bank, tiles) = (op.bank, Block::TILES);
    let blocks = padded(bank.width).div_ceil(tiles * TILE_ROWS);
    kernel(gpu, op, ("down", &[bank.down], blocks), |k, block, weights, pair| {
        let matrix = Matrix { layout: bank.down, rows: bank.width };
        let hidden = |coded| activation::named(k, "work_experts", coded, op.pairs(), bank.neurons);
        block.product(
            Weights { matrix, cols: bank.neurons, start: weights + bank.offsets()[1] },
            k.workgroup(1) * tiles,
            &|coded, row| hidden(coded) + pair(row) * row_bytes(coded, bank.neurons),
            (Epilogue::of_down(&bank, weights), &|row| op.result(k, pair(row))),
        );
    })
}

/// Turns the neurons' floats into what a folded `down` reads.
fn fold(gpu: &Gpu, op: &Compute, fold: Fold) -> Kernel {
    const THREADS: usize = 128;
    /// Workgroups that share a task's list.
    const STRIDE: usize = 8;
    let quads = padded(op.bank.neurons) / 4;
    let k = gpu.kernel(op.name("hadamard", &[]), [quads.div_ceil(THREADS), STRIDE, op.slots], THREADS);
    let (members, count) = task(&k, op);
    k.repeat(k.workgroup(1), count, STRIDE, |index| op.fold(&k, fold, members.at(index).int()));
    k.finish()
}
