//! The catalog of which parts of which tensors lie where in an artifact.
//!
//! Artifacts store it as JSON, so a field may be added, with a default, but never renamed or removed.

mod columns;
mod unpack;
mod write;

use std::ops::Range;

pub(crate) use columns::stacked;
use models::graph::{Graph, TensorId};
use serde::{Deserialize, Serialize};
pub(crate) use unpack::Unpacker;
pub(crate) use write::write;

/// Items start at multiples of this. It is a padded span of f32, so vectors that are placed in turn form one.
const ALIGNMENT: usize = 128;

/// Ascending runs of indices.
pub(crate) type Runs = Vec<Range<usize>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub sections: Vec<Section>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Section {
    pub name: String,
    pub len_bytes: u64,
    /// One after another, each padded with zeros to [`ALIGNMENT`].
    pub items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Item {
    /// Packed in the tensor's own layout. The columns are whole blocks.
    Tiles(Selection),
    /// As f32, row after row.
    Floats(Selection),
    /// A table that the compiler made.
    Words(Vec<u32>),
    /// Stored by column. The tensor is coded, and the columns are any of its own.
    Columns(Selection),
    /// Stored by column as one matrix, in which the second's rows follow the first's, once those are padded. They have
    /// the same layout, rows and columns.
    Stacked([Selection; 2]),
    /// Some of the signs that the graph's Hadamard transform has for rows of this width, as f32.
    Signs { width: usize, cols: Runs },
}

/// Some rows and columns of a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Selection {
    pub tensor: TensorId,
    pub rows: Runs,
    pub cols: Runs,
}

pub(crate) fn count(runs: &[Range<usize>]) -> usize {
    runs.iter().map(ExactSizeIterator::len).sum()
}

/// Sorts runs, and joins those that touch.
pub(crate) fn joined(runs: impl IntoIterator<Item = Range<usize>>) -> Runs {
    let mut runs: Runs = runs.into_iter().filter(|run| !run.is_empty()).collect();
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let touches = run.end == next.start;
        run.end = if touches { next.end } else { run.end };
        touches
    });
    runs
}

impl Catalog {
    /// Adds a section for the drafter's tensors that the program does not read whole, since another plan may.
    pub fn keep_spares(&mut self, graph: &Graph) {
        let mut rows: Vec<Runs> = vec![vec![]; graph.tensors.len()];
        for part in self.sections.iter().flat_map(|section| &section.items).flat_map(Item::selections) {
            rows[part.tensor.0 as usize].extend_from_slice(&part.rows);
        }
        let drafted = (graph.own_tensors().len()..graph.tensors.len()).map(|id| TensorId(id as u32));
        let lacks_last = |&id: &TensorId| rows[id.0 as usize].iter().all(|run| run.end < graph.tensor(id).rows);
        let items: Vec<Item> = drafted.filter(lacks_last).map(|id| Item::Tiles(Selection::whole(graph, id))).collect();
        let len_bytes = items.iter().map(|item| item.len_bytes(graph)).sum();
        self.sections.extend((len_bytes > 0).then(|| Section { name: "spare.weights".into(), len_bytes, items }));
    }
}

impl Selection {
    pub fn whole(graph: &Graph, tensor: TensorId) -> Self {
        let shape = graph.tensor(tensor);
        Self { tensor, rows: joined(Some(0..shape.rows)), cols: joined(Some(0..shape.cols)) }
    }

    pub fn rows(graph: &Graph, tensor: TensorId, rows: Runs) -> Self {
        Self { rows, ..Self::whole(graph, tensor) }
    }

    pub fn cols(graph: &Graph, tensor: TensorId, cols: Runs) -> Self {
        Self { cols, ..Self::whole(graph, tensor) }
    }

    fn blocks(&self, graph: &Graph) -> Vec<usize> {
        let block_cols = graph.tensor(self.tensor).layout.block_cols();
        self.cols.iter().flat_map(|run| run.start / block_cols..run.end.div_ceil(block_cols)).collect()
    }
}

impl Item {
    /// The parts of tensors that it holds.
    fn selections(&self) -> &[Selection] {
        match self {
            Self::Tiles(part) | Self::Floats(part) | Self::Columns(part) => std::slice::from_ref(part),
            Self::Stacked(parts) => parts,
            Self::Words(_) | Self::Signs { .. } => &[],
        }
    }

    pub fn len_bytes(&self, graph: &Graph) -> u64 {
        let len_bytes = match self {
            Self::Tiles(part) => graph.tensor(part.tensor).layout.matrix_bytes(count(&part.rows), count(&part.cols)),
            Self::Floats(part) => 4 * count(&part.rows) * count(&part.cols),
            Self::Columns(part) => part.columns(graph).len_bytes(),
            Self::Stacked(parts) => stacked(graph, parts).len_bytes(),
            Self::Signs { cols, .. } => 4 * count(cols),
            Self::Words(words) => 4 * words.len(),
        };
        len_bytes.next_multiple_of(ALIGNMENT) as u64
    }
}
