//! Products with matrices that are stored by column: choose each row's columns, multiply them, and add up the parts.

use kernels_ir::layout::{Columns, Layout, SPAN, padded};
use kernels_ir::{BlockOp, Builder, Choice, CodedSpan, Int, Kernel, Pointer};

use super::{Cpu, LIGHT_ROWS, each_row, gate, routine, scale_rows, with_batch};
use crate::columns::{COUNTER_BYTES, ColumnGated, ColumnProduct, Factor, Halves, Sample, group_columns};
use crate::ops::Rows;
use crate::step::StepTable;

/// Work items that choose a row's columns, at most.
const CHOOSERS: usize = 8;
/// Decoding divides a matrix among work items by its columns, so that each reads long runs of memory. Every item adds
/// a row of partial sums to write and read, so there are only enough to keep the cores evenly busy.
const LEAST_CHUNKS: usize = 4;
const MOST_CHUNKS: usize = 16;
const LEAST_CHUNK_BYTES: usize = 128 << 10;
/// Prefill divides a matrix by its rows instead. This many of them, by [`STEP_COLS`], stay in the second-level cache.
const PART_ROWS: usize = 1024;
const STEP_COLS: usize = 256;
const PREFILL_BATCH: usize = 16;

/// The `index`th matrix of an operation, with its scratch memory.
#[derive(Clone, Copy)]
struct Work {
    rows: Rows,
    factor: Factor,
    index: usize,
}

impl Cpu {
    /// The size of an operation's `counters`.
    pub const COUNTERS_BYTES: usize = CHOOSERS * COUNTER_BYTES;

    pub fn column_product(op: &ColumnProduct) -> Vec<Kernel> {
        let work = Work { rows: op.rows, factor: op.factor, index: 0 };
        let sum = work.finish("column_sum", ("out", padded(op.factor.matrix.rows)), |k, row, first, len, out| {
            if !op.accumulate {
                k.block(BlockOp::Clear, &[out], &[len]);
            }
            work.add_parts(k, row, first, len, out);
        });
        vec![work.choose(), work.multiply(), sum]
    }

    pub fn column_gated(op: &ColumnGated) -> Vec<Kernel> {
        let work = |factor, index| Work { rows: op.rows, factor, index };
        let (works, width, up_start) = match op.halves {
            Halves::Stacked(both) => (vec![work(both, 0)], padded(both.matrix.rows) / 2, padded(both.matrix.rows) / 2),
            Halves::Apart([gate, up]) => (vec![work(gate, 0), work(up, 1)], padded(gate.matrix.rows), 0),
        };
        let gated = works[0].finish("column_gated", ("out_float", width), |k, row, first, len, out| {
            let [gates, ups] = [(works[0], 0), (works[works.len() - 1], up_start)].map(|(work, start)| {
                let sums = k.shared(4 * PART_ROWS);
                k.block(BlockOp::Clear, &[sums], &[len]);
                work.add_parts(k, row, first + start, len, sums);
                sums
            });
            gate(k, op.activation, [gates, ups], len);
            scale_rows(k, [out, gates], [0, 0], 1, len, 1.0, false);
        });
        works.iter().map(|work| work.choose()).chain(works.iter().map(|work| work.multiply())).chain([gated]).collect()
    }

    pub fn sample(op: &Sample) -> Kernel {
        let (k, width) = (routine("sample", [1, 1], op.rows, LIGHT_ROWS), padded(op.width));
        each_row(&k, op.rows, |row| {
            let pointers = ["out", "in_float"].map(|name| k.buffer(name, 4 * op.rows.capacity * width).at(row * width));
            scale_rows(&k, pointers, [0, 0], 1, width, 1.0, false);
        });
        k.finish()
    }
}

impl Work {
    fn matrix(self) -> Columns {
        self.factor.matrix
    }

    fn is_decoding(self) -> bool {
        self.rows.capacity <= LIGHT_ROWS
    }

    fn groups(self) -> usize {
        self.matrix().blocks * self.matrix().coding.block_groups()
    }

    /// The blocks in a chunk of columns, and the number of chunks.
    fn chunks(self) -> (usize, usize) {
        let matrix = self.matrix();
        let most = (2 * self.factor.cores.min(MOST_CHUNKS)).next_power_of_two().clamp(LEAST_CHUNKS, MOST_CHUNKS);
        let wanted = if self.is_decoding() { (matrix.len_bytes() / LEAST_CHUNK_BYTES).clamp(1, most) } else { 1 };
        let blocks = matrix.blocks.div_ceil(wanted);
        (blocks, matrix.blocks.div_ceil(blocks))
    }

