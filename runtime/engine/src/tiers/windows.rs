//! A few pinned places that the hottest misses are copied to, so that a GPU's cache can still take in experts whose own
//! memory is not pinned.

use std::sync::Arc;

use super::memory::Memory;
use crate::cpu::{Crew, Move};

/// A copy costs the CPU about twice what computing the expert does, so it makes one for so many misses.
const MISSES_PER_COPY: usize = 24;
/// In uses. An expert that was wanted only once says nothing of the topic.
const LEAST_HEAT: f32 = 1.5;
const MOST_WINDOWS: usize = 64;

/// A bank and an item.
type Owner = (usize, usize);

/// They are filled in turn.
#[derive(Default)]
pub(super) struct Windows {
    all: Vec<Window>,
    next: usize,
    /// Those since the last copies that are hot enough.
    candidates: Vec<(f32, Owner)>,
    misses: usize,
    _memory: Option<Memory>,
}

pub(super) struct Window {
    pub start: *mut u8,
    pin: (Arc<[u64]>, usize),
    owner: Option<Owner>,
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
        };
        let all = (0..MOST_WINDOWS.min(memory.len_bytes / each_bytes)).map(window).collect();
        Self { all, _memory: Some(memory), ..Self::default() }
    }

    /// Those of a bank, each with its item.
    pub fn of(&self, bank: usize) -> impl Iterator<Item = (usize, &Window)> {
        self.all.iter().filter_map(move |window| Some((window.owner.filter(|owner| owner.0 == bank)?.1, window)))
    }

    pub fn note_miss(&mut self, owner: Owner, heat: f32) {
        if !self.all.is_empty() {
            self.misses += 1;
            self.candidates.extend((heat >= LEAST_HEAT).then_some((heat, owner)));
        }
    }

    /// Copies the hottest misses that have a `source`, and gives the banks that have gained or lost a window.
    ///
    /// # Safety
    /// No GPU may be at work, and each source must be readable, and no longer than a window.
    pub unsafe fn open(&mut self, source: impl Fn(Owner) -> Option<(*const u8, usize)>, crew: &Crew<'_>) -> Vec<usize> {
        let (mut moves, mut banks): (Vec<Move>, _) = (Vec::new(), Vec::new());
        let most = (self.misses / MISSES_PER_COPY).min(self.all.len().div_ceil(4));
        self.misses %= MISSES_PER_COPY;
        self.candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, owner) in self.candidates.drain(..) {
            let is_new = moves.len() < most && self.all.iter().all(|window| window.owner != Some(owner));
            let Some((from, len_bytes)) = source(owner).filter(|_| is_new) else { continue };
            let window = &mut self.all[self.next];
            banks.extend(window.owner.replace(owner).into_iter().chain([owner]).map(|(bank, _)| bank));
            moves.push((window.start, from, len_bytes));
            self.next = (self.next + 1) % self.all.len();
        }
        // SAFETY: the windows differ, since at most a quarter are filled, and the caller vouches for the rest.
        unsafe { crew.copy(&moves) };
        banks
    }
}
