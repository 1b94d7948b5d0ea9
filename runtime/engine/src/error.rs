//! Why an artifact could not be loaded or run.

use artifact::{ArtifactError, ByteSize};

use crate::cpu::CpuError;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Artifact(#[from] ArtifactError),
    #[error(transparent)]
    Cpu(#[from] CpuError),
    #[error("the artifact was compiled for {target}, but {absence}; to run on the CPU, use `{command}`")]
    NoGpu { target: String, absence: NoGpu, command: String },
    #[error(
        "the artifact was compiled for {target}, which takes {needed}, but this machine has {found}; \
         compile it again with `{command}`"
    )]
    OtherHardware { target: String, needed: String, found: String, command: String },
    #[error("the artifact needs {needed} on {card} for {tokens} tokens of context, but only {free} is free; {remedy}")]
    OutOfGpuMemory { card: String, needed: ByteSize, free: ByteSize, tokens: usize, remedy: String },
    #[error("cannot allocate {needed} of host memory: {cause}; lower --ctx, or free some memory")]
    OutOfHostMemory { needed: ByteSize, cause: std::io::Error },
    #[error(
        "this artifact needs at least {needed} of RAM, and has {stated}; raise --ram, or lower --ctx or any --host-cache"
    )]
    TooLittleRam { stated: ByteSize, needed: ByteSize },
    #[error("{0}")]
    Setting(String),
    #[error("the GPU failed while loading: {0}")]
    Device(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoGpu {
    #[error("the NVIDIA driver ({}) is not installed", system::CUDA_LIBRARY)]
    NoDriver,
    #[error("the NVIDIA driver finds no card")]
    NoCard,
    #[error("the NVIDIA driver does not work: {0}")]
    Broken(String),
    #[error("Vulkan has nothing to run on, since {0}")]
    NoVulkan(String),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StepError {
    /// The rows were refused before anything ran.
    #[error("{0}")]
    Refused(String),
    /// A device failed, or the artifact changed. The cache's contents are lost, and later steps may fail too.
    #[error("{0}")]
    Fault(String),
}
