//! Builds a drafter onto a model's graph.

use super::Builder;
use crate::Result;
use crate::checkpoint::StoredTensor;
use crate::graph::{Draft, Graph, Op, TensorId, ValueId};

impl Builder<'_> {
    /// Comes first. The drafter's own ids then follow the model's, and it may use those too.
    pub fn start_after(&mut self, model: &Graph) {
        self.graph.tensors.clone_from(&model.tensors);
        self.graph.rotaries.clone_from(&model.rotaries);
        self.graph.stores.clone_from(&model.stores);
    }

    /// Builds the block that follows the model's last layer, as the drafter's only layer.
    pub fn last_block(&mut self, build: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.layer = Some(self.layer_count);
        build(self)?;
        self.graph.entries.decode.nodes.iter_mut().for_each(|node| node.layer = 0);
        Ok(())
    }

    /// The product with two values side by side, of a matrix that [`crate::views::halve`] has divided.
    pub fn linear_of_pair(&mut self, [left, right]: [ValueId; 2], matrix: &str) -> Result<ValueId> {
        let left = self.linear(left, &format!("{matrix}.left"))?;
        let right = self.linear(right, &format!("{matrix}.right"))?;
        Ok(self.add(left, right))
    }

    pub fn state(&mut self) -> ValueId {
        self.push(Op::State, &[])
    }

    /// The model's graph with this drafter, and the drafter's own tensors in the order of their ids.
    pub fn finish_draft(
        self,
        model: &Graph,
        name: String,
        carry: Option<TensorId>,
    ) -> Result<(Graph, Vec<StoredTensor>)> {
        self.check_all_taken()?;
        let Graph { width, mut tensors, rotaries, stores, entries, .. } = self.graph;
        let (first_tensor, first_rotary, first_store) = (model.tensors.len(), model.rotaries.len(), model.stores.len());
        let stored = tensors[first_tensor..].iter().map(|own| self.checkpoint.tensors[&own.name].clone()).collect();
        tensors[first_tensor..].iter_mut().for_each(|own| own.name.insert_str(0, "draft."));
        let entry = entries.decode;
        let draft = Draft { name, entry, width, carry, is_wanted: false, first_tensor, first_rotary, first_store };
        let mut graph = Graph { tensors, rotaries, stores, ..model.clone() };
        graph.entries.draft = Some(draft);
        graph.validate().map(|()| (graph, stored))
    }
}
