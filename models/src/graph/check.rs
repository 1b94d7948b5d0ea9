//! Gives each value its width, and checks a graph, so that later passes can index and multiply without checking again.
//!
//! - Every id names something, every input comes earlier, and every tensor and value has the shape that its use needs.
//! - Every layout is valid, and a coded row is a whole number of blocks.
//! - No size is zero or past its limit, and every constant is finite.
//! - Each operation keeps within the sizes that kernels are written for.
//! - Each store is written by one node, which comes before those that only read it.
//! - A folded tensor is a whole number of the transform's blocks wide, and has signs if any has. The matrices that
//!   read one value are all folded, or none is.
//! - Nodes come in the order of their layers, with no layer skipped.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kernels_ir::layout::{Layout, SPAN};

use super::{
    Attend, Conv, Draft, Entry, Ffn, Graph, Latent, Mlp, Node, Norm, Op, Pointwise, Rotary, RotaryId, Route, Scan,
    Scoring, Store, StoreId, Tensor, TensorId,
};
use crate::ModelError;
use crate::hadamard::Hadamard;

/// For the rows and the columns of a tensor.
pub const MAX_DIMENSION: usize = 1 << 22;
/// For a table of n-grams.
const MAX_TABLE_ROWS: usize = 1 << 31;
pub const MAX_HEAD_WIDTH: usize = 1 << 12;
pub const MAX_LAYERS: usize = 1 << 11;
/// The sizes that a Hadamard transform's blocks may have.
pub const HADAMARD_BLOCKS: [usize; 9] = [32, 64, 128, 256, 512, 1024, 2048, 4096, 8192];
const MAX_LAYER_NODES: usize = 256;
const MAX_ROTARIES: usize = 8;
const MAX_EXPERTS: usize = 1 << 10;
const MAX_EXPERTS_USED: usize = 32;
const MAX_STATE_WIDTH: usize = 256;
const TAPS: RangeInclusive<usize> = 2..=8;

type Checked<T = ()> = Result<T, ModelError>;

macro_rules! ensure {
    ($holds:expr, $($problem:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(ModelError::Inconsistent(format!($($problem)+)));
        }
    };
}

/// For what a sound model may have, and kernels cannot run.
macro_rules! ensure_supported {
    ($holds:expr, $($problem:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(ModelError::UnsupportedShape(format!($($problem)+)));
        }
    };
}

mod encoders;
mod streams;

struct Checker<'a> {
    graph: &'a Graph,
    entry: &'a Entry,
    /// That of the entry's layers.
    width: usize,
    widths: Vec<usize>,
    /// For each store that has been written, the width of a head there.
    written: Vec<Option<usize>>,
}

impl Graph {
    pub fn validate(&self) -> Result<(), ModelError> {
        self.widths().map(drop)
    }

    /// The width of each value of `decode`, and of any drafter, if the graph is valid.
    pub fn widths(&self) -> Result<[Vec<usize>; 2], ModelError> {
        let tables = self
            .entries
            .decode
            .nodes
            .iter()
            .filter_map(|node| if let Op::Grams(op) = &node.op { Some(op.table) } else { None });
        let tables: Vec<TensorId> = tables.collect();
        for (tensor, id) in self.tensors.iter().zip(0..) {
            check_tensor(tensor, if tables.contains(&TensorId(id)) { MAX_TABLE_ROWS } else { MAX_DIMENSION })?;
        }
        ensure!((1..=u32::MAX as usize).contains(&self.max_context), "its context is {} tokens", self.max_context);
        ensure!(self.rotaries.len() <= MAX_ROTARIES, "it has {} rotations", self.rotaries.len());
        for rotary in &self.rotaries {
            let finite = rotary.frequencies.iter().all(|frequency| frequency.is_finite());
            ensure!(finite && is_positive(rotary.magnitude), "its rotary scaling is not finite and positive");
            ensure!(2 * rotary.frequencies.len() <= MAX_HEAD_WIDTH, "it rotates more channels than a head can have");
            let has_axes = rotary.axes.is_empty() || rotary.axes.len() == rotary.frequencies.len();
            ensure!(has_axes && rotary.axes.iter().all(|&axis| axis <= Rotary::ACROSS), "its pairs lack their axes");
        }
        let (entry, written) = (&self.entries.decode, vec![None; self.stores.len()]);
        let is_lookup = |node: &Node| matches!(node.op, Op::Lookup(_));
        let sees = self.task.optics().is_some();
        ensure!(sees || entry.nodes.first().is_none_or(is_lookup), "it does not start from its tokens");
        ensure!(entry.state().is_none(), "only a drafter reads a model's state");
        let mut checker = Checker { graph: self, entry, width: self.width, widths: Vec::new(), written };
        let widths = checker.all()?;
        self.check_task(&widths)?;
        for node in &entry.nodes {
            if let Op::Lookup(table) = node.op {
                checker.shape(table, self.vocabulary_size(), self.tensor(table).cols)?;
            }
        }
        if self.task.is_generating() {
            checker.shape(self.embedding(), widths[widths.len() - 1], self.width)?;
        }
        let drafted = self.entries.draft.as_ref().map(|draft| checker.draft(draft, &widths)).transpose()?;
        ensure!(checker.written.iter().all(Option::is_some), "a store of it is never written");
        self.tensors.iter().filter(|tensor| tensor.folded).try_for_each(|tensor| self.check_folded(tensor))?;
        self.check_folded_alike()?;
        Ok([widths, drafted.unwrap_or_default()])
    }

