//! Everything that Outboard does with containers and clusters. Imports go down this list.
//!
//! | Module | Owns |
//! |---|---|
//! | [`plugin`] | the Kubernetes device plugin and DRA driver, which give pods GPUs |
//! | [`sweep`] | running the tasks of `outboard map` as the pods of a Job |
//! | [`hostfile`] | finding the containers that an MPI job can run in |
//! | [`cdi`] | the CDI file, by which Docker and Podman give containers GPUs |
//! | [`mounted`] | the host's folders that a container with GPUs mounts: the client, and a pool of its own |
//! | [`edits`] | the mounts and variables of such a container, which needs no NVIDIA device, driver or toolkit |
//! | `kubectl`, `json` | running the user's kubectl, and reading what it and docker print |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod cdi;
pub mod edits;
pub mod hostfile;
mod json;
mod kubectl;
pub mod mounted;
pub mod plugin;
pub mod sweep;
