//! Lowers the parts of a dense FFN that a KL budget has cut neuron by neuron.
//!
//! Their columns of `down` are stored by column. So are `gate` and `up` where the CPU may skip their inputs. A GPU
//! rewrites such matrices as tiles for prefill, and skips nothing.

use artifact::{Contents, Probe, Slice};
use kernels_ir::layout::{Columns, Layout, TILE_ROWS, padded};
use models::graph::{Ffn, Mlp};
use templates::columns::{ColumnGated, ColumnProduct, Factor, Halves, HotProduct, Sample, Spread, Tile};
use templates::cpu::Cpu;
use templates::ops::Forms;

use super::assembler::{Arg, Device};
use super::ffn::selections;
use super::{Pass, activation_of};
use crate::pack::{Item, Selection, count, joined, stacked};
use crate::plan::budget::{Input, SAMPLE_ROWS};
use crate::plan::{Part, Site};
use crate::target::CORE_GBPS;

impl Pass<'_, '_> {
    pub(super) fn skips(&self, part: &Part) -> bool {
        part.site == Site::Cpu && self.plan.sparsity.is_some()
    }

    /// Whether the part's `down` is stored by column.
    pub(super) fn is_scattered(&self, op: &Ffn, part: &Part) -> bool {
        let down = self.graph.tensor(op.down);
        let is_edge = |neuron: usize| neuron.is_multiple_of(down.layout.block_cols()) || neuron == down.cols;
        self.skips(part) || !part.units.iter().all(|run| is_edge(run.start) && is_edge(run.end))
    }

    pub(super) fn scattered_items(&self, op: &Ffn, part: &Part) -> Vec<Item> {
        let [gate, up, down] = selections(self.graph, op, &part.units);
        let halves = match self.skips(part) {
            true if self.stacks(op) => vec![Item::Stacked([gate, up])],
            true => vec![Item::Columns(gate), Item::Columns(up)],
            false => vec![Item::Tiles(gate), Item::Tiles(up)],
        };
        halves.into_iter().chain([Item::Columns(down)]).collect()
    }

    /// Whether `gate` and `up` can be one matrix. Memory delivers its longer columns a tenth faster.
    fn stacks(&self, op: &Ffn) -> bool {
        self.graph.tensor(op.gate).layout == self.graph.tensor(op.up).layout
    }

    /// Computes a part of the `stage`th stage from the activation `normed`.
    pub(super) fn scattered(
        &mut self,
        device: Device,
        (stage, mlp, part): (usize, &Mlp, &Part),
        weights: &[Slice],
        (out, accumulate): (&str, bool),
    ) {
        let (op, activation) = (&mlp.ffn, activation_of(mlp.activation));
        let (rows, skips, [gate, up, down]) = (self.rows, self.skips(part), selections(self.graph, op, &part.units));
        let float = Forms { float: true, coded: false };
        let (halves, down_weights) = ([gate, up], weights[weights.len() - 1]);
        match device {
            Device::Cpu if skips => {
                let halves = match self.stacks(op) {
                    true => Halves::Stacked(self.factor(&halves, Some(Input::Channels))),
                    false => Halves::Apart(halves.map(|half| self.factor(&[half], Some(Input::Channels)))),
                };
                let op = ColumnGated { rows, halves, activation };
                let mut args = self.skipping_args(stage, Input::Channels, self.graph.width);
                let stored = weights[..weights.len() - 1].iter().map(|&slice| Arg::Slice(slice));
                args.extend(["weights0", "weights1"].into_iter().zip(stored));
                args.extend([("in", Arg::Scratch("normed")), ("out", Arg::Scratch("hidden"))]);
                self.asm.run_on_cpu(&op, Cpu::column_gated, &args);
            }
            Device::Gpu(gpu) if skips => {
                let tiles = if self.stacks(op) {
                    let both = self.tile(gpu, stacked(self.graph, &halves), weights[0], "tiles0");
                    [0, 1].map(|half| both.part(half * both.len_bytes / 2, both.len_bytes / 2))
                } else {
                    [0, 1].map(|i| self.tile(gpu, halves[i].columns(self.graph), weights[i], &format!("tiles{i}")))
                };
                self.gated(device, mlp, &part.units, &tiles, float);
            }
            _ => self.gated(device, mlp, &part.units, weights, float),
        }
        let matrix = down.columns(self.graph);
        let mut args = vec![("in", Arg::Scratch("hidden")), ("weights0", Arg::Slice(down_weights))];
        match device {
            Device::Cpu => {
                args.push(("out", Arg::Scratch(out)));
                if skips {
                    args.extend(self.skipping_args(stage, Input::Neurons, matrix.cols));
                }
                let op =
                    ColumnProduct { rows, factor: self.factor(&[down], skips.then_some(Input::Neurons)), accumulate };
                self.asm.run_on_cpu(&op, Cpu::column_product, &args);
            }
            Device::Gpu(gpu) if self.is_prefill() => {
                args.push(("out", Arg::Scratch("spread")));
                self.asm.run_on_gpu(gpu, &Spread { rows, matrix }, |backend, op| vec![backend.spread(op)], &args);
                let tiles = self.tile(gpu, matrix, down_weights, "tiles0");
                let whole = Selection::cols(self.graph, op.down, joined(Some(0..matrix.width())));
                self.product(device, rows, "spread", &[(&whole, tiles)], (out, accumulate));
            }
            Device::Gpu(gpu) => {
                args.push(("out", Arg::Scratch(out)));
                let op = HotProduct { rows, matrix, index: matrix.index(&down.listed_cols()), accumulate };
                self.asm.run_on_gpu(gpu, &op, |backend, op| vec![backend.hot_product(op)], &args);
            }
        }
    }

