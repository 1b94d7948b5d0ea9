//! The buffers that live in host memory.

use std::ops::Range;
use std::sync::Arc;

use artifact::{Artifact, BufferId, ByteSize, Capacity, Contents, Home, Program, RowRun};
use kernels_ir::layout::padded;
use memmap2::MmapMut;
use system::MemoryLimit;

use crate::LoadError;

/// Where each host buffer lies. Routines and GPUs write through these addresses, so it lends out no slices but
/// through [`Self::bytes`].
pub(crate) struct HostMemory {
    regions: Vec<Option<Region>>,
    /// Owns the regions that are mapped from the file.
    artifact: Arc<Artifact>,
    is_encoder_checked: bool,
}

/// Parts, in order. Only weights have several, and gaps where they lie in frames or on disk.
struct Region(Vec<Part>);

/// A range of a buffer that lies in one piece.
pub(crate) struct Part {
    range: Range<usize>,
    start: *mut u8,
    /// Absent where the bytes are in the artifact's file.
    owner: Option<Box<dyn Send>>,
}

// SAFETY: a region points into memory that the struct keeps alive, and that no thread has a claim on.
unsafe impl Send for HostMemory {}
// SAFETY: shared references only give out addresses; whoever uses one answers for the order of accesses.
unsafe impl Sync for HostMemory {}

impl Part {
    /// # Safety
    /// From `start`, as many bytes as the range has are initialised and writable for as long as `owner` lasts.
    pub unsafe fn new(range: Range<usize>, start: *mut u8, owner: Box<dyn Send>) -> Self {
        Self { range, start, owner: Some(owner) }
    }
}

pub(crate) fn zeroed(len_bytes: usize) -> Result<MmapMut, LoadError> {
    let failure = |cause| LoadError::OutOfHostMemory { needed: ByteSize(len_bytes as u64), cause };
    system::anonymous(len_bytes.max(1).next_multiple_of(4096)).map_err(failure)
}

impl Region {
    fn anonymous(mut map: MmapMut, len_bytes: usize) -> Self {
        let start = map[..len_bytes].as_mut_ptr();
        Self(vec![Part { range: 0..len_bytes, start, owner: Some(Box::new(map)) }])
    }

    fn mapped(bytes: &[u8]) -> Self {
        Self(vec![Part { range: 0..bytes.len(), start: bytes.as_ptr().cast_mut(), owner: None }])
    }

    fn is_mapped(&self) -> bool {
        self.0.iter().any(|part| part.owner.is_none())
    }
}

impl HostMemory {
    /// Weights have no place yet; see [`crate::loaded::tiers::place`].
    pub fn new(artifact: &Arc<Artifact>, program: &Program, capacity: Capacity) -> Result<Self, LoadError> {
        let region = |(index, buffer): (usize, &artifact::Buffer)| match (buffer.home, buffer.contents) {
            (Home::Mapped, _) => {
                Ok(Some(Region::mapped(sized(artifact, buffer, artifact.section_again(&buffer.name)?)?)))
            }
            (Home::Gpu(_), _) | (_, Contents::Section) => Ok(None),
            _ => {
                let len_bytes = program.buffer_bytes(BufferId(index), capacity);
                Ok(Some(Region::anonymous(zeroed(len_bytes)?, len_bytes)))
            }
        };
        let regions = program.buffers.iter().enumerate().map(region).collect::<Result<_, LoadError>>()?;
        Ok(Self { regions, artifact: artifact.clone(), is_encoder_checked: false })
    }

    /// Comes before an encoder's weights are first read. A model that is shown no image never reads them.
    pub fn check_encoder(&mut self, program: &Program) -> Result<(), LoadError> {
        for id in program.buffers_at(Home::Mapped).filter(|_| !self.is_encoder_checked) {
            self.artifact.section(&program.buffer(id).name)?;
        }
        self.is_encoder_checked = true;
        Ok(())
    }

    fn region(&self, id: BufferId) -> &Region {
        self.regions[id.0].as_ref().expect("the checker keeps GPU buffers away from the host")
    }

    /// Checks some weights, and leaves them mapped from the file.
    pub fn map_section(&mut self, id: BufferId, buffer: &artifact::Buffer) -> Result<(), LoadError> {
        self.regions[id.0] = Some(Region::mapped(section_of(&self.artifact, buffer)?));
        Ok(())
    }

