//! Runs routines over named buffers, which start as NaNs and lie between guards.

use std::collections::HashMap;

use engine::cpu::{Isa, Pool, Routines};
use half::f16;
use kernels_ir::layout::{Row, SPAN, padded};
use kernels_ir::{Extent, Kernel, table, verify};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use templates::Backend;
use templates::cpu::Cpu;
use templates::ops::{Forms, Matrix, Product, Rows};

use crate::weights::{Q8_0, pack};

/// Each capacity, with a count of rows. The chunks are full, end within a batch, and leave most batches empty.
pub const STEPS: [(usize, usize); 8] = [(1, 1), (2, 2), (4, 3), (8, 1), (8, 7), (96, 96), (512, 79), (512, 1)];
pub const BOTH: Forms = Forms { float: true, coded: true };

const GUARD_BYTES: usize = 4096;
/// A NaN as an f32 and as an f16.
const POISON: u8 = 0xff;

pub struct Rig {
    pub rng: StdRng,
    /// Pages in the cache.
    pub pages: usize,
    /// Slots of recurrent state.
    pub slots: usize,
    isa: Isa,
    pool: Pool,
    buffers: HashMap<String, Buffer>,
}

struct Buffer {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

/// A row of a step.
#[derive(Clone, Copy, Default)]
pub struct StepRow {
    pub token: usize,
    pub position: usize,
    pub sequence: usize,
}

impl Buffer {
    fn new(len: usize) -> Self {
        let memory = vec![POISON; len + 2 * GUARD_BYTES + 64];
        Self { start: GUARD_BYTES + memory.as_ptr().align_offset(64), memory, len }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }

    fn guards_hold(&self) -> bool {
        self.memory[..self.start].iter().chain(&self.memory[self.start + self.len..]).all(|&byte| byte == POISON)
    }
}

pub fn all_rows(capacity: usize) -> Rows {
    Rows { capacity, wanted: false }
}

impl Rig {
    pub fn new(isa: Isa) -> Self {
        Self::with_threads(isa, 3)
    }

    pub fn with_threads(isa: Isa, threads: usize) -> Self {
        let pool = Pool::new(threads).unwrap();
        Self { rng: StdRng::seed_from_u64(7), pages: 0, slots: 0, isa, pool, buffers: HashMap::new() }
    }

    /// Drops every buffer, and starts a step of `count` rows.
    pub fn reset(&mut self, count: usize) {
        self.buffers.clear();
        self.set_table(&vec![StepRow::default(); count], &[], &[vec![]]);
    }

    pub fn set_table(&mut self, rows: &[StepRow], wanted: &[usize], page_lists: &[Vec<usize>]) {
        let mut words = vec![0; table::ROWS];
        (words[table::ROW_COUNT], words[table::WANTED_COUNT]) = (rows.len(), wanted.len());
        words[table::WANTED_ROWS..][..wanted.len()].copy_from_slice(wanted);
        for row in rows {
            let earlier: usize = page_lists[..row.sequence].iter().map(Vec::len).sum();
            let mut entry = [0; table::ROW_WORDS];
            (entry[table::TOKEN], entry[table::POSITION]) = (row.token, row.position);
            entry[table::PAGE_LIST] = table::ROWS + rows.len() * table::ROW_WORDS + earlier;
            entry[table::SEQUENCE] = row.sequence;
            words.extend(entry);
        }
        words.extend(page_lists.concat());
        self.set("table", &words.iter().flat_map(|&word| (word as u32).to_le_bytes()).collect::<Vec<_>>());
    }

    pub fn set(&mut self, name: &str, bytes: &[u8]) {
        let mut buffer = Buffer::new(bytes.len());
        buffer.bytes().copy_from_slice(bytes);
        self.buffers.insert(name.to_owned(), buffer);
    }

    pub fn set_floats(&mut self, name: &str, floats: &[f32]) {
        self.set(name, &floats.iter().flat_map(|float| float.to_le_bytes()).collect::<Vec<_>>());
    }

    /// Pads each row with zeros, and fills the rest of the capacity with NaNs.
    pub fn set_rows(&mut self, name: &str, rows: &[Vec<f32>], capacity: usize) {
        let mut floats: Vec<f32> = rows.iter().flat_map(|row| pad(row)).collect();
        floats.resize(capacity * padded(rows[0].len()), f32::NAN);
        self.set_floats(name, &floats);
    }

    pub fn random(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.rng.random_range(-1.0..1.0)).collect()
    }

    pub fn random_rows(&mut self, count: usize, width: usize) -> Vec<Vec<f32>> {
        (0..count).map(|_| self.random(width)).collect()
    }

    pub fn remove(&mut self, names: &[&str]) {
        self.buffers.retain(|name, _| !names.iter().any(|prefix| name.starts_with(prefix)));
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let buffer = self.buffers.remove(from).unwrap();
        self.buffers.insert(to.to_owned(), buffer);
    }

