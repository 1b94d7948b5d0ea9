//! Decides what lives where, and prices that. It sees only each stage's [`Units`], never an operation.

mod arrange;
pub(crate) mod budget;
mod chunk;
mod cost;
mod draft;
mod hot;
mod lookahead;
mod place;
mod prefill;
mod rates;
mod tiers;
mod units;

use std::str::FromStr;

pub(crate) use arrange::{Candidate, ranked, sketch};
use artifact::Capacity;
use artifact::profile::Guesser;
pub(crate) use budget::Sparsity;
pub(crate) use draft::{ACCEPTANCE, DraftPlan};
use kernels_ir::table::PAGE_TOKENS;
pub use lookahead::Predictor;
pub(crate) use place::{PIECE_BYTES, Placer};
use tiers::Tiers;
pub(crate) use units::{Context, Keeping, Kind, Units};

use crate::pack::{Runs, count, joined};
use crate::stages::Staged;
use crate::{CacheType, Card, Host, PREFILL_ROWS};

/// How several GPUs divide a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Each takes a run of layers. That adds their memory.
    Layers,
    /// Each takes some heads and neurons of every layer. That adds their bandwidth too, for two exchanges a layer.
    Neurons,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// The cards in use, as indices into the target's.
    pub chosen: Vec<usize>,
    pub cards: Vec<Card>,
    pub host: Host,
    pub split: Split,
    pub capacity: Capacity,
    pub keeping: Keeping,
    /// Whether an image's rows see those after them, so that no chunk may be cut within one.
    pub has_mutual_images: bool,
    /// The most rows in a step of prefill. Past a short chunk's, those have a schedule of their own.
    pub chunk: usize,
    /// Of the values that pass from layer to layer.
    pub width: usize,
    /// Whether cold weights cross the links while decoding.
    pub streams: bool,
    pub tiers: Tiers,
    /// How experts are guessed a layer ahead, if they are.
    pub lookahead: Option<Lookahead>,
    /// With this, the CPU skips some of the work of dense FFNs.
    pub sparsity: Option<Sparsity>,
    /// One for each stage, the head last.
    pub stages: Vec<Placement>,
    pub draft: Option<Box<DraftPlan>>,
    /// What the placements take on each card, without scratch, staging and the drafter.
    pub placed_bytes: Vec<u64>,
    /// What is left free for those.
    pub overheads: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lookahead {
    pub guesser: Guesser,
    /// The most experts that a layer swaps in early in a step. With none, the host reads the guesses from disk.
    pub most: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub units: Units,
    /// The GPUs that hold the stage's input and its result. With none, the CPU does.
    pub gpus: Vec<usize>,
    pub parts: Vec<Part>,
}

/// Some of a stage's [`Units`].
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub site: Site,
    pub units: Runs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    /// Hot: resident on this GPU.
    Gpu(usize),
    /// Cold: copied to this GPU for each step.
    Streamed(usize),
    /// Experts that start out cold. This GPU's cache answers for them, and for those that start out hot on it.
    Cached(usize),
    /// Computed by the CPU. Where the placement has GPUs, prefill streams it to one of them instead.
    Cpu,
    /// Hot, on a target with no GPU: computed by the CPU, and never skipped.
    Kept,
}

impl Plan {
    /// An encoder runs whole on one device: a card, which comes with its index, or else the CPU.
    pub fn for_encoder(staged: &Staged<'_>, card: Option<(usize, &Card)>, host: Host, context: usize) -> Self {
        let keeping = Keeping { kv: CacheType::F16, context, parallel: 1 };
        let (site, gpus) = if card.is_some() { (Site::Gpu(0), vec![0]) } else { (Site::Cpu, vec![]) };
        let place = |units: Units| Placement {
            units,
            gpus: gpus.clone(),
            parts: vec![Part { site, units: joined(Some(0..units.total)) }],
        };
        Self {
            chosen: card.iter().map(|&(index, _)| index).collect(),
            cards: card.iter().map(|&(_, card)| card.clone()).collect(),
            host,
            split: Split::Layers,
            capacity: Capacity { pages: context.div_ceil(PAGE_TOKENS), slots: 0 },
            keeping,
            has_mutual_images: false,
            chunk: PREFILL_ROWS,
            width: staged.width,
            streams: false,
            tiers: Tiers::default(),
            lookahead: None,
            sparsity: None,
            stages: Units::of_all(staged, keeping, false).into_iter().map(place).collect(),
            draft: None,
            placed_bytes: vec![],
            overheads: vec![],
        }
    }

