//! Attention over a paged cache whose unused places hold NaNs.

use engine::cpu::Isa;
use half::f16;
use kernels_ir::table::PAGE_TOKENS;
use rand::seq::SliceRandom;
use templates::Backend;
use templates::cpu::Cpu;
use templates::ops::{Attention, CacheType, Given};

use crate::rig::{BOTH, Rig, StepRow, all_rows, dot, sigmoid};
use crate::rows::rms_norm;

/// Heads, key heads, head width and rotary pairs.
const SHAPES: [[usize; 4]; 7] =
    [[4, 2, 64, 32], [9, 3, 6, 3], [5, 5, 48, 8], [7, 1, 80, 40], [2, 1, 256, 32], [3, 3, 2, 0], [33, 1, 10, 5]];

/// Sequences, with their keys and values as the reference keeps them.
struct Model {
    rig: Rig,
    op: Attention,
    bias: Vec<f32>,
    norms: [Vec<f32>; 2],
    pages: Vec<Vec<usize>>,
    /// For each sequence, position and key head.
    history: Vec<Vec<Vec<[Vec<f32>; 2]>>>,
}

impl Model {
    fn new(isa: Isa, cache: CacheType, shape: usize, sequences: usize, context: usize) -> Self {
        let [heads, kv_heads, head_width, rotary_pairs] = SHAPES[shape];
        let op = Attention {
            rows: all_rows(1),
            one_sequence: false,
            heads,
            kv_heads,
            head_width,
            scale: 3.0 / (head_width as f32).sqrt(),
            bias: shape % 2 == 1,
            head_norm: (shape % 4 < 2).then_some(0.01),
            rotary_pairs,
            adjacent_pairs: shape % 3 == 1,
            given: Given::KeysAndValues,
            ramp: None,
            window: None,
            sight: Default::default(),
            ring_pages: None,
            chosen: None,
            sinks: false,
            value_norm: None,
            gated: matches!(shape, 2..=4),
            cache,
            forms: BOTH,
        };
        let (mut rig, pages_each) = (Rig::new(isa), context.div_ceil(PAGE_TOKENS));
        rig.pages = sequences * pages_each;
        let mut order: Vec<usize> = (0..rig.pages).collect();
        order.shuffle(&mut rig.rng);
        let (bias, norms) = (rig.random(op.qkv_offsets()[2]), [rig.random(head_width), rig.random(head_width)]);
        rig.set_floats("bias", &bias);
        rig.set_floats("query_norm", &norms[0]);
        rig.set_floats("key_norm", &norms[1]);
        let pages = order.chunks(pages_each).map(<[usize]>::to_vec).collect();
        Self { rig, op, bias, norms, pages, history: vec![vec![]; sequences] }
    }

    fn prefill(&mut self, capacity: usize, sequence: usize, count: usize) {
        self.step(capacity, true, &vec![sequence; count]);
    }

    /// Runs and checks the next position of each listed sequence.
    fn step(&mut self, capacity: usize, one_sequence: bool, sequences: &[usize]) {
        let op = Attention { rows: all_rows(capacity), one_sequence, ..self.op };
        let [key_start, value_start, width] = op.qkv_offsets();
        let qkv = self.rig.random_rows(sequences.len(), width);
        let mut angles = self.rig.random(2 * op.rotary_pairs * sequences.len());
        let (mut rows, mut expected) = (vec![], vec![]);
        for (index, (&sequence, qkv)) in sequences.iter().zip(&qkv).enumerate() {
            let angles = &angles[index * 2 * op.rotary_pairs..];
            let qkv: Vec<f32> =
                qkv.iter().zip(&self.bias).map(|(x, bias)| if op.bias { x + bias } else { *x }).collect();
            let head = |start: usize, head: usize| &qkv[start + head * op.head_width..][..op.head_width];
            let entry = |h| {
                let key = self.turn(head(key_start, h), 1, angles);
                [stored(op.cache, &key, 32), stored(op.cache, head(value_start, h), op.head_width)]
            };
            let entries = (0..op.kv_heads).map(entry).collect();
            rows.push(StepRow { token: 0, position: self.history[sequence].len(), sequence });
            self.history[sequence].push(entries);
            let attend = |h| self.attend(sequence, h, &self.turn(head(0, h), 0, angles));
            let gate = |channel| op.gate_offset().map_or(1.0, |start| sigmoid(qkv[start + channel]));
            expected.push((0..op.heads).flat_map(attend).enumerate().map(|(channel, x)| x * gate(channel)).collect());
        }
        angles.resize(2 * op.rotary_pairs * capacity, f32::NAN);
        self.rig.remove(&["work"]);
        self.rig.set_table(&rows, &[], &self.pages);
        self.rig.set_rows("qkv", &qkv, capacity);
        self.rig.set_floats("angles", &angles);
        self.rig.run(Cpu.attention(&op));
        // A key that falls between two halves, or two codes, may round either way.
        let tolerance = if op.cache == CacheType::F16 { 2e-3 } else { 1e-2 };
        self.rig.check_activation(op.rows, &expected, tolerance, &format!("{op:?} at {}", rows[0].position));
    }

