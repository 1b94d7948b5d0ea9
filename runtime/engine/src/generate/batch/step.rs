//! Runs one step for some of the sequences, and takes its results.
//!
//! A guess is checked with the logits of the row before it, by the sequence's own sampler. Only if that chooses the guess is
//! the next row read. So a sampler sees the same rows with guesses as without, and unless the guess was itself drawn, it
//! makes the same draws.

use std::time::{Duration, Instant};

use text::{Guess, SampleError, Sampled};

use super::Batch;
use crate::generate::GenerateError;
use crate::generate::sequence::Sequence;
use crate::{Audience, Reader, Row, StepError};

/// One sequence's part in a step.
pub(super) struct Share {
    /// Among the running sequences.
    pub index: usize,
    /// How many of its pending tokens are run.
    pub count: usize,
    /// Whether those are all.
    pub is_through: bool,
    /// These follow, if they are.
    pub draft: Vec<Guess>,
    /// Once the step has run, how many of its rows are kept.
    pub kept: usize,
    samples: Vec<Result<Sampled, SampleError>>,
}

impl Share {
    pub fn new(index: usize, count: usize) -> Self {
        Share { index, count, draft: Vec::new(), kept: 0, is_through: false, samples: Vec::new() }
    }

    fn read(&mut self, sequence: &mut Sequence, position: usize, [logits, peaks]: [&[f32]; 2], end_ids: &[u32]) {
        let next = (position + 1 < sequence.tokens.len()).then(|| sequence.token_at(position + 1));
        if let Some((scores, next)) = sequence.scores.as_mut().zip(next) {
            return scores.push(sequence.sampler.score(logits, next));
        }
        let leads_on = |(sample, guess): (&Result<Sampled, _>, &Guess)| {
            sample.as_ref().is_ok_and(|sample| sample.token == guess.token && !sequence.ends_at(guess.token, end_ids))
        };
        if self.samples.iter().zip(&self.draft).all(leads_on) {
            self.samples.push(sequence.sampler.sample_after(logits, peaks, self.draft.get(self.samples.len())));
        }
    }
}

impl Batch {
    /// Gives each member a token, and more where its guesses are right.
    pub(super) fn decode(&mut self, shares: &mut [Share]) -> Result<(), StepError> {
        // Others may have joined since the guesses were made.
        let mut room = self.limits.decode_rows - shares.len();
        for share in shares.iter_mut() {
            share.draft = std::mem::take(&mut self.running[share.index].draft);
            share.draft.truncate(room);
            room -= share.draft.len();
        }
        let took = self.step(shares)?;
        let took = if self.times_guesses { took } else { Duration::from_secs(1) };
        self.payoff.learn(shares.len(), self.limits.decode_rows - room, took);
        self.finish(shares)
    }

    /// The number that the model knows a sequence by, which is this `member` of a step.
    pub(super) fn number(&self, member: usize, share: &Share) -> usize {
        self.running[share.index].slot.unwrap_or(member)
    }

    /// The members' pages, by their numbers.
    pub(super) fn page_lists(&self, shares: &[Share]) -> Vec<Vec<u32>> {
        let mut pages = vec![Vec::new(); shares.len().max(self.limits.slots)];
        for (member, share) in shares.iter().enumerate() {
            pages[self.number(member, share)].clone_from(&self.running[share.index].lease.pages);
        }
        pages
    }

    /// Gives the model the members' images, for the step and for the drafts that follow it.
    fn show(&mut self, shares: &[Share]) {
        let Some(optics) = self.stepper.optics() else { return };
        let mut scenes = vec![Vec::new(); shares.len().max(self.limits.slots)];
        for (member, share) in shares.iter().enumerate() {
            let sequence = &mut self.running[share.index];
            sequence.scene.release(sequence.lease.stored);
            scenes[self.number(member, share)] = self.running[share.index].scene.shown(optics);
        }
        self.stepper.show(scenes);
    }

