//! One planned GPU on a card: its memory, kernels and streams.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use artifact::{Action, Artifact, BufferId, Contents, Home, Lane, Slice};
use rayon::prelude::*;

use super::driver::{Context, Event, Function, Memory, Module, Pin, Result, Stream};
use super::passage::Passage;
use crate::LoadError;
use crate::cpu::Crew;
use crate::gpu::{Card, Fill, gathered, upload_section};
use crate::loaded::Loaded;
use crate::loaded::tiers::{Phase, Source};

pub(super) const PLUMBING: &str = include_str!("plumbing.ptx");
const PLUMBING_THREADS: u32 = 256;
/// Enough blocks to keep any link full, and few enough to leave the card to the kernels that run meanwhile.
const GATHER_BLOCKS: usize = 32;

/// A GPU's own buffers, and the size of each.
pub(super) struct Allocations(HashMap<BufferId, (Memory, usize)>);

impl Allocations {
    pub fn address(&self, id: BufferId, range: &Range<usize>) -> Result<u64> {
        address_in(self.0.get(&id).map(|(memory, len_bytes)| (memory.address(), *len_bytes)), id, range)
    }
}

fn address_in(buffer: Option<(u64, usize)>, id: BufferId, range: &Range<usize>) -> Result<u64> {
    let inside = buffer.filter(|&(_, len_bytes)| range.end <= len_bytes);
    inside.map(|(start, _)| start + range.start as u64).ok_or_else(|| format!("buffer {} is out of reach", id.0))
}

/// Whether the host should read a gather's list and have the copy engine move the items, which leaves all the processors to the
/// kernels. The wait for the list is lost in a long chunk, unless it keeps the host from giving another GPU its work.
fn suits_copy_engine(loaded: &Loaded, action: &Action, fill: Fill) -> bool {
    let is_long = loaded.program.phases().1.iter().skip(1).any(|schedule| schedule.rows == fill.capacity);
    matches!(action, Action::Gather { .. }) && is_long && loaded.program.gpus.len() == 1
}

pub(super) struct Device {
    pub context: Arc<Context>,
    pub free_before: u64,
    index: usize,
    compute: Stream,
    link: Stream,
    /// One for each flag.
    pub events: Vec<Event>,
    /// The address and size of each buffer that this GPU's kernels can reach.
    reachable: Vec<Option<(u64, usize)>>,
    kernels: Vec<Function>,
    signal: Function,
    copy: Function,
    gather: Function,
    gather_blocks: u32,
    pub passage: RefCell<Option<Passage>>,
    /// In prefill, a buffer with lists of gathers, until a kernel writes it. Reading each list would make the host wait.
    lists: RefCell<Option<(BufferId, Vec<u8>)>>,
    /// The bank that was last carried.
    carried: Cell<Option<usize>>,
    _modules: Vec<Module>,
    pub memory: Arc<Allocations>,
}

impl Device {
    pub fn load(
        artifact: &Artifact,
        loaded: &Loaded,
        index: usize,
        card: &Card,
        flags: usize,
    ) -> std::result::Result<Self, LoadError> {
        let mut device = Self::allocate(loaded, index, card, flags).map_err(LoadError::Device)?;
        for id in loaded.program.buffers_at(Home::Gpu(index)) {
            if loaded.program.buffer(id).contents == Contents::Section {
                let write = |offset, bytes: &[u8]| device.write(id, offset, bytes).and_then(|()| device.finish());
                upload_section(
                    artifact,
                    loaded.program.buffer(id),
                    card.shares_memory || loaded.allowance.ram_bytes.is_some(),
                    write,
                )?;
            }
        }
        Ok(device)
    }

    fn allocate(loaded: &Loaded, index: usize, card: &Card, flags: usize) -> Result<Self> {
        let (program, context) = (&loaded.program, Context::new(card.number)?);
        let free_before = context.free_bytes()?;
        // The driver assembles the PTX here, which takes a while until its own cache has it.
        let assemble = |kernel: &artifact::GpuKernel| {
            let module = Module::new(&context, &kernel.ptx)?;
            Ok((module.function(&kernel.ir.name)?, module))
        };
        let (kernels, mut modules): (Vec<_>, Vec<_>) =
            program.gpus[index].kernels.par_iter().map(assemble).collect::<Result<_>>()?;
        let plumbing = Module::new(&context, PLUMBING)?;
        let [signal, copy, gather] = ["signal", "copy", "gather"].map(|name| plumbing.function(name));
        modules.push(plumbing);
        let (compute, mut reachable, mut memory) =
            (Stream::new(&context)?, vec![None; program.buffers.len()], HashMap::new());
        for id in program.buffers_at(Home::Gpu(index)) {
            let len_bytes = program.buffer_bytes(id, loaded.capacity);
            let allocation = Memory::zeroed(&compute, len_bytes)?;
            reachable[id.0] = Some((allocation.address(), len_bytes));
            memory.insert(id, (allocation, len_bytes));
        }
        compute.finish()?;
        Ok(Self {
            free_before,
            index,
            compute,
            link: Stream::urgent(&context)?,
            events: (0..flags).map(|_| Event::new(&context)).collect::<Result<_>>()?,
            context,
            reachable,
            kernels,
            signal: signal?,
            copy: copy?,
            gather: gather?.leaving_shared_memory(),
            gather_blocks: card.processors.min(GATHER_BLOCKS) as u32,
            passage: RefCell::default(),
            lists: RefCell::default(),
            carried: Cell::default(),
            _modules: modules,
            memory: Arc::new(Allocations(memory)),
        })
    }

