//! Launches of kernels.
//!
//! A launch that is plainly valid is queued. For any other the driver is asked, so that a bad launch fails at the call,
//! with the driver's own error, and does not poison its context.

use outboard_abi::cuda::*;
use outboard_abi::flat::{self, Flat};
use outboard_pool::trace::{Kernel, WorkKind};
use outboard_protocol::calls::{self, AnyId, EventId, LaunchAttribute, LaunchConfig, TypedId};
use zerocopy::IntoBytes;

use crate::api::wait;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::{exposure, patches};
use crate::memory::reclaim;
use crate::objects::code::code_table::{CodeTable, Function, KernelHandle};
use crate::objects::code::resolving;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::process::connected::process;
use crate::process::context::Context;
use crate::queue::answers::{self, WhenKnown};
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::{Scope, StreamRef};
use crate::queue::tracing;
use crate::sys::kernel_params::KernelParams;

/// The stack that each thread has from the start.
const USUAL_STACK_BYTES: u64 = 1 << 10;
/// The largest stack that any GPU gives a thread.
const MAX_STACK_BYTES: u64 = 512 << 10;

/// Does the work of every call that launches a kernel.
pub fn kernel(handle: KernelHandle, config: LaunchConfig, stream: StreamHandle, params: KernelParams<'_>) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    let mut bytes = std::mem::take(&mut client.code.launch_params);
    let prepared = prepare(client, handle, config, stream.context, params, &mut bytes);
    let launched =
        prepared.and_then(|launch| patches::with_synced(client, stream, |client| send(client, stream, launch, &bytes)));
    client.code.launch_params = bytes;
    launched.and_then(|()| wait_if_blocking(client, stream))
}

/// A launch that is ready to be sent.
pub struct PreparedLaunch {
    /// The request.
    pub launch: calls::Launch,
    /// Whether the kernel gets host memory in which it could wait for a flag from the program.
    pub may_wait_for_host: bool,
}

/// Resolves a launch's function, and replaces the content of `bytes` by the launch's parameters.
pub fn prepare(
    client: &mut Client,
    handle: KernelHandle,
    config: LaunchConfig,
    context: &'static Context,
    params: KernelParams<'_>,
    bytes: &mut Vec<u8>,
) -> Outcome<PreparedLaunch> {
    let function = resolving::function(client, handle, Some(context))?;
    let layout = client.code.params_of(KernelHandle::Function(function))?;
    #[expect(unsafe_code, reason = "the layout is known only once the function has been resolved")]
    // SAFETY: this is the layout of the kernel that the program named together with these parameters.
    let gathered = unsafe { params.gather(layout, bytes) };
    gathered?;
    let may_wait_for_host = exposure::expose_params(client, context.session, bytes)?;
    Ok(PreparedLaunch { launch: calls::Launch { function, config, param_form: params.form() }, may_wait_for_host })
}

fn send(client: &mut Client, stream: StreamRef, prepared: PreparedLaunch, params: &[u8]) -> Outcome {
    let PreparedLaunch { mut launch, may_wait_for_host } = prepared;
    let mut target = stream.target().reading(launch.function);
    for event in launch.config.attributes.iter_mut().filter_map(LaunchAttribute::event_mut) {
        // Only the driver knows when such an event is recorded, as for one in a graph.
        *event = client.events.hand_to_graph(EventId::from_handle(*event)?)?.bits();
        target = target.writing(AnyId::GRAPH_EVENTS);
    }

    let function = client.code.function(launch.function)?;
    if function.context.ordinal() != stream.context.ordinal() {
        return Err(CUDA_ERROR_INVALID_HANDLE);
    }
    let is_plausible = function.context.id == stream.context.id && is_within_limits(&launch.config, function);
    let judged_grid = judged_grid(&launch.config, function);
    let fingerprint = function.fingerprint;
    let stack_bytes = u64::from(function.size(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES));
    let grows_stacks = is_plausible && stack_bytes > USUAL_STACK_BYTES && prepare_stacks(client, stream, stack_bytes)?;

    let _traced = tracing::begin(stream, || describe(&mut client.code, &launch));
    let launched = match judged_grid {
        _ if !is_plausible || grows_stacks => client.submit(target, &launch.into(), params, Validity::Uncertain),
        None => client.submit(target, &launch.into(), params, Validity::Certain),
        // The driver judges the first launch of each such shape.
        Some(grid) => {
            let LaunchConfig { block, shared_bytes, attributes, .. } = &launch.config;
            let values = Vec::from_iter(attributes.iter().map(|it| (it.id, leading_words(&it.value.0))));
            let shape = (fingerprint, grid, *block, *shared_bytes, values, target.route.mode);
            answers::remember(client, shape, WhenKnown::Queue, target, &launch.into(), params).map(drop)
        }
    };
    if launched.is_err() {
        client.captures.note_refused_call(stream);
        return launched;
    }
    if may_wait_for_host && stream.is_captured() {
        client.graphs.may_wait_for_host = true;
    } else if may_wait_for_host {
        client.queue.work.note_wait_for_host(stream.id);
    }
    if grows_stacks && let Some(limit) = client.contexts.get(stream.context.id)?.limit_mut(CU_LIMIT_STACK_SIZE) {
        *limit = stack_bytes.max(*limit);
    }
    Ok(())
}

