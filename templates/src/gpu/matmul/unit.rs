//! A *unit* of the columns without tensor cores: a span of codes for `dp4a`, or half a span of floats. This says how it is loaded,
//! how shared memory has it, and how it is multiplied.

use std::array::from_fn;

use kernels_ir::layout::{Coding, FloatType, Layout, SPAN, TILE_ROWS};
use kernels_ir::{Builder, Float, Int, Pointer};

use crate::gpu::activation::in_order;
use crate::gpu::scaling::groups;
use crate::gpu::weights::{CHUNK_SPANS, DOT_ORIGIN, Span, dot_start, scaled_pair, widened};

pub(super) const FLOAT_COLS: usize = SPAN / 2;

/// What one load or store moves.
pub(super) type Piece<'k> = [Int<'k>; 4];

/// One unit of two adjacent outputs.
#[derive(Clone, Copy)]
pub(super) struct Pair<'k> {
    pub k: &'k Builder,
    pub layout: Layout,
    pub tile: Pointer<'k>,
    pub unit: Int<'k>,
    /// The first output's place in the tile.
    pub first: Int<'k>,
}

/// How the sides' weights meet the activations.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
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

fn coding_of(layout: Layout) -> Option<Coding> {
    if let Layout::Coded(coding) = layout { Some(coding) } else { None }
}

impl<'k> Pair<'k> {
    fn span(self, coding: Coding) -> Span<'k> {
        Span::new(self.k, coding, self.tile, self.unit / CHUNK_SPANS, self.unit % CHUNK_SPANS, self.first)
    }

    /// For floats, the words of each column.
    pub fn load(self) -> Vec<Vec<Int<'k>>> {
        let float = match self.layout {
            Layout::Coded(coding) => return self.span(coding).load::<2>(),
            Layout::Float(float) => float,
        };
        let column = |col: usize| {
            let at = self.tile + ((self.unit * FLOAT_COLS + col) * TILE_ROWS + self.first) * float.bytes();
            if float == FloatType::F32 { at.ints::<2>().to_vec() } else { vec![at.int()] }
        };
        (0..FLOAT_COLS).map(column).collect()
    }
}

impl Method {
    pub fn of(layouts: impl Iterator<Item = Layout>) -> Self {
        let codings: Vec<Coding> = layouts.filter_map(coding_of).collect();
        let Some(groups) = codings.iter().copied().map(groups).max() else { return Self::Floats };
        let zero = codings[0].zero();
        match codings.iter().all(|coding| !coding.minimums && coding.zero() == zero) {
            true => Self::Started { zero: zero.into(), groups },
            false => Self::Biased { groups },
        }
    }

    pub fn is_coded(self) -> bool {
        self != Self::Floats
    }

    /// In a unit of a row.
    pub fn row_pieces(self) -> usize {
        if self.is_coded() { 3 } else { 4 }
    }

    /// How many [`Self::unpack`] gives.
    pub fn pieces(self, layout: Layout) -> usize {
        match (self, coding_of(layout)) {
            (Self::Biased { .. }, Some(coding)) => 4 + groups(coding),
            (_, Some(_)) => 5,
            (_, None) => 8,
        }
    }

    /// The weights of each output in turn, and then any scales and biases.
    pub fn unpack<'k>(self, pair: Pair<'k>, words: &[Vec<Int<'k>>]) -> Vec<Piece<'k>> {
        let coding = match pair.layout {
            Layout::Coded(coding) => coding,
            Layout::Float(float) => return unpack_floats(float, words),
        };
        let (quads, scalings) = pair.span(coding).unpack::<2>(words);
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
    pub fn prepare<'k>(self, k: &'k Builder, mut pieces: Vec<Piece<'k>>) -> Vec<Piece<'k>> {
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
    pub fn add_products<'k>(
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

fn unpack_floats<'k>(float: FloatType, columns: &[Vec<Int<'k>>]) -> Vec<Piece<'k>> {
    let weight = |col: usize, output: usize| match float {
        FloatType::F32 => columns[col][output],
        _ => widened(float, columns[col][0])[output].to_bits(),
    };
    (0..8).map(|piece| from_fn(|i| weight(piece % 4 * 4 + i, piece / 4))).collect()
}
