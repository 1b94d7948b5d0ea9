//! Finishes the queries, keys and values, and puts the last two in the cache.

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Builder, Float, Int, Kernel};

use super::{Gpu, Plan};
use crate::cache::{KEY_GROUP, code_of, scale_for};
use crate::gpu::HALF_MAX;
use crate::ops::{CacheType, Given};
use crate::reduce::{subgroup_max, subgroup_sum, sum};
use crate::step::StepTable;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Query,
    Key,
    Value,
}

/// A subgroup takes one head of one row, and each thread some pairs of its channels.
pub(super) fn place(gpu: &Gpu, plan: &Plan<'_>) -> Kernel {
    let op = plan.op;
    let stored = if op.given == Given::Nothing { 0 } else { 2 };
    let k = gpu.kernel(plan.name("place"), [op.heads + stored * op.kv_heads, op.rows.capacity, 1], gpu.subgroup);
    let (table, row) = (StepTable::new(&k), k.workgroup(1));
    let [keys, values, _] = op.qkv_offsets();
    let roles = [
        (Role::Query, 0, op.heads, 0),
        (Role::Key, op.heads, op.kv_heads, keys),
        (Role::Value, op.heads + op.kv_heads, op.kv_heads, values),
    ];
    for (role, first_head, heads, offset) in roles.into_iter().take(1 + stored).filter(|role| role.2 > 0) {
        let head = k.workgroup(0) - first_head;
        k.when(row.below(table.count(op.rows)).and(head.below(heads)), || {
            let start = head * op.head_width + offset;
            let step = table.row(row);
            let (page, slot) = (op.page_of(step, step.position), step.position % PAGE_TOKENS);
            let pairs = finish_head(&k, plan, role, row, start);
            if op.cache == CacheType::Q8 && role != Role::Query {
                return store_codes(&k, plan, role, [page, head, slot], &pairs);
            }
            let factor = op.query_factor(&k, step.position);
            for (pair, channels, results) in pairs {
                k.when(pair.below(op.head_width / 2), || {
                    for (channel, result) in channels.into_iter().zip(results) {
                        let half = finite(result).to_half();
                        let [key, value] = indices(plan, slot, channel);
                        match role {
                            Role::Query => plan.qkv(&k, row).at(start + channel).set_float(result * factor),
                            Role::Key => (plan.keys(&k, page, head) + key * 2).set_half(half),
                            Role::Value => (plan.values(&k, page, head) + value * 2).set_half(half),
                        }
                    }
                });
            }
        });
    }
    k.finish()
}

/// The cache stays finite, because attention multiplies stale entries by zero.
fn finite(number: Float<'_>) -> Float<'_> {
    number.abs().below(HALF_MAX).select(number, number.below(0.0).select(-HALF_MAX, HALF_MAX))
}

/// Where a channel lies among a page's keys, and among its values.
fn indices<'k>(plan: &Plan<'_>, slot: Int<'k>, channel: Int<'k>) -> [Int<'k>; 2] {
    let n = plan.per_load;
    [(channel / n * PAGE_TOKENS + slot) * n + channel % n, (slot / n * plan.channels + channel) * n + slot % n]
}

/// Puts a key or a value in an 8-bit cache.
fn store_codes<'k>(k: &'k Builder, plan: &Plan<'_>, role: Role, [page, head, slot]: [Int<'k>; 3], pairs: &[Pair<'k>]) {
    let (width, is_key) = (plan.op.head_width, role == Role::Key);
    let (group_width, codes, scale_places) = if is_key {
        (KEY_GROUP, plan.keys(k, page, head), plan.key_scales(k, page, head, slot))
    } else {
        (width, plan.values(k, page, head), plan.value_scale(k, page, head, slot))
    };
    let entries = pairs.iter().flat_map(|&(pair, channels, numbers)| {
        [0, 1].map(|side| (pair.below(width / 2), channels[side], finite(numbers[side])))
    });
    let entries: Vec<_> = entries.collect();
    let scale_of = |group: usize| {
        let peak = entries.iter().fold(k.float(0.0), |peak, &(exists, channel, number)| {
            peak.max(exists.and((channel / group_width).equals(group)).select(number.abs(), 0.0))
        });
        let scale = scale_for(subgroup_max(k, peak));
        k.when(k.thread().equals(0), || scale_places.at(group * PAGE_TOKENS).set_float(scale));
        scale
    };
    let scales: Vec<_> = (0..width.div_ceil(group_width)).map(scale_of).collect();
    for (exists, channel, number) in entries {
        let own = |own, group: usize| (channel / group_width).equals(group).select(scales[group], own);
        let (scale, [key, value]) = ((1..scales.len()).fold(scales[0], own), indices(plan, slot, channel));
        k.when(exists, || (codes + if is_key { key } else { value }).set_byte(code_of(number, scale)));
    }
}

/// A pair's index, its two channels, and their values.
type Pair<'k> = (Int<'k>, [Int<'k>; 2], [Float<'k>; 2]);

/// Applies the bias, the norm and the rotation to this thread's pairs of the head at `start` in its row.
fn finish_head<'k>(k: &'k Builder, plan: &Plan<'_>, role: Role, row: Int<'k>, start: Int<'k>) -> Vec<Pair<'k>> {
    let op = plan.op;
    let (pair_count, turned) = (op.head_width / 2, if role == Role::Value { 0 } else { op.rotary_pairs });
    let load = |first: usize| {
        let pair = k.thread() + first;
        let inside = pair.min(pair_count - 1);
        let mut channels = [inside * 2, inside * 2 + 1];
        if !op.adjacent_pairs && turned > 0 {
            channels = [0, 1].map(|side| inside.below(turned).select_int(inside + side * turned, channels[side]));
        }
        let values = channels.map(|channel| {
            let value = plan.qkv(k, row).at(start + channel).float();
            if op.bias { value + k.buffer("bias", op.qkv_offsets()[2] * 4).at(start + channel).float() } else { value }
        });
        (pair, channels, values)
    };
    let mut pairs: Vec<Pair<'k>> = (0..pair_count).step_by(k.shape().threads as usize).map(load).collect();
    if let Some(epsilon) = if role == Role::Value { op.value_norm } else { op.head_norm } {
        let name = if role == Role::Query { "query_norm" } else { "key_norm" };
        let weight = (role != Role::Value).then(|| k.buffer(name, op.head_width * 4));
        let squares = pairs.iter().map(|&(pair, _, [a, b])| pair.below(pair_count).select(a * a + b * b, 0.0));
        let factor = k.float(1.0) / subgroup_sum(k, sum(squares)).mul_add(1.0 / op.head_width as f32, epsilon).sqrt();
        for (_, channels, values) in &mut pairs {
            *values = [0, 1].map(|side| {
                let unit = values[side] * factor;
                weight.map_or(unit, |weight| unit * weight.at(channels[side]).float())
            });
        }
    }
    for (pair, _, values) in pairs.iter_mut().filter(|_| turned > 0) {
        let angles = k.buffer("angles", op.rows.capacity * turned * 8);
        let ([cos, sin], [a, b]) = ((angles + (row * turned + pair.min(turned - 1)) * 8).floats(), *values);
        *values = [pair.below(turned).select(a * cos - b * sin, a), pair.below(turned).select(a * sin + b * cos, b)];
    }
    pairs
}
