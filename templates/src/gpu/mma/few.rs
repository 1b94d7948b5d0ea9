//! Products for up to eight rows. A workgroup takes 32 outputs, and its subgroups divide the columns.

use std::array::from_fn;

use kernels_ir::layout::{SPAN, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Kernel, Pointer};

use super::operands::Octet;
use super::{Sweep, Tile, lane, results, zeros};
use crate::gpu::Gpu;
use crate::gpu::activation::{self, Output, RECORD_BYTES, row_bytes};
use crate::gpu::epilogue::{Combine, Epilogue};
use crate::gpu::parts::{Part, Parts};
use crate::gpu::weights::Weights;
use crate::ops::{self, Rows};
use crate::reduce::sum;
use crate::step::StepTable;

/// Tiles in 32 outputs.
const TILES: usize = SPAN / TILE_ROWS;
/// Spans in a run. Longer ones take so many registers that fewer loads are on their way.
const RUN: usize = 2;

/// A workgroup's subgroups, and where they leave their sums.
struct Crew<'k> {
    k: &'k Builder,
    rows: Rows,
    sweep: Sweep,
    /// In shared memory, `[subgroup][row][tile]`.
    partials: Pointer<'k>,
    /// The extra 16 bytes put adjacent rows in different banks.
    row_bytes: usize,
}

/// A kernel with as many subgroups as still lets all its workgroups be resident at once, and leaves each the registers
/// for so many tiles.
fn kernel(gpu: &Gpu, name: String, [workgroups, tiles]: [usize; 2], sweep: Sweep) -> Builder {
    let filling = 1 << (16 * gpu.processors / workgroups).clamp(4, 32 / tiles).ilog2();
    gpu.kernel(name, [workgroups, 1, 1], 32 * (sweep.spans / sweep.run).min(filling))
}

impl<'k> Crew<'k> {
    fn new(k: &'k Builder, rows: Rows, sweep: Sweep, tiles: usize) -> Self {
        let (subgroups, row_bytes) = (k.shape().threads as usize / 32, tiles * TILE_ROWS * 4 + 16);
        Self { k, rows, sweep, partials: k.shared(subgroups * 8 * row_bytes), row_bytes }
    }

    fn subgroups(&self) -> usize {
        self.k.shape().threads as usize / 32
    }

    fn count(&self) -> Int<'k> {
        StepTable::new(self.k).count(self.rows)
    }

    fn multiply(&self, tiles: &[Tile<'k>]) {
        let (k, cols, subgroup, (g, t)) = (self.k, self.sweep.spans * SPAN, self.k.thread() / 32, lane(self.k));
        // Rows past the step's count repeat its last row, and their results are dropped.
        let (input, last) = (activation::named(k, "in", true, self.rows.capacity, cols), self.count() - 1);
        let inputs = [g, t * 2, t * 2 + 1].map(|row| input + row.min(last) * row_bytes(true, cols));
        let sums = zeros(k, tiles);
        self.sweep.repeat(k, tiles, (subgroup, self.subgroups()), |first, runs, load_next| {
            let octet = |span| Octet::load(k, tiles, inputs.map(|row| row + (first + span) * RECORD_BYTES));
            let octets: Vec<_> = (0..self.sweep.run).map(octet).collect();
            load_next();
            for (span, octet) in octets.iter().enumerate() {
                runs.iter().zip(&sums).for_each(|(run, sums)| run.unpack(first, span).add_product(octet, sums));
            }
        });
        for (tile, sums) in sums.into_iter().enumerate() {
            for side in 0..2 {
                let row = self.partials + (subgroup * 8 + t * 2 + side) * self.row_bytes;
                row.at(g * 2 + tile * TILE_ROWS).set_floats(results(sums, side));
            }
        }
    }

    fn total(&self, row: Int<'k>, quad: Int<'k>) -> [Float<'k>; 4] {
        let part = |subgroup| (self.partials + (row + subgroup * 8) * self.row_bytes + quad * 16).floats::<4>();
        let parts: Vec<_> = (0..self.subgroups()).map(part).collect();
        from_fn(|i| sum(parts.iter().map(|part| part[i])))
    }
}

pub(in crate::gpu) fn product(gpu: &Gpu, product: &Parts<'_>) -> Kernel {
    let (op, sweep) = (product.op, Sweep::new(product.op.cols, RUN));
    let k = kernel(gpu, product.name("matvec"), [product.blocks(TILES), TILES], sweep);
    let crew = Crew::new(&k, op.rows, sweep, TILES);
    product.with_block(&k, k.workgroup(0), TILES, |Part { matrix, .. }, start, first_tile| {
        let weights = Weights { matrix, cols: op.cols, start };
        crew.multiply(&from_fn::<_, TILES, _>(|tile| Tile::of(weights, first_tile + tile)));
    });
    k.barrier();
    k.repeat(k.thread(), crew.count() * 8, 32 * crew.subgroups(), |item| {
        product.store(&k, item / 8, k.workgroup(0) * 8 + item % 8, crew.total(item / 8, item % 8));
    });
    k.finish()
}

pub(in crate::gpu) fn gated(gpu: &Gpu, op: &ops::Gated) -> Kernel {
    let sweep = Sweep::new(op.cols, RUN);
    let k = kernel(gpu, op.name(), [padded(op.neurons) / SPAN, 2 * TILES], sweep);
    let (crew, halves) = (Crew::new(&k, op.rows, sweep, 2 * TILES), Weights::halves(&k, op));
    crew.multiply(&from_fn::<_, { 2 * TILES }, _>(|i| Tile::of(halves[i / TILES], k.workgroup(0) * TILES + i % TILES)));
    k.barrier();
    let output = Output::new(&k, op.forms, op.rows.capacity, op.neurons);
    k.repeat(k.thread(), 8 * 8, 32 * crew.subgroups(), |item| {
        let (row, quad) = (item / 8, item % 8);
        let (gate, up) = (crew.total(row, quad), crew.total(row, quad + 8));
        let quad = k.workgroup(0) * 8 + quad;
        let hidden = Epilogue::plain(Combine::Gate(op.activation)).apply(quad * 4, Some(gate), up);
        output.store(row, quad, hidden, row.below(crew.count()));
    });
    k.finish()
}
