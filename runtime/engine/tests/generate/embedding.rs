//! The queue of a model that embeds.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use powerinfer_engine::generate::embedding::Outcome;
use powerinfer_engine::generate::{GenerateError, Generator, Options, Ticket};
use powerinfer_engine::{Limits, Passage, Row, StepError, Stepper};

use crate::model::LIMITS;
use crate::{tokenizer, wait_until};

const CONTEXT: usize = 20;
const FULL_ROWS: usize = 8;
const OVERFLOWING: u32 = 17;

#[derive(Default)]
struct Log {
    /// The first token of each text in each step.
    steps: Mutex<Vec<Vec<u32>>>,
    loads: AtomicUsize,
    gate: Mutex<()>,
    error: Mutex<Option<StepError>>,
}

impl Log {
    fn steps(&self) -> Vec<Vec<u32>> {
        self.steps.lock().unwrap().clone()
    }
}

/// A text's vector is its tokens.
struct Encoder(Arc<Log>);

impl Stepper for Encoder {
    fn limits(&self) -> Limits {
        Limits { context: CONTEXT, prefill_rows: FULL_ROWS, long_rows: CONTEXT, ..LIMITS }
    }

    fn step(&mut self, _: &[Row], _: &[&[u32]], _: &mut dyn FnMut(usize, &[f32])) -> Result<(), StepError> {
        Err(StepError::Refused("this model only embeds".into()))
    }

    fn embed(&mut self, passages: &[&Passage]) -> Result<Vec<Vec<f32>>, StepError> {
        self.0.steps.lock().unwrap().push(passages.iter().map(|passage| passage.tokens[0]).collect());
        drop(self.0.gate.lock());
        if passages.iter().any(|passage| passage.tokens[0] == OVERFLOWING) {
            return Err(StepError::Refused("its result is not finite".into()));
        }
        let vector = |passage: &&Passage| passage.tokens.iter().map(|&token| token as f32).collect();
        self.0.error.lock().unwrap().take().map_or(Ok(passages.iter().map(vector).collect()), Err)
    }
}

fn start(options: Options) -> (Generator, Arc<Log>) {
    let log = Arc::new(Log::default());
    let own = log.clone();
    let load = move || {
        own.loads.fetch_add(1, Ordering::SeqCst);
        Ok(Box::new(Encoder(own.clone())) as Box<dyn Stepper>)
    };
    (Generator::unloaded(load, tokenizer(), options, CONTEXT).unwrap(), log)
}

/// Each is one token, so many times.
fn texts(shapes: &[(u32, usize)]) -> Vec<Passage> {
    shapes.iter().map(|&(token, count)| Passage { tokens: vec![token; count], second: None }).collect()
}

fn submit(generator: &Generator, shapes: &[(u32, usize)]) -> (Ticket, mpsc::Receiver<Outcome>) {
    let (sender, outcome) = mpsc::channel();
    (generator.submit_passages(texts(shapes), move |given| drop(sender.send(given))).unwrap(), outcome)
}

#[test]
fn short_texts_share_a_step_and_a_long_one_goes_alone() {
    let (generator, log) = start(Options::default());
    let shapes = [(1, 3), (2, 5), (3, 1), (4, CONTEXT), (5, 2)];
    let vectors = generator.embed(texts(&shapes)).unwrap();
    assert_eq!(vectors, shapes.map(|(token, count)| vec![token as f32; count]));
    assert_eq!(log.steps(), [&[1, 2][..], &[3], &[4], &[5]]);
    assert_eq!(generator.embed(Vec::new()).unwrap(), Vec::<Vec<f32>>::new());
}

