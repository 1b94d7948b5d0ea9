//! Merges the parts' results for each query, and quantises them for the output product.

use kernels_ir::layout::padded;
use kernels_ir::{Builder, Float, Int, Kernel};

use super::{Gpu, HIDDEN, Plan};
use crate::gpu::activation::Output;
use crate::gpu::sigmoid;
use crate::reduce::sum;
use crate::step::StepTable;

pub(super) fn combine(gpu: &Gpu, plan: &Plan<'_>) -> Kernel {
    let (op, width) = (plan.op, plan.op.heads * plan.op.head_width);
    let k = gpu.per_quad("combine", op.rows, width);
    let (table, row) = (StepTable::new(&k), k.workgroup(1));
    let quad = k.workgroup(0) * k.shape().threads as usize + k.thread();
    k.when(row.below(table.count(op.rows)), || {
        let reader = op.reader(&k, row);
        let stretches = (reader.position - reader.first_read()) / plan.stretch + 1;
        let parts = if plan.parts == 1 { k.int(1) } else { stretches.min(plan.parts) };
        let mut values = if op.head_width.is_multiple_of(4) {
            merge::<4>(&k, plan, row, quad * 4, parts)
        } else {
            let ([a, b], [c, d]) = (merge(&k, plan, row, quad * 4, parts), merge(&k, plan, row, quad * 4 + 2, parts));
            [a, b, c, d]
        };
        if let Some(offset) = op.gate_offset() {
            let gates = (plan.qkv(&k, row).at(offset) + quad.min(padded(width) / 4 - 1) * 16).floats::<4>();
            values = std::array::from_fn(|i| values[i] * sigmoid(&k, gates[i]));
        }
        Output::new(&k, op.forms, op.rows.capacity, width).store(row, quad, values, quad.below(padded(width) / 4));
    });
    k.finish()
}

/// `N` results from `first`, which lie in one head. Past the last head they are zeros.
fn merge<'k, const N: usize>(
    k: &'k Builder,
    plan: &Plan<'_>,
    row: Int<'k>,
    first: Int<'k>,
    parts: Int<'k>,
) -> [Float<'k>; N] {
    let op = plan.op;
    let (head, channel) = ((first / op.head_width).min(op.heads - 1), first % op.head_width);
    let (largest, total) = op.sink(k, head).map_or((k.float(HIDDEN), 0.0), |sink| (sink, 1.0));
    let (largest, total, mix) = (k.variable(largest), k.variable(total), [(); N].map(|()| k.variable(0.0)));
    let unroll = plan.parts.min(8);
    k.repeat(0, parts, unroll, |part| {
        let load = |next: usize| {
            let partial = plan.partial(k, row, head, (part + next).min(parts - 1));
            let [largest, total] = partial.floats();
            ((part + next).below(parts).select(largest, HIDDEN), total, partial.at(channel + 4).floats::<N>())
        };
        let mut terms: Vec<_> = (0..unroll).map(load).collect();
        terms.push((largest.get(), total.get(), mix.map(|mix| mix.get())));
        let new_largest = terms[1..].iter().fold(terms[0].0, |largest, term| largest.max(term.0));
        largest.set(new_largest);
        total.set(sum(terms.iter().map(|term| (term.0 - new_largest).exp() * term.1)));
        for (i, mix) in mix.iter().enumerate() {
            mix.set(sum(terms.iter().map(|term| (term.0 - new_largest).exp() * term.2[i])));
        }
    });
    mix.map(|mix| first.below(op.heads * op.head_width).select(mix.get() / total.get(), 0.0))
}
