//! Scores and mixes the context a stretch at a time, with a running softmax, so that memory does not grow with it.
//!
//! A thread loads and widens its own keys and values, and the queries and weights are broadcast from shared memory. In
//! prefill the threads form teams that divide the queries, so that each broadcast serves up to four positions or channels.

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Builder, Float, Int, Kernel, Pointer, Variable};

use super::{Gpu, HIDDEN, Plan, STRETCH};
use crate::cache::KEY_GROUP;
use crate::ops::CacheType;
use crate::reduce::{across, sum};
use crate::step::{StepRow, StepTable};

const THREADS: usize = STRETCH;
/// In prefill.
const TEAMS: usize = 4;

/// How many queries a workgroup can take in prefill. Three workgroups then share a GTX 10 card's processor.
pub(super) fn most_queries(gpu: &Gpu, channels: usize) -> usize {
    let fitting = (31 << 10) / (4 * (channels + STRETCH));
    // A device with narrower subgroups has fewer registers for each thread.
    fitting.min(gpu.subgroup.min(32)) / TEAMS * TEAMS
}

/// A workgroup's queries: some heads of some rows, all of which read the same keys.
#[derive(Clone, Copy)]
struct Queries<'k, 'a> {
    k: &'k Builder,
    plan: &'a Plan<'a>,
    /// A multiple of the teams. Those past the step's rows repeat its last, and their results are dropped.
    count: usize,
    teams: usize,
    kv_head: Int<'k>,
    first: StepRow<'k>,
    /// The last of the rows. It sees the most.
    last: StepRow<'k>,
    /// Where the first page that any of them sees starts.
    base: Int<'k>,
    /// In shared memory, `[query][channel]`.
    vectors: Pointer<'k>,
    /// In shared memory, `[query][position in the stretch]`: first scores, then weights.
    scores: Pointer<'k>,
    /// In shared memory, what each query's mix so far must be multiplied by.
    corrections: Pointer<'k>,
    /// In shared memory, for an 8-bit cache, the scale of each value in the stretch.
    value_scales: Option<Pointer<'k>>,
}

/// A thread's share of some positions or channels, which are its *items*, and of the queries.
struct Share<'k> {
    items: Vec<Int<'k>>,
    first_query: Int<'k>,
    /// For each of its queries, and each item.
    sums: Vec<Vec<Variable<'k>>>,
}

/// The softmax of one query, kept by some adjacent threads.
struct Softmax<'k> {
    lanes: usize,
    query: Int<'k>,
    largest: Variable<'k>,
    /// Of this thread's weights alone.
    total: Variable<'k>,
}

/// One load of the cache, and what its numbers are multiplied by.
type Load<'k> = ([Int<'k>; 4], Option<Float<'k>>);

pub(super) fn attend(gpu: &Gpu, plan: &Plan<'_>) -> Kernel {
    let (op, row_blocks) = (plan.op, plan.op.rows.capacity.div_ceil(plan.rows));
    let k = gpu.kernel(plan.name("attend"), [row_blocks, op.heads / plan.heads, plan.parts], THREADS);
    let (table, part, teams) = (StepTable::new(&k), k.workgroup(2), if op.one_sequence { TEAMS } else { 1 });
    // The last rows of a prefill see the most, so they start first.
    let (first_row, first_head) = ((k.int(row_blocks - 1) - k.workgroup(0)) * plan.rows, k.workgroup(1) * plan.heads);
    let (row_count, count) = (table.count(op.rows), (plan.rows * plan.heads).next_multiple_of(teams));
    let [first, last] = [0, plan.rows - 1].map(|row| op.reader(&k, (first_row + row).min(row_count - 1)));
    let base = first.first_read();
    let queries = Queries {
        k: &k,
        plan,
        count,
        teams,
        kv_head: first_head / (op.heads / op.kv_heads),
        first,
        last,
        base,
        vectors: k.shared(count * plan.channels * 4),
        scores: k.shared(count * STRETCH * 4),
        corrections: k.shared(count * 4),
        value_scales: (op.cache == CacheType::Q8).then(|| k.shared(STRETCH * 4)),
    };
    // A short context would leave most parts idle. Then each stretch has a workgroup for each head, which ends sooner.
    let short = if plan.heads > 1 { plan.parts / plan.heads * STRETCH } else { 0 };
    k.when(first_row.below(row_count), || {
        if short > 0 {
            let alone = Queries { plan: &Plan { heads: 1, ..*plan }, count: 1, ..queries };
            k.when((last.position - base).below(short), || {
                alone.attend(first_row, first_head + part % plan.heads, part / plan.heads)
            });
        }
        k.when(k.int(short).below(last.position - base + 1), || queries.attend(first_row, first_head, part));
    });
    k.finish()
}

