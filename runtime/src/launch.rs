//! Launches a compiled plan, exactly as the printed launcher does.

use crate::compile::{Binary, Compiled, Cubin, Grid, Launches};
use crate::driver::{Context, Memory, Stream, call};
use crate::error::{Error, Result};
use cudarc::driver::sys::{self, CUfunction_attribute::*, CUlaunchAttributeID::*};
use rustc_hash::FxHashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Duration;
use superopt_codegen::cuda::ENTRY;
use superopt_ir::array::Array;
use superopt_ir::launch::{Buffer, WORKSPACE_ALIGNMENT};
use superopt_ir::program::Tensor;
use superopt_ir::target::{DEFAULT_SHARED_BYTES, PORTABLE_CLUSTER};
use superopt_ir::thread::TensorMap;

/// A kernel on a device. It is never unloaded, since a caller's CUDA graph may hold it for any length of time.
#[derive(Clone, Copy)]
pub(crate) struct Function(usize);

impl Function {
    /// `context` must be the current one.
    pub fn load(context: Context, cubin: &Cubin, name: &'static str, grid: Grid) -> Result<Function> {
        type Key = (Context, Cubin, &'static str, Grid);
        static LOADED: LazyLock<Mutex<FxHashMap<Key, Function>>> = LazyLock::new(Mutex::default);
        let (mut loaded, key) =
            (LOADED.lock().unwrap_or_else(PoisonError::into_inner), (context, cubin.clone(), name, grid));
        if let Some(&function) = loaded.get(&key) {
            return Ok(function);
        }
        let name = CString::new(name).unwrap_or_default();
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the image is a whole cubin from NVRTC, which the table keeps alive, and the results go to live pointers.
        unsafe {
            call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            if grid.shared_bytes > DEFAULT_SHARED_BYTES {
                let bytes = grid.shared_bytes as i32;
                call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes))?;
            }
            if grid.cluster > PORTABLE_CLUSTER {
                call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))?;
            }
        }
        Ok(*loaded.entry(key).or_insert(Function(function as usize)))
    }

    /// The most blocks in a cluster, with this grid's threads and shared memory. The context must be current.
    pub fn largest_cluster(self, grid: Grid) -> Result<u64> {
        let (config, mut blocks) = (configuration(grid, &mut [], null_mut()), 0);
        // SAFETY: the function is loaded, and the result goes to a live integer.
        unsafe { call!(cuOccupancyMaxPotentialClusterSize(&mut blocks, self.0 as sys::CUfunction, &config)) }?;
        Ok(blocks as u64)
    }

    /// # Safety
    /// `arguments` must point to values of the kernel's parameter types, with which it stays in allocated memory.
    pub unsafe fn launch(self, grid: Grid, arguments: &mut [*mut c_void], stream: sys::CUstream) -> Result<()> {
        let attribute = |id, words: &[u32]| {
            let mut pad = [0; 64];
            let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
            pad.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = byte as _);
            sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad } }
        };
        let mut attributes = Vec::new();
        if grid.cluster > 1 {
            attributes.push(attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[grid.cluster, 1, 1]));
        }
        if grid.dependent {
            attributes.push(attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
        }
        let config = configuration(grid, &mut attributes, stream);
        // SAFETY: the configuration and its attributes outlive the call, and the caller vouches for the arguments.
        unsafe { call!(cuLaunchKernelEx(&config, self.0 as sys::CUfunction, arguments.as_mut_ptr(), null_mut())) }
    }
}

fn configuration(grid: Grid, attributes: &mut [sys::CUlaunchAttribute], stream: sys::CUstream) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: grid.blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: grid.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_bytes,
        hStream: stream,
        attrs: if attributes.is_empty() { null_mut() } else { attributes.as_mut_ptr() },
        numAttrs: attributes.len() as u32,
    }
}

/// The device addresses of one call.
#[derive(Clone, Copy)]
pub struct Pointers<'a> {
    /// If any is frozen, the prepared buffer follows them.
    pub inputs: &'a [u64],
    pub outputs: &'a [u64],
    pub workspace: u64,
}

/// A plan whose kernels are on a device.
pub struct Loaded {
    context: Context,
    pub(crate) plan: Compiled,
    functions: Vec<Function>,
}

impl Loaded {
    pub fn new(plan: Compiled, ordinal: u32) -> Result<Loaded> {
        let context = Context::primary(ordinal)?;
        let _entered = context.enter()?;
        let load = |binary: &Binary| Function::load(context, &binary.cubin, ENTRY, binary.grid);
        Ok(Loaded { context, functions: plan.binaries.iter().map(load).collect::<Result<_>>()?, plan })
    }

