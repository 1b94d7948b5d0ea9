//! Looks up rows of the tables that stay on disk, through a small cache of rows.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use artifact::tiers::{span_bytes, table_memory};
use artifact::{ArtifactError, LookUp};
use kernels_ir::layout::{Row, TILE_ROWS, unpack_row};

use super::disk::{Disk, skew};
use super::memory::Memory;
use crate::LoadError;

pub(super) struct Table {
    /// Each place holds one of the rows whose number leaves that remainder.
    held: Vec<Option<usize>>,
    floats: Vec<f32>,
    landing: Memory,
    tile_bytes: u64,
}

impl Table {
    pub fn new(op: &LookUp) -> Result<Self, LoadError> {
        let [cache_bytes, landing_bytes] = table_memory(op.weights.len_bytes);
        let places = (cache_bytes as usize / (4 * op.cols)).clamp(1, op.rows);
        let tile_bytes = op.layout.tile_bytes(op.cols) as u64;
        let landing = Memory::new(landing_bytes.max(span_bytes(tile_bytes)))?;
        Ok(Self { held: vec![None; places], floats: vec![0.0; places * op.cols], landing, tile_bytes })
    }

    /// Writes each of these rows of the table to `out`, from the index that comes with it.
    pub fn look_up(
        &mut self,
        op: &LookUp,
        rows: &[(usize, usize)],
        out: &mut [f32],
        disk: &Disk,
    ) -> Result<(), ArtifactError> {
        let (cols, places) = (op.cols, self.held.len());
        let (mut absent, mut firsts, mut repeats) = (Vec::new(), HashMap::new(), Vec::new());
        for &(row, at) in rows {
            if self.held[row % places] == Some(row) {
                out[at..][..cols].copy_from_slice(&self.floats[row % places * cols..][..cols]);
                continue;
            }
            match firsts.entry(row) {
                Entry::Occupied(first) => repeats.push((*first.get(), at)),
                Entry::Vacant(first) => absent.push((row, *first.insert(at))),
            }
        }
        let (mut unpacked, span) = (Row::zeros(op.layout, cols), span_bytes(self.tile_bytes) as usize);
        let (blocks, depth) = (Vec::from_iter(0..unpacked.blocks()), self.landing.len_bytes / span);
        let tile =
            |index: usize| op.weights.part((absent[index].0 / TILE_ROWS) as u64 * self.tile_bytes, self.tile_bytes);
        // SAFETY: each place has room for a tile, and is used again only after its read has been waited for.
        let start = |index: usize| unsafe { disk.start(tile(index), self.landing.at(index % depth * span), false) };
        let mut reads: std::collections::VecDeque<_> = (0..depth.min(absent.len())).map(start).collect();
        for (index, &(row, at)) in absent.iter().enumerate() {
            if let Some(Err(error)) = reads.pop_front().map(|read| disk.wait(read)) {
                return Err(disk.wait_for_all(reads.into()).err().unwrap_or(error));
            }
            let landed = self.landing.at(index % depth * span + skew(tile(index)));
            // SAFETY: the read has ended, and has left the tile there.
            let bytes = unsafe { std::slice::from_raw_parts(landed, self.tile_bytes as usize) };
            unpack_row(bytes, row % TILE_ROWS, &blocks, &mut unpacked);
            unpacked.dequantise(&mut out[at..][..cols]);
            self.floats[row % places * cols..][..cols].copy_from_slice(&out[at..][..cols]);
            self.held[row % places] = Some(row);
            reads.extend((index + depth < absent.len()).then(|| start(index + depth)));
        }
        repeats.into_iter().for_each(|(first, at)| out.copy_within(first..first + cols, at));
        Ok(())
    }
}
