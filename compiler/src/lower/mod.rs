//! Turns a plan into a program: the steps of each schedule, and the kernels, buffers and weights that they use.
//!
//! Steps are listed as if they ran one after another, and [`synchronise`] then lets the queues overlap. Where the
//! host submits steps itself it blocks at its own work, so a stage lists its GPU steps before its CPU steps.

mod arena;
mod assembler;
mod attention;
mod draft;
mod encoder;
mod experts;
mod ffn;
mod hadamard;
mod head;
mod latent;
mod long;
mod recurrent;
mod rows;
mod sparse;
mod streams;
mod synchronise;
mod taps;

use std::collections::HashMap;

use artifact::{Action, Program, Schedule, Slice};
use assembler::{Arg, Assembler, Device, Wave};
pub(crate) use encoder::{LoweredEncoder, lower_encoder};
use kernels_ir::layout::padded;
use models::graph::{self, Graph, TensorId, ValueId};
use rows::Sums;
use synchronise::synchronise;
use taps::Taps;
pub(crate) use taps::recording;
use templates::ops::{self, Forms, Rows};

use crate::pack::{Catalog, Item, Selection, count};
use crate::plan::{Placement, Plan, Site};
use crate::stages::{Core, Stage, Staged, Work};
use crate::{PREFILL_ROWS, Profile};

const DECODE_ROWS: [usize; 4] = [1, 2, 4, 8];

pub(crate) struct Lowered {
    pub program: Program,
    pub catalog: Catalog,
}

pub(crate) fn lower(staged: &Staged<'_>, profile: Option<&Profile>, plan: &Plan) -> Lowered {
    let mut asm = usual(staged, profile, plan);
    asm.catalog.keep_spares(staged.graph);
    Lowered { program: asm.program, catalog: asm.catalog }
}

/// The program that does not record.
fn usual<'a>(staged: &'a Staged<'a>, profile: Option<&Profile>, plan: &Plan) -> Assembler<'a> {
    let mut asm = Assembler::new(staged, plan);
    schedules(&mut asm, staged, profile, plan, None);
    if plan.chunk > PREFILL_ROWS {
        long::schedule(&mut asm, staged, profile, plan);
    }
    asm.program.drafting = draft::drafting(&mut asm, staged, plan);
    asm
}

fn schedules<'a>(
    asm: &mut Assembler<'a>,
    staged: &'a Staged<'a>,
    profile: Option<&Profile>,
    plan: &Plan,
    mut taps: Option<&mut Taps>,
) {
    for capacity in DECODE_ROWS.into_iter().chain([PREFILL_ROWS]) {
        let wave_count = if capacity == PREFILL_ROWS { plan.waves() } else { 1 };
        let mut pass = Pass::new(asm, staged, profile, plan, capacity / wave_count);
        pass.taps = taps.as_deref_mut();
        let mut starts = vec![];
        for index in 0..wave_count {
            starts.push(pass.asm.steps.len());
            pass.asm.wave = (wave_count > 1).then_some(Wave { index, rows: pass.rows.capacity });
            pass.body();
        }
        let body_len = pass.asm.steps.len();
        if !pass.is_prefill() {
            pass.head();
        }
        let steps = asm.take_steps();
        let mut body = synchronise(&asm.program, steps);
        let head = body.split_off(body_len).concat();
        let waves = starts.into_iter().map(|start| body[..start].iter().map(Vec::len).sum()).collect();
        asm.program.schedules.push(Schedule { rows: capacity, body: body.concat(), waves, head });
    }
}

