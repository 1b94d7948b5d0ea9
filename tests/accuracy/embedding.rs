//! Models that embed or rank, against the reference, and that against `transformers`.

use std::path::PathBuf;

use compiler::Source;
use engine::{Engine, Passage, Settings, StepError, Stepper};
use models::synthetic::encoders::{Contents, Floats, bert, qwen3_embedding};
use models::{Quant, reference};

use crate::rig::{Subject, Way, cpu_paths, on, open, random_tokens, real_gpu, simulated};
use crate::vulkan::software;

/// These share a step. They start and end within pages, blocks and stretches.
const SHORT: &[usize] = &[1, 7, 33, 2, 30];
/// The longest crosses the waves of the CPU, and of a card without tensor cores.
const LONG: &[usize] = &[1, 7, 33, 2, 130, 1100, 64, 5];

/// The distance between two vectors, as a share of the first one's length.
pub fn distance(expected: &[f32], found: &[f32]) -> f32 {
    assert_eq!(expected.len(), found.len());
    let squares = expected.iter().zip(found).fold([0.0; 2], |[off, all], (a, b)| [off + (a - b).powi(2), all + a * a]);
    (squares[0] / squares[1]).sqrt()
}

fn opened(contents: Contents) -> Source {
    let folder = tempfile::tempdir().unwrap();
    contents.write(folder.path().join("model.gguf")).unwrap();
    open(&folder.path().join("model.gguf"))
}

/// Each step takes as many as it can.
fn embedded(engine: &mut Engine, passages: &[Passage]) -> Vec<Vec<f32>> {
    let (mut results, mut rest) = (vec![], passages);
    while !rest.is_empty() {
        let fits = |&count: &usize| {
            rest[..count].iter().map(|one| one.tokens.len()).sum::<usize>() <= engine.limits().long_rows
        };
        let step = rest.split_off(..(1..=rest.len()).rfind(fits).unwrap()).unwrap();
        results.extend(engine.embed(&Vec::from_iter(step)).unwrap());
    }
    results
}

fn check(name: &str, source: Source, ways: &[Way], settings: &[Settings], lengths: &[usize]) {
    // Coded weights meet activations of 8 bits, and must keep a cosine of 0.999.
    let bound = if source.model.graph.tensors.iter().any(|tensor| tensor.layout.is_coded()) { 4.4e-2 } else { 3e-3 };
    let (ranks, context) =
        (matches!(source.model.graph.task, engine::Task::Rank { .. }), source.model.graph.max_context);
    let passage = |(&len, seed): (&usize, u64)| Passage {
        tokens: random_tokens(len.min(context), 250, seed),
        second: ranks.then_some(len / 3),
    };
    let (passages, subject) = (Vec::from_iter(lengths.iter().zip(0..).map(passage)), Subject::new(name, source, ways));
    let expected =
        Vec::from_iter(passages.iter().map(|one| reference::embedding(&subject.source.model, &one.tokens, one.second)));
    subject.for_each_engine(settings, |engine, what| {
        // The second step finds what the first has left in the pages.
        let found = [embedded(engine, &passages), embedded(engine, &passages[1..2])].concat();
        let off = |(expected, found): (&Vec<f32>, &Vec<f32>)| {
            if ranks { (expected[0] - found[0]).abs() } else { distance(expected, found) }
        };
        let each = Vec::from_iter(expected.iter().chain(&expected[1..2]).zip(&found).map(off));
        println!("{what}: off by {each:.1e}", each = each.iter().copied().fold(0.0, f32::max));
        assert!(each.len() == passages.len() + 1 && each.iter().all(|&off| off < bound), "{what}: {each:?}");
    });
}

fn check_generated(ways: &[Way], settings: &[Settings], lengths: &[usize]) {
    check("a BERT", opened(bert("bert", 1, Floats::F16)), ways, settings, lengths);
    check("a BERT that ranks", opened(bert("bert", 4, Floats::Bf16)), ways, settings, lengths);
    check("Nomic's", opened(bert("nomic-bert", 2, Floats::F16)), ways, settings, lengths);
    check("a Qwen3", opened(qwen3_embedding(2)), ways, settings, lengths);
}

