//! Reaching a server. Every way of failing ends within [`DIAL_TIMEOUT`], in an error with address, cause and remedy.

mod connect;
mod control;
mod error;
mod peer;

pub use connect::DIAL_TIMEOUT;
pub(crate) use connect::{connect_tcp, resolve, send_opening};
pub use control::{ControlConnection, dial};
pub use error::{DialError, DialFailure};
pub use peer::dial_peer;
