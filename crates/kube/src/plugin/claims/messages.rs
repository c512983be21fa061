//! The kubelet's messages for DRA drivers, with only the fields that are used.
//!
//! Each message's comment gives its name in Kubernetes's `.proto` files, which describe the fields.

use std::collections::HashMap;

use crate::plugin::messages::messages;

messages! {
    /// `PluginInfo`: what kind of plugin listens where.
    pub struct PluginInfo {
        #[prost(string, tag = 1)]
        pub kind: String,
        #[prost(string, tag = 2)]
        pub name: String,
        #[prost(string, tag = 3)]
        pub endpoint: String,
        #[prost(string, repeated, tag = 4)]
        pub versions: Vec<String>,
    }

    /// `RegistrationStatus`: whether the kubelet has accepted the plugin.
    pub struct RegistrationStatus {
        #[prost(bool, tag = 1)]
        pub is_registered: bool,
        #[prost(string, tag = 2)]
        pub error: String,
    }

    /// `NodePrepareResourcesRequest` and `NodeUnprepareResourcesRequest`.
    pub struct Claims {
        #[prost(message, repeated, tag = 1)]
        pub claims: Vec<ClaimName>,
    }

    /// `Claim`: which ResourceClaim is meant.
    pub struct ClaimName {
        #[prost(string, tag = 1)]
        pub namespace: String,
        #[prost(string, tag = 2)]
        pub uid: String,
        #[prost(string, tag = 3)]
        pub name: String,
    }

    /// `NodePrepareResourcesResponse`: an outcome for each claim's id.
    pub struct PreparedClaims {
        #[prost(map = "string, message", tag = 1)]
        pub claims: HashMap<String, Prepared>,
    }

    /// `NodePrepareResourceResponse`: a claim's devices, or why it has none.
    pub struct Prepared {
        #[prost(message, repeated, tag = 1)]
        pub devices: Vec<PreparedDevice>,
        #[prost(string, tag = 2)]
        pub error: String,
    }

    /// `Device`: one allocated device, and the CDI devices that stand for it.
    pub struct PreparedDevice {
        #[prost(string, repeated, tag = 1)]
        pub requests: Vec<String>,
        #[prost(string, tag = 2)]
        pub pool: String,
        #[prost(string, tag = 3)]
        pub name: String,
        #[prost(string, repeated, tag = 4)]
        pub cdi_devices: Vec<String>,
    }

    /// `NodeUnprepareResourcesResponse`: an outcome for each claim's id.
    pub struct ReleasedClaims {
        #[prost(map = "string, message", tag = 1)]
        pub claims: HashMap<String, Released>,
    }

    /// `NodeUnprepareResourceResponse`, which has no error here.
    pub struct Released {}
}