/// Describes a launch for a trace.
#[cold]
fn describe(code: &mut CodeTable, launch: &calls::Launch) -> Option<WorkKind> {
    let name = code.name_of(KernelHandle::Function(launch.function)).ok()?.to_string_lossy().into();
    let function = code.function(launch.function).ok()?;
    Some(WorkKind::Kernel(Kernel {
        name,
        grid: launch.config.grid,
        block: launch.config.block,
        registers: function.size(CU_FUNC_ATTRIBUTE_NUM_REGS),
        local_bytes: function.size(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
        static_shared_bytes: function.size(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES),
        dynamic_shared_bytes: launch.config.shared_bytes,
    }))
}

/// Waits for a launch if the user has set `CUDA_LAUNCH_BLOCKING`.
pub fn wait_if_blocking(client: &mut Client, stream: StreamRef) -> Outcome {
    if process()?.is_launch_blocking && !stream.is_captured() {
        wait::until_finished(client, Scope::Stream(stream))?;
    }
    Ok(())
}

fn is_within_limits(config: &LaunchConfig, function: &Function) -> bool {
    let device = function.context.device;
    let fits = |sizes: [u32; 3], first_limit: CUdevice_attribute| {
        (0..3).all(|axis| (1..=device.limit(first_limit + axis)).contains(&sizes[axis as usize]))
    };
    fits(config.grid, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)
        && fits(config.block, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)
        && config.block.iter().product::<u32>() <= function.size(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        && config.shared_bytes <= function.size(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
}

fn attribute<T: Flat>(config: &LaunchConfig, which: CUlaunchAttributeID) -> Option<T> {
    let attribute = config.attributes.iter().find(|attribute| attribute.id == which)?;
    let (value, _) = T::read_from_prefix(attribute.value.0.as_bytes()).ok()?;
    Some(value)
}

/// Returns all that any attribute uses of its value.
fn leading_words(value: &flat::CUlaunchAttributeValue) -> [u64; 4] {
    let [words @ .., _, _, _, _]: [u64; 8] = zerocopy::transmute!(*value);
    words
}

/// For a launch that has attributes, clusters or a required block, returns as much of its grid as the driver's verdict
/// depends on. Returns `None` for a plain launch.
fn judged_grid(config: &LaunchConfig, function: &Function) -> Option<[u32; 3]> {
    let required_cluster = [0, 1, 2].map(|axis| function.size(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis));
    let needs_cluster = required_cluster != [0; 3] || function.size(CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET) != 0;
    if config.attributes.is_empty() && !function.restricts_block && !needs_cluster {
        return None;
    }
    if attribute::<u32>(config, CU_LAUNCH_ATTRIBUTE_COOPERATIVE).is_some_and(|cooperative| cooperative != 0) {
        return Some(config.grid);
    }
    // Otherwise it matters only whether the grid is made of whole clusters.
    let preferred = attribute(config, CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION).filter(|sizes| *sizes != [0; 3]);
    let cluster = preferred.or(attribute(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)).unwrap_or(required_cluster);
    Some([0, 1, 2].map(|axis| config.grid[axis] % cluster[axis].max(1)))
}

/// Makes room if the driver has to grow all stacks for a launch, and returns whether it has to.
///
/// The driver may find no room, so such a launch must be waited for. A captured launch grows the stacks when its graph
/// is instantiated.
#[cold]
fn prepare_stacks(client: &mut Client, stream: StreamRef, stack_bytes: u64) -> Outcome<bool> {
    let limit = client.contexts.get(stream.context.id)?.limit_mut(CU_LIMIT_STACK_SIZE);
    if stream.is_captured() || limit.is_some_and(|limit| stack_bytes <= *limit) {
        return Ok(false);
    }
    require(stack_bytes <= MAX_STACK_BYTES)?;
    // The driver would wait for the GPU inside the launch, and the worker must not.
    wait::until_finished(client, Scope::Context(stream.context))?;
    reclaim::leave_room_for_driver(client, stream.context.device)?;
    Ok(true)
}
