//! Lowers a drafter: the steps that take in the model's last rows, and those that make one guess after another.
//!
//! A guess leaves its token and its state on the drafter's device, where the next finds them. The host only works out the
//! angles, which it can do beforehand.

use artifact::{Action, Contents, Drafting, Exchange, Lane, Queue, Round, Schedule, Slice, Step};
use kernels_ir::layout::padded;
use kernels_ir::picks::{ORDER_WORDS, PICK_WORDS};
use kernels_ir::table::{MAX_GUESSES, MAX_WANTED};
use templates::gpu::Gpu;
use templates::ops::{self, Tokens};

use super::assembler::{Arg, Assembler, DRAFT_BUFFERS, Device, Wave};
use super::rows::{Channels, Target};
use super::synchronise::{accesses, synchronise};
use super::{DECODE_ROWS, Pass, device_of};
use crate::PREFILL_ROWS;
use crate::pack::{Item, Selection};
use crate::plan::{DraftPlan, Plan};
use crate::stages::{Link, Staged};

const CARRIED: &str = DRAFT_BUFFERS[0];
const LOGITS: &str = DRAFT_BUFFERS[1];

/// A drafter, with the model that it serves.
#[derive(Clone, Copy)]
struct Drafter<'p, 'a> {
    model: &'a Staged<'a>,
    staged: &'a Staged<'a>,
    plan: &'p DraftPlan,
    device: Device,
    /// The rows of its output matrix on that device, of which it reads the first.
    output: Slice,
}

/// Comes after the model's own schedules.
pub(super) fn drafting<'a>(asm: &mut Assembler<'a>, model: &'a Staged<'a>, plan: &Plan) -> Option<Drafting> {
    let (staged, own) = model.draft.as_deref().zip(plan.draft.as_deref())?;
    let (device, matrix) = (device_of(own.head().site), staged.head().1);
    let stored = if matrix == model.head().1 { &plan.stages[plan.body().len()].parts[0] } else { own.head() };
    let output = asm.weight(device, Item::Tiles(Selection::rows(model.graph, matrix, stored.units.clone())));
    let drafter = Drafter { model, staged, plan: own, device, output };
    Some(Drafting {
        reads_state: staged.entry.state().is_some(),
        stores: model.graph.drafter_stores(),
        is_on_host: own.plan.stages.iter().all(|stage| stage.gpus.is_empty()),
        vocabulary: own.vocabulary(),
        rounds: DECODE_ROWS.into_iter().map(|rows| drafter.round(asm, rows)).collect(),
        prefill: drafter.prefill(asm),
        guesses: (0..MAX_GUESSES).map(|guess| exchange(asm, Device::Cpu, guess)).collect(),
        logits: asm.scratch(device, LOGITS, (4 * MAX_WANTED * padded(own.vocabulary())) as u64),
    })
}

/// A device's copy of a guess's orders and picks.
fn exchange(asm: &mut Assembler<'_>, device: Device, guess: usize) -> Exchange {
    let [orders, picks] = [("draft.orders", ORDER_WORDS), ("draft.picks", PICK_WORDS)]
        .map(|(name, words)| asm.reserve(device, (name, Contents::Lasting), guess, (4 * words * MAX_WANTED) as u64));
    Exchange { orders, picks }
}

/// How many steps there are, up to the last from `start` on that writes a store.
fn storing_end(asm: &Assembler<'_>, start: usize) -> usize {
    let is_store =
        |slice: Slice| matches!(asm.program.buffer(slice.buffer).contents, Contents::Cache | Contents::State);
    let stores =
        |step: &Step| accesses(&asm.program, step).into_iter().any(|(slice, writes)| writes && is_store(slice));
    start + asm.steps[start..].iter().rposition(stores).map_or(0, |last| last + 1)
}

