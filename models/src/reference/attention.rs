//! Runs attention in plain f32.

use rayon::prelude::*;

use super::rows::{Activations, add_scaled, dot, linear_of, log_softmax, normalised, normalised_by, sigmoid};
use super::scene::Scene;
use crate::Model;
use crate::graph::{Attend, Indexer, Latent, Rotary, Sight};

/// What a store holds, for every position.
#[derive(Clone, Default)]
pub struct Kept {
    keys: Activations,
    values: Activations,
}

pub fn attend(model: &Model, op: &Attend, inputs: &[&Activations], scene: &Scene, kept: &mut Kept) -> Activations {
    let width = op.head_width;
    let store = model.graph.store(op.store);
    let chosen = op.indexer.map(|indexer| choose(model, &indexer, model.graph.rotary(op.rotary), inputs[3], inputs[4]));
    let mut inputs: Vec<Activations> = inputs.iter().take(3).map(|&x| x.clone()).collect();
    for (x, &bias) in inputs.iter_mut().zip(&op.biases) {
        let bias = model.read_floats(bias);
        x.iter_mut().for_each(|x| add_scaled(x, 1.0, &bias));
    }
    let turns = |position: usize| scene.spot(position).turns;
    let finished = |x: Activations, norm: usize| {
        let mut x = if let Some(&norm) = op.norms.get(norm) { normalised(model, norm, x) } else { x };
        for (position, x) in x.iter_mut().enumerate() {
            x.chunks_mut(width).for_each(|head| turn(model.graph.rotary(op.rotary), turns(position), head));
        }
        x
    };
    if let [_, keys, ..] = &inputs[..] {
        let values = inputs[inputs.len() - 1].clone();
        kept.keys = finished(keys.clone(), 1);
        kept.values = match op.value_norm {
            Some(epsilon) => normalised_by(&vec![1.0; width], epsilon, values),
            None => values,
        };
    }
    let mut queries = inputs.swap_remove(0);
    let mut gates = Activations::new();
    if op.gated {
        let alternate =
            |x: &[f32], first| x.chunks(width).skip(first).step_by(2).flatten().copied().collect::<Vec<_>>();
        (queries, gates) = queries.iter().map(|x| (alternate(x, 0), alternate(x, 1))).unzip();
    }
    let sinks = op.sinks.map(|sinks| model.read_floats(sinks)).unwrap_or_default();
    let group = op.heads / store.heads();
    let mix = |(position, query): (usize, &Vec<f32>)| {
        let last = match op.sight {
            Sight::Earlier => position,
            Sight::Images => scene.spot(position).image_end,
            Sight::Whole => kept.keys.len() - 1,
        };
        let seen = store.window().map_or(0, |window| (position + 1).saturating_sub(window))..=last;
        let seen = chosen.as_ref().map_or_else(|| seen.collect(), |chosen| chosen[position].clone());
        let growth = op.ramp.map_or(0.0, |ramp| ramp.slope * ((position / ramp.interval) as f32).ln_1p());
        let mut mixed = vec![0.0; query.len()];
        for (head, (query, out)) in query.chunks(width).zip(mixed.chunks_mut(width)).enumerate() {
            let shared = head / group * width..(head / group + 1) * width;
            let score = |key: &Vec<f32>| op.scale * (1.0 + growth) * dot(query, &key[shared.clone()]);
            let scores: Vec<f32> =
                seen.iter().map(|&at| score(&kept.keys[at])).chain(sinks.get(head).copied()).collect();
            for (log_share, value) in log_softmax(&scores).zip(seen.iter().map(|&at| &kept.values[at])) {
                add_scaled(out, log_share.exp() as f32, &value[shared.clone()]);
            }
        }
        mixed
    };
    let mut mixed: Activations = finished(queries, 0).par_iter().enumerate().map(mix).collect();
    mixed.iter_mut().flatten().zip(gates.iter().flatten()).for_each(|(x, &gate)| *x *= sigmoid(gate));
    mixed
}

