//! Products for prefill, where many rows of activations share each weight.
//!
//! A workgroup takes a *block* of rows and eight tiles. Each *team* of 32 threads takes two of the tiles, its *sides*. With
//! its own `g` below 8 and `t` below 4, a thread has outputs `2g` and `2g + 1` of both, for rows `2t` and `2t + 1` of each eight. That
//! is how tensor cores leave their sums, and plain threads do the same, so the two share all that follows.

mod halves;
mod plain;
mod unit;

use kernels_ir::layout::{Layout, TILE_ROWS, padded};
use kernels_ir::{Builder, Int, Kernel, Pointer};

use super::Gpu;
use super::activation::{self, Output, row_bytes};
use super::epilogue::{Combine, Epilogue};
use super::mma::{self, results};
use super::parts::{Part, Parts};
use super::weights::{Sums, Weights};
use crate::ops;
use crate::step::StepTable;

const TEAMS: usize = 4;
/// A row of a gated product's results in shared memory. The extra 16 bytes put adjacent rows in different banks.
const HIDDEN_ROW_BYTES: usize = TEAMS * TILE_ROWS * 4 + 16;

/// Finds something for one of a block's rows.
type ForRow<'a, 'k, T> = &'a dyn Fn(Int<'k>) -> T;
/// Finds a row of activations, in its coded form or as floats.
type Input<'a, 'k> = &'a dyn Fn(bool, Int<'k>) -> Pointer<'k>;

/// One tile for each team.
#[derive(Clone, Copy)]
struct Side<'k> {
    weights: Weights<'k>,
    first_tile: Int<'k>,
    stride: usize,
}

/// The rows that a workgroup takes.
#[derive(Clone, Copy)]
pub(super) struct Block<'k> {
    k: &'k Builder,
    has_mma: bool,
    has_halves: bool,
    float_mma: bool,
    staged: Pointer<'k>,
    /// 16, 32 or 64.
    rows: usize,
    /// How many of them take part: at least 1.
    count: Int<'k>,
}

impl Gpu {
    /// A device with narrower subgroups has fewer registers for each thread.
    pub(super) fn most_block_rows(&self) -> usize {
        if self.subgroup < 32 { 32 } else { 64 }
    }

    fn has_halves_for(&self, layouts: &[Layout]) -> bool {
        self.tensor_cores && self.rounds_inputs && layouts.iter().copied().all(halves::takes)
    }
}

impl<'k> Side<'k> {
    fn tile(self, team: Int<'k>) -> Int<'k> {
        self.first_tile + team * self.stride
    }
}

impl<'k> Block<'k> {
    pub const THREADS: usize = 32 * TEAMS;
    /// The tiles that a workgroup takes. In a gated product, half are of `gate`.
    pub const TILES: usize = 2 * TEAMS;

    /// For weights of these layouts, with `left` rows still to do.
    pub fn new(k: &'k Builder, gpu: &Gpu, layouts: &[Layout], rows: usize, left: Int<'k>) -> Self {
        let (has_mma, has_halves) = (gpu.has_mma_for(layouts.iter().copied()), gpu.has_halves_for(layouts));
        let plain = layouts.iter().map(|layout| plain::shared_bytes(layout.is_coded(), rows));
        let len_bytes = match (has_mma, has_halves) {
            (true, _) => mma::many::shared_bytes(rows),
            (_, true) => halves::shared_bytes(rows),
            _ => plain.max().unwrap_or(0),
        };
        let staged = k.shared(len_bytes.max(rows * HIDDEN_ROW_BYTES));
        Self { k, has_mma, has_halves, float_mma: gpu.float_mma, staged, rows, count: left.min(rows) }
    }

    /// This thread's `g` and `t`.
    fn lane(&self) -> (Int<'k>, Int<'k>) {
        if self.has_mma || self.has_halves { mma::lane(self.k) } else { plain::lane(self.k) }
    }

