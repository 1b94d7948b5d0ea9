//! How long a GPU computes on a stage in prefill.
//!
//! The rates were fitted to an H200's processors, running each kind of code; see docs/benchmarks.md. Those of Turing and
//! of GeForce cards' attention are scaled from them by the makers' figures.

use super::{Context, Kind, Units};
use crate::{Card, PREFILL_ROWS};

/// Unpacking an expert's weights, and the rows that its last block lacks, cost as much as this many more rows.
const EXPERT_ROWS: f64 = 24.0;
/// What a kernel costs beyond its work, where the host launches each.
const LAUNCH_SECONDS: f64 = 6e-6;
/// A processor takes one head of a scan at a time, and updates this many floats of its state in a second.
const SCAN_RATE: f64 = 21e9;
/// A stage's kernels move about this many rows of f32 for each of its own.
const ROWS_MOVED: f64 = 12.0;

/// Multiplications a second on one processor.
struct Rates {
    coded: f64,
    float: f64,
    attention: f64,
}

impl Card {
    fn rates(&self, head_width: usize) -> Rates {
        // Turing issues half as many instructions a cycle as those before it and after.
        let pace = if (70..80).contains(&self.capability) { 0.5 } else { 1.0 } * self.processors as f64;
        let (coded, attention) = match self.has_tensor_cores() {
            true if head_width <= 256 => (880e9, 900e9),
            true => (880e9, 140e9),
            false => (355e9, 140e9),
        };
        Rates { coded: pace * coded, float: pace * 100e9, attention: pace * attention }
    }

    /// For `share` of a stage's units, and so many rows whose mean position is given.
    pub(super) fn prefill_seconds(&self, units: &Units, share: f64, [rows, position]: [usize; 2], width: usize) -> f64 {
        let head_width = if let Context::Attention { head_width, .. } = units.context { head_width } else { 0 };
        let (rates, count) = (self.rates(head_width), rows as f64);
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
                (share * heads as f64 / self.processors as f64).ceil() * count * floats as f64 / SCAN_RATE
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
