//! Collects a program's buffers, weights, kernels and steps, making each the first time that it is asked for.

mod encoding;

use std::collections::HashMap;
use std::fmt::Debug;

use artifact::{Action, Bank, Buffer, BufferId, Contents, GpuKernel, Home, Lane, Probe, Program, Queue, Slice, Step};
use encoding::Encoding;
use kernels_ir::layout::padded;
use kernels_ir::{Extent, Kernel};
use models::graph::{Graph, RotaryId, StoreId, TensorId};
use templates::Backend;
use templates::cpu::Cpu;
use templates::gpu::Gpu;

use super::arena::Arena;
use super::synchronise::accesses;
use crate::pack::{Catalog, Item, Section};
use crate::plan::{Plan, Site};
use crate::stages::Staged;

/// The scratch buffers that a GPU's link uses while later stages run.
const LINK_BUFFERS: [&str; 4] = ["staging0", "staging1", "fetches", "swapped"];
/// Those that a drafter's guess leaves: the state for the next, and the logits.
pub(super) const DRAFT_BUFFERS: [&str; 2] = ["draft.carried", "draft.logits"];
/// The one with all of a GPU's caches of experts.
pub(super) const SLOTS_BUFFER: &str = "slots";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Device {
    Cpu,
    Gpu(usize),
}

/// What a parameter is bound to.
#[derive(Clone, Copy)]
pub(super) enum Arg<'a> {
    /// The device's scratch buffer of this name. Binding `in` to `x` also binds `in_float` to `x_float`, and so on.
    Scratch(&'a str),
    /// The device's part of a store, in the cache or in the slots of state.
    Store(StoreId),
    Slice(Slice),
}

#[derive(Clone, Copy)]
pub(super) struct Wave {
    pub index: usize,
    pub rows: usize,
}

type Routines<Op> = fn(&Op) -> Vec<Kernel>;
type Kernels<Op> = fn(&Gpu, &Op) -> Vec<Kernel>;

pub(super) struct Assembler<'a> {
    pub graph: &'a Graph,
    pub program: Program,
    pub catalog: Catalog,
    /// Those of the schedule in hand, without signals or waits.
    pub steps: Vec<Step>,
    /// The wave in hand, where a prefill has several.
    pub wave: Option<Wave>,
    /// The tables from which a GPU fetches the rows of its drafter's guesses.
    pub fetched_tables: Vec<TensorId>,
    gpus: Vec<Gpu>,
    encoding: Option<Encoding>,
    /// What the rows' spots add to each step table.
    spot_bytes: u64,
    arena: Arena,
    /// For some GPUs, the memory that the schedule in hand has for its arena.
    loans: HashMap<usize, Slice>,
    /// The first step of the stage in hand.
    stage_start: usize,
    /// The scratch buffers that outlast a stage, each with the bytes of a row if each wave has its own rows. The head
    /// reads those of all waves, and the host writes its values and angles without waiting for the wave before.
    outlasting: HashMap<String, usize>,
    buffers: HashMap<String, BufferId>,
    placed: HashMap<(Home, Vec<Item>), Vec<Slice>>,
    reserved: HashMap<(BufferId, usize), Slice>,
    /// The kernels of each operation.
    made: HashMap<(Device, String), Vec<usize>>,
    indices: HashMap<(Device, Kernel), usize>,
}

impl Device {
    pub fn home(self) -> Home {
        match self {
            Self::Cpu => Home::Host,
            Self::Gpu(gpu) => Home::Gpu(gpu),
        }
    }

    fn queue(self) -> Queue {
        match self {
            Self::Cpu => Queue::Host,
            Self::Gpu(gpu) => Queue::Gpu(gpu, Lane::Compute),
        }
    }
}

