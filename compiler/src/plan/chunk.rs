//! Says which long chunks of prefill would be worth a schedule.

use super::{Context, Plan, Site};

const LONG_CHUNKS: [usize; 4] = [8_192, 4_096, 2_048, 1_024];
/// With less than this crossing the links for a chunk, the time hides behind any work.
const LEAST_COLD_BYTES: f64 = (128 << 20) as f64;
/// A request that arrives during a chunk waits for its end.
const LONGEST_SECONDS: f64 = 5.0;
/// A chunk may take longer, while its link or the disk is busy for over this share of it.
const LINK_BOUND: f64 = 1.0 / 3.0;

impl Plan {
    /// Whether a stage can take a long chunk wave after wave, before the next stage takes any. A window's ring would by then
    /// have lost what a later layer reads of it.
    pub fn allows_long_chunks(&self) -> bool {
        let is_ring = |stage: usize| {
            let units = self.stages[stage].units;
            matches!(units.context, Context::Attention { .. }) && units.state_bytes > 0.0
        };
        self.waves() == 1 && !self.stages.iter().filter_map(|stage| stage.units.follows).any(is_ring)
    }

    /// The longest first.
    pub fn long_chunks(&self) -> Vec<usize> {
        let fetching = self.body().iter().filter(|placement| placement.fetches());
        let cold =
            fetching.map(|placement| placement.units.weights(placement.count(|site| !matches!(site, Site::Gpu(_)))));
        let (cold, links): (f64, f64) = (cold.sum(), self.cards.iter().map(|card| card.link_gbps * 1e9).sum());
        if cold < LEAST_COLD_BYTES || !self.allows_long_chunks() {
            return vec![];
        }
        let reading: f64 = self.body().iter().map(|stage| self.reading_seconds(stage, 1.0)).sum();
        let suits = |&rows: &usize| {
            let seconds = self.chunk_seconds(self.body().len(), rows, rows / 2);
            rows <= self.capacity.tokens() && seconds <= LONGEST_SECONDS.max(reading.max(cold / links) / LINK_BOUND)
        };
        LONG_CHUNKS.into_iter().filter(suits).collect()
    }
}
