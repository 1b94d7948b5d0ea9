//! What recording counts, what the predictors learn, and what looking ahead does to the cache of experts.

use std::sync::{Arc, mpsc};

use artifact::profile::{self as stored, Guesser};
use artifact::{Action, Artifact, EXPERT_CHOICES, Queue, Step};
use compiler::{Compilation, Predictor, Profile, Source, Split, Target};
use engine::{Engine, Settings};
use models::Model;
use models::graph::{Mlp, Op};
use models::predictor::multiply;
use models::synthetic::{Spec, write_gguf};

use crate::experts::assert_matches_replay;
use crate::rig::{SHORT, Way, cpu_paths, logits, logits_watching, on, open, random_tokens, real_gpu, simulated};

/// Tests draw from so few tokens that a short text shows a predictor all of them.
const TOKENS: usize = 40;

/// With attention silenced, all that fires is a function of the token alone.
fn without_attention(spec: &Spec) -> Source {
    let (file, mut tensors) = (tempfile::NamedTempFile::new().unwrap(), spec.tensors().unwrap());
    tensors.iter_mut().filter(|tensor| tensor.name.contains("attn_output")).for_each(|tensor| tensor.data.fill(0));
    write_gguf(file.path(), &spec.metadata().unwrap(), &tensors).unwrap();
    open(file.path())
}

fn dense(kind: &'static str) -> Source {
    without_attention(&Spec { width: 64, ffn: 160, head_width: 16, types: vec![kind], ..Spec::default() })
}

fn mixture() -> Source {
    let spec = Spec { architecture: "qwen3moe", layers: 3, width: 64, ffn: 32, head_width: 16, ..Spec::default() };
    without_attention(&Spec { experts: 16, experts_used: 2, ..spec })
}

/// Each layer's normed input and activations.
fn activations(model: &Model, token: u32) -> Vec<[Vec<f32>; 2]> {
    let (width, mut layers) = (model.graph.width, vec![]);
    let mut stream = model.read_floats(model.graph.embedding())[token as usize * width..][..width].to_vec();
    let entry = &model.graph.entries.decode;
    for node in &entry.nodes {
        let Op::Mlp(Mlp { ffn: op, .. }) = &node.op else { continue };
        let (norm, _) = entry.norm_behind(node.inputs[0]).unwrap();
        let rms = (stream.iter().map(|x| x * x).sum::<f32>() / width as f32 + norm.epsilon).sqrt();
        let normed: Vec<f32> = stream.iter().zip(model.read_floats(norm.weight)).map(|(x, w)| x * w / rms).collect();
        let [gate, up] = [op.gate, op.up].map(|id| multiply(&model.read_floats(id), &normed));
        let hidden: Vec<f32> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        stream.iter_mut().zip(multiply(&model.read_floats(op.down), &hidden)).for_each(|(x, more)| *x += more);
        layers.push([normed, hidden]);
    }
    layers
}

/// The sum of all that an engine reports while it is used, and when it is dropped.
fn recorded(artifact: &Arc<Artifact>, settings: &Settings, work: impl FnOnce(&mut Engine)) -> stored::Profile {
    let (reports, counts) = mpsc::channel();
    work(&mut Engine::load(artifact, &Settings { reports: Some(reports), ..settings.clone() }).unwrap());
    let mut profile = counts.recv().unwrap();
    counts.iter().for_each(|more| profile.merge(more));
    profile
}

fn split_ways() -> Vec<Way> {
    let both = |split| on("2x1050ti").split(split).hot(0.4);
    vec![on("1050ti").hot(0.4), both(Split::Layers), both(Split::Neurons)]
}

pub fn check_neuron_counts(kind: &'static str, ways: &[Way], settings: &[Settings]) {
    let (source, tokens) = (dense(kind), random_tokens(SHORT.iter().sum(), TOKENS, 1));
    let truth: Vec<_> = tokens.iter().map(|&token| activations(&source.model, token)).collect();
    for way in ways {
        let artifact = way.compile(&source);
        for settings in settings {
            let usual = logits(&mut Engine::load(&artifact, settings).unwrap(), &tokens, SHORT);
            let profile = recorded(&artifact, settings, |engine| {
                let first = logits(engine, &tokens, SHORT);
                engine.report().unwrap();
                assert!(first == usual && logits(engine, &tokens[..], &[1, 40]).len() == tokens.len(), "{way:?}");
            });
            assert_eq!((profile.tokens, profile.passages.len()), (2 * tokens.len() as u64, 0));
            for (index, layer) in profile.layers.iter().enumerate() {
                for neuron in 0..layer.count {
                    let values = || truth.iter().map(|layers| layers[index][1][neuron].abs());
                    let mean = |power: i32| values().map(|x| x.powi(power)).sum::<f32>() / tokens.len() as f32;
                    let ratios = [layer.strengths[neuron] / mean(2), layer.rates[neuron] * mean(2) / mean(1).powi(2)];
                    assert!(
                        ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.15),
                        "{way:?} {index} {neuron}: {ratios:?}"
                    );
                }
            }
        }
    }
}

