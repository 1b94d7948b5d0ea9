//! Checks the scheduler against the model in [`model`].

mod embedding;
mod keeping;
mod model;
mod seeing;

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use model::*;
use powerinfer_engine::generate::{Event, Finish, GenerateError, Generator, Options, Request, Speculation, Ticket};
use powerinfer_engine::{Limits, Stepper};
use text::{Constraint, Sampling, TokenType, Tokenizer, Vocabulary};

fn tokenizer() -> Arc<Tokenizer> {
    let tokens: Vec<String> = ('a'..='z').chain('0'..='3').map(String::from).collect();
    let (scores, token_types) = (vec![0.0; tokens.len()], vec![TokenType::Normal; tokens.len()]);
    Arc::new(Tokenizer::new(Vocabulary { tokens, scores, token_types, eos: Some(END), ..Default::default() }).unwrap())
}

fn start(limits: Limits, options: Options) -> (Generator, Arc<Probe>) {
    let probe = Arc::new(Probe::default());
    let shared = probe.clone();
    let load = move || {
        shared.loads.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(Model::new(limits, shared.clone())) as Box<dyn Stepper>)
    };
    (Generator::start(load, tokenizer(), Options { times_guesses: false, ..options }).unwrap(), probe)
}

fn with_host_cache(bytes: u64) -> Options {
    Options { host_cache_bytes: Some(bytes), ..Options::default() }
}

fn request(prompt: &[u32], count: usize) -> Request {
    // Timing decides which guesses are checked, and other tests count steps.
    let speculate = prompt.starts_with(&REFRAIN);
    Request { speculate, ..Request::new(prompt.to_vec(), Sampling { temperature: 0.0, ..Sampling::default() }, count) }
}

fn submit(generator: &Generator, requests: Vec<Request>) -> (Vec<Ticket>, mpsc::Receiver<(usize, Event)>) {
    let (sender, events) = mpsc::channel();
    (generator.submit(requests, move |index, event| drop(sender.send((index, event)))).unwrap(), events)
}

/// Runs the prompts together, checks each reply, and gives the order in which they ended.
fn run_together(generator: &Generator, prompts: &[(Vec<u32>, usize)]) -> Vec<usize> {
    let (_tickets, events) = submit(generator, prompts.iter().map(|(prompt, count)| request(prompt, *count)).collect());
    let (mut replies, mut order) = (vec![Vec::new(); prompts.len()], Vec::new());
    for (index, event) in events {
        match event {
            Event::Token(sampled) => replies[index].push(sampled.token),
            Event::Ended(outcome) => order.push(outcome.map(|_| index).unwrap()),
            _ => {}
        }
    }
    for ((prompt, count), reply) in prompts.iter().zip(replies) {
        assert_eq!(reply, alone(prompt, *count));
    }
    order
}

fn cached(generator: &Generator, prompt: &[u32], count: usize) -> usize {
    let reply = generator.complete(request(prompt, count), |_| true).unwrap();
    assert_eq!(reply.tokens, alone(prompt, count));
    reply.cached_tokens
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn each_request_gets_what_it_would_alone_however_small_the_cache() {
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    };
    let shapes = [(64, 4, 10), (17, 4, 10), (5, 16, 7), (70, 1, 32)];
    let memories = [(0, 0), (0, 200), (0, 9000), (1, 9000), (3, 0), (3, 300), (4, 9000)];
    for ((pages, page_tokens, prefill_rows), (slots, bytes)) in shapes.iter().flat_map(|&a| memories.map(|b| (a, b))) {
        let limits = Limits { pages, page_tokens, prefill_rows, long_rows: 2 * prefill_rows, slots, ..LIMITS };
        let (generator, probe) = start(limits, Options { parallel: 5, ..with_host_cache(bytes) });
        for round in 0..60 {
            probe.saves_beside.store(round >= 30, Ordering::SeqCst);
            // Prompts follow one of a few stories for a while, so they share prefixes and part anywhere.
            let mut prompt = || {
                let opening = [&[0][..], &[1], &REFRAIN, &REFRAIN][below(4)];
                let story = [opening, &alone(opening, below(28))].concat();
                ([story, (0..below(6)).map(|_| below(2) as u32).collect()].concat(), below(30))
            };
            let prompts = [(); 8].map(|()| prompt());
            // Its client leaves at some point of the others' run.
            let leaver = submit(&generator, vec![request(&prompts[0].0, 30)]);
            leaver.1.iter().take(below(4)).for_each(drop);
            drop(leaver);
            run_together(&generator, &prompts);
            assert!(generator.status().host_cache_bytes <= bytes);
        }
        wait_until(|| generator.status().running == 0);
        assert_eq!(generator.status().pages_in_use, 0);
    }
}

