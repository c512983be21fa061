//! The crate as its users see it, on loopback and Unix sockets.

mod addresses;
mod dialling;
mod frames;
mod processes;
mod relay;
mod resuming;
mod support;
