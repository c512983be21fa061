//! The kubelet's messages: `v1beta1` of device plugins and `v1` of pod resources, with only the fields that are used.
//!
//! Each message's comment gives its name in Kubernetes's `.proto` files, which describe the fields.

use std::collections::HashMap;

macro_rules! messages {
    ($($item:item)*) => {$(#[derive(Clone, PartialEq, prost::Message)] $item)*};
}
pub(super) use messages;

messages! {
    /// `RegisterRequest`: a plugin's announcement to the kubelet.
    pub struct Registration {
        #[prost(string, tag = 1)]
        pub version: String,
        /// The socket's file name.
        #[prost(string, tag = 2)]
        pub endpoint: String,
        #[prost(string, tag = 3)]
        pub resource: String,
        #[prost(message, tag = 4)]
        pub options: Option<Options>,
    }

    /// `DevicePluginOptions`: which optional calls a plugin wants.
    pub struct Options {
        #[prost(bool, tag = 1)]
        pub pre_start: bool,
        #[prost(bool, tag = 2)]
        pub preferences: bool,
    }

    /// `ListAndWatchResponse`: all shares that the node offers.
    pub struct Devices {
        #[prost(message, repeated, tag = 1)]
        pub devices: Vec<Device>,
    }

    /// `Device`: one share, and whether it is healthy.
    pub struct Device {
        #[prost(string, tag = 1)]
        pub id: String,
        #[prost(string, tag = 2)]
        pub health: String,
    }

    /// The shares of one container. Several of the kubelet's messages have this form.
    pub struct Ids {
        #[prost(string, repeated, tag = 1)]
        pub ids: Vec<String>,
    }

    /// `AllocateRequest` and `PreferredAllocationResponse`: the shares of each container.
    pub struct IdsOfContainers {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Ids>,
    }

    /// `PreferredAllocationRequest`: a choice for each container.
    pub struct Choices {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Choice>,
    }

    /// `ContainerPreferredAllocationRequest`: the shares to choose from, those that must be chosen, and how many.
    pub struct Choice {
        #[prost(string, repeated, tag = 1)]
        pub available: Vec<String>,
        #[prost(string, repeated, tag = 2)]
        pub required: Vec<String>,
        #[prost(int32, tag = 3)]
        pub count: i32,
    }

    /// `AllocateResponse`: what each container gets.
    pub struct Allocations {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Allocation>,
    }

    /// `ContainerAllocateResponse`: one container's variables and mounts.
    pub struct Allocation {
        #[prost(map = "string, string", tag = 1)]
        pub variables: HashMap<String, String>,
        #[prost(message, repeated, tag = 2)]
        pub mounts: Vec<Mount>,
    }

    /// `Mount`: one bind mount.
    pub struct Mount {
        #[prost(string, tag = 1)]
        pub container_path: String,
        #[prost(string, tag = 2)]
        pub host_path: String,
        #[prost(bool, tag = 3)]
        pub read_only: bool,
    }

    /// `ListPodResourcesResponse`: the node's pods.
    pub struct Pods {
        #[prost(message, repeated, tag = 1)]
        pub pods: Vec<PodResources>,
    }

    /// `PodResources`: one pod and its containers.
    pub struct PodResources {
        #[prost(string, tag = 1)]
        pub name: String,
        #[prost(string, tag = 2)]
        pub namespace: String,
        #[prost(message, repeated, tag = 3)]
        pub containers: Vec<ContainerResources>,
    }

    /// `ContainerResources`: the devices of one container.
    pub struct ContainerResources {
        #[prost(message, repeated, tag = 2)]
        pub devices: Vec<HeldDevices>,
    }

    /// `ContainerDevices`: a container's devices of one resource.
    pub struct HeldDevices {
        #[prost(string, tag = 1)]
        pub resource: String,
        #[prost(string, repeated, tag = 2)]
        pub ids: Vec<String>,
    }
}