impl<'a> Assembler<'a> {
    pub fn new(staged: &Staged<'a>, plan: &Plan) -> Self {
        let graph = staged.graph;
        let values = staged.buffers.iter().map(|(name, width)| (name.clone(), 4 * padded(*width)));
        let angles =
            graph.rotaries.iter().zip(0..).map(|(rotary, id)| (angles_of(RotaryId(id)), 8 * rotary.frequencies.len()));
        // Each wave of a drafter is done with its values before the next starts.
        let drafted = staged.draft.iter().flat_map(|draft| &draft.buffers).map(|(name, _)| name.as_str());
        let others = drafted.chain(DRAFT_BUFFERS).chain(LINK_BUFFERS).map(|name| (name.to_owned(), 0));
        // The scores of blocks have scratch memory for the planned context.
        let max_context = graph.max_context.min(if staged.has_indexer() { plan.capacity.tokens() } else { usize::MAX });
        let gpus = plan.cards.iter().map(|card| card.code()).collect();
        Self {
            graph,
            program: Program { max_context, capacity: plan.capacity, gpus, ..Program::default() },
            catalog: Catalog::default(),
            steps: vec![],
            wave: None,
            fetched_tables: fetched_tables(staged, plan),
            gpus: plan.cards.iter().map(|card| card.templates()).collect(),
            encoding: None,
            spot_bytes: if graph.shows_images { kernels_ir::table::spot_bytes(plan.chunk) as u64 } else { 0 },
            arena: Arena::default(),
            loans: HashMap::new(),
            stage_start: 0,
            outlasting: values.chain(angles).chain(others).collect(),
            buffers: HashMap::new(),
            placed: HashMap::new(),
            reserved: HashMap::new(),
            made: HashMap::new(),
            indices: HashMap::new(),
        }
    }

    fn buffer(&mut self, home: Home, name: &str, contents: Contents) -> BufferId {
        let name = match home {
            Home::Host => format!("host.{name}"),
            Home::Pinned => format!("pinned.{name}"),
            Home::Gpu(gpu) => format!("gpu{gpu}.{name}"),
            Home::Disk => format!("disk.{name}"),
            Home::Mapped => format!("mapped.{name}"),
        };
        let name = if self.encoding.is_some() { format!("encoder.{name}") } else { name };
        *self.buffers.entry(name).or_insert_with_key(|name| {
            self.program.buffers.push(Buffer { name: name.clone(), home, contents, len_bytes: 0 });
            BufferId(self.program.buffers.len() - 1)
        })
    }

    /// Takes the next bytes of a buffer.
    fn append(&mut self, buffer: BufferId, len_bytes: u64) -> Slice {
        let end = &mut self.program.buffers[buffer.0].len_bytes;
        let offset = end.next_multiple_of(128);
        *end = offset + len_bytes;
        Slice { buffer, offset, len_bytes }
    }

    /// The start of a scratch buffer, which grows to the largest use. On a GPU, most last only for the stage.
    pub fn scratch(&mut self, device: Device, name: &str, len_bytes: u64) -> Slice {
        let row_bytes = self.outlasting.get(name).copied();
        if let (Device::Gpu(gpu), None) = (device, row_bytes) {
            return self.arena.part(gpu, name, len_bytes);
        }
        // Beside an encoder's GPU, the host needs only one wave's rows at a time.
        let wave = self.wave.filter(|_| self.encoding.is_none() || self.gpus.is_empty() || device != Device::Cpu);
        let offset = wave.map_or(0, |wave| (wave.index * wave.rows * row_bytes.unwrap_or(0)) as u64);
        Slice { buffer: self.grown(device, name, offset + len_bytes), offset, len_bytes }
    }

    fn grown(&mut self, device: Device, name: &str, len_bytes: u64) -> BufferId {
        let buffer = self.buffer(device.home(), name, Contents::Scratch);
        let size = &mut self.program.buffers[buffer.0].len_bytes;
        *size = len_bytes.max(*size);
        buffer
    }

    pub fn end_stage(&mut self) {
        let (arena, mut steps) = (std::mem::take(&mut self.arena), std::mem::take(&mut self.steps));
        arena.assert_written_first(steps[self.stage_start..].iter().flat_map(|step| accesses(&self.program, step)));
        arena.settle(&mut steps[self.stage_start..], |gpu, len_bytes| match self.loans.get(&gpu) {
            Some(loan) if len_bytes <= loan.len_bytes => loan.buffer,
            _ => self.grown(Device::Gpu(gpu), "arena", len_bytes),
        });
        (self.stage_start, self.steps) = (steps.len(), steps);
    }

