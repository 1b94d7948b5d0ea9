//! Compiles routines with Cranelift, and owns their code.

use std::sync::Mutex;

use cranelift_codegen::isa::OwnedTargetIsa;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Module, default_libcall_names};
use kernels_ir::{Extent, Verified};

use super::{CpuError, Isa, lower, machine};

/// Takes the parameters' addresses, the shared memory and the workgroup.
type Entry = unsafe extern "C" fn(*const *mut u8, *mut u8, u32, u32, u32);

pub struct Routines {
    routines: Vec<Routine>,
    isa: Isa,
    _code: Code,
}

/// Valid for as long as the [`Routines`] that it came from.
#[derive(Clone, Copy)]
pub(super) struct Routine {
    entry: Entry,
    grid: [u32; 3],
    pub params: usize,
    pub shared_bytes: usize,
}

/// Frees the machine code when dropped. The lock only makes it `Sync`.
struct Code(Mutex<Option<JITModule>>);

impl Routines {
    pub fn compile(kernels: &[Verified], isa: Isa) -> Result<Self, CpuError> {
        isa.require()?;
        machine::choose_prefetch_level();
        let mut module = JITModule::new(JITBuilder::with_isa(target(isa)?, default_libcall_names()));
        let routines = define_all(&mut module, kernels, isa);
        let code = Code(Mutex::new(Some(module)));
        Ok(Self { routines: routines?, isa, _code: code })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub(super) fn get(&self, index: usize) -> Routine {
        self.routines[index]
    }
}

impl Routine {
    /// Each item does one copy. It takes one argument: for each, where to, where from, and how many bytes.
    pub fn copying(copies: usize) -> Self {
        unsafe extern "C" fn copy(args: *const *mut u8, _: *mut u8, item: u32, _: u32, _: u32) {
            // SAFETY: whoever runs a routine vouches for its arguments.
            unsafe {
                let (to, from, len_bytes) = *(*args).cast::<super::errands::Move>().add(item as usize);
                to.copy_from_nonoverlapping(from, len_bytes);
            }
        }
        Self { entry: copy, grid: [copies as u32, 1, 1], params: 1, shared_bytes: 0 }
    }

    pub fn items(&self) -> usize {
        self.grid.iter().map(|&len| len as usize).product()
    }

    /// # Safety
    ///
    /// See [`super::Crew::run`]. `shared` has `shared_bytes`, and the code is still loaded.
    pub unsafe fn call(&self, args: *const *mut u8, shared: *mut u8, item: usize) {
        let [x, y, _] = self.grid.map(|len| len as usize);
        // SAFETY: the caller's.
        unsafe { (self.entry)(args, shared, (item % x) as u32, (item / x % y) as u32, (item / x / y) as u32) }
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        if let Ok(module) = self.0.get_mut()
            && let Some(module) = module.take()
        {
            // SAFETY: a routine runs only during `Crew::run`, which borrows the `Routines` that own this code.
            unsafe { module.free_memory() };
        }
    }
}

fn target(isa: Isa) -> Result<OwnedTargetIsa, CpuError> {
    let unsupported = |problem: &dyn std::fmt::Display| CpuError::UnsupportedHost(problem.to_string());
    let mut flags = settings::builder();
    // Block operations are already scheduled by their source, and the optimiser only adds to the registers they need.
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    let choices = [("opt_level", "none"), ("is_pic", "false"), ("enable_verifier", verify)];
    // Windows grows a stack only a page at a time, so a large frame has to touch each in turn.
    for (name, value) in choices.into_iter().chain([("enable_probestack", "true"), ("probestack_strategy", "inline")]) {
        flags.set(name, value).map_err(|error| unsupported(&error))?;
    }
    let baseline = cfg!(target_arch = "x86_64") && isa == Isa::Portable;
    let mut builder = cranelift_native::builder_with_options(!baseline).map_err(|error| unsupported(&error))?;
    for extension in if baseline { sse_extensions()? } else { vec![] } {
        builder.enable(extension).map_err(|error| unsupported(&error))?;
    }
    builder.finish(settings::Flags::new(flags)).map_err(|error| unsupported(&error))
}

/// Cranelift's names for what the portable path uses of an x86 CPU.
fn sse_extensions() -> Result<Vec<&'static str>, CpuError> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("ssse3") {
        let sse41 = is_x86_feature_detected!("sse4.1").then_some("has_sse41");
        return Ok(["has_sse3", "has_ssse3"].into_iter().chain(sse41).collect());
    }
    Err(CpuError::UnsupportedHost("it lacks SSSE3".to_owned()))
}

fn define_all(module: &mut JITModule, kernels: &[Verified], isa: Isa) -> Result<Vec<Routine>, CpuError> {
    let named = |kernel: &Verified| {
        define(module, kernel, isa).map_err(|problem| CpuError::Routine { name: kernel.name.clone(), problem })
    };
    let ids = kernels.iter().map(named).collect::<Result<Vec<_>, _>>()?;
    module.finalize_definitions().map_err(|error| CpuError::Memory(error.to_string()))?;
    let routine = |(kernel, id): (&Verified, FuncId)| Routine {
        // SAFETY: `lower::routine` gave the function this signature, in the platform's calling convention.
        entry: unsafe { std::mem::transmute::<*const u8, Entry>(module.get_finalized_function(id)) },
        grid: kernel.shape.grid,
        params: kernel.params.len(),
        shared_bytes: kernel.shared_bytes as usize,
    };
    Ok(kernels.iter().zip(ids).map(routine).collect())
}

fn define(module: &mut JITModule, kernel: &Verified, isa: Isa) -> Result<FuncId, String> {
    if kernel.shape.threads != 1 {
        return Err("it was built for a GPU; compile the model again".to_owned());
    }
    let is_too_large = |extent: Extent| match extent {
        Extent::Bytes(len) => len > 1 << 32,
        Extent::Items { count, item_bytes } => u64::from(count) * u64::from(item_bytes) > 1 << 32,
        Extent::PerPage(_) | Extent::PerSlot(_) | Extent::Table => false,
    };
    if let Some(param) = kernel.params.iter().find(|param| is_too_large(param.extent)) {
        return Err(format!("{} is over 4 GiB, past what its offsets reach; use a smaller type for it", param.name));
    }
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    lower::routine(FunctionBuilder::new(&mut context.func, &mut scratch), kernel, isa)?
        .finalize(module.target_config());
    let id = module.declare_anonymous_function(&context.func.signature).map_err(|error| error.to_string())?;
    module.define_function(id, &mut context).map_err(|error| format!("{error:?}"))?;
    Ok(id)
}
