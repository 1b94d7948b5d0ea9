//! Hands a request's passages to their model, and waits for what comes of them.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::http::StatusCode;
use engine::Passage;
use engine::generate::embedding::Outcome;
use engine::generate::{GenerateError, Generator, Ticket};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::{Order, Results};
use crate::body::unblocked;
use crate::error::{ApiError, Result};
use crate::fleet::Errand;
use crate::job::Stay;
use crate::service::Service;
use crate::visit::Visit;

/// Dropping it cancels the request.
pub struct Pending {
    service: Arc<Service>,
    visit: Arc<Visit>,
    write: Option<Box<dyn FnOnce(Results) -> String + Send>>,
    tokens: usize,
    began_at: Instant,
    /// Each outcome comes with the time at which the model had the request.
    outcomes: UnboundedReceiver<(Outcome, Instant)>,
    _ticket: Arc<OnceLock<Ticket>>,
}

impl Pending {
    /// With no passages it only loads the model, or unloads one that is not to stay.
    pub fn start(service: Arc<Service>, Order { passages, stay, write }: Order, visit: Arc<Visit>) -> Result<Self> {
        let (sender, outcomes) = mpsc::unbounded_channel();
        let tokens = passages.iter().map(|passage| passage.tokens.len()).sum();
        let began_at = Instant::now();
        let ticket = Arc::default();
        let idle_limit = match stay {
            Stay::Usual => service.common.options.idle_unload,
            Stay::For(limit) => Some(limit),
            Stay::ForGood => None,
        };
        if passages.is_empty() && stay == Stay::NOT_AT_ALL {
            service.unload()?;
            drop(sender.send((Ok(Vec::new()), began_at)));
        } else {
            service.send(Submission { passages, idle_limit, ticket: Arc::downgrade(&ticket), sender })?;
        }
        Ok(Pending { service, visit, write: Some(write), tokens, began_at, outcomes, _ticket: ticket })
    }

    /// The answer's JSON.
    pub async fn finish(mut self) -> Result<Bytes> {
        let closed = (Err(GenerateError::Closed), self.began_at);
        let (outcome, submitted_at) = self.outcomes.recv().await.unwrap_or(closed);
        let write = self.write.take().expect("it is finished once");
        let metrics = &self.service.common.metrics;
        let vectors = outcome.map_err(ApiError::from).and_then(finite).inspect_err(|_| _ = metrics.failed.inc())?;
        metrics.embedded_inputs.inc_by(vectors.len() as u64);
        metrics.embedded_tokens.inc_by(self.tokens as u64);
        metrics.embedding_seconds.observe(self.began_at.elapsed().as_secs_f64());
        let results = Results {
            vectors,
            tokens: self.tokens,
            load_ns: submitted_at.duration_since(self.began_at).as_nanos() as u64,
            total_ns: self.began_at.elapsed().as_nanos() as u64,
        };
        let visit = self.visit.clone();
        unblocked(move || Ok(Bytes::from_owner(Written { json: write(results), _visit: visit }))).await
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.service.common.metrics.cancelled.inc_by(self.write.is_some().into());
    }
}

/// Its memory counts until the client has read it.
struct Written {
    json: String,
    _visit: Arc<Visit>,
}

impl AsRef<[u8]> for Written {
    fn as_ref(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

fn finite(vectors: Vec<Vec<f32>>) -> Result<Vec<Vec<f32>>> {
    let is_bad = |vector: &Vec<f32>| vector.is_empty() || !vector.iter().all(|x| x.is_finite());
    let Some(index) = vectors.iter().position(is_bad) else { return Ok(vectors) };
    let message =
        format!("the model gave no finite numbers for input {index}; its file may be damaged, so try another");
    Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message))
}

struct Submission {
    passages: Vec<Passage>,
    idle_limit: Option<Duration>,
    ticket: Weak<OnceLock<Ticket>>,
    sender: UnboundedSender<(Outcome, Instant)>,
}

impl Errand for Submission {
    fn run(self: Box<Self>, generator: &Generator) -> Result<(), GenerateError> {
        let Submission { passages, idle_limit, ticket, sender } = *self;
        let Some(ticket) = ticket.upgrade() else { return Ok(()) };
        let submitted_at = Instant::now();
        drop(
            ticket.set(generator.submit_passages(passages, move |outcome| drop(sender.send((outcome, submitted_at))))?),
        );
        generator.unload_when_idle_for(idle_limit);
        Ok(())
    }

    fn failure(&self) -> Box<dyn FnOnce(GenerateError) + Send> {
        let sender = self.sender.clone();
        Box::new(move |error| drop(sender.send((Err(error), Instant::now()))))
    }

    fn is_wanted(&self) -> bool {
        self.ticket.strong_count() > 0
    }
}
