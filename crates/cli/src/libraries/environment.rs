//! The environment variables with which a program finds Outboard's libraries, or does not.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use super::companions::{PROGRAM_VARIABLE, PROGRAMS_FOLDER, PYTHON_FOLDER};
use super::marker::is_ours;

/// Returns the variables that make a program find the libraries in `folder`. What they held before stays in them.
pub fn environment(folder: &Path) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![
        search_path("LD_LIBRARY_PATH", folder),
        // The linker searches this for `-lcuda` and `-lnvidia-ml`.
        search_path("LIBRARY_PATH", folder),
        // Triton would otherwise take a real driver from the loader's cache.
        ("TRITON_LIBCUDA_PATH", folder.into()),
        search_path("PYTHONPATH", &folder.join(PYTHON_FOLDER)),
    ];
    // The stand-in comes last, so that NVIDIA's own nvidia-smi is taken wherever there is one.
    let mut path = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    if !env::split_paths(&path).any(|other| other.join("nvidia-smi").exists()) {
        path.push(":");
        path.push(folder.join(PROGRAMS_FOLDER));
        variables.push(("PATH", path));
    }
    if let Ok(program) = env::current_exe() {
        variables.push((PROGRAM_VARIABLE, program.into()));
    }
    variables
}

/// Returns the variable `name` with `first` in front, and without what an outer `run` put there.
fn search_path(name: &'static str, first: &Path) -> (&'static str, OsString) {
    let is_from_outer_run =
        |path: &Path| is_ours(path) || (path.ends_with(PYTHON_FOLDER) && path.parent().is_some_and(is_ours));
    let before = env::var_os(name).filter(|value| !value.is_empty());
    let mut value = OsString::from(first);
    for other in before.iter().flat_map(env::split_paths).filter(|other| !is_from_outer_run(other)) {
        value.push(":");
        value.push(other);
    }
    (name, value)
}

/// Returns `LD_LIBRARY_PATH` without the folders of Outboard's libraries, unless that leaves nothing.
pub fn search_path_without_ours() -> Option<OsString> {
    let path = env::var_os("LD_LIBRARY_PATH")?;
    let others = env::split_paths(&path).filter(|folder| !is_ours(folder));
    env::join_paths(others).ok().filter(|joined| !joined.is_empty())
}
