//! The pieces from which a family assembles its graph.

mod attention;
mod draft;
mod encoder;
mod mlp;
mod neutral;
mod rotary;
mod settings;

use std::collections::{BTreeMap, BTreeSet};

pub use attention::Heads;
pub use encoder::Mutual;
use kernels_ir::task::Task;
pub use rotary::{Pairs, Rotation};
use settings::Settings;

use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::graph::check::MAX_LAYERS;
use crate::graph::{Entries, Graph, Norm, Op, Pointwise, Store, StoreId, Tensor, TensorId, ValueId};
use crate::{ModelError, Result};

/// Takes tensors as the file has them. [`Graph::validate`] holds their shapes to one another.
pub struct Builder<'a> {
    pub settings: Settings<'a>,
    pub checkpoint: &'a Checkpoint,
    pub graph: Graph,
    pub layer_count: usize,
    pub epsilon: f32,
    /// The layer in hand, whose tensors are named without their `blk.N.`.
    layer: Option<usize>,
    ids: BTreeMap<String, TensorId>,
    /// Tensors that are understood, and that the graph does not read.
    passed: BTreeSet<String>,
}

impl<'a> Builder<'a> {
    /// `features` are the keys that most families must leave off, and that this one reads.
    pub fn new(architecture: &'static str, features: &[&str], checkpoint: &'a Checkpoint) -> Result<Self> {
        const CENTRED: &str = "attention.layer_norm_epsilon";
        let mut settings = Settings::new(architecture, &checkpoint.metadata);
        neutral::check(&mut settings, features)?;
        let layer_count = settings.required_count("block_count")?;
        if layer_count > MAX_LAYERS {
            return Err(ModelError::UnsupportedShape(format!(
                "it has {layer_count} layers, and the limit is {MAX_LAYERS}"
            )));
        }
        let width = settings.required_count("embedding_length")?;
        if !features.contains(&"embedding_length_out") {
            settings.expect_count("embedding_length_out", width)?;
        }
        let key = if features.contains(&CENTRED) { CENTRED } else { "attention.layer_norm_rms_epsilon" };
        let epsilon = settings.number(key)?.ok_or_else(|| settings.missing(key))? as f32;
        let sizes = [width, layer_count, settings.required_count("context_length")?];
        Ok(Self { settings, ..Self::bare(architecture, checkpoint, sizes, epsilon) })
    }

    /// One that has read no settings.
    pub fn bare(
        architecture: &'static str,
        checkpoint: &'a Checkpoint,
        [width, layer_count, max_context]: [usize; 3],
        epsilon: f32,
    ) -> Self {
        let graph = Graph {
            architecture: architecture.into(),
            task: Task::Generate,
            shows_images: false,
            width,
            max_context,
            yarn_from: None,
            tensors: Vec::new(),
            rotaries: Vec::new(),
            stores: Vec::new(),
            entries: Entries::default(),
            hadamard: checkpoint.hadamard.clone(),
        };
        let (settings, (ids, passed)) = (Settings::new(architecture, &checkpoint.metadata), Default::default());
        Self { settings, checkpoint, graph, layer_count, epsilon, layer: None, ids, passed }
    }

