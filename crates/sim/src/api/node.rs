//! Adding nodes to graphs, and reading and changing their parameters.
//!
//! # Safety
//! The `unsafe` functions here require *valid parameters* for a node. A union must hold the member that the node's type
//! names. The pointers in that member must be as the same work requires when it is given to a stream, and the memory of
//! a copy and a host function must stay valid for every launch of the graph.
#![allow(unsafe_code)]

use std::mem::offset_of;

use super::copy::{checked_memcpy, checked_memset};
use super::graph::read_dependencies;
use super::launch::{Attributes, checked_launch};
use super::mem_op::read_batch;
use super::*;
use crate::graph::{Condition, Conditional, Dependency};
use crate::raw::{HostFunction, Verbatim};
use crate::run::Launch;

/// Checks a kernel node's parameters. The launch keeps the attributes of `old_work`, which it replaces.
///
/// # Safety
/// The parameters must be valid.
unsafe fn kernel_work(state: &mut State, params: &CUDA_KERNEL_NODE_PARAMS, old_work: &Work) -> Result<Work> {
    let attributes = match old_work {
        Work::Kernel(launch) => Attributes::of_launch(launch),
        _ => Attributes::default(),
    };
    // SAFETY: the caller vouches for the kernel's arguments.
    unsafe { checked_launch(state, params, attributes) }
}

/// Checks that every byte behind the member in use is zero, as NVIDIA's driver requires of a node's parameters.
///
/// Members grow with each release. So for the driver, the padding of a newer header may lie behind its member's end.
fn checked_for_zeros(params: CUgraphNodeParams) -> Result<CUgraphNodeParams> {
    let used_bytes = match params.type_ {
        CU_GRAPH_NODE_TYPE_EMPTY => 0,
        CU_GRAPH_NODE_TYPE_KERNEL => size_of::<CUDA_KERNEL_NODE_PARAMS_v3>(),
        CU_GRAPH_NODE_TYPE_MEMCPY => size_of::<CUDA_MEMCPY_NODE_PARAMS>(),
        CU_GRAPH_NODE_TYPE_MEMSET => size_of::<CUDA_MEMSET_NODE_PARAMS_v2>(),
        CU_GRAPH_NODE_TYPE_HOST => size_of::<CUDA_HOST_NODE_PARAMS>(),
        CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => offset_of!(CUDA_BATCH_MEM_OP_NODE_PARAMS_v2, flags) + size_of::<u32>(),
        CU_GRAPH_NODE_TYPE_GRAPH => offset_of!(CUDA_CHILD_GRAPH_NODE_PARAMS, ownership) + size_of::<u32>(),
        CU_GRAPH_NODE_TYPE_WAIT_EVENT | CU_GRAPH_NODE_TYPE_EVENT_RECORD => size_of::<CUevent>(),
        CU_GRAPH_NODE_TYPE_CONDITIONAL => size_of::<CUDA_CONDITIONAL_NODE_PARAMS>(),
        _ => return Ok(params),
    };
    // SAFETY: only the bytes behind the member are read, and CUDA requires the caller to set those.
    let unused = unsafe { &params.__bindgen_anon_1.asBytes[used_bytes..] };
    valid(unused.iter().all(|&byte| byte == 0) && params.reserved0 == [0; 3] && params.reserved2 == 0)?;
    Ok(params)
}

