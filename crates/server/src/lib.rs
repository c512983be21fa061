//! The server: it checks tokens, starts a worker for each session, and shares out the GPUs' memory.
//!
//! The server never loads CUDA and never sees a call. Each connection and each session has a blocking thread. All
//! threads decide under one lock, that of the session table, and none waits on a socket while it holds the lock. Only
//! reading the file of tokens, recording a limit or a reservation and allocating spill files touch a disk under the lock.
//!
//! A module imports only modules in its own row or a later one:
//!
//! | Modules | Subject |
//! |---|---|
//! | `server`, `startup`, `equipment` | starting, running and stopping |
//! | `listener` | accepting connections, and telling their kinds apart |
//! | `control`, `web` | the control protocol, and HTTP |
//! | `requests` | the answer to each request, and who may make it |
//! | `pooling` | what the servers of a pool do with each other |
//! | `sessions` | opening or adopting a session, answering its worker, and parking, moving or ending it |
//! | `shared` | the parts that all those threads share |
//! | `head`, `occupancy` | the pool's members and queue, and which jobs have each GPU |
//! | `audit`, `history`, `scheduling`, `tenant_limits` | background threads that watch the table |
//! | `table` | the state under the one lock |
//! | `turns`, `swap`, `spill`, `host_budget`, `ledger` | the table's parts that share out time and memory |
//! | `session`, `presence`, `placement`, `agreements`, `ipc_exports`, `moves` | the table's other parts |
//! | `session_files`, `capacity`, `redirects`, `reservations` | what a server leaves in the state folder for the next one |
//! | `confinement`, `workers`, `nvml_helper`, `mps` | child processes |
//! | [`caches`], [`membership`], [`tokens`] | tenants' and the pool's files in the state folder |
//! | `connections`, `listening_sockets` | peers, sockets, and the limits on connections |
//! | `config`, `start_error`, [`state_dir`], `etcd`, `machine`, `mps_programs`, `ids`, `threads` | what every part may use |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod agreements;
mod audit;
pub mod caches;
mod capacity;
mod config;
mod confinement;
mod connections;
mod control;
mod equipment;
mod etcd;
mod head;
mod history;
mod host_budget;
mod ids;
mod ipc_exports;
mod ledger;
mod listener;
mod listening_sockets;
mod machine;
pub mod membership;
mod moves;
mod mps;
mod mps_programs;
mod nvml_helper;
mod occupancy;
mod placement;
mod pooling;
mod presence;
mod redirects;
mod requests;
mod reservations;
mod scheduling;
mod server;
mod session;
mod session_files;
mod sessions;
mod shared;
mod spill;
mod start_error;
mod startup;
pub mod state_dir;
mod swap;
mod table;
mod tenant_limits;
mod threads;
pub mod tokens;
mod turns;
mod web;
mod workers;

pub use config::{Config, DEFAULT_PORT, Launcher, Limits, Origin, Sharing, SimulatedHolders, Successor, WORKER_USER};
pub use confinement::Audience;
pub use etcd::{EtcdError, EtcdNodes};
pub use mps::{MpsPlace, run_mps_helper};
pub use server::Server;
pub use session::SessionState;
pub use session_files::end_orphans;
pub use start_error::StartError;