    /// Frees the copy of weights that could not be pinned after all.
    pub fn return_to_file(&mut self, id: BufferId, name: &str) -> Result<(), LoadError> {
        self.regions[id.0] = Some(Region::mapped(self.artifact.section_again(name)?));
        Ok(())
    }

    /// Lets a buffer lie in these parts, which hold its bytes already. No step's slice may span two.
    pub fn replace(&mut self, id: BufferId, parts: Vec<Part>) {
        self.regions[id.0] = Some(Region(parts));
    }

    /// Whether a buffer is part of the artifact's file, and so cannot be pinned.
    pub fn is_mapped(&self, id: BufferId) -> bool {
        self.region(id).is_mapped()
    }

    /// The names of the sections that stay in the file.
    pub fn mapped_sections(&self, program: &Program) -> Vec<String> {
        let is_mapped = |region: &Option<Region>| region.as_ref().is_some_and(Region::is_mapped);
        let buffers = program.buffers.iter().zip(&self.regions);
        let mapped = buffers.filter(|(_, region)| is_mapped(region)).map(|(buffer, _)| buffer);
        let lent = program.encoding.iter().filter_map(|encoding| encoding.loan).map(|loan| program.buffer(loan.buffer));
        mapped.chain(lent).map(|buffer| buffer.name.clone()).collect()
    }

    /// What a GPU's weights were loaded from.
    pub fn loaded_section(&self, buffer: &artifact::Buffer) -> Result<&[u8], String> {
        self.artifact.section_again(&buffer.name).map_err(|error| error.to_string())
    }

    /// # Panics
    /// If the range is not inside one part of the buffer.
    pub fn address(&self, id: BufferId, range: &Range<usize>) -> *mut u8 {
        let Region(parts) = self.region(id);
        let part = &parts[parts.partition_point(|part| part.range.start <= range.start) - 1];
        assert!(range.start <= range.end && range.end <= part.range.end, "a range leaves its buffer");
        part.start.wrapping_add(range.start - part.range.start)
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    pub unsafe fn bytes(&self, id: BufferId, range: Range<usize>) -> &[u8] {
        // SAFETY: `address` checked the bounds, all regions are initialised, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.address(id, &range), range.len()) }
    }

    /// Lends out each of some rows in turn, with its number in the step.
    ///
    /// # Safety
    /// They are of a checked step, and nothing else may be using them.
    pub unsafe fn each_row(
        &self,
        RowRun { slice, first, count, width }: RowRun,
        mut each: impl FnMut(usize, &mut [f32]),
    ) {
        let start = self.address(slice.buffer, &(slice.offset as usize..(slice.offset + slice.len_bytes) as usize));
        // SAFETY: the checker has shown that the rows lie in aligned scratch memory, and any four bytes are an `f32`.
        let all = unsafe { std::slice::from_raw_parts_mut(start.cast::<f32>(), count * padded(width)) };
        all.chunks_mut(padded(width)).zip(first..).for_each(|(floats, row)| each(row, floats));
    }

    /// # Safety
    /// Nothing else may be using these bytes.
    pub unsafe fn write(&self, id: BufferId, offset: usize, bytes: &[u8]) {
        assert!(!self.is_mapped(id), "weights are read-only");
        // SAFETY: `address` checks the bounds, the region is writable, and the caller rules out other users.
        unsafe {
            self.address(id, &(offset..offset + bytes.len())).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }
}

/// The checked bytes that a buffer starts with.
pub(crate) fn section_of<'a>(artifact: &'a Artifact, buffer: &artifact::Buffer) -> Result<&'a [u8], LoadError> {
    sized(artifact, buffer, artifact.section(&buffer.name)?)
}

fn sized<'a>(artifact: &Artifact, buffer: &artifact::Buffer, bytes: &'a [u8]) -> Result<&'a [u8], LoadError> {
    if bytes.len() as u64 != buffer.len_bytes {
        return Err(artifact.damaged(format!("its section {:?} has the wrong size", buffer.name)).into());
    }
    Ok(bytes)
}

/// What can be allocated without swapping.
pub(crate) fn available_bytes() -> Option<u64> {
    MemoryLimit::read().map(|limit| limit.available_bytes)
}
