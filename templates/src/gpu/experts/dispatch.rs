//! Runs the cache of experts while decoding: finds the hits, and shares the misses between the link and the CPU.

use kernels_ir::choices::{FETCHED, HIT};
use kernels_ir::{Bool, Builder, Int, Kernel, Pointer};

use super::rank::Keys;
use super::{Gpu, NONE, Share, pair_list};
use crate::ops::{NO_EXPERT, Rows};
use crate::reduce::Running;
use crate::step::StepTable;

/// What an expert's heat is multiplied by at each step: a half-life of 34. Plain recency would let every stray expert
/// push out a steady one, and plain frequency would never follow the topic.
pub const DECAY: f32 = 0.98;
/// The low bits of a sort key hold the expert, which makes the keys distinct.
pub(super) const EXPERT_MASK: usize = 1023;

/// Reads `choices`, and updates `cache`, whose layout is [`CacheState`].
///
/// It writes three job lists: `hits`, `fetched`, and `jobs`, which has both. `fetches` is the list for the gather that
/// must come before `fetched` runs. `left` has the form of `choices`, numbered within the share, and marked as
/// [`kernels_ir::choices`] says. Only experts that have an address in `reach` are fetched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dispatch {
    pub rows: Rows,
    pub used: usize,
    pub share: Share,
    /// The share of the misses that cross the link. Each of those takes the slot of the coldest expert not in use.
    pub link_share: f32,
    /// The link's bytes a second, times the GPUs that share the CPU. Once the step table gives the CPU's, they set the share.
    pub link_pace: f32,
}

/// The words of one layer's cache: four counters, then the slot and the heat of each expert of the share.
pub struct CacheState;

impl CacheState {
    /// The words before the first expert. They count the experts that were wanted, fetched and left to the CPU, and
    /// the last holds an expert's size in bytes.
    pub const HEADER_WORDS: usize = 4;

    /// `seeds` are the experts that start out in the slots, and `rates` how often each is expected in a step.
    pub fn initial(seeds: &[usize], rates: &[f32], expert_bytes: usize) -> Vec<u32> {
        let mut words = vec![0, 0, 0, expert_bytes as u32];
        words.extend(rates.iter().flat_map(|&rate| [NO_EXPERT, Self::first_heat(rate).to_bits()]));
        seeds.iter().zip(0..).for_each(|(&expert, slot)| words[Self::HEADER_WORDS + 2 * expert] = slot);
        words
    }

    /// A quarter of the steady heat lets the profile guide the first tokens, and the conversation the rest.
    pub fn first_heat(rate: f32) -> f32 {
        0.25 * rate / (1.0 - DECAY)
    }
}

/// Orders experts by the bits of a float that is not negative.
pub(super) fn sort_key<'k>(bits: Int<'k>, expert: Int<'k>) -> Int<'k> {
    (bits & (NONE - EXPERT_MASK)) | expert
}

/// Whether this thread's expert can be fetched.
pub(super) fn is_in_reach(k: &Builder, experts: usize) -> Bool<'_> {
    let [low, high] = (k.buffer("reach", 8 * experts) + k.thread().min(experts - 1) * 8).ints();
    k.int(0).below(low | high)
}

/// Pairs the misses in reach that have the largest keys with the spare slots that have the smallest. A thread is an expert.
pub(super) struct Exchange<'k> {
    pub misses: Int<'k>,
    pub spares: Int<'k>,
    pub fetches: Int<'k>,
    pub miss_rank: Int<'k>,
    pub is_fetched: Bool<'k>,
    pub is_evicted: Bool<'k>,
    /// The slot for each fetched expert, by its rank.
    pub freed: Pointer<'k>,
}

