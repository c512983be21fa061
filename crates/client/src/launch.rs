//! Launches. One that is plainly valid is queued. For any other the driver is asked, so that a bad launch fails at the
//! call, with the driver's own error, and is not sticky.

use std::ffi::c_void;

use outboard_protocol::calls::{Launch, attribute_names_event};

use crate::code::Function;
use crate::device::Device;
use crate::memo::Effect;
use crate::order::Scope;
use crate::prelude::*;
use crate::stream::Lane;

/// The stack that each thread has from the start, and the most that any GPU gives it.
const USUAL_STACK_BYTES: u64 = 1 << 10;
const MAX_STACK_BYTES: u64 = 512 << 10;

/// `kernelParams` and `extra`, as the program gave them.
#[derive(Clone, Copy)]
pub struct Params(pub *mut *mut c_void, pub *mut *mut c_void);

/// How many bytes of an attribute's value count. The rest is whatever was on the program's stack.
fn value_bytes(id: CUlaunchAttributeID) -> Outcome<usize> {
    Ok(match id {
        CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW => 28,
        CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT => 16,
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION | CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION => 12,
        CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT => 12,
        CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP => 2,

        ..CU_LAUNCH_ATTRIBUTE_MAX => 4,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    })
}

pub fn from_config(config: &CUlaunchConfig, function: Id) -> Outcome<Launch> {
    let mut attributes = Vec::new();
    for index in 0..config.numAttrs as usize {
        let CUlaunchAttribute { id, mut value, .. } = Items::inner(config.attrs).get(index)?;
        value.bytes_mut()[value_bytes(id)?..].fill(0);
        attributes.extend((id != CU_LAUNCH_ATTRIBUTE_IGNORE).then_some((id, Raw(value))));
    }
    let (grid, block) =
        ([config.gridDimX, config.gridDimY, config.gridDimZ], [config.blockDimX, config.blockDimY, config.blockDimZ]);
    Ok(Launch { function, grid, block, shared_bytes: config.sharedMemBytes, packed: false, attributes })
}

fn attribute<T: Plain>(launch: &Launch, which: CUlaunchAttributeID) -> Option<T> {
    launch.attributes.iter().find(|(id, _)| *id == which).map(|(_, value)| value.0.field(0))
}

