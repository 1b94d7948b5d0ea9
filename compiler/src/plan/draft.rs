//! Places a drafter beside a model that is placed, and predicts what it gains.
//!
//! It lies whole where the model's logits start, so that a guess waits for no other device. Only attention to the model's
//! own cache goes where that is.

use kernels_ir::table::MAX_GUESSES;

use super::cost::STEP_SECONDS;
use super::{Part, Placement, Plan, Site, Units};
use crate::pack::{count, joined};
use crate::stages::Staged;

/// The share of guesses that is taken to be right. Only running the model tells, and the engine then goes by that.
pub(crate) const ACCEPTANCE: f64 = 0.75;
/// A drafter guesses among the first tokens, which tokenizers give to the commonest text. It takes at least so many.
const LEAST_VOCABULARY: usize = 32_768;
/// It takes more, while their logits cost no more than this share of the model's step.
const LOGITS_SHARE: f64 = 0.04;

#[derive(Clone, Debug)]
pub(crate) struct DraftPlan {
    /// Of its own stages.
    pub plan: Plan,
    /// Whether it needs the model's state for every token of a prompt.
    pub keeps_states: bool,
}

impl DraftPlan {
    pub fn head(&self) -> &Part {
        &self.plan.stages[self.plan.body().len()].parts[0]
    }

    /// It has logits for so many of the first tokens.
    pub fn vocabulary(&self) -> usize {
        count(&self.head().units)
    }
}

impl Plan {
    /// Gives nothing if the drafter's heads cannot be divided as the model's cache is.
    pub fn with_drafter(self, staged: &Staged<'_>, draft: &Staged<'_>) -> Option<Self> {
        let head = &self.stages[self.body().len()];
        let site = head.parts[0].site;
        let gpus = Vec::from_iter(if let Site::Gpu(gpu) = site { Some(gpu) } else { None });
        let first = |units: Units, count: usize| Placement {
            units,
            gpus: gpus.clone(),
            parts: vec![Part { site, units: joined(Some(0..count)) }],
        };
        let mut stages = vec![];
        for (stage, units) in draft.stages.iter().zip(Units::of_all(draft, self.keeping, false)) {
            let writer =
                staged.stages.iter().position(|other| other.store().is_some() && other.store() == stage.store());
            let placement = writer.map_or_else(
                || first(units, units.total),
                |writer| Placement {
                    units: Units { cache_bytes: 0.0, state_bytes: 0.0, ..units },
                    ..self.stages[writer].clone()
                },
            );
            let starts = placement.parts.iter().flat_map(|part| &part.units).map(|run| run.start);
            starts.into_iter().all(|start| start.is_multiple_of(units.granule)).then(|| stages.push(placement))?;
        }
        let units = stages.pop()?.units;
        let rate = gpus.first().map_or(self.host.bytes_per_second(), |&gpu| self.cards[gpu].memory_gbps * 1e9);
        let cheap = (LOGITS_SHARE * self.decode_seconds() * rate / units.weight_bytes) as usize;
        // It reads the rows of the model's output matrix that this device has, and takes no memory for them.
        let at_hand = if draft.head().1 == staged.head().1 { count(&head.parts[0].units) } else { head.units.total };
        // Few sizes keep the kernels the same when the machine's figures change a little.
        let rows = (cheap / LEAST_VOCABULARY).max(1) * LEAST_VOCABULARY;
        stages.push(first(units, rows.min(at_hand).min(units.total)));
        let plan = Self {
            width: draft.width,
            lookahead: None,
            sparsity: None,
            tiers: Default::default(),
            stages,
            ..self.clone()
        };
        let keeps_states = draft.entry.state().is_some() && staged.graph.drafter_stores();
        Some(Self { draft: Some(Box::new(DraftPlan { plan, keeps_states })), ..self })
    }

    /// The number of guesses in a round that is fastest, and the time for each token then.
    pub fn best_round(&self) -> Option<(usize, f64)> {
        let guess = self.draft.as_ref()?.plan.decode_seconds() - STEP_SECONDS;
        let each = |guesses: usize| {
            let tokens: f64 = (0..=guesses as i32).map(|right| ACCEPTANCE.powi(right)).sum();
            (guesses, (self.step_seconds(1 + guesses) + STEP_SECONDS + guesses as f64 * guess) / tokens)
        };
        (1..=MAX_GUESSES).map(each).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}
