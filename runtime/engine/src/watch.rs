//! Tells whether an artifact's file still holds the bytes that were checked when it was loaded.

use std::sync::Arc;
use std::time::Duration;

use artifact::{Artifact, ArtifactError};
use system::Stamp;

/// A file's time is set before its bytes are written, and only to the clock's tick. So a stamp is trusted once it has
/// stood for this long, and through the hashing after that.
const SETTLING: Duration = Duration::from_millis(50);
/// A file that changes during this many checks in a row is being written.
const ATTEMPTS: usize = 3;

/// Costs one call of the system while the file's stamp stays the same. A new stamp has the sections hashed again, so
/// `touch`, `chmod` and `mv` only cause a delay.
#[derive(Clone)]
pub struct Watch {
    artifact: Arc<Artifact>,
    sections: Vec<String>,
    first: Stamp,
    /// At the last check.
    stamp: Stamp,
    is_sound: bool,
}

impl Watch {
    /// Of every section. The caller goes on to check their hashes.
    pub(crate) fn new(artifact: &Arc<Artifact>) -> Result<Self, ArtifactError> {
        let sections = artifact.manifest().sections.iter().map(|section| section.name.clone()).collect();
        let stamp = artifact.stamp()?;
        Ok(Self { artifact: artifact.clone(), sections, first: stamp, stamp, is_sound: true })
    }

    pub(crate) fn narrowed(&self, sections: Vec<String>) -> Self {
        Self { sections, ..self.clone() }
    }

    /// What a check fails with.
    pub(crate) fn failure(&self) -> ArtifactError {
        self.artifact.changed()
    }

    /// Whether what has been read of the sections since the last check can be trusted. A failure is for good.
    pub(crate) fn check_reads(&mut self) -> Result<(), ArtifactError> {
        let before = self.stamp;
        self.is_sound = self.is_sound && self.is_sound_now() && !self.stamp.has_faulted_since(before);
        self.is_sound.then_some(()).ok_or_else(|| self.failure())
    }

    /// Whether the sections match their hashes, be it again.
    pub(crate) fn is_sound_now(&mut self) -> bool {
        for attempt in 0..=ATTEMPTS {
            let Ok(now) = self.artifact.stamp() else { return false };
            if !now.may_differ_from(std::mem::replace(&mut self.stamp, now)) {
                return self.is_sound;
            }
            std::thread::sleep(SETTLING);
            let matches = |name: &String| self.artifact.check_section(name).is_ok();
            self.is_sound = !now.is_shorter_than(self.first) && self.sections.iter().all(matches);
            if !self.is_sound || attempt == ATTEMPTS {
                break;
            }
        }
        false
    }
}
