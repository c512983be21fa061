//! The scheduler: which sessions are on each GPU, which are evicted, and which are paused. It does no I/O and reads no
//! clock.
//!
//! Events and the time go in, and [`Scheduler::decide`] says what to tell the workers. The scheduler promises that the
//! workers' allowances never pass a GPU's pool, and that every session with work gets to run. For that, its caller must
//! promise a session no more than fits beside what the others have fixed on the card.
//!
//! A decision has five steps, each in a module:
//!
//! | Module | Decides |
//! |---|---|
//! | `turns` | which sessions get to be wholly on the card |
//! | `memory` | each session's allowance, and which sessions are evicted to make room |
//! | `classes` | which of the sessions on a card give way to which |
//! | `time_shares` | which of the sessions on a card are paused, for being ahead of their tenant's share |
//! | `directives` | what each worker must be told |
//!
//! A *gang* is a set of sessions that take their turns together, since they may wait for each other.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod classes;
mod directives;
mod drain;
mod leads;
mod machine;
mod memory;
mod scheduler;
mod session;
mod time_shares;
mod turns;

pub use directives::Action;
pub use drain::Drain;
pub use machine::Settings;
pub use scheduler::{Scheduler, State};
pub use session::{SessionId, SwapIn};
