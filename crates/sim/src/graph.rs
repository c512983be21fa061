//! Graphs as they are built: nodes, edges, inner graphs and user objects.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::space::Allocation;
use crate::state::{Context, Handle, State};
use crate::work::{Given, Work};
use crate::{Result, require};

/// Deeper nesting is refused, so that walking a graph cannot overflow the stack.
const MAX_DEPTH: usize = 64;

pub type Dependency = (Handle, CUgraphEdgeData);

/// The value that a conditional node tests. Its handle is its device address.
pub struct Condition {
    pub memory: Allocation,
    /// What it is set to at each launch.
    pub default: Option<u32>,
}

#[derive(Clone)]
pub struct Conditional {
    pub condition: Arc<Condition>,
    pub kind: CUgraphConditionalNodeType,
    /// Callers are lent this list.
    pub bodies: Arc<[Handle]>,
}

impl Conditional {
    /// The index of the body to run now, which may be past the last.
    pub fn choose(&self) -> usize {
        let value = self.condition.memory.first_word() as usize;
        if self.kind == CU_GRAPH_COND_TYPE_SWITCH { value } else { usize::from(value == 0) }
    }
}

/// Its work is the destructor, which runs when it is dropped.
pub struct UserObject(pub Work);

impl Drop for UserObject {
    fn drop(&mut self) {
        crate::engine::call_on_host(None, self.0.clone());
    }
}

/// The user objects that one owner holds, and how often it holds each.
#[derive(Clone, Default)]
pub struct Holdings(HashMap<Handle, (Arc<UserObject>, u64)>);

impl Holdings {
    pub fn retain(&mut self, handle: Handle, object: Arc<UserObject>, count: u32) {
        self.0.entry(handle).or_insert((object, 0)).1 += u64::from(count);
    }

