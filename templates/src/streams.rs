//! What a model with several residual streams does between its products. A row has the streams one after another.

use kernels_ir::layout::{SPAN, padded};
use kernels_ir::{Builder, Float, Int, Kernel, Pointer};

use crate::index::Start;
use crate::ops::Rows;
use crate::reduce::workgroup_sum;
use crate::step::StepTable;

/// Writes to `out` the mean over the streams of `normed × sigmoid(gates)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blend {
    pub rows: Rows,
    pub streams: usize,
    /// Of one stream. It is whole spans.
    pub width: usize,
    /// With this, a row of `low` has so many channels, and then a score for each stream. `out` then has one more span, which
    /// starts with `2 × sigmoid(score / streams)` for each.
    pub rank: Option<usize>,
}

/// Writes to `out`, for each stream, the value times a gate that grows with the product of its `queries` and its `keys`.
/// A row of `projected` has as many channels as those, and then the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recall {
    pub rows: Rows,
    pub streams: usize,
    pub width: usize,
}

pub(crate) fn sigmoid<'k>(k: &'k Builder, x: Float<'k>) -> Float<'k> {
    k.float(1.0) / ((x * -1.0).min(80.0).exp() + 1.0)
}

fn row_of<'k>(k: &'k Builder, name: &str, rows: Rows, width: usize, row: Int<'k>) -> Pointer<'k> {
    k.buffer(name, 4 * rows.capacity * width).at(row * width)
}

impl Blend {
    pub(crate) fn out_width(&self) -> usize {
        self.width + self.rank.map_or(0, |_| SPAN)
    }

    /// A row of `normed`, of `gates` and of `out`.
    pub(crate) fn operands<'k>(&self, k: &'k Builder, row: Int<'k>) -> [Pointer<'k>; 3] {
        let all = self.streams * self.width;
        [("normed", all), ("gates", all), ("out", self.out_width())]
            .map(|(name, width)| row_of(k, name, self.rows, width, row))
    }

    /// One of the last span's channels.
    pub(crate) fn weight<'k>(&self, k: &'k Builder, row: Int<'k>, rank: usize, stream: Int<'k>) -> Float<'k> {
        let score = row_of(k, "low", self.rows, padded(rank) + SPAN, row)
            .at(stream.min(self.streams - 1) + padded(rank))
            .float();
        stream.below(self.streams).select(sigmoid(k, score * (1.0 / self.streams as f32)) * 2.0, 0.0)
    }
}

impl Recall {
    /// A workgroup takes one stream of one row.
    pub(crate) fn kernel(&self, start: Start<'_>) -> Kernel {
        let (Self { rows, streams, width }, k) = (*self, start("recall", [self.streams, self.rows.capacity], 256));
        let (first, row, threads) = (k.workgroup(0) * width, k.workgroup(1), k.shape().threads as usize);
        k.when(row.below(StepTable::new(&k).count(rows)), || {
            let [queries, keys, out] =
                ["queries", "keys", "out"].map(|name| row_of(&k, name, rows, streams * width, row).at(first));
            let (value, dot) =
                (row_of(&k, "projected", rows, (streams + 1) * width, row).at(streams * width), k.variable(0.0));
            k.repeat(k.thread(), width, threads, |at| dot.add_product(queries.at(at).float(), keys.at(at).float()));
            let score = workgroup_sum(&k, dot.get()) * (width as f32).sqrt().recip();
            let gate = sigmoid(&k, score.abs().max(1e-6).sqrt() * score.below(0.0).select(-1.0, 1.0));
            k.repeat(k.thread(), width, threads, |at| out.at(at).set_float(value.at(at).float() * gate));
        });
        k.finish()
    }
}
