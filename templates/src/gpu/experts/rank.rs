//! Counts and ranks among the threads of one workgroup.
//!
//! These kernels run alone and are all latency, so each thread compares its key with as few others as it can.

use kernels_ir::{Bool, Builder, Float, Int, Pointer};

use super::NONE;
use crate::gpu::reduce::sum;

/// Keys that are compared in one turn of a loop. Every workgroup is a multiple of it.
const TURN: usize = 8;

/// The sum of a small number over the threads before this one, and over all.
#[derive(Clone, Copy)]
pub(crate) struct Running<'k> {
    pub before: Int<'k>,
    pub total: Int<'k>,
}

impl<'k> Running<'k> {
    /// The total must be below 2^24, since subgroups exchange only floats.
    pub fn sum(k: &'k Builder, value: Int<'k>) -> Self {
        let (size, threads) = (k.shape().subgroup as usize, k.shape().threads as usize);
        let (before, own) = (0..size.ilog2()).fold((k.float(0.0), value.to_float()), |(before, total), bit| {
            let other = total.shuffle_xor(1 << bit);
            (before + (k.thread() & (1 << bit)).equals(0).select(0.0, other), total + other)
        });
        let (totals, subgroup) = (k.shared(4 * threads / size), k.thread() / size);
        k.when((k.thread() % size).equals(0), || totals.at(subgroup).set_float(own));
        k.barrier();
        let totals: Vec<_> = (0..threads / size).map(|index| totals.at(index).float()).collect();
        let earlier = totals.iter().enumerate().map(|(index, &total)| k.int(index).below(subgroup).select(total, 0.0));
        Self { before: (before + sum(earlier)).round(), total: sum(totals).round() }
    }

    /// Counts the threads that pass each of two tests, for the price of one.
    pub fn counts(k: &'k Builder, [first, second]: [Bool<'k>; 2]) -> [Self; 2] {
        /// A workgroup has fewer threads.
        const RADIX: usize = 2048;
        let Self { before, total } = Self::sum(k, first.select_int(1, 0) + second.select_int(RADIX, 0));
        [Self { before: before % RADIX, total: total % RADIX }, Self { before: before / RADIX, total: total / RADIX }]
    }
}

/// The distinct keys of some of the threads, side by side in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Keys<'k> {
    k: &'k Builder,
    words: Pointer<'k>,
    count: Int<'k>,
    own: Int<'k>,
}

impl<'k> Keys<'k> {
    /// `places` counts the threads that take part. A barrier must come before the keys are used.
    pub fn share(k: &'k Builder, (takes_part, own): (Bool<'k>, Int<'k>), places: Running<'k>) -> Self {
        let words = k.shared(4 * k.shape().threads as usize);
        k.when(takes_part, || words.at(places.before).set_ints([own]));
        k.when(places.total.below(k.thread() + 1), || words.at(k.thread()).set_ints([k.int(NONE)]));
        Self { k, words, count: places.total, own }
    }

    /// Adds a term for each key below this thread's. Without `is_needed` it takes no time, and gives 0.
    pub fn sum_below(self, is_needed: Bool<'k>, term: impl Fn(Int<'k>) -> Float<'k>) -> Float<'k> {
        let total = self.k.variable(0.0);
        self.k.repeat(0, is_needed.select_int(self.count, 0), TURN, |first| {
            let keys = (0..TURN).step_by(4).flat_map(|quad| self.words.at(first + quad).ints::<4>());
            total.set(sum(keys.map(|key| key.below(self.own).select(term(key), 0.0))) + total.get());
        });
        total.get()
    }

    /// How many keys are below this thread's, if that is needed.
    pub fn rank(self, is_needed: Bool<'k>) -> Int<'k> {
        self.sum_below(is_needed, |_| self.k.float(1.0)).round()
    }
}

/// How many of the `count` words in shared memory pass a test, which is also given the word's index.
pub(super) fn tally<'k>(
    k: &'k Builder,
    words: Pointer<'k>,
    count: usize,
    test: impl Fn(usize, Int<'k>) -> Bool<'k>,
) -> Int<'k> {
    let words = (0..count).step_by(4).flat_map(|first| words.at(first).ints::<4>()).take(count);
    words.enumerate().fold(k.int(0), |sum, (index, word)| sum + test(index, word).select_int(1, 0))
}
