//! Executable graphs, and their launches.
//!
//! Instantiating a graph copies it into a [`Plan`], so the graph may change or be destroyed afterwards. A launch makes
//! one task of each [`Step`] of the plan.

use std::collections::HashMap;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::engine::{GraphLaunch, TaskId};
use crate::graph::{Condition, Node, UserObjectRefs};
use crate::handle::{ExecId, GraphId, GraphLaunchId, Id, NodeId, StreamId};
use crate::objects::Context;
use crate::state::State;
use crate::transfer::Memset;
use crate::work::Work;
use crate::{Result, require};

/// An executable graph.
pub struct Exec {
    /// What a launch does. Launches that have not ended share the plan, so an update changes a copy.
    pub plan: Arc<Plan>,
    /// The flags that the graph was instantiated with.
    pub flags: u64,
    /// The last task of the latest launch. The next launch follows it, whatever its stream.
    pub last_task: Option<TaskId>,
}

/// The copy of a graph that is taken when the graph is instantiated.
#[derive(Clone)]
pub struct Plan {
    /// One step for each node, in the order in which the nodes were made.
    steps: Vec<Step>,
    /// The indices of the steps, each after all that it depends on.
    order: Vec<usize>,
    /// The conditions of the graph, and of all graphs inside it.
    conditions: Vec<Arc<Condition>>,
    _user_objects: UserObjectRefs,
}

/// The copy of one node in a plan.
#[derive(Clone)]
pub struct Step {
    /// The node by which callers name the step.
    node: NodeId,
    context: Arc<Context>,
    /// What the step does.
    pub work: Work,
    /// The indices of the steps that must run first.
    after: Vec<usize>,
    /// Whether the work is done. A disabled step still passes on its dependencies.
    pub is_enabled: bool,
    /// The plan of each graph inside the node.
    pub inner: Arc<Vec<Plan>>,
}

/// Why an executable graph cannot be updated from a graph.
#[derive(Clone, Copy)]
pub struct UpdateError {
    /// The kind of difference.
    pub reason: CUgraphExecUpdateResult,
    /// The node of the new graph that differs, or null if the numbers of nodes differ.
    pub node: NodeId,
}

/// Whether a graph lies in the body of a conditional node, where nodes that need the host are not allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Nesting {
    Unconditional,
    InConditional,
}

impl Exec {
    /// Returns whether kernels may launch this graph.
    pub fn is_device_launchable(&self) -> bool {
        self.flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0
    }

    /// Returns the step of a node, which may lie in an inner graph. A change to it affects only later launches.
    pub fn step_mut(&mut self, node: NodeId) -> Result<&mut Step> {
        Arc::make_mut(&mut self.plan).step_mut(node).ok_or(CUDA_ERROR_INVALID_VALUE)
    }
}

impl Plan {
    fn step_mut(&mut self, node: NodeId) -> Option<&mut Step> {
        for step in &mut self.steps {
            if step.node == node {
                return Some(step);
            }
            if step.inner.is_empty() {
                continue;
            }
            if let Some(found) = Arc::make_mut(&mut step.inner).iter_mut().find_map(|plan| plan.step_mut(node)) {
                return Some(found);
            }
        }
        None
    }

    /// Returns this plan with the parameters of a new one, which must have the same shape.
    ///
    /// Each step is still named by its old node, and stays enabled or disabled.
    pub fn updated(&self, mut new: Plan) -> std::result::Result<Plan, UpdateError> {
        if self.steps.len() != new.steps.len() {
            return Err(UpdateError { reason: CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node: NodeId::NULL });
        }
        for (old, new) in self.steps.iter().zip(&mut new.steps) {
            let refuse = |reason| Err(UpdateError { reason, node: new.node });
            if old.after != new.after {
                return refuse(CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
            }
            if old.work.node_type() != new.work.node_type() {
                return refuse(CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED);
            }
            if !old.may_become(&new.work) || old.inner.len() != new.inner.len() {
                return refuse(CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED);
            }
            let inner = old.inner.iter().zip(new.inner.iter()).map(|(old, new)| old.updated(new.clone()));
            new.inner = Arc::new(inner.collect::<std::result::Result<_, _>>()?);
            new.node = old.node;
            new.is_enabled = old.is_enabled;
        }
        Ok(new)
    }
}

impl Step {
    /// Returns whether CUDA allows an update to give this step some other work.
    pub fn may_become(&self, work: &Work) -> bool {
        match (&self.work, work) {
            (Work::Kernel(old), Work::Kernel(new)) => {
                old.function.instance.context.id == new.function.instance.context.id
            }
            (Work::Memcpy(old), Work::Memcpy(new)) => {
                old.extent == new.extent || (old.extent.is_one_row() && new.extent.is_one_row())
            }
            (Work::Conditional(old), Work::Conditional(new)) => old.kind == new.kind,
            (old, new) => old.node_type() == new.node_type(),
        }
    }
}

/// Returns the indices of the steps, each after all that it depends on. Returns nothing if the steps have a cycle.
fn topological_order(steps: &[Step]) -> Option<Vec<usize>> {
    let mut dependents = vec![Vec::new(); steps.len()];
    for (index, step) in steps.iter().enumerate() {
        for &earlier in &step.after {
            dependents[earlier].push(index);
        }
    }
    let mut unmet: Vec<usize> = steps.iter().map(|step| step.after.len()).collect();
    let mut order: Vec<usize> = (0..steps.len()).filter(|&index| unmet[index] == 0).collect();
    for position in 0..steps.len() {
        let index = *order.get(position)?;
        for &dependent in &dependents[index] {
            unmet[dependent] -= 1;
            if unmet[dependent] == 0 {
                order.push(dependent);
            }
        }
    }
    Some(order)
}

impl State {
    /// Returns an executable graph. CUDA's graph calls report a bad handle as a bad value.
    pub fn exec(&mut self, id: ExecId) -> Result<&mut Exec> {
        self.execs.get_mut(id).or(Err(CUDA_ERROR_INVALID_VALUE))
    }

