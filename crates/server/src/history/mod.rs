//! What happened on the GPUs: the timeline of the last minutes, and each tenant's usage by day.

mod recorder;
mod records;
mod tally;
mod timeline;

pub use recorder::History;
