//! Kernels for a mixture of experts, and for the cache of experts in a GPU's memory.
//!
//! A *pair* is one choice of one row. A *job list* has the form of `choices`, with the slot that holds the expert in
//! place of the expert. Any number that is not a slot leaves the pair out.

mod decode;
mod dispatch;
mod group;
mod lookahead;
mod prefill;
mod rank;
mod route;

use std::array::from_fn;

pub use dispatch::{CacheState, DECAY, Dispatch};
pub use group::{CpuCosts, Group, Refill};
use kernels_ir::layout::padded;
use kernels_ir::{Builder, Int, Kernel, Pointer};
pub use lookahead::{Predict, SwapIn};

use super::activation::{self, Output, row_bytes};
use super::{Gpu, hadamard, sigmoid};
use crate::ops::{Bank, Fold, Forms, NO_EXPERT, Route, Rows, SharedGate};
use crate::step::StepTable;

const NONE: usize = NO_EXPERT as usize;

/// The experts of a layer that one GPU answers for, and its room for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    pub first: usize,
    pub count: usize,
    pub slots: usize,
}

/// Runs some experts on the activation `in`, and leaves a padded row in `results` for each of their pairs.
///
/// `weights` has `slots` experts. For a few rows, `jobs` is a job list whose slots are numbered from `first`. For
/// many, `tasks` and `members` come from [`Group`], and the bank is the GPU's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Compute {
    pub rows: Rows,
    pub bank: Bank,
    pub slots: usize,
    pub first: usize,
}

/// Weighs and adds the `results` of the pairs in the job list `jobs`, and the shared expert's, into the rows of `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mix {
    pub rows: Rows,
    pub width: usize,
    pub used: usize,
    /// The slots in `jobs` start at `first`. With none, neither `jobs` nor `results` is read.
    pub slots: usize,
    pub first: usize,
    /// Whether `shared` is added, and then its gate.
    pub shared: bool,
    pub gate: Option<SharedGate>,
    /// Whether to add to `out`, and not overwrite it.
    pub accumulate: bool,
}

/// A list with two words for each pair.
fn pair_list<'k>(k: &'k Builder, name: &str, rows: Rows, used: usize) -> Pointer<'k> {
    k.buffer(name, rows.capacity * used * 8)
}

impl Compute {
    fn weights<'k>(&self, k: &'k Builder, slot: Int<'k>) -> Pointer<'k> {
        let expert_bytes = self.bank.offsets()[2];
        k.buffer("weights", self.slots * expert_bytes) + slot * expert_bytes
    }

    fn pairs(&self) -> usize {
        self.rows.capacity * self.bank.used
    }

    fn result<'k>(&self, k: &'k Builder, pair: Int<'k>) -> Pointer<'k> {
        let width = padded(self.bank.width);
        k.buffer("results", self.pairs() * width * 4).at(pair * width)
    }

    /// Where `gate` and `up` leave each pair's neurons.
    fn gated_output<'k>(&self, k: &'k Builder) -> Output<'k> {
        let (name, forms) = self.bank.gated_output("work_experts");
        Output::named(k, name, forms, self.pairs(), self.bank.neurons)
    }

    /// A pair's neurons as floats, before any fold.
    fn neurons<'k>(&self, k: &'k Builder, pair: Int<'k>) -> Pointer<'k> {
        let (name, width) = (self.bank.gated_output("work_experts").0, self.bank.neurons);
        activation::named(k, name, false, self.pairs(), width) + pair * row_bytes(false, width)
    }

    /// Does this thread's part of turning those into what `down` reads.
    fn fold<'k>(&self, k: &'k Builder, fold: Fold, pair: Int<'k>) {
        let output =
            Output::named(k, "work_experts", Forms::read_by([self.bank.down]), self.pairs(), self.bank.neurons);
        hadamard::transform(k, fold, self.bank.neurons, self.neurons(k, pair), (&output, pair));
    }

    fn name(&self, stage: &str, layouts: &[kernels_ir::layout::Layout]) -> String {
        let layouts: String = layouts.iter().map(|layout| format!("{layout}_")).collect();
        format!("experts_{stage}_{layouts}{}x{}_r{}", self.bank.neurons, self.bank.width, self.rows.capacity)
    }
}

impl Gpu {
    pub fn route(&self, op: &Route) -> Vec<Kernel> {
        vec![route::route(self, op)]
    }

    pub fn dispatch(&self, op: &Dispatch) -> Vec<Kernel> {
        vec![dispatch::dispatch(self, op)]
    }

    pub fn group(&self, op: &Group) -> Vec<Kernel> {
        group::kernels(self, op)
    }

    pub fn refill(&self, op: &Refill) -> Vec<Kernel> {
        vec![group::refill(self, op)]
    }

    pub fn experts(&self, op: &Compute) -> Vec<Kernel> {
        if op.rows.capacity <= super::parts::FEW_ROWS { decode::kernels(self, op) } else { prefill::kernels(self, op) }
    }

    pub fn mix(&self, op: &Mix) -> Vec<Kernel> {
        let k = self.per_quad("mix", op.rows, op.width);
        let (quads, row) = (padded(op.width) / 4, k.workgroup(1));
        let quad = k.workgroup(0) * k.shape().threads as usize + k.thread();
        k.when(row.below(StepTable::new(&k).count(op.rows)).and(quad.below(quads)), || {
            let at = |name: &str, rows: usize, row| k.buffer(name, rows * quads * 16) + (quad + row * quads) * 16;
            let out = at("out", op.rows.capacity, row);
            let sums = if op.accumulate { out.floats::<4>() } else { [k.float(0.0); 4] }.map(|start| k.variable(start));
            let add =
                |weight, terms: [_; 4]| sums.iter().zip(terms).for_each(|(sum, term)| sum.add_product(term, weight));
            if op.shared {
                let gate = op.gate.map_or(k.float(1.0), |SharedGate { at, scores_width }| {
                    let scores = k.buffer("scores", op.rows.capacity * scores_width * 4);
                    sigmoid(&k, scores.at(row * scores_width + at).float())
                });
                add(gate, at("shared", op.rows.capacity, row).floats());
            }
            let pairs = (0..op.used).filter(|_| op.slots > 0).map(|choice| row * op.used + choice);
            let jobs: Vec<_> =
                pairs.map(|pair| (pair, (pair_list(&k, "jobs", op.rows, op.used) + pair * 8).ints())).collect();
            for (pair, [slot, weight]) in jobs {
                k.when((slot - op.first).below(op.slots), || {
                    add(weight.bits_to_float(), at("results", op.rows.capacity * op.used, pair).floats());
                });
            }
            out.set_floats::<4>(from_fn(|i| sums[i].get()));
        });
        vec![k.finish()]
    }
}
