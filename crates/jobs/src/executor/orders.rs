//! What a job's command and an executor say to each other. Each message is one line of JSON.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ids::TaskNumber;

/// What an executor is told to do.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Run this attempt, and answer with its outcome.
    Run(Attempt),
    /// End the running attempt, with this text as its error.
    Stop(String),
}

/// One attempt to run.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// The task, whose logs get the output.
    pub task: TaskNumber,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The variables to add to the executor's own.
    pub environment: Vec<(String, String)>,
    /// How long the attempt may run.
    pub timeout: Option<Duration>,
}

/// Writes one message.
pub fn write_message(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    to.write_all(line.as_bytes())?;
    to.flush()
}

/// Reads messages until the input closes, or holds something else.
pub fn read_messages<T: DeserializeOwned>(from: impl BufRead) -> impl Iterator<Item = T> {
    from.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
