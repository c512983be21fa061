//! The parameters of graph nodes, between the protocol's form and the driver's.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, AddedNode, CallbackId, ContextId, DriverMemory, Edges, EventId, FunctionId, GraphExecId, GraphId, Launch,
    LaunchConfig, MemoryRef, NodeId, NodeParams, ObjectId, ParamForm, ParamLayout, Raw, Transfer,
};

use crate::callback::host_node;
use crate::graph::items;
use crate::id::Id;
use crate::worker::{Outcome, Worker};

impl Worker {
    /// Calls `with` on a node's parameters in the driver's form.
    fn with_params<T>(
        &self,
        wanted: &NodeParams,
        with: impl FnOnce(&mut CUgraphNodeParams) -> Outcome<T>,
    ) -> Outcome<T> {
        let context = |id: &Option<ContextId>| self.handles.get::<ContextId>(id.map_or(self.current, Id::of));
        let mut node = CUgraphNodeParams::default();
        // What the node points to.
        let (mut kernel_params, mut batch);
        let out = &mut node.__bindgen_anon_1;
        node.type_ = match wanted {
            NodeParams::Empty => CU_GRAPH_NODE_TYPE_EMPTY,
            NodeParams::Kernel { launch, params } => {
                let mut kernel =
                    CUDA_KERNEL_NODE_PARAMS_v3 { sharedMemBytes: launch.config.shared_bytes, ..Default::default() };
                kernel.func = self.handles.get::<FunctionId>(Id::of(launch.function))?;
                [kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ] = launch.config.grid;
                [kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ] = launch.config.block;
                kernel_params = self.params(launch, params)?;
                (kernel.kernelParams, kernel.extra) = kernel_params.raw();
                out.kernel = kernel;
                CU_GRAPH_NODE_TYPE_KERNEL
            }
            NodeParams::Copy { copy, context: id } => {
                self.check_transfer(copy)?;
                let (copy, context) = (self.describe_transfer(copy)?, context(id)?);
                out.memcpy = CUDA_MEMCPY_NODE_PARAMS { flags: 0, reserved: 0, copyCtx: context, copyParams: copy };
                CU_GRAPH_NODE_TYPE_MEMCPY
            }
            NodeParams::Memset { params: Raw(fill), context: id } => {
                out.memset = CUDA_MEMSET_NODE_PARAMS_v2 {
                    dst: fill.dst,
                    pitch: fill.pitch,
                    value: fill.value,
                    elementSize: fill.elementSize,
                    width: fill.width,
                    height: fill.height,
                    ctx: context(id)?,
                };
                CU_GRAPH_NODE_TYPE_MEMSET
            }
            &NodeParams::Host { callback } => {
                out.host =
                    CUDA_HOST_NODE_PARAMS_v2 { fn_: Some(host_node), userData: callback.0 as _, ..Default::default() };
                CU_GRAPH_NODE_TYPE_HOST
            }
            &NodeParams::Child { graph } => {
                out.graph = CUDA_CHILD_GRAPH_NODE_PARAMS {
                    graph: self.handles.get::<GraphId>(Id::of(graph))?,
                    ..Default::default()
                };
                CU_GRAPH_NODE_TYPE_GRAPH
            }
            &NodeParams::MovedChild { graph } => {
                let (graph, ownership) =
                    (self.handles.get::<GraphId>(Id::of(graph))?, CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE);
                out.graph = CUDA_CHILD_GRAPH_NODE_PARAMS { graph, ownership };
                CU_GRAPH_NODE_TYPE_GRAPH
            }
            &NodeParams::RecordEvent { event } => {
                let event = self.handles.get::<EventId>(Id::of(event))?;
                out.eventRecord = CUDA_EVENT_RECORD_NODE_PARAMS { event, ..Default::default() };
                CU_GRAPH_NODE_TYPE_EVENT_RECORD
            }
            &NodeParams::WaitEvent { event } => {
                out.eventWait = CUDA_EVENT_WAIT_NODE_PARAMS { event: self.handles.get::<EventId>(Id::of(event))? };
                CU_GRAPH_NODE_TYPE_WAIT_EVENT
            }
            NodeParams::MemoryOperations { operations, context: id } => {
                batch = Vec::from_iter(operations.iter().map(|operation| operation.0));
                let (ctx, count) = (context(id)?, batch.len() as u32);
                out.memOp =
                    CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 { ctx, count, paramArray: batch.as_mut_ptr().cast(), flags: 0 };
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP
            }
            &NodeParams::Conditional { handle, kind, bodies, context: id } => {
                let (ctx, size) = (context(&id)?, bodies);
                out.conditional = CUDA_CONDITIONAL_NODE_PARAMS { handle, type_: kind, size, ctx, ..Default::default() };
                CU_GRAPH_NODE_TYPE_CONDITIONAL
            }
        };
        with(&mut node)
    }

    /// Accounts for what a node will need when its graph runs.
    fn admit_node(&mut self, wanted: &NodeParams) -> Outcome {
        self.host_nodes.exist |= matches!(wanted, NodeParams::Host { .. });
        match wanted {
            NodeParams::Kernel { launch, .. } if self.current != Id::NONE => {
                self.pay_for_stacks(Id::of(launch.function))
            }
            _ => Ok(()),
        }
    }

