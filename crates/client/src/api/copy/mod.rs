//! Every copy, whatever its shape.
//!
//! Each side is first looked up in the client's tables, as NVIDIA's driver looks it up in its own whatever the call's
//! name says. Then the copy is the worker's alone, or the client's alone, or its bytes pass through the link.

pub mod dispatch;
pub mod download;
pub mod in_graph;
pub mod sides;
pub mod upload;
