//! A command with GNU parallel's replacement strings, and with the names of a CSV file's columns in braces.
//!
//! A value is put in once and never scanned again for replacement strings, and no shell runs.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, ensure};
use outboard_spreadsheet::heading_key;

use crate::ids::{SlotIndex, TaskNumber};
use crate::inputs::Input;
use crate::interpreters;
use crate::words::quoted;

/// A job's command, from which each task's own is made.
#[derive(Clone, Debug)]
pub struct Template {
    words: Vec<Vec<Piece>>,
}

/// Returns the source that a column's name stands for, counted from 0.
type SourceNamed<'a> = dyn FnMut(&str) -> Option<usize> + 'a;

/// A piece of one word of the command.
#[derive(Clone, Debug)]
enum Piece {
    Text(Vec<u8>),
    Input(Selection),
    /// `{#}`.
    TaskNumber,
    /// `{%}`.
    SlotNumber,
}

/// What a replacement string takes from a task's input.
#[derive(Clone, Copy, Debug)]
struct Selection {
    /// The source whose value is taken, counted from 0. With `None`, every source's value is.
    source: Option<usize>,
    part: PathPart,
}

/// The part of a value that is taken, when the value is read as a path.
#[derive(Clone, Copy, Debug)]
enum PathPart {
    /// `{}`.
    Whole,
    /// `{.}`.
    NoExtension,
    /// `{/}`.
    Name,
    /// `{//}`.
    Folder,
    /// `{/.}`.
    Stem,
}

/// The endings of a replacement string that take a part of a path. An ending comes before those that it ends with.
const PATH_PARTS: [(&str, PathPart); 4] =
    [("/.", PathPart::Stem), ("//", PathPart::Folder), ("/", PathPart::Name), (".", PathPart::NoExtension)];

/// What `{}` stands for.
const WHOLE_INPUT: Piece = Piece::Input(Selection { source: None, part: PathPart::Whole });

impl Template {
    /// Makes a command that every task runs as it stands.
    pub fn literal(command: &[OsString]) -> Template {
        Template { words: command.iter().map(|word| vec![Piece::Text(word.as_bytes().into())]).collect() }
    }

    /// Reads a command for inputs that have `source_count` values each. The last of those have the headings `columns`.
    ///
    /// With a `marker`, only that text is replaced. If the command has nothing to replace, the input becomes its last
    /// arguments.
    pub fn parse(
        command: &[OsString],
        source_count: usize,
        marker: Option<&str>,
        columns: &[String],
    ) -> Result<Template> {
        ensure!(marker != Some(""), "-I is empty; give the text that stands for the input");
        let mut source_named = |name: &str| {
            let column = columns.iter().position(|heading| heading_key(heading) == heading_key(name))?;
            Some(source_count.checked_sub(columns.len())? + column)
        };
        let mut words: Vec<_> =
            command.iter().map(|word| parse_word(word.as_bytes(), marker, &mut source_named)).collect();
        for piece in words.iter().flatten() {
            if let Piece::Input(Selection { source: Some(source), .. }) = piece {
                ensure!(
                    *source < source_count,
                    "the command has {{{}}}, but the last source of inputs is number {source_count}; \
                     if the braces are meant as they stand, choose another replacement string with -I",
                    source + 1
                );
            }
        }
        if words.iter().flatten().all(|piece| matches!(piece, Piece::Text(_))) {
            words.push(vec![WHOLE_INPUT]);
        }
        Ok(Template { words })
    }

    /// Returns the program, if it is the same for all tasks.
    pub fn program(&self) -> Option<OsString> {
        match &self.words.first()?[..] {
            [Piece::Text(text)] => Some(OsString::from_vec(text.clone())),
            _ => None,
        }
    }

    /// Returns the pieces of the command that are the same for all tasks.
    pub fn fixed_texts(&self) -> Vec<&[u8]> {
        self.words.iter().flatten().filter_map(Piece::text).collect()
    }

    /// Refuses an input that a shell or another interpreter of the command would read as code, and not as text.
    pub fn refuse_inputs_as_code(&self, inputs: &[Input]) -> Result<()> {
        let words: Vec<String> = self.words.iter().map(|word| spell_with_braces(word)).collect();
        for (position, program) in interpreters::code_words(&words) {
            for piece in &self.words[position] {
                let Piece::Input(selection) = piece else { continue };
                for value in inputs.iter().flat_map(|input| selection.values(input)) {
                    ensure!(
                        interpreters::is_plain(value, program),
                        "{program} would read the input {} as code; pass it as an argument, as a shell takes it in \
                         sh -c '... \"$1\"' sh {{}}",
                        quoted(&[OsString::from_vec(value.into())])
                    );
                }
            }
        }
        Ok(())
    }

    /// Returns the command of one task.
    pub fn expand(&self, input: &[OsString], task: TaskNumber, slot: SlotIndex) -> Vec<OsString> {
        let mut command = Vec::new();
        for word in &self.words {
            // A replacement string that is a whole word gives one argument for each value.
            if let [Piece::Input(selection)] = &word[..] {
                command.extend(selection.values(input).into_iter().map(|value| OsString::from_vec(value.into())));
                continue;
            }
            let mut argument = Vec::new();
            for piece in word {
                match piece {
                    Piece::Text(text) => argument.extend(text),
                    Piece::Input(selection) => argument.extend(selection.values(input).join(&b' ')),
                    Piece::TaskNumber => argument.extend(task.to_string().bytes()),
                    // Users count slots from 1.
                    Piece::SlotNumber => argument.extend((slot.0 + 1).to_string().bytes()),
                }
            }
            command.push(OsString::from_vec(argument));
        }
        command
    }
}

