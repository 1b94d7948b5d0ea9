//! The operations that treat each row on its own.

use engine::cpu::Isa;
use kernels_ir::layout::padded;
use rand::Rng;
use templates::Backend;
use templates::cpu::Cpu;
use templates::ops::{Angles, Embed, Rows, Tokens};
use templates::rowwise::{Operand, Out, Rowwise, Step};

use crate::rig::{BOTH, Rig, STEPS, StepRow, all_rows, assert_close, dot, pad};
use crate::weights::{LAYOUTS, pack, random_row};

pub fn embedding_is_exact_for_every_layout(isa: Isa) {
    let mut rig = Rig::new(isa);
    for (_, layout) in LAYOUTS {
        for ((capacity, count), width) in STEPS.into_iter().zip([512, 70, 768, 300, 32, 256, 544, 6]) {
            let op =
                Embed { rows: all_rows(capacity), layout, vocabulary: 45, width, fold: None, tokens: Tokens::Table };
            let table: Vec<_> = (0..op.vocabulary).map(|_| random_row(&mut rig.rng, layout, width)).collect();
            let rows: Vec<_> =
                (0..count).map(|row| StepRow { token: 44 - row * 7 % 45, ..StepRow::default() }).collect();
            rig.reset(count);
            rig.set_table(&rows, &[], &[vec![]]);
            rig.set("weights", &pack(&table, width));
            rig.run(Cpu.embed(&op));
            let mut expected = vec![vec![0.0; width]; count];
            rows.iter().zip(&mut expected).for_each(|(row, out)| table[row.token].dequantise(out));
            assert_close(&rig.rows("out", count, padded(width)), &expected, 0.0, &format!("{op:?}"));
        }
    }
}

pub fn angles_follow_the_position(isa: Isa) {
    let mut rig = Rig::new(isa);
    for (capacity, count) in STEPS {
        let op = Angles { rows: all_rows(capacity), pairs: 7, magnitude: 1.25, has_axes: false, ahead: 0 };
        let frequencies: Vec<f32> = (0..op.pairs).map(|pair| 0.2f32.powi(pair as i32)).collect();
        let row = |_| StepRow { position: rig.rng.random_range(0..200_000), ..StepRow::default() };
        let rows: Vec<_> = (0..count).map(row).collect();
        rig.reset(count);
        rig.set_table(&rows, &[], &[vec![]]);
        rig.set_floats("frequencies", &frequencies);
        rig.run(vec![Cpu::angles(&op)]);
        let turns = |row: &StepRow| {
            let angles = frequencies.iter().map(|frequency| f64::from(row.position as f32 * frequency));
            angles.flat_map(|angle| [angle.cos(), angle.sin()]).map(|x| x as f32 * op.magnitude).collect()
        };
        let expected: Vec<Vec<f32>> = rows.iter().map(turns).collect();
        assert_close(&rig.rows("angles", count, 2 * op.pairs), &expected, 1e-6, &format!("{op:?}"));
    }
}

pub fn norms_give_both_forms_and_gather(isa: Isa) {
    let mut rig = Rig::new(isa);
    for ((capacity, count), width) in STEPS.into_iter().zip([512, 70, 96, 300, 32, 256, 50, 6]) {
        let (stream, weight) = (rig.random_rows(count, width), rig.random(width));
        for wanted in [vec![], vec![count - 1], vec![0, count / 2, count - 1]] {
            let gathered = Rows { capacity: wanted.len().next_power_of_two(), wanted: true };
            let rows = if wanted.is_empty() { all_rows(capacity) } else { gathered };
            let (source, steps) = (Operand::whole(0, width), vec![Step::Norm { run: width, epsilon: 0.01 }]);
            let gathers_from = rows.wanted.then_some(capacity);
            let op = Rowwise { rows, gathers_from, width, source, steps, out: Out::Activation(BOTH) };
            rig.set_table(&vec![StepRow::default(); count], &wanted, &[vec![]]);
            rig.set_rows("rows0", &stream, capacity);
            rig.set_floats("vector0", &pad(&weight));
            rig.run(Cpu.rowwise(&op));
            let sources = if rows.wanted { wanted } else { (0..count).collect() };
            let expected: Vec<_> = sources.iter().map(|&row| rms_norm(&stream[row], &weight, 0.01)).collect();
            rig.check_activation(rows, &expected, 1e-6, &format!("{op:?}"));
        }
    }
}

pub fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let root = (dot(x, x) / x.len() as f32 + epsilon).sqrt();
    x.iter().zip(weight).map(|(x, weight)| x / root * weight).collect()
}
