//! Multiplies a block without tensor cores: codes by `dp4a`, and floats as they are.
//!
//! The columns go two *units* at a time: a span of codes, or half a span of floats. The workgroup unpacks those weights once
//! into shared memory, beside the activations, so the loop over the rows does nothing but load and multiply. It waits for
//! memory while other workgroups compute.

use std::array::from_fn;

use kernels_ir::layout::{Coding, FloatType, Layout, SPAN, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Pointer, Variable};

use super::{Block, Input, Side};
use crate::gpu::activation::{RECORD_BYTES, in_order};
use crate::gpu::scaling::groups;
use crate::gpu::weights::{CHUNK_SPANS, DOT_ORIGIN, Span, Sums, dot_start, scaled_pair, widened};

const UNITS: usize = 2;
const FLOAT_COLS: usize = SPAN / 2;
/// From one piece of a thread's weights to its next. Between them lie those of the other teams and pairs of outputs.
const PIECE_STRIDE: usize = 32 * 16;

/// What one load or store moves.
type Piece<'k> = [Int<'k>; 4];

/// How the sides' weights meet the activations.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Floats,
    /// Every code is its value plus `zero`, and a dot product starts from what takes that off again. `groups` is the most
    /// that a span of any side has.
    Started {
        zero: usize,
        groups: usize,
    },
    /// Each group has a bias, which meets the sum of its activations.
    Biased {
        groups: usize,
    },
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
    let (Block { k, staged, rows, count, .. }, method) = (*block, Method::of(sides));
    let (coded, thread, (g, t)) = (method != Method::Floats, k.thread(), lane(k));
    let ((pieces, row_bytes), row_pieces) = (sizes(coded), if coded { 3 } else { 4 });
    let units = padded(sides[0].weights.cols) / if coded { SPAN } else { FLOAT_COLS };
    let place = |unit: Int<'k>, side: usize| staged + unit * unit_bytes(coded, rows) + side * pieces * PIECE_STRIDE;
    let inside = |unit: Int<'k>| if units.is_multiple_of(UNITS) { unit } else { unit.min(units - 1) };
    let zeros = || sides.iter().map(|_| from_fn(|_| k.variable(0.0))).collect();
    let sums: Vec<Vec<Sums<'k>>> = (0..rows / 8).map(|_| zeros()).collect();

    let source = input(coded, thread / UNITS);
    k.repeat(0, units, UNITS, |first| {
        k.barrier();
        for index in 0..2 {
            // Both kinds of load are in one scope, so that their waits overlap.
            k.when((thread / 64).equals(index), || {
                let own = source + inside(first + thread % UNITS) * (16 * row_pieces);
                let loaded = load(own, 16, row_pieces);
                if let Some(side) = sides.get(index) {
                    let (unit, tile) = (thread / 32 % UNITS, side.weights.tile(side.tile(thread % 32 / 8)));
                    let pieces =
                        method.unpack(k, side.weights.matrix.layout, tile, inside(first + unit), thread % 8 * 2);
                    store(place(unit, index) + thread % 32 * 16, PIECE_STRIDE, pieces);
                }
                k.when(if 32 * (index + 1) <= rows { k.int(0) } else { thread / UNITS }.below(rows), || {
                    store(place(thread % UNITS, 2) + thread / UNITS * row_bytes, 16, method.prepare(k, loaded));
                });
            });
        }
        k.barrier();

        let end = if units.is_multiple_of(UNITS) { k.int(UNITS) } else { (k.int(units) - first).min(UNITS) };
        k.repeat(0, end, 1, |unit| {
            let own = |(index, side): (usize, &Side<'k>)| {
                let (layout, at) = (side.weights.matrix.layout, place(unit, index) + (thread / 32 * 8 + g) * 16);
                (layout, load(at, PIECE_STRIDE, method.pieces(layout)))
            };
            let weights: Vec<_> = sides.iter().enumerate().map(own).collect();
            let add = |row: usize, sums: &[Sums<'k>]| {
                let x = load(place(unit, 2) + (t * 2 + row) * row_bytes, 16, row_pieces);
                for ((layout, weights), sums) in weights.iter().zip(sums) {
                    let own = [sums[row % 2], sums[row % 2 + 2]];
                    let new = method.add_products(k, *layout, weights, &x, own.map(Variable::get));
                    own.into_iter().zip(new).for_each(|(sum, new)| sum.set(new));
                }
            };
            // Each quarter of the rows is passed over if the block ends before it.
            let step = (rows / 4).max(8);
            for first in (0..rows).step_by(step) {
                k.when(k.int(first).below(if first == 0 { k.int(1) } else { count }), || {
                    (first..first + step)
                        .step_by(8)
                        .flat_map(|row| [row, row + 1])
                        .for_each(|row| add(row, &sums[row / 8]));
                });
            }
        });
    });
    sums
}

fn load(at: Pointer<'_>, stride: usize, count: usize) -> Vec<Piece<'_>> {
    (0..count).map(|piece| (at + piece * stride).ints()).collect()
}

fn store<'k>(at: Pointer<'k>, stride: usize, pieces: Vec<Piece<'k>>) {
    pieces.into_iter().enumerate().for_each(|(index, piece)| (at + index * stride).set_ints(piece));
}

fn coding_of(layout: Layout) -> Option<Coding> {
    if let Layout::Coded(coding) = layout { Some(coding) } else { None }
}

