//! Products for decoding, where a few rows of activations meet weights that are read once.
//!
//! A *team* of threads shares a tile. Each thread takes four of its rows and every so-many spans, so the team reads
//! one run of memory, and each activation it loads serves four rows.

use std::array::from_fn;

use kernels_ir::layout::{Layout, SPAN, TILE_ROWS, padded};
use kernels_ir::{Builder, Float, Int, Kernel, Pointer};

use super::Gpu;
use super::activation::{self, Output, RECORD_BYTES, row_bytes};
use super::epilogue::{Combine, Epilogue};
use super::parts::{FEW_ROWS, Part, Parts};
use super::weights::{self, CHUNK_SPANS, Span, Sums, multiply_floats};
use crate::ops;
use crate::reduce::{across, sum};
use crate::step::StepTable;

/// The largest team that still lets all `tiles` be resident at once. A second, partly filled wave would idle the card.
pub(super) fn team_size(gpu: &Gpu, tiles: usize, cols: usize, rows: usize, most: usize) -> usize {
    // With more rows a thread needs more registers, so fewer are resident.
    let resident = if rows <= 2 { 1024 } else { 512 };
    let filling = 1 << (gpu.processors * resident / tiles).max(64).ilog2();
    let useful = (4 * padded(cols) / SPAN).next_power_of_two();
    useful.min(filling).min(most * resident / 1024).max(gpu.subgroup)
}

/// The teams of a workgroup, with their running sums.
pub(super) struct Teams<'k> {
    k: &'k Builder,
    size: usize,
    sums: Vec<Sums<'k>>,
    partials: Pointer<'k>,
}

impl<'k> Teams<'k> {
    pub fn new(k: &'k Builder, size: usize, rows: usize) -> Self {
        let subgroups = (k.shape().threads / k.shape().subgroup) as usize;
        let sums = (0..rows).map(|_| from_fn(|_| k.variable(0.0))).collect();
        Self { k, size, sums, partials: k.shared(subgroups * rows * TILE_ROWS * 4) }
    }

    /// The team of this thread.
    pub fn own(&self) -> Int<'k> {
        if self.size == self.k.shape().threads as usize { self.k.int(0) } else { self.k.thread() / self.size }
    }

    /// Adds this thread's share of the product of a tile with each row of `inputs`.
    pub fn multiply(&self, layout: Layout, tile: Pointer<'k>, cols: usize, inputs: &[Pointer<'k>]) {
        let k = self.k;
        let (first_row, start, step) = (k.thread() % 4 * 4, k.thread() % self.size / 4, self.size / 4);
        match layout {
            Layout::Coded(coding) => k.repeat(start, cols / SPAN, step, |span| {
                let weights = Span::new(k, coding, tile, span / CHUNK_SPANS, span % CHUNK_SPANS, first_row);
                weights.multiply(inputs.iter().map(|&row| row + span * RECORD_BYTES), &self.sums);
            }),
            Layout::Float(float) => k.repeat(start, padded(cols) / 4, step, |quad| {
                multiply_floats(float, tile, quad, first_row, inputs.iter().map(|&row| row + quad * 16), &self.sums);
            }),
        }
    }

    fn partial(&self, subgroup: Int<'k>, row: Int<'k>, quad: Int<'k>) -> Pointer<'k> {
        self.partials + ((subgroup * self.sums.len() + row) * 4 + quad) * 16
    }

    /// Makes every thread's sums available to [`Self::total`].
    pub fn share(&self) {
        let (k, subgroup) = (self.k, self.k.shape().subgroup as usize);
        let totals: Vec<_> =
            self.sums.iter().map(|sums| sums.map(|s| across(s.get(), 4, subgroup, |a, b| a + b))).collect();
        k.when((k.thread() % subgroup).below(4), || {
            for (row, totals) in totals.into_iter().enumerate() {
                self.partial(k.thread() / subgroup, k.int(row), k.thread() % 4).set_floats(totals);
            }
        });
        k.barrier();
    }

    /// Four results of a team's tile, for one row of activations.
    pub fn total(&self, team: Int<'k>, row: Int<'k>, quad: Int<'k>) -> [Float<'k>; 4] {
        let subgroups = self.size / self.k.shape().subgroup as usize;
        let parts: Vec<_> =
            (0..subgroups).map(|s| self.partial(team * subgroups + s, row, quad).floats::<4>()).collect();
        from_fn(|i| sum(parts.iter().map(|part| part[i])))
    }
}

/// Rows of the activation `in`, from `first`. Those past `count` repeat the last, and their results are dropped.
fn input_rows<'k>(
    k: &'k Builder,
    layout: Layout,
    (rows, cols): (ops::Rows, usize),
    (first, count): (Int<'k>, Int<'k>),
) -> Vec<Pointer<'k>> {
    let input = activation::input(k, layout, rows.capacity, cols);
    let row = |row: usize| if row == 0 { first } else { first + (count - 1).min(row) };
    (0..rows.capacity.min(FEW_ROWS)).map(|index| input + row(index) * row_bytes(layout.is_coded(), cols)).collect()
}

