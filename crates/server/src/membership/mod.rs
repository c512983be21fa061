//! What a pool keeps on disk: the head's records, a member's copy of the roster, and backups. With `--store`, the
//! records and the tokens are in etcd.

mod backup;
mod member_file;
mod records;
mod roster;
mod store;
mod token_place;

pub use backup::{Contents, back_up, restore};
pub use member_file::head_of;
pub(crate) use member_file::{Membership, all_tokens};
pub use records::RecordsError;
pub(crate) use records::{MemberRecord, Records};
pub(crate) use roster::{PoolKey, Roster};
pub(crate) use store::Store;
pub use token_place::TokenPlace;
