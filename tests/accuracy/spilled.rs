//! Cards too small for a dense model's caches, where the rows pass between the CPU's mixers and a GPU's FFNs.

use compiler::{Compilation, Source, Target};
use engine::Settings;
use models::synthetic::Spec;

use crate::rig::{BOUND, Subject, Way, described, generate, real_gpu, simulated};
use crate::vulkan::software;

const CONTEXT: usize = 65_536;

/// Its caches outweigh all else.
fn hybrid() -> Spec {
    let narrow = Spec { width: 32, ffn: 64, heads: 1, kv_heads: 1, head_width: 32, ..Spec::default() };
    Spec {
        architecture: "qwen35",
        layers: 6,
        context: CONTEXT,
        key_heads: 1,
        value_heads: 1,
        state_width: 32,
        ..narrow
    }
}

/// With long chunks, on the smallest such card that takes them.
fn cramped(source: &Source, card: &str) -> Way {
    let way = |mib| {
        let mut way = described(&format!("[[gpu]]\nname = '{card}'\nmemory = '{mib}MiB'\nshares_memory = false"));
        (way.options.context, way.options.prefill_chunk) = (Some(CONTEXT), Some(1024));
        way
    };
    let suits = |way: &Way| {
        let Ok(plan) = Compilation::plan(source, &Target::parse(&way.target).unwrap(), &way.options) else {
            return false;
        };
        let layers = &plan.summary().layers;
        plan.summary().prefill_chunk == 1024 && layers[1].device == "cpu" && layers[5].device == "gpu0"
    };
    (32..256).step_by(4).map(way).find(suits).expect("no card has room for only some of the layers")
}

fn check(specs: &[Spec], cards: &[&str], settings: &[Settings], steps: &[usize]) {
    for spec in specs {
        let source = generate(spec);
        let ways = Vec::from_iter(cards.iter().map(|card| cramped(&source, card)));
        Subject::new(spec.architecture, source, &ways).assert_matches_reference(settings, steps, BOUND);
    }
}

#[test]
fn on_a_simulated_gpu() {
    check(&[hybrid()], &["1050ti"], &simulated(), &[520, 1, 2, 12]);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    check(&[hybrid()], &["lavapipe"], &software(), &[520, 1, 2, 12]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    let specs = [hybrid(), Spec { architecture: "qwen3", width: 256, ffn: 768, ..hybrid() }];
    check(&specs, &["1050ti", "h100"], &real_gpu(), &[3, 900, 1, 2, 300, 8, 1, 1]);
}
