//! Typed handles to a kernel's values, with Rust's operators.

use std::ops;

use super::Builder;
use crate::layout::Word;
use crate::{Address, BinaryOp, Element, Expr, Memory, Statement, Type, UnaryOp, Value, Var};

#[derive(Clone, Copy)]
pub struct Int<'k>(pub(super) &'k Builder, pub(super) Value);

#[derive(Clone, Copy)]
pub struct Float<'k>(pub(super) &'k Builder, pub(super) Value);

#[derive(Clone, Copy)]
pub struct Bool<'k>(pub(super) &'k Builder, pub(super) Value);

/// A mutable float.
#[derive(Clone, Copy)]
pub struct Variable<'k>(pub(super) &'k Builder, pub(super) Var);

/// A mutable integer. A Vulkan driver may change the bits of a float that is subnormal or no number, but never these.
#[derive(Clone, Copy)]
pub struct IntVariable<'k>(pub(super) &'k Builder, pub(super) Var);

/// A place in a parameter or in shared memory. Adding to it moves it by bytes.
#[derive(Clone, Copy)]
pub struct Pointer<'k> {
    memory: Memory,
    offset: Int<'k>,
}

/// An [`Int`], or a Rust number that becomes a constant.
pub trait IntoInt<'k>: Copy {
    fn into_int(self, k: &'k Builder) -> Int<'k>;
}

/// A [`Float`], or a Rust number that becomes a constant.
pub trait IntoFloat<'k>: Copy {
    fn into_float(self, k: &'k Builder) -> Float<'k>;
}

impl<'k> IntoInt<'k> for Int<'k> {
    fn into_int(self, _: &'k Builder) -> Self {
        self
    }
}

impl<'k> IntoInt<'k> for usize {
    fn into_int(self, k: &'k Builder) -> Int<'k> {
        k.int(self)
    }
}

impl<'k> IntoFloat<'k> for Float<'k> {
    fn into_float(self, _: &'k Builder) -> Self {
        self
    }
}

impl<'k> IntoFloat<'k> for f32 {
    fn into_float(self, k: &'k Builder) -> Float<'k> {
        k.float(self)
    }
}

macro_rules! operators {
    ($handle:ident, $operand:ident: $($name:ident $method:ident $op:ident),*) => {$(
        impl<'k, T: $operand<'k>> ops::$name<T> for $handle<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                Self(self.0, self.binary(BinaryOp::$op, other))
            }
        }
    )*};
}

