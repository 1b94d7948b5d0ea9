//! Attends over the cache a few pages at a time, with a running softmax.
//!
//! A work item takes the queries that share a key head, for a batch of rows, over one *share* of the context. Decoding
//! has few rows, so it needs several shares to keep every thread busy. A second routine merges them.

use kernels_ir::layout::{FloatType, TILE_ROWS, padded};
use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{BlockOp, Builder, Int, Kernel, Pointer, ScalesOf};

use super::activation::Activation;
use super::heads::{Offsets, cached, column_bytes, key_tile_bytes, queries, value_tile_bytes};
use super::{LIGHT_ROWS, each_row, fill, routine, scale, with_batch};
use crate::cache::KEY_GROUP;
use crate::index::BLOCK;
use crate::ops::{Attention, CacheType};
use crate::step::StepTable;

/// Positions in one step of the softmax.
const STRETCH: usize = 4 * PAGE_TOKENS;
/// About how many queries pass over a page together in prefill.
const BATCH_QUERIES: usize = 32;
/// About how many work items a row has in decoding, once the context is long.
const ROW_ITEMS: usize = 32;

/// How the work is divided. It is the same for every capacity in decoding, so batching changes no result.
#[derive(Clone, Copy)]
struct Division<'a> {
    op: &'a Attention,
    /// Query heads for each key head.
    group: usize,
    batch: usize,
    shares: usize,
    /// A query's *partial* result has this many weighted sums of values, then the state of its softmax.
    sums_len: usize,
    partial_len: usize,
}

impl<'a> Division<'a> {
    fn new(op: &'a Attention) -> Self {
        let (group, sums_len) = (op.heads / op.kv_heads, padded(op.head_width));
        let batch =
            if op.one_sequence && op.chosen.is_none() { (BATCH_QUERIES / group).clamp(1, op.rows.capacity) } else { 1 };
        let prefill = op.one_sequence && op.rows.capacity > LIGHT_ROWS;
        let shares = if prefill { 1 } else { ROW_ITEMS.div_ceil(op.kv_heads) };
        Self { op, group, batch, shares, sums_len, partial_len: sums_len + 16 }
    }

