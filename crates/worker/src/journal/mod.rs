//! The journal: the calls that another worker has to make to get this session's objects. It does no I/O.
//!
//! Device memory is not in the journal, since its table says all that there is to say of it. Nor are the contents of
//! anything.

mod compaction;
mod log;
mod rules;

pub use log::{Journal, Made, RecordedCall, Step};
pub use rules::{ValueKey, rule_for};