fn is_within_limits(launch: &Launch, function: &Function, device: &Device) -> bool {
    let within =
        |sizes: [u32; 3], first| (0..3).all(|axis| (1..=device.limit(first + axis)).contains(&sizes[axis as usize]));
    let limit = |which| function.attribute(which).unwrap_or(0) as u32;
    within(launch.grid, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)
        && within(launch.block, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)
        && launch.block.iter().product::<u32>() <= limit(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        && launch.shared_bytes <= limit(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
}

/// What the driver's verdict depends on of the grid, for a launch that has attributes, clusters or a required block.
/// `None` for a plain one.
fn judged_grid(launch: &Launch, function: &Function) -> Option<[u32; 3]> {
    let required =
        [0, 1, 2].map(|axis| function.attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis).unwrap_or(0) as u32);
    if launch.attributes.is_empty()
        && !function.restricts_block
        && required == [0; 3]
        && function.attribute(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET).unwrap_or(0) == 0
    {
        return None;
    }
    let whole = attribute::<u32>(launch, CU_LAUNCH_ATTRIBUTE_COOPERATIVE).is_some_and(|cooperative| cooperative != 0);
    let clusters = attribute(launch, CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION).filter(|sizes| *sizes != [0; 3]);
    let clusters: [u32; 3] = clusters.or(attribute(launch, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)).unwrap_or(required);
    // Else only whether it is made of whole clusters.
    Some(if whole { launch.grid } else { [0, 1, 2].map(|axis| launch.grid[axis] % clusters[axis].max(1)) })
}

impl Client {
    /// Resolves a launch's function, and makes `out` its parameters.
    pub fn prepare_launch(
        &mut self,
        launch: &mut Launch,
        context: &'static Context,
        params: Params,
        out: &mut Vec<u8>,
    ) -> Outcome {
        launch.function = self.resolve(launch.function, Some(context))?;
        launch.packed = !params.1.is_null();
        // SAFETY: the program vouches for its lists, for this kernel.
        unsafe { outboard_abi::params::gather(self.params_of(launch.function)?, params.0, params.1, out) }?;
        self.reach_params(context.session, out)
    }

    fn stack_limit(&mut self, context: &Context) -> Outcome<Option<&mut u64>> {
        let limit = self.record(context.id)?.info.limits.get_mut(CU_LIMIT_STACK_SIZE as usize);
        Ok(limit.and_then(|limit| limit.as_mut().ok()))
    }

    /// Whether the driver has to grow all stacks for a launch. It may have no room, so the launch must be waited for.
    /// A captured launch grows them when its graph is instantiated.
    #[cold]
    fn prepare_stacks(&mut self, lane: Lane, stack_bytes: u64) -> Outcome<bool> {
        if lane.capture.is_some() || self.stack_limit(lane.context)?.is_some_and(|limit| stack_bytes <= *limit) {
            return Ok(false);
        }
        require(stack_bytes <= MAX_STACK_BYTES)?;
        // The driver would wait for the GPU here, and the worker must not.
        self.synchronize(Scope::Context(lane.context))?;
        self.leave_room_for_driver(lane.context.ordinal).map(|()| true)
    }

    fn launch(&mut self, mut launch: Launch, stream: Id, params: Params, bytes: &mut Vec<u8>) -> Outcome {
        let lane = self.work_lane(stream)?;
        self.prepare_launch(&mut launch, lane.context, params, bytes)?;
        let mut target = lane.target().reading(launch.function);
        for (_, Raw(value)) in launch.attributes.iter_mut().filter(|(id, _)| attribute_names_event(*id)) {
            // Only the driver knows when such an event is recorded, as for one in a graph.
            value.set_field(0, self.hand_to_graph(Id(value.field(0)))?.0);
            target = target.writing(Id::GRAPH_EVENTS);
        }
        self.step_before(lane)?;

        let function = self.code.function(launch.function)?;
        if function.context.ordinal != lane.context.ordinal {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let mut sure = is_within_limits(&launch, function, lane.context.device()?);
        sure &= function.context.id == lane.context.id;
        let grid = judged_grid(&launch, function);
        let fingerprint = function.fingerprint;
        let stack_bytes = function.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES).unwrap_or(0) as u64;
        let grows_stacks = sure && stack_bytes > USUAL_STACK_BYTES && self.prepare_stacks(lane, stack_bytes)?;
        let launched = match grid.filter(|_| sure && !grows_stacks) {
            None => self.submit(target, &Request::Launch(launch), bytes, sure && !grows_stacks),
            Some(grid) => {
                let values =
                    Vec::from_iter(launch.attributes.iter().map(|(id, value)| (*id, value.0.field::<[u64; 4]>(0))));
                let shape = (fingerprint, grid, launch.block, launch.shared_bytes, values, target.route.captured);
                self.remember(shape, Effect::Changes, target, &Request::Launch(launch), bytes).map(drop)
            }
        };
        launched.inspect_err(|_| self.invalidate_capture(lane))?;
        if grows_stacks && let Some(limit) = self.stack_limit(lane.context)? {
            *limit = stack_bytes.max(*limit);
        }
        if process()?.launch_blocking && lane.capture.is_none() {
            self.synchronize(Scope::Stream(lane))
        } else {
            Ok(())
        }
    }
}

fn run(launch: Launch, stream: Id, params: Params) -> Outcome {
    let mut client = lock()?;
    let mut bytes = std::mem::take(&mut client.code.params);
    let launched = client.launch(launch, stream, params, &mut bytes);
    client.code.params = bytes;
    launched
}

pub fn plain(
    function: Id,
    x: u32,
    y: u32,
    z: u32,
    width: u32,
    height: u32,
    depth: u32,
    shared_bytes: u32,
    stream: Id,
    list: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Outcome {
    let launch =
        Launch { function, grid: [x, y, z], block: [width, height, depth], shared_bytes, ..Default::default() };
    run(launch, stream, Params(list, extra))
}

pub fn cooperative(
    function: Id,
    x: u32,
    y: u32,
    z: u32,
    width: u32,
    height: u32,
    depth: u32,
    shared_bytes: u32,
    stream: Id,
    list: *mut *mut c_void,
) -> Outcome {
    let mut yes = CUlaunchAttributeValue::zeroed();
    yes.set_field(0, 1u32);
    let attributes = vec![(CU_LAUNCH_ATTRIBUTE_COOPERATIVE, Raw(yes))];
    let launch =
        Launch { function, grid: [x, y, z], block: [width, height, depth], shared_bytes, packed: false, attributes };
    run(launch, stream, Params(list, std::ptr::null_mut()))
}

pub fn configured(config: &CUlaunchConfig, function: Id, list: *mut *mut c_void, extra: *mut *mut c_void) -> Outcome {
    run(from_config(config, function)?, Id(config.hStream as u64), Params(list, extra))?;
    crate::graph::from_device::after_launch(config)
}
