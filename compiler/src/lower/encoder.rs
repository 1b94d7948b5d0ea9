//! Lowers an encoder: one list of steps, which takes each wave of the rows through each segment in turn.

use artifact::{Action, Duty, Encoder, RowRun};
use models::graph::{Attend, Op, Placing, ValueId};
use templates::cpu::Cpu;
use templates::ops::{self, Given};
use templates::place::{By, Place};
use templates::rowwise::{Join, Operand, Piece};

use super::assembler::{Arg, Assembler, Device, Wave, angles_of, cover};
use super::rows::{Channels, Target};
use super::synchronise::synchronise;
use super::{Pass, Placed, devices};
use crate::pack::{Catalog, Item, Selection};
use crate::plan::Plan;
use crate::stages::{Chain, Stage, Staged, Work};

pub(crate) struct LoweredEncoder {
    pub encoder: Encoder,
    pub catalog: Catalog,
    /// What each segment has of weights for the GPU.
    pub segment_bytes: Vec<u64>,
}

/// The weights of so many of the first segments stay on the plan's GPU, and the others cross its link for each step.
pub(crate) fn lower_encoder(staged: &Staged<'_>, plan: &Plan, duty: Duty, resident: usize) -> LoweredEncoder {
    let mut asm = Assembler::for_encoder(staged, plan, &duty);
    let mut pass = Pass::new(&mut asm, staged, None, plan, duty.wave_rows);
    let last = staged.segments.last().map_or(0, |&[_, end]| end);
    let mut segment_bytes = vec![];
    for segment in 0..=last {
        let places = pass.places.clone();
        pass.asm.start_segment(segment >= resident);
        for index in 0..duty.rows / duty.wave_rows {
            // What one wave has brought to a device, the next has yet to bring.
            pass.places.clone_from(&places);
            (pass.asm.wave, pass.rows) =
                (Some(Wave { index, rows: duty.wave_rows }), ops::Rows { capacity: duty.wave_rows, wanted: false });
            pass.asm.on_host(Action::Wave(Some(index)));
            pass.segment(segment);
            if segment == last {
                pass.take_result(index);
            }
        }
        segment_bytes.push(pass.asm.end_segment());
    }
    let steps = asm.take_steps();
    let steps = synchronise(&asm.program, steps).concat();
    LoweredEncoder {
        encoder: Encoder { duty, program: asm.program, steps, gpu: 0 },
        catalog: asm.catalog,
        segment_bytes,
    }
}

impl Pass<'_, '_> {
    fn segment(&mut self, segment: usize) {
        if segment == 0 {
            self.open_encoder();
        }
        for (index, &[start, end]) in self.staged.segments.iter().enumerate() {
            let placed @ Placed { stage, .. } = self.placed(index);
            if let Work::Merge(group) = stage.work
                && start <= segment
            {
                self.rows = ops::Rows { capacity: self.rows.capacity / group, wanted: true };
            }
            match stage.work {
                Work::Mix(op, stored) if start == segment => self.store_keys(placed, op, stored),
                _ if end == segment => {
                    self.enter(placed);
                    self.stage(placed);
                }
                _ => {}
            }
        }
    }

    /// The host has room for only one wave, so whatever the stages read of its values goes to them at once.
    fn open_encoder(&mut self) {
        let staged = self.staged;
        for (value, node) in staged.entry.values() {
            match node.op {
                Op::Patches => self.give(value),
                Op::Place(op) => {
                    let (table, whole) = (self.graph.tensor(op.table), Selection::whole(self.graph, op.table));
                    let by = match op.by {
                        Placing::Position => By::Position,
                        Placing::Segment => By::Segment,
                        Placing::Grid => By::Grid,
                        Placing::Axes => By::Axes,
                    };
                    let args =
                        [("weights", self.floats(Device::Cpu, whole)), ("out", Arg::Scratch(staged.buffer(value)))];
                    let op = Place { rows: self.rows, table_rows: table.rows, width: table.cols, by };
                    self.asm.run_on_cpu(&op, Cpu::place, &args);
                }
                _ => continue,
            }
            self.places.insert(value, vec![Device::Cpu]);
        }
        self.open();
        self.holders = devices(&self.plan.stages[0]);
        let read =
            staged.stages.iter().flat_map(|stage| stage.operands().chain(stage.after.iter().flat_map(Chain::operands)));
        let made: Vec<ValueId> = read.filter(|value| self.places.contains_key(value)).collect();
        made.into_iter().for_each(|value| self.bring(value));
    }