impl Method {
    fn of(sides: &[Side<'_>]) -> Self {
        let codings: Vec<Coding> = sides.iter().filter_map(|side| coding_of(side.weights.matrix.layout)).collect();
        let Some(groups) = codings.iter().copied().map(groups).max() else { return Self::Floats };
        let zero = codings[0].zero();
        match codings.iter().all(|coding| !coding.minimums && coding.zero() == zero) {
            true => Self::Started { zero: zero.into(), groups },
            false => Self::Biased { groups },
        }
    }

    /// How many [`Self::unpack`] gives.
    fn pieces(self, layout: Layout) -> usize {
        match (self, coding_of(layout)) {
            (Self::Biased { .. }, Some(coding)) => 4 + groups(coding),
            (_, Some(_)) => 5,
            (_, None) => 8,
        }
    }

    /// One unit of two adjacent outputs: the weights of each in turn, and then any scales and biases.
    fn unpack<'k>(
        self,
        k: &'k Builder,
        layout: Layout,
        tile: Pointer<'k>,
        unit: Int<'k>,
        first: Int<'k>,
    ) -> Vec<Piece<'k>> {
        let coding = match layout {
            Layout::Coded(coding) => coding,
            Layout::Float(float) => return unpack_floats(float, tile, unit, first),
        };
        let (quads, scalings) = Span::new(k, coding, tile, unit / CHUNK_SPANS, unit % CHUNK_SPANS, first).unpack::<2>();
        let mut pieces: Vec<Piece<'k>> = (0..4).map(|piece| from_fn(|i| quads[piece % 2 * 4 + i][piece / 2])).collect();
        if let Self::Biased { .. } = self {
            let floats = scalings.iter().map(|[a, b]| [a.scale, b.scale, a.bias(coding), b.bias(coding)]);
            pieces.extend(floats.map(|floats| floats.map(Float::to_bits)));
        } else {
            pieces.push(from_fn(|i| scalings[i / 2 % scalings.len()][i % 2].scale.to_bits()));
        }
        pieces
    }

    /// Changes a record's floats into its scale, that times the origin of dot products, and each group's start or sum.
    fn prepare<'k>(self, k: &'k Builder, mut pieces: Vec<Piece<'k>>) -> Vec<Piece<'k>> {
        let ([scale, whole, first, second], codes) = (pieces[2], in_order([pieces[0], pieces[1]]));
        let of_groups = match self {
            Self::Floats => return pieces,
            Self::Biased { groups: 1 } => [whole; 2],
            Self::Biased { .. } => [first, second],
            Self::Started { zero, groups } => from_fn(|group| {
                let own = codes[group % groups * 4..][..8 / groups].iter();
                dot_start(k) - own.fold(k.int(0), |sum, &quad| sum.add_dot4(k.int(zero * 0x0101_0101), quad))
            }),
        };
        pieces[2] = [scale, (scale.bits_to_float() * -DOT_ORIGIN).to_bits(), of_groups[0], of_groups[1]];
        pieces
    }

    /// Adds the products of two outputs' unit with a row's.
    fn add_products<'k>(
        self,
        k: &'k Builder,
        layout: Layout,
        weights: &[Piece<'k>],
        x: &[Piece<'k>],
        sums: [Float<'k>; 2],
    ) -> [Float<'k>; 2] {
        let float = Int::bits_to_float;
        let Some(coding) = coding_of(layout) else {
            let terms = |output: usize| weights[4 * output..][..4].iter().flatten().zip(x.iter().flatten());
            return from_fn(|output| terms(output).fold(sums[output], |sum, (&w, &x)| float(w).mul_add(float(x), sum)));
        };
        let (codes, [scale, origin, of_groups @ ..], own_groups) = (in_order([x[0], x[1]]), x[2], groups(coding));
        // The other side may have two groups, where this has one.
        let start = |group: usize| match self {
            Self::Started { groups, .. } if own_groups < groups => of_groups[0] + of_groups[1] - dot_start(k),
            Self::Started { .. } => of_groups[group],
            _ => dot_start(k),
        };
        let x_sum = |group: usize| match of_groups.map(float) {
            sums if self == (Self::Biased { groups: own_groups }) => sums[group],
            [first, second] => first + second,
        };
        from_fn(|output| {
            let dot = |group: usize| {
                let quads = group * 8 / own_groups..(group + 1) * 8 / own_groups;
                quads
                    .fold(start(group), |dot, quad| dot.add_dot4(weights[2 * output + quad / 4][quad % 4], codes[quad]))
            };
            let (dots, each) = (Vec::from_iter((0..own_groups).map(dot)), 0..own_groups);
            let (scales, sum): (Vec<_>, _) = match self {
                Self::Started { .. } => {
                    (each.map(|group| float(weights[4][2 * group + output])).collect(), sums[output])
                }
                _ => (
                    each.clone().map(|group| float(weights[4 + group][output])).collect(),
                    each.fold(sums[output], |sum, group| {
                        float(weights[4 + group][2 + output]).mul_add(x_sum(group), sum)
                    }),
                ),
            };
            if let Some(both) = scaled_pair(coding, &dots, &scales) {
                return both.mul_add(float(scale), sum);
            }
            let scaled = dots.into_iter().map(|dot| float(dot).mul_add(float(scale), float(origin)));
            scaled.zip(scales).fold(sum, |sum, (dot, scale)| dot.mul_add(scale, sum))
        })
    }
}

fn unpack_floats<'k>(float: FloatType, tile: Pointer<'k>, unit: Int<'k>, first: Int<'k>) -> Vec<Piece<'k>> {
    let column = |col: usize| {
        let at = tile + ((unit * FLOAT_COLS + col) * TILE_ROWS + first) * float.bytes();
        if float == FloatType::F32 { at.floats::<2>() } else { widened(float, at.int()) }
    };
    let columns: [_; FLOAT_COLS] = from_fn(column);
    (0..8).map(|piece| from_fn(|i| columns[piece % 4 * 4 + i][piece / 4].to_bits())).collect()
}
