//! Copies pages of the cache and slots of recurrent state to host memory and back.

use std::ops::Range;
use std::sync::PoisonError;

use artifact::{BufferId, Contents, Home};

use super::{Engine, slices_of};
use crate::gpu::Place;
use crate::{Footprint, Saving, StepError};

impl Engine {
    pub(super) fn measure(&self) -> Footprint {
        let program = &self.loaded.program;
        Footprint {
            page_bytes: self.item_bytes(Contents::Cache),
            state_bytes: self.item_bytes(Contents::State),
            is_cache_on_host: slices_of(program, Contents::Cache).all(|slice| self.gpu_of(slice.buffer).is_none()),
            gpu_bytes: (0..program.gpus.len()).map(|gpu| program.gpu_bytes(gpu, self.loaded.capacity)).collect(),
            reuse_bytes: self.loaded.weights.ram_bytes.map(artifact::tiers::reuse_bytes),
        }
    }

    /// The bytes of each of these pages or slots.
    pub(super) fn save(&mut self, contents: Contents, items: &[usize]) -> Result<Vec<Vec<u8>>, StepError> {
        let item_bytes = self.item_bytes(contents);
        let transfers = self.transfers(contents, items)?;
        let mut saved: Vec<Vec<u8>> = items.iter().map(|_| Vec::with_capacity(item_bytes)).collect();
        for Transfer { buffer, range, part, members } in transfers {
            let bytes = self.read(buffer, range).map_err(StepError::Fault)?;
            for (member, bytes) in members.into_iter().zip(bytes.chunks(part.len())) {
                saved[member].extend_from_slice(bytes);
            }
        }
        Ok(saved)
    }

    /// Needs a back end with a tap, and the whole cache on GPUs.
    pub(super) fn save_beside(&mut self, pages: &[u32]) -> Result<Option<Saving>, StepError> {
        if slices_of(&self.loaded.program, Contents::Cache).any(|slice| self.gpu_of(slice.buffer).is_none()) {
            return Ok(None);
        }
        let Some(tap) = self.gpus.tap().map_err(StepError::Fault)? else { return Ok(None) };
        let place = |Transfer { buffer, range, .. }| Some(Place { gpu: self.gpu_of(buffer)?, buffer, range });
        let places_of = |&page: &u32| {
            Ok(self.transfers(Contents::Cache, &[page as usize])?.into_iter().filter_map(place).collect())
        };
        let places: Vec<Vec<Place>> = pages.iter().map(places_of).collect::<Result<_, StepError>>()?;
        let save = move |places: &Vec<Place>| {
            let mut tap = tap.lock().unwrap_or_else(PoisonError::into_inner);
            let mut bytes = Vec::with_capacity(places.iter().map(|place| place.range.len()).sum());
            places.iter().try_for_each(|place| tap.append(place, &mut bytes)).map_err(StepError::Fault)?;
            Ok(bytes)
        };
        Ok(Saving::start(move || places.iter().map(save).collect()))
    }

    pub(super) fn restore(&mut self, contents: Contents, items: &[usize], saved: &[&[u8]]) -> Result<(), StepError> {
        let item_bytes = self.item_bytes(contents);
        let transfers = self.transfers(contents, items)?;
        if saved.len() != items.len() || saved.iter().any(|bytes| bytes.len() != item_bytes) {
            return Err(StepError::Refused("those bytes were saved from another model".into()));
        }
        for Transfer { buffer, range, part, members } in transfers {
            let written = match members.iter().map(|&member| &saved[member][part.clone()]).collect::<Vec<_>>()[..] {
                [bytes] => self.write(buffer, range.start, bytes),
                ref parts => self.write(buffer, range.start, &parts.concat()),
            };
            written.map_err(StepError::Fault)?;
        }
        Ok(())
    }

    pub(super) fn gpu_of(&self, buffer: BufferId) -> Option<usize> {
        match self.loaded.program.buffer(buffer).home {
            Home::Gpu(gpu) => Some(gpu),
            Home::Host | Home::Pinned | Home::Disk | Home::Mapped => None,
        }
    }

    fn item_bytes(&self, contents: Contents) -> usize {
        slices_of(&self.loaded.program, contents).map(|slice| slice.len_bytes as usize).sum()
    }

    /// One for each slice and each run of adjacent items, whatever their order in `items`.
    fn transfers(&self, contents: Contents, items: &[usize]) -> Result<Vec<Transfer>, StepError> {
        let (count, kind) =
            if contents == Contents::State { (self.limits.slots, "slot") } else { (self.limits.pages, "page") };
        if let Some(item) = items.iter().find(|&&item| item >= count) {
            return Err(StepError::Refused(format!("there is no {kind} {item}; this model has {count}")));
        }
        let mut order: Vec<usize> = (0..items.len()).collect();
        order.sort_by_key(|&member| items[member]);
        let (mut transfers, mut part) = (Vec::new(), 0..0);
        for slice in slices_of(&self.loaded.program, contents).filter(|slice| slice.len_bytes > 0) {
            part = part.end..part.end + slice.len_bytes as usize;
            for run in order.chunk_by(|&a, &b| items[a] + 1 == items[b]) {
                let start = self.loaded.locate(slice).start + items[run[0]] * part.len();
                let range = start..start + run.len() * part.len();
                transfers.push(Transfer { buffer: slice.buffer, range, part: part.clone(), members: run.to_vec() });
            }
        }
        Ok(transfers)
    }
}

/// One copy to or from a buffer.
struct Transfer {
    buffer: BufferId,
    range: Range<usize>,
    /// Where each member's share of `range` lies in its saved bytes.
    part: Range<usize>,
    /// Indices into the list of items, in the buffer's order.
    members: Vec<usize>,
}
