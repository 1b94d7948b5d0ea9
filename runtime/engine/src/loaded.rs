//! What the host and the GPUs take from an artifact to run its steps.

pub(crate) mod tiers;

use artifact::{Artifact, Capacity, Program, Slice};
use kernels_ir::{Kernel, Verified, verify};

use crate::LoadError;
use crate::host::HostMemory;
use tiers::{Allowance, Weights};

/// What every executor of steps needs.
pub(crate) struct Loaded {
    pub program: Program,
    pub capacity: Capacity,
    pub allowance: Allowance,
    pub weights: Weights,
    pub host: HostMemory,
}

impl Loaded {
    pub fn locate(&self, slice: Slice) -> std::ops::Range<usize> {
        self.program.locate(slice, self.capacity)
    }

    pub fn host_address(&self, slice: Slice) -> *mut u8 {
        self.host.address(slice.buffer, &self.locate(slice))
    }
}

pub(crate) fn verified<'a>(
    artifact: &Artifact,
    kernels: impl Iterator<Item = &'a Kernel>,
) -> Result<Vec<Verified>, LoadError> {
    kernels.map(|kernel| verify(kernel.clone()).map_err(|e| artifact.damaged(e).into())).collect()
}
