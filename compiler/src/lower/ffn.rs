//! Lowers a dense FFN, whose hot, streamed and CPU parts run at the same time.

use artifact::{Action, Home, Lane, Queue, Slice, Step};
use models::graph::{Ffn, Graph, Mlp, TensorId};
use templates::cpu::Cpu;
use templates::ops::{self, Forms};

use super::assembler::{Arg, Device, cover};
use super::rows::Sums;
use super::{Pass, Placed, activation_of, device_of};
use crate::pack::{Item, Runs, Selection, count};
use crate::plan::{Part, Placement, Site};
use crate::stages::{Input, Work};

/// Staging slots on each GPU: one is filled while the other is used.
pub(super) const SLOTS: usize = 2;

/// The cold pieces that cross one GPU's link in a step, in order.
#[derive(Default)]
pub(super) struct Stream {
    pieces: Vec<Slice>,
    used: usize,
}

/// The rows of `gate` and `up`, and the columns of `down`, for some neurons.
pub(super) fn selections(graph: &Graph, op: &Ffn, neurons: &Runs) -> [Selection; 3] {
    let rows = |tensor| Selection::rows(graph, tensor, neurons.clone());
    [rows(op.gate), rows(op.up), Selection::cols(graph, op.down, neurons.clone())]
}

impl Pass<'_, '_> {
    /// Where each part runs in this schedule.
    fn sites(&self, placement: &Placement) -> Vec<Site> {
        let site = |(index, site)| match site {
            Site::Cpu if self.is_prefill() && !placement.gpus.is_empty() => {
                Site::Streamed(placement.gpus[index % placement.gpus.len()])
            }
            site => site,
        };
        placement.parts.iter().map(|part| part.site).enumerate().map(site).collect()
    }

    pub(super) fn store(&mut self, home: Home, op: &Ffn, neurons: &Runs) -> Vec<Slice> {
        self.asm.weights(home, selections(self.graph, op, neurons).map(Item::Tiles).into())
    }

    fn store_part(&mut self, home: Home, op: &Ffn, part: &Part) -> Vec<Slice> {
        if self.is_scattered(op, part) {
            return self.asm.weights(home, self.scattered_items(op, part));
        }
        self.store(home, op, &part.units)
    }

    /// Lists what will cross each link, and starts the first copies.
    pub(super) fn start_streams(&mut self) {
        let (staged, plan) = (self.staged, self.plan);
        self.streams = plan.cards.iter().map(|_| Stream::default()).collect();
        for (stage, placement) in staged.stages.iter().zip(&plan.stages) {
            let Work::Dense(Mlp { ffn: op, .. }) = stage.work else { continue };
            for (part, site) in placement.parts.iter().zip(self.sites(placement)) {
                if let Site::Streamed(gpu) = site {
                    let piece = cover(&self.store_part(Home::Pinned, op, part));
                    self.streams[gpu].pieces.push(piece);
                }
            }
        }
        (0..plan.cards.len()).for_each(|gpu| (0..SLOTS).for_each(|piece| self.fetch(gpu, piece)));
    }

    fn slot(&mut self, gpu: usize, piece: usize) -> Slice {
        self.asm.scratch(
            Device::Gpu(gpu),
            &format!("staging{}", piece % SLOTS),
            self.streams[gpu].pieces[piece].len_bytes,
        )
    }

    fn fetch(&mut self, gpu: usize, piece: usize) {
        if let Some(&from) = self.streams[gpu].pieces.get(piece) {
            let action = Action::Copy { from, to: self.slot(gpu, piece), per_row: false };
            self.asm.steps.push(Step { queue: Queue::Gpu(gpu, Lane::Link), action });
        }
    }

