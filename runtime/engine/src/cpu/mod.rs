//! Runs CPU routines: a JIT that compiles them for this machine, and threads that share their work items.

#[macro_use]
mod blocks;
mod errands;
mod isa;
mod lower;
mod machine;
mod native;
mod pool;
mod routines;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("PowerInfer runs on x86-64 and on 64-bit Arm");

pub(crate) use errands::{Errand, Move};
pub use isa::Isa;
pub(crate) use pool::Idlers;
pub use pool::{Crew, Pool};
pub use routines::Routines;

#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    #[error("POWERINFER_CPU is {0:?}; set it to portable, avx2, avx512 or neon, or unset it")]
    UnknownIsa(String),
    #[error("this CPU or this build lacks the {wanted} path; set POWERINFER_CPU to one of {available}, or unset it")]
    MissingIsa { wanted: String, available: String },
    #[error("cannot generate code for this CPU: {0}; use an x86-64 CPU with SSSE3, or a 64-bit Arm one")]
    UnsupportedHost(String),
    #[error("cannot compile the CPU routine {name}: {problem}")]
    Routine { name: String, problem: String },
    #[error("cannot make the CPU routines executable: {0}; allow this process to map executable memory")]
    Memory(String),
    #[error("cannot start {threads} threads: {problem}; choose another number with --threads")]
    Threads { threads: usize, problem: String },
}
