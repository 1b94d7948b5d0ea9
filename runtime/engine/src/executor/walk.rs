//! Finds the steps of a schedule's body, or of a drafter's round, that some number of rows call for.

use std::ops::Range;

use artifact::{Action, Round, Step};

use crate::gpu::Fill;

/// Each with the rows that it takes. `waves` are the schedule's, and `wave_rows` is what an [`Action::Wave`] stands for.
pub(super) fn due<'a>(
    body: &'a [Step],
    waves: &'a [usize],
    all: Fill,
    wave_rows: usize,
    wants_logits: bool,
) -> impl Iterator<Item = (&'a Step, Fill)> {
    let part = move |wave: usize, capacity: usize| Fill {
        rows: all.rows.saturating_sub(wave * capacity).min(capacity),
        capacity,
    };
    let capacity = all.capacity / waves.len();
    (0..all.rows.div_ceil(capacity)).flat_map(move |wave| {
        let (mut fill, mut is_needed) = (part(wave, capacity), true);
        let steps = &body[waves[wave]..waves.get(wave + 1).copied().unwrap_or(body.len())];
        steps.iter().filter_map(move |step| match step.action {
            Action::Wave(wave) => {
                fill = wave.map_or(all, |wave| part(wave, wave_rows));
                None
            }
            Action::ForLogits(is_for_logits) => {
                is_needed = wants_logits || !is_for_logits;
                None
            }
            // Later steps may count on the order that these bring about.
            Action::Signal(_) | Action::Wait(_) => Some((step, fill)),
            _ => (is_needed && fill.rows > 0).then_some((step, fill)),
        })
    })
}

/// Those that make these guesses, each with the rows that it takes. With none, they only store the rows.
pub(super) fn round(
    round: &Round,
    guesses: Range<usize>,
    [all, wanted]: [Fill; 2],
) -> impl Iterator<Item = (&Step, Fill)> {
    let opening = [&round.storing, &round.body].into_iter().take(if guesses.start > 0 { 0 } else { 1 + guesses.end });
    let chains = Fill { capacity: Round::chains(round.rows), ..wanted };
    let guesses = guesses.map(move |guess| (&round.guesses[guess], if guess == 0 { wanted } else { chains }));
    let lists = opening.map(move |steps| (steps, all)).chain(guesses);
    lists.flat_map(|(steps, fill)| steps.iter().map(move |step| (step, fill)))
}
