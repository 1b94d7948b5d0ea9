//! Chooses the rows of each step from the running sequences.

mod embedding;
mod guessing;
mod keeping;
mod seeing;
mod step;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub(super) use keeping::Kept;
use seeing::Remembered;
use step::Share;
use text::Tokenizer;

use super::budget::Budget;
use super::checkpoints::Checkpoints;
use super::disk::Archive;
use super::pages::PagePool;
use super::payoff::Payoff;
use super::recurrent::States;
use super::sequence::Sequence;
use super::{GenerateError, Options, Speculation, Status};
use crate::{ExpertTraffic, Footprint, Guessing, Limits, StepError, Stepper};

/// A chunk of prefill takes as long as many decode steps, so replies under way get several turns between two chunks.
const DECODES_PER_CHUNK: usize = 4;

/// How long a chunk of one prompt may hold the other sequences up. It keeps a quarter of a short chunk even so, since each
/// reads all the weights.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What a row is taken to need before any has been timed.
const FIRST_ROW_TIME: Duration = Duration::from_millis(500);

/// A loaded model, its cache, and the sequences that hold pages in it.
pub(super) struct Batch {
    stepper: Box<dyn Stepper>,
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    footprint: Footprint,
    pool: PagePool,
    /// Present if the model has recurrent state.
    states: Option<States>,
    archive: Option<Archive>,
    remembered: Remembered,
    experts: Option<ExpertTraffic>,
    /// A sequence has left since `experts` was read.
    are_experts_stale: bool,
    /// In order of admission.
    running: Vec<Sequence>,
    /// The head of the queue did not fit, and will not until a sequence leaves.
    is_full: bool,
    prefill_turn: usize,
    decodes_owed: usize,
    guessing: Guessing,
    payoff: Payoff,
    times_guesses: bool,
    /// Since the last report.
    speculation: Speculation,
    /// In the last step.
    row_time: Duration,
    /// In the last chunk of a prompt.
    prefill_row_time: Option<Duration>,
}

