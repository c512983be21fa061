//! Other people's text: decoding it, and making it safe to show or to hand to a shell.

/// Why a file's bytes are not text. The message does not quote the text, which could hold a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    /// The bytes are in another encoding, such as Windows-1252, or are cut short.
    #[error("line {line} is not valid {encoding}; save it as UTF-8")]
    Malformed {
        /// The first line that is wrong, counted from 1.
        line: usize,
        /// The encoding that the byte-order mark names, or else UTF-8.
        encoding: &'static str,
    },
    /// The bytes hold the character NUL, which no text has.
    #[error("it holds NUL bytes, as UTF-16 without a byte-order mark does; save it as UTF-8")]
    Nul,
}

/// Decodes a file that a user wrote: UTF-8, or UTF-16 with a byte-order mark. Line endings stay as they are.
pub fn decode(bytes: &[u8]) -> Result<String, DecodeError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(DecodeError::Nul);
    }
    if is_malformed {
        let valid_start = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(DecodeError::Malformed { line: valid_start.split('\n').count(), encoding: encoding.name() });
    }
    // Files that were joined with `cat` keep the mark of each.
    Ok(text.replace("\n\u{feff}", "\n"))
}

/// Returns `text` with its control characters spelt out, so that others' text cannot forge a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        let changes_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || changes_layout {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// Returns `text` with the token of every address replaced by the word `TOKEN`.
pub fn without_tokens(text: &str) -> String {
    const SCHEME: &str = "outboard://";
    let mut parts = text.split(SCHEME);
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-._~".contains(c));
        out.push_str(SCHEME);
        if rest.len() < part.len() {
            out.push_str("TOKEN");
        }
        out.push_str(rest);
    }
    out
}

/// Returns `word` in single quotes, as one word of a POSIX shell.
///
/// Unlike `shlex`, this function quotes every word, so what commands print has the same shape for all values.
pub fn shell_quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::{DecodeError, decode};

    fn utf16(text: &str, bytes_of: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes_of).collect()
    }

    #[test]
    fn marked_text_is_decoded_and_loses_its_marks() {
        let marked = "\u{feff}a\r\n\u{feff}ç😀";
        for bytes in [marked.into(), utf16(marked, u16::to_le_bytes), utf16(marked, u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).as_deref(), Ok("a\r\nç😀"));
        }
    }

    #[test]
    fn other_encodings_are_refused_and_never_guessed() {
        assert_eq!(decode(b"one\ncaf\xe9\n"), Err(DecodeError::Malformed { line: 2, encoding: "UTF-8" }));
        assert_eq!(decode(b"\xff\xfea\0b"), Err(DecodeError::Malformed { line: 1, encoding: "UTF-16LE" }));
        assert_eq!(decode(&utf16("café", u16::to_le_bytes)), Err(DecodeError::Nul));
    }

    #[test]
    fn tokens_are_left_out() {
        let text = "a outboard://s3-cret@h:1/ff,outboard://cut";
        assert_eq!(super::without_tokens(text), "a outboard://TOKEN@h:1/ff,outboard://TOKEN");
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(super::printable("a\nb\u{1b}[2J é\u{202e}"), "a\\nb\\u{1b}[2J é\\u{202e}");
    }
}
