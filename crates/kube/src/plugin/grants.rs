//! What each container was given, kept on the node so that it outlasts the plugin.
//!
//! The kubelet asks for a container's mounts before it says which pod that is. So a grant begins as an empty folder,
//! and gets its holder and its tokens just before the container starts. A folder never passes to another pod, so a
//! container that lingers cannot read the next one's token.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outboard_base::files;
use outboard_base::stored::{self, Stored};
use outboard_base::units::{Size, hex, wall_clock};
use outboard_link::Fingerprint;
use outboard_protocol::control::pods::PodToken;
use serde::{Deserialize, Serialize};

use super::shares::GpuId;
use super::terms::Terms;

const RECORD: &str = "grant.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Grant {
    /// Sorted.
    pub shares: Vec<String>,
    /// Seconds since 1970.
    pub created: u64,
    pub holder: Option<Holder>,
}

impl Stored for Grant {
    const FORMAT: u32 = 1;
}

/// It has tokens, so it is not `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub terms: Terms,
    pub gpus: Vec<GpuId>,
    /// By server. Each has its own, so that none can use it at another.
    pub tokens: BTreeMap<String, String>,
}

pub struct Grants {
    folder: PathBuf,
    /// By the names of their folders.
    all: BTreeMap<String, Grant>,
}

impl Grants {
    /// A record that cannot be read is left as it is, and its pod loses its GPUs.
    pub fn open(folder: &Path) -> Result<Grants> {
        let entries = files::create_private_dir(folder).and_then(|()| fs::read_dir(folder));
        let mut all = BTreeMap::new();
        for entry in entries.with_context(|| format!("cannot use {}; give another --dir", folder.display()))?.flatten()
        {
            match stored::load(&entry.path().join(RECORD)) {
                Ok(grant) => drop(all.insert(entry.file_name().to_string_lossy().into(), grant)),
                Err(error) => log::error!("{error}"),
            }
        }
        Ok(Grants { folder: folder.into(), all })
    }

    pub fn all(&self) -> &BTreeMap<String, Grant> {
        &self.all
    }

    pub fn holders(&self) -> impl Iterator<Item = (&String, &Holder)> {
        self.all.iter().filter_map(|(id, grant)| Some((id, grant.holder.as_ref()?)))
    }

    /// The folder that the container has mounted.
    pub fn pool(&self, id: &str) -> PathBuf {
        self.folder.join(id).join("pool")
    }

    /// The id of a grant of these shares that has no holder. No container has started with it, so an old one will do.
    pub fn prepare(&mut self, shares: Vec<String>) -> Result<String> {
        let unused = self.all.iter().find(|(_, grant)| grant.shares == shares && grant.holder.is_none());
        let id = unused.map_or(hex(&outboard_base::random::<8>()?), |(id, _)| id.clone());
        fs::create_dir_all(self.pool(&id)).with_context(|| format!("cannot write in {}", self.folder.display()))?;
        self.save(&id, Grant { shares, created: wall_clock().as_secs(), holder: None })?;
        Ok(id)
    }

    pub fn save(&mut self, id: &str, grant: Grant) -> Result<()> {
        stored::save(&self.folder.join(id).join(RECORD), &grant)?;
        self.all.insert(id.into(), grant);
        Ok(())
    }

    pub fn remove(&mut self, id: &str) {
        self.all.remove(id);
        if let Err(error) = fs::remove_dir_all(self.folder.join(id)) {
            log::warn!("cannot remove {}: {error}", self.folder.join(id).display());
        }
    }

    /// All that `server` should know of this node's pods.
    pub fn tokens_at(&self, server: &str) -> Vec<PodToken> {
        let token = |(_, holder): (_, &Holder)| {
            Some(PodToken {
                sha256: Fingerprint::of(holder.tokens.get(server)?.as_bytes()).to_string(),
                namespace: holder.namespace.clone(),
                name: holder.name.clone(),
                gpus: holder.gpus.iter().filter(|gpu| gpu.server == server).map(|gpu| gpu.index).collect(),
                memory: holder.terms.memory.map(Size::exact),
                weight: holder.terms.weight,
            })
        };
        self.holders().filter_map(token).collect()
    }
}
