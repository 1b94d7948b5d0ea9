//! Models that RAM cannot hold, or that cannot all be pinned.

use std::fs::File;
use std::sync::Arc;

use artifact::{Action, Artifact, Home, Program};
use compiler::{Predictor, Source, Split};
use engine::{Engine, Row, Settings, StepError, Stepper};
use models::reference;
use models::synthetic::Spec;

use crate::experts::{EVICTING, flipped_in_replay, hybrid, most_flipped};
use crate::rig::{BOUND, Divergence, SHORT, Way, generate, logits, on, random_tokens, real_gpu, simulated};

fn mixture() -> Spec {
    Spec { layers: 8, experts: 16, types: vec!["Q8_0"], ..hybrid() }
}

fn dense() -> Spec {
    Spec { layers: 12, width: 128, ffn: 512, head_width: 64, types: vec!["Q8_0"], ..Spec::default() }
}

/// The RAM that gives the weights this share of what they could use beyond the least.
fn ram_for(program: &Program, share: f64) -> u64 {
    let least = program.least_room();
    program.ram_for_weights(program.capacity, least + (share * (program.host_weight_bytes() - least) as f64) as u64)
}

/// Compiled for so little RAM that its table stays on disk, and its experts are guessed.
fn short_of_ram(source: &Source, mut way: Way, share: f64) -> (Arc<Artifact>, Settings) {
    way.options.context = Some(640);
    let whole = way.compile(source).program().unwrap();
    way.options.ram = Some(ram_for(&whole, share));
    (way.compile(source), simulated().remove(0))
}

#[test]
fn the_cpu_gives_the_same_logits_whatever_stays_on_disk() {
    for spec in [mixture(), dense()] {
        let (source, steps) = (generate(&spec), [&[70], &EVICTING[1..]].concat());
        let tokens = random_tokens(steps.iter().sum(), source.model.graph.vocabulary_size(), 1);
        let artifact = on("cpu").compile(&source);
        let expected = logits(&mut Engine::load(&artifact, &Settings::default()).unwrap(), &tokens, &steps);
        let stated = |share| {
            (
                artifact.clone(),
                Settings { ram: Some(ram_for(&artifact.program().unwrap(), share)), ..Settings::default() },
            )
        };
        for (artifact, settings) in [stated(0.0), stated(0.6), short_of_ram(&source, on("cpu"), 0.3)] {
            let mut engine = Engine::load(&artifact, &settings).unwrap();
            let loaded = engine.disk_bytes();
            assert!(logits(&mut engine, &tokens, &steps) == expected, "{} in {:?}", spec.architecture, settings.ram);
            assert!(engine.disk_bytes() > loaded);
        }
    }
}

#[test]
fn a_plan_for_little_ram_leaves_its_table_on_disk_and_guesses_experts() {
    let source = generate(&mixture());
    for way in [on("cpu"), on("1050ti").hot(0.2)] {
        let (artifact, _) = short_of_ram(&source, way.clone(), 0.2);
        let (summary, program) = (&artifact.manifest().summary, artifact.program().unwrap());
        let guesses =
            program.schedules[0].body.iter().filter(|step| matches!(step.action, Action::Want(want) if want.is_guess));
        assert_eq!((guesses.count(), program.buffers_at(Home::Disk).count()), (7, 1));
        assert!(
            summary.disk_bytes > program.table_bytes() && summary.host_bytes < program.host_bytes(program.capacity)
        );
        let roomy = way.compile(&source);
        assert!(summary.predicted_decode_tps < roomy.manifest().summary.predicted_decode_tps);
        assert_eq!(roomy.manifest().summary.disk_bytes, 0);
    }
}

/// With all in RAM and a part pinned, and then with some on disk too.
fn check_gpus(ways: &[Way], base: &Settings, steps: &[usize]) {
    let source = generate(&mixture());
    let tokens = random_tokens(steps.iter().sum(), source.model.graph.vocabulary_size(), 1);
    for way in ways {
        let (whole, short) = (way.compile(&source), short_of_ram(&source, way.clone(), 0.7).0);
        let pinned = whole.manifest().summary.pinned_bytes;
        let third = Some(whole.program().unwrap().host_weight_bytes().min(pinned) / 3);
        for (artifact, pin_limit) in [(&whole, third), (&short, None), (&short, third)] {
            let mut engine = Engine::load(artifact, &Settings { pin_limit, ..base.clone() }).unwrap();
            let what = format!("{} pinning {pin_limit:?}", way.target);
            let flipped = flipped_in_replay(&mut engine, &source.model, &tokens, steps, BOUND, &what);
            // Each layer has its own near ties, and the usual bound is for three.
            let most = most_flipped(&tokens) * mixture().layers as f64 / 3.0;
            assert!(flipped < most, "{what}: the choices differ on {flipped} of the tokens");
            let traffic = engine.expert_traffic().unwrap().unwrap();
            assert!(traffic.cpu_bytes > 0 && (traffic.link_bytes > 0 || way.target == "lavapipe"), "{traffic:?}");
        }
    }
}

fn check_dense(way: &Way, base: &Settings) {
    let source = generate(&dense());
    let tokens = random_tokens(SHORT.iter().sum(), source.model.graph.vocabulary_size(), 1);
    let (expected, artifact) = (reference::logits(&source.model, &tokens), way.compile(&source));
    let program = artifact.program().unwrap();
    for ram in [None, Some(ram_for(&program, 0.3))] {
        let settings = Settings { ram, pin_limit: Some(program.host_weight_bytes() / 4), ..base.clone() };
        let found = logits(&mut Engine::load(&artifact, &settings).unwrap(), &tokens, SHORT);
        Divergence::of(expected.iter().zip(&found)).assert_within(BOUND, &format!("a dense model in {ram:?}"));
    }
}

