//! Gives the host's weights their memory at load: whole if RAM and pinning allow, and otherwise in pieces.

use std::sync::Arc;

use artifact::tiers::{Crossing, Division, Piece, reuse_bytes, span_bytes};
use artifact::{Action, Artifact, BufferId, ByteSize, Capacity, Checksums, Home, Program};

use kernels_ir::table::PAGE_TOKENS;

use super::cache::Cache;
use super::disk::{Disk, skew};
use super::memory::{Memory, Pinner, Quota};
use super::stream::Stream;
use super::tables::Table;
use super::windows::Windows;
use super::{Pieces, Weights};
use crate::LoadError;
use crate::host::{HostMemory, Part, available_bytes};
use crate::loaded::Loaded;

/// The most that is left to the rest of the system, where no RAM is stated.
const HEADROOM_BYTES: u64 = 1 << 30;

/// The pages of cache that a run is taken to use, where all of them would push out weights that the plan has in RAM.
const USUAL_PAGES: usize = 4096 / PAGE_TOKENS;

/// Enough for a back end to cut up among its GPUs. Nothing is pinned without a passage.
const LEAST_PASSAGE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    /// For the whole process, if it is stated.
    pub ram_bytes: Option<u64>,
    pub pin_bytes: u64,
    /// For conversations that are kept, if it is stated.
    pub reuse_bytes: Option<u64>,
}

/// Pins nothing, for a back end that pins whole buffers by itself, or has no need to.
struct NoPinner;

impl Pinner for NoPinner {
    unsafe fn pin(&mut self, _: *mut u8, _: usize) -> Result<super::Pin, String> {
        Err("this back end pins only weights that are all in RAM".into())
    }
}

/// Without a `pinner`, weights that a GPU reads are only made ready to be pinned, if they all can be.
pub(crate) fn place(
    artifact: &Arc<Artifact>,
    loaded: &mut Loaded,
    mut pinner: Option<&mut dyn Pinner>,
) -> Result<(), LoadError> {
    let Loaded { program, capacity, host, weights, allowance } = loaded;
    let Allowance { ram_bytes, pin_bytes, .. } = &*allowance;
    let can_read = Checksums::are_in(artifact);
    if ram_bytes.is_some() && !can_read {
        return Err(LoadError::Setting(
            "--ram needs a newer artifact; `powerinfer-compile --migrate` makes one".into(),
        ));
    }
    let ((ram, room), all_bytes) =
        (ram_and_room(artifact, program, *capacity, allowance)?, program.host_weight_bytes());
    let ids = (0..program.buffers.len()).map(BufferId).filter(|&id| program.is_host_weights(id));
    let (for_gpus, others): (Vec<_>, Vec<_>) = ids.partition(|&id| program.buffer(id).home == Home::Pinned);
    let may_copy =
        all_bytes <= room && for_gpus.iter().map(|&id| program.buffer(id).len_bytes).sum::<u64>() <= *pin_bytes;

    let mut copies = Vec::new();
    for &id in for_gpus.iter().filter(|_| may_copy) {
        copies.push((id, Memory::new(program.buffer(id).len_bytes)?));
    }
    if let Some(pinner) = pinner.as_deref_mut() {
        let mut quota = Quota { pinner, left_bytes: *pin_bytes, refusal: None, unpinned_bytes: 0 };
        if !copies.iter_mut().all(|(_, memory)| quota.pin(memory)) {
            copies.clear();
        }
    }
    let is_whole = all_bytes <= room && (copies.len() == for_gpus.len() || pinner.is_none()) || !can_read;
    let reads = !is_whole || ram_bytes.is_some() && !copies.is_empty() || program.table_bytes() > 0;
    weights.disk = reads.then(|| Disk::open(artifact, program)).transpose()?;
    weights.ram_bytes = (ram_bytes.is_some() || all_bytes > room).then_some(ram);
    for step in program.steps() {
        if let Action::LookUp(op) = &step.action
            && !weights.state().tables.contains_key(&op.weights)
        {
            weights.state().tables.insert(op.weights, Table::new(op)?);
        }
    }
    if is_whole {
        if !can_read && (all_bytes > room || pinner.is_some() && copies.len() < for_gpus.len()) {
            tracing::warn!(
                "this artifact is slow unless all its weights fit in RAM and can be pinned, and here they do not; \
                 `powerinfer-compile --migrate` makes one that copes"
            );
        }
        let uncopied = for_gpus.into_iter().skip(copies.len());
        others.into_iter().chain(uncopied).try_for_each(|id| host.map_section(id, program.buffer(id)))?;
        return copies.into_iter().try_for_each(|copy| fill_whole(artifact, program, host, weights, copy));
    }
    // Weights that fit whole may take a little more in pieces.
    let division = program.divide(room).or_else(|least| program.divide(least)).expect("the least room is enough");
    let absent = ByteSize(division.streamed_bytes() + division.frameless_bytes(program));
    if absent.0 > 0 && artifact.manifest().summary.disk_bytes_per_token == 0 {
        let (state, remedy) =
            if *ram_bytes == Some(ram) { ("allowed", "raise --ram") } else { ("free", "free some memory") };
        tracing::warn!(
            "only {} of RAM is {state}, so {absent} of the weights are read from disk as they are needed, which is slower \
             than the plan says; {remedy}, lower --ctx, or use a smaller quant",
            ByteSize(ram)
        );
    }
    let mut no_pinner = NoPinner;
    let quota =
        Quota { pinner: pinner.unwrap_or(&mut no_pinner), left_bytes: *pin_bytes, refusal: None, unpinned_bytes: 0 };
    let spare_bytes = room.saturating_sub(division.ram_bytes());
    fill_pieces(program, host, weights, (&division, spare_bytes), quota)
}

