//! Times whole rounds of guessing and checking, in turns with plain steps.

use std::time::{Duration, Instant};

use anyhow::Result;
use engine::{Row, Stepper, Wanted};
use rand::Rng;
use serde::Serialize;
use text::Guide;

use super::Bench;

/// The share of the guesses that count as right. It decides only how many rows the next round takes in again.
const ACCEPTANCE: f64 = 0.8;
/// The first rounds bring in the drafter's weights.
const WARM_UP: usize = 2;

#[derive(Clone, Copy, Serialize)]
pub struct Rounds {
    pub draft_tokens: usize,
    /// A step that checks so many guesses and the drafting of as many more, over a step of one row.
    pub round_cost: f64,
    /// The drafting's part of that.
    pub drafting_cost: f64,
}

impl Bench {
    /// Goes on from position `first` for up to `most` rounds. Gives nothing if the context has no room for them.
    pub(super) fn rounds(&mut self, draft_tokens: usize, mut first: usize, most: usize) -> Result<Option<Rounds>> {
        let [mut plain, mut checking, mut drafting] = [Duration::ZERO; 3];
        for round in 0..WARM_UP + most {
            if first + 2 * (1 + draft_tokens) >= self.engine.limits().context {
                break;
            }
            let start = Instant::now();
            self.step([(0, first)].into_iter(), |_| true)?;
            let stepped = start.elapsed();
            let mut rows = self.step((first + 1..).take(1 + draft_tokens).map(|position| (0, position)), |_| true)?;
            let checked = start.elapsed();
            rows.truncate(1 + (0..draft_tokens).take_while(|_| self.random.random_bool(ACCEPTANCE)).count());
            first += 1 + rows.len();
            self.draft(rows, draft_tokens)?;
            if round >= WARM_UP {
                (plain, checking) = (plain + stepped, checking + checked - stepped);
                drafting += start.elapsed() - checked;
            }
        }
        let [round_cost, drafting_cost] = [checking + drafting, drafting].map(|time| time.div_duration_f64(plain));
        Ok((!plain.is_zero()).then_some(Rounds { draft_tokens, round_cost, drafting_cost }))
    }

    /// Has any drafter guess after the rows that were kept.
    fn draft(&mut self, mut rows: Vec<Row>, depth: usize) -> Result<()> {
        let Some(drafter) = self.engine.guessing().drafter else { return Ok(()) };
        let last = rows[rows.len() - 1];
        if !drafter.reads_state {
            rows = vec![last, Row { position: last.position + 1, ..last }];
        }
        let end = rows.len() - 1;
        rows[..end].iter_mut().for_each(|row| row.wants_logits = false);
        let wanted = Wanted { guides: &[Guide::likeliest()], depth, goes_on: &|_| true };
        Ok(self.engine.draft(&rows, &[&self.pages[0]], wanted).map(drop)?)
    }
}
