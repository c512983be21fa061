//! Adding nodes to graphs, and reading and changing their parameters.

use super::copy::{copy, fill};
use super::graph::dependencies;
use super::launch::{Attributes, prepare};
use super::stream::host;
use super::value::values;
use super::*;
use crate::graph::{Conditional, Dependency};

/// Parameters from which work can be made. `old` is the work that it replaces.
trait Description {
    unsafe fn work(self, state: &mut State, old: Option<&Work>) -> Result<Work>;
}

impl Description for *const CUDA_KERNEL_NODE_PARAMS {
    unsafe fn work(self, state: &mut State, old: Option<&Work>) -> Result<Work> {
        let attributes =
            if let Some(Work::Kernel(old)) = old { Attributes::of_launch(old) } else { Attributes::default() };
        let params = get(self)?;
        prepare(state, &params, attributes, |state| state.context(params.ctx.addr()))
    }
}

impl Description for *const CUDA_MEMCPY3D {
    unsafe fn work(self, state: &mut State, _: Option<&Work>) -> Result<Work> {
        Ok(Work::Copy(Arc::new(copy(state, get(self)?)?)))
    }
}

impl Description for *const CUDA_MEMSET_NODE_PARAMS {
    unsafe fn work(self, _: &mut State, _: Option<&Work>) -> Result<Work> {
        fill(get(self)?)
    }
}

impl Description for *const CUDA_HOST_NODE_PARAMS {
    unsafe fn work(self, _: &mut State, _: Option<&Work>) -> Result<Work> {
        get(self).and_then(|it| host(it.fn_, it.userData))
    }
}

impl Description for *const CUDA_BATCH_MEM_OP_NODE_PARAMS {
    unsafe fn work(self, _: &mut State, _: Option<&Work>) -> Result<Work> {
        get(self).and_then(|it| values(it.paramArray, it.count, it.flags))
    }
}

/// For work that consists of a handle.
impl Description for Work {
    unsafe fn work(self, state: &mut State, _: Option<&Work>) -> Result<Work> {
        match self {
            Work::Record(event) | Work::Wait(event) => valid(state.events.get(event).is_ok()).map(|()| self),
            _ => Ok(self),
        }
    }
}

impl Description for *mut CUgraphNodeParams {
    unsafe fn work(self, state: &mut State, old: Option<&Work>) -> Result<Work> {
        let CUgraphNodeParams { type_, __bindgen_anon_1: it, .. } = get(self)?;
        // Each kind's structure starts as its older form does.
        match type_ {
            CU_GRAPH_NODE_TYPE_KERNEL => (&raw const it).cast::<CUDA_KERNEL_NODE_PARAMS>().work(state, old),
            CU_GRAPH_NODE_TYPE_MEMCPY => (&raw const it.memcpy.copyParams).work(state, old),
            CU_GRAPH_NODE_TYPE_MEMSET => (&raw const it).cast::<CUDA_MEMSET_NODE_PARAMS>().work(state, old),
            CU_GRAPH_NODE_TYPE_HOST => (&raw const it).cast::<CUDA_HOST_NODE_PARAMS>().work(state, old),
            CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => (&raw const it).cast::<CUDA_BATCH_MEM_OP_NODE_PARAMS>().work(state, old),
            CU_GRAPH_NODE_TYPE_GRAPH if it.graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE => {
                Ok(Work::Child(it.graph.graph.addr()))
            }
            CU_GRAPH_NODE_TYPE_EMPTY => Ok(Work::Nothing),
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => Work::Wait(it.eventWait.event.addr()).work(state, old),
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => Work::Record(it.eventRecord.event.addr()).work(state, old),
            _ if type_ <= CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH => Err(CUDA_ERROR_NOT_SUPPORTED),
            _ => Err(CUDA_ERROR_INVALID_VALUE),
        }
    }
}

unsafe fn add(out: *mut CUgraphNode, graph: CUgraph, after: Vec<Dependency>, what: impl Description) -> Result {
    let mut state = enter()?;
    valid(!out.is_null())?;
    let work = what.work(&mut state, None)?;
    put(out, state.add_node(graph.addr(), &after, None, work)? as CUgraphNode)
}

unsafe fn set(node: CUgraphNode, what: impl Description) -> Result {
    let mut state = enter()?;
    let old = state.node(node.addr())?.work.clone();
    let work = what.work(&mut state, Some(&old))?;
    state.set_node(node.addr(), work)
}

unsafe fn set_in_exec(exec: CUgraphExec, node: CUgraphNode, what: impl Description) -> Result {
    let mut state = enter()?;
    let mut step = state.exec(exec.addr())?.step(node.addr())?.clone();
    let work = what.work(&mut state, Some(&step.work))?;
    valid(step.may_become(&work))?;
    if let Work::Child(graph) = work {
        let updated = step.inner[0].updated(state.plan(graph, false)?).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        step.inner = Arc::new(vec![updated]);
    }
    step.work = work;
    state.exec(exec.addr())?.step(node.addr()).map(|old| *old = step)
}

