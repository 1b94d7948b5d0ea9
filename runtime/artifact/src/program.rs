//! What the runtime executes: buffers, kernels, and schedules of steps over them.
//!
//! These types are stored with bincode, which is positional. Any change to them raises [`crate::CODE_VERSION`].

pub(crate) mod drafting;
pub(crate) mod encoding;
pub(crate) mod weights;

use kernels_ir::Kernel;
use kernels_ir::table;
use serde::{Deserialize, Serialize};

use self::drafting::{Drafting, Round};
use self::encoding::{Encoding, RowRun};
use self::weights::{Bank, LookUp, Want};
use crate::{CODE_WITH_BANKS, Capacity, Dialect};

const MAX_PROGRAM_BYTES: usize = 1 << 29;
/// CUDA hands out device memory in pieces of this size.
const GPU_GRANULE: u64 = 2 << 20;
/// What the driver takes for loaded kernels, graphs and streams, beyond its context. docs/targets.md has the measurements.
const GPU_DRIVER_BYTES: u64 = 48 << 20;
/// A GPU's page tables take 8 bytes of its memory for each 4 KiB of pinned host memory.
const PINNED_PER_TABLE_BYTE: u64 = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The longest sequence that the model supports.
    pub max_context: usize,
    /// What the plan left room for.
    pub capacity: Capacity,
    pub buffers: Vec<Buffer>,
    pub routines: Vec<Kernel>,
    pub gpus: Vec<GpuCode>,
    /// Runs once, after loading.
    pub setup: Vec<Step>,
    /// By rising number of rows. Those for decoding are followed by one for prefill, and perhaps one for its long chunks.
    /// These have no head. A model that embeds or ranks has none.
    pub schedules: Vec<Schedule>,
    /// Where a head leaves its results. A row of logits is these parts, one after another.
    pub logits: Vec<Logits>,
    pub probes: Vec<Probe>,
    /// In the order of their use. They are stored after the rest.
    #[serde(skip)]
    pub banks: Vec<Bank>,
    /// Stored after all else, if there is any.
    #[serde(skip)]
    pub drafting: Option<Drafting>,
    /// Comes from a section of its own; see [`Self::house`].
    #[serde(skip)]
    pub encoding: Option<Encoding>,
}

/// A host buffer with padded rows of this many logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logits {
    pub buffer: BufferId,
    pub width: usize,
    /// Another with padded rows of the largest of each whole block of logits, so that a sampler need not read them all.
    pub peaks: Option<BufferId>,
}

