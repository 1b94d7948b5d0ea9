//! Divides a program's host weights between RAM and the disk. The planner and the engine both go by this.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Action, BLOCK_BYTES, Bank, BufferId, Capacity, Home, Program, Queue, Slice};

/// What a process takes beyond a program's buffers: its code, the vocabulary, the schedules and the threads.
const PROCESS_BYTES: u64 = 128 << 20;
/// What a GPU's driver adds to that.
const DRIVER_BYTES: u64 = 448 << 20;
/// The conversations that are kept for reuse get this part of the RAM.
const REUSE_DIVISOR: u64 = 24;
/// Where some weights are not pinned, this part of the RAM, up to so much, carries them to the GPUs.
const PASSAGE_DIVISOR: u64 = 16;
const MOST_PASSAGE_BYTES: u64 = 192 << 20;
/// The places that pieces are read into. A step needs a few at once, and the rest are for those that come next.
pub const SLOTS: usize = 8;

/// Weights that are always read whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub slice: Slice,
    pub link: Crossing,
    pub is_on_disk: bool,
}

/// When weights cross a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Crossing {
    Never,
    Seldom,
    InDecoding,
}

/// The banks whose items have one size, and so can take turns in the same *frames* of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Class {
    pub banks: Vec<usize>,
    pub frame_bytes: u64,
    /// At least as many as any of the banks has items.
    pub frames: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Division {
    /// By buffer and offset.
    pub pieces: Vec<Piece>,
    pub slot_bytes: u64,
    pub classes: Vec<Class>,
    pub passage_bytes: u64,
}

/// What is left of the RAM for conversations that are kept.
pub fn reuse_bytes(ram_bytes: u64) -> u64 {
    ram_bytes / REUSE_DIVISOR
}

/// For a table of this size that stays on disk: its cache of rows, and the room for the tiles that are read at once.
pub fn table_memory(len_bytes: u64) -> [u64; 2] {
    [32 << 20, 8 << 20].map(|most: u64| most.min(len_bytes / 4))
}

/// What is left for a program's buffers.
pub fn room_for_buffers(ram_bytes: u64, has_gpus: bool) -> u64 {
    ram_bytes.saturating_sub(PROCESS_BYTES + reuse_bytes(ram_bytes) + if has_gpus { DRIVER_BYTES } else { 0 })
}

/// The most memory that holds so many bytes in whole blocks, wherever they start.
pub fn span_bytes(len_bytes: u64) -> u64 {
    len_bytes.next_multiple_of(BLOCK_BYTES as u64) + BLOCK_BYTES as u64
}

impl Program {
    /// Those in RAM, if it is enough.
    pub fn host_weight_bytes(&self) -> u64 {
        let ids = (0..self.buffers.len()).map(BufferId).filter(|&id| self.is_host_weights(id));
        ids.map(|id| self.buffer(id).len_bytes).sum()
    }

    /// An encoder's weights, but for those that stay on a GPU.
    pub fn mapped_bytes(&self) -> u64 {
        self.buffers_at(Home::Mapped).map(|id| self.buffer(id).len_bytes).sum()
    }

    pub fn table_bytes(&self) -> u64 {
        self.buffers_at(Home::Disk).map(|id| self.buffer(id).len_bytes).sum()
    }

    /// All else that it keeps in RAM.
    fn other_host_bytes(&self, capacity: Capacity) -> u64 {
        let tables = self.schedules.iter().take(1).flat_map(|first| &first.body).flat_map(|step| match &step.action {
            Action::LookUp(op) => table_memory(op.weights.len_bytes),
            _ => [0; 2],
        });
        let checksums = (self.host_weight_bytes() + self.table_bytes()) / BLOCK_BYTES as u64 * 4;
        self.host_bytes(capacity) - self.host_weight_bytes() + checksums + tables.sum::<u64>()
    }

    /// What a process with so much RAM has left for its weights.
    pub fn room_for_weights(&self, capacity: Capacity, ram_bytes: u64) -> u64 {
        room_for_buffers(ram_bytes, !self.gpus.is_empty()).saturating_sub(self.other_host_bytes(capacity))
    }

    /// The RAM that leaves so much room.
    pub fn ram_for_weights(&self, capacity: Capacity, room_bytes: u64) -> u64 {
        let fixed = PROCESS_BYTES + if self.gpus.is_empty() { 0 } else { DRIVER_BYTES };
        ((room_bytes + self.other_host_bytes(capacity) + fixed) * REUSE_DIVISOR).div_ceil(REUSE_DIVISOR - 1)
    }

    /// The least room with which it runs: in pieces, or whole if that takes less.
    pub fn least_room(&self) -> u64 {
        self.divide(0).err().unwrap_or(0).min(self.host_weight_bytes())
    }

