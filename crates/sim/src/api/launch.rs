//! Launching kernels. A launch that a real card would refuse fails here with the same code, and spoils nothing.

use super::function::Subject;
use super::*;
use crate::device::{MAX_BLOCK, MAX_GRID};
use crate::program::Kernel;
use crate::run::{Launch, nested};

/// The largest frame that a thread can have.
const MAX_LOCAL_BYTES: usize = 512 << 10;

/// The launch attributes that change what happens here. The rest are hints.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub cooperative: bool,
    pub cluster: Option<[u32; 3]>,
    updatable: Option<Handle>,
    /// Events to record. They fire when the kernel ends, which is as late as CUDA allows.
    events: [Option<Handle>; 2],
}

impl Attributes {
    pub unsafe fn of(config: &CUlaunchConfig) -> Result<Attributes> {
        let mut attributes = Attributes::default();
        list(config.attrs, config.numAttrs as usize)?.iter().try_for_each(|it| attributes.set(it.id, &it.value))?;
        Ok(attributes)
    }

    pub fn of_launch(launch: &Launch) -> Attributes {
        Attributes {
            cooperative: launch.cooperative,
            cluster: launch.cluster,
            updatable: launch.updatable,
            events: [None; 2],
        }
    }

    pub unsafe fn set(&mut self, id: CUlaunchAttributeID, value: &CUlaunchAttributeValue) -> Result {
        match id {
            CU_LAUNCH_ATTRIBUTE_COOPERATIVE => self.cooperative = value.cooperative != 0,
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                let size = value.clusterDim;
                self.cluster = Some([size.x, size.y, size.z]).filter(|size| *size != [0; 3]);
            }
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => self.events[0] = Some(value.programmaticEvent.event.addr()),
            CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => {
                self.events[1] = Some(value.launchCompletionEvent.event.addr())
            }
            CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE
                if value.deviceUpdatableKernelNode.deviceUpdatable != 0 =>
            {
                self.updatable.get_or_insert_with(state::new_handle);
            }
            _ => valid(id < CU_LAUNCH_ATTRIBUTE_MAX)?,
        }
        Ok(())
    }

    /// Gives a launch these attributes, if they suit it.
    pub fn apply(self, state: &State, mut launch: Launch) -> Result<Launch> {
        launch.cluster = Subject::of(&launch.function).cluster(state, self.cluster)?;
        launch.cooperative = self.cooperative;
        launch.updatable = self.updatable.inspect(|node| nested::allow_updates(*node));
        let divides = |size: [u32; 3]| launch.grid.iter().zip(size).all(|(grid, size)| grid.is_multiple_of(size));
        require(launch.cluster.is_none_or(divides), CUDA_ERROR_INVALID_CLUSTER_SIZE)?;
        require(!self.cooperative || launch.blocks() <= launch.capacity(), CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)?;
        Ok(launch)
    }
}

/// Copies a kernel's arguments, from either of the two forms.
unsafe fn arguments(kernel: &Kernel, pointers: *mut *mut c_void, mut extra: *mut *mut c_void) -> Result<Vec<u64>> {
    let mut words = vec![0u64; kernel.param_bytes().div_ceil(8)];
    let block = std::slice::from_raw_parts_mut(words.as_mut_ptr().cast::<u8>(), kernel.param_bytes());
    if extra.is_null() {
        for (param, pointer) in kernel.params.iter().zip(list(pointers, kernel.params.len())?) {
            block[param.offset..][..param.len_bytes].copy_from_slice(list(pointer.cast(), param.len_bytes)?);
        }
        return Ok(words);
    }
    valid(pointers.is_null())?;
    let (mut start, mut len) = (null_mut(), 0);
    loop {
        match (*extra).addr() as u32 {
            CU_LAUNCH_PARAM_END_AS_INT => break,
            CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => start = *extra.add(1),
            CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => len = get((*extra.add(1)).cast::<usize>())?,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        }
        extra = extra.add(2);
    }
    block.get_mut(..len).ok_or(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)?.copy_from_slice(list(start.cast(), len)?);
    Ok(words)
}

