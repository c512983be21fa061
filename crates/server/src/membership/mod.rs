//! What a pool keeps on disk: the head's records, a member's copy of the roster, and backups.

mod backup;
mod member_file;
mod records;
mod roster;

pub use backup::{Contents, back_up, restore};
pub(crate) use member_file::Membership;
pub(crate) use member_file::all_tokens;
pub use member_file::head_of;
pub use records::RecordsError;
pub(crate) use records::{MemberRecord, Records};
pub(crate) use roster::{PoolKey, Roster};