    /// Fails with the least room that would do.
    pub fn divide(&self, room_bytes: u64) -> Result<Division, u64> {
        let (mut pieces, mut classes) = (self.pieces(), self.classes());
        let has_link =
            pieces.iter().any(|piece| piece.link > Crossing::Never) || self.banks.iter().any(|b| b.reach.is_some());
        let passage_bytes = if has_link { MOST_PASSAGE_BYTES.min(room_bytes / PASSAGE_DIVISOR) } else { 0 };
        let items = |class: &Class| class.banks.iter().map(|&bank| self.banks[bank].count()).sum::<usize>();
        let fewest: u64 = classes.iter().map(|class| class.frames as u64 * class.frame_bytes).sum();
        let dense: u64 = pieces.iter().map(|piece| span_bytes(piece.slice.len_bytes)).sum();
        let lacking = (dense + fewest).saturating_sub(room_bytes - passage_bytes);
        if lacking > 0 {
            let slot_bytes = leave_on_disk(&mut pieces, lacking).map_err(|most_saved| {
                let least = dense + fewest - most_saved;
                least + if has_link { MOST_PASSAGE_BYTES.min(least.div_ceil(PASSAGE_DIVISOR - 1)) } else { 0 }
            })?;
            return Ok(Division { pieces, slot_bytes, classes, passage_bytes });
        }
        let rest: u64 = classes.iter().map(|class| (items(class) - class.frames) as u64 * class.frame_bytes).sum();
        let share = ((room_bytes - passage_bytes - dense - fewest) as f64 / rest.max(1) as f64).min(1.0);
        classes.iter_mut().for_each(|class| class.frames += (share * (items(class) - class.frames) as f64) as usize);
        Ok(Division { pieces, slot_bytes: 0, classes, passage_bytes })
    }

    /// With the fewest frames.
    fn classes(&self) -> Vec<Class> {
        let mut classes: BTreeMap<u64, Class> = BTreeMap::new();
        for (index, bank @ &Bank { item_bytes, .. }) in self.banks.iter().enumerate() {
            let frame_bytes = span_bytes(item_bytes);
            let class = classes.entry(frame_bytes).or_insert(Class { banks: vec![], frame_bytes, frames: 0 });
            class.banks.push(index);
            class.frames = class.frames.max(bank.count());
        }
        classes.into_values().collect()
    }

    fn pieces(&self) -> Vec<Piece> {
        let seldom = self.steps().map(|step| (step, Crossing::Seldom));
        let decoding = self.phases().0.iter().flat_map(|schedule| schedule.body.iter().chain(&schedule.head));
        let mut uses = BTreeSet::new();
        for (step, link) in seldom.chain(decoding.map(|step| (step, Crossing::InDecoding))) {
            let link = if step.queue == Queue::Host { Crossing::Never } else { link };
            let slices = step.action.slices().into_iter().filter(|slice| self.is_host_weights(slice.buffer));
            let dense = slices.filter(|&slice| self.bank_of(slice).is_none());
            uses.extend(dense.map(|slice| (slice.buffer.0, slice.offset, slice.len_bytes, link)));
        }
        let piece = |(buffer, offset, len_bytes, link)| Piece {
            slice: Slice { buffer: BufferId(buffer), offset, len_bytes },
            link,
            is_on_disk: false,
        };
        let mut pieces: Vec<Piece> = uses.into_iter().map(piece).collect();
        pieces.dedup_by(|Piece { slice: next, link, .. }, group| {
            let own = &mut group.slice;
            let meets =
                own.buffer == next.buffer && (next.offset == own.offset || next.offset < own.offset + own.len_bytes);
            if meets {
                own.len_bytes = own.len_bytes.max(next.offset + next.len_bytes - own.offset);
                group.link = group.link.max(*link);
            }
            meets
        });
        pieces
    }
}

/// Chooses pieces of about one size, evenly over the layers, so that the disk can work ahead all through a step. Gives
/// the size of a slot, or else the most that could be saved.
fn leave_on_disk(pieces: &mut [Piece], lacking: u64) -> Result<u64, u64> {
    let size = |piece: &Piece| span_bytes(piece.slice.len_bytes);
    let mut most_saved = 0;
    for slot_bytes in pieces.iter().map(size).collect::<BTreeSet<u64>>() {
        let suits = |piece: &Piece| (slot_bytes / 64..=slot_bytes).contains(&size(piece));
        let (all, needed) =
            (pieces.iter().filter(|piece| suits(piece)).map(size).sum::<u64>(), lacking + SLOTS as u64 * slot_bytes);
        if all < needed {
            most_saved = most_saved.max(all.saturating_sub(SLOTS as u64 * slot_bytes));
            continue;
        }
        let (mut seen, mut taken) = (0, 0);
        for piece in pieces.iter_mut().filter(|piece| suits(piece)) {
            seen += u128::from(size(piece));
            piece.is_on_disk = taken * u128::from(all) < seen * u128::from(needed);
            taken += if piece.is_on_disk { u128::from(size(piece)) } else { 0 };
        }
        return Ok(slot_bytes);
    }
    Err(most_saved)
}

impl Division {
    pub fn ram_bytes(&self) -> u64 {
        let held = self.pieces.iter().filter(|piece| !piece.is_on_disk).map(|piece| span_bytes(piece.slice.len_bytes));
        let frames = self.classes.iter().map(|class| class.frames as u64 * class.frame_bytes);
        held.chain(frames).sum::<u64>() + SLOTS as u64 * self.slot_bytes + self.passage_bytes
    }

    /// The pieces that are read again for every step.
    pub fn streamed_bytes(&self) -> u64 {
        self.pieces.iter().filter(|piece| piece.is_on_disk).map(|piece| piece.slice.len_bytes).sum()
    }

    /// The items that have no frame.
    pub fn frameless_bytes(&self, program: &Program) -> u64 {
        let lacking = |class: &Class| {
            let items: usize = class.banks.iter().map(|&bank| program.banks[bank].count()).sum();
            (items - class.frames) as u64 * program.banks[class.banks[0]].item_bytes
        };
        self.classes.iter().map(lacking).sum()
    }
}
