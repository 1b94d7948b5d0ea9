//! Generates the unpacking of weights from their layout, and their products with one span of activations.

use std::array::from_fn;

use kernels_ir::layout::{Coding, Field, FloatType, LINE_BYTES, Layout, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Pointer, Variable};

use super::activation::{codes, scale_and_sums};
use super::scaling::{Scaling, groups, point_scalings, scalings};
use crate::{codebook, ops};

/// Spans in a *chunk* of 256 columns, which is whole blocks in every layout.
pub(super) const CHUNK_SPANS: usize = 8;

/// The sums of four adjacent rows of a tile, for one row of activations.
pub(super) type Sums<'k> = [Variable<'k>; 4];

/// A packed matrix.
#[derive(Clone, Copy)]
pub(super) struct Weights<'k> {
    pub matrix: ops::Matrix,
    pub cols: usize,
    pub start: Pointer<'k>,
}

impl<'k> Weights<'k> {
    /// The matrices of a gated product.
    pub fn halves(k: &'k Builder, op: &ops::Gated) -> [Self; 2] {
        [(0, op.gate), (1, op.up)].map(|(index, layout)| Self {
            matrix: ops::Matrix { layout, rows: op.neurons },
            cols: op.cols,
            start: matrix(k, index, layout, op.neurons, op.cols),
        })
    }

    pub fn tiles(self) -> usize {
        padded(self.matrix.rows) / TILE_ROWS
    }

    /// Tiles past the end repeat the last, and their results are dropped.
    pub fn tile(self, index: Int<'k>) -> Pointer<'k> {
        self.start + index.min(self.tiles() - 1) * self.matrix.layout.tile_bytes(self.cols)
    }
}

/// One span of some adjacent rows of a tile.
pub(super) struct Span<'k> {
    k: &'k Builder,
    coding: Coding,
    tile: Pointer<'k>,
    block: Pointer<'k>,
    /// The span's index in its block.
    index: Int<'k>,
    first_row: Int<'k>,
}

impl<'k> Span<'k> {
    pub fn new(
        k: &'k Builder,
        coding: Coding,
        tile: Pointer<'k>,
        chunk: Int<'k>,
        span: Int<'k>,
        first_row: Int<'k>,
    ) -> Self {
        let (block, index) = match coding.block_spans() {
            CHUNK_SPANS => (chunk, span),
            spans => (chunk * (CHUNK_SPANS / spans) + span / spans, span % spans),
        };
        let block = tile + coding.header_bytes() + block * coding.planes().block_bytes;
        Self { k, coding, tile, block, index, first_row }
    }

    pub fn line<const ROWS: usize>(&self, field: Field, line: Int<'k>) -> [Int<'k>; ROWS] {
        (self.block + field.offset + self.index * field.span_bytes() + line * LINE_BYTES + self.first_row * 4).ints()
    }

    /// All eight quads of the rows, as unsigned bytes, from the lines of each field.
    fn quads<const ROWS: usize>(&self, fields: &[Vec<Int<'k>>]) -> [[Int<'k>; ROWS]; 8] {
        from_fn(|quad| {
            from_fn(|row| {
                join(
                    self.coding,
                    self.coding.planes().fields().zip(fields).map(|(field, lines)| {
                        let (line, position) = field.locate(quad);
                        (field, lines[line * ROWS + row], position)
                    }),
                )
            })
        })
    }