#[test]
fn on_each_cpu_path() {
    check_generated(&[on("cpu")], &cpu_paths(), LONG);
}

#[test]
fn on_simulated_gpus() {
    check_generated(&[on("1050ti"), on("3060")], &simulated(), SHORT);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    check_generated(&[on("lavapipe")], &software(), &LONG[..5]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    check_generated(&[on("1050ti"), on("1650"), on("3060")], &real_gpu()[..1], LONG);
    check_streaming(&real_gpu()[..1], 700);
}

/// A card that holds only some of the model's layers gives the very same vector.
fn check_streaming(settings: &[Settings], tokens: usize) {
    let source = opened(qwen3_embedding(16));
    let roomy = on("1050ti").compile(&source);
    let tight =
        on(&format!("1050ti:{}MiB", (roomy.manifest().summary.gpus[0].planned_bytes >> 20) - 1)).compile(&source);
    let passage = Passage { tokens: random_tokens(tokens, 250, 1), second: None };
    let [roomy, tight] = [roomy, tight].map(|artifact| {
        let vectors = Engine::load(&artifact, &settings[0]).unwrap().embed(&[&passage]).unwrap();
        (artifact.manifest().summary.encoder.as_ref().unwrap().mapped_bytes, vectors)
    });
    assert!(roomy.0 < tight.0 && roomy.1 == tight.1, "{} and {} bytes stay in the file", roomy.0, tight.0);
}

#[test]
fn the_layers_that_do_not_fit_a_card_cross_its_link() {
    check_streaming(&simulated(), 5);
}

#[test]
fn a_text_that_cannot_run_is_refused_and_so_is_writing() {
    Subject::new("a BERT", opened(bert("bert", 1, Floats::F16)), &[on("cpu")]).for_each_engine(
        &cpu_paths()[..1],
        |engine, _| {
            for tokens in [vec![], vec![1; 1101], vec![1, 320]] {
                assert!(matches!(engine.embed(&[&Passage { tokens, second: None }]), Err(StepError::Refused(_))));
            }
            assert!(matches!(engine.logits_of(0, &[1]), Err(StepError::Refused(why)) if why.contains("embeds")));
        },
    );
}

#[test]
fn an_artifact_compiles_again_to_the_same_model() {
    for (source, target) in [(opened(bert("bert", 4, Floats::F16)), "cpu"), (opened(qwen3_embedding(2)), "3060")] {
        let folder = tempfile::tempdir().unwrap();
        let again = open(&on(target).write(&source, folder.path()));
        let [before, after] = [source, again].map(|source| reference::embedding(&source.model, &[5, 80, 200], Some(2)));
        assert_eq!(before, after);
    }
}

/// Their folders.
fn made() -> Vec<PathBuf> {
    let folder = PathBuf::from(std::env::var_os("POWERINFER_MADE").expect("POWERINFER_MADE is not set"));
    let all = folder.join("reading.d").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let folders = Vec::from_iter(all.filter(|path| path.is_dir()));
    assert!(folders.len() >= 7);
    folders
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_read_as_transformers_has_them() {
    #[derive(serde::Deserialize)]
    struct Case {
        tokens: Vec<u32>,
        second: Option<usize>,
        result: Vec<f32>,
    }
    for path in made().into_iter().flat_map(|folder| [folder.with_extension("gguf"), folder]) {
        let model = models::Model::open(&path, Quant::F32);
        if path.ends_with("bert-ranking.gguf") {
            assert!(model.unwrap_err().to_string().contains("pooler"));
            continue;
        }
        let model = model.unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let cases: Vec<Case> =
            serde_json::from_slice(&std::fs::read(path.with_extension("results.json")).unwrap()).unwrap();
        for Case { tokens, second, result } in cases {
            let off = distance(&result, &reference::embedding(&model, &tokens, second));
            assert!(off < 1e-4, "{path:?}, {} tokens: off by {off}", tokens.len());
        }
    }
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_models_on_each_cpu_path() {
    for (path, quant) in made().iter().flat_map(|path| [(path, Quant::F32), (path, Quant::Q8_0)]) {
        check(&format!("{path:?}"), Source::open(path, quant).unwrap(), &[on("cpu")], &cpu_paths(), &LONG[..5]);
    }
}
