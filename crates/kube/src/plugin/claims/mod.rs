//! The driver for Dynamic Resource Allocation (DRA), by which a pod gets GPUs through a ResourceClaim.
//!
//! The node publishes its shares as devices, and Kubernetes's scheduler picks among them. A claim then gets one grant,
//! as a container does from the device plugin, and a CDI file that mounts it.
//!
//! | Module | Owns |
//! |---|---|
//! | `service` | the kubelet's calls |
//! | `preparing` | what is done for each claim |
//! | `slices` | the ResourceSlices that list the node's devices |
//! | `registration` | the socket by which the kubelet finds the driver |

mod messages;
mod preparing;
mod registration;
mod service;
mod slices;

pub use preparing::release_if_gone;
pub use service::start;
pub use slices::Publisher;

/// The driver's name, in ResourceSlices and in claims.
const DRIVER: &str = "outboard.dev";
/// The start of the path of the API's resources.
const RESOURCES: &str = "/apis/resource.k8s.io/v1";
