//! The pool as its users see it: the saved list of servers, talking to them, and choosing GPUs.
//!
//! This crate also runs inside users' programs. It has no async runtime and installs no signal handler. Beyond the
//! values that it returns, it keeps only one descriptor for the GPUs that it chose, and one for each tunnel in use.
//!
//! A module imports only modules in its own row or a later one:
//!
//! | Modules | Subject |
//! |---|---|
//! | [`peers`] | having two servers connect their workers |
//! | `attach`, `remembered_choice`, [`following`] | opening the sessions of one client process |
//! | [`job`], [`nccl`], [`stats`], [`trace`] | what `run` and its programs hand to each other |
//! | [`queueing`], `reservation` | waiting in a pool's queue, and keeping what it grants |
//! | [`choose`], `card_ids` | choosing GPUs |
//! | [`servers`], [`members`] | finding the pool's servers |
//! | `connection`, `retry`, `control_error` | talking to one server |
//! | `saved`, [`container`], `addresses` | where addresses are kept, and how they are written |
//! | `rank`, `environment`, `process_notes` | what this process is told by its environment |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod addresses;
mod attach;
mod card_ids;
pub mod choose;
mod connection;
pub mod container;
mod control_error;
mod environment;
pub mod following;
pub mod job;
pub mod members;
pub mod nccl;
pub mod peers;
mod process_notes;
pub mod queueing;
mod rank;
mod remembered_choice;
mod reservation;
mod retry;
mod saved;
pub mod servers;
pub mod stats;
pub mod trace;

pub use attach::{AttachError, Attached, Device, Session, attach, chosen};
pub use card_ids::CardIds;
pub use connection::Connection;
pub use control_error::ControlError;
pub use environment::KEEP_VARIABLE;
pub use outboard_program_token as program_token;
