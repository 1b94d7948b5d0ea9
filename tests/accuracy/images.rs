//! Models that read images, against the reference, and that against `transformers`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use compiler::{Source, Split};
use engine::generate::{self, Event, Generator, Request};
use engine::{Engine, Settings, Shown, StepError, Stepper};
use images::Picture;
use models::synthetic::Spec;
use models::synthetic::encoders::{Floats, eyes};
use models::{Eyes, Model, Quant, reference};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use text::Sampling;

use crate::embedding::distance;
use crate::fixtures::{Stored, path};
use crate::rig::{BOUND, Divergence, Subject, Way, cpu_paths, generate, on, open, random_tokens, real_gpu, simulated};
use crate::vulkan::software;
use crate::windows::with_rings;

/// Each with the position of its first token.
type Placed = Vec<(usize, Picture)>;

fn viewed(picture: &Picture) -> reference::Image<'_> {
    reference::Image { size: picture.size(), rgb: picture.rgb() }
}

fn expected(model: &Model, tokens: &[u32], placed: &Placed) -> Vec<Vec<f32>> {
    reference::logits_with_images(
        model,
        tokens,
        &Vec::from_iter(placed.iter().map(|(start, picture)| (*start, viewed(picture)))),
    )
}

/// Noise of so many tokens across and down, with text before, between and after.
fn conversation(model: &Model, grids: &[[usize; 2]]) -> (Vec<u32>, Placed) {
    let (side, mut random, mut end) = (model.optics().unwrap().side(), StdRng::seed_from_u64(2), 0);
    let place = |&[across, down]: &[usize; 2]| {
        let rgb = (0..3 * across * down * side * side).map(|_| random.random()).collect();
        end += 3 + across * down;
        (end - across * down, Picture::new(across * side, down * side, rgb))
    };
    let placed = grids.iter().map(place).collect();
    (random_tokens(end + 5, 250, 3), placed)
}

/// The encoder's own rows, and then the logits in steps of each of these sizes.
fn check(name: &str, source: Source, (ways, settings): (&[Way], &[Settings]), grids: &[[usize; 2]], steps: &[usize]) {
    let subject = Subject::new(name, source, ways);
    let (model, (tokens, placed)) = (&subject.source.model, conversation(&subject.source.model, grids));
    let (rows, logits) =
        (reference::image_rows(model, viewed(&placed[0].1)).concat(), expected(model, &tokens, &placed));
    subject.for_each_engine(settings, |engine, what| {
        engine.show_alone(&placed).unwrap();
        for &size in steps {
            let found = engine.logits_in_steps(&tokens, size).unwrap();
            Divergence::of(logits.iter().zip(&found)).assert_within(BOUND, &format!("{what}, in steps of {size}"));
        }
        let off = distance(&rows, &engine.see(&placed[0].1).unwrap().floats);
        println!("{what}: its rows are off by {off:.1e}");
        assert!(off < 3e-3, "{what}: {off}");
    });
}

fn with_eyes(mut source: Source, floats: Floats) -> Source {
    let (folder, architecture) = (tempfile::tempdir().unwrap(), source.model.graph.architecture.clone());
    let path = folder.path().join("mmproj.gguf");
    eyes(&architecture, source.model.graph.width, floats).write(&path).unwrap();
    source.model.set_eyes(&Eyes::open(&path, &architecture).unwrap()).unwrap();
    source
}

/// `ffn` sets how much it has to lend.
fn qwen(ffn: usize, floats: Floats) -> Source {
    with_eyes(generate(&Spec { architecture: "qwen35", ffn, head_width: 64, ..Spec::default() }), floats)
}

fn with_tokens(mut way: Way, tokens: usize) -> Way {
    way.options.image_tokens = Some(tokens);
    way
}

#[test]
fn on_each_cpu_path() {
    // The first image has more patches than a wave.
    check("Qwen3.5", qwen(256, Floats::F16), (&[on("cpu")], &cpu_paths()), &[[15, 10], [2, 5]], &[512, 100, 3]);
}