    /// `shares` are in the order of the running sequences. Returns how long the model and the samplers took.
    pub(super) fn step(&mut self, shares: &mut [Share]) -> Result<Duration, StepError> {
        let (start, mut rows, pages) = (Instant::now(), Vec::new(), self.page_lists(shares));
        for (member, share) in shares.iter().enumerate() {
            let (own, sequence) = (&self.running[share.index], self.number(member, share));
            let given = (own.lease.stored..).take(share.count).map(|position| own.token_at(position));
            let tokens = given.chain(share.draft.iter().map(|guess| guess.token));
            rows.extend(tokens.zip(own.lease.stored..).map(|(token, position)| Row {
                token,
                position: position as u32,
                sequence,
                wants_logits: position >= own.skippable(),
            }));
        }
        self.show(shares);
        let outcome = self.run_rows(shares, &rows, &pages.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let took = start.elapsed();
        self.row_time = took / rows.len() as u32;
        for share in shares {
            match &outcome {
                Err(fault @ StepError::Fault(_)) => return Err(fault.clone()),
                Err(StepError::Refused(why)) => self.running[share.index].end(Err(GenerateError::Refused(why.clone()))),
                Ok(()) => self.settle(share)?,
            }
        }
        Ok(took)
    }

    fn run_rows(&mut self, shares: &mut [Share], rows: &[Row], pages: &[&[u32]]) -> Result<(), StepError> {
        let are_quick = shares.iter().all(|share| self.running[share.index].sampler.is_quick());
        let (known, mut running) = (self.tokenizer.token_count(), self.running.iter_mut().enumerate());
        let end_ids = self.tokenizer.end_ids();
        let readers = shares.iter_mut().map(|share| {
            let (_, sequence) = running.find(|&(index, _)| index == share.index).expect("shares are in order");
            move |row: usize, logits: &[f32], peaks: &[f32]| {
                share.read(sequence, rows[row].position as usize, [&logits[..known.min(logits.len())], peaks], end_ids);
            }
        });
        let mut readers: Vec<_> = readers.collect();
        let mut readers: Vec<Reader> = readers.iter_mut().map(|reader| reader as Reader).collect();
        self.stepper.step_apart(rows, pages, Audience { readers: &mut readers, are_quick })
    }

    /// Gives a member's new tokens to its outlet.
    fn settle(&mut self, share: &mut Share) -> Result<(), StepError> {
        let sequence = &mut self.running[share.index];
        share.is_through = share.count == sequence.pending();
        if share.is_through && share.samples.is_empty() {
            return Err(StepError::Fault("a step gave no logits for a row that wanted them".into()));
        }
        sequence.computed += share.count;
        let right = share.samples.len().saturating_sub(1);
        for sample in share.samples.drain(..) {
            sequence.advance(sample, self.tokenizer.end_ids(), self.limits.context);
        }
        share.kept = share.count + right;
        if sequence.is_drafted {
            self.payoff.judge(&share.draft, right);
        }
        let is_recurrent = self.states.as_ref().is_some_and(|states| !states.are_rings());
        self.speculation.drafted += share.draft.len() as u64;
        self.speculation.accepted += right as u64;
        self.speculation.rollbacks += u64::from(is_recurrent && right < share.draft.len());
        Ok(())
    }

    /// Comes after a step. Makes the guesses for the next, and keeps the rows that led to the new tokens.
    pub(super) fn finish(&mut self, shares: &[Share]) -> Result<(), StepError> {
        if shares.iter().any(|share| share.kept == 0) {
            return Ok(());
        }
        // A page that is recorded may be shared or saved, so the drafter's part of it comes first.
        self.guess(shares)?;
        for share in shares {
            let sequence = &mut self.running[share.index];
            // The keys and values of wrong guesses lie past these, where they are overwritten before they are read.
            let kept = &sequence.tokens[sequence.lease.stored..][..share.kept];
            self.pool.record(&mut sequence.lease, kept);
            if let Some(states) = self.states.as_mut().filter(|_| !share.is_through) {
                states.pause(sequence, &mut *self.stepper)?;
            }
        }
        Ok(())
    }
}
