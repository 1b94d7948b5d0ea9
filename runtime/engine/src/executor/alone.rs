//! Steps one sequence that has the whole cache to itself, for tools that measure a model.

use images::Picture;
use text::Guide;

use super::Engine;
use crate::{Row, Shown, StepError, Stepper, Wanted};

impl Engine {
    /// Runs a step over tokens from position `first`.
    pub fn feed(&mut self, first: usize, tokens: &[u32]) -> Result<(), StepError> {
        self.step_alone(first, tokens, false).map(drop)
    }

    /// Does as [`Self::feed`], and gives the logits after each token.
    pub fn logits_of(&mut self, first: usize, tokens: &[u32]) -> Result<Vec<Vec<f32>>, StepError> {
        self.step_alone(first, tokens, true)
    }

    /// Gives the sequence these images from now on, each from its position.
    pub fn show_alone(&mut self, pictures: &[(usize, Picture)]) -> Result<(), StepError> {
        let shown = |(start, picture): &(usize, Picture)| {
            self.see(picture).map(|seen| Shown { start: *start, grid: seen.grid, seen: Some(seen.into()) })
        };
        let scene = pictures.iter().map(shown).collect::<Result<_, _>>()?;
        self.show(vec![scene]);
        Ok(())
    }

    /// The logits after each token, in steps of about so many. An image whose tokens see each other has a step to itself.
    pub fn logits_in_steps(&mut self, tokens: &[u32], rows: usize) -> Result<Vec<Vec<f32>>, StepError> {
        let is_mutual = self.optics().is_some_and(|optics| optics.is_mutual);
        let whole = Vec::from_iter(self.scenes.0.iter().take(1).flatten().filter(|_| is_mutual).map(Shown::positions));
        let mut logits = Vec::new();
        while logits.len() < tokens.len() {
            let first = logits.len();
            let end = match whole.iter().find(|image| image.start >= first) {
                Some(image) if image.start == first => image.end,
                next => next.map_or(usize::MAX, |image| image.start).min(first + rows),
            };
            logits.extend(self.logits_of(first, &tokens[first..end.min(tokens.len())])?);
        }
        Ok(logits)
    }

    /// Runs a step over 1 to 7 tokens from position `first`, and gives the drafter's logits at each. One more token follows them.
    pub fn draft_logits_of(&mut self, first: usize, tokens: &[u32]) -> Result<Vec<Vec<f32>>, StepError> {
        let pages: Vec<u32> = (0..self.limits().pages as u32).collect();
        let row = |(&token, position)| Row { token, position, sequence: 0, wants_logits: true };
        self.feed(first, &tokens[..tokens.len() - 1])?;
        let is_model = self.loaded.program.drafting.as_ref().is_some_and(|drafting| !drafting.reads_state);
        if is_model {
            self.draft(&[Row { wants_logits: false, ..row((&tokens[0], first as u32)) }], &[&pages], Wanted::NOTHING)?;
        }
        let rows: Vec<Row> = tokens[1..].iter().zip(first as u32 + u32::from(is_model)..).map(row).collect();
        let guides = &vec![Guide::likeliest(); rows.len()];
        self.draft(&rows, &[&pages], Wanted { guides, depth: 1, ..Wanted::NOTHING })?;
        self.draft_logits(rows.len())
    }

    fn step_alone(&mut self, first: usize, tokens: &[u32], wants_logits: bool) -> Result<Vec<Vec<f32>>, StepError> {
        let pages: Vec<u32> = (0..self.limits().pages as u32).collect();
        let row = |(&token, position)| Row { token, position, sequence: 0, wants_logits };
        let (rows, mut logits): (Vec<Row>, _) = (tokens.iter().zip(first as u32..).map(row).collect(), vec![]);
        self.step(&rows, &[&pages], &mut |_, row| logits.push(row.to_vec()))?;
        Ok(logits)
    }
}
