//! Shows that sharing a step, with other sequences or with guesses, changes a reply by rounding at most.

use std::sync::{Arc, mpsc};

use compiler::read_vocabulary;
use engine::generate::{Event, Generator, Options, Request};
use engine::{Engine, Row, Settings, Stepper};
use models::reference;
use models::synthetic::Spec;
use text::{Sampled, Sampling, Tokenizer};

use crate::rig::{BOUND, Divergence, Subject, Way, cpu_paths, generate, on, random_tokens, real_gpu, simulated};

/// A sum that differs in its last bit can move an 8-bit activation by a step. That stays far below what quantising the
/// activations costs in the first place.
const ROUNDING: Divergence = Divergence { mean: 2e-4, worst: 2e-3 };

fn dense() -> Spec {
    Spec { width: 64, ffn: 160, head_width: 16, ..Spec::default() }
}

fn recurrent() -> Spec {
    let state = Spec { key_heads: 1, value_heads: 2, state_width: 32, attention_interval: 2, ..Spec::default() };
    Spec { architecture: "qwen35", width: 64, ffn: 64, head_width: 64, ..state }
}

/// Runs one step over `(sequence, token, position)`, where each sequence has its own page, and gives the first logits.
fn step(engine: &mut Engine, rows: &[(usize, u32, usize)]) -> Vec<Vec<f32>> {
    let row =
        |&(sequence, token, at): &(usize, u32, usize)| Row { token, position: at as u32, sequence, wants_logits: true };
    let (rows, mut found): (Vec<Row>, _) = (rows.iter().map(row).collect(), vec![]);
    let pages: Vec<[u32; 1]> = (0..8).map(|page| [page]).collect();
    let pages: Vec<&[u32]> = pages.iter().map(|list| &list[..]).collect();
    engine.step(&rows, &pages, &mut |_, logits| found.push(logits.to_vec())).unwrap();
    found
}

/// Sequence 0 runs alone, and then in steps of 2, 4 and 8 with two different sets of neighbours, at either end.
fn check_company(spec: &Spec, ways: &[Way], settings: &[Settings]) {
    let settings: Vec<Settings> = settings.iter().map(|own| Settings { parallel: Some(8), ..own.clone() }).collect();
    let tokens = random_tokens(4, spec.vocabulary, 1);
    Subject::generated(spec, ways).for_each_engine(&settings, |engine, what| {
        let mut among = |count: usize, place: usize, seed: u64| {
            let each = tokens.iter().enumerate().map(|(at, &token)| {
                let others = (1..count).zip(random_tokens(count, spec.vocabulary, seed + at as u64));
                let mut rows: Vec<_> = others.map(|(sequence, token)| (sequence, token, at)).collect();
                rows.insert(place, (0, token, at));
                step(engine, &rows).swap_remove(place)
            });
            each.collect::<Vec<_>>()
        };
        let alone = among(1, 0, 0);
        let together = [2, 4, 8].map(|count| (among(count, 0, 10), among(count, count - 1, 20)));
        for (first, last) in together {
            assert!(first == last, "{what}: the neighbours or the place changed the logits");
            assert!(first == alone || !engine.rounds_alike(), "{what}: the size of the step changed the logits");
            Divergence::of(alone.iter().zip(&first)).assert_within(ROUNDING, what);
        }
    });
}

#[test]
fn company_changes_no_bit_on_the_cpu() {
    let experts = Spec { architecture: "qwen35moe", experts: 8, ..recurrent() };
    [dense(), experts].iter().for_each(|spec| check_company(spec, &[on("cpu"), on("cpu").eight_bit()], &cpu_paths()));
}

/// This is wide enough for the kernels of 4 and 8 rows to divide their sums differently.
fn wide() -> Spec {
    Spec { layers: 1, width: 64, ffn: 4096, head_width: 16, ..Spec::default() }
}

