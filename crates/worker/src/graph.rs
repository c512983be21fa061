//! Capturing, inspecting and instantiating graphs.

use std::ffi::CString;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr::{null, null_mut};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, AnyId, CapturePoint, CapturedGraph, DeviceHandle, EdgeChange, Edges, GraphExecId, GraphId, InstantiateReport,
    Kind, ListedNodes, NodeId, NodeList, OutermostOwner, PrintedGraph, Raw, UpdateReport,
};
use zerocopy::IntoBytes;

use crate::host_nodes::{HostNodeOrder, host_node_order};
use crate::id::Id;
use crate::worker::{Outcome, Worker};

/// Edges in the driver's form.
pub struct RawEdges {
    nodes: Vec<CUgraphNode>,
    data: Vec<CUgraphEdgeData>,
}

impl RawEdges {
    /// The nodes, their data and their number. An empty list is a null pointer.
    pub fn raw(&mut self) -> (*mut CUgraphNode, *const CUgraphEdgeData, usize) {
        let nodes = if self.nodes.is_empty() { null_mut() } else { self.nodes.as_mut_ptr() };
        (nodes, if self.data.is_empty() { null() } else { self.data.as_ptr() }, self.nodes.len())
    }
}

impl Worker {
    pub fn raw_edges(&self, edges: &Edges) -> Outcome<RawEdges> {
        if !edges.data.is_empty() && edges.data.len() != edges.nodes.len() {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        Ok(RawEdges { nodes: self.handles.all(&edges.nodes)?, data: edges.data.iter().map(|data| data.0).collect() })
    }

    fn found_nodes(&mut self, nodes: &[CUgraphNode], graph: Id) -> Vec<NodeId> {
        nodes.iter().filter_map(|node| self.found_node(*node, graph)).collect()
    }

    /// `None` for a null node.
    fn found_node(&mut self, node: CUgraphNode, graph: Id) -> Option<NodeId> {
        self.handles.found::<NodeId>(node, graph).typed().ok()
    }

    fn found_edges(&mut self, nodes: &[CUgraphNode], data: &[CUgraphEdgeData], graph: Id) -> Edges {
        let special = data.iter().any(|data| data.as_bytes() != [0; size_of::<CUgraphEdgeData>()]);
        Edges {
            nodes: self.found_nodes(nodes, graph),
            data: data.iter().copied().filter(|_| special).map(Raw).collect(),
        }
    }

    pub fn begin_capture(&mut self, stream: CUstream, into: Option<&CapturePoint>) -> Outcome {
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        let Some(CapturePoint { graph, dependencies: edges }) = into else {
            return cu!(self.driver, cuStreamBeginCapture_v2(stream, mode));
        };
        let (graph, mut edges) = (self.handles.get::<GraphId>(Id::of(*graph))?, self.raw_edges(edges)?);
        let (nodes, data, count) = edges.raw();
        cu!(self.driver, cuStreamBeginCaptureToGraph(stream, graph, nodes, data, count, mode))
    }

    /// A graph must never silently lack a call that was captured into it.
    pub fn spoil_capture(&mut self, context: Id, error: CUresult) {
        if let Ok(context) = self.context(context) {
            context.capture_failure.get_or_insert(error);
        }
    }

    pub fn end_capture(&mut self, context: Id, stream: CUstream) -> Outcome {
        let (failure, mut graph) = (self.context(context)?.capture_failure.take(), null_mut());
        cu!(self.driver, cuStreamEndCapture(stream, &raw mut graph))?;
        let id = self.handles.found::<GraphId>(graph, Id::NONE);
        self.answer::<calls::EndCapture>(CapturedGraph { graph: id.typed()? }).and(failure.map_or(Ok(()), Err))
    }

    pub fn capture_info(&mut self, stream: CUstream) -> Outcome {
        let (mut status, mut number, mut graph, mut nodes, mut data, mut count) = (0, 0, null_mut(), null(), null(), 0);
        cu!(
            self.driver,
            cuStreamGetCaptureInfo_v3(
                stream,
                &raw mut status,
                &raw mut number,
                &raw mut graph,
                &raw mut nodes,
                &raw mut data,
                &raw mut count
            )
        )?;
        if status != CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        }
        // SAFETY: each list is null, or holds `count` items until the next call on the stream.
        let (nodes, data) = unsafe { (items(nodes, count), items(data, count)) };
        let graph = self.handles.found::<GraphId>(graph, Id::NONE);
        let edges = self.found_edges(nodes, data, graph);
        self.answer::<calls::GetCapturePoint>(CapturePoint { graph: graph.typed()?, dependencies: edges })
    }

    pub fn update_capture(&mut self, stream: CUstream, edges: &Edges, flags: u32) -> Outcome {
        let mut edges = self.raw_edges(edges)?;
        let (nodes, data, count) = edges.raw();
        cu!(self.driver, cuStreamUpdateCaptureDependencies_v2(stream, nodes, data, count, flags))
    }

    pub fn find_outermost_owner(&mut self, node: NodeId) -> Outcome {
        let owner = AnyId::from_bits(self.handles.outermost_owner(Id::of(node)).0).unwrap_or(node.into());
        self.answer::<calls::FindOutermostOwner>(OutermostOwner { owner })
    }