#[test]
fn on_simulated_gpus() {
    let ways = [on("1050ti"), on("3060")].map(|way| with_tokens(way, 16));
    check("Qwen3.5", qwen(256, Floats::Bf16), (&ways, &simulated()), &[[3, 4], [1, 2]], &[20]);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    let way = with_tokens(on("lavapipe"), 32);
    check("Qwen3.5", qwen(1536, Floats::F16), (&[way], &software()), &[[5, 4], [1, 2]], &[30]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    let ways = [
        on("1050ti"),
        on("1650"),
        on("3060").hot(0.6),
        on("2x1050ti").split(Split::Layers),
        on("2x3060").split(Split::Neurons),
    ];
    for (ffn, floats) in [(256, Floats::F16), (16_384, Floats::Bf16)] {
        check("Qwen3.5", qwen(ffn, floats), (&ways, &real_gpu()), &[[30, 21], [2, 5]], &[512, 3]);
    }
    check_loan_beside_experts(&real_gpu()[0]);
}

#[test]
fn the_encoder_borrows_the_weights_memory_and_gives_it_back() {
    let (mut source, way) = (qwen(1024, Floats::F16), with_tokens(on("1050ti"), 16));
    let (artifact, (tokens, placed)) = (way.compile(&source), conversation(&source.model, &[[2, 2]]));
    let mut engine = Engine::load(&artifact, &simulated()[0]).unwrap();
    let before = engine.logits_of(0, &tokens[..2]).unwrap();
    let seen = engine.see(&placed[0].1).unwrap();
    assert!(distance(&reference::image_rows(&source.model, viewed(&placed[0].1)).concat(), &seen.floats) < 3e-3);
    assert_eq!(engine.logits_of(0, &tokens[..2]).unwrap(), before);

    source.model.drop_eyes();
    let [with, without] = [artifact, on("1050ti").compile(&source)].map(|artifact| artifact.manifest().summary.clone());
    assert!(with.encoder.unwrap().borrowed_bytes > 0 && without.encoder.is_none());
    assert!(with.gpus[0].planned_bytes - without.gpus[0].planned_bytes < 1 << 20);
}

/// The caches' state lies among the weights, and no longer is as the file has it.
fn check_loan_beside_experts(settings: &Settings) {
    let spec = Spec { architecture: "qwen35moe", ffn: 256, experts: 8, vocabulary: 12_000, ..Spec::default() };
    let source = with_eyes(generate(&spec), Floats::F16);
    let (artifact, (tokens, placed)) =
        (with_tokens(on("1050ti").hot(0.4), 16).compile(&source), conversation(&source.model, &[[2, 2]]));
    assert!(!artifact.program().unwrap().encoding.unwrap().changing.is_empty());
    let [with, without] = [true, false].map(|sees| {
        let mut engine = Engine::load(&artifact, &Settings { cpu_pace: Some(0.0), ..settings.clone() }).unwrap();
        let before = engine.logits_in_steps(&tokens[..6], 1).unwrap();
        sees.then(|| engine.see(&placed[0].1).unwrap());
        (before, engine.expert_traffic().unwrap().unwrap().missed, engine.logits_in_steps(&tokens[..2], 1).unwrap())
    });
    assert!(with.1 > 0 && with == without);
}

#[test]
fn caches_of_experts_outlast_a_loan() {
    check_loan_beside_experts(&simulated()[0]);
}

#[test]
fn an_artifact_compiles_again_with_its_encoder() {
    let (source, folder) = (qwen(256, Floats::F16), tempfile::tempdir().unwrap());
    let (tokens, placed) = conversation(&source.model, &[[3, 2]]);
    for target in ["cpu", "3060"] {
        let again = open(&on(target).write(&source, folder.path()));
        assert_eq!(expected(&again.model, &tokens, &placed), expected(&source.model, &tokens, &placed));
    }
}

fn seeing(model: &Path) -> Source {
    let mut source = Source::open(model, Quant::F32).unwrap();
    source.find_eyes(model);
    assert!(source.model.eyes.is_some(), "{model:?}");
    source
}

fn read(file: &Path, model: &Model) -> Picture {
    Picture::read(&std::fs::read(file).unwrap(), model.optics().unwrap()).unwrap()
}

const FIXTURE: &str = "families/tiny-qwen35-vision.gguf";

fn check_fixture(ways: &[Way], settings: &[Settings]) {
    let (subject, stored) = (Subject::new(FIXTURE, seeing(&path(FIXTURE)), ways), Stored::of(&path(FIXTURE)));
    let placed = vec![(5, read(&path(FIXTURE).with_extension("png"), &subject.source.model))];
    let compare = |found: Vec<Vec<f32>>, bound, what: &str| {
        Divergence::of(stored.logits.iter().map(|(&at, row)| (row, &found[at]))).assert_within(bound, what);
    };
    compare(
        expected(&subject.source.model, &stored.tokens, &placed),
        Divergence { mean: 1e-5, worst: 1e-4 },
        "the reference",
    );
    subject.for_each_engine(settings, |engine, what| {
        engine.show_alone(&placed).unwrap();
        let mut found = engine.logits_of(0, &stored.tokens[..90]).unwrap();
        (90..stored.tokens.len()).for_each(|at| found.extend(engine.logits_of(at, &stored.tokens[at..=at]).unwrap()));
        compare(found, BOUND, what);
    });
}

#[test]
#[ignore = "needs the fixtures"]
fn the_fixture_on_each_cpu_path_and_simulated_gpus() {
    check_fixture(&[on("cpu")], &cpu_paths());
    check_fixture(&[on("1050ti"), on("3060")].map(|way| with_tokens(way, 64)), &simulated());
}

/// Its window is shorter than an image.
fn gemma() -> Source {
    with_eyes(open(&path("families/tiny-gemma3.gguf")), Floats::F16)
}

#[test]
#[ignore = "needs the fixtures"]
fn an_image_s_tokens_see_each_other_in_gemma_s_fixture() {
    check("Gemma 3", gemma(), (&[on("cpu")], &cpu_paths()), &[[6, 6]; 2], &[512, 2]);
    check("Gemma 3", gemma(), (&[on("2x1050ti").split(Split::Layers), on("3060")], &simulated()), &[[6, 6]], &[512]);
    Subject::new("Gemma 3", gemma(), &[on("cpu")]).for_each_engine(&cpu_paths()[..1], |engine, _| {
        engine.show_alone(&conversation(&gemma().model, &[[6, 6]]).1).unwrap();
        assert!(
            matches!(engine.logits_of(0, &[1; 20]), Err(StepError::Refused(why)) if why.contains("all of an image"))
        );
        engine.show(vec![vec![Shown { start: 3, grid: [6, 6], seen: None }]]);
        assert!(
            matches!(engine.logits_of(0, &[1; 50]), Err(StepError::Refused(why)) if why.contains("the encoder made"))
        );
    });
}

/// The first image lies across the end of a chunk, and the windows are rings, which cannot be rewound far.
#[test]
#[ignore = "needs the fixtures"]
fn a_chat_with_gemma_s_fixture_reuses_only_what_it_shares() {
    let source = gemma();
    let (artifact, (_, noise)) = (with_rings(on("cpu")).compile(&source), conversation(&source.model, &[[6, 6]; 2]));
    let mut fresh = Engine::load(&artifact, &cpu_paths()[0]).unwrap();
    let load = move || Ok(Box::new(Engine::load(&artifact, &cpu_paths()[0]).unwrap()) as Box<dyn Stepper>);
    let generator = Generator::start(load, Arc::new(source.tokenizer().unwrap()), Default::default()).unwrap();
    let text = random_tokens(640, 250, 4);
    // The prompt's length, its images, and how much of it may come from the cache.
    for (len, shown, shared) in
        [(610, [0, 1], 0..=0), (640, [0, 1], 590..=610), (610, [0, 0], 0..=550), (610, [1, 0], 0..=495)]
    {
        let placed: Placed = [495, 550].into_iter().zip(shown.map(|index| noise[index].1.clone())).collect();
        fresh.show_alone(&placed).unwrap();
        let logits = fresh.logits_in_steps(&text[..len], 512).unwrap().pop().unwrap();
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let expected = -logits.iter().map(|logit| (logit - largest).exp()).sum::<f32>().ln();

        let place = |(start, picture): (usize, Picture)| generate::Placed {
            positions: start..start + 36,
            picture: picture.into(),
        };
        let sampling = Sampling { temperature: 0.0, logprobs: Some(0), ..Sampling::default() };
        let request = Request::new(text[..len].into(), sampling, 1);
        let request = Request { images: placed.into_iter().map(place).collect(), ignore_end: true, ..request };
        let (sender, events) = mpsc::channel();
        let _tickets = generator.submit(vec![request], move |_, event| drop(sender.send(event))).unwrap();
        let [Event::Started { cached_tokens }, Event::Token(sampled), ..] = &Vec::from_iter(events)[..] else {
            panic!("there is no reply")
        };
        let found = sampled.logprobs.as_ref().unwrap().chosen;
        assert!(shared.contains(cached_tokens), "{shown:?}: {cached_tokens}");
        assert!((found - expected).abs() < 1e-3, "{shown:?}: {found}, and not {expected}");
    }
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn fixtures_on_a_real_gpu() {
    let ways = [on("1050ti"), on("h100"), on("h100").hot(0.0), on("2x1050ti").split(Split::Layers)];
    check_fixture(&ways, &real_gpu());
    check("Gemma 3", gemma(), (&ways, &real_gpu()), &[[6, 6]; 2], &[512, 2]);
}

/// Their folders.
fn made() -> Vec<PathBuf> {
    let folder = PathBuf::from(std::env::var_os("POWERINFER_MADE").expect("POWERINFER_MADE is not set"));
    let all = folder.join("seeing.d").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folders = Vec::from_iter(all.filter(|path| path.is_dir()));
    assert!(folders.len() >= 5);
    folders
}

/// Its tokens, with two images among them, and the logits that `transformers` gave.
fn made_chat(folder: &Path, model: &Model) -> (Stored, Placed) {
    let all: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.with_extension("logits.json")).unwrap()).unwrap();
    let starts = all["starts"].as_array().unwrap().iter().map(|start| start.as_u64().unwrap() as usize);
    (
        Stored::of(folder),
        starts.zip(0..).map(|(start, index)| (start, read(&folder.join(format!("{index}.png")), model))).collect(),
    )
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_see_as_transformers_has_them() {
    for (folder, path) in
        made().iter().flat_map(|folder| [(folder, folder.clone()), (folder, folder.with_extension("gguf"))])
    {
        let source = seeing(&path);
        let (stored, placed) = made_chat(folder, &source.model);
        let found = expected(&source.model, &stored.tokens, &placed);
        Divergence::of(stored.logits.values().zip(&found))
            .assert_within(Divergence { mean: 1e-5, worst: 1e-4 }, &format!("{path:?}"));
    }
}

fn check_made(ways: &[Way], settings: &[Settings]) {
    for folder in made() {
        let subject = Subject::new(&format!("{folder:?}"), seeing(&folder), ways);
        let (stored, placed) = made_chat(&folder, &subject.source.model);
        subject.for_each_engine(settings, |engine, what| {
            engine.show_alone(&placed).unwrap();
            let found = engine.logits_in_steps(&stored.tokens, 100).unwrap();
            Divergence::of(stored.logits.values().zip(&found)).assert_within(BOUND, what);
        });
    }
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_on_each_cpu_path_and_simulated_gpus() {
    check_made(&[on("cpu")], &cpu_paths());
    for folder in made().into_iter().filter(|folder| folder.to_string_lossy().contains("gemma4")) {
        let ways = [on("1050ti"), on("3060")].map(|way| with_tokens(way, 8));
        check(&format!("{folder:?}"), seeing(&folder), (&ways, &simulated()), &[[3, 2]], &[512]);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU, and the models that .ci/families.sh makes"]
fn made_models_on_a_real_gpu() {
    check_made(&[on("1050ti"), on("3060")], &real_gpu()[..1]);
}
