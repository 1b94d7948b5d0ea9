//! Shares a routine's work items among threads.
//!
//! Each thread starts on its own run of consecutive items, so that it reads the weights as one stream, and then helps
//! with the others' runs. The caller waits only for threads that have joined in, so one that the system has set aside
//! holds nobody up.
//!
//! Nothing here leans on x86's order of memory. `epoch` publishes a job, and `joined` its results. Where two threads
//! each write one word and then read the other's (`epoch` with `joined`, and with `sleepers`), acquire and release would
//! let both miss the other, so those accesses are `SeqCst`.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::CpuError;
use super::errands::{Errand, Errands, Move};
use super::routines::{Routine, Routines};

/// Covers the gap between two routines, at about 20 ns a spin.
const SPINS: usize = 1000;
/// How long a thread stays awake, yielding its core to whoever wants it. This covers a GPU's share of a layer.
const PATIENCE: Duration = Duration::from_millis(5);
const MAX_THREADS: usize = 1024;
/// As much as a main thread has, since shared work may follow a grammar by recursion.
const STACK_BYTES: usize = 8 << 20;

/// What a thread copies at a time.
const COPY_BYTES: usize = 128 << 10;

pub struct Pool {
    /// The threads besides the caller's.
    workers: Option<rayon::ThreadPool>,
    board: Arc<Board>,
    /// Held for the whole of [`Pool::enter`].
    entered: Mutex<()>,
}

/// The pool's threads, for the length of [`Pool::enter`].
pub struct Crew<'a> {
    pool: &'a Pool,
    /// Whether the workers were sent for. Routines of one item never need them.
    summoned: Cell<bool>,
}

/// The workers, for what they can do between routines. They get on with that only while a crew lasts.
pub(crate) struct Idlers(Arc<Board>);

/// What the caller and the workers share.
struct Board {
    /// Counts the times that a job was opened or closed, so it is odd while one is open.
    epoch: Line<AtomicU64>,
    /// Counts the crews that have ended.
    shift: AtomicU64,
    job: UnsafeCell<Option<Job>>,
    /// Workers that may be reading `job`.
    joined: Line<AtomicUsize>,
    /// For each thread's run of items, how many are claimed.
    claimed: Vec<Line<AtomicUsize>>,
    errands: Line<Errands>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
}

// SAFETY: only the one `Crew` writes `job`, while it is closed and no worker has joined. Its pointers are valid on any
// thread until it is closed and all have left.
unsafe impl Sync for Board {}
// SAFETY: as above.
unsafe impl Send for Board {}

/// Keeps a value from sharing a cache line, or the adjacent one that is fetched with it.
#[derive(Clone, Default)]
#[repr(align(128))]
struct Line<T>(T);

#[derive(Clone, Copy)]
struct Job {
    routine: Routine,
    args: *const *mut u8,
}

thread_local! {
    /// The shared memory of the work items that this thread runs.
    static SCRATCH: RefCell<Vec<Line<[u8; 128]>>> = const { RefCell::new(Vec::new()) };
}

