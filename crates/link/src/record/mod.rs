//! The TLS 1.3 record layer (RFC 8446, section 5) of call connections, under the keys of a handshake that rustls made.
//!
//! rustls's own record layer has one state for both directions, and allocates and copies for each record. Here the
//! directions are independent, and bytes are encrypted straight out of one ring and decrypted straight into another.
//!
//! The module knows no sockets, and is public so that it can be held against rustls by itself: `benches/records`
//! compares their speed, and `tests/records` what they accept.

mod format;
mod keys;
mod open;
mod seal;

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use rustls::ExtractedSecrets;
use rustls::kernel::KernelConnection;

pub(crate) use format::{HANDSHAKE, RECORD_HEADER_BYTES, body_bytes};
pub use keys::{KeyChain, TrafficKey};
pub use open::Opener;
pub use seal::{RECORDS_PER_KEY, Sealer};

use crate::sync::lock;

/// Both directions of one connection. Each can go to a thread of its own.
pub struct RecordLayer {
    /// The sending direction.
    pub sealer: Sealer,
    /// The receiving direction.
    pub opener: Opener,
}

impl RecordLayer {
    /// A record layer under the given keys.
    pub fn new(sending: KeyChain, receiving: KeyChain) -> Self {
        let is_update_requested = Arc::new(AtomicBool::new(false));
        Self {
            sealer: Sealer::new(sending, is_update_requested.clone()),
            opener: Opener::new(receiving, is_update_requested),
        }
    }

    /// Takes over from rustls, given what its `dangerous_into_kernel_connection` returns.
    pub fn after_handshake<Side: Send + 'static>(
        secrets: ExtractedSecrets,
        key_schedule: KernelConnection<Side>,
    ) -> io::Result<Self> {
        // The lock is taken only for a key update.
        let for_sending = Arc::new(Mutex::new(key_schedule));
        let for_receiving = for_sending.clone();
        let sending = KeyChain::new(TrafficKey::of_rustls(Ok(secrets.tx))?, move || {
            TrafficKey::of_rustls(lock(&for_sending).update_tx_secret())
        });
        let receiving = KeyChain::new(TrafficKey::of_rustls(Ok(secrets.rx))?, move || {
            TrafficKey::of_rustls(lock(&for_receiving).update_rx_secret())
        });
        Ok(Self::new(sending, receiving))
    }
}