/// The counts once the last request has left.
fn speculation(generator: &Generator) -> Speculation {
    wait_until(|| generator.status().running == 0);
    generator.status().speculation
}

#[test]
fn right_guesses_spare_steps_and_wrong_ones_change_nothing() {
    for slots in [0, 1] {
        let (generator, probe) = start(Limits { slots, decode_rows: 8, ..LIMITS }, Options::default());
        cached(&generator, &REFRAIN, 120);
        let counts = speculation(&generator);
        assert!(0 < counts.accepted && counts.accepted < counts.drafted, "{counts:?}");
        assert_eq!(probe.steps.lock().unwrap().len(), 120 - counts.accepted as usize);
        assert_eq!((counts.rollbacks > 0, probe.saved_states.load(Ordering::SeqCst)), (slots > 0, 0));
        let next_turn = [&REFRAIN[..], &alone(&REFRAIN, 120), &[1]].concat();
        assert!(cached(&generator, &next_turn, 2) >= 122);
    }
}

#[test]
fn nothing_is_guessed_without_leave_or_a_safe_seed() {
    let seeded = Sampling { temperature: 0.0, seed: Some(1), ..Sampling::default() };
    let cases = [
        (0, Request { speculate: false, ..request(&REFRAIN, 99) }, false),
        (1, request(&REFRAIN, 99), true),
        (0, Request { sampling: seeded, ..request(&REFRAIN, 99) }, false),
        (0, request(&REFRAIN, 99), true),
    ];
    for (slots, request, is_guessed) in cases {
        let (generator, probe) = start(Limits { slots, ..LIMITS }, Options::default());
        probe.rounds_apart.store(true, Ordering::SeqCst);
        assert_eq!(generator.complete(request, |_| true).unwrap().tokens, alone(&REFRAIN, 99));
        assert_eq!(speculation(&generator).drafted > 0, is_guessed);
    }
}

/// Forbids every seventh token that the model would choose, so it must see each token once, and no wrong guess.
struct Contrary(usize);

impl Constraint for Contrary {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        logits[LETTERS as usize..].fill(f32::NEG_INFINITY);
        logits.iter_mut().filter(|logit| self.0 % 7 == 6 && **logit > 0.0).for_each(|logit| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, _: u32) -> Result<(), String> {
        self.0 += 1;
        Ok(())
    }
}

#[test]
fn a_constraint_a_penalty_and_a_seed_act_alike_with_guesses() {
    let (generator, _) = start(Limits { decode_rows: 8, ..RECURRENT }, Options::default());
    let reply = |speculate| {
        let sampling = Sampling { temperature: 0.1, frequency_penalty: 0.004, seed: Some(3), ..Sampling::default() };
        let constraint = Some(Box::new(Contrary(0)) as Box<dyn Constraint>);
        let request = Request { sampling, constraint, speculate, ..request(&REFRAIN, 120) };
        generator.complete(request, |_| true).unwrap().tokens
    };
    assert_eq!(reply(true), reply(false));
    assert!(speculation(&generator).accepted > 0);
}

#[test]
fn a_scored_prompt_is_read_whole_whatever_the_cache_holds() {
    for limits in [LIMITS, RECURRENT] {
        let (generator, _) = start(limits, Options::default());
        let prompt = [&[1][..], &alone(&[1], 40)].concat();
        cached(&generator, &prompt, 1);
        let sampling = Sampling { logprobs: Some(1), ..Sampling::default() };
        let scored = || Request { score_prompt: true, ..Request::new(prompt.clone(), sampling.clone(), 0) };
        let (_tickets, events) = submit(&generator, vec![scored(), scored()]);
        let lists = events.iter().filter_map(|(_, event)| match event {
            Event::Scored(scores) => Some(scores.into_iter().map(|own| (own.token, own.logprobs.unwrap().top[0].0))),
            _ => None,
        });
        let expected: Vec<(u32, u32)> = prompt[1..].iter().map(|&token| (token, token)).collect();
        assert_eq!(lists.map(Vec::from_iter).collect::<Vec<_>>(), [expected.clone(), expected]);
    }
}

