//! Finding the containers that an MPI job can run in now, for a hostfile.

pub mod dns;
pub mod docker;
mod members;
pub mod pods;

pub use members::slots_by_host;