    /// Queues the kernels. It never allocates device memory or synchronises, so it can be captured.
    ///
    /// # Safety
    /// The pointers must be to device memory of the plan's sizes that stays allocated until the kernels end, and
    /// `stream` must be null or a stream of this device's primary context.
    pub unsafe fn launch(&self, pointers: Pointers, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.launch_at(&[], pointers, stream) }
    }

    /// As `launch`, with a value for each of the plan's dims.
    ///
    /// # Safety
    /// As for `launch`, with tensors of the shapes that these sizes give.
    pub unsafe fn launch_at(&self, dims: &[u64], pointers: Pointers, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { self.launch_each(dims, pointers, stream, || Ok(())) }
    }

    /// As `launch_at`, and calls `queued` after each kernel.
    pub(crate) unsafe fn launch_each(
        &self,
        dims: &[u64],
        pointers: Pointers,
        stream: *mut c_void,
        queued: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (launches, [inputs, outputs]) = self.plan.at(dims)?;
        let (given, prepared) = match (self.plan.prepared_bytes(), pointers.inputs) {
            (None, all) => (all, 0),
            (Some(_), [given @ .., prepared]) if given.len() == inputs.len() => (given, *prepared),
            _ => return Err(Error::Argument(format!("expected {} inputs and the prepared buffer", inputs.len()))),
        };
        check_pointers("input", &inputs, given)?;
        check_pointers("output", &outputs, pointers.outputs)?;
        let mut pairs = self.plan.calling.in_place.iter();
        if let Some(pair) = pairs.find(|pair| pointers.outputs[pair.output] != pointers.inputs[pair.input]) {
            let (output, input) = (&outputs[pair.output].name, &inputs[pair.input].name);
            return Err(Error::Argument(format!("output {output:?} must have the address of input {input:?}")));
        }
        check_room("workspace", self.plan.workspace_bytes, pointers.workspace)?;
        // SAFETY: the caller makes the same promises.
        unsafe { self.queue(launches, dims, (pointers, prepared), stream, queued) }
    }

    /// Queues the work on the frozen inputs. It reads no others.
    ///
    /// # Safety
    /// As for `launch`, and `prepared` must have room for `prepared_bytes`.
    pub unsafe fn prepare(&self, inputs: &[u64], prepared: u64, stream: *mut c_void) -> Result<()> {
        let (launches, tensors) = (self.plan.calling.preparing(&self.plan.launches), &self.plan.inputs);
        if inputs.len() != tensors.len() {
            return Err(Error::Argument(format!("expected {} inputs, and got {}", tensors.len(), inputs.len())));
        }
        for buffer in launches.iter().flat_map(|(_, buffers)| buffers) {
            if let &Buffer::Input(input) = buffer {
                check_pointers("input", &tensors[input as usize..][..1], &[inputs[input as usize]])?;
            }
        }
        // SAFETY: these launches use only those inputs and the prepared buffer, which the caller vouches for.
        unsafe {
            self.queue(launches, &[], (Pointers { inputs, outputs: &[], workspace: 0 }, prepared), stream, || Ok(()))
        }
    }

    /// Nothing unless an input is frozen.
    pub fn prepared_bytes(&self) -> Option<u64> {
        self.plan.prepared_bytes()
    }

    unsafe fn queue(
        &self,
        launches: Launches,
        dims: &[u64],
        (pointers, prepared): (Pointers, u64),
        stream: *mut c_void,
        mut queued: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        check_room("prepared buffer", self.prepared_bytes().unwrap_or(0), prepared)?;
        let _entered = self.context.enter()?;
        for (position, buffers) in launches {
            let binary = &self.plan.binaries[*position];
            let address = |buffer: &Buffer| match *buffer {
                Buffer::Input(index) => pointers.inputs[index as usize],
                Buffer::Output(index) => pointers.outputs[index as usize],
                Buffer::Workspace { offset, .. } => pointers.workspace + offset,
                Buffer::Prepared { offset, .. } => prepared + offset,
            };
            let mut addresses: Vec<u64> = buffers.iter().map(address).collect();
            let maps = binary.maps.iter().map(|map| encode(&map.at(dims), addresses[map.buffer as usize]));
            let mut maps = maps.collect::<Result<Vec<_>>>()?;
            let mut arguments: Vec<*mut c_void> = addresses.iter_mut().map(|one| (&raw mut *one).cast()).collect();
            arguments.extend(maps.iter_mut().map(|map| (&raw mut *map).cast::<c_void>()));
            arguments.extend(dims.iter().map(|size| std::ptr::from_ref(size).cast_mut().cast::<c_void>()));
            // SAFETY: a kernel takes its buffers, its maps and the first few dims, which the driver only reads, and
            // the caller vouches for the memory.
            unsafe { self.functions[*position].launch(binary.grid, &mut arguments, stream.cast()) }?;
            queued()?;
        }
        Ok(())
    }

    /// Copies the inputs to the device, runs the plan over poisoned outputs, and copies those back.
    pub fn run(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        self.run_at(&[], inputs)
    }

    /// As `run`, with a value for each of the plan's dims.
    pub fn run_at(&self, dims: &[u64], inputs: &[Array]) -> Result<Vec<Array>> {
        let (_, [wanted, results]) = self.plan.at(dims)?;
        let fits = |(array, tensor): (&Array, &Tensor)| array.bytes.len() as u64 == tensor.bytes();
        if !inputs.iter().zip(&*wanted).all(fits) {
            return Err(Error::Argument("an input has the wrong size".into()));
        }
        let _entered = self.context.enter()?;
        let stream = Stream::new()?;
        let inputs = inputs.iter().map(|array| stream.upload(&array.bytes)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the inputs have the plan's sizes.
        let outputs = unsafe { self.call_afresh(dims, &addresses(&inputs), &stream) }?;
        let mut outputs = Vec::from_iter(&outputs);
        self.plan.calling.in_place.iter().for_each(|pair| outputs[pair.output] = &inputs[pair.input]);
        let array = |(memory, tensor): (&Memory, &Tensor)| {
            Ok(Array { shape: tensor.shape.clone(), dtype: tensor.dtype, bytes: stream.download(memory)? })
        };
        outputs.into_iter().zip(&*results).map(array).collect()
    }

    /// Prepares and calls over new, poisoned memory, and waits. An output that is updated in place is left in its input.
    ///
    /// # Safety
    /// The inputs must have the plan's sizes, and the context must be current.
    pub(crate) unsafe fn call_afresh(&self, dims: &[u64], inputs: &[u64], stream: &Stream) -> Result<Vec<Memory>> {
        let (_, [_, results]) = self.plan.at(dims)?;
        let outputs = results.iter().map(|tensor| Memory::new(tensor.bytes())).collect::<Result<Vec<_>>>()?;
        let workspace = Memory::new(self.plan.workspace_bytes)?;
        let prepared = self.prepared_bytes().map(Memory::new).transpose()?;
        for memory in outputs.iter().chain([&workspace]).chain(&prepared) {
            stream.fill(memory, memory.bytes, POISON)?;
        }
        let mut written = addresses(&outputs);
        self.plan.calling.in_place.iter().for_each(|pair| written[pair.output] = inputs[pair.input]);
        if let Some(prepared) = &prepared {
            // SAFETY: the allocations have the plan's sizes, and are freed only after the kernels.
            unsafe { self.prepare(inputs, prepared.address, stream.0.cast()) }?;
        }
        let inputs = [inputs, &addresses(prepared.as_slice())].concat();
        let pointers = Pointers { inputs: &inputs, outputs: &written, workspace: workspace.address };
        // SAFETY: the allocations have the plan's sizes, and are freed only after the kernels.
        unsafe { self.launch_at(dims, pointers, stream.0.cast()) }?;
        stream.wait(Duration::MAX).map(|()| outputs)
    }
}

