//! Adding nodes to graphs, and changing them in graphs and in instances.

use outboard_protocol::calls::{AddedNode, Edges, NodeParams};

use super::params::{Described, Describes};
use super::{StandIn, memory, read_edges, target};
use crate::prelude::*;

impl Client {
    pub(super) fn stand_in(&self, node: Id) -> Option<StandIn> {
        self.graphs.nodes.get(&node)?.stand_in
    }

    /// Sends described parameters with `send`, which gives the node that now has them. That node is in `exec`, or with
    /// none in its graph.
    fn use_described(
        &mut self,
        exec: Id,
        described: Described,
        send: impl FnOnce(&mut Client, NodeParams) -> Outcome<Id>,
    ) -> Outcome<Id> {
        self.graphs.buffers.may_be_unheld |= !described.buffers.is_empty();
        let node = send(self, described.params);
        if let Some(graph) = described.scaffold.some() {
            remote::cuGraphDestroy(graph).queue(self, target(graph, Kind::Graph)?)?;
        }
        let node = node?;
        if exec == Id::NONE
            && let Some(stand_in) = described.stand_in
        {
            self.graphs.nodes.entry(node).or_default().stand_in = Some(stand_in);
        }
        if !described.buffers.is_empty() || self.graphs.memory.has_buffers_for(node) {
            let holder = match exec.some() {
                Some(exec) => exec,
                None => Id::of(
                    self.ask(target(node, Kind::Node)?, calls::FindOutermostOwner { node: node.typed()? })?.owner,
                ),
            };
            self.set_node_buffers(holder, node, described.buffers);
        }
        Ok(node)
    }
}

/// An event's earlier calls must have been made before a graph can use it.
fn after_event(target: Target, params: &NodeParams) -> Target {
    match *params {
        NodeParams::RecordEvent { event } | NodeParams::WaitEvent { event } => target.reading(Id::of(event)),
        NodeParams::Kernel { ref launch, .. } => target.reading(Id::of(launch.function)),
        _ => target,
    }
}

pub(super) fn send_add(client: &mut Client, graph: Id, edges: Edges, params: NodeParams) -> Outcome<Id> {
    let target = after_event(target(graph, Kind::Graph)?, &params);
    let AddedNode { node, bodies } = client
        .ask(target, calls::AddNode { graph: graph.typed()?, dependencies: edges, params: Box::new(params.clone()) })?;
    let node = Id::of(node);
    match params {
        NodeParams::Conditional { .. } => {
            let kept = client.graphs.nodes.entry(node).or_default();
            (kept.words, kept.conditional) = (bodies.iter().map(|body| Id::of(*body).0).collect(), Some(params));
        }
        NodeParams::MovedChild { graph: child } => client.graphs.memory.hand_over(Id::of(child), graph),
        _ => {}
    }
    Ok(node)
}

fn add_with(out: &mut Id, graph: Id, edges: Edges, params: impl Describes, context: Id) -> Outcome {
    let mut client = lock()?;
    let described = params.describe(&mut client, context)?;
    client
        .use_described(Id::NONE, described, |client, params| send_add(client, graph, edges, params))
        .map(|node| *out = node)
}

/// Changes a node in an instance, or with none in its graph.
fn change(exec: Id, node: Id, params: impl Describes, context: Id) -> Outcome {
    let mut client = lock()?;
    let described = params.describe(&mut client, context)?;
    let send = |client: &mut Client, params: NodeParams| {
        let target = exec.some().map_or(target(node, Kind::Node), |exec| target(exec, Kind::GraphExec))?;
        let target = after_event(target, &params);
        client.submit(
            target,
            &calls::SetNodeParams { exec: exec.typed_optional()?, node: node.typed()?, params: Box::new(params) }
                .into(),
            &[],
            false,
        )?;
        Ok(node)
    };
    client.use_described(exec, described, send).map(drop)
}

pub fn add<P: Describes>(out: &mut Id, graph: Id, after: Items<Id>, count: usize, params: P) -> Outcome {
    add_in(out, graph, after, count, params, Id::NONE)
}

pub fn add_in<P: Describes>(
    out: &mut Id,
    graph: Id,
    after: Items<Id>,
    count: usize,
    params: P,
    context: Id,
) -> Outcome {
    add_with(out, graph, read_edges(after, Items::NONE, count)?, params, context)
}

pub fn set<P: Describes>(node: Id, params: P) -> Outcome {
    change(Id::NONE, node, params, Id::NONE)
}

pub fn update<P: Describes>(exec: Id, node: Id, params: P) -> Outcome {
    update_in(exec, node, params, Id::NONE)
}

pub fn update_in<P: Describes>(exec: Id, node: Id, params: P, context: Id) -> Outcome {
    change(exec.some().ok_or(CUDA_ERROR_INVALID_VALUE)?, node, params, context)
}

pub fn add_empty(out: &mut Id, graph: Id, after: Items<Id>, count: usize) -> Outcome {
    send_add(&mut lock()?, graph, read_edges(after, Items::NONE, count)?, NodeParams::Empty).map(|node| *out = node)
}

pub fn add_any_v1(out: &mut Id, graph: Id, after: Items<Id>, count: usize, params: &mut CUgraphNodeParams) -> Outcome {
    add_any(out, graph, after, Items::NONE, count, params)
}

pub fn add_any(
    out: &mut Id,
    graph: Id,
    after: Items<Id>,
    data: Items<CUgraphEdgeData>,
    count: usize,
    params: &mut CUgraphNodeParams,
) -> Outcome {
    let edges = read_edges(after, data, count)?;
    match params.type_ {
        CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
            // SAFETY: the member that the type names; it is made of integers and addresses.
            let wanted = unsafe { &mut params.__bindgen_anon_1.alloc };
            memory::add_allocation_with(out, graph, edges, &wanted.poolProps, wanted.bytesize)
                .map(|address| wanted.dptr = address)
        }
        CU_GRAPH_NODE_TYPE_MEM_FREE => {
            // SAFETY: as above.
            let address = unsafe { params.__bindgen_anon_1.free.dptr };
            memory::add_free_with(out, graph, edges, address)
        }
        kind => {
            add_with(out, graph, edges, &*params, Id::NONE)?;
            if let (CU_GRAPH_NODE_TYPE_CONDITIONAL, Some(kept)) = (kind, lock()?.graphs.nodes.get_mut(out)) {
                params.__bindgen_anon_1.conditional.phGraph_out = kept.words.as_mut_ptr().cast();
            }
            Ok(())
        }
    }
}

pub fn set_any(node: Id, params: &CUgraphNodeParams) -> Outcome {
    set(node, params)
}

pub fn update_any(exec: Id, node: Id, params: &CUgraphNodeParams) -> Outcome {
    update(exec, node, params)
}
