//! Keeps each sequence's recurrent state in step with its pages.
//!
//! State cannot be rewound by more than a step's guesses. A sequence can skip tokens only up to a point where a checkpoint was taken, or where a free
//! slot still stands. So a prompt is read with pauses, called marks, where later prompts are likely to part from it. The
//! end of a reply is saved only when its slot is wanted for something else, and decoding copies nothing to the host.
//!
//! The rings of windows are the exception. They have a chunk to spare, so they can go back that far.

use std::convert::Infallible;
use std::sync::Arc;

use super::checkpoints::Checkpoints;
use super::pages::{PagePool, common_prefix};
use super::sequence::Sequence;
use crate::{Limits, StepError, Stepper};

/// A template's opening of the assistant's turn is no longer than this.
const OPENING_TOKENS: usize = 32;
/// A question about a document, with the opening of its answer, is seldom longer than this.
const QUESTION_TOKENS: usize = 96;
/// After so many short chunks' tokens, a checkpoint is due.
const CHUNKS_PER_CHECKPOINT: usize = 8;

#[derive(Default)]
struct Slot {
    is_held: bool,
    /// What the state of a free slot sums up.
    tokens: Vec<u32>,
    /// The fewest of those that it can go on from.
    earliest: usize,
    released_at: u64,
}

impl Slot {
    fn held(earliest: usize) -> Self {
        Slot { is_held: true, earliest, ..Slot::default() }
    }
}

pub(super) struct States {
    limits: Limits,
    are_rings: bool,
    end_ids: Vec<u32>,
    slots: Vec<Slot>,
    checkpoints: Checkpoints,
    clock: u64,
}

impl States {
    pub fn new(limits: Limits, are_rings: bool, end_ids: &[u32], checkpoints: Checkpoints) -> Self {
        States {
            limits,
            are_rings,
            end_ids: end_ids.to_vec(),
            slots: (0..limits.slots).map(|_| Slot::default()).collect(),
            checkpoints,
            clock: 0,
        }
    }

    pub fn checkpoints(&self) -> usize {
        self.checkpoints.count()
    }

    pub fn are_rings(&self) -> bool {
        self.are_rings
    }

    /// The lengths of the starts of `tokens` whose state is at hand, in order.
    pub fn points(&self, tokens: &[u32]) -> Vec<usize> {
        let standing =
            self.free_slots().filter(|(_, slot)| !slot.tokens.is_empty() && tokens.starts_with(&slot.tokens));
        let mut points: Vec<usize> = standing.map(|(_, slot)| slot.tokens.len()).collect();
        points.extend(self.checkpoints.points(tokens));
        points.sort_unstable();
        points.dedup();
        points
    }

    pub fn state_after(&self, tokens: &[u32], stepper: &mut dyn Stepper) -> Result<Option<Arc<Vec<u8>>>, StepError> {
        match (self.checkpoints.peek(tokens), self.free_slots().find(|(_, slot)| slot.tokens == tokens)) {
            (None, Some((index, _))) => Ok(Some(Arc::new(stepper.save_state(index)?))),
            (state, _) => Ok(state),
        }
    }

    /// Takes a checkpoint that comes from elsewhere.
    pub fn adopt(&mut self, tokens: &[u32], state: Vec<u8>) {
        if self.checkpoints.capacity() > 0 && self.checkpoints.fetch(tokens).is_none() {
            let Ok(()) = self.checkpoints.insert(tokens, || Ok::<_, Infallible>(state));
        }
    }

    /// Makes a checkpoint of each free slot, the latest last.
    pub fn save_all(&mut self, stepper: &mut dyn Stepper) -> Result<(), StepError> {
        (0..self.free_count()).try_for_each(|_| self.take_slot(stepper).map(drop))
    }

    pub fn into_checkpoints(self) -> Checkpoints {
        self.checkpoints
    }

    /// Moves a sequence to the furthest point that has both pages and state. One that has no slot gets one.
    pub fn catch_up(
        &mut self,
        sequence: &mut Sequence,
        pool: &mut PagePool,
        stepper: &mut dyn Stepper,
    ) -> Result<(), StepError> {
        let is_new = sequence.slot.is_none();
        let paged = &sequence.tokens[..pool.reach(&sequence.tokens[..sequence.skippable()])];
        let usable = |(index, slot): (usize, &Slot)| {
            let shared = common_prefix(paged, &slot.tokens);
            // Only rings go back, and they must not stop inside an image that may be mutual.
            let cut = sequence.scene.cut_by(shared).filter(|_| shared < slot.tokens.len());
            let shared = cut.map_or(shared, |image| image.start);
            // Going back must keep more than it drops.
            (shared >= slot.earliest.max(slot.tokens.len().div_ceil(2))).then_some((shared, index))
        };
        let standing = self.free_slots().filter_map(usable).max();
        let point = self.checkpoints.reach(paged).max(standing.map_or(0, |(length, _)| length));
        if point > sequence.lease.stored && pool.resume(&mut sequence.lease, &paged[..point], stepper)? {
            match (standing, self.checkpoints.fetch(&paged[..point])) {
                (Some((length, index)), _) if length == point => {
                    let Slot { tokens, earliest, .. } = std::mem::take(&mut self.slots[index]);
                    if tokens.len() > point + OPENING_TOKENS {
                        self.save(index, &tokens, stepper)?;
                    }
                    self.slots[index] = Slot::held(earliest);
                    if let Some(own) = sequence.slot.replace(index) {
                        self.clear(own);
                    }
                }
                (_, state) => {
                    let slot = sequence.slot.map_or_else(|| self.take_slot(stepper), Ok)?;
                    (sequence.slot, self.slots[slot].earliest) = (Some(slot), point);
                    stepper.restore_state(slot, &state.expect("the point is a slot's or a checkpoint's"))?;
                }
            }
        } else if is_new {
            sequence.slot = Some(self.take_slot(stepper)?);
        }
        if is_new {
            sequence.marks = self.marks(sequence, paged.len());
        }
        Ok(())
    }

