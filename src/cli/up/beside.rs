//! Places models that embed or rank beside a chat model, which comes first on the cards.

use std::cell::Cell;
use std::path::Path;

use anyhow::{Result, bail};
use artifact::{Artifact, GpuSummary};
use clap::Parser;
use compiler::Compilation;
use models::{Model, Quant};

use crate::cache::{Cache, names};
use crate::cli::compile::Flags;

/// What stays free on a card, for the driver's own needs with a second model.
const MARGIN_BYTES: u64 = 256 << 20;

/// Whether the model generates text. Of a GGUF file that is not yet here, only the header is fetched.
///
/// One that cannot be opened counts as doing so, and fails when it is compiled.
pub fn generates(model: &str) -> Result<bool> {
    if let Some(summary) = names::find(Path::new(model)).and_then(|named| named.entry.summary) {
        return Ok(summary.task.is_generating());
    } else if Artifact::is_one(Path::new(model)) {
        return Ok(Artifact::open(Path::new(model)).map_or(true, |own| own.manifest().summary.task.is_generating()));
    }
    let from_header = Cell::new(None);
    let resolved = Flags::parse_from(["", "--mmproj", "none"]).resolve_checked(
        model,
        Some(&Cache::find()?.make_folder()?),
        |graph| {
            from_header.set(Some(graph.task.is_generating()));
            bail!("its header tells enough")
        },
    );
    if let Some(generates) = from_header.get() {
        return Ok(generates);
    }
    let path = resolved?;
    Ok(Model::open(&path, Quant::default()).map_or(true, |model| model.graph.task.is_generating()))
}

/// What the models so far take of each card.
#[derive(Default)]
pub struct Cards {
    taken_bytes: Vec<u64>,
}

impl Cards {
    /// Chat models take turns, so the largest counts.
    pub fn add_chat_model(&mut self, artifact: &Path) {
        let Ok(artifact) = Artifact::open(artifact) else { return };
        self.add(&artifact.manifest().summary.gpus, u64::max);
    }

    fn add(&mut self, gpus: &[GpuSummary], join: fn(u64, u64) -> u64) {
        self.taken_bytes.resize(self.taken_bytes.len().max(gpus.len()), 0);
        self.taken_bytes.iter_mut().zip(gpus).for_each(|(taken, gpu)| *taken = join(*taken, gpu.planned_bytes));
    }

    /// Takes room for a plan on each card, if all have it.
    fn take(&mut self, gpus: &[GpuSummary]) -> bool {
        let fits = |(gpu, taken): (&GpuSummary, &u64)| {
            gpu.planned_bytes == 0 || taken + gpu.planned_bytes + MARGIN_BYTES <= gpu.budget_bytes
        };
        let has_room = gpus.iter().zip(self.taken_bytes.iter().chain(std::iter::repeat(&0))).all(fits);
        if has_room {
            self.add(gpus, u64::saturating_add);
        }
        has_room
    }

    /// The flags for a model that embeds or ranks. `given` are the chat model's.
    pub fn place(&mut self, model: &str, given: &Flags) -> Result<Flags> {
        let on_cpu = Flags::parse_from(["", "--target", "cpu"]);
        let gpus = match names::find(Path::new(model)).and_then(|named| named.entry.summary) {
            Some(summary) => summary.gpus,
            None if given.choose_target() => return Ok(on_cpu),
            None if self.taken_bytes.is_empty() => Vec::new(),
            None => planned_here(model)?,
        };
        if gpus.is_empty() || !given.choose_target() && self.take(&gpus) {
            return Ok(Flags::default());
        }
        tracing::info!("{model:?} will run on the CPU, and leave the GPU to the chat model");
        Ok(on_cpu)
    }
}

fn planned_here(model: &str) -> Result<Vec<GpuSummary>> {
    let flags = Flags::default();
    let target = flags.target()?;
    if target.cards.is_empty() {
        return Ok(Vec::new());
    }
    let path = flags.resolve_checked(model, Some(&Cache::find()?.make_folder()?), |_| Ok(()))?;
    let source = flags.open(&path, None)?;
    // Where it has no plan for these cards, it finds no room on them.
    let none = GpuSummary { name: String::new(), architecture: String::new(), budget_bytes: 0, planned_bytes: 1 };
    let plan = Compilation::plan(&source, &target, &flags.options(&path, None, None)?);
    Ok(plan.map_or(vec![none], |plan| plan.summary().gpus.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn planned(gib: u64) -> [GpuSummary; 1] {
        [GpuSummary {
            name: "card".into(),
            architecture: "sm_86".into(),
            budget_bytes: 12 << 30,
            planned_bytes: gib << 30,
        }]
    }

    #[test]
    fn embedders_share_what_the_largest_chat_model_leaves() {
        let mut cards = Cards::default();
        [8, 5].map(planned).iter().for_each(|chat| cards.add(chat, u64::max));
        assert_eq!([4, 2, 2, 1].map(|gib| cards.take(&planned(gib))), [false, true, false, true]);
    }
}
