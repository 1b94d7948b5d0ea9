//! Combines a number across threads.

use kernels_ir::{Builder, Float};

/// Combines the threads whose indices differ in the bits from `first` up to below `end`. Each gets the result.
pub(super) fn across<'k>(
    value: Float<'k>,
    first: usize,
    end: usize,
    combine: impl Fn(Float<'k>, Float<'k>) -> Float<'k>,
) -> Float<'k> {
    (first.ilog2()..end.ilog2()).fold(value, |value, bit| combine(value, value.shuffle_xor(1 << bit)))
}

pub(super) fn subgroup_sum<'k>(k: &'k Builder, value: Float<'k>) -> Float<'k> {
    across(value, 1, k.shape().subgroup as usize, |a, b| a + b)
}

pub(super) fn subgroup_max<'k>(k: &'k Builder, value: Float<'k>) -> Float<'k> {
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
