//! The operations that schedules are made of, with the names of their parameters.
//!
//! The compiler binds parameters by name. Besides those listed, a kernel may take `table`, the step table, and any
//! name that starts with `work`, which is scratch memory that lasts for the operation.
//!
//! Rows of f32 lie one after another, each [`padded`] to whole spans, with zeros in the padding. An *activation* is
//! what a product reads, in the [`Forms`] that its weights call for: `NAME_float` has such rows of f32, and
//! `NAME_coded` has 8-bit codes with a scale for each span, arranged as the back end likes.

use kernels_ir::layout::{Layout, SPAN, padded};
use kernels_ir::{Builder, Int, Pointer};

pub use crate::cache::CacheType;

/// The rows that an operation covers. It reads and writes only as many as the step table says there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub capacity: usize,
    /// Whether these are the rows that want logits, and not all the rows of the step.
    pub wanted: bool,
}

/// Which forms of an activation are needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Forms {
    pub float: bool,
    pub coded: bool,
}

/// Looks up each row's token in the packed matrix `weights`, and writes it to `out`. A token past the end counts as the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Embed {
    pub rows: Rows,
    pub layout: Layout,
    pub vocabulary: usize,
    pub width: usize,
    /// What is undone on each row. Only the CPU does that.
    pub fold: Option<Fold>,
    pub tokens: Tokens,
}

/// Where an [`Embed`] finds its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tokens {
    Table,
    /// In `picks`, as a [`Pick`] left them.
    Picked,
    /// The same, and `weights` has just one tile for each row, which holds its token.
    Fetched,
}

/// Writes to `list` the gather that brings a lookup of [`Tokens::Fetched`] its tiles. Only a GPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListTiles(pub Embed);

/// Picks a token for each row of `logits` by its row of `orders`, into `picks`. [`kernels_ir::picks`] has their forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pick {
    pub rows: Rows,
    pub width: usize,
}

/// Multiplies a row by the f32 vector `signs`, and then each block of it by Sylvester's Hadamard matrix over
/// `sqrt(block)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fold {
    /// A power of two, and whole spans.
    pub block: usize,
}

/// Transforms `in_float` into the activation `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hadamard {
    pub rows: Rows,
    pub width: usize,
    pub fold: Fold,
    pub forms: Forms,
}

/// Writes to `angles`, for each row and pair, the cosine and the sine of `(position + ahead) × frequencies[pair]`, each times
/// the magnitude. Its rows are not padded. Only the CPU runs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Angles {
    pub rows: Rows,
    pub pairs: usize,
    pub magnitude: f32,
    pub ahead: usize,
    /// Whether the position is the spot's turn, and with the spot's row or column added where `axes[pair]` is 1 or 2.
    pub has_axes: bool,
}

/// Turns `in_float` into `out_coded`. Only the CPU runs it, on what a GPU hands over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantise {
    pub rows: Rows,
    pub width: usize,
}

/// Sums the rows of `addend0`, `addend1` and so on, in that order, into those of `out`. Only a GPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Add {
    pub rows: Rows,
    pub width: usize,
    pub addends: usize,
    /// Whether to add to `out`, and not overwrite it.
    pub accumulate: bool,
}

/// Writes to the rows of `peaks` the largest of each whole `block` of the rows of `logits`. Only a GPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peaks {
    pub rows: Rows,
    pub width: usize,
    /// Whole spans.
    pub block: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub layout: Layout,
    pub rows: usize,
}

/// Multiplies the activation `in` by the packed matrices `weights0`, `weights1` and so on.
///
/// A row of `out` holds each matrix's results in turn, each padded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub rows: Rows,
    pub cols: usize,
    pub matrices: Vec<Matrix>,
    /// Whether to add to `out`, and not overwrite it.
    pub accumulate: bool,
    /// With these there is one matrix.
    pub groups: Option<Groups>,
}

/// Equal runs of a matrix's rows, each of which reads its own columns of the input. All are whole spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    pub count: usize,
    /// Run `i` reads from column `first + i × stride` of `count × stride`.
    pub first: usize,
    pub stride: usize,
}

