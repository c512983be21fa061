//! A sweep's inputs: from `:::`, `::::`, files or standard input, combined as GNU parallel combines them.
//!
//! A value is bytes, and is never trimmed, unquoted or expanded.

use std::ffi::{OsStr, OsString};
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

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

fn is_separator(word: &OsString) -> bool {
    matches!(word.as_bytes(), b":::" | b":::+" | b"::::" | b"::::+")
}

/// Splits `words` into the command and its sources, which come after those of `files`. With none, reads standard input.
pub fn gather(words: &[OsString], files: &[PathBuf], null: bool) -> Result<Sweep> {
    let mut parts = words.split(is_separator);
    let command = parts.next().unwrap_or_default().to_vec();
    ensure!(!command.is_empty(), "there is no command; write it like `outboard map -- COMMAND {{}} ::: INPUT...`");
    // Each source, and whether it is paired with the one before.
    let mut sources: Vec<(Vec<OsString>, bool)> = Vec::new();
    for path in files {
        sources.push((read(path, null)?, false));
    }
    for (separator, part) in words.iter().filter(|word| is_separator(word)).zip(parts) {
        ensure!(!part.is_empty(), "nothing follows {}; give at least one input", separator.display());
        let paired = separator.as_bytes().ends_with(b"+");
        if separator.as_bytes().starts_with(b"::::") {
            for path in part {
                sources.push((read(Path::new(path), null)?, paired));
            }
        } else {
            sources.push((part.to_vec(), paired));
        }
    }
    if sources.is_empty() {
        ensure!(
            !std::io::stdin().is_terminal(),
            "there are no inputs; give them after :::, with -a FILE, or in a pipe"
        );
        sources.push((read(Path::new("-"), null)?, false));
    }
    Ok(Sweep { command, sources: sources.len(), inputs: combine(sources)? })
}

fn combine(sources: Vec<(Vec<OsString>, bool)>) -> Result<Vec<Input>> {
    let mut axes: Vec<Vec<Input>> = Vec::new();
    for (values, paired) in sources {
        match axes.last_mut().filter(|_| paired) {
            Some(axis) if axis.len() != values.len() => {
                bail!("sources paired by + have {} and {} inputs; give both as many", axis.len(), values.len())
            }
            Some(axis) => axis.iter_mut().zip(values).for_each(|(input, value)| input.push(value)),
            None => axes.push(values.into_iter().map(|value| vec![value]).collect()),
        }
    }
    axes.iter().try_fold(vec![Input::new()], |inputs, axis| {
        ensure!(
            inputs.len().saturating_mul(axis.len()) <= MAX_TASKS,
            "that is over {MAX_TASKS} tasks; split the sweep"
        );
        Ok(inputs.iter().flat_map(|input| axis.iter().map(|values| [&input[..], values].concat())).collect())
    })
}

fn read(path: &Path, null: bool) -> Result<Vec<OsString>> {
    let (name, bytes) = if path == Path::new("-") {
        let mut bytes = Vec::new();
        ("standard input".into(), std::io::stdin().read_to_end(&mut bytes).map(|_| bytes))
    } else {
        (path.display().to_string(), std::fs::read(path))
    };
    let values =
        bytes.map_err(Into::into).and_then(|bytes| if null { Ok(split(&bytes, b"\0")) } else { lines(&bytes) });
    values.with_context(|| format!("cannot read inputs from {name}"))
}

fn split(bytes: &[u8], separators: &[u8]) -> Vec<OsString> {
    let parts = bytes.split(|byte| separators.contains(byte)).filter(|part| !part.is_empty());
    parts.map(|part| OsString::from_vec(part.into())).collect()
}

/// The lines that are not blank, however the file's maker ends lines and marks its encoding.
fn lines(bytes: &[u8]) -> Result<Vec<OsString>> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok();
        text.filter(|_| odd.is_empty()).map(String::into_bytes).context("it is not valid UTF-16; save it as UTF-8")
    };
    let bytes = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        bytes => bytes.into(),
    };
    ensure!(!bytes.contains(&0), "it holds NUL bytes; give --null if they separate the inputs, or save it as UTF-8");
    // Files that were joined have a mark on later lines too.
    let unmarked = |line: OsString| {
        line.as_bytes().strip_prefix(b"\xef\xbb\xbf").map_or(line.clone(), |it| OsStr::from_bytes(it).into())
    };
    Ok(split(&bytes, b"\r\n")
        .into_iter()
        .map(unmarked)
        .filter(|line| !line.as_bytes().trim_ascii().is_empty())
        .collect())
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
        for words in [vec![], vec!["".into()], vec!["a".into(), "".into(), OsString::from_vec(vec![0xff])]] {
            assert_eq!(unpack(&pack(&words)), words);
        }
    }
}