impl Piece {
    fn text(&self) -> Option<&[u8]> {
        match self {
            Piece::Text(text) => Some(text),
            _ => None,
        }
    }
}

impl Selection {
    fn values(self, input: &[OsString]) -> Vec<&[u8]> {
        let is_selected = |index: usize| self.source.is_none_or(|source| source == index);
        let selected = input.iter().enumerate().filter(|(index, _)| is_selected(*index));
        selected.map(|(_, value)| self.part.of(value.as_bytes())).collect()
    }
}

impl PathPart {
    fn of(self, value: &[u8]) -> &[u8] {
        let name_start = value.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let dot_in_name = value[name_start..].iter().rposition(|byte| *byte == b'.');
        let stem_end = dot_in_name.map_or(value.len(), |dot| name_start + dot);
        match self {
            PathPart::Whole => value,
            PathPart::NoExtension => &value[..stem_end],
            PathPart::Name => &value[name_start..],
            PathPart::Stem => &value[name_start..stem_end],
            PathPart::Folder if name_start == 0 => b".",
            // The last slash is left out, unless it is the root.
            PathPart::Folder => &value[..(name_start - 1).max(1)],
        }
    }
}

/// Returns what stands in braces in `command` and could be the name of a column.
pub fn names_in_braces(command: &[OsString]) -> Vec<String> {
    let mut names = Vec::new();
    for word in command {
        parse_word(word.as_bytes(), None, &mut |name| {
            names.push(name.to_owned());
            None
        });
    }
    names
}

/// Returns a word with `{}` in place of each replacement string.
fn spell_with_braces(word: &[Piece]) -> String {
    word.iter().map(|piece| String::from_utf8_lossy(piece.text().unwrap_or(b"{}"))).collect()
}

fn parse_word(word: &[u8], marker: Option<&str>, source_named: &mut SourceNamed) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut rest = word;
    while let Some((&byte, after_byte)) = rest.split_first() {
        let follows_dollar = matches!(pieces.last(), Some(Piece::Text(text)) if text.ends_with(b"$"));
        let replacement = match marker {
            Some(marker) => rest.strip_prefix(marker.as_bytes()).map(|after| (WHOLE_INPUT, after)),
            // `${1}` belongs to the script in `sh -c`, and replacing it would have the shell read the input as code.
            None if follows_dollar => None,
            None => parse_braces(rest, source_named),
        };
        if let Some((piece, after)) = replacement {
            pieces.push(piece);
            rest = after;
            continue;
        }
        match pieces.last_mut() {
            Some(Piece::Text(text)) => text.push(byte),
            _ => pieces.push(Piece::Text(vec![byte])),
        }
        rest = after_byte;
    }
    pieces
}

/// Reads the replacement string at the start of `text`, and returns it with the text after it.
fn parse_braces<'a>(text: &'a [u8], source_named: &mut SourceNamed) -> Option<(Piece, &'a [u8])> {
    let text = text.strip_prefix(b"{")?;
    let closing = text.iter().position(|byte| *byte == b'}')?;
    let piece = match &text[..closing] {
        b"#" => Piece::TaskNumber,
        b"%" => Piece::SlotNumber,
        inside => Piece::Input(parse_selection(str::from_utf8(inside).ok()?, source_named)?),
    };
    Some((piece, &text[closing + 1..]))
}

/// Reads what stands between the braces of `{2/.}`, `{file/}` and their like.
fn parse_selection(inside: &str, source_named: &mut SourceNamed) -> Option<Selection> {
    let with_ending = PATH_PARTS.iter().find_map(|(ending, part)| Some((inside.strip_suffix(ending)?, *part)));
    let (name, part) = with_ending.unwrap_or((inside, PathPart::Whole));
    let source = if name.is_empty() {
        None
    } else if name.bytes().all(|byte| byte.is_ascii_digit()) {
        let number: usize = name.parse().ok()?;
        Some(number.checked_sub(1)?)
    } else if name.contains('{') || heading_key(name).is_empty() {
        return None;
    } else {
        Some(source_named(name)?)
    };
    Some(Selection { source, part })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(command: &str, input: &[&str]) -> Vec<OsString> {
        let command: Vec<OsString> = command.split(' ').map(Into::into).collect();
        let input: Vec<OsString> = input.iter().map(Into::into).collect();
        Template::parse(&command, input.len(), None, &[]).unwrap().expand(&input, TaskNumber(7), SlotIndex(1))
    }

    #[test]
    fn paths_are_taken_apart() {
        let command = "{.} {/} {//} {/.}";
        assert_eq!(expanded(command, &["a.b/c.tar.gz"]), ["a.b/c.tar", "c.tar.gz", "a.b", "c.tar"]);
        assert_eq!(expanded(command, &["/a"]), ["/a", "a", "/", "a"]);
        assert_eq!(expanded(command, &[""]), ["", "", ".", ""]);
    }

    #[test]
    fn values_are_never_read_again() {
        assert_eq!(expanded("x{2}-{#}-{%} {} <{}>", &["a b", "{1}"]), ["x{1}-7-2", "a b", "{1}", "<a b {1}>"]);
    }

    #[test]
    fn other_braces_stay_and_the_input_comes_last() {
        assert_eq!(expanded("${1} {print} {0} { }{ ", &["a"]), ["${1}", "{print}", "{0}", "{", "}{", "", "a"]);
    }
}