pub unsafe fn cuGraphAddChildGraphNode(
    out: *mut CUgraphNode,
    graph: CUgraph,
    after: *const CUgraphNode,
    count: usize,
    child: CUgraph,
) -> Result {
    add(out, graph, dependencies(after, std::ptr::null(), count)?, Work::Child(child.addr()))
}

pub unsafe fn cuGraphKernelNodeSetParams_v2(node: CUgraphNode, params: *const CUDA_KERNEL_NODE_PARAMS) -> Result {
    set(node, params)
}

pub unsafe fn cuGraphExecKernelNodeSetParams_v2(
    exec: CUgraphExec,
    node: CUgraphNode,
    params: *const CUDA_KERNEL_NODE_PARAMS,
) -> Result {
    set_in_exec(exec, node, params)
}

pub unsafe fn cuGraphAddNode_v2(
    out: *mut CUgraphNode,
    graph: CUgraph,
    after: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    params: *mut CUgraphNodeParams,
) -> Result {
    let after = dependencies(after, edges, count)?;
    let child = get(params)?.__bindgen_anon_1.graph;
    if get(params)?.type_ == CU_GRAPH_NODE_TYPE_GRAPH && child.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE {
        valid(!out.is_null())?;
        return put(out, enter()?.move_into(graph.addr(), &after, child.graph.addr())? as CUgraphNode);
    }
    if get(params)?.type_ != CU_GRAPH_NODE_TYPE_CONDITIONAL {
        return add(out, graph, after, params);
    }
    let (mut state, it) = (enter()?, &mut (*params).__bindgen_anon_1.conditional);
    let most_bodies = match it.type_ {
        CU_GRAPH_COND_TYPE_IF => 2,
        CU_GRAPH_COND_TYPE_WHILE => 1,
        CU_GRAPH_COND_TYPE_SWITCH => 1 << 16,
        _ => 0,
    };
    valid((1..=most_bodies).contains(&it.size) && !out.is_null())?;
    state.check_dependencies(graph.addr(), &after)?;
    let mut conditions = state.graphs.0.values().flat_map(|graph| &graph.conditions);
    let condition =
        conditions.find(|known| known.memory.address() == it.handle).ok_or(CUDA_ERROR_INVALID_VALUE)?.clone();
    let depth = state.graph(graph.addr())?.depth + 1;
    let bodies: Arc<[Handle]> = (0..it.size).map(|_| state.inner_graph(depth)).collect::<Result<_>>()?;
    it.phGraph_out = bodies.as_ptr().cast_mut().cast();
    let work = Work::Conditional(Conditional { condition, kind: it.type_, bodies });
    put(out, state.add_node(graph.addr(), &after, None, work)? as CUgraphNode)
}

pub unsafe fn cuGraphNodeSetParams(node: CUgraphNode, params: *mut CUgraphNodeParams) -> Result {
    set(node, params)
}

pub unsafe fn cuGraphExecNodeSetParams(exec: CUgraphExec, node: CUgraphNode, params: *mut CUgraphNodeParams) -> Result {
    set_in_exec(exec, node, params)
}

/// Gives what `read` makes of a node's work, unless that is of the wrong kind. It may lend out an array.
unsafe fn query<T>(node: CUgraphNode, out: *mut T, read: impl FnOnce(&Work, &mut Vec<u64>) -> Option<T>) -> Result {
    let mut state = enter()?;
    let node = state.node(node.addr())?;
    put(out, read(&node.work, &mut node.lent).ok_or(CUDA_ERROR_INVALID_VALUE)?)
}

pub unsafe fn cuGraphKernelNodeGetParams_v2(node: CUgraphNode, out: *mut CUDA_KERNEL_NODE_PARAMS) -> Result {
    query(node, out, |work, lent| {
        let Work::Kernel(launch) = work else { return None };
        let function = &launch.function;
        lent.clear();
        lent.extend(function.kernel().params.iter().map(|it| launch.params.as_ptr() as u64 + it.offset as u64));
        Some(CUDA_KERNEL_NODE_PARAMS {
            func: function.handle as CUfunction,
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.block[0],
            blockDimY: launch.block[1],
            blockDimZ: launch.block[2],
            sharedMemBytes: launch.dynamic_shared_bytes as c_uint,
            kernelParams: lent.as_mut_ptr().cast(),
            extra: null_mut(),
            kern: function.library_kernel.unwrap_or(0) as CUkernel,
            ctx: function.instance.context.handle as CUcontext,
        })
    })
}

