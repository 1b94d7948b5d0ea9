//! Lowers a mixture of experts.
//!
//! Each GPU routes for itself and answers for a run of the experts. While decoding, its hits run at once, its link
//! fetches some misses into the cache, and the CPU computes the others. Prefill shares the cold experts between
//! the same two, and leaves the cache as it is.

mod lookahead;
mod prefill;

use std::ops::Range;

use artifact::{Action, Contents, EXPERT_CHOICES, EXPERT_COUNTERS, Home, Lane, Queue, Slice, Step, Want};
use kernels_ir::layout::padded;
use kernels_ir::{Extent, Kernel};
use models::graph::{Ffn, Mlp, Route, Scoring};
use templates::cpu::Cpu;
use templates::gpu::Gpu;
use templates::gpu::experts::{CacheState, Compute, Dispatch, Mix, Share};
use templates::ops::{self, Bank, SharedGate};

use super::assembler::{Arg, Device, SLOTS_BUFFER, cover};
use super::rows::Sums;
use super::{Pass, Placed, activation_of};
use crate::pack::{Item, Selection, count, joined};
use crate::plan::{Placement, Site};
use crate::stages::{Experts, Staged};

/// One layer's experts.
struct Layer<'a> {
    /// The stage's index.
    index: usize,
    number: usize,
    op: Experts<'a>,
    bank: Bank,
    /// A row of `scores` has the router's, and then any gate of the shared expert.
    scores_width: usize,
    gate: Option<SharedGate>,
}

/// One GPU's cache of a layer.
#[derive(Clone, Copy)]
pub(super) struct Cache {
    gpu: usize,
    /// The stage's index, and the layer's number.
    owner: (usize, usize),
    share: Share,
    expert_bytes: usize,
    /// The whole share, in host memory.
    host: Slice,
    /// That as a bank, and where the GPU can fetch each of its experts.
    bank: usize,
    reach: Slice,
    slots: Slice,
    state: Slice,
}

impl<'a> Layer<'a> {
    fn new(
        &Staged { graph, width, .. }: &Staged<'_>,
        Placed { index, stage, .. }: Placed<'_, '_>,
        op @ Experts { mlp, route, .. }: Experts<'a>,
    ) -> Self {
        let [gate, up, down] = mlp.ffn.tensors().map(|id| graph.tensor(id).layout);
        let bank = Bank {
            experts: route.count,
            used: route.used,
            width,
            neurons: graph.tensor(mlp.ffn.down).cols,
            gate,
            up,
            down,
            activation: activation_of(mlp.activation),
            has_biases: mlp.biases.is_some(),
            fold: graph.folding(mlp.ffn.down).map(|hadamard| ops::Fold { block: hadamard.block }),
        };
        let at = padded(route.count);
        let gate = mlp.shared.and_then(|shared| shared.gate).map(|_| SharedGate { at, scores_width: at + padded(1) });
        Self { index, number: stage.layer, op, bank, scores_width: gate.map_or(at, |gate| gate.scores_width), gate }
    }
}

/// The experts that a GPU answers for, and those of them, counted from the first, that start out resident.
fn share_of(placement: &Placement, gpu: usize) -> (Share, Vec<usize>) {
    let (hot, cold) = (placement.at(Site::Gpu(gpu)), placement.at(Site::Cached(gpu)));
    let first = hot.iter().chain(&cold).map(|run| run.start).min().unwrap_or(0);
    let share = Share { first, count: count(&hot) + count(&cold), slots: count(&hot) };
    (share, hot.into_iter().flatten().map(|expert| expert - first).collect())
}

