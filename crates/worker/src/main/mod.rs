//! The worker's process, from its start to the end of its session.

mod conditions;
mod dispatcher;
mod errands;
mod execute;
mod intake;
mod inventory;
mod moving;
mod orders;
mod parking;
mod piece_cache;
mod precedence;
mod process;
mod session;
mod worker;

pub use process::main;
