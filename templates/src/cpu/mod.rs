//! Routines for any CPU: scalar control around block operations, with a work item for each workgroup.
//!
//! A thread takes a run of consecutive items, with the grid's first axis changing fastest. So that axis follows the
//! weights through memory. No result depends on how many threads there are.

mod activation;
mod attention;
mod columns;
mod delta_net;
mod experts;
mod groups;
mod hadamard;
mod heads;
mod predict;
mod product;
mod route;
mod rows;
mod rowwise;
mod taps;

use kernels_ir::layout::padded;
use kernels_ir::{BlockOp, Builder, Float, Int, IntoFloat, IntoInt, Kernel, Pointer, Shape};

use crate::gpu::experts::Predict;
use crate::index::Index;
use crate::place::Place;
use crate::rowwise::{Join, Rowwise};
use crate::step::StepTable;
use crate::streams;
use crate::{Backend, ops};

/// The operation that writes a coded activation and those that read it must have the same capacity of rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpu;

impl Cpu {
    pub fn angles(op: &ops::Angles) -> Kernel {
        rows::angles(op)
    }

    pub fn place(op: &Place) -> Vec<Kernel> {
        vec![rows::place(op)]
    }

    pub fn quantise(op: &ops::Quantise) -> Kernel {
        rows::quantise(op)
    }

    pub fn hadamard(op: &ops::Hadamard) -> Vec<Kernel> {
        vec![hadamard::hadamard(op)]
    }

    pub fn route(op: &ops::Route) -> Vec<Kernel> {
        vec![route::route(op)]
    }

    pub fn experts(op: &ops::Experts) -> Vec<Kernel> {
        let folding = op.bank.fold.map(|fold| experts::transform(op, fold));
        [groups::sort(op), experts::gated(op)].into_iter().chain(folding).chain([experts::down(op)]).collect()
    }

    /// Its `weights` are [`Predict::by_inputs`].
    pub fn predict(op: &Predict) -> Vec<Kernel> {
        vec![predict::predict(op)]
    }

    pub fn add_shared(op: &ops::AddShared) -> Vec<Kernel> {
        vec![rows::add_shared(op)]
    }

    pub fn index(op: &Index) -> Vec<Kernel> {
        op.kernels(&start, if op.rows.capacity > LIGHT_ROWS { 1 } else { 8 })
    }

    pub fn recall(op: &streams::Recall) -> Vec<Kernel> {
        vec![op.kernel(&start)]
    }

    pub fn blend(op: &streams::Blend) -> Vec<Kernel> {
        vec![rowwise::blend(op)]
    }

    pub fn delta_net(op: &ops::DeltaNet) -> Vec<Kernel> {
        vec![delta_net::delta_net(op)]
    }
}

impl Backend for Cpu {
    fn embed(&self, op: &ops::Embed) -> Vec<Kernel> {
        let k = routine(&format!("embed_{}", op.layout), [1, 1], op.rows, LIGHT_ROWS);
        each_row(&k, op.rows, |row| {
            let out = op.unpack(&k, row, k.int(0));
            op.fold.into_iter().for_each(|fold| hadamard::undo(&k, fold, padded(op.width), out));
            fill(&k, out, op.width, padded(op.width), 0.0);
        });
        vec![k.finish()]
    }

    fn pick(&self, op: &ops::Pick) -> Vec<Kernel> {
        let k = routine("pick", [1, 1], op.rows, 1);
        with_batch(&k, op.rows, 1, |row, _| op.pick(&k, row, k.int(0)));
        vec![k.finish()]
    }

    fn rowwise(&self, op: &Rowwise) -> Vec<Kernel> {
        vec![rowwise::rowwise(op)]
    }

    fn join(&self, op: &Join) -> Vec<Kernel> {
        vec![rowwise::join(op)]
    }

    fn convolution(&self, op: &ops::Convolution) -> Vec<Kernel> {
        vec![rows::convolve(op), rows::keep(op)]
    }

    fn product(&self, op: &ops::Product) -> Vec<Kernel> {
        vec![product::product(op)]
    }

