//! Launching kernels. A launch that a real GPU would refuse fails here with the same code, and harms no other work.
//!
//! # Safety
//! The `unsafe` functions here require *valid arguments* for the kernel: `kernelParams` and `extra` must be as
//! [`outboard_abi::params::gather`] requires.
#![allow(unsafe_code)]

use zerocopy::IntoBytes;

use super::module::resolve_function;
use super::*;
use crate::capture::EventUse;
use crate::device::{MAX_BLOCK, MAX_GRID, is_within};
use crate::program::Kernel;
use crate::run::{Launch, device_runtime};

/// The most local memory that a thread can have.
pub const MAX_LOCAL_BYTES: usize = 512 << 10;

/// The launch attributes that change what happens here. The simulator ignores the others.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    is_cooperative: bool,
    /// The size of the clusters that the launch asks for.
    pub cluster: Option<[u32; 3]>,
    device_node: Option<DeviceNodeId>,
    // Both events are recorded when the kernel ends, which is as late as CUDA allows.
    programmatic_event: Option<EventId>,
    completion_event: Option<EventId>,
}

impl Attributes {
    /// Reads the attributes of a caller's launch.
    ///
    /// # Safety
    /// `attrs` must be null or have `numAttrs` elements, each of whose values holds the member that its id names.
    pub unsafe fn of_config(config: &CUlaunchConfig) -> Result<Attributes> {
        let mut attributes = Attributes::default();
        // SAFETY: the caller vouches for the array.
        for attribute in unsafe { slice(config.attrs, config.numAttrs as usize) }? {
            // SAFETY: the caller vouches for each value.
            unsafe { attributes.set(attribute.id, &attribute.value) }?;
        }
        Ok(attributes)
    }

    /// Returns the attributes that a checked launch has.
    pub fn of_launch(launch: &Launch) -> Attributes {
        Attributes {
            is_cooperative: launch.is_cooperative,
            cluster: launch.cluster,
            device_node: launch.device_node,
            ..Attributes::default()
        }
    }

    /// Sets one attribute.
    ///
    /// # Safety
    /// `value` must hold the member that `id` names.
    pub unsafe fn set(&mut self, id: CUlaunchAttributeID, value: &CUlaunchAttributeValue) -> Result {
        // SAFETY: each arm reads the member that the id names, for which the caller vouches.
        unsafe {
            match id {
                CU_LAUNCH_ATTRIBUTE_COOPERATIVE => self.is_cooperative = value.cooperative != 0,
                CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                    let size = [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z];
                    self.cluster = (size != [0; 3]).then_some(size);
                }
                CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => {
                    self.programmatic_event = Some(value.programmaticEvent.event.into());
                }
                CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => {
                    self.completion_event = Some(value.launchCompletionEvent.event.into());
                }
                CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
                    if value.deviceUpdatableKernelNode.deviceUpdatable != 0 =>
                {
                    self.device_node.get_or_insert_with(DeviceNodeId::fresh);
                }
                _ => valid(id < CU_LAUNCH_ATTRIBUTE_MAX)?,
            }
        }
        Ok(())
    }

    /// Gives a launch these attributes, unless they do not suit its function or its grid.
    pub fn apply(self, state: &State, mut launch: Launch) -> Result<Launch> {
        launch.cluster = launch.function.cluster_size(state, self.cluster)?;
        launch.is_cooperative = self.is_cooperative;
        launch.device_node = self.device_node;
        if let Some(node) = self.device_node {
            device_runtime::allow_updates(node);
        }
        if let Some(cluster) = launch.cluster {
            let divides_grid = launch.grid.iter().zip(cluster).all(|(grid, cluster)| grid.is_multiple_of(cluster));
            require(divides_grid, CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
        }
        if self.is_cooperative {
            require(launch.block_count() <= launch.max_resident_blocks(), CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)?;
        }
        Ok(launch)
    }
}

/// Copies a kernel's arguments, from either of the two forms in which a launch gives them.
///
/// # Safety
/// `params` must have valid arguments for the kernel.
unsafe fn read_arguments(kernel: &Kernel, params: &CUDA_KERNEL_NODE_PARAMS) -> Result<Vec<u64>> {
    let layout = kernel.params.iter().map(|param| param.offset..param.offset + param.len_bytes);
    let mut bytes = Vec::new();
    // SAFETY: the caller vouches for the arguments, and the layout is the kernel's.
    unsafe { outboard_abi::params::gather(layout, params.kernelParams, params.extra, &mut bytes) }?;
    require(bytes.len() <= kernel.param_bytes(), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)?;
    let mut words = vec![0u64; kernel.param_bytes().div_ceil(8)];
    words.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
    Ok(words)
}

