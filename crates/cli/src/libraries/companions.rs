//! The files that go with the libraries: a stand-in for nvidia-smi, the name of NCCL's plugin, and what Python needs.

use std::path::Path;
use std::{fs, io};

use outboard_base::files::{self, Durability};
use outboard_pool::nccl::PLUGIN_FILE;

use super::alias;

/// The folder, below that of the libraries, which is put on Python's search path. It holds the plugin for JAX,
/// and the module that loads the stand-in for CUPTI.
pub const PYTHON_FOLDER: &str = "python";
/// The folder, below that of the libraries, of the stand-in for nvidia-smi.
pub const PROGRAMS_FOLDER: &str = "bin";
/// The variable by which the stand-in finds this program, which need not be on the `PATH`.
pub const PROGRAM_VARIABLE: &str = "OUTBOARD_PROGRAM";
/// Where JAX looks for the plugin, below a folder of Python's search path.
pub const JAX_PLUGIN_PATH: &str = "jax_plugins/outboard.py";
/// The source of the plugin for JAX.
pub const JAX_PLUGIN: &str = include_str!("jax_plugin.py");
/// The source of the module that loads the libraries when Python starts, in an environment that `install` has set up.
pub const PYTHON_STARTUP: &str = include_str!("startup.py");

/// The names under which JAX opens CUPTI. They are in a folder of their own, where the loader does not look.
const CUPTI_NAMES: [&str; 2] = ["libcupti.so.12", "libcupti.so.13"];

/// Writes the files that go with the libraries in `folder`.
pub fn write(folder: &Path) -> io::Result<()> {
    let smi = format!("#!/bin/sh\nexec \"${{{PROGRAM_VARIABLE}:-outboard}}\" smi \"$@\"\n");
    write_if_changed(&folder.join(PROGRAMS_FOLDER).join("nvidia-smi"), smi.as_bytes(), 0o755)?;
    for name in CUPTI_NAMES {
        write_if_changed(&folder.join("aliases").join(name), &alias::shared_object(name, "libcuda.so.1"), 0o755)?;
    }
    write_if_changed(&folder.join(PLUGIN_FILE), &alias::shared_object(PLUGIN_FILE, "libcuda.so.1"), 0o755)?;
    let startup = include_bytes!("sitecustomize.py");
    write_if_changed(&folder.join(PYTHON_FOLDER).join("sitecustomize.py"), startup, 0o644)?;
    write_if_changed(&folder.join(PYTHON_FOLDER).join(JAX_PLUGIN_PATH), JAX_PLUGIN.as_bytes(), 0o644)
}

/// Replaces a file and makes its folder, unless the file holds `bytes` already.
pub fn write_if_changed(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    files::replace(path, bytes, mode, Durability::Unsynced)
}