    /// The block's scales for 2 or 4 rows, and then any minimums, in as few words as they fill.
    pub fn block_words<const ROWS: usize>(&self) -> Vec<Int<'k>> {
        let (planes, size) = (self.coding.planes(), self.coding.scale().bytes());
        let words = |plane: usize| {
            let at = self.block + plane + self.first_row * size;
            match ROWS * size {
                2 => vec![at.half()],
                4 => vec![at.int()],
                _ => at.ints::<2>().to_vec(),
            }
        };
        [planes.scales].into_iter().chain(self.coding.minimums.then_some(planes.minimums)).flat_map(words).collect()
    }

    /// The rows' factors, if the coding has any.
    pub fn factors<const ROWS: usize>(&self) -> Option<[Float<'k>; ROWS]> {
        (self.coding.header_bytes() > 0).then(|| self.tile.at(self.first_row).floats())
    }

    /// For each group of the span, a word with the rows' group scales, and one with any group minimums.
    pub fn group_words<const ROWS: usize>(&self) -> Vec<Int<'k>> {
        let (coding, planes) = (self.coding, self.coding.planes());
        let words = |group: usize| {
            let planes = [planes.group_scales].into_iter().chain(coding.minimums.then_some(planes.group_minimums));
            planes.map(move |plane| {
                let at = self.block + plane + (self.index * groups(coding) + group) * TILE_ROWS + self.first_row;
                if ROWS == 4 { at.int() } else { at.half() }
            })
        };
        (0..if coding.two_level && coding.codebook().is_none() { groups(coding) } else { 0 }).flat_map(words).collect()
    }

    /// What [`codebook::Span::of_rows`] takes, if the coding has a codebook.
    pub fn point_words<const ROWS: usize>(&self) -> Option<Vec<Int<'k>>> {
        self.coding.codebook().map(|book| codebook::load::<ROWS>(book, self.block, self.index, self.first_row))
    }

    /// The words of the block. Then come those of any points, or else of the groups and of each field.
    pub fn load<const ROWS: usize>(&self) -> Vec<Vec<Int<'k>>> {
        let mut words = vec![self.block_words::<ROWS>()];
        if let Some(points) = self.point_words::<ROWS>() {
            words.push(points);
            return words;
        }
        let lines =
            |field: Field| (0..field.bits).flat_map(|line| self.line::<ROWS>(field, self.k.int(line))).collect();
        // Whole words, since a device that loads no less would wait here to take them apart.
        words.push(Self { first_row: self.first_row / 4 * 4, ..*self }.group_words::<4>());
        words.extend(self.coding.planes().fields().map(lines));
        words
    }

    /// The rows' quads, and each group's scalings, from what [`Self::load`] gave.
    pub fn unpack<const ROWS: usize>(
        &self,
        words: &[Vec<Int<'k>>],
    ) -> ([[Int<'k>; ROWS]; 8], Vec<[Scaling<'k>; ROWS]>) {
        let Some(book) = self.coding.codebook() else {
            let groups = Vec::from_iter(words[1].iter().map(|&word| word >> (self.first_row % 4 * 8)));
            return (self.quads(&words[2..]), scalings(self.coding, &words[0], &groups, self.factors()));
        };
        let points = codebook::Span::of_rows(book, &words[1], self.index);
        let rows = points.map(|points| points.quads(self.k));
        (from_fn(|quad| from_fn(|row| rows[row][quad])), point_scalings(self.coding, &words[0], &points))
    }

    /// Adds the products of four rows with each of the activations' `records`.
    pub fn multiply(&self, records: impl Iterator<Item = Pointer<'k>>, sums: &[Sums<'k>]) {
        let (quads, scalings) = self.unpack::<4>(&self.load::<4>());
        let group_quads = 8 / scalings.len();
        for (record, sums) in records.zip(sums) {
            let (x, (x_scale, x_sums)) = (codes(record), scale_and_sums(record, scalings.len()));
            for (group, scalings) in scalings.iter().enumerate() {
                for (row, (scaling, sum)) in scalings.iter().zip(sums).enumerate() {
                    let range = group * group_quads..(group + 1) * group_quads;
                    let dot = range.fold(dot_start(self.k), |dot, quad| dot.add_dot4(quads[quad][row], x[quad]));
                    let biased = scaling.bias(self.coding).mul_add(x_sums[group], sum.get());
                    sum.set(scaled(dot, x_scale).mul_add(scaling.scale, biased));
                }
            }
        }
    }
}

