//! Memory for weights, and its pinning piece by piece.

use std::sync::Arc;

use artifact::ByteSize;
use memmap2::MmapMut;

use crate::LoadError;
use crate::host::zeroed;

/// A back end that can let its GPUs read host memory in place.
pub(crate) trait Pinner {
    /// # Safety
    /// The memory must be anonymous and writable, and outlive the pin.
    unsafe fn pin(&mut self, start: *mut u8, len_bytes: usize) -> Result<Pin, String>;

    /// Offers pinned memory to pass the weights through that are not pinned themselves. It lasts as long as any step.
    fn take_passage(&mut self, _start: *mut u8, _len_bytes: usize) -> Result<(), String> {
        Ok(())
    }
}

pub(crate) struct Pin {
    /// Where each GPU finds the memory.
    pub addresses: Arc<[u64]>,
    pub _hold: Box<dyn Send>,
}

/// Zeros that are aligned as a block of the file.
pub(super) struct Memory {
    /// Dropped before the map.
    pub pin: Option<Pin>,
    start: *mut u8,
    pub len_bytes: usize,
    _map: MmapMut,
}

// SAFETY: the address is that of the map, which it owns.
unsafe impl Send for Memory {}

impl Memory {
    pub fn new(len_bytes: u64) -> Result<Self, LoadError> {
        let mut map = zeroed(len_bytes as usize)?;
        Ok(Self { pin: None, start: map.as_mut_ptr(), len_bytes: len_bytes as usize, _map: map })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }
}

/// Pins what it is given, until the limit is reached or the system refuses.
pub(super) struct Quota<'a> {
    pub pinner: &'a mut dyn Pinner,
    pub left_bytes: u64,
    pub refusal: Option<String>,
    /// Those that it was given and did not pin.
    pub unpinned_bytes: u64,
}

impl Quota<'_> {
    /// After a refusal, it asks for no more.
    pub fn pin(&mut self, memory: &mut Memory) -> bool {
        if memory.pin.is_none() && self.refusal.is_none() {
            self.refusal = self.ask(memory).err();
        }
        self.unpinned_bytes += if memory.pin.is_some() { 0 } else { memory.len_bytes as u64 };
        memory.pin.is_some()
    }

    /// For memory that can be done without. A refusal changes nothing.
    pub fn offer(&mut self, memory: &mut Memory) -> bool {
        self.ask(memory).is_ok() && memory.pin.is_some()
    }

    fn ask(&mut self, memory: &mut Memory) -> Result<(), String> {
        if let Some(left_bytes) = self.left_bytes.checked_sub(memory.len_bytes as u64) {
            // SAFETY: the memory is anonymous, and drops its pin first.
            (memory.pin, self.left_bytes) =
                (Some(unsafe { self.pinner.pin(memory.start, memory.len_bytes) }?), left_bytes);
        }
        Ok(())
    }

    pub fn report(&self) {
        let unpinned = ByteSize(self.unpinned_bytes);
        let outcome = "The CPU computes those while decoding, and prompts are read more slowly";
        match &self.refusal {
            Some(why) => tracing::warn!("the system would not pin {unpinned} of the weights: {why}. {outcome}"),
            None if unpinned.0 > 0 => {
                tracing::info!("{unpinned} of the weights are past the limit on pinning. {outcome}")
            }
            None => {}
        }
    }
}
