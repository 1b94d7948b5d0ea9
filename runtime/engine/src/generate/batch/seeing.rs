//! Has each image encoded just before a step needs its rows, and remembers the latest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Batch;
use crate::generate::GenerateError;
use crate::generate::scene::Image;
use crate::generate::sequence::Sequence;
use crate::{Seen, StepError};

/// Enough for four of the largest images at a width of 4,096.
const MOST_REMEMBERED_BYTES: u64 = 256 << 20;
/// What an encoder is taken to need on a slow CPU: 100 s for a megapixel.
const PIXEL_TIME: Duration = Duration::from_micros(100);

/// The encoder's latest results, for prompts that cannot take an image's rows from the cache. The newest is last.
pub(super) struct Remembered {
    entries: VecDeque<(blake3::Hash, Arc<Seen>)>,
    /// The newest stays whatever its size, since a request's other choices are about to need it.
    most_bytes: u64,
}

impl Remembered {
    /// `cache_bytes` is the limit on the host's cache, if it has one.
    pub fn new(cache_bytes: Option<u64>) -> Self {
        let most_bytes = cache_bytes.map_or(MOST_REMEMBERED_BYTES, |bytes| MOST_REMEMBERED_BYTES.min(bytes / 4));
        Remembered { entries: VecDeque::new(), most_bytes }
    }

    fn fetch(&mut self, key: blake3::Hash) -> Option<Arc<Seen>> {
        let entry = self.entries.remove(self.entries.iter().position(|entry| entry.0 == key)?)?;
        self.entries.push_back(entry.clone());
        Some(entry.1)
    }

    fn insert(&mut self, key: blake3::Hash, seen: Arc<Seen>) {
        let bytes = |seen: &Seen| size_of_val(&seen.floats[..]) as u64;
        let mut total = bytes(&seen) + self.entries.iter().map(|entry| bytes(&entry.1)).sum::<u64>();
        while let Some((_, oldest)) = self.entries.pop_front_if(|_| total > self.most_bytes) {
            total -= bytes(&oldest);
        }
        self.entries.push_back((key, seen));
    }
}

impl Batch {
    /// Fails if a sequence's images were not made for the model that is loaded.
    pub(super) fn check_images(&self, sequence: &Sequence) -> Result<(), GenerateError> {
        sequence.scene.images().iter().try_for_each(|image| {
            let optics = self.stepper.optics().ok_or(GenerateError::Blind)?;
            let most = if optics.is_mutual { optics.tokens.min(self.limits.prefill_rows) } else { optics.tokens };
            let tokens = image.picture.tokens(optics);
            if tokens == image.positions.len() && tokens <= most { Ok(()) } else { Err(GenerateError::Misplaced) }
        })
    }

    pub(super) fn has_mutual_images(&self) -> bool {
        self.stepper.optics().is_some_and(|optics| optics.is_mutual)
    }

    /// About so many of a sequence's next rows, such that no mutual image is cut by their end or by a short chunk's.
    pub(super) fn rows_of_whole_images(&self, sequence: &Sequence, rows: usize) -> usize {
        let stored = sequence.lease.stored;
        let short = self.limits.prefill_rows;
        let mut ends = (short..rows).step_by(short).chain([rows]);
        match ends.find_map(|end| sequence.scene.cut_by(stored + end)).filter(|_| self.has_mutual_images()) {
            Some(image) if image.start > stored => image.start - stored,
            Some(image) => image.end - stored,
            None => rows,
        }
    }

    /// Returns true if a sequence has all that its next `rows` need. Otherwise it has encoded one image, and the step must
    /// wait for another turn, so that a request which is cancelled meanwhile goes no further.
    pub(super) fn look(&mut self, index: usize, rows: usize) -> Result<bool, StepError> {
        let sequence = &mut self.running[index];
        let stored = sequence.lease.stored;
        let is_wanted = |image: &&mut Image| {
            image.seen.is_none() && image.positions.end > stored && image.positions.start < stored + rows
        };
        for image in sequence.scene.images_mut().iter_mut().filter(is_wanted) {
            image.seen = self.remembered.fetch(image.key);
            if image.seen.is_some() {
                continue;
            }
            if sequence.outlet.is_over() {
                return Ok(false);
            }
            let (key, seen) = match self.stepper.see(&image.picture) {
                Ok(seen) => (image.key, Arc::new(seen)),
                Err(StepError::Refused(why)) => {
                    sequence.end(Err(GenerateError::Refused(why)));
                    return Ok(false);
                }
                Err(fault) => return Err(fault),
            };
            image.seen = Some(seen.clone());
            // A request's other choices are at the same place, and may take their turns after more images have come.
            let positions = image.positions.clone();
            for other in self.running.iter_mut().filter(|other| other.lease.stored == stored) {
                let is_same = |image: &&mut Image| image.key == key && image.positions == positions;
                other.scene.images_mut().iter_mut().filter(is_same).for_each(|image| image.seen = Some(seen.clone()));
            }
            self.remembered.insert(key, seen);
            return Ok(false);
        }
        Ok(true)
    }

    /// How long the largest image would take that the next turn may have to encode.
    pub(super) fn expected_seeing_time(&self) -> Duration {
        let pixels = self.running.iter().flat_map(|sequence| {
            let unseen = |image: &&Image| image.seen.is_none() && image.positions.end > sequence.lease.stored;
            sequence.scene.images().iter().filter(unseen).map(|image| image.picture.size().iter().product::<usize>())
        });
        PIXEL_TIME * pixels.max().unwrap_or(0) as u32
    }
}
