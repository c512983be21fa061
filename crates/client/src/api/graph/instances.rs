//! The calls that make, update and launch the instances of graphs.

use outboard_abi::cuda::*;
use outboard_pool::trace::WorkKind;
use outboard_protocol::calls::{self, AnyId, GraphExecId, GraphId, InstantiateReport, NodeId, TypedId, UpdateReport};

use crate::api::launch;
use crate::api::outputs::set_optional;
use crate::client::root::{Client, lock};
use crate::errors::{Outcome, require};
use crate::hostmem::patches;
use crate::memory::graph_allocator;
use crate::memory::graph_holdings::Holder;
use crate::objects::graphs::{self, Instance};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::process::ids::{self, Handle};
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::StreamRef;
use crate::queue::{forward, tracing};
use crate::trace::operations;
use crate::transport::inbox;

const UPLOAD_FLAG: u64 = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD as u64;

/// What came of instantiating a graph.
pub struct Instantiation {
    /// The program's handle of the instance, or the driver's error.
    pub handle: Outcome<Handle<GraphExecId>>,
    /// The driver's verdict, and the node at fault.
    pub report: InstantiateReport,
}

/// Does the work of every call that instantiates a graph.
pub fn make(graph: GraphId, flags: u64) -> Outcome<Instantiation> {
    let target = graphs::target(graph)?;
    let client = &mut lock()?;
    graph_allocator::restore_graph(client, graph)?;
    let id = GraphExecId::new(target.session.number, ids::new_number());
    let reply = client.exchange(target, &calls::Instantiate { id, graph, flags }.into(), &[])?;
    let unanswered =
        InstantiateReport { result: CUDA_GRAPH_INSTANTIATE_ERROR, node_at_fault: None, has_host_nodes: false };
    let report = inbox::decode_answer::<calls::Instantiate>(&reply.answer).unwrap_or(unanswered);
    let handle = reply.result.and_then(|()| {
        graph_allocator::share_with_instance(client, graph, id, Some(flags))?;
        client.graphs.instances.insert(id, Instance { has_host_nodes: report.has_host_nodes });
        if flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) == 0 {
            return Ok(id.into());
        }
        // Kernels are given this handle, so it must be the driver's own.
        let handle = client.ask(target, calls::GetDeviceHandle { exec: id })?.handle;
        graphs::add_device_handle(handle, id)?;
        Ok(Handle::from_bits(handle))
    });
    Ok(Instantiation { handle, report })
}

/// Handles `cuGraphInstantiateWithFlags`.
pub fn instantiate(out: &mut Handle<GraphExecId>, graph: GraphId, flags: u64) -> Outcome {
    require(flags & UPLOAD_FLAG == 0)?;
    *out = make(graph, flags)?.handle?;
    Ok(())
}

/// Handles `cuGraphInstantiateWithParams`.
pub fn instantiate_with_params(
    out: &mut Handle<GraphExecId>,
    graph: GraphId,
    params: &mut CUDA_GRAPH_INSTANTIATE_PARAMS,
) -> Outcome {
    let Instantiation { handle, report } = make(graph, params.flags & !UPLOAD_FLAG)?;
    params.hErrNode_out = Handle::<NodeId>::from(report.node_at_fault).to_pointer();
    params.result_out = report.result;
    *out = handle?;
    if params.flags & UPLOAD_FLAG != 0 {
        upload(graphs::instance_behind(out.bits)?, StreamHandle(params.hUploadStream as u64))?;
    }
    Ok(())
}

/// Handles `cuGraphExecUpdate_v2`.
pub fn update(exec: GraphExecId, graph: GraphId, info: &mut CUgraphExecUpdateResultInfo) -> Outcome {
    let client = &mut lock()?;
    graph_allocator::restore_graph(client, graph)?;
    let reply = client.exchange(graphs::target(exec)?, &calls::UpdateExec { exec, graph }.into(), &[])?;
    let unanswered =
        UpdateReport { result: CU_GRAPH_EXEC_UPDATE_ERROR, node_at_fault: None, dependency_at_fault: None };
    let report = inbox::decode_answer::<calls::UpdateExec>(&reply.answer).unwrap_or(unanswered);
    *info = CUgraphExecUpdateResultInfo {
        result: report.result,
        errorNode: Handle::<NodeId>::from(report.node_at_fault).to_pointer(),
        errorFromNode: Handle::<NodeId>::from(report.dependency_at_fault).to_pointer(),
    };
    reply.result?;
    graph_allocator::share_with_instance(client, graph, exec, None)
}

/// Handles `cuGraphExecUpdate`.
pub fn update_v1(
    exec: GraphExecId,
    graph: GraphId,
    node_at_fault: Option<&mut Handle<NodeId>>,
    result: Option<&mut CUgraphExecUpdateResult>,
) -> Outcome {
    let mut info = CUgraphExecUpdateResultInfo::default();
    let updated = update(exec, graph, &mut info);
    set_optional(node_at_fault, Handle::from_pointer(info.errorNode));
    set_optional(result, info.result);
    updated
}

/// Resolves the stream for a launch or an upload of an instance.
fn stream_for(client: &mut Client, exec: GraphExecId, stream: StreamHandle) -> Outcome<StreamRef> {
    let stream = stream_life::resolve_for_work(client, stream)?;
    require(client.graphs.instances.contains_key(&exec) && exec.session() == stream.session().number)?;
    Ok(stream)
}

/// Handles `cuGraphLaunch`.
pub fn launch(exec: GraphExecId, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_for(client, exec, stream)?;
    patches::sync_before(client, stream)?;
    let memory = graph_allocator::prepare_launch(client, exec, stream)?;
    let target = stream.target().writing(exec).reading(AnyId::GRAPH_EVENTS);
    let traced = tracing::begin(stream, || Some(WorkKind::Graph { instance: operations::number_of(exec) }));
    forward::cuGraphLaunch(exec, ()).submit(client, target, Validity::certain_if(!stream.is_captured()))?;
    drop(traced);
    if let Some(memory) = memory {
        graph_allocator::note_launch(client, memory)?;
    }

    // If nothing stands in the driver behind a host node, a stopped program's memory can be swapped out. So the
    // stream's later calls are parked. Another process, though, can wait only for what is in the driver.
    let has_host_nodes = client.graphs.instances.get(&exec).is_some_and(|instance| instance.has_host_nodes);
    if has_host_nodes
        && !stream.is_captured()
        && !client.queue.work.is_shared()
        && let Some(end) = client.queue.fence(stream.id)?
    {
        client.queue.follow(stream, end)?;
    }
    if client.graphs.may_wait_for_host {
        client.queue.work.note_wait_for_host(stream.id);
    }
    if client.graphs.may_hold_streams {
        client.queue.note_hold(stream, ANY_ADDRESS)?;
    }
    launch::wait_if_blocking(client, stream)
}

/// Handles `cuGraphUpload`.
pub fn upload(exec: GraphExecId, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_for(client, exec, stream)?;
    forward::cuGraphUpload(exec, ()).queue(client, stream.target().writing(exec))
}

/// Handles `cuGraphExecDestroy`.
pub fn destroy(exec: GraphExecId) -> Outcome {
    let client = &mut lock()?;
    client.graphs.instances.remove(&exec).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    graphs::remove_device_handle(exec);
    forward::cuGraphExecDestroy(exec).queue(client, graphs::target(exec)?)?;
    graph_allocator::release_holder(client, Holder::of(exec))
}
