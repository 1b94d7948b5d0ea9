//! Kernels for matrices that are stored by column: a product for decoding, and their conversion to tiles for prefill.
//!
//! A word of a column holds four adjacent rows, so in both a thread takes four rows and walks along the columns.

use std::array::from_fn;

use kernels_ir::layout::{BAND_ROWS, Columns, Field, LINE_BYTES, Layout, SPAN, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Kernel, Pointer};

use super::Gpu;
use super::activation::Output;
use super::weights::decode;
use crate::columns::{HotProduct, Spread, Tile, count_ones, group_columns};
use crate::ops::Forms;
use crate::reduce::sum;
use crate::step::StepTable;

/// Threads that cover a band.
const BAND_THREADS: usize = BAND_ROWS / 4;
/// Such teams in a workgroup of the product. Each takes every so-many groups of columns.
const TEAMS: usize = 16;
/// Floats from this one to twice it have a code as the top byte of their fraction. Writing it there spares a conversion
/// that runs at a quarter of the rate of a multiplication.
const CODE_ORIGIN: f32 = 256.0;

/// Four adjacent rows of a matrix.
#[derive(Clone, Copy)]
struct Quad<'k> {
    matrix: Columns,
    weights: Pointer<'k>,
    row: Int<'k>,
}

impl<'k> Quad<'k> {
    /// The rows whose codes are the `word`th of a band's line.
    fn new(k: &'k Builder, matrix: Columns, band: Int<'k>, word: Int<'k>) -> Self {
        let row = band * BAND_ROWS + word % 4 * 16 + word / 4 * 4;
        Self { matrix, weights: k.buffer("weights0", matrix.len_bytes()), row }
    }

