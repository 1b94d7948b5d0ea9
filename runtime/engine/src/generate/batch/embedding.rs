//! Packs the texts of several requests into one step of a model that embeds or ranks.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Batch;
use crate::generate::GenerateError;
use crate::generate::embedding::{Bulk, check_length};
use crate::{Passage, StepError};

impl Batch {
    /// Takes a text from each request in turn, until the step is full. Those that have a part in it leave the queue.
    pub(in crate::generate) fn gather(&self, queue: &mut VecDeque<Bulk>) -> Vec<Bulk> {
        let mut rows = 0;
        loop {
            let before = rows;
            for bulk in queue.iter_mut().filter(|bulk| !bulk.answer.is_over()) {
                let Some(passage) = bulk.passages.get(bulk.taken) else { continue };
                // A reload can leave less room than there was when the request was accepted.
                if let Err(error) = check_length(passage, self.limits.context) {
                    bulk.answer.give(Err(error));
                } else if rows == 0 || rows + passage.tokens.len() <= self.limits.prefill_rows {
                    rows += passage.tokens.len();
                    bulk.taken += 1;
                }
            }
            if rows == before {
                break;
            }
        }
        let (members, others): (VecDeque<_>, _) = queue.drain(..).partition(|bulk| bulk.taken > bulk.results.len());
        *queue = others;
        members.into()
    }

    /// At the pace of the last step.
    pub(in crate::generate) fn embedding_time(&self, members: &[Bulk]) -> Duration {
        self.row_time * rows(members).max(self.limits.prefill_rows) as u32
    }

    /// Runs what [`Self::gather`] took, and answers the requests that it completes.
    pub(in crate::generate) fn embed(&mut self, members: &mut [Bulk]) -> Result<(), StepError> {
        let passages: Vec<&Passage> = members.iter().flat_map(in_step).collect();
        if passages.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        let outcome = self.stepper.embed(&passages);
        self.row_time = start.elapsed() / rows(members) as u32;
        let mut results = match outcome {
            Ok(results) if results.len() == passages.len() => results.into_iter(),
            Ok(_) => return Err(StepError::Fault("a step did not give one result for each text".into())),
            // One request's text must not fail another's.
            Err(StepError::Refused(_)) if members.len() > 1 => {
                return members.chunks_mut(1).try_for_each(|alone| self.embed(alone));
            }
            Err(StepError::Refused(why)) => {
                members.iter().for_each(|bulk| bulk.answer.give(Err(GenerateError::Refused(why.clone()))));
                return Ok(());
            }
            Err(fault) => return Err(fault),
        };
        for bulk in members {
            bulk.results.extend(results.by_ref().take(in_step(bulk).len()));
            if bulk.taken == bulk.passages.len() {
                bulk.answer.give(Ok(std::mem::take(&mut bulk.results)));
            }
        }
        Ok(())
    }
}

fn in_step(bulk: &Bulk) -> &[Passage] {
    &bulk.passages[bulk.results.len()..bulk.taken]
}

fn rows(members: &[Bulk]) -> usize {
    members.iter().flat_map(in_step).map(|passage| passage.tokens.len()).sum()
}
