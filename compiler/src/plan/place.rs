//! Places a model on given cards. Memory goes first to what must be resident, and hot neurons get the rest.

use artifact::Capacity;

use super::hot::{Ranking, rank};
use super::{Keeping, Kind, Part, Placement, Plan, Site, Sparsity, Split, Units};
use crate::pack::{count, joined};
use crate::{Card, Host, Options, Profile};

/// Cold weights cross the link in pieces of at most this size, so that the two staging slots stay small.
pub(crate) const PIECE_BYTES: f64 = (32 << 20) as f64;
/// The most of what may be pinned that goes to dense weights which every token fetches.
const STREAMED_SHARE: f64 = 0.75;

#[derive(Clone)]
pub(crate) struct Placer<'a> {
    /// For each stage, the head last.
    pub units: Vec<Units>,
    pub width: usize,
    pub has_mutual_images: bool,
    /// Of the tables that tokens are looked up in.
    pub table_bytes: f64,
    /// The rows of n-grams that a token looks up.
    pub gram_rows: usize,
    pub keeping: Keeping,
    pub chunk: usize,
    pub profile: Option<&'a Profile>,
    pub options: &'a Options,
    pub chosen: Vec<usize>,
    pub cards: Vec<Card>,
    pub host: Host,
    pub split: Split,
    pub capacity: Capacity,
}

/// A stage, while it is being placed.
struct Stage {
    units: Units,
    placement: Placement,
    /// Where a KL budget lets hot neurons be chosen one by one.
    ranking: Option<Ranking>,
}

impl Stage {
    fn whole(&mut self, gpu: Option<usize>) {
        let part = Part { site: gpu.map_or(Site::Cpu, Site::Gpu), units: joined(Some(0..self.units.total)) };
        let parts = if gpu.is_some() && self.units.may_be_cold() { vec![] } else { vec![part] };
        self.placement = Placement { units: self.units, gpus: gpu.into_iter().collect(), parts };
    }

    fn weights(&self) -> f64 {
        self.units.weights(self.units.total)
    }

    /// What must be resident for the stage to run on one GPU.
    fn least_bytes(&self, capacity: Capacity) -> f64 {
        if self.units.may_be_cold() { self.units.fixed_bytes } else { self.units.room(self.units.total, capacity) }
    }
}