    /// A field of the four codes of a stored column, at the bottom of each byte.
    fn field(self, field: Field, col: Int<'k>) -> Int<'k> {
        let Self { matrix, row, .. } = self;
        let (coding, word) = (matrix.coding, row / 4 % 4 * 4 + row / 16 % 4);
        let bit = row % coding.run_rows() / BAND_ROWS * field.bits;
        let line = row / coding.run_rows() * coding.run_bytes() + coding.run_offset(field) + bit / 8 * LINE_BYTES;
        let word = (self.weights + matrix.codes_offset() + col * matrix.column_stride() + line).at(word).int();
        if field.bits == 8 { word } else { (word >> (bit % 8)) & (0x0101_0101 * usize::from(field.mask())) }
    }

    /// The four codes of a stored column, as unsigned bytes from which [`zero`] is taken away.
    fn codes(self, col: Int<'k>) -> Int<'k> {
        let fields = self.matrix.coding.planes().fields().map(|field| self.field(field, col) << field.shift);
        decode(self.matrix.coding, fields.reduce(|a, b| a | b).expect("a coding has a field"))
    }

    /// The rows' place in a plane of a block's scales, where each takes `size` bytes.
    fn scales(self, block: Int<'k>, plane: Int<'k>, size: usize) -> Pointer<'k> {
        let matrix = self.matrix;
        self.weights
            + matrix.scales_offset()
            + block * matrix.block_scale_bytes()
            + plane * matrix.stored_rows()
            + self.row * size
    }

    /// A group's scale for each row, and its minimum if it has one.
    fn affines(self, k: &'k Builder, group: Int<'k>) -> [(Float<'k>, Option<Float<'k>>); 4] {
        let (coding, planes) = (self.matrix.coding, self.matrix.coding.scale_planes());
        let (block, own) = (group / coding.block_groups(), group % coding.block_groups());
        let read = |halves: usize, bytes: usize, widen: fn(Int<'k>, usize) -> Int<'k>| -> [Float<'k>; 4] {
            let halves = self.scales(block, k.int(halves), 2).ints::<2>();
            let bytes = coding.two_level.then(|| self.scales(block, own + bytes, 1).int());
            from_fn(|row| {
                let half = (halves[row / 2] >> (row % 2 * 16)).half_to_float();
                bytes.map_or(half, |bytes| half * widen(bytes, row).to_float())
            })
        };
        let scales = read(planes.scales, 0, Int::signed_byte);
        let minimums = coding.minimums.then(|| read(planes.minimums, planes.group_minimums, Int::byte));
        from_fn(|row| {
            (
                if coding.factor() == 1.0 { scales[row] } else { scales[row] * coding.factor() },
                minimums.map(|all| all[row]),
            )
        })
    }
}

/// Puts constants in shared memory. Each subgroup's first thread writes a share of them.
fn bake<'k>(k: &'k Builder, words: &[u32]) -> Pointer<'k> {
    let (table, subgroup) = (k.shared(4 * words.len().next_multiple_of(4)), k.shape().subgroup as usize);
    let share = words.len().div_ceil(k.shape().threads as usize / subgroup).next_multiple_of(4);
    for (writer, words) in words.chunks(share).enumerate() {
        k.when(k.thread().equals(writer * subgroup), || {
            for (index, four) in words.chunks(4).enumerate() {
                let four: [Int<'k>; 4] = from_fn(|i| k.int(four.get(i).map_or(0, |&word| word as usize)));
                table.at(writer * share + 4 * index).set_ints(four);
            }
        });
    }
    k.barrier();
    table
}

impl Gpu {
    /// A workgroup takes a band. Those of one run read the same lines at the same time, so memory is read once.
    pub fn hot_product(&self, op: &HotProduct) -> Kernel {
        let (matrix, rows, width) = (op.matrix, op.rows.capacity, padded(op.matrix.rows));
        let name = format!("hot_neurons_{}_{width}x{}_r{rows}", Layout::Coded(matrix.coding), matrix.cols);
        let k = self.kernel(name, [width.div_ceil(BAND_ROWS), 1, 1], TEAMS * BAND_THREADS);
        let (index, count) = (bake(&k, &op.index), StepTable::new(&k).count(op.rows));
        let (team, quad) =
            (k.thread() / BAND_THREADS, Quad::new(&k, matrix, k.workgroup(0), k.thread() % BAND_THREADS));
        let input = k.buffer("in_float", 4 * rows * padded(matrix.cols));
        // Rows past the step's count repeat its last row, and their results are dropped.
        let inputs: Vec<_> = (0..rows).map(|row| input.at((count - 1).min(row) * padded(matrix.cols))).collect();
        let variables = || -> Vec<[_; 4]> { (0..rows).map(|_| from_fn(|_| k.variable(0.0))).collect() };
        let totals = variables();
        k.repeat(team, matrix.blocks * matrix.coding.block_groups(), TEAMS, |group| {
            let [start, end] = group_columns(matrix, index, group);
            k.when(start.below(end), || {
                let (affines, dots) = (quad.affines(&k, group), variables());
                let input_sums: Vec<_> = (0..rows).map(|_| k.variable(0.0)).collect();
                // Four columns at a time keep enough loads in flight. Those past the end count for nothing.
                k.repeat(start, end, 4, |first| {
                    let columns: [_; 4] = from_fn(|i| (first + i).min(end - 1)).map(|col| (col, quad.codes(col)));
                    for (i, (col, codes)) in columns.into_iter().enumerate() {
                        let origin = CODE_ORIGIN.to_bits() as usize;
                        let codes: [_; 4] = from_fn(|row| ((codes.byte(row) << 15) | origin).bits_to_float());
                        for ((input, dots), input_sum) in inputs.iter().zip(&dots).zip(&input_sums) {
                            let x = input.at(col).float();
                            let x = if i == 0 { x } else { (first + i).below(end).select(x, 0.0) };
                            input_sum.set(input_sum.get() + x);
                            dots.iter().zip(codes).for_each(|(dot, code)| dot.add_product(code, x));
                        }
                    }
                });
                for ((totals, dots), input_sum) in totals.iter().zip(&dots).zip(&input_sums) {
                    for ((total, dot), (scale, minimum)) in totals.iter().zip(dots).zip(affines) {
                        total.add_product(
                            input_sum.get().mul_add(-CODE_ORIGIN - f32::from(matrix.coding.zero()), dot.get()),
                            scale,
                        );
                        minimum.into_iter().for_each(|minimum| total.add_product(minimum, input_sum.get()));
                    }
                }
            });
        });
        // One row at a time, so that shared memory does not limit how many workgroups are resident.
        let partials = k.shared(4 * TEAMS * BAND_ROWS);
        for (row, totals) in totals.into_iter().enumerate() {
            partials.at(team * BAND_ROWS + quad.row % BAND_ROWS).set_floats(totals.map(|total| total.get()));
            k.barrier();
            let place = k.workgroup(0) * BAND_ROWS + k.thread();
            k.when(k.thread().below(BAND_ROWS).and(place.below(width)).and(k.int(row).below(count)), || {
                let out = k.buffer("out", 4 * rows * width).at(place + row * width);
                let parts = (0..TEAMS).map(|team| partials.at(k.thread() + team * BAND_ROWS).float());
                out.set_float(sum(parts.chain(op.accumulate.then(|| out.float()))));
            });
            k.barrier();
        }
        k.finish()
    }

