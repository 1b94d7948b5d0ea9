//! The short convolution, for four channels of one row. Each back end shares those out in its own way.
//!
//! A slot keeps the products of the last rows, each in the place of its position. One kernel only reads them, and a
//! second then replaces them, so no row waits for another. The places to spare let a sequence go back after wrong guesses.

use std::array::from_fn;

use kernels_ir::table::MAX_GUESSES;
use kernels_ir::{Bool, Builder, Extent, Float, Int, Pointer};

use crate::ops::Convolution;
use crate::step::{StepRow, StepTable};
use crate::streams::sigmoid;

impl Convolution {
    fn places(&self) -> usize {
        (self.taps - 1) * self.dilation.unwrap_or(1) + MAX_GUESSES
    }

    /// `b`, `c` or `x`, by its place among those.
    fn input<'k>(&self, k: &'k Builder, which: usize, row: Int<'k>, channel: Int<'k>) -> [Float<'k>; 4] {
        let all = k.buffer("projected", 4 * self.rows.capacity * 3 * self.channels);
        all.at((row * 3 + which) * self.channels + channel).floats()
    }

    fn plain<'k>(&self, k: &'k Builder, name: &str, row: Int<'k>, channel: Int<'k>) -> [Float<'k>; 4] {
        k.buffer(name, 4 * self.rows.capacity * self.channels).at(row * self.channels + channel).floats()
    }

    fn product<'k>(&self, k: &'k Builder, row: Int<'k>, channel: Int<'k>) -> [Float<'k>; 4] {
        if self.dilation.is_some() {
            return self.plain(k, "projected", row, channel);
        }
        let [b, x] = [0, 2].map(|which| self.input(k, which, row, channel));
        from_fn(|i| b[i] * x[i])
    }

    /// Where the product from so many positions before a row's is kept.
    fn kept<'k>(&self, k: &'k Builder, step: StepRow<'k>, age: usize, channel: Int<'k>) -> Pointer<'k> {
        let places = self.places();
        let all = k.param("history", Extent::PerSlot((4 * places * self.channels) as u64));
        all.at((step.sequence * places + (step.position + (places - age)) % places) * self.channels + channel)
    }

    pub(crate) fn results<'k>(&self, k: &'k Builder, row: Int<'k>, channel: Int<'k>) -> [Float<'k>; 4] {
        let table = StepTable::new(k);
        let step = table.row(row);
        let taps = k.buffer("taps", 4 * self.channels * self.taps).at(channel * self.taps);
        let weight = |i: usize, tap: usize| taps.at(i * self.taps + self.taps - 1 - tap).float();
        let own = self.product(k, row, channel);
        let mut sums: [Float<'k>; 4] = from_fn(|i| own[i] * weight(i, 0));
        for tap in 1..self.taps {
            let age = tap * self.dilation.unwrap_or(1);
            let earlier = row.max(age) - age;
            let is_in_step: Bool<'k> = k.int(age - 1).below(row).and(table.row(earlier).sequence.equals(step.sequence));
            let (fresh, kept) = (self.product(k, earlier, channel), self.kept(k, step, age, channel).floats::<4>());
            let past = |i: usize| step.position.below(age).select(0.0, is_in_step.select(fresh[i], kept[i]));
            sums = from_fn(|i| past(i).mul_add(weight(i, tap), sums[i]));
        }
        if self.dilation.is_some() {
            let skipped = self.plain(k, "skipped", row, channel);
            return from_fn(|i| sums[i].mul_add(sigmoid(k, sums[i]), skipped[i]));
        }
        let gates = self.input(k, 1, row, channel);
        from_fn(|i| sums[i] * gates[i])
    }

    /// Whether no later row of the step takes this one's place in its slot.
    pub(crate) fn is_kept<'k>(&self, k: &'k Builder, row: Int<'k>) -> Bool<'k> {
        let table = StepTable::new(k);
        let (later, count) = (row + self.places(), table.count(self.rows));
        let is_replaced =
            later.below(count).and(table.row(later.min(count - 1)).sequence.equals(table.row(row).sequence));
        is_replaced.select_int(1, 0).equals(0)
    }

    pub(crate) fn keep<'k>(&self, k: &'k Builder, row: Int<'k>, channel: Int<'k>) {
        self.kept(k, StepTable::new(k).row(row), 0, channel).set_floats(self.product(k, row, channel));
    }
}
