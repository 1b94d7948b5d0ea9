//! All that is particular to a kind of encoder of images, as one record.

use crate::builder::Builder;
use crate::checkpoint::Checkpoint;
use crate::graph::{Graph, ValueId};
use crate::{Metadata, Result};

pub struct Tower {
    /// Those of the models that it serves.
    pub architectures: &'static [&'static str],
    /// What an `mmproj` file calls it.
    pub projectors: &'static [&'static str],
    /// The starts of its tensors' names in a folder.
    pub modules: &'static [&'static str],
    /// An `mmproj` file's names, without their `v.`, for the modules and the tensors of a folder or of Ollama's file.
    pub names: &'static [(&'static str, &'static str)],
    /// Brings the tensors of any kind of file to the form that `build` reads.
    pub tidy: fn(&mut Checkpoint, &Facts) -> Result<()>,
    /// Sets the task and adds the nodes, the last of which gives what takes the place of a token's row of the table.
    pub build: fn(&mut Builder, &Facts, &Graph) -> Result<ValueId>,
    /// Changes the model's own graph for the rows of images. The metadata is empty if it comes from an artifact.
    pub adapt: fn(&mut Graph, &Metadata) -> Result<()>,
}

/// What a file states of its encoder. A tower has the usual values for the rest.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub is_folder: bool,
    pub heads: Option<usize>,
    pub epsilon: Option<f64>,
    pub patch: Option<usize>,
    pub merge: Option<usize>,
    pub rotary_base: Option<f64>,
    /// Of an image, if it is always the same or else at most.
    pub tokens: Option<usize>,
    pub least_pixels: Option<usize>,
    pub most_pixels: Option<usize>,
    pub mean: Option<[f32; 3]>,
    pub deviation: Option<[f32; 3]>,
    /// Whether an image's tokens see each other.
    pub is_mutual: Option<bool>,
}

impl Facts {
    pub fn heads(&self) -> Result<usize> {
        self.heads.ok_or_else(|| crate::ModelError::Inconsistent("its encoder states no number of heads".into()))
    }
}
