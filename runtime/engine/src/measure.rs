//! Measures how fast this machine's cores, cards and links read memory, and its disk a file.

use std::hint::black_box;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use memmap2::MmapMut;

use crate::Card;
use crate::gpu::Gauges;
use crate::host::available_bytes;

const LEAST_HOST_BYTES: u64 = 512 << 20;
/// A cache keeps part of a loop that is larger than itself, so the cores read this many times its size.
const CACHE_MULTIPLE: u64 = 10;
/// What a thread reads between two looks at the signal to stop.
const PIECE_BYTES: usize = 1 << 20;
const CACHE_LINE_BYTES: usize = 64;
const TRIAL: Duration = Duration::from_millis(200);
/// Other programs can only slow a trial down, so the fastest counts.
const TRIALS: usize = 3;
const DISK_BYTES: usize = 256 << 20;
const DISK_REQUEST_BYTES: usize = 256 << 10;
const DISK_THREADS: usize = 16;

/// Rates in GB/s.
#[derive(Clone, Debug, PartialEq)]
pub struct Speeds {
    /// All the cores together.
    pub read_gbps: f64,
    /// How much they read for that, so that their caches do not help.
    pub read_bytes: usize,
    /// The cores and every link at once. It takes a card to measure.
    pub bus_gbps: Option<f64>,
    pub cards: Vec<CardSpeeds>,
    /// What the system let be pinned, where it has a limit that only trying tells.
    pub pinned_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardSpeeds {
    /// A kernel that reads the card's own memory.
    pub memory_gbps: f64,
    /// A copy from pinned host memory.
    pub link_gbps: f64,
}

/// Takes a second, and about a second and a half more for each card. The cards must come from [`crate::cards`].
pub fn measure(cores: usize, cards: &[Card]) -> Result<Speeds, String> {
    let read_bytes = host_bytes(system::largest_cache_bytes(), available_bytes());
    let memory = touched(read_bytes)?;
    let read_gbps = fastest(|| {
        read_during(&memory, cores, || {
            std::thread::sleep(TRIAL);
            Ok(0)
        })
    })?;
    if cards.is_empty() {
        return Ok(Speeds { read_gbps, read_bytes, bus_gbps: None, cards: vec![], pinned_bytes: None });
    }
    let gauges = Gauges::new(cards, touched(Gauges::SOURCE_BYTES)?)?;
    let (mut speeds, mut copies) = (vec![], vec![]);
    for index in 0..cards.len() {
        let (memory_gbps, _) = sustained(|times| gauges.read(index, times))?;
        let (link_gbps, times) = sustained(|times| gauges.copy(&[(index, times)]))?;
        speeds.push(CardSpeeds { memory_gbps, link_gbps });
        copies.push((index, times));
    }
    // Each link has a trial's worth of copies, so they end at about the same time.
    let together = fastest(|| read_during(&memory, cores, || gauges.copy(&copies)))?;
    let bus_gbps = speeds.iter().map(|card| card.link_gbps).fold(together.max(read_gbps), f64::max);
    drop((gauges, memory));
    let limited = cards.iter().find(|card| card.has_wddm && card.dialect.is_none()).zip(available_bytes());
    let pinned_bytes = limited.map(|(card, free)| crate::gpu::try_pinning(card, free / 2)).transpose()?.flatten();
    Ok(Speeds { read_gbps, read_bytes, bus_gbps: Some(bus_gbps), cards: speeds, pinned_bytes })
}

/// In GB/s, for a file that it writes in the folder, and reads as the engine would.
pub fn measure_disk(folder: &Path) -> Result<f64, String> {
    let failed =
        |error: std::io::Error| format!("a file in {folder:?} cannot be read past the system's cache: {error}");
    // Windows would not open a nameless one a second time.
    let (mut memory, named) = (touched(DISK_BYTES)?, tempfile::NamedTempFile::new_in(folder).map_err(failed)?);
    let file = named.as_file();
    // Some disks would compress a pattern.
    blake3::Hasher::new().finalize_xof().fill(&mut memory[..DISK_REQUEST_BYTES]);
    for at in (0..DISK_BYTES).step_by(DISK_REQUEST_BYTES) {
        memory[..8].copy_from_slice(&at.to_le_bytes());
        system::write_all_at(file, &memory[..DISK_REQUEST_BYTES], at as u64).map_err(failed)?;
    }
    file.sync_all().map_err(failed)?;
    let read = |(index, share): (usize, &mut [u8])| {
        let (direct, start) = (system::open_direct(file)?, index * share.len());
        let mut requests = share.chunks_mut(DISK_REQUEST_BYTES).zip((start as u64..).step_by(DISK_REQUEST_BYTES));
        requests.try_for_each(|(out, at)| system::read_exact_at(&direct, out, at))
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        let shares = memory.chunks_mut(DISK_BYTES / DISK_THREADS).enumerate();
        let threads: std::io::Result<Vec<_>> =
            shares.map(|share| std::thread::Builder::new().spawn_scoped(scope, move || read(share))).collect();
        threads?.into_iter().try_for_each(|thread| thread.join().expect("a read does not panic"))
    })
    .map_err(failed)?;
    Ok(gbps(DISK_BYTES as u64, start))
}

