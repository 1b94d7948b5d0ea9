//! Divides the host memory that reuse may take between parked pages and checkpoints.

use artifact::ByteSize;

use crate::{Footprint, Limits};

const MOST_DEFAULT_BYTES: u64 = 4 << 30;
/// Every prompt is compared with each checkpoint's tokens.
const MOST_CHECKPOINTS: usize = 64;
/// By default, parked pages amount to at most this many caches. For a cache that is itself in host memory, it is one.
const PARKED_CACHES: usize = 8;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Budget {
    pub pages: usize,
    pub checkpoints: usize,
}

/// A quarter of what is `available`, or 1 GiB if that is unknown.
pub fn default_host_cache_bytes(available: Option<u64>) -> u64 {
    available.map_or(1 << 30, |bytes| bytes / 4).min(MOST_DEFAULT_BYTES)
}

impl Budget {
    pub fn new(given: Option<u64>, available: Option<u64>, limits: &Limits, footprint: &Footprint) -> Self {
        let bytes = given.or(footprint.reuse_bytes.map(|bytes| bytes.min(MOST_DEFAULT_BYTES)));
        let bytes = bytes.unwrap_or(default_host_cache_bytes(available));
        let fit = |bytes: u64, each: usize| bytes.checked_div(each as u64).unwrap_or(0) as usize;
        // Without checkpoints hardly any page can be reused, so the first two come before all pages.
        let Footprint { page_bytes, state_bytes, .. } = *footprint;
        let checkpoints = fit(bytes / 2, state_bytes).clamp(fit(bytes, state_bytes).min(2), MOST_CHECKPOINTS);
        if limits.slots > 0 && checkpoints == 0 {
            let (bytes, needed) = (ByteSize(bytes), ByteSize(state_bytes as u64));
            tracing::warn!(
                "{bytes} of host memory cannot hold a checkpoint of {needed}, so most prompts will be read from their \
                 start; free some memory, or raise --host-cache"
            );
        }
        let pages = fit(bytes - (checkpoints * state_bytes) as u64, page_bytes);
        let caches = if footprint.is_cache_on_host { 1 } else { PARKED_CACHES };
        Budget { pages: if given.is_some() { pages } else { pages.min(caches * limits.pages) }, checkpoints }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_divided_within_its_bound() {
        let limits = Limits {
            vocabulary: 9,
            context: 99,
            pages: 100,
            page_tokens: 32,
            slots: 4,
            decode_rows: 8,
            prefill_rows: 64,
            long_rows: 64,
            long_above: 64,
        };
        let divide = |given: Option<u64>, available_mib: u64, state_mib: usize, is_cache_on_host| {
            let footprint = Footprint {
                reuse_bytes: None,
                page_bytes: 1 << 20,
                state_bytes: state_mib << 20,
                is_cache_on_host,
                gpu_bytes: vec![],
            };
            let budget = Budget::new(given.map(|mib| mib << 20), Some(available_mib << 20), &limits, &footprint);
            (budget.pages, budget.checkpoints)
        };
        assert_eq!(divide(None, 4096, 64, false), (512, 8));
        assert_eq!(divide(None, 1 << 20, 64, false), (800, 32));
        assert_eq!(divide(None, 1 << 20, 0, true), (100, 0));
        assert_eq!(divide(Some(130), 0, 64, true), (2, 2));
        assert_eq!(divide(Some(0), 4096, 64, false), (0, 0));
    }
}
