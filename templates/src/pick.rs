//! Draws a drafter's guess where its logits are, with any number of threads.
//!
//! The candidates are nearly the likeliest tokens, and take one pass to find. Nothing rests on that being exact: the host is
//! told the weights that the draw really had, and judges the guess by those.

use kernels_ir::layout::padded;
use kernels_ir::picks::{AMONG, CANDIDATES, CHANCE, ORDER_WORDS, PICK_WORDS, TOKEN};
use kernels_ir::{Builder, Float, Int, Pointer};

use crate::ops::Pick;

/// Logits that a thread loads before it compares any.
const UNROLLED: usize = 16;
/// Below any logit, and far from overflow when it is scaled.
const LOWEST: f32 = -1e30;
/// A candidate that weighs less than this beside the likeliest is never drawn.
const LEAST_WEIGHT: f32 = 1e-3;

impl Pick {
    /// The workgroup's threads share the candidates, and `thread` is this one.
    pub(crate) fn pick<'k>(&self, k: &'k Builder, row: Int<'k>, thread: Int<'k>) {
        let row_of = |name: &str, words: usize| k.buffer(name, 4 * self.rows.capacity * words).at(row * words);
        let (logits, order) = (row_of("logits", padded(self.width)), row_of("orders", ORDER_WORDS));
        let (out, [coldness, top_k, top_p, min_p]) = (row_of("picks", PICK_WORDS), order.floats());
        let [ids, tops, weights, kept] = [(); 4].map(|()| k.shared(4 * CANDIDATES));
        let threads = k.shape().threads as usize;
        // The bits of `top_k`, which is at least 1, are a large number, so this is all of them. Given a constant, compilers
        // keep every weight in a register, and spill.
        let end = top_k.to_bits().min(CANDIDATES);
        let each = |body: &dyn Fn(Int<'k>)| {
            k.repeat(thread, CANDIDATES, threads, body);
            if threads > 1 {
                k.barrier();
            }
        };
        each(&|own| {
            let (id, top) = self.likeliest(k, logits, own);
            ids.at(own).set_ints([id]);
            tops.at(own).set_float(top);
        });
        let peak = fold(k, end, tops, LOWEST, |peak, top| peak.max(top));
        each(&|own| weights.at(own).set_float(((tops.at(own).float() - peak) * coldness).max(-80.0).exp()));
        let total = fold(k, end, weights, 0.0, |total, weight| total + weight);
        each(&|own| {
            let (weight, left) = (weights.at(own).float(), k.variable(0.0));
            k.when(weight.below(min_p.max(LEAST_WEIGHT)).select_int(0, 1).equals(1), || {
                let rank = fold(k, end, weights, 0.0, |rank, other| rank + weight.below(other).select(1.0, 0.0));
                let above = fold(k, end, weights, 0.0, |above, other| above + weight.below(other).select(other, 0.0));
                left.set(rank.below(top_k).and(above.below(top_p * total)).select(weight, 0.0));
            });
            kept.at(own).set_float(left.get());
            out.at(own * 2 + AMONG).set_ints([ids.at(own).int(), left.get().to_bits()]);
        });
        k.when(thread.equals(0), || {
            let drawn = order.at(4).float() * fold(k, end, kept, 0.0, |total, weight| total + weight);
            let (passed, chosen) = (k.variable(0.0), k.variable(0.0));
            k.repeat(0, end, 1, |index| {
                let weight = kept.at(index).float();
                let is_reached = drawn.below(passed.get()).select_int(0, 1).equals(1).and(k.float(0.0).below(weight));
                chosen.set(is_reached.select(index.to_float(), chosen.get()));
                passed.set(passed.get() + weight);
            });
            let chosen = chosen.get().round();
            out.at(TOKEN).set_ints([ids.at(chosen).int()]);
            out.at(CHANCE).set_float(weights.at(chosen).float() / total);
        });
    }

    /// The token with the largest logit among those whose ids have this remainder, and that logit.
    fn likeliest<'k>(&self, k: &'k Builder, logits: Pointer<'k>, remainder: Int<'k>) -> (Int<'k>, Float<'k>) {
        // Variables are floats, which hold any token's id exactly.
        let (best, top) = (k.variable(0.0), k.variable(LOWEST));
        k.repeat(remainder, self.width, UNROLLED * CANDIDATES, |first| {
            let ids = (0..UNROLLED).map(|index| first + index * CANDIDATES);
            let loaded: Vec<_> = ids.map(|id| (id, logits.at(id.min(self.width - 1)).float())).collect();
            for (id, logit) in loaded {
                let is_better = top.get().below(logit).and(id.below(self.width));
                best.set(is_better.select(id.to_float(), best.get()));
                top.set(is_better.select(logit, top.get()));
            }
        });
        (best.get().round(), top.get())
    }
}

/// Goes through a float for each candidate.
fn fold<'k>(
    k: &'k Builder,
    end: Int<'k>,
    all: Pointer<'k>,
    start: f32,
    join: impl Fn(Float<'k>, Float<'k>) -> Float<'k>,
) -> Float<'k> {
    let result = k.variable(start);
    k.repeat(0, end, 4, |first| result.set(all.at(first).floats::<4>().into_iter().fold(result.get(), &join)));
    result.get()
}
