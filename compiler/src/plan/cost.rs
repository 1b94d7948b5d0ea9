//! Predicts how long decoding a token takes, from the target's figures.

use std::collections::BTreeMap;

use super::{Kind, Placement, Plan, Site, Sparsity, Units};
use crate::pack::count;
use crate::{Card, Host};

/// The share of a card's read bandwidth that products reach.
const GPU_EFFICIENCY: f64 = 0.85;
/// The share that attention reaches, as it reads the cache.
const CACHE_EFFICIENCY: f64 = 0.6;
/// Where plans are compared: after a prompt of 512 tokens and a short reply.
const POSITION: usize = 576;
/// The share of the host's read bandwidth that products reach.
const CPU_EFFICIENCY: f64 = 0.9;
/// What a kernel in a graph costs beyond its bytes: starting, ramping up and draining.
pub(super) const LAUNCH_SECONDS: f64 = 3e-6;
/// Passing rows from one device to another through host memory.
const EXCHANGE_SECONDS: f64 = 15e-6;
/// Embedding, starting the graph and waiting for its end.
pub(super) const STEP_SECONDS: f64 = 40e-6;
/// The kernels that run a layer's cache of experts.
const CACHE_SECONDS: f64 = 15e-6;
/// A layer misses a few whole experts, which the link and the CPU cannot share exactly.
pub(super) const UNEVEN_MISSES: f64 = 1.25;

/// A dense layer's cold weights come in short bursts, between which the link and the CPU wait for the GPU and start again.
const BURSTS: f64 = 1.25;

/// The share of a GPU's work on a layer of experts that is done while it waits for the misses.
const OVERLAP: f64 = 0.35;

/// What one more row in a step adds to a stage's time, where it meets the same weights.
const ROW_COST: f64 = 0.08;
/// The same where it chooses experts, many of which no other row has chosen.
const EXPERTS_ROW_COST: f64 = 0.5;

/// What a stage can wait for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Limit {
    Gpu(usize),
    Link(usize),
    Cpu,
    Bus,
    Disk,
    Latency,
}

/// How often a wanted expert is resident, when this share of them is. In an adaptive cache, each resident expert is this
/// many times as likely to be wanted as another. That was fitted to Granite's routing; see docs/experts.md.
pub(super) fn hit_rate(resident: f64, adapts: bool) -> f64 {
    const ODDS: f64 = 3.3;
    if adapts { ODDS * resident / (ODDS * resident + 1.0 - resident) } else { resident }
}

impl Card {
    pub(super) fn seconds(&self, units: &Units, count: usize) -> f64 {
        let reading = (units.traffic(count) + units.fixed_bytes) / (GPU_EFFICIENCY * self.memory_gbps * 1e9);
        reading.max(self.unpacking_seconds(units, count)) + units.launches as f64 * LAUNCH_SECONDS
    }
}

impl Host {
    pub(super) fn bytes_per_second(&self) -> f64 {
        CPU_EFFICIENCY * self.read_gbps * 1e9
    }

    /// For its part of a dense layer whose other parts are on GPUs.
    pub(super) fn burst_bytes_per_second(&self) -> f64 {
        self.bytes_per_second() / BURSTS
    }
}

impl Plan {
    pub fn decode_seconds(&self) -> f64 {
        self.decode_seconds_at(POSITION)
    }

    pub fn decode_seconds_at(&self, position: usize) -> f64 {
        self.decode_costs(position, 1).values().sum()
    }

    /// For so many rows of one sequence.
    pub(super) fn step_seconds(&self, rows: usize) -> f64 {
        self.decode_costs(POSITION, rows).values().sum()
    }

