//! The journal: the calls that another worker has to make to get this session's objects. It does no I/O.
//!
//! Device memory is not in the journal, since its table says all that there is to say of it. Nor are the contents of
//! anything.

mod compaction;
mod log;
mod named_memory;
mod rules;

pub use log::{Journal, Made, RecordedCall, Step};
pub use named_memory::memory_named_by;
pub use rules::{ValueKey, rule_for};