    /// For parts that are stored as one matrix, and the input of theirs that may be skipped.
    fn factor(&self, parts: &[Selection], skipped: Option<Input>) -> Factor {
        let (tensor, matrix) = (self.graph.tensor(parts[0].tensor), stacked(self.graph, parts));
        let rows = parts.len() * count(&parts[0].rows);
        let dense_bytes = tensor.layout.tile_bytes(tensor.cols) * rows * matrix.cols / (tensor.cols * TILE_ROWS);
        let cores = (self.plan.host.read_gbps / CORE_GBPS).ceil() as usize;
        Factor {
            matrix,
            dense_bytes: skipped.map(|_| dense_bytes),
            is_relative: skipped.is_some_and(Input::is_relative),
            cores,
        }
    }

    /// Rewrites a matrix as tiles, in the scratch buffer of this name.
    fn tile(&mut self, gpu: usize, matrix: Columns, weights: Slice, name: &str) -> Slice {
        let len_bytes = Layout::Coded(matrix.coding).matrix_bytes(matrix.rows, matrix.width());
        let tiles = self.asm.scratch(Device::Gpu(gpu), name, len_bytes as u64);
        let args = [("weights0", Arg::Slice(weights)), ("out", Arg::Slice(tiles))];
        self.asm.run_on_gpu(gpu, &Tile { matrix }, |backend, op| vec![backend.tile(op)], &args);
        tiles
    }

    /// The threshold and the counters of a product that reads `width` activations.
    ///
    /// Until the thresholds are fitted, they and a sample of the activations are probes.
    fn skipping_args(&mut self, stage: usize, input: Input, width: usize) -> Vec<(&'static str, Arg<'static>)> {
        let counters = self.probed(Probe::SKIPPING.to_owned(), Cpu::COUNTERS_BYTES);
        let threshold = match self.plan.sparsity.as_ref().and_then(|sparsity| sparsity.fit.as_ref()) {
            Some(fit) => self.asm.weight(Device::Cpu, Item::Words(vec![fit.thresholds[&(stage, input)].to_bits()])),
            None => {
                if self.rows.capacity == SAMPLE_ROWS && self.plan.cards.is_empty() {
                    let sample = self.probed(input.sample_name(stage), 4 * SAMPLE_ROWS * padded(width));
                    let from = if input == Input::Channels { "normed" } else { "hidden" };
                    let args = [("in", Arg::Scratch(from)), ("out", Arg::Slice(sample))];
                    self.asm.run_on_cpu(&Sample { rows: self.rows, width }, |op| vec![Cpu::sample(op)], &args);
                }
                self.probed(input.threshold_name(stage), 4)
            }
        };
        vec![("threshold", Arg::Slice(threshold)), ("counters", Arg::Slice(counters))]
    }

    /// Host memory that lasts, under a name that tools know.
    fn probed(&mut self, name: String, len_bytes: usize) -> Slice {
        let slice = self.asm.reserve(Device::Cpu, (&name, Contents::Lasting), 0, len_bytes as u64);
        self.asm.probe(name, slice);
        slice
    }
}