/// With more than a few rows, each few have workgroups of their own.
pub(super) fn product(gpu: &Gpu, product: &Parts<'_>) -> Kernel {
    let (op, tiles) = (product.op, product.blocks(1));
    let (rows, batches) = (op.rows.capacity.min(FEW_ROWS), op.rows.capacity.div_ceil(FEW_ROWS));
    let size = team_size(gpu, tiles * batches, op.cols, rows, 512);
    // Matrices have an even number of tiles, so two teams never straddle two of them.
    let team_count = if size <= 64 { 2 } else { 1 };
    let k = gpu.kernel(product.name("matvec"), [tiles / team_count, batches, 1], size * team_count);
    let (first_row, count) = (k.workgroup(1) * rows, StepTable::new(&k).count(op.rows));
    k.when(if batches == 1 { k.int(0).below(1) } else { first_row.below(count) }, || {
        let (teams, count) = (Teams::new(&k, size, rows), (count - first_row).min(rows));
        product.with_block(&k, k.workgroup(0), team_count, |Part { matrix, .. }, weights, first_tile| {
            let skipped = op.first_span(&k, first_tile / 2) * row_bytes(matrix.layout.is_coded(), SPAN);
            let inputs = input_rows(&k, matrix.layout, (op.rows, op.in_width()), (first_row, count));
            let inputs: Vec<_> = inputs.into_iter().map(|row| row + skipped).collect();
            let tile = weights + (first_tile + teams.own()) * matrix.layout.tile_bytes(op.cols);
            teams.multiply(matrix.layout, tile, op.cols, &inputs);
        });
        teams.share();
        k.repeat(k.thread(), count * (4 * team_count), size * team_count, |item| {
            let (row, quad) = (item / (4 * team_count), item % (4 * team_count));
            let total = teams.total(quad / 4, row, quad % 4);
            product.store(&k, first_row + row, k.workgroup(0) * (4 * team_count) + quad, total);
        });
    });
    k.finish()
}

/// Teams in a workgroup of a gated product: two tiles of `gate` and two of `up` make one span of the result.
pub(super) const GATED_TEAMS: usize = 4;

/// Computes the workgroup's span of the neurons, for `count` rows, into the rows of `output` from `first_row`.
pub(super) fn gated_span<'k>(
    teams: &Teams<'k>,
    cols: usize,
    halves: [(Layout, Pointer<'k>, Vec<Pointer<'k>>); 2],
    (epilogue, output): (Epilogue<'k>, &Output<'k>),
    (first_row, count): (Int<'k>, Int<'k>),
) {
    let k = teams.k;
    let tile = k.workgroup(0) * 2 + teams.own() % 2;
    for (index, (layout, weights, inputs)) in halves.into_iter().enumerate() {
        k.when((teams.own() / 2).equals(index), || {
            teams.multiply(layout, weights + tile * layout.tile_bytes(cols), cols, &inputs);
        });
    }
    teams.share();
    let items = (8 * teams.sums.len()).next_multiple_of(k.shape().subgroup as usize);
    k.repeat(k.thread(), items, k.shape().threads as usize, |item| {
        let (row, quad) = ((item / 8).min(count - 1), item % 8);
        let (gate, up) = (teams.total(quad / 4, row, quad % 4), teams.total(quad / 4 + 2, row, quad % 4));
        let hidden = epilogue.apply(k.workgroup(0) * SPAN + quad * 4, Some(gate), up);
        output.store(first_row + row, k.workgroup(0) * 8 + quad, hidden, (item / 8).below(count));
    });
}

pub(super) fn gated(gpu: &Gpu, op: &ops::Gated) -> Kernel {
    let (rows, spans) = (op.rows.capacity, padded(op.neurons) / SPAN);
    let size = team_size(gpu, spans * GATED_TEAMS, op.cols, rows, 512 / GATED_TEAMS);
    let k = gpu.kernel(op.name(), [spans, 1, 1], size * GATED_TEAMS);
    let count = StepTable::new(&k).count(op.rows);
    let half = |index: usize, layout: Layout| {
        (
            layout,
            weights::matrix(&k, index, layout, op.neurons, op.cols),
            input_rows(&k, layout, (op.rows, op.cols), (k.int(0), count)),
        )
    };
    let output = Output::new(&k, op.forms, rows, op.neurons);
    let (halves, epilogue) = ([half(0, op.gate), half(1, op.up)], Epilogue::plain(Combine::Gate(op.activation)));
    gated_span(&Teams::new(&k, size, rows), op.cols, halves, (epilogue, &output), (k.int(0), count));
    k.finish()
}
