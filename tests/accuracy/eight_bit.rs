//! The 8-bit cache, on models with float weights, where nothing else rounds.

use compiler::{Compilation, Options, Target};
use engine::Settings;
use models::synthetic::Spec;

use crate::rig::{Divergence, LONG, SHORT, Subject, Way, cpu_paths, generate, on, real_gpu, simulated};

const BOUND: Divergence = Divergence { mean: 2e-4, worst: 2e-3 };

fn shaped(architecture: &'static str, [heads, kv_heads, head_width]: [usize; 3]) -> Spec {
    let small = Spec { layers: 1, width: 64, ffn: 64, vocabulary: 301, types: vec!["F16"], ..Spec::default() };
    Spec { architecture, heads, kv_heads, head_width, ..small }
}

/// Heads of part of a load, of a short last group, and of more channels than a workgroup has threads.
fn shapes() -> Vec<Spec> {
    let shapes = [("qwen2", [5, 5, 10]), ("llama", [7, 1, 72]), ("qwen3", [8, 2, 128]), ("qwen3", [8, 1, 256])];
    shapes.map(|(architecture, heads)| shaped(architecture, heads)).into()
}

fn check(specs: &[Spec], targets: &[&str], settings: &[Settings], steps: &[usize]) {
    let ways: Vec<Way> = targets.iter().map(|target| on(target).eight_bit()).collect();
    let subjects: Vec<Subject> = specs.iter().map(|spec| Subject::generated(spec, &ways)).collect();
    subjects.iter().for_each(|subject| subject.assert_matches_reference(settings, steps, BOUND));
}

#[test]
fn on_each_cpu_path() {
    check(&shapes(), &["cpu"], &cpu_paths(), &[130, 1, 2, 135, 7, 4, 1]);
}

#[test]
fn odd_heads_on_a_simulated_gpu() {
    check(&shapes(), &["1050ti"], &simulated(), SHORT);
}

#[test]
fn several_stretches_on_a_simulated_gpu() {
    check(&[shaped("qwen2", [2, 1, 40])], &["1050ti"], &simulated(), &[130, 1, 135, 8, 1]);
}

#[test]
fn on_simulated_tensor_cores() {
    let specs = [[2, 1, 32], [3, 1, 96], [2, 2, 256]].map(|heads| shaped("qwen3", heads));
    check(&specs, &["3060"], &simulated(), &[70, 1, 60, 8, 1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn long_runs_on_a_real_gpu() {
    check(&shapes(), &["1050ti", "2060", "h100"], &real_gpu(), LONG);
}

#[test]
fn heads_of_128_take_little_over_half_the_memory() {
    // Large enough that the rounding of a GPU's allocations does not show.
    let source = generate(&Spec { context: 1 << 18, ..shaped("qwen3", [8, 8, 128]) });
    for target in ["cpu", "h100"] {
        let bytes = |way: &Way, context| {
            let options = Options { context: Some(context), ..way.options.clone() };
            let compilation = Compilation::plan(&source, &Target::parse(target).unwrap(), &options).unwrap();
            let summary = compilation.summary();
            assert_eq!(summary.kv, options.kv.to_string());
            summary.gpus.first().map_or(summary.host_bytes, |gpu| gpu.planned_bytes)
        };
        let [halves, codes] =
            [on(target), on(target).eight_bit()].map(|way| bytes(&way, 1 << 18) - bytes(&way, 1 << 17));
        assert!((0.5..=0.54).contains(&(codes as f64 / halves as f64)), "{target}: {codes} of {halves} bytes");
    }
}
