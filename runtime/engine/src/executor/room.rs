//! How much cache a load asks for, and whether the cards have room for that.

use artifact::{Artifact, Capacity, Program};
use kernels_ir::table::PAGE_TOKENS;

use super::{Engine, check_addressable};
use crate::{LoadError, Settings, gpu};

const MAX_SLOTS: usize = 256;

/// What a load would take.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub context: usize,
    pub host_bytes: u64,
    /// On all cards together.
    pub gpu_bytes: u64,
}

/// The context, and the room for it.
pub(super) fn wanted(program: &Program, settings: &Settings) -> Result<(usize, Capacity), LoadError> {
    let most = program.max_context;
    let context = settings.context.unwrap_or(program.capacity.tokens().min(most));
    if !(1..=most).contains(&context) && program.schedules.is_empty() {
        return Err(LoadError::Setting(format!("this model reads 1 to {most} tokens, not {context}; change --ctx")));
    } else if !(1..=most).contains(&context) {
        return Err(LoadError::Setting(format!(
            "this model's context is 1 to {most} tokens, not {context}; change --ctx, or ask \
             powerinfer-compile for it, which says whether --yarn can reach it"
        )));
    }
    let slots = match program.capacity.slots {
        0 => 0,
        planned => settings.parallel.unwrap_or(planned).clamp(1, MAX_SLOTS),
    };
    let capacity = Capacity { pages: program.capacity.pages.max(context.div_ceil(PAGE_TOKENS)), slots };
    check_addressable(program, capacity).map(|()| (context, capacity))
}

impl Engine {
    pub fn needs(artifact: &Artifact, settings: &Settings) -> Result<Needs, LoadError> {
        let program = artifact.program()?;
        let (context, capacity) = wanted(&program, settings)?;
        let gpu_bytes = (0..program.gpus.len()).map(|gpu| program.gpu_bytes(gpu, capacity)).sum();
        let ram = settings.ram.or(artifact.manifest().summary.stated.ram).unwrap_or(u64::MAX);
        let mapped = if program.schedules.is_empty() { program.mapped_bytes() } else { 0 };
        Ok(Needs { context, host_bytes: (program.host_bytes(capacity) + mapped).min(ram), gpu_bytes })
    }

    /// Whether a load would now be refused for want of free memory on a card.
    pub fn lacks_gpu_memory(artifact: &Artifact, settings: &Settings) -> bool {
        let choose = || {
            let program = artifact.program()?;
            gpu::choose(artifact, &program, wanted(&program, settings)?.1, &settings.devices)
        };
        matches!(choose(), Err(LoadError::OutOfGpuMemory { .. }))
    }
}
