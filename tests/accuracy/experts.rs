//! Mixtures of experts and Gated DeltaNet.
//!
//! Rounding flips a near tie in a router now and then, so the reference replays the engine's choice of experts.

use artifact::EXPERT_CHOICES;
use compiler::Split;
use engine::{Engine, Row, Settings, Stepper};
use models::Model;
use models::reference::{self, Choices};
use models::synthetic::Spec;

use crate::rig::{
    BOUND, Divergence, SHORT, Subject, Way, cpu_paths, logits, on, random_tokens, real_gpu, shuffled_pages, simulated,
};

/// Prefill, then decoding that evicts all the time, then prefill again beside a cache that has changed.
pub const EVICTING: &[usize] = &[512, 1, 1, 2, 1, 8, 1, 3, 1, 1, 1, 1, 40, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 4, 1, 1, 1];

/// Runs the tokens as [`logits`] does, and holds the results to the reference for long runs.
pub fn assert_matches_replay(engine: &mut Engine, model: &Model, tokens: &[u32], steps: &[usize], what: &str) {
    assert_near_replay(engine, model, tokens, steps, BOUND, what);
}

pub fn assert_near_replay(
    engine: &mut Engine,
    model: &Model,
    tokens: &[u32],
    steps: &[usize],
    bound: Divergence,
    what: &str,
) {
    let flipped = flipped_in_replay(engine, model, tokens, steps, bound, what);
    assert!(flipped < most_flipped(tokens), "{what}: the choices differ on {flipped} of the tokens");
}

/// A short run has too few tokens to measure the rate closely.
pub fn most_flipped(tokens: &[u32]) -> f64 {
    if tokens.len() >= 500 { 0.12 } else { 0.3 }
}

/// Holds the logits within `bound`, and gives the share of tokens for which the reference would choose other experts.
pub fn flipped_in_replay(
    engine: &mut Engine,
    model: &Model,
    tokens: &[u32],
    steps: &[usize],
    bound: Divergence,
    what: &str,
) -> f64 {
    let layers = model.graph.routes().map(|(layer, route)| (layer, route.used));
    let (layers, mut choices): (Vec<_>, _) = (layers.collect(), Choices::new());
    let found = crate::rig::logits_watching(engine, tokens, steps, |engine, rows| {
        for &(layer, used) in &layers {
            let probe = engine.probe(&format!("{EXPERT_CHOICES}{layer}")).unwrap().unwrap();
            let experts =
                probe.chunks(8).take(rows * used).map(|pair| u32::from_le_bytes(pair[..4].try_into().unwrap()));
            choices.entry(layer).or_default().extend(experts);
        }
    });
    let (expected, own) = reference::replay(model, tokens, &choices);
    let differs = |token: usize| {
        layers.iter().any(|&(layer, used)| {
            let [ours, theirs] = [&choices, &own].map(|choices| &choices[&layer][token * used..][..used]);
            ours.iter().any(|expert| !theirs.contains(expert))
        })
    };
    let flipped = (0..tokens.len()).filter(|&token| differs(token)).count() as f64 / tokens.len() as f64;
    let mut each: Vec<f64> =
        expected.iter().zip(&found).map(|(expected, found)| reference::kl(expected, found)).collect();
    each.sort_by(f64::total_cmp);
    let (mean, worst) = (each.iter().sum::<f64>() / each.len() as f64, each[each.len() * 99 / 100]);
    Divergence { mean, worst }
        .assert_within(bound, &format!("{what}, {:.1}% flipped, 99th percentile", 100.0 * flipped));
    flipped
}

pub fn hybrid() -> Spec {
    Spec {
        architecture: "qwen35moe",
        width: 128,
        ffn: 64,
        head_width: 64,
        experts: 12,
        experts_used: 3,
        key_heads: 3,
        value_heads: 6,
        state_width: 32,
        attention_interval: 2,
        types: vec!["Q8_0", "Q4_0", "F16", "Q5_1", "MXFP4"],
        ..Spec::default()
    }
}

pub fn specs() -> Vec<Spec> {
    let mixture = Spec { layers: 1, ffn: 256, experts: 5, experts_used: 2, ..Spec::default() };
    vec![
        hybrid(),
        Spec {
            architecture: "qwen3moe",
            types: vec!["Q4_K", "IQ3_S", "IQ2_S", "Q6_K", "IQ3_XXS", "IQ1_M", "IQ2_XS"],
            ..mixture.clone()
        },
        Spec { types: vec!["NVFP4", "Q1_0", "TQ1_0", "Q2_0", "TQ2_0"], experts: 3, ..mixture.clone() },
        Spec { width: 64, ffn: 96, head_width: 16, types: vec!["BF16"], ..mixture },
        Spec {
            architecture: "qwen35",
            experts: 0,
            experts_used: 0,
            key_heads: 1,
            value_heads: 2,
            state_width: 128,
            ..hybrid()
        },
    ]
}

/// Caches from no slot to all, adaptive and fixed.
pub fn cache_ways() -> Vec<Way> {
    let small = on("1050ti");
    vec![
        small.clone(),
        small.clone().hot(0.0),
        small.clone().hot(0.09),
        small.hot(0.5).no_stream(),
        on("h100"),
        on("h100").hot(0.4),
    ]
}

fn several_gpus() -> Vec<Way> {
    let neurons = |target| on(target).split(Split::Neurons);
    vec![on("2x1050ti").split(Split::Layers).hot(0.4), neurons("2x1050ti"), neurons("3060+1050ti+1060").hot(0.5)]
}

