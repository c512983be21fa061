//! Reading a table with a header row. The caller says which headings it is after, and those tell both where the header
//! is and what separates the cells.

use std::cmp::Reverse;
use std::io::{self, Read};
use std::path::Path;

use outboard_base::text::{self, DecodeError};

/// The separators that spreadsheets write. If a header fits several equally well, the first is taken.
const SEPARATORS: [u8; 3] = *b",;\t";
/// The header is looked for in so many rows, not counting empty ones.
const MAX_HEADER_ROW: usize = 50;
/// A last row that is added to each text, and that no text can hold. A quote that is left open swallows it.
const END_MARK: &str = "\0";

/// The columns of a file that have a heading.
#[derive(Debug, PartialEq)]
pub struct Table {
    /// The headings, as they are written.
    pub headings: Vec<String>,
    /// The rows below the header that are not empty. There is at least one.
    pub rows: Vec<Row>,
}

/// One row of a table.
#[derive(Debug, PartialEq)]
pub struct Row {
    /// The line of the file on which the row starts, counted from 1.
    pub line: usize,
    /// A cell for each heading, without the spaces around it. A row that ends early has fewer.
    pub cells: Vec<String>,
}

/// Why a file is not a table.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is not text.
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The file is a zip archive, as the spreadsheets' own formats are.
    #[error("it is a workbook or an archive; save the sheet as CSV")]
    Workbook,
    /// No row has a heading that the caller is after.
    #[error("none of its first {MAX_HEADER_ROW} rows has such a heading")]
    NoHeader,
    /// Nothing follows the header.
    #[error("it has no rows below its header; add some")]
    NoRows,
    /// The row that starts on this line has a quote that is never closed.
    #[error("a quote on line {0} is never closed; close it, or write a quote inside a cell as \"\"")]
    OpenQuote(usize),
    /// The row that starts on this line has a value beyond the last heading.
    #[error("line {0} has more cells than the header; quote a cell that holds the separator, or add a heading")]
    LongRow(usize),
}

/// Returns the form in which headings are compared: in lower case, with one space for any run of spaces, `_` and `-`.
pub fn heading_key(heading: &str) -> String {
    let heading = heading.to_lowercase().replace(['_', '-'], " ");
    heading.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Table {
    /// Reads the file at `path`, where `-` is standard input. `is_wanted` recognises a [`heading_key`] of the header.
    pub fn read(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Table, TableError> {
        let mut bytes = Vec::new();
        if path == Path::new("-") {
            io::stdin().read_to_end(&mut bytes)?;
        } else {
            bytes = std::fs::read(path)?;
        }
        if bytes.starts_with(b"PK\x03\x04") {
            return Err(TableError::Workbook);
        }
        Table::parse(&text::decode(&bytes)?, is_wanted)
    }

    fn parse(text: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Table, TableError> {
        let text = format!("{}\n{END_MARK}", text.replace("\r\n", "\n").replace('\r', "\n"));
        let (separator, header) = find_header(&text, is_wanted).ok_or(TableError::NoHeader)?;
        let width = header.cells.iter().rposition(|heading| !heading.is_empty()).map_or(0, |last| last + 1);
        let headings = under_headings(header.cells.clone(), &header);

        let mut rows = Vec::new();
        for row in rows_of(&text, separator).skip_while(|row| row.line < header.line) {
            // Files that were joined with `cat` keep the header of each.
            if row.cells == [END_MARK] || row.cells == header.cells && !is_unclosed(&row) {
                continue;
            }
            if is_unclosed(&row) {
                return Err(TableError::OpenQuote(row.line));
            }
            if row.cells.iter().skip(width).any(|cell| !cell.is_empty()) {
                return Err(TableError::LongRow(row.line));
            }
            rows.push(Row { line: row.line, cells: under_headings(row.cells, &header) });
        }
        if rows.is_empty() {
            return Err(TableError::NoRows);
        }
        Ok(Table { headings, rows })
    }
}

/// Returns the separator and the header. A title may hold a wanted word too, so the row with the most headings wins.
fn find_header(text: &str, is_wanted: impl Fn(&str) -> bool) -> Option<(u8, Row)> {
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        for row in rows_of(text, separator).take(MAX_HEADER_ROW) {
            if row.cells.iter().any(|cell| is_wanted(&heading_key(cell))) {
                candidates.push((separator, row));
            }
        }
    }
    let heading_count = |row: &Row| row.cells.iter().filter(|cell| !cell.is_empty()).count();
    candidates.into_iter().min_by_key(|(_, row)| (Reverse(heading_count(row)), row.line))
}

/// Returns the rows of `text` that are not empty, with all their cells.
fn rows_of(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    // A flexible reader of valid UTF-8 in memory has no way to fail.
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    records.filter(|record| record.iter().any(|cell| !cell.is_empty())).filter_map(|record| {
        // A record's position is before the blank lines that lead up to it.
        let start = record.position()?;
        let blank_lines = text.as_bytes()[start.byte() as usize..].iter().take_while(|byte| **byte == b'\n').count();
        Some(Row { line: start.line() as usize + blank_lines, cells: record.iter().map(String::from).collect() })
    })
}

fn is_unclosed(row: &Row) -> bool {
    row.cells.last().is_some_and(|cell| cell.ends_with(END_MARK))
}

/// Drops the cells of the columns that have no heading, such as a margin or the index that pandas writes.
fn under_headings(cells: Vec<String>, header: &Row) -> Vec<String> {
    let columns = cells.into_iter().zip(&header.cells);
    columns.filter(|(_, heading)| !heading.is_empty()).map(|(cell, _)| cell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Result<Table, String> {
        Table::parse(text, |key| key == "learning rate").map_err(|error| error.to_string())
    }

    #[test]
    fn the_ways_of_saving_a_table_give_the_same_cells() {
        for text in [
            "learning rate,note\n0.1,\"a, b; c\"\n2,x",
            "Learning_Rate;note\r\n0.1;\"a, b; c\"\r\n2;x\r\n",
            "LEARNING-RATE\tnote\r0.1\ta, b; c\r2\tx\r",
            "sep=;\nLearning rate;;\n\n;;\n learning rate ; note;\n0.1 ;\"a, b; c\";\n;;\n2; x;\n\n",
            ",learning rate,note\n0,0.1,\"a, b; c\"\n,learning rate,note\n1,2,x\n",
        ] {
            let table = parsed(text).unwrap();
            let cells: Vec<_> = table.rows.iter().map(|row| row.cells.clone()).collect();
            assert_eq!(cells, [["0.1", "a, b; c"], ["2", "x"]], "{text}");
            assert_eq!(Vec::from_iter(table.headings.iter().map(|it| heading_key(it))), ["learning rate", "note"]);
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (text, fault) in [
            ("rate\n1\n", "such a heading"),
            ("learning rate\n\n", "no rows"),
            ("learning rate,b\r\n\r\n1,\"two\r\nlines\"\r\n\r\n0,1,2\r\n", "line 6 has more cells"),
            ("learning rate,b\n1,2\n3,\"open\n5,6\n", "quote on line 3"),
        ] {
            let error = parsed(text).unwrap_err();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }
}
