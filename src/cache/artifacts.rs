//! Decides which cached artifact answers a request, and which ones make way for a new one.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use artifact::{Artifact, ByteSize, Section, Summary};
use system::Lock;

use super::entry::Entry;
use super::{Cache, HASH_DIGITS, Record, file_stem, files, is_hash, len_bytes, remove_unless_held, short_hash};
use crate::text_file::tidy;

/// Two artifacts of 20 GiB, and a few small ones.
const DEFAULT_LIMIT: ByteSize = ByteSize(48 << 30);
/// An artifact that was made for a busy card, or for a far longer context, would be slow for good.
const LEAST_SPEED: f64 = 0.85;
/// A plan with more context has no speed of its own for a shorter prompt than this.
const SHORTEST_PRICED: usize = compiler::PREFILL_ROWS;

/// The artifact that compiling now would give.
pub struct Wanted<'a> {
    pub path: &'a Path,
    pub record: &'a Record,
    pub summary: &'a Summary,
    pub len_bytes: u64,
}

impl Entry {
    /// Its weights are read only if something has written to it since it was last used.
    fn is_sound(&self) -> bool {
        let Ok(artifact) = Artifact::open(&self.path) else { return false };
        let is_untouched =
            self.path.metadata().and_then(|file| file.modified()).is_ok_and(|time| time <= self.last_used);
        let matches_hash = |section: &Section| artifact.check_section(&section.name).is_ok();
        artifact.program().is_ok() && (is_untouched || artifact.manifest().sections.iter().all(matches_hash))
    }

    fn answers(&self, wanted: &Wanted<'_>) -> bool {
        let new = wanted.record;
        let is_alike = |old: &Record| old.has_request_of(new) && old.release == new.release && old.speeds == new.speeds;
        self.path == wanted.path
            || self.record.as_ref().is_some_and(is_alike)
                && self.summary.as_ref().is_some_and(|summary| stands_in(summary, wanted.summary))
    }

    /// Whether it is of this model, and nothing will ask for it again: it is damaged, another release made it, or the
    /// weights have changed.
    fn is_stale_for(&self, wanted: &Wanted<'_>) -> bool {
        let is_same_model =
            |old: &Summary| old.model == wanted.summary.model && old.parameters == wanted.summary.parameters;
        let is_current = self.record.as_ref().is_some_and(|old| old.release == wanted.record.release);
        self.path == wanted.path
            || self.is_overwritten_by(wanted.record)
            || !self.is_precious && !is_current && self.summary.as_ref().is_some_and(is_same_model)
    }

    /// Whether the new artifact answers the request that this one was made for.
    fn is_outdone_by(&self, wanted: &Wanted<'_>) -> bool {
        let (Some(record), Some(summary)) = (&self.record, &self.summary) else { return false };
        record.has_request_of(wanted.record)
            && (stands_in(wanted.summary, summary) || !self.is_precious && record.speeds != wanted.record.speeds)
    }
}

/// Whether an artifact that is planned so does the job of the other plan, on the cards that the other was made for.
fn stands_in(plan: &Summary, other: &Summary) -> bool {
    let reading = |summary: &Summary| summary.predicted_for(other.context).prefill_tps;
    plan.gpus.iter().zip(&other.gpus).all(|(gpu, card)| gpu.planned_bytes <= card.budget_bytes)
        && plan.context >= other.context
        && plan.state_slots == other.state_slots
        && plan.predicted_decode_tps >= LEAST_SPEED * other.predicted_decode_tps
        && (other.context < SHORTEST_PRICED || reading(plan) >= LEAST_SPEED * reading(other))
}

impl Cache {
    /// Where the artifact of this model and plan belongs.
    pub fn path_for(&self, model: &str, record: &Record, plan: &str) -> PathBuf {
        let hash = short_hash(format!("{} {} {plan}", record.release, record.weights));
        self.artifacts().join(format!("{}-{hash}.pinfer", file_stem(model)))
    }

    fn records(&self) -> PathBuf {
        self.0.join("records")
    }

    fn record_of(&self, artifact: &Path) -> PathBuf {
        self.records().join(artifact.file_name().unwrap_or_default()).with_extension("json")
    }

