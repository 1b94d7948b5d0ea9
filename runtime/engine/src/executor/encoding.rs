//! Runs a program's encoder: on texts that share a step, or on an image, in memory that it borrows.

use std::ops::Range;
use std::time::Instant;

use artifact::{BufferId, Duty, Encoding, Slice};
use images::{Optics, Picture};
use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::task::{Pooling, Task};

use super::{Engine, Exchange, Part, walk};
use crate::gpu::{Fill, Place};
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
        let used = |cache: &Slice| {
            cache.part(0, cache.len_bytes / (duty.rows / PAGE_TOKENS) as u64 * rows.len().div_ceil(PAGE_TOKENS) as u64)
        };
        let lent_pages = Vec::from_iter(encoding.caches.iter().map(used).filter(|&pages| is_lent(encoding, pages)));
        let borrowed =
            borrowed(encoding, fill, tables.iter().map(|&(_, table)| table).chain(lent_pages.iter().copied()));
        let (loan, changing) = (encoding.loan, encoding.changing.clone());
        let mut run = || {
            let (read, start) = (|slice: &Slice| self.read(slice.buffer, self.loaded.locate(*slice)), Instant::now());
            let saved: Vec<Vec<u8>> = changing.iter().map(read).collect::<Result<_, _>>()?;
            for &pages in &lent_pages {
                self.gpus.clear(self.place_of(pages.buffer, self.loaded.locate(pages)))?;
            }
            for &(wave, table) in &tables {
                let words = table::of_wave(rows, wave * duty.wave_rows, &duty);
                self.write(table.buffer, table.offset as usize, &table::to_bytes(&words))?;
            }
            let outcome = self.run_exchanging(Part::Encoder, [fill; 2], exchange);
            let ran = start.elapsed();
            let returned =
                loan.map_or(Ok(()), |loan| self.give_back(loan.buffer, &borrowed, changing.iter().zip(saved)));
            tracing::debug!(
                "encoded {} rows in {ran:?}, and gave memory back in {:?}",
                rows.len(),
                start.elapsed() - ran
            );
            outcome.and(returned)
        };
        run().map_err(StepError::Fault)
    }

    /// Loads these ranges of a GPU's weights from the file again, and then what had changed among them.
    fn give_back<'a>(
        &mut self,
        buffer: BufferId,
        ranges: &[Range<usize>],
        mut changed: impl Iterator<Item = (&'a Slice, Vec<u8>)>,
    ) -> Result<(), String> {
        let places = Vec::from_iter(ranges.iter().map(|range| self.place_of(buffer, range.clone())));
        let Self { gpus, loaded, pool, .. } = self;
        let section = loaded.host.loaded_section(loaded.program.buffer(buffer))?;
        pool.enter(|crew| {
            places.into_iter().try_for_each(|place| {
                let bytes = &section[place.range.clone()];
                gpus.write_many(place, bytes, crew)
            })
        })?;
        changed.try_for_each(|(slice, bytes)| self.write(buffer, slice.offset as usize, &bytes))?;
        self.gpus.finish(false)?;
        self.mapped.check_reads().map_err(|error| error.to_string())
    }

    fn place_of(&self, buffer: BufferId, range: Range<usize>) -> Place {
        Place { gpu: self.gpu_of(buffer).expect("only a GPU lends"), buffer, range }
    }
}

fn is_lent(encoding: &Encoding, slice: Slice) -> bool {
    encoding.loan.is_some_and(|loan| loan.overlaps(slice))
}

/// The bytes of the loan that a step of so many rows uses: these, and what its steps name beside the pages.
fn borrowed(encoding: &Encoding, fill: Fill, more: impl Iterator<Item = Slice>) -> Vec<Range<usize>> {
    let steps =
        walk::due(&encoding.steps, &[0], fill, encoding.duty.wave_rows, true).filter(|_| encoding.loan.is_some());
    let named = steps.flat_map(|(step, _)| step.action.slices());
    let named = named.filter(|&slice| !encoding.caches.iter().any(|cache| cache.overlaps(slice)));
    let lent = named.chain(more).filter(|&slice| is_lent(encoding, slice));
    let mut ranges = Vec::from_iter(
        lent.map(|slice| slice.offset as usize..(slice.offset + slice.len_bytes).next_multiple_of(256) as usize),
    );
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, range| {
        let touches = next.start <= range.end;
        range.end = if touches { range.end.max(next.end) } else { range.end };
        touches
    });
    ranges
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
