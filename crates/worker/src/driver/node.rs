//! The nodes of graphs, and their parameters.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{CallbackId, FunctionId, Launch, LaunchConfig, NodeParams, ParamForm, ParamLayout, Raw};

use super::callbacks::on_host_node;
use super::code::Function;
use super::copy::CheckedCopy;
use super::graph::{EdgeList, copied_list};
use super::handle::{ContextHandle, EventHandle, GraphHandle, Handle, HandleTable, NodeHandle};
use super::launch::KernelParams;
use super::result::{CudaResult, output, status};
use super::table::Driver;

/// What a node is to do. This is the protocol's [`NodeParams`], with handles in place of ids.
pub enum NodeSpec<'a> {
    /// Nothing.
    Empty,
    /// A launch, with the bytes of its parameters.
    Kernel(&'a Function, &'a Launch, &'a [u8]),
    /// A copy.
    Copy(CheckedCopy, ContextHandle),
    /// A memset.
    Memset(CUDA_MEMSET_NODE_PARAMS, ContextHandle),
    /// A function of the client.
    Host(CallbackId),
    /// A clone of another graph.
    Child(GraphHandle),
    /// Another graph, which the node owns from then on.
    MovedChild(GraphHandle),
    /// The record of an event.
    RecordEvent(EventHandle),
    /// A wait for an event.
    WaitEvent(EventHandle),
    /// A batch of operations on words of memory.
    MemoryOperations(&'a [Raw<flat::CUstreamBatchMemOpParams>], ContextHandle),
    /// A branch or a loop.
    Conditional {
        /// The value that kernels set to steer the node.
        handle: CUgraphConditionalHandle,
        /// The kind of branch or loop.
        kind: CUgraphConditionalNodeType,
        /// How many graphs the driver is to make as the node's bodies.
        body_count: u32,
        /// The node's context.
        context: ContextHandle,
    },
}

/// A node's parameters in the driver's form, with the lists to which they point.
struct RawNode<'a> {
    params: CUgraphNodeParams,
    _kernel_params: Option<KernelParams<'a>>,
    _operations: Vec<flat::CUstreamBatchMemOpParams>,
}

