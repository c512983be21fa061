//! The executable instances of graphs.

use outboard_protocol::calls::{DeviceHandle, GraphExecId, Instantiate, InstantiateReport, UpdateExec, UpdateReport};

use super::host_node_order::host_node_order;
use crate::driver::{CudaResult, Driver, HandleTable};
use crate::objects::{Handles, HostNodeOrder, Objects, Owners};
use crate::ops::answer::Answer;

/// Makes an instance. If the driver refuses, the answer says why.
pub fn instantiate(driver: &Driver, objects: &mut Objects, request: &Instantiate, answer: &mut Answer) -> CudaResult {
    objects.handles.check_vacant(request.id)?;
    let graph = objects.handles.get(request.graph)?;
    let instantiation = driver.instantiate(graph, request.flags);
    let node_at_fault = objects.handles.identify(instantiation.node_at_fault, Some(request.graph.into()));
    let order = if instantiation.exec.is_ok() && objects.host_nodes.any_created() {
        // A graph that cannot be examined is taken to be of the kind that allows the least.
        host_node_order(driver, graph).unwrap_or(HostNodeOrder::Parallel)
    } else {
        HostNodeOrder::NoHostNodes
    };
    objects.host_nodes.note_instance(request.id, order);
    let has_host_nodes = order != HostNodeOrder::NoHostNodes;
    answer.set(request, InstantiateReport { result: instantiation.reason, node_at_fault, has_host_nodes });
    objects.handles.insert(request.id, instantiation.exec?, Owners::NONE);
    Ok(())
}

/// Gives an instance the parameters of another graph. If the driver refuses, the answer says why.
pub fn update(driver: &Driver, handles: &mut Handles, request: &UpdateExec, answer: &mut Answer) -> CudaResult {
    let update = driver.update_instance(handles.get(request.exec)?, handles.get(request.graph)?);
    let graph = Some(request.graph.into());
    let node_at_fault = handles.identify(update.node_at_fault, graph);
    let dependency_at_fault = handles.identify(update.dependency_at_fault, graph);
    answer.set(request, UpdateReport { result: update.reason, node_at_fault, dependency_at_fault });
    update.result
}

/// Returns the driver's own handle of an instance, which a kernel needs to launch it from the device.
pub fn device_handle(handles: &Handles, exec: GraphExecId) -> CudaResult<DeviceHandle> {
    Ok(DeviceHandle { handle: handles.get(exec)?.address() as u64 })
}