/// The positions that each row sees. Of blocks with equal scores, the earlier is taken.
fn choose(
    model: &Model,
    indexer: &Indexer,
    rotary: &Rotary,
    queries: &Activations,
    keys: &Activations,
) -> Vec<Vec<usize>> {
    let (&Indexer { block, budget, norms, .. }, width) = (indexer, model.graph.tensor(indexer.norms[0].weight).cols);
    let mean = |keys: &[Vec<f32>]| (0..width).map(|at| keys.iter().map(|key| key[at] / block as f32).sum()).collect();
    let mut keys = normalised(model, norms[1], keys.chunks_exact(block).map(mean).collect());
    keys.iter_mut().enumerate().for_each(|(index, key)| rotate(rotary, index * block, key));
    let seen = |(position, mut queries): (usize, Vec<f32>)| {
        queries.chunks_mut(width).for_each(|query| rotate(rotary, position, query));
        let score = |key: &Vec<f32>| queries.chunks(width).map(|query| dot(query, key).max(0.0)).sum::<f32>();
        let mut ranked: Vec<(usize, f32)> = keys[..(position + 1) / block].iter().map(score).enumerate().collect();
        let unfinished = ranked.len() * block..=position;
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let best = ranked.into_iter().take(budget / block).flat_map(|(index, _)| index * block..(index + 1) * block);
        best.chain(unfinished).collect()
    };
    normalised(model, norms[0], queries.clone()).into_par_iter().enumerate().map(seen).collect()
}

pub fn latent(model: &Model, op: &Latent, queries: &Activations, keys: &Activations) -> Activations {
    let rotary = model.graph.rotary(op.rotary);
    let turned = 2 * rotary.frequencies.len();
    let own = model.graph.tensor(op.absorb).cols;
    let latent = model.graph.tensor(op.expand).cols;
    let channels = |x: &Activations, start: usize, width: usize| -> Activations {
        x.iter().map(|x| x[start..][..width].to_vec()).collect()
    };
    let rotated = |mut x: Activations| {
        x.iter_mut().enumerate().for_each(|(position, x)| rotate(rotary, position, x));
        x
    };
    let latents = normalised(model, op.norm, channels(keys, 0, latent));
    let turned_keys = rotated(channels(keys, latent, turned));
    let mut results = vec![Vec::new(); queries.len()];
    for head in 0..op.heads {
        let start = head * (own + turned);
        let absorbed = linear_of(model, op.absorb, (head, op.heads), &channels(queries, start, own));
        let turned_queries = rotated(channels(queries, start + own, turned));
        let mix = |position: usize| {
            let score =
                |at: usize| dot(&absorbed[position], &latents[at]) + dot(&turned_queries[position], &turned_keys[at]);
            let scores: Vec<f32> = (0..=position).map(|at| op.scale * score(at)).collect();
            let mut mixed = vec![0.0; latent];
            log_softmax(&scores)
                .zip(&latents)
                .for_each(|(log, latent)| add_scaled(&mut mixed, log.exp() as f32, latent));
            mixed
        };
        let mixed: Activations = (0..queries.len()).into_par_iter().map(mix).collect();
        let expanded = linear_of(model, op.expand, (head, op.heads), &mixed);
        results.iter_mut().zip(expanded).for_each(|(result, more)| result.extend(more));
    }
    results
}

fn rotate(rotary: &Rotary, position: usize, head: &mut [f32]) {
    turn(rotary, [position; 3], head);
}

/// By a position along each axis.
fn turn(rotary: &Rotary, turns: [usize; 3], head: &mut [f32]) {
    for (pair, frequency) in rotary.frequencies.iter().enumerate() {
        let position = turns[rotary.axes.get(pair).map_or(0, |&axis| axis.into())];
        let (a, b) =
            if rotary.adjacent_pairs { (2 * pair, 2 * pair + 1) } else { (pair, pair + rotary.frequencies.len()) };
        let (sin, cos) = ((position + usize::from(rotary.is_ahead)) as f32 * frequency).sin_cos();
        let (x, y) = (head[a] * rotary.magnitude, head[b] * rotary.magnitude);
        (head[a], head[b]) = (x * cos - y * sin, x * sin + y * cos);
    }
}
