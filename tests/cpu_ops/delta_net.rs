//! Gated DeltaNet, over slots that start as NaNs.

use engine::cpu::Isa;
use templates::cpu::Cpu;
use templates::ops::DeltaNet;

use crate::rig::{BOTH, Rig, StepRow, all_rows, dot, sigmoid};
use crate::rows::rms_norm;

/// Key heads, value heads, key width, value width and taps.
const SHAPES: [[usize; 5]; 4] = [[2, 4, 128, 128, 4], [1, 3, 32, 96, 2], [3, 3, 64, 32, 8], [2, 2, 256, 64, 3]];
const SLOTS: usize = 4;

/// A sequence as the reference keeps it.
#[derive(Clone, Default)]
struct Sequence {
    rows: Vec<Vec<f32>>,
    /// For each value head, the matrix's columns.
    matrices: Vec<Vec<Vec<f32>>>,
}

struct Model {
    rig: Rig,
    op: DeltaNet,
    convolution: Vec<f32>,
    decay: Vec<f32>,
    step_bias: Vec<f32>,
    norm: Vec<f32>,
    sequences: Vec<Sequence>,
}

impl Model {
    fn new(mut rig: Rig, [key_heads, value_heads, key_width, value_width, taps]: [usize; 5]) -> Self {
        let (rows, one_sequence, epsilon, forms) = (all_rows(1), false, 1e-4, BOTH);
        let op = DeltaNet {
            has_sigmoid_gate: false,
            rows,
            one_sequence,
            key_heads,
            value_heads,
            key_width,
            value_width,
            taps,
            epsilon,
            groups_heads: false,
            forms,
        };
        let [convolution, step_bias, norm] =
            [op.channels() * taps, value_heads, value_width].map(|len| rig.random(len));
        // From a long memory to none.
        let decay = [-0.01, -1.0, -0.1, -30.0][..value_heads].to_vec();
        for (name, floats) in
            [("convolution", &convolution), ("decay", &decay), ("step_bias", &step_bias), ("norm", &norm)]
        {
            rig.set_floats(name, floats);
        }
        rig.slots = SLOTS;
        Self { rig, op, convolution, decay, step_bias, norm, sequences: vec![Sequence::default(); SLOTS] }
    }

    fn prefill(&mut self, capacity: usize, sequence: usize, count: usize) -> Vec<Vec<f32>> {
        self.step(capacity, true, &vec![sequence; count])
    }

    /// Runs and checks the next position of each listed sequence.
    fn step(&mut self, capacity: usize, one_sequence: bool, sequences: &[usize]) -> Vec<Vec<f32>> {
        let op = DeltaNet { rows: all_rows(capacity), one_sequence, ..self.op };
        let [_, _, alphas, width] = op.offsets();
        let mut projected = self.rig.random_rows(sequences.len(), width);
        // Some steps are past where the exponential overflows.
        projected.iter_mut().flat_map(|row| &mut row[alphas..]).for_each(|x| *x = 4.0 * *x + 150.0 * x.powi(41));
        let (mut rows, mut expected) = (vec![], vec![]);
        for (&sequence, row) in sequences.iter().zip(&projected) {
            rows.push(StepRow { token: 0, position: self.sequences[sequence].rows.len(), sequence });
            expected.push(self.reference(sequence, row));
        }
        self.rig.set_table(&rows, &[], &vec![vec![]; SLOTS]);
        self.rig.set_rows("projected", &projected, capacity);
        self.rig.run(Cpu::delta_net(&op));
        let actual = self.rig.rows("out_float", rows.len(), op.value_heads * op.value_width);
        self.rig.check_activation(op.rows, &expected, 1e-4, &format!("{op:?} at {}", rows[0].position));
        actual
    }

    fn reference(&mut self, sequence: usize, row: &[f32]) -> Vec<f32> {
        let DeltaNet { key_heads, value_heads, key_width, value_width, taps, epsilon, .. } = self.op;
        let (Sequence { rows, matrices }, [gates, betas, alphas, _]) =
            (&mut self.sequences[sequence], self.op.offsets());
        matrices.resize(value_heads, vec![vec![0.0; key_width]; value_width]);
        rows.push(row.to_vec());
        let silu = |x: f32| x * sigmoid(x);
        let convolve = |(channel, weights): (usize, &[f32])| {
            silu(weights.iter().rev().zip(rows.iter().rev()).map(|(weight, row)| weight * row[channel]).sum())
        };
        let mixed: Vec<f32> = self.convolution.chunks(taps).enumerate().map(convolve).collect();
        let unit = |head: usize| -> Vec<f32> {
            let x = &mixed[head * key_width..][..key_width];
            let length = (dot(x, x) + 1e-6).sqrt();
            x.iter().map(|x| x / length).collect()
        };
        let mut out = vec![];
        for (head, matrix) in matrices.iter_mut().enumerate() {
            let (query, key) = (unit(head % key_heads), unit(key_heads + head % key_heads));
            let softplus = f64::from(row[alphas + head] + self.step_bias[head]).exp().ln_1p() as f32;
            let (decay, step) = ((self.decay[head] * softplus).exp(), sigmoid(row[betas + head]));
            let update = |(column, value): (&mut Vec<f32>, &f32)| {
                column.iter_mut().for_each(|held| *held *= decay);
                let change = (value - dot(column, &key)) * step;
                column.iter_mut().zip(&key).for_each(|(held, key)| *held += key * change);
                dot(column, &query) / (key_width as f32).sqrt()
            };
            let values = &mixed[2 * key_heads * key_width + head * value_width..];
            let results: Vec<f32> = matrix.iter_mut().zip(values).map(update).collect();
            let gates = &row[gates + head * value_width..];
            out.extend(rms_norm(&results, &self.norm, epsilon).iter().zip(gates).map(|(x, &gate)| x * silu(gate)));
        }
        out
    }
}

pub fn prefill_carries_the_state_between_chunks(isa: Isa) {
    for shape in SHAPES {
        let mut model = Model::new(Rig::new(isa), shape);
        for (capacity, count) in [(2, 2), (512, 79), (64, 64), (512, 1), (8, 7), (1, 1)] {
            model.prefill(capacity, 2, count);
        }
    }
}

pub fn decoding_keeps_each_sequence_in_its_slot(isa: Isa) {
    for shape in SHAPES {
        let mut model = Model::new(Rig::new(isa), shape);
        model.prefill(512, 1, 35);
        model.step(1, false, &[0]);
        model.step(2, false, &[2, 1]);
        model.step(4, false, &[1, 1, 2]);
        model.step(8, false, &[3, 3, 1, 2, 2, 2, 2, 0]);
        // A new sequence takes over a used slot.
        model.sequences[1] = Sequence::default();
        model.step(8, false, &[0, 1, 1, 3]);
        model.step(4, false, &[1]);
    }
}

pub fn results_depend_on_neither_chunks_nor_threads(isa: Isa) {
    let [mut whole, mut parts] = [3, 1].map(|threads| Model::new(Rig::with_threads(isa, threads), SHAPES[0]));
    let apart = [parts.prefill(64, 3, 36), parts.step(1, false, &[3]), parts.step(4, false, &[3; 3])];
    assert_eq!(whole.prefill(512, 0, 40), apart.concat());
}
