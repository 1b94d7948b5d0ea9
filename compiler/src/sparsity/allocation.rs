//! Divides what is skipped among the blocks and their two inputs, so that the last byte saved costs the same KL in each.
//!
//! The KL from an input is taken to be its *sensitivity* times the squares that are skipped. The last value skipped then
//! costs the sensitivity times the square of the threshold. So the thresholds keep fixed ratios, and one factor sets all.

use std::collections::BTreeMap;

use super::{Input, Thresholds};
use crate::CompileError;

/// Where the bands of blocks end whose sensitivities are measured, in sixteenths. The first blocks differ the most.
const BAND_ENDS: [usize; 5] = [1, 4, 8, 12, 16];
/// Past this share of an input, a block no longer resembles itself, and its sensitivity says little.
const MOST_OF_ONE: f64 = 0.85;

/// What is known of one input of one block.
pub(super) struct Magnitudes {
    /// A sample, in ascending order. It is not empty.
    pub sorted: Vec<f32>,
    /// Those of the weights that it meets.
    pub bytes: f64,
}

/// Each input, with its threshold at a factor of 1.
pub(super) struct Allocation(BTreeMap<(usize, Input), (Magnitudes, f64)>);

impl Input {
    /// The share that is skipped to measure a band: enough for its KL to stand out from that of rounding. A product of
    /// two factors is near zero far more often than either.
    fn probed_share(self) -> f64 {
        match self {
            Self::Channels => 0.45,
            Self::Neurons => 0.65,
        }
    }
}

impl Magnitudes {
    fn quantile(&self, share: f64) -> f32 {
        self.sorted[(share * self.sorted.len() as f64) as usize]
    }

    fn below(&self, threshold: f32) -> &[f32] {
        &self.sorted[..self.sorted.partition_point(|&magnitude| magnitude < threshold)]
    }

    /// The mean, over all values, of the squares that a threshold skips.
    fn skipped_squares(&self, threshold: f32) -> f64 {
        self.below(threshold).iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / self.sorted.len() as f64
    }
}

impl Allocation {
    /// `kl` runs the model with some thresholds, and 0 for the others.
    pub fn measure(
        inputs: BTreeMap<(usize, Input), Magnitudes>,
        mut kl: impl FnMut(&Thresholds) -> Result<f64, CompileError>,
    ) -> Result<Self, CompileError> {
        let mut inputs: BTreeMap<_, _> = inputs.into_iter().map(|(key, own)| (key, (own, 0.0))).collect();
        let rounding = kl(&Thresholds::new())?;
        for input in [Input::Channels, Input::Neurons] {
            let keys: Vec<_> = inputs.keys().copied().filter(|key| key.1 == input).collect();
            let mut start = 0;
            for end in BAND_ENDS.map(|end| (end * keys.len()).div_ceil(16)) {
                let band = &keys[std::mem::replace(&mut start, end)..end];
                if band.is_empty() {
                    continue;
                }
                let probed: Thresholds =
                    band.iter().map(|key| (*key, inputs[key].0.quantile(input.probed_share()))).collect();
                // A cost that is lost in the rounding is small, but not nothing.
                let cost = (kl(&probed)? - rounding).max(rounding / 4.0).max(1e-12);
                let bytes: f64 = band.iter().map(|key| inputs[key].0.bytes).sum();
                for (key, (own, unit)) in inputs.iter_mut().filter(|(key, _)| probed.contains_key(key)) {
                    *unit = (own.skipped_squares(probed[key]) * bytes / cost).sqrt();
                }
            }
        }
        Ok(Self(inputs))
    }

    /// Those that skip this share of the cold weights, or as much as may be.
    pub fn thresholds(&self, skipped: f64) -> Thresholds {
        let wanted = skipped * self.0.values().map(|(own, _)| own.bytes).sum::<f64>();
        let (mut factor, mut step) = (0.0, 32.0);
        while step > 1e-4 {
            factor += if self.skipped_bytes(&self.scaled(f64::exp2(factor))) < wanted { step } else { -step };
            step /= 2.0;
        }
        self.scaled(if skipped > 0.0 { factor.exp2() } else { 0.0 })
    }

    fn scaled(&self, factor: f64) -> Thresholds {
        self.0.iter().map(|(&key, (own, unit))| (key, own.quantile(MOST_OF_ONE).min((factor * unit) as f32))).collect()
    }

    fn skipped_bytes(&self, thresholds: &Thresholds) -> f64 {
        let each = self.0.values().zip(thresholds.values());
        each.map(|((own, _), &threshold)| own.bytes * own.below(threshold).len() as f64 / own.sorted.len() as f64).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sensitive_block_skips_less_and_the_whole_costs_less_than_an_even_share() {
        let uniform =
            |scale: f32| Magnitudes { sorted: (0..1000).map(|i| scale * i as f32 / 1e3).collect(), bytes: 1.0 };
        // The second block's values are a hundred times as large, but it is the first that matters, ninefold.
        let blocks = [(1.0, 9.0), (100.0, 1e-4)];
        let kl = |thresholds: &Thresholds| {
            let cost = |(&(block, _), &threshold): (&(usize, Input), &f32)| {
                blocks[block].1 * uniform(blocks[block].0).skipped_squares(threshold)
            };
            1e-3 + thresholds.iter().map(cost).sum::<f64>()
        };
        let keys = [(0, Input::Channels), (1, Input::Channels)];
        let inputs = keys.map(|key| (key, uniform(blocks[key.0].0))).into();
        let allocation = Allocation::measure(inputs, |thresholds| Ok(kl(thresholds))).unwrap();
        let found = allocation.thresholds(0.4);
        assert!((found[&keys[0]] - 0.2).abs() < 0.01 && (found[&keys[1]] - 60.0).abs() < 1.0, "{found:?}");
        assert!(kl(&found) < 0.5 * kl(&[(keys[0], 0.4), (keys[1], 40.0)].into()));
        assert!(allocation.thresholds(0.0).values().all(|&threshold| threshold == 0.0));
    }
}
