//! Chooses the blocks of the context that each row attends to. A workgroup of any size runs these, so a CPU does too.
//!
//! A page of `index` has a key in f16 for each position. The last of each block holds the whole block's key in place of its
//! own, which nothing needs again: a sequence that goes back writes that position anew.

use kernels_ir::layout::{FloatType, TILE_ROWS};
use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{BlockOp, Builder, Extent, Float, Int, Kernel, Pointer};

use crate::ops::Rows;
use crate::reduce::{Running, sum, workgroup_sum};
use crate::step::{StepRow, StepTable};

/// Positions in a block.
pub const BLOCK: usize = 4;
pub(crate) const PAGE_BLOCKS: usize = PAGE_TOKENS / BLOCK;
/// Scores are ranked by so many of their top bits, which a float can still count exactly.
const RANK_BITS: usize = 24;
const HALF_MAX: f32 = 65_504.0;

/// A row of `projected` has each head's query, and then a key. `back` has the cosine and the sine by which each pair turns
/// from a block's first position to its last.
///
/// For each row, `chosen` gets `most + 1` words: the best whole blocks in their order, and then any unfinished one. Each is
/// numbered through the cache's pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Index {
    pub rows: Rows,
    pub heads: usize,
    /// Whole spans.
    pub width: usize,
    pub most: usize,
    /// No sequence is longer.
    pub context: usize,
    pub epsilon: f32,
    pub rotary_pairs: usize,
}

/// Starts a kernel with this name and grid, and about so many threads.
pub(crate) type Start<'a> = &'a dyn Fn(&str, [usize; 2], usize) -> Builder;

impl Index {
    /// `parts` workgroups share the scoring of a row.
    pub(crate) fn kernels(&self, start: Start<'_>, parts: usize) -> Vec<Kernel> {
        let kernels = [
            (
                start("index_keys", [self.heads + 1, self.rows.capacity], self.width),
                Self::prepare as fn(&Self, &Builder),
            ),
            (start("index_scores", [parts, self.rows.capacity], 128), Self::score),
            (start("index_choice", [1, self.rows.capacity], 256), Self::choose),
        ];
        let finish = |(k, body): (Builder, fn(&Self, &Builder))| {
            k.when(k.workgroup(1).below(StepTable::new(&k).count(self.rows)), || body(self, &k));
            k.finish()
        };
        kernels.map(finish).into()
    }

