//! Drafters against the reference, and replies with their guesses against replies without.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use artifact::{Action, Artifact, Queue};
use compiler::{Source, Split};
use engine::generate::{Event, Generator, Options, Request, Speculation};
use engine::{Engine, Row, Settings, Stepper, Wanted};
use models::synthetic::Spec;
use models::{Drafter, Quant, reference};
use tempfile::TempDir;
use text::{Guide, Sampling};

use crate::fixtures::{Stored, path};
use crate::rig::{
    BOUND, Divergence, Subject, Way, cpu_paths, generate, on, open, random_tokens, real_gpu, shuffled_pages, simulated,
};
use crate::vulkan::software;

fn dense() -> Spec {
    Spec { width: 64, ffn: 96, head_width: 32, ..Spec::default() }
}

fn recurrent() -> Spec {
    Spec { architecture: "qwen35", key_heads: 2, value_heads: 2, state_width: 32, ..dense() }
}

fn with_block(spec: Spec) -> Source {
    let mut source = generate(&Spec { drafts: true, ..spec });
    source.insist_on_drafter().unwrap();
    source
}

fn joined(mut source: Source, drafter: &Path) -> Source {
    source.set_drafter(&Drafter::open(drafter, Quant::Q8_0).unwrap()).unwrap();
    source.insist_on_drafter().unwrap();
    source
}

fn with_model(spec: &Spec, small: &Spec) -> Source {
    let folder = TempDir::new().unwrap();
    small.write(folder.path().join("small.gguf")).unwrap();
    joined(generate(spec), &folder.path().join("small.gguf"))
}

