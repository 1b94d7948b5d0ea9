//! Layers that see only their last positions, which are kept in a ring or else in the pages.

use std::sync::Arc;

use compiler::{Compilation, Source, Target, read_vocabulary};
use engine::generate::{Generator, Options};
use engine::{Engine, Settings, Stepper};
use models::reference;
use models::synthetic::{Spec, write_gguf};
use text::Tokenizer;

use crate::conversation::dictate;
use crate::fixtures::path;
use crate::rig::{BOUND, EIGHT_BIT_BOUND, Subject, Way, cpu_paths, on, open, random_tokens, real_gpu, simulated};
use crate::sequences::check_two_sequences;
use crate::vulkan::software;

pub fn windowed(window: i64) -> Source {
    let spec = Spec { layers: 1, width: 32, ffn: 32, heads: 2, kv_heads: 1, head_width: 32, ..Spec::default() };
    with_window(&spec, window)
}

fn with_window(spec: &Spec, window: i64) -> Source {
    let (folder, mut metadata) = (tempfile::tempdir().unwrap(), spec.metadata().unwrap());
    metadata.insert("llama.attention.sliding_window", window);
    write_gguf(&folder.path().join("model.gguf"), &metadata, &spec.tensors().unwrap()).unwrap();
    open(&folder.path().join("model.gguf"))
}

pub fn with_rings(mut way: Way) -> Way {
    way.options.parallel = Some(2);
    way
}

/// The steps go round the ring, fill it with a whole chunk, and decode over several stretches of attention.
fn check(targets: &[&str], settings: &[Settings]) {
    let steps = [170, 1, 2, 512, 8, 1, 30, 1];
    for &target in targets {
        let subject = Subject::new("windowed", windowed(160), &[on(target), with_rings(on(target))]);
        let mut slots = vec![];
        subject.for_each_engine(&settings[..1], |engine, _| slots.push(engine.limits().slots));
        assert_eq!(slots, [0, 2]);
        subject.assert_matches_reference(settings, &steps, BOUND);
    }
    let eight_bit = [with_rings(on(targets[0]).eight_bit())];
    Subject::new("windowed", windowed(7), &eight_bit).assert_matches_reference(settings, &[40, 1, 8], EIGHT_BIT_BOUND);
}

#[test]
fn a_card_that_is_short_of_memory_keeps_windows_for_fewer_sequences() {
    let spec =
        Spec { layers: 2, ffn: 16_384, heads: 16, kv_heads: 16, head_width: 128, context: 32_768, ..Spec::default() };
    let source = with_window(&spec, 6000);
    for (target, slots) in [("h100", 4), ("1050ti:360MiB", 2), ("1050ti:260MiB", 1)] {
        let compilation = Compilation::plan(&source, &Target::parse(target).unwrap(), &Default::default()).unwrap();
        assert_eq!((compilation.summary().context, compilation.summary().state_slots), (32_768, slots), "{target}");
        assert!(compilation.summary().layers.iter().all(|layer| layer.device == "gpu0"), "{target}");
    }
}

#[test]
fn on_each_cpu_path() {
    check(&["cpu"], &cpu_paths());
}

#[test]
fn on_simulated_gpus() {
    check(&["1050ti", "h100"], &simulated());
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    check(&["lavapipe"], &software());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    check(&["1050ti", "h100"], &real_gpu());
}

#[test]
fn sequences_in_one_step_keep_to_their_own_rings() {
    for (target, settings) in [("cpu", cpu_paths()), ("1050ti", simulated())] {
        check_two_sequences(&Subject::new("windowed", windowed(7), &[with_rings(on(target))]), &settings[..1]);
    }
}

