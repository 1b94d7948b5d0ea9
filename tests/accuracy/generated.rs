//! Models with random weights, in every type and in awkward shapes.

use compiler::Split;
use engine::Settings;
use models::synthetic::Spec;

use crate::rig::{BOUND, Divergence, LONG, SHORT, Subject, Way, cpu_paths, gpu_ways, on, real_gpu, simulated};

const TYPES: [&str; 28] = [
    "F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL",
    "IQ4_XS", "IQ3_S", "IQ3_XXS", "MXFP4", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "NVFP4", "Q1_0", "Q2_0",
    "TQ1_0", "TQ2_0",
];
/// Float weights read f32 activations, so only the f16 cache rounds anything.
const FLOAT_BOUND: Divergence = Divergence { mean: 2e-6, worst: 2e-5 };

/// Everything is compiled before anything runs, so that a run without a card still fills the kernel cache.
pub fn check(specs: Vec<Spec>, ways: &[Way], settings: &[Settings], steps: &[usize]) {
    let subjects: Vec<Subject> = specs.iter().map(|spec| Subject::generated(spec, ways)).collect();
    for (spec, subject) in specs.iter().zip(subjects) {
        let is_float = spec.types.iter().all(|name| matches!(*name, "F32" | "F16" | "BF16"));
        subject.assert_matches_reference(settings, steps, if is_float { FLOAT_BOUND } else { BOUND });
    }
}

/// With one type throughout, that type goes through each product of each schedule.
pub fn every_type() -> Vec<Spec> {
    TYPES.iter().map(|&name| Spec { layers: 1, ffn: 512, types: vec![name], ..Spec::default() }).collect()
}

pub fn mixed() -> Spec {
    Spec { architecture: "qwen3", ffn: 1280, types: TYPES.to_vec(), ..Spec::default() }
}

pub fn odd_shapes() -> Vec<Spec> {
    let shaped = |architecture, [width, ffn, heads, kv_heads, head_width]: [usize; 5], types: &[&'static str]| Spec {
        architecture,
        width,
        ffn,
        heads,
        kv_heads,
        head_width,
        vocabulary: 301,
        types: types.to_vec(),
        ..Spec::default()
    };
    vec![
        shaped("llama", [288, 352, 9, 3, 32], &["Q8_0", "Q4_0", "Q5_1"]),
        Spec { tied: true, ..shaped("qwen2", [160, 416, 7, 1, 96], &["Q5_0", "F16", "IQ4_NL", "Q4_1"]) },
        shaped("qwen3", [64, 96, 10, 1, 256], &["Q8_0"]),
        shaped("qwen2", [50, 75, 5, 5, 10], &["F32", "BF16"]),
    ]
}

fn several_gpus() -> Vec<Way> {
    let ways = |split| [on("2x1050ti").split(split), on("3060+1050ti+1060").split(split).hot(0.4)];
    [ways(Split::Layers), ways(Split::Neurons)].concat()
}

pub fn divisible() -> Vec<Spec> {
    vec![Spec { layers: 3, architecture: "qwen2", heads: 10, kv_heads: 5, head_width: 32, ffn: 416, ..Spec::default() }]
}

#[test]
fn every_type_on_each_cpu_path() {
    check(every_type(), &[on("cpu")], &cpu_paths(), SHORT);
}

#[test]
fn every_type_on_a_simulated_gpu() {
    check(every_type(), &[on("1050ti"), on("h100")], &simulated(), SHORT);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_type_on_a_real_gpu() {
    check(every_type(), &[on("1050ti"), on("2060"), on("h100")], &real_gpu()[..1], SHORT);
}

#[test]
fn long_runs_on_each_cpu_path() {
    check([odd_shapes(), vec![mixed()]].concat(), &[on("cpu")], &cpu_paths(), LONG);
}

#[test]
fn any_hot_fraction_on_a_simulated_gpu() {
    check(vec![mixed()], &gpu_ways(), &simulated(), SHORT);
}

#[test]
fn odd_shapes_on_a_simulated_gpu() {
    check(odd_shapes(), &[on("1050ti").hot(0.4), on("h100").hot(0.4).no_stream()], &simulated(), SHORT);
}

#[test]
fn attention_spans_several_stretches_on_a_simulated_gpu() {
    let spec = Spec {
        layers: 1,
        width: 64,
        ffn: 64,
        heads: 2,
        kv_heads: 1,
        head_width: 32,
        types: vec!["F16"],
        ..Spec::default()
    };
    // A large card without tensor cores gives each head a workgroup while the context is short.
    let ways = [on("1050ti"), on("1080ti"), on("3060"), on("h100")];
    check(vec![spec], &ways, &simulated(), &[130, 1, 135, 8, 1]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn long_runs_on_a_real_gpu() {
    check([odd_shapes(), vec![mixed()]].concat(), &gpu_ways(), &real_gpu(), LONG);
}

#[test]
fn several_simulated_gpus() {
    check(divisible(), &several_gpus(), &simulated(), SHORT);
}

#[test]
fn prefill_passes_through_simulated_gpus_in_waves() {
    let spec =
        Spec { width: 32, ffn: 64, heads: 1, kv_heads: 1, head_width: 32, types: vec!["F16"], ..Spec::default() };
    check(vec![spec], &[on("2x1050ti").split(Split::Layers).hot(0.5)], &simulated(), &[260, 1, 9]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn several_planned_gpus_on_a_real_gpu() {
    check(divisible(), &several_gpus(), &real_gpu(), LONG);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn weights_that_cannot_be_pinned_on_a_real_gpu() {
    check(vec![mixed()], &[on("1050ti").hot(0.4)], &[Settings { pin_limit: Some(0), ..real_gpu().remove(0) }], LONG);
}

/// The cache of this model outweighs all else, so a small card holds only some of its layers.
pub fn too_deep() -> (Spec, Way) {
    let spec = Spec { layers: 4, heads: 8, kv_heads: 8, head_width: 128, width: 64, ffn: 96, ..Spec::default() };
    let way = on("1050ti:80MiB");
    let artifact = way.compile(&crate::rig::generate(&spec));
    let devices: Vec<&str> = artifact.manifest().summary.layers.iter().map(|layer| layer.device.as_str()).collect();
    assert_eq!((devices[0], devices[3]), ("cpu", "gpu0"));
    (spec, way)
}

#[test]
fn layers_on_the_cpu_beside_a_simulated_gpu() {
    let (spec, way) = too_deep();
    check(vec![spec], &[way], &simulated(), SHORT);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn layers_on_the_cpu_beside_a_real_gpu() {
    let (spec, way) = too_deep();
    check(vec![spec], &[way], &real_gpu(), LONG);
}
