//! Generated models of Qwen3.8-Flash-Next's kind: several streams, n-grams on disk, and attention to chosen blocks.

use compiler::Split;
use engine::Settings;
use models::reference;
use models::synthetic::Spec;

use crate::rig::{Subject, Way, cpu_paths, logits, on, random_tokens, real_gpu, simulated};
use crate::rounding::check_rollback;
use crate::sequences::check_two_sequences;
use crate::vulkan::software;

/// One expert that every token uses, so that only the indexer has ties to flip.
pub fn spec() -> Spec {
    Spec {
        architecture: "qwen4exp",
        width: 64,
        ffn: 32,
        heads: 12,
        kv_heads: 1,
        experts: 2,
        key_heads: 1,
        value_heads: 2,
        state_width: 32,
        ..Spec::default()
    }
}

/// A near tie between two blocks moves its row far, so the tight bound is on four rows in five.
fn check(spec: &Spec, ways: &[Way], settings: &[Settings], steps: &[usize]) {
    let subject = Subject::generated(spec, ways);
    let mut tokens = random_tokens(steps.iter().sum(), spec.vocabulary, 1);
    // Grams start again after this one.
    tokens.iter_mut().step_by(13).for_each(|token| *token = 7);
    let expected = reference::logits(&subject.source.model, &tokens);
    subject.for_each_engine(settings, |engine, what| {
        let each: Vec<f64> =
            expected.iter().zip(&logits(engine, &tokens, steps)).map(|(a, b)| reference::kl(a, b)).collect();
        let mut start = 0;
        for part in [steps[0], each.len()].map(|end| &each[std::mem::replace(&mut start, end)..end]) {
            let near = part.iter().filter(|&&kl| kl < 2e-3).count();
            assert!(5 * near >= 4 * part.len() && part.iter().all(|&kl| kl < 0.05), "{what}: {part:.4?}");
        }
    });
}

const SPARSE: &[usize] = &[54, 1, 1, 2, 1, 3, 8, 1, 1, 4];
const LONG: &[usize] = &[512, 1, 1, 2, 1, 3, 8, 700, 1, 4, 1];

#[test]
fn on_each_cpu_path() {
    check(&spec(), &[on("cpu"), on("cpu").eight_bit()], &cpu_paths(), &[300, 1, 2, 3, 8, 1, 40, 1]);
}

#[test]
fn on_simulated_gpus() {
    check(&spec(), &[on("1050ti"), on("h100").eight_bit()], &simulated(), SPARSE);
}

#[test]
#[ignore = "slow on the simulator"]
fn with_each_cache_and_split_on_simulated_gpus() {
    let ways =
        [on("1050ti").eight_bit(), on("h100"), on("2x1050ti").split(Split::Neurons), on("2x3060").split(Split::Layers)];
    check(&Spec { kv_heads: 2, ..spec() }, &ways, &simulated(), SPARSE);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    check(&spec(), &[on("lavapipe")], &software(), SPARSE);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    let ways = ["1050ti", "h100"].map(|card| [on(card), on(card).eight_bit()]).concat();
    let steps: Vec<usize> = LONG.iter().map(|&rows| rows.min(512)).collect();
    check(&Spec { heads: 24, kv_heads: 2, head_width: 256, ..spec() }, &ways, &real_gpu(), &steps);
    let mut long = on("h100").hot(0.5);
    long.options.prefill_chunk = Some(1024);
    check(&spec(), &[long], &real_gpu(), LONG);
    check_rollback(&Subject::generated(&spec(), &[on("h100")]), &real_gpu());
}

#[test]
fn sequences_keep_their_own_grams_and_forget_wrong_guesses() {
    let subject = Subject::generated(&spec(), &[on("cpu")]);
    check_two_sequences(&subject, &cpu_paths()[..1]);
    check_rollback(&subject, &cpu_paths()[..1]);
}