/// Fails, and prints why, if the simulator cannot run a kernel and is not set to skip such kernels.
fn check_supported(kernel: &Kernel) -> Result {
    let Some(reason) = &kernel.unsupported else { return Ok(()) };
    if crate::config().skip_unknown_kernels {
        return Ok(());
    }
    let line = format!("outboard: the simulated GPU cannot run {}: {reason}\n", kernel.name.to_string_lossy());
    crate::write_unbuffered(rustix::stdio::stderr(), line.as_bytes());
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Checks a launch. A library's kernel is loaded into `params.ctx`, or into the current context if that is null.
///
/// # Safety
/// `params` must have valid arguments for the kernel.
pub unsafe fn checked_launch(
    state: &mut State,
    params: &CUDA_KERNEL_NODE_PARAMS,
    attributes: Attributes,
) -> Result<Work> {
    let id = if params.func.is_null() { params.kern.into() } else { params.func.into() };
    let function = resolve_function(state, id, params.ctx.into())?;
    let kernel = function.kernel();
    let grid = [params.gridDimX, params.gridDimY, params.gridDimZ];
    let mut block = [params.blockDimX, params.blockDimY, params.blockDimZ];
    if let Some(required) = kernel.required_block {
        // As in NVIDIA's driver, a block of one thread stands for the block that the kernel requires.
        valid(block == required || block == [1; 3])?;
        block = required;
    }
    let dynamic_shared_bytes = params.sharedMemBytes as usize;
    valid(is_within(grid, MAX_GRID) && is_within(block, MAX_BLOCK))?;
    valid(function.allows_block(state, block.iter().product(), dynamic_shared_bytes)?)?;
    valid(kernel.local_bytes <= MAX_LOCAL_BYTES)?;
    check_supported(kernel)?;
    // SAFETY: the caller vouches for the arguments.
    let arguments = unsafe { read_arguments(kernel, params) }?;
    let launch = Launch::new(function, grid, block, dynamic_shared_bytes, arguments);
    Ok(Work::Kernel(Arc::new(attributes.apply(state, launch)?)))
}

/// Checks a launch, and gives it to a stream.
///
/// # Safety
/// `params` must have valid arguments for the kernel.
unsafe fn submit_launch(mut params: CUDA_KERNEL_NODE_PARAMS, stream: StreamId, attributes: Attributes) -> Result {
    let mut state = lock_state()?;
    let (stream, context) = state.resolve_stream(stream)?;
    if let Ok(function) = state.functions.get(params.func.into()) {
        require(function.instance.context.id == context.resource_owner().id, CUDA_ERROR_INVALID_HANDLE)?;
    }
    valid(attributes.device_node.is_none() || state.is_capturing(stream)?)?;
    params.ctx = context.id.into();
    // SAFETY: the caller vouches for the arguments.
    let work = unsafe { checked_launch(&mut state, &params, attributes) }?;
    state.submit(stream, work)?;
    for event in [attributes.programmatic_event, attributes.completion_event].into_iter().flatten() {
        state.record_event(event, stream, EventUse::Ordinary)?;
    }
    Ok(())
}

/// Launches a kernel.
///
/// # Safety
/// The arguments must be valid for the kernel.
pub unsafe fn cuLaunchKernel(
    func: CUfunction,
    gridDimX: c_uint,
    gridDimY: c_uint,
    gridDimZ: c_uint,
    blockDimX: c_uint,
    blockDimY: c_uint,
    blockDimZ: c_uint,
    sharedMemBytes: c_uint,
    stream: StreamId,
    kernelParams: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let params = CUDA_KERNEL_NODE_PARAMS {
        func,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        kernelParams,
        extra,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the arguments.
    unsafe { submit_launch(params, stream, Attributes::default()) }
}

/// Launches a kernel whose blocks may wait for each other, and so must all be resident at once.
///
/// # Safety
/// The arguments must be valid for the kernel.
pub unsafe fn cuLaunchCooperativeKernel(
    func: CUfunction,
    gridDimX: c_uint,
    gridDimY: c_uint,
    gridDimZ: c_uint,
    blockDimX: c_uint,
    blockDimY: c_uint,
    blockDimZ: c_uint,
    sharedMemBytes: c_uint,
    stream: StreamId,
    kernelParams: *mut *mut c_void,
) -> Result {
    let params = CUDA_KERNEL_NODE_PARAMS {
        func,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        kernelParams,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the arguments.
    unsafe { submit_launch(params, stream, Attributes { is_cooperative: true, ..Attributes::default() }) }
}

/// Launches a kernel with attributes.
///
/// # Safety
/// The arguments must be valid for the kernel, and `config` must be as [`Attributes::of_config`] requires.
pub unsafe fn cuLaunchKernelEx(
    config: In<CUlaunchConfig>,
    func: CUfunction,
    kernelParams: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let config = config.read()?;
    let CUlaunchConfig { gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, .. } = config;
    let params = CUDA_KERNEL_NODE_PARAMS {
        func,
        gridDimX,
        gridDimY,
        gridDimZ,
        blockDimX,
        blockDimY,
        blockDimZ,
        sharedMemBytes,
        kernelParams,
        extra,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the attributes and the arguments.
    unsafe { submit_launch(params, config.hStream.into(), Attributes::of_config(&config)?) }
}