operators!(Float, IntoFloat: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(Int, IntoInt: Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(Int, IntoInt: BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

impl Word for Int<'_> {}

fn unary(k: &Builder, op: UnaryOp, operand: Value) -> Value {
    k.define(op.types().1, Expr::Unary(op, operand))
}

impl<'k> Int<'k> {
    fn binary(self, op: BinaryOp, other: impl IntoInt<'k>) -> Value {
        self.0.integer_op(op, self.1, other.into_int(self.0).1)
    }

    pub fn min(self, other: impl IntoInt<'k>) -> Self {
        Self(self.0, self.binary(BinaryOp::Min, other))
    }

    pub fn max(self, other: impl IntoInt<'k>) -> Self {
        Self(self.0, self.binary(BinaryOp::Max, other))
    }

    pub fn below(self, other: impl IntoInt<'k>) -> Bool<'k> {
        Bool(self.0, self.binary(BinaryOp::Less, other))
    }

    pub fn equals(self, other: impl IntoInt<'k>) -> Bool<'k> {
        Bool(self.0, self.binary(BinaryOp::Equal, other))
    }

    /// Byte `index` of the word, extended with zeros.
    pub fn byte(self, index: usize) -> Self {
        if index == 3 { self >> 24 } else { (self >> (8 * index)) & 0xff }
    }

    /// Byte `index` of the word, extended with its sign.
    pub fn signed_byte(self, index: usize) -> Self {
        Self(self.0, (self << (24 - 8 * index)).binary(BinaryOp::ShiftRightSigned, 24))
    }

    /// Adds the dot product of four unsigned and four signed bytes.
    pub fn add_dot4(self, unsigned: Self, signed: Self) -> Self {
        Self(self.0, self.0.define(Type::Int, Expr::Dot4(unsigned.1, signed.1, self.1)))
    }

    /// See [`Expr::MulAddHalves`].
    pub fn mul_add_halves(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.define(Type::Int, Expr::MulAddHalves(self.1, factor.1, addend.1)))
    }

    /// See [`Expr::Lookup`].
    pub fn look_up(self, table: [u8; 16]) -> Self {
        Self(self.0, self.0.define(Type::Int, Expr::Lookup(table, self.1)))
    }

    /// Reads the integer as signed.
    pub fn to_float(self) -> Float<'k> {
        Float(self.0, unary(self.0, UnaryOp::IntToFloat, self.1))
    }

    /// Reads the low 16 bits as an `f16`.
    pub fn half_to_float(self) -> Float<'k> {
        Float(self.0, unary(self.0, UnaryOp::HalfToFloat, self.1))
    }

    pub fn bits_to_float(self) -> Float<'k> {
        Float(self.0, unary(self.0, UnaryOp::BitsToFloat, self.1))
    }
}

impl<'k> Float<'k> {
    fn binary(self, op: BinaryOp, other: impl IntoFloat<'k>) -> Value {
        let ty = op.result(Type::Float).expect("only operations on floats are offered");
        self.0.define(ty, Expr::Binary(op, self.1, other.into_float(self.0).1))
    }

    fn map(self, op: UnaryOp) -> Self {
        Self(self.0, unary(self.0, op, self.1))
    }

    pub fn min(self, other: impl IntoFloat<'k>) -> Self {
        Self(self.0, self.binary(BinaryOp::Min, other))
    }

    pub fn max(self, other: impl IntoFloat<'k>) -> Self {
        Self(self.0, self.binary(BinaryOp::Max, other))
    }

    pub fn below(self, other: impl IntoFloat<'k>) -> Bool<'k> {
        Bool(self.0, self.binary(BinaryOp::Less, other))
    }

    /// `self × factor + addend`.
    pub fn mul_add(self, factor: impl IntoFloat<'k>, addend: impl IntoFloat<'k>) -> Self {
        let expr = Expr::MulAdd(self.1, factor.into_float(self.0).1, addend.into_float(self.0).1);
        Self(self.0, self.0.define(Type::Float, expr))
    }

    pub fn abs(self) -> Self {
        self.map(UnaryOp::Abs)
    }

    pub fn sqrt(self) -> Self {
        self.map(UnaryOp::Sqrt)
    }

    pub fn exp(self) -> Self {
        self.map(UnaryOp::Exp)
    }

    pub fn log(self) -> Self {
        self.map(UnaryOp::Log)
    }

    pub fn sin(self) -> Self {
        self.map(UnaryOp::Sin)
    }

    pub fn cos(self) -> Self {
        self.map(UnaryOp::Cos)
    }

    pub fn round(self) -> Int<'k> {
        Int(self.0, unary(self.0, UnaryOp::Round, self.1))
    }

    pub fn to_half(self) -> Int<'k> {
        Int(self.0, unary(self.0, UnaryOp::FloatToHalf, self.1))
    }

    /// See [`Expr::PackHalves`].
    pub fn pack_halves(self, high: Self) -> Int<'k> {
        Int(self.0, self.0.define(Type::Int, Expr::PackHalves(self.1, high.1)))
    }

    pub fn to_bits(self) -> Int<'k> {
        Int(self.0, unary(self.0, UnaryOp::FloatToBits, self.1))
    }

    /// See [`Expr::ShuffleXor`].
    pub fn shuffle_xor(self, mask: usize) -> Self {
        Self(self.0, self.0.define(Type::Float, Expr::ShuffleXor(self.1, mask as u32)))
    }
}

impl<'k> Bool<'k> {
    pub fn and(self, other: Self) -> Self {
        match (self.0.constant(self.1), self.0.constant(other.1)) {
            (Some(0), _) | (_, Some(1)) => self,
            (Some(_), _) | (_, Some(_)) => other,
            _ => Self(self.0, self.0.define(Type::Bool, Expr::Binary(BinaryOp::And, self.1, other.1))),
        }
    }

    fn choose(self, ty: Type, then: Value, otherwise: Value) -> Value {
        match self.0.constant(self.1) {
            Some(0) => otherwise,
            Some(_) => then,
            None => self.0.define(ty, Expr::Select(self.1, then, otherwise)),
        }
    }