/// Joins the fields of four codes into bytes, each of which is its value plus [`Coding::zero`]. A field comes as a word,
/// with the position of the wanted bits in its bytes.
pub(super) fn join<'k>(coding: Coding, parts: impl Iterator<Item = (Field, Int<'k>, usize)>) -> Int<'k> {
    let placed = parts.map(|(field, word, position)| {
        let moved =
            if position >= field.shift { word >> (position - field.shift) } else { word << (field.shift - position) };
        if field.bits == 8 { moved } else { moved & (0x0101_0101 * (usize::from(field.mask()) << field.shift)) }
    });
    decode(coding, placed.reduce(|a, b| a | b).expect("a coding has a field"))
}

/// Turns four codes into such bytes.
pub(super) fn decode(coding: Coding, codes: Int<'_>) -> Int<'_> {
    if coding.has_table() { codes.look_up(coding.table()) } else { codes }
}

/// Floats near this one are a whole number apart. A dot product that starts from its bits is therefore already a float,
/// which spares a conversion that runs at a quarter of the rate of a multiplication.
pub(super) const DOT_ORIGIN: f32 = 12_582_912.0;

/// What integer dot products start from.
pub(super) fn dot_start(k: &Builder) -> Int<'_> {
    k.int(DOT_ORIGIN.to_bits() as usize)
}

/// A dot product from [`dot_start`], times a scale whose last two bits are zero, as those of weights and of activations
/// are. Its product with the origin is then exact.
pub(super) fn scaled<'k>(dot: Int<'k>, scale: Float<'k>) -> Float<'k> {
    dot.bits_to_float().mul_add(scale, scale * -DOT_ORIGIN)
}

/// The sum of two groups' dot products times their scales, if it is close enough in two steps and not four. The first step
/// then rounds by about one of a product's units, which is lost among the activations' own rounding where codes are large.
pub(super) fn scaled_pair<'k>(coding: Coding, dots: &[Int<'k>], scales: &[Float<'k>]) -> Option<Float<'k>> {
    let (&[first, second], &[a, b]) = (dots, scales) else { return None };
    let origin = (a + b) * -DOT_ORIGIN;
    (coding.largest() >= 24).then(|| second.bits_to_float().mul_add(b, first.bits_to_float().mul_add(a, origin)))
}

/// The two 16-bit floats of a word.
pub(super) fn widened(float: FloatType, word: Int<'_>) -> [Float<'_>; 2] {
    match float {
        FloatType::F16 => [word, word >> 16].map(Int::half_to_float),
        _ => [word << 16, word & 0xffff_0000].map(Int::bits_to_float),
    }
}

/// Adds the products of four rows and four columns of float weights with each of the activations at `inputs`.
pub(super) fn multiply_floats<'k>(
    float: FloatType,
    tile: Pointer<'k>,
    quad: Int<'k>,
    first_row: Int<'k>,
    inputs: impl Iterator<Item = Pointer<'k>>,
    sums: &[Sums<'k>],
) {
    let columns: [[Float<'k>; 4]; 4] = from_fn(|col| {
        let at = tile + ((quad * 4 + col) * TILE_ROWS + first_row) * float.bytes();
        if float == FloatType::F32 {
            return at.floats();
        }
        let pairs = at.ints::<2>().map(|word| widened(float, word));
        from_fn(|row| pairs[row / 2][row % 2])
    });
    for (input, sums) in inputs.zip(sums) {
        let x = input.floats::<4>();
        for row in 0..4 {
            sums[row].set((0..4).fold(sums[row].get(), |sum, col| columns[col][row].mul_add(x[col], sum)));
        }
    }
}

/// The packed matrix `weights{index}`.
pub(super) fn matrix(k: &Builder, index: usize, layout: Layout, rows: usize, cols: usize) -> Pointer<'_> {
    k.buffer(&format!("weights{index}"), layout.matrix_bytes(rows, cols))
}