    /// Copies a graph into a plan. Fails if the graph has a cycle, or a node that a conditional's body may not have.
    pub fn make_plan(&self, graph: GraphId) -> Result<Plan> {
        self.make_nested_plan(graph, Nesting::Unconditional)
    }

    fn make_nested_plan(&self, graph: GraphId, nesting: Nesting) -> Result<Plan> {
        let graph = self.graphs.get(graph).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let indices: HashMap<NodeId, usize> = graph.nodes.iter().copied().zip(0..).collect();
        let mut conditions = graph.conditions.clone();
        let mut steps = Vec::new();
        for &node in &graph.nodes {
            let Node { context, work, after, .. } = self.nodes.get(node)?;
            let needs_host = matches!(work, Work::Host(_) | Work::RecordEvent(_) | Work::WaitEvent(_));
            require(!(needs_host && nesting == Nesting::InConditional), CUDA_ERROR_INVALID_VALUE)?;
            let inner_nesting = if matches!(work, Work::Conditional(_)) { Nesting::InConditional } else { nesting };
            let mut inner = Vec::new();
            for &inner_graph in work.inner_graphs() {
                let plan = self.make_nested_plan(inner_graph, inner_nesting)?;
                conditions.extend(plan.conditions.iter().cloned());
                inner.push(plan);
            }
            let context = match context {
                Some(context) => context.clone(),
                None => self.current_context()?,
            };
            let after = after.iter().map(|dependency| indices[&dependency.node]).collect();
            steps.push(Step { node, context, work: work.clone(), after, is_enabled: true, inner: Arc::new(inner) });
        }
        let order = topological_order(&steps).ok_or(CUDA_ERROR_INVALID_VALUE)?;
        Ok(Plan { steps, order, conditions, _user_objects: graph.user_objects.clone() })
    }

    /// Makes a task of each step of a plan, to run after the tasks in `after`. Returns both those and the new tasks, so
    /// that whatever follows the result is ordered even if the plan is empty.
    pub fn spawn_plan(&mut self, plan: &Plan, after: &[TaskId]) -> Vec<TaskId> {
        let mut tasks = vec![None; plan.steps.len()];
        for &index in &plan.order {
            let step = &plan.steps[index];
            let mut after = if step.after.is_empty() { after.to_vec() } else { Vec::new() };
            after.extend(step.after.iter().filter_map(|&earlier| tasks[earlier]));
            let work = match &step.work {
                _ if !step.is_enabled => Work::Empty,
                Work::ChildGraph(_) => {
                    after = self.spawn_plan(&step.inner[0], &after);
                    Work::Empty
                }
                Work::Conditional(conditional) => Work::RunConditional(conditional.clone(), step.inner.clone()),
                work => work.clone(),
            };
            tasks[index] = Some(self.spawn(&step.context, work, after));
        }
        after.iter().copied().chain(tasks.into_iter().flatten()).collect()
    }

    /// Makes the tasks of one launch of an executable graph, and returns the last.
    pub fn spawn_graph_launch(&mut self, id: ExecId, context: &Arc<Context>, mut after: Vec<TaskId>) -> Result<TaskId> {
        let exec = self.exec(id)?;
        let plan = exec.plan.clone();
        let launch = GraphLaunch { id: GraphLaunchId::fresh(), device_exec: exec.is_device_launchable().then_some(id) };
        Ok(self.within_graph_launch(Some(launch), |state| {
            for condition in &plan.conditions {
                let Some(value) = condition.default else { continue };
                let dst = condition.memory.address();
                let reset = CUDA_MEMSET_NODE_PARAMS { dst, pitch: 0, value, elementSize: 4, width: 1, height: 1 };
                after = vec![state.tasks.add(context, Work::Memset(Memset(reset)), &after)];
            }
            let tasks = state.spawn_plan(&plan, &after);
            state.tasks.add(context, Work::EndGraphLaunch { _plan: plan }, &tasks)
        }))
    }

    /// Launches an executable graph in a stream.
    pub fn launch_graph(&mut self, exec: ExecId, stream: StreamId) -> Result {
        self.forbid_capture(stream)?;
        let previous_launch = self.exec(exec)?.last_task;
        let last_task = self.append_tasks(stream, |state, context, mut after| {
            after.extend(previous_launch);
            state.spawn_graph_launch(exec, context, after)
        })?;
        self.exec(exec)?.last_task = Some(last_task);
        Ok(())
    }
}
