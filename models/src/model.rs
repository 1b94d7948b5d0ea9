//! Pairs a graph with the source of its weights.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use kernels_ir::layout::Row;
use kernels_ir::task::Optics;

use crate::checkpoint::{Reading, StoredTensor, check_unchanged};
use crate::files::{name_of, read};
use crate::graph::{Graph, TensorId};
use crate::{Drafter, Eyes, Metadata, ModelError, Quant, families};

pub trait Weights: Send + Sync {
    /// Fills `out`, which was made by `Row::zeros` with the tensor's layout and width.
    fn read_row(&self, tensor: TensorId, row: usize, out: &mut Row);

    /// Fails if the rows came from a file that has changed since it was opened.
    fn check_unchanged(&self) -> Result<(), ModelError> {
        Ok(())
    }
}

impl Weights for Vec<StoredTensor> {
    fn read_row(&self, tensor: TensorId, row: usize, out: &mut Row) {
        self[tensor.0 as usize].read_row(row, out);
    }

    fn check_unchanged(&self) -> Result<(), ModelError> {
        let mut seen = HashSet::new();
        let mut files = self.iter().flat_map(StoredTensor::files).filter(|&file| seen.insert(Arc::as_ptr(file)));
        files.try_for_each(|file| check_unchanged(file))
    }
}

pub struct Model {
    pub name: String,
    pub graph: Graph,
    /// Includes the tokenizer, the chat template and the sampling defaults.
    pub metadata: Metadata,
    /// Its encoder of images.
    pub eyes: Option<Box<Model>>,
    weights: Box<dyn Weights>,
    /// Those of a drafter from other files than the weights above.
    drafting: Option<Vec<StoredTensor>>,
}

impl Model {
    /// `graph` must have passed [`Graph::validate`].
    pub fn new(name: String, graph: Graph, metadata: Metadata, weights: Box<dyn Weights>) -> Self {
        Self { name, graph, metadata, eyes: None, weights, drafting: None }
    }

    /// Opens a GGUF file, the first part of a split one, or a safetensors folder. Only headers are read.
    ///
    /// `quant` applies to a folder alone, whose rows are quantised as they are read.
    pub fn open(path: &Path, quant: Quant) -> Result<Self, ModelError> {
        let checkpoint = read(path, quant, Reading::Model)?;
        let (graph, tensors) = families::build(&checkpoint)?;
        Ok(Self::new(name_of(&checkpoint, path), graph, checkpoint.metadata, Box::new(tensors)))
    }

    /// Takes the drafter in place of any that it has. After a failure it is as it was.
    pub fn set_drafter(&mut self, drafter: &Drafter) -> Result<(), ModelError> {
        let mut bare = self.graph.clone();
        bare.drop_drafter();
        let (graph, stored) = families::build_draft(&drafter.checkpoint, &bare, drafter.name.clone())?;
        (self.graph, self.drafting) = (graph, Some(stored));
        Ok(())
    }

    /// Takes the encoder in place of any that it has. After a failure it is as it was.
    pub fn set_eyes(&mut self, eyes: &Eyes) -> Result<(), ModelError> {
        let mut graph = self.graph.clone();
        let (own, stored) = eyes.join(&mut graph, &self.metadata)?;
        let eyes = Self::new(eyes.name.clone(), own, Metadata::default(), Box::new(stored));
        (self.graph, self.eyes) = (graph, Some(Box::new(eyes)));
        Ok(())
    }

    pub fn drop_eyes(&mut self) {
        self.graph.forget_images();
        self.eyes = None;
    }

    /// How it takes images, if it does.
    pub fn optics(&self) -> Option<&Optics> {
        self.eyes.as_ref()?.graph.task.optics()
    }

    /// Fills `out`, which was made by `Row::zeros` with the tensor's layout and width.
    pub fn read_row(&self, id: TensorId, row: usize, out: &mut Row) {
        match self.drafting.as_ref().zip(id.0.checked_sub(self.graph.own_tensors().len() as u32)) {
            Some((drafting, own)) => drafting.read_row(TensorId(own), row, out),
            None => self.weights.read_row(id, row, out),
        }
    }

    /// Fails if the model's files have changed since they were opened. Whoever reads weights asks this afterwards.
    pub fn check_unchanged(&self) -> Result<(), ModelError> {
        self.drafting.iter().try_for_each(Weights::check_unchanged)?;
        self.weights.check_unchanged()
    }

    /// Every weight of a tensor, row after row.
    pub fn read_floats(&self, id: TensorId) -> Vec<f32> {
        self.read_float_rows(id, 0..self.graph.tensor(id).rows)
    }

    pub fn read_float_rows(&self, id: TensorId, rows: std::ops::Range<usize>) -> Vec<f32> {
        let tensor = self.graph.tensor(id);
        let mut row = Row::zeros(tensor.layout, tensor.cols);
        let mut floats = vec![0.0; rows.len() * tensor.cols];
        for (index, out) in rows.zip(floats.chunks_mut(tensor.cols)) {
            self.read_row(id, index, &mut row);
            row.dequantise(out);
        }
        floats
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let architecture = &self.graph.architecture;
        f.debug_struct("Model").field("name", &self.name).field("architecture", architecture).finish_non_exhaustive()
    }
}
