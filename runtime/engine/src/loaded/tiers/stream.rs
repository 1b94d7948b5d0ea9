//! Reads the dense weights that RAM has no room for, again for each step, a few pieces ahead of their use.
//!
//! Every step reads them all in one order, so a cache that dropped the oldest would never hit.

use artifact::tiers::{Division, SLOTS};
use artifact::{ArtifactError, Program, Slice};

use super::disk::{Disk, Read, skew};
use super::memory::Memory;
use crate::LoadError;

/// The other slots hold what has just been used.
const AHEAD: usize = SLOTS - 3;

pub(super) struct Stream {
    /// By buffer and offset.
    pieces: Vec<Slice>,
    /// Those that decoding reads, in its order.
    order: Vec<usize>,
    slots: Vec<Slot>,
    turn: u64,
}

struct Slot {
    memory: Memory,
    piece: Option<usize>,
    read: Option<Read>,
    /// The last turn in which it was used or foreseen.
    turn: u64,
}

impl Stream {
    pub fn new(program: &Program, Division { pieces, slot_bytes, .. }: &Division) -> Result<Self, LoadError> {
        let pieces: Vec<Slice> = pieces.iter().filter(|piece| piece.is_on_disk).map(|piece| piece.slice).collect();
        let slot = |_| Ok(Slot { memory: Memory::new(*slot_bytes)?, piece: None, read: None, turn: 0 });
        let slots = (0..if pieces.is_empty() { 0 } else { SLOTS }).map(slot).collect::<Result<_, LoadError>>()?;
        let mut stream = Self { pieces, order: Vec::new(), slots, turn: 0 };
        let steps = program.schedules[0].body.iter().chain(&program.schedules[0].head);
        for slice in steps.flat_map(|step| step.action.slices()) {
            let piece = stream.piece_of(slice).filter(|piece| !stream.order.contains(piece));
            stream.order.extend(piece);
        }
        Ok(stream)
    }

    pub fn piece_of(&self, slice: Slice) -> Option<usize> {
        let place = |slice: Slice| (slice.buffer.0, slice.offset);
        let index = self.pieces.partition_point(|&piece| place(piece) <= place(slice)).checked_sub(1)?;
        let Slice { buffer, offset, len_bytes } = self.pieces[index];
        (buffer == slice.buffer && slice.offset + slice.len_bytes <= offset + len_bytes).then_some(index)
    }

    /// The address of each of these that lies on disk. They hold until the next call that is given any.
    pub fn bring(&mut self, slices: &[Slice], disk: &Disk) -> Result<Vec<Option<*mut u8>>, ArtifactError> {
        let pieces: Vec<Option<usize>> = slices.iter().map(|&slice| self.piece_of(slice)).collect();
        let Some(&last) = pieces.iter().flatten().last() else { return Ok(vec![None; slices.len()]) };
        self.turn += 1;
        let after = self.order.iter().position(|&piece| piece == last).map(|rank| rank + 1);
        let ahead = after.into_iter().flat_map(|after| self.order.iter().cycle().skip(after).take(AHEAD));
        let mut wanted: Vec<usize> = Vec::new();
        for &piece in pieces.iter().flatten().chain(ahead) {
            wanted.extend((wanted.len() < SLOTS && !wanted.contains(&piece)).then_some(piece));
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.piece.is_some_and(|piece| wanted.contains(&piece))) {
            slot.turn = self.turn;
        }
        wanted.into_iter().for_each(|piece| self.start(piece, disk));
        let address = |(&slice, piece): (&Slice, Option<usize>)| {
            let Some(piece) = piece else { return Ok(None) };
            let slot = self
                .slots
                .iter_mut()
                .find(|slot| slot.piece == Some(piece))
                .expect("no step has more pieces than there are slots");
            slot.read.take().map_or(Ok(()), |read| disk.wait(read)).inspect_err(|_| slot.piece = None)?;
            Ok(Some(slot.memory.at(skew(self.pieces[piece]) + (slice.offset - self.pieces[piece].offset) as usize)))
        };
        slices.iter().zip(pieces).map(address).collect()
    }

    fn start(&mut self, piece: usize, disk: &Disk) {
        if self.slots.iter().any(|slot| slot.piece == Some(piece)) {
            return;
        }
        let slot = self.slots.iter_mut().min_by_key(|slot| slot.turn).expect("there are slots");
        // Nobody wants what that one read.
        drop(slot.read.take().map(|read| disk.wait(read)));
        // SAFETY: a slot has room for any piece. This one is not of this turn, and its earlier read has ended.
        slot.read = Some(unsafe { disk.start(self.pieces[piece], slot.memory.at(0), false) });
        (slot.piece, slot.turn) = (Some(piece), self.turn);
    }
}
