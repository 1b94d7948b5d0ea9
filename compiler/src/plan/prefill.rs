//! Estimates how long a chunk of prefill takes, and whether the CPU should compute some of its experts.

use templates::gpu::experts::CpuCosts;

use super::{Kind, PIECE_BYTES, Placement, Plan, Site};
use crate::PREFILL_ROWS;
use crate::pack::count;

/// CPUs that read faster also have more cores and wider vectors: about this many multiplications for each byte,
/// where they were not measured.
const CPU_PRODUCTS_PER_BYTE: f64 = 10.0;
/// Float weights take the CPU about this many times as long to multiply as coded ones.
const FLOAT_SLOWDOWN: f64 = 4.0;
/// The same for neurons under a KL budget, where each row chooses its own columns.
const SKIPPING_SLOWDOWN: f64 = 2.3;
/// What the CPU's figures for experts are multiplied by. If it is slower than they say the link waits for it, which
/// costs more than giving it too little.
const CPU_CAUTION: f64 = 1.1;
/// Decoding gives the CPU an expert or two at a time, so even idle cores show only about this share of their speed there.
const USUAL_PACE: f64 = 0.5;
/// Waking the CPU's threads, and starting the GPU again once they are done.
const HAND_OFF_SECONDS: f64 = 100e-6;
/// The share of a link's speed that experts reach, whether a kernel gathers them or each is a copy of its own.
const GATHER_EFFICIENCY: f64 = 0.88;
/// The share of a GPU's work on a layer of experts during which its link rests: routing before, and the last experts and the sum after.
const UNHIDDEN: f64 = 0.25;
/// With only two staging buffers, a link and a GPU wait for each other for this share of the quicker one's time.
const TAKING_TURNS: f64 = 0.25;
/// The share of a layer's time that the CPU must save. Less is within the error of the price.
const LEAST_GAIN: f64 = 0.05;

impl Placement {
    /// The GPUs that have a cache of these experts.
    pub fn caching(&self) -> impl Iterator<Item = usize> {
        self.gpus.iter().copied().filter(|&gpu| self.parts.iter().any(|part| part.site == Site::Cached(gpu)))
    }
}

impl Plan {
    /// Long chunks spare the link most of its bytes, so they are taken down to this share of the speed of short ones.
    pub const LONG_CHUNKS_TIE: f64 = 0.99;

    /// Over a whole prompt of so many tokens.
    pub fn prefill_tps(&self, tokens: usize) -> f64 {
        self.prefill_tps_with(tokens, self.long_chunks_above())
    }

    /// The most rows that short chunks read sooner than one long one, by more than a tie. A little over one short chunk always is.
    pub fn long_chunks_above(&self) -> usize {
        let step = PREFILL_ROWS / 2;
        let is_slower =
            |&rows: &usize| self.prefill_tps_with(rows, 0) < Self::LONG_CHUNKS_TIE * self.prefill_tps_with(rows, rows);
        let slower = (4 * step..self.chunk).step_by(step).take_while(is_slower);
        slower.last().unwrap_or(self.chunk.min(3 * step))
    }

    fn prefill_tps_with(&self, tokens: usize, long_above: usize) -> f64 {
        let (mut seconds, mut left) = (0.0, tokens);
        while left > 0 {
            // Equal chunks cost as much as if each lay in their middle.
            let rows = artifact::chunk_rows(left, [PREFILL_ROWS, long_above, self.chunk]);
            let chunks = left / rows;
            let (position, last) = (tokens - left + chunks * rows / 2, usize::from(left == chunks * rows));
            seconds += (chunks - last) as f64 * self.chunk_seconds(self.storing_stages(), rows, position);
            seconds += last as f64 * self.chunk_seconds(self.body().len(), rows, position);
            left -= chunks * rows;
        }
        tokens as f64 / seconds
    }

    /// For so many of the first stages, and so many rows, whose mean position is given.
    pub(super) fn chunk_seconds(&self, stages: usize, rows: usize, position: usize) -> f64 {
        let (mut total, mut each, waves) = (0.0, vec![0.0; self.cards.len()], self.waves() as f64);
        let mut before = 0.0;
        for (stage, placement) in self.stages[..stages].iter().enumerate() {
            let cpu_helps = rows <= PREFILL_ROWS && self.cpu_helps_prefill(stage);
            before = self.prefill_seconds(stage, [rows, position], cpu_helps, before);
            placement.gpus.iter().for_each(|&gpu| each[gpu] += before);
            total += before;
        }
        // The first wave passes through every card, and the others follow at the pace of the slowest.
        (total + (waves - 1.0) * each.into_iter().fold(0.0, f64::max)) / waves + rows as f64 * self.looking_up_seconds()
    }

    /// Whether the CPU takes some of a stage's cold experts in a short chunk. A whole one decides, since fewer rows gain more.
    pub fn cpu_helps_prefill(&self, stage: usize) -> bool {
        let seconds = |cpu_helps| self.prefill_seconds(stage, [PREFILL_ROWS, 0], cpu_helps, 0.0);
        self.stages[stage].caching().next().is_some() && seconds(true) < (1.0 - LEAST_GAIN) * seconds(false)
    }

