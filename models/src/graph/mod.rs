//! What a model computes, free of any file format, device or quant type.
//!
//! A graph is coarse operations joined by values, each of which is a row of floats for every token. Artifacts store
//! these types as JSON, so a field or a variant may be added, but never renamed or removed.

pub(crate) mod check;
mod ops;
mod version1;
pub(crate) mod yarn;

use kernels_ir::layout::Layout;
use kernels_ir::task::Task;
pub use ops::{
    Activation, Attend, Blend, Conv, Ffn, Grams, Indexer, Latent, Mlp, Norm, Op, Place, Placing, Pointwise, Ramp,
    Recall, RotaryId, Route, Scan, Scoring, SharedExpert, Sight, StoreId, TensorId, ValueId,
};
use serde::{Deserialize, Serialize};
pub use version1::Version1;

use crate::hadamard::Hadamard;

/// A matrix with a row for each output, or a vector, which has one row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    /// The name that GGUF gives it, such as `blk.0.ffn_down.weight`.
    pub name: String,
    /// The name of its type, such as `Q4_K`.
    pub type_name: String,
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
    /// Whether its rows have been through the graph's `hadamard`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub folded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    pub architecture: String,
    /// Unless it generates it is an *encoder*, which takes all its rows in one step and keeps nothing.
    #[serde(default, skip_serializing_if = "Task::is_generating")]
    pub task: Task,
    /// Whether the rows of an image may take the place of those that it first looks up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shows_images: bool,
    /// The width of the values that pass from layer to layer.
    pub width: usize,
    /// The longest sequence that the model supports, in tokens.
    pub max_context: usize,
    /// The context that it was trained on, if its makers prescribe YaRN for longer ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub yarn_from: Option<usize>,
    /// Indexed by [`TensorId`], as the next two are by their own ids.
    pub tensors: Vec<Tensor>,
    pub rotaries: Vec<Rotary>,
    pub stores: Vec<Store>,
    pub entries: Entries,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hadamard: Option<Hadamard>,
}

/// What can be asked of a model. Entries share its tensors and stores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries {
    /// Does its task.
    pub decode: Entry,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub draft: Option<Draft>,
}

/// Guesses the tokens that `decode` will give.
///
/// If it reads [`Op::State`], its row for a position has the token that follows that position. Otherwise it is a model of
/// its own, whose rows are as `decode`'s.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draft {
    pub name: String,
    pub entry: Entry,
    /// That of its own layers.
    pub width: usize,
    /// Turns what its output matrix reads into the state for its next guess, if that is not the same.
    pub carry: Option<TensorId>,
    /// Whether it was asked for. Otherwise a plan takes it only for a gain.
    pub is_wanted: bool,
    /// The graph's tensors from here on are the drafter's alone, as are its rotaries and stores from the next two.
    pub first_tensor: usize,
    pub first_rotary: usize,
    pub first_store: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Each reads only earlier ones, and the last gives the result.
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub layer: usize,
    pub op: Op,
    pub inputs: Vec<ValueId>,
}

/// What a sequence keeps from token to token. One node writes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Store {
    /// Keys and values for every position.
    Paged { heads: usize },
    /// Those of the last positions, the token's own among them.
    Window { heads: usize, tokens: usize },
    /// State of a fixed size.
    Slot,
}

/// Turns pair `i` of each query and key head by `position × frequencies[i]`. Channels past the pairs stay as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotary {
    /// In radians a position, with any scaling (linear, Llama 3, YaRN) already applied.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine.
    pub magnitude: f32,
    /// Whether pair `i` is channels `2i` and `2i + 1`, and not `i` and `i + frequencies.len()`.
    pub adjacent_pairs: bool,
    /// Whether a row is turned as the position after its own is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ahead: bool,
    /// For each pair, what stands for the position of an image's row. It is empty where images turn as text does.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub axes: Vec<u8>,
}

impl Rotary {
    /// The image's position.
    pub const ALONG: u8 = 0;
    /// That and the row's row in the image.
    pub const DOWN: u8 = 1;
    /// That and its column.
    pub const ACROSS: u8 = 2;
}

impl Store {
    /// Key heads.
    pub fn heads(self) -> usize {
        match self {
            Self::Paged { heads } | Self::Window { heads, .. } => heads,
            Self::Slot => 0,
        }
    }

    pub fn window(self) -> Option<usize> {
        if let Self::Window { tokens, .. } = self { Some(tokens) } else { None }
    }
}

impl Entry {
    pub fn push(&mut self, layer: usize, op: Op, inputs: &[ValueId]) -> ValueId {
        self.nodes.push(Node { layer, op, inputs: inputs.into() });
        ValueId(self.nodes.len() - 1)
    }