impl Logits {
    /// Logits in a block.
    pub const BLOCK: usize = 128;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuCode {
    /// The least compute capability that runs the kernels: 61 for sm_61. Under Vulkan it is 0.
    pub capability: u32,
    /// What the kernels take for granted, if they are SPIR-V and not PTX.
    pub dialect: Option<Dialect>,
    /// Whether the GPU's memory is the host's.
    pub shares_memory: bool,
    /// Under Vulkan, the SPIR-V that carries out an [`Action::Gather`].
    pub gather: Vec<u32>,
    pub kernels: Vec<GpuKernel>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuKernel {
    pub ir: Kernel,
    pub ptx: String,
    pub spirv: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BufferId(pub usize);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffer {
    pub name: String,
    pub home: Home,
    pub contents: Contents,
    /// For a cache, the size of a page. For recurrent state, the size of a slot. For a step table, what its spots add.
    pub len_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Home {
    Host,
    /// Host memory that GPUs can copy from and to.
    Pinned,
    Gpu(usize),
    /// A section that stays in the file, of which an [`Action::LookUp`] reads what it needs.
    Disk,
    /// A section of an encoder, which stays mapped from the file. It takes no RAM until it is read, and is never pinned.
    Mapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// Undefined at the start of each step.
    Scratch,
    /// Starts as the artifact's section with the buffer's name. On the host it is read-only.
    Section,
    /// Starts as zeros, and lasts from step to step.
    Lasting,
    /// The same, with a size that follows the number of pages.
    Cache,
    /// The same, with a size that follows the number of slots.
    State,
    /// The step table, which the engine writes: for one of a prefill's waves, or else for the whole step.
    Table { wave: Option<usize> },
}

/// Part of a buffer. In a cache or in recurrent state, both numbers are multiplied by the count of pages or slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    pub buffer: BufferId,
    pub offset: u64,
    pub len_bytes: u64,
}

/// Memory that tools may read between steps, such as counters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub name: String,
    pub slice: Slice,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub rows: usize,
    /// Takes the rows from tokens to the end of the last layer.
    pub body: Vec<Step>,
    /// Where each wave's steps start in the body. Waves take equal runs of the rows, one after another, so that one
    /// GPU can start on the next while another finishes the last. Those without rows are left out.
    pub waves: Vec<usize>,
    /// Takes the rows that want logits from there. It can also run alone once any body has finished, and its waits
    /// for the flags of its own body are then met.
    pub head: Vec<Step>,
}

/// Steps on one queue run in order, and queues run at the same time. The list itself is one valid order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub queue: Queue,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Queue {
    Host,
    Gpu(usize, Lane),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lane {
    /// Kernels, and the small copies between them.
    Compute,
    /// Weights that cross the link meanwhile.
    Link,
}

/// Signalled once in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flag(pub usize);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Runs a routine on the host, or one of a GPU's kernels.
    Run {
        kernel: usize,
        args: Vec<Slice>,
    },
    /// Between a GPU and pinned memory. With `per_row`, only the share of the rows that take part need be copied.
    Copy {
        from: Slice,
        to: Slice,
        per_row: bool,
    },
    /// Copies items from pinned memory to a GPU, by a list that a kernel wrote there.
    ///
    /// The list is `u32` words: a count, an unused word, then each item's index in `from` and in `to`.
    ///
    /// With `evicts`, other steps may read `to` meanwhile: the kernel that wrote the list has steered them away from
    /// the items that change. The gather then counts as writing `list`, so those who read that wait for it.
    Gather {
        list: Slice,
        from: Slice,
        to: Slice,
        item_bytes: u64,
        evicts: bool,
    },
    Signal(Flag),
    Wait(Flag),
    /// In the schedule for long chunks: the steps that follow take only this wave of the rows, or else all. A wave is as long
    /// as a short chunk. Of one that has no rows, only the signals and waits are carried out.
    Wave(Option<usize>),
    /// In prefill: whether the steps that follow serve only the logits. If no row wants those, they go as an empty wave does.
    ForLogits(bool),
    /// Has the host start to read those of a bank's items that it lacks.
    Want(Want),
    /// Has the host read rows of a table from the disk.
    LookUp(Box<LookUp>),
    /// Has the host write the rows that come from an image: its patches, or in prefill what stands in for its tokens.
    Give(RowRun),
    /// Has the host read an encoder's results.
    Take(RowRun),
}

impl Action {
    /// The slices that it names.
    pub fn slices(&self) -> Vec<Slice> {
        match *self {
            Self::Run { ref args, .. } => args.clone(),
            Self::Copy { from, to, .. } => vec![from, to],
            Self::Gather { list, from, to, .. } => vec![list, from, to],
            Self::Want(want) => vec![want.list],
            Self::Give(run) | Self::Take(run) => vec![run.slice],
            Self::LookUp(ref op) => op.accesses().map(|(slice, _)| slice).collect(),
            Self::Signal(_) | Self::Wait(_) | Self::Wave(_) | Self::ForLogits(_) => vec![],
        }
    }
}

/// How many of the `left` rows of a prompt a step should take, where chunks may be `short` or `long`.
///
/// A long chunk fetches all the cold weights, which a short one leaves partly to the CPU. So it pays only `above` some length.
pub fn chunk_rows(left: usize, [short, above, long]: [usize; 3]) -> usize {
    left.min(if left.min(long) > above { long } else { short })
}

impl Buffer {
    /// Whether its slots hold the keys and values of windows. Each has room for a whole step beyond its window.
    pub fn is_of_rings(&self) -> bool {
        self.contents == Contents::State && self.name.ends_with(".ring")
    }
}

impl Queue {
    pub fn gpu(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Gpu(gpu, _) => Some(gpu),
        }
    }
}

impl Slice {
    pub fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.offset < other.offset + other.len_bytes
            && other.offset < self.offset + self.len_bytes
    }

    /// The part of `len_bytes` at `offset` within this slice.
    pub fn part(self, offset: u64, len_bytes: u64) -> Self {
        Self { buffer: self.buffer, offset: self.offset + offset, len_bytes }
    }
}

impl Probe {
    /// The name of the one with pairs of `u64`: the cold bytes that were read, and those that no budget would read.
    pub const SKIPPING: &str = "skipping";
}

