//! A sweep's inputs from a CSV file: one input for each row, whose values the command names as `{column}`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use outboard_spreadsheet::{Row, Table, TableError, heading_key};

use crate::inputs::Input;
use crate::template;

/// What a spreadsheet saves for a cell whose formula has failed.
const FORMULA_ERRORS: [&str; 7] = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"];

/// The rows of a CSV file, as inputs.
pub struct Columns {
    /// The columns' headings.
    pub headings: Vec<String>,
    /// One input for each row, with a value for each heading.
    pub rows: Vec<Input>,
}

/// What becomes of a value such as `0,5`, which may be a fraction, a number with grouped digits, or a list.
#[derive(Clone, Copy, PartialEq)]
pub enum Commas {
    /// The file is refused, since only its user knows.
    Refuse,
    /// The comma is a decimal comma, and becomes a point.
    Decimal,
    /// The value stays as it is.
    Keep,
}

/// Reads the file at `path` for `command`, which must name some of its columns, and nothing else in braces.
pub fn read(path: &Path, command: &[OsString], commas: Commas) -> Result<Columns> {
    let names = template::names_in_braces(command);
    ensure!(!names.is_empty(), "the command names no column; write a heading in braces, as in --rate {{rate}}");
    read_named(path, &names, commas).with_context(|| format!("cannot read inputs from {}", path.display()))
}

fn read_named(path: &Path, names: &[String], commas: Commas) -> Result<Columns> {
    let keys: Vec<String> = names.iter().map(|name| heading_key(name)).collect();
    let Table { headings, rows } = match Table::read(path, |key| keys.iter().any(|wanted| wanted == key)) {
        Err(error @ TableError::NoHeader) => {
            bail!("the command has {{{}}}, but {error}; check the name, or add a header row", names[0])
        }
        table => table?,
    };
    let mut named_columns = Vec::new();
    for name in names {
        named_columns.extend(find_column(name, &headings)?);
    }
    let rows = rows.into_iter().map(|row| input_of(row, &headings, &named_columns, commas)).collect::<Result<_>>()?;
    Ok(Columns { headings, rows })
}

/// Returns the position of the column that `{name}` stands for, or `None` if those braces are code, such as JSON.
fn find_column(name: &str, headings: &[String]) -> Result<Option<usize>> {
    let key = heading_key(name);
    let mut columns = (0..headings.len()).filter(|&column| heading_key(&headings[column]) == key);
    let found = columns.next();
    ensure!(columns.next().is_none(), "two columns have the heading {name}; rename one");
    // A misspelt name would otherwise reach every task as it stands.
    let is_word = name.starts_with(char::is_alphabetic) && key.chars().all(|c| c.is_alphanumeric() || c == ' ');
    ensure!(
        found.is_some() || !is_word,
        "the command has {{{name}}}, but the columns are {}; check the name, or if the braces are code, put that in a \
         script",
        headings.join(", ")
    );
    Ok(found)
}

fn input_of(Row { line, mut cells }: Row, headings: &[String], named: &[usize], commas: Commas) -> Result<Input> {
    ensure!(
        cells.len() == headings.len(),
        "line {line} has no cell for the column {}; add one, even if it is empty, or remove the line",
        headings[cells.len()]
    );
    for &column in named {
        let cell = &mut cells[column];
        ensure!(
            !FORMULA_ERRORS.contains(&cell.as_str()),
            "line {line} has {cell} for {}; mend the formula of that cell",
            headings[column]
        );
        if commas == Commas::Keep || !is_number_with_comma(cell) {
            continue;
        }
        ensure!(
            commas == Commas::Decimal,
            "line {line} has {cell} for {}; give --commas=decimal to pass it as {}, or --commas=keep to pass \
             it as it is",
            headings[column],
            cell.replace(',', ".")
        );
        *cell = cell.replace(',', ".");
    }
    Ok(cells.into_iter().map(OsString::from).collect())
}

/// Whether `cell` would be a number if its comma were a point.
fn is_number_with_comma(cell: &str) -> bool {
    cell.contains(',') && cell.replace(',', ".").parse::<f64>().is_ok()
}
