//! [`Work`]: everything that a stream can be given to do, and that a graph's node can hold.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use outboard_abi::cuda::*;

use crate::graph::Conditional;
use crate::handle::{EventId, GraphId};
use crate::ledger::SharedRecord;
use crate::plan::Plan;
use crate::raw::HostFunction;
use crate::run::Launch;
use crate::transfer::{MemOp, Memcpy, Memset};

/// The time at which a stream reached an event's record. It is empty until then.
pub type CompletionTime = Arc<OnceLock<Instant>>;

/// One piece of work.
#[derive(Clone)]
pub enum Work {
    /// Nothing. As a task, it only passes on its dependencies.
    Empty,
    /// A kernel launch.
    Kernel(Arc<Launch>),
    /// A copy.
    Memcpy(Arc<Memcpy>),
    /// A memset.
    Memset(Memset),
    /// A call of a host function.
    Host(HostFunction),
    /// Waits for values in memory and writes of values, done in order.
    MemOps(Vec<MemOp>),

    // The next four name other objects. They are resolved when the work becomes a task.
    /// A record of an event. It becomes `CompleteRecord`.
    RecordEvent(EventId),
    /// A wait for an event. It becomes a dependency, or `WaitSharedRecord`.
    WaitEvent(EventId),
    /// A child graph. It becomes one task for each of its nodes.
    ChildGraph(GraphId),
    /// A conditional node. It becomes `RunConditional`.
    Conditional(Conditional),

    // Only tasks hold the rest.
    /// Notes the time of an event's record, and completes the record for other processes if the event is shared.
    CompleteRecord(CompletionTime, Option<SharedRecord>),
    /// Waits until a record of an interprocess event has completed.
    WaitSharedRecord(SharedRecord),
    /// Tests a condition, and runs the body that it selects.
    RunConditional(Conditional, Arc<Vec<Plan>>),
    /// Ends a graph's launch, after running the tail launches that its kernels asked for.
    EndGraphLaunch {
        /// Keeps the graph's conditions and user objects alive until then.
        _plan: Arc<Plan>,
    },
}

impl Work {
    /// Returns the type of a graph's node that holds this work.
    pub fn node_type(&self) -> CUgraphNodeType {
        match self {
            Work::Kernel(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Work::Memcpy(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Work::Memset(_) => CU_GRAPH_NODE_TYPE_MEMSET,
            Work::Host(_) => CU_GRAPH_NODE_TYPE_HOST,
            Work::MemOps(_) => CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            Work::RecordEvent(_) | Work::CompleteRecord(..) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Work::WaitEvent(_) | Work::WaitSharedRecord(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Work::ChildGraph(_) => CU_GRAPH_NODE_TYPE_GRAPH,
            Work::Conditional(_) | Work::RunConditional(..) => CU_GRAPH_NODE_TYPE_CONDITIONAL,
            Work::Empty | Work::EndGraphLaunch { .. } => CU_GRAPH_NODE_TYPE_EMPTY,
        }
    }

    /// Returns the graphs that a node with this work owns: a child graph, or the bodies of a conditional.
    pub fn inner_graphs(&self) -> &[GraphId] {
        match self {
            Work::ChildGraph(graph) => std::slice::from_ref(graph),
            Work::Conditional(conditional) => &conditional.bodies,
            _ => &[],
        }
    }
}
