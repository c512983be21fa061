//! The Container Device Interface's file, by which Docker and Podman learn what `--device outboard.dev/gpu=NAME` means.

use outboard_link::Address;
use outboard_pool::job;
use outboard_pool::servers::DEVICE_VARIABLE_PREFIX;
use serde_json::{Value, json};

use crate::edits::Edits;

pub const KIND: &str = "outboard.dev/gpu";
/// The first that lets a device's name start with a digit. An engine ignores a file of a version that it does not know.
const VERSION: &str = "0.5.0";

/// `gpus` has each GPU's server, as containers know it, and its index there. The file holds no token.
pub fn file(edits: &Edits, gpus: &[(Address, u32)]) -> Value {
    let device = |name: &str, variable: String| json!({ "name": name, "containerEdits": { "env": [variable] } });
    let mut devices = Vec::from(
        [("any", "1"), ("all", "all")].map(|(name, count)| device(name, format!("{}={count}", job::COUNT_VARIABLE))),
    );
    devices.extend(gpus.iter().enumerate().map(|(number, (server, gpu))| {
        device(&number.to_string(), format!("{DEVICE_VARIABLE_PREFIX}{number}={server}#{gpu}"))
    }));
    let variables: Vec<_> = edits.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mounts = edits.mounts.iter().map(|(host, container)| {
        json!({ "hostPath": host.to_string_lossy(), "containerPath": container, "options": ["bind", "ro", "nosuid", "nodev"] })
    });
    json!({
        "cdiVersion": VERSION,
        "kind": KIND,
        "devices": devices,
        "containerEdits": { "env": variables, "mounts": mounts.collect::<Vec<_>>() },
    })
}
