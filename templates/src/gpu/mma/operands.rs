//! A thread's shares of an `mma`'s operands, and their product.

use std::array::from_fn;

use kernels_ir::layout::{Coding, Field, SPAN};
use kernels_ir::{Builder, Float, Int, Pointer, Variable};

use super::{Tile, lane};
use crate::codebook;
use crate::gpu::scaling::{Scaling, groups, point_scalings, scalings};
use crate::gpu::weights::{CHUNK_SPANS, Span, Sums, dot_start, join, scaled, scaled_pair};

/// Some adjacent spans of a tile, as they were loaded.
pub(super) struct Run<'k> {
    k: &'k Builder,
    coding: Coding,
    factors: Option<[Float<'k>; 2]>,
    /// For each block that the run touches.
    blocks: Vec<Vec<Int<'k>>>,
    groups: Vec<Vec<Int<'k>>>,
    codes: Vec<Vec<Int<'k>>>,
    /// Where minimums are applied apart: the words of the block and of the groups, for span `t`.
    own: Option<[Vec<Int<'k>>; 2]>,
}

/// One span of a tile, unpacked.
pub(super) struct Operand<'k> {
    k: &'k Builder,
    coding: Coding,
    values: [Int<'k>; 4],
    scalings: Vec<[Scaling<'k>; 2]>,
}

/// One span of eight rows of activations.
pub(super) struct Octet<'k> {
    codes: [Int<'k>; 2],
    /// For rows `2t` and `2t + 1`, as many of the record's floats as the weights call for.
    floats: [Vec<Float<'k>>; 2],
}

impl<'k> Run<'k> {
    pub fn load(
        k: &'k Builder,
        Tile { coding, start, has_minimums_apart }: Tile<'k>,
        first: Int<'k>,
        len: usize,
    ) -> Self {
        let (g, t) = lane(k);
        let span = |next: Int<'k>| Span::new(k, coding, start, first / CHUNK_SPANS, first % CHUNK_SPANS + next, g * 2);
        let spans: Vec<Span<'k>> = (0..len).map(|next| span(k.int(next))).collect();
        // A thread needs quads `t` and `t + 4`, which share a line unless the codes are whole bytes.
        let lines = |field: Field| if field.bits == 8 { vec![t, t + 4] } else { vec![t % field.bits] };
        let codes = |span: &Span<'k>| {
            let words = |field| lines(field).into_iter().flat_map(move |line| span.line::<2>(field, line));
            span.point_words::<2>().unwrap_or_else(|| coding.planes().fields().flat_map(words).collect())
        };
        Self {
            k,
            coding,
            codes: spans.iter().map(codes).collect(),
            groups: spans.iter().map(Span::group_words::<2>).collect(),
            blocks: spans.iter().step_by(coding.block_spans()).map(Span::block_words::<2>).collect(),
            factors: spans[0].factors(),
            own: has_minimums_apart.then(|| [span(t).block_words::<2>(), span(t).group_words::<2>()]),
        }
    }

    pub fn words(&mut self) -> impl Iterator<Item = &mut Int<'k>> {
        self.codes
            .iter_mut()
            .chain(&mut self.groups)
            .chain(&mut self.blocks)
            .chain(self.own.iter_mut().flatten())
            .flatten()
    }

    /// `first` is the run's first span in the row.
    pub fn unpack(&self, first: Int<'k>, span: usize) -> Operand<'k> {
        let (coding, words, t) = (self.coding, &self.codes[span], lane(self.k).1);
        let block = &self.blocks[span / coding.block_spans()];
        // Signed values leave only the minimums to be applied apart. No byte carries into the next.
        let signed = |bytes: Int<'k>| match usize::from(coding.zero()) {
            0 => bytes,
            zero => (bytes + (128 - zero) * 0x0101_0101) ^ 0x8080_8080,
        };
        if let Some(book) = coding.codebook() {
            // Saying that the run is aligned makes most of the shifts constant.
            let points = codebook::Span::of_rows(book, words, first / self.codes.len() * self.codes.len() + span);
            let rows = points.map(|points| points.two_quads(self.k, t));
            let values = from_fn(|i| signed(rows[i % 2][i / 2]));
            return Operand { k: self.k, coding, values, scalings: point_scalings(coding, block, &points) };
        }
        let value = |i: usize| {
            let parts = coding.planes().fields().enumerate().map(|(index, field)| match field.bits {
                8 => (field, words[i], 0),
                4 => (field, words[2 * index + i % 2], i / 2 * 4),
                bits => (field, words[2 * index + i % 2] >> (t / bits * bits), i / 2 * 4),
            });
            signed(join(coding, parts))
        };
        let mut scalings = scalings(coding, block, &self.groups[span], self.factors);
        // A factor has all 24 bits, and `scaled` takes 22.
        for Scaling { scale, .. } in scalings.iter_mut().flatten().filter(|_| self.factors.is_some()) {
            *scale = (scale.to_bits() & 0xffff_fffc).bits_to_float();
        }
        scalings.iter_mut().flatten().filter(|_| self.own.is_some()).for_each(|scaling| scaling.minimum = None);
        Operand { k: self.k, coding, values: from_fn(value), scalings }
    }
}

impl<'k> Octet<'k> {
    /// `records` are those of rows `g`, `2t` and `2t + 1`.
    pub fn load(k: &'k Builder, tiles: &[Tile<'k>], [own, even, odd]: [Pointer<'k>; 3]) -> Self {
        let summed_groups = tiles
            .iter()
            .filter(|tile| tile.coding.minimums && !tile.has_minimums_apart)
            .map(|tile| groups(tile.coding))
            .max();
        let floats = |record: Pointer<'k>| match summed_groups {
            None => vec![(record + SPAN).float()],
            Some(1) => (record + SPAN).floats::<2>().to_vec(),
            Some(_) => (record + SPAN).floats::<4>().to_vec(),
        };
        Self { codes: (own + lane(k).1 * 8).ints(), floats: [floats(even), floats(odd)] }
    }
}

