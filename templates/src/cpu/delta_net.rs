//! Gated DeltaNet in one routine. A work item takes one sequence's key head, with the value heads that read it.
//!
//! It goes through the rows a *stretch* at a time, with everything between `projected` and `out` in the item's own
//! memory. A slot holds the matrices in the order that items use them, each as strips of columns that fit the
//! first-level cache. Then come the last rows before each head's convolution, and the journal.

use kernels_ir::layout::SPAN;
use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{BlockOp, Builder, Extent, Float, Int, Kernel, Pointer};

use super::activation::Activation;
use super::{fill, routine, scale, scale_rows, sigmoid, with_batch};
use crate::ops::DeltaNet;
use crate::step::{StepRow, StepTable};

/// Rows that pass over a strip of a matrix together.
const STRETCH: usize = 32;
const UNIT_EPSILON: f32 = 1e-6;
/// A smaller decay leaves nothing that an f32 sum could keep, and would make subnormals, which are slow.
const LEAST_DECAY: f32 = 1e-20;

/// A stretch of one sequence's rows, behind those of the journal that it takes in.
#[derive(Clone, Copy)]
struct Stretch<'k> {
    k: &'k Builder,
    op: &'k DeltaNet,
    /// Its rows of the step.
    first: Int<'k>,
    count: Int<'k>,
    /// Its rows of the journal.
    behind: Int<'k>,
    /// How many of both the slot is moved on by. The others become the journal.
    settled: Int<'k>,
    /// The most that it has of both.
    capacity: usize,
    position: Int<'k>,
    slot: Pointer<'k>,
}

/// Where the parts of a slot start, after the matrices.
struct Offsets {
    history: usize,
    /// The journal's rows before the convolution.
    inputs: usize,
    /// The journal's decays and steps, for each value head.
    rates: usize,
    /// For each key head, the position that its matrices and histories have come to.
    reached: usize,
    end: usize,
}

impl Offsets {
    fn of(op: &DeltaNet) -> Self {
        let history = 4 * op.value_heads.next_multiple_of(op.key_heads) * op.key_width * op.value_width;
        let inputs = history + 4 * (op.taps - 1) * op.channels();
        let rates = inputs + 4 * MAX_GUESSES * op.channels();
        let reached = rates + 8 * MAX_GUESSES * op.value_heads;
        Self { history, inputs, rates, reached, end: (reached + 4 * op.key_heads).next_multiple_of(128) }
    }
}

pub(super) fn delta_net(op: &DeltaNet) -> Kernel {
    let batch = if op.one_sequence { op.rows.capacity } else { 1 };
    let k = routine("delta_net", [op.key_heads, 1], op.rows, batch);
    let (table, most, offsets) = (StepTable::new(&k), op.rows.capacity.min(STRETCH), Offsets::of(op));
    let state = k.param("state", Extent::PerSlot(offsets.end as u64));
    with_batch(&k, op.rows, batch, |start, count| {
        let count = if batch == op.rows.capacity { count } else { rows_led_by(&k, op, start) };
        k.repeat(0, count, most, |done| {
            let (first, count) = (start + done, (count - done).min(most));
            let StepRow { position, sequence, .. } = table.row(first);
            let slot = state + sequence * offsets.end;
            let reached = (slot + offsets.reached).at(k.workgroup(0));
            let behind = position.equals(0).select_int(0, (position - reached.int()).min(MAX_GUESSES));
            let counted = |row: usize| k.int(row).below(count).and(table.is_certain(first + row)).select_int(1, 0);
            let certain = if op.one_sequence { count } else { (0..most).fold(k.int(0), |sum, row| sum + counted(row)) };
            let settled = certain.equals(0).select_int(0, behind + certain);
            Stretch { k: &k, op, first, count, behind, settled, capacity: most + MAX_GUESSES, position, slot }
                .run(k.workgroup(0));
            reached.set_ints([position - behind + settled]);
        });
    });
    k.finish()
}

/// How many rows the sequence has if this is its first, and otherwise 0.
fn rows_led_by<'k>(k: &'k Builder, op: &DeltaNet, row: Int<'k>) -> Int<'k> {
    let (table, count) = (StepTable::new(k), k.shared(4));
    let same = |other| table.row(other).sequence.equals(table.row(row).sequence).select_int(1, 0);
    count.set_ints([k.int(0)]);
    k.when((same(row.max(1) - 1) * row).equals(0), || {
        k.repeat(row, table.count(op.rows), 1, |other| count.set_ints([count.int() + same(other)]));
    });
    count.int()
}

