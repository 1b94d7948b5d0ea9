//! Generates replies for many requests at once, on a thread that owns the model.

mod batch;
mod budget;
mod checkpoints;
mod disk;
pub mod embedding;
mod outlet;
mod pages;
mod payoff;
mod recurrent;
mod repeats;
mod reuse;
mod scene;
mod sequence;
mod shared;
mod watchdog;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use budget::default_host_cache_bytes;
pub use disk::DiskCache;
use outlet::{Outlet, Sink};
use reuse::Aliases;
pub use reuse::Reuse;
pub use scene::Placed;
use scene::Scene;
use sequence::Sequence;
use shared::{Order, Shared, Wish};
use text::{Constraint, Decoder, SampleError, Sampled, Sampling, Tokenizer};
use worker::Worker;

use crate::{ExpertTraffic, Stepper};

/// As much as a main thread has, since loading runs the JIT.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Options {
    /// The most sequences that run at once.
    pub parallel: usize,
    /// Once this many wait, further requests are refused.
    pub queue: usize,
    /// Drops the model after this long without work, and loads it again for the next request.
    pub idle_unload: Option<Duration>,
    /// Host memory for parked pages and checkpoints of recurrent state. By default, a share of what is free.
    pub host_cache_bytes: Option<u64>,
    pub disk_cache: Option<DiskCache>,
    /// The model counts as stuck once a step has taken this long, and ten times what its rows should need besides.
    pub patience: Duration,
    /// Whether timing decides how much is guessed. Otherwise extra rows count as free, so that runs can be repeated.
    pub times_guesses: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            parallel: 4,
            queue: 64,
            idle_unload: None,
            host_cache_bytes: None,
            disk_cache: None,
            patience: Duration::from_secs(60),
            times_guesses: true,
        }
    }
}

pub struct Request {
    pub prompt: Vec<u32>,
    /// In order. Each picture must have been read with the model's own optics.
    pub images: Vec<Placed>,
    pub sampling: Sampling,
    /// A reply also ends when the context is full.
    pub max_tokens: usize,
    /// Goes on past the model's end tokens.
    pub ignore_end: bool,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Checks guesses, from the context or a drafter, in the steps that choose its tokens, whenever that is faster.
    pub speculate: bool,
    /// Asks for [`Event::Scored`]. The prompt is then read whole, whatever the cache holds.
    pub score_prompt: bool,
    pub reuse: Reuse,
}

impl Request {
    pub fn new(prompt: Vec<u32>, sampling: Sampling, max_tokens: usize) -> Self {
        Request {
            prompt,
            images: Vec::new(),
            sampling,
            max_tokens,
            ignore_end: false,
            constraint: None,
            speculate: true,
            score_prompt: false,
            reuse: Reuse::Freely,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The model ended its reply, or the caller did.
    Stop,
    /// The reply reached `max_tokens` or the end of the context.
    Length,
}

/// A request's events come in the order below. Unless it is cancelled, exactly one `Ended` comes, whatever happens.
#[derive(Clone, Debug)]
pub enum Event {
    /// The whole prompt has been read.
    Started {
        cached_tokens: usize,
    },
    /// The prompt's tokens from the second on, with the log-probabilities that the sampling options ask for.
    Scored(Vec<Sampled>),
    Token(Sampled),
    /// The model chose an end token, which counts as generated but is no part of the reply.
    EndToken,
    Ended(Result<Finish, GenerateError>),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum GenerateError {
    #[error("{0}")]
    Load(String),
    #[error("the prompt is empty; give it at least one token")]
    EmptyPrompt,
    #[error(
        "the prompt has {prompt} tokens, but the context holds {context}, including the reply; \
         shorten the prompt, or raise --ctx"
    )]
    PromptTooLong { prompt: usize, context: usize },
    #[error("the prompt has the token {token}, but this model's tokens are all below {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("this model reads no images; if it has an encoder of images, compile it with --mmproj FILE")]
    Blind,
    #[error(
        "an image does not fit its place in the prompt; give it as many positions as it has tokens, and text after it"
    )]
    Misplaced,
    #[error("{0} requests are waiting already; try again shortly")]
    Busy(usize),
    #[error(transparent)]
    Sample(#[from] SampleError),
    #[error("the model refused a step: {0}")]
    Refused(String),
    #[error("the model failed: {0}")]
    Fault(String),
    #[error("generation was shut down")]
    Closed,
}

impl GenerateError {
    /// A prompt needs a token, and must leave room for one more.
    pub fn check_length(prompt: usize, context: usize) -> Result<(), Self> {
        match prompt {
            0 => Err(GenerateError::EmptyPrompt),
            _ if prompt >= context => Err(GenerateError::PromptTooLong { prompt, context }),
            _ => Ok(()),
        }
    }
}

