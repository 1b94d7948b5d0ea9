//! After a step, makes the guesses that the next will check, and keeps the drafter abreast of each sequence.
//!
//! A sequence's guesses are either repeats from its context or the drafter's, whichever promise more.

use std::ops::Range;
use std::time::Instant;

use kernels_ir::picks::MOST_CHAINS;
use text::{Guess, Guide};

use super::Batch;
use super::step::Share;
use crate::generate::payoff::Offer;
use crate::generate::scene;
use crate::{Drafter, Row, StepError, Wanted};

/// Where rows are dear, only so many guesses are checked. So they decide between the two kinds.
const COMPARED: usize = 3;

impl Batch {
    /// The step's rows are not recorded yet.
    pub(super) fn guess(&mut self, shares: &[Share]) -> Result<(), StepError> {
        let (mut repeats, offers): (Vec<Vec<Guess>>, Vec<Offer>) =
            shares.iter().map(|share| self.offer(share, shares)).unzip();
        let mut lengths = self.payoff.choose(&offers, self.limits.decode_rows, self.guessing.depth);
        let drafted = |lengths: &[usize]| {
            Vec::from_iter((0..shares.len()).filter(|&own| offers[own].is_drafted && lengths[own] > 0))
        };
        // A drafter that can pause goes on for as long as it is sure enough.
        let pauses = self.guessing.depth.is_none() && self.guessing.drafter.is_some_and(|drafter| drafter.can_pause);
        let pauses = pauses && shares.len() == 1 && drafted(&lengths).len() == 1;
        if pauses {
            lengths[0] = offers[0].odds.len();
        }
        for (share, length) in shares.iter().zip(&mut lengths).filter(|(_, length)| **length > 0) {
            let sequence = &mut self.running[share.index];
            if !self.pool.reserve(&mut sequence.lease, sequence.tokens.len() + *length, &mut *self.stepper)? {
                *length = 0;
            }
        }
        for (member, share) in shares.iter().enumerate() {
            let sequence = &mut self.running[share.index];
            repeats[member].truncate(lengths[member]);
            (sequence.draft, sequence.is_drafted) = (std::mem::take(&mut repeats[member]), false);
        }
        let is_followed = shares.iter().any(|share| self.running[share.index].is_followed);
        let (Some(drafter), members) = (self.guessing.drafter.filter(|_| is_followed), drafted(&lengths)) else {
            return Ok(());
        };
        let depth = members.iter().map(|&member| lengths[member]).min().unwrap_or(0);
        self.draft(drafter, shares, &members, (if members.len() > MOST_CHAINS { 1 } else { depth }, pauses))
    }

    /// What a member could have checked. There are guesses already if they are repeats.
    fn offer(&self, share: &Share, shares: &[Share]) -> (Vec<Guess>, Offer) {
        let sequence = &self.running[share.index];
        // Where timing decides the rows of a step and they change the rounding, a seed would no longer fix the reply.
        let is_repeatable = self.stepper.rounds_alike() || self.guessing.depth.is_some();
        let may_guess = share.is_through && share.count == 1 && (is_repeatable || !sequence.is_seeded);
        let room = if may_guess { self.limits.decode_rows - shares.len() } else { 0 };
        let most = room.min(sequence.room_for_guesses(self.limits.context));
        let mut repeats =
            sequence.repeats.as_ref().filter(|_| most > 0).map_or(Vec::new(), |own| own.draft(&sequence.tokens, most));
        let can_follow = |token| scene::is_token(token) && !sequence.ends_at(token, self.tokenizer.end_ids());
        repeats.truncate(repeats.iter().take_while(|guess| can_follow(guess.token)).count());
        let (repeated, drafted): (Vec<f32>, _) =
            (repeats.iter().map(|guess| guess.chance).collect(), self.payoff.drafter_odds(most));
        let promise = |odds: &[f32]| odds.iter().take(COMPARED).sum::<f32>();
        match self.guessing.drafter.is_some()
            && (self.guessing.depth.is_some() || promise(&drafted) > promise(&repeated))
        {
            true => (Vec::new(), Offer { odds: drafted, is_drafted: true }),
            false => (repeats, Offer { odds: repeated, is_drafted: false }),
        }
    }

