//! The conversation between a client and its worker: the calls of one session, and what the worker reports back.
//!
//! A **call** is a [`Request`], which says what to do, and a [`Route`], which says in which context and stream. Some
//! calls have a **payload**: bytes that follow the message, such as a kernel's parameters or the rows of an upload.
//! Calls are numbered from 1 in the order in which they are sent, and a call's number is its [`Ticket`].
//!
//! The worker answers with [`Notice`]s. It replies only to calls whose route asks for that. A **fence** is a call whose
//! ticket the worker also reports when the call's stream has got that far.
//!
//! # Adding a request
//!
//! 1. Define its struct in the file of `requests/` for its subject, and implement [`Declaration`] there. The
//!    declaration is all that the client's ordering and the worker's admission know of the request.
//! 2. Give the struct a tag that has never been used, in the list in `request.rs`.
//!
//! That needs no new version of the protocol. A worker that does not know a request fails that one call with
//! `CUDA_ERROR_NOT_SUPPORTED`, and the session goes on; see [`UnknownRequest`].

mod card_mirror;
pub mod compression;
mod declaration;
pub mod frame;
mod id;
mod message;
mod notice;
mod numbers;
pub mod polling;
mod raw;
mod request;
mod requests;
mod route;
pub mod shadow;
mod tag;
mod transfer;

pub use card_mirror::*;
pub use declaration::*;
pub use frame::Malformed;
pub use id::*;
pub use message::*;
pub use notice::*;
pub use numbers::*;
pub use raw::Raw;
pub use request::*;
pub use requests::*;
pub use route::*;
pub use tag::Tag;
pub use transfer::*;