impl<'k> Operand<'k> {
    pub fn add_product(&self, x: &Octet<'k>, sums: &Sums<'k>) {
        let groups = self.scalings.len();
        let halves = self.values.chunks(4 / groups).zip(x.codes.chunks(2 / groups));
        let all: Vec<_> = halves.map(|(a, b)| self.k.mma(a, b, dot_start(self.k))).collect();
        for (index, sum) in sums.iter().enumerate() {
            let (scalings, floats) = (self.scalings.iter().map(|rows| rows[index / 2]), &x.floats[index % 2]);
            for (group, Scaling { minimum, .. }) in scalings.clone().enumerate() {
                minimum.into_iter().for_each(|minimum| sum.add_product(minimum, floats[groups + group]));
            }
            let (dots, scales): (Vec<_>, Vec<_>) =
                all.iter().zip(scalings).map(|(dots, own)| (dots[index], own.scale)).unzip();
            match scaled_pair(self.coding, &dots, &scales) {
                Some(both) => sum.add_product(both, floats[0]),
                None => {
                    dots.into_iter().zip(scales).for_each(|(dot, scale)| sum.add_product(scaled(dot, scale), floats[0]))
                }
            }
        }
    }
}

/// Adds the products of each run's minimums with the sums of an octet's activations, four spans to an `mma`. That spares a third
/// of the multiplications that limit prefill, and rounds those two factors to 11 bits. `record` is span `t` of row `g`.
pub(super) fn add_minimums<'k>(runs: &[Run<'k>], record: Pointer<'k>, sums: &[Sums<'k>]) {
    let rounded = |float: Float<'k>| (float.to_bits() + (1 << 12)).bits_to_float();
    let mut x_sums: [Option<Float<'k>>; 3] = [None; 3];
    for (run, sums) in runs.iter().zip(sums) {
        let scalings = run.own.iter().flat_map(|[block, groups]| scalings::<2>(run.coding, block, groups, None));
        for (group, rows) in scalings.enumerate() {
            let index = groups(run.coding) - 1 + group;
            let x_sum = *x_sums[index].get_or_insert_with(|| rounded((record + SPAN).at(1 + index).float()));
            let minimums = rows.map(|row| rounded(row.minimum.expect("only minimums are set apart")));
            let new = run.k.mma_floats(minimums, x_sum, sums.map(Variable::get));
            sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
        }
    }
}