    /// Has the drafter take in what it has not seen, and guess for these members.
    fn draft(
        &mut self,
        drafter: Drafter,
        shares: &[Share],
        members: &[usize],
        (depth, pauses): (usize, bool),
    ) -> Result<(), StepError> {
        let pages = self.page_lists(shares);
        let pages: Vec<&[u32]> = pages.iter().map(Vec::as_slice).collect();
        let rows = if drafter.reads_state {
            self.rows_of_step(shares, members)
        } else {
            self.catch_drafter_up(shares, members, &pages)?
        };
        if rows.is_empty() || members.is_empty() && !drafter.stores {
            return Ok(());
        }
        let guides: Vec<Guide> =
            members.iter().map(|&member| self.running[shares[member].index].sampler.guide(depth)).collect();
        let (start, goes_on) = (Instant::now(), &|draft: &[Guess]| !pauses || self.payoff.is_worth_more(draft));
        let drafts = self.stepper.draft(&rows, &pages, Wanted { guides: &guides, depth, goes_on })?;
        if let Some(draft) = drafts.first().filter(|_| self.times_guesses) {
            self.payoff.learn_drafting(start.elapsed() / draft.len() as u32);
        }
        for (&member, draft) in members.iter().zip(drafts) {
            let sequence = &mut self.running[shares[member].index];
            // It has not run its last guess.
            sequence.followed = sequence.tokens.len() + draft.len() - 1;
            (sequence.draft, sequence.is_drafted) = (draft, true);
        }
        Ok(())
    }

    /// The step's rows again, each with the token that follows it. Those of wrong guesses only keep the others in place.
    fn rows_of_step(&self, shares: &[Share], guessing: &[usize]) -> Vec<Row> {
        let mut rows = Vec::new();
        for (member, share) in shares.iter().enumerate() {
            let own = &self.running[share.index];
            let count = if member + 1 == shares.len() { share.kept } else { share.count + share.draft.len() };
            rows.extend((own.lease.stored..).take(count).map(|position| Row {
                token: own.token_at((position + 1).min(own.tokens.len() - 1)),
                position: position as u32,
                sequence: self.number(member, share),
                wants_logits: guessing.contains(&member) && position + 1 == own.lease.stored + share.kept,
            }));
        }
        rows
    }

    /// For a drafter that is a model of its own. Gives the last few rows, which it has yet to run.
    ///
    /// While it guesses nothing it may lag, so that it reads its weights once for several tokens. Recurrent state must not.
    fn catch_drafter_up(
        &mut self,
        shares: &[Share],
        guessing: &[usize],
        pages: &[&[u32]],
    ) -> Result<Vec<Row>, StepError> {
        let (most_lag, mut last) = (if self.states.is_some() { 0 } else { self.limits.decode_rows - 1 }, Vec::new());
        for (member, share) in shares.iter().enumerate() {
            let (sequence, own) = (self.number(member, share), &mut self.running[share.index]);
            let (stored, guesses) = (own.lease.stored + share.kept, guessing.contains(&member));
            // It may have lagged behind the sequence that stored a prompt's start, too.
            let mut from = own.followed.clamp(own.lease.stored.saturating_sub(most_lag), stored);
            let is_due = guesses || own.is_over() || stored - from > most_lag;
            own.followed = if is_due { stored } else { from };
            let rows = |positions: Range<usize>| {
                let row =
                    |at| Row { token: own.token_at(at), position: at as u32, sequence, wants_logits: at == stored };
                Vec::from_iter(positions.map(row).filter(|_| is_due))
            };
            // Only a row that is there for good moves recurrent state on.
            from = from.min(stored - usize::from(guesses && self.states.is_some()));
            let split = if guesses || from + 1 == stored { from.max(stored - 1) } else { stored };
            for rows in rows(from..split).chunks(self.limits.prefill_rows) {
                self.stepper.draft(rows, pages, Wanted::NOTHING)?;
            }
            last.extend(rows(split..stored + usize::from(guesses)));
        }
        Ok(last)
    }
}
