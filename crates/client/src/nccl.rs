//! NCCL's ways between ranks that cannot work through a pool. Each would leave kernels waiting for ever, so the call
//! that sets it up is refused, and a line says why.
//!
//! Peer access works, and so does host memory from `cuMemCreate`: both stay on the server. The network transport works
//! where the program shares pages with its worker.

use std::ffi::c_void;

use crate::errors::say_once;
use crate::prelude::*;
use crate::session::addresses;

/// NCCL is at most this far up the stack, behind ourselves and a CUDA runtime.
const FRAMES: usize = 48;

/// Whether the code at an address belongs to a library that is, or contains, NCCL.
fn is_nccl(address: *mut c_void) -> bool {
    // SAFETY: the loader is given addresses only to compare, and names that are ours or its own. It loads nothing.
    unsafe {
        let library_of = |address: *mut c_void| {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &raw mut info) != 0).then_some(info)
        };
        let Some(library) = library_of(address) else { return false };
        let handle = libc::dlopen(library.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return false;
        }
        // The name may also be found in a library that this one needs.
        let home = library_of(libc::dlsym(handle, c"ncclCommInitRank".as_ptr()));
        libc::dlclose(handle);
        home.is_some_and(|home| home.dli_fbase == library.dli_fbase)
    }
}

/// Whether NCCL made the current call. It takes the loader's lock, so it must not be asked under the client's.
pub fn is_calling() -> bool {
    let mut frames = [std::ptr::null_mut(); FRAMES];
    // SAFETY: the buffer has the length that is given.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as i32) };
    frames.into_iter().take(count as usize).any(is_nccl)
}

fn refuse_because<T>(cause: &str, remedy: &str) -> Outcome<T> {
    say_once(format_args!("NCCL cannot connect these ranks: {cause}; {remedy}, or use gloo"));
    Err(CUDA_ERROR_NOT_SUPPORTED)
}

const ONE_SERVER: &str = "run all ranks on one machine, with GPUs of one server (`outboard run --server ... --gpus N`)";

/// For memory that another rank has offered, and that this one's server does not have.
pub fn refuse_other_server<T>() -> Outcome<T> {
    refuse_because("their GPUs are on different servers, or they use different tokens", ONE_SERVER)
}

/// Each connection of the network transport has one mapped allocation: two pages of counters, then any buffers, which
/// come in larger steps. A kernel and a thread of NCCL hand data to each other through it, which a mirror cannot carry.
pub fn check_allocation(session: &Session, len_bytes: usize, flags: u32) -> Outcome {
    let is_connection = flags & CU_MEMHOSTALLOC_DEVICEMAP != 0 && len_bytes % (16 << 10) == 8 << 10;
    if !(is_connection && session.shared_file.is_none() && is_calling()) {
        return Ok(());
    }
    refuse_because("its network transport works only on a GPU's own machine, over a unix: address", ONE_SERVER)
}

/// Whether an address lies in a mapped file whose path holds `name`. It takes no lock of the loader's.
fn is_in_file(address: u64, name: &str) -> bool {
    addresses::mappings().iter().any(|(range, line)| range.contains(&address) && line.contains(name))
}

pub fn is_in_library(address: u64) -> bool {
    is_in_file(address, "/libnccl")
}

/// Ranks that have no better way meet in a shared file. Each worker would hold a mirror of its own.
pub fn check_registration(address: u64) -> Outcome {
    if !is_in_file(address, "/dev/shm/nccl-") {
        return Ok(());
    }
    refuse_because(
        "their GPUs have no peer access, and cannot reach its file in /dev/shm",
        "use GPUs of one server, with NCCL 2.24 or later and NCCL_CUMEM_HOST_ENABLE=1",
    )
}
