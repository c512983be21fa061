//! The structure of graphs, and their executable instances.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr::{null, null_mut};

use outboard_abi::cuda::*;
use outboard_protocol::calls::EdgeChange;
use rustix::fs::MemfdFlags;

use super::handle::{GraphHandle, Handle, NodeHandle, StreamHandle};
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// Copies a list that the driver owns.
///
/// # Safety
/// `start` must be null, or point to `count` items.
pub(super) unsafe fn copied_list<T: Copy>(start: *const T, count: usize) -> Vec<T> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller vouches for the list.
    unsafe { std::slice::from_raw_parts(start, count) }.to_vec()
}

/// The nodes at one end of some edges, with the data of either every edge or none.
pub struct EdgeList {
    nodes: Vec<NodeHandle>,
    data: Vec<CUgraphEdgeData>,
}

impl EdgeList {
    /// Makes a list. `data` must be empty, or as long as `nodes`.
    pub fn new(nodes: Vec<NodeHandle>, data: Vec<CUgraphEdgeData>) -> CudaResult<EdgeList> {
        if !data.is_empty() && data.len() != nodes.len() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok(EdgeList { nodes, data })
    }

    /// Returns the nodes.
    pub fn nodes(&self) -> &[NodeHandle] {
        &self.nodes
    }

    /// Returns the data of the edges.
    pub fn data(&self) -> &[CUgraphEdgeData] {
        &self.data
    }

    /// Returns the nodes as the driver takes them, with a null pointer for an empty list.
    pub(super) fn raw_nodes(&mut self) -> *mut CUgraphNode {
        if self.nodes.is_empty() { null_mut() } else { self.nodes.as_mut_ptr().cast() }
    }

    /// Returns the data as the driver takes it, with a null pointer for an empty list.
    pub(super) fn raw_data(&self) -> *const CUgraphEdgeData {
        if self.data.is_empty() { null() } else { self.data.as_ptr() }
    }
}

/// A list of nodes that the driver can give.
#[derive(Clone, Copy)]
pub enum NodeQuery {
    /// All nodes of a graph.
    Nodes(GraphHandle),
    /// The nodes of a graph that depend on no other.
    Roots(GraphHandle),
    /// All edges of a graph.
    Edges(GraphHandle),
    /// The nodes on which a node depends.
    Dependencies(NodeHandle),
    /// The nodes that depend on a node.
    Dependents(NodeHandle),
}

/// The answer to a [`NodeQuery`].
pub struct NodeListing {
    /// The nodes. For a graph's edges, these are the nodes where the edges start.
    pub edges: EdgeList,
    /// The nodes where a graph's edges end. For other queries these are null.
    pub targets: Vec<NodeHandle>,
}

/// What the driver says of an attempt to instantiate a graph.
pub struct Instantiation {
    /// The instance, or the driver's error.
    pub exec: CudaResult<Handle<CUgraphExec_st>>,
    /// The driver's reason.
    pub reason: CUgraphInstantiateResult,
    /// The node that caused a failure, or null.
    pub node_at_fault: NodeHandle,
}

/// What the driver says of an attempt to update an instance.
pub struct Update {
    /// Whether the instance was updated.
    pub result: CudaResult,
    /// The driver's reason.
    pub reason: CUgraphExecUpdateResult,
    /// The node that caused a failure, or null.
    pub node_at_fault: NodeHandle,
    /// The start of the edge that caused a failure, or null.
    pub dependency_at_fault: NodeHandle,
}

impl Driver {
    /// Lists nodes, in two calls of which the first asks for their number.
    pub(crate) fn list_nodes(&self, query: NodeQuery) -> CudaResult<NodeListing> {
        let mut count = 0;
        // SAFETY: all lists are null.
        unsafe { self.fill_lists(query, null_mut(), null_mut(), null_mut(), &mut count) }?;
        let mut nodes = vec![null_mut(); count];
        let mut targets = vec![null_mut(); count];
        let mut data = vec![CUgraphEdgeData::default(); count];
        if count > 0 {
            // SAFETY: each list has room for `count` items.
            unsafe { self.fill_lists(query, nodes.as_mut_ptr(), targets.as_mut_ptr(), data.as_mut_ptr(), &mut count) }?;
        }
        let edges = EdgeList { nodes: nodes.into_iter().map(Handle).collect(), data };
        Ok(NodeListing { edges, targets: targets.into_iter().map(Handle).collect() })
    }