    pub fn release(&mut self, handle: Handle, count: u32) -> Result {
        let (_, held) = self.0.get_mut(&handle).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        *held = held.checked_sub(count.into()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        self.0.retain(|_, (_, held)| *held > 0);
        Ok(())
    }
}

#[derive(Default)]
pub struct Graph {
    pub objects: Holdings,
    /// In order of creation.
    pub nodes: Vec<Handle>,
    pub conditions: Vec<Arc<Condition>>,
    /// How many nodes it has ever had.
    pub nodes_made: u32,
    /// How many nodes it lies inside. If any, it goes when its node does.
    pub depth: usize,
}

pub struct Node {
    pub graph: Handle,
    pub context: Option<Arc<Context>>,
    pub work: Work,
    pub after: Vec<Dependency>,
    pub cloned_from: Option<Handle>,
    /// Its number in its graph, which its copies have too.
    pub local_id: u32,
    /// Launch attributes that change nothing here, kept to be given back.
    pub hints: Given<HashMap<CUlaunchAttributeID, CUlaunchAttributeValue>>,
    /// An array that a query of its parameters has lent to the caller.
    pub lent: Vec<u64>,
}

impl Work {
    pub fn node_type(&self) -> CUgraphNodeType {
        match self {
            Work::Kernel(..) => CU_GRAPH_NODE_TYPE_KERNEL,
            Work::Copy(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Work::Fill(_) => CU_GRAPH_NODE_TYPE_MEMSET,
            Work::Host(..) => CU_GRAPH_NODE_TYPE_HOST,
            Work::Values(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Work::Record(_) | Work::Mark(..) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Work::Wait(_) | Work::AwaitShared(..) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Work::Child(_) => CU_GRAPH_NODE_TYPE_GRAPH,
            Work::Conditional(_) | Work::Branch(..) => CU_GRAPH_NODE_TYPE_CONDITIONAL,
            Work::Nothing | Work::Keep { .. } => CU_GRAPH_NODE_TYPE_EMPTY,
        }
    }

    pub fn inner_graphs(&self) -> &[Handle] {
        match self {
            Work::Child(graph) => std::slice::from_ref(graph),
            Work::Conditional(conditional) => &conditional.bodies,
            _ => &[],
        }
    }
}

impl State {
    // The graph calls report a bad handle as a bad value.
    pub fn graph(&mut self, graph: Handle) -> Result<&mut Graph> {
        self.graphs.get_mut(graph).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    pub fn node(&mut self, node: Handle) -> Result<&mut Node> {
        self.nodes.get_mut(node).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    pub fn check_dependencies(&mut self, graph: Handle, after: &[Dependency]) -> Result {
        self.graph(graph)?;
        after.iter().enumerate().try_for_each(|(index, (node, _))| {
            let is_repeat = after[..index].iter().any(|earlier| earlier.0 == *node);
            require(self.node(*node)?.graph == graph && !is_repeat, CUDA_ERROR_INVALID_VALUE)
        })
    }

    /// Adds a node. A child graph is copied into it.
    pub fn add_node(
        &mut self,
        graph: Handle,
        after: &[Dependency],
        context: impl Into<Option<Arc<Context>>>,
        work: Work,
    ) -> Result<Handle> {
        self.check_dependencies(graph, after)?;
        let (work, context, after) = (self.adopt(graph, work)?, context.into(), after.to_vec());
        let hints = Given(HashMap::new());
        let local_id = self.graph(graph)?.nodes_made;
        self.graph(graph)?.nodes_made += 1;
        let node =
            self.nodes.add(Node { graph, context, work, after, cloned_from: None, local_id, hints, lent: Vec::new() });
        self.graph(graph).map(|graph| graph.nodes.push(node)).map(|()| node)
    }

    /// Adds a node that owns a graph which had no owner.
    pub fn move_into(&mut self, graph: Handle, after: &[Dependency], child: Handle) -> Result<Handle> {
        let (deeper, mut family, mut next) = (self.graph(graph)?.depth + 1, vec![child], 0);
        require(self.graph(child)?.depth == 0, CUDA_ERROR_INVALID_VALUE)?;
        while let Some(&member) = family.get(next) {
            require(member != graph, CUDA_ERROR_INVALID_VALUE)?;
            require(self.graph(member)?.depth + deeper <= MAX_DEPTH, CUDA_ERROR_NOT_SUPPORTED)?;
            for node in self.graph(member)?.nodes.clone() {
                family.extend(self.node(node)?.work.inner_graphs());
            }
            next += 1;
        }
        let node = self.add_node(graph, after, None, Work::Nothing)?;
        self.node(node)?.work = Work::Child(child);
        family.into_iter().try_for_each(|member| self.graph(member).map(|it| it.depth += deeper)).map(|()| node)
    }

    fn adopt(&mut self, graph: Handle, work: Work) -> Result<Work> {
        let Work::Child(child) = work else { return Ok(work) };
        let depth = self.graph(graph)?.depth + 1;
        self.clone_graph(child, depth).map(Work::Child)
    }

    pub fn set_node(&mut self, node: Handle, work: Work) -> Result {
        let Node { graph, work: ref old, .. } = *self.node(node)?;
        require(old.node_type() == work.node_type(), CUDA_ERROR_INVALID_VALUE)?;
        let work = self.adopt(graph, work)?;
        let old = std::mem::replace(&mut self.node(node)?.work, work);
        old.inner_graphs().iter().for_each(|&inner| self.destroy_graph(inner));
        Ok(())
    }

    pub fn inner_graph(&mut self, depth: usize) -> Result<Handle> {
        require(depth <= MAX_DEPTH, CUDA_ERROR_NOT_SUPPORTED)
            .map(|()| self.graphs.add(Graph { depth, ..Graph::default() }))
    }

    pub fn clone_graph(&mut self, original: Handle, depth: usize) -> Result<Handle> {
        let (nodes, objects) = self.graph(original).map(|graph| (graph.nodes.clone(), graph.objects.clone()))?;
        let graph = self.inner_graph(depth)?;
        self.graph(graph)?.objects = objects;
        let mut copy_nodes = || {
            let mut copies = HashMap::new();
            for &old in &nodes {
                let &mut Node { ref context, ref work, ref hints, local_id, .. } = self.node(old)?;
                require(!matches!(work, Work::Conditional(_)), CUDA_ERROR_NOT_SUPPORTED)?;
                let (context, work, hints) = (context.clone(), work.clone(), hints.clone());
                self.graph(graph)?.nodes_made = local_id;
                let new = self.add_node(graph, &[], context, work)?;
                self.node(new).map(|node| (node.cloned_from, node.hints) = (Some(old), hints))?;
                copies.insert(old, new);
            }
            for old in &nodes {
                let after = self.node(*old)?.after.iter().map(|(node, edge)| (copies[node], *edge)).collect();
                self.node(copies[old])?.after = after;
            }
            Ok(graph)
        };
        copy_nodes().inspect_err(|_| self.destroy_graph(graph))
    }

    pub fn destroy_graph(&mut self, graph: Handle) {
        for node in self.graphs.remove(graph).map(|graph| graph.nodes).unwrap_or_default() {
            self.forget_node(node);
        }
    }

    fn forget_node(&mut self, node: Handle) {
        if let Ok(node) = self.nodes.remove(node) {
            node.work.inner_graphs().iter().for_each(|&inner| self.destroy_graph(inner));
        }
    }

    pub fn destroy_node(&mut self, node: Handle) -> Result {
        let graph = self.node(node)?.graph;
        self.forget_node(node);
        let nodes = &mut self.graphs.get_mut(graph)?.nodes;
        nodes.retain(|&other| other != node);
        nodes.iter().try_for_each(|&other| self.nodes.get_mut(other).map(|it| it.after.retain(|it| it.0 != node)))
    }
}