/// Ends a schedule, and cuts it where so many steps had been listed.
fn finish(asm: &mut Assembler<'_>, ends: &[usize]) -> Vec<Vec<Step>> {
    asm.wave = None;
    let steps = asm.take_steps();
    let groups = synchronise(&asm.program, steps);
    [&[0], ends].concat().windows(2).map(|run| groups[run[0]..run[1]].concat()).collect()
}

impl<'p, 'a> Drafter<'p, 'a> {
    fn round(self, asm: &mut Assembler<'a>, rows: usize) -> Round {
        asm.wave = None;
        let mut pass = Pass::new(asm, self.staged, None, &self.plan.plan, rows);
        self.follow(&mut pass);
        self.body(&mut pass);
        let mut ends = vec![storing_end(pass.asm, 0), pass.asm.steps.len()];
        self.pick(&mut pass, 0);
        for guess in 1..MAX_GUESSES {
            ends.push(asm.steps.len());
            asm.wave = Some(Wave { index: guess, rows: MAX_WANTED });
            let mut pass = Pass::new(asm, self.staged, None, &self.plan.plan, Round::chains(rows));
            self.go_on(&mut pass, guess - 1);
            self.body(&mut pass);
            self.pick(&mut pass, guess);
        }
        ends.push(asm.steps.len());
        let mut lists = finish(asm, &ends);
        Round { rows, storing: lists.remove(0), body: lists.remove(0), guesses: lists }
    }

    /// A model of its own takes a long chunk in several steps, since it needs nothing that the model's step left.
    fn prefill(self, asm: &mut Assembler<'a>) -> Schedule {
        let (plan, mut ends) = (&self.plan.plan, vec![]);
        let rows = if self.plan.keeps_states { plan.chunk } else { PREFILL_ROWS };
        for index in (0..rows / PREFILL_ROWS).filter(|_| self.model.graph.drafter_stores()) {
            asm.wave = (rows > PREFILL_ROWS).then_some(Wave { index, rows: PREFILL_ROWS });
            let mut pass = Pass::new(asm, self.staged, None, plan, PREFILL_ROWS);
            self.follow(&mut pass);
            self.stages(&mut pass, plan.storing_stages());
            asm.truncate(storing_end(asm, ends.last().copied().unwrap_or(0)));
            ends.push(asm.steps.len());
        }
        let (mut body, mut waves) = (vec![], vec![0]);
        for wave in finish(asm, &ends) {
            waves.extend((!body.is_empty()).then_some(body.len()));
            body.extend(wave);
        }
        Schedule { rows, body, waves, head: vec![] }
    }

    /// Opens a pass over the rows of the table, and the states that the model's step has left for them.
    fn follow(self, pass: &mut Pass<'_, 'a>) {
        let (model, input) = (self.model, self.model.carried());
        pass.look_up();
        self.open(pass, Channels::all(model.buffer(input.value), model.graph.state_width()), &input.links());
    }

    /// Opens a pass over the tokens and the states that a guess has left.
    fn go_on(self, pass: &mut Pass<'_, 'a>, guess: usize) {
        let (device, picks) = (self.device, ("picks", Arg::Slice(exchange(pass.asm, self.device, guess).picks)));
        for &(table, value) in &self.staged.lookups {
            let (op, weights) = match device {
                Device::Cpu => (pass.embedding(table, Tokens::Picked), pass.table(table)),
                Device::Gpu(_) if !pass.asm.fetched_tables.contains(&table) => (
                    ops::Embed { vocabulary: self.plan.vocabulary(), ..pass.embedding(table, Tokens::Picked) },
                    self.output,
                ),
                Device::Gpu(gpu) => {
                    let (op, from) = (pass.embedding(table, Tokens::Fetched), pass.table(table));
                    (op, fetch_tiles(pass.asm, gpu, &op, from, picks))
                }
            };
            let args = [picks, ("weights", Arg::Slice(weights)), ("out", Arg::Scratch(self.staged.buffer(value)))];
            pass.asm.run(device, &op, |backend, op| backend.embed(op), &args);
            pass.places.insert(value, vec![device]);
        }
        self.open(pass, Channels::all(CARRIED, self.model.graph.state_width()), &[]);
    }

