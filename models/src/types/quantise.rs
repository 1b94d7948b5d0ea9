//! Rounds rows of floats to a smaller type, to the same codes and scales as llama.cpp does without an imatrix.

use std::fmt;
use std::str::FromStr;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernels_ir::layout::{Coding, FloatType, Layout, Row, SPAN};

use super::WeightType;
use crate::ModelError;

/// A type that safetensors weights can be quantised to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Quant {
    /// Whichever the model's family prefers.
    #[default]
    Usual,
    F32,
    F16,
    Bf16,
    Q8_0,
    Q5_1,
    Q5_0,
    Q4_1,
    Q4_0,
}

impl Quant {
    pub const ALL: [Self; 8] =
        [Self::F32, Self::F16, Self::Bf16, Self::Q8_0, Self::Q5_1, Self::Q5_0, Self::Q4_1, Self::Q4_0];

    pub(crate) fn or(self, usual: Self) -> Self {
        if self == Self::Usual { usual } else { self }
    }

    pub fn weight_type(self) -> &'static WeightType {
        WeightType::named(&format!("{:?}", self.or(Self::Q8_0))).expect("every quant is named after a weight type")
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.weight_type().name)
    }
}

impl FromStr for Quant {
    type Err = ModelError;

    fn from_str(name: &str) -> Result<Self, ModelError> {
        Self::ALL.into_iter().find(|quant| quant.weight_type().name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let supported = Self::ALL.map(|quant| quant.to_string()).join(", ");
            ModelError::UnknownQuant { name: name.into(), supported }
        })
    }
}

impl WeightType {
    /// Converts a stored row of this float type to the layout of `out`, which is that of a [`Quant`].
    /// A weight that is not finite leaves the row not finite.
    pub(crate) fn quantise_row(&self, stored: &[u8], out: &mut Row) {
        let Layout::Float(source) = self.layout else { unreachable!("only floats are quantised") };
        for (span, bytes) in stored.chunks(SPAN * source.bytes()).enumerate() {
            let weights = widen(source, bytes);
            match out.layout {
                Layout::Float(float) => narrow(float, &weights, &mut out.codes[span * SPAN * float.bytes()..]),
                Layout::Coded(coding) => {
                    let (scale, minimum) = round_span(coding, &weights, &mut out.codes.as_chunks_mut().0[span]);
                    out.scales[span] = f16::from_f32(scale).to_bits();
                    if coding.minimums {
                        out.minimums[span] = f16::from_f32(minimum).to_bits();
                    }
                }
            }
        }
    }
}

/// Reads up to a span of numbers, and pads it with zeros.
fn widen(float: FloatType, bytes: &[u8]) -> [f32; SPAN] {
    let mut out = [0.0; SPAN];
    match float {
        FloatType::F32 => out.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, b)| *x = f32::from_le_bytes(*b)),
        FloatType::Bf16 => {
            let widened = |b: [u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16);
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, b)| *x = widened(*b));
        }
        FloatType::F16 => {
            let mut halves = [f16::ZERO; SPAN];
            halves.iter_mut().zip(bytes.as_chunks().0).for_each(|(x, b)| *x = f16::from_le_bytes(*b));
            halves.convert_to_f32_slice(&mut out);
        }
    }
    out
}

fn narrow(float: FloatType, weights: &[f32; SPAN], out: &mut [u8]) {
    match float {
        FloatType::F32 => out.as_chunks_mut().0.iter_mut().zip(weights).for_each(|(b, x)| *b = x.to_le_bytes()),
        FloatType::Bf16 => {
            out.as_chunks_mut().0.iter_mut().zip(weights).for_each(|(b, x)| *b = bf16::from_f32(*x).to_le_bytes());
        }
        FloatType::F16 => {
            let mut halves = [f16::ZERO; SPAN];
            halves.convert_from_f32_slice(weights);
            out.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(b, x)| *b = x.to_le_bytes());
        }
    }
}

