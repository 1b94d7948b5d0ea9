//! Runs a graph in plain f32: the yardstick that compiled models are held to.

mod attention;
mod encoder;
mod experts;
mod recurrent;
mod rows;
mod scene;
mod streams;

use std::collections::BTreeMap;

pub use encoder::{Image, embedding, image_rows, logits_with_images};
pub use experts::ranking;
use rayon::prelude::*;
use rows::{Activations, add_scaled, gate, gelu, linear, log_softmax, normalised};
use scene::Scene;

use crate::Model;
use crate::graph::{Activation, Entry, Op, Pointwise};

/// For each layer with experts, the `used` experts of each token in turn.
pub type Choices = BTreeMap<usize, Vec<u32>>;

type Select<'a> = &'a (dyn Fn(usize, &[f32], &mut [f32]) + Sync);

/// The logits that follow each token of one sequence.
///
/// # Panics
///
/// If a token is outside the vocabulary.
pub fn logits(model: &Model, tokens: &[u32]) -> Vec<Vec<f32>> {
    replay(model, tokens, &Choices::new()).0
}

/// The logits when tokens go to the given experts, and the experts that the routers prefer along the way, best first.
///
/// Rounding flips near ties in a router, so a long run is compared on equal choices. Their weights still come from
/// the reference's own scores. A layer that `choices` lacks follows its router.
///
/// # Panics
///
/// If a token or an expert does not exist, or a layer has the wrong number of choices.
pub fn replay(model: &Model, tokens: &[u32], choices: &Choices) -> (Vec<Vec<f32>>, Choices) {
    run_in(model, tokens, &Scene::default(), choices)
}

/// The logits when `select` may change each dense layer's activations, given the layer and a token's normed input.
pub fn selecting(model: &Model, tokens: &[u32], select: Select<'_>) -> Vec<Vec<f32>> {
    run(model, tokens, &Scene::default(), &Choices::new(), select).0
}

/// The drafter's logits for the token after next, at each token but the last. Then come those after each of `guesses`,
/// which it is taken to have made in turn.
///
/// # Panics
///
/// If the model has no drafter, or there are under two tokens.
pub fn draft_logits(model: &Model, tokens: &[u32], guesses: &[u32]) -> Vec<Vec<f32>> {
    let (graph, routed) = (&model.graph, Choices::new());
    let draft = graph.entries.draft.as_ref().expect("the model has a drafter");
    let mut stores = vec![attention::Kept::default(); graph.stores.len()];
    let mut run = |entry, tokens: &[u32], states: &Activations| {
        run_entry(model, entry, (tokens, states, &Scene::default()), &mut stores, &routed, &|_, _, _| ())
    };
    if draft.entry.state().is_none() {
        return run(&draft.entry, &[tokens, guesses].concat(), &Vec::new()).logits.split_off(1);
    }
    let mut states = run(&graph.entries.decode, &tokens[..tokens.len() - 1], &Vec::new()).states;
    let mut tokens = tokens[1..].to_vec();
    let Outcome { mut logits, states: mut own, .. } = run(&draft.entry, &tokens, &states);
    for &guess in guesses {
        let carried = own.split_off(own.len() - 1);
        let kept = tokens.len() - usize::from(!graph.drafter_stores());
        tokens.splice(kept.., [guess]);
        states.splice(kept.., draft.carry.map_or(carried.clone(), |carry| linear(model, carry, &carried)));
        let mut outcome = run(&draft.entry, &tokens, &states);
        logits.extend(outcome.logits.pop());
        own = outcome.states;
    }
    logits
}

struct Outcome {
    logits: Activations,
    /// What a drafter goes on from.
    states: Activations,
    preferred: Choices,
}

fn run_in(model: &Model, tokens: &[u32], scene: &Scene, choices: &Choices) -> (Vec<Vec<f32>>, Choices) {
    run(model, tokens, scene, choices, &|_, _, _| ())
}

fn run(
    model: &Model,
    tokens: &[u32],
    scene: &Scene,
    choices: &Choices,
    select: Select<'_>,
) -> (Vec<Vec<f32>>, Choices) {
    let mut stores = vec![attention::Kept::default(); model.graph.stores.len()];
    let outcome =
        run_entry(model, &model.graph.entries.decode, (tokens, &Vec::new(), scene), &mut stores, choices, select);
    (outcome.logits, outcome.preferred)
}

