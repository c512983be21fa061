//! Writing the host's folders that containers mount: the client, a pool, or the token for one GPU.
//!
//! A container's programs may run as any user, so everything in these folders is readable by all. A folder that holds
//! tokens must therefore lie inside a private one.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outboard_base::files::Durability;
use outboard_base::folders::{MOUNTED_POOL, SOCKET_NAME, token_beside};
use outboard_base::{files, stored};
use outboard_link::{Address, Token};
use outboard_pool::container::{GPU_FILE, GpuFile};
use outboard_pool::program_token::{self, Audience, GpuSet};
use outboard_pool::servers::{Entry, Saved};

use crate::edits::{MOUNTED_CLIENT, MOUNTED_GUESTS};

/// The link in a pool's folder to the guests' socket. The client finds its token beside the link.
const SOCKET_LINK: &str = "server.sock";
/// The library of `front.c`.
const FRONT_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));

/// A function that writes the drop-in libraries and their companions into a folder.
pub type WriteLibraries = fn(&Path) -> Result<Vec<PathBuf>>;

/// How a container reaches one server.
#[derive(Clone, PartialEq)]
pub enum Route {
    /// By TLS, at this address.
    Network(Address),
    /// By the guests' socket and shared memory, with this token. A pool has at most one such server.
    GuestSocket(Token),
}

impl Route {
    /// Returns the server's address in a container's pool.
    fn address(&self) -> Address {
        match self {
            Route::Network(address) => address.clone(),
            Route::GuestSocket(_) => Address::Unix(Path::new(MOUNTED_POOL).join(SOCKET_LINK)),
        }
    }
}

/// Writes the client into `folder`. Running containers keep the files that they have mounted.
pub fn write_client(folder: &Path, write_libraries: WriteLibraries) -> Result<()> {
    write_libraries(&folder.join("lib"))?;
    write_programs(folder).with_context(|| format!("cannot write the client to {}", folder.display()))
}

fn write_programs(folder: &Path) -> io::Result<()> {
    let program = fs::read("/proc/self/exe")?;
    let smi_script = format!(
        "#!/bin/sh\n\
         {MOUNTED_CLIENT}/outboard --version >/dev/null 2>&1 && exec {MOUNTED_CLIENT}/outboard smi \"$@\"\n\
         echo \"outboard: this image's C library cannot load the client; use an image with a recent glibc\" >&2\n\
         exit 1\n"
    );
    let contents =
        [("front.so", FRONT_LIBRARY), ("outboard", &program), ("nvidia-smi", smi_script.as_bytes()), ("empty", &[])];
    for (name, bytes) in contents {
        let path = folder.join(name);
        let is_up_to_date = fs::read(&path).is_ok_and(|present| present == bytes);
        if !is_up_to_date {
            files::replace(&path, bytes, 0o755, Durability::Synced)?;
        }
    }
    make_readable_by_all(folder)
}

/// Writes a container's pool into `folder`.
pub fn write_pool(folder: &Path, routes: &[Route]) -> Result<()> {
    let write = || -> Result<()> {
        fs::create_dir_all(folder)?;
        let mut pool = Saved::default();
        for route in routes {
            if let Route::GuestSocket(token) = route {
                link_guest_socket(folder, token)?;
            }
            pool.servers.push(Entry { address: route.address().with_token(), ..Entry::default() });
        }
        save_readable_by_all(folder, "pool.json", &pool)
    };
    write().with_context(|| format!("cannot write the pool to {}", folder.display()))
}

fn link_guest_socket(folder: &Path, token: &Token) -> io::Result<()> {
    let link = folder.join(SOCKET_LINK);
    files::replace(&token_beside(&link), token.reveal().as_bytes(), 0o644, Durability::Synced)?;
    if !link.is_symlink() {
        std::os::unix::fs::symlink(Path::new(MOUNTED_GUESTS).join(SOCKET_NAME), &link)?;
    }
    Ok(())
}

/// Returns the token that [`write_pool`] last stored in `folder` for the guests' socket.
pub fn read_guest_token(folder: &Path) -> Option<Token> {
    fs::read_to_string(token_beside(&folder.join(SOCKET_LINK))).ok()?.parse().ok()
}

/// Writes a token for one GPU of a server into `folder`. Returns that server's address in a container.
pub fn write_gpu(folder: &Path, route: &Route, gpu: u32) -> Result<Address> {
    let gpus = GpuSet::from([gpu]);
    let (address, socket_token) = match route {
        Route::Network(address) => (program_token::narrow_address(address, &gpus), None),
        Route::GuestSocket(token) => {
            let token = program_token::narrow(token, Audience::Socket, &gpus);
            (Address::Unix(Path::new(MOUNTED_GUESTS).join(SOCKET_NAME)), Some(token.reveal().into()))
        }
    };
    save_gpu_file(folder, &GpuFile { address: address.with_token(), socket_token })?;
    Ok(address)
}

/// Takes the token out of a folder of [`write_gpu`]. The folder stays, since containers may have it mounted.
pub fn withdraw_gpu(folder: &Path) -> Result<()> {
    save_gpu_file(folder, &GpuFile::default())
}

fn save_gpu_file(folder: &Path, content: &GpuFile) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", folder.display());
    fs::create_dir_all(folder).with_context(cannot_write)?;
    save_readable_by_all(folder, GPU_FILE, content).with_context(cannot_write)
}

/// Replaces the file `name` of `folder`. A draft is made readable first, so no container ever finds the file private.
fn save_readable_by_all(folder: &Path, name: &str, content: &impl stored::Stored) -> Result<()> {
    let draft = folder.join(format!(".{name}"));
    stored::save(&draft, content)?;
    make_readable_by_all(folder)?;
    Ok(fs::rename(draft, folder.join(name))?)
}

/// Lets every user read `path` and all below it, whatever the umask was.
fn make_readable_by_all(path: &Path) -> io::Result<()> {
    let metadata = path.symlink_metadata()?;
    if metadata.is_symlink() {
        return Ok(());
    }
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            make_readable_by_all(&entry?.path())?;
        }
    }
    let is_executable = metadata.permissions().mode() & 0o100 != 0;
    fs::set_permissions(path, Permissions::from_mode(if is_executable { 0o755 } else { 0o644 }))
}
