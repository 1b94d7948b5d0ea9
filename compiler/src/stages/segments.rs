//! Cuts an encoder's stages into *segments*. Each wave of the rows goes through a whole segment before the next wave starts it.
//!
//! So a layer's weights cross the link once, and a value that lives within a segment needs room for only one wave. A segment
//! ends with its layer, and wherever all the rows' keys must have been stored.

use super::{Stage, Work};

/// For each stage, the segment in which it starts and that in which it ends. Only [`Work::Mix`] has two.
pub(super) fn segments(stages: &[Stage<'_>]) -> Vec<[usize; 2]> {
    let (mut segment, mut layer, mut has_attended) = (0, 0, false);
    let mut of = |stage: &Stage<'_>| {
        // All attention shares one store.
        let attends = stage.store().is_some();
        if stage.layer != layer || attends && has_attended {
            (segment, layer, has_attended) = (segment + 1, stage.layer, false);
        }
        has_attended |= attends;
        let start = segment;
        segment += usize::from(matches!(stage.work, Work::Mix(..)));
        [start, segment]
    };
    stages.iter().map(&mut of).collect()
}
