//! A pool's records and tokens in etcd, and the key whose lease says which server is the head.
//!
//! Records and tokens are one value each, which is replaced only if it has not changed since it was read. Each carries
//! a tag made with the pool's *store key*, which only the pool's servers have. So whoever else can write to etcd can
//! stop the pool or turn it back, and cannot add a token or a member.

use aws_lc_rs::hmac;
use outboard_base::stored::StoreError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::member_file::Membership;
use super::records::{Records, RecordsError, Rows};
use crate::etcd::{Etcd, EtcdNodes, Revision};
use crate::tokens::{self, Entry};

/// The version of the values' format.
const FORMAT: u32 = 1;
const RECORDS: &str = "records";
const TOKENS: &str = "tokens";
/// How many digits of the store key's hash set one pool's keys apart from another's.
const POOL_ID_DIGITS: usize = 16;

/// A value in etcd, after its tag.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

/// One pool's keys in etcd.
#[derive(Clone)]
pub(crate) struct Store {
    /// The cluster.
    pub etcd: Etcd,
    /// The store key.
    pub secret: String,
}

impl Store {
    /// Returns the store of the pool with this store key.
    pub fn new(nodes: EtcdNodes, secret: String) -> Store {
        Store { etcd: Etcd::new(nodes), secret }
    }

    /// Returns the store of a member's pool, if the pool has one and the member was started with `--store`.
    pub fn of(membership: &Membership) -> Option<Store> {
        Some(Store::new(membership.store.clone()?, membership.roster.store_key.clone()?))
    }

    /// Returns the key in etcd that holds the fingerprint of the head.
    pub fn head_key(&self) -> String {
        self.key("head")
    }

    /// Returns the pool's records.
    pub fn records(&self) -> Result<(Records, Revision), RecordsError> {
        let (rows, revision) = self.read::<Rows>(RECORDS)?;
        Ok((Records::in_memory(&rows)?, revision))
    }

    /// Replaces the records, which must still be as they were at `known`.
    pub fn put_records(&self, records: &Records, known: Revision) -> Result<Revision, RecordsError> {
        self.write(RECORDS, records.rows()?, known)
    }

    /// Returns the pool's tokens.
    pub fn tokens(&self) -> Result<(Vec<Entry>, Revision), RecordsError> {
        self.read(TOKENS)
    }

    /// Replaces the tokens, which must still be as they were at `known`.
    pub fn put_tokens(&self, entries: &[Entry], known: Revision) -> Result<Revision, RecordsError> {
        self.write(TOKENS, entries, known)
    }

    fn key(&self, name: &str) -> String {
        format!("/outboard/{}/{name}", &tokens::hash(&self.secret)[..POOL_ID_DIGITS])
    }

    fn tag_key(&self, name: &str) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, format!("{name} {}", self.secret).as_bytes())
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<(T, Revision), RecordsError> {
        let key = self.key(name);
        let unusable = |what| RecordsError::Value { key: key.clone(), what };
        let item = self.etcd.get(&key)?.ok_or_else(|| unusable("is missing"))?;
        let (tag, json) = item.value.split_at(item.value.len().min(hmac::HMAC_SHA256.digest_algorithm().output_len()));
        hmac::verify(&self.tag_key(name), json, tag).map_err(|_| unusable("has been altered"))?;
        let value: Versioned<serde_json::Value> = serde_json::from_slice(json).map_err(|_| unusable("is damaged"))?;
        if value.format > FORMAT {
            return Err(StoreError::Newer { path: key.into(), found: value.format, known: FORMAT }.into());
        }
        Ok((serde_json::from_value(value.content).map_err(|_| unusable("is damaged"))?, item.revision))
    }

    fn write(&self, name: &str, content: impl Serialize, known: Revision) -> Result<Revision, RecordsError> {
        let json = serde_json::to_vec(&Versioned { format: FORMAT, content }).expect("all keys are strings");
        let value = [hmac::sign(&self.tag_key(name), &json).as_ref(), &json].concat();
        self.etcd.put(&self.key(name), &value, known, None)?.ok_or(RecordsError::Overtaken)
    }
}
