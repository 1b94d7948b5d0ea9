//! Keeps the host's weights in pinned memory, in ordinary memory and on disk, and brings each to the step that reads it.

mod cache;
mod disk;
mod memory;
mod place;
mod stream;
mod tables;
mod windows;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use artifact::{Grams, LookUp, Slice, Want};
use cache::{Cache, Need};
use disk::Disk;
use kernels_ir::table::{PAGE_LIST, PAGE_TOKENS, POSITION, ROW_COUNT, ROW_WORDS, ROWS, TOKEN};
use kernels_ir::{Extent, Kernel};
use memory::Memory;
pub(crate) use memory::{Pin, Pinner};
pub(crate) use place::{Allowance, place};
use stream::Stream;
use tables::Table;

use crate::cpu::Crew;
use crate::loaded::Loaded;

/// The most that a process is taken to hold by the time that it places its weights.
const TAKEN_BYTES: u64 = 256 << 20;

/// What a run of steps is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    Setup,
    #[default]
    Decode,
    /// A broad one has rows enough to want nearly every expert.
    Prefill {
        is_broad: bool,
    },
}

/// Where the host has some weights.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub start: *const u8,
    /// If so they stay there for the rest of the run, or a bank's until another bank is asked for, for the same GPU. Otherwise
    /// they do only until more are asked for.
    pub is_pinned: bool,
}

#[derive(Default)]
pub(crate) struct Weights {
    /// Dropped first, since it writes into the others' memory.
    disk: Option<Disk>,
    state: Mutex<State>,
    /// What lies in place and is pinned, each with its address on each GPU.
    pinned: Vec<(Slice, Arc<[u64]>)>,
    /// What the process keeps within, if it must mind that.
    pub ram_bytes: Option<u64>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// Absent where every buffer is whole.
    pieces: Option<Pieces>,
    /// Otherwise, the addresses of the items of each bank that has been used.
    in_place: HashMap<usize, Vec<*const u8>>,
    tables: HashMap<Slice, Table>,
}

struct Pieces {
    cache: Cache,
    stream: Stream,
    _passage: Memory,
}

// SAFETY: its addresses are of memory that the engine owns, and that no thread has a claim on.
unsafe impl Send for State {}

impl Weights {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn disk(&self) -> &Disk {
        self.disk.as_ref().expect("it is open if anything is read from it")
    }

    pub fn is_whole(&self) -> bool {
        self.state().pieces.is_none()
    }

    pub fn phase(&self) -> Phase {
        self.state().phase
    }

    /// All that has been read by blocks, loading included.
    pub fn disk_bytes(&self) -> u64 {
        self.disk.as_ref().map_or(0, Disk::bytes)
    }

    /// Where a GPU finds weights that lie in place and are pinned.
    pub fn address_on(&self, gpu: usize, slice: Slice) -> Option<u64> {
        let holds = |own: Slice| {
            own.buffer == slice.buffer
                && own.offset <= slice.offset
                && slice.offset + slice.len_bytes <= own.offset + own.len_bytes
        };
        self.pinned
            .iter()
            .find(|(own, _)| holds(*own))
            .map(|(own, addresses)| addresses[gpu] + slice.offset - own.offset)
    }

    /// Comes before each run, while the GPUs are idle. Gives the banks whose reach has changed.
    pub fn begin(&self, phase: Phase, crew: &Crew<'_>) -> Vec<(usize, Vec<u64>)> {
        let mut state = self.state();
        state.phase = phase;
        let Some(Pieces { cache, .. }) = &mut state.pieces else { return Vec::new() };
        cache.begin(phase, self.disk(), crew);
        cache.take_new_reach()
    }

    /// Takes, for each of a bank's items, whether its GPU has it. That tells a prompt what to make ready.
    pub fn note_residents(&self, bank: usize, are_on_gpu: impl Iterator<Item = bool>) {
        if let Some(Pieces { cache, .. }) = &mut self.state().pieces {
            cache.note_residents(bank, are_on_gpu);
        }
    }

    /// Where the host has an item that lies in no fixed place, if its GPU was told that it can fetch it.
    pub fn reachable(&self, bank: usize, item: usize) -> Option<*const u8> {
        self.state().pieces.as_ref()?.cache.reachable(bank, item)
    }
}

impl Loaded {
    /// The reach of a bank that a step of decoding fetches from.
    pub fn reach_of(&self, from: Slice) -> Option<Slice> {
        self.program.banks[self.program.bank_of(from)?].reach.filter(|_| self.weights.phase() == Phase::Decode)
    }

