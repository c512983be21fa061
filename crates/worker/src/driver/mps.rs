//! Lets the driver reach its tenant's MPS, though the sandbox forbids `connect`.
//!
//! The driver connects to MPS when it starts, and again for each context. This executable defines `connect` itself,
//! which the loader prefers to the C library's. That function passes the driver's socket to the MPS helper, which
//! connects it. Every other call goes to the kernel as it is.

use std::ffi::{CStr, c_int};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock, PoisonError};

use outboard_protocol::supervisor::{Channel, MPS_SOCKET, MpsAnswer, MpsRequest, WORKERS_MPS_FOLDER};

/// The connection to the helper, in a worker that uses MPS.
static HELPER: OnceLock<Mutex<Channel>> = OnceLock::new();
/// Whether the driver has reached MPS, and MPS has not been told of this process's end.
static IS_CLIENT: AtomicBool = AtomicBool::new(false);

/// Has the helper behind `socket` make the driver's connections. This must come before the driver is initialised.
pub fn use_helper(socket: OwnedFd) {
    let _ = HELPER.set(Mutex::new(socket.into()));
}

/// Whether the driver has reached MPS. If it could not, it goes on without, and says nothing.
pub fn is_client() -> bool {
    IS_CLIENT.load(Relaxed)
}

/// Has MPS stop this process's work on the GPU. A client that ends with work running can harm the other clients.
pub fn leave() {
    if is_client() {
        ask(&MpsRequest::Terminate { pid: std::process::id() }, &[]);
        IS_CLIENT.store(false, Relaxed);
    }
}

/// Makes a request of the helper, and returns whether it has succeeded.
fn ask(request: &MpsRequest, files: &[BorrowedFd<'_>]) -> bool {
    let Some(helper) = HELPER.get() else { return false };
    let helper = helper.lock().unwrap_or_else(PoisonError::into_inner);
    helper.send(request, files).is_ok() && matches!(helper.receive::<MpsAnswer>(), Ok((Ok(()), _)))
}

/// Whether the bytes of a socket's address are those at which a worker's driver looks for MPS.
fn is_address_of_mps(address: &[u8]) -> bool {
    let path = address.strip_prefix(&(libc::AF_UNIX as libc::sa_family_t).to_ne_bytes()).unwrap_or_default();
    let path = CStr::from_bytes_until_nul(path).map_or(path, CStr::to_bytes);
    path == Path::new(WORKERS_MPS_FOLDER).join(MPS_SOCKET).as_os_str().as_bytes()
}

/// Stands in for the C library's `connect`.
///
/// # Safety
/// As for `connect`.
#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: c_int, address: *const libc::sockaddr, len: libc::socklen_t) -> c_int {
    // SAFETY: the caller vouches that the address has so many bytes.
    let is_for_mps = HELPER.get().is_some()
        && is_address_of_mps(unsafe { std::slice::from_raw_parts(address.cast(), len as usize) });
    // SAFETY: the caller keeps the socket open until this returns.
    if is_for_mps && ask(&MpsRequest::Connect, &[unsafe { BorrowedFd::borrow_raw(socket) }]) {
        IS_CLIENT.store(true, Relaxed);
        return 0;
    }
    // SAFETY: the caller vouches for the arguments.
    unsafe { libc::syscall(libc::SYS_connect, libc::c_long::from(socket), address, libc::c_long::from(len)) as c_int }
}
