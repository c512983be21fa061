//! The functions of the client that the driver calls for graphs: host nodes, and the destructors of user objects.

use outboard_abi::table::Opcode;
use outboard_protocol::calls::{CallbackId, CreateUserObject, GraphExecId, Mode, Notice, Route, TypedId};

use crate::completion::Tracker;
use crate::connection::ClientLink;
use crate::driver::{CudaResult, Driver, DueCallback, StreamHandle, has_due_callbacks, take_due_callbacks};
use crate::hostmem::HostMemory;
use crate::objects::{HostNodes, Objects, Owners};

/// Puts a function of the client into a stream that is being captured.
pub fn capture_host_function(
    driver: &Driver,
    host_nodes: &mut HostNodes,
    stream: StreamHandle,
    callback: CallbackId,
) -> CudaResult {
    host_nodes.note_creation();
    driver.launch_host_function(stream, callback)
}

/// Notes the launch or the end of an instance with host nodes. This comes before any forwarded call with `inputs`.
pub fn note_forwarded(
    driver: &Driver,
    objects: &mut Objects,
    tracker: &mut Tracker,
    route: &Route,
    opcode: Opcode,
    inputs: &[u8],
) -> CudaResult {
    let exec = inputs.first_chunk().and_then(|bits| GraphExecId::from_bits(u64::from_le_bytes(*bits)));
    let Some(exec) = exec.filter(|exec| objects.host_nodes.any_in(*exec)) else { return Ok(()) };
    match (opcode, route.context.zip(route.stream)) {
        (Opcode::cuGraphLaunch, Some((context, stream))) if route.mode == Mode::Run => {
            if !tracker.may_reach_host_node(&objects.host_nodes) {
                objects.spare_streams.fill(driver, context);
            }
            tracker.stream_mut(stream)?.has_host_nodes = true;
        }
        (Opcode::cuGraphExecDestroy, _) => objects.host_nodes.forget_instance(exec),
        _ => {}
    }
    Ok(())
}

/// Makes a user object.
pub fn create_user_object(driver: &Driver, objects: &mut Objects, request: &CreateUserObject) -> CudaResult {
    objects.handles.check_vacant(request.id)?;
    objects.handles.insert(request.id, driver.create_user_object(request.id, request.count)?, Owners::NONE);
    objects.destructors.insert(request.id, request.destructor);
    Ok(())
}

/// Asks the client to run the functions that are due. Returns whether there were any.
pub fn relay(
    objects: &mut Objects,
    host_memory: &mut HostMemory,
    tracker: &mut Tracker,
    client: &mut ClientLink,
) -> bool {
    if !has_due_callbacks() || client.is_muted {
        return false;
    }
    let due = take_due_callbacks();
    // The functions may read whatever the work before them has written.
    tracker.report_everything(&mut objects.contexts, host_memory, client);
    for callback in due {
        let notice = match callback {
            DueCallback::HostNode(callback, node) => {
                Notice::HostNode { callback, run: objects.host_nodes.begin_run(node) }
            }
            DueCallback::Destructor(id) => {
                // A replay may destroy an object again whose destructor has run before the move.
                let Some(callback) = objects.destructors.remove(&id) else { continue };
                Notice::Destructor { callback }
            }
        };
        client.send(&notice, &[]);
    }
    true
}