    /// Those of a routine, once all that it reads is in RAM. They hold until more are asked for.
    pub fn arguments(&self, routine: &Kernel, args: &[Slice]) -> Result<Vec<*mut u8>, String> {
        let State { pieces, in_place, .. } = &mut *self.weights.state();
        let brought = pieces.as_mut().map(|pieces| pieces.stream.bring(args, self.weights.disk()));
        let brought = brought.transpose().map_err(|error| error.to_string())?;
        let mut addresses = Vec::with_capacity(args.len());
        for (index, (param, &arg)) in routine.params.iter().zip(args).enumerate() {
            let Extent::Items { count, item_bytes } = param.extent else {
                addresses.push(brought.as_ref().and_then(|all| all[index]).unwrap_or_else(|| self.host_address(arg)));
                continue;
            };
            let bank = self.program.bank_of(arg).expect("the checker has seen that it is a bank");
            let items = match pieces {
                Some(Pieces { cache, .. }) => {
                    cache.settle(bank, self.weights.disk()).map_err(|error| error.to_string())?
                }
                None => in_place.entry(bank).or_insert_with(|| {
                    let start = self.host_address(arg).cast_const();
                    (0..count as usize).map(|item| start.wrapping_add(item * item_bytes as usize)).collect()
                }),
            };
            addresses.push(items.as_ptr().cast_mut().cast());
        }
        Ok(addresses)
    }

    /// Brings these items of some weights into RAM.
    pub fn sources(&self, from: Slice, item_bytes: u64, items: &[usize]) -> Result<Vec<Source>, String> {
        let (mut state, disk) = (self.weights.state(), || self.weights.disk());
        let brought = match (&mut state.pieces, self.program.bank_of(from)) {
            (Some(Pieces { cache, .. }), Some(bank)) => {
                return cache.sources(bank, items, disk()).map_err(|e| e.to_string());
            }
            (Some(Pieces { stream, .. }), None) => stream.bring(&[from], disk()).map_err(|e| e.to_string())?[0],
            (None, _) => None,
        };
        let (start, is_pinned) =
            (brought.unwrap_or_else(|| self.host_address(from)), self.weights.address_on(0, from).is_some());
        Ok(items
            .iter()
            .map(|item| Source { start: start.wrapping_add(item * item_bytes as usize), is_pinned })
            .collect())
    }

    /// # Safety
    /// Nothing may be writing the slice.
    unsafe fn words(&self, slice: Slice) -> &[u32] {
        // SAFETY: the caller rules out writers, slices are aligned, and any four bytes are a word.
        unsafe { self.host.bytes(slice.buffer, self.locate(slice)).align_to().1 }
    }

    /// # Safety
    /// The step is of a checked schedule, and its waits have been met.
    pub unsafe fn want(&self, &Want { bank, list, per_row, is_guess }: &Want, rows: usize) {
        if let Some(Pieces { cache, .. }) = &mut self.weights.state().pieces {
            // SAFETY: the checker has shown that no other queue writes the list meanwhile.
            let choices =
                unsafe { self.words(list) }.iter().step_by(2).take(rows.saturating_mul(per_row)).copied().collect();
            cache.choose(bank, choices, if is_guess { Need::Perhaps } else { Need::Now }, self.weights.disk());
        }
    }

    /// # Safety
    /// As for [`Self::want`].
    pub unsafe fn look_up(&self, op: &LookUp) -> Result<(), String> {
        // SAFETY: the checker has shown that no other queue uses these slices meanwhile, and that they are of different kinds.
        let (table, out, tokens) = unsafe {
            let whole = |slice: Slice| {
                std::ptr::slice_from_raw_parts_mut(self.host_address(slice).cast::<u32>(), self.locate(slice).len() / 4)
            };
            (
                self.words(op.step_table),
                &mut *(whole(op.out) as *mut [f32]),
                op.grams.as_ref().map(|grams| &mut *whole(grams.tokens)),
            )
        };
        let (width, mut wanted, mut tokens) = (op.row_width(), Vec::new(), tokens);
        let count = (table[ROW_COUNT] as usize).min(out.len() / width);
        out[..count * width].fill(0.0);
        for (index, row) in table[ROWS..].as_chunks::<ROW_WORDS>().0[..count].iter().enumerate() {
            let (Some(Grams { hashing, .. }), Some(tokens)) = (&op.grams, &mut tokens) else {
                wanted.push(((row[TOKEN] as usize).min(op.rows - 1), index * width));
                continue;
            };
            let (pages, position) = (&table[row[PAGE_LIST] as usize..], row[POSITION] as usize);
            let place = |position: usize| pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS;
            tokens[place(position)] = row[TOKEN];
            let earlier = (0..position).rev().map(|position| tokens[place(position)]);
            wanted.extend(hashing.rows(row[TOKEN], earlier).zip((index * width..).step_by(op.cols)));
        }
        let mut state = self.weights.state();
        let table = state.tables.get_mut(&op.weights).expect("each table was given a cache at load");
        table.look_up(op, &wanted, out, self.weights.disk()).map_err(|error| error.to_string())
    }
}
