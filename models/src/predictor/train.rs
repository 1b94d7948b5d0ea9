//! Trains a predictor with Adam. The same examples give the same weights.

use half::bf16;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::{Mlp, add_scaled, dot};

const PARAMETERS: usize = 50_000;
/// In the widest layers even two hidden units are over the budget, and in narrow ones hundreds add nothing.
const HIDDEN: std::ops::RangeInclusive<usize> = 2..=256;
const BATCH: usize = 32;
const EPOCHS: usize = 5;
/// For the first layer this is divided by the root of its width, since each hidden unit feels all its weights move.
const RATE: f32 = 0.02;
const DECAY: f32 = 0.1;

/// Inputs, each with the outputs that fired for it.
#[derive(Clone, Debug)]
pub struct Examples {
    inputs: usize,
    outputs: usize,
    /// Half the memory of f32, and ample for a guess.
    values: Vec<bf16>,
    /// A bit for each output.
    fired: Vec<u8>,
}

impl Examples {
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Self { inputs, outputs, values: vec![], fired: vec![] }
    }

    /// The memory that one takes.
    pub fn bytes_each(&self) -> usize {
        2 * self.inputs + self.outputs.div_ceil(8)
    }

    /// Adds the input `row / rms(row)`, with the outputs whose `strengths` are above `threshold` in magnitude.
    pub fn push(&mut self, row: &[f32], epsilon: Option<f32>, strengths: &[f32], threshold: f32) {
        assert_eq!((row.len(), strengths.len()), (self.inputs, self.outputs));
        let factor = epsilon.map_or(1.0, |epsilon| (dot(row, row) / row.len() as f32 + epsilon).sqrt().recip());
        self.values.extend(row.iter().map(|value| bf16::from_f32(value * factor)));
        let byte = |eight: &[f32]| eight.iter().rfold(0, |bits, value| bits << 1 | u8::from(value.abs() > threshold));
        self.fired.extend(strengths.chunks(8).map(byte));
    }

    pub fn len(&self) -> usize {
        self.values.len() / self.inputs
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// An input, times the weights of a norm.
    pub fn input(&self, index: usize, norm: &[f32]) -> Vec<f32> {
        self.values(index).zip(norm).map(|(value, weight)| value * weight).collect()
    }

    fn values(&self, index: usize) -> impl Iterator<Item = f32> {
        // Unlike `to_f32`, this has no case for NaN, so it can be done in vectors.
        let widen = |value: &bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
        self.values[index * self.inputs..][..self.inputs].iter().map(widen)
    }

    fn bits(&self, index: usize) -> &[u8] {
        &self.fired[index * self.outputs.div_ceil(8)..][..self.outputs.div_ceil(8)]
    }

    pub fn has_fired(&self, index: usize, output: u32) -> bool {
        self.bits(index)[output as usize / 8] >> (output % 8) & 1 == 1
    }

    pub fn count_fired(&self, index: usize) -> usize {
        self.bits(index).iter().map(|byte| byte.count_ones() as usize).sum()
    }

    /// The share of the examples in which each output fired.
    pub fn rates(&self) -> Vec<f32> {
        let (mut sums, table) = (vec![0.0; self.outputs.next_multiple_of(8)], bits_as_floats());
        (0..self.len()).for_each(|index| self.add_bits(index, &table, 1.0, &mut sums));
        sums[..self.outputs].iter().map(|sum| sum / self.len() as f32).collect()
    }

    /// `sums` is padded to whole bytes of bits.
    fn add_bits(&self, index: usize, table: &[[f32; 8]; 256], factor: f32, sums: &mut [f32]) {
        for (sums, &byte) in sums.as_chunks_mut::<8>().0.iter_mut().zip(self.bits(index)) {
            *sums = std::array::from_fn(|bit| sums[bit] + factor * table[usize::from(byte)][bit]);
        }
    }

    /// Each input's mean, and the inverse of its standard deviation.
    fn moments(&self) -> [Vec<f32>; 2] {
        let (mut means, mut variances) = (vec![0.0; self.inputs], vec![1e-4; self.inputs]);
        let share = 1.0 / self.len() as f32;
        for index in 0..self.len() {
            means.iter_mut().zip(self.values(index)).for_each(|(mean, value)| *mean += value * share);
        }
        for index in 0..self.len() {
            let deviations = self.values(index).zip(&means).map(|(value, mean)| value - mean);
            variances.iter_mut().zip(deviations).for_each(|(sum, deviation)| *sum += deviation * deviation * share);
        }
        [means, variances.into_iter().map(|variance: f32| variance.sqrt().recip()).collect()]
    }
}

