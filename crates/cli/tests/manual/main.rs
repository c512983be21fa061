//! The manual and the program's own help, held against the real program. `src/help/tests.rs` parses the commands that
//! cannot be run here.

mod examples;
mod habits;
mod help;
mod links;
mod pages;
mod team;
#[allow(dead_code)]
#[path = "../commands/world.rs"]
mod world;
