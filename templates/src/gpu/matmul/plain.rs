//! Multiplies a block without tensor cores: codes by `dp4a`, and floats as they are.
//!
//! The columns go in *turns* of two [units](super::unit). The workgroup unpacks those weights once
//! into shared memory, beside the activations, so the loop over the rows does nothing but load and multiply. The next turn's
//! loads are on their way meanwhile.

use std::array::from_fn;

use kernels_ir::layout::{SPAN, padded};
use kernels_ir::{Builder, Int, IntVariable, Pointer, Variable};

use super::unit::{FLOAT_COLS, Method, Pair, Piece};
use super::{Block, Input, Side};
use crate::gpu::activation::RECORD_BYTES;
use crate::gpu::weights::Sums;

const UNITS: usize = 2;
/// From one piece of a thread's weights to its next. Between them lie those of the other teams and pairs of outputs.
const PIECE_STRIDE: usize = 32 * 16;

/// In [`Loads`]: a unit of floats, for a row and for two outputs.
const MOST_WORDS: usize = 3 * FLOAT_COLS;

/// A workgroup's way through the columns.
struct Turns<'k, 'a> {
    block: &'a Block<'k>,
    sides: &'a [Side<'k>],
    method: Method,
    units: usize,
    /// The row of which this thread brings a unit.
    source: Pointer<'k>,
    /// The words of its [`Loads`], from one turn to the next.
    held: [IntVariable<'k>; MOST_WORDS],
}

/// What a thread brings to shared memory, as it was loaded.
#[derive(Default)]
struct Loads<'k> {
    row: Vec<Piece<'k>>,
    weights: Vec<Vec<Int<'k>>>,
}

/// The most pieces that two outputs have in a unit, and the bytes of a row's unit in shared memory. Those put the rows that
/// are read together in different banks.
fn sizes(coded: bool) -> (usize, usize) {
    if coded { (6, RECORD_BYTES) } else { (8, 4 * FLOAT_COLS + 16) }
}

/// Of one unit: each side's weights, and then the rows. The gap puts the two units in different banks.
fn unit_bytes(coded: bool, rows: usize) -> usize {
    let (pieces, row_bytes) = sizes(coded);
    2 * pieces * PIECE_STRIDE + rows * row_bytes + 64
}

pub(super) fn shared_bytes(coded: bool, rows: usize) -> usize {
    UNITS * unit_bytes(coded, rows)
}

/// A thread's `g` and `t`. NVIDIA's cards serve a wide load from shared memory twice as fast if every thread has the same address
/// as the one next to it, or every one as the one two away. So rows go by the first rule, and weights by the second.
pub(super) fn lane(k: &Builder) -> (Int<'_>, Int<'_>) {
    (k.thread() % 32 / 8 * 2 + k.thread() % 2, k.thread() / 2 % 4)
}

