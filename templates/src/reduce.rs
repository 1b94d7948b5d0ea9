//! Combines a number across threads.

use kernels_ir::{Bool, Builder, Float, Int};

/// Combines the threads whose indices differ in the bits from `first` up to below `end`. Each gets the result.
pub(crate) fn across<'k>(
    value: Float<'k>,
    first: usize,
    end: usize,
    combine: impl Fn(Float<'k>, Float<'k>) -> Float<'k>,
) -> Float<'k> {
    (first.ilog2()..end.ilog2()).fold(value, |value, bit| combine(value, value.shuffle_xor(1 << bit)))
}

pub(crate) fn subgroup_sum<'k>(k: &'k Builder, value: Float<'k>) -> Float<'k> {
    across(value, 1, k.shape().subgroup as usize, |a, b| a + b)
}

pub(crate) fn subgroup_max<'k>(k: &'k Builder, value: Float<'k>) -> Float<'k> {
    across(value, 1, k.shape().subgroup as usize, Float::max)
}

pub(crate) fn workgroup_sum<'k>(k: &'k Builder, value: Float<'k>) -> Float<'k> {
    let (subgroup, threads) = (k.shape().subgroup as usize, k.shape().threads as usize);
    let (partials, partial) = (k.shared(4 * threads / subgroup), subgroup_sum(k, value));
    k.when((k.thread() % subgroup).equals(0), || partials.at(k.thread() / subgroup).set_float(partial));
    k.barrier();
    sum((0..threads / subgroup).map(|index| partials.at(index).float()))
}

pub(crate) fn sum<'k>(terms: impl IntoIterator<Item = Float<'k>>) -> Float<'k> {
    terms.into_iter().reduce(|a, b| a + b).expect("a sum has a term")
}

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