/// How a `gate` acts on an `up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `silu(gate) × up`.
    Silu,
    /// As [`kernels_ir::BlockOp::GeGlu`].
    Gelu,
    /// As [`kernels_ir::BlockOp::ClampedSwiGlu`].
    ClampedSilu,
}

/// Gates `weights1 × in` with `weights0 × in`, into the activation `out`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gated {
    pub rows: Rows,
    pub cols: usize,
    pub neurons: usize,
    pub gate: Layout,
    pub up: Layout,
    pub activation: Activation,
    pub forms: Forms,
}

/// Everything between the product that gives `qkv` and the one that reads the activation `out`.
///
/// It adds `bias`, which is laid out as a row of `qkv`; normalises each query and key head, with the f32 vectors
/// `query_norm` and `key_norm`; turns them by `angles`; stores keys and values in `cache`; and attends. Rows of
/// one step see each other's keys. It may overwrite `qkv`.
///
/// The back end arranges `cache` as it likes, with an extent for each page. The cache starts as zeros, and a page
/// that is used again keeps its old contents. A *ring* has pages of its own, in each slot of `ring`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub rows: Rows,
    /// Whether the rows are consecutive positions of one sequence, as in prefill.
    pub one_sequence: bool,
    /// With none, it only stores the keys and the values.
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    pub given: Given,
    pub scale: f32,
    /// A slope and an interval. Queries grow by `1 + slope × ln(1 + floor(position / interval))`.
    pub ramp: Option<(f32, usize)>,
    /// How many positions a row sees, its own among them, if not all.
    pub window: Option<usize>,
    pub sight: Sight,
    /// The pages of a ring, if that is where keys and values are. They hold the window and a step's rows.
    pub ring_pages: Option<usize>,
    /// With this, a row sees only the blocks that a [`crate::index::Index`] with so many at most has put in `chosen`.
    pub chosen: Option<usize>,
    /// Whether the f32 vector `sinks` has one more score for each head's softmax.
    pub sinks: bool,
    pub bias: bool,
    /// The epsilon of the values' norm, if there is one. It has no weights.
    pub value_norm: Option<f32>,
    /// The epsilon of the head norms, if there are any.
    pub head_norm: Option<f32>,
    pub rotary_pairs: usize,
    /// Whether pair `i` is channels `2i` and `2i + 1`, and not `i` and `i + rotary_pairs`.
    pub adjacent_pairs: bool,
    /// Whether a row of `qkv` ends with a gate for each query channel, whose sigmoid multiplies the result.
    pub gated: bool,
    pub cache: CacheType,
    pub forms: Forms,
}

/// What a row's spot says of the positions that it sees; see [`kernels_ir::table::SIGHT`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sight {
    /// Whether it sees none before its own text.
    pub is_bounded: bool,
    /// Whether it sees the rest of its text or image, which has been stored.
    pub sees_ahead: bool,
}

/// What a row of `qkv` has after its queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Given {
    /// Another operation has stored them.
    Nothing,
    /// They serve as the values too, without their norm and rotation.
    Keys,
    KeysAndValues,
}

/// `c × convolve(b × x)` over time, into the activation `out`. A row of `projected` is `b`, `c` and `x`.
///
/// `taps` holds so many floats for each channel, the oldest row's first. `history` is as a [`DeltaNet`]'s `state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Convolution {
    pub rows: Rows,
    /// Whole spans.
    pub channels: usize,
    /// At least 2.
    pub taps: usize,
    /// With this it is `skipped + silu(convolve(projected))` instead, over rows that are so far apart.
    pub dilation: Option<usize>,
    pub forms: Forms,
}

/// Chooses each row's experts: the `used` largest of its first `experts` floats in `scores`, earlier ones first in a tie.
///
/// A row of `choices` has, for each, largest first, the expert as a `u32` and its weight as an `f32`. The weights are
/// the softmax of the scores: over the chosen experts with `renormalise`, and otherwise over all. Whatever the scores
/// hold, even NaN, the experts are distinct and exist.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub rows: Rows,
    pub experts: usize,
    pub used: usize,
    pub renormalise: bool,
    /// Floats in a row of `scores`.
    pub scores_width: usize,
    /// Whether the f32 vector `bias` is first added to the scores.
    pub bias: bool,
    pub scoring: Scoring,
    /// Multiplies each weight in the end, as does the f32 vector `scales`, if there is one.
    pub factor: f32,
    pub scales: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    /// Each score's sigmoid takes its exponential's place, and only `renormalise` divides by a sum. They are ranked
    /// with the f32 vector `preference` added, if there is one.
    Sigmoid {
        preference: bool,
    },
}

