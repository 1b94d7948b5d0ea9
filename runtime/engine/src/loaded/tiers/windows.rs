//! Pinned places that idle cores copy experts to, so that a GPU can fetch those whose own memory is not pinned.
//!
//! In decoding they take the hottest misses, which lets the GPU's cache follow the topic. In prefill they take the next layer's.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::memory::Memory;
use crate::cpu::{Errand, Idlers};

/// However busy the workers are, one is copied for so many misses. That costs about twice what computing it does.
const MISSES_PER_COPY: usize = 24;
/// In uses. An expert that was wanted only once says nothing of the topic.
const LEAST_HEAT: f32 = 1.5;
/// A step of decoding fills at most this part of them, so that each lasts until its expert is likely to be wanted again.
const STEP_DIVISOR: usize = 8;

/// A bank and an item.
pub(super) type Owner = (usize, usize);
/// Where an item lies, and its size.
pub(super) type Original = (*const u8, usize);

#[derive(Default)]
pub(super) struct Windows {
    all: Vec<Window>,
    by_owner: BTreeMap<Owner, usize>,
    /// Counts the times that one was taken.
    clock: u64,
    /// The misses since the last step that are hot enough.
    candidates: Vec<(f32, Owner)>,
    misses: usize,
    /// The banks that have gained or lost one.
    pub changed: Vec<usize>,
    /// Dropped after the errands.
    _memory: Option<Memory>,
}

pub(super) struct Window {
    pub start: *mut u8,
    pin: (Arc<[u64]>, usize),
    owner: Option<Owner>,
    /// Until its copy is known to be whole.
    errand: Option<Errand>,
    /// When it was taken, or zero once it has served.
    taken: u64,
}

impl Window {
    pub fn address_on(&self, gpu: usize) -> u64 {
        self.pin.0[gpu] + self.pin.1 as u64
    }
}

impl Windows {
    /// With none, if the memory is not pinned.
    pub fn new(memory: Memory, each_bytes: usize) -> Self {
        let Some(pin) = &memory.pin else { return Self::default() };
        let window = |index: usize| Window {
            start: memory.at(index * each_bytes),
            pin: (pin.addresses.clone(), index * each_bytes),
            owner: None,
            errand: None,
            taken: 0,
        };
        Self { all: (0..memory.len_bytes / each_bytes).map(window).collect(), _memory: Some(memory), ..Self::default() }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Those of a bank that are whole, each with its item.
    pub fn of(&self, bank: usize) -> impl Iterator<Item = (usize, &Window)> {
        let own = self.by_owner.range((bank, 0)..(bank + 1, 0)).map(|(&(_, item), &index)| (item, &self.all[index]));
        own.filter(|(_, window)| window.errand.is_none())
    }

    /// An item's, once its copy has been finished.
    pub fn finished(&mut self, owner: Owner) -> Option<*const u8> {
        let window = &mut self.all[*self.by_owner.get(&owner)?];
        self.changed.extend(window.errand.take().inspect(Errand::finish).map(|_| owner.0));
        Some(window.start)
    }

    pub fn note_miss(&mut self, owner: Owner, heat: f32) {
        if !self.all.is_empty() {
            self.misses += 1;
            self.candidates.extend((heat >= LEAST_HEAT).then_some((heat, owner)));
        }
    }

    /// The GPU has it now, so any window of it is the first to be taken again.
    pub fn note_fetch(&mut self, owner: Owner) {
        self.by_owner.get(&owner).into_iter().for_each(|&index| self.all[index].taken = 0);
    }

    /// Comes before an item's own memory is put to other use.
    pub fn abandon(&mut self, owner: Owner) {
        if let Some(&index) = self.by_owner.get(&owner).filter(|&&index| self.all[index].errand.is_some()) {
            self.empty(index);
        }
    }

    fn empty(&mut self, index: usize) {
        let window = &mut self.all[index];
        let was_whole = window.errand.take().is_none();
        if let Some(owner) = window.owner.take() {
            self.by_owner.remove(&owner);
            self.changed.extend(was_whole.then_some(owner.0));
        }
        window.taken = 0;
    }

    /// Takes in the copies that have ended, and starts those of the last step's hottest misses.
    ///
    /// # Safety
    /// No GPU may be at work. Otherwise as for [`Self::fill`].
    pub unsafe fn turn_over(&mut self, original: impl Fn(Owner) -> Option<Original>, idlers: &Idlers) {
        self.candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        let candidates = Vec::from_iter(self.candidates.drain(..).map(|(_, owner)| owner));
        let pending = self.all.iter().filter_map(|window| window.errand.as_ref()).filter(|errand| !errand.is_done());
        let most = self.all.len().div_ceil(STEP_DIVISOR).saturating_sub(pending.count());
        // SAFETY: the caller's.
        unsafe { self.fill(candidates, most, |_| true, original, idlers) };
        let mut pending = Vec::from_iter(self.all.iter_mut().filter(|window| window.errand.is_some()));
        pending.sort_by_key(|window| window.taken);
        for (rank, window) in pending.into_iter().enumerate() {
            window.errand.iter().filter(|_| rank < self.misses / MISSES_PER_COPY).for_each(Errand::finish);
            self.changed.extend(window.errand.take_if(|errand| errand.is_done()).and(window.owner).map(|own| own.0));
        }
        self.misses %= MISSES_PER_COPY;
    }

    /// Starts to copy the first few of these that have an `original` and no window, in place of items of spare banks.
    ///
    /// # Safety
    /// No GPU reads the windows of a spare bank until it has been told of them again. Each original is no longer than a
    /// window, and stays as it is until it has been abandoned.
    pub unsafe fn fill(
        &mut self,
        owners: Vec<Owner>,
        most: usize,
        is_spare: impl Fn(usize) -> bool,
        original: impl Fn(Owner) -> Option<Original>,
        idlers: &Idlers,
    ) {
        let spare = (0..self.all.len()).filter(|&index| self.all[index].owner.is_none_or(|(bank, _)| is_spare(bank)));
        let mut spare = Vec::from_iter(spare);
        spare.sort_by_key(|&index| self.all[index].taken);
        let mut spare = spare.into_iter().take(most);
        for owner in owners {
            let Some((from, len_bytes)) = original(owner).filter(|_| !self.by_owner.contains_key(&owner)) else {
                continue;
            };
            let Some(index) = spare.next() else { return };
            self.empty(index);
            self.by_owner.insert(owner, index);
            self.clock += 1;
            let window = &mut self.all[index];
            // SAFETY: the window's earlier errand has been dropped, and the caller vouches for the rest.
            window.errand = Some(unsafe { idlers.copy((window.start, from, len_bytes)) });
            (window.owner, window.taken) = (Some(owner), self.clock);
        }
    }
}
