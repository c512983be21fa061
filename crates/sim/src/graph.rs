//! Graphs while they are being built: nodes, edges, inner graphs and user objects. `plan` has what runs them.

use std::collections::HashMap;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::handle::{GraphId, NodeId, UserObjectId};
use crate::objects::{Context, StoredAttributes};
use crate::raw::HostFunction;
use crate::space::Allocation;
use crate::state::State;
use crate::work::Work;
use crate::{Result, engine, require};

/// Deeper nesting is refused, so that walking a graph cannot overflow the stack.
const MAX_DEPTH: usize = 64;

/// An edge, seen from the node that it leads to.
#[derive(Clone, Copy)]
pub struct Dependency {
    /// The node that must run first.
    pub node: NodeId,
    /// The edge's ports and type, which are kept only for queries. Every edge is a full dependency here.
    pub edge: CUgraphEdgeData,
}

impl Dependency {
    /// Returns an ordinary dependency on a node.
    pub fn on(node: NodeId) -> Dependency {
        Dependency { node, edge: CUgraphEdgeData::default() }
    }
}

/// The value that a conditional node tests.
pub struct Condition {
    /// The value, a `u32`. Its device address is the condition's handle.
    pub memory: Allocation,
    /// What the value is set to at the start of each launch.
    pub default: Option<u32>,
}

/// The parameters of a conditional node.
#[derive(Clone)]
pub struct Conditional {
    /// The value that the node tests.
    pub condition: Arc<Condition>,
    /// Whether the node is an `if`, a `while` or a `switch`.
    pub kind: CUgraphConditionalNodeType,
    /// The graphs among which the node chooses. `cuGraphAddNode` lends this list to the caller.
    pub bodies: Arc<[GraphId]>,
}

impl Conditional {
    /// Returns the index of the body that the condition selects now. An index past the last selects none.
    pub fn selected_body(&self) -> usize {
        let value = self.condition.memory.bytes().load(0, 4) as usize;
        if self.kind == CU_GRAPH_COND_TYPE_SWITCH { value } else { usize::from(value == 0) }
    }
}

/// A user object. Dropping it queues its destructor on the thread that runs host functions.
pub struct UserObject {
    /// The caller's destructor.
    pub destructor: HostFunction,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        engine::queue_host_function(self.destructor, None);
    }
}

/// The references to user objects that one owner holds: each object, and a count.
#[derive(Clone, Default)]
pub struct UserObjectRefs(HashMap<UserObjectId, (Arc<UserObject>, u64)>);

impl UserObjectRefs {
    /// Adds references to an object.
    pub fn retain(&mut self, id: UserObjectId, object: Arc<UserObject>, count: u32) {
        let (_, held) = self.0.entry(id).or_insert((object, 0));
        *held += u64::from(count);
    }

    /// Drops references to an object, or fails if the owner has too few.
    pub fn release(&mut self, id: UserObjectId, count: u32) -> Result {
        let (_, held) = self.0.get_mut(&id).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        *held = held.checked_sub(count.into()).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        if *held == 0 {
            self.0.remove(&id);
        }
        Ok(())
    }
}

/// A graph.
#[derive(Default)]
pub struct Graph {
    /// The user objects that the graph holds.
    pub user_objects: UserObjectRefs,
    /// The graph's nodes, in order of creation.
    pub nodes: Vec<NodeId>,
    /// The conditions that were created for the graph.
    pub conditions: Vec<Arc<Condition>>,
    next_local_id: u32,
    /// How many nodes the graph is nested in. A nested graph is destroyed with the node that owns it.
    pub depth: usize,
}

/// A node of a graph.
pub struct Node {
    /// The graph that has the node.
    pub graph: GraphId,
    /// The context of the stream that the node was captured in. Other nodes run in the context that instantiates them.
    pub context: Option<Arc<Context>>,
    /// What the node does.
    pub work: Work,
    /// The nodes that must run first.
    pub after: Vec<Dependency>,
    /// The node that this one is a clone of.
    pub cloned_from: Option<NodeId>,
    /// The node's number in its graph. A clone has the same number.
    pub local_id: u32,
    /// The launch attributes that were set.
    pub attributes: StoredAttributes,
    /// The array that the latest query of the node's parameters lent to the caller.
    pub lent_array: Vec<u64>,
}

