//! Executable graphs: instantiating, launching and updating them.

use super::*;
use crate::plan::{Exec, Step, UpdateError};

const UPLOAD_FLAG: u64 = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD as u64;

/// Checks the arguments that both ways to instantiate a graph have.
fn check_instantiation(state: &State, out: &Out<CUgraphExec>, flags: u64) -> Result {
    state.current_context()?;
    valid(flags < 16)?;
    out.check()
}

fn instantiate(state: &mut State, graph: GraphId, flags: u64) -> Result<ExecId> {
    let plan = Arc::new(state.make_plan(graph)?);
    Ok(state.execs.add(Exec { plan, flags: flags & !UPLOAD_FLAG, last_task: None }))
}

/// Instantiates a graph.
pub fn cuGraphInstantiateWithFlags(out: Out<CUgraphExec>, graph: GraphId, flags: c_ulonglong) -> Result {
    valid(flags & UPLOAD_FLAG == 0)?;
    let mut state = lock_state()?;
    check_instantiation(&state, &out, flags)?;
    out.write(instantiate(&mut state, graph, flags)?)
}

/// Instantiates a graph, and also reports the outcome in `params`.
pub fn cuGraphInstantiateWithParams(
    out: Out<CUgraphExec>,
    graph: GraphId,
    params: InOut<CUDA_GRAPH_INSTANTIATE_PARAMS>,
) -> Result {
    let mut state = lock_state()?;
    let given = params.read()?;
    check_instantiation(&state, &out, given.flags)?;
    let exec = instantiate(&mut state, graph, given.flags);
    let result_out =
        if exec.is_ok() { CUDA_GRAPH_INSTANTIATE_SUCCESS } else { CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE };
    params.write(CUDA_GRAPH_INSTANTIATE_PARAMS { hErrNode_out: null_mut(), result_out, ..given })?;
    out.write(exec?)
}

/// Returns the flags that a graph was instantiated with.
pub fn cuGraphExecGetFlags(exec: ExecId, flags: Out<u64>) -> Result {
    flags.write(lock_state()?.exec(exec)?.flags)
}

/// Destroys an executable graph. Its launches still run to their end.
pub fn cuGraphExecDestroy(exec: ExecId) -> Result {
    lock_state()?.execs.remove(exec).or(Err(CUDA_ERROR_INVALID_VALUE))?;
    Ok(())
}

/// Launches an executable graph.
pub fn cuGraphLaunch(exec: ExecId, stream: StreamId) -> Result {
    lock_state()?.launch_graph(exec, stream)
}

/// Only checks its arguments, as there is nothing to upload.
pub fn cuGraphUpload(exec: ExecId, stream: StreamId) -> Result {
    let mut state = lock_state()?;
    state.forbid_capture(stream)?;
    state.exec(exec)?;
    Ok(())
}

/// Gives an executable graph the parameters of a graph that has the same shape.
pub fn cuGraphExecUpdate_v2(exec: ExecId, graph: GraphId, info: Out<CUgraphExecUpdateResultInfo>) -> Result {
    let mut state = lock_state()?;
    let new_plan = state.make_plan(graph)?;
    let exec = state.exec(exec)?;
    let report = |result, node: NodeId| {
        info.write(CUgraphExecUpdateResultInfo { result, errorNode: node.into(), errorFromNode: null_mut() })
    };
    match exec.plan.updated(new_plan) {
        Ok(plan) => {
            report(CU_GRAPH_EXEC_UPDATE_SUCCESS, NodeId::NULL)?;
            exec.plan = Arc::new(plan);
            Ok(())
        }
        Err(UpdateError { reason, node }) => {
            report(reason, node)?;
            Err(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)
        }
    }
}

/// Returns a node's step, if it is of a type that can be disabled.
fn switchable_step(state: &mut State, exec: ExecId, node: NodeId) -> Result<&mut Step> {
    let step = state.exec(exec)?.step_mut(node)?;
    valid(matches!(step.work, Work::Kernel(_) | Work::Memcpy(_) | Work::Memset(_)))?;
    Ok(step)
}

/// Returns whether a node of an executable graph is enabled.
pub fn cuGraphNodeGetEnabled(exec: ExecId, node: NodeId, is_enabled: Out<c_uint>) -> Result {
    is_enabled.write(switchable_step(&mut *lock_state()?, exec, node)?.is_enabled)
}

/// Enables or disables a node of an executable graph.
pub fn cuGraphNodeSetEnabled(exec: ExecId, node: NodeId, is_enabled: c_uint) -> Result {
    switchable_step(&mut *lock_state()?, exec, node)?.is_enabled = is_enabled != 0;
    Ok(())
}
