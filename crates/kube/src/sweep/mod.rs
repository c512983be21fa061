//! A sweep as an Indexed Job on the user's cluster, with the same records and output as one that runs on this machine.
//!
//! Each index of the Job is one task. Its [`pod`] takes a GPU from the pool, and does its own retries. The user's
//! command makes the Job, records each pod's result, and then deletes the pod. A [`guard`] process removes the Job if
//! that command is killed.

mod cluster;
mod collect;
mod command;
mod exchange;
mod frames;
pub mod guard;
mod manifests;
pub mod pod;
mod pod_state;

pub use cluster::{Cluster, check_reachable};
pub use command::run;
