//! AES-256 in counter mode, which keeps a value's length and runs at several GB/s on a core.

use std::io;

use aws_lc_rs::cipher::{AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;

/// Encrypts or decrypts `bytes` in place. One key and nonce must never encrypt two different values.
pub fn apply_keystream(key: &[u8; 32], nonce: u64, bytes: &mut [u8]) -> io::Result<()> {
    let failed = |_: Unspecified| io::Error::other("the cipher failed");
    let key = UnboundCipherKey::new(&AES_256, key).and_then(EncryptingKey::ctr).map_err(failed)?;
    // The nonce is the counter's upper half, and the lower half counts the value's blocks.
    let counter = (u128::from(nonce) << 64).to_be_bytes();
    key.less_safe_encrypt(bytes, EncryptionContext::Iv128(counter.into())).map_err(failed)?;
    Ok(())
}