    /// The sums for each eight rows, and each side.
    fn multiply(&self, sides: [Side<'k>; 2], input: Input<'_, 'k>) -> Vec<Vec<Sums<'k>>> {
        let Self { k, staged, rows, count, .. } = *self;
        let input = |coded, row: Int<'k>| input(coded, row.min(count - 1));
        if self.has_halves {
            return halves::multiply(self, sides, &input);
        }
        if self.has_mma {
            let tiles = sides.map(|side| mma::Tile::of(side.weights, side.tile(k.thread() / 32)));
            return mma::many::multiply(k, (staged, rows), (tiles, self.float_mma), sides[0].weights.cols, &|row| {
                input(true, row)
            });
        }
        // Floats and codes read different forms of the rows, so they take turns.
        let turns = sides.chunk_by(|a, b| a.weights.matrix.layout.is_coded() == b.weights.matrix.layout.is_coded());
        let turns: Vec<_> = turns.map(|sides| plain::multiply(self, sides, &input)).collect();
        (0..rows / 8).map(|octet| turns.iter().flat_map(|sums| sums[octet].clone()).collect()).collect()
    }

    /// Stores the results of the tiles from `first_tile` at each row's `output`.
    pub fn product(
        &self,
        weights: Weights<'k>,
        first_tile: Int<'k>,
        input: Input<'_, 'k>,
        (epilogue, output): (Epilogue<'k>, ForRow<'_, 'k, Pointer<'k>>),
    ) {
        let sides = [0, 1].map(|side| Side { weights, first_tile: first_tile + side, stride: 2 });
        let (k, first_tile, (g, t)) = (self.k, sides[0].tile(self.k.thread() / 32), self.lane());
        for (octet, sums) in self.multiply(sides, input).iter().enumerate() {
            // All the loads come first, so that their waits overlap.
            let places = [0, 1].map(|odd| {
                let row = t * 2 + (8 * octet + odd);
                let (out, first) =
                    (output(row.min(self.count - 1)), first_tile.min(weights.tiles() - 2) * TILE_ROWS + g * 2);
                (row, [first, first + TILE_ROWS].map(|first| (first, out.at(first), epilogue.others(out.at(first)))))
            });
            for (odd, (row, places)) in places.into_iter().enumerate() {
                k.when(row.below(self.count).and(first_tile.below(weights.tiles())), || {
                    for ((first, out, others), &sums) in places.into_iter().zip(sums) {
                        out.set_floats(epilogue.apply(first, others, results(sums, odd)));
                    }
                });
            }
        }
    }

    /// Stores the neurons of the tiles from `first_tile`, each row in the row of `output` that `place` names.
    pub fn gated(
        &self,
        halves: [Weights<'k>; 2],
        first_tile: Int<'k>,
        input: Input<'_, 'k>,
        (epilogue, output, place): (Epilogue<'k>, &Output<'k>, ForRow<'_, 'k, Int<'k>>),
    ) {
        const QUADS: usize = TEAMS * TILE_ROWS / 4;
        let (k, team, (g, t)) = (self.k, self.k.thread() / 32, self.lane());
        let sums = self.multiply(halves.map(|weights| Side { weights, first_tile, stride: 1 }), input);
        let first = (first_tile + team).min(halves[0].tiles() - 1) * TILE_ROWS + g * 2;
        // Quantising needs a span's neurons together, and two teams hold them.
        k.barrier();
        for (octet, sums) in sums.iter().enumerate() {
            for odd in 0..2 {
                let (gate, up) = (results(sums[0], odd), results(sums[1], odd));
                let row = self.staged + (t * 2 + (8 * octet + odd)) * HIDDEN_ROW_BYTES;
                row.at(team * TILE_ROWS + g * 2).set_floats(epilogue.apply(first, Some(gate), up));
            }
        }
        k.barrier();
        let subgroup = k.shape().subgroup as usize;
        k.repeat(k.thread(), (self.count * QUADS + (subgroup - 1)) / subgroup * subgroup, Self::THREADS, |item| {
            let (row, quad) = (item / QUADS, first_tile * 4 + item % QUADS);
            let values = (self.staged + row * HIDDEN_ROW_BYTES + item % QUADS * 16).floats();
            let is_valid = row.below(self.count).and(quad.below(halves[0].tiles() * 4));
            output.store(place(row.min(self.count - 1)), quad, values, is_valid);
        });
    }
}

/// Whether a product has workgroups for at least half of the card. A narrow matrix, such as a router, may not.
pub(super) fn fills(gpu: &Gpu, product: &Parts<'_>) -> bool {
    2 * product.op.rows.capacity.div_ceil(32) * product.blocks(Block::TILES) >= gpu.processors
}

/// A kernel with `blocks` workgroups across the outputs, which runs `each` on a block, with its first row, and a way to
/// find its rows of the activation `in`.
fn kernel(
    gpu: &Gpu,
    (name, layouts): (String, &[Layout]),
    (all, cols, blocks): (ops::Rows, usize, usize),
    each: impl for<'k> FnOnce(&Block<'k>, Int<'k>, Input<'_, 'k>),
) -> Kernel {
    // Larger blocks unpack the weights less often, but their registers let a processor hold two, and not three. The
    // smaller are quicker wherever they take no more rounds.
    let rounds =
        |rows: usize, resident: usize| (blocks * all.capacity.div_ceil(rows)).div_ceil(resident * gpu.processors);
    let rows = if rounds(32, 3) <= rounds(64, 2) && !gpu.has_halves_for(layouts) { 32 } else { gpu.most_block_rows() };
    // Workgroups that share weights are adjacent, so they find them in the L2 cache.
    let k = gpu.kernel(name, [all.capacity.div_ceil(rows), blocks, 1], Block::THREADS);
    let (count, first_row) = (StepTable::new(&k).count(all), k.workgroup(0) * rows);
    k.when(first_row.below(count), || {
        let input = |coded, row| {
            activation::named(&k, "in", coded, all.capacity, cols) + (first_row + row) * row_bytes(coded, cols)
        };
        each(&Block::new(&k, gpu, layouts, rows, count - first_row), first_row, &input);
    });
    k.finish()
}

pub(super) fn product(gpu: &Gpu, product: &Parts<'_>) -> Kernel {
    let (op, layouts) = (product.op, Vec::from_iter(product.parts.iter().map(|part| part.matrix.layout)));
    let shape = (op.rows, op.cols, product.blocks(Block::TILES));
    kernel(gpu, (product.name("matmul"), &layouts), shape, |block, first_row, input| {
        let (k, out) = (block.k, block.k.buffer("out", op.rows.capacity * op.out_width() * 4));
        product.with_block(k, k.workgroup(1), Block::TILES, |Part { matrix, first_output, .. }, start, first_tile| {
            let output = |row| out.at((first_row + row) * op.out_width() + first_output);
            block.product(
                Weights { matrix, cols: op.cols, start },
                first_tile,
                input,
                (Epilogue::storing(op.accumulate), &output),
            );
        });
    })
}

pub(super) fn gated(gpu: &Gpu, op: &ops::Gated) -> Kernel {
    let blocks = padded(op.neurons).div_ceil(TEAMS * TILE_ROWS);
    kernel(gpu, (op.name(), &[op.gate, op.up]), (op.rows, op.cols, blocks), |block, first_row, input| {
        let (k, output) = (block.k, Output::new(block.k, op.forms, op.rows.capacity, op.neurons));
        let (halves, epilogue) = (Weights::halves(k, op), Epilogue::plain(Combine::Gate(op.activation)));
        block.gated(halves, k.workgroup(1) * TEAMS, input, (epilogue, &output, &|row| first_row + row));
    })
}