impl<'a> RawNode<'a> {
    fn new(spec: &NodeSpec<'a>, handles: &impl HandleTable) -> CudaResult<RawNode<'a>> {
        let mut params = CUgraphNodeParams::default();
        let mut kernel_params = None;
        let mut operations = Vec::new();
        // The driver refuses a node unless all bytes behind its member are zero, and an older driver's members are
        // shorter. Assigning a whole structure would leave its padding undefined, so each field is set by itself.
        let member = &mut params.__bindgen_anon_1;
        params.type_ = match *spec {
            NodeSpec::Empty => CU_GRAPH_NODE_TYPE_EMPTY,
            NodeSpec::Kernel(function, launch, bytes) => {
                let pointers = kernel_params.insert(KernelParams::new(function, launch.param_form, bytes)?);
                member.kernel.func = function.handle.0;
                [member.kernel.gridDimX, member.kernel.gridDimY, member.kernel.gridDimZ] = launch.config.grid;
                [member.kernel.blockDimX, member.kernel.blockDimY, member.kernel.blockDimZ] = launch.config.block;
                member.kernel.sharedMemBytes = launch.config.shared_bytes;
                member.kernel.kernelParams = pointers.list();
                member.kernel.extra = pointers.extra();
                CU_GRAPH_NODE_TYPE_KERNEL
            }
            NodeSpec::Copy(ref copy, context) => {
                member.memcpy.copyCtx = context.0;
                member.memcpy.copyParams = copy.describe(handles)?;
                CU_GRAPH_NODE_TYPE_MEMCPY
            }
            NodeSpec::Memset(memset, context) => {
                member.memset.dst = memset.dst;
                member.memset.pitch = memset.pitch;
                member.memset.value = memset.value;
                member.memset.elementSize = memset.elementSize;
                member.memset.width = memset.width;
                member.memset.height = memset.height;
                member.memset.ctx = context.0;
                CU_GRAPH_NODE_TYPE_MEMSET
            }
            NodeSpec::Host(callback) => {
                member.host.fn_ = Some(on_host_node);
                member.host.userData = callback.0 as _;
                CU_GRAPH_NODE_TYPE_HOST
            }
            NodeSpec::Child(graph) => {
                member.graph.graph = graph.0;
                CU_GRAPH_NODE_TYPE_GRAPH
            }
            NodeSpec::MovedChild(graph) => {
                member.graph.graph = graph.0;
                member.graph.ownership = CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
                CU_GRAPH_NODE_TYPE_GRAPH
            }
            NodeSpec::RecordEvent(event) => {
                member.eventRecord.event = event.0;
                CU_GRAPH_NODE_TYPE_EVENT_RECORD
            }
            NodeSpec::WaitEvent(event) => {
                member.eventWait.event = event.0;
                CU_GRAPH_NODE_TYPE_WAIT_EVENT
            }
            NodeSpec::MemoryOperations(wanted, context) => {
                operations.extend(wanted.iter().map(|operation| operation.0));
                member.memOp.ctx = context.0;
                member.memOp.count = operations.len() as u32;
                member.memOp.paramArray = operations.as_mut_ptr().cast();
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP
            }
            NodeSpec::Conditional { handle, kind, body_count, context } => {
                member.conditional.handle = handle;
                member.conditional.type_ = kind;
                member.conditional.size = body_count;
                member.conditional.ctx = context.0;
                CU_GRAPH_NODE_TYPE_CONDITIONAL
            }
        };
        Ok(RawNode { params, _kernel_params: kernel_params, _operations: operations })
    }
}

/// A node that has just been added to a graph.
pub struct NewNode {
    /// The node.
    pub node: NodeHandle,
    /// The graphs that the driver has made as the bodies of a conditional node.
    pub bodies: Vec<GraphHandle>,
}

impl Driver {
    /// Adds a node to a graph, after some of its nodes.
    pub(crate) fn add_node(
        &self,
        graph: GraphHandle,
        mut after: EdgeList,
        spec: &NodeSpec<'_>,
        handles: &impl HandleTable,
    ) -> CudaResult<NewNode> {
        let mut raw = RawNode::new(spec, handles)?;
        let nodes = after.raw_nodes();
        let data = after.raw_data();
        let count = after.nodes().len();
        // SAFETY: the handles are the driver's own, each list is null or holds `count` items, and `raw` is alive.
        let node =
            output(|node| unsafe { (self.cuGraphAddNode_v2)(node, graph.0, nodes, data, count, &mut raw.params) })?;
        let mut bodies = Vec::new();
        if let NodeSpec::Conditional { body_count, .. } = *spec {
            // SAFETY: for a conditional node the driver has pointed this field at the bodies, which the node owns.
            bodies = unsafe { copied_list(raw.params.__bindgen_anon_1.conditional.phGraph_out, body_count as usize) };
        }
        Ok(NewNode { node: Handle(node), bodies: bodies.into_iter().map(Handle).collect() })
    }

    /// Changes a node's parameters in its graph, or else only in the instance `exec`.
    pub(crate) fn set_node_params(
        &self,
        exec: Option<Handle<CUgraphExec_st>>,
        node: NodeHandle,
        spec: &NodeSpec<'_>,
        handles: &impl HandleTable,
    ) -> CudaResult {
        let mut raw = RawNode::new(spec, handles)?;
        // SAFETY: the handles are the driver's own, and `raw` outlives the call.
        let code = unsafe {
            match exec {
                Some(exec) => (self.cuGraphExecNodeSetParams)(exec.0, node.0, &mut raw.params),
                None => (self.cuGraphNodeSetParams)(node.0, &mut raw.params),
            }
        };
        status(code)
    }

