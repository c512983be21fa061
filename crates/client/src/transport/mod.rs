//! The connection to each worker: opening a session, sending calls, and receiving notices.
//!
//! Nothing here takes the client's lock. So notices are received even while a caller holds that lock and waits for room
//! to send.

pub mod greeting;
pub mod inbox;
pub mod outbox;
pub mod receiver;
pub mod sender;
pub mod session;
