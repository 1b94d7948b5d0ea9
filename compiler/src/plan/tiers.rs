//! Estimates what RAM holds of the host's weights and what is pinned, and prices the rest.

use artifact::Program;
use artifact::tiers::room_for_buffers;

use super::cost::hit_rate;
use super::{Kind, Placement, Plan, Site};
use crate::{Host, Options};

/// The most that is left to the system and to other programs, unless the RAM is stated.
const SYSTEM_BYTES: u64 = 3 << 30;
/// About what is in RAM beside weights and the cache, until lowering tells.
const TYPICAL_OTHER_BYTES: f64 = (64 << 20) as f64;
/// The share of a GPU's experts that have been there long enough to give up their frame of RAM.
const SETTLED_SHARE: f64 = 0.55;
/// Granite's share of experts that a token uses, and how the odds of a hit in RAM grow where that is smaller.
const FITTED_USE: f64 = 0.25;
const SPARSITY_POWER: f64 = 0.25;
/// To read ahead, a prompt gives up about this much of one layer's experts, and reads them again.
const LEAD_SHARE: f64 = 0.5;
/// For a disk that has not been measured: a slow NVMe drive.
const PLAIN_DISK_GBPS: f64 = 1.5;
/// Decoding asks for an expert or two at a time, and gets this share of the disk's speed.
const BURST_EFFICIENCY: f64 = 0.75;
/// The share of the time that is needed to read an expert which a guess hides, at most.
const GUESSED_SHARE: f64 = 0.4;
/// A row of a table takes the disk as long as so many bytes of a large read.
const ROW_BYTES: f64 = 40e3;
/// The cores copy to pinned memory at this share of the speed at which they read.
const COPY_SHARE: f64 = 0.45;
/// And they take in and check what the disk gives at this share.
const CHECK_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tiers {
    /// For the whole process, where that is known.
    pub ram_bytes: Option<u64>,
    /// The share of the host's experts that RAM has no room for, and that of its other weights.
    pub absent_experts: f64,
    pub absent_dense: f64,
    /// The share of what the links read in RAM that is not pinned.
    pub unpinned: f64,
    /// The share of each layer's experts that a prompt reads twice, where some are on disk.
    pub lead_share: f64,
    /// Whether the tables of tokens stay on disk, to leave their room to weights that are read more often.
    pub leaves_tables: bool,
    /// The rows that a token looks up on disk.
    pub rows_on_disk: usize,
    /// Whether the cache of attention takes over half of the RAM.
    pub is_cramped: bool,
}

impl Host {
    fn disk_rate(&self) -> f64 {
        1e9 * self.disk_gbps.unwrap_or(PLAIN_DISK_GBPS)
    }

    /// What may be pinned, if that is less than all.
    pub(crate) fn pin_limit(&self) -> Option<u64> {
        self.pinned_bytes.filter(|&pinned| self.memory_bytes.is_none_or(|memory| pinned < memory))
    }
}

impl Placement {
    /// A cache of experts has a copy of them all.
    fn host_weights(&self) -> f64 {
        let fixed = if self.gpus.is_empty() { self.units.fixed_bytes } else { 0.0 };
        let is_cached = self.caching().next().is_some();
        fixed + self.units.weights(self.count(|site| is_cached || !matches!(site, Site::Gpu(_))))
    }

    pub(super) fn has_experts(&self) -> bool {
        matches!(self.units.kind, Kind::Experts { .. })
    }
}

impl Plan {
    /// The host's experts, and its other weights.
    fn host_weights(&self) -> [f64; 2] {
        [true, false]
            .map(|experts| self.stages.iter().filter(|s| s.has_experts() == experts).map(Placement::host_weights).sum())
    }

    /// `table_bytes` is for the tables of tokens, and `gram_rows` what a token looks up in those of n-grams.
    pub(super) fn with_tiers(self, options: &Options, table_bytes: f64, gram_rows: usize) -> Self {
        // A card that shares the memory has a budget for both.
        let memory = self.host.memory_bytes.filter(|_| self.cards.iter().all(|card| !card.shares_memory));
        let stated = options.ram.map(|ram| ram.min(memory.unwrap_or(ram)));
        let ram_bytes = stated.or(memory.map(|memory| memory - SYSTEM_BYTES.min(memory / 8)));
        let kept = |stage: &Placement| {
            stage.units.room(stage.units.total, self.capacity) - stage.units.weights(stage.units.total)
        };
        let others =
            TYPICAL_OTHER_BYTES + self.stages.iter().filter(|stage| stage.gpus.is_empty()).map(kept).sum::<f64>();
        let room = ram_bytes
            .map_or(f64::INFINITY, |ram| room_for_buffers(ram, !self.cards.is_empty()) as f64 - others)
            .max(0.0);
        let [experts, dense] = self.host_weights();
        let leaves_tables = experts + dense + table_bytes > room;
        let (rows_on_disk, is_cramped) = (gram_rows + usize::from(leaves_tables), others - TYPICAL_OTHER_BYTES > room);
        let lead_share = LEAD_SHARE / self.stages.iter().filter(|stage| stage.has_experts()).count().max(1) as f64;
        let tiers = Tiers { ram_bytes, lead_share, leaves_tables, rows_on_disk, is_cramped, ..Tiers::default() };
        Self { tiers, ..self }.with_absent([(experts + dense - room).clamp(0.0, experts), (dense - room).max(0.0)])
    }

