//! Adds nodes to graphs, and changes them in graphs and in instances.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{
    self, ContextId, Edges, EventId, GraphExecId, GraphId, LaunchConfig, NodeId, NodeParams, Raw, TypedId,
};

use crate::api::copy::in_graph::{self, GraphCopy};
use crate::api::{launch, stream_memory};
use crate::client::root::{Client, lock};
use crate::errors::Outcome;
use crate::hostmem::callbacks::Callback;
use crate::hostmem::exposure;
use crate::hostmem::graph_buffers::GraphBuffer;
use crate::memory::graph_allocator;
use crate::memory::graph_holdings::{self, Holder};
use crate::objects::code::code_table::KernelHandle;
use crate::objects::graphs::{self, StandIn};
use crate::process::ids::Handle;
use crate::queue::forward;
use crate::queue::send::{HasQueue, Validity};
use crate::sys::functions::HostFunction;
use crate::sys::kernel_params::KernelParams;
use crate::sys::rows::RowCopy;
use crate::transport::session::Target;

/// What the program wants a node to do, whichever of its many structures said so. A context of `None` is the current.
pub enum NodeSpec<'a> {
    /// Launch a kernel. The context counts only for a `CUkernel`.
    Kernel(KernelHandle, Handle<ContextId>, LaunchConfig, KernelParams<'a>),
    /// Copy memory.
    Copy(RowCopy, Option<ContextId>),
    /// Fill memory.
    Memset(CUDA_MEMSET_NODE_PARAMS, Option<ContextId>),
    /// Run a function of the program.
    Host(HostFunction),
    /// Wait for values in memory, or write them.
    MemoryOperations(Vec<flat::CUstreamBatchMemOpParams>, Option<ContextId>),
    /// Run a copy of another graph.
    Child(GraphId),
    /// Record an event.
    RecordEvent(EventId),
    /// Wait for an event.
    WaitEvent(EventId),
    /// Something that the worker is told as it is.
    AsGiven(NodeParams),
}

/// A node's parameters, ready to send.
struct PreparedNode {
    params: NodeParams,
    stand_in: Option<StandIn>,
    /// A child graph that the client made for the node. It is destroyed once the driver has copied it.
    temporary_graph: Option<GraphId>,
    /// The buffers that the node's copies go through.
    buffers: Vec<GraphBuffer>,
}

impl From<NodeParams> for PreparedNode {
    fn from(params: NodeParams) -> PreparedNode {
        PreparedNode { params, stand_in: None, temporary_graph: None, buffers: Vec::new() }
    }
}

fn prepare(client: &mut Client, spec: NodeSpec<'_>) -> Outcome<PreparedNode> {
    let params = match spec {
        NodeSpec::Kernel(handle, context, config, given) => {
            let context = match handle {
                KernelHandle::Function(id) => client.code.function(id)?.context,
                KernelHandle::Kernel(_) => client.contexts.resolve(context.optional_id()?)?,
            };
            let mut params = Vec::new();
            let prepared = launch::prepare(client, handle, config, context, given, &mut params)?;
            client.graphs.may_wait_for_host |= prepared.may_wait_for_host;
            NodeParams::Kernel { launch: prepared.launch, params }
        }
        NodeSpec::Copy(copy, context) => return prepare_copy(client, &copy, context),
        NodeSpec::Memset(mut params, context) => {
            let context = client.contexts.resolve(context)?;
            exposure::expose(client, context.session, params.dst)?;
            graph_allocator::restore_address(client, params.dst)?;
            if let Some((region, offset)) = client.host.regions.find(params.dst) {
                params.dst = region.device_address + offset;
            }
            NodeParams::Memset { params: Raw(params), context: Some(context.id) }
        }
        NodeSpec::Host(function) => host_node(client, Callback::Program(function)),
        NodeSpec::MemoryOperations(operations, context) => {
            let context = client.contexts.resolve(context)?;
            stream_memory::prepare(client, context.session, &operations)?;
            client.graphs.may_hold_streams |= stream_memory::has_waits(&operations);
            let operations = operations.into_iter().map(Raw).collect();
            NodeParams::MemoryOperations { operations, context: Some(context.id) }
        }
        NodeSpec::Child(graph) if client.holdings.has_memory_nodes(graph) => return Err(CUDA_ERROR_NOT_SUPPORTED),
        NodeSpec::Child(graph) => {
            return Ok(PreparedNode {
                buffers: client.holdings.buffers_of(graph),
                ..NodeParams::Child { graph }.into()
            });
        }
        NodeSpec::RecordEvent(id) => NodeParams::RecordEvent { event: client.events.hand_to_graph(id)? },
        NodeSpec::WaitEvent(id) => NodeParams::WaitEvent { event: client.events.hand_to_graph(id)? },
        NodeSpec::AsGiven(params) => params,
    };
    Ok(params.into())
}

fn host_node(client: &mut Client, callback: Callback) -> NodeParams {
    client.graphs.may_hold_streams = true;
    NodeParams::Host { callback: callback.register() }
}