/// Stands for the expert of a choice that another device computes.
pub const NO_EXPERT: u32 = u32::MAX;

/// The shape of a layer's experts. In memory each is its packed `gate`, `up` and `down`, at [`Self::offsets`], and
/// then any biases of those, as padded f32 vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bank {
    pub experts: usize,
    /// Choices in a row.
    pub used: usize,
    pub width: usize,
    /// In each expert.
    pub neurons: usize,
    pub gate: Layout,
    pub up: Layout,
    pub down: Layout,
    pub activation: Activation,
    pub has_biases: bool,
    /// What the neurons go through before `down`.
    pub fold: Option<Fold>,
}

/// The weighted sum of each row's `choices` of the experts in `weights`, applied to the activation `in`, into the rows
/// of `out`. Choices of [`NO_EXPERT`] add nothing. Only the CPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Experts {
    pub rows: Rows,
    pub bank: Bank,
    /// Whether to add to `out`, and not overwrite it.
    pub accumulate: bool,
}

/// Adds the rows of `shared` to those of `out`, through their gates. Only the CPU runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddShared {
    pub rows: Rows,
    pub width: usize,
    pub gate: Option<SharedGate>,
}

/// The float of each row of `scores` whose sigmoid multiplies a shared expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedGate {
    pub at: usize,
    pub scores_width: usize,
}

/// Gated DeltaNet, between the product that gives `projected` and the one that reads the activation `out`.
///
/// A row of `projected` has four padded runs, at [`Self::offsets`]: the queries, keys and values of all heads, in
/// that order; a gate `z` for each value channel; a `beta` for each value head; and an `alpha` for each.
///
/// 1. Each channel of the first run is convolved with its last `taps` rows, and passed through SiLU. `convolution`
///    holds `taps` floats for each channel, the oldest row's first.
/// 2. Each query and key head becomes `x / sqrt(sum(x²) + 1e-6)`. Queries are then divided by `sqrt(key_width)`.
/// 3. Value head `h` reads key head `h % key_heads`, and keeps a matrix `S` of `key_width × value_width`:
///    `S *= exp(decay[h] × softplus(alpha + step_bias[h]))`, then `S += k ⊗ (v − Sᵀk) × sigmoid(beta)`, and `o = Sᵀq`.
/// 4. Each head of `o` is RMS-normalised with the f32 vector `norm`, and multiplied by `silu(z)`.
///
/// The back end arranges `state` as it likes, in one run of bytes for each slot. A row's slot is its
/// [`kernels_ir::table::SEQUENCE`]. The rows of a sequence are adjacent and consecutive, and position 0 starts from
/// zeros, whatever the slot holds. It may overwrite `projected`.
///
/// [`kernels_ir::table::TENTATIVE`] rows leave the matrices as they are, and their inputs go to the slot's *journal*. A
/// step first takes in the journal's rows that lie before its own, so it may start after any of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNet {
    pub rows: Rows,
    /// Whether all the rows belong to one sequence, as in prefill.
    pub one_sequence: bool,
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of 32, up to 256, as `value_width` is.
    pub key_width: usize,
    pub value_width: usize,
    /// From 2 to 8.
    pub taps: usize,
    pub epsilon: f32,
    /// Whether `out` has the value heads of each key head together.
    pub groups_heads: bool,
    /// Whether the gate's sigmoid multiplies the result, and not its SiLU.
    pub has_sigmoid_gate: bool,
    pub forms: Forms,
}

impl Fold {
    pub(crate) fn factor(self) -> f32 {
        (self.block as f32).sqrt().recip()
    }
}

impl Bank {
    /// The name and the forms of the activation that `gate` and `up` make. A fold turns it into what `down` reads.
    pub(crate) fn gated_output(&self, for_down: &'static str) -> (&'static str, Forms) {
        if self.fold.is_some() { ("work_neurons", Forms::FLOAT) } else { (for_down, Forms::read_by([self.down])) }
    }

