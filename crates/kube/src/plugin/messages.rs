//! The kubelet's messages: `v1beta1` of device plugins and `v1` of pod resources, with only the fields that are used.

use std::collections::HashMap;

macro_rules! messages {
    ($($item:item)*) => {$(#[derive(Clone, PartialEq, prost::Message)] $item)*};
}

messages! {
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

    pub struct Options {
        #[prost(bool, tag = 1)]
        pub pre_start: bool,
        #[prost(bool, tag = 2)]
        pub preferences: bool,
    }

    pub struct Devices {
        #[prost(message, repeated, tag = 1)]
        pub devices: Vec<Device>,
    }

    pub struct Device {
        #[prost(string, tag = 1)]
        pub id: String,
        #[prost(string, tag = 2)]
        pub health: String,
    }

    pub struct Ids {
        #[prost(string, repeated, tag = 1)]
        pub ids: Vec<String>,
    }

    pub struct IdsOfContainers {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Ids>,
    }

    pub struct Choices {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Choice>,
    }

    pub struct Choice {
        #[prost(string, repeated, tag = 1)]
        pub available: Vec<String>,
        #[prost(string, repeated, tag = 2)]
        pub required: Vec<String>,
        #[prost(int32, tag = 3)]
        pub count: i32,
    }

    pub struct Allocations {
        #[prost(message, repeated, tag = 1)]
        pub containers: Vec<Allocation>,
    }

    pub struct Allocation {
        #[prost(map = "string, string", tag = 1)]
        pub variables: HashMap<String, String>,
        #[prost(message, repeated, tag = 2)]
        pub mounts: Vec<Mount>,
    }

    pub struct Mount {
        #[prost(string, tag = 1)]
        pub container_path: String,
        #[prost(string, tag = 2)]
        pub host_path: String,
        #[prost(bool, tag = 3)]
        pub read_only: bool,
    }

    pub struct Pods {
        #[prost(message, repeated, tag = 1)]
        pub pods: Vec<PodResources>,
    }

    pub struct PodResources {
        #[prost(string, tag = 1)]
        pub name: String,
        #[prost(string, tag = 2)]
        pub namespace: String,
        #[prost(message, repeated, tag = 3)]
        pub containers: Vec<ContainerResources>,
    }

    pub struct ContainerResources {
        #[prost(message, repeated, tag = 2)]
        pub devices: Vec<HeldDevices>,
    }

    pub struct HeldDevices {
        #[prost(string, tag = 1)]
        pub resource: String,
        #[prost(string, repeated, tag = 2)]
        pub ids: Vec<String>,
    }
}
