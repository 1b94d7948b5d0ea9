//! Times the CPU's work on experts while decoding, so that the GPU gives it as many misses as it can really take.
//!
//! The plan's figure is of idle cores. With other programs on them, the link should carry more.

use std::time::{Duration, Instant};

use artifact::{Contents, Home, Program, Slice};

use super::Engine;

/// The counts take a small copy for each layer, so they are read no more often than this.
const INTERVAL: Duration = Duration::from_millis(200);
/// With no work, the CPU shows nothing. So its pace is taken to grow by this much in each interval, until it gets some.
const RECOVERY: f32 = 1.25;
/// What was seen this long ago says nothing of who has the cores now, and the plan's figure holds again.
const MEMORY: Duration = Duration::from_secs(60);
/// No CPU is faster.
const FASTEST: f32 = 1e12;

pub(super) struct Pace {
    /// As the step table has it.
    pub bytes_per_second: f32,
    is_fixed: bool,
    /// What the CPU had read at the start of this interval.
    bytes_before: u64,
    busy: Duration,
    started: Instant,
}

impl Pace {
    pub fn new(fixed: Option<f32>) -> Self {
        let (bytes_per_second, is_fixed) = (fixed.unwrap_or(0.0), fixed.is_some());
        Self { bytes_per_second, is_fixed, bytes_before: 0, busy: Duration::ZERO, started: Instant::now() }
    }

    /// A routine of decoding with these arguments has taken so long. Those on cold weights count.
    pub fn note(&mut self, program: &Program, args: &[Slice], took: Duration) {
        let mut buffers = args.iter().map(|arg| program.buffer(arg.buffer));
        if buffers.any(|buffer| (buffer.home, buffer.contents) == (Home::Pinned, Contents::Section)) {
            self.busy += took;
        }
    }

    /// Ends an interval, by which the CPU has read so much since loading.
    fn settle(&mut self, all_bytes: u64, lasted: Duration) {
        let (bytes, before) = (all_bytes - self.bytes_before, self.bytes_per_second);
        let seen = bytes as f32 / self.busy.as_secs_f32();
        self.bytes_per_second = match bytes {
            _ if lasted >= MEMORY => 0.0,
            0 => FASTEST.min(RECOVERY * before),
            _ if before == 0.0 => seen,
            _ => (seen * before).sqrt(),
        };
        (self.bytes_before, self.busy, self.started) = (all_bytes, Duration::ZERO, Instant::now());
    }
}

impl Engine {
    /// Comes before a step.
    pub(super) fn follow_pace(&mut self) -> Result<(), String> {
        let Pace { is_fixed, busy, started, .. } = self.pace;
        let lasted = started.elapsed();
        if !is_fixed && lasted >= if busy.is_zero() { MEMORY } else { INTERVAL } {
            let traffic = self.expert_traffic().map_err(|error| error.to_string())?;
            self.pace.settle(traffic.unwrap_or_default().cpu_bytes, lasted);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_cpu_that_slows_and_tries_one_that_had_no_work() {
        let (mut pace, mut all_bytes) = (Pace::new(None), 0);
        let mut after = |bytes: u64, intervals: usize| {
            for _ in 0..intervals {
                (pace.busy, all_bytes) = (Duration::from_millis(100), all_bytes + bytes);
                pace.settle(all_bytes, INTERVAL);
            }
            (pace.bytes_per_second / 1e9).round()
        };
        assert_eq!(after(0, 3), 0.0);
        assert_eq!(after(4_000_000_000, 1), 40.0);
        assert_eq!(after(1_000_000_000, 1), 20.0);
        assert_eq!(after(200_000_000, 6), 2.0);
        assert_eq!(after(0, 7), 10.0);
        assert_eq!(after(0, 1000), 1000.0);
        pace.settle(all_bytes + 1, MEMORY);
        assert_eq!(pace.bytes_per_second, 0.0);
    }
}
