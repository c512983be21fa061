//! The worker: the process that makes one client's CUDA calls on a driver.
//!
//! A server starts the worker, which loads the driver, confines itself and waits as a spare. It then serves one session
//! and exits. One thread, the *dispatcher*, makes every call of the session and never waits on the GPU.
//!
//! The modules are layers. A module imports only from its own layer and from those below it.
//!
//! | Layer | Owns |
//! |---|---|
//! | `main`, `sandbox` | the start of the process, the dispatcher's loop, parking and moving, and `Worker`, which holds the parts |
//! | `admission` | parked calls, and the decision when each call may go to the driver. It does no I/O |
//! | `ops` | what each request does, with one file for each subject of CUDA |
//! | `card_mirrors` | the device memory behind large managed and pinned allocations, and keeping it in step |
//! | `vram` | credit, device memory, and swapping |
//! | `completion` | streams and their markers, and the reports of what has finished |
//! | `peers` | the connections on which pinned memory goes to other workers, and comes from them |
//! | `hostmem` | pinned memory, mirrors and staging |
//! | `journal` | the calls that would make the session's objects again, for a move. It does no I/O |
//! | `objects` | the handles behind the client's ids, contexts, and loaded code |
//! | `connection` | the conversations with the client and with the server |
//! | `driver` | safe wrappers over the driver's functions and over mappings of memory |
//!
//! Only `driver` and the signal handler in `sandbox/refusals.rs` may use `unsafe`.
//!
//! # The path of a launch
//!
//! 1. `main/dispatcher.rs` reads a frame, and takes it through the next three steps.
//! 2. `main/intake.rs` decodes the frame into a call.
//! 3. `admission/machine.rs` admits the call, or parks it until a later round.
//! 4. `main/execute.rs` makes the call's context current, counts the call in its stream, and picks its operation.
//! 5. `ops/launch.rs` finds the function.
//! 6. `driver/launch.rs` lays the parameters out, and calls `cuLaunchKernel`.
//!
//! # Adding a call
//!
//! A line of the table of calls that says `Direct` needs nothing here. One that says `Wrapped` needs a method of its
//! name in `ForwardingSession`, which `driver/forwarded.rs` declares and `ops/forwarded.rs` implements. A new request
//! needs a wrapper in `driver`, a function in `ops`, and an arm in `main/execute.rs`. Either needs a rule in
//! `journal/rules.rs`.

#![deny(unsafe_code)]
#![warn(missing_docs)]
#![allow(non_upper_case_globals, reason = "patterns name the constants of `cuda.h`")]
#![allow(special_module_name, reason = "`main` is a layer of this library, and no program")]

mod admission;
mod card_mirrors;
mod completion;
mod connection;
#[allow(unsafe_code)]
mod driver;
mod hostmem;
mod journal;
mod main;
mod objects;
mod ops;
mod peers;
mod sandbox;
mod vram;

pub use driver::{Driver, LoadError, load_nvidia_library};
pub use main::main;
pub use sandbox::{ServerConventions, enter_for_mps};