    fn gated(&self, op: &ops::Gated) -> Vec<Kernel> {
        vec![product::gated(op)]
    }

    fn attention(&self, op: &ops::Attention) -> Vec<Kernel> {
        if op.heads == 0 {
            return vec![heads::prepare(op)];
        }
        vec![heads::prepare(op), attention::attend(op), attention::merge(op)]
    }
}

/// Rows in a work item of a light routine: a step of decoding is one item, which wakes no other thread.
const LIGHT_ROWS: usize = 8;

/// Starts a routine whose work items are `parts` for each batch of rows.
fn routine(name: &str, parts: [usize; 2], rows: ops::Rows, batch: usize) -> Builder {
    let grid = [parts[0], parts[1], rows.capacity.div_ceil(batch)].map(|items| items as u32);
    Builder::new(format!("cpu_{name}_r{}", rows.capacity), Shape { grid, threads: 1, subgroup: 1 })
}

/// For the kernels that a workgroup of any size can run.
fn start(name: &str, [parts, rows]: [usize; 2], _: usize) -> Builder {
    Builder::new(format!("cpu_{name}_r{rows}"), Shape { grid: [parts as u32, rows as u32, 1], threads: 1, subgroup: 1 })
}

/// Calls `body` with the first row of the item's batch and the number of its rows in the step, unless there are none.
fn with_batch<'k>(k: &'k Builder, rows: ops::Rows, batch: usize, body: impl FnOnce(Int<'k>, Int<'k>)) {
    let (first, count) = (k.workgroup(2) * batch, StepTable::new(k).count(rows));
    k.when(first.below(count), || body(first, (count - first).min(batch)));
}

/// Calls `body` for each row of the item's batch of [`LIGHT_ROWS`].
fn each_row<'k>(k: &'k Builder, rows: ops::Rows, body: impl FnOnce(Int<'k>)) {
    with_batch(k, rows, LIGHT_ROWS, |first, count| k.repeat(first, first + count, 1, body));
}

/// Writes or adds `len` floats, times `factor`.
fn scale<'k>(k: &'k Builder, pointers: [Pointer<'k>; 2], len: usize, factor: impl IntoFloat<'k>, accumulate: bool) {
    scale_rows(k, pointers, [0, 0], 1, len, factor, accumulate);
}

/// Writes or adds rows of `len` floats, times `factor`. The output's pointer and stride come first.
fn scale_rows<'k>(
    k: &'k Builder,
    pointers: [Pointer<'k>; 2],
    strides: [usize; 2],
    rows: impl IntoInt<'k>,
    len: impl IntoInt<'k>,
    factor: impl IntoFloat<'k>,
    accumulate: bool,
) {
    let [out_stride, in_stride] = strides.map(|stride| k.int(stride));
    let counts = [rows.into_int(k), len.into_int(k), out_stride, in_stride, factor.into_float(k).to_bits()];
    k.block(BlockOp::Scale { accumulate }, &pointers, &counts);
}

/// Replaces `len` floats of `gates` by their gating of `ups`.
fn gate<'k>(k: &'k Builder, activation: ops::Activation, [gates, ups]: [Pointer<'k>; 2], len: Int<'k>) {
    let op = match activation {
        ops::Activation::Silu => BlockOp::SwiGlu,
        ops::Activation::Gelu => BlockOp::GeGlu,
        ops::Activation::ClampedSilu => BlockOp::ClampedSwiGlu,
    };
    k.block(op, &[gates, ups], &[len]);
}

fn sigmoid<'k>(k: &'k Builder, x: Float<'k>) -> Float<'k> {
    k.float(1.0) / ((x * -1.0).exp() + 1.0)
}

/// Sets the floats from `start` up to `end`, which are few.
fn fill<'k>(k: &'k Builder, floats: Pointer<'k>, start: impl IntoInt<'k>, end: impl IntoInt<'k>, value: f32) {
    let (start, end) = (start.into_int(k), end.into_int(k));
    k.when(start.below(end), || k.repeat(start, end, 1, |index| floats.at(index).set_float(value)));
}
