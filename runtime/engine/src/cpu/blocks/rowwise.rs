//! The block operations that go along a row of floats.

use kernels_ir::layout::SPAN;
use kernels_ir::{BlockOp, CodedSpan};

use crate::cpu::machine::{Machine, Operands, OperandsOf};

#[inline(always)]
pub fn clear<M: Machine>(m: M, &Operands { pointers: [out, ..], counts: [len, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len * 4, by 4 * M::LANES => { m.store(out + at, m.float(0.0)) });
}

#[inline(always)]
pub fn scale<M: Machine>(m: M, accumulate: bool, operands: &OperandsOf<M>) {
    let Operands { pointers: [out, input, ..], counts: [rows, len, out_stride, in_stride, factor, ..] } = *operands;
    let factor = m.splat(factor);
    repeat!(m, row below rows, by 1 => {
        let (out, input) = (out + row * out_stride, input + row * in_stride);
        repeat!(m, at below len * 4, by 4 * M::LANES => {
            let x = m.load(input + at);
            m.store(out + at, if accumulate { m.mul_add(x, factor, m.load(out + at)) } else { m.mul(x, factor) });
        });
    });
}

#[inline(always)]
pub fn normalise<M: Machine>(m: M, operands: &OperandsOf<M>) {
    let Operands { pointers: [out, input, weight, ..], counts: [len, per_width, epsilon, ..] } = *operands;
    let mut squares = [m.float(0.0); 2];
    repeat!(m, at below len * 4, by 8 * M::LANES, squares in &mut squares => {
        let (x, y) = (m.load(input + at), m.load(input + at + 4 * M::LANES));
        (squares[0], squares[1]) = (m.mul_add(x, x, squares[0]), m.mul_add(y, y, squares[1]));
    });
    let mean = m.mul_add(m.total(m.add(squares[0], squares[1])), m.splat(per_width), m.splat(epsilon));
    let factor = m.div(m.float(1.0), m.sqrt(mean));
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        m.store(out + at, m.mul(m.mul(m.load(input + at), factor), m.load(weight + at)));
    });
}

#[inline(always)]
pub fn quantise<M: Machine>(m: M, operands: &OperandsOf<M>) {
    let Operands { pointers: [out, input, ..], counts: [spans, out_stride, in_stride, ..] } = *operands;
    let vectors = SPAN / M::LANES;
    repeat!(m, span below spans, by 1 => {
        let (out, input) = (out + span * out_stride, input + span * in_stride);
        // The floor keeps the inverse finite for a span of zeros.
        let mut peak = m.float(1e-20);
        unroll!(vector in [0 1 2 3 4 5 6 7] below vectors => {
            peak = m.larger(peak, m.and(m.load(input + 4 * M::LANES * vector), m.splat(m.int(0x7fff_ffff))));
        });
        let peak = m.largest(peak);
        let (inverse, mut sums) = (m.div(m.float(127.0), peak), [m.float(0.0); 2]);
        unroll!(vector in [0 1 2 3 4 5 6 7] below vectors => {
            let codes = m.round(m.mul(m.load(input + 4 * M::LANES * vector), inverse));
            m.store_i8(out + M::LANES * vector, codes);
            sums[2 * vector / vectors] = m.add_ints(sums[2 * vector / vectors], codes);
        });
        let (first, second) = (m.total(m.to_float(sums[0])), m.total(m.to_float(sums[1])));
        m.store_first(out + CodedSpan::SCALE, m.mul(peak, m.float(1.0 / 127.0)));
        m.store_first(out + CodedSpan::SUM, m.add(first, second));
        m.store_first(out + CodedSpan::HALF_SUMS, first);
        m.store_first(out + (CodedSpan::HALF_SUMS + 4), second);
    });
}

#[inline(always)]
pub fn swiglu<M: Machine>(m: M, &Operands { pointers: [gate, up, ..], counts: [len, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        let x = m.load(gate + at);
        m.store(gate + at, m.mul(times_sigmoid(m, x, x), m.load(up + at)));
    });
}

#[inline(always)]
pub fn geglu<M: Machine>(m: M, &Operands { pointers: [gate, up, ..], counts: [len, ..] }: &OperandsOf<M>) {
    let [linear, cubic] = BlockOp::GELU;
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        let x = m.load(gate + at);
        let inner = m.mul(x, m.mul_add(m.mul(x, x), m.float(cubic), m.float(linear)));
        m.store(gate + at, m.mul(times_sigmoid(m, x, inner), m.load(up + at)));
    });
}

#[inline(always)]
pub fn clamped_swiglu<M: Machine>(m: M, &Operands { pointers: [gate, up, ..], counts: [len, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        let x = m.smaller(m.float(7.0), m.load(gate + at));
        let y = m.smaller(m.float(7.0), m.larger(m.float(-7.0), m.load(up + at)));
        m.store(gate + at, m.mul(times_sigmoid(m, x, m.mul(x, m.float(1.702))), m.add(y, m.float(1.0))));
    });
}

