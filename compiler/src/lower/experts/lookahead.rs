//! Lowers the guessing of a layer's experts during the layer before.
//!
//! A GPU guesses while it would otherwise wait for its own layer's misses. If all the experts are in RAM, the link then swaps
//! the guessed ones in, during the next attention, when it has nothing else to do. If not, the host reads them from disk.

use artifact::EXPERT_SWAPS;
use artifact::profile::Guesser;
use kernels_ir::layout::padded;
use models::graph::Route;
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::gpu::experts::{CacheState, Predict, SwapIn};

use super::{Layer, gather, share_of};
use crate::lower::Pass;
use crate::lower::assembler::{Arg, Device};
use crate::lower::rows::UNFOLDED;
use crate::pack::{Item, Selection};
use crate::plan::Lookahead;
use crate::stages::{Experts, Input, Work};

impl<'a> Pass<'_, 'a> {
    /// The next experts after the stage at `index`, if this schedule guesses them.
    fn next_experts(&self, index: usize) -> Option<(Layer<'a>, Lookahead)> {
        let lookahead = self.plan.lookahead.filter(|_| !self.is_prefill())?;
        (index + 1..self.plan.stages.len()).map(|index| self.placed(index)).find_map(|placed| match placed.stage.work {
            Work::Experts(op) => Some((Layer::new(self.staged, placed, op), lookahead)),
            _ => None,
        })
    }

    /// Writes `guesses`, unless the layer has no such guesser.
    fn guess(&mut self, device: Device, guesser: Guesser, index: usize, next: &Layer<'_>) -> Option<()> {
        let route = self.guess_scores(device, guesser, index, next)?;
        self.choose(device, &route, ("guessed_scores", padded(route.count)), Arg::Scratch("guesses"));
        Some(())
    }

    /// Whether the device's guesses at a layer go to the host. They are numbered from the layer's first expert.
    fn guesses_for_disk(&self, device: Device, next: &Layer<'_>) -> bool {
        let placement = &self.plan.stages[next.index];
        self.plan.lookahead.is_some_and(|lookahead| lookahead.most == 0)
            && match device {
                Device::Cpu => placement.gpus.is_empty(),
                Device::Gpu(gpu) => placement.caching().next() == Some(gpu) && share_of(placement, gpu).0.first == 0,
            }
    }

    /// Has the host start to read what the device guesses. It comes before the CPU adds to the input of the stage at `index`.
    pub(super) fn read_ahead(&mut self, device: Device, index: usize) {
        let next = self.next_experts(index).filter(|(next, _)| self.guesses_for_disk(device, next));
        let Some((next, Lookahead { guesser, .. })) = next else { return };
        let bank = match device {
            Device::Cpu if self.guess(device, guesser, index, &next).is_some() => {
                self.store_bank(&next, 0..next.bank.experts, None)
            }
            Device::Gpu(gpu)
                if guesser == Guesser::Router || self.profile.is_some_and(|p| p.predictor(next.number).is_some()) =>
            {
                let (share, seeds) = share_of(&self.plan.stages[next.index], gpu);
                self.cache(&next, gpu, share, seeds).bank
            }
            _ => return,
        };
        let list = self.asm.scratch(Device::Cpu, "guesses", self.list_bytes(&next));
        self.want(bank, list, &next, true);
    }

    /// Comes within the stage at `index`, before it has added its result to its input.
    pub(super) fn look_ahead(&mut self, gpu: usize, index: usize) {
        let (plan, device) = (self.plan, Device::Gpu(gpu));
        let Some((next, Lookahead { guesser, most })) = self.next_experts(index) else { return };
        let is_for_disk = self.guesses_for_disk(device, &next) && plan.stages[index].caching().any(|own| own == gpu);
        if !is_for_disk && (most == 0 || !plan.adapts(gpu, &plan.stages[next.index]))
            || self.guess(device, guesser, index, &next).is_none()
        {
            return;
        }
        if is_for_disk {
            return self.asm.copy_rows((device, "guesses"), (Device::Cpu, "guesses"), self.list_bytes(&next));
        }
        self.guessing.push(gpu);
    }

    /// Ends the stage at `index`. By then the GPUs have the CPU's result, so the link's work falls into one graph with its readers.
    pub(in crate::lower) fn swap_in_guesses(&mut self, index: usize) {
        let Some((next, Lookahead { most, .. })) = self.next_experts(index) else { return };
        // Four rows or more leave the link idle for longer, and have more to guess.
        let most = if self.rows.capacity < 4 { most } else { most.max(2) };
        for gpu in std::mem::take(&mut self.guessing) {
            self.swap_in(gpu, &next, most);
        }
    }

    fn swap_in(&mut self, gpu: usize, next: &Layer<'_>, most: usize) {
        let (plan, rows) = (self.plan, self.rows);
        let (used, guesses) = (next.bank.used, ("choices", Arg::Scratch("guesses")));
        let (share, seeds) = share_of(&plan.stages[next.index], gpu);
        let (cache, most) = (self.cache(next, gpu, share, seeds), most.div_ceil(plan.stages[next.index].gpus.len()));
        let swaps = self.asm.table(gpu, next.index, CacheState::initial(&[], &[], cache.expert_bytes));
        let swaps = swaps.part(0, 4 * CacheState::HEADER_WORDS as u64);
        self.asm.probe(format!("{EXPERT_SWAPS}{}.{gpu}", next.number), swaps);
        let list = self.asm.scratch(Device::Gpu(gpu), "swapped", 8 + 8 * most as u64);
        let slices = [("cache", cache.state), ("reach", cache.reach), ("swaps", swaps), ("fetches", list)];
        let args = [&slices.map(|(name, slice)| (name, Arg::Slice(slice)))[..], &[guesses]].concat();
        self.asm.run_on_gpu(gpu, &SwapIn { rows, used, share, most }, Gpu::swap_in, &args);
        // It counts as writing the slots, which is what makes that layer's hits wait for it.
        self.asm.steps.push(gather(gpu, list, cache.host, cache.slots, cache.expert_bytes, false));
    }

    /// Writes `guessed_scores`, and says how to choose by them, unless the layer has no such guesser.
    fn guess_scores(&mut self, device: Device, guesser: Guesser, index: usize, next: &Layer<'_>) -> Option<Route> {
        let (stage, rows) = (&self.staged.stages[index], self.rows);
        let Experts { route, router, routed, .. } = next.op;
        if guesser == Guesser::Router {
            let early = Input { value: stage.input.value, ..routed };
            self.activate(device, (early, router), self.forms(&[router]), "normed_early");
            let router = [Selection::whole(self.graph, router)];
            self.resident_product(device, rows, "normed_early", &router, ("guessed_scores", false));
            return Some(route.clone());
        }
        let mlp = self.profile?.predictor(next.number)?;
        let op = Predict { rows, width: mlp.inputs, hidden: mlp.hidden, experts: mlp.outputs };
        let floats = if device == Device::Cpu { op.by_inputs(&mlp.parameters) } else { mlp.parameters.clone() };
        let weights = self.asm.weight(device, Item::Words(floats.into_iter().map(f32::to_bits).collect()));
        let is_folded = matches!(stage.work, Work::Experts(own) if self.graph.tensor(own.mlp.ffn.gate).folded);
        let args = [
            ("in", Arg::Scratch(if is_folded { UNFOLDED } else { "normed" })),
            ("weights", Arg::Slice(weights)),
            ("scores", Arg::Scratch("guessed_scores")),
        ];
        self.asm.run_either(device, &op, (Cpu::predict, Gpu::predict), &args);
        Some(Route::plain(route.count, route.used))
    }
}
