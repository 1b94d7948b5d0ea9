//! Draws a token from the whole softmax. `random` is uniform in [0, 1).

use super::scan::{BLOCK, Scan};

/// Blocks whose bounds are added up, so that a draw need not go through them all.
const SHELF: usize = 32;

fn weights_in(scan: &Scan, block: usize, temperature: f32) -> Vec<f32> {
    scan.logits[block * BLOCK..].iter().take(BLOCK).copied().map(scan.weigher(temperature)).collect()
}

/// Weighs every block, and makes one draw. That suits a seed, since rounding in the logits changes the token less often.
pub(super) fn in_order(scan: &Scan, temperature: f32, random: &mut dyn FnMut() -> f64) -> Option<u32> {
    let (block, within) = pick(&scan.block_weights(temperature), random());
    Some((block * BLOCK + pick(&weights_in(scan, block, temperature), within).0) as u32)
}

/// Reads only a few blocks. There is a token unless the scan's peaks are wrong.
///
/// A block weighs at most as much as if all its logits were its peak. A block is drawn by those bounds, and kept with
/// the chance that its true weight has of its bound. So whatever the bounds are, a token that is kept has its exact
/// probability. A block that is turned down has its bound lowered to its weight, and is never turned down again.
pub(super) fn by_rejection(scan: &Scan, temperature: f32, random: &mut dyn FnMut() -> f64) -> Option<u32> {
    let weigh = scan.weigher(temperature);
    let mut bounds: Vec<f32> = scan.peaks.iter().map(|&peak| BLOCK as f32 * weigh(peak)).collect();
    let mut shelves: Vec<f32> = bounds.chunks(SHELF).map(|bounds| bounds.iter().sum()).collect();
    // The spare rounds cover draws that rounding loses.
    (0..bounds.len() + 16).find_map(|_| {
        let (shelf, within) = pick(&shelves, random());
        let own = bounds.chunks_mut(SHELF).nth(shelf)?;
        let (place, within) = pick(own, within);
        let block = shelf * SHELF + place;
        let weights = weights_in(scan, block, temperature);
        let weight: f32 = weights.iter().sum();
        let within = within * f64::from(own[place]) / f64::from(weight);
        own[place] = weight;
        shelves[shelf] = own.iter().sum();
        (within < 1.0).then(|| (block * BLOCK + pick(&weights, within).0) as u32)
    })
}

/// The item that `draw` falls on, never one of weight 0, and how far into that item it falls.
pub(super) fn pick(weights: &[f32], draw: f64) -> (usize, f64) {
    let mut left = draw * weights.iter().copied().map(f64::from).sum::<f64>();
    let mut last = 0;
    for (index, weight) in weights.iter().copied().map(f64::from).enumerate().filter(|&(_, weight)| weight > 0.0) {
        if left < weight {
            return (index, left / weight);
        }
        (left, last) = (left - weight, index);
    }
    (last, 1.0)
}