impl State {
    /// Returns a graph. CUDA's graph calls report a bad handle as a bad value.
    pub fn graph(&mut self, id: GraphId) -> Result<&mut Graph> {
        self.graphs.get_mut(id).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    /// Returns a node. CUDA's graph calls report a bad handle as a bad value.
    pub fn node(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(id).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    /// Fails unless the graph exists, and the dependencies name distinct nodes of it.
    pub fn check_dependencies(&mut self, graph: GraphId, after: &[Dependency]) -> Result {
        self.graph(graph)?;
        for (index, dependency) in after.iter().enumerate() {
            let is_repeat = after[..index].iter().any(|earlier| earlier.node == dependency.node);
            require(self.node(dependency.node)?.graph == graph && !is_repeat, CUDA_ERROR_INVALID_VALUE)?;
        }
        Ok(())
    }

    /// Adds an empty graph that is nested in `depth` nodes.
    pub fn create_graph(&mut self, depth: usize) -> Result<GraphId> {
        require(depth <= MAX_DEPTH, CUDA_ERROR_NOT_SUPPORTED)?;
        Ok(self.graphs.add(Graph { depth, ..Graph::default() }))
    }

    /// Adds a node. If the work is a child graph, the node gets a clone of that graph.
    pub fn add_node(
        &mut self,
        graph: GraphId,
        after: &[Dependency],
        context: Option<Arc<Context>>,
        work: Work,
    ) -> Result<NodeId> {
        self.check_dependencies(graph, after)?;
        let work = self.clone_child_graph(graph, work)?;
        let local_id = self.graph(graph)?.next_local_id;
        let node = self.nodes.add(Node {
            graph,
            context,
            work,
            after: after.to_vec(),
            cloned_from: None,
            local_id,
            attributes: StoredAttributes::new(),
            lent_array: Vec::new(),
        });
        let graph = self.graph(graph)?;
        graph.next_local_id += 1;
        graph.nodes.push(node);
        Ok(node)
    }

    /// Adds a node that takes over a top-level graph as its child, with no cloning.
    pub fn add_node_owning(&mut self, graph: GraphId, after: &[Dependency], child: GraphId) -> Result<NodeId> {
        let added_depth = self.graph(graph)?.depth + 1;
        require(self.graph(child)?.depth == 0, CUDA_ERROR_INVALID_VALUE)?;
        // The child, and all graphs inside it.
        let mut moved = vec![child];
        let mut checked = 0;
        while let Some(&member) = moved.get(checked) {
            require(member != graph, CUDA_ERROR_INVALID_VALUE)?;
            require(self.graph(member)?.depth + added_depth <= MAX_DEPTH, CUDA_ERROR_NOT_SUPPORTED)?;
            for node in self.graph(member)?.nodes.clone() {
                moved.extend(self.node(node)?.work.inner_graphs());
            }
            checked += 1;
        }
        let node = self.add_node(graph, after, None, Work::Empty)?;
        self.node(node)?.work = Work::ChildGraph(child);
        for member in moved {
            self.graph(member)?.depth += added_depth;
        }
        Ok(node)
    }

    /// Replaces a child graph by a clone that is nested in `parent`. Any other work is returned as it is.
    fn clone_child_graph(&mut self, parent: GraphId, work: Work) -> Result<Work> {
        let Work::ChildGraph(child) = work else { return Ok(work) };
        let depth = self.graph(parent)?.depth + 1;
        Ok(Work::ChildGraph(self.clone_graph(child, depth)?))
    }

    /// Gives a node other work of the same type.
    pub fn set_node_work(&mut self, id: NodeId, work: Work) -> Result {
        let node = self.node(id)?;
        require(node.work.node_type() == work.node_type(), CUDA_ERROR_INVALID_VALUE)?;
        let graph = node.graph;
        let work = self.clone_child_graph(graph, work)?;
        let old_work = std::mem::replace(&mut self.node(id)?.work, work);
        self.destroy_inner_graphs(&old_work);
        Ok(())
    }

    /// Clones a graph, as one that is nested in `depth` nodes.
    pub fn clone_graph(&mut self, original: GraphId, depth: usize) -> Result<GraphId> {
        let nodes = self.graph(original)?.nodes.clone();
        let user_objects = self.graph(original)?.user_objects.clone();
        let clone = self.create_graph(depth)?;
        self.graph(clone)?.user_objects = user_objects;
        if let Err(code) = self.clone_nodes(&nodes, clone) {
            self.destroy_graph(clone);
            return Err(code);
        }
        Ok(clone)
    }

    /// Clones all the nodes of one graph, and the edges between them, into an empty graph.
    fn clone_nodes(&mut self, originals: &[NodeId], graph: GraphId) -> Result {
        let mut clones = HashMap::new();
        for &original in originals {
            let node = self.node(original)?;
            require(!matches!(node.work, Work::Conditional(_)), CUDA_ERROR_NOT_SUPPORTED)?;
            let context = node.context.clone();
            let work = node.work.clone();
            let attributes = node.attributes.clone();
            self.graph(graph)?.next_local_id = node.local_id;
            let clone = self.add_node(graph, &[], context, work)?;
            let node = self.node(clone)?;
            node.cloned_from = Some(original);
            node.attributes = attributes;
            clones.insert(original, clone);
        }
        for original in originals {
            let mut after = self.node(*original)?.after.clone();
            for dependency in &mut after {
                dependency.node = clones[&dependency.node];
            }
            self.node(clones[original])?.after = after;
        }
        Ok(())
    }

    /// Destroys a graph, with its nodes and the graphs inside them.
    pub fn destroy_graph(&mut self, id: GraphId) {
        let Ok(graph) = self.graphs.remove(id) else { return };
        for node in graph.nodes {
            if let Ok(node) = self.nodes.remove(node) {
                self.destroy_inner_graphs(&node.work);
            }
        }
    }

    fn destroy_inner_graphs(&mut self, work: &Work) {
        for &graph in work.inner_graphs() {
            self.destroy_graph(graph);
        }
    }

    /// Destroys a node, with its edges and the graphs inside it.
    pub fn destroy_node(&mut self, id: NodeId) -> Result {
        let node = self.nodes.remove(id).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        self.destroy_inner_graphs(&node.work);
        let others = &mut self.graphs.get_mut(node.graph)?.nodes;
        others.retain(|&other| other != id);
        for &other in others.iter() {
            self.nodes.get_mut(other)?.after.retain(|dependency| dependency.node != id);
        }
        Ok(())
    }
}
