//! What the server answers to each control request, and who may make it. HTTP asks the same requests.

mod context;
mod dispatch;
mod gpus;
mod history;
mod members;
mod moves;
mod nvml;
mod operator;
mod peers;
mod pods;
mod pool;
mod queue;
mod restart;
mod sessions;
mod tokens;

pub use context::Context;
pub use dispatch::answer;
pub use members::Credential;
