//! Runs a program's drafter: gives it its orders and its tables, and collects its guesses.

use artifact::{Artifact, CODE_WITH_JOURNALS, Drafting, Program, Round, Slice};
use kernels_ir::layout::padded;
use kernels_ir::picks::{AMONG, CANDIDATES, CHANCE, ORDER_WORDS, PICK_WORDS, TOKEN};
use kernels_ir::table::{MAX_GUESSES, TENTATIVE};
use text::{Guess, Guide};

use super::{Engine, Part, has_only_rings};
use crate::gpu::Fill;
use crate::{Drafter, Guessing, LoadError, Row, Settings, StepError, Wanted, table};

pub(super) fn guessing(artifact: &Artifact, program: &Program, settings: &Settings) -> Result<Guessing, LoadError> {
    let mut depth = settings.draft_tokens;
    if depth > Some(MAX_GUESSES) {
        return Err(LoadError::Setting(format!("--draft-tokens must be from 0 to {MAX_GUESSES}")));
    }
    if artifact.manifest().code_version < CODE_WITH_JOURNALS && !has_only_rings(program) && depth.replace(0) != Some(0)
    {
        tracing::warn!("this artifact cannot check guesses; `powerinfer-compile --migrate` makes one that can");
    }
    let drafter = |&Drafting { reads_state, stores, is_on_host, vocabulary, .. }: &Drafting| Drafter {
        reads_state,
        stores,
        can_pause: is_on_host,
        vocabulary,
    };
    Ok(Guessing { depth, drafter: program.drafting.as_ref().filter(|_| depth != Some(0)).map(drafter) })
}

impl Engine {
    fn drafting(&self) -> Result<&Drafting, StepError> {
        let lacking = "this artifact has no drafter; `powerinfer-compile --draft` gives it one";
        self.loaded.program.drafting.as_ref().ok_or_else(|| StepError::Refused(lacking.into()))
    }

    pub(super) fn run_drafter(
        &mut self,
        rows: &[Row],
        pages: &[&[u32]],
        Wanted { guides, depth, goes_on }: Wanted<'_>,
    ) -> Result<Vec<Vec<Guess>>, StepError> {
        let (drafting, limits) = (self.drafting()?, self.limits);
        let &Drafting { reads_state, stores, is_on_host, .. } = drafting;
        let mut words = self.table_for(rows, pages, true)?;
        let wanted: Vec<usize> = (0..rows.len()).filter(|&row| rows[row].wants_logits).collect();
        let most_rows = if depth > 0 { limits.decode_rows } else { drafting.prefill.rows };
        let most_guesses = if wanted.len() > Round::chains(rows.len()) { 1 } else { MAX_GUESSES };
        if rows.len() > most_rows
            || depth > most_guesses
            || guides.len() != wanted.len()
            || wanted.is_empty() != (depth == 0)
        {
            let (rows, wanted) = (rows.len(), wanted.len());
            return Err(StepError::Refused(format!(
                "a drafter cannot make {depth} guesses after {wanted} of {rows} rows"
            )));
        }
        if rows.len() > limits.decode_rows {
            let fills = [Fill { rows: rows.len(), capacity: drafting.prefill.rows }; 2];
            let outcome =
                self.write_table(&words, Some(limits.prefill_rows)).and_then(|()| self.run(Part::DraftPrefill, fills));
            return outcome.map(|()| Vec::new()).map_err(StepError::Fault);
        }
        // A model of its own is ahead of the other by the rows that it guesses after.
        words[TENTATIVE] = 0;
        table::hold_back(&mut words, wanted.iter().copied().filter(|_| !reads_state));
        table::want(&mut words, &wanted);
        let mut tables = vec![words];
        for guess in 1..depth {
            let ahead = |&row: &usize| Row {
                position: rows[row].position + if stores { guess as u32 } else { 0 },
                ..rows[row]
            };
            let own: Vec<Row> = wanted.iter().map(ahead).collect();
            let mut words = self.table_for(&own, pages, true)?;
            table::hold_back(&mut words, 0..own.len());
            table::want(&mut words, &Vec::from_iter(0..own.len()));
            tables.push(words);
        }
        let exchanges = drafting.guesses[..depth].to_vec();
        let mut run = || {
            self.write_tables(|wave| {
                tables.get(wave.map_or(Some(0), |wave| Some(wave).filter(|&wave| wave > 0))?).cloned()
            })?;
            for (guess, exchange) in exchanges.iter().enumerate() {
                let orders: Vec<u8> =
                    guides.iter().flat_map(|guide| order(guide, guess)).flat_map(f32::to_le_bytes).collect();
                self.write(exchange.orders.buffer, exchange.orders.offset as usize, &orders)?;
            }
            let (index, fill) = self.schedule_for(rows.len(), 1);
            let (mut drafts, mut first) = (vec![Vec::new(); wanted.len()], 0);
            loop {
                let end = if is_on_host { depth.min(first + 1) } else { depth };
                self.run(Part::Round { index, first, end }, [fill, Fill { rows: wanted.len(), ..fill }])?;
                for exchange in &exchanges[first..end] {
                    let picks = self.words(exchange.picks, wanted.len() * PICK_WORDS)?;
                    for ((draft, guide), pick) in drafts.iter_mut().zip(guides).zip(picks.chunks(PICK_WORDS)) {
                        draft.push(guess_in(pick, !guide.draws.is_empty()));
                    }
                }
                first = end;
                if end == depth || !goes_on(&drafts[0]) {
                    return Ok(drafts);
                }
            }
        };
        run().map_err(StepError::Fault)
    }

    /// The drafter's logits for so many sequences, from which it made its last guesses.
    pub fn draft_logits(&mut self, count: usize) -> Result<Vec<Vec<f32>>, StepError> {
        let &Drafting { logits, vocabulary, .. } = self.drafting()?;
        let words =
            self.words(logits, count.min(self.limits.decode_rows) * padded(vocabulary)).map_err(StepError::Fault)?;
        Ok(words
            .chunks(padded(vocabulary))
            .map(|row| row[..vocabulary].iter().copied().map(f32::from_bits).collect())
            .collect())
    }

    /// So many from the start of a slice.
    fn words(&mut self, slice: Slice, count: usize) -> Result<Vec<u32>, String> {
        let start = self.loaded.locate(slice).start;
        Ok(self
            .read(slice.buffer, start..start + 4 * count)?
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect())
    }
}

fn order(&Guide { temperature, top_k, top_p, min_p, ref draws }: &Guide, guess: usize) -> [f32; ORDER_WORDS] {
    let (top_k, draw) = (if top_k == 0 { CANDIDATES } else { top_k }, draws.get(guess).copied().unwrap_or(0.0));
    // The likeliest token must pass every filter.
    [1.0 / temperature, top_k as f32, top_p.max(1e-6), min_p.min(1.0), draw, 0.0, 0.0, 0.0]
}

fn guess_in(pick: &[u32], is_drawn: bool) -> Guess {
    let among = pick[AMONG..].as_chunks().0.iter().map(|&[token, weight]| (token, f32::from_bits(weight)));
    let among = among.filter(|&(_, weight)| is_drawn && weight > 0.0).collect();
    Guess { token: pick[TOKEN], chance: f32::from_bits(pick[CHANCE]), among }
}