/// Checks the parameters of a node of any type but a conditional. The result is to replace `old_work`.
///
/// # Safety
/// The parameters must be valid.
unsafe fn node_work(state: &mut State, params: &CUgraphNodeParams, old_work: &Work) -> Result<Work> {
    let existing_event = |event: CUevent| {
        valid(state.events.contains(event.into()))?;
        Result::Ok(EventId::from(event))
    };
    let union = &params.__bindgen_anon_1;
    // SAFETY: each arm reads the member that the type names, and the caller vouches for that member and its pointers.
    // The structure of a kernel or a memset starts with all the fields of its older version.
    unsafe {
        match params.type_ {
            CU_GRAPH_NODE_TYPE_KERNEL => kernel_work(state, &*(&raw const union.kernel).cast(), old_work),
            CU_GRAPH_NODE_TYPE_MEMCPY => Ok(Work::Memcpy(Arc::new(checked_memcpy(state, union.memcpy.copyParams)?))),
            CU_GRAPH_NODE_TYPE_MEMSET => checked_memset(*(&raw const union.memset).cast()),
            CU_GRAPH_NODE_TYPE_HOST => Ok(Work::Host(HostFunction::new(union.host.fn_, union.host.userData)?)),
            CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => read_batch(union.memOp.paramArray, union.memOp.count, union.memOp.flags),
            CU_GRAPH_NODE_TYPE_GRAPH if union.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE => {
                Ok(Work::ChildGraph(union.graph.graph.into()))
            }
            CU_GRAPH_NODE_TYPE_EMPTY => Ok(Work::Empty),
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => Ok(Work::WaitEvent(existing_event(union.eventWait.event)?)),
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => Ok(Work::RecordEvent(existing_event(union.eventRecord.event)?)),
            known if known <= CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH => Err(CUDA_ERROR_NOT_SUPPORTED),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }
}

/// Replaces a node's work by what `make_work` returns, which is given the old work.
fn replace_work(node: NodeId, make_work: impl FnOnce(&mut State, &Work) -> Result<Work>) -> Result {
    let mut state = lock_state()?;
    let old_work = state.node(node)?.work.clone();
    let work = make_work(&mut state, &old_work)?;
    state.set_node_work(node, work)
}

/// Like [`replace_work`], but changes only an executable graph's copy of the node.
fn replace_work_in_exec(
    exec: ExecId,
    node: NodeId,
    make_work: impl FnOnce(&mut State, &Work) -> Result<Work>,
) -> Result {
    let mut state = lock_state()?;
    let mut step = state.exec(exec)?.step_mut(node)?.clone();
    let work = make_work(&mut state, &step.work)?;
    valid(step.may_become(&work))?;
    if let Work::ChildGraph(graph) = work {
        let updated = step.inner[0].updated(state.make_plan(graph)?).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        step.inner = Arc::new(vec![updated]);
    }
    step.work = work;
    *state.exec(exec)?.step_mut(node)? = step;
    Ok(())
}

/// Adds a node that holds a clone of another graph.
///
/// # Safety
/// `after` must be null or have `count` elements.
pub unsafe fn cuGraphAddChildGraphNode(
    out: Out<CUgraphNode>,
    graph: GraphId,
    after: *const CUgraphNode,
    count: usize,
    child: GraphId,
) -> Result {
    // SAFETY: the caller vouches for the array.
    let after = unsafe { read_dependencies(after, std::ptr::null(), count) }?;
    let mut state = lock_state()?;
    out.check()?;
    out.write(state.add_node(graph, &after, None, Work::ChildGraph(child))?)
}

/// Sets a kernel node's parameters.
///
/// # Safety
/// The parameters must be valid.
pub unsafe fn cuGraphKernelNodeSetParams_v2(node: NodeId, params: In<CUDA_KERNEL_NODE_PARAMS>) -> Result {
    // SAFETY: the caller vouches for the parameters.
    replace_work(node, |state, old_work| unsafe { kernel_work(state, &params.read()?, old_work) })
}

/// Sets a kernel node's parameters in an executable graph.
///
/// # Safety
/// The parameters must be valid.
pub unsafe fn cuGraphExecKernelNodeSetParams_v2(
    exec: ExecId,
    node: NodeId,
    params: In<CUDA_KERNEL_NODE_PARAMS>,
) -> Result {
    // SAFETY: the caller vouches for the parameters.
    replace_work_in_exec(exec, node, |state, old_work| unsafe { kernel_work(state, &params.read()?, old_work) })
}

/// Adds a conditional node with empty bodies, and lends the list of those in `params`.
fn add_conditional(
    state: &mut State,
    graph: GraphId,
    after: &[Dependency],
    params: &mut CUDA_CONDITIONAL_NODE_PARAMS,
) -> Result<NodeId> {
    let max_bodies = match params.type_ {
        CU_GRAPH_COND_TYPE_IF => 2,
        CU_GRAPH_COND_TYPE_WHILE => 1,
        CU_GRAPH_COND_TYPE_SWITCH => 1 << 16,
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    valid((1..=max_bodies).contains(&params.size))?;
    state.check_dependencies(graph, after)?;
    let is_named = |condition: &&Arc<Condition>| condition.memory.address() == params.handle;
    let condition = state.graphs.values().flat_map(|graph| &graph.conditions).find(is_named).cloned();
    let condition = condition.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let depth = state.graph(graph)?.depth + 1;
    let bodies: Arc<[GraphId]> = (0..params.size).map(|_| state.create_graph(depth)).collect::<Result<_>>()?;
    params.phGraph_out = bodies.as_ptr().cast_mut().cast();
    state.add_node(graph, after, None, Work::Conditional(Conditional { condition, kind: params.type_, bodies }))
}

/// Adds a node of any type.
///
/// # Safety
/// `after` and `edges` must each be null or have `count` elements. The parameters must be valid.
pub unsafe fn cuGraphAddNode_v2(
    out: Out<CUgraphNode>,
    graph: GraphId,
    after: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    params: InOut<CUgraphNodeParams>,
) -> Result {
    // SAFETY: the caller vouches for the arrays.
    let after = unsafe { read_dependencies(after, edges, count) }?;
    let mut given = checked_for_zeros(params.read()?)?;
    let mut state = lock_state()?;
    out.check()?;
    if given.type_ == CU_GRAPH_NODE_TYPE_CONDITIONAL {
        // SAFETY: the type names this member, and the caller vouches for that.
        let conditional = unsafe { &mut given.__bindgen_anon_1.conditional };
        let node = add_conditional(&mut state, graph, &after, conditional)?;
        params.write(given)?;
        return out.write(node);
    }
    if given.type_ == CU_GRAPH_NODE_TYPE_GRAPH {
        // SAFETY: the type names this member, and the caller vouches for that.
        let child = unsafe { given.__bindgen_anon_1.graph };
        if child.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE {
            return out.write(state.add_node_owning(graph, &after, child.graph.into())?);
        }
    }
    // SAFETY: the caller vouches for the parameters.
    let work = unsafe { node_work(&mut state, &given, &Work::Empty) }?;
    out.write(state.add_node(graph, &after, None, work)?)
}

/// Sets a node's parameters.
///
/// # Safety
/// The parameters must be valid.
pub unsafe fn cuGraphNodeSetParams(node: NodeId, params: In<CUgraphNodeParams>) -> Result {
    let params = checked_for_zeros(params.read()?)?;
    // SAFETY: the caller vouches for the parameters.
    replace_work(node, |state, old_work| unsafe { node_work(state, &params, old_work) })
}

/// Sets a node's parameters in an executable graph.
///
/// # Safety
/// The parameters must be valid.
pub unsafe fn cuGraphExecNodeSetParams(exec: ExecId, node: NodeId, params: In<CUgraphNodeParams>) -> Result {
    let params = checked_for_zeros(params.read()?)?;
    // SAFETY: the caller vouches for the parameters.
    replace_work_in_exec(exec, node, |state, old_work| unsafe { node_work(state, &params, old_work) })
}

/// Returns a kernel node's parameters. The arguments are lent until the node changes or is queried again.
pub fn cuGraphKernelNodeGetParams_v2(node: NodeId, out: Out<CUDA_KERNEL_NODE_PARAMS>) -> Result {
    let mut state = lock_state()?;
    let node = state.node(node)?;
    let Work::Kernel(launch) = &node.work else { return Err(CUDA_ERROR_INVALID_VALUE) };
    let function = &launch.function;
    // The array is refilled in place, so a pointer from an earlier query stays good unless the array grows.
    node.lent_array.clear();
    for param in &function.kernel().params {
        node.lent_array.push(launch.arguments.as_ptr() as u64 + param.offset as u64);
    }
    out.write(CUDA_KERNEL_NODE_PARAMS {
        func: function.id.into(),
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.block[0],
        blockDimY: launch.block[1],
        blockDimZ: launch.block[2],
        sharedMemBytes: launch.dynamic_shared_bytes as c_uint,
        kernelParams: node.lent_array.as_mut_ptr().cast(),
        extra: null_mut(),
        kern: function.library_kernel.unwrap_or(FunctionId::NULL).into(),
        ctx: function.instance.context.id.into(),
    })
}

/// Returns a copy node's parameters.
pub fn cuGraphMemcpyNodeGetParams(node: NodeId, out: Out<CUDA_MEMCPY3D>) -> Result {
    match &lock_state()?.node(node)?.work {
        Work::Memcpy(memcpy) => out.write(memcpy.params.0),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns a memset node's parameters.
pub fn cuGraphMemsetNodeGetParams(node: NodeId, out: Out<CUDA_MEMSET_NODE_PARAMS>) -> Result {
    match lock_state()?.node(node)?.work {
        Work::Memset(memset) => out.write(memset.0),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns a host node's parameters.
pub fn cuGraphHostNodeGetParams(node: NodeId, out: Out<CUDA_HOST_NODE_PARAMS>) -> Result {
    match lock_state()?.node(node)?.work {
        Work::Host(function) => out.write(function.node_params()),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns a node's memory operations. The array is lent until the node changes or is queried again.
pub fn cuGraphBatchMemOpNodeGetParams(node: NodeId, out: Out<CUDA_BATCH_MEM_OP_NODE_PARAMS>) -> Result {
    const _: () = assert!(size_of::<CUstreamBatchMemOpParams>() == size_of::<[u64; 6]>());
    let mut state = lock_state()?;
    let node = state.node(node)?;
    let Work::MemOps(ops) = &node.work else { return Err(CUDA_ERROR_INVALID_VALUE) };
    node.lent_array.clear();
    for op in ops {
        let operation = u64::from(op.operation);
        let flags = u64::from(op.flags);
        // A barrier's flags share the first word. Each field of a wait or a write starts a word of its own.
        node.lent_array.extend(match op.operation {
            CU_STREAM_MEM_OP_BARRIER => [operation | flags << 32, 0, 0, 0, 0, 0],
            _ => [operation, op.address, op.value, flags, 0, 0],
        });
    }
    out.write(CUDA_BATCH_MEM_OP_NODE_PARAMS {
        ctx: state::CURRENT_CONTEXT.get().unwrap_or(ContextId::NULL).into(),
        count: ops.len() as c_uint,
        paramArray: node.lent_array.as_mut_ptr().cast(),
        flags: 0,
    })
}

/// Returns the event that a node records.
pub fn cuGraphEventRecordNodeGetEvent(node: NodeId, out: Out<CUevent>) -> Result {
    match lock_state()?.node(node)?.work {
        Work::RecordEvent(event) => out.write(event),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns the event that a node waits for.
pub fn cuGraphEventWaitNodeGetEvent(node: NodeId, out: Out<CUevent>) -> Result {
    match lock_state()?.node(node)?.work {
        Work::WaitEvent(event) => out.write(event),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns the child graph that a node owns.
pub fn cuGraphChildGraphNodeGetGraph(node: NodeId, out: Out<CUgraph>) -> Result {
    match lock_state()?.node(node)?.work {
        Work::ChildGraph(graph) => out.write(graph),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    }
}

/// Returns an attribute of a kernel node. One that was never set is all zeros.
fn kernel_attribute(state: &mut State, node: NodeId, id: CUkernelNodeAttrID) -> Result<CUkernelNodeAttrValue> {
    let node = state.node(node)?;
    let Work::Kernel(launch) = &node.work else { return Err(CUDA_ERROR_INVALID_VALUE) };
    valid(id < CU_LAUNCH_ATTRIBUTE_MAX)?;
    let mut value = node.attributes.get(&id).map(|stored| stored.0).unwrap_or_default();
    match (id, launch.cluster) {
        (CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, _) => {
            value.deviceUpdatableKernelNode.deviceUpdatable = launch.device_node.is_some().into();
            value.deviceUpdatableKernelNode.devNode = launch.device_node.unwrap_or(DeviceNodeId::NULL).into();
        }
        (CU_LAUNCH_ATTRIBUTE_COOPERATIVE, _) => value.cooperative = launch.is_cooperative.into(),
        (CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, Some(size)) => {
            [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] = size;
        }
        _ => {}
    }
    Ok(value)
}

/// Sets an attribute of a kernel node.
///
/// # Safety
/// `value` must hold the member that `id` names.
unsafe fn set_kernel_attribute(
    state: &mut State,
    node: NodeId,
    id: CUkernelNodeAttrID,
    value: CUkernelNodeAttrValue,
) -> Result {
    let Work::Kernel(launch) = &state.node(node)?.work else { return Err(CUDA_ERROR_INVALID_VALUE) };
    let launch = Launch::clone(launch);
    let mut attributes = Attributes::of_launch(&launch);
    // SAFETY: the caller vouches for the value.
    unsafe { attributes.set(id, &value) }?;
    let launch = attributes.apply(state, launch)?;
    let node = state.node(node)?;
    node.work = Work::Kernel(Arc::new(launch));
    node.attributes.insert(id, Verbatim(value));
    Ok(())
}

/// Returns an attribute of a kernel node.
pub fn cuGraphKernelNodeGetAttribute(node: NodeId, id: CUkernelNodeAttrID, out: Out<CUkernelNodeAttrValue>) -> Result {
    out.write(kernel_attribute(&mut *lock_state()?, node, id)?)
}

/// Sets an attribute of a kernel node.
///
/// # Safety
/// `value` must hold the member that `id` names.
pub unsafe fn cuGraphKernelNodeSetAttribute(
    node: NodeId,
    id: CUkernelNodeAttrID,
    value: In<CUkernelNodeAttrValue>,
) -> Result {
    let mut state = lock_state()?;
    // SAFETY: the caller vouches for the value.
    unsafe { set_kernel_attribute(&mut state, node, id, value.read()?) }
}

/// Copies all attributes from one kernel node to another.
pub fn cuGraphKernelNodeCopyAttributes(to: NodeId, from: NodeId) -> Result {
    let mut state = lock_state()?;
    for id in 1..CU_LAUNCH_ATTRIBUTE_MAX {
        let value = kernel_attribute(&mut state, from, id)?;
        // SAFETY: the value was stored under this id, or else all its bytes are set.
        unsafe { set_kernel_attribute(&mut state, to, id, value) }?;
    }
    Ok(())
}
