//! A list of people in a CSV file, each with the limits of their token.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use outboard_protocol::control::tokens::Limits;
use outboard_server::tokens::check_name;
use outboard_server::tokens::limits::{parse_expiry, parse_gpus, parse_memory, parse_reserve, parse_weight};
use outboard_spreadsheet::{Row, Table, TableError, heading_key};
use unicode_normalization::UnicodeNormalization;

/// The most people in one list. Their tokens are stored by one request, whose size is limited.
const MAX_PEOPLE: usize = 1000;
/// The headings of a column of names. Of several such columns, the one that comes first here is taken.
const NAME_HEADINGS: [&str; 7] = ["username", "user name", "login", "user", "tenant", "name", "full name"];
/// The headings of a column of email addresses, which are the names if no other column is.
const EMAIL_HEADINGS: [&str; 4] = ["email", "e mail", "email address", "e mail address"];
const GPU_HEADINGS: [&str; 1] = ["gpus"];
const RESERVE_HEADINGS: [&str; 1] = ["reserve"];
/// The words by which a heading names each limit. Any heading with such a word counts, as a limit that went unnoticed
/// would give people more than was meant.
const MEMORY_WORDS: [&str; 3] = ["memory", "mem", "vram"];
const WEIGHT_WORDS: [&str; 1] = ["weight"];
const EXPIRY_WORDS: [&str; 5] = ["expires", "expire", "expiry", "expiration", "until"];

/// What stands in the place of a name in a row that sums up the others.
const SUMMARY_LABELS: [&str; 5] = ["total", "totals", "grand total", "sum", "average"];

/// One person who is to get a token.
pub struct Person {
    /// The tenant's name.
    pub name: String,
    /// The person's email address, if the list has a column of those.
    pub email: Option<String>,
    /// The token's limits.
    pub limits: Limits,
}

/// The positions of the columns that are read.
struct Columns {
    name: usize,
    email: Option<usize>,
    memory: Option<usize>,
    weight: Option<usize>,
    gpus: Option<usize>,
    reserve: Option<usize>,
    expires: Option<usize>,
}

/// Reads the list at `path`. A limit whose cell is empty or missing is taken from `defaults`.
pub fn read(path: &Path, defaults: &Limits) -> Result<Vec<Person>> {
    read_people(path, defaults).with_context(|| format!("cannot read people from {}", path.display()))
}

fn read_people(path: &Path, defaults: &Limits) -> Result<Vec<Person>> {
    let table = match Table::read(path, |key| NAME_HEADINGS.contains(&key) || EMAIL_HEADINGS.contains(&key)) {
        Err(TableError::NoHeader) => bail!("it has no column headed name, username or email; add a header row"),
        table => table?,
    };
    ensure!(table.rows.len() <= MAX_PEOPLE, "it lists over {MAX_PEOPLE} people; split it");
    let columns = Columns::find(&table.headings)?;

    let mut people = Vec::new();
    let mut lines_by_name = HashMap::new();
    for row in &table.rows {
        let person = columns.person_in(row, defaults).with_context(|| format!("line {}", row.line))?;
        if let Some(first) = lines_by_name.insert(person.name.to_lowercase(), row.line) {
            bail!("lines {first} and {} both name {}; give each person a name of their own", row.line, person.name);
        }
        people.push(person);
    }
    let unused = columns.unused(&table.headings);
    if !unused.is_empty() {
        crate::output::note(format!("these columns of {} are not used: {}", path.display(), unused.join(", ")));
    }
    Ok(people)
}

impl Columns {
    fn find(headings: &[String]) -> Result<Columns> {
        let keys: Vec<String> = headings.iter().map(|heading| heading_key(heading)).collect();
        let headed = |wanted: &[&str]| wanted.iter().find_map(|heading| keys.iter().position(|key| key == heading));
        let with_word = |words: &[&str]| {
            let has_word = |key: &str| key.split(|c: char| !c.is_alphabetic()).any(|word| words.contains(&word));
            match Vec::from_iter((0..keys.len()).filter(|&column| has_word(&keys[column])))[..] {
                [] => Ok(None),
                [column] => Ok(Some(column)),
                [one, other, ..] => {
                    bail!(
                        "the columns {} and {} both give the {}; rename one",
                        headings[one],
                        headings[other],
                        words[0]
                    )
                }
            }
        };
        let email = headed(&EMAIL_HEADINGS);
        Ok(Columns {
            name: headed(&NAME_HEADINGS).or(email).context("it has no column of names; add one")?,
            email,
            memory: with_word(&MEMORY_WORDS)?,
            weight: with_word(&WEIGHT_WORDS)?,
            gpus: headed(&GPU_HEADINGS),
            reserve: headed(&RESERVE_HEADINGS),
            expires: with_word(&EXPIRY_WORDS)?,
        })
    }

    fn unused<'a>(&self, headings: &'a [String]) -> Vec<&'a str> {
        let used = [Some(self.name), self.email, self.memory, self.weight, self.gpus, self.reserve, self.expires];
        let unused = (0..headings.len()).filter(|column| !used.contains(&Some(*column)));
        unused.map(|column| headings[column].as_str()).collect()
    }

    fn person_in(&self, row: &Row, defaults: &Limits) -> Result<Person> {
        let name = parse_cell(row, Some(self.name), parse_name)?;
        Ok(Person {
            name: name.context("the name is empty; fill it in, or remove the line")?,
            email: self.email.map(|column| row.cells.get(column).cloned().unwrap_or_default()),
            limits: Limits {
                memory: parse_cell(row, self.memory, parse_memory)?.or(defaults.memory.clone()),
                weight: parse_cell(row, self.weight, parse_weight)?.or(defaults.weight),
                // In a list of students, a column with this name means something else.
                class: defaults.class,
                max_gpus: parse_cell(row, self.gpus, parse_gpus)?.or(defaults.max_gpus),
                reserve: parse_cell(row, self.reserve, parse_reserve)?.or(defaults.reserve.clone()),
                mps: defaults.mps,
                expires: parse_cell(row, self.expires, parse_expiry)?.or(defaults.expires),
            },
        })
    }
}

/// Reads the cell of `row` in `column`. Returns `None` if there is no such cell, or if it is empty.
fn parse_cell<T>(row: &Row, column: Option<usize>, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    let cell = column.and_then(|column| row.cells.get(column)).filter(|cell| !cell.is_empty());
    cell.map(|cell| parse(cell).with_context(|| format!("\"{cell}\""))).transpose()
}

/// Returns the tenant's name for a person's name, with `-` for spaces and without apostrophes.
fn parse_name(text: &str) -> Result<String> {
    // Some programs save an accent as a character of its own, which is no letter.
    let text: String = text.nfc().collect();
    let name = text.replace(['\'', '’'], "").split_whitespace().collect::<Vec<_>>().join("-");
    ensure!(!SUMMARY_LABELS.contains(&heading_key(&name).as_str()), "that row sums up, and is no person; remove it");
    check_name(&name)?;
    Ok(name)
}
