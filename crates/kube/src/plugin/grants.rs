//! What each container was given, kept on the node so that it outlasts the plugin.
//!
//! The kubelet asks for a container's mounts before it says which pod that is. So a grant begins as an empty folder,
//! and gets its holder and its tokens just before the container starts. A folder never passes to another pod, so a
//! container that lingers cannot read the next one's token.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use outboard_base::files;
use outboard_base::stored::{self, Stored};
use outboard_base::units::{Size, hex, wall_clock};
use outboard_link::Fingerprint;
use outboard_protocol::control::pods::PodToken;
use serde::{Deserialize, Serialize};

use super::api::Uid;
use super::limits::{Limits, is_default};
use super::shares::{GpuId, ServerKey, ShareId};

const RECORD_FILE: &str = "grant.json";

/// A grant's id, which is also the name of its folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct GrantId(String);

impl GrantId {
    fn new() -> Result<GrantId> {
        Ok(GrantId(hex(&outboard_base::random::<8>()?)))
    }
}

impl fmt::Display for GrantId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// What one container was given.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Grant {
    /// The container's shares, sorted.
    pub shares: Vec<ShareId>,
    /// When the kubelet last asked for this grant's mounts, in seconds since 1970.
    pub created: u64,
    /// The container's pod, or `None` until the container is about to start.
    pub holder: Option<Holder>,
}

impl Stored for Grant {
    const FORMAT: u32 = 1;
}

/// What holds a grant.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HolderKind {
    /// A pod, for one of its containers.
    #[default]
    Pod,
    /// A ResourceClaim, for all the containers that name it.
    Claim,
}

/// The pod or the claim that holds a grant, and what it may use. This has tokens, so it is not `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    /// Whether the holder is a pod or a claim.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: HolderKind,
    /// The holder's namespace.
    pub namespace: String,
    /// The holder's name.
    pub name: String,
    /// The holder's id.
    pub uid: Uid,
    /// The holder's memory limit, weight and class.
    #[serde(rename = "terms")]
    pub limits: Limits,
    /// The container's GPUs.
    pub gpus: Vec<GpuId>,
    /// The container's token for each server. They differ, so that no server can use its own at another.
    pub tokens: BTreeMap<ServerKey, String>,
}

impl Holder {
    /// Whether the holder is a pod with this name in this namespace. A later pod may have the same.
    pub fn is_named(&self, namespace: &str, name: &str) -> bool {
        self.kind == HolderKind::Pod && self.namespace == namespace && self.name == name
    }

    /// Returns what `server` must know of this holder, or `None` if the holder has no GPU there.
    fn token_for(&self, server: &ServerKey) -> Option<PodToken> {
        let token = self.tokens.get(server)?;
        Some(PodToken {
            sha256: Fingerprint::of(token.as_bytes()).to_string(),
            namespace: self.namespace.clone(),
            name: match self.kind {
                HolderKind::Pod => self.name.clone(),
                HolderKind::Claim => format!("claim.{}", self.name),
            },
            gpus: self.gpus.iter().filter(|gpu| gpu.server == *server).map(|gpu| gpu.index).collect(),
            memory: self.limits.memory.map(Size::exact),
            weight: self.limits.weight,
            class: self.limits.class,
        })
    }
}

/// All grants of this node.
pub struct Grants {
    folder: PathBuf,
    all: BTreeMap<GrantId, Grant>,
}

impl Grants {
    /// Reads the grants in `folder`. A record that cannot be read is left as it is, and its pod loses its GPUs.
    pub fn open(folder: &Path) -> Result<Grants> {
        let cannot_use = || format!("cannot use {}; give another --dir", folder.display());
        files::create_private_dir(folder).with_context(cannot_use)?;
        let mut all = BTreeMap::new();
        for entry in fs::read_dir(folder).with_context(cannot_use)?.flatten() {
            match stored::load(&entry.path().join(RECORD_FILE)) {
                Ok(grant) => {
                    all.insert(GrantId(entry.file_name().to_string_lossy().into()), grant);
                }
                Err(error) => log::error!("{error}"),
            }
        }
        Ok(Grants { folder: folder.into(), all })
    }

    /// Returns every grant.
    pub fn all(&self) -> &BTreeMap<GrantId, Grant> {
        &self.all
    }

    /// Returns the holder of each grant that has one.
    pub fn holders(&self) -> impl Iterator<Item = (&GrantId, &Holder)> {
        self.all.iter().filter_map(|(id, grant)| Some((id, grant.holder.as_ref()?)))
    }

    /// Returns the folder that a grant's container mounts.
    pub fn pool_folder(&self, id: &GrantId) -> PathBuf {
        self.folder.join(&id.0).join("pool")
    }

    /// Returns a grant of these shares that has no holder. An old one will do, as no container has started with it.
    pub fn prepare(&mut self, shares: Vec<ShareId>) -> Result<GrantId> {
        let id = match self.all.iter().find(|(_, grant)| grant.shares == shares && grant.holder.is_none()) {
            Some((id, _)) => id.clone(),
            None => GrantId::new()?,
        };
        self.create(id, shares, None)
    }

    /// Makes a grant that has a holder from the start.
    pub fn add(&mut self, shares: Vec<ShareId>, holder: Holder) -> Result<GrantId> {
        self.create(GrantId::new()?, shares, Some(holder))
    }

    fn create(&mut self, id: GrantId, shares: Vec<ShareId>, holder: Option<Holder>) -> Result<GrantId> {
        let cannot_write = || format!("cannot write in {}", self.folder.display());
        fs::create_dir_all(self.pool_folder(&id)).with_context(cannot_write)?;
        self.save(&id, Grant { shares, created: wall_clock().as_secs(), holder })?;
        Ok(id)
    }

    /// Replaces a grant's record.
    pub fn save(&mut self, id: &GrantId, grant: Grant) -> Result<()> {
        stored::save(&self.folder.join(&id.0).join(RECORD_FILE), &grant)?;
        self.all.insert(id.clone(), grant);
        Ok(())
    }

    /// Deletes a grant. The servers drop its tokens at their next check.
    pub fn remove(&mut self, id: &GrantId) {
        self.all.remove(id);
        let folder = self.folder.join(&id.0);
        if let Err(error) = fs::remove_dir_all(&folder) {
            log::warn!("cannot remove {}: {error}", folder.display());
        }
    }

    /// Returns all that `server` must know of this node's pods.
    pub fn tokens_for(&self, server: &ServerKey) -> Vec<PodToken> {
        self.holders().filter_map(|(_, holder)| holder.token_for(server)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_stored_form() {
        let record = serde_json::json!({
            "shares": ["node_1_3"],
            "created": 7,
            "holder": {
                "namespace": "team",
                "name": "train",
                "uid": "1234",
                "terms": { "memory": null, "weight": 2 },
                "gpus": [{ "server": "node", "index": 1 }],
                "tokens": { "node": "secret" },
            },
        });
        let grant: Grant = serde_json::from_str(&record.to_string()).unwrap();
        assert_eq!(serde_json::to_value(&grant).unwrap(), record);
        let token = grant.holder.unwrap().token_for(&ServerKey::new("node")).unwrap();
        assert_eq!((token.gpus.len(), token.weight), (1, 2));
    }
}
