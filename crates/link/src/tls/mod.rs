//! Links between hosts. Each end has private rings, and threads carry the byte stream over TLS connections.
//!
//! The client dials a *primary* connection, for small traffic and acknowledgements, and adds *secondary* connections
//! for large transfers. Together they are a *group*, and each has a sending and a receiving thread at both ends. When
//! any connection fails, the whole group is dropped. The client dials a new group under the next *epoch*, and each end
//! goes on from the byte that the other lacks.
//!
//! Each module uses only those below it:
//!
//! | Module | Owns |
//! |---|---|
//! | `client`, `worker` | dialling and accepting connections, and when to give up |
//! | `peer` | a connection between two workers, which is no link: it has no rings, and is never resumed |
//! | `group` | starting and ending the threads of a group |
//! | `send`, `receive` | the loops of those threads |
//! | `transport` | the state that the threads share, and closing |
//! | `outgoing` | which bytes go on which connection |
//! | `handshake`, `connection`, `segment`, `timing` | one connection, what travels on it, and the time limits |

mod client;
mod connection;
mod group;
mod handshake;
mod outgoing;
mod peer;
mod receive;
mod segment;
mod send;
mod timing;
mod transport;
mod worker;

pub use peer::{PeerKey, PeerReceiver, PeerSender};
pub use timing::DEFAULT_GRACE;
pub use worker::{Acceptor, ConnectionEvent};