    /// The whole of a GPU's buffer, if it has one of this name.
    fn whole(&self, gpu: usize, name: &str) -> Option<Slice> {
        self.buffers.get(&format!("gpu{gpu}.{name}")).map(|&buffer| self.program.whole(buffer))
    }

    pub fn arena_bytes(&self, gpu: usize) -> u64 {
        self.whole(gpu, "arena").map_or(0, |arena| arena.len_bytes)
    }

    /// Has the next schedule use the start of a GPU's slots of experts as its arena, if it needs them and they are enough.
    pub fn borrow_slots(&mut self, gpu: usize, needed_bytes: u64, slack_bytes: u64) {
        let slots = self.whole(gpu, SLOTS_BUFFER).filter(|slots| slots.len_bytes >= needed_bytes + slack_bytes);
        let loan = slots.filter(|_| needed_bytes > self.arena_bytes(gpu));
        self.loans.extend(loan.map(|slots| (gpu, slots.part(0, needed_bytes + slack_bytes))));
    }

    pub fn is_lent(&self, slots: Slice) -> bool {
        slots.len_bytes > 0 && self.loans.values().any(|loan| loan.overlaps(slots))
    }

    /// Drops the steps after so many. It comes between two stages.
    pub fn truncate(&mut self, count: usize) {
        self.steps.truncate(count);
        self.stage_start = self.steps.len();
    }

    /// Ends a schedule.
    pub fn take_steps(&mut self) -> Vec<Step> {
        self.loans.clear();
        self.stage_start = 0;
        std::mem::take(&mut self.steps)
    }

    pub fn step_table(&mut self, device: Device) -> Slice {
        let wave = self.wave.map(|wave| wave.index);
        let name = wave.map_or("table".to_owned(), |wave| format!("table_of_wave{wave}"));
        let buffer = self.buffer(device.home(), &name, Contents::Table { wave });
        self.program.buffers[buffer.0].len_bytes =
            self.encoding.as_ref().map_or(self.spot_bytes, |own| own.table_bytes);
        Slice { buffer, offset: 0, len_bytes: 0 }
    }

    /// One owner's part of a buffer that lasts.
    pub fn reserve(
        &mut self,
        device: Device,
        (name, contents): (&str, Contents),
        owner: usize,
        len_bytes: u64,
    ) -> Slice {
        let buffer = self.buffer(device.home(), name, contents);
        if !self.reserved.contains_key(&(buffer, owner)) {
            let slice = self.append(buffer, len_bytes);
            self.reserved.insert((buffer, owner), slice);
        }
        self.reserved[&(buffer, owner)]
    }

    /// Stores items one after another.
    pub fn weights(&mut self, home: Home, items: Vec<Item>) -> Vec<Slice> {
        let home = match (home, &self.encoding) {
            (Home::Gpu(_), Some(_)) => return self.segment_weights(items),
            (_, Some(_)) => Home::Mapped,
            (home, None) => home,
        };
        let key = (home, items);
        if let Some(slices) = self.placed.get(&key) {
            return slices.clone();
        }
        let slices = self.store(home, "weights", &key.1);
        self.placed.insert(key, slices.clone());
        slices
    }

    /// Adds items to a section, even if it has them.
    fn store(&mut self, home: Home, name: &str, items: &[Item]) -> Vec<Slice> {
        let buffer = self.buffer(home, name, Contents::Section);
        let slices: Vec<Slice> = items.iter().map(|item| self.append(buffer, item.len_bytes(self.graph))).collect();
        let (Buffer { name, len_bytes, .. }, sections) = (self.program.buffer(buffer), &mut self.catalog.sections);
        let index = sections.iter().position(|section| section.name == *name).unwrap_or_else(|| {
            sections.push(Section { name: name.clone(), len_bytes: 0, items: vec![] });
            sections.len() - 1
        });
        sections[index].len_bytes = *len_bytes;
        sections[index].items.extend_from_slice(items);
        slices
    }

    pub fn weight(&mut self, device: Device, item: Item) -> Slice {
        self.weights(device.home(), vec![item])[0]
    }

