//! Guesses a layer's experts with a profile's small MLP.

use kernels_ir::Kernel;
use kernels_ir::layout::padded;

use super::activation::Activation;
use super::{LIGHT_ROWS, each_row, routine, scale};
use crate::gpu::experts::Predict;

impl Predict {
    /// Rearranges `weights` for the CPU: each layer's biases, and then a row for each of its inputs, all padded.
    pub fn by_inputs(&self, weights: &[f32]) -> Vec<f32> {
        let (first, second) = weights.split_at(self.hidden * (self.width + 1));
        let pad = |mut row: Vec<f32>| {
            row.resize(padded(row.len()), 0.0);
            row
        };
        let column = |col: usize| (0..self.hidden).map(|unit| first[unit * self.width + col]).collect();
        let (rows, biases) = second.split_at(self.hidden * self.experts);
        let first = [first[self.hidden * self.width..].to_vec()].into_iter().chain((0..self.width).map(column));
        first.chain([biases].into_iter().chain(rows.chunks(self.experts)).map(<[f32]>::to_vec)).flat_map(pad).collect()
    }
}

pub(super) fn predict(op: &Predict) -> Kernel {
    let (hidden, experts) = (padded(op.hidden), padded(op.experts));
    let k = routine("predict", [1, 1], op.rows, LIGHT_ROWS);
    let (second, units) = ((op.width + 1) * hidden, k.shared(4 * hidden));
    let weights = k.buffer("weights", 4 * (second + (op.hidden + 1) * experts));
    each_row(&k, op.rows, |row| {
        let input = Activation::new(&k, "in", op.rows, op.width).float_row(row);
        scale(&k, [units, weights], hidden, 1.0, false);
        k.repeat(0, op.width, 1, |col| {
            scale(&k, [units, weights.at((col + 1) * hidden)], hidden, input.at(col).float(), true)
        });
        let (scores, weights) =
            (k.buffer("scores", 4 * op.rows.capacity * experts).at(row * experts), weights.at(second));
        scale(&k, [scores, weights], experts, 1.0, false);
        k.repeat(0, op.hidden, 1, |unit| {
            scale(&k, [scores, weights.at((unit + 1) * experts)], experts, units.at(unit).float().max(0.0), true);
        });
    });
    k.finish()
}
