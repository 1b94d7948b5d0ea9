//! One planned GPU on a Vulkan device.
//!
//! A lane holds back its steps until a hand-off needs them to run. The steps that it then submits together are a
//! *segment*, whose command buffer is recorded when it first occurs and kept.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use artifact::{Action, Artifact, BufferId, Contents, Home, Lane, Slice, Step};
use ash::vk;

use super::Result;
use super::buffers::Buffers;
use super::commands::{self, Work};
use super::context::{Context, Stream};
use super::kernels::Kernels;
use super::memory::Chunks;
use crate::LoadError;
use crate::gpu::{Fill, gathered, upload_section};
use crate::loaded::Loaded;

/// The most steps of a prefill in one submission. A driver resets a GPU whose submission takes a few seconds.
const PREFILL_STEPS: usize = 8;
const LANES: [Lane; 2] = [Lane::Compute, Lane::Link];

pub(super) struct Device {
    context: Arc<Context>,
    lanes: [Segments; 2],
    /// By the address of its step, which lies in the loaded program for as long as the device lasts.
    works: HashMap<usize, Work>,
    _kernels: Kernels,
    buffers: Buffers,
}

struct Segments {
    stream: Stream,
    held: Vec<usize>,
    /// How many submissions the other lane must have finished before the held steps start.
    after: Option<u64>,
    recorded: HashMap<Vec<usize>, vk::CommandBuffer>,
}

fn address(step: &Step) -> usize {
    std::ptr::from_ref(step).addr()
}

impl Device {
    pub fn load(
        artifact: &Artifact,
        loaded: &Loaded,
        gpu: usize,
        context: Arc<Context>,
        pinned: Vec<Option<Chunks>>,
    ) -> std::result::Result<Self, LoadError> {
        let program = &loaded.program;
        let is_frugal = context.physical.card.shares_memory || loaded.allowance.ram_bytes.is_some();
        let mut device = Self::allocate(loaded, gpu, context, pinned).map_err(LoadError::Device)?;
        for id in program.buffers_at(Home::Gpu(gpu)).filter(|&id| program.buffer(id).contents == Contents::Section) {
            upload_section(artifact, program.buffer(id), is_frugal, |offset, bytes| device.write(id, offset, bytes))?;
        }
        Ok(device)
    }

    fn allocate(loaded: &Loaded, gpu: usize, context: Arc<Context>, pinned: Vec<Option<Chunks>>) -> Result<Self> {
        let program = &loaded.program;
        let steps: Vec<&Step> = program.steps().filter(|step| step.queue.gpu() == Some(gpu)).collect();
        let mut kernels = Kernels::compile(&context, loaded, gpu)?;
        let buffers = Buffers::allocate(&context, loaded, gpu, &steps, pinned)?;
        let mut works = HashMap::new();
        for step in steps {
            works.extend(kernels.prepare(loaded, &buffers, &step.action)?.map(|work| (address(step), work)));
        }
        let [compute, link] = LANES.map(|lane| {
            Stream::new(&context, lane).map(|stream| Segments {
                stream,
                held: vec![],
                after: None,
                recorded: HashMap::new(),
            })
        });
        Ok(Self { lanes: [compute?, link?], context, works, _kernels: kernels, buffers })
    }

    /// Takes a kernel, a copy or a gather of a checked schedule.
    pub fn work(&mut self, loaded: &Loaded, lane: Lane, step: &Step, fill: Fill) -> Result {
        if !self.works.contains_key(&address(step)) {
            return self.stage(loaded, &step.action, fill);
        }
        let held = &mut self.lanes[lane as usize].held;
        held.push(address(step));
        if fill.capacity > kernels_ir::table::MAX_WANTED && held.len() >= PREFILL_STEPS {
            self.flush(lane)?;
        }
        Ok(())
    }

    pub fn reaches(&self, loaded: &Loaded, slice: Slice) -> bool {
        self.buffers.chunks(slice.buffer).is_some_and(|chunks| chunks.covers(&loaded.locate(slice)))
    }

