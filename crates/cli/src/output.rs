//! What commands print: tables for people, and JSON for programs. Text from servers and other programs is printed
//! without its control characters.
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

/// Prints one line on standard error that names this program, and shows no token.
pub fn note(text: impl AsRef<str>) {
    aside(format!("outboard: {}", printable(&without_tokens(text.as_ref()))));
}

/// Prints `value` as indented JSON.
pub fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints a table with aligned columns.
pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    for text in table_lines(heads, rows) {
        line(text)?;
    }
    Ok(())
}

/// Returns the lines of a table with aligned columns.
pub fn table_lines<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let body = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<[String; N]> = std::iter::once(heads.map(String::from)).chain(body).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let padded =
        |row: &[String; N]| String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")));
    rows.iter().map(|row| padded(row).trim_end().into()).collect()
}

/// Writes a number with its noun, as in "1 GPU" and "2 GPUs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Writes a time like "0.25 ms".
pub fn milliseconds(time: std::time::Duration) -> String {
    format!("{:.2} ms", time.as_secs_f64() * 1e3)
}

/// Replaces the last, unfinished line of standard error, which must be a terminal.
pub fn rewrite_line(text: &str) {
    let _ = write!(std::io::stderr(), "\r\x1b[K{text}");
}
