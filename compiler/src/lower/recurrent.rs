//! Lowers the mixers that keep a slot of state: Gated DeltaNet and the short convolution.

use models::graph::{Conv, Scan, TensorId};
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::ops;

use super::assembler::Arg;
use super::rows::Sums;
use super::{Pass, Placed, device_of};
use crate::pack::{Runs, Selection, count, joined};

/// The channels of some heads, in a run of channels that starts at `first`.
fn channels(heads: &Runs, width: usize, first: usize) -> Runs {
    heads.iter().map(|run| first + run.start * width..first + run.end * width).collect()
}

impl Pass<'_, '_> {
    /// Each part takes some channels.
    pub(super) fn convolution(
        &mut self,
        Placed { stage, placement, .. }: Placed<'_, '_>,
        (input, op, output): (TensorId, &Conv, TensorId),
        sums: &mut Sums<'_>,
    ) {
        let (graph, rows, taps) = (self.graph, self.rows, self.graph.tensor(op.taps));
        for part in &placement.parts {
            let device = device_of(part.site);
            let thirds = joined((0..3).flat_map(|third| channels(&part.units, 1, third * taps.rows)));
            self.activate(device, (stage.input, input), self.forms(&[input]), "normed");
            self.resident_product(device, rows, "normed", &[Selection::rows(graph, input, thirds)], ("qkv", false));
            let args = [
                ("projected", Arg::Scratch("qkv")),
                ("taps", self.floats(device, Selection::rows(graph, op.taps, part.units.clone()))),
                ("history", Arg::Store(op.store)),
                ("out", Arg::Scratch("mixed")),
            ];
            let op = ops::Convolution {
                rows,
                channels: count(&part.units),
                taps: taps.cols,
                dilation: None,
                forms: self.forms_before(output),
            };
            self.asm.run(device, &op, |backend, op| backend.convolution(op), &args);
            self.output_product(device, Selection::cols(graph, output, part.units.clone()), sums);
        }
    }

    /// Each part takes some key heads, with the value heads that read them.
    pub(super) fn delta_net(
        &mut self,
        Placed { stage, placement, .. }: Placed<'_, '_>,
        (inputs, op, output): (&[TensorId], &Scan, TensorId),
        sums: &mut Sums<'_>,
    ) {
        let (graph, rows, keys) = (self.graph, self.rows, op.key_heads * op.key_width);
        for part in &placement.parts {
            let device = device_of(part.site);
            let value_heads =
                joined((0..op.value_heads).step_by(op.key_heads).flat_map(|first| channels(&part.units, 1, first)));
            let (values, convolved) =
                (channels(&value_heads, op.value_width, 0), channels(&value_heads, op.value_width, 2 * keys));
            let convolved = joined(
                [0, keys].into_iter().flat_map(|first| channels(&part.units, op.key_width, first)).chain(convolved),
            );
            self.activate(device, (stage.input, inputs[0]), self.forms(inputs), "normed");
            let own = inputs.iter().zip([&convolved, &values, &value_heads, &value_heads]);
            let matrices: Vec<_> = own.map(|(&matrix, rows)| Selection::rows(graph, matrix, rows.clone())).collect();
            self.resident_product(device, rows, "normed", &matrices, ("qkv", false));

            let mut floats = |part: Selection| self.floats(device, part);
            let args = [
                ("projected", Arg::Scratch("qkv")),
                ("convolution", floats(Selection::rows(graph, op.convolution, convolved))),
                ("decay", floats(Selection::cols(graph, op.decay, value_heads.clone()))),
                ("step_bias", floats(Selection::cols(graph, op.step_bias, value_heads.clone()))),
                ("norm", floats(Selection::whole(graph, op.norm.weight))),
                ("state", Arg::Store(op.store)),
                ("out", Arg::Scratch("mixed")),
            ];
            let delta_net = ops::DeltaNet {
                rows,
                one_sequence: self.is_prefill(),
                key_heads: count(&part.units),
                value_heads: count(&value_heads),
                key_width: op.key_width,
                value_width: op.value_width,
                taps: graph.tensor(op.convolution).cols,
                epsilon: op.norm.epsilon,
                groups_heads: op.groups_heads,
                has_sigmoid_gate: op.has_sigmoid_gate,
                forms: self.forms_before(output),
            };
            self.asm.run_either(device, &delta_net, (Cpu::delta_net, Gpu::delta_net), &args);
            let grouped = channels(&part.units, op.value_heads / op.key_heads * op.value_width, 0);
            self.output_product(
                device,
                Selection::cols(graph, output, if op.groups_heads { grouped } else { values }),
                sums,
            );
        }
    }
}
