//! The conversation between a client and its worker: the calls of one session, and what the worker reports back.

pub mod compression;
pub mod copies;
pub mod frame;
mod id;
mod notice;
pub mod objects;
mod request;
pub mod shadow;
mod shapes;

pub use frame::{Malformed, Raw};
pub use id::{Id, Kind};
pub use notice::Notice;
pub use request::*;
pub use shapes::*;