impl Program {
    pub fn to_bytes(&self) -> Vec<u8> {
        let config = bincode::config::standard();
        let drafting = self.drafting.iter().map(|drafting| bincode::serde::encode_to_vec(drafting, config));
        let parts: Result<Vec<_>, _> =
            [bincode::serde::encode_to_vec((self, &self.banks), config)].into_iter().chain(drafting).collect();
        parts.expect("a program holds only plain data").concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8], code_version: u32) -> Result<Self, bincode::error::DecodeError> {
        let config = bincode::config::standard().with_limit::<MAX_PROGRAM_BYTES>();
        let ((program, banks), end) = match code_version {
            CODE_WITH_BANKS.. => bincode::serde::decode_from_slice(bytes, config)?,
            _ => bincode::serde::decode_from_slice(bytes, config).map(|(program, end)| ((program, vec![]), end))?,
        };
        let drafting = (end < bytes.len()).then(|| bincode::serde::decode_from_slice(&bytes[end..], config));
        Ok(Self { drafting: drafting.transpose()?.map(|(drafting, _)| drafting), banks, ..program })
    }

    /// All that it may ever run.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        let schedules = self.schedules.iter().chain(self.drafting.iter().map(|drafting| &drafting.prefill));
        let rounds = self.drafting.iter().flat_map(|drafting| &drafting.rounds).flat_map(Round::steps);
        let others = rounds.chain(&self.setup).chain(self.encoding.iter().flat_map(|encoding| &encoding.steps));
        schedules.flat_map(|schedule| schedule.body.iter().chain(&schedule.head)).chain(others)
    }

    /// The schedules for decoding, and those for prefill.
    pub fn phases(&self) -> (&[Schedule], &[Schedule]) {
        self.schedules.split_at(self.schedules.partition_point(|schedule| schedule.rows <= table::MAX_WANTED))
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.logits.iter().map(|part| part.width).sum()
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The whole of a buffer.
    pub fn whole(&self, buffer: BufferId) -> Slice {
        Slice { buffer, offset: 0, len_bytes: self.buffer(buffer).len_bytes }
    }

    /// The bytes of its buffer that a slice covers.
    pub fn locate(&self, slice: Slice, capacity: Capacity) -> std::ops::Range<usize> {
        let (offset, len_bytes) = (slice.offset as usize, slice.len_bytes as usize);
        let count = match self.buffer(slice.buffer).contents {
            Contents::Cache => capacity.pages,
            Contents::State => capacity.slots,
            Contents::Table { .. } => {
                let rows = self.schedules.last().map_or(0, |schedule| schedule.rows);
                return 0..table::plain_bytes(rows, capacity.pages) + self.buffer(slice.buffer).len_bytes as usize;
            }
            Contents::Scratch | Contents::Section | Contents::Lasting => 1,
        };
        offset * count..(offset + len_bytes) * count
    }

    pub fn buffer_bytes(&self, id: BufferId, capacity: Capacity) -> usize {
        self.locate(self.whole(id), capacity).end
    }

    /// The buffers that live in one place.
    pub fn buffers_at(&self, home: Home) -> impl Iterator<Item = BufferId> + '_ {
        (0..self.buffers.len()).map(BufferId).filter(move |&id| self.buffer(id).home == home)
    }

    /// All that loading takes from a GPU, beyond the driver's context. Running takes no more.
    ///
    /// Where the host shares the GPU's memory, its buffers count too, but for those that stay mapped from the file.
    pub fn gpu_bytes(&self, gpu: usize, capacity: Capacity) -> u64 {
        let sizes = || self.buffers_at(Home::Gpu(gpu)).map(|id| self.buffer_bytes(id, capacity) as u64);
        // Allocations of up to half a granule share granules, which are then more than half full.
        let small: u64 = sizes().filter(|&size| size <= GPU_GRANULE / 2).map(|size| 2 * size.max(512)).sum();
        let large: u64 = sizes().filter(|&size| size > GPU_GRANULE / 2).map(|s| s.next_multiple_of(GPU_GRANULE)).sum();
        let pinned: u64 = self.buffers_at(Home::Pinned).map(|id| self.buffer_bytes(id, capacity) as u64).sum();
        let owned = self.buffers_at(Home::Host).filter(|&id| self.buffer(id).contents != Contents::Section);
        let host = pinned + owned.map(|id| self.buffer_bytes(id, capacity) as u64).sum::<u64>();
        let shared = if self.gpus[gpu].shares_memory { host } else { 0 };
        shared + large + small.next_multiple_of(GPU_GRANULE) + pinned / PINNED_PER_TABLE_BYTE + GPU_DRIVER_BYTES
    }

    /// With all the host's weights in RAM.
    pub fn host_bytes(&self, capacity: Capacity) -> u64 {
        let buffers = self.buffers_at(Home::Host).chain(self.buffers_at(Home::Pinned));
        buffers.map(|id| self.buffer_bytes(id, capacity) as u64).sum()
    }
}
