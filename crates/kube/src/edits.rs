//! What an engine adds to a container so that an unmodified image uses the pool, and the host's folders behind that.
//!
//! An engine replaces variables and never adds to them, so nothing here rests on `LD_LIBRARY_PATH`, `PATH` or another
//! that an image may set. Engines keep these edits and use them again, so the paths on both sides stay as they are.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outboard_base::files::Durability;
use outboard_base::folders::{MOUNTED_POOL, SOCKET_NAME, token_beside};
use outboard_base::{files, stored};
use outboard_link::{Address, Token};
use outboard_pool::container::{GPU_FILE, GpuFile, MOUNTED_GPUS};
use outboard_pool::program_token::{self, Audience, GpuSet};
use outboard_pool::servers::{self, Entry, Saved};

/// `front.c` has this path too.
const CLIENT: &str = "/.outboard/client";
const GUESTS: &str = "/.outboard/guests";
const LINK_TO_GUESTS: &str = "server.sock";
const FRONT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));

/// Writes the drop-in libraries and their companions into a folder.
pub type WriteLibraries = fn(&Path) -> Result<Vec<PathBuf>>;

#[derive(Default)]
pub struct Edits {
    pub variables: Vec<(String, String)>,
    /// Each has a path on the host and one in the container. All are read-only.
    pub mounts: Vec<(PathBuf, String)>,
}

impl Edits {
    /// All but the tokens. `client` was written by [`write_client`], and `guests` is a server's folder of that name.
    pub fn new(client: &Path, guests: Option<&Path>) -> Edits {
        let mut mounts = vec![(client.into(), CLIENT.into())];
        mounts.extend(guests.map(|folder| (folder.into(), GUESTS.into())));
        // Where the loaders of Debian, of Red Hat, and of Arch and musl look with no cache and no setting.
        for folder in [&format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH), "/usr/lib64", "/usr/lib"] {
            for (file, name) in [("front.so", "libcuda.so"), ("lib/libnvidia-ml.so.1", "libnvidia-ml.so")] {
                mounts.extend(["", ".1"].map(|version| (client.join(file), format!("{folder}/{name}{version}"))));
            }
        }
        // JAX skips CUDA unless that node exists. Nothing opens it.
        let others =
            [("outboard", "/usr/bin/outboard"), ("nvidia-smi", "/usr/bin/nvidia-smi"), ("empty", "/dev/nvidiactl")];
        mounts.extend(others.map(|(file, place)| (client.join(file), place.into())));

        let mut edits = Edits { variables: Vec::new(), mounts };
        edits.set("OUTBOARD_CONFIG_DIR", MOUNTED_POOL);
        // An image's own value would come before the pool's file.
        edits.set(servers::VARIABLE, "");
        edits.set("TRITON_LIBCUDA_PATH", format!("{CLIENT}/lib"));
        // CUDA images say "all", for which NVIDIA's runtime would add the host's real GPUs.
        edits.set("NVIDIA_VISIBLE_DEVICES", "void");
        edits
    }

    /// Gives the container the pool that [`write_pool`] wrote to `folder`.
    pub fn mount_pool(&mut self, folder: &Path) {
        self.mounts.push((folder.into(), MOUNTED_POOL.into()));
    }

    /// Gives the container the GPU that [`write_gpu`] wrote to `folder`. `number` tells it from the container's others.
    pub fn mount_gpu(&mut self, folder: &Path, number: usize) {
        self.mounts.push((folder.into(), format!("{MOUNTED_GPUS}/{number}")));
    }

    /// Sets a variable in the container.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.push((name.into(), value.to_string()));
    }
}

