//! Where Outboard keeps its files: where its own variable says, else where the XDG convention does.

use std::path::{Path, PathBuf};

/// The name of a server's Unix socket, in its state folder.
pub const SOCKET_NAME: &str = "outboard.sock";
/// The folder in which a container finds the pool that the device plugin or a CDI file gave it.
pub const MOUNTED_POOL: &str = "/.outboard/pool";

/// The error for a user who has no home folder and has named no other. It holds the variable that would name one.
#[derive(Debug, thiserror::Error)]
#[error("this user has no home folder; set HOME or {0}")]
pub struct NoHome(&'static str);

/// Returns the folder that holds the saved pool.
///
/// A container's pool is found without a variable, since `podman exec`, `sshd` and `sudo` would not pass one on.
pub fn config() -> Result<PathBuf, NoHome> {
    if std::env::var_os("OUTBOARD_CONFIG_DIR").is_none() && Path::new(MOUNTED_POOL).exists() {
        return Ok(MOUNTED_POOL.into());
    }
    find("OUTBOARD_CONFIG_DIR", "XDG_CONFIG_HOME", ".config")
}

/// Returns the folder that holds a server's key, tokens and socket.
pub fn state() -> Result<PathBuf, NoHome> {
    find("OUTBOARD_STATE_DIR", "XDG_STATE_HOME", ".local/state")
}

/// Returns the folder for files that can be made again, such as the client libraries.
pub fn cache() -> Result<PathBuf, NoHome> {
    find("OUTBOARD_CACHE_DIR", "XDG_CACHE_HOME", ".cache")
}

/// Returns the file whose token, if the file exists, a client shows on a Unix socket. A socket's address has no token.
pub fn token_beside(socket: &Path) -> PathBuf {
    socket.with_added_extension("token")
}

fn find(own_variable: &'static str, xdg_variable: &str, xdg_default: &str) -> Result<PathBuf, NoHome> {
    let folder = match path_in(own_variable) {
        Some(folder) => folder,
        None => xdg_folder(xdg_variable, xdg_default).ok_or(NoHome(own_variable))?.join("outboard"),
    };
    Ok(std::path::absolute(&folder).unwrap_or(folder))
}

/// The XDG convention ignores a relative path, and has its defaults in the home folder.
fn xdg_folder(variable: &str, default: &str) -> Option<PathBuf> {
    match path_in(variable) {
        Some(folder) if folder.is_absolute() => Some(folder),
        _ => Some(std::env::home_dir()?.join(default)),
    }
}

/// Returns the path in an environment variable, unless the variable is unset or empty.
fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