pub fn check(specs: &[Spec], ways: &[Way], settings: &[Settings], steps: &[usize]) {
    for subject in specs.iter().map(|spec| Subject::generated(spec, ways)).collect::<Vec<_>>() {
        let tokens = random_tokens(steps.iter().sum(), subject.source.model.graph.vocabulary_size(), 1);
        subject.for_each_engine(settings, |engine, what| {
            assert_matches_replay(engine, &subject.source.model, &tokens, steps, what)
        });
    }
}

#[test]
fn on_each_cpu_path() {
    check(&specs(), &[on("cpu")], &cpu_paths(), EVICTING);
}

#[test]
fn any_cache_on_a_simulated_gpu() {
    check(&[hybrid()], &cache_ways(), &simulated(), &[1, 1, 19, 2, 3, 8, 1]);
}

#[test]
fn every_architecture_on_a_simulated_gpu() {
    check(&specs()[1..], &[on("1050ti").hot(0.5), on("h100").hot(0.5)], &simulated(), SHORT);
}

#[test]
fn the_misses_go_to_the_link_or_the_cpu_by_the_pace_of_the_cpu() {
    let (subject, tokens) = (Subject::generated(&hybrid(), &[on("1050ti").hot(0.5)]), random_tokens(6, 200, 1));
    let mut used = vec![];
    let settings = [1e3, 1e15].map(|pace| Settings { cpu_pace: Some(pace), ..simulated().remove(0) });
    subject.for_each_engine(&settings, |engine, what| {
        assert_matches_replay(engine, &subject.source.model, &tokens, &[1], what);
        let traffic = engine.expert_traffic().unwrap().unwrap();
        used.push([traffic.link_bytes > 0, traffic.cpu_bytes > 0]);
    });
    assert_eq!(used, [[true, false], [false, true]]);
}

#[test]
fn on_several_simulated_gpus() {
    check(&[hybrid()], &several_gpus(), &simulated(), SHORT);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    check(&[hybrid()], &[cache_ways(), several_gpus()].concat(), &real_gpu(), EVICTING);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_architecture_on_a_real_gpu() {
    check(&specs()[1..], &[on("1050ti").hot(0.5), on("h100").hot(0.5)], &real_gpu(), EVICTING);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn with_nothing_pinned_on_a_real_gpu() {
    check(&[hybrid()], &[on("h100").hot(0.4)], &[Settings { pin_limit: Some(0), ..real_gpu().remove(0) }], EVICTING);
}

#[test]
fn the_cache_learns_what_repeats_and_a_prompt_leaves_it_alone() {
    let spec = Spec {
        layers: 1,
        architecture: "qwen3moe",
        width: 64,
        ffn: 32,
        head_width: 16,
        experts: 16,
        experts_used: 2,
        ..Spec::default()
    };
    let misses = |way: Way| {
        let mut misses = vec![];
        Subject::generated(&spec, &[way]).for_each_engine(&simulated(), |engine, _| {
            // At position 0 a token always makes the same choices.
            for tokens in [vec![7], vec![7], vec![7], random_tokens(30, spec.vocabulary, 2), vec![7]] {
                let before = engine.expert_traffic().unwrap().unwrap().missed;
                logits(engine, &tokens, &[512]);
                misses.push(engine.expert_traffic().unwrap().unwrap().missed - before);
            }
        });
        misses
    };
    assert_eq!(misses(on("h100").hot(0.125).no_stream()), [2, 2, 2, 0, 2]);
    assert_eq!(misses(on("h100").hot(0.125)), [2, 1, 0, 0, 0]);
}

/// A sequence is saved, its slot is reused, and it goes on in another slot beside a second sequence.
pub fn check_resuming(way: Way, settings: &[Settings]) {
    let subject = Subject::generated(&Spec { architecture: "qwen35", experts: 0, experts_used: 0, ..hybrid() }, &[way]);
    let tokens = [1, 2].map(|seed| random_tokens(20, hybrid().vocabulary, seed));
    let expected = tokens.each_ref().map(|tokens| reference::logits(&subject.source.model, tokens));
    subject.for_each_engine(settings, |engine, what| {
        let (free, mut pairs) = (shuffled_pages(engine), vec![]);
        let mut step = |engine: &mut Engine, runs: &[(usize, usize, std::ops::Range<usize>)]| {
            let (mut pages, mut rows, mut wanted): ([&[u32]; 4], _, _) = (Default::default(), vec![], vec![]);
            for (text, sequence, positions) in runs.iter().cloned() {
                pages[sequence] = &free[text..=text];
                rows.extend(positions.clone().map(|at| Row {
                    token: tokens[text][at],
                    position: at as u32,
                    sequence,
                    wants_logits: true,
                }));
                wanted.extend(&expected[text][positions]);
            }
            engine.step(&rows, &pages, &mut |row, logits| pairs.push((wanted[row], logits.to_vec()))).unwrap();
        };
        step(engine, &[(0, 1, 0..12)]);
        let saved = engine.save_state(1).unwrap();
        step(engine, &[(1, 1, 0..3)]);
        engine.restore_state(3, &saved).unwrap();
        step(engine, &[(0, 3, 12..15), (1, 1, 3..5)]);
        step(engine, &[(1, 1, 5..6), (0, 3, 15..16)]);
        assert!(engine.restore_state(4, &saved).is_err() && engine.restore_state(0, &saved[1..]).is_err());
        Divergence::of(pairs.iter().map(|(expected, found)| (*expected, found))).assert_within(BOUND, what);
    });
}

#[test]
fn state_is_resumed_on_each_cpu_path() {
    check_resuming(on("cpu"), &cpu_paths());
}

#[test]
fn state_is_resumed_on_a_simulated_gpu() {
    check_resuming(on("1050ti"), &simulated());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn state_is_resumed_on_a_real_gpu() {
    check_resuming(on("1050ti"), &real_gpu());
}
