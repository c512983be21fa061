//! Instances of graphs: making, updating and launching them.

use outboard_protocol::calls::{InstantiateReport, UpdateReport};

use super::{from_device, target};
use crate::client::answer_to;
use crate::order::{ANYWHERE, Scope};
use crate::prelude::*;

/// Gives the instance, the node at fault and the driver's reason.
fn make(graph: Id, flags: u64) -> Outcome<(Outcome<Id>, Id, CUgraphInstantiateResult)> {
    let (target, mut client) = (target(graph, Kind::Graph)?, lock()?);
    client.restore_graph_memory(graph)?;
    let id = client.new_id(Kind::GraphExec, target.session);
    let reply =
        client.exchange(target, &calls::Instantiate { id: id.typed()?, graph: graph.typed()?, flags }.into(), &[])?;
    let unanswered =
        InstantiateReport { result: CUDA_GRAPH_INSTANTIATE_ERROR, node_at_fault: None, has_host_nodes: false };
    let InstantiateReport { result: reason, node_at_fault, has_host_nodes } =
        answer_to::<calls::Instantiate>(&reply.answer).unwrap_or(unanswered);
    let at_fault = Id::of_optional(node_at_fault);
    let made = reply.result.and_then(|()| client.share_graph_memory(id, graph, Some(flags)));
    client.graphs.instances.extend(made.ok().map(|()| (id, has_host_nodes)));
    if made.is_ok() && flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0 {
        return Ok((from_device::handle_of(&mut client, target, id), at_fault, reason));
    }
    Ok((made.map(|()| id), at_fault, reason))
}

pub fn instantiate(out: &mut Id, graph: Id, flags: u64) -> Outcome {
    require(flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) == 0)?;
    make(graph, flags)?.0.map(|id| *out = id)
}

pub fn instantiate_v1(out: &mut Id, graph: Id, at_fault: Option<&mut Id>, log: Items<u8>, log_bytes: usize) -> Outcome {
    let (made, node, _) = make(graph, 0)?;
    at_fault.into_iter().for_each(|out| *out = node);
    let _ = log.write_text(b"", log_bytes);
    made.map(|id| *out = id)
}

pub fn instantiate_with_params(out: &mut Id, graph: Id, params: &mut CUDA_GRAPH_INSTANTIATE_PARAMS) -> Outcome {
    let upload_flag = u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
    let (made, at_fault, reason) = make(graph, params.flags & !upload_flag)?;
    (params.hErrNode_out, params.result_out) = (at_fault.0 as _, reason);
    *out = made?;
    if params.flags & upload_flag == 0 {
        Ok(())
    } else {
        upload(from_device::id_of(out.0), Id(params.hUploadStream as u64))
    }
}

pub fn update(exec: Id, graph: Id, info: &mut CUgraphExecUpdateResultInfo) -> Outcome {
    let mut client = lock()?;
    client.restore_graph_memory(graph)?;
    let reply = client.exchange(
        target(exec, Kind::GraphExec)?,
        &calls::UpdateExec { exec: exec.typed()?, graph: graph.typed()? }.into(),
        &[],
    )?;
    let unanswered =
        UpdateReport { result: CU_GRAPH_EXEC_UPDATE_ERROR, node_at_fault: None, dependency_at_fault: None };
    let UpdateReport { result, node_at_fault, dependency_at_fault } =
        answer_to::<calls::UpdateExec>(&reply.answer).unwrap_or(unanswered);
    let (node, from_node) = (Id::of_optional(node_at_fault), Id::of_optional(dependency_at_fault));
    *info = CUgraphExecUpdateResultInfo { result, errorNode: node.0 as _, errorFromNode: from_node.0 as _ };
    reply.result.and_then(|()| client.share_graph_memory(exec, graph, None))
}

pub fn update_v1(
    exec: Id,
    graph: Id,
    at_fault: Option<&mut Id>,
    result: Option<&mut CUgraphExecUpdateResult>,
) -> Outcome {
    let mut info = CUgraphExecUpdateResultInfo::default();
    let updated = update(exec, graph, &mut info);
    at_fault.into_iter().for_each(|out| *out = Id(info.errorNode as u64));
    result.into_iter().for_each(|out| *out = info.result);
    updated
}

/// The client's lock, and the stream for a launch or an upload of an instance.
fn lane_for(exec: Id, stream: Id) -> Outcome<(Client, crate::stream::Lane)> {
    let mut client = lock()?;
    let lane = client.work_lane(stream)?;
    require(client.graphs.instances.contains_key(&exec) && exec.session() == lane.context.session.number)?;
    Ok((client, lane))
}

pub fn launch(exec: Id, stream: Id) -> Outcome {
    let (mut client, lane) = lane_for(exec, stream)?;
    let target = lane.target().writing(exec).reading(Id::GRAPH_EVENTS);
    client.step_before(lane)?;
    client.with_graph_memory(exec, lane, |client| {
        remote::cuGraphLaunch(exec, ()).submit(client, target, lane.capture.is_none())
    })?;
    // If nothing stands in the driver behind a host node, a stopped program's memory can be swapped out. Another
    // process, though, can wait only for what is in the driver.
    if client.graphs.instances.get(&exec) == Some(&true)
        && lane.capture.is_none()
        && !client.order.shares
        && let Some(end) = client.fence(lane.id)?
    {
        client.follow(lane, end)?;
    }
    if client.graphs.has_gates {
        client.note_hold(lane, ANYWHERE)?;
    }
    if process()?.launch_blocking && lane.capture.is_none() { client.synchronize(Scope::Stream(lane)) } else { Ok(()) }
}

pub fn upload(exec: Id, stream: Id) -> Outcome {
    let (mut client, lane) = lane_for(exec, stream)?;
    remote::cuGraphUpload(exec, ()).queue(&mut client, lane.target().writing(exec))
}

pub fn destroy(exec: Id) -> Outcome {
    let mut client = lock()?;
    require(client.graphs.instances.remove(&exec).is_some())?;
    from_device::forget(exec);
    remote::cuGraphExecDestroy(exec).queue(&mut client, target(exec, Kind::GraphExec)?)?;
    client.release_graph_memory(exec)
}