    /// Those that were used longest ago come first.
    pub fn entries(&self) -> Vec<Entry> {
        let entry = |path: PathBuf| {
            let record = self.record_of(&path);
            Some(Entry {
                last_used: record.metadata().or_else(|_| path.metadata()).and_then(|file| file.modified()).ok()?,
                record: fs::read(record).ok().and_then(|json| serde_json::from_slice(&json).ok()),
                summary: Artifact::open(&path).ok().map(|artifact| artifact.manifest().summary.clone()),
                is_precious: false,
                path,
            })
        };
        let mut entries: Vec<_> = files(&self.artifacts(), "pinfer", is_ours).into_iter().filter_map(entry).collect();
        entries.sort_by_key(|entry| entry.last_used);
        for index in 0..entries.len() {
            entries[index].is_precious = entries[index].is_precious_among(&entries);
        }
        entries
    }

    /// An artifact that does the job of the wanted one, which `compile` writes if there is none. It stays in the cache
    /// for as long as this process runs.
    pub fn find_or_add(&self, wanted: &Wanted<'_>, compile: impl FnOnce() -> Result<()>) -> Result<PathBuf> {
        let limit = limit()?;
        if let Some(found) = self.find_for(wanted) {
            return Ok(found);
        }
        let _turn = self.take_turn()?;
        // Whoever had the turn before may have compiled it.
        if let Some(found) = self.find_for(wanted) {
            return Ok(found);
        }
        let mut record = wanted.record.clone();
        let mut replaced = self.entries();
        replaced.retain(|old| old.path == wanted.path || old.is_outdone_by(wanted));
        replaced.iter().flat_map(|old| &old.record).for_each(|old| record.inherit(old));
        self.make_room(wanted, limit);
        compile()?;
        hold(wanted.path);
        self.write_record(wanted.path, &record)?;
        for entry in replaced.iter().filter(|entry| entry.path != wanted.path && entry.path.exists()) {
            evict(entry, "the new artifact does its job");
        }
        self.tidy();
        Ok(wanted.path.to_owned())
    }

    /// Of those that answer, the one that is predicted to be fastest.
    fn find_for(&self, wanted: &Wanted<'_>) -> Option<PathBuf> {
        let speed = |entry: &Entry| entry.summary.as_ref().map_or(0.0, |summary| summary.predicted_decode_tps);
        let mut entries = self.entries();
        entries.retain(|entry| entry.answers(wanted));
        entries.sort_by(|a, b| speed(a).total_cmp(&speed(b)));
        // One that is damaged is compiled again, like one that is missing.
        let Entry { path, record, .. } = entries.into_iter().rfind(|entry| entry.is_sound() && hold(&entry.path))?;
        // The model may have been moved, copied or pulled since. A cache that is read-only still serves.
        let mut renewed =
            Record { labels: wanted.record.labels.clone(), ..record.as_ref().unwrap_or(wanted.record).clone() };
        record.iter().for_each(|old| renewed.inherit(old));
        if record.as_ref() != Some(&renewed) {
            drop(self.write_record(&path, &renewed));
        }
        self.note_use(&path);
        tracing::info!("using the cached {path:?}");
        Some(path)
    }

    pub fn note_use(&self, artifact: &Path) {
        let record = File::options().write(true).open(self.record_of(artifact));
        drop(record.and_then(|record| record.set_modified(SystemTime::now())));
    }

    /// Another process never reads half of one.
    pub fn write_record(&self, artifact: &Path, record: &Record) -> Result<()> {
        let path = self.record_of(artifact);
        super::replace(&path, &serde_json::to_vec(record)?)
            .with_context(|| format!("cannot write {path:?}; set POWERINFER_CACHE to a writable folder"))
    }

    /// One process at a time adds an artifact, so that two never write the same one, or pass the limit together.
    fn take_turn(&self) -> Result<File> {
        let folder = self.make_folder()?;
        let path = self.0.join("compiling.lock");
        let turn = File::options().read(true).append(true).create(true).open(&path).or_else(|_| File::open(&path));
        let turn = turn.with_context(|| format!("cannot write {path:?}; set POWERINFER_CACHE to a writable folder"))?;
        if matches!(system::try_lock(&turn, Lock::Exclusive), Err(TryLockError::WouldBlock)) {
            tracing::info!("waiting for another process, which is compiling into {folder:?}");
            system::lock(&turn).with_context(|| format!("cannot lock {path:?}"))?;
        }
        Ok(turn)
    }