    pub fn add_node(&mut self, graph: Id, edges: &Edges, wanted: &NodeParams) -> Outcome {
        self.handles.check_room()?;
        self.admit_node(wanted)?;
        let (raw, mut edges) = (self.handles.get::<GraphId>(graph)?, self.raw_edges(edges)?);
        let (after, data, count) = edges.raw();
        let (node, bodies) = self.with_params(wanted, |params| {
            let node = made!(self.driver, cuGraphAddNode_v2(_, raw, after, data, count, &raw mut *params))?;
            let &NodeParams::Conditional { bodies, .. } = wanted else { return Ok((node, Vec::new())) };
            // SAFETY: for a conditional node the driver has pointed this at its bodies, which live as long as the node.
            Ok((node, unsafe { items(params.__bindgen_anon_1.conditional.phGraph_out, bodies as usize) }.to_vec()))
        })?;
        let node = self.handles.found::<NodeId>(node, graph);
        if let &NodeParams::MovedChild { graph } = wanted {
            self.handles.hand_over(Id::of(graph), node);
        }
        let bodies =
            bodies.into_iter().map(|body| self.handles.found::<GraphId>(body, node).typed()).collect::<Outcome<_>>()?;
        self.answer::<calls::AddNode>(AddedNode { node: node.typed()?, bodies })
    }

    pub fn set_node_params(&mut self, exec: Id, node: Id, wanted: &NodeParams) -> Outcome {
        self.admit_node(wanted)?;
        if matches!(wanted, NodeParams::MovedChild { .. }) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        let exec = exec.some().map(|exec| self.handles.get::<GraphExecId>(exec)).transpose()?;
        let node = self.handles.get::<NodeId>(node)?;
        self.with_params(wanted, |params| match exec {
            Some(exec) => cu!(self.driver, cuGraphExecNodeSetParams(exec, node, params)),
            None => cu!(self.driver, cuGraphNodeSetParams(node, params)),
        })
    }

    pub fn node_params(&self, node: Id) -> Outcome<NodeParams> {
        let (driver, node, context) = (self.driver, self.handles.get::<NodeId>(node)?, None);
        /// Asks with a call that takes the node and then its output.
        macro_rules! get {
            ($name:ident) => {{
                let mut out = Default::default();
                cu!(driver, $name(node, &raw mut out)).map(|()| out)?
            }};
        }
        Ok(match get!(cuGraphNodeGetType) {
            CU_GRAPH_NODE_TYPE_KERNEL => self.kernel_node(get!(cuGraphKernelNodeGetParams_v2))?,
            CU_GRAPH_NODE_TYPE_MEMCPY => {
                let place = |DriverMemory { memory_type, host, device, array }| match memory_type {
                    CU_MEMORYTYPE_HOST => Ok(MemoryRef::Host(host)),
                    CU_MEMORYTYPE_ARRAY => Ok(MemoryRef::Array(self.known_id(array)?)),
                    _ if self.host.is_pinned(device) => Ok(MemoryRef::Host(device)),
                    _ => Outcome::Ok(MemoryRef::Device(device)),
                };
                NodeParams::Copy { copy: Transfer::from_driver(&get!(cuGraphMemcpyNodeGetParams), place)?, context }
            }
            CU_GRAPH_NODE_TYPE_MEMSET => NodeParams::Memset { params: Raw(get!(cuGraphMemsetNodeGetParams)), context },
            CU_GRAPH_NODE_TYPE_HOST => {
                let host: CUDA_HOST_NODE_PARAMS = get!(cuGraphHostNodeGetParams);
                NodeParams::Host { callback: CallbackId(host.userData as u64) }
            }
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                NodeParams::RecordEvent { event: self.known_id(get!(cuGraphEventRecordNodeGetEvent))? }
            }
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                NodeParams::WaitEvent { event: self.known_id(get!(cuGraphEventWaitNodeGetEvent))? }
            }
            CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                let batch: CUDA_BATCH_MEM_OP_NODE_PARAMS = get!(cuGraphBatchMemOpNodeGetParams);
                // SAFETY: the node owns this list, which was made from flat operations of the same layout.
                let operations =
                    unsafe { items(batch.paramArray.cast(), batch.count as usize) }.iter().copied().map(Raw).collect();
                NodeParams::MemoryOperations { operations, context: self.known_id(batch.ctx).ok() }
            }
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        })
    }

    /// The id of an object that a node names. The program may have destroyed the object since.
    fn known_id<O: ObjectId>(&self, raw: *mut O::Target) -> Outcome<O> {
        self.handles.id_of::<O>(raw).typed().map_err(|_| CUDA_ERROR_INVALID_VALUE)
    }

    fn kernel_node(&self, kernel: CUDA_KERNEL_NODE_PARAMS) -> Outcome<NodeParams> {
        let config = LaunchConfig {
            grid: [kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ],
            block: [kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ],
            shared_bytes: kernel.sharedMemBytes,
            attributes: Vec::new(),
        };
        let has_buffer = kernel.kernelParams.is_null() && !kernel.extra.is_null();
        let param_form = if has_buffer { ParamForm::Buffer } else { ParamForm::List };
        let launch = Launch { function: self.known_id(kernel.func)?, config, param_form };
        let layout = self.programs.layouts.get(&Id::of(launch.function)).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        let layout = layout.iter().map(ParamLayout::range);
        let mut params = Vec::new();
        // SAFETY: the node owns both lists, in the forms that a launch takes, for a kernel with this layout.
        unsafe { outboard_abi::params::gather(layout, kernel.kernelParams, kernel.extra, &mut params) }?;
        Ok(NodeParams::Kernel { launch, params })
    }
}