    /// Returns a node's type.
    pub(crate) fn node_type(&self, node: NodeHandle) -> CudaResult<CUgraphNodeType> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|kind| unsafe { (self.cuGraphNodeGetType)(node.0, kind) })
    }

    /// Returns the graph that a child graph node holds.
    pub(crate) fn child_graph(&self, node: NodeHandle) -> CudaResult<GraphHandle> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|graph| unsafe { (self.cuGraphChildGraphNodeGetGraph)(node.0, graph) }).map(Handle)
    }

    /// Returns the parameters of a kernel node. `find` gives the session's function for the node's handle.
    pub(crate) fn kernel_node_params<'a>(
        &self,
        node: NodeHandle,
        find: impl FnOnce(Handle<CUfunc_st>) -> Option<(FunctionId, &'a Function)>,
    ) -> CudaResult<NodeParams> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let kernel = output(|kernel| unsafe { (self.cuGraphKernelNodeGetParams_v2)(node.0, kernel) })?;
        let found = find(Handle(kernel.func)).filter(|(_, function)| function.handle.0 == kernel.func);
        let (id, function) = found.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let config = LaunchConfig {
            grid: [kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ],
            block: [kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ],
            shared_bytes: kernel.sharedMemBytes,
            attributes: Vec::new(),
        };
        let has_buffer = kernel.kernelParams.is_null() && !kernel.extra.is_null();
        let param_form = if has_buffer { ParamForm::Buffer } else { ParamForm::List };
        let layout = function.params.iter().map(ParamLayout::range);
        let mut params = Vec::new();
        // SAFETY: the node owns both lists, in the forms that a launch takes, for a kernel with this layout.
        unsafe { outboard_abi::params::gather(layout, kernel.kernelParams, kernel.extra, &mut params) }?;
        Ok(NodeParams::Kernel { launch: Launch { function: id, config, param_form }, params })
    }

    /// Returns the parameters of a copy node.
    pub(crate) fn copy_node_params(&self, node: NodeHandle) -> CudaResult<CUDA_MEMCPY3D> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|copy| unsafe { (self.cuGraphMemcpyNodeGetParams)(node.0, copy) })
    }

    /// Returns the parameters of a memset node.
    pub(crate) fn memset_node_params(&self, node: NodeHandle) -> CudaResult<CUDA_MEMSET_NODE_PARAMS> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        output(|memset| unsafe { (self.cuGraphMemsetNodeGetParams)(node.0, memset) })
    }

    /// Returns the function of the client for which a host node stands.
    pub(crate) fn host_node_callback(&self, node: NodeHandle) -> CudaResult<CallbackId> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let host = output(|host| unsafe { (self.cuGraphHostNodeGetParams)(node.0, host) })?;
        Ok(CallbackId(host.userData as u64))
    }

    /// Returns the address of the event that a node records. The program may have destroyed that event.
    pub(crate) fn recorded_event_address(&self, node: NodeHandle) -> CudaResult<usize> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let event = output(|event| unsafe { (self.cuGraphEventRecordNodeGetEvent)(node.0, event) })?;
        Ok(event as usize)
    }

    /// Returns the address of the event that a node waits for. The program may have destroyed that event.
    pub(crate) fn awaited_event_address(&self, node: NodeHandle) -> CudaResult<usize> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let event = output(|event| unsafe { (self.cuGraphEventWaitNodeGetEvent)(node.0, event) })?;
        Ok(event as usize)
    }

    /// Returns the operations of a batch node, and the address of the node's context.
    pub(crate) fn batch_node_params(
        &self,
        node: NodeHandle,
    ) -> CudaResult<(Vec<Raw<flat::CUstreamBatchMemOpParams>>, usize)> {
        // SAFETY: the handle is the driver's own, and the only other pointer is the output.
        let batch = output(|batch| unsafe { (self.cuGraphBatchMemOpNodeGetParams)(node.0, batch) })?;
        // SAFETY: the node owns this list, which was made from flat operations of the same layout.
        let operations = unsafe { copied_list(batch.paramArray.cast(), batch.count as usize) };
        Ok((operations.into_iter().map(Raw).collect(), batch.ctx as usize))
    }
}
