//! Kernels that count and sample what fires.

use kernels_ir::layout::{SPAN, padded};
use kernels_ir::{Builder, Float, Int, Kernel};

use super::Gpu;
use super::activation::{RECORD_BYTES, code_word, named, row_bytes};
use crate::ops::Rows;
use crate::step::StepTable;
use crate::taps::{CountExperts, CountNeurons, SampleRows, count_quad, decode};

const THREADS: usize = 64;

/// Four consecutive values of a row of the activation `in`.
fn read_quad<'k>(k: &'k Builder, coded: bool, rows: Rows, width: usize, [row, quad]: [Int<'k>; 2]) -> [Float<'k>; 4] {
    let row = named(k, "in", coded, rows.capacity, width) + row * row_bytes(coded, width);
    let record = row + quad / 8 * RECORD_BYTES;
    if coded { decode(code_word(record, quad), record + SPAN) } else { (row + quad * 16).floats() }
}

impl Gpu {
    /// A kernel that runs `each` in a thread for each of `count` items, and in `layers` such runs of threads.
    fn per_item(
        &self,
        name: String,
        [count, layers]: [usize; 2],
        each: impl for<'k> FnOnce(&'k Builder, Int<'k>),
    ) -> Vec<Kernel> {
        let k = self.kernel(name, [count.div_ceil(THREADS), layers, 1], THREADS);
        let item = k.workgroup(0) * THREADS + k.thread();
        k.when(item.below(count), || each(&k, item));
        vec![k.finish()]
    }

    pub fn count_neurons(&self, op: &CountNeurons) -> Vec<Kernel> {
        let name = format!("count_neurons_{}_r{}", op.neurons, op.rows.capacity);
        self.per_item(name, [padded(op.neurons) / 4, 1], |k, quad| {
            count_quad(k, op, quad * 4, |row| read_quad(k, op.coded, op.rows, op.neurons, [row, quad]));
        })
    }

    pub fn count_experts(&self, op: &CountExperts) -> Vec<Kernel> {
        let name = format!("count_experts_{}of{}_r{}", op.used, op.experts, op.rows.capacity);
        self.per_item(name, [op.experts, 1], |k, expert| {
            let (choices, sums) =
                (k.buffer("choices", 8 * op.rows.capacity * op.used), k.buffer("sums", 8 * padded(op.experts)));
            let [times, weights] = (sums + expert * 8).floats().map(|sum| k.variable(sum));
            k.repeat(0, StepTable::new(k).count(op.rows) * op.used, 1, |pair| {
                let [chosen, weight] = (choices + pair * 8).ints();
                times.set(times.get() + chosen.equals(expert).select(1.0, 0.0));
                weights.set(weights.get() + chosen.equals(expert).select(weight.bits_to_float(), 0.0));
            });
            (sums + expert * 8).set_floats([times.get(), weights.get()]);
        })
    }

    pub fn sample_rows(&self, op: &SampleRows) -> Vec<Kernel> {
        let (quads, samples) = (padded(op.width) / 4, op.rows.capacity / op.stride);
        self.per_item(format!("sample_{}_r{}", op.width, op.rows.capacity), [quads, samples], |k, quad| {
            // All of `out` is copied to the host, so samples past the end repeat the last row.
            let row = (k.workgroup(1) * op.stride).min(StepTable::new(k).count(op.rows) - 1);
            let out = k.buffer("out", samples * quads * 16) + (k.workgroup(1) * quads + quad) * 16;
            out.set_floats(read_quad(k, op.coded, op.rows, op.width, [row, quad]));
        })
    }
}
