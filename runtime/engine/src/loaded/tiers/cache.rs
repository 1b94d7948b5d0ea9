//! The host's cache of experts: which of them have a frame of RAM, and which of those the GPUs may fetch.
//!
//! A GPU learns what it may fetch only between steps. So each step starts by setting the coldest frames *loose*: no GPU is
//! told of them, and only they are read into. Heat counts what the host had to serve, so an expert that stays on a GPU goes
//! cold here and gives up its frame.

use std::collections::BTreeMap;
use std::sync::Arc;

use artifact::tiers::Class;
use artifact::{ArtifactError, Home, Program, Slice};
use kernels_ir::choices::{FETCHED, HIT};

use super::disk::{Disk, Read, skew};
use super::memory::Memory;
use super::windows::{Original, Owner, Windows};
use super::{Phase, Source};
use crate::LoadError;
use crate::cpu::{Crew, Idlers};

/// Frames are allocated and pinned in pieces of about this size.
const PIECE_BYTES: u64 = 64 << 20;
/// What heat is multiplied by at each step of decoding: a half-life of 140.
const DECAY: f32 = 0.995;
/// What each hit in a GPU's cache multiplies it by.
const HIT_FACTOR: f32 = 0.5;
/// The heat that the first of a bank's order starts with. One use outweighs it.
const FIRST_HEAT: f32 = 0.5;
/// To read ahead, a prompt takes this part of a bank from experts that it has yet to use, and must then read again. After that it
/// takes only frames that it is done with.
const LEAD_DIVISOR: usize = 4;

pub(super) struct Cache {
    shelves: Vec<Shelf>,
    pools: Vec<Pool>,
    /// What a use adds to an item's heat. It grows, so that the others need not shrink.
    warmth: f32,
    phase: Phase,
    /// Counts the runs of steps, and within those each time that something is needed.
    run: u64,
    turn: u64,
    /// The bank of the last turn in this run, and the items that must be waited for.
    last_bank: Option<usize>,
    awaited: Vec<usize>,
    /// Dropped before the frames that it copies. It has idlers if it has any windows.
    pub windows: Windows,
    idlers: Option<Idlers>,
    /// For each GPU that has fetched in this run of prefill: the bank that it is at, and its next.
    fetching: BTreeMap<usize, [usize; 2]>,
    pub memories: Vec<(usize, Memory)>,
}

/// One bank.
struct Shelf {
    weights: Slice,
    item_bytes: u64,
    pool: usize,
    gpu: Option<usize>,
    items: Vec<Item>,
    /// For routines. Null where an item has no frame.
    addresses: Vec<*const u8>,
    has_new_reach: bool,
}

#[derive(Clone, Copy, Default)]
struct Item {
    frame: Option<usize>,
    heat: f32,
    /// The turn and the run in which it was last needed, and the run in which it is still expected.
    turn: u64,
    needed: u64,
    expected: u64,
    /// When it was last seen.
    is_on_gpu: bool,
}

/// The frames of one class.
struct Pool {
    frames: Vec<Frame>,
    loose: Vec<usize>,
    loose_count: usize,
    /// The frames that this run has taken from items which it may still need.
    taken_early: usize,
    has_changed: bool,
}

struct Frame {
    start: *mut u8,
    /// Where each GPU finds the piece that it lies in, and its offset in that.
    pin: Option<(Arc<[u64]>, usize)>,
    /// A bank and an item.
    owner: Option<(usize, usize)>,
    read: Option<Read>,
    is_published: bool,
}

/// How soon items are needed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Now,
    Soon,
    Perhaps,
}

/// What a frame's item is to the run in hand.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    Empty,
    /// A prompt has been through it, or has no need of it.
    Spent,
    Held,
    Expected,
}

impl Shelf {
    fn slice(&self, item: usize) -> Slice {
        self.weights.part(item as u64 * self.item_bytes, self.item_bytes)
    }
}

/// An item that has been read into a frame which is not pinned.
fn unpinned(shelves: &[Shelf], pools: &[Pool], (bank, item): Owner) -> Option<Original> {
    let (shelf, index) = (&shelves[bank], shelves[bank].items[item].frame?);
    let frame = &pools[shelf.pool].frames[index];
    (frame.pin.is_none() && frame.read.is_none()).then_some((shelf.addresses[item], shelf.item_bytes as usize))
}

