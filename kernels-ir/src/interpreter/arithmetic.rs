//! Evaluates an expression for all the threads of a workgroup at once.

use half::f16;

use crate::{BinaryOp, Expr, Type, UnaryOp, Value};

/// A number for each thread, for each value or variable.
pub(super) struct Registers {
    threads: usize,
    words: Vec<u32>,
}

impl Registers {
    pub fn new(count: usize, threads: usize) -> Self {
        Self { threads, words: vec![0; count * threads] }
    }

    pub fn of(&self, index: u32) -> &[u32] {
        &self.words[index as usize * self.threads..][..self.threads]
    }

    pub fn of_mut(&mut self, index: u32) -> &mut [u32] {
        &mut self.words[index as usize * self.threads..][..self.threads]
    }
}

pub(super) struct Inputs<'a> {
    pub types: &'a [Type],
    pub values: &'a Registers,
    pub vars: &'a Registers,
    pub workgroup: [u32; 3],
}

#[inline(always)]
fn map<const N: usize>(out: &mut [u32], operands: [&[u32]; N], f: impl Fn([u32; N]) -> u32) {
    let operands = operands.map(|words| &words[..out.len()]);
    for (thread, word) in out.iter_mut().enumerate() {
        *word = f(std::array::from_fn(|operand| operands[operand][thread]));
    }
}

#[inline(always)]
fn map_floats<const N: usize>(out: &mut [u32], operands: [&[u32]; N], f: impl Fn([f32; N]) -> f32) {
    map(out, operands, |words| f(std::array::from_fn(|operand| f32::from_bits(words[operand]))).to_bits());
}

#[inline(always)]
fn dot4(unsigned: u32, signed: u32, sum: u32) -> u32 {
    let term = |byte: u32| ((unsigned >> (8 * byte)) & 0xff).wrapping_mul((signed >> (8 * byte)) as i8 as u32);
    sum.wrapping_add(term(0)).wrapping_add(term(1)).wrapping_add(term(2)).wrapping_add(term(3))
}

#[inline(always)]
pub(super) fn add_signed_bytes(sum: u32, (a, b): (u32, u32)) -> u32 {
    let terms = a.to_le_bytes().into_iter().zip(b.to_le_bytes()).map(|(a, b)| i32::from(a as i8) * i32::from(b as i8));
    sum.wrapping_add_signed(terms.sum())
}

/// The sum is the bits of a float.
#[inline(always)]
pub(super) fn add_halves(sum: u32, (a, b): (u32, u32)) -> u32 {
    let widen = |word: u32| f16::from_bits(word as u16).to_f32_const();
    (f32::from_bits(sum) + widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16)).to_bits()
}

#[inline(always)]
pub(super) fn add_short_floats(sum: u32, (a, b): (u32, u32)) -> u32 {
    let cut = |word: u32| f32::from_bits(word & 0xffff_e000);
    (f32::from_bits(sum) + cut(a) * cut(b)).to_bits()
}

/// The product is exact in a double, and this needs no instruction that an old CPU lacks.
#[inline(always)]
fn fused(a: f32, b: f32, c: f32) -> f32 {
    (f64::from(a) * f64::from(b) + f64::from(c)) as f32
}

fn narrowed(float: u32) -> u32 {
    u32::from(f16::from_f32(f32::from_bits(float)).to_bits())
}

fn fused_halves(words: [u32; 3]) -> u32 {
    let half = |shift: u32| {
        let [a, b, c] = words.map(|word| f16::from_bits((word >> shift) as u16).to_f64_const());
        u32::from(f16::from_f64(a * b + c).to_bits()) << shift
    };
    half(0) | half(16)
}