#[test]
fn a_stuck_model_fails_its_requests_until_it_answers_and_does_not_hold_up_a_stop() {
    let options = Options { parallel: 1, patience: Duration::from_secs(1), ..Options::default() };
    let (generator, probe) = start(LIMITS, options);
    let stick = || {
        // The first step is given time for the slowest of machines.
        wait_until(|| generator.complete(request(&[1], 9), |_| true).is_ok());
        let gate = probe.gate.lock().unwrap();
        let (_tickets, events) = submit(&generator, vec![request(&[2], 5), request(&[3], 5)]);
        let faults = events.iter().filter(|(_, event)| matches!(event, Event::Ended(Err(GenerateError::Fault(_)))));
        assert_eq!(faults.count(), 2);
        assert!(generator.status().fault.unwrap().contains("has not answered"));
        assert!(matches!(generator.submit(vec![request(&[3], 1)], |_, _| {}), Err(GenerateError::Fault(_))));
        gate
    };
    drop(stick());
    wait_until(|| generator.status().fault.is_none());
    let _gate = stick();
    drop(generator);
}

#[test]
fn replies_share_steps_and_equal_prompts_are_read_once() {
    let (generator, probe) = start(LIMITS, Options::default());
    run_together(&generator, &vec![(alone(&[1], 50), 20); 3]);
    let steps = probe.steps.lock().unwrap();
    assert!(steps.iter().filter(|rows| rows.last().unwrap().sequence == 2).count() >= 15);
    assert_eq!(steps.iter().flatten().filter(|row| row.position < 48).count(), 48);
}

#[test]
fn a_long_prompt_does_not_stall_a_short_one() {
    let (generator, _) = start(LIMITS, Options::default());
    assert_eq!(run_together(&generator, &[(alone(&[1], 120), 1), (vec![2, 3], 20)]), [1, 0]);
}

#[test]
fn a_conversation_reuses_its_earlier_turns_to_the_token() {
    let (generator, _) = start(LIMITS, Options::default());
    let first = alone(&[1], 30);
    assert_eq!(cached(&generator, &first, 5), 0);
    let second = [&first[..], &alone(&first, 5), &[1; 44]].concat();
    assert_eq!(cached(&generator, &second, 2), 34);
    // A side request that shares part of a page must leave the conversation whole.
    assert_eq!(cached(&generator, &[&first[..6], &[25; 9]].concat(), 2), 4);
    assert_eq!(cached(&generator, &[&second[..77], &[2, 2]].concat(), 2), 77);
}

#[test]
fn recurrent_state_resumes_at_a_replys_end_or_before_its_opening() {
    // With one slot, each side request displaces the conversation's state.
    let (generator, _) = start(Limits { slots: 1, ..LIMITS }, Options::default());
    let opening = [20, 21, 22, 23, 24];
    let first = [&alone(&[1], 30)[..], &[END], &opening].concat();
    assert_eq!(cached(&generator, &first, 9), 0);
    let second = [&first[..], &alone(&first, 9), &[1; 13], &[END], &opening].concat();
    assert_eq!(cached(&generator, &second, 9), first.len() + 8, "the slot still stands there");
    cached(&generator, &[2; 9], 2);
    let third = [&second[..], &alone(&second, 9), &[2; 9], &[END], &opening].concat();
    assert_eq!(cached(&generator, &third, 9), second.len() + 8, "the slot was saved");
    assert_eq!(cached(&generator, &third, 9), third.len() - opening.len(), "the same prompt again");
    let rewritten = [&first[..33], &[3; 20]].concat();
    assert_eq!(cached(&generator, &rewritten, 2), 31, "a template dropped the first reply's thinking");
    assert_eq!(cached(&generator, &third, 2), third.len() - opening.len(), "the other branch is whole");
}

#[test]
fn a_long_prompt_leaves_checkpoints_on_its_way_and_where_others_part_from_it() {
    let (generator, _) = start(RECURRENT, Options::default());
    let story = alone(&[1], 120);
    cached(&generator, &story, 1);
    assert!(cached(&generator, &[&story[..110], &[25; 9]].concat(), 1) >= 90);
    assert_eq!(cached(&generator, &[&story[..41], &[25; 30]].concat(), 1), 0);
    assert_eq!(cached(&generator, &[&story[..41], &[24; 30]].concat(), 1), 41);
}

