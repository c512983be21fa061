//! Graphs, and the plans that instantiating makes of them. A plan is a copy: its graph may change or go.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::engine::{Flight, TaskId};
use crate::space::Allocation;
use crate::state::{self, Context, Handle, State};
use crate::work::{Fill, Given, Work};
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

    fn inner_graphs(&self) -> &[Handle] {
        match self {
            Work::Child(graph) => std::slice::from_ref(graph),
            Work::Conditional(conditional) => &conditional.bodies,
            _ => &[],
        }
    }
}

#[derive(Clone)]
pub struct Step {
    pub node: Handle,
    context: Arc<Context>,
    pub work: Work,
    /// Indices of steps.
    after: Vec<usize>,
    pub enabled: bool,
    pub inner: Arc<Vec<Plan>>,
}

#[derive(Clone)]
pub struct Plan {
    /// In the order in which their nodes were made.
    steps: Vec<Step>,
    /// Indices of steps, each after all that it depends on.
    order: Vec<usize>,
    /// Those of inner graphs too.
    conditions: Vec<Arc<Condition>>,
    _objects: Holdings,
}

pub struct Exec {
    /// Shared with the launches that have not ended.
    pub plan: Arc<Plan>,
    pub flags: u64,
    /// Launches of one executable graph never overlap.
    pub last: Option<TaskId>,
}

impl Exec {
    pub fn is_for_kernels(&self) -> bool {
        self.flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0
    }

