//! How calls, replies and control messages are encoded.

pub mod control;