/// How much the cores read. Beyond the least, it takes no more than a quarter of the free memory.
fn host_bytes(cache_bytes: Option<u64>, free_bytes: Option<u64>) -> usize {
    let wanted = cache_bytes.unwrap_or(0).saturating_mul(CACHE_MULTIPLE);
    wanted.min(free_bytes.unwrap_or(0) / 4).max(LEAST_HOST_BYTES) as usize
}

/// Pages that were never written all share one page of zeros, which would be read from the cache.
fn touched(len_bytes: usize) -> Result<MmapMut, String> {
    let mut memory = system::anonymous(len_bytes)
        .map_err(|e| format!("cannot allocate {} MiB to read: {e}; free some memory", len_bytes >> 20))?;
    memory.fill(1);
    Ok(memory)
}

fn gbps(bytes: u64, since: Instant) -> f64 {
    bytes as f64 / since.elapsed().as_secs_f64() / 1e9
}

fn fastest(trial: impl Fn() -> Result<f64, String>) -> Result<f64, String> {
    (0..TRIALS).try_fold(0.0, |best, _| Ok(trial()?.max(best)))
}

/// The rate of `work`, which repeats something and returns the bytes moved, and how many repeats fill a trial.
fn sustained(work: impl Fn(usize) -> Result<u64, String>) -> Result<(f64, usize), String> {
    // An idle card has lowered its clocks and its link, and the first use wakes it.
    work(2)?;
    let start = Instant::now();
    work(4)?;
    let times = (4.0 * TRIAL.div_duration_f64(start.elapsed())).clamp(1.0, 500.0) as usize;
    let rate = fastest(|| {
        let start = Instant::now();
        Ok(gbps(work(times)?, start))
    })?;
    Ok((rate, times))
}

/// Has the cores read `memory` for as long as `other` runs. Gives the rate of their bytes and those that it returns.
fn read_during(memory: &[u8], cores: usize, other: impl FnOnce() -> Result<u64, String>) -> Result<f64, String> {
    let (stop, bytes_read, start) = (AtomicBool::new(false), AtomicU64::new(0), Instant::now());
    let read = |share: &[u8]| {
        for piece in share.chunks(PIECE_BYTES).cycle().take_while(|_| !stop.load(Relaxed)) {
            // Memory delivers whole lines, so a byte of each costs the same traffic, whatever vectors the CPU has.
            black_box(black_box(piece).as_chunks::<CACHE_LINE_BYTES>().0.iter().fold(0, |sum, line| sum ^ line[0]));
            bytes_read.fetch_add(piece.len() as u64, Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let started = memory
            .chunks(memory.len().div_ceil(cores.max(1)))
            .try_for_each(|share| std::thread::Builder::new().spawn_scoped(scope, move || read(share)).map(drop));
        let moved = started.map_err(|e| format!("cannot start {cores} threads: {e}")).and_then(|()| other());
        let rate = moved.map(|bytes| gbps(bytes + bytes_read.load(Relaxed), start));
        stop.store(true, Relaxed);
        rate
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_measured_and_nothing_is_left_on_it() {
        let folder = tempfile::tempdir().unwrap();
        assert!(measure_disk(folder.path()).unwrap() > 0.0);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn the_cores_read_past_a_large_cache_if_memory_allows() {
        let mib = |cache: u64, free: u64| host_bytes(Some(cache << 20), Some(free << 20)) >> 20;
        assert_eq!([mib(8, 16_000), mib(300, 16_000), mib(300, 4_000), mib(300, 1_000)], [512, 3_000, 1_000, 512]);
        assert_eq!(host_bytes(None, None), 512 << 20);
    }

    #[test]
    fn a_failed_copy_stops_the_readers() {
        assert_eq!(read_during(&[1; 4096], 3, || Err("lost".into())), Err("lost".into()));
    }
}