    /// A thread rewrites one span of four rows.
    pub fn tile(&self, op: &Tile) -> Kernel {
        const THREADS: usize = 128;
        let (matrix, coding, layout) = (op.matrix, op.matrix.coding, Layout::Coded(op.matrix.coding));
        let (rows, block_spans) = (padded(matrix.rows), coding.block_cols() / SPAN);
        let grid = [(matrix.stored_rows() / 4).div_ceil(THREADS), matrix.width() / SPAN, 1];
        let k = self.kernel(format!("tile_{layout}_{rows}x{}", matrix.width()), grid, THREADS);
        let (thread, span) = (k.workgroup(0) * THREADS + k.thread(), k.workgroup(1));
        let quad = Quad::new(&k, matrix, thread / BAND_THREADS, thread % BAND_THREADS);
        let (block, place, lane) = (span / block_spans, span % block_spans, quad.row % TILE_ROWS);
        let (planes, stored) = (coding.planes(), coding.scale_planes());
        let tiles = k.buffer("out", layout.matrix_bytes(rows, matrix.width()));
        let out = tiles + quad.row / TILE_ROWS * layout.tile_bytes(matrix.width()) + block * planes.block_bytes;
        k.when(quad.row.below(rows), || {
            let [mask, start] = (quad.weights + span * 8).ints();
            for field in planes.fields() {
                let (mut lines, mut next) = (vec![[k.int(0); 4]; field.bits], start);
                for col in 0..SPAN {
                    let (is_stored, (line, position)) = ((mask >> col) & 1, field.locate(col / 4));
                    let codes = quad.field(field, next.min(matrix.cols - 1)) * is_stored;
                    lines[line] = from_fn(|row| lines[line][row] | (codes.byte(row) << (col % 4 * 8 + position)));
                    next = next + is_stored;
                }
                for (line, words) in lines.into_iter().enumerate() {
                    (out + field.offset + place * field.span_bytes() + line * LINE_BYTES).at(lane).set_ints(words);
                }
            }
            let span_groups = if coding.two_level { SPAN / usize::from(coding.group) } else { 0 };
            let kinds = [(0, planes.group_scales, stored.scales, planes.scales)].into_iter().chain(
                coding.minimums.then_some((
                    stored.group_minimums,
                    planes.group_minimums,
                    stored.minimums,
                    planes.minimums,
                )),
            );
            for (from_bytes, to_bytes, from_halves, to_halves) in kinds {
                for group in (0..span_groups).map(|group| place * span_groups + group) {
                    (out + to_bytes + group * TILE_ROWS + lane)
                        .set_ints(quad.scales(block, group + from_bytes, 1).ints::<1>());
                }
                k.when(place.equals(0), || {
                    (out + to_halves + lane * 2).set_ints(quad.scales(block, k.int(from_halves), 2).ints::<2>());
                });
            }
        });
        k.finish()
    }

    pub fn spread(&self, op: &Spread) -> Kernel {
        let (matrix, quads) = (op.matrix, op.matrix.width() / 4);
        let k = self.per_quad("spread", op.rows, matrix.width());
        let (row, quad) = (k.workgroup(1), k.workgroup(0) * k.shape().threads as usize + k.thread());
        k.when(row.below(StepTable::new(&k).count(op.rows)), || {
            let input = k.buffer("in_float", 4 * op.rows.capacity * padded(matrix.cols)).at(row * padded(matrix.cols));
            let [mask, start] = (k.buffer("weights0", matrix.scales_offset()) + quad.min(quads - 1) / 8 * 8).ints();
            let values = from_fn(|i| {
                let bit = quad % 8 * 4 + i;
                let col = start + count_ones(mask & ((k.int(1) << bit) - 1));
                ((mask >> bit) & 1).equals(1).select(input.at(col.min(matrix.cols - 1)).float(), 0.0)
            });
            let output = Output::new(&k, Forms { float: false, coded: true }, op.rows.capacity, matrix.width());
            output.store(row, quad, values, quad.below(quads));
        });
        k.finish()
    }
}
