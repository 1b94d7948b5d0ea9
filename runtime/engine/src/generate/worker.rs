//! The thread that loads the model, runs the batch, and sleeps when there is nothing to do.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use text::Tokenizer;

use super::batch::{Batch, Kept};
use super::shared::{Shared, State, Wish};
use super::{GenerateError, Options, Status};
use crate::Stepper;

/// A step may take this many times as long as expected, beyond the least patience.
const STEP_SLACK: u32 = 10;
/// A load gets this many times the least patience, since it may read tens of gigabytes from a slow disk.
const LOAD_PATIENCES: u32 = 30;
/// How often a worker with nothing to do looks at the model's file.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    pub load: Box<dyn FnMut() -> Result<Box<dyn Stepper>, String> + Send>,
    pub tokenizer: Arc<Tokenizer>,
    pub options: Options,
    pub shared: Arc<Shared>,
    pub batch: Option<Batch>,
    pub kept: Option<Kept>,
}

impl Worker {
    fn load(&mut self) -> Result<(), String> {
        self.shared.lock().begin(Some(self.options.patience * LOAD_PATIENCES));
        let stepper = (self.load)()?;
        let watch = stepper.watch();
        let mut batch = Batch::new(stepper, self.tokenizer.clone(), &self.options, self.kept.take());
        let mut state = self.shared.lock();
        batch.report(&mut state.status);
        state.status.fault = None;
        state.watch = watch;
        state.idle_since = None;
        self.batch = Some(batch);
        Ok(())
    }

    pub fn run(mut self) {
        loop {
            match catch_unwind(AssertUnwindSafe(|| self.turn())) {
                Ok(Ok(true)) => {}
                Ok(Ok(false)) => return self.abandon(GenerateError::Closed),
                Ok(Err(fault)) => self.fail(fault),
                Err(_) => self.fail("a step panicked, which is a bug in PowerInfer".into()),
            }
        }
    }

    /// Does the next thing that needs doing. Returns false when it is time to stop.
    fn turn(&mut self) -> Result<bool, String> {
        if let Some(batch) = &mut self.batch {
            batch.tidy().map_err(|error| error.to_string())?;
        }
        let shared = self.shared.clone();
        let mut state = shared.lock();
        if state.is_closing {
            drop(state);
            return self.write_all().map(|()| false);
        }
        state.begin(None);
        state.bulks.retain(|bulk| !bulk.answer.is_over());
        let is_idle = !state.has_requests() && self.batch.as_ref().is_none_or(Batch::is_idle);
        state.idle_since = is_idle.then(|| state.idle_since.unwrap_or_else(Instant::now));
        if let Some(order) = state.orders.front_mut() {
            order.is_begun = true;
            let wish = order.wish;
            drop(state);
            return self.obey(wish, is_idle).map(|()| true);
        }
        let Some(batch) = &mut self.batch else {
            state.status.running = state.bulks.len();
            drop(state);
            if is_idle {
                self.rest()?;
            } else {
                self.load()?;
            }
            return Ok(true);
        };
        batch.refill(&mut state.queue, self.options.parallel.max(1));
        batch.report(&mut state.status);
        state.status.running += state.bulks.len();
        if !state.bulks.is_empty() {
            let mut members = batch.gather(&mut state.bulks);
            state.begin(Some(self.options.patience + batch.embedding_time(&members) * STEP_SLACK));
            drop(state);
            // Their callers must hear of a panic too.
            let outcome = catch_unwind(AssertUnwindSafe(|| batch.embed(&mut members)));
            // They go behind those that came meanwhile.
            shared.lock().bulks.extend(members);
            outcome.unwrap_or_else(|panic| resume_unwind(panic)).map_err(|error| error.to_string())?;
        } else if !batch.is_idle() {
            state.begin(Some(self.options.patience + batch.expected_time() * STEP_SLACK));
            drop(state);
            if let Some(displaced) = batch.run().map_err(|error| error.to_string())? {
                shared.lock().queue.push_front(displaced);
            }
        } else if batch.has_to_write() {
            state.begin(Some(self.options.patience * LOAD_PATIENCES));
            drop(state);
            batch.write_some().map_err(|error| error.to_string())?;
        } else {
            drop(state);
            if self.rest()? {
                self.put_away()?;
                tracing::info!("unloaded the model until the next request");
            }
        }
        Ok(true)
    }

