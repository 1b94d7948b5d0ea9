//! One value head: what a slot keeps of it, and the work on a row that a subgroup does.

use std::array::from_fn;

use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{Builder, Extent, Float, Int, Pointer};

use crate::gpu::activation::Output;
use crate::gpu::{sigmoid, silu};
use crate::ops::DeltaNet;
use crate::reduce::{subgroup_sum, sum};

/// The one that the first axis of the grid names.
#[derive(Clone, Copy)]
pub(super) struct Head<'k, 'a> {
    pub k: &'k Builder,
    pub op: &'a DeltaNet,
}

/// A head's part of a slot.
#[derive(Clone, Copy)]
pub(super) struct Kept<'k> {
    pub matrix: Pointer<'k>,
    pub history: Pointer<'k>,
    /// For each row of the journal, its channels before the convolution.
    pub inputs: Pointer<'k>,
    /// For each of those, its decay and its beta.
    pub rates: Pointer<'k>,
    /// The position that the matrix and the history have come to.
    pub reached: Pointer<'k>,
}

impl<'k> Head<'k, '_> {
    pub fn channels(&self) -> usize {
        2 * self.op.key_width + self.op.value_width
    }

    pub fn history_floats(&self) -> usize {
        (self.op.taps - 1) * self.channels()
    }

    pub fn kept(&self, slot: Int<'k>) -> Kept<'k> {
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

    pub fn projected(&self, row: Int<'k>) -> Pointer<'k> {
        let width = self.op.offsets()[3];
        self.k.buffer("projected", self.op.rows.capacity * width * 4).at(row * width)
    }

    /// Where a row of `projected` has one of the head's channels.
    pub fn source(&self, channel: Int<'k>) -> Int<'k> {
        let (op, head, keys) = (self.op, self.k.workgroup(0), self.op.key_heads * self.op.key_width);
        let key_source = channel / op.key_width * keys + head % op.key_heads * op.key_width + channel % op.key_width;
        let value_source = head * op.value_width + channel + (2 * keys - 2 * op.key_width);
        channel.below(2 * op.key_width).select_int(key_source, value_source)
    }

    /// Gives each row of the batch to a subgroup.
    pub fn each_row(&self, rows: Int<'k>, each: impl FnOnce(Int<'k>)) {
        let shape = self.k.shape();
        self.k.repeat(self.k.thread() / shape.subgroup as usize, rows, (shape.threads / shape.subgroup) as usize, each);
    }

    pub fn lane(&self) -> Int<'k> {
        self.k.thread() % self.k.shape().subgroup as usize
    }

    /// The sum of the squares of some floats, which a subgroup computes together.
    pub fn squares(&self, floats: Pointer<'k>, count: usize) -> Float<'k> {
        let square = |first: usize| {
            let value = floats.at((self.lane() + first).min(count - 1)).float();
            (self.lane() + first).below(count).select(value * value, 0.0)
        };
        subgroup_sum(self.k, sum((0..count).step_by(self.k.shape().subgroup as usize).map(square)))
    }

    /// The decay and the beta of a row of the step.
    pub fn rates(&self, row: Int<'k>) -> [Float<'k>; 2] {
        let (k, op, head) = (self.k, self.op, self.k.workgroup(0));
        let [_, beta, alpha, _] = op.offsets();
        let [beta, alpha] = [beta, alpha].map(|offset| self.projected(row).at(head + offset).float());
        let [decay, step_bias] = ["decay", "step_bias"].map(|name| k.buffer(name, op.value_heads * 4).at(head).float());
        let step = alpha + step_bias;
        let softplus = step.max(0.0) + ((step.abs() * -1.0).exp() + 1.0).log();
        [(decay * softplus).exp(), sigmoid(k, beta)]
    }

    /// Norms, gates and stores the recurrence's results for a row of the step.
    pub fn finish(&self, row: Int<'k>, results: Pointer<'k>) {
        let (k, op, quads) = (self.k, self.op, self.op.value_width / 4);
        let factor = k.float(1.0)
            / self.squares(results, op.value_width).mul_add(1.0 / op.value_width as f32, op.epsilon).sqrt();
        let output = Output::new(k, op.forms, op.rows.capacity, op.value_heads * op.value_width);
        for first in (0..quads).step_by(k.shape().subgroup as usize) {
            let quad = (self.lane() + first).min(quads - 1);
            let whole = k.workgroup(0) * quads + quad;
            let (values, weights) =
                ((results + quad * 16).floats::<4>(), (k.buffer("norm", quads * 16) + quad * 16).floats::<4>());
            let gates = (self.projected(row).at(op.offsets()[0]) + whole * 16).floats::<4>();
            let open = |gate| if op.has_sigmoid_gate { sigmoid(k, gate) } else { silu(gate) };
            let gated = from_fn(|i| values[i] * factor * weights[i] * open(gates[i]));
            output.store(row, op.place_of(k.workgroup(0)) * quads + quad, gated, (self.lane() + first).below(quads));
        }
    }
}