/// The lowering of one schedule.
struct Pass<'p, 'a> {
    asm: &'p mut Assembler<'a>,
    /// Only the recording program has any.
    taps: Option<&'p mut Taps>,
    staged: &'a Staged<'a>,
    graph: &'a Graph,
    profile: Option<&'p Profile>,
    plan: &'p Plan,
    rows: Rows,
    /// The devices that hold the input and the result of the stage in hand.
    holders: Vec<Device>,
    /// The devices that have each value so far.
    places: HashMap<ValueId, Vec<Device>>,
    /// For each GPU, the cold weights that cross its link.
    streams: Vec<ffn::Stream>,
    /// The caches of experts whose slots serve as scratch memory.
    lent: Vec<experts::Cache>,
    /// The GPUs that have guessed the next experts in the stage in hand.
    guessing: Vec<usize>,
}

/// A stage, as it is placed.
#[derive(Clone, Copy)]
struct Placed<'p, 'a> {
    index: usize,
    stage: &'a Stage<'a>,
    placement: &'p Placement,
}

fn devices(placement: &Placement) -> Vec<Device> {
    if placement.gpus.is_empty() {
        vec![Device::Cpu]
    } else {
        placement.gpus.iter().copied().map(Device::Gpu).collect()
    }
}

fn device_of(site: Site) -> Device {
    match site {
        Site::Gpu(gpu) | Site::Streamed(gpu) | Site::Cached(gpu) => Device::Gpu(gpu),
        Site::Cpu | Site::Kept => Device::Cpu,
    }
}

fn activation_of(activation: graph::Activation) -> ops::Activation {
    match activation {
        graph::Activation::Silu => ops::Activation::Silu,
        graph::Activation::Gelu => ops::Activation::Gelu,
        graph::Activation::ClampedSilu => ops::Activation::ClampedSilu,
    }
}

impl<'p, 'a> Pass<'p, 'a> {
    fn new(
        asm: &'p mut Assembler<'a>,
        staged: &'a Staged<'a>,
        profile: Option<&'p Profile>,
        plan: &'p Plan,
        capacity: usize,
    ) -> Self {
        let (rows, (holders, places, streams, lent, guessing)) = (Rows { capacity, wanted: false }, Default::default());
        Self {
            asm,
            taps: None,
            staged,
            graph: staged.graph,
            profile,
            plan,
            rows,
            holders,
            places,
            streams,
            lent,
            guessing,
        }
    }

    fn is_prefill(&self) -> bool {
        !DECODE_ROWS.contains(&self.rows.capacity)
    }

    fn rows_bytes(&self, width: usize) -> u64 {
        (self.rows.capacity * padded(width) * 4) as u64
    }

    fn forms(&self, readers: &[TensorId]) -> Forms {
        Forms::read_by(readers.iter().map(|&id| self.graph.tensor(id).layout))
    }

    fn placed(&self, index: usize) -> Placed<'p, 'a> {
        Placed { index, stage: &self.staged.stages[index], placement: &self.plan.stages[index] }
    }

    fn body(&mut self) {
        self.start_streams();
        self.open();
        let head = self.plan.body().len();
        for index in 0..head {
            if index == self.plan.storing_stages() {
                self.mark_for_logits(true);
            }
            let placed = self.placed(index);
            self.enter(placed);
            if self.rows.capacity > PREFILL_ROWS && !placed.placement.fetches() {
                self.in_waves(placed);
            } else {
                self.stage(placed);
            }
        }
        self.enter(self.placed(head));
        self.mark_for_logits(false);
    }

    /// A program that records counts what fires in every layer.
    fn mark_for_logits(&mut self, is_for_logits: bool) {
        if self.is_prefill() && self.taps.is_none() {
            self.asm.on_host(Action::ForLogits(is_for_logits));
        }
    }

