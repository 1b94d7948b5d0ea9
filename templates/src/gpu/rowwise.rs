//! Takes each row through the steps of a [`Rowwise`] in one kernel, which also quantises the result.

use std::array::from_fn;

use kernels_ir::layout::padded;
use kernels_ir::{BlockOp, Float, Int, Kernel};

use super::activation::Output;
use super::epilogue::gate;
use super::{Gpu, logistic_divisor, sigmoid, silu};
use crate::reduce::{sum, workgroup_sum};
use crate::rowwise::{Join, Operand, Out, Rowwise, Step};
use crate::step::StepTable;
use crate::streams::Blend;

/// The channels that a workgroup takes where no norm decides that.
const SEGMENT: usize = 512;

/// Four of the channels that a thread holds.
struct Quad<'k> {
    /// In the workgroup's segment.
    index: Int<'k>,
    values: [Float<'k>; 4],
    /// What each step meets them with. All are loaded first, so that their waits overlap.
    operands: Vec<[Float<'k>; 4]>,
}

/// A workgroup takes a segment of a row, and holds it in registers throughout.
pub(super) fn rowwise(gpu: &Gpu, op: &Rowwise) -> Kernel {
    let (row_quads, quads) = (padded(op.width) / 4, padded(op.norm_run().unwrap_or(SEGMENT.min(op.width))) / 4);
    let threads = quads.next_multiple_of(gpu.subgroup).min(512);
    let name = format!("{}_{}_r{}", op.name(), op.width, op.rows.capacity);
    let k = gpu.kernel(name, [op.rows.capacity * row_quads.div_ceil(quads), 1, 1], threads);
    let (table, segments) = (StepTable::new(&k), row_quads.div_ceil(quads));
    let (row, start) = (k.workgroup(0) / segments, k.workgroup(0) % segments * quads);
    let own_quads = if row_quads.is_multiple_of(quads) { k.int(quads) } else { (k.int(row_quads) - start).min(quads) };
    k.when(row.below(table.count(op.rows)), || {
        let (rows, source) = op.gathers_from.map_or((op.rows.capacity, row), |rows| (rows, table.source(op.rows, row)));
        let load = |first: usize| {
            let index = k.thread() + first;
            let inside = index.min(own_quads - 1);
            let read_at = |operand: Operand, quad| (operand.in_row(&k, rows, source) + quad * 16).floats();
            let (quad, read) = (start + inside, |operand: Operand| read_at(operand, start + inside));
            let operand = |(number, step): (usize, &Step)| match *step {
                Step::Norm { .. } => (op.vector(&k, number) + inside * 16).floats(),
                Step::Shift | Step::ScaleEach | Step::NormEach { .. } => {
                    (op.vector(&k, number) + (start + inside) * 16).floats()
                }
                Step::ScaleBy => [op.vector(&k, number).float(); 4],
                Step::Scale(number) | Step::SoftCap(number) => [k.float(number); 4],
                Step::Add(other) | Step::Gate(_, other) => read(other),
                Step::Silu | Step::Repeat(_) | Step::Centre(_) | Step::Gelu { .. } | Step::Clamp(_) => {
                    [k.float(1.0); 4]
                }
                Step::Weigh(run, weights) => [weights.in_row(&k, rows, source).at(quad / (run / 4)).float(); 4],
                Step::AddAt([first, len], other) => {
                    let (own, len) = (quad - first / 4, len / 4);
                    read_at(other, own.min(len - 1)).map(|x| own.below(len).select(x, 0.0))
                }
            };
            let own = if let Some(Step::Repeat(run)) = op.steps.first() { quad % (run / 4) } else { quad };
            Quad {
                index,
                values: read_at(op.source, own),
                operands: op.steps.iter().enumerate().map(operand).collect(),
            }
        };
        let mut held: Vec<Quad<'_>> = (0..quads).step_by(threads).map(load).collect();
        for (number, &step) in op.steps.iter().enumerate() {
            let mut factor = k.float(1.0);
            if let Step::Norm { run, epsilon } | Step::NormEach { run, epsilon } = step {
                let squares =
                    held.iter().map(|quad| quad.index.below(quads).select(sum(quad.values.map(|x| x * x)), 0.0));
                factor = factor / workgroup_sum(&k, sum(squares)).mul_add(1.0 / run as f32, epsilon).sqrt();
            }
            if let Step::Centre(run) = step {
                let own = held.iter().map(|quad| quad.index.below(quads).select(sum(quad.values), 0.0));
                factor = workgroup_sum(&k, sum(own)) * (1.0 / run as f32);
            }
            for Quad { values, operands, .. } in &mut held {
                let (x, y) = (*values, operands[number]);
                *values = from_fn(|i| match step {
                    Step::Norm { .. } | Step::NormEach { .. } => x[i] * factor * y[i],
                    Step::Repeat(_) => x[i],
                    Step::Silu => silu(x[i]),
                    Step::Add(_) | Step::Shift | Step::AddAt(..) => x[i] + y[i],
                    Step::Scale(_) | Step::ScaleBy | Step::ScaleEach | Step::Weigh(..) => x[i] * y[i],
                    Step::Centre(_) => x[i] - factor,
                    Step::Gelu { is_exact } => {
                        let ([a, b, c], square) =
                            (BlockOp::gelu_series(is_exact), (x[i] * x[i]).min(BlockOp::GELU_REACH));
                        x[i] / logistic_divisor(x[i] * square.mul_add(c, b).mul_add(square, a))
                    }
                    Step::Clamp([low, high]) => x[i].max(low).min(high),
                    Step::Gate(activation, _) => gate(activation, x[i], y[i]),
                    Step::SoftCap(cap) => k.float(2.0 * cap) / logistic_divisor(x[i] * (2.0 / cap)) - y[i],
                });
            }
        }
        for Quad { index, values, .. } in held {
            match op.out {
                Out::Rows(buffer) => k.when(index.below(own_quads), || {
                    let out = Operand::whole(buffer, op.width).in_row(&k, op.rows.capacity, row);
                    (out + (start + index) * 16).set_floats(values);
                }),
                Out::Activation(forms) => {
                    let output = Output::new(&k, forms, op.rows.capacity, op.width);
                    output.store(row, start + index, values, index.below(own_quads));
                }
            }
        }
    });
    k.finish()
}

pub(super) fn join(gpu: &Gpu, op: &Join) -> Kernel {
    let widest = op.pieces.iter().map(|piece| piece.runs * piece.run).max().unwrap_or(1);
    let k = gpu.per_quad("join", op.rows, widest);
    let (row, channel) = (k.workgroup(1), (k.workgroup(0) * k.shape().threads as usize + k.thread()) * 4);
    k.when(row.below(StepTable::new(&k).count(op.rows)), || {
        let out = k.buffer("out", 4 * op.rows.capacity * op.width).at(row * op.width);
        for piece in &op.pieces {
            k.when(channel.below(piece.runs * piece.run), || {
                let values = piece.from.in_row(&k, op.rows.capacity, row).at(channel).floats::<4>();
                out.at(channel / piece.run * piece.stride + channel % piece.run + piece.start).set_floats(values);
            });
        }
    });
    k.finish()
}

pub(super) fn blend(gpu: &Gpu, op: &Blend) -> Kernel {
    let k = gpu.per_quad("blend", op.rows, op.out_width());
    let (row, channel) = (k.workgroup(1), (k.workgroup(0) * k.shape().threads as usize + k.thread()) * 4);
    k.when(row.below(StepTable::new(&k).count(op.rows)), || {
        let [normed, gates, out] = op.operands(&k, row).map(|row| row.at(channel));
        k.when(channel.below(op.width), || {
            let streams = Vec::from_iter(
                (0..op.streams).map(|stream| [normed, gates].map(|row| row.at(stream * op.width).floats::<4>())),
            );
            let mean =
                |i: usize| sum(streams.iter().map(|[x, gate]| x[i] * sigmoid(&k, gate[i]))) * (1.0 / op.streams as f32);
            out.set_floats::<4>(from_fn(mean));
        });
        if let Some(rank) = op.rank {
            let stream = channel - op.width;
            k.when(stream.below(op.out_width() - op.width), || {
                out.set_floats::<4>(from_fn(|i| op.weight(&k, row, rank, stream + i)))
            });
        }
    });
    k.finish()
}