    fn check_folded_alike(&self) -> Checked {
        let mut first_readers = BTreeMap::new();
        for node in &self.entries.decode.nodes {
            let readers = match &node.op {
                &Op::Linear(matrix) => vec![matrix],
                Op::Mlp(mlp) => mlp.readers(),
                _ => continue,
            };
            for reader in readers.into_iter().map(|id| self.tensor(id)) {
                let first: &Tensor = first_readers.entry(node.inputs[0]).or_insert(reader);
                let [folded, plain] =
                    if first.folded { [&first.name, &reader.name] } else { [&reader.name, &first.name] };
                ensure_supported!(
                    first.folded == reader.folded,
                    "{folded:?} has a Hadamard transform and {plain:?}, with the same input, has none"
                );
            }
        }
        Ok(())
    }

    fn check_folded(&self, Tensor { name, cols, .. }: &Tensor) -> Checked {
        let fits = self.hadamard.as_ref().is_some_and(|Hadamard { block, negated }| {
            let has_signs = negated.is_empty() || negated.get(cols).is_some_and(|words| words.len() == cols / 32);
            HADAMARD_BLOCKS.contains(block) && cols.is_multiple_of(*block) && has_signs
        });
        ensure!(fits, "its Hadamard transform does not fit {name:?}, which is {cols} wide");
        Ok(())
    }
}

impl<'a> Checker<'a> {
    /// The widths of the entry's values.
    fn all(&mut self) -> Checked<Vec<usize>> {
        ensure!(!self.entry.nodes.is_empty(), "it has no operations");
        for (index, layer) in self.entry.nodes.chunk_by(|a, b| a.layer == b.layer).enumerate() {
            ensure!(layer[0].layer == index, "layer {} is out of order", layer[0].layer);
            ensure!(index < MAX_LAYERS && layer.len() <= MAX_LAYER_NODES, "it has too many layers or operations");
            for node in layer {
                let width = self.node(node)?;
                self.widths.push(width);
            }
        }
        Ok(std::mem::take(&mut self.widths))
    }

    /// Comes after `decode`, whose values have these widths.
    fn draft(&mut self, draft: &'a Draft, decoded: &[usize]) -> Checked<Vec<usize>> {
        let (graph, own) = (self.graph, self.written.iter().flatten().count());
        let is_apart = draft.first_tensor <= graph.tensors.len() && draft.first_rotary <= graph.rotaries.len();
        ensure!(is_apart && draft.first_store == own, "its drafter's parts are out of place");
        (self.entry, self.width) = (&draft.entry, draft.width);
        let widths = self.all()?;
        let Some((output, carried)) = draft.entry.output().zip(graph.entries.decode.output()).map(|both| both.0) else {
            return Err(ModelError::Inconsistent("no product gives its drafter's logits".into()));
        };
        let mut read =
            draft.entry.nodes.iter().filter_map(|node| if let Op::Lookup(id) = node.op { Some(id) } else { None });
        let is_folded = |id: TensorId| graph.tensor(id).folded;
        let has_folded = graph.tensors[draft.first_tensor..].iter().any(|tensor| tensor.folded);
        ensure_supported!(
            !has_folded && !is_folded(output) && !read.any(is_folded),
            "its drafter has a Hadamard transform"
        );
        let has_grams = draft.entry.nodes.iter().any(|node| matches!(node.op, Op::Grams(_)));
        ensure_supported!(!has_grams, "its drafter has tables of n-grams");
        if draft.entry.state().is_some() {
            let is_state = |entry: &Entry, widths: &[usize]| {
                entry.carried().is_some_and(|(state, _)| widths[state.0] == graph.state_width())
            };
            ensure!(
                is_state(&graph.entries.decode, decoded) && (draft.carry.is_some() || is_state(&draft.entry, &widths)),
                "its drafter's state is misshapen"
            );
        }
        draft.carry.iter().try_for_each(|&carry| self.shape(carry, graph.state_width(), widths[carried.0]))?;
        Ok(widths)
    }

