//! Owned handles over the CUDA driver. All but `Context` need a context entered on this thread, also to be dropped.

use crate::error::{Error, Result};
use cudarc::driver::sys::{self, CUresult};
use rustc_hash::FxHashMap;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// cudarc panics on a missing symbol, and the newest one used here is `cuEventElapsedTime_v2`.
const OLDEST_DRIVER: (i32, i32) = (12, 8);

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::checked(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

pub(crate) fn checked(call: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::Driver { call: call.into(), name: format!("{status:?}") }),
    }
}

/// Loads and initialises the driver, and gives its CUDA version.
pub(crate) fn start() -> Result<(i32, i32)> {
    static STARTED: OnceLock<Result<(i32, i32)>> = OnceLock::new();
    // SAFETY: no function is called before the library is known to be there.
    let start = || unsafe {
        if !sys::is_culib_present() {
            return Err(Error::NoGpu("no NVIDIA driver (libcuda.so.1) is installed".into()));
        }
        let mut number = 0;
        call!(cuDriverGetVersion(&mut number))
            .and(call!(cuInit(0)))
            .map_err(|cause| Error::NoGpu(cause.to_string()))?;
        let ((major, minor), (least_major, least_minor)) = ((number / 1000, number % 1000 / 10), OLDEST_DRIVER);
        if (major, minor) < OLDEST_DRIVER {
            let cause = format!("the driver is for CUDA {major}.{minor}, and {least_major}.{least_minor} is needed");
            return Err(Error::NoGpu(cause));
        }
        Ok((major, minor))
    };
    STARTED.get_or_init(start).clone()
}

pub(crate) fn device(ordinal: u32) -> Result<sys::CUdevice> {
    start()?;
    let mut device = 0;
    // SAFETY: the result goes to a live integer.
    let found = unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) };
    found.map(|()| device).map_err(|_| Error::NoGpu(format!("there is no GPU number {ordinal}")))
}

/// A device's primary context, which the CUDA runtime and PyTorch use too. It is kept until the process ends.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Context(usize);

/// While this lives, its context is the thread's current one.
pub(crate) struct Entered(PhantomData<*const ()>);

impl Context {
    pub fn primary(ordinal: u32) -> Result<Context> {
        static RETAINED: LazyLock<Mutex<FxHashMap<u32, Context>>> = LazyLock::new(Mutex::default);
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = retained.get(&ordinal) {
            return Ok(context);
        }
        let (device, mut context) = (device(ordinal)?, null_mut());
        // SAFETY: the result goes to a live pointer.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(*retained.entry(ordinal).or_insert(Context(context as usize)))
    }

    pub fn enter(self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxPushCurrent_v2(self.0 as sys::CUcontext)) }.map(|()| Entered(PhantomData))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made `self`.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

/// Device memory, 256-byte aligned. An empty allocation has an address too.
pub(crate) struct Memory {
    pub address: u64,
    pub bytes: u64,
}

impl Memory {
    pub fn new(bytes: u64) -> Result<Memory> {
        let (mut address, mut free) = (0, 0);
        // SAFETY: the results go to live integers.
        unsafe {
            match sys::cuMemAlloc_v2(&mut address, bytes.max(1) as usize) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    call!(cuMemGetInfo_v2(&mut free, &mut 0))?;
                    Err(Error::OutOfMemory { needed: bytes, free: free as u64 })
                }
                status => checked("cuMemAlloc", status).map(|()| Memory { address, bytes }),
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's own, and the driver first waits for work that may use it.
        unsafe { sys::cuMemFree_v2(self.address) };
    }
}

/// A stream that does not wait for the default one.
pub(crate) struct Stream(pub sys::CUstream);

impl Stream {
    pub fn new() -> Result<Stream> {
        let mut stream = null_mut();
        // SAFETY: the result goes to a live pointer.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Stream(stream))
    }

    /// Sets the first `bytes` of `memory`.
    pub fn fill(&self, memory: &Memory, bytes: u64, value: u8) -> Result<()> {
        match bytes.min(memory.bytes) {
            0 => Ok(()),
            // SAFETY: the range lies in the allocation.
            bytes => unsafe { call!(cuMemsetD8Async(memory.address, value, bytes as usize, self.0)) },
        }
    }

    pub fn upload(&self, bytes: &[u8]) -> Result<Memory> {
        let memory = Memory::new(bytes.len() as u64)?;
        if !bytes.is_empty() {
            // SAFETY: both ranges have this length, and the copy has ended before `bytes` can go away.
            unsafe {
                call!(cuMemcpyHtoDAsync_v2(memory.address, bytes.as_ptr().cast(), bytes.len(), self.0))?;
                call!(cuStreamSynchronize(self.0))?;
            }
        }
        Ok(memory)
    }

    pub fn download(&self, memory: &Memory) -> Result<Vec<u8>> {
        let mut bytes = vec![0; memory.bytes as usize];
        // SAFETY: both ranges have this length, and the copy has ended before `bytes` is used.
        unsafe {
            if !bytes.is_empty() {
                call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), memory.address, bytes.len(), self.0))?;
            }
            call!(cuStreamSynchronize(self.0))?;
        }
        Ok(bytes)
    }

    /// Waits for the queued work, but no longer than `patience`.
    pub fn wait(&self, patience: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            // SAFETY: the stream is live.
            match unsafe { sys::cuStreamQuery(self.0) } {
                CUresult::CUDA_ERROR_NOT_READY if start.elapsed() > patience => return Err(Error::Hang(patience)),
                CUresult::CUDA_ERROR_NOT_READY => std::thread::sleep(Duration::from_micros(20)),
                status => return checked("a kernel", status),
            }
        }
    }

    /// An event that happens when the work queued so far has ended.
    pub fn mark(&self) -> Result<Event> {
        let mut event = null_mut();
        // SAFETY: the result goes to a live pointer, and then the event is live.
        unsafe {
            call!(cuEventCreate(&mut event, 0))?;
            let event = Event(event);
            call!(cuEventRecord(event.0, self.0)).map(|()| event)
        }
    }

    /// Records what `work` queues on this stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Replay> {
        let (mut graph, mut replay) = (null_mut(), null_mut());
        // SAFETY: the capture is ended on every path, and the graph is destroyed once, after its last use.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let captured = work().and(call!(cuStreamEndCapture(self.0, &mut graph)));
            let made = captured.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut replay, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made.map(|()| Replay(replay))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is this value's own.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

pub(crate) struct Event(sys::CUevent);

impl Event {
    /// Both events must have happened.
    pub fn us_since(&self, earlier: &Event) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are live.
        unsafe { call!(cuEventElapsedTime_v2(&mut milliseconds, earlier.0, self.0)) }?;
        Ok(f64::from(milliseconds) * 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is this value's own.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

/// An instantiated CUDA graph.
pub(crate) struct Replay(sys::CUgraphExec);

impl Replay {
    /// # Safety
    /// The memory that the captured launches use must still be allocated.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { call!(cuGraphLaunch(self.0, stream.0)) }
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's own; the driver lets running launches of it end.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}
