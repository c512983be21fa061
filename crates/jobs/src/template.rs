//! A command with GNU parallel's replacement strings.
//!
//! A value is put in once and never scanned again for replacement strings, and no shell runs.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, ensure};

use crate::ids::{SlotIndex, TaskNumber};
use crate::inputs::Input;
use crate::interpreters;
use crate::words::quoted;

/// A job's command, from which each task's own is made.
#[derive(Clone, Debug)]
pub struct Template {
    words: Vec<Vec<Piece>>,
}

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

/// What `{}` stands for.
const WHOLE_INPUT: Piece = Piece::Input(Selection { source: None, part: PathPart::Whole });

impl Template {
    /// Makes a command that every task runs as it stands.
    pub fn literal(command: &[OsString]) -> Template {
        Template { words: command.iter().map(|word| vec![Piece::Text(word.as_bytes().into())]).collect() }
    }

    /// Reads a command for inputs that have `source_count` values each.
    ///
    /// With a `marker`, only that text is replaced. If the command has nothing to replace, the input becomes its last
    /// arguments.
    pub fn parse(command: &[OsString], source_count: usize, marker: Option<&str>) -> Result<Template> {
        ensure!(marker != Some(""), "-I is empty; give the text that stands for the input");
        let mut words: Vec<_> = command.iter().map(|word| parse_word(word.as_bytes(), marker)).collect();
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

/// Returns a word with `{}` in place of each replacement string.
fn spell_with_braces(word: &[Piece]) -> String {
    word.iter().map(|piece| String::from_utf8_lossy(piece.text().unwrap_or(b"{}"))).collect()
}

fn parse_word(word: &[u8], marker: Option<&str>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut rest = word;
    while let Some((&byte, after_byte)) = rest.split_first() {
        let follows_dollar = matches!(pieces.last(), Some(Piece::Text(text)) if text.ends_with(b"$"));
        let replacement = match marker {
            Some(marker) => rest.strip_prefix(marker.as_bytes()).map(|after| (WHOLE_INPUT, after)),
            // `${1}` belongs to the script in `sh -c`, and replacing it would have the shell read the input as code.
            None if follows_dollar => None,
            None => parse_braces(rest),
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
fn parse_braces(text: &[u8]) -> Option<(Piece, &[u8])> {
    let text = text.strip_prefix(b"{")?;
    let closing = text.iter().position(|byte| *byte == b'}')?;
    let piece = match &text[..closing] {
        b"#" => Piece::TaskNumber,
        b"%" => Piece::SlotNumber,
        inside => Piece::Input(parse_selection(inside)?),
    };
    Some((piece, &text[closing + 1..]))
}

/// Reads what stands between the braces of `{2/.}` and its like.
fn parse_selection(inside: &[u8]) -> Option<Selection> {
    let digit_count = inside.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (digits, part) = inside.split_at(digit_count);
    let source = if digits.is_empty() {
        None
    } else {
        let number: usize = str::from_utf8(digits).ok()?.parse().ok()?;
        Some(number.checked_sub(1)?)
    };
    let part = match part {
        b"" => PathPart::Whole,
        b"." => PathPart::NoExtension,
        b"/" => PathPart::Name,
        b"//" => PathPart::Folder,
        b"/." => PathPart::Stem,
        _ => return None,
    };
    Some(Selection { source, part })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(command: &str, input: &[&str]) -> Vec<OsString> {
        let command: Vec<OsString> = command.split(' ').map(Into::into).collect();
        let input: Vec<OsString> = input.iter().map(Into::into).collect();
        Template::parse(&command, input.len(), None).unwrap().expand(&input, TaskNumber(7), SlotIndex(1))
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
