//! Multiplies a block by 16-bit floats on tensor cores. The rows are rounded to f16 on their way.
//!
//! A span of the weights and of the rows is copied into shared memory while the one before is multiplied.

use std::array::from_fn;

use kernels_ir::layout::{FloatType, Layout, SPAN, TILE_ROWS, padded};
use kernels_ir::{Float, Int, Pointer, Variable};

use super::{Block, Input, Side};
use crate::gpu::HALF_MAX;
use crate::gpu::mma::lane;
use crate::gpu::weights::{Sums, widened};

/// The rows are divided by this first, so that numbers up to a million fit.
const HEADROOM: f32 = 16.0;
const COLUMN_BYTES: usize = 2 * TILE_ROWS;
const TILE_BYTES: usize = SPAN * COLUMN_BYTES;
const ROW_BYTES: usize = 2 * SPAN;
/// Threads that copy one row.
const ROW_THREADS: usize = SPAN / 4;

pub(super) fn takes(layout: Layout) -> bool {
    matches!(layout, Layout::Float(FloatType::F16 | FloatType::Bf16))
}

fn span_bytes(rows: usize) -> usize {
    Block::TILES * TILE_BYTES + rows * ROW_BYTES
}

pub(super) fn shared_bytes(rows: usize) -> usize {
    2 * span_bytes(rows)
}

/// From two adjacent outputs of each of two columns to the two columns of each output, as f16.
fn transposed<'k>(layout: Layout, [first, second]: [Int<'k>; 2]) -> [Int<'k>; 2] {
    if layout == Layout::Float(FloatType::F16) {
        return [(first & 0xffff) | (second << 16), (first >> 16) | (second & 0xffff_0000)];
    }
    let [first, second] = [first, second].map(|word| widened(FloatType::Bf16, word));
    from_fn(|output| first[output].pack_halves(second[output]))
}

/// The sums for each eight rows, and each side. A thread takes columns `8t..8t + 8` of each span.
pub(super) fn multiply<'k>(block: &Block<'k>, sides: [Side<'k>; 2], input: Input<'_, 'k>) -> Vec<Vec<Sums<'k>>> {
    let (Block { k, staged, rows, .. }, (g, t)) = (*block, lane(block.k));
    let (spans, thread, team) = (padded(sides[0].weights.cols) / SPAN, k.thread(), k.thread() / 32);
    let place = |span: Int<'k>| staged + span % 2 * span_bytes(rows);
    let tile = |span: Int<'k>, side: usize| place(span) + (team * 2 + side) * TILE_BYTES;
    let first_row = |span: Int<'k>| place(span) + Block::TILES * TILE_BYTES;

    let tiles = sides.map(|side| side.weights.tile(side.tile(team)));
    let copy_weights = |span: Int<'k>| {
        for (side, piece) in (0..2).flat_map(|side| [0, 32].map(|first| (side, thread % 32 + first))) {
            // The columns that a team reads together lie together, and so in different banks.
            let column = piece / 2 % 4 * 8 + piece / 8;
            k.stage(
                tiles[side] + span * TILE_BYTES + column * COLUMN_BYTES + piece % 2 * 16,
                tile(span, side) + piece * 16,
            );
        }
    };
    let own_rows = || (0..rows).step_by(Block::THREADS / ROW_THREADS).map(|first| thread / ROW_THREADS + first);
    let sources: Vec<Pointer<'k>> = own_rows().map(|row| input(false, row).at(thread % ROW_THREADS * 4)).collect();
    let load_rows = |span: Int<'k>| Vec::from_iter(sources.iter().map(|source| source.at(span * SPAN).floats::<4>()));
    let store_rows = |span: Int<'k>, loaded: Vec<[Float<'k>; 4]>| {
        for (row, floats) in own_rows().zip(loaded) {
            let [a, b, c, d] = floats.map(|x| (x * HEADROOM.recip()).min(HALF_MAX).max(-HALF_MAX));
            (first_row(span) + row * ROW_BYTES + thread % ROW_THREADS * 8)
                .set_ints([a.pack_halves(b), c.pack_halves(d)]);
        }
    };

    let zeros = || sides.iter().map(|_| from_fn(|_| k.variable(0.0))).collect();
    let sums: Vec<Vec<Sums<'k>>> = (0..rows / 8).map(|_| zeros()).collect();
    k.barrier();
    copy_weights(k.int(0));
    store_rows(k.int(0), load_rows(k.int(0)));
    k.repeat(0, spans, 1, |span| {
        k.barrier();
        k.when((span + 1).below(spans), || copy_weights(span + 1));
        let next = load_rows((span + 1).min(spans - 1));
        let weights = [0, 1].map(|side| {
            let word = |column: usize| (tile(span, side) + (t + 4 * column) * COLUMN_BYTES).at(g).int();
            [0, 2, 4, 6].map(|first| transposed(sides[side].weights.matrix.layout, [word(first), word(first + 1)]))
        });
        for (octet, sums) in sums.iter().enumerate() {
            let x = (first_row(span) + (g + 8 * octet) * ROW_BYTES + t * 16).ints::<4>();
            for (pairs, sums) in weights.iter().zip(sums) {
                let add = |sums, first: usize| {
                    k.mma_halves(from_fn(|i| pairs[first + i / 2][i % 2]), [x[first], x[first + 1]], sums)
                };
                let new = [0, 2].into_iter().fold(sums.map(Variable::get), add);
                sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
            }
        }
        store_rows(span + 1, next);
    });
    sums.iter().flatten().flatten().for_each(|sum| sum.set(sum.get() * HEADROOM));
    sums
}
