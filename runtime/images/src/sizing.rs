//! Chooses an image's size as its model's own processor does.

use crate::{Optics, Sizing};

/// The columns and rows of tokens for an image of this width and height. They never exceed the most tokens.
///
/// The arithmetic is in the processors' order, since a rounding error can change a side by a token.
pub(crate) fn grid(size: [usize; 2], optics: &Optics) -> [usize; 2] {
    let side = optics.side() as f64;
    let sides = size.map(|pixels| pixels as f64);
    let area = sides[0] * sides[1];
    let most_area = optics.tokens as f64 * side * side;
    let grid = match optics.sizing {
        Sizing::Square => [optics.tokens.isqrt() as f64; 2],
        Sizing::Nearest { least_tokens } => {
            let least_area = least_tokens.min(optics.tokens) as f64 * side * side;
            let nearest = sides.map(|pixels| (pixels / side).round_ties_even());
            let nearest_area = nearest[0] * nearest[1] * side * side;
            if nearest_area > most_area {
                sides.map(|pixels| (pixels / (area / most_area).sqrt() / side).floor())
            } else if nearest_area < least_area {
                sides.map(|pixels| (pixels * (least_area / area).sqrt() / side).ceil())
            } else {
                nearest
            }
        }
        Sizing::Filling => match sides.map(|pixels| ((most_area / area).sqrt() * pixels / side).floor()) {
            [_, 0.0] => [(sides[0] / sides[1]).floor(), 1.0],
            [0.0, _] => [1.0, (sides[1] / sides[0]).floor()],
            grid => grid,
        },
    };
    // With few tokens, rounding up can pass the most. The longer side then gives way.
    let mut grid = grid.map(|tokens| (tokens as usize).clamp(1, optics.tokens));
    let longer = usize::from(grid[1] > grid[0]);
    grid[longer] = grid[longer].min(optics.tokens / grid[1 - longer]);
    grid
}
