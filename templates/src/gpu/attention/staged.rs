//! Brings a stretch of one key head's cache into shared memory, as the halves that tensor cores take.
//!
//! An f16 cache is copied as it is. The codes of an 8-bit one are loaded into registers, and widened once the workgroup has
//! done other work. Keys get their scales then. Those of the values go into the weights.

use std::array::from_fn;

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Builder, Float, Int, Pointer};

use super::Plan;
use crate::cache::KEY_GROUP;
use crate::gpu::mma::lane;
use crate::ops::CacheType;
use crate::step::StepRow;

/// Follows each run of a staged page, so that threads which read different runs use different banks.
const GAP_BYTES: usize = 32;
/// Codes are widened to their value over this, so that the scale which makes up for it is still a finite half.
const CODE_UNIT: f32 = 64.0;

pub(super) struct Staged<'k, 'a> {
    k: &'k Builder,
    plan: &'a Plan<'a>,
    /// The row that sees the most.
    last: StepRow<'k>,
    kv_head: Int<'k>,
    /// For each side, each page.
    pages: [Vec<Pointer<'k>>; 2],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Keys,
    Values,
}

/// Sixteen bytes on their way to shared memory.
pub(super) struct Pending<'k> {
    side: Side,
    to: Pointer<'k>,
    /// Among the loads of their page.
    index: Int<'k>,
    codes: [Int<'k>; 4],
    scale: Option<Float<'k>>,
}

pub(super) type Words<'k> = Vec<[Int<'k>; 4]>;

/// Which two of a staged load's eight numbers are in one of its words. Widening takes every other byte.
pub(super) fn halves_of(cache: CacheType, word: usize) -> [usize; 2] {
    match cache {
        CacheType::F16 => [2 * word, 2 * word + 1],
        CacheType::Q8 => [0, 2].map(|byte| word / 2 * 4 + word % 2 + byte),
    }
}

impl Side {
    /// Loads in a run: 8 channels of all the keys, or 8 positions of all the channels.
    fn run(self, channels: usize) -> usize {
        match self {
            Self::Keys => PAGE_TOKENS,
            Self::Values => channels,
        }
    }
}

impl<'k, 'a> Staged<'k, 'a> {
    pub fn new(k: &'k Builder, plan: &'a Plan<'a>, last: StepRow<'k>, kv_head: Int<'k>) -> Self {
        let loads = PAGE_TOKENS * plan.channels / 8;
        let page = |side: Side| k.shared(16 * loads + loads / side.run(plan.channels) * GAP_BYTES);
        let pages =
            [Side::Keys, Side::Values].map(|side| (0..plan.stretch / PAGE_TOKENS).map(|_| page(side)).collect());
        Self { k, plan, last, kv_head, pages }
    }

