//! The plans that instantiating makes of graphs, and their launches. A plan is a copy: its graph may change or go.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use outboard_abi::cuda::*;

use crate::engine::{Flight, TaskId};
use crate::graph::{Condition, Graph, Holdings, Node};
use crate::state::{self, Context, Handle, State};
use crate::work::{Fill, Work};
use crate::{Result, require};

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
    pub fn exec(&mut self, exec: Handle) -> Result<&mut Exec> {
        self.execs.get_mut(exec).or(Err(CUDA_ERROR_INVALID_VALUE))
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
