//! The structure of graphs: creating and cloning them, their edges, and queries of both.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::iter::repeat;
use std::os::unix::ffi::OsStrExt;

use super::*;
use crate::graph::{Condition, Dependency};
use crate::space::Allocation;

/// An edge of a graph.
#[derive(Clone, Copy)]
struct Edge {
    from: Dependency,
    to: NodeId,
}

/// Reads a caller's list of dependencies. With no `edges`, they are ordinary ones.
///
/// # Safety
/// `nodes` and `edges` must each be null or have `count` elements.
pub unsafe fn read_dependencies(
    nodes: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result<Vec<Dependency>> {
    // SAFETY: the caller vouches for the array.
    let nodes = unsafe { slice(nodes, count) }?;
    // SAFETY: the caller vouches for the array.
    let edges = unsafe { slice(edges, count) }.unwrap_or_default();
    let edges = edges.iter().copied().chain(repeat(CUgraphEdgeData::default()));
    Ok(nodes.iter().zip(edges).map(|(&node, edge)| Dependency { node: node.into(), edge }).collect())
}

/// Answers a query for a list of nodes, each with the data of an edge. With no array of nodes, it only counts them.
///
/// # Safety
/// `nodes` and `edges` must each be null or writable for `*count` elements. If `nodes` is not null, `*count` must be
/// set.
unsafe fn answer_list(
    found: &[Dependency],
    nodes: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: &InOut<usize>,
) -> Result {
    if nodes.is_null() {
        return count.write(found.len());
    }
    let capacity = count.read()?;
    // The arrays are filled to their end, with nulls after what was found.
    let padded = found.iter().copied().chain(repeat(Dependency::on(NodeId::NULL)));
    // SAFETY: the caller vouches for the array.
    let edges = unsafe { OutArray::new(edges, capacity) };
    if edges.is_null() {
        let is_ordinary = |edge: CUgraphEdgeData| edge.from_port == 0 && edge.to_port == 0 && edge.type_ == 0;
        require(found.iter().all(|entry| is_ordinary(entry.edge)), CUDA_ERROR_LOSSY_QUERY)?;
    } else {
        edges.fill(padded.clone().map(|entry| entry.edge))?;
    }
    // SAFETY: the caller vouches for the array.
    let nodes = unsafe { OutArray::new(nodes, capacity) };
    nodes.fill(padded.map(|entry| entry.node))?;
    count.write(capacity.min(found.len()))
}

fn edges_of(state: &mut State, graph: GraphId) -> Result<Vec<Edge>> {
    let mut edges = Vec::new();
    for to in state.graph(graph)?.nodes.clone() {
        edges.extend(state.node(to)?.after.iter().map(|&from| Edge { from, to }));
    }
    Ok(edges)
}

/// Creates an empty graph.
pub fn cuGraphCreate(out: Out<CUgraph>, flags: c_uint) -> Result {
    valid(flags == 0)?;
    out.check()?;
    out.write(lock_state()?.create_graph(0)?)
}

/// Clones a graph.
pub fn cuGraphClone(out: Out<CUgraph>, graph: GraphId) -> Result {
    out.check()?;
    out.write(lock_state()?.clone_graph(graph, 0)?)
}

/// Destroys a graph, unless a node owns it or a capture is adding to it.
pub fn cuGraphDestroy(graph: GraphId) -> Result {
    let mut state = lock_state()?;
    valid(state.graph(graph)?.depth == 0)?;
    require(state.captures.values().all(|capture| capture.graph != graph), CUDA_ERROR_ILLEGAL_STATE)?;
    state.destroy_graph(graph);
    Ok(())
}

/// Destroys a node.
pub fn cuGraphDestroyNode(node: NodeId) -> Result {
    lock_state()?.destroy_node(node)
}

/// Returns the clone of a node in the clone of its graph.
pub fn cuGraphNodeFindInClone(out: Out<CUgraphNode>, original: NodeId, clone: GraphId) -> Result {
    let mut state = lock_state()?;
    for node in state.graph(clone)?.nodes.clone() {
        if state.node(node)?.cloned_from == Some(original) {
            return out.write(node);
        }
    }
    Err(CUDA_ERROR_INVALID_VALUE)
}

/// Returns a node's type.
pub fn cuGraphNodeGetType(node: NodeId, kind: Out<CUgraphNodeType>) -> Result {
    kind.write(lock_state()?.node(node)?.work.node_type())
}

/// Lists a graph's nodes.
///
/// # Safety
/// `out` must be null, or writable for `*count` elements.
pub unsafe fn cuGraphGetNodes(graph: GraphId, out: *mut CUgraphNode, count: InOut<usize>) -> Result {
    let found: Vec<_> = lock_state()?.graph(graph)?.nodes.iter().copied().map(Dependency::on).collect();
    // SAFETY: the caller vouches for the array.
    unsafe { answer_list(&found, out, null_mut(), &count) }
}

/// Lists the nodes of a graph that depend on no other.
///
/// # Safety
/// `out` must be null, or writable for `*count` elements.
pub unsafe fn cuGraphGetRootNodes(graph: GraphId, out: *mut CUgraphNode, count: InOut<usize>) -> Result {
    let mut state = lock_state()?;
    let mut found = Vec::new();
    for node in state.graph(graph)?.nodes.clone() {
        if state.node(node)?.after.is_empty() {
            found.push(Dependency::on(node));
        }
    }
    // SAFETY: the caller vouches for the array.
    unsafe { answer_list(&found, out, null_mut(), &count) }
}

/// Lists a graph's edges.
///
/// # Safety
/// `from`, `to` and `edges` must each be null, or writable for `*count` elements.
pub unsafe fn cuGraphGetEdges_v2(
    graph: GraphId,
    from: *mut CUgraphNode,
    to: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: InOut<usize>,
) -> Result {
    let found = edges_of(&mut *lock_state()?, graph)?;
    valid(from.is_null() == to.is_null())?;
    let capacity = if to.is_null() { 0 } else { count.read()? };
    let sources: Vec<_> = found.iter().map(|edge| edge.from).collect();
    // SAFETY: the caller vouches for the arrays.
    unsafe { answer_list(&sources, from, edges, &count) }?;
    // SAFETY: the caller vouches for the array, whose capacity was read before `count` was overwritten.
    let to = unsafe { OutArray::new(to, capacity) };
    to.fill(found.iter().map(|edge| edge.to).chain(repeat(NodeId::NULL)))
}

/// Lists the nodes that a node depends on.
///
/// # Safety
/// `out` and `edges` must each be null, or writable for `*count` elements.
pub unsafe fn cuGraphNodeGetDependencies_v2(
    node: NodeId,
    out: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: InOut<usize>,
) -> Result {
    let found = lock_state()?.node(node)?.after.clone();
    // SAFETY: the caller vouches for the arrays.
    unsafe { answer_list(&found, out, edges, &count) }
}

/// Lists the nodes that depend on a node.
///
/// # Safety
/// `out` and `edges` must each be null, or writable for `*count` elements.
pub unsafe fn cuGraphNodeGetDependentNodes_v2(
    node: NodeId,
    out: *mut CUgraphNode,
    edges: *mut CUgraphEdgeData,
    count: InOut<usize>,
) -> Result {
    let mut state = lock_state()?;
    let graph = state.node(node)?.graph;
    let outgoing = edges_of(&mut state, graph)?.into_iter().filter(|edge| edge.from.node == node);
    let found: Vec<_> = outgoing.map(|Edge { from, to }| Dependency { node: to, edge: from.edge }).collect();
    // SAFETY: the caller vouches for the arrays.
    unsafe { answer_list(&found, out, edges, &count) }
}

/// Reads a caller's list of edges.
///
/// # Safety
/// `from`, `to` and `edges` must each be null or have `count` elements.
unsafe fn read_edges(
    from: *const CUgraphNode,
    to: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result<Vec<Edge>> {
    // SAFETY: the caller vouches for the arrays.
    let from = unsafe { read_dependencies(from, edges, count) }?;
    // SAFETY: the caller vouches for the array.
    let to = unsafe { slice(to, count) }?;
    Ok(from.into_iter().zip(to).map(|(from, &to)| Edge { from, to: to.into() }).collect())
}

/// Checks that edges are distinct, and each joins two nodes of a graph. Returns how many of them the graph has.
fn count_existing(state: &mut State, graph: GraphId, edges: &[Edge]) -> Result<usize> {
    state.graph(graph)?;
    let mut existing = 0;
    for (index, &Edge { from, to }) in edges.iter().enumerate() {
        state.check_dependencies(graph, &[from, Dependency::on(to)])?;
        valid(!edges[..index].iter().any(|earlier| earlier.to == to && earlier.from.node == from.node))?;
        if state.node(to)?.after.iter().any(|dependency| dependency.node == from.node) {
            existing += 1;
        }
    }
    Ok(existing)
}

/// Adds edges to a graph: all of them, or on failure none.
///
/// # Safety
/// `from`, `to` and `edges` must each be null or have `count` elements.
pub unsafe fn cuGraphAddDependencies_v2(
    graph: GraphId,
    from: *const CUgraphNode,
    to: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result {
    // SAFETY: the caller vouches for the arrays.
    let edges = unsafe { read_edges(from, to, edges, count) }?;
    let mut state = lock_state()?;
    valid(count_existing(&mut state, graph, &edges)? == 0)?;
    for Edge { from, to } in edges {
        state.node(to)?.after.push(from);
    }
    Ok(())
}

/// Removes edges from a graph: all of them, or on failure none.
///
/// # Safety
/// `from`, `to` and `edges` must each be null or have `count` elements.
pub unsafe fn cuGraphRemoveDependencies_v2(
    graph: GraphId,
    from: *const CUgraphNode,
    to: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
) -> Result {
    // SAFETY: the caller vouches for the arrays.
    let edges = unsafe { read_edges(from, to, edges, count) }?;
    let mut state = lock_state()?;
    valid(count_existing(&mut state, graph, &edges)? == edges.len())?;
    for Edge { from, to } in edges {
        state.node(to)?.after.retain(|dependency| dependency.node != from.node);
    }
    Ok(())
}

/// Creates a condition for a graph's conditional nodes.
pub fn cuGraphConditionalHandleCreate(
    out: Out<CUgraphConditionalHandle>,
    graph: GraphId,
    context: ContextId,
    default: c_uint,
    flags: c_uint,
) -> Result {
    let mut state = lock_state()?;
    state.context(context)?;
    valid(flags <= CU_GRAPH_COND_ASSIGN_DEFAULT)?;
    let graph = state.graph(graph)?;
    let default = (flags == CU_GRAPH_COND_ASSIGN_DEFAULT).then_some(default);
    let condition = Condition { memory: Allocation::for_variables(4)?, default };
    out.write(condition.memory.address())?;
    graph.conditions.push(Arc::new(condition));
    Ok(())
}

/// Returns a graph's unique number.
pub fn cuGraphGetId(graph: GraphId, id: Out<c_uint>) -> Result {
    lock_state()?.graph(graph)?;
    id.write(graph.serial())
}

/// Returns an executable graph's unique number.
pub fn cuGraphExecGetId(exec: ExecId, id: Out<c_uint>) -> Result {
    lock_state()?.exec(exec)?;
    id.write(exec.serial())
}

/// Returns a node's number in its graph.
pub fn cuGraphNodeGetLocalId(node: NodeId, id: Out<c_uint>) -> Result {
    id.write(lock_state()?.node(node)?.local_id)
}

/// Returns the number of a node's graph in the upper half of a word, and the node's own in the lower half.
pub fn cuGraphNodeGetToolsId(node: NodeId, id: Out<c_ulonglong>) -> Result {
    let mut state = lock_state()?;
    let node = state.node(node)?;
    id.write(u64::from(node.graph.serial()) << 32 | u64::from(node.local_id))
}

/// Returns the graph that has a node.
pub fn cuGraphNodeGetContainingGraph(node: NodeId, graph: Out<CUgraph>) -> Result {
    graph.write(lock_state()?.node(node)?.graph)
}

/// Writes a graph's nodes and edges to a file, in Graphviz's format. No flag adds any detail.
pub fn cuGraphDebugDotPrint(graph: GraphId, path: Text, _flags: c_uint) -> Result {
    let dot = draw(&mut *lock_state()?, graph)?;
    let path = OsStr::from_bytes(path.read()?.to_bytes());
    std::fs::write(path, dot).or(Err(CUDA_ERROR_OPERATING_SYSTEM))
}

fn draw(state: &mut State, graph: GraphId) -> Result<String> {
    let mut dot = String::from("digraph dot {\n");
    for id in state.graph(graph)?.nodes.clone() {
        let node = state.node(id)?;
        let label = match &node.work {
            Work::Kernel(launch) => &launch.function.kernel().name.to_string_lossy().replace(['"', '\\'], "_"),
            Work::Memcpy(_) => "MEMCPY",
            Work::Memset(_) => "MEMSET",
            Work::Host(_) => "HOST",
            Work::MemOps(_) => "BATCH_MEM_OP",
            Work::RecordEvent(_) => "EVENT_RECORD",
            Work::WaitEvent(_) => "EVENT_WAIT",
            Work::ChildGraph(_) => "GRAPH",
            Work::Conditional(_) => "CONDITIONAL",
            _ => "EMPTY",
        };
        dot += &format!("{} [label=\"{label}\"];\n", id.serial());
        for dependency in &node.after {
            dot += &format!("{} -> {};\n", dependency.node.serial(), id.serial());
        }
    }
    Ok(dot + "}\n")
}
