//! The plugin's settings.

use std::path::PathBuf;

use outboard_link::{Address, Fingerprint, Token};

use super::limits::Policy;

/// How the plugin on one node is set up.
pub struct Settings {
    /// The node's name.
    pub node: String,
    /// How many of the node's containers may have each GPU at once.
    pub shares_per_gpu: u32,
    /// Whose GPUs the node offers.
    pub offer: Offer,
    /// Whether the node offers its shares to claims too.
    pub takes_claims: bool,
    /// What pods may ask for.
    pub policy: Policy,
    /// The servers outside the cluster, each with an issuer's token.
    pub servers: Vec<Address>,
    /// How to find the servers inside the cluster, if there are any.
    pub discovery: Option<Discovery>,
    /// The plugin's own folder, which has the same path in its pod and on the node.
    pub folder: PathBuf,
    /// The kubelet's folder.
    pub kubelet_folder: PathBuf,
    /// The node's folder with the guests' socket of its own server.
    pub guests: Option<PathBuf>,
}

impl Settings {
    /// Returns the folder that containers mount the client from.
    pub(super) fn client_folder(&self) -> PathBuf {
        self.folder.join("client")
    }
}

/// Whose GPUs a node offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Offer {
    /// Its own server's if it has one, and else every server's.
    Nearest,
    /// Only its own server's.
    Local,
    /// Every server's.
    All,
}

/// How to find the servers that are pods of the plugin's namespace. A node has at most one.
pub struct Discovery {
    /// The labels of the servers' pods.
    pub selector: String,
    /// The port on which they listen.
    pub port: u16,
    /// The issuer's token that they all know.
    pub token: Token,
    /// The fingerprint of the certificate that they all have.
    pub fingerprint: Fingerprint,
}
