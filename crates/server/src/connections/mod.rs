//! Accepted connections: who is at the other end, the socket with its deadline, and the limits on their number.

mod peer;
mod registry;
mod socket;

pub use peer::Peer;
pub use registry::{MAX_CONNECTIONS_PER_TENANT, Registration, Registry, TenantAtLimit};
pub use socket::Socket;
