//! Trained models, against the logits that `transformers` computed. `POWERINFER_FIXTURES` names their folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use compiler::{CacheType, Profile, Split, read_vocabulary};
use engine::Settings;
use models::reference::kl;
use text::{Encoding, Tokenizer};

use crate::experts::{assert_matches_replay, cache_ways};
use crate::rig::{
    BOUND, Divergence, EIGHT_BIT_BOUND, Subject, Way, cpu_paths, gpu_ways, logits, on, open, real_gpu, simulated,
};

#[derive(serde::Deserialize)]
pub struct Stored {
    pub tokens: Vec<u32>,
    /// The row that follows each of some positions.
    pub logits: BTreeMap<usize, Vec<f32>>,
    /// The same from a block that drafts.
    #[serde(default)]
    pub draft_logits: BTreeMap<usize, Vec<f32>>,
}

impl Stored {
    /// Those that lie beside a model.
    pub fn of(model: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(model.with_extension("logits.json")).unwrap()).unwrap()
    }
}

pub fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("POWERINFER_FIXTURES").expect("POWERINFER_FIXTURES is not set")).join(name)
}

pub const DENSE: &[&str] = &["tiny-llama", "tiny-qwen3"];
pub const MIXTURES: &[&str] = &["tiny-qwen3moe", "tiny-qwen35moe"];

fn subjects<'a>(names: &[&'a str], ways: &[Way]) -> Vec<(&'a str, Subject)> {
    let subject = |&name: &&'a str| {
        let (mut source, imatrix) = (open(&path(&format!("{name}.gguf"))), path(&format!("{name}.imatrix.gguf")));
        source.profile = imatrix.exists().then(|| Profile::read(&source.model, &[imatrix]).unwrap());
        (name, Subject::new(name, source, ways))
    };
    names.iter().map(subject).collect()
}

/// Runs up to `most_tokens` of each fixture, all as prefill and then all as decode.
pub fn check(names: &[&str], ways: &[Way], settings: &[Settings], most_tokens: usize) {
    let dense_bound = if ways.iter().all(|way| way.options.kv == CacheType::Q8) { EIGHT_BIT_BOUND } else { BOUND };
    for (name, subject) in subjects(names, ways) {
        let stored = Stored::of(&path(name.trim_end_matches(".unmerged")));
        let is_dense = subject.source.model.graph.routes().next().is_none();
        let tokens = &stored.tokens[..most_tokens.min(stored.tokens.len())];
        subject.for_each_engine(settings, |engine, what| {
            for (path, rows) in [("prefill", 512), ("decode", 1)] {
                let (found, what) = (logits(engine, tokens, &[rows]), format!("{what}, {path}"));
                let pairs =
                    stored.logits.range(..tokens.len()).map(|(&position, expected)| (expected, &found[position]));
                if is_dense {
                    Divergence::of(pairs).assert_within(dense_bound, &what);
                    continue;
                }
                // One flipped choice of experts can move a row far, so the bound is on the median and not the worst.
                let mut each: Vec<f64> = pairs.map(|(expected, found)| kl(expected, found)).collect();
                each.sort_by(f64::total_cmp);
                let (median, mean) = (each[each.len() / 2], each.iter().sum::<f64>() / each.len() as f64);
                println!("{what}: mean KL {mean:.2e}, median {median:.2e}");
                assert!(median <= 1e-3 && mean <= 1e-2, "{what}: mean KL {mean}, median {median}");
            }
        });
    }
}

/// Decodes most of 2,000 tokens of real text one at a time, so that a small cache evicts throughout.
fn check_long_run(ways: &[Way], settings: &[Settings]) {
    let text = std::fs::read_to_string(path("evaluation.txt")).unwrap();
    let steps = [vec![300], vec![1; 800], vec![8, 4, 2, 86], vec![1; 800]].concat();
    for (_, subject) in subjects(MIXTURES, ways) {
        let tokenizer = Tokenizer::new(read_vocabulary(&subject.source.model.metadata).unwrap()).unwrap();
        let tokens = &tokenizer.encode(&text, Encoding::FULL)[..2000];
        subject.for_each_engine(settings, |engine, what| {
            assert_matches_replay(engine, &subject.source.model, tokens, &steps, what)
        });
    }
}

#[test]
#[ignore = "needs the fixtures"]
fn on_each_cpu_path() {
    [DENSE, MIXTURES].into_iter().for_each(|names| check(names, &[on("cpu")], &cpu_paths(), usize::MAX));
}

#[test]
#[ignore = "needs the fixtures"]
fn long_runs_of_mixtures_on_each_cpu_path() {
    check_long_run(&[on("cpu")], &cpu_paths());
}

#[test]
#[ignore = "needs the fixtures"]
fn dense_on_simulated_gpus() {
    check(DENSE, &gpu_ways(), &simulated(), 34);
}

#[test]
#[ignore = "needs the fixtures"]
fn mixtures_on_simulated_gpus() {
    check(MIXTURES, &cache_ways(), &simulated(), 34);
}

/// Two and three cards, equal and unequal, under both partitions, with and without cold parts.
fn several_gpus() -> Vec<Way> {
    let ways = |split, [two, three]: [f64; 2]| {
        [on("2x1050ti").split(split).hot(two), on("3060+1050ti+1060").split(split).hot(three)]
    };
    [ways(Split::Layers, [1.0, 0.4]), ways(Split::Neurons, [0.4, 1.0])].concat()
}

#[test]
#[ignore = "needs the fixtures"]
fn on_several_simulated_gpus() {
    [DENSE, MIXTURES].into_iter().for_each(|names| check(names, &several_gpus(), &simulated(), 17));
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn on_several_planned_gpus_on_a_real_gpu() {
    check(&[DENSE, MIXTURES].concat(), &several_gpus(), &real_gpu(), usize::MAX);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn dense_on_a_real_gpu() {
    check(DENSE, &gpu_ways(), &real_gpu(), usize::MAX);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn mixtures_on_a_real_gpu() {
    check(MIXTURES, &cache_ways(), &real_gpu(), usize::MAX);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn long_runs_of_mixtures_on_a_real_gpu() {
    check_long_run(&[on("1050ti").hot(0.09), on("h100").hot(0.4)], &real_gpu());
}

#[test]
#[ignore = "needs the fixtures"]
fn dense_with_an_eight_bit_cache() {
    check(DENSE, &[on("cpu").eight_bit()], &cpu_paths(), usize::MAX);
    check(DENSE, &[on("1050ti").eight_bit()], &simulated(), 34);
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn dense_with_an_eight_bit_cache_on_a_real_gpu() {
    check(DENSE, &[on("1050ti").eight_bit(), on("h100").eight_bit()], &real_gpu(), usize::MAX);
}
