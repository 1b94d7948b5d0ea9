//! The GPUs that run a program's kernels: real ones, or the interpreter.

mod card;
mod cuda;
mod gauges;
mod placement;
mod sim;
mod vulkan;

use std::ops::Range;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use artifact::{Artifact, BufferId, ByteSize, Slice, Step};
pub use card::Card;
pub(crate) use cuda::try_pinning;
pub use cuda::{cards, try_hand_off};
pub(crate) use gauges::Gauges;
pub(crate) use placement::choose;
pub use vulkan::vulkan_cards;

use crate::cpu::Crew;
use crate::host::section_of;
use crate::loaded::Loaded;
use crate::{HandOff, LoadError, Settings};

/// How many of a schedule's rows take part.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fill {
    pub rows: usize,
    pub capacity: usize,
}

impl Fill {
    pub const ALL: Self = Self { rows: 1, capacity: 1 };

    /// The bytes that a copy must move.
    pub fn bytes(self, len_bytes: u64, per_row: bool) -> usize {
        if per_row { len_bytes as usize * self.rows / self.capacity } else { len_bytes as usize }
    }
}

/// Some bytes in a GPU's memory.
pub(crate) struct Place {
    pub gpu: usize,
    pub buffer: BufferId,
    pub range: Range<usize>,
}

/// Reads the GPUs' memory on any thread, while steps run. It keeps that memory allocated.
pub(crate) trait Tap: Send {
    fn append(&mut self, place: &Place, bytes: &mut Vec<u8>) -> Result<(), String>;
}

/// All the GPUs of a program. Steps must come from its checked schedules, in their order.
pub(crate) trait Gpus: Send {
    /// Takes effect before any step that is submitted or replayed later.
    fn write(&mut self, gpu: usize, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<(), String>;

    /// [`Self::write`] for very many bytes, with which the crew may help.
    fn write_many(&mut self, Place { gpu, buffer, range }: Place, bytes: &[u8], _: &Crew<'_>) -> Result<(), String> {
        self.write(gpu, buffer, range.start, bytes)
    }

    /// [`Self::write`] for zeros.
    fn clear(&mut self, Place { gpu, buffer, range }: Place) -> Result<(), String> {
        self.write(gpu, buffer, range.start, &vec![0; range.len()])
    }

    fn read(&mut self, gpu: usize, buffer: BufferId, range: Range<usize>) -> Result<Vec<u8>, String>;

    /// A tap that sees all that has been written so far, if the back end has one.
    fn tap(&mut self) -> Result<Option<Arc<Mutex<dyn Tap>>>, String> {
        Ok(None)
    }

    /// Whether a GPU can read these weights, which lie in place, by itself.
    fn reaches(&self, loaded: &Loaded, gpu: usize, weights: Slice) -> bool;

    /// Whether [`Self::replay`] can stand in for the GPUs' steps of a schedule.
    fn is_recorded(&self, schedule: usize) -> bool;

    /// Starts the GPUs' steps of a schedule, at the host's first wait. Its signals and waits must still be submitted.
    fn replay(&mut self, loaded: &Loaded, schedule: usize, crew: &Crew<'_>) -> Result<(), String>;

    /// Queues a GPU's step, or carries out a signal or a wait of the host.
    fn submit(&mut self, loaded: &Loaded, step: &Step, fill: Fill, crew: &Crew<'_>) -> Result<(), String>;

    /// Waits until the GPUs are idle. With `abandon`, what has not been started is dropped.
    fn finish(&mut self, abandon: bool) -> Result<(), String>;
}

/// A setting's value: the one given, or else its variable's.
fn setting<T: FromStr<Err = String>>(given: Option<T>, variable: &str) -> Result<Option<T>, LoadError> {
    let Some(text) = std::env::var_os(variable).filter(|text| given.is_none() && !text.is_empty()) else {
        return Ok(given);
    };
    text.to_string_lossy().parse().map(Some).map_err(|why| LoadError::Setting(format!("{variable}: {why}")))
}

/// The most weights that may be pinned, if that is set.
pub(crate) fn pin_limit(settings: &Settings) -> Result<Option<u64>, LoadError> {
    Ok(setting(settings.pin_limit.map(ByteSize), "POWERINFER_PIN_LIMIT")?.map(|limit| limit.0))
}

/// Without `cards`, the interpreter runs whatever GPUs the program has.
pub(crate) fn load(
    artifact: &Arc<Artifact>,
    loaded: &mut Loaded,
    cards: Option<Vec<Card>>,
    settings: &Settings,
) -> Result<Box<dyn Gpus>, LoadError> {
    let hand_off = setting(settings.hand_off, "POWERINFER_HANDOFF")?.unwrap_or(HandOff::Flags);
    let pinning = setting(settings.pinning, "POWERINFER_PINNING")?;
    Ok(match cards {
        Some(cards) if cards[0].dialect.is_some() => Box::new(vulkan::Vulkan::load(artifact, loaded, &cards, pinning)?),
        Some(cards) => Box::new(cuda::Cuda::load(artifact, loaded, &cards, hand_off)?),
        None => Box::new(sim::Simulator::load(artifact, loaded)?),
    })
}

/// Gives a GPU's weights to `write`, with the offset of each piece, and lets go of the file's pages.
fn upload_section(
    artifact: &Artifact,
    buffer: &artifact::Buffer,
    is_frugal: bool,
    mut write: impl FnMut(usize, &[u8]) -> Result<(), String>,
) -> Result<(), LoadError> {
    // Neither shared memory nor a stated limit has room for the weights twice, even while they are checked.
    if is_frugal {
        return artifact.stream_section(buffer, |offset, bytes| write(offset, bytes).map_err(LoadError::Device));
    }
    let bytes = section_of(artifact, buffer)?;
    write(0, bytes).map_err(LoadError::Device)?;
    artifact.release(bytes);
    Ok(())
}

/// Reads the list of an [`artifact::Action::Gather`], and gives the items of `from` that it asks for, and where each goes.
fn gathered(
    list: Range<usize>,
    from: Slice,
    to: Slice,
    item_bytes: u64,
    mut read: impl FnMut(Range<usize>) -> Result<Vec<u8>, String>,
) -> Result<(Vec<usize>, Vec<Slice>), String> {
    let word = |bytes: &[u8], index: usize| u64::from(u32::from_le_bytes(bytes.as_chunks().0[index]));
    let end = list.start + 8 + 8 * word(&read(list.start..list.start + 4)?, 0) as usize;
    let within = |slice: Slice, index: u64| (index < slice.len_bytes / item_bytes).then_some(index);
    let pairs = read(list.start + 8..end.min(list.end))?;
    let copies = pairs.chunks_exact(8).map(|pair| {
        Some((within(from, word(pair, 0))? as usize, to.part(within(to, word(pair, 1))? * item_bytes, item_bytes)))
    });
    copies.collect::<Option<_>>().filter(|_| end <= list.end).ok_or_else(|| "a gather leaves its buffers".to_owned())
}
