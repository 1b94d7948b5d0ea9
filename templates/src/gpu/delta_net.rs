//! Gated DeltaNet as one kernel: the convolution, the recurrence, the gated norm and the quantising.
//!
//! A workgroup takes one value head of one sequence, and keeps that head's state in registers over all its rows. So a
//! long prompt reads and writes the state once. Rows go through in batches, and the recurrence over a batch needs no
//! barrier. Each head keeps its own copy of the convolution's history and of the journal, so workgroups share nothing.

use std::array::from_fn;

use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{Bool, Builder, Extent, Float, Int, Kernel, Pointer, Variable};

use super::activation::Output;
use super::{Gpu, sigmoid, silu};
use crate::ops;
use crate::reduce::{across, subgroup_sum, sum};
use crate::step::StepTable;

const MOST_THREADS: usize = 512;
/// What a batch's rows may take in shared memory.
const MOST_BATCH_FLOATS: usize = 8192;

/// Rows of the journal that are taken in together.
const JOURNAL_BATCH: usize = 4;

/// One value head's workgroup.
struct Head<'k, 'a> {
    k: &'k Builder,
    op: &'a ops::DeltaNet,
    /// Threads that share a column of the state.
    lanes: usize,
    /// How far apart those are. With 2, adjacent threads read the same keys, which shared memory serves twice as fast.
    spacing: usize,
    batch: usize,
    /// In shared memory, for each row of the batch: its query, key and value, after the convolution.
    convolved: Pointer<'k>,
    /// In shared memory, for each row: the factors of its query and key, its decay and its beta.
    factors: Pointer<'k>,
    /// In shared memory, for each row: the recurrence's result.
    results: Pointer<'k>,
}

/// A head's part of a slot.
#[derive(Clone, Copy)]
struct Kept<'k> {
    matrix: Pointer<'k>,
    history: Pointer<'k>,
    /// For each row of the journal, its channels before the convolution.
    inputs: Pointer<'k>,
    /// For each of those, its decay and its beta.
    rates: Pointer<'k>,
    /// The position that the matrix and the history have come to.
    reached: Pointer<'k>,
}

/// One of the channels that a thread convolves.
struct Channel<'k> {
    /// Among the head's query, key and value channels.
    index: Int<'k>,
    /// In a row of `projected`.
    source: Int<'k>,
    taps: Vec<Float<'k>>,
    /// Its last inputs, the oldest first.
    history: Vec<Variable<'k>>,
}