impl<'k> Stretch<'k> {
    fn run(self, key_head: Int<'k>) {
        let Self { k, op, settled, capacity, .. } = self;
        let DeltaNet { key_heads, key_width, value_width, .. } = *op;
        let (pairs, values) = (k.shared(8 * capacity * key_width), k.shared(4 * capacity * value_width));
        self.queries_and_keys(key_head, pairs);
        let (matrix_len, readers) = (key_width * value_width, op.value_heads.div_ceil(key_heads));
        k.repeat(key_head, op.value_heads, key_heads, |head| {
            let matrix = self.slot.at((key_head * readers + head / key_heads) * matrix_len);
            k.when(self.position.equals(0), || k.block(BlockOp::Clear, &[matrix], &[k.int(matrix_len)]));
            self.convolve(head * value_width + 2 * key_heads * key_width, value_width, values, 4 * value_width);
            let rates = self.rates(head);
            let copy = k.shared(4 * key_width * SPAN);
            k.repeat(0, value_width, SPAN, |col| {
                let recur = |strip: Pointer<'k>, first: Int<'k>, rows: Int<'k>| {
                    let own =
                        [values.at(first * value_width + col), pairs.at(first * (2 * key_width)), rates + first * 8];
                    let counts = [rows, k.int(key_width), k.int(4 * value_width)];
                    k.block(BlockOp::DeltaRule, &[strip, own[0], own[1], own[2]], &counts);
                };
                let strip = matrix.at(col * key_width);
                k.when(k.int(0).below(settled), || recur(strip, k.int(0), settled));
                k.when(settled.below(self.rows()), || {
                    scale(k, [copy, strip], key_width * SPAN, 1.0, false);
                    recur(copy, settled, self.rows() - settled);
                });
            });
            self.write(head, values.at(self.behind * value_width));
        });
    }

    fn rows(self) -> Int<'k> {
        self.behind + self.count
    }

    /// The rows of the new journal.
    fn unsettled(self) -> Int<'k> {
        (self.rows() - self.settled).min(MAX_GUESSES)
    }

    /// A column of the stretch's first row of `projected`.
    fn projected(self, col: Int<'k>) -> Pointer<'k> {
        let all = self.k.buffer("projected", self.op.rows.capacity * self.row_bytes());
        (all + self.first * self.row_bytes()).at(col)
    }

    fn row_bytes(self) -> usize {
        4 * self.op.offsets()[3]
    }

    /// Writes `width` convolved channels of each row, and moves their history on.
    fn convolve(self, start: Int<'k>, width: usize, out: Pointer<'k>, out_stride: usize) {
        let Self { k, op, count, behind, settled, .. } = self;
        let (taps, history_len, offsets) = (op.taps, (op.taps - 1) * width, Offsets::of(op));
        let (window, by_tap) = (k.shared(4 * (history_len + self.capacity * width)), k.shared(4 * taps * width));
        let history = (self.slot + offsets.history).at(start * (taps - 1));
        let (journal, rows) = ((self.slot + offsets.inputs).at(start * MAX_GUESSES), window.at(history_len));
        let copy = |pointers: [Pointer<'k>; 2], count: Int<'k>| {
            k.when(k.int(0).below(count), || scale_rows(k, pointers, [4 * width; 2], count, width, 1.0, false));
        };
        k.when(self.position.equals(0), || k.block(BlockOp::Clear, &[history], &[k.int(history_len)]));
        scale(k, [window, history], history_len, 1.0, false);
        copy([rows, journal], behind);
        let pointers = [rows.at(behind * width), self.projected(start)];
        scale_rows(k, pointers, [4 * width, self.row_bytes()], count, width, 1.0, false);
        let weights = k.buffer("convolution", 4 * op.channels() * taps).at(start * taps);
        k.repeat(0, width, 1, |channel| {
            for tap in 0..taps {
                by_tap.at(channel + tap * width).set_ints([weights.at(channel * taps + tap).int()]);
            }
        });
        k.block(
            BlockOp::Convolve,
            &[out, window, by_tap],
            &[self.rows(), k.int(width), k.int(taps), k.int(out_stride)],
        );
        scale(k, [history, window.at(settled * width)], history_len, 1.0, false);
        copy([journal, rows.at(settled * width)], self.unsettled());
    }

    /// Writes each row's query and then its key.
    fn queries_and_keys(self, key_head: Int<'k>, pairs: Pointer<'k>) {
        let (k, width) = (self.k, self.op.key_width);
        let ones = k.shared(4 * width);
        fill(k, ones, 0, width, 1.0);
        k.repeat(0, 2, 1, |side| {
            let out = pairs.at(side * width);
            self.convolve((side * self.op.key_heads + key_head) * width, width, out, 8 * width);
            // Under the root, this factor divides a query by the root of its width.
            let factor = side.equals(0).select(width as f32, 1.0);
            let counts = [k.int(width), factor.to_bits(), (factor * UNIT_EPSILON).to_bits()];
            k.repeat(0, self.rows(), 1, |row| {
                let head = out + row * (8 * width);
                k.block(BlockOp::Normalise, &[head, head, ones], &counts);
            });
        });
    }

    /// Each row's decay and then its step.
    fn rates(self, head: Int<'k>) -> Pointer<'k> {
        let Self { k, op, .. } = self;
        let ([_, betas, alphas, _], rates) = (op.offsets(), k.shared(8 * self.capacity));
        let [decay, bias] = ["decay", "step_bias"].map(|name| k.buffer(name, 4 * op.value_heads).at(head).float());
        let journal = self.slot + Offsets::of(op).rates + head * (8 * MAX_GUESSES);
        k.repeat(0, self.behind, 1, |row| (rates + row * 8).set_floats((journal + row * 8).floats::<2>()));
        k.repeat(0, self.count, 1, |row| {
            let [beta, alpha] =
                [betas, alphas].map(|run| (self.projected(head + run) + row * self.row_bytes()).float());
            let decay = (decay * softplus(k, alpha + bias)).exp();
            (rates + (self.behind + row) * 8)
                .set_floats([decay.below(LEAST_DECAY).select(0.0, decay), sigmoid(k, beta)]);
        });
        k.repeat(0, self.unsettled(), 1, |row| {
            (journal + row * 8).set_floats((rates + (self.settled + row) * 8).floats::<2>());
        });
        rates
    }

    /// Normalises and gates a head's results, into `out`.
    fn write(self, head: Int<'k>, results: Pointer<'k>) {
        let Self { k, op, first, count, .. } = self;
        let (width, out) = (op.value_width, Activation::new(k, "out", op.rows, op.value_heads * op.value_width));
        let (gated, norm) = (k.shared(4 * self.capacity * width), k.buffer("norm", 4 * width));
        let gates = self.projected(head * width + op.offsets()[0]);
        scale_rows(k, [gated, gates], [4 * width, self.row_bytes()], count, width, 1.0, false);
        k.repeat(0, count, 1, |row| {
            let counts = [k.int(width), k.float(1.0 / width as f32).to_bits(), k.float(op.epsilon).to_bits()];
            k.block(BlockOp::Normalise, &[results.at(row * width), results.at(row * width), norm], &counts);
        });
        let (gate, [gated, other]) =
            if op.has_sigmoid_gate { (BlockOp::Gate, [results, gated]) } else { (BlockOp::SwiGlu, [gated, results]) };
        k.block(gate, &[gated, other], &[count * width]);
        if op.forms.float {
            let pointers = [out.float_row(first).at(op.place_of(head) * width), gated];
            scale_rows(k, pointers, [4 * out.width, 4 * width], count, width, 1.0, false);
        }
        if op.forms.coded {
            k.repeat(0, count, 1, |row| {
                let spans = out.coded_row(first + row) + op.place_of(head) * (width / SPAN * out.span_stride());
                let counts = [width / SPAN, out.span_stride(), 4 * SPAN].map(|count| k.int(count));
                k.block(BlockOp::Quantise, &[spans, gated.at(row * width)], &counts);
            });
        }
    }
}

/// `ln(1 + exp(x))`. With `t = exp(-|x|)`, `ln(1 + t)` is `2 atanh(t / (2 + t))`, whose argument is at most a third.
fn softplus<'k>(k: &'k Builder, x: Float<'k>) -> Float<'k> {
    let t = (x.abs() * -1.0).exp();
    let s = t / (t + 2.0);
    let series = (0..8).rev().fold(k.float(0.0), |sum, term| sum.mul_add(s * s, 2.0 / (2 * term + 1) as f32));
    series.mul_add(s, x.max(0.0))
}
