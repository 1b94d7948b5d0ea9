//! Lowers the recording program: the usual steps, with taps that count what fires and that sample it for training.

use artifact::{Contents, Recording, Slice, Tap};
use kernels_ir::layout::padded;
use models::Model;
use models::graph::Mlp;
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::taps::{CountExperts, CountNeurons, SampleRows};

use super::assembler::{Arg, Device};
use super::{Pass, schedules, usual};
use crate::pack::{Runs, count, joined};
use crate::plan::Plan;
use crate::profile::{SAMPLES, blank, profiled};
use crate::stages::{Experts, Stage, Staged, Work};
use crate::{PREFILL_ROWS, Profile};

/// What has been tapped so far.
#[derive(Default)]
pub(super) struct Taps {
    counters: Vec<(Device, Tap)>,
    samples: Vec<Tap>,
    /// Which rows of a prefill are sampled, if any.
    stride: Option<usize>,
}

pub(crate) fn recording(
    model: &Model,
    staged: &Staged<'_>,
    profile: Option<&Profile>,
    plan: &Plan,
    stride: Option<usize>,
) -> Recording {
    // Going on from the usual program keeps its weights, buffers and kernels where they are.
    let (mut asm, mut taps) = (usual(staged, profile, plan), Taps { stride, ..Taps::default() });
    asm.program.schedules.clear();
    schedules(&mut asm, staged, profile, plan, Some(&mut taps));
    let mut program = asm.program;
    // The plan may have filled its cards, so the taps take their few megabytes from the cache.
    let fits = |pages: &usize| {
        let capacity = artifact::Capacity { pages: *pages, ..plan.capacity };
        plan.cards.iter().enumerate().all(|(gpu, card)| program.gpu_bytes(gpu, capacity) <= card.budget_bytes)
    };
    let pages = (plan.capacity.pages.div_ceil(2)..=plan.capacity.pages).rev().find(fits);
    program.capacity.pages = pages.unwrap_or(plan.capacity.pages);
    let counters = taps.counters.into_iter().map(|(_, tap)| tap).collect();
    Recording { program, counters, samples: taps.samples, stride: stride.unwrap_or(0), blank: blank(model) }
}

impl Pass<'_, '_> {
    /// An MLP's place in a profile, if it has one and this program records.
    fn profile_index(&self, mlp: &Mlp) -> Option<usize> {
        self.taps.as_ref().and_then(|_| profiled(self.graph).position(|one| std::ptr::eq(one.mlp, mlp)))
    }

    /// The sums of some units on a device, if this program records.
    fn counter(&mut self, device: Device, layer: usize, units: &Runs) -> Option<Arg<'static>> {
        let taps = self.taps.as_deref_mut()?;
        let is_it = |(at, tap): &(Device, Tap)| *at == device && tap.layer == layer && tap.units == *units;
        let index = taps.counters.iter().position(is_it).unwrap_or(taps.counters.len());
        let slice = self.asm.reserve(device, ("counters", Contents::Lasting), index, Tap::counter_bytes(count(units)));
        if index == taps.counters.len() {
            taps.counters.push((device, Tap { layer, units: units.clone(), slice }));
        }
        Some(Arg::Slice(slice))
    }

    /// Counts some neurons while their activation is still in `hidden`, in that form.
    pub(super) fn tap_neurons(&mut self, device: Device, mlp: &Mlp, neurons: &Runs, coded: bool) {
        let Some(layer) = self.profile_index(mlp) else { return };
        let Some(sums) = self.counter(device, layer, neurons) else { return };
        let hidden = Arg::Scratch("hidden");
        let op = CountNeurons { rows: self.rows, neurons: count(neurons), coded };
        self.asm.run_either(device, &op, (Cpu::count_neurons, Gpu::count_neurons), &[("in", hidden), ("sums", sums)]);
        self.sample(device, layer, neurons.clone(), (hidden, coded));
    }

    /// Every GPU that holds the input routes alike, so only the first counts.
    pub(super) fn tap_experts(&mut self, device: Device, Experts { mlp, route: op, .. }: Experts<'_>, choices: Slice) {
        let Some(layer) = self.profile_index(mlp).filter(|_| device == self.holders[0]) else { return };
        let Some(sums) = self.counter(device, layer, &joined(Some(0..op.count))) else { return };
        let op = CountExperts { rows: self.rows, experts: op.count, used: op.used };
        let args = [("choices", Arg::Slice(choices)), ("sums", sums)];
        self.asm.run_either(device, &op, (Cpu::count_experts, Gpu::count_experts), &args);
    }

    /// Comes before a stage, once its devices hold its input.
    pub(super) fn tap_input(&mut self, stage: &Stage<'_>) {
        let (Work::Dense(mlp) | Work::Experts(Experts { mlp, .. })) = stage.work else { return };
        if let Some(layer) = self.stride().and_then(|_| self.profile_index(mlp)) {
            let (device, mut buffer) = (self.holders[0], self.staged.buffer(stage.input.value));
            if stage.input.part.is_some() {
                buffer = "tapped";
                self.rowwise(device, self.source_of(stage.input), &[], super::rows::Target::Rows(buffer));
            }
            let input = self.asm.scratch(device, buffer, self.rows_bytes(self.graph.width));
            self.sample(device, layer, vec![], (Arg::Slice(input), false));
        }
    }

    fn stride(&self) -> Option<usize> {
        self.taps.as_ref()?.stride.filter(|_| self.is_prefill())
    }

    /// Leaves some rows of an activation in host memory. A GPU has room for only one layer's.
    fn sample(&mut self, device: Device, layer: usize, units: Runs, (input, coded): (Arg<'_>, bool)) {
        let (Some(stride), Some(taps)) = (self.stride(), self.taps.as_deref_mut()) else { return };
        let width = if units.is_empty() { self.graph.width } else { count(&units) };
        let bytes = |rows: usize| (rows / stride * padded(width) * 4) as u64;
        let known = taps.samples.iter().position(|tap| tap.layer == layer && tap.units == units);
        let index = known.unwrap_or(taps.samples.len());
        let all = self.asm.reserve(Device::Cpu, ("samples", Contents::Lasting), index, bytes(PREFILL_ROWS));
        if self.asm.probe(format!("{SAMPLES}{index}"), all) {
            taps.samples.push(Tap { layer, units, slice: all });
        }
        let first = self.asm.wave.map_or(0, |wave| wave.index * wave.rows);
        let to = all.part(bytes(first), bytes(self.rows.capacity));
        let out = if device == Device::Cpu { to } else { self.asm.scratch(device, "sample", to.len_bytes) };
        let op = SampleRows { rows: self.rows, width, coded, stride };
        self.asm.run_either(
            device,
            &op,
            (Cpu::sample_rows, Gpu::sample_rows),
            &[("in", input), ("out", Arg::Slice(out))],
        );
        if let Device::Gpu(gpu) = device {
            self.asm.copy(gpu, out, to);
        }
    }
}
