//! The user's flags for nvcc: which are refused, and which files they bring into a build.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Result, bail};
use outboard_programs::find_program;

/// Refuses the flags that Outboard sets itself.
pub fn check(flags: &[OsString]) -> Result<()> {
    for flag in flags.iter().map(|flag| flag.to_string_lossy()) {
        match flag.split('=').next().unwrap_or_default() {
            "-arch" | "--gpu-architecture" | "-code" | "--gpu-code" | "-gencode" | "--generate-code" => {
                bail!("{flag} would clash with the pool's architectures; to choose others, give --arch before the --")
            }
            "-o" | "--output-file" => bail!("give -o before the --"),
            _ => {}
        }
    }
    Ok(())
}

/// Returns the existing files that are a flag, or one of a flag's values.
pub fn named_files(flags: &[OsString]) -> Vec<PathBuf> {
    let parts = flags.iter().flat_map(|flag| flag.as_bytes().split(|byte| b"=,".contains(byte)));
    parts.map(|part| PathBuf::from(OsStr::from_bytes(part))).filter(|path| path.is_file()).collect()
}

/// Returns every path at which the linker may find a static library that the flags name, whether or not it exists.
pub fn static_libraries(flags: &[OsString]) -> Vec<PathBuf> {
    let mut folders: Vec<PathBuf> = values_of(flags, "-L", "--library-path").into_iter().map(Into::into).collect();
    if let Some(search_path) = env::var_os("LIBRARY_PATH") {
        folders.extend(env::split_paths(&search_path));
    }
    let mut paths = Vec::new();
    for name in values_of(flags, "-l", "--library") {
        paths.extend(folders.iter().map(|folder| folder.join(format!("lib{name}.a"))));
    }
    paths
}

/// Returns the programs among which nvcc finds its host compiler: the one that is named, or else GCC.
pub fn host_compilers(flags: &[OsString]) -> Vec<PathBuf> {
    let in_flags = values_of(flags, "-ccbin", "--compiler-bindir").pop().map(OsString::from);
    // The name may be that of a compiler or of its folder. If it is empty, GCC is looked for on `PATH`.
    let named = PathBuf::from(in_flags.or(env::var_os("NVCC_CCBIN")).unwrap_or_default());
    [named.join("gcc"), named.join("g++"), named].iter().filter_map(|name| find_program(name)).collect()
}

/// Returns the values of one option, which may be written like `-la`, `-l a,b` or `--library=a`.
fn values_of(flags: &[OsString], short: &str, long: &str) -> Vec<String> {
    let mut words = flags.iter().map(|flag| flag.to_string_lossy().into_owned());
    let mut values = Vec::new();
    while let Some(word) = words.next() {
        let list = if word == short || word == long {
            words.next()
        } else {
            word.strip_prefix(&format!("{long}=")).or(word.strip_prefix(short)).map(String::from)
        };
        if let Some(list) = list {
            values.extend(list.trim_start_matches('=').split(',').map(String::from));
        }
    }
    values
}
