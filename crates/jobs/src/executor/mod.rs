//! The executor: the process that runs one slot's attempts, one after another, and leaves nothing of them running.
//!
//! The job's command could not clean up after its own `kill -9`, so the executor is a separate process, in a group of
//! its own. It reads orders from standard input, and writes outcomes to standard output. When its input closes, it
//! kills its task, and records a success that the command had no time to record. It adopts orphans, so it finds even
//! a descendant that has left the task's process group.

mod attempt;
mod handle;
mod orders;
mod process;

pub(crate) use handle::{Executor, ExecutorEvent};
pub(crate) use orders::{Attempt, Order};
pub use process::serve;
