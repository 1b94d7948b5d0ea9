//! Coarse operations of CPU routines, which lower to micro-kernels or to portable vectors.

use serde::{Deserialize, Serialize};

use crate::layout::{Coding, FloatType, TILE_ROWS};

/// Each variant lists its addresses, then its counts.
///
/// Numbers in memory are f32 unless said otherwise, and addresses need only their alignment. A `len` counts floats and
/// is a multiple of 32. A stride counts bytes. A float operand is passed as its bits. A *strip* is two tiles of a packed
/// matrix, the second `tile_stride` after the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BlockOp {
    /// `out; len`: writes zeros.
    Clear,
    /// `out, in; rows, len, out_stride, in_stride, factor`: writes or adds `in × factor`.
    Scale { accumulate: bool },
    /// `out, in, weight; len, 1 / width, epsilon`: writes the RMS norm of `in`, times `weight`.
    Normalise,
    /// `out, in; spans, out_stride, in_stride`: turns each span of floats into a [`CodedSpan`].
    Quantise,
    /// `gate, up; len`: replaces `gate` by `silu(gate) × up`.
    SwiGlu,
    /// `scores, sums, state; len, sums_len`: one step of a softmax that sees its scores piece by piece.
    ///
    /// `state` holds the largest score so far, then the total of `exp(score - largest)`. The step updates both, replaces
    /// the scores by those exponentials, and rescales `sums` to the new largest score. A score of -∞ gives exactly 0.
    Softmax,
    /// `out, strip, in; rows, spans, tile_stride, span_stride`: writes [`Self::STRIP_ROWS`] products for each row.
    ///
    /// For each span, `in` has the rows' [`CodedSpan`]s side by side. The rows of `out` lie one after another.
    CodedProduct(Coding),
    /// `out, strip, in, ahead; rows, cols, tile_stride, out_stride, in_stride`: writes or adds [`Self::STRIP_ROWS`]
    /// products for each row.
    ///
    /// It reads exactly `cols` columns. `ahead` is only a hint: it is prefetched in step with `strip`.
    FloatProduct { float: FloatType, accumulate: bool },
    /// `at; len_bytes`: a hint that these bytes are read soon.
    Prefetch,
    /// `out, gate; len`: multiplies `out` by `sigmoid(gate)`.
    Gate,
    /// `out, in, weights; rows, len, taps, out_stride`: row `r` of `out` is the SiLU of the sum, over each tap `t`, of
    /// row `r + t` of `in` times row `t` of `weights`. The rows of those two lie one after another.
    Convolve,
    /// `matrix, values, pairs, rates; rows, key_width, value_stride`: the delta rule on a matrix `S` of `key_width` rows
    /// of 32 floats, for each row of the step in turn.
    ///
    /// A row has 32 `values` `v`, a query and then a key in `pairs`, and a decay and then a step in `rates`. It does
    /// `S *= decay` and `S += key ⊗ (v − Sᵀkey) × step`, and replaces `v` by `Sᵀquery`.
    DeltaRule,
    /// `out, strip, in, ahead; rows, cols, tile_stride, out_stride, in_stride, scales_offset`: a [`Self::FloatProduct`]
    /// whose weights are signed bytes times f32 scales. The scales start `scales_offset` bytes after `strip`.
    ByteProduct { scales: ScalesOf, accumulate: bool },
    /// `out, sums, matrix, choices; first_row, rows, stored_rows, scales_offset`: adds to `out` the products of some rows
    /// of one block of a [`crate::layout::Columns`] with the columns that a [`Choice`] lists for each of its groups.
    ///
    /// The rows are whole runs. One more choice follows the block's own. `sums` has a zero for each row, before and
    /// after, and then a word of scratch for each.
    ColumnProduct(Coding),
    /// `gate, up; len`: replaces `gate` by `gelu(gate) × up`, with GELU's approximation by `tanh`.
    GeGlu,
    /// `gate, up; len`: replaces `gate` by `gate × sigmoid(1.702 × gate) × (up + 1)`, with `gate` held below 7 and `up`
    /// within ±7.
    ClampedSwiGlu,
    /// `out; len, cap`: replaces `out` by `cap × tanh(out / cap)`.
    SoftCap,
    /// `out, in; len, 1 / len`: writes `in` less its mean.
    Centre,
    /// `out; len, a, b, c`: replaces `out` by `x × sigmoid(x × (a + b × s + c × s²))`, where `s` is `x²` up to
    /// [`Self::GELU_REACH`].
    Gelu,
    /// `out; len, low, high`: holds `out` between the two.
    Clamp,
    /// `out, factors; len`: multiplies `out` by `factors`.
    Multiply,
}

