//! All that is particular to a family of models, as one record.

use crate::builder::Builder;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::graph::{Graph, TensorId, ValueId};
use crate::{Quant, Result};

pub struct Family {
    pub types: &'static [ModelType],
    /// Adds the nodes, the last of which gives the logits, unless it sets another task.
    pub build: fn(&mut Builder) -> Result<ValueId>,
    pub drafting: Drafting,
    /// The keys that it reads of those that other families must leave off. With `nextn_predict_layers`, the blocks that
    /// this counts only draft, and are read apart.
    pub features: &'static [&'static str],
    /// The starts of the names of GGUF tensors that change no logit of text.
    pub spare_tensors: &'static [&'static str],
    /// Brings a checkpoint from either kind of file to the form that `build` reads.
    pub tidy: fn(&mut Checkpoint) -> Result<()>,
    /// Gives a folder's settings GGUF's keys.
    pub configure: fn(&mut Config) -> Result<()>,
    /// What a folder's matrices become, unless another type is asked for.
    pub usual_quant: Quant,
    /// GGUF's names for the modules and tensors of a folder, where they are not Llama's.
    pub names: &'static [(&'static str, &'static str)],
    /// Does to a folder's tensors what llama.cpp's converter does.
    pub convert: fn(&mut Checkpoint) -> Result<()>,
    /// The rest of that, once the checkpoint has its name and its tokenizer.
    pub finish: fn(&mut Checkpoint) -> Result<()>,
}

/// Adds a drafter's nodes for the model with this graph, and gives its [`crate::graph::Draft::carry`].
pub type BuildDraft = fn(&mut Builder, &Graph) -> Result<Option<TensorId>>;

/// What a family has for guessing tokens.
#[derive(Clone, Copy)]
pub enum Drafting {
    Nothing,
    /// A block after the last layer, which a file may hold with the model or alone.
    Block(BuildDraft),
    /// A drafter of another family.
    Assisted,
    /// It is such a drafter, and no model.
    Assistant(BuildDraft),
}

/// A `model_type` and its class in `transformers`, and its architecture in GGUF.
pub struct ModelType(pub &'static str, pub &'static str, pub &'static str);

impl Family {
    /// A family whose files need nothing more.
    pub const fn new(
        types: &'static [ModelType],
        build: fn(&mut Builder) -> Result<ValueId>,
        configure: fn(&mut Config) -> Result<()>,
    ) -> Self {
        Self {
            types,
            build,
            drafting: Drafting::Nothing,
            features: &[],
            spare_tensors: &[],
            tidy: |_| Ok(()),
            configure,
            usual_quant: Quant::Q8_0,
            names: &[],
            convert: |_| Ok(()),
            finish: |_| Ok(()),
        }
    }
}