impl Pass<'_, '_> {
    pub(super) fn experts(&mut self, placed: Placed<'_, '_>, op: Experts<'_>, sums: &mut Sums<'_>) {
        let (Placed { index, stage, placement }, layer) = (placed, Layer::new(self.staged, placed, op));
        let is_cached = placement.caching().next().is_some();
        let cpu_helps = if self.is_prefill() { self.cpu_helps_prefill(index) } else { is_cached };
        let readers = op.mlp.readers().into_iter().chain((op.routed == stage.input).then_some(op.router));
        let mut forms = self.forms(&readers.collect::<Vec<_>>());
        // The predictor reads f32, even where the router is quantised. So does the CPU, which gets its rows with its choices.
        forms.float |= self.plan.lookahead.is_some() || cpu_helps;
        for device in self.holders.clone() {
            self.activate(device, (stage.input, op.mlp.ffn.gate), forms, "normed");
        }
        if placement.gpus.is_empty() {
            return self.experts_on_cpu(&layer, sums);
        }
        let shared_gpu = placement.gpus[stage.layer % placement.gpus.len()];
        let caches: Vec<_> = placement
            .gpus
            .iter()
            .filter_map(|&gpu| self.experts_on_gpu(&layer, placement, gpu, gpu == shared_gpu, sums))
            .collect();
        if cpu_helps {
            self.take_over(self.forms(&[op.mlp.ffn.gate, op.mlp.ffn.up]));
            for Cache { gpu, bank, .. } in caches {
                let list = self.asm.scratch(Device::Cpu, &format!("left_by_gpu{gpu}"), self.list_bytes(&layer));
                self.want(bank, list, &layer, false);
                self.read_ahead(Device::Gpu(gpu), index);
                self.run_bank(&layer, bank, list, sums.next(Device::Cpu));
            }
        }
    }

    /// Stores a run of experts, one after another.
    fn store_experts(&mut self, home: Home, layer: &Layer<'_>, experts: Range<usize>) -> Slice {
        let (graph, mlp, Bank { neurons, width, .. }) = (self.graph, layer.op.mlp, layer.bank);
        let items = experts.flat_map(|expert| {
            let own = move |tensor, rows: usize| {
                Selection::rows(graph, tensor, joined(Some(expert * rows..(expert + 1) * rows)))
            };
            let matrices = mlp.ffn.tensors().into_iter().zip([neurons, neurons, width]);
            let biases = mlp.biases.into_iter().flat_map(Ffn::tensors).map(move |bias| Item::Floats(own(bias, 1)));
            matrices.map(move |(matrix, rows)| Item::Tiles(own(matrix, rows))).chain(biases)
        });
        cover(&self.asm.weights(home, items.collect()))
    }

    /// Stores a run of experts on the host, as a bank. A GPU gives its reach, its slots, and those that it starts with,
    /// which are the last to be given RAM.
    fn store_bank(
        &mut self,
        layer: &Layer<'_>,
        experts: Range<usize>,
        on_gpu: Option<([Slice; 2], &[usize])>,
    ) -> usize {
        let weights =
            self.store_experts(if on_gpu.is_some() { Home::Pinned } else { Home::Host }, layer, experts.clone());
        let heat = self.heat(layer).map(|heat| heat[experts.clone()].to_vec());
        self.asm.bank(weights, || {
            let mut order: Vec<usize> = (0..experts.len()).collect();
            heat.inspect(|heat| order.sort_by(|&a, &b| heat[b].total_cmp(&heat[a])));
            order.sort_by_cached_key(|expert| on_gpu.is_some_and(|(_, seeds)| seeds.contains(expert)));
            let [reach, slots] = [0, 1].map(|which| on_gpu.map(|(slices, _)| slices[which]));
            artifact::Bank {
                weights,
                item_bytes: layer.bank.offsets()[2] as u64,
                reach,
                slots,
                order: order.into_iter().map(|expert| expert as u32).collect(),
            }
        })
    }

    fn heat(&self, layer: &Layer<'_>) -> Option<&[f32]> {
        self.profile?.heat(layer.number).filter(|heat| heat.len() == layer.bank.experts)
    }

    /// The size of a list of the layer's choices.
    fn list_bytes(&self, layer: &Layer<'_>) -> u64 {
        (self.rows.capacity * layer.bank.used * 8) as u64
    }

    fn want(&mut self, bank: usize, list: Slice, layer: &Layer<'_>, is_guess: bool) {
        self.asm.on_host(Action::Want(Want { bank, list, per_row: layer.bank.used, is_guess }));
    }