/// Inactive threads are computed too: no expression has an effect, and their results are never read.
pub(super) fn evaluate(expr: &Expr, inputs: &Inputs<'_>, out: &mut [u32]) {
    let of = |value: Value| inputs.values.of(value.0);
    match *expr {
        Expr::Const(_, bits) => out.fill(bits),
        Expr::Thread => out.iter_mut().zip(0..).for_each(|(word, thread)| *word = thread),
        Expr::Workgroup(axis) => out.fill(inputs.workgroup[usize::from(axis)]),
        Expr::Get(var) => out.copy_from_slice(inputs.vars.of(var.0)),
        Expr::Unary(op, a) => unary(op, [of(a)], out),
        Expr::Binary(op, a, b) if inputs.types[a.0 as usize] == Type::Float => on_floats(op, [of(a), of(b)], out),
        Expr::Binary(op, a, b) => on_ints(op, [of(a), of(b)], out),
        Expr::MulAdd(a, b, c) => map_floats(out, [of(a), of(b), of(c)], |[a, b, c]| fused(a, b, c)),
        Expr::MulAddHalves(a, b, c) => map(out, [of(a), of(b), of(c)], fused_halves),
        Expr::PackHalves(a, b) => map(out, [of(a), of(b)], |[low, high]| narrowed(low) | (narrowed(high) << 16)),
        Expr::Select(c, a, b) => map(out, [of(c), of(a), of(b)], |[c, a, b]| if c != 0 { a } else { b }),
        Expr::Dot4(a, b, c) => map(out, [of(a), of(b), of(c)], |[a, b, c]| dot4(a, b, c)),
        Expr::Lookup(table, a) => {
            map(out, [of(a)], |[a]| u32::from_le_bytes(a.to_le_bytes().map(|code| table[usize::from(code & 15)])));
        }
        Expr::ShuffleXor(a, mask) => {
            out.iter_mut().enumerate().for_each(|(thread, word)| *word = of(a)[thread ^ mask as usize]);
        }
    }
}

fn unary(op: UnaryOp, a: [&[u32]; 1], out: &mut [u32]) {
    match op {
        UnaryOp::Abs => map_floats(out, a, |[x]| x.abs()),
        UnaryOp::Sqrt => map_floats(out, a, |[x]| x.sqrt()),
        UnaryOp::Exp => map_floats(out, a, |[x]| x.exp()),
        UnaryOp::Log => map_floats(out, a, |[x]| x.ln()),
        UnaryOp::Sin => map_floats(out, a, |[x]| x.sin()),
        UnaryOp::Cos => map_floats(out, a, |[x]| x.cos()),
        UnaryOp::IntToFloat => map(out, a, |[x]| (x as i32 as f32).to_bits()),
        UnaryOp::Round => map(out, a, |[x]| f32::from_bits(x).round_ties_even() as i32 as u32),
        UnaryOp::HalfToFloat => map(out, a, |[x]| f16::from_bits(x as u16).to_f32_const().to_bits()),
        UnaryOp::FloatToHalf => map(out, a, |[x]| narrowed(x)),
        UnaryOp::BitsToFloat | UnaryOp::FloatToBits => out.copy_from_slice(a[0]),
    }
}

fn on_floats(op: BinaryOp, operands: [&[u32]; 2], out: &mut [u32]) {
    match op {
        BinaryOp::Add => map_floats(out, operands, |[a, b]| a + b),
        BinaryOp::Sub => map_floats(out, operands, |[a, b]| a - b),
        BinaryOp::Mul => map_floats(out, operands, |[a, b]| a * b),
        BinaryOp::Div => map_floats(out, operands, |[a, b]| a / b),
        BinaryOp::Min => map_floats(out, operands, |[a, b]| a.min(b)),
        BinaryOp::Max => map_floats(out, operands, |[a, b]| a.max(b)),
        BinaryOp::Less => map(out, operands, |[a, b]| u32::from(f32::from_bits(a) < f32::from_bits(b))),
        _ => unreachable!("the verifier allows no other operation on floats"),
    }
}

fn on_ints(op: BinaryOp, operands: [&[u32]; 2], out: &mut [u32]) {
    // Choosing the operation outside the loop lets each loop vectorise.
    macro_rules! dispatch {
        ($($op:ident)*) => {
            match op { $(BinaryOp::$op => map(out, operands, |[a, b]| BinaryOp::$op.on_ints(a, b)),)* }
        };
    }
    dispatch!(Add Sub Mul Div Rem Min Max Less Equal And Or Xor ShiftLeft ShiftRight ShiftRightSigned);
}