    /// # Safety
    /// Each list must be null, or have room for `count` items.
    unsafe fn fill_lists(
        &self,
        query: NodeQuery,
        nodes: *mut CUgraphNode,
        targets: *mut CUgraphNode,
        data: *mut CUgraphEdgeData,
        count: &mut usize,
    ) -> CudaResult {
        // SAFETY: the handle is the driver's own, and the caller vouches for the lists.
        let code = unsafe {
            match query {
                NodeQuery::Nodes(graph) => (self.cuGraphGetNodes)(graph.0, nodes, count),
                NodeQuery::Roots(graph) => (self.cuGraphGetRootNodes)(graph.0, nodes, count),
                NodeQuery::Edges(graph) => (self.cuGraphGetEdges_v2)(graph.0, nodes, targets, data, count),
                NodeQuery::Dependencies(node) => (self.cuGraphNodeGetDependencies_v2)(node.0, nodes, data, count),
                NodeQuery::Dependents(node) => (self.cuGraphNodeGetDependentNodes_v2)(node.0, nodes, data, count),
            }
        };
        status(code)
    }

    /// Adds or removes the edges from each node of `from` to the node at the same position in `to`.
    pub(crate) fn change_edges(
        &self,
        graph: GraphHandle,
        mut from: EdgeList,
        to: &[NodeHandle],
        change: EdgeChange,
    ) -> CudaResult {
        if from.nodes.len() != to.len() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let apply = match change {
            EdgeChange::Add => self.cuGraphAddDependencies_v2,
            EdgeChange::Remove => self.cuGraphRemoveDependencies_v2,
        };
        // SAFETY: the handles are the driver's own, and each list is null or as long as `to`.
        status(unsafe { apply(graph.0, from.raw_nodes(), to.as_ptr().cast(), from.raw_data(), to.len()) })
    }

    /// Makes an executable instance of a graph.
    pub(crate) fn instantiate(&self, graph: GraphHandle, flags: u64) -> Instantiation {
        let mut params = CUDA_GRAPH_INSTANTIATE_PARAMS { flags, ..Default::default() };
        // SAFETY: the handle is the driver's own, and the other pointers are the output and a local.
        let exec = output(|exec| unsafe { (self.cuGraphInstantiateWithParams)(exec, graph.0, &mut params) });
        Instantiation { exec: exec.map(Handle), reason: params.result_out, node_at_fault: Handle(params.hErrNode_out) }
    }

    /// Uploads an instance and waits for that, if it is one that kernels may launch.
    pub(crate) fn upload_for_kernels(&self, exec: Handle<CUgraphExec_st>, stream: StreamHandle) -> CudaResult {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let flags = output(|flags| unsafe { (self.cuGraphExecGetFlags)(exec.0, flags) })?;
        if flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) == 0 {
            return Ok(());
        }
        // SAFETY: the handles are the driver's own.
        status(unsafe { (self.cuGraphUpload)(exec.0, stream.0) })?;
        self.synchronize_stream(stream)
    }

    /// Gives an instance the parameters of a graph that has the same structure.
    pub(crate) fn update_instance(&self, exec: Handle<CUgraphExec_st>, graph: GraphHandle) -> Update {
        let mut info = CUgraphExecUpdateResultInfo::default();
        // SAFETY: the handles are the driver's own, and the only other pointer is to a local.
        let code = unsafe { (self.cuGraphExecUpdate_v2)(exec.0, graph.0, &mut info) };
        Update {
            result: status(code),
            reason: info.result,
            node_at_fault: Handle(info.errorNode),
            dependency_at_fault: Handle(info.errorFromNode),
        }
    }

    /// Describes a graph in the DOT language. The driver writes only to a path, so it gets that of a file in memory.
    pub(crate) fn print_graph(&self, graph: GraphHandle, flags: u32) -> CudaResult<Vec<u8>> {
        let file = rustix::fs::memfd_create("outboard-graph", MemfdFlags::CLOEXEC);
        let mut file = File::from(file.map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?);
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
        // SAFETY: the handle is the driver's own, and the path is a string.
        status(unsafe { (self.cuGraphDebugDotPrint)(graph.0, path.as_ptr(), flags) })?;
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
        Ok(text)
    }
}
