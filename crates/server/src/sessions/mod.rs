//! A session's life. It is opened or adopted, a thread answers its worker, and when the worker is gone, for whatever
//! reason, all that the session held is given back.

mod adopt;
mod group;
mod memory;
mod move_outcome;
mod moving;
mod open;
mod parking;
mod registration;
mod review;
mod thread;

pub use adopt::adopt;
pub use group::group_of;
pub use moving::{Member, depart, expect};
pub use open::{Transport, open};
pub use parking::{park, park_silent};
pub use review::{note_closed_control_connection, review_clients, review_tokens};
