//! Checksums of the weights in small blocks, so that any part can be read alone and still be checked.
//!
//! The section [`CHECKSUMS`] has a CRC-32 for each block of each section whose name ends in `.weights`, in their order. It
//! comes after them, so even their last block can be read whole.

use std::fs::File;
use std::sync::Arc;

use crate::{Artifact, ArtifactError, Buffer, Section, holds_weights};

pub const CHECKSUMS: &str = "weights.checksums";
pub const BLOCK_BYTES: usize = system::DIRECT_BYTES;

fn blocks_in(len_bytes: u64) -> usize {
    len_bytes.div_ceil(BLOCK_BYTES as u64) as usize
}

/// Makes the section.
pub struct Summing {
    /// The bytes still to come of each section of weights, the last first.
    left: Vec<u64>,
    hasher: crc32fast::Hasher,
    block_bytes: usize,
    sums: Vec<u8>,
}

impl Summing {
    /// For sections of weights of these sizes. Also gives the size of its own.
    pub fn new(sizes: impl DoubleEndedIterator<Item = u64>) -> (Self, u64) {
        let left: Vec<u64> = sizes.filter(|&len_bytes| len_bytes > 0).rev().collect();
        let len_bytes = 4 * left.iter().copied().map(blocks_in).sum::<usize>();
        (Self { left, hasher: crc32fast::Hasher::new(), block_bytes: 0, sums: Vec::new() }, len_bytes as u64)
    }

    /// Takes the next bytes of those sections.
    pub fn add(&mut self, mut bytes: &[u8]) {
        while let (Some(left), false) = (self.left.last_mut(), bytes.is_empty()) {
            let (taken, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.block_bytes).min(*left as usize));
            self.hasher.update(taken);
            (bytes, *left, self.block_bytes) = (rest, *left - taken.len() as u64, self.block_bytes + taken.len());
            if *left == 0 || self.block_bytes == BLOCK_BYTES {
                self.sums.extend(std::mem::take(&mut self.hasher).finalize().to_le_bytes());
                self.block_bytes = 0;
                self.left.pop_if(|left| *left == 0);
            }
        }
    }

    pub fn finish(self) -> Vec<u8> {
        self.sums
    }
}

/// An artifact's checksums, in memory.
pub struct Checksums {
    artifact: Arc<Artifact>,
    sums: Vec<u8>,
    /// For each of the manifest's sections, the index of its first sum.
    firsts: Vec<usize>,
}

/// Reads and checks blocks, on one thread, and leaves none of them in the system's cache.
pub struct BlockReader {
    checksums: Arc<Checksums>,
    direct: Option<File>,
}

impl Checksums {
    /// Whether the artifact has any. Those before format 4 do not.
    pub fn are_in(artifact: &Artifact) -> bool {
        artifact.manifest().sections.iter().any(|section| section.name == CHECKSUMS)
    }

    pub fn read(artifact: &Arc<Artifact>) -> Result<Arc<Self>, ArtifactError> {
        let (mut firsts, mut count) = (Vec::new(), 0);
        for Section { name, len_bytes, .. } in &artifact.manifest().sections {
            firsts.push(count);
            count += if holds_weights(name) { blocks_in(*len_bytes) } else { 0 };
        }
        if artifact.section_again(CHECKSUMS)?.len() != 4 * count {
            return Err(artifact.damaged("its checksums do not match its weights"));
        }
        let mut sums = vec![0; 4 * count];
        artifact.read_section(CHECKSUMS, &mut sums)?;
        Ok(Arc::new(Self { artifact: artifact.clone(), sums, firsts }))
    }

    /// The number by which a reader knows a buffer's section.
    pub fn section_of(&self, buffer: &Buffer) -> Result<usize, ArtifactError> {
        let is_it = |section: &Section| section.name == buffer.name && section.len_bytes == buffer.len_bytes;
        let index = self.artifact.manifest().sections.iter().position(is_it).filter(|_| holds_weights(&buffer.name));
        index.ok_or_else(|| self.artifact.damaged(format!("its section {:?} has the wrong size", buffer.name)))
    }

    pub fn reader(self: &Arc<Self>) -> BlockReader {
        BlockReader { checksums: self.clone(), direct: system::open_direct(self.artifact.file()).ok() }
    }
}

impl BlockReader {
    /// Fills `out`, which is whole blocks and aligned as they are, from a section's block on.
    pub fn read(&self, section: usize, first: usize, out: &mut [u8]) -> Result<(), ArtifactError> {
        let Checksums { artifact, sums, firsts } = &*self.checksums;
        let listed @ Section { name, len_bytes, .. } = &artifact.manifest().sections[section];
        let start = artifact.start_of(listed) + (first * BLOCK_BYTES) as u64;
        let read = system::read_exact_at(self.direct.as_ref().unwrap_or(artifact.file()), out, start);
        if self.direct.is_none() {
            system::forget_pages(artifact.file(), start..start + out.len() as u64);
        }
        read.map_err(|cause| artifact.unreadable(cause))?;
        let (sums, len_bytes) = (&sums.as_chunks::<4>().0[firsts[section]..], *len_bytes as usize);
        for (index, block) in (first..).zip(out.chunks(BLOCK_BYTES)) {
            let at = index * BLOCK_BYTES;
            if crc32fast::hash(&block[..BLOCK_BYTES.min(len_bytes - at)]).to_le_bytes() != sums[index] {
                return Err(
                    artifact.damaged(format!("the block at byte {at} of its section {name:?} fails its checksum"))
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_section_starts_a_block_however_the_bytes_arrive() {
        let sizes = [BLOCK_BYTES + 5, 0, 2 * BLOCK_BYTES, 1];
        let sections = sizes.map(|size| Vec::from_iter((0..size).map(|index| (index * size / 3) as u8)));
        let blocks = sections.iter().flat_map(|section| section.chunks(BLOCK_BYTES));
        let expected: Vec<u8> = blocks.flat_map(|block| crc32fast::hash(block).to_le_bytes()).collect();
        for step in [1, 1000, BLOCK_BYTES, 5 * BLOCK_BYTES] {
            let (mut summing, len_bytes) = Summing::new(sizes.iter().map(|&size| size as u64));
            sections.concat().chunks(step).for_each(|bytes| summing.add(bytes));
            assert_eq!((summing.finish(), len_bytes), (expected.clone(), 20));
        }
    }
}
