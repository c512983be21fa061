//! What containers rest on, as far as it can be tested with no engine. `cargo xtask cluster` has the rest.

mod commands;
mod tokens;
#[allow(dead_code)]
#[path = "../commands/world.rs"]
mod world;
