//! A sweep's inputs: from `:::`, `::::`, files or standard input, combined as GNU parallel combines them.
//!
//! A value is never trimmed, unquoted or expanded. Lines are text, and any other value is bytes.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_base::text::{self, DecodeError};

/// One task's input: a value from each source.
pub type Input = Vec<OsString>;

/// The most tasks in a sweep. Products grow quickly, and all tasks are held in memory.
const MAX_TASKS: usize = 10_000_000;
/// The file name that stands for standard input.
const STANDARD_INPUT: &str = "-";

/// A command, and the inputs to run it with.
pub struct Sweep {
    /// The command, with its replacement strings.
    pub command: Vec<OsString>,
    /// One input for each task. There is at least one.
    pub inputs: Vec<Input>,
    /// How many values each input has.
    pub source_count: usize,
}

/// What ends each value in a file of inputs.
#[derive(Clone, Copy)]
pub enum Delimiter {
    /// LF, CRLF or CR.
    Newline,
    /// A NUL, as from `find -print0`.
    Nul,
}

/// One list of values.
struct Source {
    /// What messages call the source.
    name: String,
    /// The values. A blank line is `None`, so that the lines after it keep their numbers.
    values: Vec<Option<OsString>>,
}

/// Whether `word` begins a source of inputs.
pub fn is_separator(word: &OsString) -> bool {
    matches!(word.as_bytes(), b":::" | b":::+" | b"::::" | b"::::+")
}

/// Returns the command: those of `words` that come before the first source.
pub fn command_in(words: &[OsString]) -> Result<&[OsString]> {
    let command = words.split(is_separator).next().unwrap_or_default();
    ensure!(!command.is_empty(), "there is no command; write it like `outboard map -- COMMAND {{}} ::: INPUT...`");
    Ok(command)
}

/// Splits `words` into the command and its sources, and combines the sources into inputs.
///
/// The sources in `files` come before those in `words`, and the `rows` of a CSV file come last. If there is no source
/// at all, standard input is read.
pub fn gather(words: &[OsString], files: &[PathBuf], delimiter: Delimiter, rows: Option<Vec<Input>>) -> Result<Sweep> {
    let command = command_in(words)?.to_vec();
    let parts = words.split(is_separator).skip(1);

    // The sources of one group are paired, and the groups are multiplied.
    let mut groups: Vec<Vec<Source>> = Vec::new();
    for path in files {
        groups.push(vec![read_source(path, delimiter)?]);
    }
    let separators = words.iter().filter(|word| is_separator(word));
    for (separator, arguments) in separators.zip(parts) {
        let is_paired = separator.as_bytes().ends_with(b"+");
        for source in sources_after(separator, arguments, delimiter)? {
            match groups.last_mut() {
                Some(group) if is_paired => group.push(source),
                _ => groups.push(vec![source]),
            }
        }
    }
    if groups.is_empty() && rows.is_none() {
        ensure!(!io::stdin().is_terminal(), "there are no inputs; give them after :::, with -a FILE, or in a pipe");
        groups.push(vec![read_source(Path::new(STANDARD_INPUT), delimiter)?]);
    }

    let mut axes = groups.iter().map(|group| pair(group)).collect::<Result<Vec<_>>>()?;
    axes.extend(rows);
    let inputs = multiply(&axes)?;
    Ok(Sweep { command, source_count: inputs.first().map_or(0, Vec::len), inputs })
}

/// Returns the sources that one separator brings: one for each file after `::::`, or the one list after `:::`.
fn sources_after(separator: &OsStr, arguments: &[OsString], delimiter: Delimiter) -> Result<Vec<Source>> {
    ensure!(!arguments.is_empty(), "nothing follows {}; give at least one input", separator.display());
    if separator.as_bytes().starts_with(b"::::") {
        return arguments.iter().map(|path| read_source(Path::new(path), delimiter)).collect();
    }
    let name = format!("the list after {}", separator.display());
    Ok(vec![Source { name, values: arguments.iter().cloned().map(Some).collect() }])
}

