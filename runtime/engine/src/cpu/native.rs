//! The micro-kernels: each block operation, inlined over this architecture's machines with its variant as constants.

use kernels_ir::layout::{Codebook, Coding, FloatType, Layout, Values};
use kernels_ir::{BlockOp, ScalesOf};

use super::Isa;
use super::blocks::float::Stored;
use super::blocks::{Fixed, coded, columns, float, recurrent, rowwise};
use super::machine::{self, Address, Count, Operands};

/// Calling one needs its instructions, and operands that are valid for its operation.
pub(super) type Entry = unsafe extern "C" fn(&Operands<Address, Count>);

#[cfg(target_arch = "x86_64")]
macro_rules! micro_kernel {
    ($isa:ident, $(with $feature:tt,)? |$m:ident, $operands:ident| $body:expr) => {{
        #[target_feature(enable = "avx2,fma,f16c")]
        unsafe extern "C" fn avx2($operands: &Operands<Address, Count>) {
            // SAFETY: `Routines::compile` checked the CPU, and the caller of `Crew::run` vouched for the addresses.
            let $m = unsafe { machine::Avx2::new() };
            $body
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        $(#[target_feature(enable = $feature)])?
        unsafe extern "C" fn avx512($operands: &Operands<Address, Count>) {
            // SAFETY: as above, and any further feature is checked below.
            let $m = unsafe { machine::Avx512::new() };
            $body
        }
        if $isa == Isa::Avx512 $(&& is_x86_feature_detected!($feature))? { avx512 as Entry } else { avx2 as Entry }
    }};
}

#[cfg(target_arch = "aarch64")]
macro_rules! micro_kernel {
    ($isa:ident, $(with $feature:tt,)? |$m:ident, $operands:ident| $body:expr) => {{
        unsafe extern "C" fn neon($operands: &Operands<Address, Count>) {
            // SAFETY: every 64-bit Arm CPU has NEON, and the caller of `Crew::run` vouched for the addresses.
            let $m = unsafe { machine::Neon::new() };
            $body
        }
        unsafe extern "C" fn neon_dot($operands: &Operands<Address, Count>) {
            // SAFETY: likewise, and this one is chosen only where the CPU has dot products.
            let $m = unsafe { machine::NeonDot::new() };
            $body
        }
        debug_assert_eq!($isa, Isa::Neon);
        if std::arch::is_aarch64_feature_detected!("dotprod") { neon_dot as Entry } else { neon as Entry }
    }};
}

macro_rules! fixed {
    ($name:ident = $coding:expr) => {
        #[derive(Clone, Copy)]
        struct $name;
        impl Fixed for $name {
            const CODING: Option<Coding> = Some($coding);
        }
    };
}

/// `isa` is not the portable one.
pub(super) fn entry(isa: Isa, op: BlockOp) -> Result<Entry, String> {
    Ok(match op {
        BlockOp::Clear => micro_kernel!(isa, |m, o| rowwise::clear(m, o)),
        BlockOp::Scale { accumulate: false } => micro_kernel!(isa, |m, o| rowwise::scale(m, false, o)),
        BlockOp::Scale { accumulate: true } => micro_kernel!(isa, |m, o| rowwise::scale(m, true, o)),
        BlockOp::Normalise => micro_kernel!(isa, |m, o| rowwise::normalise(m, o)),
        BlockOp::Quantise => micro_kernel!(isa, |m, o| rowwise::quantise(m, o)),
        BlockOp::SwiGlu => micro_kernel!(isa, |m, o| rowwise::swiglu(m, o)),
        BlockOp::GeGlu => micro_kernel!(isa, |m, o| rowwise::geglu(m, o)),
        BlockOp::ClampedSwiGlu => micro_kernel!(isa, |m, o| rowwise::clamped_swiglu(m, o)),
        BlockOp::SoftCap => micro_kernel!(isa, |m, o| rowwise::soft_cap(m, o)),
        BlockOp::Centre => micro_kernel!(isa, |m, o| rowwise::centre(m, o)),
        BlockOp::Gelu => micro_kernel!(isa, |m, o| rowwise::gelu(m, o)),
        BlockOp::Clamp => micro_kernel!(isa, |m, o| rowwise::clamp(m, o)),
        BlockOp::Multiply => micro_kernel!(isa, |m, o| rowwise::multiply(m, o)),
        BlockOp::Softmax => micro_kernel!(isa, |m, o| rowwise::softmax(m, o)),
        BlockOp::Prefetch => micro_kernel!(isa, |m, o| rowwise::prefetch(m, o)),
        BlockOp::Gate => micro_kernel!(isa, |m, o| rowwise::gate(m, o)),
        BlockOp::Convolve => micro_kernel!(isa, |m, o| recurrent::convolve(m, o)),
        BlockOp::DeltaRule => micro_kernel!(isa, |m, o| recurrent::delta_rule(m, o)),
        BlockOp::FloatProduct { float, accumulate } => float_product(isa, Stored::Floats(float), accumulate),
        BlockOp::ByteProduct { scales, accumulate } => float_product(isa, Stored::Bytes(scales), accumulate),
        BlockOp::CodedProduct(coding) | BlockOp::ColumnProduct(coding) => {
            coded_product(isa, op, coding).ok_or_else(|| {
                format!(
                    "the {isa} path has no product for {} weights; set POWERINFER_CPU=portable",
                    Layout::Coded(coding)
                )
            })?
        }
    })
}

fn float_product(isa: Isa, stored: Stored, accumulate: bool) -> Entry {
    use {FloatType::*, ScalesOf::*, Stored::*};
    macro_rules! variants {
        ($($kind:ident($detail:ident))*) => {
            match (stored, accumulate) {$(
                ($kind($detail), false) => micro_kernel!(isa, |m, o| float::product(m, $kind($detail), false, o)),
                ($kind($detail), true) => micro_kernel!(isa, |m, o| float::product(m, $kind($detail), true, o)),
            )*}
        };
    }
    variants!(Floats(F32) Floats(F16) Floats(Bf16) Bytes(Rows) Bytes(Columns))
}

fn coded_product(isa: Isa, op: BlockOp, coding: Coding) -> Option<Entry> {
    // The offset and the table's entries are operands, so they make no further variants.
    const OFFSET: Values = Values::Offset(0);
    const TABLE: Values = Values::Table([0; 16]);
    const HALVED: Values = Values::HalvedTable([0; 16]);
    let values = match coding.values {
        Values::Offset(_) => OFFSET,
        Values::Table(_) => TABLE,
        Values::HalvedTable(_) => HALVED,
        Values::Codebook(book) => return Some(codebook_product(isa, book)),
        values => values,
    };
    const fn small(block_spans: u8) -> Values {
        Values::Small { block_spans }
    }
    macro_rules! variants {
        ($(($bits:literal, $values:expr, $group:literal, $two_level:literal, $minimums:literal),)*) => {$({
            const CODING: Coding =
                Coding { bits: $bits, values: $values, group: $group, two_level: $two_level, minimums: $minimums };
            fixed!(Own = CODING);
            if (Coding { values, ..coding }) == CODING {
                if const { CODING.has_columns() } && matches!(op, BlockOp::ColumnProduct(_)) {
                    return Some(micro_kernel!(isa, |m, o| columns::product::<_, Own>(m, CODING, o)));
                }
                return Some(micro_kernel!(isa, |m, o| match o.counts[0] {
                    Count(1) => coded::product::<_, Own>(m, CODING, Count(1), o),
                    rows => coded::product::<_, Own>(m, CODING, rows, o),
                }));
            }
        })*};
    }
    variants! {
        // Bits, values, group, two levels, minimums.
        (4, OFFSET, 32, false, false), // Q4_0
        (4, OFFSET, 32, false, true),  // Q4_1
        (5, OFFSET, 32, false, false), // Q5_0
        (5, OFFSET, 32, false, true),  // Q5_1
        (8, OFFSET, 32, false, false), // Q8_0
        (2, OFFSET, 16, true, true),   // Q2_K
        (3, OFFSET, 16, true, false),  // Q3_K
        (4, OFFSET, 32, true, true),   // Q4_K
        (5, OFFSET, 32, true, true),   // Q5_K
        (6, OFFSET, 16, true, false),  // Q6_K
        (4, TABLE, 32, false, false),  // IQ4_NL
        (4, TABLE, 32, true, false),   // IQ4_XS, and IQ3_S in artifacts of format 1
        (4, HALVED, 32, true, false),  // IQ3_XXS in those
        (4, Values::Mxfp4, 32, false, false),
        (4, Values::Nvfp4, 16, false, false),
        (1, small(4), 32, false, false), // Q1_0
        (2, small(2), 32, false, false), // Q2_0
        (2, small(8), 32, false, false), // TQ2_0
    }
    None
}

fn codebook_product(isa: Isa, book: Codebook) -> Entry {
    macro_rules! variants {
        ($($book:ident)*) => {
            match book {$(
                Codebook::$book => {
                    const CODING: Coding = Codebook::$book.coding();
                    fixed!(Own = CODING);
                    micro_kernel!(isa, with "avx512vbmi", |m, o| match o.counts[0] {
                        Count(1) => coded::product::<_, Own>(m, CODING, Count(1), o),
                        rows => coded::product::<_, Own>(m, CODING, rows, o),
                    })
                }
            )*}
        };
    }
    variants!(Iq1S Iq1M Iq2Xxs Iq2Xs Iq2S Iq3Xxs Iq3S Trits)
}