pub unsafe fn cuGraphMemcpyNodeGetParams(node: CUgraphNode, out: *mut CUDA_MEMCPY3D) -> Result {
    query(node, out, |work, _| if let Work::Copy(copy) = work { Some(copy.given.0) } else { None })
}

pub unsafe fn cuGraphMemsetNodeGetParams(node: CUgraphNode, out: *mut CUDA_MEMSET_NODE_PARAMS) -> Result {
    query(node, out, |work, _| if let Work::Fill(fill) = work { Some(fill.0) } else { None })
}

pub unsafe fn cuGraphHostNodeGetParams(node: CUgraphNode, out: *mut CUDA_HOST_NODE_PARAMS) -> Result {
    query(node, out, |work, _| {
        let &Work::Host(function, data) = work else { return None };
        Some(CUDA_HOST_NODE_PARAMS { fn_: Some(function), userData: data as *mut c_void })
    })
}

pub unsafe fn cuGraphBatchMemOpNodeGetParams(node: CUgraphNode, out: *mut CUDA_BATCH_MEM_OP_NODE_PARAMS) -> Result {
    const _: () = assert!(size_of::<CUstreamBatchMemOpParams>() == size_of::<[u64; 6]>());
    query(node, out, |work, lent| {
        let Work::Values(ops) = work else { return None };
        lent.clear();
        lent.extend(ops.iter().flat_map(|op| [op.operation.into(), op.address, op.value, op.flags.into(), 0, 0]));
        let (ctx, count) = (state::CURRENT.get() as CUcontext, ops.len() as c_uint);
        Some(CUDA_BATCH_MEM_OP_NODE_PARAMS { ctx, count, paramArray: lent.as_mut_ptr().cast(), flags: 0 })
    })
}

pub unsafe fn cuGraphEventRecordNodeGetEvent(node: CUgraphNode, out: *mut CUevent) -> Result {
    query(node, out, |work, _| if let &Work::Record(event) = work { Some(event as CUevent) } else { None })
}

pub unsafe fn cuGraphEventWaitNodeGetEvent(node: CUgraphNode, out: *mut CUevent) -> Result {
    query(node, out, |work, _| if let &Work::Wait(event) = work { Some(event as CUevent) } else { None })
}

pub unsafe fn cuGraphChildGraphNodeGetGraph(node: CUgraphNode, out: *mut CUgraph) -> Result {
    query(node, out, |work, _| if let &Work::Child(graph) = work { Some(graph as CUgraph) } else { None })
}

pub unsafe fn cuGraphKernelNodeGetAttribute(
    node: CUgraphNode,
    id: CUkernelNodeAttrID,
    out: *mut CUkernelNodeAttrValue,
) -> Result {
    let mut state = enter()?;
    let node = state.node(node.addr())?;
    let (Work::Kernel(launch), ..CU_LAUNCH_ATTRIBUTE_MAX) = (&node.work, id) else {
        return Err(CUDA_ERROR_INVALID_VALUE);
    };
    let mut value = node.hints.0.get(&id).copied().unwrap_or_default();
    match (id, launch.cluster) {
        (CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, _) => {
            value.deviceUpdatableKernelNode.deviceUpdatable = launch.updatable.is_some().into();
            value.deviceUpdatableKernelNode.devNode = launch.updatable.unwrap_or(0) as CUgraphDeviceNode;
        }
        (CU_LAUNCH_ATTRIBUTE_COOPERATIVE, _) => value.cooperative = launch.cooperative.into(),
        (CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, Some(size)) => {
            [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] = size
        }
        _ => {}
    }
    put(out, value)
}

pub unsafe fn cuGraphKernelNodeSetAttribute(
    node: CUgraphNode,
    id: CUkernelNodeAttrID,
    value: *const CUkernelNodeAttrValue,
) -> Result {
    let (mut state, value) = (enter()?, get(value)?);
    let Work::Kernel(launch) = state.node(node.addr())?.work.clone() else { return Err(CUDA_ERROR_INVALID_VALUE) };
    let mut attributes = Attributes::of_launch(&launch);
    attributes.set(id, &value)?;
    let launch = attributes.apply(&state, Arc::unwrap_or_clone(launch))?;
    let node = state.node(node.addr())?;
    node.work = Work::Kernel(Arc::new(launch));
    node.hints.0.insert(id, value);
    Ok(())
}

pub unsafe fn cuGraphKernelNodeCopyAttributes(to: CUgraphNode, from: CUgraphNode) -> Result {
    let mut value = CUkernelNodeAttrValue::default();
    (1..CU_LAUNCH_ATTRIBUTE_MAX).try_for_each(|id| {
        cuGraphKernelNodeGetAttribute(from, id, &mut value).and_then(|()| cuGraphKernelNodeSetAttribute(to, id, &value))
    })
}
