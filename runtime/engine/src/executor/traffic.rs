//! Counts the bytes that cross the links, and what the caches of experts do.

use std::collections::HashMap;

use artifact::{Action, EXPERT_COUNTERS, EXPERT_READS, EXPERT_SWAPS, Slice, Step};

use super::Engine;
use crate::gpu::Fill;
use crate::{ExpertTraffic, StepError};

#[derive(Default)]
pub(super) struct Traffic {
    /// Each probe's counts when last read, widened so that they outlast the device's 32 bits.
    counts: HashMap<Slice, [u64; 3]>,
    /// What prefill has copied, to a GPU or from it. What it gathers, only the GPU knows.
    prefill_bytes: u64,
}

impl Traffic {
    pub fn note_prefill<'a>(&mut self, steps: impl Iterator<Item = (&'a Step, Fill)>) {
        for (step, fill) in steps {
            if let Action::Copy { from, per_row, .. } = step.action {
                self.prefill_bytes += fill.bytes(from.len_bytes, per_row) as u64;
            }
        }
    }
}

impl Engine {
    /// What the caches of experts have done since loading, if there are any.
    pub fn expert_traffic(&mut self) -> Result<Option<ExpertTraffic>, StepError> {
        let early = self.counted(EXPERT_SWAPS)?.unwrap_or_default().link_bytes;
        Ok(self.counted(EXPERT_COUNTERS)?.map(|all| ExpertTraffic { link_bytes: all.link_bytes + early, ..all }))
    }

    /// All that has been read from the disk in blocks, loading included.
    pub fn disk_bytes(&self) -> u64 {
        self.loaded.weights.disk_bytes()
    }

    /// All that prefill has moved over the links since loading, either way.
    pub fn prefill_link_bytes(&mut self) -> Result<u64, StepError> {
        Ok(self.traffic.prefill_bytes + self.counted(EXPERT_READS)?.unwrap_or_default().link_bytes)
    }

    /// The sums of the probes whose names start so.
    fn counted(&mut self, prefix: &str) -> Result<Option<ExpertTraffic>, StepError> {
        let probes = self.loaded.program.probes.iter().filter(|probe| probe.name.starts_with(prefix));
        let mut total: Option<ExpertTraffic> = None;
        for slice in Vec::from_iter(probes.map(|probe| probe.slice)) {
            let bytes = self.read(slice.buffer, self.loaded.locate(slice)).map_err(StepError::Fault)?;
            let Some(words) = bytes.as_chunks().0.first_chunk::<4>() else { continue };
            let [now @ .., expert_bytes] = words.map(u32::from_le_bytes);
            let counts = self.traffic.counts.entry(slice).or_default();
            counts.iter_mut().zip(now).for_each(|(count, now)| *count += u64::from(now.wrapping_sub(*count as u32)));
            let ([wanted, fetched, left], expert_bytes) = (*counts, u64::from(expert_bytes));
            let total = total.get_or_insert_default();
            total.wanted += wanted;
            total.missed += fetched + left;
            total.link_bytes += fetched * expert_bytes;
            total.cpu_bytes += left * expert_bytes;
        }
        Ok(total)
    }
}