    /// Lets this GPU's kernels reach a host buffer.
    pub fn attach(&mut self, id: BufferId, pin: &Pin, len_bytes: usize) -> Result {
        self.reachable[id.0] = Some((pin.address_on(&self.context)?, len_bytes));
        Ok(())
    }

    pub fn stream(&self, lane: Lane) -> &Stream {
        match lane {
            Lane::Compute => &self.compute,
            Lane::Link => &self.link,
        }
    }

    fn address(&self, id: BufferId, range: &Range<usize>) -> Result<u64> {
        address_in(self.reachable[id.0], id, range)
    }

    pub fn write(&mut self, id: BufferId, offset: usize, bytes: &[u8]) -> Result {
        let to = self.address(id, &(offset..offset + bytes.len()))?;
        // SAFETY: the target was just checked, and `bytes` is not pinned, so it is read before the call returns.
        unsafe { self.compute.upload(to, bytes.as_ptr(), bytes.len()) }
    }

    pub fn write_many(&mut self, id: BufferId, offset: usize, bytes: &[u8], crew: &Crew<'_>) -> Result {
        let to = self.address(id, &(offset..offset + bytes.len()))?;
        let Some(passage) = self.passage.get_mut() else { return self.write(id, offset, bytes) };
        let source = Source { start: bytes.as_ptr(), is_pinned: false };
        // SAFETY: the target was just checked, no step is running, and `bytes` is read before the call returns.
        unsafe { passage.send(&self.compute, &[(to, source)], bytes.len(), crew) }
    }

    pub fn clear(&mut self, id: BufferId, range: Range<usize>) -> Result {
        // SAFETY: `address` checks the range.
        unsafe { self.compute.clear(self.address(id, &range)?, range.len()) }
    }

    pub fn read(&self, lane: Lane, id: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: `address` checks the range.
        unsafe { self.stream(lane).download(self.address(id, &range)?, &mut bytes) }.map(|()| bytes)
    }

    /// Whether the host must help with each run of the step, which then cannot be in a graph.
    pub fn needs_host(&self, loaded: &Loaded, action: &Action) -> bool {
        let (Action::Copy { from, .. } | Action::Gather { from, .. }) = *action else { return false };
        (loaded.program.is_host_weights(from.buffer) || loaded.program.buffer(from.buffer).home == Home::Mapped)
            && loaded.weights.address_on(self.index, from).is_none()
            && loaded.reach_of(from).is_none()
    }