    /// Positions in each share of a context. The last shares may be empty.
    fn share_len(self, context: Int<'_>) -> Int<'_> {
        (context + (self.shares * STRETCH - 1)) / (self.shares * STRETCH) * STRETCH
    }

    /// The partial results of a row's queries that read a key head. Those of the next row follow them.
    fn partials<'k>(self, k: &'k Builder, kv_head: Int<'k>, share: Int<'k>, row: Int<'k>) -> Pointer<'k> {
        let Attention { rows, heads, kv_heads, .. } = *self.op;
        let all = k.buffer("work_partials", 4 * self.shares * rows.capacity * heads * self.partial_len);
        all.at(((share * kv_heads + kv_head) * rows.capacity + row) * (self.group * self.partial_len))
    }
}

pub(super) fn attend(op: &Attention) -> Kernel {
    let division @ Division { group, batch, shares, sums_len, partial_len, .. } = Division::new(op);
    let k = routine("attend", [op.kv_heads, shares], op.rows, batch);
    let scores = k.shared(4 * batch * group * STRETCH);
    let (kv_head, share) = (k.workgroup(0), k.workgroup(1));
    with_batch(&k, op.rows, batch, |first, count| {
        let last = op.reader(&k, first + count - 1);
        let (context, query_count) = (last.position + 1, count * group);
        let base = op.reader(&k, first).first_read();
        let start = base + division.share_len(context - base) * share;
        let end = (start + division.share_len(context - base)).min(context);
        let (queries, partials) = (queries(&k, op, kv_head, first), division.partials(&k, kv_head, share, first));
        let (offsets, gathered) =
            (Offsets::of(op), op.chosen.map(|_| k.shared(STRETCH / PAGE_TOKENS * Offsets::of(op).end)));
        let page = |position| match gathered {
            Some(pages) => {
                [0, offsets.values].map(|side| pages + position % STRETCH / PAGE_TOKENS * offsets.end + side)
            }
            None => cached(&k, op, op.page_of(last, Int::min(position, last.position)), kv_head),
        };
        k.when(start.below(end), || {
            k.repeat(0, query_count, 1, |query| {
                let partial = partials.at(query * partial_len);
                k.block(BlockOp::Clear, &[partial], &[k.int(sums_len)]);
                partial.at(sums_len).set_floats([k.float(f32::MIN), k.float(0.0)]);
            });
        });
        k.repeat(start, end, STRETCH, |stretch| {
            let len = (end - stretch).min(STRETCH);
            let whole_len = (len + (PAGE_TOKENS - 1)) / PAGE_TOKENS * PAGE_TOKENS;
            if op.chosen.is_some() {
                k.repeat(0, whole_len, BLOCK, |at| {
                    let (from, slot) = op.chosen_place(last, stretch + at);
                    copy_block(
                        &k,
                        op,
                        [(page(stretch + at)[0], at % PAGE_TOKENS), (cached(&k, op, from, kv_head)[0], slot)],
                    );
                });
            }
            // The keys' turn fetches the values of the same page, and the values' turn the keys of the next stretch.
            k.repeat(0, len, PAGE_TOKENS, |at| {
                let [keys, values] = page(stretch + at);
                let [cols, tile, out, input] =
                    [op.head_width, key_tile_bytes(op), 4 * STRETCH, 4 * op.head_width].map(|count| k.int(count));
                score(&k, op, [scores.at(at), keys, queries, values], [query_count, cols, tile, out, input]);
            });
            k.repeat(0, count, 1, |row| {
                let reader = op.reader(&k, first + row);
                let [passed, visible] = [reader.floor, reader.position + 1].map(|at| at.max(stretch) - stretch);
                k.repeat(row * group, (row + 1) * group, 1, |query| {
                    let (scores, partial) = (scores.at(query * STRETCH), partials.at(query * partial_len));
                    if op.has_floor() {
                        fill(&k, scores, 0, passed.min(whole_len), f32::NEG_INFINITY);
                    }
                    fill(&k, scores, visible, whole_len, f32::NEG_INFINITY);
                    k.block(BlockOp::Softmax, &[scores, partial, partial.at(sums_len)], &[whole_len, k.int(sums_len)]);
                });
            });
            k.repeat(0, len, PAGE_TOKENS, |at| {
                let ([_, values], [next_keys, _]) = (page(stretch + at), page(stretch + at + STRETCH));
                // Stopping at the context's end keeps out what an earlier owner of the page left there.
                let cols = (len - at).min(PAGE_TOKENS);
                let [tile, out, input] = [value_tile_bytes(op), 4 * partial_len, 4 * STRETCH].map(|count| k.int(count));
                k.repeat(0, sums_len / BlockOp::STRIP_ROWS, 1, |strip| {
                    let (sums, offset) = (partials.at(strip * BlockOp::STRIP_ROWS), strip * (2 * value_tile_bytes(op)));
                    let pointers = [sums, values + offset, scores.at(at), next_keys + offset];
                    mix(&k, op, pointers, [query_count, cols, tile, out, input], offset);
                });
            });
        });
    });
    k.finish()
}

/// Copies the keys and the values of a block to one head's page from another's. Each comes with the block's first slot.
fn copy_block<'k>(k: &'k Builder, op: &Attention, ends: [(Pointer<'k>, Int<'k>); 2]) {
    let (Offsets { values, key_scales, end, .. }, column) = (Offsets::of(op), column_bytes(op));
    let [to, from] =
        ends.map(|(page, slot)| page + slot / TILE_ROWS * key_tile_bytes(op) + slot % TILE_ROWS * (column / TILE_ROWS));
    k.repeat(0, key_tile_bytes(op), column, |at| match op.cache {
        CacheType::F16 => (to + at).set_ints((from + at).ints::<2>()),
        CacheType::Q8 => (to + at).set_ints((from + at).ints::<1>()),
    });
    let [to, from] = ends.map(|(page, slot)| page + slot * column);
    k.repeat(values, key_scales, value_tile_bytes(op), |tile| {
        (0..BLOCK * column).step_by(16).for_each(|at| (to + tile + at).set_ints((from + tile + at).ints::<4>()));
    });
    let [to, from] = ends.map(|(page, slot)| page.at(slot));
    k.repeat(key_scales, end, 4 * PAGE_TOKENS, |at| (to + at).set_ints((from + at).ints::<BLOCK>()));
}