    /// The width of the node's result.
    fn node(&mut self, node: &Node) -> Checked<usize> {
        ensure!(node.inputs.iter().all(|input| input.0 < self.widths.len()), "a value is read before it is made");
        match (&node.op, node.inputs.len()) {
            (&Op::Lookup(table), 0) => Ok(self.known(table)?.cols),
            (Op::State, 0) => Ok(self.graph.state_width()),
            (Op::Patches, 0) => self.patches(),
            (Op::Place(op), 0) => self.place(op),
            (&Op::Merge(group), 1) => self.merge(node, group),
            (Op::Grams(op), 0) => self.grams(op),
            (Op::Blend(op), 1) => self.blend(node, op),
            (Op::Recall(op), 2) => self.recall(node, op),
            (&Op::Norm(norm), 1) => {
                let width = self.width_of(node, 0);
                let run = self.known(norm.weight)?.cols;
                let is_in_runs = run.is_multiple_of(SPAN) && width.is_multiple_of(run) && width != self.width;
                self.norm(norm, if is_in_runs { run } else { width }).map(|()| width)
            }
            (&Op::Linear(matrix), 1) => {
                let rows = self.known(matrix)?.rows;
                self.shape(matrix, rows, self.width_of(node, 0)).map(|()| rows)
            }
            (&Op::Map(map), count) if count == map.inputs() => self.map(node, map),
            (Op::Attend(op @ Attend { indexer: None, .. }), 1..=3) => self.attend(node, op),
            (Op::Attend(op @ Attend { indexer: Some(indexer), .. }), 5) => {
                self.attend(node, op).and_then(|width| self.indexer(node, op, indexer).map(|()| width))
            }
            (Op::Latent(op), 2) => self.latent(node, op),
            (Op::Conv(op), 1) => self.conv(node, op),
            (Op::Scan(op), 4) => self.scan(node, op),
            (Op::Route(op), 1) => self.route(node, op),
            (Op::Mlp(op), 1..=2) => self.mlp(node, op),
            (_, count) => {
                Err(ModelError::Inconsistent(format!("an operation of layer {} has {count} inputs", node.layer)))
            }
        }
    }

    fn width_of(&self, node: &Node, input: usize) -> usize {
        self.widths[node.inputs[input].0]
    }

    /// Blames the matrix that made the input, if one did.
    fn input(&self, node: &Node, input: usize, width: usize) -> Checked {
        if let Op::Linear(matrix) = self.entry.node(node.inputs[input]).op {
            return self.shape(matrix, width, self.known(matrix)?.cols);
        }
        let found = self.width_of(node, input);
        ensure!(found == width, "a value of layer {} is {found} wide, and should be {width}", node.layer);
        Ok(())
    }

