//! Looks up what a table of floats holds for each row's place in its text or its image. Only the CPU does that.

use kernels_ir::{Builder, Float, Int};

use crate::ops::Rows;
use crate::step::Spot;

/// From the f32 matrix `weights`, whose rows are whole spans, into the rows of `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub rows: Rows,
    pub table_rows: usize,
    pub width: usize,
    pub by: By,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum By {
    Position,
    Segment,
    /// The table is a square, which is stretched bilinearly from corner to corner of the image.
    Grid,
    /// A row of its first half for the column, and one of its second for the row.
    Axes,
}

impl Place {
    /// The rows of the table whose sum it is, each with its share. They may lie past the table's end.
    pub(crate) fn terms<'k>(&self, k: &'k Builder, spot: Spot<'k>) -> Vec<(Int<'k>, Float<'k>)> {
        let ([y, x], whole, side) = (spot.cell(), k.float(1.0), self.table_rows.isqrt());
        let between = |at: Int<'k>, len: Int<'k>| {
            let (stretched, steps) = (at * (side - 1), len.max(2) - 1);
            let low = stretched / steps;
            let share = (stretched - low * steps).to_float() / steps.to_float();
            [(low, whole - share), ((low + 1).min(side - 1), share)]
        };
        match self.by {
            By::Position => vec![(spot.turn(), whole)],
            By::Segment => vec![(spot.shape()[0], whole)],
            By::Axes => vec![(x, whole), (y + self.table_rows / 2, whole)],
            By::Grid => {
                let [height, width] = spot.shape();
                let across = |(row, share): (Int<'k>, Float<'k>)| {
                    between(x, width).map(|(col, more)| (row * side + col, share * more))
                };
                between(y, height).into_iter().flat_map(across).collect()
            }
        }
    }
}