    /// With what its program really leaves on disk, and the least RAM that it needs, if it has less.
    pub fn with_tiers_of(self, program: &Program) -> (Self, Option<u64>) {
        let room = self.tiers.ram_bytes.map_or(u64::MAX, |ram| program.room_for_weights(self.capacity, ram));
        if program.host_weight_bytes() <= room {
            return (self.with_absent([0.0; 2]), None);
        }
        let least = program.least_room();
        let needed = (room < least).then(|| program.ram_for_weights(self.capacity, least));
        let division = program.divide(room.max(least)).ok().filter(|_| least < program.host_weight_bytes());
        let absent = division.map_or([0; 2], |division| [division.frameless_bytes(program), division.streamed_bytes()]);
        (self.with_absent(absent.map(|bytes| bytes as f64)), needed)
    }

    fn with_absent(self, absent: [f64; 2]) -> Self {
        let all = self.host_weights();
        let [absent_experts, absent_dense] = [0, 1].map(|kind| (absent[kind] / all[kind].max(1.0)).min(1.0));
        let plan = Self { tiers: Tiers { absent_experts, absent_dense, ..self.tiers }, ..self };
        let pinned = plan.host.pin_limit().map_or(1.0, |limit| limit as f64 / plan.fetched_from_ram().max(1.0));
        // Vulkan pins all or nothing.
        let is_cut = plan.cards.iter().any(|card| card.dialect.is_some()) && (pinned < 1.0 || absent != [0.0; 2]);
        Self { tiers: Tiers { unpinned: if is_cut { 1.0 } else { (1.0 - pinned).max(0.0) }, ..plan.tiers }, ..plan }
    }

    fn absent_share(&self, stage: &Placement) -> f64 {
        if stage.has_experts() { self.tiers.absent_experts } else { self.tiers.absent_dense }
    }

    /// The weights in RAM that may cross a link.
    pub fn fetched_from_ram(&self) -> f64 {
        let fetching = self.stages.iter().filter(|stage| stage.fetches());
        fetching.map(|stage| stage.host_weights() * (1.0 - self.absent_share(stage))).sum()
    }

    /// Those that the host would hold if it had the room.
    pub fn absent_bytes(&self) -> f64 {
        self.stages.iter().map(|stage| stage.host_weights() * self.absent_share(stage)).sum()
    }

    /// Those of a stage that only the disk has.
    fn only_on_disk(&self, stage: &Placement) -> f64 {
        let on_gpus = if stage.has_experts() {
            stage.units.weights(stage.count(|site| matches!(site, Site::Gpu(_))))
        } else {
            0.0
        };
        (stage.host_weights() * self.absent_share(stage) - SETTLED_SHARE * on_gpus).max(0.0)
    }

    pub fn disk_bytes(&self) -> f64 {
        self.stages.iter().map(|stage| self.only_on_disk(stage)).sum()
    }

    /// What decoding a token reads of those.
    fn disk_traffic(&self, stage @ Placement { units, .. }: &Placement) -> f64 {
        let held = 1.0 - self.only_on_disk(stage) / units.weights(units.total);
        if stage.has_experts() {
            let (read, hits) = (units.weights_read(units.total), hit_rate(held, true));
            let favour = (FITTED_USE * units.weights(units.total) / read).powf(SPARSITY_POWER).max(1.0);
            read * (1.0 - hits) / (1.0 - hits + favour * hits)
        } else {
            self.only_on_disk(stage)
        }
    }

    pub fn disk_bytes_per_token(&self) -> f64 {
        self.stages.iter().map(|stage| self.disk_traffic(stage)).sum()
    }

    /// How long a step of decoding that otherwise takes `busy_seconds` waits for the disk. `experts_factor` is for its rows.
    pub(super) fn disk_seconds(&self, busy_seconds: f64, experts_factor: f64) -> f64 {
        let [experts, dense] = [true, false].map(|experts| {
            let stages = self.stages.iter().filter(|stage| stage.has_experts() == experts);
            stages.map(|stage| self.disk_traffic(stage)).sum::<f64>() / self.host.disk_rate()
        });
        let experts = experts * experts_factor / BURST_EFFICIENCY;
        let hidden = if self.lookahead.is_some() { GUESSED_SHARE * experts.min(busy_seconds) } else { 0.0 };
        // Dense weights are read ahead all through the step.
        experts - hidden + (dense - busy_seconds).max(0.0) + self.looking_up_seconds()
    }

    /// For one token, none of whose rows have been kept.
    pub(super) fn looking_up_seconds(&self) -> f64 {
        self.tiers.rows_on_disk as f64 * ROW_BYTES / self.host.disk_rate()
    }

    /// How long the disk takes for this share of a stage's weights in prefill.
    pub(super) fn reading_seconds(&self, stage: &Placement, share: f64) -> f64 {
        let lead = if stage.has_experts() { self.tiers.lead_share * stage.host_weights() } else { 0.0 };
        let absent = self.only_on_disk(stage);
        share * (absent + lead.min(absent)) / self.host.disk_rate()
    }

    /// How long the cores are busy with that.
    pub(super) fn checking_seconds(&self, stage: &Placement, share: f64) -> f64 {
        share * self.only_on_disk(stage) / (CHECK_SHARE * self.host.read_gbps * 1e9)
    }

    /// How long the cores take to pass so many bytes on to a link.
    pub(super) fn passing_seconds(&self, bytes: f64) -> f64 {
        bytes * self.tiers.unpinned / (COPY_SHARE * self.host.read_gbps * 1e9)
    }
}