impl Placer<'_> {
    /// `overheads` is what to leave free on each card. Returns nothing if some card can take no part of the model.
    pub fn place(&self, overheads: &[u64]) -> Option<Plan> {
        let stage = |&units: &Units| Stage {
            units,
            placement: Placement { units, gpus: vec![], parts: vec![] },
            ranking: None,
        };
        let mut stages: Vec<Stage> = self.units.iter().map(stage).collect();
        let room: Vec<f64> =
            self.cards.iter().zip(overheads).map(|(card, &o)| card.budget_bytes as f64 - o as f64).collect();
        let hot_shares = match self.split {
            Split::Layers => self.by_layer(&mut stages, &room)?,
            Split::Neurons => self.by_neuron(&mut stages, &room)?,
        };
        self.fill(&mut stages, &room, &hot_shares);
        let placed_bytes = (0..room.len()).map(|gpu| self.placed(&stages, gpu) as u64).collect();
        let stages = stages.into_iter().map(|stage| stage.placement).collect();
        let Self { chosen, cards, host, split, capacity, keeping, chunk, width, .. } = self.clone();
        let plan = Plan {
            has_mutual_images: self.has_mutual_images,
            chosen,
            cards,
            host,
            split,
            capacity,
            keeping,
            chunk,
            width,
            streams: self.options.stream,
            lookahead: None,
            sparsity: self.sparsity(),
            stages,
            draft: None,
            placed_bytes,
            overheads: overheads.to_vec(),
            tiers: Default::default(),
        };
        Some(plan.with_tiers(self.options, self.table_bytes, self.gram_rows))
    }

    fn sparsity(&self) -> Option<Sparsity> {
        self.options.max_kl.map(|max_kl| Sparsity { max_kl, fit: None })
    }

    fn placed(&self, stages: &[Stage], gpu: usize) -> f64 {
        let resident = |stage: &Stage| {
            let fixed = if stage.placement.gpus.contains(&gpu) { stage.units.fixed_bytes } else { 0.0 };
            stage.units.room(count(&stage.placement.at(Site::Gpu(gpu))), self.capacity) + fixed
        };
        stages.iter().map(resident).sum()
    }

    /// Gives each card a run of layers, in proportion to its memory. When they cannot all be resident, the head goes
    /// to the CPU first, since prefill runs it on one row only, and then the first layers do. Their dense FFNs stay with a card,
    /// where they need no memory, and prefill is many times as fast.
    ///
    /// Returns, for each card, the share of its layers' neurons that it would take given room.
    fn by_layer(&self, stages: &mut [Stage], room: &[f64]) -> Option<Vec<f64>> {
        stages.iter_mut().for_each(|stage| stage.whole(None));
        let Some(last) = room.len().checked_sub(1) else { return Some(vec![]) };
        let (head, body) = stages.split_last_mut()?;
        // The layers from a store's writer to its last reader count as one.
        let shared = self.units.iter().filter_map(|reader| Some(self.units[reader.follows?].layer..reader.layer));
        let shared: Vec<_> = shared.collect();
        let are_joined = |a: &Stage, b: &Stage| {
            a.units.layer == b.units.layer || shared.iter().any(|layers| layers.contains(&a.units.layer))
        };
        let mut layers: Vec<&mut [Stage]> = body.chunk_by_mut(are_joined).collect();
        let least = |layer: &[Stage]| layer.iter().map(|stage| stage.least_bytes(self.capacity)).sum::<f64>();
        let needs: Vec<f64> = layers.iter().map(|layer| least(layer)).collect();
        let with_head = deal_layers(&needs, room, head.weights()).filter(|cards| cards.iter().all(Option::is_some));
        head.whole(with_head.is_some().then_some(last));
        let cards = with_head.or_else(|| deal_layers(&needs, room, 0.0))?;
        let first = cards.iter().find_map(|&gpu| gpu);
        for (layer, gpu) in layers.iter_mut().zip(cards) {
            layer.iter_mut().for_each(|stage| stage.whole(gpu.or(first.filter(|_| stage.units.kind == Kind::Neurons))));
        }
        Some(vec![1.0; room.len()])
    }

    /// Gives each card a share of every layer: by its bandwidth, as far as its memory allows.
    fn by_neuron(&self, stages: &mut [Stage], room: &[f64]) -> Option<Vec<f64>> {
        let total: f64 = stages
            .iter()
            .map(|stage| stage.units.room(stage.units.total, self.capacity))
            .sum::<f64>()
            .min(room.iter().sum());
        let speeds: Vec<f64> = self.cards.iter().map(|card| card.memory_gbps).collect();
        let shares = capped_shares(&speeds, &room.iter().map(|room| room / total).collect::<Vec<_>>());
        let mut owed = vec![0.0; room.len()];
        for index in 0..stages.len() {
            let (earlier, [stage, ..]) = stages.split_at_mut(index) else { break };
            stage.placement.gpus = (0..room.len()).collect();
            if let Some(writer) = stage.units.follows {
                stage.placement.parts.clone_from(&earlier[writer].placement.parts);
            }
            if stage.units.may_be_cold() || stage.units.follows.is_some() {
                continue;
            }
            let (granules, granule_bytes) =
                (stage.units.granules(), stage.units.room(stage.units.granule, self.capacity));
            owed.iter_mut().zip(&shares).for_each(|(owed, share)| *owed += share * granules as f64 * granule_bytes);
            let mut counts = vec![0; room.len()];
            for _ in 0..granules {
                let gpu = (0..room.len()).rev().max_by(|&a, &b| owed[a].total_cmp(&owed[b]))?;
                (counts[gpu], owed[gpu]) = (counts[gpu] + 1, owed[gpu] - granule_bytes);
            }
            let mut first = 0;
            for (gpu, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
                stage
                    .placement
                    .parts
                    .push(Part { site: Site::Gpu(gpu), units: joined(Some(stage.units.span(first..first + count))) });
                first += count;
            }
        }
        (0..room.len()).all(|gpu| self.placed(stages, gpu) <= room[gpu]).then_some(shares)
    }

    /// Fills the cards with hot neurons, evenly over their layers, and shares the cold ones between links and CPU.
    fn fill(&self, stages: &mut [Stage], room: &[f64], hot_shares: &[f64]) {
        let cap = self.options.hot_fraction.unwrap_or(1.0);
        let divisible = |stage: &&Stage| stage.units.may_be_cold() && !stage.placement.gpus.is_empty();
        let mut free: Vec<f64> = (0..room.len()).map(|gpu| room[gpu] - self.placed(stages, gpu)).collect();
        let fraction = |gpu: usize| {
            let own = stages.iter().filter(divisible).filter(|stage| stage.placement.gpus.contains(&gpu));
            (free[gpu] / own.map(|stage| stage.weights()).sum::<f64>().max(1.0)).min(cap * hot_shares[gpu])
        };
        let fractions: Vec<f64> = (0..room.len()).map(fraction).collect();
        let time_fraction = self.sparsity().map_or(1.0, |sparsity| {
            self.rank_neurons(stages, &fractions);
            sparsity.time_fraction()
        });
        let (mut owed, mut head_start) = (vec![0.0; room.len()], 0.0);
        // Only what is pinned can cross a link without the CPU's help.
        let streams = stages.iter().filter(divisible).map(|stage| stage.placement.gpus.len()).sum::<usize>() as f64;
        let most_streamed =
            self.host.pin_limit().map_or(f64::INFINITY, |limit| STREAMED_SHARE * limit as f64 / streams);
        for stage in stages {
            let (units, gpus) = (stage.units, stage.placement.gpus.clone());
            let Some(&first_gpu) = gpus.first() else { continue };
            if !units.may_be_cold() {
                head_start = self.cards[first_gpu].seconds(&units, units.total / gpus.len());
                continue;
            }
            let order = stage.ranking.as_ref().map_or_else(|| self.by_heat(stage), |ranking| ranking.order.clone());
            let mut left: Vec<&[usize]> = order.chunks(units.deal).rev().collect();
            let runs =
                |deals: &[&[usize]]| joined(deals.concat().into_iter().map(|granule| units.span(granule..granule + 1)));
            let bytes = |deals: &[&[usize]]| {
                units.weights(deals.iter().flat_map(|deal| deal.iter()).map(|&g| units.span(g..g + 1).len()).sum())
            };
            let even: f64 = gpus.iter().map(|&gpu| fractions[gpu]).sum();
            let ranked = stage.ranking.as_ref().map(|ranking| units.weights(ranking.hot) / even.max(f64::MIN_POSITIVE));
            gpus.iter().for_each(|&gpu| owed[gpu] += fractions[gpu] * ranked.unwrap_or(stage.weights()));
            let mut hot = vec![vec![]; room.len()];
            while let Some(&deal) = left.last() {
                // The slack of a byte absorbs rounding, so that a share of 1 takes everything.
                let size = bytes(&[deal]);
                let takers = gpus.iter().copied().filter(|&gpu| size <= free[gpu]).rev();
                let taker = takers.max_by(|&a, &b| owed[a].total_cmp(&owed[b]));
                let Some(gpu) = taker.filter(|_| size <= gpus.iter().map(|&gpu| owed[gpu]).sum::<f64>() + 1.0) else {
                    break;
                };
                (owed[gpu], free[gpu]) = (owed[gpu] - size, free[gpu] - size);
                hot[gpu].extend(left.pop());
            }
            if matches!(units.kind, Kind::Experts { .. }) {
                let slots: Vec<(usize, usize)> = gpus.iter().map(|&gpu| (gpu, hot[gpu].len())).collect();
                stage.placement.parts = share_experts(&order, &slots);
                continue;
            }
            if stage.ranking.is_some() {
                // A part holds the scales of every block between its ends, so each GPU takes adjacent deals.
                let mut deals = order.chunks(units.deal);
                hot.iter_mut().for_each(|own| *own = deals.by_ref().take(own.len()).collect());
            }
            let mut sites: Vec<_> = hot.into_iter().enumerate().map(|(gpu, deals)| (Site::Gpu(gpu), deals)).collect();
            let links: f64 = gpus.iter().map(|&gpu| self.cards[gpu].link_gbps * 1e9).sum();
            // The links and the CPU finish together when they work for this long.
            let cpu = self.host.burst_bytes_per_second() / time_fraction;
            let link_seconds = (bytes(&left) + head_start * cpu) / (links + cpu);
            for &gpu in gpus.iter().filter(|_| self.options.stream) {
                let deal_bytes = units.weights(units.deal * units.granule);
                let deals = (link_seconds * self.cards[gpu].link_gbps * 1e9 / deal_bytes)
                    .round()
                    .min(most_streamed / deal_bytes);
                sites.push((Site::Streamed(gpu), left.split_off(left.len().saturating_sub(deals as usize))));
            }
            sites.push((Site::Cpu, left));
            for (site, deals) in sites.into_iter().filter(|(_, deals)| !deals.is_empty()) {
                let pieces =
                    if matches!(site, Site::Gpu(_)) { 1 } else { (bytes(&deals) / PIECE_BYTES).ceil() as usize };
                let parts = deals.chunks(deals.len().div_ceil(pieces)).map(|deals| Part { site, units: runs(deals) });
                stage.placement.parts.extend(parts);
            }
        }
    }

    /// Ranks the neurons of the layers that share each set of cards, within those cards' `fractions` of their weights.
    /// With no card at all, the hot ones are those that are never skipped.
    fn rank_neurons(&self, stages: &mut [Stage], fractions: &[f64]) {
        let mut dense: Vec<&mut Stage> = stages.iter_mut().filter(|stage| stage.units.kind == Kind::Neurons).collect();
        for stages in dense.chunk_by_mut(|a, b| a.placement.gpus == b.placement.gpus) {
            let fraction = match &stages[0].placement.gpus[..] {
                [] if self.cards.is_empty() => self.options.hot_fraction.unwrap_or(0.0),
                gpus => gpus.iter().map(|&gpu| fractions[gpu]).sum(),
            };
            let heats: Vec<_> = stages.iter().map(|stage| self.profile?.usual_heat(stage.units.layer)).collect();
            let layers: Vec<_> =
                stages.iter().zip(&heats).map(|(stage, heat)| (stage.units, heat.as_deref())).collect();
            let rankings = rank(&layers, fraction * stages.iter().map(|stage| stage.weights()).sum::<f64>());
            for (stage, ranking) in stages.iter_mut().zip(rankings) {
                if stage.placement.gpus.is_empty() {
                    let (hot, cold) = ranking.order.split_at(ranking.hot);
                    let parts = [(Site::Kept, hot), (Site::Cpu, cold)].into_iter().filter(|(_, own)| !own.is_empty());
                    let part =
                        |(site, own): (Site, &[usize])| Part { site, units: joined(own.iter().map(|&n| n..n + 1)) };
                    stage.placement.parts = parts.map(part).collect();
                }
                stage.ranking = Some(ranking);
            }
        }
    }

    fn heat(&self, stage: &Stage) -> Option<&[f32]> {
        self.profile?.heat(stage.units.layer).filter(|heat| heat.len() == stage.units.total)
    }

    /// A stage's granules, hottest first. Without a profile they stay in order.
    fn by_heat(&self, stage: &Stage) -> Vec<usize> {
        let mut order: Vec<usize> = (0..stage.units.granules()).collect();
        if let Some(heat) = self.heat(stage) {
            let means: Vec<f32> =
                heat.chunks(stage.units.granule).map(|h| h.iter().sum::<f32>() / h.len() as f32).collect();
            order.sort_by(|&a, &b| means[b].total_cmp(&means[a]));
        }
        order
    }
}