    /// What the CPU takes for one GPU's experts of a stage. The GPUs share it equally.
    pub fn cpu_costs(&self, stage: usize, gpu: usize) -> CpuCosts {
        let units = self.stages[stage].units;
        let links = || self.stages[stage].caching().map(|gpu| self.cards[gpu].link_gbps * 1e9);
        // The links keep their speed, and the CPU has what they leave of the host's memory.
        let reading = self.host.bytes_per_second().min(self.host.bus_gbps * 1e9 - links().sum::<f64>()).max(1.0);
        let products = units.weights_each + (FLOAT_SLOWDOWN - 1.0) * units.floats_each;
        let pair = products / self.cpu_products_per_second();
        // Weights are unpacked as they are read and then meet each row, so only the first row hides behind the reading.
        let expert = (units.weight_bytes / reading - pair).max(0.0);
        // A row arrives, is read, and has its sum written.
        let (link, row_bytes) = (self.cards[gpu].link_gbps * 1e9, (4 * self.width) as f64);
        let row = row_bytes / link + 2.0 * row_bytes / reading;
        let scale = CPU_CAUTION * links().count() as f64 * link / units.weight_bytes;
        let [expert, pair, row] = [expert, pair, row].map(|seconds| (scale * seconds) as f32);
        CpuCosts { expert, pair, row, least_pace: (USUAL_PACE * self.host.bytes_per_second()) as f32 }
    }

    fn cpu_products_per_second(&self) -> f64 {
        1e9 * self.host.multiply_gops.unwrap_or(CPU_PRODUCTS_PER_BYTE * self.host.read_gbps)
    }

    /// The stage before took `head_start`, in which a dense stage's link fills its staging buffers.
    fn prefill_seconds(&self, stage: usize, [rows, position]: [usize; 2], cpu_helps: bool, head_start: f64) -> f64 {
        let (units, placement) = (self.stages[stage].units, &self.stages[stage]);
        let (sharing, rows_bytes) = (placement.gpus.len() as f64, (rows * 4 * self.width) as f64);
        // Cold parts are dealt evenly.
        let cold = placement.count(|site| !matches!(site, Site::Gpu(_))) as f64 / sharing;
        let on_gpu = |&gpu: &usize| {
            let (card, link) = (&self.cards[gpu], self.cards[gpu].link_gbps * 1e9);
            let (fetched, early) = match units.kind {
                Kind::Experts { used } => {
                    let mean_rows = (rows * used) as f64 / units.total as f64;
                    let costs = cpu_helps.then(|| self.cpu_costs(stage, gpu));
                    (fetched_experts(count(&placement.at(Site::Cached(gpu))), mean_rows, costs) as f64, 0.0)
                }
                Kind::Resident | Kind::Neurons => {
                    (self.waves() as f64 * cold, (2.0 * PIECE_BYTES).min(head_start * link))
                }
            };
            let exchanged = if sharing > 1.0 { sharing * rows_bytes } else { 0.0 };
            let crossing = (fetched * units.weight_bytes - early).max(0.0) + exchanged;
            let share = (count(&placement.at(Site::Gpu(gpu))) as f64 + cold) / units.total as f64;
            // The rows' way to the host is in the CPU's costs, so this is their sums' way back.
            let hand_off = if cpu_helps { rows_bytes / link + HAND_OFF_SECONDS } else { 0.0 };
            let computing = card.prefill_seconds(&units, share, [rows, position], self.width);
            let carrying = f64::max(crossing / link, sharing * self.passing_seconds(crossing));
            match placement.has_experts() {
                true => f64::max(computing, carrying / GATHER_EFFICIENCY + UNHIDDEN * computing) + hand_off,
                false => computing.max(carrying) + TAKING_TURNS * computing.min(carrying),
            }
        };
        let floats =
            (FLOAT_SLOWDOWN - 1.0) * units.float_products + FLOAT_SLOWDOWN * units.attention_products(position);
        let skipping = self.sparsity_at(&units, Site::Cpu).map_or(0.0, |_| count(&placement.at(Site::Cpu)) as f64);
        let products = units.products * (1.0 + (SKIPPING_SLOWDOWN - 1.0) * skipping / units.total as f64);
        let on_cpu = rows as f64 * (products + floats) / self.cpu_products_per_second();
        let needed = match units.kind {
            Kind::Experts { used } if rows < PREFILL_ROWS => {
                fetched_experts(units.total, (rows * used) as f64 / units.total as f64, None) as f64
                    / units.total as f64
            }
            _ => 1.0,
        };
        let reading = self.reading_seconds(placement, needed) - head_start;
        // An expert has too few rows to hide the reading of its weights.
        let exposed = if placement.has_experts() { units.weights(units.total) } else { 0.0 };
        let on_cpu =
            on_cpu + needed * exposed / self.host.bytes_per_second() + self.checking_seconds(placement, needed);
        placement.gpus.iter().map(on_gpu).reduce(f64::max).unwrap_or(on_cpu).max(reading)
    }
}

/// How many of the cold experts cross the link for a chunk, by the rule of [`templates::gpu::experts::Group`].
///
/// Routing is skewed. The guess is that the experts' numbers of rows are distributed exponentially.
fn fetched_experts(cold: usize, mean_rows: f64, cpu: Option<CpuCosts>) -> usize {
    let rows = (0..cold).map(|rank| (-mean_rows * (1.0 - (rank as f64 + 0.5) / cold as f64).ln()).round() as f32);
    let needed: Vec<f32> = rows.filter(|&rows| rows > 0.0).collect();
    let Some(CpuCosts { expert, pair, row, .. }) = cpu else { return needed.len() };
    let closed = needed.iter().scan(row * PREFILL_ROWS as f32, |closed, rows| {
        *closed += expert + pair * rows + 1.0;
        Some(*closed)
    });
    closed.filter(|&closed| closed >= needed.len() as f32).count()
}
