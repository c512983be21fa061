//! Launches. One that is plainly valid is queued. For any other the driver is asked, so that a bad launch fails at the
//! call, with the driver's own error, and is not sticky.

use std::ffi::c_void;

use outboard_protocol::calls::{Launch, LaunchAttribute, LaunchConfig, ParamForm, ParamLayout};
use zerocopy::IntoBytes;

use crate::code::Function;
use crate::device::Device;
use crate::flatten;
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

pub fn from_config(config: &CUlaunchConfig) -> Outcome<LaunchConfig> {
    let mut attributes = Vec::new();
    for index in 0..config.numAttrs as usize {
        let (id, value) = flatten::attribute_at(config, index)?;
        let value = Raw(flatten::attribute_value(id, value)?);
        attributes.extend((id != CU_LAUNCH_ATTRIBUTE_IGNORE).then_some(LaunchAttribute { id, value }));
    }
    let (grid, block) =
        ([config.gridDimX, config.gridDimY, config.gridDimZ], [config.blockDimX, config.blockDimY, config.blockDimZ]);
    Ok(LaunchConfig { grid, block, shared_bytes: config.sharedMemBytes, attributes })
}

fn attribute<T: Flat>(launch: &LaunchConfig, which: CUlaunchAttributeID) -> Option<T> {
    let attribute = launch.attributes.iter().find(|attribute| attribute.id == which)?;
    T::read_from_prefix(attribute.value.0.as_bytes()).ok().map(|(value, _)| value)
}

/// All that any attribute uses of its value.
fn leading_words(value: &flat::CUlaunchAttributeValue) -> [u64; 4] {
    let [words @ .., _, _, _, _]: [u64; 8] = zerocopy::transmute!(*value);
    words
}

fn is_within_limits(launch: &LaunchConfig, function: &Function, device: &Device) -> bool {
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
fn judged_grid(launch: &LaunchConfig, function: &Function) -> Option<[u32; 3]> {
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
        handle: Id,
        config: LaunchConfig,
        context: &'static Context,
        params: Params,
        out: &mut Vec<u8>,
    ) -> Outcome<Launch> {
        let function = self.resolve(handle, Some(context))?;
        let param_form = if params.1.is_null() { ParamForm::List } else { ParamForm::Buffer };
        let layout = self.params_of(function)?.iter().map(ParamLayout::range);
        // SAFETY: the program vouches for its lists, for this kernel.
        unsafe { outboard_abi::params::gather(layout, params.0, params.1, out) }?;
        self.reach_params(context.session, out)?;
        Ok(Launch { function: function.typed()?, config, param_form })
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

    fn launch(&mut self, handle: Id, config: LaunchConfig, stream: Id, params: Params, bytes: &mut Vec<u8>) -> Outcome {
        let lane = self.work_lane(stream)?;
        let mut launch = self.prepare_launch(handle, config, lane.context, params, bytes)?;
        let mut target = lane.target().reading(Id::of(launch.function));
        for event in launch.config.attributes.iter_mut().filter_map(LaunchAttribute::event_mut) {
            // Only the driver knows when such an event is recorded, as for one in a graph.
            *event = self.hand_to_graph(Id(*event))?.0;
            target = target.writing(Id::GRAPH_EVENTS);
        }
        self.step_before(lane)?;

        let function = self.code.function(Id::of(launch.function))?;
        if function.context.ordinal != lane.context.ordinal {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let mut sure = is_within_limits(&launch.config, function, lane.context.device()?);
        sure &= function.context.id == lane.context.id;
        let grid = judged_grid(&launch.config, function);
        let fingerprint = function.fingerprint;
        let stack_bytes = function.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES).unwrap_or(0) as u64;
        let grows_stacks = sure && stack_bytes > USUAL_STACK_BYTES && self.prepare_stacks(lane, stack_bytes)?;
        let launched = match grid.filter(|_| sure && !grows_stacks) {
            None => self.submit(target, &launch.into(), bytes, sure && !grows_stacks),
            Some(grid) => {
                let LaunchConfig { block, shared_bytes, attributes, .. } = &launch.config;
                let values = Vec::from_iter(attributes.iter().map(|it| (it.id, leading_words(&it.value.0))));
                let shape = (fingerprint, grid, *block, *shared_bytes, values, target.route.mode);
                self.remember(shape, Effect::Changes, target, &launch.into(), bytes).map(drop)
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

fn run(function: Id, config: LaunchConfig, stream: Id, params: Params) -> Outcome {
    let mut client = lock()?;
    let mut bytes = std::mem::take(&mut client.code.params);
    let launched = client.launch(function, config, stream, params, &mut bytes);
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
    let config = LaunchConfig { grid: [x, y, z], block: [width, height, depth], shared_bytes, attributes: Vec::new() };
    run(function, config, stream, Params(list, extra))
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
    let mut yes = flat::CUlaunchAttributeValue::default();
    *yes.cooperative_mut() = 1;
    let attributes = vec![LaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_COOPERATIVE, value: Raw(yes) }];
    let config = LaunchConfig { grid: [x, y, z], block: [width, height, depth], shared_bytes, attributes };
    run(function, config, stream, Params(list, std::ptr::null_mut()))
}

pub fn configured(config: &CUlaunchConfig, function: Id, list: *mut *mut c_void, extra: *mut *mut c_void) -> Outcome {
    run(function, from_config(config)?, Id(config.hStream as u64), Params(list, extra))?;
    crate::graph::from_device::after_launch(config)
}