impl Cache {
    /// Each class's memory comes in turns, so that pinning the first pieces pins a like share of each.
    pub fn allocate(program: &Program, classes: &[Class]) -> Result<Self, LoadError> {
        let mut pieces = Vec::new();
        for (pool, &Class { frame_bytes, frames, .. }) in classes.iter().enumerate() {
            let each = ((PIECE_BYTES / frame_bytes) as usize).clamp(1, frames.div_ceil(8));
            let piece =
                |first: usize| (first as f64 / frames as f64, pool, each.min(frames - first) as u64 * frame_bytes);
            pieces.extend((0..frames).step_by(each).map(piece));
        }
        pieces.sort_by(|a, b| a.0.total_cmp(&b.0));
        let memories = pieces.into_iter().map(|(_, pool, len_bytes)| Ok((pool, Memory::new(len_bytes)?)));
        let shelf = |(index, bank): (usize, &artifact::Bank)| Shelf {
            weights: bank.weights,
            item_bytes: bank.item_bytes,
            pool: classes.iter().take_while(|class| !class.banks.contains(&index)).count(),
            gpu: bank.reach.and_then(|reach| {
                if let Home::Gpu(gpu) = program.buffer(reach.buffer).home { Some(gpu) } else { None }
            }),
            items: vec![Item::default(); bank.count()],
            addresses: vec![std::ptr::null(); bank.count()],
            has_new_reach: false,
        };
        Ok(Self {
            shelves: program.banks.iter().enumerate().map(shelf).collect(),
            pools: Vec::new(),
            warmth: 1.0,
            phase: Phase::Setup,
            run: 0,
            turn: 0,
            last_bank: None,
            awaited: Vec::new(),
            windows: Windows::default(),
            idlers: None,
            fetching: BTreeMap::new(),
            memories: memories.collect::<Result<_, LoadError>>()?,
        })
    }

    /// Once its memory is pinned, reads into every frame, taking the banks in turns and each in its order.
    pub fn fill(&mut self, program: &Program, classes: &[Class], disk: &Disk) -> Result<(), ArtifactError> {
        let mut reads = Vec::new();
        for (pool, Class { banks, frame_bytes, .. }) in classes.iter().enumerate() {
            let frames = self.memories.iter().filter(|(own, _)| *own == pool).flat_map(|(_, memory)| {
                (0..memory.len_bytes).step_by(*frame_bytes as usize).map(|offset| Frame {
                    start: memory.at(offset),
                    pin: memory.pin.as_ref().map(|pin| (pin.addresses.clone(), offset)),
                    owner: None,
                    read: None,
                    is_published: false,
                })
            });
            let (frames, mut ranked) = (Vec::from_iter(frames), Vec::new());
            for &bank in banks {
                let order = &program.banks[bank].order;
                ranked.extend(
                    (0..).zip(order).map(|(rank, &item)| (rank as f32 / order.len() as f32, bank, item as usize)),
                );
            }
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            // A prompt reads one bank while it uses the one before.
            let two_banks = 2 * banks.iter().map(|&bank| program.banks[bank].count()).max().unwrap_or(0);
            let loose_count =
                if frames.len() < ranked.len() { two_banks.max(frames.len() / 16).min(frames.len()) } else { 0 };
            self.pools.push(Pool { frames, loose: Vec::new(), loose_count, taken_early: 0, has_changed: true });
            for (frame, (rank, bank, item)) in ranked.into_iter().enumerate() {
                self.shelves[bank].items[item].heat = FIRST_HEAT * (1.0 - rank);
                if frame < self.pools[pool].frames.len() {
                    self.read_into(frame, (bank, item), false, disk);
                    reads.extend(self.pools[pool].frames[frame].read.take());
                }
            }
        }
        disk.wait_for_all(reads)
    }

    fn read_into(&mut self, index: usize, (bank, item): (usize, usize), is_guess: bool, disk: &Disk) {
        let pool = self.shelves[bank].pool;
        if let Some(earlier) = self.pools[pool].frames[index].read.take() {
            disk.recall(&earlier, false);
            // Nobody wants what it read.
            drop(disk.wait(earlier));
        }
        self.vacate(pool, index);
        let (shelf, frame) = (&mut self.shelves[bank], &mut self.pools[pool].frames[index]);
        // SAFETY: a frame has room for any item of its class. It is loose, so no GPU reads it, and the host uses an item
        // only once its read has been waited for.
        frame.read = Some(unsafe { disk.start(shelf.slice(item), frame.start, is_guess) });
        (frame.owner, shelf.items[item].frame) = (Some((bank, item)), Some(index));
        shelf.addresses[item] = frame.start.wrapping_add(skew(shelf.slice(item)));
    }

