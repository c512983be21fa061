//! The Container Device Interface's file, by which Docker and Podman learn what `--device outboard.dev/gpu=NAME` means.

use std::path::{Path, PathBuf};

use outboard_link::Address;
use outboard_pool::job;
use outboard_pool::servers::DEVICE_VARIABLE_PREFIX;
use serde_json::{Value, json};

use crate::edits::Edits;

/// The kind of device in a CDI file, and the resource that a pod asks for.
pub const KIND: &str = "outboard.dev/gpu";
/// The first version of CDI that lets a device's name start with a digit. It is no higher, since an engine ignores a
/// file of a version that it does not know.
const VERSION: &str = "0.5.0";

/// A GPU that a container can ask for by its number.
pub struct NumberedGpu {
    /// The GPU's server, as containers know it.
    pub server: Address,
    /// The GPU's number on that server.
    pub index: u32,
    /// Where [`crate::mounted::write_gpu`] put the GPU's token.
    pub folder: PathBuf,
}

/// Returns the file's content, which holds no token.
///
/// Every device gets the edits `common`. Only `any` and `all` mount the folder `pool`, which has tokens for all GPUs.
pub fn file(common: &Edits, pool: &Path, gpus: &[NumberedGpu]) -> Value {
    let mut devices = Vec::new();
    for (name, count) in [("any", "1"), ("all", "all")] {
        let mut edits = Edits::default();
        edits.set(job::COUNT_VARIABLE, count);
        edits.mount_pool(pool);
        devices.push(json!({ "name": name, "containerEdits": container_edits(&edits) }));
    }
    for (number, NumberedGpu { server, index, folder }) in gpus.iter().enumerate() {
        let mut edits = Edits::default();
        edits.set(&format!("{DEVICE_VARIABLE_PREFIX}{number}"), format!("{server}#{index}"));
        edits.mount_gpu(folder, number);
        devices.push(json!({ "name": number.to_string(), "containerEdits": container_edits(&edits) }));
    }
    json!({ "cdiVersion": VERSION, "kind": KIND, "devices": devices, "containerEdits": container_edits(common) })
}

/// Returns the content of a file that has only the device `KIND=NAME`.
pub(crate) fn file_of_one_device(kind: &str, name: &str, edits: &Edits) -> Value {
    json!({ "cdiVersion": VERSION, "kind": kind, "devices": [{ "name": name, "containerEdits": container_edits(edits) }] })
}

fn container_edits(edits: &Edits) -> Value {
    let variables: Vec<_> = edits.variables.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let mounts = edits.mounts.iter().map(|mount| {
        json!({
            "hostPath": mount.host_path.to_string_lossy(),
            "containerPath": mount.container_path,
            "options": ["bind", "ro", "nosuid", "nodev"],
        })
    });
    json!({ "env": variables, "mounts": mounts.collect::<Vec<_>>() })
}