    /// Queues a kernel, a copy or a gather of a checked schedule. A graph has no `crew`.
    pub fn work(&self, loaded: &Loaded, lane: Lane, action: &Action, fill: Fill, crew: Option<&Crew<'_>>) -> Result {
        if self.needs_host(loaded, action) || suits_copy_engine(loaded, action, fill) {
            return self.carry(loaded, lane, action, crew.ok_or("a graph cannot read weights that are not pinned")?);
        }
        let stream = self.stream(lane);
        let address = |slice: Slice| match loaded.program.is_host_weights(slice.buffer) {
            true => loaded.weights.address_on(self.index, slice).ok_or_else(|| "weights are out of reach".to_owned()),
            false => self.address(slice.buffer, &loaded.locate(slice)),
        };
        // SAFETY: the checker has shown that each slice lies in its buffer, covers what its kernel or copy reaches,
        // and is used by no other queue meanwhile. Allocations are rounded up, which covers a copy's rounding, and the
        // buffers outlive the work, since every step ends by waiting for it. A reach names only pinned items that stay.
        unsafe {
            match *action {
                Action::Run { kernel, ref args } => {
                    let ir = &loaded.program.gpus[self.index].kernels[kernel].ir;
                    let writes = |id| ir.params.iter().zip(args).any(|(param, arg)| param.written && arg.buffer == id);
                    self.lists.borrow_mut().take_if(|(id, _)| writes(*id));
                    let mut args = args.iter().map(|&arg| address(arg)).collect::<Result<Vec<_>>>()?;
                    stream.launch(self.kernels[kernel], ir.shape.grid, ir.shape.threads, &mut args)
                }
                Action::Copy { from, to, per_row } => {
                    let len_bytes = fill.bytes(from.len_bytes, per_row);
                    if lane == Lane::Link && loaded.program.buffer(from.buffer).home == Home::Pinned {
                        return stream.upload(address(to)?, loaded.host_address(from), len_bytes);
                    }
                    let pieces = len_bytes.div_ceil(16) as u32;
                    let args = &mut [address(from)?, address(to)?, u64::from(pieces) * 16];
                    stream.launch(self.copy, [pieces.div_ceil(PLUMBING_THREADS).max(1), 1, 1], PLUMBING_THREADS, args)
                }
                Action::Gather { list, from, to, item_bytes, .. } => {
                    let (start, reach) = match (address(from), loaded.reach_of(from)) {
                        (Err(_), Some(reach)) => (0, address(reach)?),
                        (start, _) => (start?, 0),
                    };
                    let args = &mut [address(list)?, start, reach, address(to)?, item_bytes];
                    stream.launch(self.gather, [self.gather_blocks, 1, 1], PLUMBING_THREADS, args)
                }
                _ => Err("a hand-off is not work".into()),
            }
        }
    }

    /// Has the host direct a copy or a gather of weights, and stage those that are not pinned.
    fn carry(&self, loaded: &Loaded, lane: Lane, action: &Action, crew: &Crew<'_>) -> Result {
        let (from, item_bytes, (items, targets)) = match *action {
            Action::Gather { list, from, to, item_bytes, .. } => {
                let read = |range: Range<usize>| self.read_list(loaded, list.buffer, range);
                (from, item_bytes, gathered(loaded.locate(list), from, to, item_bytes, read)?)
            }
            Action::Copy { from, to, .. } => (from, from.len_bytes, (vec![0], vec![to])),
            _ => return Err("only weights are carried".into()),
        };
        // The sources of one bank last only until the next is asked for. The link has long finished by then, but for refills.
        if loaded.program.bank_of(from).is_some_and(|bank| self.carried.replace(Some(bank)) != Some(bank)) {
            self.link.finish()?;
        }
        let targets = targets.into_iter().map(|to| self.address(to.buffer, &loaded.locate(to)));
        let copies = targets.collect::<Result<Vec<_>>>()?.into_iter().zip(loaded.sources(from, item_bytes, &items)?);
        let (mut passage, stream) = (self.passage.borrow_mut(), self.stream(lane));
        let (direct, staged): (Vec<(u64, Source)>, _) =
            copies.partition(|(_, source)| source.is_pinned || passage.is_none());
        // SAFETY: each source has an item, and stays if it is pinned. A pinned frame that may change is staged, and
        // without a passage none is pinned. The checker vouches for the targets.
        unsafe {
            direct.iter().try_for_each(|&(to, source)| stream.upload(to, source.start, item_bytes as usize))?;
            passage.as_mut().map_or(Ok(()), |passage| passage.send(stream, &staged, item_bytes as usize, crew))
        }
    }

    /// Waits for the kernel that wrote them, and not for the link.
    fn read_list(&self, loaded: &Loaded, id: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        let is_scratch = loaded.program.buffer(id).contents == Contents::Scratch;
        if !is_scratch || !matches!(loaded.weights.phase(), Phase::Prefill { .. }) {
            return self.read(Lane::Compute, id, range);
        }
        let mut lists = self.lists.borrow_mut();
        let held = match lists.take().filter(|(own, _)| *own == id) {
            Some(held) => held,
            None => (id, self.read(Lane::Compute, id, 0..loaded.program.buffer_bytes(id, loaded.capacity))?),
        };
        Ok(lists.insert(held).1[range].to_vec())
    }

    /// Queues a kernel that sets the flag at an address from [`super::flags::Flags`].
    pub fn set_flag(&self, lane: Lane, flag: u64) -> Result {
        // SAFETY: the kernel writes that one word, which the host only uses atomically.
        unsafe { self.stream(lane).launch(self.signal, [1; 3], 1, &mut [flag]) }
    }

    pub fn flush(&self) -> Result {
        self.compute.flush().and_then(|()| self.link.flush())
    }

    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.compute.is_idle()? & self.link.is_idle()?)
    }

    pub fn finish(&self) -> Result {
        self.lists.take();
        let compute = self.compute.finish();
        self.link.finish().and(compute)
    }
}
