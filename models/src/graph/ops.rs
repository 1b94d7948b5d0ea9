//! The operations of a graph. Each says what its inputs are, in their order.

use kernels_ir::grams::Hashing;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TensorId(pub u32);

/// The result of the node at this place in its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ValueId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RotaryId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreId(pub usize);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    /// The token's row of a table. It has no input.
    Lookup(TensorId),
    Norm(Norm),
    /// The product of a matrix with its input.
    Linear(TensorId),
    Map(Pointwise),
    Attend(Attend),
    Latent(Latent),
    Conv(Conv),
    Scan(Scan),
    Route(Route),
    Mlp(Mlp),
    /// For a drafter: the model's [`super::Entry::carried`] value at the row's position. After its first guess, it is the
    /// drafter's own in place of that. It has no input.
    State,
    Grams(Grams),
    Blend(Blend),
    Recall(Recall),
    /// For an encoder of images: each row's pixels. It has no input.
    Patches,
    Place(Place),
    /// Puts each run of so many rows side by side, as one row.
    Merge(usize),
}

/// What a table holds for the row's place in its text or its image. It has no input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub table: TensorId,
    pub by: Placing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placing {
    Position,
    /// The second row for the second of a pair of texts, if the table has one.
    Segment,
    /// The table is a square, which is stretched bilinearly from corner to corner of the image.
    Grid,
    /// The sum of a row of its first half for the patch's column, and one of its second for the patch's row.
    Axes,
}

/// Which positions a row attends to, within any window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sight {
    /// Its own, and those before it.
    #[default]
    Earlier,
    /// Those, and for the row of an image the rest of that.
    Images,
    /// All of its text or its image.
    Whole,
}

impl Sight {
    fn is_earlier(&self) -> bool {
        *self == Self::Earlier
    }
}

/// The rows of a table that the last few tokens choose, side by side. It has no input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grams {
    pub table: TensorId,
    pub hashing: Hashing,
}

/// Makes one stream of several, which its input has one after another.
///
/// With `n` for the input under [`Pointwise::NormEach`], it is the mean over the streams of
/// `n × sigmoid(up(silu(down(n) / streams)))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blend {
    pub streams: usize,
    pub norm: Norm,
    pub down: TensorId,
    pub up: TensorId,
    /// With this the result has one more span, which starts with `2 × sigmoid(inject(n) / streams)`.
    pub inject: Option<TensorId>,
}

/// What each of several streams takes from a row of [`Grams`]. It reads the streams, and then that.
///
/// With `s` for the product of a stream and its key, both normalised, over the root of their width, the stream takes
/// `v = value × sigmoid(sign(s) × sqrt(|s|))`. The result is `v + silu(convolve(normalise(v)))`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recall {
    pub streams: usize,
    pub key: TensorId,
    pub value: TensorId,
    /// For the streams, the keys and `v`, each as [`Pointwise::NormEach`].
    pub norms: [Norm; 3],
    /// As a [`Conv`]'s, for tokens that are `dilation` apart.
    pub taps: TensorId,
    pub dilation: usize,
    pub store: StoreId,
}

/// Lets attention see only the best blocks of tokens, and the last one while it is unfinished.
///
/// A block's key is the mean of its tokens', normalised, and turned to its first position. Its score is the sum of its
/// positive products with the queries, which are normalised and turned too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Indexer {
    pub heads: usize,
    /// In tokens, like the next.
    pub block: usize,
    pub budget: usize,
    /// For a query, and for a key.
    pub norms: [Norm; 2],
}

impl Indexer {
    /// The only size of block that kernels have.
    pub const BLOCK: usize = 4;
}

/// `x / sqrt(mean(x²) + epsilon) × weight`, for each run of channels that is as wide as the weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub weight: TensorId,
    pub epsilon: f32,
}

/// What is done to each channel of the first input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pointwise {
    /// Adds the second input.
    Add,
    /// Gates the second input with it.
    Gate(Activation),
    Scale(f32),
    /// Multiplies it by a tensor of one number.
    ScaleBy(TensorId),
    /// Adds a vector.
    Shift(TensorId),
    /// `cap × tanh(x / cap)`.
    SoftCap(f32),
    /// Keeps only these channels.
    Slice {
        start: usize,
        width: usize,
    },
    /// Has them all so many times, one after another.
    Repeat(usize),
    /// Multiplies each run of so many channels by one channel of the second input, in turn.
    Weigh {
        run: usize,
    },
    /// Adds the second input to these channels.
    AddAt {
        start: usize,
        width: usize,
    },
    /// Normalises each run of so many channels by itself. The weight covers them all.
    NormEach {
        norm: Norm,
        run: usize,
    },
    /// Takes the row's mean from it.
    Centre,
    /// By the error function, or else by its approximation with `tanh`.
    Gelu {
        is_exact: bool,
    },
    /// Holds it between the two.
    Clamp([f32; 2]),
    /// Multiplies it by a vector.
    ScaleEach(TensorId),
}

impl Pointwise {
    pub fn inputs(self) -> usize {
        if matches!(self, Self::Add | Self::Gate(_) | Self::Weigh { .. } | Self::AddAt { .. }) { 2 } else { 1 }
    }
}

/// How a `gate` acts on an `up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// `gate × sigmoid(gate) × up`.
    Silu,
    /// `gelu(gate) × up`, with GELU's approximation by `tanh`.
    Gelu,
    /// `gate × sigmoid(1.702 × gate) × (up + 1)`, where `gate` is held below 7 and `up` within ±7.
    ClampedSilu,
}

