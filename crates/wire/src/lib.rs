//! How calls, replies and control messages are encoded.

#![forbid(unsafe_code)]

pub mod control;
pub mod copies;
pub mod frame;
mod id;
pub mod notice;
pub mod objects;
pub mod request;
pub mod shapes;
pub mod twin;

pub use id::{Id, Kind, Map, Set};