    fn take_result(&mut self, wave: usize) {
        let value = ValueId(self.staged.entry.nodes.len() - 1);
        let (buffer, width) = (self.staged.buffer(value), self.staged.width(value));
        self.holders = vec![Device::Cpu];
        self.bring(value);
        let slice = self.asm.scratch(Device::Cpu, buffer, self.rows_bytes(width));
        let count = self.rows.capacity;
        self.asm.on_host(Action::Take(RowRun { slice, first: wave * count, count, width }));
    }

    /// The rows are those after the merge.
    pub(super) fn merge(&mut self, stage: &Stage<'_>) {
        let (from, width) = (self.staged.buffer(stage.input.value), self.staged.width(stage.result));
        let rows = Target::Rows(self.staged.buffer(stage.result));
        self.rowwise(self.holders[0], (Channels::all(from, width), width), &[], rows);
    }

    /// The first half of attention that sees both ways.
    fn store_keys(&mut self, Placed { placement, .. }: Placed<'_, '_>, op: &Attend, stored: [ValueId; 2]) {
        let (device, width) = (devices(placement)[0], self.staged.width(stored[0]));
        let run = kernels_ir::layout::padded(width);
        let piece =
            |side: usize| Piece { from: Operand::whole(side, width), runs: 1, run, start: side * run, stride: 0 };
        let [keys, values] = stored.map(|value| Arg::Scratch(self.staged.buffer(value)));
        let join = Join { rows: self.rows, width: 2 * run, pieces: vec![piece(0), piece(1)] };
        let args = [("rows0", keys), ("rows1", values), ("out", Arg::Scratch("qkv"))];
        self.asm.run(device, &join, |backend, op| backend.join(op), &args);
        self.half_of_attention(device, op, Given::KeysAndValues, &[("qkv", Arg::Scratch("qkv"))]);
        self.asm.end_stage();
    }

    /// The second.
    pub(super) fn mix(&mut self, stage: &Stage<'_>, op: &Attend) {
        let (device, len_bytes) = (self.holders[0], self.rows_bytes(self.staged.width(stage.result)));
        let out = Arg::Slice(self.asm.scratch(device, self.staged.buffer(stage.result), len_bytes));
        let args = [("qkv", Arg::Scratch(self.staged.buffer(stage.input.value))), ("out", out)];
        self.half_of_attention(device, op, Given::Nothing, &args);
    }

    fn half_of_attention(&mut self, device: Device, op: &Attend, given: Given, rows: &[(&str, Arg<'_>)]) {
        let (stores, angles) = (given != Given::Nothing, angles_of(op.rotary));
        let mut args = [rows, &[("angles", Arg::Scratch(&angles)), ("cache", Arg::Store(op.store))]].concat();
        if let [queries, others @ ..] = &op.biases[..] {
            let own = if stores { others } else { std::slice::from_ref(queries) };
            let items = own.iter().map(|&bias| Item::Floats(Selection::whole(self.graph, bias))).collect();
            args.push(("bias", Arg::Slice(cover(&self.asm.weights(device.home(), items)))));
        }
        if let Some(norm) = op.norms.get(usize::from(stores)) {
            args.push((if stores { "key_norm" } else { "query_norm" }, self.vector(device, norm.weight)));
        }
        let shape = [if stores { 0 } else { op.heads }, self.graph.store(op.store).heads(), op.head_width];
        let attention = ops::Attention {
            given,
            sight: self.sight(op),
            bias: !op.biases.is_empty(),
            value_norm: op.value_norm,
            head_norm: op.norms.first().map(|norm| norm.epsilon),
            ..self.plain_attention(shape, op.scale, op.store, op.rotary)
        };
        self.asm.run(device, &attention, |backend, op| backend.attention(op), &args);
    }
}