    fn turn(&self, head: &[f32], norm: usize, angles: &[f32]) -> Vec<f32> {
        let mut head = self.op.head_norm.map_or(head.to_vec(), |epsilon| rms_norm(head, &self.norms[norm], epsilon));
        for pair in 0..self.op.rotary_pairs {
            let (a, b) =
                if self.op.adjacent_pairs { (2 * pair, 2 * pair + 1) } else { (pair, pair + self.op.rotary_pairs) };
            let (cos, sin) = (angles[2 * pair], angles[2 * pair + 1]);
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
        head
    }

    fn attend(&self, sequence: usize, head: usize, query: &[f32]) -> Vec<f32> {
        let (mut sums, mut total) = (vec![0.0; query.len()], 0.0);
        for entries in &self.history[sequence] {
            let [key, value] = &entries[head / (self.op.heads / self.op.kv_heads)];
            let weight = f64::from(dot(query, key) * self.op.scale).exp();
            sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
            total += weight;
        }
        sums.iter().map(|sum| (sum / total) as f32).collect()
    }
}

/// What the cache gives back. Codes share a scale in runs of `group`.
fn stored(cache: CacheType, floats: &[f32], group: usize) -> Vec<f32> {
    let coded = |run: &[f32]| {
        let scale = run.iter().fold(1e-20, |peak, x| x.abs().max(peak)) / 127.0;
        run.iter().map(|x| (x / scale).round_ties_even() * scale).collect::<Vec<_>>()
    };
    match cache {
        CacheType::F16 => floats.iter().map(|&x| f16::from_f32(x).to_f32()).collect(),
        CacheType::Q8 => floats.chunks(group).flat_map(coded).collect(),
    }
}

fn cases() -> impl Iterator<Item = (CacheType, usize)> {
    (0..SHAPES.len()).flat_map(|shape| [(CacheType::F16, shape), (CacheType::Q8, shape)])
}

pub fn prefill_attends_causally(isa: Isa) {
    for (cache, shape) in cases() {
        let mut model = Model::new(isa, cache, shape, 1, 200);
        for (capacity, count) in [(512, 37), (64, 64), (512, 1), (8, 7), (512, 60), (1, 1)] {
            model.prefill(capacity, 0, count);
        }
    }
}

pub fn decoding_attends_within_each_sequence(isa: Isa) {
    for (cache, shape) in cases() {
        let mut model = Model::new(isa, cache, shape, 4, 160);
        model.prefill(128, 1, 30);
        model.prefill(128, 2, 126);
        model.step(1, false, &[0]);
        model.step(2, false, &[2, 1]);
        model.step(4, false, &[1, 3, 2]);
        model.step(8, false, &[0, 1, 1, 2, 2, 2, 3, 0]);
    }
}

pub fn long_contexts_are_split_and_merged(isa: Isa) {
    // With three key heads there are 11 shares, which pass one stretch each at position 1,408.
    let mut model = Model::new(isa, CacheType::F16, 1, 2, 1500);
    for count in [512, 512, 250] {
        model.prefill(512, 0, count);
    }
    model.prefill(8, 0, 8);
    model.step(1, false, &[0]);
    model.prefill(512, 0, 123);
    model.step(4, false, &[0, 1, 0, 0]);
    model.step(1, false, &[0]);
}
