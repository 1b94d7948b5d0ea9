//! Ranks among the threads of one workgroup.
//!
//! These kernels run alone and are all latency, so each thread compares its key with as few others as it can.

use kernels_ir::{Bool, Builder, Float, Int, Pointer};

use super::NONE;
use crate::reduce::{Running, sum};

/// Keys that are compared in one turn of a loop. Every workgroup is a multiple of it.
const TURN: usize = 8;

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
