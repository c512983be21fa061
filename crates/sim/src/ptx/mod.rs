//! Turns PTX text into a [`Program`](crate::program::Program).
//!
//! Text that no driver would take is an error. Valid text that the simulator cannot run still loads: the function
//! that holds it records what is lacking. Every modifier must be understood, so none is ever silently ignored.
#![forbid(unsafe_code)]

mod access;
mod asynchronous;
mod body;
mod control;
mod convert;
mod float;
mod integer;
mod lex;
mod line;
mod matrix;
mod module;

pub use module::compile;

#[derive(Debug)]
pub enum Error {
    Invalid(String),
    /// Valid, or at least plausible, but not built.
    Lacking,
}

type Result<T> = std::result::Result<T, Error>;

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}
