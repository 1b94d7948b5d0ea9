//! Prefill that shares the cold experts between the link and the CPU.

use std::sync::mpsc;

use artifact::{EXPERT_SPLIT, Queue};
use compiler::Split;
use engine::{Engine, Settings};
use models::synthetic::Spec;

use crate::experts::{EVICTING, assert_matches_replay};
use crate::rig::{Way, described, generate, logits, random_tokens, real_gpu, simulated};

/// Its experts outweigh the rows that a hand-off moves, as a real model's do, and are more than a subgroup.
fn spec() -> Spec {
    let spec = Spec { architecture: "qwen3moe", width: 64, ffn: 512, head_width: 16, ..Spec::default() };
    Spec { layers: 2, experts: 44, experts_used: 2, types: vec!["Q8_0"], ..spec }
}

/// So many cards whose slow links are what limits them, beside a host with these lines in its table.
fn beside(host: &str, card: &str, count: usize) -> Way {
    let cards = format!("[[gpu]]\nname = '{card}'\nmemory_gbps = 100\nlink_gbps = 0.5\n").repeat(count);
    described(&format!("[host]\n{host}\n{cards}")).hot(0.2)
}

pub fn slow_links(card: &str, count: usize) -> Way {
    beside("read_gbps = 3", card, count)
}

/// For each cache, the experts that the last prefill fetched, and those that it left to the CPU.
fn splits(engine: &mut Engine) -> Vec<[u32; 2]> {
    let names = (0..spec().layers).flat_map(|layer| [0, 1].map(|gpu| format!("{EXPERT_SPLIT}{layer}.{gpu}")));
    let probes = names.filter_map(|name| engine.probe(&name).unwrap());
    probes.map(|bytes| [0, 1].map(|word| u32::from_le_bytes(bytes.as_chunks().0[word]))).collect()
}

pub fn check(ways: &[Way], settings: &[Settings], steps: &[usize]) {
    let (source, tokens) = (generate(&spec()), random_tokens(steps.iter().sum(), spec().vocabulary, 1));
    for (way, settings) in ways.iter().flat_map(|way| settings.iter().map(move |settings| (way, settings))) {
        let mut engine = Engine::load(&way.compile(&source), settings).unwrap();
        assert_matches_replay(&mut engine, &source.model, &tokens, steps, &format!("{way:?}"));
        let splits = splits(&mut engine);
        let caches = spec().layers * if way.options.split == Some(Split::Neurons) { 2 } else { 1 };
        assert!(splits.len() == caches && splits.iter().flatten().all(|&count| count > 0), "{way:?}: {splits:?}");
    }
}

fn ways(card: &str) -> [Way; 3] {
    [slow_links(card, 1), slow_links(card, 2).split(Split::Layers).hot(0.0), slow_links(card, 2).split(Split::Neurons)]
}

#[test]
fn both_take_part_on_simulated_gpus() {
    check(&ways("1050ti"), &simulated(), &[20, 1, 2, 14]);
    check(&[slow_links("2060", 1)], &simulated(), &[20, 1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn both_take_part_on_a_real_gpu() {
    check(&ways("h100"), &real_gpu(), EVICTING);
    check(&[slow_links("1050ti", 1)], &[Settings { pin_limit: Some(0), ..real_gpu().remove(0) }], EVICTING);
}

#[test]
fn a_faster_cpu_takes_more_and_recording_changes_nothing() {
    let (source, tokens) = (generate(&Spec { layers: 1, ..spec() }), random_tokens(12, spec().vocabulary, 1));
    let run = |host: &str, reports| {
        let settings = Settings { reports, ..simulated().remove(0) };
        let mut engine = Engine::load(&beside(host, "1050ti", 1).compile(&source), &settings).unwrap();
        (logits(&mut engine, &tokens, &[512]), splits(&mut engine)[0])
    };
    let (slow, fast) = (run("read_gbps = 1", None), run("read_gbps = 9", None));
    let ([fetched, left], [fewer, more]) = (slow.1, fast.1);
    assert!(0 < left && left < more && fetched + left == fewer + more && more > 4 * fewer, "{:?}", [slow.1, fast.1]);
    assert!(run("read_gbps = 9", Some(mpsc::channel().0)) == fast);
}

#[test]
fn a_cpu_that_would_gain_nothing_is_handed_nothing() {
    let source = generate(&spec());
    let host_waits = |host: &str| {
        let program = beside(host, "1050ti", 1).compile(&source).program().unwrap();
        let mut steps = program.schedules.last().unwrap().body.iter();
        steps.any(|step| step.queue == Queue::Host && matches!(step.action, artifact::Action::Wait(_)))
    };
    let hosts = ["read_gbps = 3", "read_gbps = 0.1", "read_gbps = 3\nbus_gbps = 0.5"];
    assert_eq!(hosts.map(host_waits), [true, false, false]);
}