    fn vacate(&mut self, pool: usize, frame: usize) {
        self.pools[pool].has_changed = true;
        if let Some((bank, item)) = self.pools[pool].frames[frame].owner.take() {
            self.windows.abandon((bank, item));
            (self.shelves[bank].items[item].frame, self.shelves[bank].addresses[item]) = (None, std::ptr::null());
        }
    }

    /// Comes before a run of steps, while the GPUs are idle.
    pub fn begin(&mut self, phase: Phase, disk: &Disk, crew: &Crew<'_>) {
        if self.phase == Phase::Decode && self.last_bank.is_some() {
            self.warmth /= DECAY;
        }
        if self.warmth > 1e6 {
            self.shelves.iter_mut().flat_map(|shelf| &mut shelf.items).for_each(|item| item.heat /= self.warmth);
            self.warmth = 1.0;
        }
        (self.phase, self.run, self.last_bank) = (phase, self.run + 1, None);
        for pool in 0..self.pools.len() {
            self.pools[pool].taken_early = 0;
            if self.pools[pool].has_changed {
                self.loosen(pool, disk);
            }
        }
        self.fetching.clear();
        self.idlers = (self.windows.count() > 0).then(|| crew.idlers());
        if let Self { shelves, pools, windows, idlers: Some(idlers), .. } = self {
            // SAFETY: the GPUs are idle, and a frame is vacated before it is read into.
            unsafe { windows.turn_over(|owner| unpinned(shelves, pools, owner), idlers) };
            windows.changed.drain(..).for_each(|bank| shelves[bank].has_new_reach = true);
        }
    }

    /// Takes, for each of a bank's items, whether its GPU has it.
    pub fn note_residents(&mut self, bank: usize, are_on_gpu: impl Iterator<Item = bool>) {
        self.shelves[bank].items.iter_mut().zip(are_on_gpu).for_each(|(item, is_on_gpu)| item.is_on_gpu = is_on_gpu);
    }

    /// When a prompt's GPU comes to a bank, starts to copy what it will lack of its next one to the windows.
    fn prepare_after(&mut self, bank: usize) {
        let Self { shelves, pools, windows, idlers: Some(idlers), fetching, .. } = self else { return };
        let Some(gpu) = shelves[bank].gpu else { return };
        let next = (bank + 1..shelves.len()).find(|&next| shelves[next].gpu == Some(gpu)).unwrap_or(bank);
        if fetching.insert(gpu, [bank, next]) == Some([bank, next]) || next == bank {
            return;
        }
        let lacking = shelves[next].items.iter().zip(0..).filter(|(own, _)| !own.is_on_gpu);
        let (owners, most) = (lacking.map(|(_, item)| (next, item)).collect(), windows.count() / (2 * fetching.len()));
        let is_spare = |bank: usize| !fetching.values().flatten().any(|&own| own == bank);
        // SAFETY: in prefill a GPU reads only what `sources` gave it, and has finished with its earlier banks. A frame is
        // vacated before it is read into.
        unsafe { windows.fill(owners, most, is_spare, |owner| unpinned(shelves, pools, owner), idlers) };
    }

    fn loosen(&mut self, pool: usize, disk: &Disk) {
        for index in self.pools[pool].loose.clone() {
            let ended = self.pools[pool].frames[index].read.take_if(|read| read.has_ended());
            // A guess that could not be read fails nothing. It is read again if it is needed.
            if ended.is_some_and(|read| disk.wait(read).is_err()) {
                self.vacate(pool, index);
            }
        }
        let (Pool { frames, loose, loose_count, has_changed, .. }, shelves) =
            (&mut self.pools[pool], &mut self.shelves);
        let heat = |frame: &Frame| match frame.owner.filter(|_| frame.read.is_none()) {
            Some((bank, item)) => shelves[bank].items[item].heat,
            None => -1.0,
        };
        let mut ranked: Vec<(f32, usize)> = frames.iter().map(heat).zip(0..).collect();
        if *loose_count < ranked.len() {
            ranked.select_nth_unstable_by(*loose_count, |a, b| a.0.total_cmp(&b.0));
        }
        for (rank, &(_, index)) in ranked.iter().enumerate() {
            let frame = &mut frames[index];
            let is_published = rank >= *loose_count && frame.pin.is_some();
            if let Some((bank, _)) = frame.owner.filter(|_| is_published != frame.is_published) {
                shelves[bank].has_new_reach = true;
            }
            frame.is_published = is_published;
        }
        (*loose, *has_changed) = (ranked[..*loose_count].iter().map(|&(_, index)| index).collect(), false);
    }

