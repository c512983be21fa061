//! A command with GNU parallel's replacement strings. A value is put in once and never read again, and no shell runs.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::inputs::Input;
use crate::interpreters;
use crate::report::quoted;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Template(Vec<Vec<Piece>>);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Piece {
    Text(Vec<u8>),
    /// The value of one source, counted from 0, or of all.
    Value(Option<usize>, Part),
    Number,
    Slot,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Part {
    Whole,
    NoExtension,
    Name,
    Folder,
    Stem,
}

impl Piece {
    fn text(&self) -> Option<&[u8]> {
        match self {
            Piece::Text(text) => Some(text),
            _ => None,
        }
    }
}

impl Part {
    fn of(self, value: &[u8]) -> &[u8] {
        let name_at = value.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let dot_at = value[name_at..].iter().rposition(|byte| *byte == b'.').map_or(value.len(), |dot| name_at + dot);
        match self {
            Part::Whole => value,
            Part::NoExtension => &value[..dot_at],
            Part::Name => &value[name_at..],
            Part::Stem => &value[name_at..dot_at],
            Part::Folder if name_at == 0 => b".",
            Part::Folder => &value[..(name_at - 1).max(1)],
        }
    }
}

/// The replacement string at the start of `text`, and its length.
fn braces(text: &[u8]) -> Option<(Piece, usize)> {
    let inside = &text.strip_prefix(b"{")?[..text.iter().position(|byte| *byte == b'}')? - 1];
    let (digits, part) = inside.split_at(inside.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let source = match digits {
        [] => None,
        _ => Some(str::from_utf8(digits).ok()?.parse::<usize>().ok()?.checked_sub(1)?),
    };
    let piece = match part {
        b"" => Piece::Value(source, Part::Whole),
        b"." => Piece::Value(source, Part::NoExtension),
        b"/" => Piece::Value(source, Part::Name),
        b"//" => Piece::Value(source, Part::Folder),
        b"/." => Piece::Value(source, Part::Stem),
        b"#" if source.is_none() => Piece::Number,
        b"%" if source.is_none() => Piece::Slot,
        _ => return None,
    };
    Some((piece, inside.len() + 2))
}

fn pieces(mut word: &[u8], marker: Option<&str>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while let Some((&first, rest)) = word.split_first() {
        let found = match marker {
            Some(marker) => {
                word.starts_with(marker.as_bytes()).then_some((Piece::Value(None, Part::Whole), marker.len()))
            }
            // `${1}` belongs to the script in `sh -c`, and replacing it would have the shell read the input as code.
            None if matches!(pieces.last(), Some(Piece::Text(text)) if text.ends_with(b"$")) => None,
            None => braces(word),
        };
        word = found.as_ref().map_or(rest, |(_, length)| &word[*length..]);
        match (found, pieces.last_mut()) {
            (Some((piece, _)), _) => pieces.push(piece),
            (None, Some(Piece::Text(text))) => text.push(first),
            (None, _) => pieces.push(Piece::Text(vec![first])),
        }
    }
    pieces
}

impl Template {
    /// A command that is run as it stands.
    pub fn literal(command: &[OsString]) -> Template {
        Template(command.iter().map(|word| vec![Piece::Text(word.as_bytes().into())]).collect())
    }

    /// With a `marker`, that alone is replaced. If nothing is, the input becomes the last arguments.
    pub fn parse(command: &[OsString], sources: usize, marker: Option<&str>) -> Result<Template> {
        ensure!(marker != Some(""), "-I is empty; give the text that stands for the input");
        let mut words: Vec<_> = command.iter().map(|word| pieces(word.as_bytes(), marker)).collect();
        for piece in words.iter().flatten() {
            if let Piece::Value(Some(source), _) = piece {
                ensure!(
                    *source < sources,
                    "the command has {{{}}}, but the last source of inputs is number {sources}; \
                     if the braces are meant as they stand, choose another replacement string with -I",
                    source + 1
                );
            }
        }
        if words.iter().flatten().all(|piece| matches!(piece, Piece::Text(_))) {
            words.push(vec![Piece::Value(None, Part::Whole)]);
        }
        Ok(Template(words))
    }

    /// The program, if it is the same for all tasks.
    pub fn program(&self) -> Option<OsString> {
        match &self.0.first()?[..] {
            [Piece::Text(text)] => Some(OsString::from_vec(text.clone())),
            _ => None,
        }
    }

    /// The stretches of the command that are the same for all tasks.
    pub fn fixed_texts(&self) -> Vec<&[u8]> {
        self.0.iter().flatten().filter_map(Piece::text).collect()
    }

    /// Refuses an input that a shell or another interpreter of the command would read as code, and not as text.
    pub fn refuse_inputs_as_code(&self, inputs: &[Input]) -> Result<()> {
        let spell = |word: &Vec<Piece>| {
            word.iter().map(|piece| String::from_utf8_lossy(piece.text().unwrap_or(b"{}"))).collect::<String>()
        };
        let words: Vec<String> = self.0.iter().map(spell).collect();
        for (place, program) in interpreters::code_words(&words) {
            for piece in &self.0[place] {
                let Piece::Value(source, part) = *piece else { continue };
                for value in inputs.iter().flat_map(|input| values(input, source, part)) {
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

    /// The command of one task.
    pub fn expand(&self, input: &[OsString], number: u32, slot: usize) -> Vec<OsString> {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Value(source, part) => values(input, *source, *part).join(&b' '),
            Piece::Number => number.to_string().into(),
            Piece::Slot => slot.to_string().into(),
        };
        let words = self.0.iter().flat_map(|word| match &word[..] {
            [Piece::Value(source, part)] => values(input, *source, *part).into_iter().map(Vec::from).collect(),
            word => vec![word.iter().flat_map(text).collect()],
        });
        words.map(OsString::from_vec).collect()
    }
}

/// A part of the value of one source, or of each.
fn values(input: &[OsString], source: Option<usize>, part: Part) -> Vec<&[u8]> {
    let chosen = input.iter().enumerate().filter(|(index, _)| source.is_none_or(|source| source == *index));
    chosen.map(|(_, value)| part.of(value.as_bytes())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(command: &str, input: &[&str]) -> Vec<OsString> {
        let command: Vec<OsString> = command.split(' ').map(Into::into).collect();
        let input: Vec<OsString> = input.iter().map(Into::into).collect();
        Template::parse(&command, input.len(), None).unwrap().expand(&input, 7, 2)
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
