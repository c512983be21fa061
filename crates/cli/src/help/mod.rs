//! What the program says of itself beyond its options: examples, exit statuses, its version, and the man page.

pub mod man_page;
#[cfg(test)]
mod tests;
mod text;

pub use text::{complete, public_commands};