/// What the process keeps within, and what that leaves for its weights.
fn ram_and_room(
    artifact: &Artifact,
    program: &Program,
    capacity: Capacity,
    allowance @ &Allowance { ram_bytes: stated, .. }: &Allowance,
) -> Result<(u64, u64), LoadError> {
    // What is free now does not include what the process has taken so far.
    let free = available_bytes().map(|free| free - if stated.is_some() { 0 } else { HEADROOM_BYTES.min(free / 8) });
    let free = free.map(|free| free + program.ram_for_weights(capacity, 0).min(super::TAKEN_BYTES));
    let ram = free.into_iter().chain(stated).min().unwrap_or(u64::MAX);
    let kept = allowance.reuse_bytes.filter(|_| stated.is_some()).unwrap_or(0);
    let room_with =
        |capacity| program.room_for_weights(capacity, ram).saturating_sub(kept.saturating_sub(reuse_bytes(ram)));
    let (room, all_bytes) = (room_with(capacity), program.host_weight_bytes());
    if room >= all_bytes {
        return Ok((ram, room));
    }
    // A page of the cache takes no RAM until it is written.
    let is_planned_whole = stated.is_none() && artifact.manifest().summary.disk_bytes_per_token == 0;
    if is_planned_whole && room_with(Capacity { pages: capacity.pages.min(USUAL_PAGES), ..capacity }) >= all_bytes {
        tracing::warn!("only {} of RAM is free, so a conversation that fills the context will be slow", ByteSize(ram));
        return Ok((ram, all_bytes));
    }
    let least_room = program.least_room();
    let least = program.ram_for_weights(capacity, least_room);
    let needed = least.max((least - reuse_bytes(least)).saturating_add(kept));
    match stated.filter(|&stated| stated < needed) {
        Some(stated) => Err(LoadError::TooLittleRam { stated: ByteSize(stated), needed: ByteSize::at_least(needed) }),
        None => Ok((ram, room.max(least_room))),
    }
}

/// Room for what a prompt would lack of two layers, with so much pinned. If all might be, it is not known where a refusal comes.
fn windows_wanted(program: &Program, pin_bytes: u64) -> u64 {
    let banks = program.banks.iter().filter(|bank| bank.reach.is_some()).map(|bank| bank.weights.len_bytes);
    let (all, largest) = (banks.clone().sum::<u64>(), banks.max().unwrap_or(0));
    let unpinned = if pin_bytes < all { 1.0 - pin_bytes as f64 / all as f64 } else { 0.5 };
    (2.0 * unpinned * largest as f64) as u64
}

fn fill_whole(
    artifact: &Artifact,
    program: &Program,
    host: &mut HostMemory,
    weights: &mut Weights,
    (id, memory): (BufferId, Memory),
) -> Result<(), LoadError> {
    // SAFETY: the memory is new, has the section's size in whole blocks, and is not used before the read has ended.
    unsafe {
        match weights.disk.as_ref().filter(|_| weights.ram_bytes.is_some()) {
            Some(disk) => disk.wait(disk.start(program.whole(id), memory.at(0), false))?,
            None => artifact.read_section(
                &program.buffer(id).name,
                std::slice::from_raw_parts_mut(memory.at(0), memory.len_bytes),
            )?,
        }
    }
    weights.pinned.extend(memory.pin.as_ref().map(|pin| (program.whole(id), pin.addresses.clone())));
    // SAFETY: the memory has just been filled, and lasts as long as its owner.
    host.replace(id, vec![unsafe { Part::new(0..memory.len_bytes, memory.at(0), Box::new(memory)) }]);
    Ok(())
}

