//! Steps one sequence that has the whole cache to itself, for tools that measure a model.

use super::Engine;
use crate::{Row, StepError, Stepper};

impl Engine {
    /// Runs a step over tokens from position `first`.
    pub fn feed(&mut self, first: usize, tokens: &[u32]) -> Result<(), StepError> {
        self.step_alone(first, tokens, false).map(drop)
    }

    /// Does as [`Self::feed`], and gives the logits after each token.
    pub fn logits_of(&mut self, first: usize, tokens: &[u32]) -> Result<Vec<Vec<f32>>, StepError> {
        self.step_alone(first, tokens, true)
    }

    fn step_alone(&mut self, first: usize, tokens: &[u32], wants_logits: bool) -> Result<Vec<Vec<f32>>, StepError> {
        let pages: Vec<u32> = (0..self.limits().pages as u32).collect();
        let row = |(&token, position)| Row { token, position, sequence: 0, wants_logits };
        let (rows, mut logits): (Vec<Row>, _) = (tokens.iter().zip(first as u32..).map(row).collect(), vec![]);
        self.step(&rows, &[&pages], &mut |_, row| logits.push(row.to_vec()))?;
        Ok(logits)
    }
}