fn run_entry(
    model: &Model,
    entry: &Entry,
    (tokens, given, scene): (&[u32], &Activations, &Scene),
    stores: &mut [attention::Kept],
    choices: &Choices,
    select: Select<'_>,
) -> Outcome {
    let (mut preferred, mut states, carried) = (Choices::new(), Activations::new(), entry.carried());
    let mut values: Vec<Activations> = Vec::new();
    let last_readers: BTreeMap<_, _> =
        entry.values().flat_map(|(value, node)| node.inputs.iter().map(move |&input| (input, value))).collect();
    for (value, node) in entry.values() {
        let inputs: Vec<&Activations> = node.inputs.iter().map(|input| &values[input.0]).collect();
        let result = match &node.op {
            &Op::Lookup(table) => {
                let look_up = |&token: &u32| model.read_float_rows(table, token as usize..token as usize + 1);
                let mut rows: Activations = tokens.iter().map(look_up).collect();
                model.graph.folding(table).inspect(|hadamard| rows.iter_mut().for_each(|x| hadamard.undo(x)));
                scene.given.iter().filter(|_| value.0 == 0).for_each(|(&at, row)| rows[at].clone_from(row));
                rows
            }
            Op::Patches => scene.given.values().cloned().collect(),
            Op::Place(op) => scene.place(model, op),
            &Op::Merge(group) => inputs[0].chunks(group).map(<[_]>::concat).collect(),
            Op::State => given.clone(),
            Op::Grams(op) => streams::grams(model, op, tokens),
            Op::Blend(op) => streams::blend(model, op, inputs[0]),
            Op::Recall(op) => streams::recall(model, op, inputs[0], inputs[1]),
            &Op::Norm(norm) => normalised(model, norm, inputs[0].clone()),
            &Op::Linear(matrix) => linear(model, matrix, inputs[0]),
            &Op::Map(pointwise) => map(model, pointwise, &inputs),
            Op::Attend(op) => attention::attend(model, op, &inputs, scene, &mut stores[op.store.0]),
            Op::Latent(op) => attention::latent(model, op, inputs[0], inputs[1]),
            Op::Conv(op) => recurrent::conv(model, op, inputs[0]),
            Op::Scan(op) => recurrent::scan(model, op, &inputs),
            Op::Route(op) => {
                let (weights, own) = experts::route(model, op, inputs[0], choices.get(&node.layer).map(Vec::as_slice));
                preferred.insert(node.layer, own);
                weights
            }
            Op::Mlp(op) if inputs.len() == 2 => experts::mix(model, op, inputs[0], inputs[1]),
            Op::Mlp(op) => {
                let mut hidden = experts::neurons(model, op, (0, 1), inputs[0]);
                hidden.par_iter_mut().zip(inputs[0]).for_each(|(hidden, x)| select(node.layer, x, hidden));
                linear(model, op.ffn.down, &hidden)
            }
        };
        if carried.is_some_and(|(carried, _)| carried == value) {
            states.clone_from(&result);
        }
        values.push(result);
        node.inputs.iter().filter(|input| last_readers[input] == value).for_each(|input| values[input.0] = Vec::new());
    }
    Outcome { logits: values.pop().unwrap_or_default(), states, preferred }
}

fn map(model: &Model, pointwise: Pointwise, inputs: &[&Activations]) -> Activations {
    let constants = match pointwise {
        Pointwise::ScaleBy(tensor) | Pointwise::Shift(tensor) | Pointwise::ScaleEach(tensor) => {
            model.read_floats(tensor)
        }
        Pointwise::NormEach { norm, run } => return streams::each_normalised(model, norm, run, inputs[0]),
        _ => Vec::new(),
    };
    let mut rows = inputs[0].clone();
    for (token, row) in rows.iter_mut().enumerate() {
        match pointwise {
            Pointwise::Add => add_scaled(row, 1.0, &inputs[1][token]),
            Pointwise::Gate(activation) => {
                row.iter_mut().zip(&inputs[1][token]).for_each(|(x, &up)| *x = gate(activation, *x, up));
            }
            Pointwise::Scale(factor) => row.iter_mut().for_each(|x| *x *= factor),
            Pointwise::ScaleBy(_) => row.iter_mut().for_each(|x| *x *= constants[0]),
            Pointwise::Shift(_) => add_scaled(row, 1.0, &constants),
            Pointwise::SoftCap(cap) => row.iter_mut().for_each(|x| *x = cap * (*x / cap).tanh()),
            Pointwise::Slice { start, width } => *row = row[start..][..width].to_vec(),
            Pointwise::Repeat(times) => *row = row.repeat(times),
            Pointwise::Weigh { run } => row.iter_mut().enumerate().for_each(|(at, x)| *x *= inputs[1][token][at / run]),
            Pointwise::AddAt { start, .. } => add_scaled(&mut row[start..], 1.0, &inputs[1][token]),
            Pointwise::Centre => {
                let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / row.len() as f64;
                row.iter_mut().for_each(|x| *x -= mean as f32);
            }
            Pointwise::Gelu { is_exact: true } => row.iter_mut().for_each(|x| *x = gelu(*x)),
            Pointwise::Gelu { is_exact: false } => row.iter_mut().for_each(|x| *x = gate(Activation::Gelu, *x, 1.0)),
            Pointwise::Clamp([low, high]) => row.iter_mut().for_each(|x| *x = x.clamp(low, high)),
            Pointwise::ScaleEach(_) => row.iter_mut().zip(&constants).for_each(|(x, factor)| *x *= factor),
            Pointwise::NormEach { .. } => unreachable!("it has been done"),
        }
    }
    rows
}

/// The KL divergence, in nats, from the distribution of the `reference` logits to that of the `other`.
pub fn kl(reference: &[f32], other: &[f32]) -> f64 {
    assert_eq!(reference.len(), other.len(), "the vocabularies differ");
    log_softmax(reference).zip(log_softmax(other)).map(|(p, q)| p.exp() * (p - q)).sum()
}