#[test]
fn only_the_size_of_a_step_matters_on_a_simulated_gpu() {
    [wide(), recurrent()].iter().for_each(|spec| check_company(spec, &[on("1050ti")], &simulated()));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn only_the_size_of_a_step_matters_on_a_real_gpu() {
    [wide(), recurrent()].iter().for_each(|spec| check_company(spec, &[on("1050ti"), on("h100")], &real_gpu()));
}

/// Guesses run after a token, of which some are right. The sequence goes on behind those, in each kind of step.
pub fn check_rollback(subject: &Subject, settings: &[Settings]) {
    let tokens = random_tokens(32, 200, 1);
    subject.for_each_engine(settings, |engine, what| {
        let mut run = |tokens: &[u32], first: usize| engine.logits_of(first, tokens).unwrap();
        for (guesses, right, next) in [(1, 0, 1), (3, 2, 2), (7, 0, 4), (7, 5, 1), (7, 7, 8), (2, 1, 12)] {
            let end = 4 + right;
            let [expected, found] = [&tokens[end..], &[9; 7]].map(|wrong| {
                run(&tokens[..3], 0);
                run(&[&tokens[3..end], &wrong[..guesses - right]].concat(), 3);
                run(&tokens[end..end + next], end)
            });
            assert!(found == expected, "{what}: {right} of {guesses}");
            let whole = reference::logits(&subject.source.model, &tokens[..end + next]);
            Divergence::of(whole[end..].iter().zip(&found)).assert_within(BOUND, what);
        }
    });
}

#[test]
fn recurrent_state_forgets_wrong_guesses() {
    check_rollback(&Subject::generated(&recurrent(), &[on("cpu")]), &cpu_paths());
    check_rollback(&Subject::generated(&recurrent(), &[on("1050ti")]), &simulated());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn recurrent_state_forgets_wrong_guesses_on_a_real_gpu() {
    check_rollback(&Subject::generated(&recurrent(), &[on("1050ti"), on("h100")]), &real_gpu());
}

/// A bias leaves mostly one token, so guesses are often right and sometimes wrong. The vocabulary is large enough for
/// the two replies to be sampled on different threads.
#[test]
fn seeded_replies_and_their_logprobs_are_the_same_with_speculation() {
    for spec in [dense(), recurrent()] {
        let source = generate(&Spec { vocabulary: 16_384, ..spec });
        let tokenizer = Arc::new(Tokenizer::new(read_vocabulary(&source.model.metadata).unwrap()).unwrap());
        let (artifact, settings) = (on("cpu").compile(&source), Settings { threads: Some(2), ..Settings::default() });
        let load = move || Ok(Box::new(Engine::load(&artifact, &settings).unwrap()) as Box<dyn Stepper>);
        let generator =
            Generator::start(load, tokenizer, Options { times_guesses: false, ..Options::default() }).unwrap();
        let replies = |speculate: bool| {
            let request = |seed: u64| {
                let (logit_bias, seed) = (vec![(65, 100.0), (66, 94.0)], Some(seed));
                let sampling = Sampling {
                    temperature: 2.0,
                    logit_bias: logit_bias.into(),
                    seed,
                    logprobs: Some(2),
                    ..Default::default()
                };
                Request { speculate, ..Request::new(vec![67], sampling, 120) }
            };
            let ((sender, events), mut replies) = (mpsc::channel(), [const { Vec::<Sampled>::new() }; 2]);
            let sink = move |index, event| drop(sender.send((index, event)));
            let _tickets = generator.submit(vec![request(1), request(2)], sink).unwrap();
            for (index, event) in events {
                if let Event::Token(sampled) = event {
                    replies[index].push(sampled);
                }
            }
            replies
        };
        let (guessed, plain) = (replies(true), replies(false));
        assert!(guessed == plain && plain[0] != plain[1] && plain[0].len() == 120);
        let counts = generator.status().speculation;
        assert!(counts.accepted > 0, "{counts:?}");
    }
}