    /// Runs an operation that every back end has.
    pub fn run<Op: Debug>(
        &mut self,
        device: Device,
        op: &Op,
        make: fn(&dyn Backend, &Op) -> Vec<Kernel>,
        args: &[(&str, Arg<'_>)],
    ) {
        match device {
            Device::Cpu => self.launch(device, op, || make(&Cpu, op), args),
            Device::Gpu(gpu) => self.run_on_gpu(gpu, op, |backend, op| make(backend, op), args),
        }
    }

    pub fn run_on_cpu<Op: Debug>(&mut self, op: &Op, make: impl FnOnce(&Op) -> Vec<Kernel>, args: &[(&str, Arg<'_>)]) {
        self.launch(Device::Cpu, op, || make(op), args);
    }

    /// Runs an operation that the two back ends offer under their own names.
    pub fn run_either<Op: Debug>(
        &mut self,
        device: Device,
        op: &Op,
        (on_cpu, on_gpu): (Routines<Op>, Kernels<Op>),
        args: &[(&str, Arg<'_>)],
    ) {
        match device {
            Device::Cpu => self.run_on_cpu(op, on_cpu, args),
            Device::Gpu(gpu) => self.run_on_gpu(gpu, op, on_gpu, args),
        }
    }

    pub fn run_on_gpu<Op: Debug>(
        &mut self,
        gpu: usize,
        op: &Op,
        make: impl FnOnce(&Gpu, &Op) -> Vec<Kernel>,
        args: &[(&str, Arg<'_>)],
    ) {
        let backend = self.gpus[gpu];
        self.launch(Device::Gpu(gpu), op, || make(&backend, op), args);
    }

    fn launch(&mut self, device: Device, op: &dyn Debug, make: impl FnOnce() -> Vec<Kernel>, args: &[(&str, Arg<'_>)]) {
        let key = (device, format!("{op:?}"));
        if !self.made.contains_key(&key) {
            let indices = make().into_iter().map(|kernel| self.add_kernel(device, kernel)).collect();
            self.made.insert(key.clone(), indices);
        }
        for kernel in self.made[&key].clone() {
            let params = match device {
                Device::Cpu => self.program.routines[kernel].params.clone(),
                Device::Gpu(gpu) => self.program.gpus[gpu].kernels[kernel].ir.params.clone(),
            };
            let args = params.iter().map(|param| self.bind(device, &param.name, param.extent, args)).collect();
            self.steps.push(Step { queue: device.queue(), action: Action::Run { kernel, args } });
        }
    }

    fn add_kernel(&mut self, device: Device, mut kernel: Kernel) -> usize {
        // An encoder's pages are as many as its rows, whatever the cache of the program that it moves in with.
        for param in &mut kernel.params {
            if let (Extent::PerPage(len), Some(encoding)) = (param.extent, &self.encoding) {
                param.extent = Extent::Bytes(len * encoding.pages);
            }
        }
        *self.indices.entry((device, kernel)).or_insert_with_key(|(_, kernel)| match device {
            Device::Cpu => {
                self.program.routines.push(kernel.clone());
                self.program.routines.len() - 1
            }
            Device::Gpu(gpu) => {
                self.program.gpus[gpu].kernels.push(GpuKernel {
                    ir: kernel.clone(),
                    ptx: String::new(),
                    spirv: vec![],
                });
                self.program.gpus[gpu].kernels.len() - 1
            }
        })
    }

    fn bind(&mut self, device: Device, name: &str, extent: Extent, args: &[(&str, Arg<'_>)]) -> Slice {
        if let Some(words) = templates::codebook::table_for(name) {
            return self.weight(device, Item::Words(words));
        }
        let matching = |&(bound, arg): &(&str, _)| {
            Some((name.strip_prefix(bound).filter(|s| ["", "_float", "_coded"].contains(s))?, arg))
        };
        match (args.iter().find_map(matching), extent) {
            (_, Extent::Table) => self.step_table(device),
            (Some((_, Arg::Slice(slice))), _) => slice,
            (Some((form, Arg::Scratch(scratch))), Extent::Bytes(len)) => {
                self.scratch(device, &format!("{scratch}{form}"), len)
            }
            (Some((_, Arg::Store(store))), Extent::PerPage(len)) => {
                self.reserve(device, (name, Contents::Cache), store.0, len)
            }
            (Some((_, Arg::Store(store))), Extent::Bytes(len)) => {
                let name = format!("{name}_{}_{len}", self.graph.store(store).heads());
                self.reserve(device, (&name, Contents::Lasting), 0, len)
            }
            (Some((_, Arg::Store(store))), Extent::PerSlot(len)) => {
                self.reserve(device, (name, Contents::State), store.0, len)
            }
            (None, Extent::Bytes(len)) if name.starts_with("work") => self.scratch(device, name, len),
            _ => panic!("parameter {name} is not bound to what it takes"),
        }
    }

    /// Copies rows between a GPU's scratch buffer and the host's, which is pinned for that.
    pub fn copy_rows(&mut self, from: (Device, &str), to: (Device, &str), len_bytes: u64) {
        let queue = if from.0 == Device::Cpu { to.0 } else { from.0 }.queue();
        let [from, to] = [from, to].map(|(device, name)| {
            let slice = self.scratch(device, name, len_bytes);
            if device == Device::Cpu {
                self.program.buffers[slice.buffer.0].home = Home::Pinned;
            }
            slice
        });
        self.steps.push(Step { queue, action: Action::Copy { from, to, per_row: true } });
    }

    /// Copies between a GPU's memory and the host's, whose buffer is pinned for that.
    pub fn copy(&mut self, gpu: usize, from: Slice, to: Slice) {
        // What lies in an arena has no buffer yet, and is the GPU's end.
        for buffer in [from.buffer, to.buffer] {
            let on_host = self.program.buffers.get_mut(buffer.0).filter(|buffer| buffer.home == Home::Host);
            on_host.into_iter().for_each(|buffer| buffer.home = Home::Pinned);
        }
        self.steps.push(Step { queue: Device::Gpu(gpu).queue(), action: Action::Copy { from, to, per_row: false } });
    }

    /// The index of a bank, which is made the first time.
    pub fn bank(&mut self, weights: Slice, make: impl FnOnce() -> Bank) -> usize {
        self.program.bank_of(weights).unwrap_or_else(|| {
            self.program.banks.push(make());
            self.program.banks.len() - 1
        })
    }

    pub fn on_host(&mut self, action: Action) {
        self.steps.push(Step { queue: Queue::Host, action });
    }

    /// Lets tools read a slice under this name. Returns false if they already could.
    pub fn probe(&mut self, name: String, slice: Slice) -> bool {
        let is_new = self.program.probes.iter().all(|probe| probe.name != name);
        self.program.probes.extend(is_new.then_some(Probe { name, slice }));
        is_new
    }

    /// One owner's table on a GPU, which starts out as these words and which kernels may change.
    pub fn table(&mut self, gpu: usize, owner: usize, words: Vec<u32>) -> Slice {
        // The owner's index at the end keeps equal tables apart.
        self.weight(Device::Gpu(gpu), Item::Words([words, vec![owner as u32]].concat()))
    }
}

/// A table that is also the drafter's output matrix is on its GPU already.
fn fetched_tables(staged: &Staged<'_>, plan: &Plan) -> Vec<TensorId> {
    let is_on_gpu = plan.draft.as_ref().is_some_and(|draft| draft.head().site != Site::Cpu);
    let Some(draft) = staged.draft.as_ref().filter(|_| is_on_gpu) else { return vec![] };
    draft.lookups.iter().map(|&(table, _)| table).filter(|&table| table != draft.head().1).collect()
}

/// The scratch buffer with the cosines and sines of a rotation.
pub(super) fn angles_of(rotary: RotaryId) -> String {
    format!("angles{}", rotary.0)
}

/// The slice that covers these, which lie one after another.
pub(super) fn cover(slices: &[Slice]) -> Slice {
    let (first, last) = (slices[0], slices[slices.len() - 1]);
    first.part(0, last.offset + last.len_bytes - first.offset)
}
