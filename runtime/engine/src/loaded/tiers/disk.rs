//! Reads parts of an artifact's weights on many threads, since a disk is fast only with many requests at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use artifact::{Artifact, ArtifactError, BLOCK_BYTES, BlockReader, BufferId, Checksums, Program, Slice};

use crate::LoadError;

const THREADS: usize = 32;
const STACK_BYTES: usize = 256 << 10;
/// An expert is several requests, so that one alone keeps the disk busy.
const REQUEST_BLOCKS: usize = 64;
/// A guess starts only while fewer requests than this are under way, which bounds the delay that a wrong one causes.
const GUESS_DEPTH: usize = 4;

pub(super) struct Disk {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// For each buffer, its section, if it has the host's weights or a table.
    sections: Vec<Option<usize>>,
}

#[derive(Default)]
struct Shared {
    queues: Mutex<Queues>,
    has_work: Condvar,
    has_ended: Condvar,
    bytes: AtomicU64,
}

#[derive(Default)]
struct Queues {
    urgent: VecDeque<Request>,
    guesses: VecDeque<Request>,
    under_way: usize,
    is_closed: bool,
}

struct Request {
    read: Read,
    section: usize,
    blocks: Range<usize>,
    to: *mut u8,
}

// SAFETY: whoever starts a read leaves its memory to it, on whatever thread.
unsafe impl Send for Request {}

/// One that has been started.
#[derive(Clone)]
pub(super) struct Read(Arc<Progress>);

struct Progress {
    requests_left: AtomicUsize,
    failure: Mutex<Option<ArtifactError>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where a slice starts in the memory that its blocks are read into.
pub(super) fn skew(slice: Slice) -> usize {
    slice.offset as usize % BLOCK_BYTES
}

impl Read {
    pub fn has_ended(&self) -> bool {
        self.0.requests_left.load(Acquire) == 0
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Disk {
    pub fn open(artifact: &Arc<Artifact>, program: &Program) -> Result<Self, LoadError> {
        let checksums = Checksums::read(artifact)?;
        let section = |id: BufferId| {
            let is_read = program.is_host_weights(id) || program.buffer(id).home == artifact::Home::Disk;
            is_read.then(|| checksums.section_of(program.buffer(id))).transpose()
        };
        let sections = (0..program.buffers.len()).map(BufferId).map(section).collect::<Result<_, _>>()?;
        let mut disk = Self { shared: Arc::default(), threads: Vec::new(), sections };
        for _ in 0..THREADS {
            let (shared, reader) = (disk.shared.clone(), checksums.reader());
            let builder = std::thread::Builder::new().name("disk".into()).stack_size(STACK_BYTES);
            let thread = builder.spawn(move || shared.serve(&reader));
            disk.threads
                .push(thread.map_err(|e| LoadError::Setting(format!("cannot start a thread to read the disk: {e}")))?);
        }
        Ok(disk)
    }

    /// All that has been read.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(Relaxed)
    }

    /// Starts to read the blocks that hold a slice.
    ///
    /// # Safety
    /// `to` is aligned as a block, and has room for those. Nothing else uses that memory until the read has ended, or this
    /// is dropped.
    pub unsafe fn start(&self, slice: Slice, to: *mut u8, is_guess: bool) -> Read {
        let section = self.sections[slice.buffer.0].expect("only weights are read");
        let (first, end) =
            (slice.offset as usize / BLOCK_BYTES, ((slice.offset + slice.len_bytes) as usize).div_ceil(BLOCK_BYTES));
        let count = (end - first).div_ceil(REQUEST_BLOCKS);
        let read = Read(Arc::new(Progress { requests_left: AtomicUsize::new(count), failure: Mutex::new(None) }));
        let request = |block: usize| Request {
            read: read.clone(),
            section,
            blocks: block..end.min(block + REQUEST_BLOCKS),
            to: to.wrapping_add((block - first) * BLOCK_BYTES),
        };
        let mut queues = locked(&self.shared.queues);
        let queue = if is_guess { &mut queues.guesses } else { &mut queues.urgent };
        queue.extend((first..end).step_by(REQUEST_BLOCKS).map(request));
        drop(queues);
        self.shared.has_work.notify_one();
        read
    }

    /// Takes a guess's requests that have not started out of the queue. With `hurries` they then go first, and otherwise
    /// they are dropped. Says whether there were any.
    pub fn recall(&self, read: &Read, hurries: bool) -> bool {
        let mut queues = locked(&self.shared.queues);
        let (own, others): (VecDeque<_>, _) = queues.guesses.drain(..).partition(|request| request.read.is(read));
        queues.guesses = others;
        let count = own.len();
        if hurries {
            queues.urgent.extend(own);
            self.shared.has_work.notify_one();
        } else {
            read.0.requests_left.fetch_sub(count, AcqRel);
        }
        count > 0
    }

    pub fn wait(&self, read: Read) -> Result<(), ArtifactError> {
        if !read.has_ended() {
            drop(self.shared.has_ended.wait_while(locked(&self.shared.queues), |_| !read.has_ended()));
        }
        locked(&read.0.failure).take().map_or(Ok(()), Err)
    }

    /// Waits for all, even after one has failed.
    pub fn wait_for_all(&self, reads: Vec<Read>) -> Result<(), ArtifactError> {
        Vec::from_iter(reads.into_iter().map(|read| self.wait(read))).into_iter().collect()
    }
}

impl Queues {
    fn has_next(&self) -> bool {
        !self.urgent.is_empty() || !self.guesses.is_empty() && self.under_way < GUESS_DEPTH
    }
}

impl Shared {
    fn serve(&self, reader: &BlockReader) {
        let mut queues = locked(&self.queues);
        loop {
            let idle = |queues: &mut Queues| !queues.is_closed && !queues.has_next();
            queues = self.has_work.wait_while(queues, idle).unwrap_or_else(PoisonError::into_inner);
            let next = queues.urgent.pop_front().or_else(|| queues.guesses.pop_front());
            let Some(Request { read, section, blocks, to }) = next.filter(|_| !queues.is_closed) else { return };
            queues.under_way += 1;
            // Threads wake each other, so the one that runs the step wakes only the first.
            let has_more = queues.has_next();
            drop(queues);
            (0..2 * usize::from(has_more)).for_each(|_| self.has_work.notify_one());
            // SAFETY: the caller of `start` has left this memory to the read, and its requests do not overlap.
            let out = unsafe { std::slice::from_raw_parts_mut(to, blocks.len() * BLOCK_BYTES) };
            if let Err(error) = reader.read(section, blocks.start, out) {
                *locked(&read.0.failure) = Some(error);
            }
            self.bytes.fetch_add(out.len() as u64, Relaxed);
            queues = locked(&self.queues);
            queues.under_way -= 1;
            if read.0.requests_left.fetch_sub(1, AcqRel) == 1 {
                self.has_ended.notify_all();
            }
        }
    }
}

impl Drop for Disk {
    /// Nothing is written afterwards.
    fn drop(&mut self) {
        locked(&self.shared.queues).is_closed = true;
        self.shared.has_work.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
