//! Creating and destroying contexts.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, ContextInfo, ContextKind, CreateContext, DescribeResources};

use crate::completion::{StreamClass, Tracker};
use crate::connection::ClientLink;
use crate::driver::{ContextHandle, CudaResult, Driver, HandleTable, StreamHandle};
use crate::hostmem::HostMemory;
use crate::objects::{Context, Handles, Objects, Owners};
use crate::vram::{DeviceMemory, Overhead};

/// Makes a context with its legacy stream, and makes it current.
pub fn create(
    driver: &Driver,
    objects: &mut Objects,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    request: &CreateContext,
) -> CudaResult<ContextInfo> {
    let &CreateContext { id, legacy_stream, device, kind } = request;
    objects.handles.check_vacant(id)?;
    objects.handles.check_vacant(legacy_stream)?;
    vram.accounts.count_context(device)?;
    let handle = create_in_driver(driver, objects, &mut vram.overhead, request)?;

    objects.contexts.insert(id, handle, device, kind);
    objects.handles.insert(id, handle, Owners::NONE);
    objects.handles.insert(legacy_stream, StreamHandle::LEGACY, Owners::parent(Some(id)));
    host_memory.staging.add_context(id);
    tracker.add_context(id);
    tracker.add_stream(legacy_stream, StreamHandle::LEGACY, id, StreamClass::Legacy);
    objects.contexts.enter(id)?;

    let priorities = driver.stream_priority_range()?;
    let limits = (0..CU_LIMIT_MAX).map(|which| driver.limit(which)).collect();
    Ok(ContextInfo { limits, least_priority: priorities.least, greatest_priority: priorities.greatest })
}

fn create_in_driver(
    driver: &Driver,
    objects: &mut Objects,
    overhead: &mut Overhead,
    request: &CreateContext,
) -> CudaResult<ContextHandle> {
    let &CreateContext { id, device, kind, .. } = request;
    let ordinal = objects.devices.ordinal(device)?;
    match kind {
        ContextKind::Primary => {
            overhead.create_context(id, device, &objects.contexts, || driver.retain_primary_context(ordinal))
        }
        ContextKind::Created { flags } => {
            // How a thread waits is the client's business.
            let flags = flags & !CU_CTX_SCHED_MASK;
            overhead.create_context(id, device, &objects.contexts, || driver.create_context(ordinal, flags))
        }
        ContextKind::Green { id: green_id, resources, flags } => {
            objects.handles.check_vacant(green_id)?;
            let green = driver.create_green_context(objects.handles.get(resources)?, ordinal, flags)?;
            objects.handles.insert(green_id, green, Owners::NONE);
            driver.context_of_green(green)
        }
    }
}

/// Destroys the current context, `id`, and all that dies with it. The client has waited for the context's work.
pub fn destroy(
    driver: &Driver,
    objects: &mut Objects,
    vram: &mut DeviceMemory,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    client: &mut ClientLink,
    id: ContextId,
) -> CudaResult {
    tracker.remove_context(id, &mut objects.contexts, host_memory, client);
    objects.shared_events.destroy_all_of(id, &mut objects.exports);
    objects.spare_streams.remove_context(driver, id);
    vram.swap.unpin_store();
    let context = objects.contexts.remove(id)?;
    for mirror in objects.code.forget_managed_variables(id) {
        host_memory.mirrors.forget(mirror);
    }
    vram.overhead.remove_context(id, context.device);
    host_memory.free_staging_of(id);
    objects.handles.remove(id);
    objects.code.forget_dead(&objects.handles);
    destroy_in_driver(driver, objects, context)
}

fn destroy_in_driver(driver: &Driver, objects: &mut Objects, context: Context) -> CudaResult {
    match context.kind {
        ContextKind::Primary => {
            let ordinal = objects.devices.ordinal(context.device)?;
            driver.release_primary_context(ordinal)?;
            // Something else in this process may hold a reference too, as a green context does.
            driver.reset_primary_context(ordinal)
        }
        ContextKind::Created { .. } => driver.destroy_context(context.handle),
        ContextKind::Green { id, .. } => {
            let green = objects.handles.get(id)?;
            objects.handles.remove(id);
            driver.destroy_green_context(green)
        }
    }
}

/// Makes the set of resources from which a green context can be made.
pub fn describe_resources(driver: &Driver, handles: &mut Handles, request: &DescribeResources) -> CudaResult {
    handles.check_vacant(request.id)?;
    handles.insert(request.id, driver.describe_resources(&request.resources)?, Owners::NONE);
    Ok(())
}
