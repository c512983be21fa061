//! The variables that let NCCL connect ranks whose GPUs are on different servers.
//!
//! NCCL takes all processes of one machine to have their GPUs there, and would have them share memory.

use outboard_link::Address;

use crate::choose::Choice;
use crate::environment::variable;

/// The file that NCCL opens when [`plugin_variable`] is set.
pub const PLUGIN_FILE: &str = "libnccl-net-outboard.so";
/// How the host ids that Outboard gives begin.
const HOST_ID_PREFIX: &str = "outboard-";

/// Returns the variable that makes NCCL load Outboard's network plugin, unless the user has chosen one.
///
/// All ranks must use the same network. Where all servers are on this machine, that stays NCCL's own.
pub fn plugin_variable<'a>(mut servers: impl Iterator<Item = &'a Address>) -> Option<(&'static str, String)> {
    const NAME: &str = "NCCL_NET_PLUGIN";
    let has_remote = servers.any(|server| matches!(server, Address::Tls { .. }));
    (has_remote && variable(NAME).is_none()).then(|| (NAME, "outboard".into()))
}

/// Returns the variable that keeps NCCL from sharing memory between servers, for a program with the GPUs `choices`.
pub(crate) fn placement_variable(choices: &[Choice]) -> Option<(&'static str, String)> {
    let server = &choices.first()?.server;
    if choices.iter().any(|choice| choice.server != *server) {
        // Peer access is left, which the driver offers only within a server.
        const NAME: &str = "NCCL_SHM_DISABLE";
        return variable(NAME).is_none().then(|| (NAME, "1".into()));
    }
    // NCCL's own id is made of the machine's name and its boot.
    const NAME: &str = "NCCL_HOSTID";
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let hash = blake3::hash(format!("{machine} {boot} {server}").as_bytes());
    let is_users = variable(NAME).is_some_and(|id| !id.starts_with(HOST_ID_PREFIX));
    (!is_users).then(|| (NAME, format!("{HOST_ID_PREFIX}{}", &hash.to_hex()[..16])))
}