/// Checks a launch. `context` gives the context for a library's kernel.
pub unsafe fn prepare(
    state: &mut State,
    it: &CUDA_KERNEL_NODE_PARAMS,
    attributes: Attributes,
    context: impl FnOnce(&State) -> Result<Arc<Context>>,
) -> Result<Work> {
    let handle = if it.func.is_null() { it.kern.addr() } else { it.func.addr() };
    let function = super::module::function(state, handle, context)?;
    let (grid, block) = ([it.gridDimX, it.gridDimY, it.gridDimZ], [it.blockDimX, it.blockDimY, it.blockDimZ]);
    let (kernel, dynamic_shared_bytes) = (function.kernel(), it.sharedMemBytes as usize);
    let within = |size: [u32; 3], most: [u32; 3]| size.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
    // As NVIDIA's driver does, it takes a block of one thread to ask for the block that the kernel requires.
    let block = kernel.required_block.filter(|_| block == [1; 3]).unwrap_or(block);
    valid(within(grid, MAX_GRID) && within(block, MAX_BLOCK) && kernel.required_block.is_none_or(|it| it == block))?;
    valid(Subject::of(&function).admits(state, block.iter().product::<u32>().into(), dynamic_shared_bytes)?)?;
    valid(kernel.local_bytes <= MAX_LOCAL_BYTES)?;
    if let Some(obstacle) = kernel.obstacle.as_ref().filter(|_| !crate::config().skip_unknown_kernels) {
        let line = format!("outboard: the simulated GPU cannot run {}: {obstacle}\n", kernel.name.to_string_lossy());
        crate::say(libc::STDERR_FILENO, line.as_bytes());
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    let params = arguments(kernel, it.kernelParams, it.extra)?;
    let launch = Launch::plain(function, grid, block, dynamic_shared_bytes, params);
    Ok(Work::Kernel(Arc::new(attributes.apply(state, launch)?)))
}

unsafe fn launch(
    func: CUfunction,
    [gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes]: [c_uint; 7],
    stream: CUstream,
    (kernelParams, extra): (*mut *mut c_void, *mut *mut c_void),
    attributes: Attributes,
) -> Result {
    let mut state = enter()?;
    let (stream, context) = state.stream(stream.addr())?;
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
    let is_foreign =
        state.functions.get(func.addr()).is_ok_and(|it| it.instance.context.handle != context.home().handle);
    require(!is_foreign, CUDA_ERROR_INVALID_HANDLE)?;
    valid(attributes.updatable.is_none() || state.is_capturing(stream)?)?;
    let work = prepare(&mut state, &params, attributes, |_| Ok(context))?;
    state.submit(stream, work)?;
    attributes.events.into_iter().flatten().try_for_each(|event| state.record_event(event, stream, false))
}

pub unsafe fn cuLaunchKernel(
    function: CUfunction,
    gx: c_uint,
    gy: c_uint,
    gz: c_uint,
    bx: c_uint,
    by: c_uint,
    bz: c_uint,
    shared: c_uint,
    stream: CUstream,
    pointers: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    launch(function, [gx, gy, gz, bx, by, bz, shared], stream, (pointers, extra), Attributes::default())
}

pub unsafe fn cuLaunchCooperativeKernel(
    function: CUfunction,
    gx: c_uint,
    gy: c_uint,
    gz: c_uint,
    bx: c_uint,
    by: c_uint,
    bz: c_uint,
    shared: c_uint,
    stream: CUstream,
    pointers: *mut *mut c_void,
) -> Result {
    let attributes = Attributes { cooperative: true, ..Attributes::default() };
    launch(function, [gx, gy, gz, bx, by, bz, shared], stream, (pointers, null_mut()), attributes)
}

pub unsafe fn cuLaunchKernelEx(
    config: *const CUlaunchConfig,
    function: CUfunction,
    pointers: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Result {
    let it = get(config)?;
    let shape = [it.gridDimX, it.gridDimY, it.gridDimZ, it.blockDimX, it.blockDimY, it.blockDimZ, it.sharedMemBytes];
    launch(function, shape, it.hStream, (pointers, extra), Attributes::of(&it)?)
}