    fn page<'k>(&self, k: &'k Builder, step: StepRow<'k>, position: Int<'k>) -> Pointer<'k> {
        let page_bytes = 2 * PAGE_TOKENS * self.width;
        k.param("index", Extent::PerPage(page_bytes as u64)) + step.page_of(position) * page_bytes
    }

    /// A CPU keeps a page as the tiles of a matrix, and a GPU key after key.
    fn channel<'k>(&self, k: &'k Builder, step: StepRow<'k>, position: Int<'k>, channel: Int<'k>) -> Pointer<'k> {
        let (page, slot) = (self.page(k, step, position), position % PAGE_TOKENS);
        match k.shape().threads {
            1 => page + ((slot / TILE_ROWS * self.width + channel) * TILE_ROWS + slot % TILE_ROWS) * 2,
            _ => page + (slot * self.width + channel) * 2,
        }
    }

    fn queries<'k>(&self, k: &'k Builder) -> Pointer<'k> {
        let floats = self.heads * self.width;
        k.buffer("work_index_queries", 4 * self.rows.capacity * floats).at(k.workgroup(1) * floats)
    }

    fn scores<'k>(&self, k: &'k Builder) -> Pointer<'k> {
        let blocks = self.context.div_ceil(PAGE_TOKENS) * PAGE_BLOCKS;
        k.buffer("work_index_scores", 4 * self.rows.capacity * blocks).at(k.workgroup(1) * blocks)
    }

    /// The row, and how many whole blocks it has.
    fn own<'k>(&self, k: &'k Builder) -> (StepRow<'k>, Int<'k>) {
        let step = StepTable::new(k).row(k.workgroup(1));
        (step, (step.position + 1) / BLOCK)
    }

    /// A workgroup takes one query of a row, or its key.
    fn prepare(&self, k: &Builder) {
        let (&Self { heads, width, rotary_pairs: pairs, .. }, table) = (self, StepTable::new(k));
        let ((step, _), head, row, threads) = (self.own(k), k.workgroup(0), k.workgroup(1), k.shape().threads as usize);
        let projected = |row, channel| {
            k.buffer("projected", 4 * self.rows.capacity * (heads + 1) * width)
                .at((row * (heads + 1) + head) * width + channel)
                .float()
        };
        let (held, squares, is_key) = (k.shared(4 * width), k.variable(0.0), head.equals(heads));
        let is_whole = (step.position % BLOCK).equals(BLOCK - 1);
        k.repeat(k.thread(), width, threads, |channel| {
            let value = k.variable(projected(row, channel));
            k.when(is_key.and(is_whole), || {
                // An earlier row of this step has not stored its key yet.
                let earlier = (1..BLOCK).map(|age| {
                    let (other, key) = (row.max(age) - age, k.variable(0.0));
                    let is_in_step =
                        k.int(age - 1).below(row).and(table.row(other).sequence.equals(step.sequence)).select_int(1, 0);
                    k.when(is_in_step.equals(1), || key.set(half_of(projected(other, channel)).half_to_float()));
                    k.when(is_in_step.equals(0), || {
                        key.set(self.channel(k, step, step.position - age, channel).half().half_to_float())
                    });
                    key.get()
                });
                value.set((sum(earlier) + value.get()) * (1.0 / BLOCK as f32));
            });
            held.at(channel).set_float(value.get());
            squares.add_product(value.get(), value.get());
        });
        let factor = k.float(1.0) / workgroup_sum(k, squares.get()).mul_add(1.0 / width as f32, self.epsilon).sqrt();
        k.repeat(k.thread(), width, threads, |channel| {
            let normed = |channel| {
                let [query, key] = ["query_norm", "key_norm"].map(|name| k.buffer(name, 4 * width).at(channel).float());
                held.at(channel).float() * factor * is_key.select(key, query)
            };
            let (pair, is_first) = (channel % pairs, channel.below(pairs));
            let [cos, sin] = k.buffer("angles", 8 * self.rows.capacity * pairs).at((row * pairs + pair) * 2).floats();
            let [back_cos, back_sin] = k.buffer("back", 8 * pairs).at(pair * 2).floats();
            let (cos, sin) = (
                is_key.select(cos * back_cos + sin * back_sin, cos),
                is_key.select(sin * back_cos - cos * back_sin, sin),
            );
            let other = normed(is_first.select_int(pair + pairs, pair)) * is_first.select(-1.0, 1.0);
            let turned = channel.below(2 * pairs).select(normed(channel) * cos + other * sin, normed(channel));
            k.when(head.below(heads), || self.queries(k).at(head * width + channel).set_float(turned));
            k.when(is_key, || {
                self.channel(k, step, step.position, channel)
                    .set_half(half_of(is_whole.select(turned, held.at(channel).float())));
            });
        });
    }

    /// A row that may see all its blocks needs no scores.
    fn score(&self, k: &Builder) {
        let (_, blocks) = self.own(k);
        k.when(k.int(self.most).below(blocks), || {
            if k.shape().threads == 1 { self.score_pages(k) } else { self.score_blocks(k) }
        });
    }

    fn score_pages(&self, k: &Builder) {
        let ((step, blocks), products) = (self.own(k), k.shared(4 * self.heads * PAGE_TOKENS));
        let stride = k.shape().grid[0] as usize * PAGE_BLOCKS;
        k.repeat(k.workgroup(0) * PAGE_BLOCKS, blocks, stride, |first| {
            let [keys, ahead] = [0, stride].map(|next| self.page(k, step, ((first + next) * BLOCK).min(step.position)));
            let counts = [self.heads, self.width, 2 * TILE_ROWS * self.width, 4 * PAGE_TOKENS, 4 * self.width];
            let product = BlockOp::FloatProduct { float: FloatType::F16, accumulate: false };
            k.block(product, &[products, keys, self.queries(k), ahead], &counts.map(|count| k.int(count)));
            for block in 0..PAGE_BLOCKS {
                let of_head =
                    |head: usize| products.at(head * PAGE_TOKENS + block * BLOCK + BLOCK - 1).float().max(0.0);
                self.scores(k).at(first + block).set_float(sum((0..self.heads).map(of_head)));
            }
        });
    }

    /// A thread takes a block.
    fn score_blocks(&self, k: &Builder) {
        let ((step, blocks), threads, floats) = (self.own(k), k.shape().threads as usize, self.heads * self.width);
        let queries = k.shared(4 * floats);
        k.repeat(k.thread(), floats, threads, |at| queries.at(at).set_float(self.queries(k).at(at).float()));
        k.barrier();
        k.repeat(k.workgroup(0) * threads + k.thread(), blocks, k.shape().grid[0] as usize * threads, |block| {
            let (key, dots) = (
                self.channel(k, step, block * BLOCK + (BLOCK - 1), k.int(0)),
                Vec::from_iter((0..self.heads).map(|_| k.variable(0.0))),
            );
            k.repeat(0, self.width, 32, |first| {
                let words = [0, 16, 32, 48].map(|at| (key + first * 2 + at).ints::<4>());
                for (quad, pair) in words.as_flattened().chunks(2).enumerate() {
                    let numbers = [0, 1, 2, 3].map(|i| (pair[i / 2] >> (i % 2 * 16)).half_to_float());
                    for (head, dot) in dots.iter().enumerate() {
                        let query = queries.at(first + (head * self.width + 4 * quad)).floats::<4>();
                        dot.set((0..4).fold(dot.get(), |dot, i| numbers[i].mul_add(query[i], dot)));
                    }
                }
            });
            self.scores(k).at(block).set_float(sum(dots.iter().map(|dot| dot.get().max(0.0))));
        });
    }

    /// Finds the least rank that is taken a bit at a time. Of the blocks that have just that rank, the earliest are taken.
    fn choose(&self, k: &Builder) {
        let ((step, blocks), most, threads) = (self.own(k), self.most, k.shape().threads as usize);
        let chosen = k.buffer("chosen", 4 * self.rows.capacity * (most + 1)).at(k.workgroup(1) * (most + 1));
        let take =
            |place, block| chosen.at(place).set_ints([step.page_of(block * BLOCK) * PAGE_BLOCKS + block % PAGE_BLOCKS]);
        k.when(blocks.below(most + 1), || {
            k.repeat(k.thread(), step.position / BLOCK + 1, threads, |block| take(block, block))
        });
        k.when(k.int(most).below(blocks), || {
            let rank = |block| (self.scores(k).at(block).int() << 1) >> (32 - RANK_BITS);
            let count_from = |least| {
                let count = k.variable(0.0);
                k.repeat(k.thread(), blocks, threads, |block| {
                    count.set(count.get() + rank(block).below(least).select(0.0, 1.0))
                });
                k.barrier();
                workgroup_sum(k, count.get())
            };
            let least = k.variable(0.0);
            k.repeat(0, RANK_BITS, 1, |bit| {
                let tried = least.get().round() | (k.int(1 << (RANK_BITS - 1)) >> bit);
                least.set(count_from(tried).below(most as f32).select(least.get(), tried.to_float()));
            });
            let least = least.get().round();
            let (room, [above, tied]) =
                (k.int(most) - count_from(least + 1).round(), [(); 2].map(|()| k.variable(0.0)));
            k.repeat(0, blocks, threads, |first| {
                let (block, own) = (first + k.thread(), rank((first + k.thread()).min(blocks - 1)));
                let [is_above, is_tied] =
                    [least.below(own), own.equals(least)].map(|test| test.and(block.below(blocks)));
                k.barrier();
                let [new_above, new_tied] = Running::counts(k, [is_above, is_tied]);
                let ties = tied.get().round() + new_tied.before;
                let place = above.get().round() + new_above.before + ties.min(room);
                k.when(is_above.select_int(1, is_tied.and(ties.below(room)).select_int(1, 0)).equals(1), || {
                    take(place, block)
                });
                above.set(above.get() + new_above.total.to_float());
                tied.set(tied.get() + new_tied.total.to_float());
            });
            k.when(k.thread().equals(0).and((blocks * BLOCK).below(step.position + 1)), || take(k.int(most), blocks));
        });
    }
}

fn half_of(number: Float<'_>) -> Int<'_> {
    number.min(HALF_MAX).max(-HALF_MAX).to_half()
}
