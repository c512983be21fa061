//! The tokens of Kubernetes pods. A node's device plugin makes them, and tells each server their hashes and terms.

use serde::{Deserialize, Serialize};

use super::Done;

/// No other tenant's name has a colon.
const POD_PREFIX: &str = "pod:";

requests! {
    "pod_tokens" SetPodTokens -> Done;
}

messages! {
    /// Replaces all the tokens of one node's pods, so those that are left out are revoked. They expire unless this
    /// is repeated within a week. Only an issuer or an operator may ask.
    pub struct SetPodTokens {
        pub node: String,
        pub pods: Vec<PodToken>,
    }

    pub struct PodToken {
        pub namespace: String,
        pub name: String,
        /// Of the token, in hexadecimal.
        pub sha256: String,
        /// The only GPUs that the pod sees.
        pub gpus: Vec<u32>,
        /// As `token create --memory` takes it.
        pub memory: Option<String>,
        pub weight: u32,
    }
}

pub fn tenant_of_pod(namespace: &str, name: &str) -> String {
    format!("{POD_PREFIX}{namespace}/{name}")
}

/// The namespace and the name, if the tenant is a pod.
pub fn pod_of_tenant(tenant: &str) -> Option<(&str, &str)> {
    tenant.strip_prefix(POD_PREFIX)?.split_once('/')
}
