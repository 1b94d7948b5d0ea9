//! A small model of each family, against the logits that `transformers` computed.
//!
//! Most are among the fixtures. `.ci/families.sh` makes one of every kind, in the folder that `POWERINFER_MADE` names.

use std::path::PathBuf;
use std::sync::Arc;

use compiler::{Compilation, Predictor, Profile, Source, Split, Target};
use engine::Settings;
use models::{Model, Quant, reference};

use crate::experts::assert_matches_replay;
use crate::fixtures::{Stored, check, path};
use crate::rig::{Divergence, Subject, Way, cpu_paths, logits, on, open, random_tokens, real_gpu, simulated};
use crate::rounding::check_rollback;
use crate::sequences::check_two_sequences;
use crate::vulkan::software;

pub const ALL: &[&str] = &[
    "families/tiny-gemma3",
    "families/tiny-gemma4-dense",
    "families/tiny-gemma4-moe",
    "families/tiny-gemma4-ple",
    "families/tiny-glm47flash",
    "families/tiny-gpt-oss",
    "families/tiny-granite",
    "families/tiny-lfm2moe",
    "families/tiny-mistral3",
    "families/tiny-qwen4exp",
    "families/tiny-qwen4exp.unmerged",
];

/// With `dp4a` and with `mma`, and with cold parts. Each pair is split in its own way.
fn gpu_ways() -> Vec<Way> {
    vec![on("2x1050ti").split(Split::Layers).hot(0.4), on("h100+3060").split(Split::Neurons).hot(0.4)]
}

#[test]
#[ignore = "needs the fixtures"]
fn fixtures_on_each_cpu_path() {
    check(ALL, &[on("cpu")], &cpu_paths(), usize::MAX);
}

#[test]
#[ignore = "needs the fixtures"]
fn fixtures_on_simulated_gpus() {
    check(ALL, &gpu_ways(), &simulated(), 34);
}

#[test]
#[ignore = "needs lavapipe and the fixtures"]
fn on_lavapipe() {
    check(ALL, &[on("lavapipe").hot(0.4)], &software(), usize::MAX);
}

