//! Lends an encoder the room of some of a GPU's weights, and puts those back.

use std::ops::Range;

use artifact::{BufferId, Encoding, Slice};
use kernels_ir::table::PAGE_TOKENS;

use super::{Engine, walk};
use crate::gpu::{Fill, Place};

/// What one step of an encoder borrows.
pub(super) struct Loan {
    buffer: BufferId,
    ranges: Vec<Range<usize>>,
    /// Among those, its pages, which must start as zeros.
    pages: Vec<Slice>,
    /// What may differ from the file.
    changing: Vec<Slice>,
}

impl Loan {
    /// For a step with these tables, unless the encoder has memory of its own.
    pub fn of(encoding: &Encoding, fill: Fill, tables: impl Iterator<Item = Slice>) -> Option<Self> {
        let (whole, Encoding { duty, steps, caches, .. }) = (encoding.loan?, encoding);
        let [all, used] = [duty.rows, fill.rows].map(|rows| rows.div_ceil(PAGE_TOKENS) as u64);
        let pages = caches.iter().map(|cache| cache.part(0, cache.len_bytes / all * used));
        let pages = Vec::from_iter(pages.filter(|&pages| whole.overlaps(pages)));
        // Steps name all of the pages, however few they use.
        let named = walk::due(steps, &[0], fill, duty.wave_rows, true).flat_map(|(step, _)| step.action.slices());
        let named = named.filter(|&slice| !caches.iter().any(|cache| cache.overlaps(slice)));
        let lent = named.chain(tables).chain(pages.iter().copied()).filter(|&slice| whole.overlaps(slice));
        let mut ranges = Vec::from_iter(lent.map(|slice| {
            slice.offset as usize
                ..(slice.offset + slice.len_bytes).next_multiple_of(artifact::ENCODER_ALIGNMENT) as usize
        }));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, range| {
            let touches = next.start <= range.end;
            range.end = if touches { range.end.max(next.end) } else { range.end };
            touches
        });
        Some(Self { buffer: whole.buffer, ranges, pages, changing: encoding.changing.clone() })
    }
}

impl Engine {
    /// The weights are put back even if `work` fails.
    pub(super) fn borrowing(
        &mut self,
        loan: Option<Loan>,
        work: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        let Some(Loan { buffer, ranges, pages, changing }) = loan else { return work(self) };
        let gpu = self.gpu_of(buffer).expect("only a GPU lends");
        let place = |range: Range<usize>| Place { gpu, buffer, range };
        let read = |&slice: &Slice| self.read(buffer, self.loaded.locate(slice));
        let saved: Vec<Vec<u8>> = changing.iter().map(read).collect::<Result<_, _>>()?;
        let cleared = pages.iter().try_for_each(|&pages| self.gpus.clear(place(self.loaded.locate(pages))));
        let outcome = cleared.and_then(|()| work(self));

        let Self { gpus, loaded, pool, .. } = self;
        let section = loaded.host.loaded_section(loaded.program.buffer(buffer))?;
        let restored = pool.enter(|crew| {
            ranges.into_iter().try_for_each(|range| gpus.write_many(place(range.clone()), &section[range], crew))
        });
        let mut changed = changing.iter().zip(saved);
        let restored = restored
            .and_then(|()| changed.try_for_each(|(slice, bytes)| self.write(buffer, slice.offset as usize, &bytes)));
        let finished = self.gpus.finish(false);
        self.mapped.check_reads().map_err(|error| error.to_string())?;
        outcome.and(restored).and(finished)
    }
}