/// The product of queries with a page's keys, given the operands of a [`BlockOp::FloatProduct`].
fn score<'k>(k: &'k Builder, op: &Attention, pointers: [Pointer<'k>; 4], counts: [Int<'k>; 5]) {
    if op.cache == CacheType::F16 {
        return k.block(BlockOp::FloatProduct { float: FloatType::F16, accumulate: false }, &pointers, &counts);
    }
    let ([scores, keys, queries, ahead], [rows, _, tile, out, input]) = (pointers, counts);
    let Offsets { key_scales, end, .. } = Offsets::of(op);
    k.block(BlockOp::Prefetch, &[keys + key_scales], &[k.int(end - key_scales)]);
    for (group, first) in (0..op.head_width).step_by(KEY_GROUP).enumerate() {
        let (cols, offset) = (KEY_GROUP.min(op.head_width - first), first * column_bytes(op));
        k.block(
            BlockOp::ByteProduct { scales: ScalesOf::Rows, accumulate: group > 0 },
            &[scores, keys + offset, queries.at(first), ahead + offset],
            &[rows, k.int(cols), tile, out, input, k.int(key_scales + 4 * PAGE_TOKENS * group - offset)],
        );
    }
}

/// Likewise, adds the product of weights with the strip that lies `offset` bytes into a page's values.
fn mix<'k>(k: &'k Builder, op: &Attention, pointers: [Pointer<'k>; 4], counts: [Int<'k>; 5], offset: Int<'k>) {
    if op.cache == CacheType::F16 {
        return k.block(BlockOp::FloatProduct { float: FloatType::F16, accumulate: true }, &pointers, &counts);
    }
    let Offsets { values, value_scales, .. } = Offsets::of(op);
    let counts = [&counts[..], &[k.int(value_scales - values) - offset]].concat();
    k.block(BlockOp::ByteProduct { scales: ScalesOf::Columns, accumulate: true }, &pointers, &counts);
}

pub(super) fn merge(op: &Attention) -> Kernel {
    let division @ Division { group, batch, shares, sums_len, partial_len, .. } = Division::new(op);
    let k = routine("merge", [1, 1], op.rows, LIGHT_ROWS);
    let (table, width) = (StepTable::new(&k), op.heads * op.head_width);
    // Each head's padding runs into the place of the next, which is written after it.
    let (merged, weights) = (k.shared(4 * (padded(width) + sums_len)), k.shared(4 * shares));
    each_row(&k, op.rows, |row| {
        let last = ((row / batch + 1) * batch).min(table.count(op.rows)) - 1;
        let position = op.reader(&k, last).position - op.reader(&k, row / batch * batch).first_read();
        let used = if shares == 1 { k.int(1) } else { position / division.share_len(position + 1) + 1 };
        k.repeat(0, op.heads, 1, |head| {
            let partial = |share| division.partials(&k, head / group, share, row).at(head % group * partial_len);
            let sink = op.sink(&k, head);
            let largest = k.variable(sink.unwrap_or(k.float(f32::MIN)));
            k.repeat(0, used, 1, |share| largest.set(largest.get().max(partial(share).at(sums_len).float())));
            let total = k.variable(sink.map_or(k.float(0.0), |sink| (sink - largest.get()).exp()));
            k.repeat(0, used, 1, |share| {
                let [score, sum] = partial(share).at(sums_len).floats();
                let weight = (score - largest.get()).exp();
                weights.at(share).set_float(weight);
                total.add_product(weight, sum);
            });
            let add = |share, accumulate| {
                let pointers = [merged.at(head * op.head_width), partial(share)];
                scale(&k, pointers, sums_len, weights.at(share).float() / total.get(), accumulate);
            };
            add(k.int(0), false);
            k.repeat(1, used, 1, |share| add(share, true));
        });
        fill(&k, merged, width, padded(width), 0.0);
        if let Some(start) = op.gate_offset() {
            let qkv_width = op.qkv_offsets()[2];
            let gates = k.buffer("qkv", 4 * op.rows.capacity * qkv_width).at(row * qkv_width + start);
            if op.bias {
                scale(&k, [gates, k.buffer("bias", 4 * qkv_width).at(start)], padded(width), 1.0, true);
            }
            k.block(BlockOp::Gate, &[merged, gates], &[k.int(padded(width))]);
        }
        Activation::new(&k, "out", op.rows, width).write_row(op.forms, row, merged);
    });
    k.finish()
}