/// Writes the client into `folder`. Containers that are running keep the files that they have mounted.
pub fn write_client(folder: &Path, write_libraries: WriteLibraries) -> Result<()> {
    write_libraries(&folder.join("lib"))?;
    let smi = format!(
        "#!/bin/sh\n{CLIENT}/outboard --version >/dev/null 2>&1 && exec {CLIENT}/outboard smi \"$@\"\n\
         echo \"outboard: this image's C library cannot load the client; use an image with a recent glibc\" >&2\nexit 1\n"
    );
    let write = || {
        let program = fs::read("/proc/self/exe")?;
        for (name, bytes) in
            [("front.so", FRONT), ("outboard", &program), ("nvidia-smi", smi.as_bytes()), ("empty", &[])]
        {
            if !fs::read(folder.join(name)).is_ok_and(|present| present == bytes) {
                files::replace(&folder.join(name), bytes, 0o755, Durability::Synced)?;
            }
        }
        open_to_all(folder)
    };
    write().with_context(|| format!("cannot write the client to {}", folder.display()))
}

/// How a container reaches one server.
#[derive(Clone, PartialEq)]
pub enum Way {
    Network(Address),
    /// Through shared memory, by the guests' socket that is mounted. A pool has at most one of these.
    Guest(Token),
}

impl Way {
    /// As the container's programs know it.
    pub fn address(&self) -> Address {
        match self {
            Way::Network(address) => address.clone(),
            Way::Guest(_) => Address::Unix(Path::new(MOUNTED_POOL).join(LINK_TO_GUESTS)),
        }
    }
}

/// Writes a container's pool into `folder`. Its programs may run as any user, so the folder's parent must be private.
pub fn write_pool(folder: &Path, ways: &[Way]) -> Result<()> {
    let write = || -> Result<()> {
        fs::create_dir_all(folder)?;
        let link = folder.join(LINK_TO_GUESTS);
        for way in ways {
            let Way::Guest(token) = way else { continue };
            files::replace(&token_beside(&link), token.reveal().as_bytes(), 0o644, Durability::Synced)?;
            if !link.is_symlink() {
                std::os::unix::fs::symlink(Path::new(GUESTS).join(SOCKET_NAME), &link)?;
            }
        }
        let mut pool = Saved::default();
        pool.servers =
            ways.iter().map(|way| Entry { address: way.address().with_token(), ..Entry::default() }).collect();
        save_for_all(folder, "pool.json", &pool)
    };
    write().with_context(|| format!("cannot write the pool to {}", folder.display()))
}

/// Writes into `folder` a token for one GPU of a server, and returns that server's address in a container. As with
/// [`write_pool`], a folder above must be private.
pub fn write_gpu(folder: &Path, way: &Way, gpu: u32) -> Result<Address> {
    let gpus = GpuSet::from([gpu]);
    let (address, socket_token) = match way {
        Way::Network(address) => (program_token::narrow_address(address, &gpus), None),
        Way::Guest(token) => {
            let token = program_token::narrow(token, Audience::Socket, &gpus);
            (Address::Unix(Path::new(GUESTS).join(SOCKET_NAME)), Some(token.reveal().into()))
        }
    };
    let write = || {
        fs::create_dir_all(folder)?;
        save_for_all(folder, GPU_FILE, &GpuFile { address: address.with_token(), socket_token })
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(address)
}

/// Takes the token out of a folder of [`write_gpu`]. The folder stays, since containers may have it mounted.
pub fn withdraw_gpu(folder: &Path) -> Result<()> {
    save_for_all(folder, GPU_FILE, &GpuFile::default()).with_context(|| format!("cannot write to {}", folder.display()))
}

/// Replaces the file `name` of `folder`, so that no container's user ever finds it unreadable.
fn save_for_all(folder: &Path, name: &str, content: &impl stored::Stored) -> Result<()> {
    let draft = folder.join(format!(".{name}"));
    stored::save(&draft, content)?;
    open_to_all(folder)?;
    Ok(fs::rename(draft, folder.join(name))?)
}

/// The token that [`write_pool`] last stored in `folder` for the guests' socket.
pub fn guests_token(folder: &Path) -> Option<Token> {
    fs::read_to_string(token_beside(&folder.join(LINK_TO_GUESTS))).ok()?.parse().ok()
}

/// Lets every user read `path` and all below it, whatever the umask was.
fn open_to_all(path: &Path) -> std::io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| open_to_all(&entry?.path()))?;
    }
    let mode = if found.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
    if found.is_symlink() { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(mode)) }
}
