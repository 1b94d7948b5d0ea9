//! Whole-vocabulary passes over logits, written so that the compiler vectorises them.

/// Logits are summarised in blocks, so that searches can pass over nearly all of them.
pub const BLOCK: usize = 128;
const LANES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub id: u32,
    pub logit: f32,
}

/// Ignores a NaN in `b`, and is one instruction where `f32::max` is several.
fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for group in groups {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], map(group[lane]));
        }
    }
    let quarter: [f32; 4] =
        std::array::from_fn(|i| join(join(lanes[i], lanes[i + 4]), join(lanes[i + 8], lanes[i + 12])));
    quarter.into_iter().chain(rest.iter().map(|&value| map(value))).fold(start, join)
}

/// 2^x for x ≤ 0, within 4 parts in a million. It is exactly 0 below -126.5, and for NaN.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    // Adding this rounds to a whole number and leaves it, with the exponent's bias, in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = larger(-127.0, x);
    let rounded = x + ROUNDER;
    let f = x - (rounded - ROUNDER);
    let power = 1.0 + f * (0.693_121 + f * (0.240_223_5 + f * (0.055_921_976 + f * 0.009_666_368)));
    power * f32::from_bits(rounded.to_bits() << 23)
}

/// A row of logits with the largest of each block.
pub(super) struct Scan<'a> {
    pub logits: &'a [f32],
    pub peaks: Vec<f32>,
    pub peak: f32,
}

impl<'a> Scan<'a> {
    /// `known` has the peaks of any number of the first blocks, which are then not read.
    pub fn new(logits: &'a [f32], known: &[f32]) -> Self {
        let peak = |values: &[f32]| reduce(values, f32::NEG_INFINITY, |x| x, larger);
        let mut peaks = known[..known.len().min(logits.len() / BLOCK)].to_vec();
        peaks.extend(logits[peaks.len() * BLOCK..].chunks(BLOCK).map(peak));
        Scan { logits, peak: peak(&peaks), peaks }
    }

    /// Maps a logit to its share of the softmax, where the peak's is 1.
    pub fn weigher(&self, temperature: f32) -> impl Fn(f32) -> f32 + Copy + use<> {
        let (peak, scale) = (self.peak, std::f32::consts::LOG2_E / temperature);
        move |logit| exp2((logit - peak) * scale)
    }

    /// Each block's weight. Blocks so light that all of them together would be lost in rounding count as 0.
    pub fn block_weights(&self, temperature: f32) -> Vec<f32> {
        #[cfg(target_arch = "x86_64")]
        if std::arch::is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn widely(scan: &Scan, temperature: f32) -> Vec<f32> {
                scan.weigh_blocks(temperature)
            }
            // SAFETY: this CPU has AVX2.
            return unsafe { widely(self, temperature) };
        }
        self.weigh_blocks(temperature)
    }

    /// The order of its sums is fixed, so vectors of any width give the same bits.
    #[inline(always)]
    fn weigh_blocks(&self, temperature: f32) -> Vec<f32> {
        let (weigh, negligible) = (self.weigher(temperature), f32::EPSILON / self.logits.len() as f32);
        let mut weights = vec![0.0; self.peaks.len()];
        for ((weight, block), &peak) in weights.iter_mut().zip(self.logits.chunks(BLOCK)).zip(&self.peaks) {
            if weigh(peak) >= negligible {
                *weight = reduce(block, 0.0, weigh, |a, b| a + b);
            }
        }
        weights
    }

    pub fn total_weight(&self, temperature: f32) -> f32 {
        self.block_weights(temperature).into_iter().map(f64::from).sum::<f64>() as f32
    }

    /// The `count` largest logits that reach `floor`, largest first, and by id among equals.
    pub fn top(&self, count: usize, floor: f32) -> Vec<Candidate> {
        let mut floor = floor.max(f32::MIN);
        if count == 0 {
            return Vec::new();
        } else if count == 1 {
            floor = floor.max(self.peak);
        } else if count < self.peaks.len() {
            // At least `count` logits reach the `count`th highest peak.
            floor = floor.max(*self.peaks.clone().select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1);
        }
        let mut found = Vec::new();
        for (index, block) in self.logits.chunks(BLOCK).enumerate().filter(|&(index, _)| self.peaks[index] >= floor) {
            let ids = (index * BLOCK) as u32..;
            found.extend(ids.zip(block).filter(|&(_, &x)| x >= floor).map(|(id, &logit)| Candidate { id, logit }));
        }
        let order = |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.id.cmp(&b.id));
        if found.len() > count {
            found.select_nth_unstable_by(count, order);
            found.truncate(count);
        }
        found.sort_unstable_by(order);
        found
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn exp2_is_close_and_gives_banned_tokens_nothing() {
        for step in 0..12_000 {
            let x = step as f32 * -0.01;
            assert!((exp2(x) / x.exp2() - 1.0).abs() < 4e-6, "at {x}");
        }
        assert_eq!([exp2(0.0), exp2(f32::NEG_INFINITY), exp2(f32::NAN)], [1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_agrees_with_sorting() {
        let mut random = StdRng::seed_from_u64(2);
        let logits: Vec<f32> = (0..5003).map(|_| random.random_range(-900..900) as f32).collect();
        let mut sorted: Vec<u32> = (0..5003).collect();
        sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        for count in [0, 1, 2, 39, 40, 41, 5003, 9000] {
            let ids: Vec<u32> = Scan::new(&logits, &[]).top(count, f32::NEG_INFINITY).iter().map(|c| c.id).collect();
            assert_eq!(ids, sorted[..count.min(5003)]);
        }
    }
}
