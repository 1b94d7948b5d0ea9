//! Routines that treat each row on its own.

use kernels_ir::Kernel;
use kernels_ir::layout::padded;

use super::activation::Activation;
use super::{LIGHT_ROWS, each_row, routine, scale, sigmoid};
use crate::ops::{AddShared, Angles, Convolution, Forms, Quantise, SharedGate};
use crate::place::Place;
use crate::step::{Spot, StepTable};

pub(super) fn convolve(op: &Convolution) -> Kernel {
    let k = routine("convolve", [1, 1], op.rows, LIGHT_ROWS);
    let results = k.shared(4 * op.channels);
    each_row(&k, op.rows, |row| {
        k.repeat(0, op.channels, 4, |channel| results.at(channel).set_floats(op.results(&k, row, channel)));
        Activation::new(&k, "out", op.rows, op.channels).write_row(op.forms, row, results);
    });
    k.finish()
}

pub(super) fn keep(op: &Convolution) -> Kernel {
    let k = routine("keep", [1, 1], op.rows, op.rows.capacity);
    k.repeat(0, StepTable::new(&k).count(op.rows), 1, |row| {
        k.when(op.is_kept(&k, row), || k.repeat(0, op.channels, 4, |channel| op.keep(&k, row, channel)));
    });
    k.finish()
}

pub(super) fn quantise(op: &Quantise) -> Kernel {
    let k = routine("quantise", [1, 1], op.rows, LIGHT_ROWS);
    let [input, out] = ["in", "out"].map(|name| Activation::new(&k, name, op.rows, op.width));
    each_row(&k, op.rows, |row| out.write_row(Forms { float: false, coded: true }, row, input.float_row(row)));
    k.finish()
}

pub(super) fn add_shared(op: &AddShared) -> Kernel {
    let k = routine("add_shared", [1, 1], op.rows, LIGHT_ROWS);
    let width = padded(op.width);
    let rows = ["out", "shared"].map(|name| k.buffer(name, 4 * op.rows.capacity * width));
    each_row(&k, op.rows, |row| {
        let gate = op.gate.map_or(k.float(1.0), |SharedGate { at, scores_width }| {
            sigmoid(&k, k.buffer("scores", 4 * op.rows.capacity * scores_width).at(row * scores_width + at).float())
        });
        scale(&k, rows.map(|rows| rows.at(row * width)), width, gate, true);
    });
    k.finish()
}

pub(super) fn angles(op: &Angles) -> Kernel {
    let k = routine("angles", [1, 1], op.rows, LIGHT_ROWS);
    let frequencies = k.buffer("frequencies", 4 * op.pairs);
    let angles = k.buffer("angles", 8 * op.rows.capacity * op.pairs);
    each_row(&k, op.rows, |row| {
        let table = StepTable::new(&k);
        let spot = op.has_axes.then(|| table.spot(row));
        let (along, cell) = (spot.map_or_else(|| table.row(row).position, Spot::turn) + op.ahead, spot.map(Spot::cell));
        k.repeat(0, op.pairs, 1, |pair| {
            let position = cell.map_or(along, |[y, x]| {
                let axis = k.buffer("axes", 4 * op.pairs).at(pair).int();
                along + axis.equals(1).select_int(y, axis.equals(2).select_int(x, 0))
            });
            let angle = position.to_float() * frequencies.at(pair).float();
            let turn = [angle.cos() * op.magnitude, angle.sin() * op.magnitude];
            angles.at((row * op.pairs + pair) * 2).set_floats(turn);
        });
    });
    k.finish()
}

pub(super) fn place(op: &Place) -> Kernel {
    let k = routine("place", [1, 1], op.rows, LIGHT_ROWS);
    let [weights, out] =
        [("weights", op.table_rows), ("out", op.rows.capacity)].map(|(name, rows)| k.buffer(name, 4 * rows * op.width));
    each_row(&k, op.rows, |row| {
        for (index, (entry, share)) in op.terms(&k, StepTable::new(&k).spot(row)).into_iter().enumerate() {
            let pointers = [out.at(row * op.width), weights.at(entry.min(op.table_rows - 1) * op.width)];
            scale(&k, pointers, op.width, share, index > 0);
        }
    });
    k.finish()
}