impl Pool {
    /// `threads` counts the one that calls [`Pool::enter`].
    pub fn new(threads: usize) -> Result<Self, CpuError> {
        let failure = |problem: String| CpuError::Threads { threads, problem };
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(failure(format!("the number must be from 1 to {MAX_THREADS}")));
        }
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|index| format!("powerinfer-{}", index + 1));
        let workers =
            (threads > 1).then(|| builder.num_threads(threads - 1).stack_size(STACK_BYTES).build()).transpose();
        let board = Board {
            epoch: Line::default(),
            shift: AtomicU64::new(0),
            job: UnsafeCell::new(None),
            joined: Line::default(),
            claimed: (0..threads).map(|_| Line::default()).collect(),
            errands: Line::default(),
            sleepers: AtomicUsize::new(0),
            bed: Mutex::new(()),
            alarm: Condvar::new(),
        };
        let workers = workers.map_err(|error| failure(error.to_string()))?;
        Ok(Self { workers, board: Arc::new(board), entered: Mutex::new(()) })
    }

    pub fn threads(&self) -> usize {
        self.board.claimed.len()
    }

    /// Calls `work` on this thread. The others stay ready between its routines, and go back to sleep when it returns.
    ///
    /// Callers on several threads take turns.
    pub fn enter<R>(&self, work: impl FnOnce(&Crew<'_>) -> R) -> R {
        let _turn = self.entered.lock().unwrap_or_else(PoisonError::into_inner);
        work(&Crew { pool: self, summoned: Cell::new(false) })
    }

    /// Calls `work` with each item, on this thread and on as many others as there are further items.
    pub(crate) fn share<T>(&self, items: impl ExactSizeIterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        let helpers = items.len().min(self.threads()).saturating_sub(1);
        let items = Mutex::new(items);
        let drain =
            || std::iter::from_fn(|| items.lock().unwrap_or_else(PoisonError::into_inner).next()).for_each(&work);
        match self.workers.as_ref().filter(|_| helpers > 0) {
            Some(workers) => workers.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| drain()));
                drain();
            }),
            None => drain(),
        }
    }
}

impl Crew<'_> {
    /// Runs every work item of the `index`th routine, and returns when all are done.
    ///
    /// # Safety
    ///
    /// `args` has an address for each of the routine's parameters, valid for its extent. Nothing else touches those that
    /// are written, or writes the others, during the call. The routine stays within its extents, given the tokens,
    /// positions and pages in the step table, and its items do not race. Offsets have 32 bits, so no page that it uses
    /// ends more than 4 GiB into its parameter.
    pub unsafe fn run(&self, routines: &Routines, index: usize, args: &[*mut u8]) {
        // SAFETY: the caller vouches for the arguments, and `routines` keeps the code.
        unsafe { self.run_routine(routines.get(index), args) }
    }

    /// Does some copies with all the threads.
    ///
    /// # Safety
    ///
    /// All the ranges are valid, and nothing else touches those that are written, or writes the others, during the call.
    pub(crate) unsafe fn copy(&self, moves: &[Move]) {
        let cut = |&(to, from, len_bytes): &Move| {
            let part = move |at: usize| (to.wrapping_add(at), from.wrapping_add(at), COPY_BYTES.min(len_bytes - at));
            (0..len_bytes).step_by(COPY_BYTES).map(part)
        };
        let mut parts: Vec<Move> = moves.iter().flat_map(cut).collect();
        // SAFETY: the list has a part for each item, and the caller vouches for its ranges.
        unsafe { self.run_routine(Routine::copying(parts.len()), &[parts.as_mut_ptr().cast()]) }
    }

    /// Also sends for them, though no routine may need them.
    pub(crate) fn idlers(&self) -> Idlers {
        self.summon();
        Idlers(self.pool.board.clone())
    }

    fn summon(&self) {
        if let Some(workers) = self.pool.workers.as_ref().filter(|_| !self.summoned.replace(true)) {
            let (board, shift) = (Arc::clone(&self.pool.board), self.pool.board.shift.load(Relaxed));
            workers.spawn_broadcast(move |context| board.serve(shift, context.index() + 1));
        }
    }

    /// # Safety
    ///
    /// See [`Self::run`]. The routine's code is still loaded.
    unsafe fn run_routine(&self, routine: Routine, args: &[*mut u8]) {
        let (board, job) = (&*self.pool.board, Job { routine, args: args.as_ptr() });
        assert_eq!(args.len(), job.routine.params, "a routine takes an address for each parameter");
        if self.pool.workers.is_none() || job.routine.items() <= 1 {
            // SAFETY: the caller vouches for the arguments and the code.
            return unsafe { job.run(0..job.routine.items()) };
        }
        // SAFETY: the last job was closed and every worker has left it. A `Crew` is unique, and stays on its thread.
        unsafe { *board.job.get() = Some(job) };
        board.claimed.iter().for_each(|claimed| claimed.0.store(0, Relaxed));
        board.epoch.0.fetch_add(1, SeqCst);
        board.wake();
        self.summon();
        // SAFETY: as above.
        unsafe { job.run(board.claims(0, job.routine.items())) };
        board.epoch.0.fetch_add(1, SeqCst);
        board.wait_for_workers();
    }
}