#[test]
fn a_query_waits_for_one_step_of_a_bulk_request_and_a_cancelled_one_stops() {
    let (generator, log) = start(Options::default());
    let gate = log.gate.lock().unwrap();
    let (_ticket, bulk) = submit(&generator, &[(1, 8), (2, 8), (3, 8)]);
    wait_until(|| log.steps().len() == 1);
    let queries = [submit(&generator, &[(7, 2)]), submit(&generator, &[(8, 2), (9, 2)])];
    let (cancelled, never) = submit(&generator, &[(6, 2)]);
    assert_eq!(generator.status().running, 4);
    drop((cancelled, gate));
    assert_eq!(queries.map(|(_ticket, outcome)| outcome.recv().unwrap().unwrap().len()), [1, 2]);
    assert_eq!(bulk.recv().unwrap().unwrap().len(), 3);
    assert_eq!(log.steps(), [&[1][..], &[7, 8, 9], &[2], &[3]]);
    assert!(never.recv().is_err());
    wait_until(|| generator.status().running == 0);
}

#[test]
fn bad_texts_and_a_full_queue_are_refused_at_once() {
    let (generator, log) = start(Options { queue: 1, ..Options::default() });
    let error = |shapes| generator.embed(texts(shapes)).unwrap_err();
    assert!(matches!(error(&[(1, 1), (1, CONTEXT + 1)]), GenerateError::PromptTooLong { .. }));
    assert!(matches!(error(&[(1, 0)]), GenerateError::EmptyPrompt));
    assert!(matches!(error(&[(999, 1)]), GenerateError::UnknownToken { .. }));
    assert_eq!(log.loads.load(Ordering::SeqCst), 0);
    let _gate = log.gate.lock().unwrap();
    let _first = submit(&generator, &[(1, 1)]);
    assert!(matches!(error(&[(1, 1)]), GenerateError::Busy(1)));
}

#[test]
fn the_model_is_loaded_again_after_a_fault_or_a_rest_but_not_after_a_refusal() {
    let (generator, log) = start(Options::default());
    for (error, loads) in [(StepError::Refused("no".into()), 1), (StepError::Fault("lost".into()), 2)] {
        *log.error.lock().unwrap() = Some(error.clone());
        assert!(generator.embed(texts(&[(1, 8), (2, 8)])).unwrap_err().to_string().ends_with(&error.to_string()));
        assert_eq!(generator.embed(texts(&[(3, 1)])).unwrap(), [[3.0]]);
        assert_eq!(log.loads.load(Ordering::SeqCst), loads);
    }
    generator.unload_when_idle_for(Some(Duration::ZERO));
    wait_until(|| !generator.status().is_loaded);
    assert_eq!(generator.embed(texts(&[(4, 1)])).unwrap(), [[4.0]]);
    assert_eq!(log.loads.load(Ordering::SeqCst), 3);
}

#[test]
fn a_text_that_is_refused_fails_only_its_own_request() {
    let (generator, log) = start(Options::default());
    let gate = log.gate.lock().unwrap();
    let _first = submit(&generator, &[(1, 8)]);
    wait_until(|| !log.steps().is_empty());
    let [bad, good] = [OVERFLOWING, 2].map(|token| submit(&generator, &[(token, 1)]));
    drop(gate);
    assert!(bad.1.recv().unwrap().is_err());
    assert_eq!(good.1.recv().unwrap().unwrap(), [[2.0]]);
    assert_eq!(log.steps()[1], [OVERFLOWING, 2]);
}

#[test]
fn a_stuck_step_fails_its_requests_and_those_that_wait() {
    let (generator, log) = start(Options { patience: Duration::from_millis(200), ..Options::default() });
    // This gives the pace.
    generator.embed(texts(&[(1, CONTEXT)])).unwrap();
    let gate = log.gate.lock().unwrap();
    for (_ticket, outcome) in [submit(&generator, &[(1, 8)]), submit(&generator, &[(2, 8)])] {
        assert!(matches!(outcome.recv().unwrap(), Err(GenerateError::Fault(_))));
    }
    drop(gate);
    wait_until(|| generator.status().fault.is_none());
    assert_eq!(generator.embed(texts(&[(3, 1)])).unwrap(), [[3.0]]);
}