fn bits_as_floats() -> [[f32; 8]; 256] {
    std::array::from_fn(|byte| std::array::from_fn(|bit| (byte >> bit & 1) as f32))
}

/// A chance from 0 to 1. It has the slope of the logistic function at zero, and needs no exponential.
fn chance(score: f32) -> f32 {
    0.5 + 0.5 * score / (4.0 + score * score).sqrt()
}

/// Returns a predictor for the examples' inputs times the weights of `norm`. There must be some examples.
pub fn train(examples: &Examples, norm: &[f32]) -> Mlp {
    let (&Examples { inputs, outputs, .. }, mut random) = (examples, StdRng::seed_from_u64(1));
    let hidden = (PARAMETERS / (inputs + outputs)).clamp(*HIDDEN.start(), *HIDDEN.end());
    let zeros = Mlp { inputs, hidden, outputs, parameters: vec![0.0; hidden * (inputs + 1 + outputs) + outputs] };
    let mut mlp = zeros.clone();
    let [first, first_biases, second, second_biases] = mlp.parts_mut();
    first.fill_with(|| random.random_range(-1.0..1.0) / (inputs as f32).sqrt());
    // Units that start out on lose none of the little that a narrow layer can pass.
    first_biases.fill(0.5);
    second.fill_with(|| random.random_range(-0.1..0.1) / (hidden as f32).sqrt());
    for (bias, rate) in second_biases.iter_mut().zip(examples.rates()) {
        let centred = 2.0 * rate.clamp(0.01, 0.99) - 1.0;
        *bias = 2.0 * centred / (1.0 - centred * centred).sqrt();
    }

    let [means, mut scales] = examples.moments();
    // A channel that the norm silences never reaches the predictor.
    scales.iter_mut().zip(norm).filter(|(_, weight)| weight.abs() < 1e-6).for_each(|(scale, _)| *scale = 0.0);
    let (mut gradient, mut adam) = (zeros.clone(), Adam { moments: [zeros.clone(), zeros], steps: 0 });
    let (mut input, mut units, mut errors) =
        (vec![0.0; inputs], vec![0.0; hidden], vec![0.0; outputs.next_multiple_of(8)]);
    let (mut order, table): (Vec<usize>, _) = ((0..examples.len()).collect(), bits_as_floats());
    let total_steps = EPOCHS * order.len().div_ceil(BATCH);
    for _ in 0..EPOCHS {
        order.shuffle(&mut random);
        for batch in order.chunks(BATCH) {
            gradient.parameters.fill(0.0);
            for &index in batch {
                let standard =
                    examples.values(index).zip(&means).zip(&scales).map(|((x, mean), scale)| (x - mean) * scale);
                input.iter_mut().zip(standard).for_each(|(input, value)| *input = value);
                mlp.forward(&input, &mut units, &mut errors[..outputs]);
                errors.iter_mut().for_each(|score| *score = chance(*score));
                examples.add_bits(index, &table, -1.0, &mut errors);
                backward(&mlp, &mut gradient, [&input, &units, &errors[..outputs]]);
            }
            adam.step(&mut mlp, &gradient, total_steps);
        }
    }

    let [first, first_biases, ..] = mlp.parts_mut();
    for (row, bias) in first.chunks_mut(inputs).zip(first_biases) {
        row.iter_mut().zip(&scales).for_each(|(weight, scale)| *weight *= scale);
        *bias -= dot(row, &means);
        row.iter_mut().zip(norm).filter(|(weight, _)| **weight != 0.0).for_each(|(weight, norm)| *weight /= norm);
    }
    mlp
}