    fn stage(&mut self, placed @ Placed { stage, .. }: Placed<'_, '_>) {
        self.tap_input(stage);
        let mut sums = self.sums(stage);
        match &stage.work {
            &Work::Product(matrix) => self.lone_product(placed, matrix, &mut sums),
            Work::Mixer { inputs, core, output } => match *core {
                Core::Attend(op) => self.attention(placed, (inputs, op, *output), &mut sums),
                Core::Latent(op, keys) => self.latent(placed, (inputs, op, *output), keys, &mut sums),
                Core::Conv(op) => self.convolution(placed, (inputs[0], op, *output), &mut sums),
                Core::Scan(op) => self.delta_net(placed, (inputs, op, *output), &mut sums),
            },
            Work::Dense(mlp) => self.ffn(placed, mlp, &mut sums),
            &Work::Experts(experts) => self.experts(placed, experts, &mut sums),
            Work::Blend(op) => self.blend(placed, op, &mut sums),
            &Work::Recall(op, grams) => self.recall(placed, op, grams, &mut sums),
            Work::Mix(op, _) => self.mix(stage, op),
            Work::Merge(_) => self.merge(stage),
        }
        self.reduce(placed, &sums);
        self.swap_in_guesses(placed.index);
        stage.after.iter().for_each(|chain| self.chain(chain));
        self.asm.end_stage();
    }

    fn enter(&mut self, Placed { stage, placement, .. }: Placed<'_, '_>) {
        self.holders = devices(placement);
        stage.operands().for_each(|value| self.bring(value));
    }

    fn lone_product(&mut self, Placed { stage, placement, .. }: Placed<'_, '_>, matrix: TensorId, sums: &mut Sums<'_>) {
        let device = device_of(placement.parts[0].site);
        self.activate(device, (stage.input, matrix), self.forms(&[matrix]), "normed");
        self.resident_product(device, self.rows, "normed", &[Selection::whole(self.graph, matrix)], sums.next(device));
    }

    /// A part of a tensor as f32, on a device.
    fn floats(&mut self, device: Device, part: Selection) -> Arg<'static> {
        Arg::Slice(self.asm.weight(device, Item::Floats(part)))
    }

    fn vector(&mut self, device: Device, tensor: TensorId) -> Arg<'static> {
        self.floats(device, Selection::whole(self.graph, tensor))
    }

    /// Multiplies the activation `input` by matrices of these shapes and places.
    fn product(
        &mut self,
        device: Device,
        rows: Rows,
        input: &str,
        matrices: &[(&Selection, Slice)],
        out: (&str, bool),
    ) {
        self.grouped_product(device, (rows, None), input, matrices, out);
    }

    fn grouped_product(
        &mut self,
        device: Device,
        (rows, groups): (Rows, Option<ops::Groups>),
        input: &str,
        matrices: &[(&Selection, Slice)],
        (out, accumulate): (&str, bool),
    ) {
        let shape =
            |part: &Selection| ops::Matrix { layout: self.graph.tensor(part.tensor).layout, rows: count(&part.rows) };
        let shapes = matrices.iter().map(|(part, _)| shape(part)).collect();
        let op = ops::Product { rows, cols: count(&matrices[0].0.cols), matrices: shapes, accumulate, groups };
        let names: Vec<String> = (0..matrices.len()).map(|index| format!("weights{index}")).collect();
        let mut args = vec![("in", Arg::Scratch(input)), ("out", Arg::Scratch(out))];
        args.extend(names.iter().zip(matrices).map(|(name, &(_, slice))| (name.as_str(), Arg::Slice(slice))));
        self.asm.run(device, &op, |backend, op| backend.product(op), &args);
    }

    /// The same, with matrices that live on the device.
    fn resident_product(&mut self, device: Device, rows: Rows, input: &str, parts: &[Selection], out: (&str, bool)) {
        let matrices: Vec<_> =
            parts.iter().map(|part| (part, self.asm.weight(device, Item::Tiles(part.clone())))).collect();
        self.product(device, rows, input, &matrices, out);
    }

    /// Ends a part of a mixer: multiplies the activation `mixed` by some columns of its output matrix.
    fn output_product(&mut self, device: Device, output: Selection, sums: &mut Sums<'_>) {
        let weights = self.asm.weight(device, Item::Tiles(output.clone()));
        self.folded_product(device, "mixed", (&output, weights), sums.next(device));
    }
}
