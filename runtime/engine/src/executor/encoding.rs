//! Runs a program's encoder: on texts that share a step, or on an image.

use std::time::Instant;

use artifact::Duty;
use images::{Optics, Picture};
use kernels_ir::task::{Pooling, Task};

use super::loan::Loan;
use super::{Engine, Exchange, Part};
use crate::gpu::Fill;
use crate::table::{self, Spot};
use crate::{Passage, Seen, StepError};

impl Engine {
    pub(super) fn duty(&self) -> Option<&Duty> {
        self.loaded.program.encoding.as_ref().map(|encoding| &encoding.duty)
    }

    pub(super) fn embed_passages(&mut self, passages: &[&Passage]) -> Result<Vec<Vec<f32>>, StepError> {
        let refuse = |why: String| Err(StepError::Refused(why));
        let Some((duty, pooling)) = self.duty().and_then(|duty| Some((duty.clone(), duty.task.pooling()?))) else {
            return refuse("this model writes text, and gives no embeddings".into());
        };
        let (context, mut rows, mut owners) = (self.limits.context, Vec::new(), Vec::new());
        for (owner, Passage { tokens, second }) in passages.iter().enumerate() {
            if !(1..=context).contains(&tokens.len()) || rows.len() + tokens.len() > duty.rows {
                return refuse(format!("a step takes texts of 1 to {context} tokens, and {} in all", duty.rows));
            }
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= duty.vocabulary) {
                return refuse(format!("there is no token {token}; this model's are below {}", duty.vocabulary));
            }
            for (turn, &token) in tokens.iter().enumerate() {
                let (sight, segment) = ([turn, tokens.len() - 1 - turn], second.is_some_and(|second| turn >= second));
                rows.push((token, Spot { sight, turn, cell: [0; 2], shape: [segment.into(), 0] }));
                let share = match pooling {
                    Pooling::First => f32::from(sight[0] == 0),
                    Pooling::Last => f32::from(sight[1] == 0),
                    Pooling::Mean => (tokens.len() as f32).recip(),
                };
                owners.push((owner, share));
            }
        }
        let mut results = vec![vec![0.0; duty.width]; passages.len()];
        self.encode(&rows, &mut |exchange| {
            if let Exchange::Take(row, floats) = exchange
                && let Some(&(owner, share)) = owners.get(row).filter(|(_, share)| *share > 0.0)
            {
                results[owner].iter_mut().zip(floats).for_each(|(sum, x)| *sum += share * x);
            }
        })?;
        if let Task::Rank { .. } = duty.task {
            // A second number is the score against.
            let chance = |scores: &Vec<f32>| vec![1.0 / (1.0 + (scores.get(1).unwrap_or(&0.0) - scores[0]).exp())];
            results = results.iter().map(chance).collect();
        }
        finite(results.iter().flatten()).map(|()| results)
    }

    pub(super) fn see_picture(&mut self, picture: &Picture) -> Result<Seen, StepError> {
        let Some((optics, width)) = self.duty().and_then(|duty| Some((duty.task.optics()?.clone(), duty.width))) else {
            return Err(StepError::Refused("this model has no encoder for images; compile it with --mmproj".into()));
        };
        let (grid @ [across, down], tokens) = (picture.grid(&optics), picture.tokens(&optics));
        if !(1..=optics.tokens).contains(&tokens) || grid.map(|count| count * optics.side()) != picture.size() {
            return Err(StepError::Refused(format!(
                "an image of {:?} pixels was not sized for this model",
                picture.size()
            )));
        }
        // The patches of a token lie together.
        let (count, merge) = (tokens * optics.group(), optics.merge);
        let spot = |row: usize| {
            let (token, inner) = (row / optics.group(), row % optics.group());
            let cell = [token / across * merge + inner / merge, token % across * merge + inner % merge];
            (0, Spot { sight: [row, count - 1 - row], turn: 0, cell, shape: [down * merge, across * merge] })
        };
        let (rows, mut floats) = (Vec::from_iter((0..count).map(spot)), Vec::with_capacity(tokens * width));
        self.encode(&rows, &mut |exchange| match exchange {
            Exchange::Give(row, out) if row < count => write_patch(picture, &optics, rows[row].1.cell, out),
            Exchange::Take(token, row) if token < tokens => floats.extend_from_slice(row),
            _ => {}
        })?;
        finite(floats.iter()).map(|()| Seen { grid, floats })
    }

    /// Each row is a token and its spot.
    fn encode(&mut self, rows: &[(u32, Spot)], exchange: &mut dyn FnMut(Exchange<'_>)) -> Result<(), StepError> {
        if rows.is_empty() {
            return Ok(());
        }
        self.loaded.host.check_encoder(&self.loaded.program).map_err(|error| StepError::Fault(error.to_string()))?;
        let encoding = self.loaded.program.encoding.as_ref().expect("the program has an encoder");
        let (duty, fill) = (encoding.duty.clone(), Fill { rows: rows.len(), capacity: encoding.duty.rows });
        let tables =
            Vec::from_iter(encoding.tables.iter().copied().filter(|(wave, _)| wave * duty.wave_rows < rows.len()));
        let (loan, start) = (Loan::of(encoding, fill, tables.iter().map(|&(_, table)| table)), Instant::now());
        let outcome = self.borrowing(loan, |engine| {
            for &(wave, table) in &tables {
                let words = table::of_wave(rows, wave * duty.wave_rows, &duty);
                engine.write(table.buffer, table.offset as usize, &table::to_bytes(&words))?;
            }
            engine.run_exchanging(Part::Encoder, [fill; 2], exchange)
        });
        tracing::debug!("encoded {} rows in {:?}", rows.len(), start.elapsed());
        outcome.map_err(StepError::Fault)
    }
}

fn write_patch(picture: &Picture, optics: &Optics, [y, x]: [usize; 2], out: &mut [f32]) {
    let (patch, [width, _]) = (optics.patch, picture.size());
    for (line, out) in out.chunks_exact_mut(patch).enumerate() {
        let (colour, first) = (line / patch, (y * patch + line % patch) * width + x * patch);
        let (mean, factor) = (255.0 * optics.mean[colour], (255.0 * optics.deviation[colour]).recip());
        let pixels = picture.rgb()[3 * first..].as_chunks::<3>().0;
        out.iter_mut().zip(pixels).for_each(|(out, pixel)| *out = (f32::from(pixel[colour]) - mean) * factor);
    }
}

fn finite<'a>(mut numbers: impl Iterator<Item = &'a f32>) -> Result<(), StepError> {
    let problem = "its result is not finite, so its weights are damaged; download the model again";
    numbers.all(|number| number.is_finite()).then_some(()).ok_or_else(|| StepError::Refused(problem.into()))
}