    /// Returns the choices. They last, so that tools can read them after the step.
    fn route(&mut self, device: Device, layer: &Layer<'_>) -> Slice {
        let (Experts { mlp, route, router, routed }, rows) = (layer.op, self.rows);
        let is_apart = routed != self.staged.stages[layer.index].input;
        if is_apart {
            self.activate(device, (routed, router), self.forms(&[router]), "routed");
        }
        let scorers = [router].into_iter().chain(mlp.shared.and_then(|shared| shared.gate));
        let scorers: Vec<Selection> = scorers.map(|tensor| Selection::whole(self.graph, tensor)).collect();
        self.resident_product(device, rows, if is_apart { "routed" } else { "normed" }, &scorers, ("scores", false));
        let (row_bytes, prefix) = (route.used * 8, self.staged.prefix);
        let buffer = (&*format!("{prefix}choices"), Contents::Lasting);
        let choices = self.asm.reserve(device, buffer, layer.index, (self.plan.chunk * row_bytes) as u64);
        self.asm.probe(format!("{prefix}{EXPERT_CHOICES}{}", layer.number), choices);
        let first = self.asm.wave.map_or(0, |wave| wave.index * wave.rows);
        let choices = choices.part((first * row_bytes) as u64, (rows.capacity * row_bytes) as u64);
        self.choose(device, route, ("scores", layer.scores_width), Arg::Slice(choices));
        self.tap_experts(device, layer.op, choices);
        choices
    }

    /// Turns the rows of this name and width into choices.
    fn choose(&mut self, device: Device, route: &Route, (scores, scores_width): (&str, usize), choices: Arg<'_>) {
        let (scoring, preference) = match route.scoring {
            Scoring::Softmax => (ops::Scoring::Softmax, None),
            Scoring::Sigmoid { preference } => (ops::Scoring::Sigmoid { preference: preference.is_some() }, preference),
        };
        let mut args = vec![("scores", Arg::Scratch(scores)), ("choices", choices)];
        for (name, vector) in [("bias", route.bias), ("preference", preference), ("scales", route.scales)] {
            args.extend(vector.map(|vector| (name, self.vector(device, vector))));
        }
        let op = ops::Route {
            rows: self.rows,
            experts: route.count,
            used: route.used,
            renormalise: route.renormalise,
            scores_width,
            bias: route.bias.is_some(),
            scoring,
            factor: route.factor,
            scales: route.scales.is_some(),
        };
        self.asm.run_either(device, &op, (Cpu::route, Gpu::route), &args);
    }

    /// Computes the shared expert into `shared`, if there is one.
    fn shared_expert(&mut self, device: Device, layer: &Layer<'_>) -> bool {
        let Some(shared) = layer.op.mlp.shared else { return false };
        let neurons = Selection::whole(self.graph, shared.ffn.down).cols;
        let weights = self.store(device.home(), &shared.ffn, &neurons);
        self.neurons(device, &Mlp::plain(shared.ffn, layer.op.mlp.activation), &neurons, &weights, ("shared", false));
        true
    }

    /// Runs on the CPU the choices among a bank's experts, which the host has been told to want.
    fn run_bank(&mut self, layer: &Layer<'_>, bank: usize, choices: Slice, (out, accumulate): (&str, bool)) {
        let stored @ &artifact::Bank { weights, item_bytes, .. } = &self.asm.program.banks[bank];
        let (bank, items) = (
            Bank { experts: stored.count(), ..layer.bank },
            Extent::Items { count: stored.count() as u32, item_bytes: item_bytes as u32 },
        );
        let mut args = vec![
            ("in", Arg::Scratch("normed")),
            ("choices", Arg::Slice(choices)),
            ("weights", Arg::Slice(weights)),
            ("out", Arg::Scratch(out)),
        ];
        args.extend(self.all_signs(Device::Cpu, layer.op.mlp.ffn.down));
        let scattered = |mut routine: Kernel| {
            routine.params.iter_mut().filter(|param| param.name == "weights").for_each(|param| param.extent = items);
            routine
        };
        let make = |op: &ops::Experts| Cpu::experts(op).into_iter().map(scattered).collect();
        self.asm.run_on_cpu(&ops::Experts { rows: self.rows, bank, accumulate }, make, &args);
    }