pub(super) fn delta_net(gpu: &Gpu, op: &ops::DeltaNet) -> Kernel {
    // For a small head, `ptxas` would spill registers to fit two of the largest workgroups on a processor.
    let most = if op.key_width * op.value_width <= 64 * 64 { MOST_THREADS / 2 } else { MOST_THREADS };
    let (lanes, channels) =
        (1 << (most.max(op.value_width) / op.value_width).min(8).ilog2(), 2 * op.key_width + op.value_width);
    let (threads, batch) =
        (op.value_width * lanes, op.rows.capacity.min(MOST_BATCH_FLOATS / (channels + op.value_width)).min(16));
    // Each of the three arrays below is rounded up to 64 bytes.
    let batch = batch.min((gpu.shared_bytes - 3 * 64) / (4 * (channels + op.value_width) + 16));
    let name = format!("delta_net_{}x{}x{}_r{}", op.value_heads, op.key_width, op.value_width, op.rows.capacity);
    let k = gpu.kernel(name, [op.value_heads, if op.one_sequence { 1 } else { op.rows.capacity }, 1], threads);
    let (convolved, factors, results) =
        (k.shared(batch * channels * 4), k.shared(batch * 16), k.shared(batch * op.value_width * 4));
    let spacing = if 2 * lanes <= gpu.subgroup { 2 } else { 1 };
    let head = Head { k: &k, op, lanes, spacing, batch, convolved, factors, results };

    // The workgroup of a sequence's first row takes all its rows.
    let (table, first) = (StepTable::new(&k), k.workgroup(1));
    let (count, step) = (table.count(op.rows), table.row(first.min(table.count(op.rows) - 1)));
    // The rows before `certain` are there for good.
    let (mut earlier, mut end, mut certain) = (k.int(0), count, count);
    if !op.one_sequence {
        (end, certain) = (k.int(0), first);
        for row in 0..op.rows.capacity {
            let is_same = table.row((count - 1).min(row)).sequence.equals(step.sequence).and(k.int(row).below(count));
            earlier = is_same.and(k.int(row).below(first)).select_int(1, earlier);
            end = is_same.select_int(row + 1, end);
            certain = is_same.and(table.is_certain(k.int(row))).select_int(row + 1, certain);
        }
    }
    k.when(first.below(count).and(earlier.equals(0)), || {
        let (kept, is_fresh) = (head.kept(step.sequence), step.position.equals(0));
        let (column, lane) = head.place();
        let quads =
            (0..op.key_width / 4 / lanes).map(|quad| kept.matrix + (column * lanes + lane + quad * threads) * 16);
        let matrix: Vec<_> =
            quads.clone().map(|quad| quad.floats::<4>().map(|old| k.variable(is_fresh.select(0.0, old)))).collect();
        let own: Vec<_> =
            (0..channels).step_by(threads).map(|first| head.channel(k.thread() + first, kept, is_fresh)).collect();
        let save_matrix = || quads.clone().zip(&matrix).for_each(|(quad, own)| quad.set_floats(own.map(Variable::get)));

        let behind = is_fresh.select_int(0, (step.position - kept.reached.int()).min(MAX_GUESSES));
        head.catch_up(kept, behind, &own, &matrix);
        // Without certain rows, the journal keeps those that it has.
        let shift = first.below(certain).select_int(k.int(0) - certain, behind - first);
        let in_journal = |row| (shift + row).min(MAX_GUESSES - 1);
        let is_tentative = |row| certain.below(k.int(1) + row);

        k.repeat(first, end, batch, |start| {
            let rows = (end - start).min(batch);
            for channel in &own {
                let read = |row| head.projected(start + row).at(channel.source).float();
                head.convolve(channel, (rows, batch), read, |row, input| {
                    if !op.one_sequence {
                        k.when((start + row + 1).equals(certain), || head.save_history(channel, kept));
                        k.when(is_tentative(start + row), || {
                            kept.inputs.at(in_journal(start + row) * channels + channel.index).set_float(input);
                        });
                    }
                });
            }
            k.barrier();
            head.each_row(rows, |row| {
                let rates = head.rates(start + row);
                head.weigh(row, rates);
                if !op.one_sequence {
                    let is_writer = head.lane().equals(0).and(is_tentative(start + row));
                    k.when(is_writer, || (kept.rates + in_journal(start + row) * 8).set_floats(rates));
                }
            });
            k.barrier();
            k.repeat(0, rows, 1, |row| {
                head.recur(&matrix, row);
                head.answer(&matrix, row);
                if !op.one_sequence {
                    k.when((start + row + 1).equals(certain), save_matrix);
                }
            });
            k.barrier();
            head.each_row(rows, |row| head.finish(start, row));
        });

        if op.one_sequence {
            save_matrix();
            own.iter().for_each(|own| k.when(own.index.below(channels), || head.save_history(own, kept)));
        }
        let is_writer = k.thread().equals(0).and(first.below(certain));
        k.when(is_writer, || kept.reached.set_ints([step.position + certain - first]));
    });
    k.finish()
}

