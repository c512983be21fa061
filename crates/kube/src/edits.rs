//! What a container engine adds to a container so that an unmodified image uses the pool.
//!
//! An engine replaces a variable and never adds to it, so nothing here depends on `LD_LIBRARY_PATH`, `PATH` or another
//! variable that an image may set. Engines keep these edits and use them again, so the paths on the host and in the
//! container must stay as they are.

use std::path::{Path, PathBuf};

use outboard_base::folders::MOUNTED_POOL;
use outboard_pool::container::MOUNTED_GPUS;
use outboard_pool::nccl::PLUGIN_FILE;
use outboard_pool::servers;

/// Where a container has the client's folder. `front.c` has this path too.
pub(crate) const MOUNTED_CLIENT: &str = "/.outboard/client";
/// Where a container has the `guests` folder of its host's server, which holds the socket for containers.
pub(crate) const MOUNTED_GUESTS: &str = "/.outboard/guests";
/// Where a container has this program.
pub(crate) const MOUNTED_PROGRAM: &str = "/usr/bin/outboard";

/// The variables and mounts to add to a container.
#[derive(Default)]
pub struct Edits {
    /// The variables, each with its value.
    pub variables: Vec<(String, String)>,
    /// The mounts.
    pub mounts: Vec<Mount>,
}

/// A read-only bind mount.
pub struct Mount {
    /// The file or folder on the host.
    pub host_path: PathBuf,
    /// Where the container sees it.
    pub container_path: String,
}

impl Edits {
    /// Makes the edits that every container needs, which are all but its tokens.
    ///
    /// `client` is the folder that [`crate::mounted::write_client`] wrote. `guests` is a server's folder of that name.
    pub fn new(client: &Path, guests: Option<&Path>) -> Edits {
        let mut edits = Edits::default();
        edits.mount(client, MOUNTED_CLIENT);
        if let Some(guests) = guests {
            edits.mount(guests, MOUNTED_GUESTS);
        }
        // The loaders of Debian, of Red Hat, and of Arch and musl look in these folders with no cache and no setting.
        for folder in [&format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64", "/usr/lib"] {
            for (file, library) in [("front.so", "libcuda.so"), ("lib/libnvidia-ml.so.1", "libnvidia-ml.so")] {
                edits.mount(&client.join(file), &format!("{folder}/{library}"));
                edits.mount(&client.join(file), &format!("{folder}/{library}.1"));
            }
            edits.mount(&client.join("lib/libcuda.so.1"), &format!("{folder}/{PLUGIN_FILE}"));
        }
        edits.mount(&client.join("outboard"), MOUNTED_PROGRAM);
        edits.mount(&client.join("nvidia-smi"), "/usr/bin/nvidia-smi");
        // JAX skips CUDA unless this node exists. Nothing opens it.
        edits.mount(&client.join("empty"), "/dev/nvidiactl");

        edits.set("OUTBOARD_CONFIG_DIR", MOUNTED_POOL);
        // An image's own list of servers would come before the pool's file.
        edits.set(servers::VARIABLE, "");
        edits.set("TRITON_LIBCUDA_PATH", format!("{MOUNTED_CLIENT}/lib"));
        // CUDA images say "all", for which NVIDIA's runtime would add the host's real GPUs.
        edits.set("NVIDIA_VISIBLE_DEVICES", "void");
        edits
    }

    /// Gives the container the pool that [`crate::mounted::write_pool`] wrote to `folder`.
    pub fn mount_pool(&mut self, folder: &Path) {
        self.mount(folder, MOUNTED_POOL);
    }

    /// Gives the container the GPU that [`crate::mounted::write_gpu`] wrote to `folder`. `number` tells this GPU from
    /// the container's others.
    pub fn mount_gpu(&mut self, folder: &Path, number: usize) {
        self.mount(folder, &format!("{MOUNTED_GPUS}/{number}"));
    }

    /// Sets a variable in the container.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.push((name.into(), value.to_string()));
    }

    fn mount(&mut self, host_path: &Path, container_path: &str) {
        self.mounts.push(Mount { host_path: host_path.into(), container_path: container_path.into() });
    }
}