    fn experts_on_cpu(&mut self, layer: &Layer<'_>, sums: &mut Sums<'_>) {
        let (choices, bank) = (self.route(Device::Cpu, layer), self.store_bank(layer, 0..layer.bank.experts, None));
        self.want(bank, choices, layer, false);
        self.read_ahead(Device::Cpu, layer.index);
        self.run_bank(layer, bank, choices, sums.next(Device::Cpu));
        if self.shared_expert(Device::Cpu, layer) {
            let op = ops::AddShared { rows: self.rows, width: self.staged.width, gate: layer.gate };
            let args = [("shared", "shared"), ("scores", "scores"), ("out", sums.next(Device::Cpu).0)];
            self.asm.run_on_cpu(&op, Cpu::add_shared, &args.map(|(name, to)| (name, Arg::Scratch(to))));
        }
    }

    /// Returns the GPU's cache, unless all its experts are resident.
    fn experts_on_gpu(
        &mut self,
        layer: &Layer<'_>,
        placement: &Placement,
        gpu: usize,
        with_shared: bool,
        sums: &mut Sums<'_>,
    ) -> Option<Cache> {
        let (device, rows, used) = (Device::Gpu(gpu), self.rows, layer.bank.used);
        let (share @ Share { first, .. }, seeds) = share_of(placement, gpu);
        let choices = Arg::Slice(self.route(device, layer));
        let cache = (share.slots < share.count).then(|| self.cache(layer, gpu, share, seeds));
        let resident = match &cache {
            Some(cache) => Some(cache.slots),
            None => (share.count > 0).then(|| self.store_experts(device.home(), layer, first..first + share.count)),
        };
        let compute = Compute { rows, bank: Bank { experts: share.count, ..layer.bank }, slots: share.slots, first };
        let mut mix = Mix {
            rows,
            width: self.staged.width,
            used,
            slots: share.count,
            first,
            shared: false,
            gate: layer.gate,
            accumulate: false,
        };
        let (mut jobs, mut fetched) = (choices, None);
        match (resident, &cache) {
            (None, _) => {}
            (Some(resident), cache) if self.is_prefill() => {
                jobs = self.prefill_experts(layer, gpu, compute, choices, resident, cache.as_ref());
            }
            (Some(resident), None) => self.compute(layer, gpu, compute, resident, ("jobs", choices)),
            (Some(_), Some(cache)) => {
                fetched = self.dispatch(layer, cache, choices);
                self.compute(layer, gpu, Compute { first: 0, ..compute }, cache.slots, ("jobs", Arg::Scratch("hits")));
                (jobs, mix.first, mix.slots) = (Arg::Scratch("jobs"), 0, share.slots);
            }
        }
        // The shared expert comes before the fetched ones, so that it too runs while the link works.
        mix.shared = with_shared && self.shared_expert(device, layer);
        self.look_ahead(gpu, layer.index);
        if let Some((cache, fetched)) = cache.as_ref().zip(fetched) {
            self.compute(layer, gpu, Compute { first: 0, ..compute }, cache.slots, ("jobs", Arg::Slice(fetched)));
        }
        let (out, accumulate) = sums.next(device);
        let scratch = ["results", "shared", "scores"].map(|name| (name, Arg::Scratch(name)));
        let args = [&scratch[..], &[("jobs", jobs), ("out", Arg::Scratch(out))]].concat();
        self.asm.run_on_gpu(gpu, &Mix { accumulate, ..mix }, Gpu::mix, &args);
        cache
    }

