//! Queues texts for a model that embeds or ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use super::{GenerateError, Generator, Status, Ticket};
use crate::Passage;

/// Each text's vector, or its one score.
pub type Outcome = Result<Vec<Vec<f32>>, GenerateError>;

type Sink = Box<dyn FnOnce(Outcome) + Send>;

/// Passes one request's outcome on, from the worker or from the watchdog.
pub(super) struct Answer {
    sink: Mutex<Option<Sink>>,
    /// Set by the outcome, or by the request's ticket.
    is_over: Arc<AtomicBool>,
}

impl Answer {
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    /// Only the first counts.
    pub fn give(&self, outcome: Outcome) {
        self.is_over.store(true, Ordering::Relaxed);
        let sink = self.sink.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(sink) = sink {
            sink(outcome);
        }
    }
}

/// One request's texts.
pub(super) struct Bulk {
    pub passages: Vec<Passage>,
    /// Of the first passages.
    pub results: Vec<Vec<f32>>,
    /// How many are done, or in the step that is under way.
    pub taken: usize,
    pub answer: Arc<Answer>,
}

pub(super) fn check_length(passage: &Passage, context: usize) -> Result<(), GenerateError> {
    match passage.tokens.len() {
        0 => Err(GenerateError::EmptyPrompt),
        prompt if prompt > context => Err(GenerateError::PromptTooLong { prompt, context }),
        _ => Ok(()),
    }
}

impl Generator {
    /// Queues the texts. They share steps with those of other requests, which take turns.
    ///
    /// Unless the ticket is dropped, `sink` is called once, whatever happens. It may run on the generator's threads, so it
    /// must neither block nor call the generator.
    pub fn submit_passages(
        &self,
        passages: Vec<Passage>,
        sink: impl FnOnce(Outcome) + Send + 'static,
    ) -> Result<Ticket, GenerateError> {
        let Status { context, vocabulary, .. } = self.status();
        for passage in &passages {
            check_length(passage, context)?;
            if let Some(&token) = passage.tokens.iter().find(|&&token| token as usize >= vocabulary) {
                return Err(GenerateError::UnknownToken { token, vocabulary });
            }
        }
        let ticket = Ticket(Arc::default());
        let answer = Arc::new(Answer { sink: Mutex::new(Some(Box::new(sink))), is_over: ticket.0.clone() });
        if passages.is_empty() {
            answer.give(Ok(Vec::new()));
            return Ok(ticket);
        }
        let mut state = self.shared.lock();
        if let Some(fault) = &state.stuck {
            return Err(GenerateError::Fault(fault.clone()));
        }
        state.answers.retain(|answer| answer.upgrade().is_some_and(|answer| !answer.is_over()));
        if state.answers.len() >= self.queue_limit {
            return Err(GenerateError::Busy(state.answers.len()));
        }
        state.answers.push(Arc::downgrade(&answer));
        state.status.running = state.answers.len();
        state.bulks.push_back(Bulk { passages, results: Vec::new(), taken: 0, answer });
        self.shared.wake.notify_one();
        Ok(ticket)
    }

    /// Runs one request to its end.
    pub fn embed(&self, passages: Vec<Passage>) -> Outcome {
        let (sender, outcome) = mpsc::channel();
        let _ticket = self.submit_passages(passages, move |outcome| drop(sender.send(outcome)))?;
        outcome.recv().map_err(|_| GenerateError::Closed)?
    }
}
