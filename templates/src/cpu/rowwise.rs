//! Takes each row through the steps of a [`Rowwise`], a block operation for each.

use kernels_ir::layout::padded;
use kernels_ir::{BlockOp, Kernel};

use super::activation::Activation;
use super::{LIGHT_ROWS, each_row, gate, routine, scale, scale_rows};
use crate::rowwise::{Join, Operand, Out, Rowwise, Step};
use crate::step::StepTable;
use crate::streams::Blend;

/// Rows that are wider than this, such as logits, are shared among work items where the steps allow.
const SEGMENT: usize = 16_384;

pub(super) fn rowwise(op: &Rowwise) -> Kernel {
    let width = padded(op.width);
    let is_in_runs = op.steps.iter().any(|step| matches!(step, Step::Repeat(_) | Step::Weigh(..) | Step::AddAt(..)));
    let may_divide = op.norm_run().is_none() && !is_in_runs && matches!(op.out, Out::Rows(_));
    let segment = if may_divide { width.min(SEGMENT) } else { width };
    let k = routine(op.name(), [width.div_ceil(segment), 1], op.rows, LIGHT_ROWS);
    let (first, held) = (k.workgroup(0) * segment, k.shared(4 * segment));
    let len = (k.int(width) - first).min(segment);
    each_row(&k, op.rows, |row| {
        let read = |operand: Operand| match op.gathers_from {
            Some(rows) => operand.in_row(&k, rows, StepTable::new(&k).source(op.rows, row)).at(first),
            None => operand.in_row(&k, op.rows.capacity, row).at(first),
        };
        let write = |pointers, factor, accumulate| scale_rows(&k, pointers, [0, 0], 1, len, factor, accumulate);
        // A norm or a factor moves the row as it works, and the other steps work in place.
        let mut x = read(op.source);
        if !matches!(
            op.steps.first(),
            Some(
                Step::Norm { .. }
                    | Step::NormEach { .. }
                    | Step::Repeat(_)
                    | Step::Scale(_)
                    | Step::ScaleBy
                    | Step::Centre(_)
            )
        ) {
            write([held, x], k.float(1.0), false);
            x = held;
        }
        for (index, &step) in op.steps.iter().enumerate() {
            match step {
                Step::Norm { run, epsilon } | Step::NormEach { run, epsilon } => {
                    k.repeat(0, width, padded(run), |at| {
                        let counts =
                            [k.int(padded(run)), k.float(1.0 / run as f32).to_bits(), k.float(epsilon).to_bits()];
                        let vector = op.vector(&k, index).at(if let Step::Norm { .. } = step { k.int(0) } else { at });
                        k.block(BlockOp::Normalise, &[held.at(at), x.at(at), vector], &counts);
                    })
                }
                Step::Repeat(run) => scale_rows(&k, [held, x], [4 * run, 0], width / run, run, 1.0, false),
                Step::Weigh(run, weights) => k.repeat(0, width / run, 1, |index| {
                    scale(&k, [held.at(index * run); 2], run, read(weights).at(index).float(), false);
                }),
                Step::AddAt([first, len], other) => scale(&k, [held.at(first), read(other)], len, 1.0, true),
                Step::Silu => {
                    let gates = k.shared(4 * segment);
                    write([gates, held], k.float(1.0), false);
                    k.block(BlockOp::Gate, &[held, gates], &[len]);
                }
                Step::Scale(factor) => write([held, x], k.float(factor), false),
                Step::ScaleBy => write([held, x], op.vector(&k, index).float(), false),
                Step::Add(other) => write([held, read(other)], k.float(1.0), true),
                Step::Shift => write([held, op.vector(&k, index).at(first)], k.float(1.0), true),
                Step::Gate(activation, up) => gate(&k, activation, [held, read(up)], len),
                Step::Centre(run) => k.block(BlockOp::Centre, &[held, x], &[len, k.float(1.0 / run as f32).to_bits()]),
                Step::Gelu { is_exact } => {
                    let [a, b, c] = BlockOp::gelu_series(is_exact).map(|number| k.float(number).to_bits());
                    k.block(BlockOp::Gelu, &[held], &[len, a, b, c]);
                }
                Step::Clamp([low, high]) => {
                    k.block(BlockOp::Clamp, &[held], &[len, k.float(low).to_bits(), k.float(high).to_bits()])
                }
                Step::ScaleEach => k.block(BlockOp::Multiply, &[held, op.vector(&k, index).at(first)], &[len]),
                Step::SoftCap(cap) => k.block(BlockOp::SoftCap, &[held], &[len, k.float(cap).to_bits()]),
            }
            x = held;
        }
        match op.out {
            Out::Rows(buffer) => {
                let out = Operand::whole(buffer, width).in_row(&k, op.rows.capacity, row);
                write([out.at(first), held], k.float(1.0), false);
            }
            Out::Activation(forms) => Activation::new(&k, "out", op.rows, width).write_row(forms, row, held),
        }
    });
    k.finish()
}

pub(super) fn join(op: &Join) -> Kernel {
    let k = routine("join", [1, 1], op.rows, LIGHT_ROWS);
    each_row(&k, op.rows, |row| {
        let out = k.buffer("out", 4 * op.rows.capacity * op.width).at(row * op.width);
        for piece in &op.pieces {
            let pointers = [out.at(piece.start), piece.from.in_row(&k, op.rows.capacity, row)];
            scale_rows(&k, pointers, [4 * piece.stride, 4 * piece.run], piece.runs, piece.run, 1.0, false);
        }
    });
    k.finish()
}

pub(super) fn blend(op: &Blend) -> Kernel {
    let (k, all) = (routine("blend", [1, 1], op.rows, LIGHT_ROWS), op.streams * op.width);
    let held = k.shared(4 * all);
    each_row(&k, op.rows, |row| {
        let [normed, gates, out] = op.operands(&k, row);
        scale(&k, [held, normed], all, 1.0 / op.streams as f32, false);
        k.block(BlockOp::Gate, &[held, gates], &[k.int(all)]);
        (0..op.streams).for_each(|stream| scale(&k, [out, held.at(stream * op.width)], op.width, 1.0, stream > 0));
        if let Some(rank) = op.rank {
            k.block(BlockOp::Clear, &[out.at(op.width)], &[k.int(op.out_width() - op.width)]);
            k.repeat(0, op.streams, 1, |stream| out.at(stream + op.width).set_float(op.weight(&k, row, rank, stream)));
        }
    });
    k.finish()
}
