//! Ordered frames between two processes, over shared memory or TLS. The crate knows nothing of CUDA.
//!
//! A [`Link`] is a pair of ring buffers, one for each direction. On one host both processes map the rings. Between
//! hosts each process has its own, and threads carry the bytes across. `docs/link.md` has the formats and limits.
//!
//! The client's end runs inside the user's program. So the crate raises no signal, its threads block all signals, and
//! its descriptors are close-on-exec.
#![warn(missing_docs)]
#![deny(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod address;
mod channel;
mod descriptors;
mod dial;
mod event;
#[allow(unsafe_code)]
mod fork;
mod handover;
mod identity;
mod link;
mod memfd;
mod preamble;
#[allow(unsafe_code)]
mod randomness;
pub mod record;
mod ring;
mod shared_memory;
mod socket;
mod spin;
mod sync;
#[allow(unsafe_code)]
mod thread;
mod tls;

pub use address::{Address, AddressError, Endpoint, Fingerprint, Token, trim_pasted};
pub use channel::Closed;
pub use descriptors::{MAX_DESCRIPTORS, receive_with_descriptors, send_with_descriptors};
pub use dial::{ControlConnection, DIAL_TIMEOUT, DialError, DialFailure, dial, dial_peer};
pub use fork::forget_after_fork;
pub use handover::Handover;
pub use identity::{ClientCredentials, Identity, IdentityError, WorkerCredentials, session_credentials};
pub use link::{Frame, Link, LinkHandle, PollGuard, Reader, Writer};
pub use preamble::{
    LINK_VERSION, PREAMBLE_BYTES, Preamble, PreambleError, REFUSAL_BYTES, Redirect, Refusal, SessionId,
};
pub use ring::MAX_FRAME_BYTES;
pub use shared_memory::SHARED_FILE_BYTES;
pub use thread::spawn_without_signals;
pub use tls::{Acceptor, ConnectionEvent, DEFAULT_GRACE, PeerKey, PeerReceiver, PeerSender};