/// Attention with grouped queries. Biases come first, then the norms of each head, then the rotation.
///
/// It reads queries, keys and values. Without values, the keys as they arrive are the values too. With queries alone, it
/// attends to what an earlier node has stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attend {
    /// A multiple of the store's. Each key head serves a run of them.
    pub heads: usize,
    pub head_width: usize,
    /// Multiplies the scores.
    pub scale: f32,
    pub store: StoreId,
    pub rotary: RotaryId,
    /// One for each input, or none.
    pub biases: Vec<TensorId>,
    /// For the queries, and then for any keys, or none.
    pub norms: Vec<Norm>,
    /// The epsilon of the values' norm, which has no weights.
    pub value_norm: Option<f32>,
    /// Whether each head's queries are followed by gates, whose sigmoids multiply its result.
    pub gated: bool,
    /// For each head, one more score in its softmax, which has no value.
    pub sinks: Option<TensorId>,
    pub ramp: Option<Ramp>,
    /// With this, two more inputs follow the values: its queries and its key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub indexer: Option<Indexer>,
    #[serde(default, skip_serializing_if = "Sight::is_earlier")]
    pub sight: Sight,
}

/// Multiplies the queries by `1 + slope × ln(1 + floor(position / interval))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ramp {
    pub slope: f32,
    pub interval: usize,
}

/// Attention in which all heads read one latent vector for each position. It reads queries, and then keys.
///
/// A key is the latent and then the channels that turn. A query head has its own channels, and then as many that turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latent {
    pub heads: usize,
    pub scale: f32,
    pub store: StoreId,
    pub rotary: RotaryId,
    /// For the latent.
    pub norm: Norm,
    /// For each head, the matrix from its query's own channels to the latent's.
    pub absorb: TensorId,
    /// For each head, the matrix from its mix of latents to its result.
    pub expand: TensorId,
}

/// `c × convolve(b × x)` over time. Its input is all of `b`, then `c`, then `x`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    pub store: StoreId,
    /// A row for each channel, with the oldest token's first.
    pub taps: TensorId,
}

/// Gated DeltaNet: linear attention with a matrix of state for each value head.
///
/// It reads all queries, keys and values in one input, then `gate`, and then `beta` and `alpha`, which have a number for
/// each value head. The first is convolved over time and passed through SiLU, and each query and key head is scaled to
/// length 1. Value head `h` reads key head `h % key_heads`. For each token its state decays by
/// `exp(decay × softplus(alpha + step_bias))`, and moves by `sigmoid(beta)` toward giving the value for the key. What
/// it gives for the query, over `sqrt(key_width)`, is normalised and multiplied by `silu(gate)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub store: StoreId,
    /// A row of taps for each channel of the first input, the oldest token's first.
    pub convolution: TensorId,
    /// A vector with a negative number for each value head.
    pub decay: TensorId,
    pub step_bias: TensorId,
    /// For one value head.
    pub norm: Norm,
    /// Whether its result has the value heads of each key head together.
    pub groups_heads: bool,
    /// Whether the result is multiplied by `sigmoid(gate)` instead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_sigmoid_gate: bool,
}

/// Turns a score for each expert into a weight, which is 0 for all but the `used` that rank highest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub count: usize,
    pub used: usize,
    /// Is added to the scores first.
    pub bias: Option<TensorId>,
    pub scoring: Scoring,
    /// Whether the chosen experts' weights are scaled to add up to 1.
    pub renormalise: bool,
    /// Multiplies each weight after that, as do the `scales`, which are one for each expert.
    pub factor: f32,
    pub scales: Option<TensorId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scoring {
    Softmax,
    /// The `preference` is added to the sigmoids to rank them, and has no part in the weights.
    Sigmoid {
        preference: Option<TensorId>,
    },
}

/// `down(activation(gate(x), up(x)))`. With the weights of a [`Route`] as a second input, it is that sum of experts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mlp {
    /// Each tensor holds every expert's rows, one expert after another.
    pub ffn: Ffn,
    pub activation: Activation,
    /// Only experts have these. Each has a row for each expert.
    pub biases: Option<Ffn>,
    /// One more expert, which every token uses.
    pub shared: Option<SharedExpert>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ffn {
    pub gate: TensorId,
    pub up: TensorId,
    pub down: TensorId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedExpert {
    pub ffn: Ffn,
    /// One row. The sigmoid of its product with the input multiplies the result.
    pub gate: Option<TensorId>,
}

impl Route {
    /// By the softmax, renormalised.
    pub fn plain(count: usize, used: usize) -> Self {
        Self { count, used, bias: None, scoring: Scoring::Softmax, renormalise: true, factor: 1.0, scales: None }
    }
}

impl Mlp {
    pub fn plain(ffn: Ffn, activation: Activation) -> Self {
        Self { ffn, activation, biases: None, shared: None }
    }

    /// The matrices that read its input.
    pub fn readers(&self) -> Vec<TensorId> {
        let shared =
            self.shared.iter().flat_map(|shared| [shared.ffn.gate, shared.ffn.up].into_iter().chain(shared.gate));
        [self.ffn.gate, self.ffn.up].into_iter().chain(shared).collect()
    }
}

impl Ffn {
    pub fn tensors(self) -> [TensorId; 3] {
        [self.gate, self.up, self.down]
    }
}
