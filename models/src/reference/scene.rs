//! What the reference is told of its rows, beyond their tokens.

use std::collections::BTreeMap;

use super::rows::{Activations, add_scaled};
use crate::Model;
use crate::graph::{Place, Placing};

#[derive(Default)]
pub struct Scene {
    /// For each row, unless all are plain text.
    pub spots: Vec<Spot>,
    /// By their rows: an image's patches, or what takes the place of tokens.
    pub given: BTreeMap<usize, Vec<f32>>,
}

#[derive(Clone, Copy)]
pub struct Spot {
    /// What it turns by, along each axis.
    pub turns: [usize; 3],
    /// The last position of its image, or else its own.
    pub image_end: usize,
    /// The rows and the columns of patches in its image.
    pub grid: [usize; 2],
    pub segment: usize,
}

impl Spot {
    pub fn at(position: usize) -> Self {
        Self { turns: [position; 3], image_end: position, grid: [1; 2], segment: 0 }
    }
}

impl Scene {
    pub fn spot(&self, position: usize) -> Spot {
        self.spots.get(position).copied().unwrap_or(Spot::at(position))
    }

    pub fn place(&self, model: &Model, &Place { table, by }: &Place) -> Activations {
        let (rows, cols) = (model.graph.tensor(table).rows, model.graph.tensor(table).cols);
        let row = |&Spot { turns: [position, y, x], grid, segment, .. }: &Spot| {
            let side = rows.isqrt();
            let between = |at: usize, len: usize| {
                let exact = (at * (side - 1)) as f64 / (len - 1).max(1) as f64;
                [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
            };
            let terms: Vec<(usize, f64)> = match by {
                Placing::Position => vec![(position, 1.0)],
                Placing::Segment => vec![(segment.min(rows - 1), 1.0)],
                Placing::Axes => vec![(x, 1.0), (rows / 2 + y, 1.0)],
                Placing::Grid => {
                    let across = |(row, share): (usize, f64)| {
                        between(x, grid[1]).map(|(col, more)| (row * side + col, share * more))
                    };
                    between(y, grid[0]).into_iter().flat_map(across).collect()
                }
            };
            let mut sum = vec![0.0; cols];
            for (row, share) in terms {
                add_scaled(&mut sum, share as f32, &model.read_float_rows(table, row..row + 1));
            }
            sum
        };
        self.spots.iter().map(row).collect()
    }
}
