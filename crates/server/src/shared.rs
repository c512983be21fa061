//! The parts of a running server that the threads of all connections share. Each part that changes has its own lock.

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use outboard_link::Fingerprint;
use outboard_program_token::{Audience as TokenAudience, ServerSecret};
use outboard_protocol::control::pool;
use outboard_protocol::control::{Answer, Card, Reason, Refusal};
use parking_lot::{Mutex, RwLock};

use crate::caches::Caches;
use crate::config::{Launcher, Limits, Successor};
use crate::confinement::Audience;
use crate::connections::Peer;
use crate::head::Head;
use crate::history::History;
use crate::ids::GpuIndex;
use crate::listening_sockets::ListeningSockets;
use crate::membership::{Membership, PoolKey};
use crate::mps::MpsHelpers;
use crate::nvml_helper::NvmlHelper;
use crate::state_dir::{Record, StateDir};
use crate::table::SharedTable;
use crate::tokens::{self, Caller, Entry, WatchedTokens};
use crate::workers::Spawner;

/// The parts of a running server.
pub struct Shared {
    /// The folder of the server's key, tokens and socket.
    pub state_dir: StateDir,
    /// The lock that keeps other servers out of that folder.
    pub _state_lock: File,
    /// The sockets on which the server listens.
    pub sockets: ListeningSockets,
    /// Where the server listens.
    pub record: Record,
    /// The settings of TLS, unless the server has no TCP port.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub cuda_version: i32,
    /// The GPUs, by [`GpuIndex`].
    pub cards: Vec<Card>,
    /// The limits on what tenants may take.
    pub limits: Limits,
    /// Who may run programs.
    pub audience: Audience,
    /// The tenants' caches.
    pub caches: Arc<Caches>,
    /// Whether workers expect their tenant's folder for compiled code.
    pub has_jit_caches: bool,
    /// The file of tokens.
    pub tokens: WatchedTokens,
    /// The timeline and the usage records.
    pub history: Arc<History>,
    /// The source of workers.
    pub spawner: Spawner,
    /// The maker of the command `outboard move`.
    pub mover: Launcher,
    /// The process that calls NVML.
    pub nvml_helper: Arc<NvmlHelper>,
    /// The processes that run MPS.
    pub mps_helpers: MpsHelpers,
    /// The sessions, and all that has been promised to them.
    pub table: Arc<SharedTable>,
    /// The pool's members and its queue. They stay empty while this server is a member of another's pool.
    pub head: Mutex<Head>,
    /// The server's membership of another's pool. No other lock is taken while this one is held.
    pub membership: Mutex<Option<Membership>>,
    /// Until when this member is its pool's head, by a lease in etcd. No other lock is taken while this one is held.
    pub head_until: Mutex<Option<Instant>>,
    /// The server's certificate, once a request has needed it.
    pub certificate: OnceLock<Certificate>,
    /// The program that replaces the server. A restart holds this lock from its beginning.
    pub successor: Mutex<Box<dyn Successor>>,
    /// Held for reading while a session opens, and for writing by a restart, which must find no session half open.
    pub opening: RwLock<()>,
}

/// The certificate with which a server proves who it is.
pub struct Certificate {
    /// The certificate in PEM.
    pub pem: String,
    /// The fingerprint that the server's addresses hold.
    pub fingerprint: Fingerprint,
    /// The secret with which the server makes program tokens.
    pub secret: ServerSecret,
    /// The secrets that the server has as a head.
    pub pool_key: PoolKey,
}

impl Shared {
    /// Returns whether the server is private to one program, and so has no port.
    pub fn is_private(&self) -> bool {
        self.record.listen.is_none()
    }

    /// Returns the holder of `token`, which is a stored token or a program token.
    pub fn identify(&self, token: &str, peer: Peer) -> Answer<Caller> {
        let audience = || match peer {
            Peer::Tcp(_) => Ok(TokenAudience::Tls(self.certificate()?.fingerprint)),
            Peer::Unix { .. } | Peer::Guest => Ok(TokenAudience::Socket),
        };
        let tokens = self.tokens.current();
        tokens.identify(token, audience).or_else(|refusal| {
            let issued = || tokens.identify_issued(token, audience().ok()?, &self.certificate.get()?.secret);
            issued().ok_or(refusal)
        })
    }

    /// Returns the server's certificate.
    pub fn certificate(&self) -> Answer<&Certificate> {
        if let Some(known) = self.certificate.get() {
            return Ok(known);
        }
        let unreadable = |cause: &dyn std::fmt::Display| {
            log::error!("{cause}");
            Refusal::new(Reason::Other, "the server cannot read its certificate; see its log")
        };
        let identity = self.state_dir.identity().map_err(|cause| unreadable(&cause))?;
        let fingerprint = identity.fingerprint().map_err(|cause| unreadable(&cause))?;
        let secret = ServerSecret::from_key(&identity.key_pem);
        let pool_key = PoolKey::from_server_key(&identity.key_pem);
        Ok(self.certificate.get_or_init(|| Certificate {
            pem: identity.certificate_pem,
            fingerprint,
            secret,
            pool_key,
        }))
    }

    /// Returns the way by which others reach this server.
    pub fn own_peer(&self) -> Answer<pool::Peer> {
        let no_port = || Refusal::new(Reason::NotFound, "this server has no TCP port, and so cannot have members");
        let endpoint = self.record.advertise.clone().ok_or_else(no_port)?;
        Ok(pool::Peer { endpoint, fingerprint: self.certificate()?.fingerprint.to_string(), token: None })
    }

    /// Returns the entry of the token that a head shows to itself, when it moves a session to its own port.
    pub fn head_entry(&self) -> Option<Entry> {
        Some(Entry::of_head(tokens::hash(self.certificate().ok()?.pool_key.token_for("").reveal())))
    }

    /// Checks that the numbers in a request are distinct GPUs of this server, and returns them as indices.
    pub fn check_gpus(&self, gpus: &[u32]) -> Answer<Vec<GpuIndex>> {
        let count = self.cards.len();
        if let Some(gpu) = gpus.iter().find(|&&gpu| gpu as usize >= count) {
            return Err(Refusal::new(Reason::NotFound, format!("it has {count} GPUs, so no GPU {gpu}; choose again")));
        }
        let has_repeat = (1..gpus.len()).any(|index| gpus[..index].contains(&gpus[index]));
        if gpus.is_empty() || has_repeat {
            return Err(Refusal::new(Reason::Malformed, "name at least one GPU, and none twice"));
        }
        Ok(gpus.iter().map(|&gpu| GpuIndex(gpu as usize)).collect())
    }
}
