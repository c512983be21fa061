//! The saved list of servers, talking to them, choosing GPUs, and the tokens that programs get for those.
//!
//! This crate runs inside other people's processes: it has no async runtime, installs no signal handler, and keeps
//! no thread or descriptor beyond the values that it returns, one note of the GPUs that it chose, and a lock for
//! each tunnel that it uses.
#![forbid(unsafe_code)]

mod attach;
pub mod choose;
mod connection;
pub mod container;
pub mod files;
pub mod folders;
pub mod job;
pub mod logging;
mod note;
pub mod program_token;
pub mod servers;
pub mod stats;
pub mod stored;
pub mod text;
pub mod units;

pub use attach::{AttachError, Attached, Device, Session, attach, chosen, distinct_ids};
pub use connection::{Connection, ControlError, at_once};

/// Bytes from the kernel's generator, which fails only on kernels too old to run CUDA.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled += rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))?;
    }
    Ok(bytes)
}
