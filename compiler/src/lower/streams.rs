//! Lowers the stages of a model with several residual streams: blending them, and adding what its n-grams recall.

use models::graph::{Blend, Pointwise, Recall, ValueId};
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::ops::{self, Forms};
use templates::streams;

use super::assembler::Arg;
use super::rows::{Channels, Sums, Target};
use super::{Pass, Placed, device_of};
use crate::pack::Selection;
use crate::stages::{Input, Link, Operand};

impl Pass<'_, '_> {
    pub(super) fn blend(&mut self, Placed { stage, placement, .. }: Placed<'_, '_>, op: &Blend, sums: &mut Sums<'_>) {
        let (device, graph, rows, width) =
            (device_of(placement.parts[0].site), self.graph, self.rows, self.staged.width);
        let (readers, rank) = (Vec::from_iter([op.down].into_iter().chain(op.inject)), graph.tensor(op.down).rows);
        let (source, norm) =
            (self.source_of(stage.input), Link::Map(Pointwise::NormEach { norm: op.norm, run: width }, None));
        self.rowwise(
            device,
            source,
            &[norm],
            Target::Activation("normed", Forms { float: true, ..self.forms(&readers) }),
        );
        let matrices: Vec<Selection> = readers.iter().map(|&matrix| Selection::whole(graph, matrix)).collect();
        self.resident_product(device, rows, "normed", &matrices, ("low", false));

        let low =
            Channels::all("low", readers.iter().map(|&id| kernels_ir::layout::padded(graph.tensor(id).rows)).sum());
        let links = [Link::Map(Pointwise::Scale(1.0 / op.streams as f32), None), Link::Silu];
        self.rowwise(device, (low, rank), &links, Target::Activation("hidden", self.forms(&[op.up])));
        self.resident_product(device, rows, "hidden", &[Selection::whole(graph, op.up)], ("gates", false));

        let (out, is_started) = sums.next(device);
        assert!(!is_started, "no sum is fused into a blend");
        let args = [("normed", "normed_float"), ("gates", "gates"), ("low", "low"), ("out", out)];
        let blend = streams::Blend { rows, streams: op.streams, width, rank: op.inject.map(|_| rank) };
        self.asm.run_either(device, &blend, (Cpu::blend, Gpu::blend), &args.map(|(name, to)| (name, Arg::Scratch(to))));
    }

    pub(super) fn recall(
        &mut self,
        Placed { stage, placement, .. }: Placed<'_, '_>,
        op: &Recall,
        grams: ValueId,
        sums: &mut Sums<'_>,
    ) {
        let (device, graph, rows, width) =
            (device_of(placement.parts[0].site), self.graph, self.rows, self.staged.width);
        let (all, [query_norm, key_norm, last_norm]) =
            (op.streams * width, op.norms.map(|norm| [Link::Map(Pointwise::NormEach { norm, run: width }, None)]));
        self.activate(device, (Input::plain(grams), op.key), self.forms(&[op.key, op.value]), "normed");
        self.resident_product(
            device,
            rows,
            "normed",
            &[op.key, op.value].map(|id| Selection::whole(graph, id)),
            ("qkv", false),
        );
        let streams = self.channels(Operand { value: stage.input.value, start: 0 });
        self.rowwise(device, (streams, all), &query_norm, Target::Rows("queries"));
        self.rowwise(device, (Channels::all("qkv", all + width), all), &key_norm, Target::Rows("keys"));
        let args = [("queries", "queries"), ("keys", "keys"), ("projected", "qkv"), ("out", "recalled")];
        let recall = streams::Recall { rows, streams: op.streams, width };
        self.asm.run_either(
            device,
            &recall,
            (Cpu::recall, Gpu::recall),
            &args.map(|(name, to)| (name, Arg::Scratch(to))),
        );

        self.rowwise(device, (Channels::all("recalled", all), all), &last_norm, Target::Rows("keys"));
        let args = [
            ("projected", Arg::Scratch("keys")),
            ("skipped", Arg::Scratch("recalled")),
            ("taps", self.vector(device, op.taps)),
            ("history", Arg::Store(op.store)),
            ("out", Arg::Scratch("mixed")),
        ];
        let (taps, dilation) = (graph.tensor(op.taps).cols, Some(op.dilation));
        let convolution = ops::Convolution { rows, channels: all, taps, dilation, forms: Forms::FLOAT };
        self.asm.run(device, &convolution, |backend, op| backend.convolution(op), &args);
        let (out, is_started) = sums.next(device);
        let sum = is_started.then_some(Link::Map(Pointwise::Add, Some(Operand { value: stage.result, start: 0 })));
        self.rowwise(device, (Channels::all("mixed_float", all), all), sum.as_slice(), Target::Rows(out));
    }
}
