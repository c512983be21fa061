//! NCCL's transports that cannot work through a pool.
//!
//! Each would leave kernels waiting for ever. So the call that sets it up is refused, and a line says why. Peer access
//! works, and so does host memory from `cuMemCreate`, since both stay on the server. The network transport works where
//! the program shares pages with its worker.

use outboard_abi::cuda::*;

use crate::errors::{Outcome, warn_once};
use crate::sys::{addresses, loader};

const USE_ONE_SERVER: &str =
    "run all ranks on one machine, with GPUs of one server (`outboard run --server ... --gpus N`)";

/// Whether NCCL made the current call. This takes the loader's lock, so the caller must not hold the client's.
pub fn is_calling() -> bool {
    loader::is_called_from_library_with(c"ncclCommInitRank")
}

fn refuse_because<T>(cause: &str, remedy: &str) -> Outcome<T> {
    warn_once(format_args!("NCCL cannot connect these ranks: {cause}; {remedy}, or use gloo"));
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

/// Refuses memory that another rank has offered, and that this rank's server does not have.
pub fn refuse_other_server<T>() -> Outcome<T> {
    refuse_because("their GPUs are on different servers, or they use different tokens", USE_ONE_SERVER)
}

/// Refuses the pinned allocation of a connection of the network transport. Call this only for a remote worker.
///
/// Each connection has one mapped allocation: two pages of counters, and then any buffers, which come in larger steps.
/// A kernel and a thread of NCCL hand data to each other through it, which a mirror cannot carry.
pub fn check_remote_allocation(len_bytes: usize, flags: u32) -> Outcome {
    let is_connection = flags & CU_MEMHOSTALLOC_DEVICEMAP != 0 && len_bytes % (16 << 10) == 8 << 10;
    if !(is_connection && is_calling()) {
        return Ok(());
    }
    refuse_because("its network transport works only on a GPU's own machine, over a unix: address", USE_ONE_SERVER)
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
        "use GPUs of one server, with NCCL 2.24 or later and NCCL_CUMEM_HOST_ENABLE=1",
    )
}
