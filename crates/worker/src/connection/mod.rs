//! The worker's two conversations: with its client, and with the server that started it.

mod call;
mod client;
mod directives;
mod gate;
mod outbox;
mod scheduler;
mod server;
mod wake;

pub use call::Call;
pub use client::ClientLink;
pub use directives::post_directive;
pub use outbox::ClientLocation;
pub use scheduler::{SchedulerLink, WorkStatus};
pub use server::{IpcExport, ServerChannel};
pub use wake::{wake_dispatcher, wake_dispatcher_through};
