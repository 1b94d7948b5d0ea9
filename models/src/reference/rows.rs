//! The arithmetic that the reference's operations share.

use std::ops::Range;

use rayon::prelude::*;

use crate::Model;
use crate::graph::{Activation, Norm, TensorId};

/// A vector for each token.
pub type Activations = Vec<Vec<f32>>;

/// Rows that one task dequantises and keeps in cache while every token passes by.
const TASK_ROWS: usize = 32;

pub fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let top = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let log_total = top + logits.iter().map(|&x| (f64::from(x) - top).exp()).sum::<f64>().ln();
    logits.iter().map(move |&x| f64::from(x) - log_total)
}

/// Normalises each run of channels as wide as the norm: the whole vector, or each head.
pub fn normalised(model: &Model, norm: Norm, x: Activations) -> Activations {
    normalised_by(&model.read_floats(norm.weight), norm.epsilon, x)
}

pub fn normalised_by(weights: &[f32], epsilon: f32, mut x: Activations) -> Activations {
    for run in x.iter_mut().flat_map(|x| x.chunks_mut(weights.len())) {
        let scale = (dot(run, run) / run.len() as f32 + epsilon).sqrt().recip();
        run.iter_mut().zip(weights).for_each(|(x, weight)| *x *= scale * weight);
    }
    x
}

pub fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

pub fn silu(x: f32) -> f32 {
    x / (1.0 + (-x).exp())
}

pub fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x * std::f32::consts::FRAC_1_SQRT_2))
}

pub fn gate(activation: Activation, gate: f32, up: f32) -> f32 {
    match activation {
        Activation::Silu => silu(gate) * up,
        Activation::Gelu => {
            let inner = std::f32::consts::FRAC_2_PI.sqrt() * (gate + 0.044_715 * gate.powi(3));
            0.5 * gate * (1.0 + inner.tanh()) * up
        }
        Activation::ClampedSilu => gate.min(7.0) * sigmoid(1.702 * gate.min(7.0)) * (up.clamp(-7.0, 7.0) + 1.0),
    }
}

/// The product with one of the `count` matrices whose rows a tensor holds.
pub fn linear_of(model: &Model, id: TensorId, (index, count): (usize, usize), x: &Activations) -> Activations {
    let rows = model.graph.tensor(id).rows / count;
    linear_rows(model, id, index * rows..(index + 1) * rows, x)
}

pub fn linear(model: &Model, id: TensorId, x: &Activations) -> Activations {
    linear_rows(model, id, 0..model.graph.tensor(id).rows, x)
}

fn linear_rows(model: &Model, id: TensorId, range: Range<usize>, x: &Activations) -> Activations {
    if x.is_empty() {
        return Vec::new();
    }
    let folded = model.graph.folding(id).map(|hadamard| {
        let mut x = x.clone();
        x.iter_mut().for_each(|x| hadamard.apply(x));
        x
    });
    let x = folded.as_ref().unwrap_or(x);
    let (rows, cols) = (range.len(), model.graph.tensor(id).cols);
    let mut y = vec![vec![0.0; rows]; x.len()];
    // A task owns its rows' outputs for every token.
    let mut tasks: Vec<Vec<&mut [f32]>> = (0..rows.div_ceil(TASK_ROWS)).map(|_| Vec::with_capacity(x.len())).collect();
    for y in &mut y {
        tasks.iter_mut().zip(y.chunks_mut(TASK_ROWS)).for_each(|(task, outputs)| task.push(outputs));
    }
    tasks.into_par_iter().enumerate().for_each(|(task, outputs)| {
        let first = range.start + task * TASK_ROWS;
        let weights = model.read_float_rows(id, first..range.end.min(first + TASK_ROWS));
        for (x, outputs) in x.iter().zip(outputs) {
            outputs.iter_mut().zip(weights.chunks(cols)).for_each(|(y, row)| *y = dot(row, x));
        }
    });
    y
}

pub fn add_scaled(sum: &mut [f32], scale: f32, x: &[f32]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += scale * x);
}

/// Separate sums let the loop vectorise, and lose less to rounding than one.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 32;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
