//! Attention over a paged cache, in three kernels: place, attend and combine.
//!
//! For each key head, a page holds its keys as `[channel / 8][position][8]` and then its values as
//! `[position / 8][channel][8]`. So a 16-byte load suits both a thread that takes a position, to score it, and a thread
//! that takes a channel, to mix it, and adjacent threads read adjacent memory.
//!
//! An 8-bit cache has 16 in place of each 8. Its scales follow the values, as `[group][position]` for the keys and then
//! `[position]` for the values.

mod attend;
mod combine;
mod mma;
mod place;
mod staged;

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Builder, Int, Kernel, Pointer};

use super::Gpu;
use crate::cache::KEY_GROUP;
use crate::index::BLOCK;
use crate::ops::{self, CacheType};
use crate::step::StepRow;

/// A stretch without tensor cores.
const STRETCH: usize = 128;
/// The score of a position that may not be seen. It is finite, so that subtracting it from itself gives no NaN.
const HIDDEN: f32 = -1e30;

/// How the work is divided, and where the three kernels leave things for each other.
#[derive(Clone, Copy)]
struct Plan<'a> {
    op: &'a ops::Attention,
    /// Channels of a key, or positions of a value, in a 16-byte load.
    per_load: usize,
    /// The head's width, rounded up to whole 16-byte loads, or for tensor cores to four of them.
    channels: usize,
    /// Query heads that a workgroup takes. They share a key head.
    heads: usize,
    /// Rows that a workgroup takes.
    rows: usize,
    /// Positions that a workgroup takes at a time.
    stretch: usize,
    /// Workgroups that share the context of a query. Part `p` takes stretches `p`, `p + parts` and so on, counted
    /// from the first page that is read.
    parts: usize,
}

pub(super) fn attention(gpu: &Gpu, given: &ops::Attention) -> Vec<Kernel> {
    // Rows that see different blocks share no reads, so even those of a prompt go one by one.
    let op = &ops::Attention { one_sequence: given.one_sequence && given.chosen.is_none(), ..*given };
    let per_load = 16 / op.cache.channel_bytes();
    // An encoder's heads are worth padding with zeros, since all its steps have many rows.
    let unit = if op.sight.is_bounded && op.cache == CacheType::F16 { 8 } else { 32 };
    let with_mma = gpu.tensor_cores && op.head_width.is_multiple_of(unit) && op.head_width <= 256;
    let channels = op.head_width.next_multiple_of(if with_mma { 32 } else { per_load });
    let most_heads = if with_mma && op.chosen.is_some() { 16 } else { 8 };
    let heads = (1..=most_heads).rfind(|heads| (op.heads / op.kv_heads).is_multiple_of(*heads)).unwrap_or(1);
    let (most_queries, stretch) =
        if with_mma { (mma::QUERIES, mma::stretch(channels)) } else { (attend::most_queries(gpu, channels), STRETCH) };
    let (rows, parts) = if op.one_sequence {
        ((most_queries / heads).max(1), 1)
    } else {
        (1, (4 * gpu.processors / (op.rows.capacity * op.heads / heads)).clamp(1, 64))
    };
    let plan = Plan { op, per_load, channels, heads, rows, stretch, parts };
    if op.heads == 0 {
        return vec![place::place(gpu, &plan)];
    }
    let attend = if with_mma { mma::attend } else { attend::attend };
    vec![place::place(gpu, &Plan { op: given, ..plan }), attend(gpu, &plan), combine::combine(gpu, &plan)]
}

impl Plan<'_> {
    fn name(&self, stage: &str) -> String {
        let op = self.op;
        let cache = if op.cache == CacheType::Q8 { "_q8" } else { "" };
        format!("{stage}{cache}_{}x{}x{}_r{}", op.heads, op.kv_heads, op.head_width, op.rows.capacity)
    }

    fn qkv<'k>(&self, k: &'k Builder, row: Int<'k>) -> Pointer<'k> {
        let width = self.op.qkv_offsets()[2];
        k.buffer("qkv", self.op.rows.capacity * width * 4).at(row * width)
    }

    /// The keys of one head in a page.
    fn keys<'k>(&self, k: &'k Builder, page: Int<'k>, kv_head: Int<'k>) -> Pointer<'k> {
        let head_bytes = PAGE_TOKENS * self.op.cache.entry_bytes(self.channels);
        self.op.pages(k, self.op.kv_heads * head_bytes) + (page * self.op.kv_heads + kv_head) * head_bytes
    }

    fn values<'k>(&self, k: &'k Builder, page: Int<'k>, kv_head: Int<'k>) -> Pointer<'k> {
        self.keys(k, page, kv_head) + PAGE_TOKENS * self.channels * self.op.cache.channel_bytes()
    }

    /// One channel of a load's worth of values, from a position among a reader's chosen blocks.
    fn chosen_values<'k>(
        &self,
        k: &'k Builder,
        reader: StepRow<'k>,
        kv_head: Int<'k>,
        first: Int<'k>,
        channel: Int<'k>,
    ) -> [Int<'k>; 4] {
        let (channel_bytes, mut words) = (self.op.cache.channel_bytes(), vec![]);
        for next in (0..self.per_load).step_by(BLOCK) {
            let (page, slot) = self.op.chosen_place(reader, first + next);
            let at = self.values(k, page, kv_head)
                + (slot / self.per_load * self.channels + channel) * 16
                + slot % self.per_load * channel_bytes;
            words.extend(if channel_bytes == 2 { at.ints::<2>().to_vec() } else { vec![at.int()] });
        }
        std::array::from_fn(|word| words[word])
    }

    /// The scale of the first group of a key, in an 8-bit cache. Each next one lies [`PAGE_TOKENS`] floats on.
    fn key_scales<'k>(&self, k: &'k Builder, page: Int<'k>, kv_head: Int<'k>, slot: Int<'k>) -> Pointer<'k> {
        self.values(k, page, kv_head).at(slot) + PAGE_TOKENS * self.channels
    }

    fn value_scale<'k>(&self, k: &'k Builder, page: Int<'k>, kv_head: Int<'k>, slot: Int<'k>) -> Pointer<'k> {
        self.key_scales(k, page, kv_head, slot).at(self.channels.div_ceil(KEY_GROUP) * PAGE_TOKENS)
    }

    /// What one part found for a query: its largest score, the sum of its weights, two unused floats, and the mix.
    fn partial<'k>(&self, k: &'k Builder, row: Int<'k>, head: Int<'k>, part: Int<'k>) -> Pointer<'k> {
        let floats = 4 + self.channels;
        let work = k.buffer("work_partials", self.op.rows.capacity * self.op.heads * self.parts * floats * 4);
        work.at(((row * self.op.heads + head) * self.parts + part) * floats)
    }
}