    /// The banks whose GPUs must be told again where they can fetch each item.
    pub fn take_new_reach(&mut self) -> Vec<(usize, Vec<u64>)> {
        let changed = Vec::from_iter(
            self.shelves
                .iter_mut()
                .enumerate()
                .filter_map(|(bank, shelf)| std::mem::take(&mut shelf.has_new_reach).then_some((bank, shelf.gpu?))),
        );
        let reach = |(bank, gpu): (usize, usize)| {
            let shelf = &self.shelves[bank];
            let of_frame = |item: usize| {
                let (addresses, offset) = self.published(bank, item)?.pin.as_ref()?;
                Some(addresses[gpu] + (offset + skew(shelf.slice(item))) as u64)
            };
            let mut reach: Vec<u64> = (0..shelf.items.len()).map(|item| of_frame(item).unwrap_or(0)).collect();
            self.windows.of(bank).for_each(|(item, window)| reach[item] = window.address_on(gpu));
            (bank, reach)
        };
        changed.into_iter().map(reach).collect()
    }

    fn published(&self, bank: usize, item: usize) -> Option<&Frame> {
        let shelf = &self.shelves[bank];
        Some(&self.pools[shelf.pool].frames[shelf.items[item].frame?]).filter(|frame| frame.is_published)
    }

    /// Where the host has an item that a GPU was told it can fetch.
    pub fn reachable(&self, bank: usize, item: usize) -> Option<*const u8> {
        let in_window =
            self.windows.of(bank).find(|&(own, _)| own == item).map(|(_, window)| window.start.cast_const());
        in_window.or_else(|| self.published(bank, item).map(|_| self.shelves[bank].addresses[item]))
    }

    /// Takes the first words of a step's choices, and starts to read those for the CPU.
    pub fn choose(&mut self, bank: usize, mut choices: Vec<u32>, need: Need, disk: &Disk) {
        let count = self.shelves[bank].items.len();
        let for_cpu =
            |choices: &[u32]| choices.iter().map(|&item| item as usize).filter(|&item| item < count).collect();
        if need == Need::Perhaps {
            let mut items: Vec<usize> = for_cpu(&choices);
            items.retain(|&item| !self.shelves[bank].items[item].is_on_gpu);
            return self.want(bank, &items, need, disk);
        }
        choices.sort_unstable();
        choices.dedup();
        for &choice in choices.iter().filter(|&&choice| self.phase == Phase::Decode && choice < HIT + FETCHED) {
            let (item, way) = ((choice % HIT) as usize, choice - choice % HIT);
            let Some(own) = self.shelves[bank].items.get_mut(item) else { continue };
            (own.heat, own.is_on_gpu) =
                (if way == HIT { HIT_FACTOR * own.heat } else { own.heat + self.warmth }, way != 0);
            if way == 0 {
                self.windows.note_miss((bank, item), own.heat / self.warmth);
            } else if way == FETCHED {
                self.windows.note_fetch((bank, item));
            }
        }
        self.need(bank, &for_cpu(&choices), disk);
    }

    /// Starts to read these items, which [`Self::settle`] then waits for. They keep their frames until the next call.
    pub fn need(&mut self, bank: usize, items: &[usize], disk: &Disk) {
        (self.last_bank, self.turn) = (Some(bank), self.turn + 1);
        for &item in items {
            let own = &mut self.shelves[bank].items[item];
            (own.turn, own.needed, own.expected) = (self.turn, self.run, 0);
            own.is_on_gpu |= self.phase == Phase::Setup;
        }
        self.awaited = items.to_vec();
        let pool = self.shelves[bank].pool;
        if self.pools[pool].loose_count == 0 {
            return;
        }
        if self.phase == Phase::Decode {
            self.drop_wrong_guesses(bank, disk);
        }
        self.want(bank, items, Need::Now, disk);
        if self.phase == (Phase::Prefill { is_broad: true }) {
            for ahead in bank..self.shelves.len().min(bank + 2) {
                let is_to_come = |&item: &usize| {
                    let own = self.shelves[ahead].items[item];
                    !own.is_on_gpu && own.needed != self.run
                };
                self.want(
                    ahead,
                    &Vec::from_iter((0..self.shelves[ahead].items.len()).filter(is_to_come)),
                    Need::Soon,
                    disk,
                );
            }
        }
    }

