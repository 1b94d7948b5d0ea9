//! Chunks of prefill that are several waves long, and that borrow the slots of experts.

use artifact::{Action, Program};
use compiler::Split;
use engine::{Engine, Settings, Stepper};
use models::synthetic::Spec;

use crate::experts::{assert_matches_replay, hybrid};
use crate::rig::{BOUND, Divergence, Subject, Way, generate, logits, on, random_tokens, real_gpu, simulated};
use crate::vulkan::software;
use crate::windows::{windowed, with_rings};

fn long(mut way: Way) -> Way {
    way.options.prefill_chunk = Some(1536);
    way
}

/// Its experts take more room than a long chunk's scratch, as a real model's do.
fn mixture() -> Spec {
    let spec =
        Spec { architecture: "qwen3moe", width: 32, ffn: 64, heads: 1, kv_heads: 1, head_width: 32, ..Spec::default() };
    Spec { layers: 3, experts: 96, experts_used: 1, types: vec!["F32"], ..spec }
}

fn lent_layers(program: &Program) -> usize {
    let is_refill = |action: &Action| matches!(action, Action::Gather { to, .. } if program.buffer(to.buffer).name.ends_with("slots"));
    program.schedules.last().unwrap().body.iter().filter(|step| is_refill(&step.action)).count()
}

/// Decoding changes the caches first, and afterwards reads what was put back.
fn check_lending(ways: &[Way], settings: &[Settings], rows: usize) {
    let steps = [&[1; 12][..], &[rows], &[1; 12], &[8, 20, 1]].concat();
    let (source, tokens) = (generate(&mixture()), random_tokens(steps.iter().sum(), mixture().vocabulary, 1));
    for way in ways {
        let artifact = long(way.clone().hot(0.5)).compile(&source);
        assert!((1..3).contains(&lent_layers(&artifact.program().unwrap())), "{way:?}");
        for settings in settings {
            let mut engine = Engine::load(&artifact, settings).unwrap();
            assert_matches_replay(&mut engine, &source.model, &tokens, &steps, &format!("{way:?}"));
        }
    }
}

#[test]
fn slots_are_lent_and_filled_again_on_a_simulated_gpu() {
    check_lending(&[on("1050ti")], &simulated(), 520);
}

#[test]
fn a_ring_takes_a_chunk_that_is_longer_than_itself_and_cold_weights_cross_once() {
    let subject = Subject::new("windowed", windowed(7), &[long(with_rings(on("1050ti").hot(0.0)))]);
    subject.assert_matches_reference(&simulated(), &[600, 1], BOUND);
    let tokens = random_tokens(600, 200, 1);
    let mut bytes = vec![];
    subject.for_each_engine(&simulated(), |engine, _| {
        assert_eq!(engine.limits().chunk_rows(5000), 1536);
        for rows in [600, 300] {
            let before = engine.prefill_link_bytes().unwrap();
            logits(engine, &tokens, &[rows]);
            bytes.push(engine.prefill_link_bytes().unwrap() - before);
        }
    });
    let ffn = subject.source.model.graph.tensors.iter().filter(|tensor| tensor.name.contains("ffn") && tensor.rows > 1);
    let cold: usize = ffn.map(|tensor| tensor.layout.matrix_bytes(tensor.rows, tensor.cols)).sum();
    assert!((cold..cold + 256).contains(&((bytes[1] - bytes[0]) as usize)), "{bytes:?}, with {cold} cold");
}

#[test]
fn rows_that_want_no_logits_stop_at_the_last_cache_and_leave_the_same_there() {
    let subject = Subject::generated(&Spec { layers: 2, ..mixture() }, &[long(on("1050ti").hot(0.5)), on("cpu")]);
    let tokens = random_tokens(531, 200, 1);
    subject.for_each_engine(&simulated(), |engine, what| {
        let rows = if engine.limits().long_rows > 512 { 530 } else { 30 };
        let mut run = |wants_logits: bool| {
            let before = engine.prefill_link_bytes().unwrap();
            if wants_logits {
                drop(engine.logits_of(0, &tokens[..rows]).unwrap())
            } else {
                engine.feed(0, &tokens[..rows]).unwrap()
            }
            (engine.prefill_link_bytes().unwrap() - before, engine.logits_of(rows, &tokens[rows..=rows]).unwrap())
        };
        let ((fewer, found), (all, expected)) = (run(false), run(true));
        assert!(fewer < all || all == 0, "{what}: {fewer} bytes, and {all}");
        Divergence::of(expected.iter().zip(&found)).assert_within(Divergence { mean: 1e-7, worst: 1e-7 }, what);
    });
}

#[test]
fn a_wave_that_is_given_another_wave_s_table_is_refused() {
    let mut program = long(on("1050ti").hot(0.5)).compile(&generate(&mixture())).program().unwrap();
    let mut steps = program.schedules.last_mut().unwrap().body.iter_mut();
    steps.find(|step| step.action == Action::Wave(Some(1))).unwrap().action = Action::Wave(Some(0));
    assert!(artifact::check(&program).unwrap_err().to_string().contains("the wrong kind"));
}

fn check_all(cards: &[&str], settings: &[Settings], specs: &[Spec], steps: &[usize]) {
    let ways = Vec::from_iter(cards.iter().map(|&card| on(card)));
    check_lending(&ways, settings, steps[1]);
    let pair = on(&format!("2x{}", cards[0])).split(Split::Neurons);
    let ways = Vec::from_iter([pair].into_iter().chain(ways.into_iter().skip(1)).map(|way| long(way.hot(0.4))));
    crate::experts::check(specs, &ways, settings, steps);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    check_all(&["lavapipe"], &software(), &[Spec { layers: 2, ..hybrid() }], &[1, 530, 1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    check_all(&["1050ti", "h100"], &real_gpu(), &[hybrid(), Spec::default()], &[3, 1100, 1, 2, 600, 8, 1]);
}
