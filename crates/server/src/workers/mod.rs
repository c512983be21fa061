//! Worker processes: starting them, and the sockets that lead to them.

mod child_log;
mod environment;
mod process;
mod spawner;
mod worker;

pub use process::ChildProcess;
pub use spawner::Spawner;
pub use worker::{Worker, WorkerHandle};
