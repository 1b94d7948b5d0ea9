//! Readies a step's heads for attention: queries go to scratch memory, and keys and values to the cache.
//!
//! For each key head, a page holds two packed matrices, so that both halves of attention are plain products. The
//! keys have a row for each position and a column for each channel. The values are the other way round. In an
//! 8-bit cache their scales follow, as `[group][position]` for the keys and then `[position]` for the values.

use kernels_ir::layout::{TILE_ROWS, padded};
use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{BlockOp, Builder, Float, Int, Kernel, Pointer};

use super::{LIGHT_ROWS, each_row, routine};
use crate::cache::{KEY_GROUP, code_of, scale_for};
use crate::ops::{Attention, CacheType, Given};
use crate::step::StepTable;

const _: () = assert!(PAGE_TOKENS == BlockOp::STRIP_ROWS, "a page's keys are one strip");

pub(super) fn column_bytes(op: &Attention) -> usize {
    TILE_ROWS * op.cache.channel_bytes()
}

pub(super) fn key_tile_bytes(op: &Attention) -> usize {
    op.head_width * column_bytes(op)
}

pub(super) fn value_tile_bytes(op: &Attention) -> usize {
    PAGE_TOKENS * column_bytes(op)
}

/// Where the parts of one key head start in a page, from its keys.
pub(super) struct Offsets {
    pub values: usize,
    pub key_scales: usize,
    pub value_scales: usize,
    pub end: usize,
}

impl Offsets {
    pub fn of(op: &Attention) -> Self {
        let values = PAGE_TOKENS / TILE_ROWS * key_tile_bytes(op);
        let key_scales = values + padded(op.head_width) / TILE_ROWS * value_tile_bytes(op);
        let end = key_scales + 4 * PAGE_TOKENS * op.cache.scales(op.head_width);
        Self { values, key_scales, value_scales: key_scales.max(end - 4 * PAGE_TOKENS), end }
    }
}

/// The keys and the values of one key head in one page.
pub(super) fn cached<'k>(k: &'k Builder, op: &Attention, page: Int<'k>, kv_head: Int<'k>) -> [Pointer<'k>; 2] {
    let offsets = Offsets::of(op);
    let keys = op.pages(k, op.kv_heads * offsets.end) + (page * op.kv_heads + kv_head) * offsets.end;
    [keys, keys + offsets.values]
}

/// The queries of a row that read a key head, already times the scale. Those of the next row follow them.
pub(super) fn queries<'k>(k: &'k Builder, op: &Attention, kv_head: Int<'k>, row: Int<'k>) -> Pointer<'k> {
    let all = k.buffer("work_queries", 4 * op.rows.capacity * op.heads * op.head_width);
    all.at((kv_head * op.rows.capacity + row) * (op.heads / op.kv_heads * op.head_width))
}

pub(super) fn prepare(op: &Attention) -> Kernel {
    let k = routine("heads", [op.kv_heads, 1], op.rows, LIGHT_ROWS);
    let ([key_start, value_start, qkv_width], width) = (op.qkv_offsets(), op.head_width);
    let (kv_head, group, key) = (k.workgroup(0), op.heads / op.kv_heads, k.shared(4 * width));
    each_row(&k, op.rows, |row| {
        let head = Head { k: &k, op, row, qkv: k.buffer("qkv", 4 * op.rows.capacity * qkv_width).at(row * qkv_width) };
        let step_row = StepTable::new(&k).row(row);
        let factor = op.query_factor(&k, step_row.position);
        if group > 0 {
            k.repeat(0, group, 1, |index| {
                let out = queries(&k, op, kv_head, row).at(index * width);
                head.transform((kv_head * group + index) * width, "query_norm", factor, out);
            });
        }
        if op.given == Given::Nothing {
            return;
        }
        head.transform(kv_head * width + key_start, "key_norm", k.float(1.0), key);

        let [keys, values] = cached(&k, op, op.page_of(step_row, step_row.position), kv_head);
        let slot = step_row.position % PAGE_TOKENS;
        let key_row = keys + slot / TILE_ROWS * key_tile_bytes(op) + slot % TILE_ROWS * op.cache.channel_bytes();
        let (value_column, value_start) = (values + slot * column_bytes(op), kv_head * width + value_start);
        let place_of_key = |channel| key_place(op, key_row, channel);
        let place_of_value = |channel| value_place(op, value_column, channel);
        let shrinking = op.value_norm.map(|epsilon| k.float(1.0) / head.length(value_start, epsilon));
        let value_at = |channel| {
            let value = head.biased(value_start + channel);
            shrinking.map_or(value, |factor| value * factor)
        };
        match op.cache {
            CacheType::F16 => k.repeat(0, width, 1, |channel| {
                place_of_key(channel).set_half(key.at(channel).float().to_half());
                place_of_value(channel).set_half(value_at(channel).to_half());
            }),
            CacheType::Q8 => {
                let key = |channel| (key.at(channel).float(), place_of_key(channel));
                let value = |channel| (value_at(channel), place_of_value(channel));
                let (offsets, scales) = (Offsets::of(op), keys.at(slot));
                k.repeat(0, width, KEY_GROUP, |first| {
                    let scale = (scales + offsets.key_scales).at(first / KEY_GROUP * PAGE_TOKENS);
                    store_codes(&k, [first, (first + KEY_GROUP).min(width)], key, scale);
                });
                store_codes(&k, [k.int(0), k.int(width)], value, scales + offsets.value_scales);
            }
        }
    });
    k.finish()
}

