//! Trains each layer's predictor, and tests it and its rivals on held-out text.

use artifact::profile::{Predictor, Profile, Recall};
use models::Model;
use models::graph::Norm;
use models::predictor::{self, Examples, largest, multiply};
use models::reference::ranking;
use rayon::prelude::*;

use super::samples::LayerExamples;
use super::trials::{self, Trace};
use super::{Profiled, Progress, profiled};

/// With fewer rows than these, a predictor would be noise, and so would its test.
const LEAST_TRAINING: usize = 384;
const LEAST_HELD_OUT: usize = 96;
/// Neurons are many, so this many rows measure their recall well enough.
const NEURON_TESTS: usize = 256;

pub(super) fn add_predictors(
    model: &Model,
    profile: &mut Profile,
    layers: &[LayerExamples],
    progress: &(dyn Fn(Progress) + Sync),
) {
    if layers.iter().any(|layer| layer.training.len() < LEAST_TRAINING || layer.held_out.len() < LEAST_HELD_OUT) {
        return tracing::warn!("the text is too short to train predictors on; give several thousand tokens for those");
    }
    progress(Progress::Training(layers.len()));
    let fit = |layer: &LayerExamples| {
        let fitted = fit(model, layer);
        progress(Progress::Trained);
        fitted
    };
    let (predictors, traces): (Vec<_>, Vec<_>) = layers.par_iter().with_max_len(1).map(fit).unzip();
    for (examples, predictor) in layers.iter().zip(predictors) {
        profile.layers[examples.layer].predictor = Some(predictor);
        profile.predictor_tokens = profile.tokens;
    }
    profile.trials = trials::run(&traces.into_iter().flatten().collect::<Vec<_>>());
}

/// For experts, it also returns what was chosen and guessed in the held-out text.
fn fit(
    model: &Model,
    LayerExamples { layer, norm, training, held_out, .. }: &LayerExamples,
) -> (Predictor, Option<Trace>) {
    let Profiled { router, count, .. } = profiled(&model.graph).nth(*layer).expect("the examples are of this model");
    let weights_of =
        |norm: Option<Norm>| norm.map_or_else(|| vec![1.0; model.graph.width], |norm| model.read_floats(norm.weight));
    let (norm, rates) = (weights_of(*norm), training.rates());
    let mlp = predictor::train(training, &norm);
    let is_dense = router.is_none();
    let rows: Vec<usize> =
        (0..held_out.len()).step_by(if is_dense { held_out.len().div_ceil(NEURON_TESTS) } else { 1 }).collect();
    let guesses = |scores: &dyn Fn(usize) -> Vec<f32>| -> Vec<Vec<u32>> {
        let guess = |&row: &usize| {
            let scores = scores(row);
            let mut best = largest(&scores, held_out.count_fired(row));
            if !is_dense {
                best.sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
            }
            best
        };
        rows.iter().map(guess).collect()
    };
    let (by_mlp, by_rate) = (guesses(&|row| mlp.scores(&held_out.input(row, &norm))), guesses(&|_| rates.clone()));
    let by_router = router.map(|(route, router, own_norm)| {
        let (router, own_norm) = (model.read_floats(router), weights_of(own_norm));
        let rank = ranking(model, route);
        guesses(&|row| rank(&multiply(&router, &held_out.input(row, &own_norm))))
    });
    let recall = Recall {
        mlp: recall(held_out, &rows, &by_mlp),
        hottest: recall(held_out, &rows, &by_rate),
        router: by_router.as_ref().map(|guesses| recall(held_out, &rows, guesses)),
    };
    let trace = by_router.map(|by_router| {
        let chosen = |&row: &usize| (0..count as u32).filter(|&expert| held_out.has_fired(row, expert)).collect();
        Trace { rates, chosen: rows.iter().map(chosen).collect(), by_mlp, by_router }
    });
    (Predictor { hidden: mlp.hidden, parameters: mlp.parameters, recall }, trace)
}

fn recall(examples: &Examples, rows: &[usize], guesses: &[Vec<u32>]) -> f32 {
    let right =
        |(&row, guess): (&usize, &Vec<u32>)| guess.iter().filter(|&&unit| examples.has_fired(row, unit)).count();
    rows.iter().zip(guesses).map(right).sum::<usize>() as f32
        / guesses.iter().map(Vec::len).sum::<usize>().max(1) as f32
}