    /// Does what lies between the lookups and the first stage. Any state comes from these rows, through these links.
    fn open(self, pass: &mut Pass<'_, 'a>, states: Channels<'a>, links: &[Link]) {
        pass.holders = vec![self.device];
        pass.angles();
        if let Some(state) = self.staged.entry.state() {
            pass.rowwise(
                self.device,
                (states, self.model.graph.state_width()),
                links,
                Target::Rows(self.staged.buffer(state)),
            );
            pass.places.insert(state, vec![self.device]);
        }
        self.staged.opening.iter().for_each(|chain| pass.chain(chain));
        pass.asm.end_stage();
    }

    fn stages(self, pass: &mut Pass<'_, 'a>, count: usize) {
        for index in 0..count {
            pass.enter(pass.placed(index));
            pass.stage(pass.placed(index));
        }
    }

    fn body(self, pass: &mut Pass<'_, 'a>) {
        let head = self.plan.plan.body().len();
        self.stages(pass, head);
        pass.enter(pass.placed(head));
    }

    /// Makes a guess for each row that wants logits, and keeps the state that the next needs.
    fn pick(self, pass: &mut Pass<'_, 'a>, guess: usize) {
        let (device, graph, (head, matrix)) = (self.device, self.model.graph, self.staged.head());
        pass.rows.wanted = true;
        pass.logits(device, (&Selection::rows(graph, matrix, self.plan.head().units.clone()), self.output), LOGITS);
        let [own, host] = [device, Device::Cpu].map(|device| exchange(pass.asm, device, guess));
        let picked = |slice: Slice| slice.part(0, (4 * PICK_WORDS * pass.rows.capacity) as u64);
        let (from, to) = (picked(own.picks), picked(host.picks));
        let gpu = if let Device::Gpu(gpu) = device { Some(gpu) } else { None };
        gpu.inspect(|&gpu| pass.asm.copy(gpu, host.orders, own.orders));
        let args =
            [("logits", Arg::Scratch(LOGITS)), ("orders", Arg::Slice(own.orders)), ("picks", Arg::Slice(own.picks))];
        let op = ops::Pick { rows: pass.rows, width: self.plan.vocabulary() };
        pass.asm.run(device, &op, |backend, op| backend.pick(op), &args);
        gpu.inspect(|&gpu| pass.asm.copy(gpu, from, to));
        if let Some(carry) = graph.entries.draft.as_ref().and_then(|draft| draft.carry) {
            pass.activate(device, (head.input, carry), pass.forms(&[carry]), "normed");
            pass.resident_product(device, pass.rows, "normed", &[Selection::whole(graph, carry)], (CARRIED, false));
        } else if self.staged.entry.state().is_some() {
            let carried = self.staged.carried();
            pass.rowwise(device, pass.source_of(carried), &carried.links(), Target::Rows(CARRIED));
        }
        pass.asm.end_stage();
    }
}

/// Brings a GPU the tiles of a table that hold its picks, and says where they are.
fn fetch_tiles(asm: &mut Assembler<'_>, gpu: usize, op: &ops::Embed, from: Slice, picks: (&str, Arg<'_>)) -> Slice {
    let (rows, item_bytes) = (op.rows.capacity as u64, op.layout.tile_bytes(op.width) as u64);
    let [list, to] = [("fetches", 8 + 8 * rows), ("staging0", rows * item_bytes)]
        .map(|(name, len_bytes)| asm.scratch(Device::Gpu(gpu), name, len_bytes));
    asm.run_on_gpu(gpu, &ops::ListTiles(*op), Gpu::list_tiles, &[picks, ("list", Arg::Slice(list))]);
    let action = Action::Gather { list, from, to, item_bytes, evicts: false };
    asm.steps.push(Step { queue: Queue::Gpu(gpu, Lane::Link), action });
    to
}
