//! Carries weights that are not pinned to a GPU, through a ring of pinned memory that all the host's threads fill.
//!
//! The driver would do the same with one thread, and make the host wait for the link.

use std::sync::Arc;

use memmap2::MmapMut;

use super::driver::{Context, Event, Pin, Result, Stream};
use crate::cpu::{Crew, Move};
use crate::loaded::tiers::Source;

const SEGMENTS: usize = 16;
const OWN_BYTES: usize = 32 << 20;

pub(super) struct Passage {
    start: *mut u8,
    segment_bytes: usize,
    /// For each segment: whether the link has read it.
    are_read: Vec<Event>,
    next: usize,
    /// The pin is dropped before the memory.
    _own: Option<(Pin, MmapMut)>,
}

// SAFETY: the memory is this passage's alone, on whatever thread.
unsafe impl Send for Passage {}

impl Passage {
    /// # Safety
    /// The memory is pinned, nothing else uses it, and it outlasts every call of [`Self::send`] and its copies.
    pub unsafe fn new(context: &Arc<Context>, start: *mut u8, len_bytes: usize) -> Result<Option<Self>> {
        let are_read = (0..SEGMENTS).map(|_| Event::new(context)).collect::<Result<_>>()?;
        let segment_bytes = len_bytes / SEGMENTS / 128 * 128;
        Ok((segment_bytes > 0).then_some(Self { start, segment_bytes, are_read, next: 0, _own: None }))
    }

    /// There is none if the system will pin no more.
    pub fn with_own_memory(context: &Arc<Context>) -> Result<Option<Self>> {
        let mut memory = MmapMut::map_anon(OWN_BYTES).map_err(|error| error.to_string())?;
        let start = memory.as_mut_ptr();
        // SAFETY: the mapping is anonymous, and is dropped after the pin.
        let Ok(pin) = (unsafe { Pin::new(context, start, OWN_BYTES) }) else { return Ok(None) };
        // SAFETY: the memory is pinned, and the passage keeps it. Every step ends by waiting for its copies.
        let passage = unsafe { Self::new(context, start, OWN_BYTES) }?;
        Ok(passage.map(|passage| Self { _own: Some((pin, memory)), ..passage }))
    }

    /// Queues copies of so many bytes each, and has read all their sources when it returns.
    ///
    /// # Safety
    /// Both ends of each are valid, and nothing else uses the GPU's until the stream has done the copy.
    pub unsafe fn send(
        &mut self,
        stream: &Stream,
        copies: &[(u64, Source)],
        len_bytes: usize,
        crew: &Crew<'_>,
    ) -> Result {
        let segment_bytes = self.segment_bytes;
        let cut = |&(to, Source { start, .. }): &(u64, Source)| {
            let part = move |at: usize| (to + at as u64, start.wrapping_add(at), segment_bytes.min(len_bytes - at));
            (0..len_bytes).step_by(segment_bytes).map(part)
        };
        let mut parts = copies.iter().flat_map(cut).peekable();
        while parts.peek().is_some() {
            let (segment, is_read) = (self.start.wrapping_add(self.next * segment_bytes), &self.are_read[self.next]);
            let (mut moves, mut targets, mut filled): (Vec<Move>, _, _) = (Vec::new(), Vec::new(), 0);
            while let Some((to, from, len_bytes)) = parts.next_if(|part| filled + part.2 <= segment_bytes) {
                moves.push((segment.wrapping_add(filled), from, len_bytes));
                targets.push(to);
                filled += len_bytes;
            }
            stream.flush().and_then(|()| is_read.wait())?;
            // SAFETY: the link is done with the segment, the parts fit in it, and the caller vouches for their ends.
            unsafe {
                crew.copy(&moves);
                targets
                    .iter()
                    .zip(&moves)
                    .try_for_each(|(&to, &(from, _, len_bytes))| stream.upload(to, from, len_bytes))?;
            }
            stream.signal(is_read)?;
            self.next = (self.next + 1) % SEGMENTS;
        }
        stream.flush()
    }
}
