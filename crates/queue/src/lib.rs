//! The decisions of a pool's head. This crate does no I/O and reads no clock: servers' reports, jobs and the time go
//! in, and grants and moves come out.
//!
//! A module imports only modules in its own row or a later one:
//!
//! | Modules | Subject |
//! |---|---|
//! | `queue`, `rebalance` | which waiting job starts next, and which running one moves |
//! | `placement` | which GPUs a job gets |
//! | `fleet`, `shares` | what the servers have reported, and what each tenant has lately used |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod fleet;
mod placement;
mod queue;
mod rebalance;
mod shares;

pub use fleet::{Fleet, ServerId};
pub use placement::{Assignment, Obstacle};
pub use queue::{Job, JobState, MAX_OVERTAKES, OVERDUE_AFTER, Queue, Submission, Ticket};
pub use rebalance::{CONTENDED_FOR, Move, REST_AFTER_MOVE, Rebalancer};
pub use shares::{Shares, Terms};
