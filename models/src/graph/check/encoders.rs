//! Checks what only encoders have, and that they have nothing which lasts from step to step.

use kernels_ir::layout::SPAN;
use kernels_ir::task::Task;

use super::{Checked, Checker, MAX_DIMENSION};
use crate::ModelError;
use crate::graph::{Graph, Node, Op, Place, Placing, Sight, Store};

impl Graph {
    /// Its values have these widths.
    pub(super) fn check_task(&self, widths: &[usize]) -> Checked {
        let nodes = &self.entries.decode.nodes;
        let is_encoding = |node: &Node| match &node.op {
            Op::Patches | Op::Place(_) | Op::Merge(_) => true,
            Op::Attend(op) => op.sight == Sight::Whole,
            _ => false,
        };
        let result = widths[widths.len() - 1];
        match &self.task {
            Task::Generate => {
                let drafted = self.entries.draft.iter().flat_map(|draft| &draft.entry.nodes);
                ensure!(
                    !nodes.iter().chain(drafted).any(is_encoding),
                    "it generates with the operations of an encoder"
                );
                return Ok(());
            }
            Task::Embed(_) => {}
            Task::Rank { template, .. } => {
                let is_score = result == 1 || result == 2 && template.is_some();
                ensure_supported!(is_score, "it sorts texts into {result} classes, where a reranker gives one score");
            }
            Task::See(optics) => {
                ensure_supported!(optics.is_valid(), "it takes images as {optics:?}");
            }
        }
        let sees = self.task.optics().is_some();
        let merges: Vec<usize> = (0..nodes.len()).filter(|&index| matches!(nodes[index].op, Op::Merge(_))).collect();
        ensure!(merges.len() == usize::from(sees), "it merges its rows {} times", merges.len());
        for (index, node) in nodes.iter().enumerate() {
            let merged = merges.first().filter(|&&merge| merge < index);
            let fits = match &node.op {
                Op::Norm(_) | Op::Linear(_) | Op::Map(_) | Op::Merge(_) => true,
                Op::Mlp(_) => node.inputs.len() == 1,
                _ if merged.is_some() => false,
                Op::Lookup(_) => !sees,
                Op::Patches => sees,
                Op::Place(Place { by, .. }) => sees == matches!(by, Placing::Grid | Placing::Axes),
                Op::Attend(op) => {
                    let is_plain = op.sight != Sight::Images && op.sinks.is_none() && !op.gated && op.ramp.is_none();
                    is_plain && node.inputs.len() == 3 && matches!(self.store(op.store), Store::Paged { .. })
                }
                _ => false,
            };
            let stays = merged.is_none_or(|&merge| node.inputs.iter().all(|input| input.0 >= merge));
            ensure_supported!(fits && stays, "layer {} has an operation that an encoder cannot have", node.layer);
        }
        let is_bare = self.entries.draft.is_none() && self.hadamard.is_none() && !self.shows_images;
        ensure_supported!(is_bare, "it is an encoder with a drafter or a Hadamard transform");
        Ok(())
    }
}

impl Checker<'_> {
    pub(super) fn patches(&self) -> Checked<usize> {
        let optics = self.graph.task.optics().filter(|optics| optics.is_valid());
        let unfit = || ModelError::UnsupportedShape("its patches or its images are too large".into());
        optics.map(|optics| optics.patch_width()).ok_or_else(unfit)
    }

    pub(super) fn place(&self, &Place { table, by }: &Place) -> Checked<usize> {
        let tensor = self.known(table)?;
        let fits = match by {
            Placing::Position => tensor.rows >= self.graph.max_context,
            Placing::Segment => true,
            Placing::Grid => tensor.rows.isqrt().pow(2) == tensor.rows,
            Placing::Axes => tensor.rows.is_multiple_of(2),
        };
        ensure!(fits, "its table of positions {:?} has {} rows", tensor.name, tensor.rows);
        ensure_supported!(tensor.cols.is_multiple_of(SPAN), "it is {} wide, not a multiple of {SPAN}", tensor.cols);
        Ok(tensor.cols)
    }

    pub(super) fn merge(&self, node: &Node, group: usize) -> Checked<usize> {
        let (width, optics) = (self.width_of(node, 0), self.graph.task.optics());
        let fits = optics.is_some_and(|optics| optics.is_valid() && optics.group() == group);
        ensure!(fits && width <= MAX_DIMENSION / group, "it merges {group} rows");
        ensure_supported!(width.is_multiple_of(SPAN), "it is {width} wide, not a multiple of {SPAN}");
        Ok(group * width)
    }
}