/// Counts of guessed tokens, since the generator started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speculation {
    /// Those that a step checked.
    pub drafted: u64,
    pub accepted: u64,
    /// Misses after which recurrent state was taken back.
    pub rollbacks: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub is_loaded: bool,
    /// How long it stays so if no request comes, unless that is for good.
    pub idle_left: Option<Duration>,
    /// Set from a fault until the model has been loaded again, and while it is stuck.
    pub fault: Option<String>,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// Token ids are below this.
    pub vocabulary: usize,
    pub running: usize,
    pub waiting: usize,
    pub pages: usize,
    pub pages_in_use: usize,
    /// Pages that no sequence uses, kept in case a later prompt begins with their tokens.
    pub pages_kept: usize,
    /// Pages that lost their place in the cache, and wait in host memory.
    pub pages_parked: usize,
    /// Copies of recurrent state in host memory.
    pub checkpoints: usize,
    /// What the parked pages and the checkpoints take.
    pub host_cache_bytes: u64,
    /// What is allocated on each GPU.
    pub gpu_bytes: Vec<u64>,
    /// From the last load to the last end of a request, if experts are cached on a GPU.
    pub experts: Option<ExpertTraffic>,
    pub speculation: Speculation,
}

/// Dropping it cancels its request, which then runs one more step at most.
#[must_use]
pub struct Ticket(Arc<AtomicBool>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    pub text: String,
    /// The reply, without its end token.
    pub tokens: Vec<u32>,
    pub cached_tokens: usize,
    pub finish: Finish,
}

/// Dropping it ends all requests, and waits for the model to be unloaded, unless it is stuck.
pub struct Generator {
    shared: Arc<Shared>,
    tokenizer: Arc<Tokenizer>,
    queue_limit: usize,
    aliases: Mutex<Aliases>,
    /// The worker, and the watchdog.
    threads: Option<(JoinHandle<()>, JoinHandle<bool>)>,
}

impl Generator {
    /// Returns once the model is loaded. `load` runs on the generator's thread, and again after an unload or a fault.
    pub fn start(
        load: impl FnMut() -> Result<Box<dyn Stepper>, String> + Send + 'static,
        tokenizer: Arc<Tokenizer>,
        options: Options,
    ) -> Result<Self, GenerateError> {
        let generator = Self::unloaded(load, tokenizer, options, 0)?;
        generator.load().map(|()| generator)
    }

    /// Loads nothing yet. Until it does, the status goes by `context`, and by the tokenizer.
    pub fn unloaded(
        load: impl FnMut() -> Result<Box<dyn Stepper>, String> + Send + 'static,
        tokenizer: Arc<Tokenizer>,
        options: Options,
        context: usize,
    ) -> Result<Self, GenerateError> {
        let shared = Arc::new(Shared::default());
        shared.lock().status = Status { context, vocabulary: tokenizer.token_count(), ..Status::default() };
        shared.lock().idle_unload = options.idle_unload;
        let queue_limit = options.queue.max(1);
        let patience = options.patience;
        let worker = Worker {
            load: Box::new(load),
            tokenizer: tokenizer.clone(),
            options,
            shared: shared.clone(),
            batch: None,
            kept: None,
        };
        let (life, alive) = mpsc::channel();
        let work = move || {
            let _life = life;
            worker.run();
        };
        let thread = std::thread::Builder::new().name("generate".into()).stack_size(STACK_BYTES).spawn(work);
        let no_thread = |error| GenerateError::Load(format!("cannot start a thread: {error}"));
        let (thread, watched) = (thread.map_err(no_thread)?, shared.clone());
        let watch = move || watchdog::watch(&watched, &alive, patience);
        let watchdog = std::thread::Builder::new().name("watchdog".into()).spawn(watch).map_err(no_thread)?;
        Ok(Generator { shared, tokenizer, queue_limit, aliases: Mutex::default(), threads: Some((thread, watchdog)) })
    }

    /// Returns once the model is loaded.
    pub fn load(&self) -> Result<(), GenerateError> {
        self.order(Wish::Load)
    }

    /// Returns once the model has given back its memory, or at once if it has requests. Its cache moves to host memory.
    pub fn unload(&self) -> Result<(), GenerateError> {
        self.order(Wish::Unload)
    }

    /// Drops the cache of a model that is not loaded.
    pub fn forget(&self) -> Result<(), GenerateError> {
        self.order(Wish::Forget)
    }

    fn order(&self, wish: Wish) -> Result<(), GenerateError> {
        let (outcome, answer) = mpsc::channel();
        let mut state = self.shared.lock();
        if let Some(fault) = &state.stuck {
            return Err(GenerateError::Fault(fault.clone()));
        }
        state.orders.push_back(Order { wish, is_begun: false, outcome });
        drop(state);
        self.shared.wake.notify_one();
        let stuck = |_| GenerateError::Fault(self.status().fault.unwrap_or_default());
        answer.recv().map_err(stuck)?.map_err(GenerateError::Load)
    }

