//! What the worker shares with its callers and its watchdog.

use std::collections::VecDeque;
use std::sync::mpsc::Sender;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::embedding::{Answer, Bulk};
use super::outlet::Outlet;
use super::sequence::Sequence;
use super::{GenerateError, Status};
use crate::Watch;

/// What the worker is busy with.
#[derive(Clone, Copy)]
pub(super) struct Task {
    /// Time is counted in looks, so that a process that was paused is not taken for a stuck one.
    pub waited: Duration,
    pub patience: Duration,
}

impl Task {
    pub fn new(patience: Duration) -> Self {
        Task { waited: Duration::ZERO, patience }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wish {
    Load,
    Unload,
    /// Drops what an unloaded model keeps in host memory.
    Forget,
}

pub(super) struct Order {
    pub wish: Wish,
    pub is_begun: bool,
    /// Dropped unanswered if the worker is stuck.
    pub outcome: Sender<Result<(), String>>,
}

#[derive(Default)]
pub(super) struct State {
    pub queue: VecDeque<Sequence>,
    /// Those that have no part in the step under way, in the order of their turns.
    pub bulks: VecDeque<Bulk>,
    pub orders: VecDeque<Order>,
    pub idle_unload: Option<Duration>,
    /// Absent while there are requests.
    pub idle_since: Option<Instant>,
    pub status: Status,
    pub is_closing: bool,
    /// Of every sequence, running or waiting.
    pub outlets: Vec<Weak<Outlet>>,
    /// Of every bulk.
    pub answers: Vec<Weak<Answer>>,
    /// Absent while the worker sleeps.
    pub task: Option<Task>,
    /// Why the watchdog gave up on the task.
    pub stuck: Option<String>,
    /// Of the last load. The worker takes it out while it looks.
    pub watch: Option<Watch>,
}

impl State {
    pub fn has_requests(&self) -> bool {
        !self.queue.is_empty() || !self.bulks.is_empty()
    }

    pub fn end_bulks(&mut self, error: &GenerateError) {
        self.answers.drain(..).filter_map(|answer| answer.upgrade()).for_each(|answer| answer.give(Err(error.clone())));
        self.bulks.clear();
    }

    /// How long the model stays loaded if no request comes.
    pub fn idle_left(&self) -> Option<Duration> {
        let idle = self.idle_since.map_or(Duration::ZERO, |since| since.elapsed());
        self.idle_unload.filter(|_| self.status.is_loaded).map(|limit| limit.saturating_sub(idle))
    }

    pub fn begin(&mut self, patience: Option<Duration>) {
        if self.stuck.take().is_some() {
            tracing::info!("the model answers again");
        }
        self.task = patience.map(Task::new);
    }
}

#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    pub wake: Condvar,
}

impl Shared {
    /// A panic that poisons the lock is handled as a fault, which resets the state.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
