//! The CUDA driver behind safe functions, and the mappings of host memory that the driver is given.
//!
//! [`Driver`] is the table of the driver's functions. Each file here adds the wrappers for one subject, and a wrapper
//! makes one driver call unless its description says otherwise.
//!
//! # What a wrapper guarantees
//!
//! - Every pointer that the driver reads or writes is to storage of the size that the call takes.
//! - Every handle is one that the driver gave out for that type of object. Code outside this layer cannot make a
//!   [`Handle`] from a number, so no value from a client ever reaches the driver as a handle.
//! - A copy's host addresses lie in memory that the session has pinned; see [`CheckedSide`].
//!
//! # What the types cannot guarantee
//!
//! - A handle can be copied, and the driver destroys some objects along with others. `objects::Handles` is the one
//!   place that keeps the program's handles, and it forgets a handle before the object goes. The SAFETY comments of
//!   this layer rely on that.
//! - A kernel can write to any memory that the GPU reaches. The sandbox contains that.

mod address_space;
mod callbacks;
mod capture;
mod checkpoint;
mod code;
mod contents;
mod context;
mod copy;
mod device;
mod event;
mod forwarded;
mod graph;
mod handle;
mod host_visible;
mod jit;
mod launch;
mod loading;
mod mapping;
mod memory;
pub mod mps;
mod node;
mod output;
mod own_kernels;
pub mod placement;
mod process;
mod result;
mod staging;
mod stream;
mod table;
mod tensor_map;
mod texture;

pub use address_space::{AddressSpace, PinnedLoan};
pub use callbacks::{DueCallback, PausedHostNode, has_due_callbacks, notify_of_callbacks, take_due_callbacks};
pub use capture::OwnGraph;
pub use code::{Code, Function, LoadedCode};
pub use contents::{ArrayRows, ArrayShape};
pub use context::CardMemory;
pub use copy::{CheckedCopy, CheckedSide};
pub use forwarded::ForwardingSession;
pub use graph::{EdgeList, NodeQuery};
pub use handle::{AnyHandle, ContextHandle, EventHandle, GraphHandle, Handle, HandleTable, NodeHandle, StreamHandle};
pub use host_visible::HostVisible;
pub use jit::Linker;
pub use mapping::{HostBlock, SharedPage};
pub use memory::MemoryHandle;
pub use node::NodeSpec;
pub use output::{CapturedOutput, flush_c_streams};
pub use own_kernels::{DigestBuffer, OwnKernels, SESSION_KEY, use_seed};
pub use process::{exit_at_once, set_variable_while_single_threaded, trim_heap};
pub use result::{CudaResult, is_sticky, with_call_name};
pub use staging::{StagingPool, StagingSlot, StagingWord};
pub use table::{Driver, LoadError, load_nvidia_library};
