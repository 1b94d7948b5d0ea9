//! Products with matrices that are stored by column.

use engine::cpu::Isa;
use kernels_ir::layout::{BAND_ROWS, Coding, Columns, Layout, Row, padded};
use rand::Rng;
use templates::columns::{ColumnGated, ColumnProduct, Factor, Halves, typical};
use templates::cpu::Cpu;
use templates::ops::Activation;

use crate::products::random_matrix;
use crate::rig::{Rig, STEPS, StepRow, all_rows, assert_close, dot, quantised, sigmoid};
use crate::weights::{LAYOUTS, Q4_K, Q6_K, Q8_0};

const DENSE_BYTES: usize = 3 << 30;

struct Packed {
    matrix: Columns,
    cols: Vec<usize>,
    weights: Vec<Vec<f32>>,
    bytes: Vec<u8>,
}

/// That of a layout which can be stored by column.
fn coding(layout: Layout) -> Option<Coding> {
    if let Layout::Coded(coding) = layout { Some(coding).filter(|_| layout.has_columns()) } else { None }
}

impl Packed {
    fn new(rows: &[Row], cols: Vec<usize>) -> Self {
        let matrix = Columns::new(coding(rows[0].layout).unwrap(), rows.len(), &cols);
        let mut bytes: Vec<u8> = matrix.index(&cols).iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes.resize(matrix.len_bytes(), 0);
        for (index, band) in rows.chunks(BAND_ROWS).enumerate() {
            matrix.pack_band(&cols, index * BAND_ROWS, band, &mut bytes);
        }
        let floats = |row: &Row| {
            let mut all = vec![0.0; row.codes.len()];
            row.dequantise(&mut all);
            cols.iter().map(|&col| all[col]).collect()
        };
        Self { matrix, weights: rows.iter().map(floats).collect(), cols, bytes }
    }

    /// The products with the activations that reach the threshold, each rounded with those of its group.
    fn expect(&self, input: &[f32], threshold: f32) -> Vec<f32> {
        let kept: Vec<_> = input.iter().map(|&x| if x.abs() < threshold { 0.0 } else { x }).zip(&self.cols).collect();
        let group = usize::from(self.matrix.coding.group);
        let rounded: Vec<f32> = kept
            .chunk_by(|a, b| a.1 / group == b.1 / group)
            .flat_map(|group| quantised(&group.iter().map(|&(x, _)| x).collect::<Vec<_>>()))
            .collect();
        self.weights.iter().map(|row| dot(row, &rounded)).collect()
    }
}

/// Starts a step with a row at each of these positions.
fn reset_at(rig: &mut Rig, positions: &[usize]) {
    rig.reset(positions.len());
    let rows: Vec<_> = positions.iter().map(|&position| StepRow { position, ..StepRow::default() }).collect();
    rig.set_table(&rows, &[], &[vec![]]);
}

pub fn packing_columns_can_be_undone() {
    let mut rig = Rig::new(Isa::Portable);
    for (name, layout) in LAYOUTS.into_iter().filter(|&(_, layout)| coding(layout).is_some()) {
        let rows = random_matrix(&mut rig, layout, 530, 768);
        let (first, second): (Vec<_>, Vec<_>) = (0..768).partition(|&col| col > 300 && rig.rng.random_bool(0.4));
        let parts = [first, second].map(|cols| Packed::new(&rows, cols));
        for (index, original) in rows.iter().enumerate() {
            let mut row = Row::zeros(layout, 768);
            parts.iter().for_each(|part| part.matrix.unpack_row(&part.cols, &part.bytes, index, &mut row));
            assert!(row == *original, "{name}, row {index}");
        }
    }
}