    /// Replaces [`Options::idle_unload`], starts the count again, and returns the earlier limit.
    pub fn unload_when_idle_for(&self, limit: Option<Duration>) -> Option<Duration> {
        let mut state = self.shared.lock();
        state.idle_since = state.idle_since.map(|_| Instant::now());
        std::mem::replace(&mut state.idle_unload, limit)
    }

    pub fn status(&self) -> Status {
        let state = self.shared.lock();
        let fault = state.stuck.clone().or_else(|| state.status.fault.clone());
        Status { waiting: state.queue.len(), idle_left: state.idle_left(), fault, ..state.status.clone() }
    }

    /// Fails for a prompt that this model cannot take.
    pub fn check(&self, prompt: &[u32]) -> Result<(), GenerateError> {
        let Status { context, vocabulary, .. } = self.status();
        GenerateError::check_length(prompt.len(), context)?;
        let unknown = prompt.iter().find(|&&token| token as usize >= vocabulary);
        unknown.map_or(Ok(()), |&token| Err(GenerateError::UnknownToken { token, vocabulary }))
    }

    /// Queues all of `requests` or none, and gives a ticket for each.
    ///
    /// `sink` gets each event with its request's index. It runs on the generator's threads, so it must neither block nor
    /// call the generator.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        sink: impl Fn(usize, Event) + Send + Sync + 'static,
    ) -> Result<Vec<Ticket>, GenerateError> {
        let sink: Sink = Arc::new(sink);
        let (mut sequences, mut outlets, mut tickets) = (Vec::new(), Vec::new(), Vec::new());
        let alias = |first, reuse| self.aliases.lock().unwrap_or_else(PoisonError::into_inner).of(first, reuse);
        // Requests that share with nobody still run the encoder once, if they come together.
        let own_circle = blake3::hash(&alias(0, Reuse::Never).to_le_bytes()).into();
        for (index, request) in requests.into_iter().enumerate() {
            self.check(&request.prompt)?;
            if !Scene::fits(&request.images, request.prompt.len()) {
                return Err(GenerateError::Misplaced);
            }
            let ticket = Ticket(Arc::default());
            let outlet = Arc::new(Outlet::new(index, sink.clone(), ticket.0.clone()));
            outlets.push(Arc::downgrade(&outlet));
            let reuse = request.reuse;
            let mut sequence = Sequence::new(request, &reuse.circle().unwrap_or(own_circle), outlet);
            sequence.tokens[0] = alias(sequence.tokens[0], reuse);
            sequence.sampler.suppress(&self.tokenizer.vocabulary().suppressed);
            sequences.push(sequence);
            tickets.push(ticket);
        }
        let mut state = self.shared.lock();
        if let Some(fault) = &state.stuck {
            return Err(GenerateError::Fault(fault.clone()));
        }
        let waiting = state.queue.iter().filter(|sequence| !sequence.is_over()).count();
        if waiting >= self.queue_limit {
            return Err(GenerateError::Busy(waiting));
        }
        state.queue.extend(sequences);
        state.outlets.retain(|outlet| outlet.strong_count() > 0);
        state.outlets.extend(outlets);
        self.shared.wake.notify_one();
        Ok(tickets)
    }

    /// Runs one request to its end. `on_text` gets the reply as it comes, and stops it by returning false.
    pub fn complete(
        &self,
        request: Request,
        mut on_text: impl FnMut(&str) -> bool,
    ) -> Result<Completion, GenerateError> {
        let (sender, events) = mpsc::channel();
        let _tickets = self.submit(vec![request], move |_, event| drop(sender.send(event)))?;
        let mut reply = Completion { text: String::new(), tokens: Vec::new(), cached_tokens: 0, finish: Finish::Stop };
        let mut decoder = Decoder::default();
        loop {
            let event = events.recv().map_err(|_| GenerateError::Closed)?;
            let is_last = matches!(event, Event::Ended(_));
            let text = match event {
                Event::Started { cached_tokens } => {
                    reply.cached_tokens = cached_tokens;
                    continue;
                }
                Event::Token(Sampled { token, .. }) => {
                    reply.tokens.push(token);
                    decoder.push(self.tokenizer.piece(token))
                }
                Event::Scored(_) | Event::EndToken => continue,
                Event::Ended(outcome) => {
                    reply.finish = outcome?;
                    decoder.finish()
                }
            };
            reply.text.push_str(&text);
            if !text.is_empty() && !on_text(&text) || is_last {
                return Ok(reply);
            }
        }
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        self.shared.lock().is_closing = true;
        self.shared.wake.notify_one();
        let Some((worker, watchdog)) = self.threads.take() else { return };
        if watchdog.join().is_ok_and(|has_stopped| has_stopped) && worker.join().is_err() {
            tracing::error!("the generator's thread panicked while stopping");
        }
    }
}