    /// One mark lies before the opening of the reply, which templates write differently once the turn is past. Another
    /// lies where the prompt parts from the cached ones, if that is worth a step. Two more serve the first prompt that
    /// will part from this one: after a system prompt, and before what may be a question about a long document. One
    /// that falls inside an image moves to its end.
    fn marks(&self, sequence: &Sequence, parting: usize) -> Vec<usize> {
        let prompt = &sequence.tokens[..sequence.prompt_tokens];
        let mut tail = prompt.len().saturating_sub(OPENING_TOKENS)..prompt.len() - 1;
        let last_end = tail.rfind(|&at| self.end_ids.contains(&prompt[at]));
        let opening = last_end.map_or(prompt.len().saturating_sub(self.limits.decode_rows), |at| at + 1);
        let least = self.limits.page_tokens.max(self.limits.prefill_rows / 4);
        let parting = Some(parting).filter(|&at| at >= sequence.lease.stored + least && at < opening);
        let first_end = prompt.iter().position(|token| self.end_ids.contains(token)).map(|at| at + 1);
        let system = first_end.filter(|&at| at >= sequence.lease.stored + self.limits.page_tokens && at < opening);
        let question = opening.saturating_sub(QUESTION_TOKENS);
        // In a later turn, the message before it is the assistant's.
        let is_first_turn = prompt[..question].iter().filter(|token| self.end_ids.contains(token)).count() <= 1;
        let read = sequence.lease.stored.max(system.unwrap_or(0)).max(parting.unwrap_or(0));
        let question = Some(question).filter(|&at| is_first_turn && at >= read + least.max(QUESTION_TOKENS));
        [system, parting, question, Some(opening)]
            .into_iter()
            .flatten()
            .map(|at| sequence.scene.cut_by(at).map_or(at, |image| image.end))
            .filter(|&at| self.is_worth_saving(&prompt[..at]))
            .collect()
    }

    /// Whether an earlier sequence is about to read what `follower` would. It is then made to leave a checkpoint.
    pub fn defers(&self, follower: &Sequence, earlier: &mut [Sequence]) -> bool {
        let least = self.limits.page_tokens;
        let is_ahead = |leader: &&mut Sequence| !leader.is_decoding() && leader.lease.stored >= follower.lease.stored;
        self.checkpoints.capacity() > 0
            && earlier.iter_mut().filter(is_ahead).any(|leader| {
                let shared = common_prefix(&leader.tokens, &follower.tokens);
                let shared = shared.min(leader.tokens.len() - 1).min(follower.skippable());
                let waits = shared > leader.lease.stored && shared >= follower.lease.stored + least;
                let serves = |&mark: &usize| mark > leader.lease.stored && mark <= shared && shared < mark + least;
                if waits && !leader.marks.iter().any(serves) {
                    leader.marks.push(shared);
                }
                waits
            })
    }

    /// Called between two chunks of a prompt. Checkpoints get denser towards its end, where changes are likelier.
    pub fn pause(&mut self, sequence: &Sequence, stepper: &mut dyn Stepper) -> Result<(), StepError> {
        let (read, chunk) = (&sequence.tokens[..sequence.lease.stored], self.limits.prefill_rows);
        let spacing = sequence.pending().clamp(chunk, CHUNKS_PER_CHECKPOINT * chunk);
        let is_due = sequence.marks.contains(&read.len()) || read.len() - self.checkpoints.reach(read) >= spacing;
        match sequence.slot {
            Some(slot) if is_due => self.save(slot, read, stepper),
            _ => Ok(()),
        }
    }

    /// Must come before the release of the sequence's pages.
    pub fn release(&mut self, sequence: &mut Sequence) {
        if let Some(slot) = sequence.slot.take() {
            self.clock += 1;
            let tokens = sequence.tokens[..sequence.lease.stored].to_vec();
            // Wrong guesses may lie past the tokens.
            let spare = if self.are_rings { self.limits.prefill_rows - self.limits.decode_rows } else { 0 };
            let earliest = self.slots[slot].earliest.max(tokens.len().saturating_sub(spare));
            self.slots[slot] = Slot { is_held: false, tokens, earliest, released_at: self.clock };
        }
    }

    /// Takes the slot that has been free for longest, and saves what stands there.
    fn take_slot(&mut self, stepper: &mut dyn Stepper) -> Result<usize, StepError> {
        let oldest = self.free_slots().min_by_key(|(_, slot)| slot.released_at);
        let (index, _) = oldest.expect("no more sequences run than there are slots");
        let tokens = std::mem::take(&mut self.slots[index].tokens);
        self.save(index, &tokens, stepper)?;
        self.slots[index] = Slot::held(0);
        Ok(index)
    }

    /// Frees a slot whose state is of no use.
    fn clear(&mut self, index: usize) {
        self.slots[index] = Slot::default();
    }

    fn free_count(&self) -> usize {
        self.free_slots().count()
    }

    fn free_slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(|(_, slot)| !slot.is_held)
    }

    fn save(&mut self, slot: usize, tokens: &[u32], stepper: &mut dyn Stepper) -> Result<(), StepError> {
        if self.is_worth_saving(tokens) { self.checkpoints.insert(tokens, || stepper.save_state(slot)) } else { Ok(()) }
    }

    /// What one short step can redo is not worth a copy.
    fn is_worth_saving(&self, tokens: &[u32]) -> bool {
        self.checkpoints.capacity() > 0 && tokens.len() - self.checkpoints.reach(tokens) > self.limits.decode_rows
    }
}