pub fn check_expert_counts(ways: &[Way], settings: &[Settings]) {
    let (source, tokens) = (mixture(), random_tokens(SHORT.iter().sum(), TOKENS, 1));
    for (way, settings) in ways.iter().flat_map(|way| settings.iter().map(move |settings| (way, settings))) {
        let mut sums = [[[0.0; 2]; 16]; 3];
        let profile = recorded(&way.compile(&source), settings, |engine| {
            logits_watching(engine, &tokens, SHORT, |engine, rows| {
                for (layer, sums) in sums.iter_mut().enumerate() {
                    let choices = engine.probe(&format!("{EXPERT_CHOICES}{layer}")).unwrap().unwrap();
                    for &[expert, weight] in &choices.as_chunks::<4>().0.as_chunks().0[..2 * rows] {
                        let [times, weights] = &mut sums[u32::from_le_bytes(expert) as usize];
                        (*times, *weights) = (*times + 1.0, *weights + f32::from_le_bytes(weight));
                    }
                }
            });
        });
        for (layer, sums) in profile.layers.iter().zip(sums) {
            let found = layer.rates.iter().zip(&layer.strengths).flat_map(|(&rate, &weight)| [rate, weight]);
            let mut errors = found.zip(sums.concat()).map(|(mean, sum)| mean * tokens.len() as f32 - sum);
            assert!(errors.all(|error| error.abs() < 1e-3), "{way:?}: {layer:?} against {sums:?}");
        }
    }
}

#[test]
fn counts_are_right_on_each_cpu_path() {
    ["Q8_0", "F16"].into_iter().for_each(|kind| check_neuron_counts(kind, &[on("cpu")], &cpu_paths()));
    check_expert_counts(&[on("cpu")], &cpu_paths());
}

#[test]
fn counts_are_right_on_simulated_gpus() {
    check_neuron_counts("Q8_0", &split_ways(), &simulated());
    check_neuron_counts("F16", &split_ways()[..1], &simulated());
    check_expert_counts(&split_ways(), &simulated());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn counts_are_right_on_a_real_gpu() {
    ["Q8_0", "F16"].into_iter().for_each(|kind| check_neuron_counts(kind, &split_ways(), &real_gpu()));
    check_expert_counts(&split_ways(), &real_gpu());
}

fn measured(source: &Source, way: &Way, settings: &Settings, passages: &[Vec<u32>]) -> Profile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let compilation = Compilation::plan(source, &Target::parse(&way.target).unwrap(), &way.options).unwrap();
    compilation.with_samples().write(file.path(), &mut |_| ()).unwrap();
    let artifact = Arc::new(Artifact::open(file.path()).unwrap());
    Profile::measure(&source.model, &artifact, settings, passages, &|_| ()).unwrap()
}

fn passages(lengths: &[usize]) -> Vec<Vec<u32>> {
    lengths.iter().zip(1..).map(|(&length, seed)| random_tokens(length, TOKENS, seed)).collect()
}

fn check_dense_predictors(way: &Way, settings: &Settings) {
    let source = dense("Q8_0");
    let profile = measured(&source, way, settings, &passages(&[400, 201, 400]));
    for (index, layer) in profile.stored().layers.iter().enumerate() {
        let (mlp, recall) = (profile.predictor(index).unwrap(), layer.predictor.as_ref().unwrap().recall);
        assert!((45_000..55_000).contains(&mlp.parameters.len()));
        assert!(recall.mlp > 0.85 && recall.hottest < 0.5, "{way:?}: {recall:?}");
        let [normed, hidden] = &activations(&source.model, 7)[index];
        let strongest = models::predictor::largest(&hidden.iter().map(|x| x.abs()).collect::<Vec<_>>(), 10);
        let scores = mlp.scores(normed);
        assert!(strongest.iter().all(|&neuron| scores[neuron as usize] > 0.0), "{way:?}, layer {index}");
    }
}

