//! Guesses a layer's experts during the layer before, and swaps the missing ones into its cache.

use kernels_ir::Kernel;
use kernels_ir::layout::padded;

use super::dispatch::{Exchange, is_in_reach, sort_key};
use super::{CacheState, Gpu, NONE, Share, pair_list};
use crate::gpu::activation;
use crate::ops::Rows;
use crate::reduce::{sum, workgroup_sum};
use crate::step::StepTable;

/// A two-layer MLP, from the activation `in` to padded rows of `scores`.
///
/// `weights` is f32: a row of input weights for each hidden unit, their biases, a row of output weights for each, and
/// the outputs' biases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Predict {
    pub rows: Rows,
    pub width: usize,
    pub hidden: usize,
    pub experts: usize,
}

/// Gives slots in `cache` to the surest of the guessed `choices` that have none and are in `reach`, in place of the coldest experts that
/// are not guessed. No heat changes, so a wrong guess is soon evicted.
///
/// `fetches` is the list for the gather that must come before the layer's experts run. The second word of `swaps`,
/// which is laid out as the header of a [`CacheState`], counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SwapIn {
    pub rows: Rows,
    pub used: usize,
    pub share: Share,
    pub most: usize,
}

impl Gpu {
    pub fn predict(&self, op: &Predict) -> Vec<Kernel> {
        const THREADS: usize = 256;
        let Predict { rows, width, hidden, experts } = *op;
        let name = |stage: &str| format!("predict_{stage}_{width}x{hidden}x{experts}_r{}", rows.capacity);
        let (second, units_bytes) = (hidden * (width + 1), 4 * rows.capacity * hidden);

        // A workgroup takes one hidden unit of one row.
        let k = self.kernel(name("hidden"), [hidden, rows.capacity, 1], THREADS);
        let (unit, row) = (k.workgroup(0), k.workgroup(1));
        k.when(row.below(StepTable::new(&k).count(rows)), || {
            let input = activation::named(&k, "in", false, rows.capacity, width).at(row * padded(width));
            let weights = k.buffer("weights", 4 * second);
            let terms = (0..width).step_by(THREADS).map(|first| {
                let col = (k.thread() + first).min(width - 1);
                (k.thread() + first)
                    .below(width)
                    .select(input.at(col).float() * weights.at(unit * width + col).float(), 0.0)
            });
            let value = workgroup_sum(&k, sum(terms)) + weights.at(unit + hidden * width).float();
            let out = k.buffer("work_units", units_bytes).at(row * hidden + unit);
            k.when(k.thread().equals(0), || out.set_float(value.max(0.0)));
        });
        let first_stage = k.finish();

        // A thread takes one expert of one row.
        let k = self.kernel(name("scores"), [rows.capacity, 1, 1], experts.next_multiple_of(self.subgroup));
        let (row, expert) = (k.workgroup(0), k.thread());
        k.when(row.below(StepTable::new(&k).count(rows)).and(expert.below(experts)), || {
            let weights = k.buffer("weights", 4 * (second + (hidden + 1) * experts)).at(expert + second);
            let (units, score) =
                (k.buffer("work_units", units_bytes), k.variable(weights.at(hidden * experts).float()));
            k.repeat(0, hidden, 1, |unit| {
                score.add_product(units.at(row * hidden + unit).float(), weights.at(unit * experts).float());
            });
            let scores = k.buffer("scores", 4 * rows.capacity * padded(experts));
            scores.at(row * padded(experts) + expert).set_float(score.get());
        });
        vec![first_stage, k.finish()]
    }

    /// One workgroup, with a thread for each expert.
    pub fn swap_in(&self, op: &SwapIn) -> Vec<Kernel> {
        let Share { first, count: experts, slots } = op.share;
        let name = format!("swap_in_{}_to_{slots}of{experts}_r{}", op.most, op.rows.capacity);
        let k = self.kernel(name, [1; 3], experts.next_multiple_of(self.subgroup));
        let (expert, exists, last_pair) =
            (k.thread(), k.thread().below(experts), StepTable::new(&k).count(op.rows) * op.used - 1);
        let cache = k.buffer("cache", 4 * CacheState::HEADER_WORDS + 8 * experts);
        let own = cache.at(expert.min(experts - 1) * 2 + CacheState::HEADER_WORDS);
        let [slot, heat] = own.ints();
        // One more than the largest weight that a row gives the expert, or else zero.
        let sureness = (0..op.rows.capacity * op.used).fold(k.float(0.0), |surest, pair| {
            let [guessed, weight] = (pair_list(&k, "choices", op.rows, op.used) + last_pair.min(pair) * 8).ints();
            surest.max(guessed.equals(expert + first).select(weight.bits_to_float() + 1.0, 0.0))
        });
        let is_missing = exists.and(slot.equals(NONE)).and(k.float(0.5).below(sureness));
        let is_spare = exists.and(slot.below(slots)).and(sureness.below(0.5));
        let missing = (is_missing, is_in_reach(&k, experts), sort_key(sureness.to_bits(), expert));
        let spare = (is_spare, sort_key(heat, expert));
        let exchange = Exchange::new(&k, op.most, slot, missing, spare, |misses| misses.min(op.most));

        let list = k.buffer("fetches", 8 + 8 * op.most);
        k.when(exchange.is_evicted, || own.set_ints([k.int(NONE)]));
        k.when(exchange.is_fetched, || {
            let slot = exchange.freed.at(exchange.miss_rank).int();
            own.set_ints([slot]);
            (list + exchange.miss_rank * 8 + 8).set_ints([expert, slot]);
        });
        k.when(expert.equals(0), || {
            let swaps = k.buffer("swaps", 4 * CacheState::HEADER_WORDS).at(1);
            swaps.set_ints([swaps.int() + exchange.fetches]);
            list.set_ints([exchange.fetches, k.int(0)]);
        });
        vec![k.finish()]
    }
}