    pub fn words(&mut self, name: &str) -> Vec<u32> {
        let bytes = self.buffers.get_mut(name).unwrap().bytes();
        bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
    }

    /// The first `count` rows, after checking that the others were left alone.
    pub fn rows(&mut self, name: &str, count: usize, width: usize) -> Vec<Vec<f32>> {
        let floats: Vec<f32> = self.words(name).into_iter().map(f32::from_bits).collect();
        assert!(floats[count * width..].iter().all(|float| float.is_nan()), "{name} was written past the step's rows");
        floats.chunks(width).take(count).map(<[f32]>::to_vec).collect()
    }

    /// Runs the kernels in turn. A buffer that does not exist yet gets exactly its extent.
    pub fn run(&mut self, kernels: Vec<Kernel>) {
        let kernels: Vec<_> = kernels.into_iter().map(|kernel| verify(kernel).unwrap()).collect();
        let routines = Routines::compile(&kernels, self.isa).unwrap();
        for (index, kernel) in kernels.iter().enumerate() {
            let mut args = vec![];
            for param in &kernel.params {
                let len = match param.extent {
                    Extent::Bytes(len) => len as usize,
                    Extent::PerSlot(len) => len as usize * self.slots,
                    Extent::PerPage(len) => len as usize * self.pages,
                    Extent::Table | Extent::Items { .. } => 0,
                };
                if let Some(table) = templates::codebook::table_for(&param.name) {
                    self.set(&param.name, &Vec::from_iter(table.into_iter().flat_map(u32::to_le_bytes)));
                }
                let buffer = self.buffers.entry(param.name.clone()).or_insert_with(|| Buffer::new(len));
                assert!(buffer.len >= len, "{} claims more of {} than its operation has", kernel.name, param.name);
                args.push(buffer.bytes().as_mut_ptr());
            }
            // SAFETY: each buffer is a separate allocation that covers its extent, and the table's pages exist.
            self.pool.enter(|crew| unsafe { crew.run(&routines, index, &args) });
            for param in &kernel.params {
                assert!(self.buffers[&param.name].guards_hold(), "{} wrote outside {}", kernel.name, param.name);
            }
        }
    }

    /// Checks both forms of the activation `out`, with its padding. The codes are read by a product with the identity.
    pub fn check_activation(&mut self, rows: Rows, expected: &[Vec<f32>], tolerance: f32, what: &str) {
        let width = padded(expected[0].len());
        let floats = self.rows("out_float", expected.len(), width);
        assert_close(&floats, expected, tolerance, what);
        let unit = |col: usize| {
            let mut row = Row::zeros(Q8_0, width);
            row.codes.fill(128);
            (row.codes[col], row.scales[col / SPAN]) = (129, f16::ONE.to_bits());
            row
        };
        self.set("weights0", &pack(&(0..width).map(unit).collect::<Vec<_>>(), width));
        self.rename("out_coded", "in_coded");
        let matrices = vec![Matrix { layout: Q8_0, rows: width }];
        self.run(Cpu.product(&Product { rows, cols: width, matrices, accumulate: false, groups: None }));
        let rounded: Vec<_> = floats.iter().map(|row| quantised(row)).collect();
        assert_close(&self.rows("out", expected.len(), width), &rounded, 1e-5, &format!("the codes of {what}"));
        self.remove(&["out", "in_coded", "weights0"]);
    }
}

pub fn pad(row: &[f32]) -> Vec<f32> {
    let mut row = row.to_vec();
    row.resize(padded(row.len()), 0.0);
    row
}

/// What a row's 8-bit form stands for.
pub fn quantised(row: &[f32]) -> Vec<f32> {
    let span = |span: &[f32]| {
        let peak = span.iter().fold(f32::MIN_POSITIVE * 256.0, |peak, x| peak.max(x.abs()));
        span.iter().map(|x| (x * (127.0 / peak)).round_ties_even() * peak / 127.0).collect::<Vec<_>>()
    };
    row.chunks(SPAN).flat_map(span).collect()
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// The tolerance is a share of each row's largest number. Where an expected row ends, only zeros may follow.
#[track_caller]
pub fn assert_close(actual: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32, what: &str) {
    assert_eq!(actual.len(), expected.len());
    for (row, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let bound = tolerance * expected.iter().fold(0.0f32, |peak, x| peak.max(x.abs()));
        for (col, (a, e)) in actual.iter().zip(expected).enumerate() {
            assert!((a - e).abs() <= bound, "{what}: row {row}, column {col} is {a}, not {e}");
        }
        assert!(actual[expected.len()..].iter().all(|&x| x == 0.0), "{what}: the padding of row {row} is not zero");
    }
}
