//! Allocates one GPU's buffers, and moves bytes between them and the host.

use std::ops::Range;
use std::sync::Arc;

use artifact::{Action, BufferId, Contents, Home, Lane, Step};
use ash::vk;

use super::Result;
use super::commands::{self, Command, Work};
use super::context::{Context, Stream};
use super::memory::{Allocation, Chunks, Kind, Piece, chunk_bytes, cut};
use crate::loaded::Loaded;

const STAGING_BYTES: usize = 8 << 20;

/// Its owner writes, reads and copies only while the device is idle, and each of those leaves it so.
pub(super) struct Buffers {
    /// Dropped first, which waits for its queue.
    stream: Stream,
    commands: vk::CommandBuffer,
    context: Arc<Context>,
    /// Indexed by [`BufferId`]: the device's own, and those of the host that it can use in place.
    reachable: Vec<Option<Chunks>>,
    staging: Allocation,
}

impl Buffers {
    /// All but the weights start as zeros. `steps` are all the GPU's, and `pinned` is what it reaches of the host's.
    pub fn allocate(
        context: &Arc<Context>,
        loaded: &Loaded,
        gpu: usize,
        steps: &[&Step],
        pinned: Vec<Option<Chunks>>,
    ) -> Result<Self> {
        let (program, stream) = (&loaded.program, Stream::new(context, Lane::Compute)?);
        let chunk_bytes = chunk_bytes(program, gpu);
        let mut bound: Vec<Vec<Range<usize>>> = vec![vec![]; program.buffers.len()];
        for step in steps {
            let slices = match &step.action {
                Action::Run { args, .. } => &args[..],
                Action::Gather { list, .. } => std::slice::from_ref(list),
                _ => &[],
            };
            slices.iter().for_each(|&slice| bound[slice.buffer.0].push(loaded.locate(slice)));
        }
        let mut buffers = Self {
            commands: stream.command_buffer()?,
            stream,
            context: context.clone(),
            reachable: pinned,
            staging: Allocation::new(context, STAGING_BYTES, Kind::Staging)?,
        };
        for id in program.buffers_at(Home::Gpu(gpu)) {
            let contents = program.buffer(id).contents;
            let mut chunks = vec![];
            for range in cut(program.buffer_bytes(id, loaded.capacity), chunk_bytes, std::mem::take(&mut bound[id.0])) {
                // A table is written for every step, which takes no submission where the host can reach it.
                let mapped = matches!(contents, Contents::Table { .. })
                    .then(|| Allocation::new(context, range.len(), Kind::Mapped));
                let allocation = mapped
                    .and_then(Result::ok)
                    .map_or_else(|| Allocation::new(context, range.len(), Kind::Local), Ok)?;
                if contents != Contents::Section {
                    buffers.run(Command::Zero(allocation.buffer))?;
                }
                chunks.push((range, Arc::new(allocation)));
            }
            buffers.reachable[id.0] = Some(Chunks(chunks));
        }
        Ok(buffers)
    }

    pub fn chunks(&self, id: BufferId) -> Option<&Chunks> {
        self.reachable[id.0].as_ref()
    }

    fn staged_pieces(&self, id: BufferId, range: Range<usize>) -> Result<Vec<Piece>> {
        let chunks = self.chunks(id).filter(|chunks| chunks.covers(&range));
        let chunks = chunks.ok_or_else(|| format!("bytes {range:?} of buffer {} are out of reach", id.0))?;
        Ok(chunks.pieces(range, STAGING_BYTES))
    }

    fn run(&self, command: Command) -> Result {
        let work = Work { commands: vec![command], accesses: vec![] };
        // SAFETY: the command's ranges lie in live buffers, and it has finished when this returns, as the one before had.
        unsafe {
            commands::record(&self.context, self.commands, [&work])?;
            self.stream.submit(self.commands, None)?;
        }
        self.stream.wait(self.stream.submitted())
    }

    fn staged(&mut self) -> &mut [u8] {
        // SAFETY: only `run` lets the device use it, and that waits.
        unsafe { self.staging.bytes() }.expect("staging memory is mapped")
    }

    pub fn write(&mut self, id: BufferId, offset: usize, bytes: &[u8]) -> Result {
        let pieces = self.staged_pieces(id, offset..offset + bytes.len())?;
        if let Some(Chunks(chunks)) = &mut self.reachable[id.0]
            && let [(_, only)] = &mut chunks[..]
            && let Some(only) = Arc::get_mut(only)
            // SAFETY: the device is idle.
            && let Some(mapped) = unsafe { only.bytes() }
        {
            mapped[offset..][..bytes.len()].copy_from_slice(bytes);
            return Ok(());
        }
        pieces.into_iter().try_for_each(|Piece { buffer, offset, start, len_bytes }| {
            self.staged()[..len_bytes].copy_from_slice(&bytes[start..][..len_bytes]);
            self.run(Command::Copy { from: (self.staging.buffer, 0), to: (buffer, offset), len_bytes })
        })
    }

    pub fn read(&mut self, id: BufferId, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(range.len());
        for Piece { buffer, offset, len_bytes, .. } in self.staged_pieces(id, range)? {
            self.run(Command::Copy { from: (buffer, offset), to: (self.staging.buffer, 0), len_bytes })?;
            bytes.extend_from_slice(&self.staged()[..len_bytes]);
        }
        Ok(bytes)
    }
}