    fn compute(&mut self, layer: &Layer<'_>, gpu: usize, op: Compute, weights: Slice, list: (&str, Arg<'_>)) {
        let scratch = [("in", "normed"), ("members", "members"), ("results", "results")]
            .map(|(name, to)| (name, Arg::Scratch(to)));
        if op.slots > 0 {
            let mut args = [&scratch[..], &[("weights", Arg::Slice(weights)), list]].concat();
            args.extend(self.all_signs(Device::Gpu(gpu), layer.op.mlp.ffn.down));
            self.asm.run_on_gpu(gpu, &op, Gpu::experts, &args);
        }
    }

    /// Makes a cache, which the setup fills with `seeds`.
    fn cache(&mut self, layer: &Layer<'_>, gpu: usize, share: Share, seeds: Vec<usize>) -> Cache {
        let (experts, expert_bytes) = (share.first..share.first + share.count, layer.bank.offsets()[2]);
        let heat = self.heat(layer);
        let rate = |expert: usize| {
            heat.map_or(0.0, |heat| layer.bank.used as f32 * heat[expert] / heat.iter().sum::<f32>().max(1e-9))
        };
        let state = CacheState::initial(&seeds, &experts.clone().map(rate).collect::<Vec<_>>(), expert_bytes);
        let reach =
            self.asm.reserve(Device::Gpu(gpu), ("reach", Contents::Lasting), layer.index, 8 * share.count as u64);
        let state = self.asm.table(gpu, layer.index, state);
        let places = state.part(4 * CacheState::HEADER_WORDS as u64, 8 * share.count as u64);
        let bank = self.store_bank(layer, experts, Some(([reach, places], &seeds)));
        let host = self.asm.program.banks[bank].weights;
        let slots = self.asm.reserve(
            Device::Gpu(gpu),
            (SLOTS_BUFFER, Contents::Lasting),
            layer.index,
            (share.slots * expert_bytes) as u64,
        );
        let counters = state.part(0, 4 * CacheState::HEADER_WORDS as u64);
        if self.asm.probe(format!("{EXPERT_COUNTERS}{}.{gpu}", layer.number), counters) && share.slots > 0 {
            let pairs = seeds.iter().zip(0..).flat_map(|(&expert, slot)| [expert as u32, slot]);
            let list = self.asm.table(gpu, layer.index, [share.slots as u32, 0].into_iter().chain(pairs).collect());
            self.asm.program.setup.push(gather(gpu, list, host, slots, expert_bytes, false));
        }
        Cache { gpu, owner: (layer.index, layer.number), share, expert_bytes, host, bank, reach, slots, state }
    }

    /// Sorts the choices into hits and misses, and sets the link and the CPU to work. Returns the job list of the
    /// fetched experts, if any can be.
    fn dispatch(&mut self, layer: &Layer<'_>, cache: &Cache, choices: Arg<'_>) -> Option<Slice> {
        let (Cache { gpu, share, .. }, list_bytes) = (*cache, self.list_bytes(layer));
        let (used, placement) = (layer.bank.used, &self.plan.stages[layer.index]);
        let link_share = self.plan.link_share(gpu, placement);
        let link_pace = (self.plan.cards[gpu].link_gbps * 1e9 * placement.gpus.len() as f64) as f32;
        // The job list lies within the gather's list, which is what makes its readers wait for the gather.
        let gather_bytes = (8 + list_bytes).next_multiple_of(16);
        let both = self.asm.scratch(Device::Gpu(gpu), "fetches", gather_bytes + list_bytes);
        let (fetches, fetched) = (both.part(0, gather_bytes), both.part(gather_bytes, list_bytes));
        let slices = [("cache", cache.state), ("reach", cache.reach), ("fetches", fetches), ("fetched", fetched)]
            .map(|(name, slice)| (name, Arg::Slice(slice)));
        let args =
            [&slices[..], &["jobs", "hits", "left"].map(|name| (name, Arg::Scratch(name))), &[("choices", choices)]]
                .concat();
        self.asm.run_on_gpu(
            gpu,
            &Dispatch { rows: self.rows, used, share, link_share: link_share as f32, link_pace },
            Gpu::dispatch,
            &args,
        );
        self.asm
            .steps
            .extend((link_share > 0.0).then(|| gather(gpu, both, cache.host, cache.slots, cache.expert_bytes, true)));
        self.hand_over(layer, gpu);
        (link_share > 0.0).then_some(fetched)
    }

    /// Tells the CPU which of a GPU's choices are for it. The first GPU adds the rows, so that one signal covers both.
    fn hand_over(&mut self, layer: &Layer<'_>, gpu: usize) {
        let (device, left) = (Device::Gpu(gpu), format!("left_by_gpu{gpu}"));
        self.asm.copy_rows((device, "left"), (Device::Cpu, &left), self.list_bytes(layer));
        if self.plan.stages[layer.index].caching().next() == Some(gpu) {
            let len_bytes = self.rows_bytes(self.staged.width);
            self.asm.copy_rows((device, "normed_float"), (Device::Cpu, "normed_float"), len_bytes);
        }
    }
}

fn gather(gpu: usize, list: Slice, from: Slice, to: Slice, item_bytes: usize, evicts: bool) -> Step {
    Step {
        queue: Queue::Gpu(gpu, Lane::Link),
        action: Action::Gather { list, from, to, item_bytes: item_bytes as u64, evicts },
    }
}
