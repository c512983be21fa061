//! Lists of words, such as commands and inputs: storing them as bytes, and showing them to the user.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use outboard_base::text::{shell_quoted, without_tokens};

/// Returns `words` as one string of bytes. Each word ends with a NUL, which no argument can hold.
pub fn pack(words: &[OsString]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for word in words {
        bytes.extend(word.as_bytes());
        bytes.push(0);
    }
    bytes
}

/// Returns the words that [`pack`] made `bytes` of.
pub fn unpack(bytes: &[u8]) -> Vec<OsString> {
    let terminated_words = bytes.split_inclusive(|byte| *byte == 0);
    terminated_words.map(|word| OsStr::from_bytes(&word[..word.len() - 1]).into()).collect()
}

/// Returns `words` as they would be typed in a shell, with any token hidden.
///
/// Unlike `shlex`, this function leaves replacement strings such as `{}` unquoted, as users write them.
pub fn quoted(words: &[OsString]) -> String {
    let quote = |word: &OsString| {
        let word = word.to_string_lossy();
        let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%{}".contains(c));
        if is_plain { word.into_owned() } else { shell_quoted(&word) }
    };
    without_tokens(&words.iter().map(quote).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_empty_words() {
        for words in [vec![], vec!["".into()], vec!["a".into(), "".into(), OsStr::from_bytes(&[0xff]).into()]] {
            assert_eq!(unpack(&pack(&words)), words);
        }
    }
}
