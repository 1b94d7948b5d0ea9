//! Lowers the swapping in of a layer's experts during the layer before.
//!
//! The guess is made while the GPU would otherwise wait for its own layer's misses. The link then takes the guessed
//! experts after those, during the next attention, when it has nothing else to do.

use artifact::EXPERT_SWAPS;
use artifact::profile::Guesser;
use kernels_ir::layout::padded;
use models::graph::Route;
use templates::gpu::Gpu;
use templates::gpu::experts::{CacheState, Predict, SwapIn};

use super::{Layer, gather, share_of};
use crate::lower::Pass;
use crate::lower::assembler::{Arg, Device};
use crate::lower::rows::UNFOLDED;
use crate::pack::{Item, Selection};
use crate::plan::Lookahead;
use crate::stages::{Experts, Input, Work};

impl Pass<'_, '_> {
    /// Comes within the stage at `index`, before it has added its result to its input.
    pub(super) fn look_ahead(&mut self, gpu: usize, index: usize) {
        let (plan, rows) = (self.plan, self.rows);
        let Some(Lookahead { guesser, most }) = plan.lookahead.filter(|_| !self.is_prefill()) else { return };
        let next = (index + 1..plan.stages.len()).map(|index| self.placed(index)).find_map(|placed| {
            if let Work::Experts(op) = placed.stage.work { Some(Layer::new(self.staged, placed, op)) } else { None }
        });
        let Some(next) = next.filter(|next| plan.adapts(gpu, &plan.stages[next.index])) else { return };
        let Some(route) = self.guess_scores(gpu, guesser, index, &next) else { return };
        let (used, guesses) = (route.used, ("choices", Arg::Scratch("guesses")));
        self.choose(Device::Gpu(gpu), &route, ("guessed_scores", padded(route.count)), guesses.1);

        let (share, seeds) = share_of(&plan.stages[next.index], gpu);
        let (cache, most) = (self.cache(&next, gpu, share, seeds), most.div_ceil(plan.stages[next.index].gpus.len()));
        let swaps = self.asm.table(gpu, next.index, CacheState::initial(&[], &[], cache.expert_bytes));
        let swaps = swaps.part(0, 4 * CacheState::HEADER_WORDS as u64);
        self.asm.probe(format!("{EXPERT_SWAPS}{}.{gpu}", next.number), swaps);
        let list = self.asm.scratch(Device::Gpu(gpu), "swapped", 8 + 8 * most as u64);
        let slices = [("cache", cache.state), ("swaps", swaps), ("fetches", list)];
        let args = [&slices.map(|(name, slice)| (name, Arg::Slice(slice)))[..], &[guesses]].concat();
        self.asm.run_on_gpu(gpu, &SwapIn { rows, used, share, most }, Gpu::swap_in, &args);
        // It counts as writing the slots, which is what makes that layer's hits wait for it.
        self.asm.steps.push(gather(gpu, list, cache.host, cache.slots, cache.expert_bytes, false));
    }

    /// Writes `guessed_scores`, and says how to choose by them, unless the layer has no such guesser.
    fn guess_scores(&mut self, gpu: usize, guesser: Guesser, index: usize, next: &Layer<'_>) -> Option<Route> {
        let (stage, rows, device) = (&self.staged.stages[index], self.rows, Device::Gpu(gpu));
        let Experts { route, router, routed, .. } = next.op;
        if guesser == Guesser::Router {
            let early = Input { value: stage.input.value, ..routed };
            self.activate(device, (early, router), self.forms(&[router]), "normed_early");
            let router = [Selection::whole(self.graph, router)];
            self.resident_product(device, rows, "normed_early", &router, ("guessed_scores", false));
            return Some(route.clone());
        }
        let mlp = self.profile?.predictor(next.number)?;
        let weights = self.asm.weight(device, Item::Words(mlp.parameters.iter().map(|x| x.to_bits()).collect()));
        let op = Predict { rows, width: mlp.inputs, hidden: mlp.hidden, experts: mlp.outputs };
        let is_folded = matches!(stage.work, Work::Experts(own) if self.graph.tensor(own.mlp.ffn.gate).folded);
        let args = [
            ("in", Arg::Scratch(if is_folded { UNFOLDED } else { "normed" })),
            ("weights", Arg::Slice(weights)),
            ("scores", Arg::Scratch("guessed_scores")),
        ];
        self.asm.run_on_gpu(gpu, &op, Gpu::predict, &args);
        Some(Route::plain(route.count, route.used))
    }
}
