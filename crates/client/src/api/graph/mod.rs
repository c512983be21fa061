//! The calls on graphs, on their instances, and on stream capture.

pub mod capture;
pub mod instances;
pub mod memory_nodes;
pub mod node_queries;
pub mod nodes;
pub mod structure;
