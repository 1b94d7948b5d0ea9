//! How long a GPU computes on a stage.
//!
//! The rates were fitted to an H200's processors, running each kind of code; see docs/benchmarks.md. Other cards are
//! taken to differ only in their number.

use super::{Context, Kind, Units};
use crate::{Card, PREFILL_ROWS};

/// Unpacking an expert's weights, and the rows that its last block lacks, cost as much as this many more rows.
const EXPERT_ROWS: f64 = 24.0;
/// What a kernel costs beyond its work, where the host launches each.
const LAUNCH_SECONDS: f64 = 6e-6;
/// A workgroup of a scan takes up to this many floats of a head's state.
const STRIP_FLOATS: usize = 8192;
/// A processor updates this many of them in a second.
const SCAN_RATE: f64 = 30e9;
/// A workgroup that has its processor to itself mostly waits, and takes as long as this many.
const LEAST_STRIPS: f64 = 1.8;
/// A stage's kernels move about this many rows of f32 for each of its own.
const ROWS_MOVED: f64 = 12.0;
/// What a processor does under Vulkan, of what it does with the same kernels under CUDA.
const VULKAN_SHARE: f64 = 0.85;

/// Multiplications a second.
struct Rates {
    coded: f64,
    float: f64,
    attention: f64,
}

impl Card {
    /// Its processors. Those of Turing issue half as many instructions a cycle as those before it and after.
    fn pace(&self) -> f64 {
        let share = if self.dialect.is_some() { VULKAN_SHARE } else { 1.0 };
        share * self.processors as f64 * if (70..80).contains(&self.capability) { 0.5 } else { 1.0 }
    }

    fn rates(&self, units: &Units) -> Rates {
        let is_narrow = matches!(units.context, Context::Attention { head_width: ..=256, .. });
        let coded = match self.has_tensor_cores() {
            true => 1_000e9 / ((1.0 + 0.3 * units.codebook_share) * (1.0 + 0.35 * units.halved_share)),
            false => 360e9 / (1.0 + 0.1 * units.halved_share),
        };
        let attention = if self.has_tensor_cores() && is_narrow { 900e9 } else { 140e9 };
        let attention = if matches!(units.context, Context::Attention { is_sparse: true, .. }) {
            0.3 * attention
        } else {
            attention
        };
        Rates { coded: self.pace() * coded, float: self.pace() * 100e9, attention: self.pace() * attention }
    }

    /// The least that the instructions take to unpack this many units for one row.
    pub(super) fn unpacking_seconds(&self, units: &Units, count: usize) -> f64 {
        let weights = units.weights_read(count) / units.weight_bytes * units.weights_each;
        weights * (1.0 + 1.5 * units.codebook_share) / (105e9 * self.pace())
    }

    /// For `share` of a stage's units, and so many rows whose mean position is given.
    pub(super) fn prefill_seconds(&self, units: &Units, share: f64, [rows, position]: [usize; 2], width: usize) -> f64 {
        let (rates, count) = (self.rates(units), rows as f64);
        let (partial, results) = match units.kind {
            Kind::Experts { used } => {
                (units.total.min(rows * used) as f64 * EXPERT_ROWS * units.weights_each, 2 * used)
            }
            Kind::Resident | Kind::Neurons => (0.0, 0),
        };
        let coded = count * (units.products - units.float_products) + partial;
        let products = coded / rates.coded + count * units.float_products / rates.float;
        let context = match units.context {
            Context::Nothing => 0.0,
            Context::Attention { .. } => share * count * units.attention_products(position) / rates.attention,
            Context::Scan { heads, floats } => {
                let strips = share * (heads * floats.div_ceil(STRIP_FLOATS)) as f64 / self.processors as f64;
                strips.ceil().max(LEAST_STRIPS) * count * floats.min(STRIP_FLOATS) as f64 / SCAN_RATE
            }
        };
        let (memory, launches) = (self.memory_gbps * 1e9, units.launches * rows.div_ceil(PREFILL_ROWS));
        let moved = count * (ROWS_MOVED + results as f64) * (4 * width) as f64;
        share * f64::max(products, units.weights(units.total) / memory)
            + context
            + moved / memory
            + launches as f64 * LAUNCH_SECONDS
    }
}
