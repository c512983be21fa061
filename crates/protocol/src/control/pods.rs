//! The tokens of Kubernetes pods. A node's device plugin makes them, and tells each server their hashes and limits.

use super::class::Class;
use super::request::{Done, Request};

/// The start of the tenant's name for every pod. No other tenant's name has a colon.
const POD_PREFIX: &str = "pod:";

requests! {
    "pod_tokens" SetPodTokens -> Done;
}

messages! {
    /// Replaces all the tokens of one node's pods, and so revokes those that are left out.
    ///
    /// The tokens expire unless the request is repeated within a week. Only an issuer or an operator may send it.
    pub struct SetPodTokens {
        /// The node's name.
        pub node: String,
        /// The token of each pod on the node.
        pub pods: Vec<PodToken>,
    }

    /// One pod's token, and what it allows.
    pub struct PodToken {
        /// The pod's namespace.
        pub namespace: String,
        /// The pod's name.
        pub name: String,
        /// The token's hash, in hexadecimal.
        pub sha256: String,
        /// The numbers of the only GPUs that the pod sees.
        pub gpus: Vec<u32>,
        /// The pod's limit on device memory, as `token create --memory` takes it.
        pub memory: Option<String>,
        /// The pod's share of a GPU's time, relative to other tenants.
        pub weight: u32,
        /// The class of the pod's programs.
        pub class: Class,
    }
}

/// Returns the name under which a pod is a tenant.
pub fn tenant_of_pod(namespace: &str, name: &str) -> String {
    format!("{POD_PREFIX}{namespace}/{name}")
}

/// Returns the namespace and the name of the pod that a tenant is, if the tenant is a pod.
pub fn pod_of_tenant(tenant: &str) -> Option<(&str, &str)> {
    tenant.strip_prefix(POD_PREFIX)?.split_once('/')
}
