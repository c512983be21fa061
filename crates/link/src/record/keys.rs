//! The keys of one direction of a connection, and the nonces under each.

use std::io::{self, ErrorKind};

use aws_lc_rs::aead::{self, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustls::ConnectionTrafficSecrets;

/// One key of one direction, and the number of the next record under it.
pub struct TrafficKey {
    pub(super) cipher: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

impl TrafficKey {
    /// The key in `secrets`, under which `sequence` records have been sent.
    pub fn new(secrets: &ConnectionTrafficSecrets, sequence: u64) -> io::Result<Self> {
        let (algorithm, key, iv) = match secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => return Err(ErrorKind::Unsupported.into()),
        };
        let cipher = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).map_err(io::Error::other)?);
        let iv = iv.as_ref().try_into().map_err(io::Error::other)?;
        Ok(Self { cipher, iv, sequence })
    }

    /// The key that rustls has derived, if it could.
    pub(super) fn of_rustls(derived: Result<(u64, ConnectionTrafficSecrets), rustls::Error>) -> io::Result<Self> {
        let (sequence, secrets) = derived.map_err(io::Error::other)?;
        Self::new(&secrets, sequence)
    }

    /// How many records have been sealed or opened under this key.
    pub(super) fn records_used(&self) -> u64 {
        self.sequence
    }

    /// The nonce of the next record: the IV, with the record's number XORed into its end.
    pub(super) fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        for (byte, number_byte) in nonce[NONCE_LEN - 8..].iter_mut().zip(self.sequence.to_be_bytes()) {
            *byte ^= number_byte;
        }
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// The current key of one direction, and the source of the keys that follow it.
pub struct KeyChain {
    pub(super) current: TrafficKey,
    derive_next: Box<dyn FnMut() -> io::Result<TrafficKey> + Send>,
}

impl KeyChain {
    /// A chain that starts with `first`, and calls `derive_next` at each key update.
    pub fn new(first: TrafficKey, derive_next: impl FnMut() -> io::Result<TrafficKey> + Send + 'static) -> Self {
        Self { current: first, derive_next: Box::new(derive_next) }
    }

    /// Changes to the next key.
    pub(super) fn advance(&mut self) -> io::Result<()> {
        self.current = (self.derive_next)()?;
        Ok(())
    }
}
