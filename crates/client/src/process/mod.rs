//! What can be read without the client's lock: the sessions, the devices, the contexts' flags, and each thread's
//! current context. The calls that programs make most often need nothing else.

pub mod connected;
pub mod context;
pub mod context_storage;
pub mod current;
pub mod device;
pub mod ids;
