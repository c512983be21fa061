//! The device plugin.
//!
//! It offers the kubelet *shares* of the servers' GPUs. Each container that gets shares also gets a token of its own,
//! which the servers hold to that pod's name, GPUs, memory limit and weight. No call of a pod passes through the
//! plugin, so running pods do not notice when it restarts.
//!
//! | Module | Owns |
//! |---|---|
//! | `start` | the start of the process |
//! | `claims` | the driver for Dynamic Resource Allocation, which gives the same shares to claims |
//! | `service`, `calls`, `admission` | the kubelet's calls, and what is done for each |
//! | `upkeep` | what is done unasked: finding servers, checking them, and revoking tokens |
//! | `node` | the state that those two share |
//! | `grants`, `servers` | what each container was given, and the connection to each server |
//! | `shares`, `limits` | choosing GPUs, and reading a pod's annotations |
//! | `kubelet`, `api` | questions to the kubelet and to the API server |

mod admission;
mod api;
mod calls;
mod claims;
mod failure_log;
mod grants;
mod kubelet;
mod limits;
mod messages;
mod node;
mod servers;
mod service;
mod settings;
mod shares;
mod start;
mod upkeep;

pub use limits::Policy;
pub use settings::{Discovery, Offer, Settings};
pub use start::run;
