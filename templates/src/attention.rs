//! What attention does alike on every back end: which positions a row sees, and where they are kept.

use kernels_ir::table::PAGE_TOKENS;
use kernels_ir::{Bool, Builder, Extent, Float, Int, Pointer};

use crate::index::{BLOCK, PAGE_BLOCKS};
use crate::ops::{Attention, Sight};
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
    fn seen_position<'k>(&self, position: Int<'k>) -> Int<'k> {
        self.chosen.map_or(position, |most| ((position + 1) / BLOCK).min(most) * BLOCK + (position + 1) % BLOCK - 1)
    }

    /// A row of the step, as it reads the cache: its position is the last that it sees.
    pub(crate) fn reader<'k>(&self, k: &'k Builder, index: Int<'k>) -> StepRow<'k> {
        let (table, Sight { is_bounded, sees_ahead }) = (StepTable::new(k), self.sight);
        let mut row = table.row(index);
        if let Some(most) = self.chosen {
            let page_list = k.buffer("chosen", 4 * self.rows.capacity * (most + 1)).at(index * (most + 1));
            return StepRow { position: self.seen_position(row.position), page_list, ..row };
        }
        row.floor = self.window.map_or(row.floor, |window| (row.position + 1).max(window) - window);
        if is_bounded || sees_ahead {
            let [back, ahead] = table.spot(index).sight();
            row.floor = if is_bounded { row.floor.max(row.position - back) } else { row.floor };
            row.position = if sees_ahead { row.position + ahead } else { row.position };
        }
        row
    }

    /// The page and the slot of a position among a reader's chosen blocks. Past the last, they repeat its block.
    pub(crate) fn chosen_place<'k>(&self, reader: StepRow<'k>, position: Int<'k>) -> (Int<'k>, Int<'k>) {
        let block = reader.page_list.at(position.min(reader.position) / BLOCK).int();
        (block / PAGE_BLOCKS, block % PAGE_BLOCKS * BLOCK + position % BLOCK)
    }

    /// Whether a reader may be blind to the first positions.
    pub(crate) fn has_floor(&self) -> bool {
        self.window.is_some() || self.sight.is_bounded
    }

    pub(crate) fn sees<'k>(&self, reader: StepRow<'k>, position: Int<'k>) -> Bool<'k> {
        // An earlier position wraps around to a large distance.
        let floored = |at: Int<'k>| if self.has_floor() { at - reader.floor } else { at };
        floored(position).below(floored(reader.position) + 1)
    }

    /// Whether any of the readers from the first to the last is blind to any of so many positions from `start`.
    pub(crate) fn hides_some<'k>(&self, [first, last]: [StepRow<'k>; 2], start: Int<'k>, len: usize) -> Bool<'k> {
        let is_late = first.position.below(start + (len - 1));
        is_late.select_int(1, start.below(last.floor).select_int(1, 0)).equals(1)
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