/// Gives each GPU a run of the experts, as long as its slots and an even share of the cold ones. The hottest of each
/// run, by `order`, start out in the slots.
fn share_experts(order: &[usize], slots: &[(usize, usize)]) -> Vec<Part> {
    let cold = order.len() - slots.iter().map(|&(_, slots)| slots).sum::<usize>();
    let (mut parts, mut first) = (vec![], 0);
    for (index, &(gpu, hot)) in slots.iter().enumerate() {
        let run = first..first + hot + (cold + index) / slots.len();
        let own: Vec<_> =
            order.iter().filter(|expert| run.contains(expert)).map(|&expert| expert..expert + 1).collect();
        for (site, experts) in [(Site::Gpu(gpu), &own[..hot]), (Site::Cached(gpu), &own[hot..])] {
            parts.extend((!experts.is_empty()).then(|| Part { site, units: joined(experts.to_vec()) }));
        }
        first = run.end;
    }
    parts
}

/// The card of each layer, where the last card also holds `head_bytes`. Layers that fit nowhere come first.
fn deal_layers(needs: &[f64], room: &[f64], head_bytes: f64) -> Option<Vec<Option<usize>>> {
    let mut room = room.to_vec();
    *room.last_mut()? -= head_bytes;
    if room.iter().any(|&room| room < 0.0) {
        return None;
    }
    let (mut cards, mut left) = (vec![None; needs.len()], needs.len());
    for gpu in (0..room.len()).rev() {
        let share = (left as f64 * room[gpu] / room[..=gpu].iter().sum::<f64>()).round() as usize;
        // Each card still to come gets a layer, while there are enough.
        let mut free = room[gpu];
        for _ in 0..share.min(left.saturating_sub(gpu)).max(1).min(left) {
            if needs[left - 1] <= free {
                (left, free) = (left - 1, free - needs[left - 1]);
                cards[left] = Some(gpu);
            }
        }
    }
    cards.iter().any(Option::is_some).then_some(cards)
}

/// Shares of 1 in proportion to `weights`, none above its cap.
fn capped_shares(weights: &[f64], caps: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..weights.len()).collect();
    order.sort_by(|&a, &b| (caps[a] / weights[a]).total_cmp(&(caps[b] / weights[b])));
    let (mut shares, mut left, mut weight_left) = (vec![0.0; weights.len()], 1.0, weights.iter().sum::<f64>());
    for index in order {
        shares[index] = (left * weights[index] / weight_left).min(caps[index]);
        (left, weight_left) = (left - shares[index], weight_left - weights[index]);
    }
    shares
}
