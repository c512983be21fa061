//! Executable graphs.

use super::*;
use crate::plan::Exec;

pub unsafe fn cuGraphInstantiateWithFlags(out: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong) -> Result {
    valid(flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) == 0)?;
    cuGraphInstantiateWithParams(out, graph, &mut CUDA_GRAPH_INSTANTIATE_PARAMS { flags, ..Default::default() })
}

pub unsafe fn cuGraphInstantiateWithParams(
    out: *mut CUgraphExec,
    graph: CUgraph,
    params: *mut CUDA_GRAPH_INSTANTIATE_PARAMS,
) -> Result {
    let (mut state, given) = (enter()?, get(params)?);
    state.current().and(valid(given.flags < 16 && !out.is_null()))?;
    let plan = state.plan(graph.addr(), false);
    let result_out =
        if plan.is_ok() { CUDA_GRAPH_INSTANTIATE_SUCCESS } else { CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE };
    put(params, CUDA_GRAPH_INSTANTIATE_PARAMS { hErrNode_out: null_mut(), result_out, ..given })?;
    let flags = given.flags & !u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
    put(out, state.execs.add(Exec { plan: plan?.into(), flags, last: None }) as CUgraphExec)
}

pub unsafe fn cuGraphExecGetFlags(exec: CUgraphExec, flags: *mut u64) -> Result {
    put(flags, enter()?.exec(exec.addr())?.flags)
}

pub unsafe fn cuGraphExecDestroy(exec: CUgraphExec) -> Result {
    valid(enter()?.execs.remove(exec.addr()).is_ok())
}

pub unsafe fn cuGraphLaunch(exec: CUgraphExec, stream: CUstream) -> Result {
    enter()?.launch_graph(exec.addr(), stream.addr())
}

/// A plan needs no upload.
pub unsafe fn cuGraphUpload(exec: CUgraphExec, stream: CUstream) -> Result {
    let mut state = enter()?;
    state.forbid_capture(stream.addr()).and_then(|()| state.exec(exec.addr()).map(drop))
}

pub unsafe fn cuGraphExecUpdate_v2(
    exec: CUgraphExec,
    graph: CUgraph,
    info: *mut CUgraphExecUpdateResultInfo,
) -> Result {
    let mut state = enter()?;
    let new = state.plan(graph.addr(), false)?;
    let exec = state.exec(exec.addr())?;
    let updated = exec.plan.updated(new);
    let (result, node) = updated.as_ref().err().copied().unwrap_or((CU_GRAPH_EXEC_UPDATE_SUCCESS, 0));
    put(info, CUgraphExecUpdateResultInfo { result, errorNode: node as CUgraphNode, errorFromNode: null_mut() })?;
    updated.map(|plan| exec.plan = plan.into()).or(Err(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE))
}

fn enabled(state: &mut State, exec: CUgraphExec, node: CUgraphNode) -> Result<&mut bool> {
    let step = state.exec(exec.addr())?.step(node.addr())?;
    valid(matches!(step.work, Work::Kernel(..) | Work::Copy(_) | Work::Fill(_))).map(|()| &mut step.enabled)
}

pub unsafe fn cuGraphNodeGetEnabled(exec: CUgraphExec, node: CUgraphNode, is_enabled: *mut c_uint) -> Result {
    put(is_enabled, (*enabled(&mut *enter()?, exec, node)?).into())
}

pub unsafe fn cuGraphNodeSetEnabled(exec: CUgraphExec, node: CUgraphNode, is_enabled: c_uint) -> Result {
    enabled(&mut *enter()?, exec, node).map(|enabled| *enabled = is_enabled != 0)
}
