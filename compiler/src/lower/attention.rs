//! Lowers attention. Each part takes some key heads, with their queries and their columns of the output.

use models::graph::{Attend, Indexer, RotaryId, Sight, StoreId, TensorId};
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::index::{BLOCK, Index};
use templates::ops::{self, Forms, Given};

use super::assembler::{Arg, Device, angles_of, cover};
use super::rows::Sums;
use super::{Pass, Placed, device_of};
use crate::pack::{Item, Runs, Selection, count};

const _: () = assert!(BLOCK == Indexer::BLOCK);

impl Pass<'_, '_> {
    pub(super) fn attention(
        &mut self,
        Placed { stage, placement, .. }: Placed<'_, '_>,
        (inputs, op, output): (&[TensorId], &Attend, TensorId),
        sums: &mut Sums<'_>,
    ) {
        let (graph, sharing) = (self.graph, op.heads / self.graph.store(op.store).heads());
        let (readers, (inputs, indexing)) = (inputs, inputs.split_at(inputs.len().min(3)));
        for part in &placement.parts {
            let device = device_of(part.site);
            let channels = |per_head: usize| -> Runs {
                part.units.iter().map(|run| run.start * per_head..run.end * per_head).collect()
            };
            let [heads, queries, keys] = [sharing, sharing * op.head_width, op.head_width].map(channels);
            let channels = [&queries, &keys, &keys];
            self.activate(device, (stage.input, inputs[0]), self.forms(readers), "normed");
            let mut matrices: Vec<Selection> = inputs
                .iter()
                .zip(channels)
                .map(|(&matrix, rows)| Selection::rows(graph, matrix, rows.clone()))
                .collect();
            if op.gated {
                // Each head's queries are followed by its gates.
                let half = |side: usize| {
                    let starts = heads.iter().cloned().flatten().map(|head| (2 * head + side) * op.head_width);
                    starts.map(|start| start..start + op.head_width).collect()
                };
                matrices[0].rows = half(0);
                matrices.push(Selection::rows(graph, inputs[0], half(1)));
            }
            self.resident_product(device, self.rows, "normed", &matrices, ("qkv", false));

            let chosen = op.indexer.map(|indexer| self.index(device, op, indexer, indexing));
            let mut args = vec![("chosen", Arg::Scratch("chosen"))];
            if !op.biases.is_empty() {
                let own = |(&bias, cols): (&TensorId, &Runs)| Item::Floats(Selection::cols(graph, bias, cols.clone()));
                let items = op.biases.iter().zip(channels).map(own).collect();
                args.push(("bias", Arg::Slice(cover(&self.asm.weights(device.home(), items)))));
            }
            for (name, norm) in ["query_norm", "key_norm"].into_iter().zip(&op.norms) {
                args.push((name, self.vector(device, norm.weight)));
            }
            args.extend(
                op.sinks.map(|sinks| ("sinks", self.floats(device, Selection::cols(graph, sinks, heads.clone())))),
            );
            let attention = ops::Attention {
                given: [Given::Nothing, Given::Keys, Given::KeysAndValues][inputs.len() - 1],
                ramp: op.ramp.map(|ramp| (ramp.slope, ramp.interval)),
                sight: self.sight(op),
                sinks: op.sinks.is_some(),
                bias: !op.biases.is_empty(),
                value_norm: op.value_norm,
                head_norm: op.norms.first().map(|norm| norm.epsilon),
                gated: op.gated,
                chosen,
                forms: self.forms_before(output),
                ..self.plain_attention(
                    [count(&heads), count(&part.units), op.head_width],
                    op.scale,
                    op.store,
                    op.rotary,
                )
            };
            self.attend(device, &attention, (op.store, op.rotary), "mixed", &args);
            self.output_product(device, Selection::cols(graph, output, queries), sums);
        }
    }

    /// An image's rows are never decoded.
    pub(super) fn sight(&self, op: &Attend) -> ops::Sight {
        let sees_ahead = op.sight != Sight::Earlier && self.is_prefill();
        ops::Sight { is_bounded: !self.graph.task.is_generating(), sees_ahead }
    }

    /// Writes `chosen`, and says how many whole blocks that has at most. Every part does all of it.
    fn index(&mut self, device: Device, op: &Attend, indexer: Indexer, matrices: &[TensorId]) -> usize {
        let (graph, frequencies) = (self.graph, &self.graph.rotary(op.rotary).frequencies);
        let matrices: Vec<Selection> = matrices.iter().map(|&matrix| Selection::whole(graph, matrix)).collect();
        self.resident_product(device, self.rows, "normed", &matrices, ("indexing", false));
        let back = frequencies
            .iter()
            .map(|frequency| (BLOCK - 1) as f32 * frequency)
            .flat_map(|angle| [angle.cos(), angle.sin()]);
        let args = [
            ("projected", Arg::Scratch("indexing")),
            ("query_norm", self.vector(device, indexer.norms[0].weight)),
            ("key_norm", self.vector(device, indexer.norms[1].weight)),
            ("angles", Arg::Scratch(&angles_of(op.rotary))),
            ("back", Arg::Slice(self.asm.weight(device, Item::Words(back.map(f32::to_bits).collect())))),
            ("index", Arg::Store(op.store)),
            ("chosen", Arg::Scratch("chosen")),
        ];
        let index = Index {
            rows: self.rows,
            heads: indexer.heads,
            width: graph.tensor(indexer.norms[1].weight).cols,
            most: indexer.budget / BLOCK,
            context: self.asm.program.max_context,
            epsilon: indexer.norms[0].epsilon,
            rotary_pairs: frequencies.len(),
        };
        self.asm.run_either(device, &index, (Cpu::index, Gpu::index), &args);
        index.most
    }

    /// With keys that are the values too, and nothing more.
    pub(super) fn plain_attention(
        &self,
        [heads, kv_heads, head_width]: [usize; 3],
        scale: f32,
        store: StoreId,
        rotary: RotaryId,
    ) -> ops::Attention {
        let (store, rotary) = (self.graph.store(store), self.graph.rotary(rotary));
        ops::Attention {
            rows: self.rows,
            one_sequence: self.is_prefill(),
            heads,
            kv_heads,
            head_width,
            given: Given::Keys,
            scale,
            ramp: None,
            window: store.window(),
            sight: ops::Sight::default(),
            ring_pages: self.plan.keeping.ring_pages(store),
            chosen: None,
            sinks: false,
            bias: false,
            value_norm: None,
            head_norm: None,
            rotary_pairs: rotary.frequencies.len(),
            adjacent_pairs: rotary.adjacent_pairs,
            gated: false,
            cache: self.plan.keeping.kv,
            forms: Forms::FLOAT,
        }
    }

    /// From `qkv` to the activation `out`.
    pub(super) fn attend(
        &mut self,
        device: Device,
        op: &ops::Attention,
        (store, rotary): (StoreId, RotaryId),
        out: &str,
        vectors: &[(&str, Arg<'_>)],
    ) {
        let angles = angles_of(rotary);
        let scratch = [("qkv", "qkv"), ("angles", &angles), ("out", out)].map(|(name, to)| (name, Arg::Scratch(to)));
        let args = [&scratch[..], &["cache", "ring"].map(|name| (name, Arg::Store(store))), vectors].concat();
        self.asm.run(device, op, |backend, op| backend.attention(op), &args);
    }
}
