//! The client's record of each kind of driver object. Each kind has a table of its own.

pub mod arrays;
pub mod captures;
pub mod code;
pub mod contexts;
pub mod events;
pub mod graphs;
pub mod handle_limit;
pub mod stream_life;
pub mod streams;
pub mod textures;
