//! How a GPU stores the activations that products read.
//!
//! A coded row is a run of 48-byte records, one for each span: 32 signed codes, then four floats. These are the scale,
//! whose last two bits are zero, and the sum of the span's values, of its first half and of its second. The sums let a
//! product apply a group's offset and minimum once, and not for each weight.
//!
//! The codes' words alternate between the two halves, so that one load gives a thread its share of an `mma` operand.

use kernels_ir::layout::{Layout, SPAN, padded};
use kernels_ir::{Bool, Builder, Float, Int, Pointer};

use crate::ops::Forms;
use crate::reduce::{across, sum};

pub(super) const RECORD_BYTES: usize = SPAN + 16;

pub(super) fn row_bytes(coded: bool, width: usize) -> usize {
    padded(width) / SPAN * if coded { RECORD_BYTES } else { 4 * SPAN }
}

/// The form of the activation `in` that weights of this layout read.
pub(super) fn input(k: &Builder, layout: Layout, rows: usize, width: usize) -> Pointer<'_> {
    named(k, "in", layout.is_coded(), rows, width)
}

/// One form of an activation.
pub(super) fn named<'k>(k: &'k Builder, name: &str, coded: bool, rows: usize, width: usize) -> Pointer<'k> {
    k.buffer(&format!("{name}_{}", if coded { "coded" } else { "float" }), rows * row_bytes(coded, width))
}

/// The word of its record that holds a quad of a row.
pub(super) fn code_word<'k>(record: Pointer<'k>, quad: Int<'k>) -> Pointer<'k> {
    record.at(quad % 4 * 2 + quad / 4 % 2)
}

/// The eight quads of a record, in order.
pub(super) fn codes(record: Pointer<'_>) -> [Int<'_>; 8] {
    in_order([record.ints(), (record + 16).ints()])
}

/// The same, from its two loads.
pub(super) fn in_order(loads: [[Int<'_>; 4]; 2]) -> [Int<'_>; 8] {
    std::array::from_fn(|quad| loads.as_flattened()[quad % 4 * 2 + quad / 4])
}

/// The scale of a record, and the sum of its values in each of 1 or 2 groups.
pub(super) fn scale_and_sums(record: Pointer<'_>, groups: usize) -> (Float<'_>, Vec<Float<'_>>) {
    if groups == 1 {
        let [scale, whole] = (record + SPAN).floats();
        (scale, vec![whole])
    } else {
        let [scale, _, first, second] = (record + SPAN).floats();
        (scale, vec![first, second])
    }
}

/// Writes the activation `out`.
pub(super) struct Output<'k> {
    k: &'k Builder,
    width: usize,
    float: Option<Pointer<'k>>,
    coded: Option<Pointer<'k>>,
}

impl<'k> Output<'k> {
    pub fn new(k: &'k Builder, forms: Forms, rows: usize, width: usize) -> Self {
        Self::named(k, "out", forms, rows, width)
    }

    /// Writes another activation than `out`.
    pub fn named(k: &'k Builder, name: &str, forms: Forms, rows: usize, width: usize) -> Self {
        let float = forms.float.then(|| named(k, name, false, rows, width));
        let coded = forms.coded.then(|| named(k, name, true, rows, width));
        Self { k, width, float, coded }
    }

    /// Stores four consecutive values. Eight consecutive threads must hold one span, and whole subgroups must call it.
    pub fn store(&self, row: Int<'k>, quad: Int<'k>, values: [Float<'k>; 4], valid: Bool<'k>) {
        let k = self.k;
        if let Some(float) = self.float {
            k.when(valid, || (float + row * row_bytes(false, self.width) + quad * 16).set_floats(values));
        }
        let Some(coded) = self.coded else { return };
        let own_largest = values[0].abs().max(values[1].abs()).max(values[2].abs().max(values[3].abs()));
        let largest = across(own_largest, 1, 8, Float::max);
        let scale = ((largest * (1.0 / 127.0)).to_bits() & 0xffff_fffc).bits_to_float();
        let inverse = k.float(127.0) / largest.max(1e-30);
        let codes = values.map(|value| (value * inverse).round());
        let word = (1..4).fold(codes[0] & 0xff, |word, i| word | ((codes[i] & 0xff) << (8 * i)));
        let half = across(sum(codes.map(Int::to_float)), 1, 4, |a, b| a + b) * scale;
        let other_half = half.shuffle_xor(4);
        k.when(valid, || {
            let record = coded + row * row_bytes(true, self.width) + quad / 8 * RECORD_BYTES;
            code_word(record, quad).set_ints([word]);
            k.when((quad % 8).equals(0), || (record + SPAN).set_floats([scale, half + other_half, half, other_half]));
        });
    }
}
