//! The drop-in libraries that this program carries, and all that it takes for programs to find them without root.

pub mod alias;
mod companions;
mod embedded;
mod environment;
mod marker;

pub use companions::{JAX_PLUGIN, JAX_PLUGIN_PATH, PYTHON_STARTUP, write_if_changed};
pub use embedded::{cached, names, obstacle, write};
pub use environment::{environment, search_path_without_ours};
pub use marker::is_ours;