impl<'k> Queries<'k, '_> {
    fn attend(&self, first_row: Int<'k>, first_head: Int<'k>, part: Int<'k>) {
        let has_any = (self.base + part * STRETCH).below(self.last.position + 1);
        self.k.when(has_any, || self.attend_part(first_row, first_head, part));
    }

    fn attend_part(&self, first_row: Int<'k>, first_head: Int<'k>, part: Int<'k>) {
        let Self { k, plan, count, last, .. } = *self;
        let (op, row_count) = (plan.op, StepTable::new(k).count(plan.op.rows));
        let load = |first: usize| {
            let item = (k.thread() + first).min(count * plan.channels - 1);
            let (query, channel) = (item / plan.channels, item % plan.channels);
            let row = (first_row + query / plan.heads).min(row_count - 1);
            let at = (first_head + query % plan.heads) * op.head_width + channel.min(op.head_width - 1);
            (k.thread() + first, channel.below(op.head_width).select(plan.qkv(k, row).at(at).float(), 0.0))
        };
        for (item, value) in (0..count * plan.channels).step_by(THREADS).map(load).collect::<Vec<_>>() {
            k.when(item.below(count * plan.channels), || self.vectors.at(item).set_float(value));
        }
        let lanes = (THREADS / count.next_power_of_two()).min(k.shape().subgroup as usize).min(STRETCH / 4);
        let softmax = Softmax { lanes, query: k.thread() / lanes, largest: k.variable(HIDDEN), total: k.variable(0.0) };
        let mixes = self.share(plan.channels, 1 << (4 * THREADS / plan.channels).clamp(1, self.teams).ilog2(), 1);

        k.repeat(self.base + part * STRETCH, last.position + 1, plan.parts * STRETCH, |start| {
            k.barrier();
            self.score(start);
            k.barrier();
            self.weigh(first_row, start, &softmax);
            k.barrier();
            self.mix(start, &mixes);
        });

        let partial = |query| plan.partial(k, first_row + query / plan.heads, first_head + query % plan.heads, part);
        let present = (row_count - first_row).min(plan.rows) * plan.heads;
        let total = across(softmax.total.get(), 1, lanes, |a, b| a + b);
        k.when(softmax.query.below(present).and((k.thread() % lanes).equals(0)), || {
            partial(softmax.query).set_floats([softmax.largest.get(), total])
        });
        for (next, sums) in mixes.sums.iter().enumerate() {
            for (&channel, sum) in mixes.items.iter().zip(sums) {
                let query = mixes.first_query + next;
                k.when(query.below(present).and(channel.below(plan.channels)), || {
                    partial(query).at(channel + 4).set_float(sum.get())
                });
            }
        }
    }

    /// Each team takes all of so many items, for its own queries. So many `sharing` adjacent threads have the same items.
    fn share(&self, items: usize, teams: usize, sharing: usize) -> Share<'k> {
        let (k, lanes, queries) = (self.k, THREADS / teams, self.count / teams);
        let (lane, team) = if teams == 1 { (k.thread(), k.int(0)) } else { (k.thread() % lanes, k.thread() / lanes) };
        let items: Vec<_> = (0..items).step_by(lanes / sharing).map(|first| lane / sharing + first).collect();
        let sums = (0..queries).map(|_| items.iter().map(|_| k.variable(0.0)).collect()).collect();
        Share { items, first_query: team * queries, sums }
    }

    /// How many loads a thread has on their way for each of its items, out of `all`. Decoding waits on their latency, while
    /// prefill is short of registers, as is a device with narrow subgroups.
    fn in_flight(&self, share: &Share<'k>, all: usize) -> usize {
        let numbers = if self.plan.op.one_sequence || self.k.shape().subgroup < 32 { 64 } else { 128 };
        let most = numbers / self.plan.per_load / share.items.len();
        (1..=most).rfind(|loads| all.is_multiple_of(*loads)).unwrap_or(1)
    }

    /// Adds the dot products of one load for each item with as many floats of each query, which lie `stride` apart.
    fn add_dots(&self, share: &Share<'k>, loads: &[Load<'k>], floats: Pointer<'k>, stride: usize) {
        let widen = |&(words, scale): &Load<'k>, i: usize| {
            let number = match self.plan.op.cache {
                CacheType::F16 => (words[i / 2] >> (i % 2 * 16)).half_to_float(),
                CacheType::Q8 => words[i / 4].signed_byte(i % 4).to_float(),
            };
            scale.map_or(number, |scale| number * scale)
        };
        for first in (0..self.plan.per_load).step_by(4) {
            for (next, sums) in share.sums.iter().enumerate() {
                let others = floats.at((share.first_query + next) * stride + first).floats::<4>();
                for (load, sum) in loads.iter().zip(sums) {
                    sum.set((0..4).fold(sum.get(), |sum, i| widen(load, first + i).mul_add(others[i], sum)));
                }
            }
        }
    }

    fn score(&self, start: Int<'k>) {
        let (k, plan, all) = (self.k, self.plan, self.plan.channels / self.plan.per_load);
        // Where a team would have few queries for each key that it widens, teams join, and their threads divide the channels.
        let most_queries = (k.shape().subgroup as usize / 4).min(8);
        let suits = |&sharing: &usize| {
            sharing <= self.teams && self.count * sharing <= most_queries * self.teams && all.is_multiple_of(sharing)
        };
        let sharing = [4, 2].into_iter().find(suits).unwrap_or(1);
        let (share, all, own) =
            (self.share(STRETCH, self.teams / sharing, sharing), all / sharing, k.thread() % sharing);
        let place = |item: Int<'k>, slot: Int<'k>| match plan.op.chosen {
            Some(_) => plan.op.chosen_place(self.last, start + item),
            None => (plan.op.page_of(self.last, (start + item).min(self.last.position)), slot),
        };
        let pages = Vec::from_iter(share.items.iter().map(|&item| place(item, k.thread() / sharing % PAGE_TOKENS)));
        if let Some(shared) = self.value_scales {
            let (page, slot) = place(k.thread(), k.thread() % PAGE_TOKENS);
            shared.at(k.thread()).set_float(plan.value_scale(k, page, self.kv_head, slot).float());
        }
        let unroll = self.in_flight(&share, all);
        k.repeat(0, all, unroll, |first| {
            let load = |(page, slot): (Int<'k>, Int<'k>), index: Int<'k>| {
                let group = index / (KEY_GROUP / plan.per_load);
                let scale = |_| plan.key_scales(k, page, self.kv_head, slot).at(group * PAGE_TOKENS).float();
                let words = (plan.keys(k, page, self.kv_head) + slot * 16 + index * (PAGE_TOKENS * 16)).ints();
                (words, self.value_scales.map(scale))
            };
            let index = |next: usize| first * sharing + own + next * sharing;
            let loads = |next: usize| Vec::from_iter(pages.iter().map(|&page| load(page, index(next))));
            for (next, loads) in Vec::from_iter((0..unroll).map(loads)).iter().enumerate() {
                self.add_dots(&share, loads, self.vectors.at(index(next) * plan.per_load), plan.channels);
            }
        });
        for (next, sums) in share.sums.iter().enumerate() {
            let scores = Vec::from_iter(sums.iter().map(|sum| across(sum.get(), 1, sharing, |a, b| a + b)));
            k.when(own.equals(0), || {
                for (&item, score) in share.items.iter().zip(scores) {
                    self.scores.at((share.first_query + next) * STRETCH + item).set_float(score);
                }
            });
        }
    }

    /// Turns the scores into weights, which take in the values' scales.
    fn weigh(&self, first_row: Int<'k>, start: Int<'k>, &Softmax { lanes, query, largest, total }: &Softmax<'k>) {
        let (k, op, exists) = (self.k, self.plan.op, query.below(self.count));
        let firsts = || (0..STRETCH).step_by(4 * lanes).map(|first| k.thread() % lanes * 4 + first);
        let (own, before) = (self.scores.at(query * STRETCH), largest.get());
        k.when(exists.and(op.hides_some([self.first, self.last], start, STRETCH)), || {
            let own_row = || (first_row + query / self.plan.heads).min(StepTable::new(k).count(op.rows) - 1);
            let reader = if self.plan.rows == 1 { self.last } else { op.reader(k, own_row()) };
            for first in firsts() {
                let scores = own.at(first).floats::<4>();
                let seen = |i: usize| op.sees(reader, start + first + i).select(scores[i], HIDDEN);
                own.at(first).set_floats::<4>(std::array::from_fn(seen));
            }
        });
        k.when(exists, || largest.set(firsts().flat_map(|first| own.at(first).floats::<4>()).fold(before, Float::max)));
        let new = across(largest.get(), 1, lanes, Float::max);
        largest.set(new);
        k.when(exists, || {
            let weights = firsts().flat_map(|first| {
                let weights = own.at(first).floats::<4>().map(|score| (score - new).exp());
                let scales = self.value_scales.map(|scales| scales.at(first).floats::<4>());
                own.at(first).set_floats(scales.map_or(weights, |scales| [0, 1, 2, 3].map(|i| weights[i] * scales[i])));
                weights
            });
            let correction = (before - new).exp();
            total.set(total.get().mul_add(correction, sum(weights)));
            k.when((k.thread() % lanes).equals(0), || self.corrections.at(query).set_float(correction));
        });
    }

    fn mix(&self, start: Int<'k>, share: &Share<'k>) {
        let (k, plan, page_loads) = (self.k, self.plan, PAGE_TOKENS / self.plan.per_load);
        for (next, sums) in share.sums.iter().enumerate() {
            let correction = self.corrections.at(share.first_query + next).float();
            sums.iter().for_each(|sum| sum.set(sum.get() * correction));
        }
        // Channels past the last repeat it.
        let is_even = plan.channels.is_multiple_of(THREADS * share.sums.len() / self.count);
        let channels =
            Vec::from_iter(share.items.iter().map(|&item| if is_even { item } else { item.min(plan.channels - 1) }));
        let unroll = self.in_flight(share, STRETCH / plan.per_load);
        let stride = PAGE_TOKENS.max(unroll * plan.per_load);
        let end = if stride == STRETCH { k.int(STRETCH) } else { (self.last.position + 1 - start).min(STRETCH) };
        k.repeat(0, end, stride, |outer| {
            let page = |offset: usize| plan.op.page_of(self.last, (start + outer + offset).min(self.last.position));
            let pages: Vec<_> =
                (0..stride).step_by(PAGE_TOKENS).filter(|_| plan.op.chosen.is_none()).map(page).collect();
            k.repeat(0, stride / plan.per_load, unroll, |first| {
                let loads = |next: usize| {
                    if plan.op.chosen.is_some() {
                        let position = start + outer + (first + next) * plan.per_load;
                        let load = |&channel| (plan.chosen_values(k, self.last, self.kv_head, position, channel), None);
                        return Vec::from_iter(channels.iter().map(load));
                    }
                    let values = plan.values(k, pages[next / page_loads], self.kv_head);
                    let values = values + (first + next % page_loads) * (plan.channels * 16);
                    Vec::from_iter(channels.iter().map(|&channel| ((values + channel * 16).ints(), None)))
                };
                for (next, loads) in Vec::from_iter((0..unroll).map(loads)).iter().enumerate() {
                    self.add_dots(share, loads, self.scores.at(outer + (first + next) * plan.per_load), STRETCH);
                }
            });
        });
    }
}