pub fn chosen_columns_of_every_coding_multiply(isa: Isa) {
    let mut rig = Rig::new(isa);
    for (index, (name, layout)) in LAYOUTS.into_iter().filter(|&(_, layout)| coding(layout).is_some()).enumerate() {
        for (rows, share, threshold) in [(70, 0.05, 0.0), (1100, 0.8, 0.4)] {
            let (capacity, count) = STEPS[(index + rows / 1000) % STEPS.len()];
            let cols: Vec<usize> = (256..1280).filter(|_| rig.rng.random_bool(share)).collect();
            let packed = Packed::new(&random_matrix(&mut rig, layout, rows, 1536), cols);
            let (input, start) = (rig.random_rows(count.min(19), packed.cols.len()), rig.random(rows));
            let factor = Factor {
                matrix: packed.matrix,
                dense_bytes: (threshold > 0.0).then_some(DENSE_BYTES),
                is_relative: false,
                cores: 8,
            };
            let op = ColumnProduct { rows: all_rows(capacity), factor, accumulate: index % 2 == 0 };
            reset_at(&mut rig, &Vec::from_iter((0..input.len()).map(|row| row ^ 1)));
            rig.set("weights0", &packed.bytes);
            rig.set_floats("threshold", &[threshold]);
            rig.set_rows("in_float", &input, capacity);
            rig.set_rows("out", &vec![start.clone(); input.len()], capacity);
            rig.run(Cpu::column_product(&op));
            let expect = |(row, x): (usize, &Vec<f32>)| {
                // The second row is a sequence's first, which skips nothing.
                let products = packed.expect(x, if row == 1 { 0.0 } else { threshold }).into_iter().zip(&start);
                products.map(|(product, start)| if op.accumulate { product + start } else { product }).collect()
            };
            let expected: Vec<Vec<f32>> = input.iter().enumerate().map(expect).collect();
            assert_close(&rig.rows("out", input.len(), padded(rows)), &expected, 2e-5, &format!("{name}: {op:?}"));
        }
    }
}

/// Columns of a few kilobytes are taken in passes of eight.
pub fn long_columns_multiply_however_many_a_group_has(isa: Isa) {
    let mut rig = Rig::new(isa);
    for (name, layout) in LAYOUTS {
        let Some(coding) = coding(layout) else { continue };
        let (few, rows) = (random_matrix(&mut rig, layout, 67, 512), 8 * 3000 / usize::from(coding.bits));
        let packed = Packed::new(&Vec::from_iter(few.into_iter().cycle().take(rows)), (0..512).collect());
        let counts = [32, 0, 1, 4, 5, 8, 9, 0, 0, 13, 17, 21, 25, 29, 3, 12];
        let kept = |(col, x): (usize, f32)| if col % 32 < counts[col / 32] { x + x.signum() } else { 0.1 };
        let input: Vec<f32> = rig.random(512).into_iter().enumerate().map(kept).collect();
        reset_at(&mut rig, &[1]);
        rig.set("weights0", &packed.bytes);
        rig.set_floats("threshold", &[0.5]);
        rig.set_rows("in_float", std::slice::from_ref(&input), 1);
        let factor = Factor { matrix: packed.matrix, dense_bytes: Some(DENSE_BYTES), is_relative: false, cores: 2 };
        rig.run(Cpu::column_product(&ColumnProduct { rows: all_rows(1), factor, accumulate: false }));
        assert_close(&rig.rows("out", 1, padded(rows)), &[packed.expect(&input, 0.5)], 2e-5, name);
    }
}

pub fn a_relative_threshold_follows_the_bulk_of_its_row(isa: Isa) {
    let mut rig = Rig::new(isa);
    let packed = Packed::new(&random_matrix(&mut rig, Q4_K, 64, 1280), (0..1280).collect());
    let usual = rig.random(1280);
    let mut shrunk: Vec<f32> = usual.iter().map(|x| x / 1024.0).collect();
    shrunk[7] = 40.0;
    assert!((1024.0 * typical(&shrunk) / typical(&usual) - 1.0).abs() < 0.03);
    let input = [usual, shrunk, vec![0.0; 1280]];
    reset_at(&mut rig, &[1, 2, 3]);
    rig.set("weights0", &packed.bytes);
    rig.set_floats("threshold", &[0.6]);
    rig.set_rows("in_float", &input, 3);
    let factor = Factor { matrix: packed.matrix, dense_bytes: Some(DENSE_BYTES), is_relative: true, cores: 2 };
    rig.run(Cpu::column_product(&ColumnProduct { rows: all_rows(3), factor, accumulate: false }));
    assert_close(&rig.rows("out", 3, 64), &input.map(|x| packed.expect(&x, 0.6 * typical(&x))), 2e-5, "Q4_K");
}

