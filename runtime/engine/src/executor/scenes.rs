//! Knows where each sequence has images, and so how its rows turn, what they see, and what stands in for their tokens.

use images::Optics;

use super::Engine;
use crate::table::{self, Spot};
use crate::{Row, Shown, StepError};

#[derive(Clone, Default)]
pub(super) struct Scenes(pub Vec<Vec<Shown>>);

impl Scenes {
    fn of(&self, row: &Row) -> &[Shown] {
        self.0.get(row.sequence).map_or(&[], Vec::as_slice)
    }

    /// The image that a row is of, and its place there.
    fn image(&self, row: &Row) -> Option<(&Shown, usize)> {
        let shown = self.of(row).iter().find(|shown| shown.positions().contains(&(row.position as usize)))?;
        Some((shown, row.position as usize - shown.start))
    }

    pub fn has_image(&self, rows: &[Row]) -> bool {
        rows.iter().any(|row| self.image(row).is_some())
    }

    /// What stands in for a row's token, if it is an image's.
    pub fn floats(&self, row: &Row, width: usize) -> Option<&[f32]> {
        let (shown, index) = self.image(row)?;
        shown.seen.as_ref()?.floats.get(index * width..(index + 1) * width)
    }

    fn spot(&self, row: &Row, optics: &Optics) -> Spot {
        let position = row.position as usize;
        let mut spot = Spot { sight: [0; 2], turn: position, cell: [0; 2], shape: [0; 2] };
        for shown in self.of(row).iter().take_while(|shown| shown.start <= position) {
            let ([across, down], index, count) = (shown.grid, position - shown.start, shown.positions().len());
            if index < count && optics.is_mutual {
                spot.sight[1] = count - 1 - index;
            }
            match (optics.has_axes, index < count) {
                (false, _) => {}
                (true, true) => (spot.turn, spot.cell) = (spot.turn - index, [index / across, index % across]),
                (true, false) => spot.turn -= count - across.max(down),
            }
        }
        spot
    }

    fn are_sound(&self, optics: &Optics) -> bool {
        let is_sized =
            |shown: &Shown| shown.grid.iter().all(|count| (1..=optics.tokens).contains(count)) && shown.start < 1 << 32;
        let is_in_order = |scene: &[Shown]| scene.is_sorted_by(|a, b| a.positions().end <= b.start);
        self.0.iter().all(|scene| scene.iter().all(is_sized) && is_in_order(scene))
    }
}

impl Engine {
    /// Checks a step's rows, and gives its table. A drafter's rows need nothing of their images.
    pub(super) fn table_for(&self, rows: &[Row], pages: &[&[u32]], is_draft: bool) -> Result<Vec<u32>, StepError> {
        let refuse = |why: &str| Err(StepError::Refused(why.into()));
        if self.loaded.program.schedules.is_empty() {
            return refuse("this model embeds or ranks texts, and writes none; serve it with `powerinfer up`");
        }
        let Some((optics, width)) = self.duty().and_then(|duty| Some((duty.task.optics()?, duty.width))) else {
            return table::encode(rows, pages, &self.limits, &[]).map_err(StepError::Refused);
        };
        if !self.scenes.are_sound(optics) {
            return refuse("a sequence's images overlap, or were not sized for this model");
        }
        let mut spots: Vec<Spot> = rows.iter().map(|row| self.scenes.spot(row, optics)).collect();
        if is_draft || !self.scenes.has_image(rows) {
            spots.iter_mut().for_each(|spot| spot.sight = [0; 2]);
            return table::encode(rows, pages, &self.limits, &spots).map_err(StepError::Refused);
        }
        let is_cut = |wave: &[Spot]| wave.iter().enumerate().any(|(index, spot)| index + spot.sight[1] >= wave.len());
        let is_unseen = |row: &Row| self.scenes.image(row).is_some() && self.scenes.floats(row, width).is_none();
        if spots.chunks(self.limits.prefill_rows).any(is_cut) {
            return refuse("this model must take all of an image's tokens in one short chunk");
        } else if rows.iter().any(|row| row.sequence != rows[0].sequence || is_unseen(row)) {
            return refuse("a step with an image takes one sequence, and what the encoder made of that image");
        }
        // Any other table of tokens is read at its padding.
        let blanked = |row: &Row| Row { token: if self.scenes.image(row).is_some() { 0 } else { row.token }, ..*row };
        table::encode(&Vec::from_iter(rows.iter().map(blanked)), pages, &self.limits, &spots)
            .map_err(StepError::Refused)
    }
}