    /// What decoding spends the most time waiting for.
    pub fn bottleneck(&self) -> String {
        let limit =
            self.decode_costs(POSITION, 1).into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(limit, _)| limit);
        match limit.unwrap_or(Limit::Latency) {
            Limit::Gpu(gpu) => format!("the memory of gpu{}", self.chosen[gpu]),
            Limit::Link(gpu) => format!("the link of gpu{}", self.chosen[gpu]),
            Limit::Cpu => "the CPU's reads".into(),
            Limit::Bus => "the host's memory".into(),
            Limit::Disk => "the disk".into(),
            Limit::Latency => "launches and exchanges".into(),
        }
    }

    fn decode_costs(&self, position: usize, rows: usize) -> BTreeMap<Limit, f64> {
        let (mut costs, mut holders, mut before) = (BTreeMap::from([(Limit::Latency, STEP_SECONDS)]), &vec![], 0.0);
        for placement @ Placement { units, .. } in &self.stages {
            let demands = self.demands(placement, position, before);
            let (limit, seconds) =
                demands.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Limit::Latency, 0.0));
            let computing =
                demands.iter().filter(|(limit, seconds)| matches!(limit, Limit::Gpu(_) | Limit::Cpu) && *seconds > 0.0);
            let exchanges = usize::from(computing.count() > 1) + usize::from(placement.gpus != *holders);
            let launching =
                if matches!(limit, Limit::Gpu(_)) { seconds.min(units.launches as f64 * LAUNCH_SECONDS) } else { 0.0 };
            let row_cost = if matches!(units.kind, Kind::Experts { .. }) { EXPERTS_ROW_COST } else { ROW_COST };
            *costs.entry(limit).or_default() += (seconds - launching) * (1.0 + row_cost * (rows - 1) as f64);
            *costs.entry(Limit::Latency).or_default() += exchanges as f64 * EXCHANGE_SECONDS + launching;
            (holders, before) = (&placement.gpus, seconds);
        }
        costs.insert(Limit::Disk, self.disk_seconds(costs.values().sum(), 1.0 + EXPERTS_ROW_COST * (rows - 1) as f64));
        costs
    }

    /// The share of a GPU's missed experts that its link carries, so that it finishes together with the CPU.
    pub fn link_share(&self, gpu: usize, placement: &Placement) -> f64 {
        let (link, cpu) = (self.cards[gpu].link_gbps * 1e9, self.host.bytes_per_second() / placement.gpus.len() as f64);
        if self.streams && !placement.at(Site::Gpu(gpu)).is_empty() { link / (link + cpu) } else { 0.0 }
    }

    /// The KL budget, if it applies to these units at this site.
    pub(super) fn sparsity_at(&self, units: &Units, site: Site) -> Option<&Sparsity> {
        self.sparsity.as_ref().filter(|_| site == Site::Cpu && units.kind == Kind::Neurons)
    }

    /// The share of the bytes at a site that a KL budget leaves to be read.
    fn share_read(&self, units: &Units, site: Site) -> f64 {
        self.sparsity_at(units, site).map_or(1.0, Sparsity::read_fraction)
    }

    /// How long a stage keeps each thing busy. Links also work during the stage before, which took `head_start`.
    fn demands(&self, placement: &Placement, position: usize, head_start: f64) -> Vec<(Limit, f64)> {
        let units = &placement.units;
        let counts =
            |site: Site| placement.parts.iter().filter(move |part| part.site == site).map(|part| count(&part.units));
        let bytes = |site: Site| units.traffic(counts(site).sum());
        let fixed_bytes = if placement.gpus.is_empty() { units.fixed_bytes } else { 0.0 };
        let skipping = self.sparsity_at(units, Site::Cpu).map_or(1.0, Sparsity::time_fraction);
        let mut cpu_bytes = bytes(Site::Cpu) * skipping + bytes(Site::Kept) + fixed_bytes;
        cpu_bytes += units.cache_read(counts(Site::Cpu).sum(), position) / CACHE_EFFICIENCY;
        let (mut demands, mut link_bytes) = (vec![], 0.0);
        for &gpu in &placement.gpus {
            let (card, link) = (&self.cards[gpu], self.cards[gpu].link_gbps * 1e9);
            let (hot, cached) = (counts(Site::Gpu(gpu)).sum::<usize>(), counts(Site::Cached(gpu)).sum::<usize>());
            if cached > 0 {
                let hits = hit_rate(hot as f64 / (hot + cached) as f64, self.streams);
                let missed = units.traffic(hot + cached) * (1.0 - hits);
                let (fetched, computing) = (
                    missed * self.link_share(gpu, placement).min(1.0 - self.tiers.unpinned),
                    card.seconds(units, hot + cached) + CACHE_SECONDS,
                );
                // Misses are known only once the router has run, so the link has no head start on them.
                let waiting =
                    UNEVEN_MISSES * f64::max(fetched / link, (missed - fetched) / self.host.bytes_per_second());
                let limit = if fetched > 0.0 { Limit::Link(gpu) } else { Limit::Cpu };
                demands.extend([(Limit::Gpu(gpu), computing), (limit, (1.0 - OVERLAP) * computing + waiting)]);
                (cpu_bytes, link_bytes) = (cpu_bytes + missed - fetched, link_bytes + fetched);
            } else {
                let computing =
                    counts(Site::Gpu(gpu)).chain(counts(Site::Streamed(gpu))).map(|count| card.seconds(units, count));
                let attending = units.cache_read(hot, position) / (CACHE_EFFICIENCY * card.memory_gbps * 1e9);
                demands.extend([
                    (Limit::Gpu(gpu), computing.sum::<f64>() + attending),
                    (Limit::Link(gpu), bytes(Site::Streamed(gpu)) / link - head_start),
                ]);
                link_bytes += bytes(Site::Streamed(gpu));
            }
        }
        let in_bursts = units.kind == Kind::Neurons && !placement.gpus.is_empty();
        let cpu = if in_bursts { self.host.burst_bytes_per_second() } else { self.host.bytes_per_second() };
        demands.push((Limit::Cpu, cpu_bytes / cpu));
        demands.push((Limit::Bus, (cpu_bytes + link_bytes) / (self.host.bus_gbps * 1e9) - head_start));
        demands
    }

    /// The weights at some sites that decoding a token reads. The caches of experts add their misses to this.
    pub fn fixed_traffic(&self, at: fn(Site) -> bool) -> u64 {
        let read = |placement @ Placement { units, .. }: &Placement| {
            let parts = placement.parts.iter().filter(|part| at(part.site));
            let read = parts.map(|part| units.weights_read(count(&part.units)) * self.share_read(units, part.site));
            read.sum::<f64>() + if placement.gpus.is_empty() && at(Site::Cpu) { units.fixed_bytes } else { 0.0 }
        };
        self.stages.iter().map(read).sum::<f64>() as u64
    }

    /// The weights that decoding a token reads.
    pub fn decode_bytes(&self) -> u64 {
        let read = |placement @ Placement { units, .. }: &Placement| {
            let skipped = units.weights(count(&placement.at(Site::Cpu))) * (1.0 - self.share_read(units, Site::Cpu));
            units.weights_read(units.total) - skipped + units.fixed_bytes
        };
        self.stages.iter().map(read).sum::<f64>() as u64
    }
}