/// A copy that takes several steps becomes a child graph, so that it is still one node.
fn prepare_copy(client: &mut Client, copy: &RowCopy, context: Option<ContextId>) -> Outcome<PreparedNode> {
    let context = client.contexts.resolve(context)?;
    let GraphCopy { before, in_worker, after, buffer } = in_graph::split(client, context, copy)?;
    let mut steps = Vec::new();
    steps.extend(before.map(|copy| host_node(client, Callback::Copy(copy))));
    steps.extend(in_worker.map(|copy| NodeParams::Copy { copy, context: Some(context.id) }));
    steps.extend(after.map(|copy| host_node(client, Callback::Copy(copy))));
    let stand_in = Some(StandIn::Copy(copy.transfer()));
    let buffers = Vec::from_iter(buffer);
    if steps.len() == 1 {
        return Ok(PreparedNode { params: steps.remove(0), stand_in, temporary_graph: None, buffers });
    }

    let mut graph = Handle::NULL;
    forward::cuGraphCreate(&mut graph, 0).wait(client, context.target())?;
    let graph = graph.id()?;
    let mut previous = Vec::new();
    for step in steps {
        previous = vec![send_addition(client, graph, Edges { nodes: previous, data: Vec::new() }, step)?];
    }
    Ok(PreparedNode { params: NodeParams::Child { graph }, stand_in, temporary_graph: Some(graph), buffers })
}

/// Sends prepared parameters with `send`, which returns the node that then has them. That node is in `exec`, or with
/// `None` in its graph.
fn apply(
    client: &mut Client,
    exec: Option<GraphExecId>,
    prepared: PreparedNode,
    send: impl FnOnce(&mut Client, NodeParams) -> Outcome<NodeId>,
) -> Outcome<NodeId> {
    // If the call fails, nothing holds these buffers.
    client.graph_buffers.may_be_unheld |= !prepared.buffers.is_empty();
    let sent = send(client, prepared.params);
    if let Some(graph) = prepared.temporary_graph {
        forward::cuGraphDestroy(graph).queue(client, graphs::target(graph)?)?;
    }
    let node = sent?;
    if exec.is_none()
        && let Some(stand_in) = prepared.stand_in
    {
        client.graphs.set_stand_in(node, stand_in);
    }
    if !prepared.buffers.is_empty() || client.holdings.has_buffers_for(node) {
        let holder = match exec {
            Some(exec) => Holder::of(exec),
            None => Holder::of(client.ask(graphs::target(node)?, calls::FindOutermostOwner { node })?.owner),
        };
        graph_holdings::set_buffers(client, holder, Some(node), prepared.buffers);
    }
    Ok(node)
}

/// Orders a call after the earlier calls on the event or the function that its parameters name.
fn after_named_object(target: Target, params: &NodeParams) -> Target {
    match params {
        NodeParams::RecordEvent { event } | NodeParams::WaitEvent { event } => target.reading(*event),
        NodeParams::Kernel { launch, .. } => target.reading(launch.function),
        _ => target,
    }
}

/// Has the worker add a node.
pub fn send_addition(client: &mut Client, graph: GraphId, dependencies: Edges, params: NodeParams) -> Outcome<NodeId> {
    let target = after_named_object(graphs::target(graph)?, &params);
    let added = client.ask(target, calls::AddNode { graph, dependencies, params: Box::new(params.clone()) })?;
    match params {
        NodeParams::Conditional { .. } => {
            let record = client.graphs.nodes.entry(added.node).or_default();
            record.words = added.bodies.iter().map(|body| body.bits()).collect();
            record.conditional = Some(params);
        }
        NodeParams::MovedChild { graph: child } => {
            let holdings = client.holdings.take(Holder::of(child));
            client.holdings.add_to(graph, holdings);
        }
        _ => {}
    }
    Ok(added.node)
}

/// Does the work of every call that adds a node, apart from those that allocate or free.
pub fn add(graph: GraphId, dependencies: Edges, spec: NodeSpec<'_>) -> Outcome<NodeId> {
    let client = &mut lock()?;
    let prepared = prepare(client, spec)?;
    apply(client, None, prepared, |client, params| send_addition(client, graph, dependencies, params))
}

/// Does the work of every call that changes a node: in an instance, or with `None` in its graph.
pub fn change(exec: Option<GraphExecId>, node: NodeId, spec: NodeSpec<'_>) -> Outcome {
    let client = &mut lock()?;
    let prepared = prepare(client, spec)?;
    apply(client, exec, prepared, |client, params| {
        let target = exec.map_or(graphs::target(node), graphs::target)?;
        let target = after_named_object(target, &params);
        let request = calls::SetNodeParams { exec, node, params: Box::new(params) };
        client.submit(target, &request.into(), &[], Validity::Uncertain)?;
        Ok(node)
    })?;
    Ok(())
}

/// Does the work of `cuGraphKernelNodeSetAttribute`.
pub fn set_attribute(node: NodeId, which: CUlaunchAttributeID, value: &flat::CUlaunchAttributeValue) -> Outcome {
    forward::cuGraphKernelNodeSetAttribute(node, which, value).relay(&mut lock()?)
}

/// Returns the driver's own handle by which kernels update a node.
pub fn handle_for_kernels(node: NodeId) -> Outcome<u64> {
    let mut value = flat::CUlaunchAttributeValue::default();
    let which = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
    forward::cuGraphKernelNodeGetAttribute(node, which, &mut value).relay(&mut lock()?)?;
    Ok(value.deviceUpdatableKernelNode().devNode)
}