/// Fills the codes, and returns the scale and the minimum.
fn round_span(coding: Coding, weights: &[f32; SPAN], codes: &mut [u8; SPAN]) -> (f32, f32) {
    // Magnitudes order as their bits do, with NaN on top.
    let largest = f32::from_bits(weights.iter().map(|x| x.abs().to_bits()).fold(0, u32::max));
    if !largest.is_finite() {
        return (largest, 0.0);
    }
    let inverse = |scale: f32| if scale.is_normal() { 1.0 / scale } else { 0.0 };
    if coding.bits == 8 {
        let scale = largest / 127.0;
        let inverse = inverse(scale);
        for (code, x) in codes.iter_mut().zip(weights) {
            // Adding the float just below one half rounds ties away from zero, and nothing below a tie.
            let magnitude = floor(x.abs() * inverse + 0.5f32.next_down());
            *code = if *x < 0.0 { 128u8.wrapping_sub(magnitude) } else { 128u8.wrapping_add(magnitude) };
        }
        return (scale, 0.0);
    }
    let top = (1u8 << coding.bits) - 1;
    let (scale, minimum, zero) = if coding.minimums {
        let (low, high) = weights.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        ((high - low) / f32::from(top), low, 0.0)
    } else {
        // The first weight of the largest magnitude takes code 0, the end of the range that reaches furthest.
        let extreme = weights.iter().find(|x| x.abs() == largest).unwrap_or(&0.0);
        let zero = f32::from(top / 2 + 1);
        (extreme / -zero, 0.0, zero)
    };
    let (inverse, offset) = (inverse(scale), zero + 0.5);
    codes.iter_mut().zip(weights).for_each(|(code, x)| *code = floor((x - minimum) * inverse + offset).min(top));
    (scale, minimum)
}

/// The floor of a number from 0 to 255. Unlike a saturating cast, this vectorises on every x86-64.
#[inline(always)]
fn floor(x: f32) -> u8 {
    const UNIT_ULP: f32 = (1 << 23) as f32;
    let nearest = x + UNIT_ULP;
    nearest.to_bits().wrapping_sub(u32::from(nearest - UNIT_ULP > x)) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quantised(quant: Quant, start: &[f32]) -> Row {
        let mut weights = start.to_vec();
        weights.resize(SPAN, 0.0);
        let stored: Vec<u8> = weights.iter().flat_map(|x| x.to_le_bytes()).collect();
        let mut row = Row::zeros(quant.weight_type().layout, SPAN);
        Quant::F32.weight_type().quantise_row(&stored, &mut row);
        row
    }

    #[test]
    fn q8_0_rounds_ties_away_from_zero() {
        let row = quantised(Quant::Q8_0, &[127.0, 0.5, -0.5, 2.5, 0.5f32.next_down(), -126.5]);
        assert_eq!(row.codes[..7], [255, 129, 127, 131, 128, 1, 128]);
        assert_eq!(row.scales, [f16::ONE.to_bits()]);
    }

    #[test]
    fn q4_0_gives_the_first_extreme_code_zero_and_clamps_its_opposite() {
        let row = quantised(Quant::Q4_0, &[8.0, -8.0, 0.5, -0.5, 3.2]);
        assert_eq!(row.codes[..6], [0, 15, 8, 9, 5, 8]);
        assert_eq!(row.scales, [f16::NEG_ONE.to_bits()]);
    }

    #[test]
    fn q5_1_spans_the_range() {
        let row = quantised(Quant::Q5_1, &[-1.0, 30.0, 1.5, 1.4]);
        assert_eq!(row.codes[..5], [0, 31, 3, 2, 1]);
        assert_eq!((row.scales[0], row.minimums[0]), (f16::ONE.to_bits(), f16::NEG_ONE.to_bits()));
    }

    #[test]
    fn zeros_stay_zeros_and_nan_stays_visible() {
        for quant in Quant::ALL {
            let mut weights = [1.0; SPAN];
            quantised(quant, &[]).dequantise(&mut weights);
            assert_eq!(weights, [0.0; SPAN], "{quant}");
            assert!(!quantised(quant, &[1.0, f32::NAN, 2.0]).is_finite(), "{quant}");
        }
    }

    #[test]
    fn names_parse_in_any_case_and_others_are_refused() {
        for quant in Quant::ALL {
            assert_eq!(quant.to_string().to_lowercase().parse::<Quant>().unwrap(), quant);
        }
        let message = "Q4_K_M".parse::<Quant>().unwrap_err().to_string();
        assert!(message.contains("Q4_K_M") && message.contains("Q4_0"), "{message}");
    }
}
