//! Finds the programs of NVIDIA's Multi-Process Service.

use std::path::{Path, PathBuf};

/// The programs of MPS, which come with NVIDIA's driver.
pub struct MpsPrograms {
    /// The control daemon. The same program sends commands to a daemon that is running.
    pub control: PathBuf,
    /// The MPS server, which the daemon looks for on its `PATH`.
    pub server: PathBuf,
}

/// The error that names a missing program of MPS.
#[derive(Debug, thiserror::Error)]
#[error(
    "the server's machine has no MPS, as {0} is not on PATH; install it from NVIDIA's driver, \
     or give the token --mps off"
)]
pub struct NoMps(&'static str);

impl MpsPrograms {
    /// Looks for the programs on `PATH`.
    pub fn find() -> Result<MpsPrograms, NoMps> {
        let find = |name| {
            let found = outboard_programs::find_program(Path::new(name));
            found.and_then(|path| path.canonicalize().ok()).ok_or(NoMps(name))
        };
        Ok(MpsPrograms { control: find("nvidia-cuda-mps-control")?, server: find("nvidia-cuda-mps-server")? })
    }
}
