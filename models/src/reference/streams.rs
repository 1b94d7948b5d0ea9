//! Runs in plain f32 what a model with several residual streams does between its branches.

use kernels_ir::layout::SPAN;

use super::recurrent::convolved;
use super::rows::{Activations, dot, linear, normalised_by, sigmoid, silu};
use crate::Model;
use crate::graph::{Blend, Grams, Norm, Recall};

/// Normalises each run of channels by itself. The weights cover them all.
pub fn each_normalised(model: &Model, norm: Norm, run: usize, x: &Activations) -> Activations {
    let (weights, mut x) = (model.read_floats(norm.weight), normalised_by(&vec![1.0; run], norm.epsilon, x.clone()));
    x.iter_mut().for_each(|row| row.iter_mut().zip(&weights).for_each(|(x, weight)| *x *= weight));
    x
}

pub fn blend(model: &Model, op: &Blend, x: &Activations) -> Activations {
    let (width, share) = (model.graph.tensor(op.down).cols / op.streams, 1.0 / op.streams as f32);
    let normed = each_normalised(model, op.norm, width, x);
    let mut low = linear(model, op.down, &normed);
    low.iter_mut().flatten().for_each(|x| *x = silu(*x * share));
    let (gates, injections) = (linear(model, op.up, &low), op.inject.map(|inject| linear(model, inject, &normed)));
    let row = |(token, (normed, gates)): (usize, (&Vec<f32>, &Vec<f32>))| {
        let mean = |channel: usize| {
            (channel..normed.len()).step_by(width).map(|at| share * sigmoid(gates[at]) * normed[at]).sum()
        };
        let weights = injections.iter().flat_map(|all| {
            (0..SPAN).map(|stream| all[token].get(stream).map_or(0.0, |score| 2.0 * sigmoid(score * share)))
        });
        (0..width).map(mean).chain(weights).collect()
    };
    normed.iter().zip(&gates).enumerate().map(row).collect()
}

pub fn grams(model: &Model, Grams { table, hashing }: &Grams, tokens: &[u32]) -> Activations {
    let look_up = |position: usize| {
        let rows = hashing.rows(tokens[position], tokens[..position].iter().rev().copied());
        rows.flat_map(|row| model.read_float_rows(*table, row..row + 1)).collect()
    };
    (0..tokens.len()).map(look_up).collect()
}

pub fn recall(model: &Model, op: &Recall, x: &Activations, grams: &Activations) -> Activations {
    let (width, [query_norm, key_norm, last_norm]) = (model.graph.tensor(op.value).rows, op.norms);
    let queries = each_normalised(model, query_norm, width, x);
    let (keys, values) =
        (each_normalised(model, key_norm, width, &linear(model, op.key, grams)), linear(model, op.value, grams));
    let gated = |token: usize| {
        let gates = queries[token].chunks(width).zip(keys[token].chunks(width)).map(|(query, key)| {
            let score = dot(query, key) / (width as f32).sqrt();
            sigmoid(score.abs().max(1e-6).sqrt().copysign(score))
        });
        gates.flat_map(|gate| values[token].iter().map(move |value| gate * value)).collect()
    };
    let mut out: Activations = (0..x.len()).map(gated).collect();
    let mixed = convolved(model, op.taps, op.dilation, &each_normalised(model, last_norm, width, &out));
    out.iter_mut().flatten().zip(mixed.iter().flatten()).for_each(|(out, &mixed)| *out += silu(mixed));
    out
}
