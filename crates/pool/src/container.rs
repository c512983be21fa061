//! The GPUs that a container was given one by one, as with `--device outboard.dev/gpu=2`.
//!
//! An engine can add up devices, but cannot make a token for their sum. So each device mounts a folder with a program
//! token for its one GPU, and the client merges the tokens of each server.

use std::path::Path;

use outboard_base::stored::{self, Stored};
use outboard_link::{Address, Token};
use outboard_program_token::ProgramToken;
use serde::{Deserialize, Serialize};

use crate::addresses::{self, PoolError};

/// In a container, the folder below which each device mounts its own.
pub const MOUNTED_GPUS: &str = "/.outboard/gpus";
/// The name of the [`GpuFile`] in a device's folder.
pub const GPU_FILE: &str = "gpu.json";
/// The start of the name of a variable that each Kubernetes claim sets in its containers. Its value is the claim's name.
pub const CLAIM_VARIABLE_PREFIX: &str = "OUTBOARD_CLAIM_";

/// Returns the names of the claims that this container has.
pub(crate) fn claims() -> Vec<String> {
    let claims = std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(CLAIM_VARIABLE_PREFIX));
    claims.map(|(_, value)| value.to_string_lossy().into_owned()).collect()
}

/// How a container reaches one GPU. It holds a token, so it is not `Debug`.
#[derive(Default, Serialize, Deserialize)]
pub struct GpuFile {
    /// The address of the GPU's server, with its token. It is empty once the GPU has left the pool.
    pub address: String,
    /// The token, where the address is that of a Unix socket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub socket_token: Option<String>,
}

impl Stored for GpuFile {
    const FORMAT: u32 = 1;
}

/// A server, with the token for all of the container's GPUs on it.
#[derive(Debug)]
pub struct MountedServer {
    /// The server's address. It holds the token, unless it is the address of a Unix socket.
    pub address: Address,
    /// The token, where the address is that of a Unix socket.
    pub socket_token: Option<Token>,
}

impl MountedServer {
    fn token_mut(&mut self) -> Option<&mut Token> {
        match &mut self.address {
            Address::Tls { token, .. } => Some(token),
            Address::Unix(_) => self.socket_token.as_mut(),
        }
    }

    /// Adds the GPUs of `other`, which is the same server. While `cdi` is replacing the files, their tokens may have
    /// different parents, and the first is then used alone.
    fn add(&mut self, mut other: MountedServer) {
        if let (Some(token), Some(other)) = (self.token_mut(), other.token_mut())
            && let Some(merged) = ProgramToken::merge(token, other)
        {
            *token = merged;
        }
    }
}

/// Returns the servers of the devices that are mounted below `folder`. There are none outside such a container.
pub fn mounted_servers(folder: &Path) -> Result<Vec<MountedServer>, PoolError> {
    let devices = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = devices.map(|device| device.path().join(GPU_FILE)).collect();
    paths.sort();
    let mut servers: Vec<MountedServer> = Vec::new();
    for path in paths {
        let file: GpuFile = stored::load(&path)?;
        if file.address.is_empty() {
            continue;
        }
        let malformed = |cause| PoolError::Malformed { list: path.display().to_string(), number: 1, cause };
        let address = addresses::parse(&file.address).map_err(malformed)?;
        let socket_token = file.socket_token.map(|token| token.parse()).transpose().map_err(malformed)?;
        let server = MountedServer { address, socket_token };
        match servers.iter_mut().find(|known| known.address.has_same_endpoint(&server.address)) {
            Some(known) => known.add(server),
            None => servers.push(server),
        }
    }
    Ok(servers)
}

/// Returns the token that this container's devices give it for the Unix socket `address`.
pub(crate) fn socket_token(address: &Address) -> Option<Token> {
    let servers = mounted_servers(Path::new(MOUNTED_GPUS)).ok()?;
    servers.into_iter().find(|server| server.address == *address)?.socket_token
}