fn fill_pieces(
    program: &Program,
    host: &mut HostMemory,
    weights: &mut Weights,
    (division @ &Division { passage_bytes, .. }, spare_bytes): (&Division, u64),
    mut quota: Quota<'_>,
) -> Result<(), LoadError> {
    let (mut cache, mut held) = (Cache::allocate(program, &division.classes)?, Vec::new());
    for &piece in division.pieces.iter().filter(|piece| !piece.is_on_disk) {
        held.push((piece, Memory::new(span_bytes(piece.slice.len_bytes))?));
    }
    // What serves all the unpinned weights comes first, then what every token fetches.
    let passage_bytes = passage_bytes.min(quota.left_bytes / 2);
    let fetches = |step: &artifact::Step| matches!(step.action, Action::Gather { .. });
    let has_windows = program.schedules[0].body.iter().any(fetches);
    let windows_bytes = if has_windows { passage_bytes / 3 } else { 0 };
    let mut passage = Memory::new(passage_bytes - windows_bytes)?;
    if passage.len_bytes >= LEAST_PASSAGE_BYTES && quota.pin(&mut passage) {
        quota.pinner.take_passage(passage.at(0), passage.len_bytes).map_err(LoadError::Device)?;
    } else {
        quota.left_bytes = 0;
    }
    if has_windows {
        let most = quota.left_bytes.min(spare_bytes.saturating_add(windows_bytes));
        let mut windows = Memory::new(windows_wanted(program, quota.left_bytes).min(most).max(windows_bytes))?;
        // A system that refuses so many may still grant the few.
        if windows.len_bytes as u64 > windows_bytes && !quota.offer(&mut windows) {
            windows = Memory::new(windows_bytes)?;
        }
        quota.pin(&mut windows);
        let each_bytes = program.banks.iter().map(|bank| bank.item_bytes).max().unwrap_or(1);
        cache.windows = Windows::new(windows, each_bytes as usize);
    }
    let mut pin_pieces = |quota: &mut Quota<'_>, link: Crossing| {
        held.iter_mut().filter(|(piece, _)| piece.link == link).for_each(|(_, memory)| _ = quota.pin(memory));
    };
    pin_pieces(&mut quota, Crossing::InDecoding);
    let is_for_gpus =
        |pool: usize| division.classes[pool].banks.iter().any(|&bank| program.banks[bank].reach.is_some());
    cache.memories.iter_mut().filter(|(pool, _)| is_for_gpus(*pool)).for_each(|(_, memory)| _ = quota.pin(memory));
    pin_pieces(&mut quota, Crossing::Seldom);
    quota.report();

    let disk = weights.disk.as_ref().expect("weights in pieces are read by blocks");
    // SAFETY: each memory is new and has room for its piece, and all the reads are waited for.
    let start = |(Piece { slice, .. }, memory): &(Piece, Memory)| unsafe { disk.start(*slice, memory.at(0), false) };
    disk.wait_for_all(held.iter().map(start).collect())?;
    cache.fill(program, &division.classes, disk)?;
    let mut parts: Vec<Vec<Part>> = program.buffers.iter().map(|_| Vec::new()).collect();
    for (Piece { slice, .. }, memory) in held {
        weights.pinned.extend(
            memory
                .pin
                .as_ref()
                .map(|pin| (slice, pin.addresses.iter().map(|start| start + skew(slice) as u64).collect())),
        );
        let range = slice.offset as usize..(slice.offset + slice.len_bytes) as usize;
        // SAFETY: the piece has been read to there, and the memory lasts as long as its owner.
        parts[slice.buffer.0].push(unsafe { Part::new(range, memory.at(skew(slice)), Box::new(memory)) });
    }
    for (id, parts) in (0..).map(BufferId).zip(parts).filter(|&(id, _)| program.is_host_weights(id)) {
        host.replace(id, parts);
    }
    weights.state().pieces = Some(Pieces { cache, stream: Stream::new(program, division)?, _passage: passage });
    Ok(())
}
