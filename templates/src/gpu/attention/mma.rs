//! Attends on tensor cores, in f16. Queries and weights are rounded to that, and so are the keys of an 8-bit cache.
//!
//! The order of the terms in a sum is free, so a thread takes whole 16-byte loads of a page for its operands. Its
//! scores are then for positions `8t..8t + 8`, which is just how the product with the values wants them.

use std::array::from_fn;

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Bool, Builder, Float, Int, Kernel, Variable};

use super::staged::{Side, Staged, Words, halves_of};
use super::{Gpu, HIDDEN, Plan};
use crate::gpu::HALF_MAX;
use crate::gpu::mma::lane;
use crate::reduce::{across, sum};
use crate::step::{StepRow, StepTable};

const SUBGROUPS: usize = 4;
const THREADS: usize = 32 * SUBGROUPS;
/// Queries that a workgroup takes in prefill.
pub(super) const QUERIES: usize = 16 * SUBGROUPS;

/// A subgroup has 8 or 16 queries. This is a thread's share of query `g` or `g + 8`.
struct Query<'k> {
    reader: StepRow<'k>,
    /// Channels `8t..8t + 8` of each 32.
    vector: Vec<[Int<'k>; 4]>,
    largest: Variable<'k>,
    /// Of this thread's weights alone.
    total: Variable<'k>,
    /// Channels `2t` and `2t + 1` of each 8.
    mix: Vec<[Variable<'k>; 2]>,
}

/// The positions in hand.
struct Stretch<'k> {
    start: Int<'k>,
    hides_some: Bool<'k>,
    /// In an 8-bit cache, those of this thread's positions.
    value_scales: Vec<Float<'k>>,
}

/// Eight numbers as halves, in the order of a staged load's.
fn pack<'k>(plan: &Plan<'_>, numbers: &[Float<'k>]) -> [Int<'k>; 4] {
    from_fn(|word| {
        let [low, high] = halves_of(plan.op.cache, word).map(|index| numbers[index]);
        low.pack_halves(high)
    })
}