    fn make_room(&self, wanted: &Wanted<'_>, limit: ByteSize) {
        let mut entries = self.entries();
        entries.retain(|entry| !(entry.is_stale_for(wanted) && evict(entry, "it is out of date")));
        // A spare must not outlast the artifact that its name stands for, and take its place.
        entries
            .sort_by_key(|entry| (!entry.is_outdone_by(wanted), !entry.labels().iter().all(|label| label.is_variant)));
        let mut total_bytes = wanted.len_bytes + entries.iter().map(|entry| len_bytes(&entry.path)).sum::<u64>();
        for entry in entries.iter().filter(|entry| !entry.is_precious) {
            let bytes = len_bytes(&entry.path);
            if total_bytes > limit.0 && evict(entry, &format!("POWERINFER_CACHE_LIMIT is {limit}")) {
                total_bytes = total_bytes.saturating_sub(bytes);
            }
        }
    }

    pub(super) fn remove_spent_records(&self) {
        for record in files(&self.records(), "json", is_ours) {
            if !self.artifacts().join(record.file_name().unwrap_or_default()).with_extension("pinfer").exists() {
                drop(fs::remove_file(record));
            }
        }
    }
}

/// Keeps the cache from removing an artifact until this process ends. Returns whether it is still there.
pub fn hold(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let is_being_removed = matches!(system::try_lock(&file, Lock::Shared), Err(TryLockError::WouldBlock));
    // The lock lasts as long as the file is open.
    std::mem::forget(file);
    !is_being_removed && path.exists()
}

/// Returns whether it is gone.
fn evict(entry: &Entry, reason: &str) -> bool {
    let is_gone = remove_unless_held(&entry.path).inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or(false);
    if is_gone {
        tracing::info!("removed {:?}, since {reason}", entry.path);
    }
    is_gone
}

fn limit() -> Result<ByteSize> {
    let Some(text) = std::env::var_os("POWERINFER_CACHE_LIMIT").and_then(tidy) else { return Ok(DEFAULT_LIMIT) };
    text.to_string_lossy().parse().map_err(|why| anyhow!("in POWERINFER_CACHE_LIMIT, {why}"))
}

/// Release 0.1.0 named its artifacts `MODEL-RECIPE-PLAN` and `profiling-NUMBER`.
fn is_ours(stem: &str) -> bool {
    match stem.rsplit('-').collect::<Vec<_>>()[..] {
        [number, "profiling"] if is_hash(number, 16) => true,
        [plan, recipe, _, ..] if is_hash(plan, 6) => is_hash(recipe, 16),
        [hash, _, ..] => is_hash(hash, HASH_DIGITS),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use artifact::GpuSummary;

    use super::*;

    fn plan(planned_bytes: u64, predicted_decode_tps: f64) -> Summary {
        let gpu =
            GpuSummary { name: "a".into(), architecture: "sm_61".into(), budget_bytes: planned_bytes, planned_bytes };
        Summary { gpus: vec![gpu], predicted_decode_tps, ..Summary::default() }
    }

    #[test]
    fn a_plan_for_a_slightly_busier_card_serves_the_idle_one_too() {
        let idle = plan(3500, 20.0);
        assert!(stands_in(&plan(3400, 19.0), &idle));
        assert!(!stands_in(&idle, &plan(3400, 19.0)));
        assert!(!stands_in(&plan(1000, 10.0), &idle));
    }

    #[test]
    fn a_longer_context_that_reads_far_more_slowly_does_not_serve() {
        let reading = |context, predicted_prefill_tps| Summary { context, predicted_prefill_tps, ..plan(3500, 20.0) };
        assert!(stands_in(&reading(48 << 10, 400.0), &reading(32 << 10, 430.0)));
        assert!(!stands_in(&reading(48 << 10, 180.0), &reading(32 << 10, 430.0)));
    }
}
