//! What a plan knows of a KL budget: a guess at first, and then the thresholds that were fitted.

use std::collections::BTreeMap;

/// Rows in the steps that activations are sampled from.
pub(crate) const SAMPLE_ROWS: usize = 8;
/// Past this share of the cold weights a model falls apart, whatever the budget.
pub(crate) const MOST_SKIPPED: f64 = 0.75;
/// The share of the time that going by columns adds. At Qwen3-8B's shapes, 0.65 of the bytes took about 0.79.
pub(crate) const SKIPPING_COST: f64 = 0.14;

/// What a threshold applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Input {
    /// The normed stream, which `gate` and `up` read.
    Channels,
    /// The cold neurons' activations, which `down` reads.
    Neurons,
}

/// For each input of each stage that skips.
pub(crate) type Thresholds = BTreeMap<(usize, Input), f32>;

#[derive(Clone, Debug)]
pub(crate) struct Sparsity {
    pub max_kl: f64,
    /// Absent until the model has been run.
    pub fit: Option<Fit>,
}

#[derive(Clone, Debug)]
pub(crate) struct Fit {
    pub thresholds: Thresholds,
    /// On text that played no part in the fitting.
    pub kl: f64,
    pub read_fraction: f64,
}

impl Input {
    /// Whether its threshold is a multiple of each row's typical magnitude. A row of small activations matters little.
    pub fn is_relative(self) -> bool {
        self == Self::Channels
    }

    pub fn threshold_name(self, stage: usize) -> String {
        format!("threshold of {self:?} in stage {stage}")
    }

    pub fn sample_name(self, stage: usize) -> String {
        format!("sample of {self:?} in stage {stage}")
    }
}

/// KL grows as about this power of the share of weights that is skipped. It is less where rounding is much of the KL.
pub(crate) const GROWTH: f64 = 3.0;

pub(crate) fn first_guess(max_kl: f64) -> f64 {
    (0.245 * (max_kl / 0.01).powf(1.0 / GROWTH)).min(MOST_SKIPPED)
}

impl Sparsity {
    /// The share of the CPU's cold bytes that decoding reads: a guess, until it is measured.
    pub fn read_fraction(&self) -> f64 {
        let guess = 0.1 + 0.9 * (1.0 - first_guess(self.max_kl));
        self.fit.as_ref().map_or(guess, |fit| fit.read_fraction)
    }

    /// The time that this takes, as a share of reading them all.
    pub fn time_fraction(&self) -> f64 {
        self.read_fraction() + SKIPPING_COST
    }
}
