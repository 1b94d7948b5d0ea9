//! Passes one request's events on, from the worker or from the watchdog.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::Event;

pub(super) type Sink = Arc<dyn Fn(usize, Event) + Send + Sync>;

pub(super) struct Outlet {
    index: usize,
    /// Let go at the request's end, so that nothing can follow that. With it are the events that are held back.
    sink: Mutex<Option<(Sink, Vec<Event>)>>,
    /// Set by the end, or by the request's ticket.
    is_over: Arc<AtomicBool>,
}

impl Outlet {
    pub fn new(index: usize, sink: Sink, is_over: Arc<AtomicBool>) -> Self {
        Outlet { index, sink: Mutex::new(Some((sink, Vec::new()))), is_over }
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }

    /// Keeps an event for [`Self::release`]. Sending wakes another thread, which is best done while a GPU is busy.
    pub fn hold(&self, event: Event) {
        if let Some((_, held)) = &mut *self.sink.lock().unwrap_or_else(PoisonError::into_inner) {
            held.push(event);
        }
    }

    pub fn release(&self) {
        self.pass(None);
    }

    /// Sends what is held, and then this.
    pub fn send(&self, event: Event) {
        self.pass(Some(event));
    }

    fn pass(&self, event: Option<Event>) {
        let mut sink = self.sink.lock().unwrap_or_else(PoisonError::into_inner);
        let is_last = matches!(event, Some(Event::Ended(_)));
        if let Some((sink, held)) = &mut *sink {
            held.drain(..).chain(event).for_each(|event| sink(self.index, event));
        }
        if is_last {
            self.is_over.store(true, Ordering::Relaxed);
            *sink = None;
        }
    }
}