    /// Passes `x` through every layer. `each` gets the layer's number and its input.
    pub fn layers(
        &mut self,
        mut x: ValueId,
        mut each: impl FnMut(&mut Self, usize, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        for layer in 0..self.layer_count {
            self.layer = Some(layer);
            x = each(self, layer, x)?;
        }
        self.layer = None;
        Ok(x)
    }

    /// Lets a layer take tensors that belong to the whole model.
    pub fn outside_layers<T>(&mut self, take: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let layer = self.layer.take();
        let taken = take(self);
        self.layer = layer;
        taken
    }

    pub fn push(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        let layer = self.layer.unwrap_or(self.graph.layer_count().saturating_sub(1));
        self.graph.entries.decode.push(layer, op, inputs)
    }

    pub fn store(&mut self, store: Store) -> StoreId {
        self.graph.stores.push(store);
        StoreId(self.graph.stores.len() - 1)
    }

    pub fn embed(&mut self) -> Result<ValueId> {
        self.look_up("token_embd")
    }

    pub fn look_up(&mut self, table: &str) -> Result<ValueId> {
        let table = self.weight(table)?;
        Ok(self.push(Op::Lookup(table), &[]))
    }

    pub fn linear(&mut self, x: ValueId, matrix: &str) -> Result<ValueId> {
        let matrix = self.weight(matrix)?;
        Ok(self.push(Op::Linear(matrix), &[x]))
    }

    pub fn norm(&mut self, x: ValueId, name: &str) -> Result<ValueId> {
        let norm = self.norm_named(name)?;
        Ok(self.push(Op::Norm(norm), &[x]))
    }

    pub fn norm_named(&mut self, name: &str) -> Result<Norm> {
        Ok(Norm { weight: self.weight(name)?, epsilon: self.epsilon })
    }

    pub fn map(&mut self, x: ValueId, map: Pointwise) -> ValueId {
        if map == Pointwise::Scale(1.0) { x } else { self.push(Op::Map(map), &[x]) }
    }

    pub fn scale(&mut self, x: ValueId, factor: f64) -> ValueId {
        self.map(x, Pointwise::Scale(factor as f32))
    }

    pub fn add(&mut self, x: ValueId, y: ValueId) -> ValueId {
        self.push(Op::Map(Pointwise::Add), &[x, y])
    }

    /// `x + branch(norm(x))`.
    pub fn residual(
        &mut self,
        x: ValueId,
        norm: &str,
        branch: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let normed = self.norm(x, norm)?;
        let update = branch(self, normed)?;
        Ok(self.add(x, update))
    }

    /// A file without an output matrix uses its embedding table.
    pub fn logits(&mut self, x: ValueId, norm: &str) -> Result<ValueId> {
        let normed = self.norm(x, norm)?;
        self.linear(normed, if self.has("output.weight") { "output" } else { "token_embd" })
    }

    /// Checks that nothing in the checkpoint is left over. The stored tensors are in the order of their ids.
    pub fn finish(self) -> Result<(Graph, Vec<StoredTensor>)> {
        self.settings.check_all_read()?;
        self.check_all_taken()?;
        let stored = &self.checkpoint.tensors;
        let rows = if self.graph.task.optics().is_some() { 0 } else { self.graph.vocabulary_size() };
        let tokens = self.checkpoint.metadata.strings("tokenizer.ggml.tokens").map_or(rows, <[_]>::len);
        if tokens != rows {
            return Err(ModelError::Inconsistent(format!("it has {tokens} tokens, but embeddings for {rows}")));
        }
        self.graph.validate()?;
        let stored = self.graph.tensors.iter().map(|tensor| stored[&tensor.name].clone()).collect();
        Ok((self.graph, stored))
    }

    fn check_all_taken(&self) -> Result<()> {
        let is_left = |name: &&String| !self.ids.contains_key(*name) && !self.passed.contains(*name);
        self.checkpoint.tensors.keys().find(is_left).map_or(Ok(()), |name| Err(ModelError::UnknownTensor(name.clone())))
    }

    fn full_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(&self.full_name(name))
    }

    /// Lets the file have a tensor that the model does not use.
    pub fn pass_over(&mut self, name: &str) {
        self.passed.insert(self.full_name(name));
    }

    pub fn weight(&mut self, name: &str) -> Result<TensorId> {
        self.tensor(&format!("{name}.weight"))
    }

    pub fn optional(&mut self, name: &str) -> Result<Option<TensorId>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    pub fn tensor(&mut self, name: &str) -> Result<TensorId> {
        let name = self.full_name(name);
        let missing = || ModelError::Inconsistent(format!("tensor {name:?} is missing"));
        let &StoredTensor { weight_type, rows, cols, folded, .. } =
            self.checkpoint.tensors.get(&name).ok_or_else(missing)?;
        let tensors = &mut self.graph.tensors;
        Ok(*self.ids.entry(name).or_insert_with_key(|name| {
            let type_name = weight_type.name.into();
            tensors.push(Tensor { name: name.clone(), type_name, layout: weight_type.layout, rows, cols, folded });
            TensorId(tensors.len() as u32 - 1)
        }))
    }
}