/// The sums for each eight rows, and each side. Either all the sides are coded, or none is.
pub(super) fn multiply<'k>(block: &Block<'k>, sides: &[Side<'k>], input: Input<'_, 'k>) -> Vec<Vec<Sums<'k>>> {
    let (Block { k, rows, .. }, method) = (*block, Method::of(sides.iter().map(|side| side.weights.matrix.layout)));
    let zeros = || sides.iter().map(|_| from_fn(|_| k.variable(0.0))).collect();
    let sums: Vec<Vec<Sums<'k>>> = (0..rows / 8).map(|_| zeros()).collect();
    let turns = Turns {
        block,
        sides,
        method,
        units: padded(sides[0].weights.cols) / if method.is_coded() { SPAN } else { FLOAT_COLS },
        source: input(method.is_coded(), k.thread() / UNITS),
        held: from_fn(|_| k.int_variable(0)),
    };
    // A device with narrow subgroups has no registers to spare for loading ahead.
    let early = (k.shape().subgroup >= 32).then(|| turns.fetch(k.int(0)));
    k.repeat(0, turns.units, UNITS, |first| {
        let (is_ahead, loads) = (early.is_some(), early.unwrap_or_else(|| turns.fetch(first)));
        k.barrier();
        turns.stage(first, loads);
        k.barrier();
        if is_ahead {
            k.when((first + UNITS).below(turns.units), || _ = turns.fetch(first + UNITS));
        }
        k.repeat(0, turns.due(first), 1, |unit| turns.add(unit, &sums));
    });
    sums
}

impl<'k> Turns<'k, '_> {
    /// Where one of a turn's units has a side's weights in shared memory, or after both the rows.
    fn place(&self, unit: Int<'k>, side: usize) -> Pointer<'k> {
        let coded = self.method.is_coded();
        self.block.staged + unit * unit_bytes(coded, self.block.rows) + side * sizes(coded).0 * PIECE_STRIDE
    }

    fn inside(&self, unit: Int<'k>) -> Int<'k> {
        if self.units.is_multiple_of(UNITS) { unit } else { unit.min(self.units - 1) }
    }

    /// What this thread brings of a side, if there is that side. Each half of the threads has one.
    fn pair(&self, side: usize, first: Int<'k>) -> Option<Pair<'k>> {
        let (k, side) = (self.block.k, self.sides.get(side)?);
        let (tile, unit) = (side.tile(k.thread() % 32 / 8), self.inside(first + k.thread() / 32 % UNITS));
        Some(Pair {
            k,
            layout: side.weights.matrix.layout,
            tile: side.weights.tile(tile),
            unit,
            first: k.thread() % 8 * 2,
        })
    }

    /// Starts the loads of the turn from unit `first`. Gives their form for each half of the threads.
    fn fetch(&self, first: Int<'k>) -> [Loads<'k>; 2] {
        let (k, pieces) = (self.block.k, self.method.row_pieces());
        from_fn(|side| {
            let mut loads = Loads::default();
            k.when((k.thread() / 64).equals(side), || {
                loads.row = load(self.source + self.inside(first + k.thread() % UNITS) * (16 * pieces), 16, pieces);
                loads.weights = self.pair(side, first).map(Pair::load).unwrap_or_default();
                loads.words().enumerate().for_each(|(index, word)| self.held[index].set(*word));
            });
            loads
        })
    }

    /// Unpacks what was fetched into shared memory.
    fn stage(&self, first: Int<'k>, halves: [Loads<'k>; 2]) {
        let (Block { k, rows, .. }, method) = (*self.block, self.method);
        let (thread, row_bytes) = (k.thread(), sizes(method.is_coded()).1);
        for (side, mut loads) in halves.into_iter().enumerate() {
            k.when((thread / 64).equals(side), || {
                loads.words().zip(self.held).for_each(|(word, held)| *word = held.get());
                if let Some(pair) = self.pair(side, first) {
                    let pieces = method.unpack(pair, &loads.weights);
                    store(self.place(thread / 32 % UNITS, side) + thread % 32 * 16, PIECE_STRIDE, pieces);
                }
                k.when(if 32 * (side + 1) <= rows { k.int(0) } else { thread / UNITS }.below(rows), || {
                    store(self.place(thread % UNITS, 2) + thread / UNITS * row_bytes, 16, method.prepare(k, loads.row));
                });
            });
        }
    }

    /// How many units of a turn this thread's team multiplies. One whose tiles lie past the matrix has none.
    fn due(&self, first: Int<'k>) -> Int<'k> {
        let (k, side) = (self.block.k, self.sides[0]);
        let units =
            if self.units.is_multiple_of(UNITS) { k.int(UNITS) } else { (k.int(self.units) - first).min(UNITS) };
        match side.weights.tiles() {
            tiles if tiles.is_multiple_of(Block::TILES) => units,
            tiles => side.tile(k.thread() / 32).below(tiles).select_int(units, 0),
        }
    }

    /// Adds the products of a unit that has been staged.
    fn add(&self, unit: Int<'k>, sums: &[Vec<Sums<'k>>]) {
        let (Block { k, rows, count, .. }, method) = (*self.block, self.method);
        let ((g, t), row_bytes) = (lane(k), sizes(method.is_coded()).1);
        let own = |(index, side): (usize, &Side<'k>)| {
            let (layout, at) = (side.weights.matrix.layout, self.place(unit, index) + (k.thread() / 32 * 8 + g) * 16);
            (layout, load(at, PIECE_STRIDE, method.pieces(layout)))
        };
        let weights: Vec<_> = self.sides.iter().enumerate().map(own).collect();
        let add = |row: usize| {
            let x = load(self.place(unit, 2) + (t * 2 + row) * row_bytes, 16, method.row_pieces());
            for ((layout, weights), sums) in weights.iter().zip(&sums[row / 8]) {
                let own = [sums[row % 2], sums[row % 2 + 2]];
                let new = method.add_products(k, *layout, weights, &x, own.map(Variable::get));
                own.into_iter().zip(new).for_each(|(sum, new)| sum.set(new));
            }
        };
        // Each quarter of the rows is passed over if the block ends before it.
        let step = (rows / 4).max(8);
        for first in (0..rows).step_by(step) {
            k.when(k.int(first).below(if first == 0 { k.int(1) } else { count }), || {
                (first..first + step).step_by(8).flat_map(|row| [row, row + 1]).for_each(add);
            });
        }
    }
}

fn load(at: Pointer<'_>, stride: usize, count: usize) -> Vec<Piece<'_>> {
    (0..count).map(|piece| (at + piece * stride).ints()).collect()
}

fn store<'k>(at: Pointer<'k>, stride: usize, pieces: Vec<Piece<'k>>) {
    pieces.into_iter().enumerate().for_each(|(index, piece)| (at + index * stride).set_ints(piece));
}

impl<'k> Loads<'k> {
    fn words(&mut self) -> impl Iterator<Item = &mut Int<'k>> {
        self.row.iter_mut().flatten().chain(self.weights.iter_mut().flatten())
    }
}
