//! One planned GPU on a card: its memory, kernels and streams.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use artifact::{Action, Artifact, BufferId, Contents, Home, Lane, Slice};
use rayon::prelude::*;

use super::driver::{Context, Event, Function, Memory, Module, Pin, Result, Stream};
use crate::LoadError;
use crate::gpu::{Card, Fill, gathered, upload_section};
use crate::loaded::Loaded;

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
                upload_section(artifact, loaded.program.buffer(id), card, write)?;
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
            link: Stream::new(&context)?,
            events: (0..flags).map(|_| Event::new(&context)).collect::<Result<_>>()?,
            context,
            reachable,
            kernels,
            signal: signal?,
            copy: copy?,
            gather: gather?,
            gather_blocks: card.processors.min(GATHER_BLOCKS) as u32,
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

    pub fn read(&self, lane: Lane, id: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: `address` checks the range.
        unsafe { self.stream(lane).download(self.address(id, &range)?, &mut bytes) }.map(|()| bytes)
    }

    /// Queues a kernel, a copy or a gather of a checked schedule.
    pub fn work(&self, loaded: &Loaded, lane: Lane, action: &Action, fill: Fill) -> Result {
        let (stream, address) = (self.stream(lane), |slice: Slice| self.address(slice.buffer, &loaded.locate(slice)));
        // SAFETY: the checker has shown that each slice lies in its buffer, covers what its kernel or copy reaches,
        // and is used by no other queue meanwhile. Allocations are rounded up, which covers a copy's rounding, and the
        // buffers outlive the work, since every step ends by waiting for it.
        unsafe {
            let upload =
                |from: Slice, to: Slice, len_bytes| stream.upload(address(to)?, loaded.host_address(from), len_bytes);
            match *action {
                Action::Run { kernel, ref args } => {
                    let shape = loaded.program.gpus[self.index].kernels[kernel].ir.shape;
                    let mut args = args.iter().map(|&arg| address(arg)).collect::<Result<Vec<_>>>()?;
                    stream.launch(self.kernels[kernel], shape.grid, shape.threads, &mut args)
                }
                Action::Copy { from, to, per_row } => {
                    let len_bytes = fill.bytes(from.len_bytes, per_row);
                    if lane == Lane::Link && loaded.program.buffer(from.buffer).home == Home::Pinned {
                        return upload(from, to, len_bytes);
                    }
                    let pieces = len_bytes.div_ceil(16) as u32;
                    let args = &mut [address(from)?, address(to)?, u64::from(pieces) * 16];
                    stream.launch(self.copy, [pieces.div_ceil(PLUMBING_THREADS).max(1), 1, 1], PLUMBING_THREADS, args)
                }
                Action::Gather { list, from, to, item_bytes, .. } if self.reachable[from.buffer.0].is_some() => {
                    let args = &mut [address(list)?, address(from)?, address(to)?, item_bytes];
                    stream.launch(self.gather, [self.gather_blocks, 1, 1], PLUMBING_THREADS, args)
                }
                // Only the host can read weights that are not pinned. The driver stages them through its own ring.
                Action::Gather { list, from, to, item_bytes, .. } => {
                    let copies = gathered(loaded.locate(list), from, to, item_bytes, |range| {
                        self.read(lane, list.buffer, range)
                    })?;
                    copies.into_iter().try_for_each(|(from, to)| upload(from, to, item_bytes as usize))
                }
                Action::Signal(_) | Action::Wait(_) | Action::Wave(_) | Action::ForLogits(_) => {
                    Err("a hand-off is not work".into())
                }
            }
        }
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
        let compute = self.compute.finish();
        self.link.finish().and(compute)
    }
}
