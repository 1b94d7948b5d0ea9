//! YaRN (arXiv:2309.00071), which lets a model read a longer context than it was trained on.

use std::f64::consts::TAU;

use super::Graph;

/// Qwen's model cards go no further.
const MOST_FACTOR: usize = 4;

pub(crate) struct Yarn {
    pub factor: f64,
    /// The context that the model was trained on.
    pub trained: f64,
    /// Pairs that turn more often than this within that context are left alone.
    pub fast_turns: f64,
    /// Those that turn less often than this are slowed by the whole factor.
    pub slow_turns: f64,
    /// Whether the blend between the two starts and ends at whole pairs.
    pub rounds_ramp: bool,
}

impl Yarn {
    pub fn usual(factor: f64, trained: f64) -> Self {
        Yarn { factor, trained, fast_turns: 32.0, slow_turns: 1.0, rounds_ramp: true }
    }

    pub fn slow(&self, frequencies: &mut [f64], base: f64) {
        let channels = 2.0 * frequencies.len() as f64;
        let pair_turning = |turns: f64| channels * (self.trained / (turns * TAU)).ln() / (2.0 * base.ln());
        let mut first = pair_turning(self.fast_turns).max(0.0);
        let mut last = pair_turning(self.slow_turns);
        if self.rounds_ramp {
            (first, last) = (first.floor(), last.ceil());
        }
        let ramp = (last.min(channels - 1.0) - first).max(1e-3);
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let slowed = ((pair as f64 - first) / ramp).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / self.factor;
        }
    }
}

pub fn yarn_magnitude(factor: f64, multiplier: f64) -> f64 {
    1.0 + 0.1 * multiplier * factor.max(1.0).ln()
}

impl Graph {
    /// The longest context that [`Self::stretch`] gives, if the model's makers prescribe YaRN and it has no scaling yet.
    pub fn stretched_context(&self) -> Option<usize> {
        let is_plain = |frequencies: &[f32]| match *frequencies {
            [1.0, second, .., last] => (second.powi(frequencies.len() as i32 - 1) / last - 1.0).abs() < 1e-3,
            _ => false,
        };
        let are_plain =
            self.own_rotaries().iter().all(|rotary| rotary.magnitude == 1.0 && is_plain(&rotary.frequencies));
        let most = self.yarn_from?.checked_mul(MOST_FACTOR)?;
        (are_plain && most > self.max_context).then_some(most)
    }

    pub fn is_stretched(&self) -> bool {
        self.yarn_from.is_some() && self.own_rotaries().iter().any(|rotary| rotary.magnitude != 1.0)
    }

    /// Applies as much YaRN as `context` needs, since more costs quality on short texts. It does nothing if the model
    /// has that context already, or cannot be given it.
    pub fn stretch(&mut self, context: usize) {
        let is_offered = context > self.max_context && self.stretched_context().is_some_and(|most| context <= most);
        let Some(trained) = self.yarn_from.filter(|_| is_offered) else { return };
        let yarn = Yarn::usual(context as f64 / trained as f64, trained as f64);
        // A block that drafts turns its heads as the model does.
        let own = self.own_rotaries().to_vec();
        for rotary in self.rotaries.iter_mut().filter(|rotary| own.contains(rotary)) {
            let mut frequencies: Vec<f64> = rotary.frequencies.iter().map(|&frequency| frequency.into()).collect();
            let pairs = frequencies.len();
            let base = frequencies[pairs - 1].powf(-(pairs as f64) / (pairs - 1) as f64);
            yarn.slow(&mut frequencies, base);
            rotary.frequencies = frequencies.iter().map(|&frequency| frequency as f32).collect();
            rotary.magnitude = yarn_magnitude(yarn.factor, 1.0) as f32;
        }
        self.max_context = context;
    }
}
