//! Opens the encoder of images for a model.

mod facts;
mod nearby;

use std::collections::BTreeMap;
use std::path::Path;

use crate::builder::Builder;
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::files::printable;
use crate::gguf::Gguf;
use crate::graph::Graph;
use crate::tower::{Facts, Tower};
use crate::{Metadata, ModelError, Result, folder, towers};

/// An encoder of images, before it is joined to a model.
pub struct Eyes {
    pub(crate) name: String,
    tower: &'static Tower,
    facts: Facts,
    checkpoint: Checkpoint,
}

impl Eyes {
    /// Opens an `mmproj` file, a GGUF file that has the encoder beside its model, or a safetensors folder. Its weights keep
    /// their types.
    pub fn open(path: &Path, architecture: &str) -> Result<Self> {
        let Some(tower) = towers::of(architecture) else {
            let supported = "images are read by Qwen3.5, Gemma 3 and Gemma 4";
            return Err(ModelError::OtherEyes(format!("{supported}, and this is a {architecture}")));
        };
        Self::read(path, tower)?.ok_or_else(|| ModelError::OtherEyes(format!("{path:?} holds none")))
    }

    pub fn may_serve(architecture: &str) -> bool {
        towers::of(architecture).is_some()
    }

    /// As [`Self::open`], for a place that may hold none.
    pub fn find(path: &Path, architecture: &str) -> Result<Option<Self>> {
        towers::of(architecture).map_or(Ok(None), |tower| Self::read(path, tower))
    }

    fn read(path: &Path, tower: &'static Tower) -> Result<Option<Self>> {
        let found = if path.is_dir() { folder::modules(path, tower.modules)? } else { tensors_of(path)? };
        if found.is_empty() {
            return Ok(None);
        }
        let facts =
            if path.is_dir() { facts::of_folder(path)? } else { facts::of_file(&Gguf::open(path)?.metadata, tower)? };
        let mut tensors = BTreeMap::new();
        for (name, tensor) in found {
            if tensors.insert(renamed(&name, tower), tensor).is_some() {
                return Err(ModelError::Inconsistent(format!("it holds {name:?} twice")));
            }
        }
        let metadata = Metadata::default();
        let mut checkpoint =
            Checkpoint { metadata, tensors, hadamard: None, groups_folded_heads: false, original_row_order: true };
        (tower.tidy)(&mut checkpoint, &facts)?;
        let name = printable(&path.file_name().unwrap_or_default().to_string_lossy());
        Ok(Some(Self { name, tower, facts, checkpoint }))
    }

    /// Changes the model's graph to take images, and gives the encoder's, with its tensors by id.
    pub(crate) fn join(&self, model: &mut Graph, metadata: &Metadata) -> Result<(Graph, Vec<StoredTensor>)> {
        let tensors = &self.checkpoint.tensors;
        let width = tensors.get("position_embd.weight").map_or(1, |table| table.cols);
        let layers = (0..).take_while(|layer| tensors.contains_key(&format!("blk.{layer}.ln1.weight"))).count();
        let epsilon = self.facts.epsilon.unwrap_or(1e-6) as f32;
        let mut builder = Builder::bare("vision", &self.checkpoint, [width, layers, 1], epsilon);
        let result = (self.tower.build)(&mut builder, &self.facts, model)?;
        let (graph, stored) = builder.finish()?;
        let [found, needed] = [graph.widths()?[0][result.0], model.width];
        if found != needed || !model.task.is_generating() {
            return Err(ModelError::OtherEyes(format!(
                "it is for a model of width {found}, and this one's is {needed}"
            )));
        }
        model.forget_images();
        model.shows_images = true;
        if graph.task.optics().is_some_and(|optics| optics.is_mutual || optics.has_axes) {
            (self.tower.adapt)(model, metadata)?;
        }
        model.validate().map(|()| (graph, stored))
    }
}

/// Those of a GGUF file that belong to an encoder of images, and not to a model or to an encoder of sound.
fn tensors_of(path: &Path) -> Result<BTreeMap<String, StoredTensor>> {
    let file = Gguf::open(path)?;
    let is_own = |name: &&str| name.starts_with("v.") || name.starts_with("mm.") && !name.starts_with("mm.a.");
    file.tensor_names().filter(is_own).map(|name| Ok((name.into(), file.tensor(name)?.clone()))).collect()
}

/// The name in an `mmproj` file, without its `v.`.
fn renamed(name: &str, tower: &Tower) -> String {
    let wrappers = ["v.", "vision_model.", "embeddings.", "encoder."].iter();
    let name = tower.modules.iter().chain(wrappers).fold(name, |name, start| name.strip_prefix(start).unwrap_or(name));
    let in_layer = ["blk.", "blocks.", "layers."].iter().find_map(|start| name.strip_prefix(start)?.split_once('.'));
    let (prefix, name) = in_layer.map_or((String::new(), name), |(layer, name)| (format!("blk.{layer}."), name));
    let listed = |name: &str| tower.names.iter().find(|row| row.0 == name).map(|row| row.1);
    let by_module = name.rsplit_once('.').and_then(|(module, role)| {
        Some(format!("{}.{role}", listed(module.strip_suffix(".linear").unwrap_or(module))?))
    });
    prefix + &listed(name).map(String::from).or(by_module).unwrap_or_else(|| name.into())
}