    /// Where each part of an expert ends, in bytes: its three matrices, and then their biases.
    fn ends(&self) -> [usize; 6] {
        let size = |layout: Layout, rows, cols| layout.matrix_bytes(rows, cols).next_multiple_of(128);
        let bias = |rows: usize| if self.has_biases { 4 * padded(rows) } else { 0 };
        let [gate, up] = [self.gate, self.up].map(|layout| size(layout, self.neurons, self.width));
        let mut end = 0;
        [gate, up, size(self.down, self.width, self.neurons), bias(self.neurons), bias(self.neurons), bias(self.width)]
            .map(|len_bytes| {
                end += len_bytes;
                end
            })
    }

    /// Where `up` and `down` start in an expert, and its whole size, in bytes.
    pub fn offsets(&self) -> [usize; 3] {
        let [up, down, .., end] = self.ends();
        [up, down, end]
    }

    /// The biases of `gate`, `up` and `down` in an expert.
    pub(crate) fn biases<'k>(&self, expert: Pointer<'k>) -> [Option<Pointer<'k>>; 3] {
        let [_, _, gate, up, down, _] = self.ends();
        [gate, up, down].map(|offset| self.has_biases.then(|| expert + offset))
    }
}

impl DeltaNet {
    /// Where a value head's results lie among those of `out`.
    pub(crate) fn place_of<'k>(&self, head: Int<'k>) -> Int<'k> {
        let sharing = self.value_heads / self.key_heads;
        if self.groups_heads { head % self.key_heads * sharing + head / self.key_heads } else { head }
    }

    /// The channels that are convolved.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }

    /// Where `z`, `beta` and `alpha` start in a row of `projected`, and the row's length, in floats.
    pub fn offsets(&self) -> [usize; 4] {
        let beta = self.channels() + self.value_heads * self.value_width;
        [self.channels(), beta, beta + padded(self.value_heads), beta + 2 * padded(self.value_heads)]
    }
}

impl Forms {
    pub const FLOAT: Self = Self { float: true, coded: false };

    /// The forms that products with these weights read.
    pub fn read_by(layouts: impl IntoIterator<Item = Layout>) -> Self {
        let add = |forms: Self, layout: Layout| Self {
            float: forms.float || !layout.is_coded(),
            coded: forms.coded || layout.is_coded(),
        };
        layouts.into_iter().fold(Self::default(), add)
    }
}

impl Route {
    /// By the softmax, renormalised.
    pub fn plain(rows: Rows, experts: usize, used: usize) -> Self {
        let (scores_width, scoring) = (padded(experts), Scoring::Softmax);
        Self { rows, experts, used, renormalise: true, scores_width, bias: false, scoring, factor: 1.0, scales: false }
    }
}

impl Product {
    /// Channels in a row of `in`.
    pub fn in_width(&self) -> usize {
        self.groups.map_or(self.cols, |groups| groups.count * groups.stride)
    }

    /// The first span of `in` that a span of the results reads.
    pub(crate) fn first_span<'k>(&self, k: &'k Builder, result_span: Int<'k>) -> Int<'k> {
        let Some(Groups { count, first, stride }) = self.groups else { return k.int(0) };
        result_span / (self.matrices[0].rows / count / SPAN) * (stride / SPAN) + first / SPAN
    }

    /// Floats in a row of `out`.
    pub fn out_width(&self) -> usize {
        self.matrices.iter().map(|matrix| padded(matrix.rows)).sum()
    }
}

impl Attention {
    /// Where the keys and the values start in a row of `qkv`, and the row's length, in floats.
    pub fn qkv_offsets(&self) -> [usize; 3] {
        let (queries, keys) = (padded(self.heads * self.head_width), padded(self.kv_heads * self.head_width));
        let [values, end] = match self.given {
            Given::Nothing => [0, 0],
            Given::Keys => [0, keys],
            Given::KeysAndValues => [keys, 2 * keys],
        };
        [queries, queries + values, queries + end + if self.gated { queries } else { 0 }]
    }

    /// Where the gates start in a row of `qkv`, in floats.
    pub fn gate_offset(&self) -> Option<usize> {
        self.gated.then(|| self.qkv_offsets()[2] - padded(self.heads * self.head_width))
    }
}