    /// The order stays in its place meanwhile, where the watchdog can end its caller's wait.
    fn obey(&mut self, wish: Wish, is_idle: bool) -> Result<(), String> {
        let mut outcome = Ok(());
        match wish {
            Wish::Load if self.batch.is_none() => {
                let loaded = catch_unwind(AssertUnwindSafe(|| self.load()));
                outcome =
                    loaded.unwrap_or_else(|_| Err("loading the model panicked, which is a bug in PowerInfer".into()));
            }
            Wish::Unload if is_idle => self.put_away()?,
            Wish::Forget if self.batch.is_none() => self.unload(),
            Wish::Load | Wish::Unload | Wish::Forget => {}
        }
        let mut state = self.shared.lock();
        if let Err(fault) = &outcome {
            state.status.fault = Some(fault.clone());
        }
        if let Some(order) = state.orders.pop_front_if(|order| order.is_begun) {
            drop(order.outcome.send(outcome));
        }
        Ok(())
    }

    fn write_all(&mut self) -> Result<(), String> {
        while let Some(batch) = self.batch.as_mut().filter(|batch| batch.has_to_write()) {
            self.shared.lock().begin(Some(self.options.patience * LOAD_PATIENCES));
            batch.write_some().map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Unloads a model that is idle, and keeps its cache.
    fn put_away(&mut self) -> Result<(), String> {
        self.write_all()?;
        let Some(batch) = self.batch.take() else { return Ok(()) };
        self.shared.lock().begin(Some(self.options.patience * LOAD_PATIENCES));
        let mut left = Status::default();
        self.kept = Some(batch.put_away(&mut left).map_err(|error| error.to_string())?);
        self.report_unloaded(&left);
        Ok(())
    }

    /// Waits for work, and returns true if none has come for as long as the model may stay loaded without any.
    fn rest(&self) -> Result<bool, String> {
        let has_no_work = |state: &mut State| !state.has_requests() && state.orders.is_empty() && !state.is_closing;
        loop {
            let state = self.shared.lock();
            let wait = state.idle_left().map_or(LOOK_INTERVAL, |left| left.min(LOOK_INTERVAL));
            let waited = self.shared.wake.wait_timeout_while(state, wait, has_no_work);
            let (state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
            if !waited.timed_out() || state.idle_left() == Some(Duration::ZERO) {
                return Ok(waited.timed_out());
            }
            drop(state);
            self.look_at_the_file()?;
        }
    }

    /// Keeps the status true between requests: a file that has changed is a fault, until its bytes are back.
    fn look_at_the_file(&self) -> Result<(), String> {
        let mut state = self.shared.lock();
        let Some(mut watch) = state.watch.take() else { return Ok(()) };
        state.begin(Some(self.options.patience * LOAD_PATIENCES));
        drop(state);
        let is_sound = watch.is_sound_now();
        let fault = watch.failure().to_string();
        let mut state = self.shared.lock();
        state.begin(None);
        state.watch = Some(watch);
        let is_reported = state.status.fault.as_ref() == Some(&fault);
        if is_sound && is_reported {
            tracing::info!("the artifact holds its old bytes again, so the next request will load it");
            state.status.fault = None;
        }
        if is_sound || is_reported { Ok(()) } else { Err(fault) }
    }

    /// The cache is lost with a fault, so the model goes too. The next request tries to load it afresh.
    fn fail(&mut self, fault: String) {
        tracing::error!("the model failed: {fault}");
        self.shared.lock().status.fault = Some(fault.clone());
        self.abandon(GenerateError::Fault(fault));
    }

    /// Tells every request before unloading, which may be slow on a device that has failed.
    fn abandon(&mut self, error: GenerateError) {
        self.shared.lock().end_bulks(&error);
        let waiting = std::mem::take(&mut self.shared.lock().queue);
        for sequence in self.batch.iter_mut().flat_map(Batch::take_running).chain(waiting) {
            sequence.end(Err(error.clone()));
        }
        self.unload();
    }

    fn unload(&mut self) {
        self.shared.lock().begin(Some(self.options.patience));
        let batch = self.batch.take();
        if catch_unwind(AssertUnwindSafe(|| drop(batch))).is_err() {
            tracing::error!("unloading the model panicked, so its memory may not have been given back");
        }
        self.kept = None;
        self.report_unloaded(&Status::default());
    }

    /// `left` has the counts of what stays in host memory.
    fn report_unloaded(&self, left: &Status) {
        let status = &mut self.shared.lock().status;
        (status.is_loaded, status.running, status.pages_in_use, status.pages_kept) = (false, 0, 0, 0);
        status.pages_parked = left.pages_parked;
        status.checkpoints = left.checkpoints;
        status.host_cache_bytes = left.host_cache_bytes;
        status.gpu_bytes.fill(0);
    }
}
