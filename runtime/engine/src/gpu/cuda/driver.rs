//! Owning wrappers over the few calls of the CUDA driver API that the engine makes.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};

pub(super) type Result<T = ()> = std::result::Result<T, String>;

/// Calls the driver, and names the call if it fails. Each use stands in an `unsafe` block that gives the reason.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::gpu::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(function: &str, status: CUresult) -> Result {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(status);
    let meaning = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    let remedy = match status {
        CUresult::CUDA_ERROR_LAUNCH_TIMEOUT => {
            "; the system reset the card, since it kept the display waiting, so restart with a shorter --ctx"
        }
        _ => "",
    };
    Err(format!("{meaning} ({function} gave code {}){remedy}", status as u32))
}

/// A hold on a card's primary context. The driver's handles are valid on any thread that has made it current.
pub(super) struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: the driver API is thread-safe.
unsafe impl Send for Context {}
// SAFETY: the driver API is thread-safe.
unsafe impl Sync for Context {}

impl Context {
    /// The driver must have been initialised.
    pub fn new(number: usize) -> Result<Arc<Self>> {
        let (mut device, mut raw) = (0, null_mut());
        // SAFETY: both calls only write their first argument.
        unsafe {
            call!(cuDeviceGet(&mut device, number as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Arc::new(Self { device, raw }))
    }

    pub fn enter(&self) -> Result {
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        self.enter()?;
        // SAFETY: the call only writes its arguments.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the one retain in `new`, and every resource of the context holds an `Arc` of it.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// Declares a type that owns one of the driver's handles.
macro_rules! resource {
    ($(#[$doc:meta])* $name:ident($raw:ty), $destroy:ident) => {
        $(#[$doc])*
        pub(super) struct $name {
            context: Arc<Context>,
            raw: $raw,
        }

        // SAFETY: the driver API is thread-safe.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: the handle is live and owned here. Nothing can be done about a failure.
                let _ = self.context.enter().and_then(|()| unsafe { call!($destroy(self.raw)) });
            }
        }
    };
}

resource!(Memory(sys::CUdeviceptr), cuMemFree_v2);
resource!(
    /// Keeps host memory pinned.
    Pin(*mut c_void),
    cuMemHostUnregister
);
resource!(Module(sys::CUmodule), cuModuleUnload);
resource!(Event(sys::CUevent), cuEventDestroy_v2);
resource!(Stream(sys::CUstream), cuStreamDestroy_v2);
resource!(Graph(sys::CUgraphExec), cuGraphExecDestroy);

// SAFETY: a shared reference only gives out the address.
unsafe impl Sync for Memory {}

impl Memory {
    /// The zeros are there for whatever runs on `stream`, and for everything once it has finished.
    pub fn zeroed(stream: &Stream, len_bytes: usize) -> Result<Self> {
        let (mut raw, len_bytes) = (0, len_bytes.max(1).next_multiple_of(256));
        stream.entered()?;
        // SAFETY: the call only writes its first argument.
        unsafe { call!(cuMemAlloc_v2(&mut raw, len_bytes))? };
        let memory = Self { context: stream.context.clone(), raw };
        // SAFETY: the allocation has this size.
        unsafe { stream.clear(raw, len_bytes) }.map(|()| memory)
    }

    pub fn address(&self) -> u64 {
        self.raw
    }
}

impl Pin {
    /// Pins host memory for all cards.
    ///
    /// # Safety
    /// The memory must be anonymous and writable, and outlive the pin.
    pub unsafe fn new(context: &Arc<Context>, start: *mut u8, len_bytes: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        context.enter()?;
        // SAFETY: the caller vouches for the memory.
        unsafe { call!(cuMemHostRegister_v2(start.cast(), len_bytes.max(1).next_multiple_of(4096), flags))? };
        Ok(Self { context: context.clone(), raw: start.cast() })
    }

    /// Where a card's kernels find the memory.
    pub fn address_on(&self, context: &Context) -> Result<u64> {
        let mut address = 0;
        context.enter()?;
        // SAFETY: the memory is pinned, and the call only writes its first argument.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, self.raw, 0)) }.map(|()| address)
    }
}

/// A kernel, which is valid while its module lives.
#[derive(Clone, Copy)]
pub(super) struct Function(sys::CUfunction);

// SAFETY: the driver API is thread-safe.
unsafe impl Send for Function {}

impl Function {
    /// From Volta on, a kernel that finds a processor idle sets how much of its cache is shared memory, and others that need more
    /// wait for its end. With this, it leaves room for any. An older card has no such choice, and may refuse the hint.
    pub fn leaving_shared_memory(self) -> Self {
        let percent = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the kernel's module is live, and the attribute is only a hint.
        let _ = unsafe { call!(cuFuncSetAttribute(self.0, percent, 100)) };
        self
    }
}

impl Module {
    pub fn new(context: &Arc<Context>, ptx: &str) -> Result<Self> {
        let (mut raw, ptx) = (null_mut(), CString::new(ptx).map_err(|e| e.to_string())?);
        context.enter()?;
        // SAFETY: the text ends in NUL and outlives the call.
        let status = unsafe { sys::cuModuleLoadData(&mut raw, ptx.as_ptr().cast()) };
        if status == CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION {
            return Err("the NVIDIA driver is too old for these kernels; update it".into());
        }
        check("cuModuleLoadData", status).map(|()| Self { context: context.clone(), raw })
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let (mut raw, name) = (null_mut(), CString::new(name).map_err(|e| e.to_string())?);
        self.context.enter()?;
        // SAFETY: the module is live, and the name ends in NUL.
        unsafe { call!(cuModuleGetFunction(&mut raw, self.raw, name.as_ptr())) }.map(|()| Function(raw))
    }
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut raw = null_mut();
        context.enter()?;
        // SAFETY: the call only writes its first argument.
        unsafe { call!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        Ok(Self { context: context.clone(), raw })
    }

    pub fn wait(&self) -> Result {
        self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// Its kernels take the next room on a processor. Otherwise they wait until all of a running kernel's workgroups have started.
    pub fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, -1)
    }

    /// A lower number comes first, and the driver clamps it to what the card has.
    fn with_priority(context: &Arc<Context>, priority: i32) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        context.enter()?;
        // SAFETY: the call only writes its first argument.
        unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, priority))? };
        Ok(Self { context: context.clone(), raw })
    }

    fn entered(&self) -> Result<sys::CUstream> {
        self.context.enter().map(|()| self.raw)
    }

    /// # Safety
    /// `args` must be the kernel's 64-bit parameters, and the memory that it reaches must be its alone until it ends.
    pub unsafe fn launch(&self, function: Function, [x, y, z]: [u32; 3], threads: u32, args: &mut [u64]) -> Result {
        let mut args: Vec<*mut c_void> = args.iter_mut().map(|arg| std::ptr::from_mut(arg).cast()).collect();
        // SAFETY: the driver copies the arguments before it returns, and the caller vouches for their meaning.
        unsafe {
            call!(cuLaunchKernel(function.0, x, y, z, threads, 1, 1, 0, self.entered()?, args.as_mut_ptr(), null_mut()))
        }
    }

    /// # Safety
    /// Both ranges must be valid. Memory that is not pinned is read before this returns, and pinned memory later.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len_bytes: usize) -> Result {
        // SAFETY: the caller vouches for both ranges.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), len_bytes, self.entered()?)) }
    }

    /// # Safety
    /// The device's range must be valid.
    pub unsafe fn download(&self, from: u64, to: &mut [u8]) -> Result {
        // SAFETY: `to` is as long, and stays borrowed until the copy is done.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.entered()?))? };
        self.finish()
    }

    /// # Safety
    /// The GPU has so many bytes at `start`.
    pub unsafe fn clear(&self, start: u64, len_bytes: usize) -> Result {
        // SAFETY: the caller's.
        unsafe { call!(cuMemsetD8Async(start, 0, len_bytes, self.entered()?)) }
    }

    pub fn signal(&self, event: &Event) -> Result {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(event.raw, self.entered()?)) }
    }

    pub fn wait(&self, event: &Event) -> Result {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.entered()?, event.raw, 0)) }
    }

    pub fn finish(&self) -> Result {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.entered()?)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.entered()?) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Windows's driver gathers launches, and sends them to the card only when it is asked about them.
    pub fn flush(&self) -> Result {
        if system::has_wddm() { self.is_idle().map(drop) } else { Ok(()) }
    }

    /// Records what `submit` queues on this stream, and on those that it makes wait for this one. Gives nothing if the card
    /// has no room for the graph.
    pub fn record(&self, submit: impl FnOnce() -> Result) -> Result<Option<Graph>> {
        let had_room = |function: &str, status: CUresult| match status {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(false),
            status => check(function, status).map(|()| true),
        };
        let (mut graph, mut raw) = (null_mut(), null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, the capture is ended even after a failure, and its graph is used only before it
        // is destroyed.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.entered()?, mode))?;
            let submitted = submit();
            let ended = call!(cuStreamEndCapture(self.entered()?, &mut graph));
            let made = submitted.and(ended).and_then(|()| {
                had_room("cuGraphInstantiateWithFlags", sys::cuGraphInstantiateWithFlags(&mut raw, graph, 0))
            });
            if !graph.is_null() {
                call!(cuGraphDestroy(graph))?;
            }
            if !made? {
                return Ok(None);
            }
            let graph = Graph { context: self.context.clone(), raw };
            // Uploading takes the graph's device memory now, and not at its first use.
            Ok(had_room("cuGraphUpload", sys::cuGraphUpload(graph.raw, self.raw))?.then_some(graph))
        }
    }

    /// # Safety
    /// What held for the recorded launches and copies must still hold.
    pub unsafe fn replay(&self, graph: &Graph) -> Result {
        // SAFETY: both handles are live, and the caller vouches for the graph's memory.
        unsafe { call!(cuGraphLaunch(graph.raw, self.entered()?)) }
    }
}