pub fn extreme_columns_do_not_saturate(isa: Isa) {
    let mut rig = Rig::new(isa);
    for (name, layout) in LAYOUTS {
        let Some(coding) = coding(layout) else { continue };
        let mut rows = random_matrix(&mut rig, layout, 32, 256);
        rows.iter_mut().for_each(|row| row.codes.fill(((1u16 << coding.bits) - 1) as u8));
        let (packed, input) = (Packed::new(&rows, (0..256).collect()), [vec![1.0; 256], vec![-1.0; 256]]);
        rig.reset(2);
        rig.set("weights0", &packed.bytes);
        rig.set_rows("in_float", &input, 2);
        let factor = Factor { matrix: packed.matrix, dense_bytes: None, is_relative: false, cores: 2 };
        rig.run(Cpu::column_product(&ColumnProduct { rows: all_rows(2), factor, accumulate: false }));
        assert_close(&rig.rows("out", 2, 32), &input.map(|x| packed.expect(&x, 0.0)), 2e-5, name);
    }
}

pub fn skipped_bytes_are_counted_and_play_no_part(isa: Isa) {
    let (mut rig, threshold) = (Rig::new(isa), 0.3);
    // One matrix has the rows of both halves, the first being padded.
    for (layouts, rows) in [(&[Q4_K, Q6_K][..], 280), (&[Q8_0, Q4_K], 280), (&[Q4_K], 288 + 280)] {
        let packed = |&layout| Packed::new(&random_matrix(&mut rig, layout, rows, 1280), (0..1280).collect());
        let mut halves: Vec<Packed> = layouts.iter().map(packed).collect();
        let input = rig.random(1280);
        let products: Vec<f32> = halves.iter().flat_map(|half| half.expect(&input, threshold)).collect();
        let (gates, ups) = (&products[..280], &products[products.len() - 280..]);
        let expected: Vec<f32> = gates.iter().zip(ups).map(|(&gate, up)| gate * sigmoid(gate) * up).collect();
        reset_at(&mut rig, &[1, 2]);
        let mut read_bytes = 0;
        for (index, Packed { matrix, bytes, .. }) in halves.iter_mut().enumerate() {
            read_bytes += matrix.codes_offset();
            for (x, column) in input.iter().zip(bytes[matrix.codes_offset()..].chunks_mut(matrix.column_stride())) {
                if x.abs() < threshold { column.fill(0xa5) } else { read_bytes += matrix.column_bytes() }
            }
            rig.set(&format!("weights{index}"), bytes);
        }
        rig.set_floats("threshold", &[threshold]);
        rig.set("counters", &[0; Cpu::COUNTERS_BYTES]);
        rig.set_rows("in_float", &[input.clone(), input], 2);
        let factor = |half: &Packed| Factor {
            matrix: half.matrix,
            dense_bytes: Some(DENSE_BYTES),
            is_relative: false,
            cores: 2,
        };
        let stored = match &halves[..] {
            [gate, up] => Halves::Apart([gate, up].map(factor)),
            _ => Halves::Stacked(factor(&halves[0])),
        };
        rig.run(Cpu::column_gated(&ColumnGated { rows: all_rows(2), halves: stored, activation: Activation::Silu }));
        assert_close(&rig.rows("out_float", 2, 288), &[expected.clone(), expected], 5e-5, "the gated product");
        let counts: Vec<usize> =
            rig.words("counters").chunks(2).map(|w| w[0] as usize + ((w[1] as usize) << 32)).collect();
        let total = |first: usize| counts[first..].iter().step_by(2).sum::<usize>();
        assert_eq!([total(0), total(1)], [2 * read_bytes, 2 * halves.len() * DENSE_BYTES]);
    }
}
