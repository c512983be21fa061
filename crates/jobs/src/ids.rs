//! The numbers by which jobs, tasks and slots are known.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};
use serde::{Deserialize, Serialize};

/// Declares a number that users see and type, and that the records hold.
macro_rules! recorded_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(out)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<$name, ParseIntError> {
                text.parse().map($name)
            }
        }

        impl ToSql for $name {
            fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
                self.0.to_sql(parameter)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef) -> FromSqlResult<$name> {
                u32::column_result(value).map($name)
            }
        }
    };
}

recorded_id! {
    /// A job's number in one user's records.
    JobId
}

recorded_id! {
    /// A task's number in its job, from 1. It stays the same when the job is resumed.
    TaskNumber
}

/// A task's position among those that one run of its job has to do, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskIndex(pub usize);

/// A slot's position among those of one run, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotIndex(pub usize);

/// The position of a GPU, or of a group of them, among those of one run, from 0. It is not a number on a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GpuIndex(pub usize);
