//! The roster, which the head signs and each member keeps: the pool's servers, and the hashes of its tokens.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use outboard_base::units::hex;
use outboard_link::Token;
use outboard_protocol::control::pool::{Peer, SignedRoster};
use serde::{Deserialize, Serialize};

use crate::tokens::Entry;

/// The pool's servers and tokens.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Roster {
    /// The servers. The head comes first.
    pub servers: Vec<Peer>,
    /// The tokens that are good on every server.
    pub tokens: Vec<Entry>,
    /// The store key, if the pool's records are in etcd. Another server may then become the head.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store_key: Option<String>,
}

impl Roster {
    /// Returns the roster in `signed`, if the holder of `public_key` has signed it.
    pub fn verify(signed: &SignedRoster, public_key: &[u8]) -> Option<Roster> {
        UnparsedPublicKey::new(&ED25519, public_key).verify(signed.text.as_bytes(), &signed.signature).ok()?;
        serde_json::from_str(&signed.text).ok()
    }
}

/// The head's secrets. They are derived from its TLS key, so a backup of that key restores them too.
pub(crate) struct PoolKey {
    root: hmac::Key,
    signer: Ed25519KeyPair,
}

impl PoolKey {
    /// Derives the secrets from the server's private key.
    pub fn from_server_key(key_pem: &str) -> PoolKey {
        let root = hmac::Key::new(hmac::HMAC_SHA256, key_pem.as_bytes());
        let seed = hmac::sign(&root, b"Outboard pool 1: the key that signs rosters");
        let signer = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).expect("any 32 bytes are a seed");
        PoolKey { root, signer }
    }

    /// Returns the key with which members check a roster.
    pub fn public_key(&self) -> Vec<u8> {
        self.signer.public_key().as_ref().into()
    }

    /// Signs a roster. The same roster always gets the same signature.
    pub fn sign(&self, roster: &Roster) -> SignedRoster {
        let text = serde_json::to_string(roster).expect("a roster has only strings for keys");
        let signature = self.signer.sign(text.as_bytes()).as_ref().into();
        SignedRoster { text, signature }
    }

    /// Returns the operator's token that the head shows to the server whose secret has this hash. Each server gets
    /// another, so none can pass for the head elsewhere.
    pub fn token_for(&self, secret_sha256: &str) -> Token {
        let tag = hmac::sign(&self.root, format!("Outboard pool 1: the head's token for {secret_sha256}").as_bytes());
        hex(tag.as_ref()).parse().expect("a token may be hexadecimal digits")
    }
}
