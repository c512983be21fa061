//! What it takes, beyond the loader's search path, for programs to find the libraries without root.

pub mod alias;

use std::ffi::OsString;
use std::path::Path;
use std::{env, fs, io};

use outboard_base::files;
use outboard_base::files::Durability;

use crate::libraries::is_ours;

/// Below the libraries' folder: a root for Python's search that holds only the plugin for JAX.
const PYTHON_FOLDER: &str = "python";
/// Below the libraries' folder: the stand-in for nvidia-smi.
const PROGRAMS_FOLDER: &str = "bin";
/// Where the stand-in finds this program, which need not be on the `PATH`.
const PROGRAM_VARIABLE: &str = "OUTBOARD_PROGRAM";
pub const JAX_PLUGIN_PATH: &str = "jax_plugins/outboard.py";
pub const JAX_PLUGIN: &str = include_str!("jax_plugin.py");

/// Writes what goes with the libraries in `folder`.
pub fn write_companions(folder: &Path) -> io::Result<()> {
    let smi = format!("#!/bin/sh\nexec \"${{{PROGRAM_VARIABLE}:-outboard}}\" smi \"$@\"\n");
    write_if_changed(&folder.join(PROGRAMS_FOLDER).join("nvidia-smi"), smi.as_bytes(), 0o755)?;
    write_if_changed(&folder.join(PYTHON_FOLDER).join(JAX_PLUGIN_PATH), JAX_PLUGIN.as_bytes(), 0o644)
}

pub fn write_if_changed(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    files::replace(path, bytes, mode, Durability::Unsynced)
}

/// The variables that make a program find the libraries in `folder`. What they held before stays in them.
pub fn environment(folder: &Path) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![
        search_path("LD_LIBRARY_PATH", folder),
        // For `-lcuda` and `-lnvidia-ml`.
        search_path("LIBRARY_PATH", folder),
        // Triton would otherwise take a real driver from the loader's cache.
        ("TRITON_LIBCUDA_PATH", folder.into()),
        search_path("PYTHONPATH", &folder.join(PYTHON_FOLDER)),
    ];
    // At the end, so that NVIDIA's own nvidia-smi is taken wherever there is one.
    let (mut path, programs) = (env::var_os("PATH").unwrap_or("/bin:/usr/bin".into()), folder.join(PROGRAMS_FOLDER));
    if !env::split_paths(&path).any(|other| other.join("nvidia-smi").exists()) {
        path.extend([":".as_ref(), programs.as_os_str()]);
        variables.push(("PATH", path));
    }
    variables.extend(env::current_exe().map(|program| (PROGRAM_VARIABLE, program.into())));
    variables
}

/// The variable with `first` in front, less what an outer `run` put there.
fn search_path(name: &'static str, first: &Path) -> (&'static str, OsString) {
    let ours = |path: &Path| is_ours(path) || path.ends_with(PYTHON_FOLDER) && path.parent().is_some_and(is_ours);
    let before = env::var_os(name).filter(|value| !value.is_empty());
    let mut value = OsString::from(first);
    for other in before.iter().flat_map(env::split_paths).filter(|other| !ours(other)) {
        value.extend([":".as_ref(), other.as_os_str()]);
    }
    (name, value)
}