    fn name(self, job: &str) -> String {
        format!("{job}_{}", Layout::Coded(self.matrix().coding))
    }

    fn weights(self, k: &Builder) -> Pointer<'_> {
        k.buffer(&format!("weights{}", self.index), self.matrix().len_bytes())
    }

    fn choices<'k>(self, k: &'k Builder, row: Int<'k>) -> Pointer<'k> {
        let row_bytes = (self.groups() + 1) * Choice::BYTES;
        k.buffer(&format!("work_choices{}", self.index), self.rows.capacity * row_bytes) + row * row_bytes
    }

    /// A row's partial sums: those of each chunk in turn.
    fn parts<'k>(self, k: &'k Builder, row: Int<'k>) -> Pointer<'k> {
        let row_floats = self.chunks().1 * self.matrix().stored_rows();
        k.buffer(&format!("work_parts{}", self.index), 4 * self.rows.capacity * row_floats).at(row * row_floats)
    }

    fn choose(self) -> Kernel {
        let (matrix, groups) = (self.matrix(), self.groups());
        let share = groups.div_ceil((matrix.cols / 512).clamp(1, CHOOSERS));
        let k = routine(&self.name("choose"), [groups.div_ceil(share), 1], self.rows, LIGHT_ROWS);
        let (first, values) = (k.workgroup(0) * share, k.shared(4 * (SPAN + 1)));
        each_row(&k, self.rows, |row| {
            let (choices, chosen) = (self.choices(&k, row), k.variable(0.0));
            let input = k.buffer("in_float", 4 * self.rows.capacity * padded(matrix.cols));
            let input = input.at(row * padded(matrix.cols));
            let threshold = self.factor.dense_bytes.map(|_| self.threshold(&k, row, input));
            k.repeat(first, (first + share).min(groups), 1, |group| {
                let count = self.choose_in(&k, (input, threshold), group, choices + group * Choice::BYTES, values);
                chosen.set(chosen.get() + count.to_float());
            });
            k.when(first.equals(0), || (choices + groups * Choice::BYTES + Choice::QUADS).set_ints([k.int(0)]));
            if let Some(dense_bytes) = self.factor.dense_bytes.filter(|_| self.is_decoding()) {
                let counters = k.buffer("counters", Cpu::COUNTERS_BYTES) + k.workgroup(0) * COUNTER_BYTES;
                // The index and every scale are read whatever is chosen.
                let once = |bytes: usize| first.equals(0).select_int(bytes, 0);
                add_wide(counters, chosen.get().round() * matrix.column_bytes() + once(matrix.codes_offset()));
                add_wide(counters + 8, once(dense_bytes));
            }
        });
        k.finish()
    }

    /// The bits of the least magnitude that a row keeps, since those are in the order of their values.
    fn threshold<'k>(self, k: &'k Builder, row: Int<'k>, input: Pointer<'k>) -> Int<'k> {
        let mut threshold = k.buffer("threshold", 4).float();
        if self.factor.is_relative {
            let (cols, sum) = (self.matrix().cols, k.variable(0.0));
            k.repeat(0, cols, 1, |col| {
                sum.set((sum.get().to_bits() + ((input.at(col).int() >> 16) & 0x7fff)).bits_to_float());
            });
            threshold = threshold * ((sum.get().to_bits() / cols) << 16).bits_to_float();
        }
        // Every later token attends heavily to the first, so an error there is paid for again and again.
        StepTable::new(k).row(row).position.equals(0).select_int(0, threshold.to_bits())
    }

    /// Writes a group's choice, and returns how many columns it has. No branch depends on an activation.
    fn choose_in<'k>(
        self,
        k: &'k Builder,
        (input, threshold): (Pointer<'k>, Option<Int<'k>>),
        group: Int<'k>,
        choice: Pointer<'k>,
        values: Pointer<'k>,
    ) -> Int<'k> {
        let (matrix, offsets) = (self.matrix(), choice + Choice::OFFSETS);
        let ([start, end], count) = (group_columns(matrix, self.weights(k), group), k.variable(0.0));
        k.block(BlockOp::Clear, &[values], &[k.int(SPAN)]);
        k.repeat(start, end, 1, |col| {
            let (bits, place) = (input.at(col).int(), count.get().to_bits());
            values.at(place).set_ints([bits]);
            offsets.at(place).set_ints([col * matrix.column_stride() + matrix.codes_offset()]);
            let step = threshold.map_or(k.int(1), |threshold| (bits & 0x7fff_ffff).below(threshold).select_int(0, 1));
            count.set((place + step).bits_to_float());
        });
        let count = count.get().to_bits();
        values.at(count).set_float(0.0);
        k.when(k.int(0).below(count), || {
            // Reading the last column again costs no more bytes.
            let last = offsets.at(count - 1).int();
            (0..3).for_each(|extra| offsets.at(count + extra).set_ints([last]));
        });
        (choice + Choice::QUADS).set_ints([(count + 3) / 4]);
        k.block(BlockOp::Quantise, &[choice, values], &[1, CodedSpan::BYTES, 4 * SPAN].map(|count| k.int(count)));
        count
    }

    fn multiply(self) -> Kernel {
        let (matrix, (chunk_blocks, chunks)) = (self.matrix(), self.chunks());
        let (coding, stored_rows) = (matrix.coding, matrix.stored_rows());
        let (part_rows, batch) =
            if self.is_decoding() { (stored_rows, LIGHT_ROWS) } else { (PART_ROWS, PREFILL_BATCH) };
        let k = routine(&self.name("columns"), [chunks, stored_rows.div_ceil(part_rows)], self.rows, batch);
        let (first_block, first) = (k.workgroup(0) * chunk_blocks, k.workgroup(1) * part_rows);
        let (end_block, len) =
            ((first_block + chunk_blocks).min(matrix.blocks), (k.int(stored_rows) - first).min(part_rows));
        let (weights, step) = (self.weights(&k), STEP_COLS / coding.block_cols());
        let block_sums = k.shared(8 * part_rows);
        let sums = |row| self.parts(&k, row).at(k.workgroup(0) * stored_rows + first);
        with_batch(&k, self.rows, batch, |first_row, count| {
            k.repeat(first_row, first_row + count, 1, |row| k.block(BlockOp::Clear, &[sums(row)], &[len]));
            k.block(BlockOp::Clear, &[block_sums], &[len]);
            k.repeat(first_block, end_block, step, |start| {
                k.repeat(first_row, first_row + count, 1, |row| {
                    k.repeat(start, (start + step).min(end_block), 1, |block| {
                        let choices = self.choices(&k, row) + block * (coding.block_groups() * Choice::BYTES);
                        let scales = block * matrix.block_scale_bytes() + matrix.scales_offset();
                        let counts = [first, len, k.int(stored_rows), scales];
                        k.block(BlockOp::ColumnProduct(coding), &[sums(row), block_sums, weights, choices], &counts);
                    });
                });
            });
        });
        k.finish()
    }

    /// A routine that calls `body` with each row, a run of its results as their first and their number, and their place.
    fn finish(
        self,
        name: &str,
        (out, width): (&str, usize),
        body: impl for<'k> FnOnce(&'k Builder, Int<'k>, Int<'k>, Int<'k>, Pointer<'k>),
    ) -> Kernel {
        let k = routine(name, [width.div_ceil(PART_ROWS), 1], self.rows, LIGHT_ROWS);
        let (out, first) = (k.buffer(out, 4 * self.rows.capacity * width), k.workgroup(0) * PART_ROWS);
        let len = (k.int(width) - first).min(PART_ROWS);
        each_row(&k, self.rows, |row| body(&k, row, first, len, out.at(row * width + first)));
        k.finish()
    }

    fn add_parts<'k>(self, k: &'k Builder, row: Int<'k>, first: Int<'k>, len: Int<'k>, out: Pointer<'k>) {
        let strides = [0, 4 * self.matrix().stored_rows()];
        scale_rows(k, [out, self.parts(k, row).at(first)], strides, self.chunks().1, len, 1.0, true);
    }
}

/// Adds to a count of 64 bits.
fn add_wide<'k>(count: Pointer<'k>, addend: Int<'k>) {
    let [low, high] = count.ints();
    count.set_ints([low + addend, high + (low + addend).below(low).select_int(1, 0)]);
}