#[test]
fn a_system_prompt_or_a_long_document_is_reused_from_the_second_prompt_on() {
    let limits = Limits { prefill_rows: 512, long_rows: 512, context: 512, pages: 256, ..RECURRENT };
    let (generator, _) = start(limits, Options::default());
    let ask = |start: &[u32], question: u32| cached(&generator, &[start, &[question; 30], &[END, 20, 21]].concat(), 1);
    let system = [&alone(&[1], 40)[..], &[END]].concat();
    assert_eq!([ask(&system, 2), ask(&system, 3)], [0, 41]);
    let document = alone(&[2], 400);
    assert_eq!([ask(&document, 2), ask(&document, 3), ask(&document, 4)], [0, 335, 335]);
}

#[test]
fn any_other_shared_start_is_reused_from_the_third_prompt_on_however_short_the_rest() {
    let (generator, _) = start(Limits { prefill_rows: 64, long_rows: 64, ..RECURRENT }, Options::default());
    let ask = |question: u32| cached(&generator, &[&alone(&[1], 40)[..], &[question; 3], &[END, 20, 21]].concat(), 1);
    assert_eq!([ask(2), ask(3), ask(4)], [0, 0, 40]);
}

#[test]
fn a_checkpoint_that_spares_much_outlasts_newer_ones_but_not_for_ever() {
    for (others, reused) in [(4, 97), (10, 0)] {
        let limits = Limits { prefill_rows: 128, long_rows: 128, ..RECURRENT };
        let (generator, _) = start(limits, with_host_cache(6 * STATE_BYTES as u64));
        cached(&generator, &[0; 100], 1);
        (1..=others).for_each(|token| assert_eq!(cached(&generator, &[token; 12], 1), 0));
        assert_eq!(generator.status().checkpoints, 3);
        assert_eq!(cached(&generator, &[0; 100], 1), reused);
    }
}

#[test]
fn equal_prompts_are_read_once_and_decoding_saves_no_state() {
    let saves = [1, 40].map(|count| {
        let (generator, probe) = start(RECURRENT, Options::default());
        run_together(&generator, &vec![(alone(&[1], 50), count); 3]);
        assert_eq!(probe.steps.lock().unwrap().iter().flatten().filter(|row| row.position < 47).count(), 47);
        probe.saved_states.load(Ordering::SeqCst)
    });
    assert_eq!(saves[0], saves[1]);
}

#[test]
fn a_displaced_conversation_waits_in_host_memory_if_there_is_any() {
    for (limits, bytes, reused) in [(LIMITS, 4000, 104), (RECURRENT, 4000, 104), (LIMITS, 0, 0), (RECURRENT, 0, 0)] {
        let (generator, _) = start(Limits { pages: 32, ..limits }, with_host_cache(bytes));
        let first = alone(&[1], 100);
        cached(&generator, &first, 5);
        (2..5).for_each(|token| assert_eq!(cached(&generator, &[token; 125], 3), 0));
        assert_eq!(generator.status().pages_parked > 0, bytes > 0);
        assert_eq!(cached(&generator, &[&first[..], &alone(&first, 5), &[1; 9]].concat(), 5), reused);
    }
}

#[test]
fn replies_that_fill_the_cache_start_its_saves_beforehand() {
    let (generator, probe) = start(Limits { pages: 32, ..LIMITS }, with_host_cache(4000));
    probe.saves_beside.store(true, Ordering::SeqCst);
    (1..5).for_each(|token| assert_eq!(cached(&generator, &[token; 5], 80), 0));
    assert!(generator.status().pages_parked > 50);
    assert_eq!(probe.saves_in_line.load(Ordering::SeqCst), 0);
    assert_eq!(cached(&generator, &[&[1; 5][..], &alone(&[1; 5], 80)].concat(), 5), 84);
}

#[test]
fn a_page_that_is_rewritten_while_it_is_saved_keeps_its_new_contents() {
    let (generator, probe) = start(Limits { pages: 32, ..LIMITS }, with_host_cache(4000));
    probe.saves_beside.store(true, Ordering::SeqCst);
    let gate = probe.saving_gate.lock().unwrap();
    let first = alone(&[1], 39);
    cached(&generator, &first, 1);
    cached(&generator, &[2; 76], 1);
    assert_eq!(probe.saves_started.load(Ordering::SeqCst), 1);
    let edited = [&first[..37], &[25, 24, 23]].concat();
    assert_eq!(cached(&generator, &edited, 1), 37);
    drop(gate);
    (3..5).for_each(|token| assert_eq!(cached(&generator, &[token; 125], 1), 0));
    assert_eq!(cached(&generator, &[&edited[..], &[1]].concat(), 9), 40);
}

