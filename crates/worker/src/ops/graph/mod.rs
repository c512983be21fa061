//! Graphs: capturing them, their nodes and edges, their instances, and their callbacks to the client.

pub mod callbacks;
pub mod capture;
pub mod edges;
mod host_node_order;
pub mod instances;
pub mod nodes;