/// Which lines of a strip of bytes have a scale each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ScalesOf {
    Rows,
    Columns,
}

/// Where the parts of a span of 8-bit activations lie. It starts with its 32 codes, each from -127 to 127.
pub struct CodedSpan;

impl CodedSpan {
    /// The f32 that the codes are multiplied by.
    pub const SCALE: usize = 32;
    /// The sum of the codes, as an f32.
    pub const SUM: usize = 36;
    /// The sums of the first 16 codes and of the last 16, as two f32.
    pub const HALF_SUMS: usize = 40;
    pub const BYTES: usize = 48;
}

/// Where the parts of one group's choice of columns lie. It starts with a [`CodedSpan`] of their activations.
pub struct Choice;

impl Choice {
    /// How many quads of columns there are, as a `u32`. The last is filled with activations of zero.
    pub const QUADS: usize = CodedSpan::BYTES;
    /// Where each column's codes start in the matrix, as a `u32`. There is room to fill a quad after the last.
    pub const OFFSETS: usize = 64;
    pub const BYTES: usize = Self::OFFSETS + 4 * (32 + 4);
}

impl BlockOp {
    /// Rows of a matrix that a product covers.
    pub const STRIP_ROWS: usize = 2 * TILE_ROWS;

    /// GELU's approximation is `x × sigmoid(a × x + b × x³)`, with these `a` and `b`.
    pub const GELU: [f32; 2] = [1.595_769_2, 0.071_354_814];

    /// Past this square the sigmoid of [`Self::Gelu`] is 0 or 1, and its series would turn back.
    pub const GELU_REACH: f32 = 36.0;

    /// The operands of [`Self::Gelu`]. Those for the error function were fitted, and come within 2.6e-5 of it.
    pub fn gelu_series(is_exact: bool) -> [f32; 3] {
        if is_exact { [1.595_015_8, 0.074_011_29, -0.000_703_033_7] } else { [Self::GELU[0], Self::GELU[1], 0.0] }
    }

    /// That of its weights, if they are coded.
    pub fn coding(&self) -> Option<Coding> {
        match *self {
            Self::CodedProduct(coding) | Self::ColumnProduct(coding) => Some(coding),
            _ => None,
        }
    }

    /// Whether the operation writes through each of its addresses, and how many integer operands it takes.
    pub fn signature(&self) -> (&'static [bool], usize) {
        match self {
            Self::Clear => (&[true], 1),
            Self::Scale { .. } => (&[true, false], 5),
            Self::Normalise => (&[true, false, false], 3),
            Self::Quantise => (&[true, false], 3),
            Self::SwiGlu | Self::GeGlu | Self::ClampedSwiGlu => (&[true, false], 1),
            Self::SoftCap => (&[true], 2),
            Self::Centre => (&[true, false], 2),
            Self::Gelu => (&[true], 4),
            Self::Clamp => (&[true], 3),
            Self::Multiply => (&[true, false], 1),
            Self::Softmax => (&[true, true, true], 2),
            Self::CodedProduct(_) => (&[true, false, false], 4),
            Self::ColumnProduct(_) => (&[true, true, false, false], 4),
            Self::FloatProduct { .. } => (&[true, false, false, false], 5),
            Self::ByteProduct { .. } => (&[true, false, false, false], 6),
            Self::Prefetch => (&[false], 1),
            Self::Gate => (&[true, false], 1),
            Self::Convolve => (&[true, false, false], 4),
            Self::DeltaRule => (&[true, true, false, false], 3),
        }
    }
}