#[inline(always)]
pub fn soft_cap<M: Machine>(m: M, &Operands { pointers: [out, ..], counts: [len, cap, ..] }: &OperandsOf<M>) {
    let cap = m.splat(cap);
    let slope = m.div(m.float(2.0), cap);
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        m.store(out + at, m.sub(times_sigmoid(m, m.add(cap, cap), m.mul(m.load(out + at), slope)), cap));
    });
}

#[inline(always)]
pub fn centre<M: Machine>(m: M, operands: &OperandsOf<M>) {
    let Operands { pointers: [out, input, ..], counts: [len, per_len, ..] } = *operands;
    let mut sums = [m.float(0.0); 2];
    repeat!(m, at below len * 4, by 8 * M::LANES, sums in &mut sums => {
        (sums[0], sums[1]) = (m.add(sums[0], m.load(input + at)), m.add(sums[1], m.load(input + at + 4 * M::LANES)));
    });
    let mean = m.mul(m.total(m.add(sums[0], sums[1])), m.splat(per_len));
    repeat!(m, at below len * 4, by 4 * M::LANES => { m.store(out + at, m.sub(m.load(input + at), mean)) });
}

#[inline(always)]
pub fn gelu<M: Machine>(m: M, &Operands { pointers: [out, ..], counts: [len, a, b, c, ..] }: &OperandsOf<M>) {
    let (a, b, c) = (m.splat(a), m.splat(b), m.splat(c));
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        let x = m.load(out + at);
        let square = m.smaller(m.float(BlockOp::GELU_REACH), m.mul(x, x));
        m.store(out + at, times_sigmoid(m, x, m.mul(x, m.mul_add(m.mul_add(c, square, b), square, a))));
    });
}

#[inline(always)]
pub fn clamp<M: Machine>(m: M, &Operands { pointers: [out, ..], counts: [len, low, high, ..] }: &OperandsOf<M>) {
    let (low, high) = (m.splat(low), m.splat(high));
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        m.store(out + at, m.smaller(high, m.larger(low, m.load(out + at))));
    });
}

#[inline(always)]
pub fn multiply<M: Machine>(m: M, &Operands { pointers: [out, factors, ..], counts: [len, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        m.store(out + at, m.mul(m.load(out + at), m.load(factors + at)));
    });
}

#[inline(always)]
pub fn gate<M: Machine>(m: M, &Operands { pointers: [out, gate, ..], counts: [len, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len * 4, by 4 * M::LANES => {
        m.store(out + at, times_sigmoid(m, m.load(out + at), m.load(gate + at)));
    });
}

#[inline(always)]
pub fn prefetch<M: Machine>(m: M, &Operands { pointers: [start, ..], counts: [len_bytes, ..] }: &OperandsOf<M>) {
    repeat!(m, at below len_bytes, by 512 => { m.prefetch(start + at, 512) });
}

/// `x × sigmoid(gate)`.
#[inline(always)]
pub fn times_sigmoid<M: Machine>(m: M, x: M::Vector, gate: M::Vector) -> M::Vector {
    m.div(x, m.add(exp(m, m.sub(m.float(0.0), gate)), m.float(1.0)))
}

#[inline(always)]
pub fn softmax<M: Machine>(m: M, operands: &OperandsOf<M>) {
    let Operands { pointers: [scores, sums, state, ..], counts: [len, sums_len, ..] } = *operands;
    let before = m.load_splat(state);
    let (mut peak, mut total) = ([before], [m.float(0.0)]);
    repeat!(m, at below len * 4, by 4 * M::LANES, peak in &mut peak => {
        peak[0] = m.larger(peak[0], m.load(scores + at));
    });
    let peak = m.largest(peak[0]);
    repeat!(m, at below len * 4, by 4 * M::LANES, total in &mut total => {
        let weight = exp(m, m.sub(m.load(scores + at), peak));
        m.store(scores + at, weight);
        total[0] = m.add(total[0], weight);
    });
    let factor = exp(m, m.sub(before, peak));
    m.store_first(state, peak);
    m.store_first(state + 4, m.mul_add(m.load_splat(state + 4), factor, m.total(total[0])));
    repeat!(m, at below sums_len * 4, by 4 * M::LANES => { m.store(sums + at, m.mul(m.load(sums + at), factor)) });
}

/// Within a few units in the last place. It is 0 from -88 down, and stops growing at 88.
#[inline(always)]
fn exp<M: Machine>(m: M, x: M::Vector) -> M::Vector {
    // ln 2 in two parts, the first so short that its product with the power is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = m.smaller(m.float(88.0), m.larger(m.float(-88.0), x));
    let power = m.round(m.mul(x, m.float(std::f32::consts::LOG2_E)));
    let whole = m.to_float(power);
    let rest = m.mul_add(whole, m.float(-LN_2_LOW), m.mul_add(whole, m.float(-LN_2_HIGH), x));
    let mut series = m.float(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = m.mul_add(series, rest, m.float(1.0 / factorial));
    }
    m.mul(series, m.shift_left(m.add_ints(power, m.splat(m.int(127))), 23))
}
