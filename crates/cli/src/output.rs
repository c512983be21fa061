//! What commands print: tables for people and JSON for programs. What others wrote stays text in both.
//!
//! Commands print through here, since `println!` and `eprintln!` panic when the reader has gone.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use outboard_base::text::{printable, without_tokens};

/// Prints `text` and a newline. A reader that has gone, such as `head`, is no error.
pub fn line(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Prints `text` and a newline on standard error. If that fails, there is nowhere left to say so.
pub fn aside(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// One line on standard error that names the program, and shows no token.
pub fn note(text: impl AsRef<str>) {
    aside(format!("outboard: {}", printable(&without_tokens(text.as_ref()))));
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    table_lines(heads, rows).iter().try_for_each(line)
}

pub fn table_lines<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let body = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<[String; N]> = std::iter::once(heads.map(String::from)).chain(body).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let padded =
        |row: &[String; N]| String::from_iter(row.iter().zip(widths).map(|(it, width)| format!("{it:width$}  ")));
    rows.iter().map(|row| padded(row).trim_end().into()).collect()
}

/// "1 GPU", "2 GPUs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn milliseconds(time: std::time::Duration) -> String {
    format!("{:.2} ms", time.as_secs_f64() * 1e3)
}