/// Pairs sources line by line. A line that is blank in all of them is skipped.
fn pair(sources: &[Source]) -> Result<Vec<Input>> {
    let line_count = sources.iter().map(|source| source.values.len()).max().unwrap_or(0);
    let mut inputs = Vec::new();
    for line in 0..line_count {
        let value_of = |source: &Source| source.values.get(line).cloned().flatten();
        let input: Input = sources.iter().filter_map(value_of).collect();
        if input.len() == sources.len() {
            inputs.push(input);
        } else if !input.is_empty() {
            return Err(unpaired_line(sources, line));
        }
    }
    Ok(inputs)
}

/// Returns the error for a line that only some of the paired `sources` have a value on.
fn unpaired_line(sources: &[Source], line: usize) -> anyhow::Error {
    let lacking = sources.iter().find(|source| !matches!(source.values.get(line), Some(Some(_))));
    if let Some(source) = lacking
        && line < source.values.len()
    {
        return anyhow!(
            "line {} of {} is blank, and is paired by + with an input; fill it in, or remove that line from both",
            line + 1,
            source.name
        );
    }
    let counts: Vec<String> = sources.iter().map(|source| source.values.iter().flatten().count().to_string()).collect();
    anyhow!("sources paired by + have {} inputs; give each as many", counts.join(" and "))
}

/// Returns every combination of one input from each axis.
fn multiply(axes: &[Vec<Input>]) -> Result<Vec<Input>> {
    let mut inputs = vec![Input::new()];
    for axis in axes {
        if inputs.len().saturating_mul(axis.len()) > MAX_TASKS {
            bail!("that is over {MAX_TASKS} tasks; split the sweep");
        }
        let mut longer_inputs = Vec::new();
        for input in &inputs {
            longer_inputs.extend(axis.iter().map(|values| [&input[..], values].concat()));
        }
        inputs = longer_inputs;
    }
    Ok(inputs)
}

fn read_source(path: &Path, delimiter: Delimiter) -> Result<Source> {
    let name = if path == Path::new(STANDARD_INPUT) { "standard input".into() } else { path.display().to_string() };
    let mut values = read_values(path, delimiter).with_context(|| format!("cannot read inputs from {name}"))?;
    while values.last() == Some(&None) {
        values.pop();
    }
    ensure!(!values.is_empty(), "there are no inputs in {name}; check the command that makes the list");
    Ok(Source { name, values })
}

fn read_values(path: &Path, delimiter: Delimiter) -> Result<Vec<Option<OsString>>> {
    let mut bytes = Vec::new();
    if path == Path::new(STANDARD_INPUT) {
        io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(path)?;
    }
    match delimiter {
        Delimiter::Newline => split_lines(&bytes),
        Delimiter::Nul => Ok(split_at_nuls(&bytes)),
    }
}

fn split_at_nuls(bytes: &[u8]) -> Vec<Option<OsString>> {
    bytes.split(|byte| *byte == 0).map(|part| (!part.is_empty()).then(|| OsStr::from_bytes(part).into())).collect()
}

fn split_lines(bytes: &[u8]) -> Result<Vec<Option<OsString>>> {
    let text = text::decode(bytes).map_err(|error| match error {
        DecodeError::Nul => anyhow!("{error}, or give --null if they separate the inputs"),
        DecodeError::Malformed { .. } => anyhow!("{error}, or for names in other bytes use `find -print0` and --null"),
    })?;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    Ok(lines.map(|line| (!line.trim().is_empty()).then(|| line.into())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gathered(line: &str) -> Result<Vec<String>, String> {
        let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        let sweep = gather(&words, &[], Delimiter::Newline, None).map_err(|error| error.to_string())?;
        Ok(sweep.inputs.iter().map(|input| input.join(OsStr::new("")).into_string().unwrap()).collect())
    }

    #[test]
    fn sources_multiply_and_pluses_pair() {
        assert_eq!(gathered("x ::: a b ::: 1 2").unwrap(), ["a1", "a2", "b1", "b2"]);
        assert_eq!(gathered("x ::: a b :::+ 1 2 ::: y z").unwrap(), ["a1y", "a1z", "b2y", "b2z"]);
        assert!(gathered("x ::: a b :::+ 1").unwrap_err().contains("2 and 1 inputs"));
    }
}