#[test]
fn a_dense_predictor_names_the_strongest_neurons() {
    check_dense_predictors(&on("cpu"), &Settings::default());
    check_dense_predictors(&on("2x1050ti").split(Split::Layers).hot(0.4), &simulated()[0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_dense_predictor_is_trained_on_a_real_gpu() {
    split_ways().iter().for_each(|way| check_dense_predictors(way, &real_gpu()[0]));
}

fn guessing(mut way: Way, predictor: Predictor) -> Way {
    way.options.predictor = predictor;
    way
}

fn profiled_mixture() -> Source {
    let source = mixture();
    let profile = measured(&source, &on("cpu"), &Settings::default(), &passages(&[400, 200, 400]));
    let mut source = source;
    source.profile = Some(profile);
    source
}

fn check_lookahead(settings: &Settings) {
    let source = profiled_mixture();
    let traffic = |way: Way, tokens: &[u32], steps: &[usize]| {
        let mut engine = Engine::load(&way.compile(&source), settings).unwrap();
        assert_matches_replay(&mut engine, &source.model, tokens, steps, &format!("{way:?}"));
        engine.expert_traffic().unwrap().unwrap()
    };
    // This is the passage that the trials were run on, so the kernels must do what those did.
    let (held_out, trials) = (&passages(&[400, 200])[1], &source.profile.as_ref().unwrap().stored().trials);
    let ways = [Predictor::Off, Predictor::On, Predictor::Router].map(|mode| guessing(on("1050ti").hot(0.25), mode));
    let [off, mlp, router] = ways.map(|way| traffic(way, held_out, &[1]));
    assert!(off.wanted == mlp.wanted && mlp.link_bytes > off.link_bytes && router.missed < off.missed);
    let missed = |guesser: Option<Guesser>| {
        let own =
            trials.iter().filter(move |trial| trial.resident == 0.25 && trial.lookahead.map(|way| way.0) == guesser);
        own.map(|trial| trial.missed)
    };
    for (found, guesser) in [(mlp, Guesser::Mlp), (router, Guesser::Router)] {
        let (spared, without) = ((off.missed - found.missed) as f32 / 400.0, missed(None).next().unwrap());
        assert!(missed(Some(guesser)).any(|with| (without - with - spared).abs() < 0.08), "{spared} in {trials:?}");
    }
    for (way, mode) in split_ways().into_iter().zip([Predictor::On, Predictor::Router, Predictor::On]) {
        traffic(guessing(way, mode), &held_out[..40], &[1, 1, 19, 2, 3, 8, 1]);
    }
}

#[test]
fn looking_ahead_spares_misses_and_changes_no_result() {
    check_lookahead(&simulated()[0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn looking_ahead_on_a_real_gpu() {
    real_gpu().iter().for_each(check_lookahead);
}

/// Each signal, and each launch outside a layer's graph, is paid for in every layer of every token.
#[test]
fn a_layer_signals_the_host_once_and_swaps_only_after_its_answer() {
    let program = guessing(on("1050ti").hot(0.25), Predictor::Router).compile(&mixture()).program().unwrap();
    for schedule in program.phases().0 {
        let event = |step: &Step| match (step.queue, &step.action) {
            (Queue::Host, Action::Wait(_)) => Some("wait"),
            (Queue::Host, Action::Signal(_)) => Some("answer"),
            (_, &Action::Gather { evicts, .. }) => Some(if evicts { "fetch" } else { "swap" }),
            _ => None,
        };
        let events = Vec::from_iter(schedule.body.iter().filter_map(event).skip_while(|&event| event == "answer"));
        assert_eq!(events.join(" "), vec!["fetch wait answer"; program.banks.len()].join(" swap "));
    }
}

#[test]
fn auto_looks_ahead_only_where_misses_cost_more_than_guesses() {
    let source = profiled_mixture();
    let chosen = |way: Way, gbps: f64| {
        let mut target = Target::parse(&way.target).unwrap();
        // These experts are tiny, so only a machine that is as much slower waits for them.
        (target.cards[0].link_gbps, target.cards[0].memory_gbps, target.host.read_gbps) = (gbps, gbps, gbps);
        Compilation::plan(&source, &target, &way.options).unwrap().summary().predictor
    };
    let small = on("1050ti").hot(0.25);
    assert_eq!([chosen(small.clone(), 0.01), chosen(small.clone(), 10.0)], [Some(Guesser::Mlp), None]);
    assert_eq!(chosen(guessing(small.clone(), Predictor::Off), 0.01), None);
    assert_eq!([chosen(small.no_stream(), 0.01), chosen(on("1050ti"), 0.01)], [None; 2]);
}