    fn map(&self, node: &Node, map: Pointwise) -> Checked<usize> {
        let whole = self.width_of(node, 0);
        let has_runs = |run: usize| run.is_multiple_of(SPAN) && whole.is_multiple_of(run);
        match map {
            Pointwise::Add | Pointwise::Gate(_) => self.input(node, 1, whole)?,
            Pointwise::Scale(number) | Pointwise::SoftCap(number) => {
                ensure!(is_positive(number), "a multiplier of it is {number}");
            }
            Pointwise::ScaleBy(number) => self.shape(number, 1, 1)?,
            Pointwise::Shift(vector) | Pointwise::ScaleEach(vector) => self.shape(vector, 1, whole)?,
            Pointwise::Gelu { .. } => {}
            // Neither may change the zeros that pad a row.
            Pointwise::Centre => {
                ensure_supported!(whole.is_multiple_of(SPAN), "it is {whole} wide, not a multiple of {SPAN}");
            }
            Pointwise::Clamp(bounds @ [low, high]) => {
                let keeps_zeros = whole.is_multiple_of(SPAN) || (low..=high).contains(&0.0);
                ensure!(low.is_finite() && high.is_finite() && low <= high && keeps_zeros, "it has bounds {bounds:?}");
            }
            Pointwise::Slice { start, width } => {
                ensure!(width > 0 && start.saturating_add(width) <= whole, "it takes channels that a value lacks");
                let is_aligned = start.is_multiple_of(SPAN) && width.is_multiple_of(SPAN);
                ensure_supported!(is_aligned, "it takes {width} channels of a value, not a multiple of {SPAN}");
                return Ok(width);
            }
            Pointwise::Repeat(times) => {
                ensure_supported!(
                    (1..=SPAN).contains(&times) && whole.is_multiple_of(SPAN),
                    "it has {times} streams of {whole}"
                );
                ensure!(whole <= MAX_DIMENSION, "a value of layer {} is {whole} wide", node.layer);
                return Ok(times * whole);
            }
            Pointwise::Weigh { run } => {
                ensure!(has_runs(run) && whole / run <= self.width_of(node, 1), "its streams lack weights");
            }
            Pointwise::NormEach { norm, run } => {
                ensure!(has_runs(run), "a value of layer {} is not in runs of {run}", node.layer);
                self.norm(norm, whole)?;
            }
            Pointwise::AddAt { start, width } => {
                self.map(node, Pointwise::Slice { start, width })?;
                self.input(node, 1, width)?;
            }
        }
        Ok(whole)
    }

    fn write(&mut self, id: StoreId, head_width: usize) -> Checked<Store> {
        ensure!(self.written.get(id.0) == Some(&None), "store {} is missing, or is written twice", id.0);
        self.written[id.0] = Some(head_width);
        Ok(self.graph.store(id))
    }

    fn write_slot(&mut self, id: StoreId) -> Checked {
        ensure!(self.write(id, 0)? == Store::Slot, "store {} is of the wrong kind", id.0);
        Ok(())
    }

    fn rotated_channels(&self, id: RotaryId) -> Checked<usize> {
        ensure!(id.0 < self.graph.rotaries.len(), "there is no rotation {}", id.0);
        Ok(2 * self.graph.rotary(id).frequencies.len())
    }

    fn attend(&mut self, node: &Node, op: &Attend) -> Checked<usize> {
        let &Attend { heads, head_width, scale, .. } = op;
        let inputs = node.inputs.len().min(3);
        ensure!((1..=MAX_HEAD_WIDTH).contains(&head_width), "its heads are {head_width} wide");
        ensure_supported!(head_width.is_multiple_of(2), "its heads are {head_width} wide, which is odd");
        if inputs > 1 {
            self.write(op.store, head_width)?;
        }
        let is_stored = self.written.get(op.store.0) == Some(&Some(head_width));
        ensure!(is_stored, "layer {} attends to keys that no layer has stored", node.layer);
        let store = self.graph.store(op.store);
        let kv_heads = store.heads();
        let grouped = (1..=MAX_DIMENSION).contains(&heads) && heads.is_multiple_of(kv_heads);
        ensure!(grouped, "{heads} query heads cannot share {kv_heads} key heads");
        ensure!(store.window().is_none_or(|tokens| (1..1 << 30).contains(&tokens)), "its window is {store:?}");
        let rotated = self.rotated_channels(op.rotary)?;
        ensure!(rotated <= head_width, "it rotates {rotated} channels of a head of {head_width}");
        ensure!(is_positive(scale), "its attention scale is {scale}");
        ensure!(op.value_norm.is_none_or(is_positive), "a norm's epsilon is {:?}", op.value_norm);
        let is_sound = |slope, interval| is_positive(slope) && (1..=u32::MAX as usize).contains(&interval);
        ensure!(op.ramp.is_none_or(|ramp| is_sound(ramp.slope, ramp.interval)), "its queries grow by {:?}", op.ramp);
        ensure_supported!(!op.gated || op.biases.is_empty(), "its attention has both gates and biases");
        let is_whole = |count: usize, wanted: usize| count == 0 || count == wanted;
        let is_alike = op.norms.windows(2).all(|pair| pair[0].epsilon == pair[1].epsilon);
        let has_all = is_whole(op.biases.len(), inputs) && is_whole(op.norms.len(), inputs.min(2));
        ensure!(has_all && is_alike, "the biases or norms of layer {} do not fit its attention", node.layer);

        let widths = [heads, kv_heads, kv_heads].map(|count| count * head_width);
        self.input(node, 0, if op.gated { 2 * widths[0] } else { widths[0] })?;
        (1..inputs).try_for_each(|input| self.input(node, input, widths[input]))?;
        op.biases.iter().zip(widths).try_for_each(|(&bias, cols)| self.shape(bias, 1, cols))?;
        op.norms.iter().try_for_each(|&norm| self.norm(norm, head_width))?;
        op.sinks.iter().try_for_each(|&sinks| self.shape(sinks, 1, heads))?;
        Ok(widths[0])
    }