fn addresses(all: &[Memory]) -> Vec<u64> {
    all.iter().map(|memory| memory.address).collect()
}

/// NaN in every float type.
pub(crate) const POISON: u8 = 0xFF;

fn check_room(role: &str, bytes: u64, address: u64) -> Result<()> {
    if bytes > 0 && (address == 0 || !address.is_multiple_of(WORKSPACE_ALIGNMENT)) {
        return Err(Error::Argument(format!("the {role} is null or not {WORKSPACE_ALIGNMENT}-byte aligned")));
    }
    Ok(())
}

fn check_pointers(role: &str, tensors: &[Tensor], pointers: &[u64]) -> Result<()> {
    if tensors.len() != pointers.len() {
        return Err(Error::Argument(format!("expected {} {role}s, and got {}", tensors.len(), pointers.len())));
    }
    let unusable = |&(tensor, &pointer): &(&Tensor, &u64)| pointer % 16 != 0 || pointer == 0 && tensor.elements() > 0;
    match tensors.iter().zip(pointers).find(unusable) {
        Some((tensor, _)) => Err(Error::Argument(format!("{role} {:?} is null or not 16-byte aligned", tensor.name))),
        None => Ok(()),
    }
}

fn encode(map: &TensorMap, tensor: u64) -> Result<sys::CUtensorMap> {
    use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
    let element = match map.element_bytes {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let swizzle = match map.swizzle_bytes {
        0 => CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
    let (extents, strides, box_extents) = (padded(&map.extents), padded(&map.stride_bytes), padded(&map.box_extents));
    // SAFETY: the driver refuses a rank above five, and the lists have at least that many entries.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut encoded,
            element,
            map.extents.len() as u32,
            (tensor + map.offset_bytes) as *mut c_void,
            extents.as_ptr(),
            strides[1..].as_ptr(),
            box_extents.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))
    }?;
    Ok(encoded)
}

fn padded<T: Copy + Default>(list: &[T]) -> [T; 6] {
    std::array::from_fn(|position| list.get(position).copied().unwrap_or_default())
}