impl<'k> Head<'k, '_> {
    fn channels(&self) -> usize {
        2 * self.op.key_width + self.op.value_width
    }

    fn kept(&self, slot: Int<'k>) -> Kept<'k> {
        let (k, op, row_bytes) = (self.k, self.op, 4 * self.channels());
        let history = 4 * op.key_width * op.value_width;
        let inputs = history + (op.taps - 1) * row_bytes;
        let rates = inputs + MAX_GUESSES * row_bytes;
        let reached = rates + 8 * MAX_GUESSES;
        let head_bytes = (reached + 4).next_multiple_of(128);
        let all = k.param("state", Extent::PerSlot((op.value_heads * head_bytes) as u64));
        let matrix = all + (slot * op.value_heads + k.workgroup(0)) * head_bytes;
        let [history, inputs, rates, reached] = [history, inputs, rates, reached].map(|offset| matrix + offset);
        Kept { matrix, history, inputs, rates, reached }
    }

    /// Takes in the first rows of the journal.
    fn catch_up(&self, kept: Kept<'k>, count: Int<'k>, own: &[Channel<'k>], matrix: &[[Variable<'k>; 4]]) {
        let (k, batch) = (self.k, self.batch.min(JOURNAL_BATCH));
        k.repeat(0, count, batch, |start| {
            let rows = (count - start).min(batch);
            for channel in own {
                let read = |row| kept.inputs.at((start + row) * self.channels() + channel.index).float();
                self.convolve(channel, (rows, batch), read, |_, _| ());
            }
            k.barrier();
            self.each_row(rows, |row| self.weigh(row, (kept.rates + (start + row) * 8).floats()));
            k.barrier();
            k.repeat(0, rows, 1, |row| self.recur(matrix, row));
            k.barrier();
        });
    }

    fn save_history(&self, Channel { index, history, .. }: &Channel<'k>, kept: Kept<'k>) {
        for (age, input) in history.iter().enumerate() {
            kept.history.at(*index + age * self.channels()).set_float(input.get());
        }
    }

    /// This thread's column of the state, and its place among those that share it.
    fn place(&self) -> (Int<'k>, Int<'k>) {
        let (thread, &Self { lanes, spacing, .. }) = (self.k.thread(), self);
        (thread / (spacing * lanes) * spacing + thread % spacing, thread / spacing % lanes)
    }

    fn projected(&self, row: Int<'k>) -> Pointer<'k> {
        let width = self.op.offsets()[3];
        self.k.buffer("projected", self.op.rows.capacity * width * 4).at(row * width)
    }

    /// Gives each row of the batch to a subgroup.
    fn each_row(&self, rows: Int<'k>, each: impl FnOnce(Int<'k>)) {
        let shape = self.k.shape();
        self.k.repeat(self.k.thread() / shape.subgroup as usize, rows, (shape.threads / shape.subgroup) as usize, each);
    }

    fn lane(&self) -> Int<'k> {
        self.k.thread() % self.k.shape().subgroup as usize
    }

    /// The sum of the squares of some floats in shared memory, which a subgroup computes together.
    fn squares(&self, floats: Pointer<'k>, count: usize) -> Float<'k> {
        let square = |first: usize| {
            let value = floats.at((self.lane() + first).min(count - 1)).float();
            (self.lane() + first).below(count).select(value * value, 0.0)
        };
        subgroup_sum(self.k, sum((0..count).step_by(self.k.shape().subgroup as usize).map(square)))
    }

    fn channel(&self, index: Int<'k>, Kept { history, .. }: Kept<'k>, is_fresh: Bool<'k>) -> Channel<'k> {
        let (k, op, inside) = (self.k, self.op, index.min(self.channels() - 1));
        let (keys, key_head) = (op.key_heads * op.key_width, k.workgroup(0) % op.key_heads);
        let key_source = inside / op.key_width * keys + key_head * op.key_width + inside % op.key_width;
        let value_source = k.workgroup(0) * op.value_width + inside + (2 * keys - 2 * op.key_width);
        let source = inside.below(2 * op.key_width).select_int(key_source, value_source);
        let taps = k.buffer("convolution", op.channels() * op.taps * 4).at(source * op.taps);
        let past = |age: usize| k.variable(is_fresh.select(0.0, history.at(inside + age * self.channels()).float()));
        Channel {
            index,
            source,
            taps: (0..op.taps).map(|tap| taps.at(tap).float()).collect(),
            history: (0..op.taps - 1).map(past).collect(),
        }
    }

    /// Takes so many rows of at most `batch`. `read` gives a row's input, and `then` gets it once the history has it.
    fn convolve(
        &self,
        channel: &Channel<'k>,
        (rows, batch): (Int<'k>, usize),
        read: impl Fn(Int<'k>) -> Float<'k>,
        then: impl Fn(usize, Float<'k>),
    ) {
        let k = self.k;
        k.when(channel.index.below(self.channels()), || {
            let inputs: Vec<_> = (0..batch).map(|row| read((rows - 1).min(row))).collect();
            for (row, input) in inputs.into_iter().enumerate() {
                k.when(k.int(row).below(rows), || {
                    let window: Vec<_> = channel.history.iter().map(|past| past.get()).chain([input]).collect();
                    let mixed = sum(window.iter().zip(&channel.taps).map(|(&input, &tap)| input * tap));
                    self.convolved.at(channel.index + row * self.channels()).set_float(silu(mixed));
                    channel.history.iter().zip(&window[1..]).for_each(|(past, &next)| past.set(next));
                    then(row, input);
                });
            }
        });
    }

    /// The decay and the beta of a row of the step.
    fn rates(&self, row: Int<'k>) -> [Float<'k>; 2] {
        let (k, op, head) = (self.k, self.op, self.k.workgroup(0));
        let [_, beta, alpha, _] = op.offsets();
        let [beta, alpha] = [beta, alpha].map(|offset| self.projected(row).at(head + offset).float());
        let [decay, step_bias] = ["decay", "step_bias"].map(|name| k.buffer(name, op.value_heads * 4).at(head).float());
        let step = alpha + step_bias;
        let softplus = step.max(0.0) + ((step.abs() * -1.0).exp() + 1.0).log();
        [(decay * softplus).exp(), sigmoid(k, beta)]
    }

    fn weigh(&self, row: Int<'k>, [decay, beta]: [Float<'k>; 2]) {
        let (k, op) = (self.k, self.op);
        let length = |offset: usize| {
            (self.squares(self.convolved.at(row * self.channels() + offset), op.key_width) + 1e-6).sqrt()
        };
        let (query, key) =
            (k.float((op.key_width as f32).sqrt().recip()) / length(0), k.float(1.0) / length(op.key_width));
        k.when(self.lane().equals(0), || (self.factors + row * 16).set_floats([query, key, decay, beta]));
    }

    /// This thread's share of a row's query or key, which starts at `offset`.
    fn vector(&self, row: Int<'k>, offset: usize) -> Vec<[Float<'k>; 4]> {
        let start = self.convolved.at(row * self.channels() + self.place().1 * 4 + offset);
        (0..self.op.key_width).step_by(4 * self.lanes).map(|first| start.at(first).floats()).collect()
    }

    /// The product of this thread's column with a vector. Four chains keep the pipeline full.
    fn recall(&self, matrix: &[[Variable<'k>; 4]], vector: &[[Float<'k>; 4]]) -> Float<'k> {
        let chain = |i: usize| {
            matrix.iter().zip(vector).fold(self.k.float(0.0), |sum, (state, x)| state[i].get().mul_add(x[i], sum))
        };
        across(sum((0..4).map(chain)), self.spacing, self.spacing * self.lanes, |a, b| a + b)
    }

    fn recur(&self, matrix: &[[Variable<'k>; 4]], row: Int<'k>) {
        let (width, [_, key_factor, decay, beta]) = (self.op.key_width, (self.factors + row * 16).floats());
        let key = self.vector(row, width);
        let value = self.convolved.at(row * self.channels() + self.place().0 + 2 * width).float();
        let change = (value - self.recall(matrix, &key) * (key_factor * decay)) * (beta * key_factor);
        for (state, key) in matrix.iter().flatten().zip(key.iter().flatten()) {
            state.set(key.mul_add(change, state.get() * decay));
        }
    }

    fn answer(&self, matrix: &[[Variable<'k>; 4]], row: Int<'k>) {
        let ((column, lane), [query_factor, ..]) = (self.place(), (self.factors + row * 16).floats::<4>());
        let result = self.recall(matrix, &self.vector(row, 0)) * query_factor;
        self.k.when(lane.equals(0), || self.results.at(row * self.op.value_width + column).set_float(result));
    }

    fn finish(&self, start: Int<'k>, row: Int<'k>) {
        let (k, op, quads) = (self.k, self.op, self.op.value_width / 4);
        let results = self.results.at(row * op.value_width);
        let factor = k.float(1.0)
            / self.squares(results, op.value_width).mul_add(1.0 / op.value_width as f32, op.epsilon).sqrt();
        let output = Output::new(k, op.forms, op.rows.capacity, op.value_heads * op.value_width);
        for first in (0..quads).step_by(k.shape().subgroup as usize) {
            let quad = (self.lane() + first).min(quads - 1);
            let whole = k.workgroup(0) * quads + quad;
            let (values, weights) =
                ((results + quad * 16).floats::<4>(), (k.buffer("norm", quads * 16) + quad * 16).floats::<4>());
            let gates = (self.projected(start + row).at(op.offsets()[0]) + whole * 16).floats::<4>();
            let open = |gate| if op.has_sigmoid_gate { sigmoid(k, gate) } else { silu(gate) };
            let gated = from_fn(|i| values[i] * factor * weights[i] * open(gates[i]));
            output.store(
                start + row,
                op.place_of(k.workgroup(0)) * quads + quad,
                gated,
                (self.lane() + first).below(quads),
            );
        }
    }
}