    /// The stages before the head.
    pub fn body(&self) -> &[Placement] {
        &self.stages[..self.stages.len() - 1]
    }

    /// Whether the CPU computes a stage of the body for want of room on the cards. Prefill then goes at the CPU's pace.
    pub fn spills(&self) -> bool {
        !self.cards.is_empty() && self.body().iter().any(|stage| stage.gpus.is_empty())
    }

    /// The stages up to the last whose work is kept, in a store or by the drafter. The others serve only the logits.
    pub fn storing_stages(&self) -> usize {
        if self.draft.as_ref().is_some_and(|draft| draft.keeps_states) {
            return self.body().len();
        }
        let stores = |stage: &Placement| stage.units.cache_bytes + stage.units.state_bytes > 0.0;
        self.stages.iter().rposition(stores).map_or(0, |last| last + 1)
    }

    /// Into how many waves a prefill chunk is cut, so that cards with runs of layers work at the same time. Each wave
    /// would fetch the cold experts again and wait for the CPU's layers, so plans with those take none.
    pub fn waves(&self) -> usize {
        let is_plain = |stage: &Placement| {
            !stage.gpus.is_empty() && !stage.parts.iter().any(|part| matches!(part.site, Site::Cached(_)))
        };
        let has_runs = self.split == Split::Layers && self.cards.len() > 1;
        if has_runs && !self.has_mutual_images && self.body().iter().all(is_plain) { 4 } else { 1 }
    }

    /// The stages in which a budget lets the CPU skip work.
    pub fn skipping_stages(&self) -> Vec<usize> {
        let skips = |stage: &Placement| stage.units.kind == Kind::Neurons && !stage.at(Site::Cpu).is_empty();
        (0..self.stages.len()).filter(|&index| self.sparsity.is_some() && skips(&self.stages[index])).collect()
    }

    /// A plan for the CPU alone, and one sequence of this many tokens. With `skipping`, it may skip what this one may.
    pub fn on_cpu(&self, tokens: usize, skipping: bool) -> Self {
        let whole = |units: Units| Part { site: Site::Cpu, units: joined(Some(0..units.total)) };
        let place = |placement @ &Placement { units, .. }: &Placement| {
            let kept = placement.parts.iter().filter(|part| part.site != Site::Cpu).flat_map(|part| part.units.clone());
            let parts = match units.kind {
                Kind::Neurons if skipping => {
                    vec![
                        Part { site: Site::Kept, units: joined(kept) },
                        Part { site: Site::Cpu, units: placement.at(Site::Cpu) },
                    ]
                }
                _ => vec![whole(units)],
            };
            Placement { units, gpus: vec![], parts: parts.into_iter().filter(|part| !part.units.is_empty()).collect() }
        };
        Self {
            chosen: vec![],
            chunk: PREFILL_ROWS,
            cards: vec![],
            capacity: Capacity { pages: tokens.div_ceil(PAGE_TOKENS), slots: self.capacity.slots.min(1) },
            sparsity: self.sparsity.clone().filter(|_| skipping),
            stages: self.stages.iter().map(place).collect(),
            tiers: Tiers::default(),
            lookahead: None,
            draft: None,
            placed_bytes: vec![],
            overheads: vec![],
            ..self.clone()
        }
    }

    /// The host memory that decoding keeps busy, with that of a card that shares it.
    pub fn host_weights_and_cache(&self) -> f64 {
        let on_host = |site: Site| !matches!(site, Site::Gpu(gpu) if !self.cards[gpu].shares_memory);
        let taken = |placement: &Placement| {
            placement.units.room(
                placement.parts.iter().filter(|part| on_host(part.site)).map(|part| count(&part.units)).sum(),
                self.capacity,
            )
        };
        self.stages.iter().map(taken).sum()
    }
}

impl Placement {
    /// Whether some of its weights cross a link in prefill.
    pub fn fetches(&self) -> bool {
        !self.gpus.is_empty() && self.parts.iter().any(|part| !matches!(part.site, Site::Gpu(_)))
    }

    /// How many units are at such sites.
    pub fn count(&self, at: impl Fn(Site) -> bool) -> usize {
        self.parts.iter().filter(|part| at(part.site)).map(|part| count(&part.units)).sum()
    }

    /// The units at a site.
    pub fn at(&self, site: Site) -> Runs {
        joined(self.parts.iter().filter(|part| part.site == site).flat_map(|part| part.units.clone()))
    }
}

impl FromStr for Split {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "layers" => Ok(Self::Layers),
            "neurons" => Ok(Self::Neurons),
            _ => Err(format!("{text:?} is neither layers nor neurons")),
        }
    }
}
