//! The ways in which the tasks' output can be printed.

use crate::logs::Stream;

/// When and how the tasks' output is printed.
#[derive(Clone, Copy)]
pub enum Show {
    /// The output is only kept in the logs.
    Nothing,
    /// Each task's output is printed whole, when the task ends.
    Whole,
    /// Each task's output is printed whole, in the order of the inputs.
    InOrder,
    /// Lines are printed as they come.
    Lines,
    /// Lines are printed as they come, all to standard output, in a form that another program can take apart.
    Framed(Framing),
}

/// An encoding that carries both streams of a task in one.
#[derive(Clone, Copy)]
pub struct Framing {
    /// What is printed at the start of each attempt.
    pub attempt_start: &'static str,
    /// Returns what is printed for one line. The last line of a stream may have no newline.
    pub encode_line: fn(Stream, &[u8]) -> Vec<u8>,
}