    pub fn step(&mut self, node: Handle) -> Result<&mut Step> {
        Arc::make_mut(&mut self.plan).step(node).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

impl Plan {
    fn step(&mut self, node: Handle) -> Option<&mut Step> {
        self.steps.iter_mut().find_map(|step| match step.node == node {
            true => Some(step),
            false if step.inner.is_empty() => None,
            false => Arc::make_mut(&mut step.inner).iter_mut().find_map(|plan| plan.step(node)),
        })
    }

    /// Gives this plan the parameters of another of the same shape, or says why not and at which of its nodes.
    /// Steps keep their nodes, and whether they are enabled.
    pub fn updated(&self, mut new: Plan) -> std::result::Result<Plan, (CUgraphExecUpdateResult, Handle)> {
        if self.steps.len() != new.steps.len() {
            return Err((CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, 0));
        }
        for (old, new) in self.steps.iter().zip(&mut new.steps) {
            if old.after != new.after {
                return Err((CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, new.node));
            } else if old.work.node_type() != new.work.node_type() {
                return Err((CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, new.node));
            } else if !old.may_become(&new.work) || old.inner.len() != new.inner.len() {
                return Err((CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, new.node));
            }
            let inner = old.inner.iter().zip(new.inner.iter()).map(|(old, new)| old.updated(new.clone()));
            new.inner = Arc::new(inner.collect::<std::result::Result<_, _>>()?);
            (new.node, new.enabled) = (old.node, old.enabled);
        }
        Ok(new)
    }
}

impl Step {
    /// Whether an instantiated node may be given this work.
    pub fn may_become(&self, work: &Work) -> bool {
        match (&self.work, work) {
            (Work::Kernel(old), Work::Kernel(new)) => {
                old.function.instance.context.handle == new.function.instance.context.handle
            }
            (Work::Copy(old), Work::Copy(new)) => {
                let is_flat = |extent: [u64; 3]| extent[1..] == [1, 1];
                old.extent == new.extent || is_flat(old.extent) && is_flat(new.extent)
            }
            (Work::Conditional(old), Work::Conditional(new)) => old.kind == new.kind,
            (old, new) => old.node_type() == new.node_type(),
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

    pub fn exec(&mut self, exec: Handle) -> Result<&mut Exec> {
        self.execs.get_mut(exec).or(Err(CUDA_ERROR_INVALID_VALUE))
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

    /// Fails if the graph has a cycle, or a node that may not be where it is.
    pub fn plan(&self, graph: Handle, in_conditional: bool) -> Result<Plan> {
        let Graph { nodes, conditions, objects, .. } = self.graphs.get(graph).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let indices: HashMap<Handle, usize> = nodes.iter().copied().zip(0..).collect();
        let mut plan =
            Plan { steps: Vec::new(), order: Vec::new(), conditions: conditions.clone(), _objects: objects.clone() };
        let mut dependents = vec![Vec::new(); nodes.len()];
        for (index, &handle) in nodes.iter().enumerate() {
            let Node { context, work, after, .. } = self.nodes.get(handle)?;
            let needs_host = matches!(work, Work::Host(..) | Work::Record(_) | Work::Wait(_));
            require(!(in_conditional && needs_host), CUDA_ERROR_INVALID_VALUE)?;
            let in_conditional = in_conditional || matches!(work, Work::Conditional(_));
            let inner =
                work.inner_graphs().iter().map(|&it| self.plan(it, in_conditional)).collect::<Result<Vec<_>>>()?;
            plan.conditions.extend(inner.iter().flat_map(|plan| plan.conditions.clone()));
            let after: Vec<usize> = after.iter().map(|(node, _)| indices[node]).collect();
            after.iter().for_each(|&earlier| dependents[earlier].push(index));
            let context = context.clone().map_or_else(|| self.current(), Ok)?;
            plan.steps.push(Step {
                node: handle,
                context,
                work: work.clone(),
                after,
                enabled: true,
                inner: inner.into(),
            });
        }
        let mut blockers: Vec<usize> = plan.steps.iter().map(|step| step.after.len()).collect();
        plan.order = (0..nodes.len()).filter(|&index| blockers[index] == 0).collect();
        for done in 0..nodes.len() {
            for &dependent in &dependents[*plan.order.get(done).ok_or(CUDA_ERROR_INVALID_VALUE)?] {
                blockers[dependent] -= 1;
                plan.order.extend((blockers[dependent] == 0).then_some(dependent));
            }
        }
        Ok(plan)
    }

    /// Makes a task of each step. It gives all of them, and those that they follow.
    pub fn spawn_plan(&mut self, plan: &Plan, after: &[TaskId]) -> Vec<TaskId> {
        let mut tasks = vec![None; plan.steps.len()];
        for &index in &plan.order {
            let step = &plan.steps[index];
            let mut after = if step.after.is_empty() { after.to_vec() } else { Vec::new() };
            after.extend(step.after.iter().filter_map(|&earlier| tasks[earlier]));
            let work = match &step.work {
                _ if !step.enabled => Work::Nothing,
                Work::Child(_) => {
                    after = self.spawn_plan(&step.inner[0], &after);
                    Work::Nothing
                }
                Work::Conditional(conditional) => Work::Branch(conditional.clone(), step.inner.clone()),
                work => work.clone(),
            };
            tasks[index] = Some(self.spawn(&step.context, work, after));
        }
        after.iter().copied().chain(tasks.into_iter().flatten()).collect()
    }

    /// Makes the tasks of one launch, and gives the last.
    pub fn spawn_flight(&mut self, exec: Handle, context: &Arc<Context>, mut after: Vec<TaskId>) -> Result<TaskId> {
        let (plan, for_kernels) = self.exec(exec).map(|it| (it.plan.clone(), it.is_for_kernels()))?;
        let flight = Flight { number: state::new_handle(), exec: if for_kernels { exec } else { 0 } };
        Ok(self.in_flight(flight, |state| {
            for condition in &plan.conditions {
                let Some(value) = condition.default else { continue };
                let dst = condition.memory.address();
                let fill = Fill(CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value, elementSize: 4, width: 1, height: 1 });
                after = vec![state.tasks.add(context, Work::Fill(fill), &after)];
            }
            let all = state.spawn_plan(&plan, &after);
            state.tasks.add(context, Work::Keep { _plan: plan }, &all)
        }))
    }

    pub fn launch_graph(&mut self, exec: Handle, stream: Handle) -> Result {
        self.forbid_capture(stream)?;
        let last = self.exec(exec)?.last;
        let task = self.append(stream, |state, context, mut after| {
            after.extend(last);
            state.spawn_flight(exec, context, after).expect("the instance was found under the same lock")
        })?;
        self.exec(exec).map(|exec| exec.last = Some(task))
    }
}