impl Idlers {
    /// # Safety
    ///
    /// See [`Errands::add`].
    pub unsafe fn copy(&self, whole: Move) -> Errand {
        // SAFETY: the caller's.
        let errand = unsafe { self.0.errands.0.add(whole) };
        // A worker that falls asleep just now leaves the copy to whoever finishes it.
        self.0.wake();
        errand
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        if self.summoned.get() {
            self.pool.board.shift.fetch_add(1, SeqCst);
            self.pool.board.wake();
        }
    }
}

impl Job {
    /// # Safety
    ///
    /// See [`Crew::run`]. The routine's code is still loaded.
    unsafe fn run(self, items: impl Iterator<Item = usize>) {
        SCRATCH.with_borrow_mut(|scratch| {
            let lines = self.routine.shared_bytes.div_ceil(128);
            if scratch.len() < lines {
                scratch.resize(lines, Line([0; 128]));
            }
            for item in items {
                // SAFETY: the scratch is this thread's own and large enough; the caller vouches for the rest.
                unsafe { self.routine.call(self.args, scratch.as_mut_ptr().cast(), item) };
            }
        });
    }
}

impl Board {
    /// Claims items one at a time, from this thread's run and then from the others.
    fn claims(&self, thread: usize, items: usize) -> impl Iterator<Item = usize> {
        let threads = self.claimed.len();
        (thread..threads).chain(0..thread).flat_map(move |owner| {
            let (start, end) = (items * owner / threads, items * (owner + 1) / threads);
            std::iter::repeat_with(move || start + self.claimed[owner].0.fetch_add(1, Relaxed))
                .take_while(move |&item| item < end)
        })
    }

    /// A worker's loop, until its shift ends.
    fn serve(&self, shift: u64, thread: usize) {
        let (mut done, over) = (0, || self.shift.load(SeqCst) != shift);
        loop {
            let is_called = || self.epoch.0.load(SeqCst) != done || over();
            while !is_called() {
                self.errands.0.run_until(is_called);
                self.idle_until(|| is_called() || self.errands.0.are_waiting());
            }
            if over() {
                return;
            }
            done = self.epoch.0.load(SeqCst);
            if done.is_multiple_of(2) {
                continue;
            }
            self.joined.0.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == done {
                // SAFETY: the job was still open after this thread joined, so `Crew::run` has not returned and will
                // wait for it. Until then the job is unchanged and its addresses are valid.
                unsafe { (*self.job.get()).inspect(|job| job.run(self.claims(thread, job.routine.items()))) };
            }
            self.joined.0.fetch_sub(1, Release);
        }
    }

    fn idle_until(&self, ready: impl Fn() -> bool) {
        if spin_until(&ready) {
            return;
        }
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if ready() {
                return;
            }
            std::thread::yield_now();
        }
        let bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.alarm.wait_while(bed, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper holds the lock from its last look until it waits.
            drop(self.bed.lock());
            self.alarm.notify_all();
        }
    }

    /// Each has at most one item left, so this is short unless the system has set it aside.
    fn wait_for_workers(&self) {
        if self.joined.0.load(SeqCst) > 0 && !spin_until(|| self.joined.0.load(Acquire) == 0) {
            while self.joined.0.load(Acquire) > 0 {
                std::thread::yield_now();
            }
        }
    }
}

fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        ready() || {
            std::hint::spin_loop();
            false
        }
    })
}
