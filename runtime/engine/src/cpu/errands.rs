//! Copies that the pool's workers make while they have no routine to run, as they do while a GPU has the turn.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A worker looks for a routine after each part, which takes it a few microseconds.
const PART_BYTES: usize = 32 << 10;

/// Where to, where from, and how many bytes.
pub(crate) type Move = (*mut u8, *const u8, usize);

#[derive(Default)]
pub(super) struct Errands {
    queue: Mutex<VecDeque<Arc<Copying>>>,
    /// The queue's length, for idle workers to watch.
    waiting: AtomicUsize,
}

struct Copying {
    whole: Move,
    /// The bytes that threads have taken on, and those that they have copied.
    claimed: AtomicUsize,
    copied: AtomicUsize,
}

// SAFETY: whoever adds a copy leaves its memory to it, on whatever thread, and each part is claimed once.
unsafe impl Send for Copying {}
// SAFETY: as above.
unsafe impl Sync for Copying {}

/// One that has been added. Once this is dropped, its memory is left alone.
pub(crate) struct Errand(Arc<Copying>);

impl Copying {
    /// Says whether any part was left.
    fn advance(&self) -> bool {
        let ((to, from, len_bytes), at) = (self.whole, self.claimed.fetch_add(PART_BYTES, Relaxed));
        let part_bytes = PART_BYTES.min(len_bytes.saturating_sub(at));
        if part_bytes > 0 {
            // SAFETY: the part is this thread's alone, and the `Errand` waits for it before the memory may go.
            unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), part_bytes) };
            self.copied.fetch_add(part_bytes, Release);
        }
        part_bytes > 0
    }

    fn wait_for(&self, bytes: usize) {
        while self.copied.load(Acquire) < bytes {
            std::thread::yield_now();
        }
    }
}

impl Errands {
    fn queue(&self) -> MutexGuard<'_, VecDeque<Arc<Copying>>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// Both ranges stay valid, and nothing else touches the target or writes the source, until the errand is done or dropped.
    pub unsafe fn add(&self, whole: Move) -> Errand {
        let (copying, mut queue) =
            (Arc::new(Copying { whole, claimed: AtomicUsize::new(0), copied: AtomicUsize::new(0) }), self.queue());
        // With no workers, nothing else would take these out.
        while queue.pop_front_if(|first| first.claimed.load(Relaxed) >= first.whole.2).is_some() {}
        queue.push_back(copying.clone());
        self.waiting.store(queue.len(), Relaxed);
        Errand(copying)
    }

    pub fn are_waiting(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// Copies part after part, until none is left or something more urgent has come.
    pub fn run_until(&self, is_called: impl Fn() -> bool) {
        while self.are_waiting() && !is_called() {
            let Some(first) = self.queue().front().cloned() else { return };
            while first.advance() {
                if is_called() {
                    return;
                }
            }
            let mut queue = self.queue();
            queue.pop_front_if(|own| Arc::ptr_eq(own, &first));
            self.waiting.store(queue.len(), Relaxed);
        }
    }
}

impl Errand {
    pub fn is_done(&self) -> bool {
        self.0.copied.load(Acquire) == self.0.whole.2
    }

    /// Copies what is left on this thread.
    pub fn finish(&self) {
        while self.0.advance() {}
        self.0.wait_for(self.0.whole.2);
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        let len_bytes = self.0.whole.2;
        self.0.wait_for(self.0.claimed.fetch_add(len_bytes, Relaxed).min(len_bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_copied_whole_by_whoever_comes_and_a_dropped_one_is_left() {
        let (errands, from) = (Errands::default(), Vec::from_iter((0..5 * PART_BYTES + 9).map(|at| (at % 251) as u8)));
        let mut targets = [(); 3].map(|()| vec![0; from.len()]);
        // SAFETY: the vectors outlive the errands, and are not used meanwhile.
        let [finished, dropped, left] =
            targets.each_mut().map(|to| unsafe { errands.add((to.as_mut_ptr(), from.as_ptr(), from.len())) });
        drop(dropped);
        errands.run_until(|| true);
        assert!(errands.are_waiting() && !finished.is_done());
        std::thread::scope(|scope| {
            (0..2).for_each(|_| _ = scope.spawn(|| errands.run_until(|| false)));
            finished.finish();
            assert!(finished.is_done());
        });
        assert!(left.is_done() && !errands.are_waiting());
        assert!(targets[0] == from && targets[1].iter().all(|&byte| byte == 0) && targets[2] == from);
    }
}
