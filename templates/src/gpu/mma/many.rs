//! Multiplies a block of rows in prefill. They pass through shared memory: one run is copied in while the one before is
//! multiplied.

use kernels_ir::{Builder, Int, Pointer};

use super::operands::{Octet, add_minimums};
use super::{Sweep, Tile, lane, zeros};
use crate::gpu::activation::RECORD_BYTES;
use crate::gpu::weights::Sums;

/// Spans in a run: enough work to cover the wait for the next, and as many as one `mma` on floats takes.
const RUN: usize = 4;

/// Where a staged row starts. The gaps put any four rows that are read together in different banks.
fn staged_offset<T>(row: T) -> T
where
    T: Copy + std::ops::Add<Output = T> + std::ops::Mul<usize, Output = T> + std::ops::Div<usize, Output = T>,
{
    row * ((RUN * RECORD_BYTES) | 32) + row / 4 * 32
}

pub(in crate::gpu) fn shared_bytes(rows: usize) -> usize {
    2 * staged_offset(rows)
}

/// The sums for each octet of so many rows, and each of the subgroup's tiles.
pub(in crate::gpu) fn multiply<'k>(
    k: &'k Builder,
    (staged, rows): (Pointer<'k>, usize),
    (tiles, float_mma): ([Tile<'k>; 2], bool),
    cols: usize,
    input: &dyn Fn(Int<'k>) -> Pointer<'k>,
) -> Vec<Vec<Sums<'k>>> {
    let (sweep, (g, t)) = (Sweep::new(cols, RUN), lane(k));
    let apart = float_mma && sweep.run == RUN;
    let tiles = tiles.map(|tile| Tile { has_minimums_apart: apart && tile.coding.minimums, ..tile });
    let buffer = |first: Int<'k>| staged + first / sweep.run % 2 * staged_offset(rows);
    // As many threads copy a row as the run has spans, so each copies three pieces.
    let (own_row, piece, at_once) =
        (k.thread() / sweep.run, k.thread() % sweep.run * 16, k.shape().threads as usize / sweep.run);
    let sources: Vec<_> = (0..rows).step_by(at_once).map(|first| (first, input(own_row + first))).collect();
    let stage = |first: Int<'k>| {
        for &(first_row, source) in &sources {
            let (from, to) = (source + first * RECORD_BYTES, buffer(first) + staged_offset(own_row));
            k.when(if first_row + at_once <= rows { k.int(0) } else { own_row + first_row }.below(rows), || {
                for offset in (0..3).map(|next| piece + 16 * sweep.run * next) {
                    k.stage(from + offset, to + staged_offset(first_row) + offset);
                }
            });
        }
    };
    let sums: Vec<_> = (0..rows / 8).map(|_| zeros(k, &tiles)).collect();
    k.barrier();
    stage(k.int(0));
    sweep.repeat(k, &tiles, (k.int(0), 1), |first, runs, load_next| {
        k.barrier();
        k.when((first + sweep.run).below(sweep.spans), || stage(first + sweep.run));
        load_next();
        let even = buffer(first) + staged_offset(t * 2);
        let rows = [buffer(first) + staged_offset(g), even, even + staged_offset(1)];
        for span in 0..sweep.run {
            let operands: Vec<_> = runs.iter().map(|run| run.unpack(first, span)).collect();
            for (octet, sums) in sums.iter().enumerate() {
                let x = Octet::load(k, &tiles, rows.map(|row| row + staged_offset(8 * octet) + span * RECORD_BYTES));
                operands.iter().zip(sums).for_each(|(operand, sums)| operand.add_product(&x, sums));
            }
        }
        for (octet, sums) in sums.iter().enumerate() {
            let record = rows[0] + staged_offset(8 * octet) + t * RECORD_BYTES;
            add_minimums(runs, record, sums);
        }
    });
    sums
}