    fn drop_wrong_guesses(&mut self, bank: usize, disk: &Disk) {
        let pool = self.shelves[bank].pool;
        for item in 0..self.shelves[bank].items.len() {
            let own = &mut self.shelves[bank].items[item];
            let guessed = own.frame.filter(|_| std::mem::take(&mut own.expected) == self.run);
            let is_cut_short = |&frame: &usize| {
                self.pools[pool].frames[frame].read.as_ref().is_some_and(|read| disk.recall(read, false))
            };
            if let Some(frame) = guessed.filter(is_cut_short) {
                self.vacate(pool, frame);
            }
        }
    }

    fn want(&mut self, bank: usize, items: &[usize], need: Need, disk: &Disk) {
        let (pool, mut absent) = (self.shelves[bank].pool, Vec::new());
        for &item in items {
            let own = &mut self.shelves[bank].items[item];
            own.expected = if need == Need::Now { 0 } else { self.run };
            match own.frame.map(|frame| &self.pools[pool].frames[frame].read) {
                Some(Some(read)) if need == Need::Now => _ = disk.recall(read, true),
                None if !absent.contains(&item) => absent.push(item),
                _ => {}
            }
        }
        let victims = if absent.is_empty() { Vec::new() } else { self.victims(pool, need) };
        assert!(need != Need::Now || victims.len() >= absent.len(), "a whole bank fits in the loose frames");
        let lead = self.shelves[bank].items.len().div_ceil(LEAD_DIVISOR);
        for (item, (worth, frame)) in absent.into_iter().zip(victims) {
            if worth > Worth::Spent && need == Need::Soon && self.pools[pool].taken_early >= lead {
                break;
            }
            self.pools[pool].taken_early += usize::from(worth > Worth::Spent);
            self.read_into(frame, (bank, item), need == Need::Perhaps, disk);
        }
    }

    /// The frames that may be read into, the best first.
    fn victims(&self, pool: usize, need: Need) -> Vec<(Worth, usize)> {
        let ranked = self.pools[pool].loose.iter().filter_map(|&frame| {
            let Some((bank, item)) = self.pools[pool].frames[frame].owner else {
                return Some((Worth::Empty, 0, frame));
            };
            let Item { heat, turn, needed, expected, is_on_gpu, .. } = self.shelves[bank].items[item];
            let is_passed = needed == self.run || is_on_gpu || Some(bank) < self.last_bank;
            let to_come = if expected == self.run { Worth::Expected } else { Worth::Held };
            let worth = if is_passed && self.phase != Phase::Decode { Worth::Spent } else { to_come };
            (turn != self.turn && (need == Need::Now || worth < Worth::Expected)).then_some((
                worth,
                heat.to_bits(),
                frame,
            ))
        });
        let mut ranked: Vec<(Worth, u32, usize)> = ranked.collect();
        ranked.sort_unstable();
        ranked.into_iter().map(|(worth, _, frame)| (worth, frame)).collect()
    }

    /// Waits for what is needed, and gives the address of each of the bank's items.
    pub fn settle(&mut self, bank: usize, disk: &Disk) -> Result<&[*const u8], ArtifactError> {
        let (pool, mut outcome) = (self.shelves[bank].pool, Ok(()));
        assert_eq!(self.last_bank, Some(bank), "the checker has seen that the bank is wanted first");
        for item in std::mem::take(&mut self.awaited) {
            let Some(frame) = self.shelves[bank].items[item].frame else { continue };
            if let Some(Err(error)) = self.pools[pool].frames[frame].read.take().map(|read| disk.wait(read)) {
                self.vacate(pool, frame);
                outcome = Err(error);
            }
        }
        outcome.map(|()| &self.shelves[bank].addresses[..])
    }

    /// Those that are pinned stay as they are until that GPU's next bank is asked for.
    pub fn sources(&mut self, bank: usize, items: &[usize], disk: &Disk) -> Result<Vec<Source>, ArtifactError> {
        self.need(bank, items, disk);
        if self.phase == (Phase::Prefill { is_broad: true }) {
            self.prepare_after(bank);
        }
        self.settle(bank, disk)?;
        let source = |&item: &usize| match self.windows.finished((bank, item)) {
            Some(start) => Source { start, is_pinned: true },
            None => {
                Source { start: self.shelves[bank].addresses[item], is_pinned: self.published(bank, item).is_some() }
            }
        };
        Ok(items.iter().map(source).collect())
    }
}
