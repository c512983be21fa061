//! The worker's two conversations: with its client, and with its server.

mod busy_words;
mod call;
mod client;
mod directives;
mod gate;
mod outbox;
mod restatement;
mod scheduler;
mod server;
mod timeline;
mod wake;

pub use busy_words::{BusyWords, post_busy_words};
pub use call::Call;
pub use client::ClientLink;
pub use outbox::ClientLocation;
pub use restatement::IpcExport;
pub use scheduler::{SchedulerLink, WorkStatus};
pub use server::ServerChannel;
pub use wake::{wake_dispatcher, wake_dispatcher_through};
