//! A sweep's inputs: from `:::`, `::::`, files or standard input, combined as GNU parallel combines them.
//!
//! A value is never trimmed, unquoted or expanded. Lines are text, and any other value is bytes.

use std::ffi::{OsStr, OsString};
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use outboard_base::text::{self, DecodeError};

/// One task's input: a value from each source.
pub type Input = Vec<OsString>;

/// Products grow quickly, and all tasks are held in memory.
const MAX_TASKS: usize = 10_000_000;

pub struct Sweep {
    pub command: Vec<OsString>,
    pub inputs: Vec<Input>,
    /// How many values each input has.
    pub sources: usize,
}

/// One list of values.
struct Source {
    /// For messages.
    name: String,
    /// A blank line is `None`, so that the lines after it keep their places.
    values: Vec<Option<OsString>>,
}

/// Whether `word` begins a source of inputs.
pub fn is_separator(word: &OsString) -> bool {
    matches!(word.as_bytes(), b":::" | b":::+" | b"::::" | b"::::+")
}

/// Splits `words` into the command and its sources, which come after those of `files`. With none, reads standard input.
/// There is at least one input.
pub fn gather(words: &[OsString], files: &[PathBuf], null: bool) -> Result<Sweep> {
    let mut parts = words.split(is_separator);
    let command = parts.next().unwrap_or_default().to_vec();
    ensure!(!command.is_empty(), "there is no command; write it like `outboard map -- COMMAND {{}} ::: INPUT...`");
    // The sources of one group are paired, and the groups are multiplied.
    let mut groups: Vec<Vec<Source>> = Vec::new();
    for path in files {
        groups.push(vec![read(path, null)?]);
    }
    for (separator, part) in words.iter().filter(|word| is_separator(word)).zip(parts) {
        ensure!(!part.is_empty(), "nothing follows {}; give at least one input", separator.display());
        let sources = if separator.as_bytes().starts_with(b"::::") {
            part.iter().map(|path| read(Path::new(path), null)).collect::<Result<_>>()?
        } else {
            let name = format!("the list after {}", separator.display());
            vec![Source { name, values: part.iter().cloned().map(Some).collect() }]
        };
        for source in sources {
            match groups.last_mut() {
                Some(group) if separator.as_bytes().ends_with(b"+") => group.push(source),
                _ => groups.push(vec![source]),
            }
        }
    }
    if groups.is_empty() {
        ensure!(
            !std::io::stdin().is_terminal(),
            "there are no inputs; give them after :::, with -a FILE, or in a pipe"
        );
        groups.push(vec![read(Path::new("-"), null)?]);
    }
    let axes = groups.iter().map(|group| pair(group)).collect::<Result<Vec<_>>>()?;
    Ok(Sweep { command, sources: groups.iter().map(Vec::len).sum(), inputs: multiply(&axes)? })
}

/// Pairs sources line by line. A line that is blank in all of them is skipped.
fn pair(sources: &[Source]) -> Result<Vec<Input>> {
    let line_count = sources.iter().map(|source| source.values.len()).max().unwrap_or(0);
    let mut inputs = Vec::new();
    for line in 0..line_count {
        let input: Input = sources.iter().filter_map(|source| source.values.get(line)?.clone()).collect();
        match sources.iter().find(|source| !matches!(source.values.get(line), Some(Some(_)))) {
            None => inputs.push(input),
            Some(_) if input.is_empty() => {}
            Some(lacking) if line < lacking.values.len() => bail!(
                "line {} of {} is blank, and is paired by + with an input; fill it in, or remove that line from both",
                line + 1,
                lacking.name
            ),
            Some(_) => {
                let counts = sources.iter().map(|source| source.values.iter().flatten().count().to_string());
                bail!("sources paired by + have {} inputs; give each as many", Vec::from_iter(counts).join(" and "))
            }
        }
    }
    Ok(inputs)
}

/// Every combination of one input from each axis.
fn multiply(axes: &[Vec<Input>]) -> Result<Vec<Input>> {
    axes.iter().try_fold(vec![Input::new()], |inputs, axis| {
        ensure!(
            inputs.len().saturating_mul(axis.len()) <= MAX_TASKS,
            "that is over {MAX_TASKS} tasks; split the sweep"
        );
        Ok(inputs.iter().flat_map(|input| axis.iter().map(|values| [&input[..], values].concat())).collect())
    })
}

fn read(path: &Path, null: bool) -> Result<Source> {
    let (name, bytes) = if path == Path::new("-") {
        let mut bytes = Vec::new();
        ("standard input".into(), std::io::stdin().read_to_end(&mut bytes).map(|_| bytes))
    } else {
        (path.display().to_string(), std::fs::read(path))
    };
    let values = bytes.map_err(Into::into).and_then(|bytes| if null { Ok(strings(&bytes)) } else { lines(&bytes) });
    let mut values = values.with_context(|| format!("cannot read inputs from {name}"))?;
    while values.last() == Some(&None) {
        values.pop();
    }
    ensure!(!values.is_empty(), "there are no inputs in {name}; check the command that makes the list");
    Ok(Source { name, values })
}

/// The strings between NULs.
fn strings(bytes: &[u8]) -> Vec<Option<OsString>> {
    bytes.split(|byte| *byte == 0).map(|part| (!part.is_empty()).then(|| OsStr::from_bytes(part).into())).collect()
}

/// The lines, whether they end in LF, CRLF or CR.
fn lines(bytes: &[u8]) -> Result<Vec<Option<OsString>>> {
    let text = text::decode(bytes).map_err(|error| match error {
        DecodeError::Nul => anyhow!("{error}, or give --null if they separate the inputs"),
        DecodeError::Malformed { .. } => anyhow!("{error}, or for names in other bytes use `find -print0` and --null"),
    })?;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    Ok(lines.map(|line| (!line.trim().is_empty()).then(|| line.into())).collect())
}

/// Words as one string of bytes. Each ends with a NUL, which no argument can hold.
pub fn pack(words: &[OsString]) -> Vec<u8> {
    words.iter().flat_map(|word| word.as_bytes().iter().copied().chain([0])).collect()
}

pub fn unpack(bytes: &[u8]) -> Vec<OsString> {
    bytes.split_inclusive(|byte| *byte == 0).map(|word| OsStr::from_bytes(&word[..word.len() - 1]).into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gathered(line: &str) -> Result<Vec<String>, String> {
        let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        let sweep = gather(&words, &[], false).map_err(|error| error.to_string())?;
        Ok(sweep.inputs.iter().map(|input| input.join(OsStr::new("")).into_string().unwrap()).collect())
    }

    #[test]
    fn sources_multiply_and_pluses_pair() {
        assert_eq!(gathered("x ::: a b ::: 1 2").unwrap(), ["a1", "a2", "b1", "b2"]);
        assert_eq!(gathered("x ::: a b :::+ 1 2 ::: y z").unwrap(), ["a1y", "a1z", "b2y", "b2z"]);
        assert!(gathered("x ::: a b :::+ 1").unwrap_err().contains("2 and 1 inputs"));
    }

    #[test]
    fn packing_keeps_empty_words() {
        for words in [vec![], vec!["".into()], vec!["a".into(), "".into(), OsStr::from_bytes(&[0xff]).into()]] {
            assert_eq!(unpack(&pack(&words)), words);
        }
    }
}