/// Adds the product of each query's eight halves with a load of the cache to its two sums.
fn multiply<'k>(k: &'k Builder, halves: &[[Int<'k>; 4]], load: [Int<'k>; 4], sums: &mut [[Float<'k>; 2]]) {
    let mut all = from_fn(|i| sums.get(i / 2).map_or(k.float(0.0), |sums| sums[i % 2]));
    for first in [0, 2] {
        let a = from_fn(|i| halves.get(i % 2).map_or(k.int(0), |words| words[first + i / 2]));
        all = k.mma_halves(a, [load[first], load[first + 1]], all);
    }
    sums.iter_mut().zip(all.as_chunks().0).for_each(|(sums, new)| *sums = *new);
}

impl<'k> Query<'k> {
    fn new(k: &'k Builder, plan: &Plan<'_>, (row, head): (Int<'k>, Int<'k>), mixed: usize) -> Self {
        let (width, channel) = (plan.op.head_width, lane(k).1 * 8);
        let halves = |first: usize| {
            // Channels past the last repeat others, and meet keys of zero.
            let start = if first + 32 <= width { channel + first } else { (channel + first).min(width - 8) };
            let own = plan.qkv(k, row).at(head * width + start);
            let floats = [own.floats::<4>(), own.at(4).floats::<4>()].concat();
            pack(plan, &Vec::from_iter(floats.into_iter().map(|float| float.min(HALF_MAX).max(-HALF_MAX))))
        };
        Self {
            reader: plan.op.reader(k, row),
            vector: (0..plan.channels).step_by(32).map(halves).collect(),
            largest: k.variable(HIDDEN),
            total: k.variable(0.0),
            mix: (0..mixed / 8).map(|_| from_fn(|_| k.variable(0.0))).collect(),
        }
    }

    /// Turns its scores for a stretch into their weights, and rescales what it has so far.
    fn weigh(&self, k: &'k Builder, plan: &Plan<'_>, stretch: &Stretch<'k>, scores: Vec<Float<'k>>) -> Words<'k> {
        let scores: Vec<_> = scores.into_iter().map(|score| k.variable(score)).collect();
        k.when(stretch.hides_some, || {
            for (index, score) in scores.iter().enumerate() {
                let position = stretch.start + lane(k).1 * 8 + (index / 8 * PAGE_TOKENS + index % 8);
                score.set(plan.op.sees(self.reader, position).select(score.get(), HIDDEN));
            }
        });
        let (scores, before) = (Vec::from_iter(scores.into_iter().map(Variable::get)), self.largest.get());
        let largest = across(scores.iter().copied().fold(before, Float::max), 1, 4, Float::max);
        let mut weights: Vec<_> = scores.into_iter().map(|score| (score - largest).exp()).collect();
        let correction = (before - largest).exp();
        self.largest.set(largest);
        self.total.set(self.total.get().mul_add(correction, sum(weights.iter().copied())));
        self.mix.iter().flatten().for_each(|mix| mix.set(mix.get() * correction));
        weights.iter_mut().zip(&stretch.value_scales).for_each(|(weight, &scale)| *weight = *weight * scale);
        weights.chunks(8).map(|page| pack(plan, page)).collect()
    }
}

/// For each query, its weights for each of the pages.
fn weigh<'k>(
    k: &'k Builder,
    plan: &Plan<'_>,
    queries: &[Query<'k>],
    stretch: &Stretch<'k>,
    pages: &[Words<'k>],
) -> Vec<Words<'k>> {
    let mut scores = vec![vec![]; queries.len()];
    for keys in pages {
        let mut sums = vec![vec![[k.float(0.0); 2]; queries.len()]; 4];
        for (index, &load) in keys.iter().enumerate() {
            let vectors: Vec<_> = queries.iter().map(|query| query.vector[index / 4]).collect();
            multiply(k, &vectors, load, &mut sums[index % 4]);
        }
        sums.iter().for_each(|sums| scores.iter_mut().zip(sums).for_each(|(scores, pair)| scores.extend(pair)));
    }
    queries.iter().zip(scores).map(|(query, scores)| query.weigh(k, plan, stretch, scores)).collect()
}

fn mix<'k>(k: &'k Builder, queries: &[Query<'k>], weights: &[Words<'k>], pages: &[Words<'k>]) {
    for (page, values) in pages.iter().enumerate() {
        let weights: Vec<_> = weights.iter().map(|weights| weights[page]).collect();
        for (octet, &load) in values.iter().enumerate() {
            let mut sums: Vec<_> = queries.iter().map(|query| query.mix[octet].map(Variable::get)).collect();
            multiply(k, &weights, load, &mut sums);
            let mixes = queries.iter().flat_map(|query| query.mix[octet]);
            mixes.zip(sums.concat()).for_each(|(mix, sum)| mix.set(sum));
        }
    }
}

/// Positions that a workgroup takes at a time: as many pages as shared memory holds, up to two.
pub(super) fn stretch(channels: usize) -> usize {
    PAGE_TOKENS * if channels <= 128 { 2 } else { 1 }
}

/// In prefill each subgroup has 16 queries of its own. In decoding all have the same few, and mix their own channels.
///
/// The cache passes through shared memory. Keys are copied in while the values are mixed, and values while the keys
/// are scored.
pub(super) fn attend(gpu: &Gpu, plan: &Plan<'_>) -> Kernel {
    let (op, channels) = (plan.op, plan.channels);
    let row_blocks = op.rows.capacity.div_ceil(plan.rows);
    let k = gpu.kernel(plan.name("attend"), [op.heads / plan.heads, row_blocks, plan.parts], THREADS);
    // The last rows of a prefill see the most, so they start first.
    let (first_head, first_row) = (k.workgroup(0) * plan.heads, (k.int(row_blocks - 1) - k.workgroup(1)) * plan.rows);
    let (table, part, subgroup, g) = (StepTable::new(&k), k.workgroup(2), k.thread() / 32, lane(&k).0);
    let count = table.count(op.rows);
    let ends @ [_, last] = [0, plan.rows - 1].map(|row| op.reader(&k, (first_row + row).min(count - 1)));
    let first = ends[0].first_read() + part * plan.stretch;
    k.when(first_row.below(count).and(first.below(last.position + 1)), || {
        let (indices, mixed) = if op.one_sequence {
            (vec![subgroup * 16 + g, subgroup * 16 + g + 8], (k.int(0), op.head_width))
        } else {
            (
                (0..plan.heads).step_by(8).map(|first| g + first).collect(),
                (subgroup * (channels / SUBGROUPS), channels / SUBGROUPS),
            )
        };
        let cache = Staged::new(&k, plan, last, first_head / (op.heads / op.kv_heads));
        let pages = cache.pages_at(first);
        cache.finish(cache.start(Side::Keys, &pages));
        // Pages are looked up a stretch ahead, so that no copy waits for that.
        let held: Vec<_> = pages.iter().map(|page| k.variable(page.bits_to_float())).collect();
        // Queries past those present repeat the last, and their results are dropped.
        let present = (count - first_row).min(plan.rows) * plan.heads;
        let place = |index| {
            let inside = Int::min(index, present - 1);
            (first_row + inside / plan.heads, first_head + inside % plan.heads)
        };
        let queries: Vec<_> = indices.iter().map(|&index| Query::new(&k, plan, place(index), mixed.1)).collect();
        k.repeat(first, last.position + 1, plan.parts * plan.stretch, |start| {
            let (pages, next) =
                (Vec::from_iter(held.iter().map(|page| page.get().to_bits())), start + plan.parts * plan.stretch);
            let next_pages = cache.pages_at(next);
            k.barrier();
            let values = cache.start(Side::Values, &pages);
            let hides_some = op.hides_some(ends, start, plan.stretch);
            let stretch = Stretch { start, hides_some, value_scales: cache.value_scales(&pages) };
            let weights = weigh(&k, plan, &queries, &stretch, &cache.keys());
            cache.finish(values);
            k.barrier();
            let keys = cache.start_next(next, &next_pages);
            held.iter().zip(next_pages).for_each(|(held, page)| held.set(page.bits_to_float()));
            mix(&k, &queries, &weights, &cache.values(mixed));
            cache.finish(keys);
        });
        for (query, index) in queries.iter().zip(indices) {
            let ((row, head), total) = (place(index), across(query.total.get(), 1, 4, |a, b| a + b));
            let (partial, channel) = (plan.partial(&k, row, head, part), mixed.0 + lane(&k).1 * 2);
            k.when(index.below(present), || {
                k.when(channel.equals(0), || partial.set_floats([query.largest.get(), total]));
                for (octet, mix) in query.mix.iter().enumerate() {
                    partial.at(channel + (4 + 8 * octet)).set_floats(mix.map(Variable::get));
                }
            });
        }
    });
    k.finish()
}
