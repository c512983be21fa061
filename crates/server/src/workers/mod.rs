//! Worker processes: starting or adopting them, and the sockets that lead to them.

mod adopted;
mod child_log;
mod environment;
mod orphan;
mod process;
mod spares;
mod spawner;
mod worker;

pub use adopted::{AdoptedProcess, AdoptedWorker, Restatement};
pub use environment::keep_needed_variables;
pub use orphan::{OrphanProcess, ProcessIdentity};
pub use process::ChildProcess;
pub use spares::SpareKinds;
pub use spawner::{Particulars, Spawner};
pub use worker::{Worker, WorkerHandle};
