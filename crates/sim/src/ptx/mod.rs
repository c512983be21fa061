//! Decodes PTX text into a [`Program`](crate::program::Program).
//!
//! `lex` splits the text into tokens, `module` reads the top level, and `body` reads each function. `dispatch` hands
//! each instruction to the file for its group, which emits the simulator's own instructions.
//!
//! Text that no driver would accept is an error. Valid text that the simulator cannot run still loads, and each kernel
//! that can reach it records why it cannot be launched. A decoder must consume every modifier of an instruction, so
//! none is ever ignored by accident.

mod access;
mod asynchronous;
mod body;
mod compare;
mod control;
mod convert;
mod declaration;
mod dispatch;
mod float;
mod integer;
mod lex;
mod line;
mod matrix;
mod module;
mod operand;

pub use module::{Externals, compile};

/// Why some text was not decoded.
#[derive(Debug)]
pub enum Error {
    /// The text is not valid PTX.
    Invalid(String),
    /// The text is valid, or at least plausible, but the simulator does not implement it.
    Unsupported,
}

type Result<T> = std::result::Result<T, Error>;

fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(message.into()))
}

/// Fails with [`Error::Unsupported`] unless the condition holds.
fn supported(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Unsupported) }
}
