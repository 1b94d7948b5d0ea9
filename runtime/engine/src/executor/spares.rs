//! Keeps memory ready for saved pages or states.
//!
//! Every reply waits for a save, and the first touch of new memory takes longer than the copy into it. So after each
//! save, another thread touches as much for the next.

use std::thread::{Builder, JoinHandle};

/// Empty buffers of one size.
#[derive(Default)]
pub(super) struct Spares {
    ready: Vec<Vec<u8>>,
    coming: Option<JoinHandle<Vec<Vec<u8>>>>,
}

fn touched(len_bytes: usize) -> Vec<u8> {
    let mut buffer = std::hint::black_box(vec![1; len_bytes]);
    buffer.clear();
    buffer
}

impl Spares {
    /// It never waits: buffers that are not ready yet are plain new ones.
    pub fn take(&mut self, count: usize, len_bytes: usize) -> Vec<Vec<u8>> {
        let arrived = self.coming.take_if(|coming| coming.is_finished()).and_then(|coming| coming.join().ok());
        self.ready.extend(arrived.into_iter().flatten());
        let taken = (0..count).map(|_| self.ready.pop().unwrap_or_else(|| Vec::with_capacity(len_bytes))).collect();
        if let (None, missing @ 1..) = (&self.coming, count.saturating_sub(self.ready.len())) {
            self.coming = Builder::new().spawn(move || (0..missing).map(|_| touched(len_bytes)).collect()).ok();
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_empty_and_no_more_are_kept_than_a_save_takes() {
        let mut spares = Spares::default();
        for count in [3, 1, 4, 4, 2] {
            let taken = spares.take(count, 100);
            assert!(taken.len() == count && taken.iter().all(|buffer| buffer.is_empty() && buffer.capacity() >= 100));
            spares.ready.extend(spares.coming.take().into_iter().flat_map(|coming| coming.join().unwrap()));
            assert!((count..=4).contains(&spares.ready.len()));
        }
    }
}
