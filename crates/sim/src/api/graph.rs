//! The structure of graphs.

use super::*;
use crate::graph::{Condition, Dependency};
use crate::space::Allocation;

pub unsafe fn dependencies(
    nodes: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result<Vec<Dependency>> {
    let edge = |index| if edges.is_null() { Ok(CUgraphEdgeData::default()) } else { get(edges.add(index)) };
    list(nodes, count)?.iter().enumerate().map(|(index, node)| Ok((node.addr(), edge(index)?))).collect()
}

/// Answers a query that takes arrays and their length. With no array of nodes, it only counts.
unsafe fn answer<const N: usize>(
    found: &[([Handle; N], CUgraphEdgeData)],
    nodes: [*mut CUgraphNode; N],
    edges: *mut CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    if nodes.iter().all(|array| array.is_null()) {
        return put(count, found.len());
    }
    let room = get(count)?;
    valid(nodes.iter().all(|array| !array.is_null()))?;
    let is_plain = |it: &CUgraphEdgeData| (it.from_port, it.to_port, it.type_) == (0, 0, 0);
    require(!edges.is_null() || found.iter().all(|it| is_plain(&it.1)), CUDA_ERROR_LOSSY_QUERY)?;
    for index in 0..room {
        let (handles, edge) = found.get(index).copied().unwrap_or(([0; N], CUgraphEdgeData::default()));
        nodes.iter().zip(handles).for_each(|(array, handle)| offer(array.add(index), handle as CUgraphNode));
        if !edges.is_null() {
            offer(edges.add(index), edge);
        }
    }
    put(count, room.min(found.len()))
}

fn edges_of(state: &mut State, graph: Handle) -> Result<Vec<([Handle; 2], CUgraphEdgeData)>> {
    let mut edges = Vec::new();
    for to in state.graph(graph)?.nodes.clone() {
        edges.extend(state.node(to)?.after.iter().map(|&(from, data)| ([from, to], data)));
    }
    Ok(edges)
}

pub unsafe fn cuGraphCreate(out: *mut CUgraph, flags: c_uint) -> Result {
    valid(flags == 0 && !out.is_null())?;
    put(out, enter()?.inner_graph(0)? as CUgraph)
}

pub unsafe fn cuGraphClone(out: *mut CUgraph, graph: CUgraph) -> Result {
    valid(!out.is_null())?;
    put(out, enter()?.clone_graph(graph.addr(), 0)? as CUgraph)
}

pub unsafe fn cuGraphDestroy(graph: CUgraph) -> Result {
    let mut state = enter()?;
    valid(state.graph(graph.addr())?.depth == 0)?;
    require(state.captures.0.values().all(|capture| capture.graph != graph.addr()), CUDA_ERROR_ILLEGAL_STATE)?;
    state.destroy_graph(graph.addr());
    Ok(())
}

pub unsafe fn cuGraphDestroyNode(node: CUgraphNode) -> Result {
    enter()?.destroy_node(node.addr())
}

pub unsafe fn cuGraphNodeFindInClone(out: *mut CUgraphNode, original: CUgraphNode, clone: CUgraph) -> Result {
    let mut state = enter()?;
    let nodes = state.graph(clone.addr())?.nodes.clone();
    let copy = nodes.into_iter().find(|&node| state.node(node).is_ok_and(|it| it.cloned_from == Some(original.addr())));
    put(out, copy.ok_or(CUDA_ERROR_INVALID_VALUE)? as CUgraphNode)
}

pub unsafe fn cuGraphNodeGetType(node: CUgraphNode, kind: *mut CUgraphNodeType) -> Result {
    put(kind, enter()?.node(node.addr())?.work.node_type())
}

unsafe fn nodes_of(graph: CUgraph, roots_only: bool, out: *mut CUgraphNode, count: *mut usize) -> Result {
    let mut state = enter()?;
    let mut nodes = state.graph(graph.addr())?.nodes.clone();
    nodes.retain(|&node| !roots_only || state.node(node).is_ok_and(|node| node.after.is_empty()));
    let found: Vec<_> = nodes.into_iter().map(|node| ([node], CUgraphEdgeData::default())).collect();
    answer(&found, [out], null_mut(), count)
}

pub unsafe fn cuGraphGetNodes(graph: CUgraph, out: *mut CUgraphNode, count: *mut usize) -> Result {
    nodes_of(graph, false, out, count)
}

pub unsafe fn cuGraphGetRootNodes(graph: CUgraph, out: *mut CUgraphNode, count: *mut usize) -> Result {
    nodes_of(graph, true, out, count)
}

pub unsafe fn cuGraphGetEdges_v2(
    graph: CUgraph,
    from: *mut CUgraphNode,
    to: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    answer(&edges_of(&mut *enter()?, graph.addr())?, [from, to], edges, count)
}

pub unsafe fn cuGraphNodeGetDependencies_v2(
    node: CUgraphNode,
    out: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    let found: Vec<_> = enter()?.node(node.addr())?.after.iter().map(|&(from, data)| ([from], data)).collect();
    answer(&found, [out], edges, count)
}

pub unsafe fn cuGraphNodeGetDependentNodes_v2(
    node: CUgraphNode,
    out: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: *mut usize,
) -> Result {
    let mut state = enter()?;
    let graph = state.node(node.addr())?.graph;
    let outgoing = edges_of(&mut state, graph)?.into_iter().filter(|([from, _], _)| *from == node.addr());
    answer(&outgoing.map(|([_, to], data)| ([to], data)).collect::<Vec<_>>(), [out], edges, count)
}

/// Adds or removes edges: all of them, or none.
unsafe fn change_edges(graph: CUgraph, from: Vec<Dependency>, to: *const CUgraphNode, add: bool) -> Result {
    let mut state = enter()?;
    state.graph(graph.addr())?;
    let edges: Vec<_> = list(to, from.len())?.iter().map(|to| to.addr()).zip(from).collect();
    for (index, &(to, from)) in edges.iter().enumerate() {
        state.check_dependencies(graph.addr(), &[from, (to, from.1)])?;
        valid(state.node(to)?.after.iter().any(|it| it.0 == from.0) != add)?;
        valid(!edges[..index].iter().any(|earlier| (earlier.0, earlier.1.0) == (to, from.0)))?;
    }
    for (to, from) in edges {
        let after = &mut state.node(to)?.after;
        if add { after.push(from) } else { after.retain(|it| it.0 != from.0) }
    }
    Ok(())
}

pub unsafe fn cuGraphAddDependencies_v2(
    graph: CUgraph,
    from: *const CUgraphNode,
    to: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result {
    change_edges(graph, dependencies(from, edges, count)?, to, true)
}

pub unsafe fn cuGraphRemoveDependencies_v2(
    graph: CUgraph,
    from: *const CUgraphNode,
    to: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result {
    change_edges(graph, dependencies(from, edges, count)?, to, false)
}

pub unsafe fn cuGraphConditionalHandleCreate(
    out: *mut CUgraphConditionalHandle,
    graph: CUgraph,
    context: CUcontext,
    default: c_uint,
    flags: c_uint,
) -> Result {
    let mut state = enter()?;
    state.context(context.addr()).and(valid(flags <= CU_GRAPH_COND_ASSIGN_DEFAULT))?;
    let conditions = &mut state.graph(graph.addr())?.conditions;
    let condition = Condition { memory: Allocation::new(4)?, default: (flags != 0).then_some(default) };
    put(out, condition.memory.address()).map(|()| conditions.push(Arc::new(condition)))
}

/// Handles are distinct multiples of 16.
fn id_of(handle: Handle) -> c_uint {
    (handle / 16) as c_uint
}

pub unsafe fn cuGraphGetId(graph: CUgraph, id: *mut c_uint) -> Result {
    enter()?.graph(graph.addr()).and_then(|_| put(id, id_of(graph.addr())))
}

pub unsafe fn cuGraphExecGetId(exec: CUgraphExec, id: *mut c_uint) -> Result {
    enter()?.exec(exec.addr()).and_then(|_| put(id, id_of(exec.addr())))
}

pub unsafe fn cuGraphNodeGetLocalId(node: CUgraphNode, id: *mut c_uint) -> Result {
    put(id, enter()?.node(node.addr())?.local_id)
}

pub unsafe fn cuGraphNodeGetToolsId(node: CUgraphNode, id: *mut c_ulonglong) -> Result {
    put(id, enter()?.node(node.addr()).map(|node| u64::from(id_of(node.graph)) << 32 | u64::from(node.local_id))?)
}

pub unsafe fn cuGraphNodeGetContainingGraph(node: CUgraphNode, graph: *mut CUgraph) -> Result {
    put(graph, enter()?.node(node.addr())?.graph as CUgraph)
}

/// Draws the nodes and edges, with no more detail for any flag.
pub unsafe fn cuGraphDebugDotPrint(graph: CUgraph, path: *const c_char, _flags: c_uint) -> Result {
    use std::os::unix::ffi::OsStrExt;

    let (mut state, mut dot) = (enter()?, String::from("digraph dot {\n"));
    for handle in state.graph(graph.addr())?.nodes.clone() {
        let node = state.node(handle)?;
        let label = match &node.work {
            Work::Kernel(launch) => launch.function.kernel().name.to_string_lossy().replace(['"', '\\'], "_"),
            Work::Copy(_) => "MEMCPY".into(),
            Work::Fill(_) => "MEMSET".into(),
            Work::Host(..) => "HOST".into(),
            Work::Values(_) => "BATCH_MEM_OP".into(),
            Work::Record(_) => "EVENT_RECORD".into(),
            Work::Wait(_) => "EVENT_WAIT".into(),
            Work::Child(_) => "GRAPH".into(),
            Work::Conditional(_) => "CONDITIONAL".into(),
            _ => "EMPTY".into(),
        };
        dot += &format!("{} [label=\"{label}\"];\n", id_of(handle));
        dot.extend(node.after.iter().map(|(earlier, _)| format!("{} -> {};\n", id_of(*earlier), id_of(handle))));
    }
    drop(state);
    std::fs::write(std::ffi::OsStr::from_bytes(text(path)?.to_bytes()), dot + "}\n")
        .or(Err(CUDA_ERROR_OPERATING_SYSTEM))
}