    /// Those of the stretch from `start`. Past the last position they repeat its page. Chosen blocks lie in many, so
    /// the first position stands for each page's worth.
    pub fn pages_at(&self, start: Int<'k>) -> Vec<Int<'k>> {
        let page = |first: usize| match self.plan.op.chosen {
            Some(_) => start + first,
            None => self.plan.op.page_of(self.last, (start + first).min(self.last.position)),
        };
        (0..self.plan.stretch).step_by(PAGE_TOKENS).map(page).collect()
    }

    fn page_loads(&self) -> usize {
        PAGE_TOKENS * self.plan.channels / self.plan.per_load
    }

    /// Starts on one side of a stretch. It is in place after [`Self::finish`] and a barrier.
    pub fn start(&self, side: Side, pages: &[Int<'k>]) -> Vec<Pending<'k>> {
        if self.plan.op.chosen.is_some() {
            return self.start_chosen(side, pages);
        }
        let (&Self { k, plan, kv_head, .. }, mut pending) = (self, vec![]);
        let threads = k.shape().threads as usize;
        for (&page, &to) in pages.iter().zip(&self.pages[side as usize]) {
            let from = if side == Side::Keys { plan.keys(k, page, kv_head) } else { plan.values(k, page, kv_head) };
            for first in (0..self.page_loads()).step_by(threads) {
                let index = k.thread() + first;
                if plan.op.cache == CacheType::F16 {
                    k.stage(from + index * 16, to + index * 16 + index / side.run(plan.channels) * GAP_BYTES);
                    continue;
                }
                let inside =
                    if first + threads <= self.page_loads() { index } else { index.min(self.page_loads() - 1) };
                let group = inside / (PAGE_TOKENS * KEY_GROUP / plan.per_load);
                let scales = || plan.key_scales(k, page, kv_head, inside % PAGE_TOKENS);
                let scale = (side == Side::Keys).then(|| scales().at(group * PAGE_TOKENS).float());
                pending.push(Pending { side, to, index, codes: (from + inside * 16).ints(), scale });
            }
        }
        pending
    }

    /// A thread always takes one position's keys. Values come a block at a time, and so through registers.
    fn start_chosen(&self, side: Side, firsts: &[Int<'k>]) -> Vec<Pending<'k>> {
        let (&Self { k, plan, kv_head, last, .. }, mut pending) = (self, vec![]);
        for (&first, &to) in firsts.iter().zip(&self.pages[side as usize]) {
            let (page, slot) = plan.op.chosen_place(last, first + k.thread() % PAGE_TOKENS);
            for index in (0..self.page_loads()).step_by(k.shape().threads as usize).map(|first| k.thread() + first) {
                let inside = index.min(self.page_loads() - 1);
                let key = plan.keys(k, page, kv_head) + (inside / PAGE_TOKENS * PAGE_TOKENS + slot) * 16;
                let (codes, scale) = match (side, plan.op.cache) {
                    (Side::Keys, CacheType::F16) => {
                        k.stage(key, to + index * 16 + index / PAGE_TOKENS * GAP_BYTES);
                        continue;
                    }
                    (Side::Keys, CacheType::Q8) => {
                        let group = inside / (PAGE_TOKENS * KEY_GROUP / plan.per_load);
                        (key.ints(), Some(plan.key_scales(k, page, kv_head, slot).at(group * PAGE_TOKENS).float()))
                    }
                    (Side::Values, _) => {
                        let position = first + inside / plan.channels * plan.per_load;
                        (plan.chosen_values(k, last, kv_head, position, inside % plan.channels), None)
                    }
                };
                pending.push(Pending { side, to, index, codes, scale });
            }
        }
        pending
    }

    /// The same for the keys of a stretch that may lie past the last position.
    pub fn start_next(&self, start: Int<'k>, pages: &[Int<'k>]) -> Vec<Pending<'k>> {
        if self.plan.op.cache == CacheType::Q8 {
            return self.start(Side::Keys, pages);
        }
        self.k.when(start.below(self.last.position + 1), || drop(self.start(Side::Keys, pages)));
        vec![]
    }

    pub fn finish(&self, pending: Vec<Pending<'k>>) {
        let (k, both) = (self.k, |half: usize| self.k.int(half * 0x1_0001));
        let is_even = self.page_loads().is_multiple_of(k.shape().threads as usize);
        for Pending { side, to, index, codes, scale } in pending {
            if self.plan.op.cache == CacheType::F16 {
                (to + index * 16 + index / side.run(self.plan.channels) * GAP_BYTES).set_ints(codes);
                continue;
            }
            let scale = scale.map(|scale| (scale * CODE_UNIT).pack_halves(scale * CODE_UNIT));
            // Halves from 16 on are a 64th apart. So with a code plus 128 for its low byte, one is 18 more than is wanted.
            let widen = |bytes: Int<'k>| {
                let exact = ((bytes & both(0xff)) ^ both(0x4c80)).mul_add_halves(both(0x3c00), both(0xcc80));
                scale.map_or(exact, |scale| exact.mul_add_halves(scale, k.int(0)))
            };
            let run = side.run(self.plan.channels);
            let run_bytes = 16 * run + GAP_BYTES;
            k.when(if is_even { k.int(0) } else { index }.below(self.page_loads()), || {
                for (next, words) in codes.chunks(2).enumerate() {
                    let at = to + (index / run * 2 + next) * run_bytes + index % run * 16;
                    at.set_ints::<4>(from_fn(|word| widen(words[word / 2] >> (word % 2 * 8))));
                }
            });
        }
    }

    /// In an 8-bit cache, what the staged values of this thread's positions are multiplied by.
    pub fn value_scales(&self, pages: &[Int<'k>]) -> Vec<Float<'k>> {
        let pages = pages.iter().filter(|_| self.plan.op.cache == CacheType::Q8);
        let four = |page: Int<'k>, slot: Int<'k>| {
            let (page, slot) =
                self.plan.op.chosen.map_or((page, slot), |_| self.plan.op.chosen_place(self.last, page + slot));
            self.plan.value_scale(self.k, page, self.kv_head, slot).floats::<4>()
        };
        let scales = pages.flat_map(|&page| [0, 4].map(|next| four(page, lane(self.k).1 * 8 + next)));
        scales.flatten().map(|scale| scale * CODE_UNIT).collect()
    }

    /// For each page, this thread's four loads of each 32 channels.
    pub fn keys(&self) -> Vec<Words<'k>> {
        let ((g, t), stride) = (lane(self.k), 16 * PAGE_TOKENS + GAP_BYTES);
        let load = |page: Pointer<'k>, i: usize| page + (t + i / 4 * 4) * stride + (g / 2 * 8 + g % 2 + i % 4 * 2) * 16;
        let loads = |&page| (0..self.plan.channels / 8).map(|i| load(page, i).ints()).collect();
        self.pages[Side::Keys as usize].iter().map(loads).collect()
    }

    /// For each page, this thread's load of each 8 of so many channels from `first`.
    pub fn values(&self, (first, count): (Int<'k>, usize)) -> Vec<Words<'k>> {
        let ((g, t), stride) = (lane(self.k), 16 * self.plan.channels + GAP_BYTES);
        let load = |page: Pointer<'k>, channel: usize| page + t * stride + (first + g + channel) * 16;
        let loads = |&page| (0..count).step_by(8).map(|channel| load(page, channel).ints()).collect();
        self.pages[Side::Values as usize].iter().map(loads).collect()
    }
}
