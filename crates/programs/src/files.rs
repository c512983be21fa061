//! Finding a program's file, and telling whether a file has changed.

use std::env;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Returns the program that a shell would run for `name`.
pub fn find_program(name: &Path) -> Option<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return is_executable(name).then(|| name.to_owned());
    }
    let search_path = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    env::split_paths(&search_path).map(|folder| folder.join(name)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// Returns the hash of a file's content. It is empty for a missing file, so that the file's arrival is a change too.
pub fn content_hash(path: &Path) -> String {
    let Ok(file) = File::open(path) else { return String::new() };
    match blake3::Hasher::new().update_reader(file) {
        Ok(hasher) => hasher.finalize().to_string(),
        Err(_) => String::new(),
    }
}