#[test]
fn expert_counts_are_read_when_a_request_ends() {
    let (generator, probe) = start(LIMITS, Options::default());
    cached(&generator, &[1], 50);
    wait_until(|| generator.status().experts.is_some_and(|experts| experts.wanted == 50));
    assert_eq!(probe.expert_readings.load(Ordering::SeqCst), 2, "after loading, and after the request");
    assert_eq!(generator.status().gpu_bytes, [77]);
}

#[test]
fn replies_end_at_an_end_token_the_context_or_the_callers_word() {
    let (generator, _) = start(LIMITS, Options::default());
    let end = |request, go_on: bool| generator.complete(request, |_| go_on).map(|r| (r.text.len(), r.finish)).unwrap();
    assert_eq!(end(request(&[QUIT], 9), true), (0, Finish::Stop));
    assert_eq!(end(Request { ignore_end: true, ..request(&[QUIT], 9) }, true), (9, Finish::Length));
    assert_eq!(end(request(&[1; 120], usize::MAX), true), (8, Finish::Length));
    assert_eq!(end(request(&[1], 9), false), (1, Finish::Stop));
}

#[test]
fn impossible_prompts_are_refused_with_the_numbers() {
    let (generator, _) = start(Limits { pages: 25, ..LIMITS }, Options::default());
    let error = |prompt: &[u32]| generator.complete(request(prompt, 1), |_| true).unwrap_err().to_string();
    assert!(error(&[1; 110]).contains("110 tokens, but the context holds 100"));
    assert!(error(&[]).contains("empty"));
    assert!(error(&[30]).contains("token 30"));
}

#[test]
fn the_queue_is_bounded_and_cancelling_frees_a_place_within_one_step() {
    let (generator, probe) = start(LIMITS, Options { parallel: 1, queue: 1, ..Options::default() });
    let gate = probe.gate.lock().unwrap();
    let running = submit(&generator, vec![request(&[1; 100], 20)]);
    wait_until(|| probe.entered.load(Ordering::SeqCst) == 1);
    let waiting = submit(&generator, vec![request(&[2; 100], 20)]);
    assert!(matches!(generator.submit(vec![request(&[3], 1)], |_, _| {}), Err(GenerateError::Busy(1))));
    drop((running, waiting, gate));
    cached(&generator, &[3], 1);
    assert_eq!(probe.steps.lock().unwrap().len(), 2);
}

#[test]
fn a_fault_or_a_panic_fails_every_request_and_the_next_one_reloads() {
    for poison in [FAULT, PANIC] {
        let (generator, probe) = start(LIMITS, Options { parallel: 2, ..Options::default() });
        let (_tickets, events) = submit(&generator, vec![request(&[1], 50), request(&[poison], 5), request(&[2], 5)]);
        let faults = events.iter().filter(|(_, event)| matches!(event, Event::Ended(Err(GenerateError::Fault(_)))));
        assert_eq!(faults.count(), 3);
        assert!(generator.status().fault.is_some());
        assert_eq!(cached(&generator, &[1, 2], 3), 0);
        assert_eq!((generator.status().fault, probe.loads.load(Ordering::SeqCst)), (None, 2));
    }
}

#[test]
fn a_failed_load_is_reported_as_it_was_worded() {
    let started = Generator::start(|| Err("no such file".into()), tokenizer(), Options::default());
    assert_eq!(started.err().unwrap().to_string(), "no such file");
}

#[test]
fn a_prompt_takes_long_chunks_only_while_it_is_long_and_no_reply_waits() {
    let (generator, probe) = start(Limits { prefill_rows: 8, long_rows: 32, ..LIMITS }, Options::default());
    let lengths = || Vec::from_iter(probe.steps.lock().unwrap().drain(..).map(|rows| rows.len()));
    cached(&generator, &[1; 76], 1);
    assert_eq!(lengths(), [32, 32, 8, 4]);
    cached(&generator, &[2; 14], 1);
    assert_eq!(lengths(), [14]);
    run_together(&generator, &[(vec![3], 100), (vec![4; 76], 1)]);
    assert_eq!(lengths().into_iter().max(), Some(8));
    run_together(&generator, &[(vec![5; 96], 1), (vec![6; 96], 1)]);
    assert_eq!(lengths(), [32; 6]);
}
