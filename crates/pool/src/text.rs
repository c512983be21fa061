//! Making other people's text safe to show, or to hand to a shell.

/// `text` with its control characters spelt out, so that what others wrote cannot forge a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// `text` with the token of every address in it left out.
pub fn without_tokens(text: &str) -> String {
    const SCHEME: &str = "outboard://";
    let mut parts = text.split(SCHEME);
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-._~".contains(c));
        out.extend([SCHEME, if rest.len() < part.len() { "TOKEN" } else { "" }, rest]);
    }
    out
}

/// `word` as one word of a POSIX shell, whatever it holds.
pub fn shell_quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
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
