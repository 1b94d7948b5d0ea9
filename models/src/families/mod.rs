//! The families of models, one to a file.

mod bert;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod glm;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral3;
mod phi3;
mod qwen;
mod qwen35;
mod qwen3_next;
mod qwen4;

use crate::builder::Builder;
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::family::{Drafting, Family, ModelType};
use crate::graph::Graph;
use crate::{Metadata, ModelError, Quant, Result};

const ALL: &[Family] = &[
    llama::FAMILY,
    qwen::FAMILY,
    qwen35::FAMILY,
    qwen3_next::FAMILY,
    qwen4::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4_assistant::FAMILY,
    gpt_oss::FAMILY,
    mistral3::FAMILY,
    granite::FAMILY,
    lfm2::FAMILY,
    glm::FAMILY,
    phi3::FAMILY,
    bert::FAMILY,
];

/// The family and the type that `name_of` gives this name.
fn find(name: &str, name_of: fn(&ModelType) -> &'static str) -> Result<(&'static Family, &'static ModelType)> {
    let all = || ALL.iter().flat_map(|family| family.types.iter().map(move |kind| (family, kind)));
    all().find(|(_, kind)| name_of(kind) == name).ok_or_else(|| {
        let models = all().filter(|(family, _)| !matches!(family.drafting, Drafting::Assistant(_)));
        let mut names: Vec<&str> = models.map(|(_, kind)| name_of(kind)).collect();
        names.dedup();
        ModelError::UnknownArchitecture { name: name.chars().take(80).collect(), supported: names.join(", ") }
    })
}

pub fn of_model_type(name: &str) -> Result<(&'static Family, &'static ModelType)> {
    find(name, |kind| kind.0)
}

pub fn of_metadata(metadata: &Metadata) -> Result<(&'static Family, &'static ModelType)> {
    let name = metadata.string("general.architecture");
    find(name.ok_or_else(|| ModelError::Inconsistent("general.architecture is missing".into()))?, |kind| kind.2)
}

/// A valid graph that accounts for every tensor and setting of the checkpoint, and its tensors by id.
pub fn build(checkpoint: &Checkpoint) -> Result<(Graph, Vec<StoredTensor>)> {
    let (family, &ModelType(_, _, architecture)) = of_metadata(&checkpoint.metadata)?;
    let mut builder = Builder::new(architecture, family.features, checkpoint)?;
    (family.build)(&mut builder)?;
    builder.finish()
}

/// Whether a file beside a model of this architecture may draft for it.
pub fn takes_drafter(architecture: &str) -> bool {
    find(architecture, |kind| kind.2).is_ok_and(|(family, _)| !matches!(family.drafting, Drafting::Nothing))
}

impl Quant {
    pub fn usual_for(architecture: &str) -> Self {
        find(architecture, |kind| kind.2).map_or(Self::Q8_0, |(family, _)| family.usual_quant)
    }
}

/// A model's graph with the checkpoint as its drafter, and that one's tensors. It is a block, an assistant or a whole model.
pub fn build_draft(checkpoint: &Checkpoint, model: &Graph, name: String) -> Result<(Graph, Vec<StoredTensor>)> {
    let (family, &ModelType(_, _, architecture)) = of_metadata(&checkpoint.metadata)?;
    let mut builder = Builder::new(architecture, family.features, checkpoint)?;
    builder.start_after(model);
    let carry = match family.drafting {
        Drafting::Assistant(build) => build(&mut builder, model)?,
        Drafting::Block(build) if !checkpoint.tensors.contains_key("token_embd.weight") => build(&mut builder, model)?,
        _ => (family.build)(&mut builder).and_then(|_| builder.settings.check_all_read()).map(|()| None)?,
    };
    builder.finish_draft(model, name, carry)
}