    fn latent(&mut self, node: &Node, op: &Latent) -> Checked<usize> {
        let &Latent { heads, scale, .. } = op;
        ensure!((1..=MAX_DIMENSION).contains(&heads) && is_positive(scale), "it has {heads} heads of scale {scale}");
        ensure!(self.write(op.store, 0)? == Store::Paged { heads: 1 }, "store {} is of the wrong kind", op.store.0);
        let turned = self.rotated_channels(op.rotary)?;
        let latent = self.known(op.norm.weight)?.cols;
        let own = self.known(op.absorb)?.cols;
        let values = self.known(op.expand)?.rows.div_ceil(heads);
        for width in [turned, latent, own, values] {
            let fits = width.is_multiple_of(SPAN) && (1..=MAX_HEAD_WIDTH / 4).contains(&width);
            ensure_supported!(fits, "a part of its heads is {width} wide, not a multiple of {SPAN} up to 1024");
        }
        ensure_supported!(
            ![op.absorb, op.expand].iter().any(|&id| self.graph.tensor(id).folded),
            "its latent is folded"
        );
        self.norm(op.norm, latent)?;
        self.shape(op.absorb, heads * latent, own)?;
        self.shape(op.expand, heads * values, latent)?;
        self.input(node, 0, heads * (own + turned))?;
        self.input(node, 1, latent + turned).map(|()| heads * values)
    }

    fn taps(&self, id: TensorId, channels: usize) -> Checked {
        let taps = self.known(id)?.cols;
        let (least, most) = TAPS.into_inner();
        ensure_supported!(TAPS.contains(&taps), "its convolution has {taps} taps, not {least} to {most}");
        self.shape(id, channels, taps)
    }

    fn conv(&mut self, node: &Node, op: &Conv) -> Checked<usize> {
        self.write_slot(op.store)?;
        let channels = self.known(op.taps)?.rows;
        ensure_supported!(channels.is_multiple_of(SPAN), "it convolves {channels} channels, not a multiple of {SPAN}");
        self.taps(op.taps, channels)?;
        self.input(node, 0, 3 * channels).map(|()| channels)
    }

    fn scan(&mut self, node: &Node, op: &Scan) -> Checked<usize> {
        let &Scan { key_heads, value_heads, key_width, value_width, .. } = op;
        self.write_slot(op.store)?;
        let grouped = (1..=MAX_DIMENSION).contains(&value_heads) && value_heads.is_multiple_of(key_heads);
        ensure!(grouped, "{value_heads} value heads cannot share {key_heads} key heads");
        for width in [key_width, value_width] {
            ensure_supported!(
                (1..=MAX_STATE_WIDTH).contains(&width) && width.is_multiple_of(SPAN),
                "its DeltaNet heads are {width} wide, not a multiple of {SPAN} up to {MAX_STATE_WIDTH}"
            );
        }
        let values = value_heads * value_width;
        let channels = 2 * key_heads * key_width + values;
        for (input, width) in [channels, values, value_heads, value_heads].into_iter().enumerate() {
            self.input(node, input, width)?;
        }
        self.taps(op.convolution, channels)?;
        self.shape(op.decay, 1, value_heads)?;
        self.shape(op.step_bias, 1, value_heads)?;
        self.norm(op.norm, value_width).map(|()| values)
    }