    pub fn node(&self, value: ValueId) -> &Node {
        &self.nodes[value.0]
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Node)> + Clone {
        self.nodes.iter().enumerate().map(|(index, node)| (ValueId(index), node))
    }

    /// The last product's matrix, and the value that it reads.
    pub fn output(&self) -> Option<(TensorId, ValueId)> {
        let product =
            |node: &Node| if let Op::Linear(matrix) = node.op { Some((matrix, node.inputs[0])) } else { None };
        self.nodes.iter().rev().find_map(product)
    }

    /// What a drafter goes on from, and in how many streams: the output matrix's input, or the streams that it blends.
    pub fn carried(&self) -> Option<(ValueId, usize)> {
        let (_, read) = self.output()?;
        let Node { op, inputs, .. } = self.node(read);
        Some(if let Op::Blend(blend) = op { (inputs[0], blend.streams) } else { (read, 1) })
    }

    pub fn state(&self) -> Option<ValueId> {
        self.nodes.iter().position(|node| node.op == Op::State).map(ValueId)
    }

    /// The norm of which a value is a multiple, if it is one, and that norm's input.
    pub fn norm_behind(&self, value: ValueId) -> Option<(Norm, ValueId)> {
        let node = self.node(value);
        match node.op {
            Op::Norm(norm) => Some((norm, node.inputs[0])),
            Op::Map(Pointwise::Scale(_)) => self.norm_behind(node.inputs[0]),
            _ => None,
        }
    }
}

impl Graph {
    /// The transform that is folded into a tensor.
    pub fn folding(&self, id: TensorId) -> Option<&Hadamard> {
        self.hadamard.as_ref().filter(|_| self.tensor(id).folded)
    }

    pub fn tensor(&self, id: TensorId) -> &Tensor {
        &self.tensors[id.0 as usize]
    }

    pub fn rotary(&self, id: RotaryId) -> &Rotary {
        &self.rotaries[id.0]
    }

    pub fn store(&self, id: StoreId) -> Store {
        self.stores[id.0]
    }

    /// Those that are not a drafter's.
    pub fn own_tensors(&self) -> &[Tensor] {
        &self.tensors[..self.entries.draft.as_ref().map_or(self.tensors.len(), |draft| draft.first_tensor)]
    }

    /// Those that are not a drafter's.
    pub fn own_rotaries(&self) -> &[Rotary] {
        &self.rotaries[..self.entries.draft.as_ref().map_or(self.rotaries.len(), |draft| draft.first_rotary)]
    }

    /// Whether the drafter has stores of its own. One that has none makes all its guesses from one position.
    pub fn drafter_stores(&self) -> bool {
        self.entries.draft.as_ref().is_some_and(|draft| draft.first_store < self.stores.len())
    }

    pub fn drop_drafter(&mut self) {
        if let Some(draft) = self.entries.draft.take() {
            self.tensors.truncate(draft.first_tensor);
            self.rotaries.truncate(draft.first_rotary);
            self.stores.truncate(draft.first_store);
        }
    }

    /// Gives [`Sight::Images`] to the attention whose store passes the test.
    pub(crate) fn let_images_see_themselves(&mut self, test: fn(Store) -> bool) {
        for node in &mut self.entries.decode.nodes {
            if let Op::Attend(op) = &mut node.op {
                op.sight = if test(self.stores[op.store.0]) { Sight::Images } else { Sight::Earlier };
            }
        }
    }

    /// Its rotations keep their axes, since an artifact could not tell them again.
    pub(crate) fn forget_images(&mut self) {
        if std::mem::take(&mut self.shows_images) {
            self.let_images_see_themselves(|_| false);
        }
    }

    /// Whether the rows of an image see each other in some layer.
    pub fn has_mutual_images(&self) -> bool {
        self.entries.decode.nodes.iter().any(|node| matches!(&node.op, Op::Attend(op) if op.sight == Sight::Images))
    }

    /// That of the value which a drafter goes on from.
    pub fn state_width(&self) -> usize {
        self.width * self.entries.decode.carried().map_or(1, |(_, streams)| streams)
    }

    pub fn layer_count(&self) -> usize {
        self.entries.decode.nodes.last().map_or(0, |node| node.layer + 1)
    }

    /// The table that holds each token's first value.
    pub fn embedding(&self) -> TensorId {
        let Op::Lookup(table) = self.entries.decode.nodes[0].op else { unreachable!("only a lookup has no input") };
        table
    }

    pub fn vocabulary_size(&self) -> usize {
        self.tensor(self.embedding()).rows
    }

    /// Each layer that has experts, and how they are chosen.
    pub fn routes(&self) -> impl Iterator<Item = (usize, &Route)> {
        let nodes = self.entries.decode.nodes.iter();
        nodes.filter_map(|node| if let Op::Route(route) = &node.op { Some((node.layer, route)) } else { None })
    }
}