fn swapping(mut way: Way) -> Way {
    way.options.predictor = Predictor::Router;
    way
}

#[test]
fn simulated_gpus_fetch_only_what_is_pinned() {
    check_gpus(&[swapping(on("1050ti").hot(0.2))], &simulated()[0], &[9, 1, 1, 2, 1, 1, 1, 1]);
    check_dense(&on("1050ti").hot(0.25), &simulated()[0]);
}

#[test]
#[ignore = "slow on the simulator"]
fn a_whole_chunk_reads_what_was_made_ready_for_it() {
    check_gpus(&[on("1050ti").hot(0.2)], &simulated()[0], &[1, 1, 1, 512, 1, 1, 2]);
}

#[test]
#[ignore = "needs lavapipe"]
fn weights_come_from_disk_on_lavapipe() {
    let settings = Settings { devices: engine::Devices::Cards(vec![0]), ..simulated().remove(0) };
    check_gpus(&[on("lavapipe").hot(0.2)], &settings, &[9, 1, 1, 2]);
    check_dense(&on("lavapipe").hot(0.25), &settings);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    for settings in real_gpu() {
        check_gpus(
            &[on("h100").hot(0.2), swapping(on("1050ti").hot(0.2)), on("2x1050ti").split(Split::Neurons).hot(0.2)],
            &settings,
            EVICTING,
        );
        check_dense(&on("1050ti").hot(0.25), &settings);
    }
}

#[test]
fn the_hottest_unpinned_experts_still_reach_the_gpu() {
    let artifact = on("1050ti").hot(0.25).compile(&generate(&mixture()));
    let program = artifact.program().unwrap();
    // Enough for the passage and some windows, and for no frame.
    let settings = Settings { pin_limit: Some(8 * program.banks[0].item_bytes), ..simulated().remove(0) };
    let mut engine = Engine::load(&artifact, &settings).unwrap();
    (0..24).for_each(|_| engine.feed(0, &[7]).unwrap());
    let traffic = engine.expert_traffic().unwrap().unwrap();
    assert!(traffic.link_bytes >= 4 * program.banks[0].item_bytes, "{traffic:?}");
}

#[test]
#[cfg_attr(windows, ignore = "a file that is in use cannot be changed there")]
fn a_damaged_block_on_disk_fails_by_name_when_it_is_read_and_not_before() {
    for spec in [mixture(), dense()] {
        let (source, folder) = (generate(&spec), tempfile::tempdir().unwrap());
        let path = on("cpu").write(&source, folder.path());
        let sound = Arc::new(Artifact::open(&path).unwrap());
        let (program, sections) = (sound.program().unwrap(), &sound.manifest().sections);
        let start = path.metadata().unwrap().len() - sections.last().map_or(0, |last| last.offset + last.len_bytes);
        let start = start + sections.iter().find(|section| section.name == "host.weights").unwrap().offset;
        let division = program.divide(program.least_room()).unwrap();
        let on_disk = division
            .pieces
            .iter()
            .filter(|piece| piece.is_on_disk && piece.slice.len_bytes > 16 << 10)
            .map(|piece| piece.slice);
        let last = program
            .banks
            .last()
            .map(|bank| (8..16).map(|item| bank.weights.part(item * bank.item_bytes, bank.item_bytes)));
        let file = File::options().write(true).open(&path).unwrap();
        for slice in on_disk.chain(last.into_iter().flatten()) {
            system::write_all_at(&file, b"damage", start + slice.offset + slice.len_bytes / 2).unwrap();
        }
        let settings = Settings { ram: Some(ram_for(&program, 0.0)), ..Settings::default() };
        let mut engine = Engine::load(&Arc::new(Artifact::open(&path).unwrap()), &settings).unwrap();
        let rows: Vec<Row> =
            (0..30).map(|position| Row { token: position, position, sequence: 0, wants_logits: true }).collect();
        for _ in 0..2 {
            let outcome = engine.step(&rows, &[&[0]], &mut |_, _| panic!("there are no logits"));
            let Err(StepError::Fault(message)) = outcome else { panic!("{outcome:?}") };
            assert!(message.contains("model.pinfer") && message.contains("fails its checksum"), "{message}");
        }
    }
}

#[test]
fn too_little_ram_is_refused_with_the_least() {
    let artifact = on("cpu").compile(&generate(&mixture()));
    let ram = Some(ram_for(&artifact.program().unwrap(), 0.0) - 1);
    let message = Engine::load(&artifact, &Settings { ram, ..Settings::default() }).err().unwrap().to_string();
    assert!(message.contains("needs at least") && message.contains("raise --ram"), "{message}");
}

#[test]
fn conversations_that_are_kept_take_their_room_from_the_weights() {
    let artifact = on("cpu").compile(&generate(&mixture()));
    let (program, kept) = (artifact.program().unwrap(), 64 << 20);
    let load =
        |ram| Engine::load(&artifact, &Settings { ram: Some(ram), reuse_bytes: Some(kept), ..Settings::default() });
    let whole = ram_for(&program, 1.0);
    assert!(load(whole).err().unwrap().to_string().contains("--host-cache"));
    assert!(load(whole + kept - artifact::tiers::reuse_bytes(whole) - (1 << 20)).unwrap().disk_bytes() > 0);
    assert_eq!(load(whole + kept).unwrap().disk_bytes(), 0);
}