fn check_on_a_real_gpu(has_streams: bool) {
    let alone = [on("1050ti"), on("h100"), on("h100").hot(0.0), on("1050ti").hot(0.4).no_stream()];
    let names = Vec::from_iter(ALL.iter().copied().filter(|name| name.contains("qwen4exp") == has_streams));
    check(&names, &[&alone[..], &gpu_ways()].concat(), &real_gpu(), usize::MAX);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn on_a_real_gpu() {
    check_on_a_real_gpu(false);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn qwen4exp_on_a_real_gpu() {
    check_on_a_real_gpu(true);
}

#[test]
#[ignore = "needs the fixtures"]
fn artifacts_of_the_fixtures_compile_again_to_the_same_model() {
    for name in ALL {
        let (source, tokens) = (open(&path(&format!("{name}.gguf"))), [5, 80, 200, 31]);
        let folder = tempfile::tempdir().unwrap();
        let again = open(&on("2x1050ti").split(Split::Neurons).hot(0.4).write(&source, folder.path()));
        assert_eq!(reference::logits(&again.model, &tokens), reference::logits(&source.model, &tokens), "{name}");
    }
}

#[test]
#[ignore = "needs the fixtures"]
fn sequences_of_the_fixtures_decode_together() {
    for name in ["gemma4-ple", "glm47flash", "lfm2moe"] {
        for (target, settings) in [("cpu", cpu_paths()), ("1050ti", simulated())] {
            let source = open(&path(&format!("families/tiny-{name}.gguf")));
            check_two_sequences(&Subject::new(name, source, &[on(target)]), &settings[..1]);
        }
    }
}

#[test]
#[ignore = "needs the fixtures"]
fn the_fixture_s_convolutions_forget_wrong_guesses() {
    for (target, settings) in [("cpu", cpu_paths()), ("1050ti", simulated())] {
        check_rollback(
            &Subject::new("lfm2moe", open(&path("families/tiny-lfm2moe.gguf")), &[on(target)]),
            &settings[..1],
        );
    }
}

#[test]
#[ignore = "needs the fixtures"]
fn fixtures_are_profiled_and_swap_experts_in_early() {
    for name in ["gemma4-moe", "gpt-oss", "lfm2moe", "qwen4exp"] {
        let (mut source, folder) = (open(&path(&format!("families/tiny-{name}.gguf"))), tempfile::tempdir().unwrap());
        let sampling = Compilation::plan(&source, &Target::parse("cpu").unwrap(), &Default::default()).unwrap();
        let artifact = Arc::new(sampling.with_samples().write_temporary(folder.path(), &mut |_| ()).unwrap());
        let passages = Vec::from_iter((0..5).map(|seed| random_tokens(128, 200, seed)));
        let profile = Profile::measure(&source.model, &artifact, &cpu_paths()[0], &passages, &|_| ()).unwrap();
        for (layer, route) in source.model.graph.routes() {
            let chosen: f32 = profile.heat(layer).unwrap().iter().sum();
            assert!((chosen - route.used as f32).abs() < 1e-3, "{name}: {chosen} experts for a token");
        }
        source.profile = Some(profile);
        let ways = [Predictor::On, Predictor::Router].map(|predictor| {
            let mut way = on("1050ti").hot(0.5);
            way.options.predictor = predictor;
            assert!(way.compile(&source).manifest().summary.predictor.is_some());
            way
        });
        let subject = Subject::new(name, source, &ways);
        subject.for_each_engine(&simulated(), |engine, what| {
            assert_matches_replay(engine, &subject.source.model, &passages[0][..12], &[1, 2, 4, 1], what);
        });
    }
}

/// The folders and the GGUF files.
fn made() -> Vec<PathBuf> {
    let folder = std::env::var_os("POWERINFER_MADE").expect("POWERINFER_MADE is not set");
    let all = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut models: Vec<_> = all.filter(|path| path.extension().is_none_or(|extension| extension == "gguf")).collect();
    models.sort();
    assert!(models.len() > 2 * ALL.len());
    models
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_read_as_transformers_has_them() {
    for path in made() {
        let (model, stored) = (Model::open(&path, Quant::F32), Stored::of(&path));
        let found = reference::logits(&model.unwrap_or_else(|error| panic!("{path:?}: {error}")), &stored.tokens);
        let pairs = stored.logits.iter().map(|(&position, expected)| (expected, &found[position]));
        Divergence::of(pairs).assert_within(Divergence { mean: 1e-6, worst: 1e-5 }, &format!("{path:?}"));
    }
}

fn check_made(ways: &[Way], settings: &[Settings]) {
    for path in made().into_iter().filter(|path| path.is_dir()) {
        let tokens = Stored::of(&path).tokens;
        for quant in [Quant::F32, Quant::Q8_0] {
            let subject = Subject::new(&format!("{path:?} as {quant:?}"), Source::open(&path, quant).unwrap(), ways);
            subject.for_each_engine(settings, |engine, what| {
                assert_matches_replay(engine, &subject.source.model, &tokens, &[33, 1, 2, 4, 8, 1, 21], what);
                // A sequence that starts again takes nothing over from the one before.
                assert_eq!(logits(engine, &tokens[..9], &[9]), logits(engine, &tokens[..9], &[9]), "{what}");
            });
        }
    }
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_on_each_cpu_path_and_simulated_gpus() {
    check_made(&[on("cpu")], &cpu_paths());
    check_made(&gpu_ways(), &simulated());
}

#[test]
#[ignore = "needs lavapipe, and the models that .ci/families.sh makes"]
fn made_models_on_lavapipe() {
    check_made(&[on("lavapipe").hot(0.4)], &software());
}

#[test]
#[ignore = "needs an NVIDIA GPU, and the models that .ci/families.sh makes"]
fn made_models_on_a_real_gpu() {
    check_made(&gpu_ways(), &real_gpu());
}