    pub fn select(self, then: impl IntoFloat<'k>, otherwise: impl IntoFloat<'k>) -> Float<'k> {
        Float(self.0, self.choose(Type::Float, then.into_float(self.0).1, otherwise.into_float(self.0).1))
    }

    pub fn select_int(self, then: impl IntoInt<'k>, otherwise: impl IntoInt<'k>) -> Int<'k> {
        Int(self.0, self.choose(Type::Int, then.into_int(self.0).1, otherwise.into_int(self.0).1))
    }
}

impl<'k> Variable<'k> {
    pub fn get(self) -> Float<'k> {
        Float(self.0, self.0.define(Type::Float, Expr::Get(self.1)))
    }

    pub fn set(self, value: impl IntoFloat<'k>) {
        self.0.push(Statement::Set(self.1, value.into_float(self.0).1));
    }

    /// Adds `a × b`.
    pub fn add_product(self, a: Float<'k>, b: impl IntoFloat<'k>) {
        self.set(a.mul_add(b, self.get()));
    }
}

impl<'k> IntVariable<'k> {
    pub fn get(self) -> Int<'k> {
        Int(self.0, self.0.define(Type::Int, Expr::Get(self.1)))
    }

    pub fn set(self, value: impl IntoInt<'k>) {
        self.0.push(Statement::Set(self.1, value.into_int(self.0).1));
    }
}

impl<'k, T: IntoInt<'k>> ops::Add<T> for Pointer<'k> {
    type Output = Self;
    fn add(self, bytes: T) -> Self {
        Self { memory: self.memory, offset: self.offset + bytes }
    }
}

impl<'k> Pointer<'k> {
    pub(super) fn new(memory: Memory, offset: Int<'k>) -> Self {
        Self { memory, offset }
    }

    pub(super) fn address(self, written: bool) -> Address {
        if written {
            self.offset.0.mark_written(self.memory);
        }
        let (offset, displacement) = self.offset.0.split_constant(self.offset.1);
        Address { memory: self.memory, offset, displacement }
    }

    fn load<const N: usize>(self, element: Element, ty: Type) -> [Value; N] {
        let k = self.offset.0;
        let results = [(); N].map(|()| k.fresh(ty, None));
        k.push(Statement::Load { results: results.to_vec(), element, address: self.address(false) });
        results
    }

    fn store(self, element: Element, values: &[Value]) {
        self.offset.0.push(Statement::Store { values: values.to_vec(), element, address: self.address(true) });
    }

    /// Moves by 32-bit words.
    pub fn at(self, words: impl IntoInt<'k>) -> Self {
        self + words.into_int(self.offset.0) * 4
    }

    pub fn byte(self) -> Int<'k> {
        Int(self.offset.0, self.load::<1>(Element::Byte, Type::Int)[0])
    }

    pub fn half(self) -> Int<'k> {
        Int(self.offset.0, self.load::<1>(Element::Half, Type::Int)[0])
    }

    pub fn int(self) -> Int<'k> {
        self.ints::<1>()[0]
    }

    pub fn float(self) -> Float<'k> {
        self.floats::<1>()[0]
    }

    /// One load of 1, 2 or 4 words, aligned to its whole size.
    pub fn ints<const N: usize>(self) -> [Int<'k>; N] {
        self.load(Element::Word, Type::Int).map(|value| Int(self.offset.0, value))
    }

    /// One load of 1, 2 or 4 words, aligned to its whole size.
    pub fn floats<const N: usize>(self) -> [Float<'k>; N] {
        self.load(Element::Word, Type::Float).map(|value| Float(self.offset.0, value))
    }

    pub fn set_byte(self, value: Int<'k>) {
        self.store(Element::Byte, &[value.1]);
    }

    pub fn set_half(self, value: Int<'k>) {
        self.store(Element::Half, &[value.1]);
    }

    pub fn set_float(self, value: impl IntoFloat<'k>) {
        self.set_floats([value.into_float(self.offset.0)]);
    }

    pub fn set_ints<const N: usize>(self, values: [Int<'k>; N]) {
        self.store(Element::Word, &values.map(|value| value.1));
    }

    pub fn set_floats<const N: usize>(self, values: [Float<'k>; N]) {
        self.store(Element::Word, &values.map(|value| value.1));
    }
}