/// Each turn repeats itself in part, so that some guesses are right and some are wrong. One turn goes back into the
/// prompt, and a side request takes the whole cache.
#[test]
#[ignore = "needs the fixtures"]
fn fixtures_hold_over_a_long_conversation_with_reuse_parking_and_rollback() {
    for name in ["gemma3", "gemma4-ple", "gpt-oss"] {
        let source = open(&path(&format!("families/tiny-{name}.gguf")));
        let tokenizer = Arc::new(Tokenizer::new(read_vocabulary(&source.model.metadata).unwrap()).unwrap());
        let end = tokenizer.end_ids()[0];
        let text = |count: usize, seed: u64| {
            Vec::from_iter(random_tokens(count, 200, seed).into_iter().map(|token| token + 10))
        };
        for parallel in [2, 8] {
            let mut way = on("cpu");
            (way.options.context, way.options.parallel) = (Some(2304), Some(parallel));
            let (artifact, settings) = (way.compile(&source), Settings { threads: Some(2), ..Settings::default() });
            assert_eq!(Engine::load(&artifact, &settings).unwrap().limits().slots > 0, parallel == 2);
            let load = move || Ok(Box::new(Engine::load(&artifact, &settings).unwrap()) as Box<dyn Stepper>);
            let options = Options { host_cache_bytes: Some(256 << 20), times_guesses: false, ..Options::default() };
            let generator = Generator::start(load, tokenizer.clone(), options).unwrap();

            let (mut tokens, mut each) = (vec![], vec![]);
            for turn in 0..7 {
                match turn {
                    3 => drop(dictate(&generator, &text(2290, 99), &[end])),
                    5 => tokens.truncate(tokens.len() - 150),
                    _ => {}
                }
                assert_eq!(generator.status().pages_parked > 0, turn >= 3);
                let seen = tokens.len();
                tokens.extend(text(280, turn));
                let copied = |start: usize| tokens[seen + start..][..12].to_vec();
                let reply = [copied(0), copied(50), copied(100), vec![end]].concat();
                let (cached, found) = dictate(&generator, &tokens, &reply);
                assert!(cached + 32 >= seen, "turn {turn} reused {cached} of {seen} tokens");
                each.extend(found.into_iter().zip(tokens.len() - 1..).filter(|_| turn != 4));
                tokens.extend(reply);
            }
            let speculation = generator.status().speculation;
            assert!(
                tokens.len() > 2000
                    && speculation.rollbacks == 0
                    && (1..speculation.drafted).contains(&speculation.accepted),
                "{speculation:?}"
            );
            let expected = reference::logits(&source.model, &tokens);
            let mut each =
                Vec::from_iter(each.iter().map(|(found, position)| reference::kl(&expected[*position], found)));
            each.sort_by(f64::total_cmp);
            // One flipped choice of experts can move a row far.
            let (median, mean) = (each[each.len() / 2], each.iter().sum::<f64>() / each.len() as f64);
            println!("{name}, {parallel} sequences: mean KL {mean:.2e}, median {median:.2e}");
            assert!(median <= 1e-3 && mean <= 1e-2, "{name}: mean KL {mean}, median {median}");
        }
    }
}

/// Going back a second time would pass what the ring still holds of the first.
#[test]
fn a_ring_goes_back_by_up_to_a_chunk_from_the_furthest_that_it_has_been() {
    let source = windowed(64);
    let tokenizer = Arc::new(Tokenizer::new(read_vocabulary(&source.model.metadata).unwrap()).unwrap());
    let artifact = with_rings(on("cpu")).compile(&source);
    let settings = Settings { parallel: Some(1), ..cpu_paths().remove(0) };
    let load = move || Ok(Box::new(Engine::load(&artifact, &settings).unwrap()) as Box<dyn Stepper>);
    let options = Options { host_cache_bytes: Some(0), ..Options::default() };
    let generator = Generator::start(load, tokenizer.clone(), options).unwrap();
    let text = random_tokens(1500, 200, 1);
    for (shared, reused) in [(1500, 0), (1024, 1024), (960, 0)] {
        let prompt = [&text[..shared], &[201, 202]].concat();
        let (cached, found) = dictate(&generator, &prompt, &[7, tokenizer.end_ids()[0]]);
        let kl = reference::kl(reference::logits(&source.model, &prompt).last().unwrap(), &found[0]);
        assert!(cached == reused && kl < BOUND.mean, "{cached} of {shared} tokens, and a KL of {kl}");
    }
}
