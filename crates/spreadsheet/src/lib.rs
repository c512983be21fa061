//! Reading the tables that spreadsheets save as CSV, and writing tables that they can open safely.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod dates;
mod read;
mod write;

pub use dates::{DateError, end_of_day};
pub use read::{Row, Table, TableError, heading_key};
pub use write::csv_line;
