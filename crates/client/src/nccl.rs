//! Telling NCCL's calls from the program's, and refusing its transports that cannot work through a pool.
//!
//! Each of those would leave kernels waiting for ever. So the call that sets it up is refused, and a line says why. Peer
//! access works, and so does host memory from `cuMemCreate`, since both stay on the server. The network transport works
//! too, and with Outboard's plugin its data goes from server to server.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use outboard_abi::cuda::*;

use crate::errors::{Outcome, warn_once};
use crate::sys::{addresses, loader};

/// Whether NCCL has chosen Outboard's plugin for its network.
static IS_PLUGIN_CHOSEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread has opened a connection of the plugin.
    static IS_NETWORK_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Notes that NCCL has chosen Outboard's plugin.
pub fn note_plugin_chosen() {
    IS_PLUGIN_CHOSEN.store(true, Relaxed);
}

/// Notes that the calling thread opens connections of the plugin. NCCL allocates their memory on the same thread.
pub fn note_network_thread() {
    IS_NETWORK_THREAD.set(true);
}

/// Whether NCCL made the current call. This takes the loader's lock, so the caller must not hold the client's.
pub fn is_calling() -> bool {
    loader::is_called_from_library_with(c"ncclCommInitRank")
}

fn refuse_because<T>(cause: &str, remedy: &str) -> Outcome<T> {
    warn_once(format_args!("NCCL cannot connect these ranks: {cause}; {remedy}"));
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Refuses memory that another rank has offered, and that this rank's server does not have.
pub fn refuse_other_server<T>() -> Outcome<T> {
    refuse_because(
        "they would share memory, but their GPUs are on different servers or they use different tokens",
        "set NCCL_SHM_DISABLE=1 and NCCL_P2P_DISABLE=1, so that they use the network",
    )
}

/// Whether a pinned allocation may be for a connection of NCCL's network. The caller must not hold the client's lock.
///
/// With any other network than the plugin, that may be any mapped allocation of NCCL's which is more than one word.
pub fn may_be_network_memory(len_bytes: usize, flags: u32) -> bool {
    flags & CU_MEMHOSTALLOC_DEVICEMAP != 0
        && len_bytes > size_of::<u64>()
        && if IS_PLUGIN_CHOSEN.load(Relaxed) { IS_NETWORK_THREAD.get() } else { is_calling() }
}

/// Whether an address lies in a mapped file whose path holds `name`. This takes no lock of the loader's.
fn is_in_file(address: u64, name: &str) -> bool {
    addresses::mappings().iter().any(|(range, line)| range.contains(&address) && line.contains(name))
}

/// Whether an address lies in NCCL's own library.
pub fn is_in_library(address: u64) -> bool {
    is_in_file(address, "/libnccl")
}

/// Refuses to register the shared file of ranks that have no better transport. Each worker would mirror it apart.
pub fn check_registration(address: u64) -> Outcome {
    if !is_in_file(address, "/dev/shm/nccl-") {
        return Ok(());
    }
    refuse_because(
        "their GPUs have no peer access, and cannot reach its file in /dev/shm",
        "use NCCL 2.24 or later with NCCL_CUMEM_HOST_ENABLE=1, or set NCCL_SHM_DISABLE=1",
    )
}
