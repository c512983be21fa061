//! The messages between Outboard's processes, and how they are encoded. There is one module for each conversation:
//!
//! | Module | Between | Encoding |
//! |---|---|---|
//! | [`calls`] | a client and its worker | postcard, in the frames of a link |
//! | [`control`] | a client or a command, and a server | JSON |
//! | [`supervisor`] | a server and its own child processes | JSON, with file descriptors |
//! | [`transfer`] | the two workers of a move | postcard, in frames that others relay |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod calls;
pub mod control;
pub mod supervisor;
pub mod transfer;
