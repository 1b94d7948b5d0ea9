//! What attention does alike on every back end: which positions a row sees, and where they are kept.

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Bool, Builder, Extent, Float, Int, Pointer};

use crate::index::{BLOCK, PAGE_BLOCKS};
use crate::ops::Attention;
use crate::step::{StepRow, StepTable};

impl Attention {
    /// The pages, which are of this size.
    pub(crate) fn pages<'k>(&self, k: &'k Builder, page_bytes: usize) -> Pointer<'k> {
        match self.ring_pages {
            Some(pages) => k.param("ring", Extent::PerSlot((pages * page_bytes) as u64)),
            None => k.param("cache", Extent::PerPage(page_bytes as u64)),
        }
    }

    /// The one among them that holds a position of a row's sequence, up to the row's own.
    pub(crate) fn page_of<'k>(&self, row: StepRow<'k>, position: Int<'k>) -> Int<'k> {
        match self.ring_pages {
            Some(pages) => row.sequence * pages + position / PAGE_TOKENS % pages,
            None => row.page_of(position),
        }
    }

    /// Chosen blocks count as if they were the whole context. This is a row's position in that.
    pub(crate) fn seen_position<'k>(&self, position: Int<'k>) -> Int<'k> {
        self.chosen.map_or(position, |most| ((position + 1) / BLOCK).min(most) * BLOCK + (position + 1) % BLOCK - 1)
    }

    /// A row of the step, as it reads the cache.
    pub(crate) fn reader<'k>(&self, k: &'k Builder, index: Int<'k>) -> StepRow<'k> {
        let row = StepTable::new(k).row(index);
        let Some(most) = self.chosen else { return row };
        let page_list = k.buffer("chosen", 4 * self.rows.capacity * (most + 1)).at(index * (most + 1));
        StepRow { position: self.seen_position(row.position), page_list, ..row }
    }

    /// The page and the slot of a position among a reader's chosen blocks. Past the last, they repeat its block.
    pub(crate) fn chosen_place<'k>(&self, reader: StepRow<'k>, position: Int<'k>) -> (Int<'k>, Int<'k>) {
        let block = reader.page_list.at(position.min(reader.position) / BLOCK).int();
        (block / PAGE_BLOCKS, block % PAGE_BLOCKS * BLOCK + position % BLOCK)
    }

    /// The first position that a row at `own` sees.
    pub(crate) fn first_seen<'k>(&self, k: &'k Builder, own: Int<'k>) -> Int<'k> {
        self.window.map_or(k.int(0), |window| (own + 1).max(window) - window)
    }

    /// Where that position's page starts.
    pub(crate) fn first_read<'k>(&self, k: &'k Builder, own: Int<'k>) -> Int<'k> {
        self.first_seen(k, own) / PAGE_TOKENS * PAGE_TOKENS
    }

    pub(crate) fn sees<'k>(&self, own: Int<'k>, position: Int<'k>) -> Bool<'k> {
        // A later position wraps around to a large distance.
        self.window.map_or_else(|| position.below(own + 1), |window| (own - position).below(window))
    }

    /// Whether any of the rows from the first to the last is blind to any of so many positions from `start`.
    pub(crate) fn hides_some<'k>(
        &self,
        k: &'k Builder,
        [first, last]: [StepRow<'k>; 2],
        start: Int<'k>,
        len: usize,
    ) -> Bool<'k> {
        let is_late = first.position.below(start + (len - 1));
        is_late.select_int(1, start.below(self.first_seen(k, last.position)).select_int(1, 0)).equals(1)
    }

    /// What multiplies a row's queries.
    pub(crate) fn query_factor<'k>(&self, k: &'k Builder, position: Int<'k>) -> Float<'k> {
        let Some((slope, interval)) = self.ramp else { return k.float(self.scale) };
        (position / interval + 1).to_float().log().mul_add(slope * self.scale, self.scale)
    }

    pub(crate) fn sink<'k>(&self, k: &'k Builder, head: Int<'k>) -> Option<Float<'k>> {
        self.sinks.then(|| k.buffer("sinks", 4 * self.heads).at(head).float())
    }
}