/// Every expert is chosen, so that no near tie in a router decides anything.
fn kinds() -> [(&'static str, Source); 5] {
    let mixture = Spec { architecture: "qwen35moe", experts: 3, experts_used: 3, tied: true, ..recurrent() };
    [
        ("a block", with_block(recurrent())),
        ("a block with experts", with_block(mixture)),
        ("a narrower model", with_model(&dense(), &Spec { width: 32, layers: 1, seed: 2, ..dense() })),
        ("a recurrent model", with_model(&dense(), &Spec { seed: 2, tied: true, ..recurrent() })),
        ("a block of streams", with_block(crate::streams::spec())),
    ]
}

fn rows(tokens: &[u32], first: usize, wants_last: bool) -> Vec<Row> {
    let row = |(index, &token)| Row {
        token,
        position: (first + index) as u32,
        sequence: 0,
        wants_logits: wants_last && index + 1 == tokens.len(),
    };
    tokens.iter().enumerate().map(row).collect()
}

/// Reads all but the last three tokens as a prompt, decodes two, and then makes chains of guesses after the last.
fn check_chains(subject: &Subject, settings: &[Settings], length: usize, bound: Divergence) {
    let tokens = random_tokens(length, 200, 1);
    subject.for_each_engine(settings, |engine, what| {
        let (pages, prompt) = (shuffled_pages(engine), length - 3);
        let ahead = usize::from(engine.guessing().drafter.unwrap().reads_state);
        engine.step(&rows(&tokens[..prompt], 0, false), &[&pages], &mut |_, _| ()).unwrap();
        for chunk in rows(&tokens[ahead..prompt + ahead], 0, false).chunks(if ahead == 1 { prompt } else { 512 }) {
            if engine.guessing().drafter.unwrap().stores {
                engine.draft(chunk, &[&pages], Wanted::NOTHING).unwrap();
            }
        }
        engine.step(&rows(&tokens[prompt..length - 1], prompt, true), &[&pages], &mut |_, _| ()).unwrap();
        let mut own = rows(&tokens[prompt + ahead..], prompt, true);
        let (mut expected, mut found) = (vec![], vec![]);
        for depth in [1, 2, 7] {
            let wanted = Wanted { guides: &[Guide::likeliest()], depth, goes_on: &|_| true };
            let guesses =
                Vec::from_iter(engine.draft(&own, &[&pages], wanted).unwrap()[0].iter().map(|guess| guess.token));
            let logits = engine.draft_logits(1).unwrap().remove(0);
            assert!(logits.iter().all(|&logit| logit <= logits[guesses[depth - 1] as usize]), "{what}");
            expected.extend(reference::draft_logits(&subject.source.model, &tokens, &guesses[..depth - 1]).pop());
            found.push(logits);
            // A model of its own has taken the others in for good.
            own.retain(|row| ahead == 1 || row.wants_logits);
        }
        Divergence::of(expected.iter().zip(&found)).assert_within(bound, what);
    });
}

fn check_kinds(ways: &[Way], settings: &[Settings]) {
    for (name, source) in kinds() {
        check_chains(&Subject::new(name, source, ways), settings, 31, BOUND);
    }
}

fn gpu_ways() -> Vec<Way> {
    vec![on("2x1050ti").split(Split::Layers).hot(0.4), on("h100+3060").split(Split::Neurons)]
}

#[test]
fn chains_of_guesses_match_the_reference() {
    check_kinds(&[on("cpu")], &cpu_paths());
    check_kinds(&gpu_ways(), &simulated());
}

fn long_chunks(card: &str) -> Subject {
    let mut way = on(card).hot(0.4);
    way.options.prefill_chunk = Some(1024);
    Subject::new("long chunks", with_block(recurrent()), &[way])
}

#[test]
fn a_block_follows_a_long_chunk() {
    check_chains(&long_chunks("1050ti"), &simulated(), 530, BOUND);
}

#[test]
fn no_guess_on_one_gpu_waits_for_the_host_to_hear_of_the_last() {
    for (name, source) in kinds() {
        let program = on("1050ti").hot(0.4).compile(&source).program().unwrap();
        let mut steps = program.drafting.iter().flat_map(|drafting| &drafting.rounds).flat_map(|round| round.steps());
        assert!(!steps.any(|step| step.queue == Queue::Host && matches!(step.action, Action::Wait(_))), "{name}");
    }
}

/// A large vocabulary has more tokens than candidates, and more than the drafter's logits cover.
fn check_draws(ways: &[Way], settings: &[Settings], draws: usize) {
    let subject = Subject::new("draws", with_block(Spec { vocabulary: 40_000, width: 32, ..recurrent() }), ways);
    subject.for_each_engine(settings, |engine, what| {
        engine.feed(0, &[5]).unwrap();
        let mut passed = 0.0;
        for draw in (0..draws).map(|index| (index as f32 + 0.5) / draws as f32) {
            let guides = &[Guide { temperature: 0.5, top_k: 5, top_p: 0.9, min_p: 0.05, draws: vec![draw] }];
            let wanted = Wanted { guides, depth: 1, ..Wanted::NOTHING };
            let guess = engine.draft(&rows(&[6], 0, true), &[&[0]], wanted).unwrap().remove(0).remove(0);
            let logits = engine.draft_logits(1).unwrap().remove(0);
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            assert_eq!((logits.len(), guess.among.len()), (32_768, 5), "{what}");
            for &(token, weight) in &guess.among {
                assert!((weight - ((logits[token as usize] - peak) / 0.5).exp()).abs() < 1e-4, "{what}");
            }
            let total: f32 = guess.among.iter().map(|own| own.1).sum();
            let place = guess.among.iter().position(|own| own.0 == guess.token).unwrap();
            passed = guess.among[..place].iter().map(|own| own.1).sum::<f32>() / total;
            assert!((passed..passed + guess.among[place].1 / total).contains(&draw), "{what}: {draw} gave {guess:?}");
        }
        assert!(passed > 0.0, "{what}");
    });
}

#[test]
fn a_guess_is_drawn_by_the_weights_that_it_reports() {
    check_draws(&[on("cpu")], &cpu_paths()[..1], 16);
    check_draws(&[on("1050ti")], &simulated(), 2);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_lavapipe() {
    let [block, _, model, ..] = kinds();
    for (name, source) in [block, model] {
        check_chains(&Subject::new(name, source, &[on("lavapipe").hot(0.4)]), &software(), 31, BOUND);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_gpu() {
    check_kinds(&gpu_ways(), &real_gpu());
    check_chains(&long_chunks("h100"), &real_gpu(), 900, BOUND);
    check_draws(&[on("1050ti")], &real_gpu(), 16);
}

/// Runs the prompts together, and then each again with its reply and one more token.
fn replies(
    (source, artifact): (&Source, &Arc<Artifact>),
    settings: Settings,
    prompts: &[Vec<u32>],
    sampling: &Sampling,
) -> (Vec<Vec<u32>>, Speculation) {
    let artifact = artifact.clone();
    let load = move || Ok(Box::new(Engine::load(&artifact, &settings).unwrap()) as Box<dyn Stepper>);
    let options = Options { times_guesses: false, ..Options::default() };
    let generator = Generator::start(load, Arc::new(source.tokenizer().unwrap()), options).unwrap();
    let mut texts = prompts.to_vec();
    for _ in 0..2 {
        let request = |(index, text): (usize, &Vec<u32>)| Request {
            ignore_end: true,
            ..Request::new(text.clone(), sampling.clone(), 30 + 9 * index)
        };
        let (sender, events) = mpsc::channel();
        let _tickets = generator.submit(texts.iter().enumerate().map(request).collect(), move |index, event| {
            drop(sender.send((index, event)))
        });
        for (index, event) in events {
            match event {
                Event::Token(sampled) => texts[index].push(sampled.token),
                Event::Ended(outcome) => drop(outcome.unwrap()),
                _ => {}
            }
        }
        texts.iter_mut().for_each(|text| text.push(7));
    }
    // The counts are published before the generator rests.
    generator.unload().unwrap();
    (texts, generator.status().speculation)
}

fn at_depth(draft_tokens: Option<usize>) -> Settings {
    Settings { draft_tokens, threads: Some(1), ..Settings::default() }
}

fn greedy() -> Sampling {
    Sampling { temperature: 0.0, ..Sampling::default() }
}

/// Gives the counts at a depth of 3.
fn check_greedy(name: &str, source: &Source, prompts: &[Vec<u32>]) -> Speculation {
    let compiled = (source, &on("cpu").compile(source));
    let (expected, _) = replies(compiled, at_depth(Some(0)), prompts, &greedy());
    let counts = [None, Some(1), Some(2), Some(3), Some(4), Some(5), Some(6), Some(7)].map(|depth| {
        let (found, counts) = replies(compiled, at_depth(depth), prompts, &greedy());
        assert!(found == expected && counts.drafted > 0, "{name} at a depth of {depth:?}: {counts:?}");
        counts
    });
    counts[3]
}

fn prompts(count: u64) -> Vec<Vec<u32>> {
    (0..count).map(|seed| random_tokens(3 + 20 * seed as usize, 200, seed)).collect()
}

#[test]
fn greedy_replies_are_the_same_at_every_depth() {
    kinds().iter().for_each(|(name, source)| _ = check_greedy(name, source, &prompts(3)));
}

/// Its guesses are right only if its cache and its state have followed every step, prompt and reuse.
#[test]
fn a_model_that_drafts_for_itself_is_right() {
    for spec in [dense(), recurrent()] {
        let source = with_model(&spec, &spec);
        let counts = check_greedy(spec.architecture, &source, &prompts(3));
        assert!(counts.accepted as f64 > 0.97 * counts.drafted as f64, "{counts:?}");
        // Drawn guesses are mostly taken too, where the likeliest token seldom is.
        let sampling = Sampling { top_k: 8, ..Sampling::default() };
        let (_, counts) = replies((&source, &on("cpu").compile(&source)), at_depth(Some(2)), &prompts(2), &sampling);
        assert!(counts.accepted as f64 > 0.8 * counts.drafted as f64, "{counts:?}");
    }
}

#[test]
fn an_artifact_keeps_its_drafter_whether_or_not_it_runs_it() {
    let (folder, tokens) = (TempDir::new().unwrap(), [5, 80, 200, 31]);
    let large = Spec { vocabulary: 40_000, width: 32, ..dense() };
    // Beside one layer, a block costs too much.
    let unused = generate(&Spec { drafts: true, layers: 1, ..recurrent() });
    for (source, is_run) in [(with_block(recurrent()), true), (with_model(&large, &large), true), (unused, false)] {
        let path = on("1050ti").write(&source, folder.path());
        assert_eq!(Artifact::open(&path).unwrap().program().unwrap().drafting.is_some(), is_run);
        let logits = |source: &Source| reference::draft_logits(&source.model, &tokens, &[9]);
        assert!(logits(&open(&path)) == logits(&source));
    }
}

fn fixture() -> (Source, Stored) {
    let file = path("families/tiny-qwen35-mtp.gguf");
    (open(&file), Stored::of(&file))
}

/// The plan is to take the block unasked.
fn check_fixture(ways: &[Way], settings: &[Settings], length: usize) {
    let (source, Stored { tokens, draft_logits, .. }) = fixture();
    Subject::new("tiny-qwen35-mtp", source, ways).for_each_engine(settings, |engine, what| {
        for batch in [1, 4, 7] {
            let step =
                |first: usize| engine.draft_logits_of(first, &tokens[first..length.min(first + batch + 1)]).unwrap();
            let found: Vec<_> = (0..length - 1).step_by(batch).flat_map(step).collect();
            let pairs = draft_logits.iter().filter_map(|(&position, expected)| Some((expected, found.get(position)?)));
            Divergence::of(pairs).assert_within(BOUND, what);
        }
    });
}

#[test]
#[ignore = "needs the fixtures"]
fn the_fixture_s_block_gives_its_logits_and_changes_no_reply() {
    let (source, Stored { tokens, draft_logits, .. }) = fixture();
    let found = reference::draft_logits(&source.model, &tokens, &[]);
    let pairs = draft_logits.iter().map(|(&position, expected)| (expected, &found[position]));
    Divergence::of(pairs).assert_within(Divergence { mean: 1e-5, worst: 1e-4 }, "the reference");
    check_fixture(&[on("cpu")], &cpu_paths(), 300);
    check_fixture(&[on("1050ti")], &simulated(), 17);
    let counts = check_greedy("the fixture", &source, &[tokens[..40].to_vec(), tokens[100..150].to_vec()]);
    assert!(3 * counts.accepted > counts.drafted, "{counts:?}");
}

#[test]
#[ignore = "needs the fixtures and an NVIDIA GPU"]
fn the_fixture_s_block_on_a_real_gpu() {
    check_fixture(&[on("1050ti").hot(0.4), on("h100")], &real_gpu(), 300);
    let (source, Stored { tokens, .. }) = fixture();
    let settings = Settings { draft_tokens: Some(2), ..real_gpu().remove(0) };
    let (_, counts) = replies((&source, &on("h100").compile(&source)), settings, &[tokens[..40].to_vec()], &greedy());
    assert!(3 * counts.accepted > counts.drafted, "{counts:?}");
}

/// A file of those that `.ci/families.sh` makes.
fn made(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("POWERINFER_MADE").expect("POWERINFER_MADE is not set")).join(name)
}

const ASSISTED: [&str; 2] = ["gemma4-ple", "gemma4-moe"];

fn assisted(name: &str, ending: &str, quant: Quant) -> Source {
    let mut source = Source::open(&made(&format!("{name}{ending}")), quant).unwrap();
    source.set_drafter(&Drafter::open(&made(&format!("drafters.d/{name}{ending}")), quant).unwrap()).unwrap();
    source.insist_on_drafter().unwrap();
    source
}

fn check_assistants(ways: &[Way], settings: &[Settings]) {
    for name in ASSISTED {
        check_chains(&Subject::new(name, assisted(name, "", Quant::F32), ways), settings, 31, BOUND);
    }
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_assistants_guess_as_transformers_has_them() {
    for (name, ending) in ASSISTED.into_iter().flat_map(|name| [(name, ""), (name, ".gguf")]) {
        let (source, stored) = (assisted(name, ending, Quant::F32), Stored::of(&made(&format!("drafters.d/{name}"))));
        // The last three tokens are guesses.
        let (tokens, guesses) = stored.tokens.split_at(stored.tokens.len() - 3);
        let found = reference::draft_logits(&source.model, tokens, guesses);
        let pairs = stored.logits.iter().map(|(&position, expected)| (expected, &found[position]));
        Divergence::of(pairs).assert_within(Divergence { mean: 1e-6, worst: 1e-5 }, name);
        check_greedy(name, &source, &prompts(2));
    }
    check_assistants(&[on("cpu")], &cpu_paths());
    check_assistants(&gpu_ways(), &simulated());
}

#[test]
#[ignore = "needs an NVIDIA GPU, and the models that .ci/families.sh makes"]
fn made_assistants_on_a_real_gpu() {
    check_assistants(&gpu_ways(), &real_gpu());
}

#[test]
#[ignore = "needs the models that .ci/families.sh makes"]
fn made_blocks_are_the_same_in_a_folder_in_its_file_and_beside_that() {
    let [expected, others @ ..] = ["qwen35.gguf", "qwen35", "apart/qwen35.gguf"].map(|name| {
        let source = Source::open(&made(&format!("drafters.d/{name}")), Quant::F32).unwrap();
        reference::draft_logits(&source.model, &random_tokens(20, 200, 1), &[9])
    });
    for found in others {
        Divergence::of(expected.iter().zip(&found)).assert_within(Divergence { mean: 1e-9, worst: 1e-8 }, "qwen35");
    }
}