    /// Makes `normed` on each device that computes. If the CPU only helps, a GPU hands it the result.
    fn activate_for(&mut self, computing: &[Device], input: (Input, TensorId), forms: Forms) -> bool {
        let cpu_helps = computing.contains(&Device::Cpu) && self.holders != [Device::Cpu];
        for (index, device) in self.holders.clone().into_iter().enumerate() {
            let hands_over = cpu_helps && index == 0;
            if hands_over || computing.contains(&device) {
                self.activate(device, input, Forms { float: forms.float || hands_over, ..forms }, "normed");
            }
            if hands_over {
                self.asm.copy_rows(
                    (device, "normed_float"),
                    (Device::Cpu, "normed_float"),
                    self.rows_bytes(self.staged.width),
                );
            }
        }
        cpu_helps
    }

    /// Quantises the rows that a GPU handed to the CPU.
    pub(super) fn take_over(&mut self, forms: Forms) {
        if forms.coded {
            let op = ops::Quantise { rows: self.rows, width: self.staged.width };
            self.asm.run_on_cpu(
                &op,
                |op| vec![Cpu::quantise(op)],
                &[("in", Arg::Scratch("normed")), ("out", Arg::Scratch("normed"))],
            );
        }
    }

    pub(super) fn ffn(&mut self, Placed { index, stage, placement }: Placed<'_, '_>, mlp: &Mlp, sums: &mut Sums<'_>) {
        let op = &mlp.ffn;
        let (sites, mut forms) = (self.sites(placement), self.forms(&[op.gate, op.up]));
        forms.float |= placement.gpus.is_empty() && self.plan.sparsity.is_some();
        let computing: Vec<Device> = sites.iter().copied().map(device_of).collect();
        let mut is_waiting = self.activate_for(&computing, (stage.input, op.gate), forms);
        for (part, site) in placement.parts.iter().zip(sites) {
            let home = match site {
                Site::Gpu(gpu) => Home::Gpu(gpu),
                _ if placement.gpus.is_empty() => Home::Host,
                _ => Home::Pinned,
            };
            let (device, mut weights) = (device_of(site), self.store_part(home, op, part));
            if let Site::Streamed(gpu) = site {
                let (slot, start) = (self.slot(gpu, self.streams[gpu].used), weights[0].offset);
                weights.iter_mut().for_each(|slice| *slice = slot.part(slice.offset - start, slice.len_bytes));
            }
            if device == Device::Cpu && !self.skips(part) && std::mem::take(&mut is_waiting) {
                self.take_over(forms);
            }
            let is_scattered = self.is_scattered(op, part);
            if is_scattered {
                self.scattered(device, (index, mlp, part), &weights, sums.next(device));
            } else {
                self.neurons(device, mlp, &part.units, &weights, sums.next(device));
            }
            self.tap_neurons(device, mlp, &part.units, !is_scattered && self.forms_before(op.down).coded);
            if let Site::Streamed(gpu) = site {
                self.fetch(gpu, self.streams[gpu].used + SLOTS);
                self.streams[gpu].used += 1;
            }
        }
    }

    /// Computes some neurons from the activation `normed`.
    pub(super) fn neurons(&mut self, device: Device, mlp: &Mlp, neurons: &Runs, weights: &[Slice], out: (&str, bool)) {
        self.gated(device, mlp, neurons, weights, self.forms_before(mlp.ffn.down));
        let down = (&selections(self.graph, &mlp.ffn, neurons)[2], weights[2]);
        self.folded_product(device, "hidden", down, out);
    }

    /// Leaves some neurons' activations in `hidden`, from the tiles of their `gate` and `up`.
    pub(super) fn gated(&mut self, device: Device, mlp: &Mlp, neurons: &Runs, weights: &[Slice], forms: Forms) {
        let [gate, up] = [mlp.ffn.gate, mlp.ffn.up].map(|id| self.graph.tensor(id).layout);
        let (rows, activation) = (self.rows, activation_of(mlp.activation));
        let gated = ops::Gated { rows, cols: self.staged.width, neurons: count(neurons), gate, up, activation, forms };
        let args = [
            ("in", Arg::Scratch("normed")),
            ("weights0", Arg::Slice(weights[0])),
            ("weights1", Arg::Slice(weights[1])),
            ("out", Arg::Scratch("hidden")),
        ];
        self.asm.run(device, &gated, |backend, op| backend.gated(op), &args);
    }
}
