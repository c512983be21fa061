//! Ordered frames between two processes, over shared memory or TLS. Knows nothing of CUDA.
//!
//! A [`Link`] is a pair of byte rings. On one host both processes map them; between hosts each has its own, and
//! threads carry the bytes across. `docs/link.md` has the formats and limits.
//!
//! The crate lives in other people's processes: it raises no signal, its threads take none, and its descriptors are
//! close-on-exec.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod address;
mod channel;
mod descriptors;
mod dial;
mod frames;
mod guest;
mod identity;
mod preamble;
mod ring;
mod shared;
mod socket;
mod tls;
mod wake;

pub use address::{Address, AddressError, Endpoint, Fingerprint, Token, trim_pasted};
pub use channel::Closed;
pub use descriptors::{MAX_DESCRIPTORS, receive_with_descriptors, send_with_descriptors};
pub use dial::{ControlConnection, DIAL_TIMEOUT, DialError, DialFailure, dial};
pub use frames::{Frame, Link, LinkHandle, PollGuard, Reader, Writer};
pub use guest::{forget_after_fork, spawn_without_signals};
pub use identity::{ClientCredentials, Identity, IdentityError, WorkerCredentials, session_credentials};
pub use preamble::{LINK_VERSION, PREAMBLE_BYTES, Preamble, PreambleError, REFUSAL_BYTES, Refusal, SessionId};
pub use ring::MAX_FRAME_BYTES;
pub use shared::SHARED_FILE_BYTES;
pub use tls::{Acceptor, ConnectionEvent, DEFAULT_GRACE};
