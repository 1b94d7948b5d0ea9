//! Runs convolutions and Gated DeltaNet in plain f32, one token after another.

use rayon::prelude::*;

use super::rows::{Activations, add_scaled, dot, normalised, sigmoid, silu};
use crate::Model;
use crate::graph::{Conv, Scan, TensorId};

/// Added to the squared length of a query or key head. No setting changes it.
const LENGTH_EPSILON: f32 = 1e-6;

pub fn conv(model: &Model, op: &Conv, x: &Activations) -> Activations {
    let width = model.graph.tensor(op.taps).rows;
    let products = x.iter().map(|x| x[..width].iter().zip(&x[2 * width..]).map(|(b, x)| b * x).collect()).collect();
    let mut y = convolved(model, op.taps, 1, &products);
    y.iter_mut().flatten().zip(x.iter().flat_map(|x| &x[width..2 * width])).for_each(|(y, c)| *y *= c);
    y
}

pub fn scan(model: &Model, net: &Scan, inputs: &[&Activations]) -> Activations {
    let &Scan { key_heads, value_heads, key_width, value_width, .. } = net;
    let [x, gates, betas, alphas] = [0, 1, 2, 3].map(|input| inputs[input]);
    let [decays, step_biases] = [net.decay, net.step_bias].map(|id| model.read_floats(id));
    let mut qkv = convolved(model, net.convolution, 1, x);
    qkv.iter_mut().flatten().for_each(|x| *x = silu(*x));

    let run_head = |head: usize| -> Activations {
        // A row of values for each key channel.
        let mut state = vec![0.0; key_width * value_width];
        let step = |(token, qkv): (usize, &Vec<f32>)| {
            let query = unit(&qkv[head % key_heads * key_width..][..key_width]);
            let key = unit(&qkv[(key_heads + head % key_heads) * key_width..][..key_width]);
            let value = &qkv[2 * key_heads * key_width + head * value_width..][..value_width];
            let kept = (decays[head] * softplus(alphas[token][head] + step_biases[head])).exp();
            state.iter_mut().for_each(|x| *x *= kept);

            let mut error = value.to_vec();
            state.chunks(value_width).zip(&key).for_each(|(row, &key)| add_scaled(&mut error, -key, row));
            let (rate, mut out) = (sigmoid(betas[token][head]), vec![0.0; value_width]);
            for ((row, key), query) in state.chunks_mut(value_width).zip(key).zip(query) {
                add_scaled(row, key * rate, &error);
                add_scaled(&mut out, query / (key_width as f32).sqrt(), row);
            }
            out
        };
        qkv.iter().enumerate().map(step).collect()
    };
    let heads: Vec<Activations> = (0..value_heads).into_par_iter().map(run_head).collect();
    let joined = (0..x.len()).map(|token| heads.iter().flat_map(|head| &head[token]).copied().collect()).collect();
    let mut out = normalised(model, net.norm, joined);
    let open = if net.has_sigmoid_gate { sigmoid } else { silu };
    out.iter_mut().flatten().zip(gates.iter().flatten()).for_each(|(x, &gate)| *x *= open(gate));
    if net.groups_heads {
        let heads = || (0..key_heads).flat_map(|first| (first..value_heads).step_by(key_heads));
        out = out
            .iter()
            .map(|x| heads().flat_map(|head| &x[head * value_width..][..value_width]).copied().collect())
            .collect();
    }
    out
}

/// Tokens before the first count as zeros.
pub fn convolved(model: &Model, taps: TensorId, dilation: usize, x: &Activations) -> Activations {
    let (weights, taps) = (model.read_floats(taps), model.graph.tensor(taps).cols);
    let convolve = |token: usize| {
        let channel = |(channel, taps): (usize, &[f32])| {
            taps.iter().rev().zip(x[..=token].iter().rev().step_by(dilation)).map(|(tap, x)| tap * x[channel]).sum()
        };
        weights.chunks(taps).enumerate().map(channel).collect()
    };
    (0..x.len()).into_par_iter().map(convolve).collect()
}

fn unit(head: &[f32]) -> Vec<f32> {
    let length = (dot(head, head) + LENGTH_EPSILON).sqrt();
    head.iter().map(|x| x / length).collect()
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
