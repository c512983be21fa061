//! The root of the library: the parts under their one lock, connecting, and routing a worker's notices to the parts.

pub mod notices;
pub mod root;
pub mod startup;