impl<'k> Exchange<'k> {
    /// `allowed` says how many of the misses may be fetched, which is at most `capacity`.
    pub fn new(
        k: &'k Builder,
        capacity: usize,
        slot: Int<'k>,
        (is_miss, is_in_reach, miss_key): (Bool<'k>, Bool<'k>, Int<'k>),
        (is_spare, spare_key): (Bool<'k>, Int<'k>),
        allowed: impl FnOnce(Int<'k>) -> Int<'k>,
    ) -> Self {
        let (misses, is_miss) = (Running::sum(k, is_miss.select_int(1, 0)), is_miss.and(is_in_reach));
        let [reached, spares] = Running::counts(k, [is_miss, is_spare]);
        let miss_keys = Keys::share(k, (is_miss, miss_key ^ NONE), reached);
        let spare_keys = Keys::share(k, (is_spare, spare_key), spares);
        k.barrier();
        let (misses, spares) = (misses.total, spares.total);
        let fetches = allowed(misses).min(spares).min(reached.total);
        let is_any = k.int(0).below(fetches);
        let (miss_rank, spare_rank) = (miss_keys.rank(is_miss.and(is_any)), spare_keys.rank(is_spare.and(is_any)));
        let is_fetched = is_miss.and(miss_rank.below(fetches));
        let (is_evicted, freed) = (is_spare.and(spare_rank.below(fetches)), k.shared(4 * capacity));
        k.when(is_evicted, || freed.at(spare_rank).set_ints([slot]));
        k.barrier();
        Self { misses, spares, fetches, miss_rank, is_fetched, is_evicted, freed }
    }
}

/// One workgroup, with a thread for each expert.
pub(super) fn dispatch(gpu: &Gpu, op: &Dispatch) -> Kernel {
    let (Share { first, count: experts, slots }, capacity) = (op.share, op.rows.capacity * op.used);
    let threads = experts.next_multiple_of(gpu.subgroup);
    let k = gpu.kernel(format!("dispatch_{slots}of{experts}_r{}", op.rows.capacity), [1; 3], threads);
    let (expert, pairs) = (k.thread(), StepTable::new(&k).count(op.rows) * op.used);
    let (cache, choices) =
        (k.buffer("cache", 4 * CacheState::HEADER_WORDS + 8 * experts), pair_list(&k, "choices", op.rows, op.used));
    let (own, exists) = (cache.at(expert * 2 + CacheState::HEADER_WORDS), expert.below(experts));
    // Everything is loaded at the start, so that the kernel waits for memory once.
    let [slot, heat] = cache.at(expert.min(experts - 1) * 2 + CacheState::HEADER_WORDS).ints();
    let ([wanted, fetched, left, expert_bytes], is_in_reach) = (cache.ints(), is_in_reach(&k, experts));
    let cpu_pace = if op.link_share > 0.0 { StepTable::new(&k).cpu_pace() } else { k.float(0.0) };
    let link_share =
        k.float(0.0).below(cpu_pace).select(k.float(op.link_pace) / (cpu_pace + op.link_pace), op.link_share);
    let chosen = (0..capacity).map(|pair| (choices + (pairs - 1).min(pair) * 8).int());
    let is_wanted = chosen.fold(k.int(0), |any, other| other.equals(expert + first).and(exists).select_int(1, any));
    let (slot, heat) = (exists.select_int(slot, NONE), heat.bits_to_float().mul_add(DECAY, is_wanted.to_float()));

    // The hottest misses are fetched, in place of the coldest experts that this step does not want.
    let (is_miss, is_spare) = (slot.equals(NONE).and(is_wanted.equals(1)), slot.below(slots).and(is_wanted.equals(0)));
    let key = sort_key(heat.to_bits(), expert);
    let Exchange { misses, spares, fetches, miss_rank, is_fetched, is_evicted, freed } =
        Exchange::new(&k, capacity, slot, (is_miss, is_in_reach, key), (is_spare, key), |misses| {
            (misses.to_float() * link_share).round()
        });

    let (list, outcomes) = (k.buffer("fetches", 8 + 8 * capacity), k.shared(8 * threads));
    let settle = |slot, is_new: usize| {
        own.set_ints([slot, heat.to_bits()]);
        (outcomes + expert * 8).set_ints([slot, k.int(is_new)]);
    };
    k.when(exists, || settle(is_evicted.select_int(NONE, slot), 0));
    k.when(is_fetched, || {
        let slot = freed.at(miss_rank).int();
        settle(slot, 1);
        (list + miss_rank * 8 + 8).set_ints([expert, slot]);
    });
    k.when(expert.equals(0), || {
        cache.set_ints([wanted + misses + slots - spares, fetched + fetches, left + misses - fetches, expert_bytes]);
        list.set_ints([fetches, k.int(0)]);
    });
    k.barrier();

    k.repeat(k.thread(), pairs, threads, |pair| {
        let [chosen, weight] = (choices + pair * 8).ints();
        let (local, is_ours) = (chosen - first, (chosen - first).below(experts));
        let [slot, is_new] = (outcomes + local.min(experts - 1) * 8).ints();
        let slot = is_ours.select_int(slot, NONE);
        let way = is_new.equals(1).select_int(FETCHED as usize, HIT as usize);
        let lists = [
            ("jobs", slot),
            ("hits", is_new.equals(0).select_int(slot, NONE)),
            ("fetched", is_new.equals(1).select_int(slot, NONE)),
            ("left", is_ours.select_int(local + slot.equals(NONE).select_int(0, way), NONE)),
        ];
        lists
            .into_iter()
            .for_each(|(name, entry)| (pair_list(&k, name, op.rows, op.used) + pair * 8).set_ints([entry, weight]));
    });
    k.finish()
}