    pub fn list_nodes(&mut self, which: NodeList) -> Outcome {
        let (of, of_graph) = match which {
            NodeList::Nodes(graph) | NodeList::Roots(graph) | NodeList::Edges(graph) => (Id::of(graph), true),
            NodeList::Dependencies(node) | NodeList::Dependents(node) => (Id::of(node), false),
        };
        let (driver, raw) = (self.driver, self.handles.raw(if of_graph { Kind::Graph } else { Kind::Node }, of)?);
        let list = |nodes, targets, data, count| match which {
            NodeList::Nodes(_) => cu!(driver, cuGraphGetNodes(raw as _, nodes, count)),
            NodeList::Roots(_) => cu!(driver, cuGraphGetRootNodes(raw as _, nodes, count)),
            NodeList::Edges(_) => cu!(driver, cuGraphGetEdges_v2(raw as _, nodes, targets, data, count)),
            NodeList::Dependencies(_) => cu!(driver, cuGraphNodeGetDependencies_v2(raw as _, nodes, data, count)),
            NodeList::Dependents(_) => cu!(driver, cuGraphNodeGetDependentNodes_v2(raw as _, nodes, data, count)),
        };
        let mut count = 0;
        list(null_mut(), null_mut(), null_mut(), &raw mut count)?;
        let (mut nodes, mut targets) = (vec![null_mut(); count], vec![null_mut(); count]);
        let mut data = vec![CUgraphEdgeData::default(); count];
        if count > 0 {
            list(nodes.as_mut_ptr(), targets.as_mut_ptr(), data.as_mut_ptr(), &raw mut count)?;
        }
        let graph = if of_graph { of } else { self.handles.owner(of) };
        let found =
            ListedNodes { nodes: self.found_edges(&nodes, &data, graph), targets: self.found_nodes(&targets, graph) };
        self.answer::<calls::ListNodes>(found)
    }

    pub fn change_edges(&mut self, graph: Id, from: &Edges, to: &[NodeId], change: EdgeChange) -> Outcome {
        let (graph, mut from, to) = (self.handles.get::<GraphId>(graph)?, self.raw_edges(from)?, self.handles.all(to)?);
        match from.raw() {
            (_, _, count) if count != to.len() => Err(CUDA_ERROR_INVALID_VALUE),
            (from, data, count) if change == EdgeChange::Add => {
                cu!(self.driver, cuGraphAddDependencies_v2(graph, from, to.as_ptr(), data, count))
            }
            (from, data, count) => {
                cu!(self.driver, cuGraphRemoveDependencies_v2(graph, from, to.as_ptr(), data, count))
            }
        }
    }

    pub fn instantiate(&mut self, id: Id, graph: Id, flags: u64) -> Outcome {
        self.handles.vacant(Kind::GraphExec, id)?;
        let (raw, mut params) =
            (self.handles.get::<GraphId>(graph)?, CUDA_GRAPH_INSTANTIATE_PARAMS { flags, ..Default::default() });
        let exec = made!(self.driver, cuGraphInstantiateWithParams(_, raw, &raw mut params));
        let node_at_fault = self.found_node(params.hErrNode_out, graph);
        let order = match exec.is_ok() && self.host_nodes.exist {
            true => host_node_order(self.driver, raw).unwrap_or(HostNodeOrder::Parallel),
            false => HostNodeOrder::NoHostNodes,
        };
        self.host_nodes.any_parallel |= order == HostNodeOrder::Parallel;
        let has_host_nodes = order != HostNodeOrder::NoHostNodes;
        self.answer::<calls::Instantiate>(InstantiateReport {
            result: params.result_out,
            node_at_fault,
            has_host_nodes,
        })?;
        self.handles.insert(id, exec? as usize, Default::default());
        Ok(())
    }

    pub fn device_handle(&mut self, exec: Id) -> Outcome {
        let exec = self.handles.get::<GraphExecId>(exec)?;
        self.answer::<calls::GetDeviceHandle>(DeviceHandle { handle: exec as u64 })
    }

    pub fn update_exec(&mut self, exec: Id, graph: Id) -> Outcome {
        let (exec, raw) = (self.handles.get::<GraphExecId>(exec)?, self.handles.get::<GraphId>(graph)?);
        let mut info = CUgraphExecUpdateResultInfo::default();
        let updated = cu!(self.driver, cuGraphExecUpdate_v2(exec, raw, &raw mut info));
        let report = UpdateReport {
            result: info.result,
            node_at_fault: self.found_node(info.errorNode, graph),
            dependency_at_fault: self.found_node(info.errorFromNode, graph),
        };
        self.answer::<calls::UpdateExec>(report).and(updated)
    }

    /// The driver writes only to a path, so it is given that of a file in memory.
    pub fn print_graph(&mut self, graph: Id, flags: u32) -> Outcome {
        let graph = self.handles.get::<GraphId>(graph)?;
        let file = rustix::fs::memfd_create("outboard-graph", rustix::fs::MemfdFlags::CLOEXEC);
        let mut file = std::fs::File::from(file.map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?);
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
        cu!(self.driver, cuGraphDebugDotPrint(graph, path.as_ptr(), flags))?;
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(|_| CUDA_ERROR_OPERATING_SYSTEM)?;
        self.answer::<calls::PrintGraph>(PrintedGraph { dot: text })
    }
}

/// # Safety
/// `start` must be null, or point to `count` items that outlive the slice.
pub unsafe fn items<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}
