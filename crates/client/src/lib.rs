//! The drop-in `libcuda.so.1`. It answers what it can itself, queues what it cannot, and waits only where the program
//! reads a result. It lives in somebody else's process, so it never panics across the boundary, installs no signal
//! handler, and connects on first use.

#![allow(non_upper_case_globals)]
// The driver's own calls have these parameters.
#![allow(clippy::too_many_arguments)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod args;
mod array;
mod callback;
mod client;
mod code;
mod context;
mod copy;
mod device;
mod diagnostics;
mod entry;
mod errors;
mod event;
mod fill;
mod flatten;
mod graph;
mod host;
mod id;
mod launch;
mod lookup;
mod memo;
mod memory;
mod nccl;
mod occupancy;
mod order;
mod private;
mod process;
mod reference;
mod remote;
mod session;
mod stats;
mod stream;
mod tensor_map;
mod texture;
mod thread_exit;
mod threads;
mod values;

#[allow(non_snake_case, unused_unsafe, clippy::undocumented_unsafe_blocks, clippy::redundant_closure)]
mod exports {
    use outboard_abi::cuda::*;

    use crate::args::FromRaw;
    use crate::*;

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

/// What nearly every module needs.
mod prelude {
    pub use outboard_abi::cuda::*;
    pub use outboard_abi::flat::{self, Flat};
    pub use outboard_base::Map;
    pub use outboard_protocol::calls::{self, Kind, Raw, Request};

    pub use crate::args::Items;
    pub use crate::client::{Client, Target, lock};
    pub use crate::context::{Context, current};
    pub use crate::errors::{Outcome, refuse, require};
    pub use crate::id::Id;
    pub use crate::process::process;
    pub(crate) use crate::remote;
    pub use crate::session::{Session, Ticket};
}

/// Marks this library as Outboard's, so that a worker never takes it for NVIDIA's driver.
#[unsafe(no_mangle)]
extern "C" fn outboardClientVersion() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
