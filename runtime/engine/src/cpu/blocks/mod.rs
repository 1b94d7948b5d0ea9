//! The block operations, each written once for any [`Machine`].

/// Runs the body for each of the listed numbers that is below the limit. Unlike a loop it is sure to unroll, which
/// keeps arrays of vectors in registers.
macro_rules! unroll {
    ($index:ident in [$($number:literal)*] below $limit:expr => $body:block) => {$({
        let $index: usize = $number;
        if $index < $limit $body
    })*};
}

/// [`Machine::repeat`] or [`Machine::fold`], with a body that is sure to be inlined.
macro_rules! repeat {
    ($m:ident, $index:ident below $end:expr, by $step:expr => $body:block) => {
        $m.repeat(
            $end,
            $step,
            #[inline(always)]
            |$index| $body,
        )
    };
    ($m:ident, $index:ident below $end:expr, by $step:expr, $state:ident in $vectors:expr => $body:block) => {
        $m.fold(
            $end,
            $step,
            $vectors,
            #[inline(always)]
            |$index, $state| $body,
        )
    };
}

/// A fact about a coding, as a plain constant where the generic `F` is [`Fixed`] to one. LLVM then drops the other branches
/// before it inlines them. It would find the same constants afterwards, but at a cost that grows with their square.
macro_rules! known {
    ($value:expr, |$coding:ident| $fact:expr) => {
        match const { if let Some($coding) = F::CODING { Some($fact) } else { None } } {
            Some(fact) => fact,
            None => match $value {
                $coding => $fact,
            },
        }
    };
}

pub mod coded;
pub mod columns;
pub mod float;
mod points;
pub mod recurrent;
pub mod rowwise;

use kernels_ir::BlockOp;
use kernels_ir::layout::{Coding, TILE_ROWS};

use self::float::Stored;
use super::machine::{Machine, OperandsOf};

/// The coding that a product is compiled for.
pub trait Fixed: Copy {
    const CODING: Option<Coding>;
}

/// Code that is generated at load is for whichever the model has.
#[derive(Clone, Copy)]
struct AtLoad;

impl Fixed for AtLoad {
    const CODING: Option<Coding> = None;
}

pub fn run<M: Machine>(m: M, op: BlockOp, operands: &OperandsOf<M>) {
    match op {
        BlockOp::Clear => rowwise::clear(m, operands),
        BlockOp::Scale { accumulate } => rowwise::scale(m, accumulate, operands),
        BlockOp::Normalise => rowwise::normalise(m, operands),
        BlockOp::Quantise => rowwise::quantise(m, operands),
        BlockOp::SwiGlu => rowwise::swiglu(m, operands),
        BlockOp::GeGlu => rowwise::geglu(m, operands),
        BlockOp::ClampedSwiGlu => rowwise::clamped_swiglu(m, operands),
        BlockOp::SoftCap => rowwise::soft_cap(m, operands),
        BlockOp::Centre => rowwise::centre(m, operands),
        BlockOp::Gelu => rowwise::gelu(m, operands),
        BlockOp::Clamp => rowwise::clamp(m, operands),
        BlockOp::Multiply => rowwise::multiply(m, operands),
        BlockOp::Softmax => rowwise::softmax(m, operands),
        BlockOp::CodedProduct(coding) => coded::product::<M, AtLoad>(m, coding, operands.counts[0], operands),
        BlockOp::ColumnProduct(coding) => columns::product::<M, AtLoad>(m, coding, operands),
        BlockOp::FloatProduct { float, accumulate } => float::product(m, Stored::Floats(float), accumulate, operands),
        BlockOp::ByteProduct { scales, accumulate } => float::product(m, Stored::Bytes(scales), accumulate, operands),
        BlockOp::Prefetch => rowwise::prefetch(m, operands),
        BlockOp::Gate => rowwise::gate(m, operands),
        BlockOp::Convolve => recurrent::convolve(m, operands),
        BlockOp::DeltaRule => recurrent::delta_rule(m, operands),
    }
}

/// Gives a coded product three more counts: the unsigned byte that stands for zero, as a float, and its table's halves.
pub fn describe_codes<M: Machine>(m: M, op: BlockOp, operands: &mut OperandsOf<M>) {
    let Some(coding) = op.coding() else { return };
    let (zero, table) = (coding.zero(), u128::from_le_bytes(coding.table()));
    let counts = [f32::from(zero).to_bits() as usize, table as usize, (table >> 64) as usize];
    operands.counts[4..].copy_from_slice(&counts.map(|count| m.int(count)));
}

/// Where a row of a strip lies: the offset of its tile, and its lane there.
#[inline(always)]
fn locate<M: Machine>(m: M, row: M::Int, tile_stride: M::Int) -> (M::Int, M::Int) {
    let tile = m.quotient(row, TILE_ROWS);
    (tile * tile_stride, row - tile * TILE_ROWS)
}