    /// Has the host carry out a step whose host memory the device cannot reach.
    fn stage(&mut self, loaded: &Loaded, action: &Action, fill: Fill) -> Result {
        let (from, len_bytes, (items, targets)) = match *action {
            // The GPU knows that it cannot fetch any of them.
            Action::Gather { from, .. } if loaded.reach_of(from).is_some() => return Ok(()),
            Action::Gather { list, from, to, item_bytes, .. } => {
                let read = |range| self.read(list.buffer, range);
                (from, item_bytes as usize, gathered(loaded.locate(list), from, to, item_bytes, read)?)
            }
            Action::Copy { from, to, per_row } => (from, fill.bytes(from.len_bytes, per_row), (vec![0], vec![to])),
            _ => return Err("a step is not of this program".into()),
        };
        // SAFETY: the checker has shown that no other queue uses these slices meanwhile, and this step's own waits
        // have been met: those for the host or another GPU when they came, and the others by `finish` below.
        unsafe {
            if let Home::Gpu(_) = loaded.program.buffer(from.buffer).home {
                let (source, target) = (loaded.locate(from).start, loaded.locate(targets[0]).start);
                loaded.host.write(targets[0].buffer, target, &self.read(from.buffer, source..source + len_bytes)?);
                return Ok(());
            }
            self.finish()?;
            loaded.sources(from, len_bytes as u64, &items)?.into_iter().zip(targets).try_for_each(|(source, to)| {
                self.write(to.buffer, loaded.locate(to).start, std::slice::from_raw_parts(source.start, len_bytes))
            })
        }
    }

    /// Submits what a lane holds, and gives the count that its stream reaches once all that is done.
    pub fn flush(&mut self, lane: Lane) -> Result<u64> {
        let [compute, link] = &mut self.lanes;
        let (own, other) = if lane == Lane::Compute { (compute, link) } else { (link, compute) };
        if !own.held.is_empty() {
            let held = std::mem::take(&mut own.held);
            let buffer = match own.recorded.get(&held) {
                Some(&buffer) => buffer,
                None => {
                    let buffer = own.stream.command_buffer()?;
                    // SAFETY: the buffer is new, and the device keeps all that its works name.
                    unsafe { commands::record(&self.context, buffer, held.iter().map(|step| &self.works[step]))? };
                    *own.recorded.entry(held).or_insert(buffer)
                }
            };
            // SAFETY: a step occurs once in a run, and every run ends by waiting. The checker has shown that each slice
            // lies in its buffer, covers what its kernel reaches, and is used by no other queue meanwhile.
            unsafe { own.stream.submit(buffer, own.after.take().map(|count| (&other.stream, count)))? };
        }
        Ok(own.stream.submitted())
    }

    pub fn flush_all(&mut self) -> Result {
        LANES.into_iter().try_for_each(|lane| self.flush(lane).map(drop))
    }

    /// Makes a lane's next steps wait until the other lane has finished so many submissions.
    pub fn hold_until(&mut self, lane: Lane, count: u64) -> Result {
        self.flush(lane)?;
        let after = &mut self.lanes[lane as usize].after;
        *after = Some(count).max(*after);
        Ok(())
    }

    pub fn wait(&self, lane: Lane, count: u64) -> Result {
        self.lanes[lane as usize].stream.wait(count)
    }

    /// Forgets the steps that have not been submitted.
    pub fn abandon(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.held.clear());
    }

    /// Even after a failure, the device is at rest when it returns.
    pub fn finish(&mut self) -> Result {
        let flushed = self.flush_all();
        self.abandon();
        let [compute, link] = self.lanes.each_ref().map(|lane| lane.stream.wait(lane.stream.submitted()));
        flushed.and(compute).and(link)
    }

    pub fn write(&mut self, id: BufferId, offset: usize, bytes: &[u8]) -> Result {
        self.finish().and_then(|()| self.buffers.write(id, offset, bytes))
    }

    pub fn read(&mut self, id: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        self.finish().and_then(|()| self.buffers.read(id, range))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.lanes.iter().for_each(|lane| lane.stream.rest());
        let recorded: usize = self.lanes.iter().map(|lane| lane.recorded.len()).sum();
        let submitted: u64 = self.lanes.iter().map(|lane| lane.stream.submitted()).sum();
        tracing::debug!("{recorded} command buffers were recorded, and submitted {submitted} times in all");
    }
}