    fn route(&self, node: &Node, op: &Route) -> Checked<usize> {
        let &Route { count, used, factor, .. } = op;
        ensure!((1..=count).contains(&used), "it uses {used} of {count} experts");
        check_expert_count(count)?;
        ensure_supported!(used <= MAX_EXPERTS_USED, "a token uses {used} experts, and the limit is {MAX_EXPERTS_USED}");
        ensure!(is_positive(factor), "a multiplier of it is {factor}");
        let preference = if let Scoring::Sigmoid { preference } = op.scoring { preference } else { None };
        [op.bias, preference, op.scales].into_iter().flatten().try_for_each(|vector| self.shape(vector, 1, count))?;
        self.input(node, 0, count).map(|()| count)
    }

    fn mlp(&self, node: &Node, op: &Mlp) -> Checked<usize> {
        let width = self.width;
        self.input(node, 0, width)?;
        if node.inputs.len() == 1 {
            ensure!(op.biases.is_none() && op.shared.is_none(), "a dense layer has the parts of experts");
            return self.ffn(op.ffn, 1).map(|()| width);
        }
        let count = self.width_of(node, 1);
        let is_routed = matches!(self.entry.node(node.inputs[1]).op, Op::Route(_));
        ensure!(is_routed, "the experts of layer {} have no router", node.layer);
        self.ffn(op.ffn, count)?;
        let down = self.known(op.ffn.down)?;
        let (neurons, block) = (down.cols, down.layout.block_cols());
        ensure_supported!(neurons.is_multiple_of(block), "its experts are {neurons} wide, not a multiple of {block}");
        for (bias, cols) in op.biases.into_iter().flat_map(Ffn::tensors).zip([neurons, neurons, width]) {
            self.shape(bias, count, cols)?;
        }
        if let Some(shared) = op.shared {
            self.ffn(shared.ffn, 1)?;
            shared.gate.iter().try_for_each(|&gate| self.shape(gate, 1, width))?;
        }
        Ok(width)
    }

    /// The tensors hold the rows of `count` networks.
    fn ffn(&self, ffn: Ffn, count: usize) -> Checked {
        let neurons = self.known(ffn.gate)?.rows.div_ceil(count);
        self.shape(ffn.gate, count * neurons, self.width)?;
        self.shape(ffn.up, count * neurons, self.width)?;
        self.shape(ffn.down, count * self.width, neurons)
    }

    fn norm(&self, norm: Norm, width: usize) -> Checked {
        ensure!(is_positive(norm.epsilon), "a norm's epsilon is {}", norm.epsilon);
        self.shape(norm.weight, 1, width)
    }

    fn shape(&self, id: TensorId, rows: usize, cols: usize) -> Checked {
        let Tensor { name, rows: has_rows, cols: has_cols, .. } = self.known(id)?;
        let fits = (*has_rows, *has_cols) == (rows, cols);
        ensure!(fits, "tensor {name:?} is {has_rows} × {has_cols}, and should be {rows} × {cols}");
        Ok(())
    }

    fn known(&self, id: TensorId) -> Checked<&Tensor> {
        let missing = || ModelError::Inconsistent(format!("there is no tensor {}", id.0));
        self.graph.tensors.get(id.0 as usize).ok_or_else(missing)
    }
}

pub fn check_expert_count(count: usize) -> Result<(), ModelError> {
    ensure_supported!(count <= MAX_EXPERTS, "a layer has {count} experts, and the limit is {MAX_EXPERTS}");
    Ok(())
}

fn check_tensor(Tensor { name, layout, rows, cols, .. }: &Tensor, most_rows: usize) -> Result<(), ModelError> {
    let sized = (1..=most_rows).contains(rows) && (1..=MAX_DIMENSION).contains(cols);
    ensure!(sized, "tensor {name:?} is {rows} × {cols}, and each side must be from 1 to {MAX_DIMENSION}");
    if let Layout::Coded(coding) = layout {
        ensure!(coding.is_valid(), "tensor {name:?} has an invalid layout");
        ensure!(cols.is_multiple_of(coding.block_cols()), "tensor {name:?} is not a whole number of blocks wide");
    }
    Ok(())
}

fn is_positive(number: f32) -> bool {
    number.is_finite() && number > 0.0
}
