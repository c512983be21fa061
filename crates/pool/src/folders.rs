//! Where Outboard keeps its files: where its own variable says, else where the XDG convention does.

use std::path::{Path, PathBuf};

/// The name of a server's Unix socket, in its state folder.
pub const SOCKET_NAME: &str = "outboard.sock";
/// Where a container has the pool that the device plugin or a CDI file gave it.
pub const MOUNTED_POOL: &str = "/.outboard/pool";

#[derive(Debug, thiserror::Error)]
#[error("this user has no home folder; set HOME or {0}")]
pub struct NoHome(&'static str);

/// Holds the saved pool. A container's needs no variable, which `podman exec`, `sshd` and `sudo` would not pass on.
pub fn config() -> Result<PathBuf, NoHome> {
    if std::env::var_os("OUTBOARD_CONFIG_DIR").is_none() && Path::new(MOUNTED_POOL).exists() {
        return Ok(MOUNTED_POOL.into());
    }
    find("OUTBOARD_CONFIG_DIR", "XDG_CONFIG_HOME", ".config")
}

/// Holds a server's key, tokens and socket.
pub fn state() -> Result<PathBuf, NoHome> {
    find("OUTBOARD_STATE_DIR", "XDG_STATE_HOME", ".local/state")
}

/// Holds what can be made again, such as the client libraries.
pub fn cache() -> Result<PathBuf, NoHome> {
    find("OUTBOARD_CACHE_DIR", "XDG_CACHE_HOME", ".cache")
}

/// The address of a Unix socket holds no token. If this file exists, its token is shown there.
pub fn token_beside(socket: &Path) -> PathBuf {
    socket.with_added_extension("token")
}

fn find(own: &'static str, xdg: &str, in_home: &str) -> Result<PathBuf, NoHome> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base = || variable(xdg).filter(|path| path.is_absolute()).or_else(|| Some(std::env::home_dir()?.join(in_home)));
    let path = variable(own).or_else(|| Some(base()?.join("outboard"))).ok_or(NoHome(own))?;
    Ok(std::path::absolute(&path).unwrap_or(path))
}