impl Batch {
    pub fn new(stepper: Box<dyn Stepper>, tokenizer: Arc<Tokenizer>, options: &Options, kept: Option<Kept>) -> Self {
        let mut limits = stepper.limits();
        limits.context = limits.context.min(limits.pages * limits.page_tokens);
        let (footprint, has_only_rings) = (stepper.footprint(), stepper.has_only_rings());
        let budget = Budget::new(options.host_cache_bytes, crate::host::available_bytes(), &limits, &footprint);
        let mut pool = PagePool::new(&limits, budget.pages);
        let mut checkpoints = Checkpoints::new(budget.checkpoints);
        if let Some(kept) = kept {
            pool = pool.with_pages_of(kept.pool);
            checkpoints = kept.checkpoints.map_or(checkpoints, |kept| kept.resized(budget.checkpoints));
        }
        let disk = options.disk_cache.clone().filter(|_| footprint.page_bytes > 0);
        Batch {
            pool,
            states: (limits.slots > 0).then(|| States::new(limits, has_only_rings, tokenizer.end_ids(), checkpoints)),
            archive: disk.map(|disk| Archive::new(disk, limits.page_tokens, &footprint)),
            remembered: Remembered::new(options.host_cache_bytes.or(footprint.reuse_bytes)),
            guessing: stepper.guessing(),
            stepper,
            tokenizer,
            limits,
            footprint,
            experts: None,
            are_experts_stale: true,
            running: Vec::new(),
            is_full: false,
            prefill_turn: 0,
            decodes_owed: 0,
            payoff: Payoff::default(),
            times_guesses: options.times_guesses,
            speculation: Speculation::default(),
            row_time: FIRST_ROW_TIME,
            prefill_row_time: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn report(&mut self, status: &mut Status) {
        status.is_loaded = true;
        status.running = self.running.len();
        status.context = self.limits.context;
        status.vocabulary = self.limits.vocabulary.min(self.tokenizer.token_count());
        status.pages = self.limits.pages;
        status.pages_in_use = self.limits.pages - self.pool.available();
        status.pages_kept = self.pool.idle();
        status.pages_parked = self.pool.parked();
        status.checkpoints = self.states.as_ref().map_or(0, States::checkpoints);
        let Footprint { page_bytes, state_bytes, gpu_bytes, .. } = &self.footprint;
        status.host_cache_bytes = (status.pages_parked * page_bytes + status.checkpoints * state_bytes) as u64;
        status.gpu_bytes.clone_from(gpu_bytes);
        status.experts = self.experts;
        let Speculation { drafted, accepted, rollbacks } = std::mem::take(&mut self.speculation);
        status.speculation.drafted += drafted;
        status.speculation.accepted += accepted;
        status.speculation.rollbacks += rollbacks;
    }

    /// Does what follows the end of a request and needs the device, so that [`Self::refill`] never waits for it.
    pub fn tidy(&mut self) -> Result<(), StepError> {
        self.retire();
        if std::mem::take(&mut self.are_experts_stale) {
            self.experts = self.stepper.expert_traffic()?;
        }
        Ok(())
    }

    /// Lets go of the sequences that are over, and takes others from `queue` while their prompts fit.
    pub fn refill(&mut self, queue: &mut VecDeque<Sequence>, parallel: usize) {
        let waiting = queue.len();
        queue.retain(|sequence| !sequence.is_over());
        self.is_full &= queue.len() == waiting;
        self.retire();
        let parallel = if self.states.is_some() { parallel.min(self.limits.slots) } else { parallel };
        while !self.is_full && self.running.len() < parallel {
            let Some(sequence) = queue.pop_front() else { break };
            // A reload can leave less room than there was when the request was accepted.
            let fits = GenerateError::check_length(sequence.tokens.len(), self.limits.context);
            if let Err(error) = fits.and_then(|()| self.check_images(&sequence)) {
                sequence.end(Err(error));
                continue;
            }
            let needed = |sequence: &Sequence| self.pool.need(&sequence.lease, &sequence.tokens);
            self.is_full = self.running.iter().chain([&sequence]).map(needed).sum::<usize>() > self.pool.available();
            if self.is_full {
                queue.push_front(sequence);
            } else {
                self.running.push(sequence);
                self.payoff.restart();
            }
        }
    }

    fn retire(&mut self) {
        while let Some(index) = self.running.iter().position(Sequence::is_over) {
            self.remove(index);
            (self.is_full, self.are_experts_stale) = (false, true);
        }
    }

    fn remove(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        if let Some(states) = &mut self.states {
            states.release(&mut sequence);
        }
        if let Some(archive) = &mut self.archive {
            archive.note(&sequence.tokens[..sequence.lease.stored]);
        }
        self.pool.release(&mut sequence.lease);
        (sequence.draft, sequence.followed) = (Vec::new(), 0);
        sequence.is_recalled = false;
        sequence.scene.release(usize::MAX);
        self.payoff.restart();
        sequence
    }

    /// Skips what the cache holds of each prompt. Requests that began together may have stored each other's meanwhile.
    fn catch_up(&mut self) -> Result<(), StepError> {
        let has_mutual_images = self.has_mutual_images();
        for sequence in self.running.iter_mut().filter(|sequence| !sequence.is_decoding() || sequence.lease.stored == 0)
        {
            if let Some(states) = &mut self.states {
                states.catch_up(sequence, &mut self.pool, &mut *self.stepper)?;
                continue;
            }
            let mut reach = self.pool.reach(&sequence.tokens[..sequence.skippable()]);
            // Pages are lost and recalled one by one, so they can end inside an image.
            while let Some(image) = sequence.scene.cut_by(reach).filter(|_| has_mutual_images) {
                reach = self.pool.reach(&sequence.tokens[..image.start]);
            }
            if reach > sequence.lease.stored {
                self.pool.resume(&mut sequence.lease, &sequence.tokens[..reach], &mut *self.stepper)?;
            }
        }
        Ok(())
    }

    /// Runs the encoder, one chunk of a prompt, or a step of every reply. When the cache is too small for that, it gives up
    /// the newest sequence instead, which must queue again; that sequence's pages stay until their room is needed.
    pub fn run(&mut self) -> Result<Option<Sequence>, StepError> {
        self.recall()?;
        self.catch_up()?;
        let (decoding, mut prefilling): (Vec<usize>, Vec<usize>) =
            (0..self.running.len()).partition(|&index| self.running[index].is_decoding());
        if let Some(states) = &self.states {
            prefilling.retain(|&index| {
                let (earlier, rest) = self.running.split_at_mut(index);
                !states.defers(&rest[0], earlier)
            });
        }
        let is_decode = prefilling.is_empty() || self.decodes_owed > 0 && !decoding.is_empty();
        let mut shares: Vec<Share> = if is_decode {
            self.decodes_owed = self.decodes_owed.saturating_sub(1);
            decoding.into_iter().map(|index| Share::new(index, self.running[index].pending())).collect()
        } else {
            self.prefill_turn += 1;
            let index = prefilling[self.prefill_turn % prefilling.len()];
            let rows = self.rows_of_whole_images(&self.running[index], self.chunk_rows(index));
            if !self.look(index, rows)? {
                // It keeps its turn, but the replies under way have waited.
                self.prefill_turn -= 1;
                self.decodes_owed = DECODES_PER_CHUNK;
                self.payoff.restart();
                return Ok(None);
            }
            self.decodes_owed = if rows < self.running[index].pending() { DECODES_PER_CHUNK } else { 0 };
            vec![Share::new(index, rows)]
        };
        for share in &shares {
            let lease = &mut self.running[share.index].lease;
            if !self.pool.reserve(lease, lease.stored + share.count, &mut *self.stepper)? {
                let newest = self.remove(self.running.len() - 1);
                self.is_full = !self.running.is_empty();
                return Ok(Some(newest));
            }
        }
        self.pool.park_ahead(&mut *self.stepper)?;
        if !is_decode {
            self.payoff.restart();
            let (took, rows) = (self.step(&mut shares)?, shares[0].count);
            self.finish(&shares)?;
            // A few rows take nearly as long as many, and would say little of the pace.
            if self.times_guesses && rows >= self.limits.prefill_rows / 8 {
                self.prefill_row_time = Some(took / rows as u32);
            }
            return Ok(None);
        }
        for (index, shares) in shares.chunks_mut(self.limits.decode_rows).enumerate() {
            if index > 0 {
                self.payoff.restart();
            }
            self.decode(shares)?;
        }
        Ok(None)
    }

    /// How long the next [`Self::run`] would take at most, at the pace of the last step.
    pub fn expected_time(&self) -> Duration {
        let rows = |sequence: &Sequence| sequence.pending().max(self.limits.decode_rows).min(self.limits.long_rows);
        let new = self.running.iter().filter(|sequence| !sequence.is_recalled);
        let recalling = new.filter_map(|sequence| Some(self.archive.as_ref()?.expected_time(sequence.pending())));
        self.row_time * self.running.iter().map(rows).sum::<usize>() as u32
            + recalling.sum::<Duration>()
            + self.expected_seeing_time()
    }

    /// A chunk that reaches neither a mark nor the prompt's end ends with a page, so that others can share all of it. While
    /// other replies are under way or about to begin, it is no longer than they can wait.
    fn chunk_rows(&self, index: usize) -> usize {
        let sequence = &self.running[index];
        let to_marks = sequence.marks.iter().map(|mark| mark.saturating_sub(sequence.lease.stored));
        let left = to_marks.filter(|&rows| rows > 0).fold(sequence.pending(), usize::min);
        let Limits { prefill_rows, long_rows, page_tokens, .. } = self.limits;
        let waits = |(other, sequence): (usize, &Sequence)| other != index && sequence.pending() <= prefill_rows;
        let bearable = match self.prefill_row_time {
            _ if !self.running.iter().enumerate().any(waits) => long_rows,
            Some(each) => (LONGEST_PAUSE.div_duration_f64(each) as usize).max(prefill_rows.div_ceil(4)),
            None => prefill_rows,
        };
        let most = self.limits.chunk_rows(left.min(bearable));
        let excess = (sequence.lease.stored + most) % page_tokens;
        if left <= most { left } else { most - if excess < most { excess } else { 0 } }
    }

    pub fn take_running(&mut self) -> Vec<Sequence> {
        std::mem::take(&mut self.running)
    }
}