fn key_place<'k>(op: &Attention, row: Pointer<'k>, channel: Int<'k>) -> Pointer<'k> {
    row + channel * column_bytes(op)
}

fn value_place<'k>(op: &Attention, column: Pointer<'k>, channel: Int<'k>) -> Pointer<'k> {
    column + channel / TILE_ROWS * value_tile_bytes(op) + channel % TILE_ROWS * op.cache.channel_bytes()
}

/// Stores a run of channels with one scale. `entry` gives a channel's number and its place.
fn store_codes<'k>(
    k: &'k Builder,
    [start, end]: [Int<'k>; 2],
    entry: impl Fn(Int<'k>) -> (Float<'k>, Pointer<'k>),
    scale_place: Pointer<'k>,
) {
    let peak = k.variable(0.0);
    k.repeat(start, end, 1, |channel| peak.set(peak.get().max(entry(channel).0.abs())));
    let scale = scale_for(peak.get());
    scale_place.set_float(scale);
    k.repeat(start, end, 1, |channel| {
        let (number, place) = entry(channel);
        place.set_byte(code_of(number, scale));
    });
}

/// Reads heads from one row of `qkv`.
struct Head<'k> {
    k: &'k Builder,
    op: &'k Attention,
    row: Int<'k>,
    qkv: Pointer<'k>,
}

impl<'k> Head<'k> {
    fn biased(&self, index: Int<'k>) -> Float<'k> {
        let value = self.qkv.at(index).float();
        if self.op.bias { value + self.k.buffer("bias", 4 * self.op.qkv_offsets()[2]).at(index).float() } else { value }
    }

    /// What a norm divides the head at `start` by.
    fn length(&self, start: Int<'k>, epsilon: f32) -> Float<'k> {
        let totals = [self.k.variable(0.0), self.k.variable(0.0)];
        self.k.repeat(0, self.op.head_width, 2, |channel| {
            for (index, total) in totals.into_iter().enumerate() {
                let value = self.biased(start + channel + index);
                total.add_product(value, value);
            }
        });
        ((totals[0].get() + totals[1].get()) / self.op.head_width as f32 + epsilon).sqrt()
    }

    /// Writes the head at `start` to `out`: biased, normalised, turned and times `factor`.
    fn transform(&self, start: Int<'k>, norm: &str, factor: Float<'k>, out: Pointer<'k>) {
        let Self { k, op, .. } = *self;
        let (width, pairs) = (op.head_width, op.rotary_pairs);
        let factor = op.head_norm.map_or(factor, |epsilon| factor / self.length(start, epsilon));
        let read = |channel: Int<'k>| {
            let value = self.biased(start + channel) * factor;
            if op.head_norm.is_some() { value * k.buffer(norm, 4 * width).at(channel).float() } else { value }
        };
        if pairs > 0 {
            let angles = k.buffer("angles", 8 * op.rows.capacity * pairs).at(self.row * (2 * pairs));
            k.repeat(0, pairs, 1, |pair| {
                let [first, second] = if op.adjacent_pairs { [pair * 2, pair * 2 + 1] } else { [pair, pair + pairs] };
                let ([cos, sin], x, y) = (angles.at(pair * 2).floats(), read(first), read(second));
                out.at(first).set_float(x * cos - y * sin);
                out.at(second).set_float(x * sin + y * cos);
            });
        }
        if 2 * pairs < width {
            k.repeat(2 * pairs, width, 1, |channel| out.at(channel).set_float(read(channel)));
        }
    }
}