/// Adds one example's gradient, given each output's chance less its truth.
fn backward(mlp: &Mlp, gradient: &mut Mlp, [input, units, errors]: [&[f32]; 3]) {
    let (weights, [first, first_biases, second, second_biases]) = (mlp.parts()[2], gradient.parts_mut());
    add_scaled(second_biases, errors, 1.0);
    for (unit, &value) in units.iter().enumerate().filter(|&(_, &value)| value > 0.0) {
        let outputs = unit * mlp.outputs..(unit + 1) * mlp.outputs;
        let error = dot(&weights[outputs.clone()], errors);
        add_scaled(&mut second[outputs], errors, value);
        add_scaled(&mut first[unit * mlp.inputs..][..mlp.inputs], input, error);
        first_biases[unit] += error;
    }
}

struct Adam {
    /// The running means of the gradient and of its square.
    moments: [Mlp; 2],
    steps: usize,
}

impl Adam {
    /// The rate rises over the first few steps, and falls to zero at the last.
    fn step(&mut self, mlp: &mut Mlp, gradient: &Mlp, total_steps: usize) {
        const KEPT: [f32; 2] = [0.9, 0.99];
        self.steps += 1;
        let (steps, [means, squares]) = (self.steps as f32, &mut self.moments);
        let rate = RATE * (steps / 10.0).min(1.0) * (1.0 - (steps - 1.0) / total_steps as f32);
        let unbiased = (1.0 - KEPT[1].powi(self.steps as i32)).sqrt() / (1.0 - KEPT[0].powi(self.steps as i32));
        let rates = [rate * 4.0 / (mlp.inputs as f32).sqrt(), rate, rate * 4.0 / (mlp.hidden as f32).sqrt(), rate];
        let parts = mlp.parts_mut().into_iter().zip(gradient.parts()).zip(means.parts_mut()).zip(squares.parts_mut());
        for (index, (((weights, gradient), means), squares)) in parts.enumerate() {
            let (stride, kept) = (rates[index] * unbiased, if index % 2 == 0 { 1.0 - rate * DECAY } else { 1.0 });
            for (((weight, gradient), mean), square) in weights.iter_mut().zip(gradient).zip(means).zip(squares) {
                // The tiny terms keep the moments of a dead unit from becoming subnormal, which is slow.
                *mean = KEPT[0] * *mean + (1.0 - KEPT[0]) * gradient + 1e-20;
                *square = KEPT[1] * *square + (1.0 - KEPT[1]) * gradient * gradient + 1e-16;
                *weight = *weight * kept - stride * *mean / square.sqrt();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No linear function tells whether two signs agree.
    #[test]
    fn it_learns_what_needs_both_layers_whatever_the_norm() {
        let (mut random, norm) = (StdRng::seed_from_u64(2), [3.0, -0.01, 0.0, 1.0]);
        let mut make = |count: usize| {
            let mut examples = Examples::new(4, 2);
            for _ in 0..count {
                let row = [random.random_range(-1.0..1.0), random.random_range(-1.0..1.0), random.random(), 9.0];
                examples.push(&row, Some(1e-6), &[f32::from(row[0] * row[1] > 0.0), f32::from(row[0] > 0.5)], 0.5);
            }
            examples
        };
        let (examples, held_out) = (make(2000), make(500));
        let mlp = train(&examples, &norm);
        assert_eq!(mlp, train(&examples, &norm));
        let is_right = |&index: &usize| {
            let scores = mlp.scores(&held_out.input(index, &norm));
            (0..2).all(|output| (scores[output] > 0.0) == held_out.has_fired(index, output as u32))
        };
        assert!((0..500).filter(is_right).count() > 460);
    }
}
