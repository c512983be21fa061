//! The directives that open PTX text.

/// A version of the PTX language, or of another format in a fatbin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The number before the dot.
    pub major: u32,
    /// The number after the dot.
    pub minor: u32,
}

/// What the `.version` and `.target` directives say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The version of the language.
    pub version: Version,
    /// The target architecture, 90 for both `sm_90` and `sm_90a`.
    pub sm: u32,
    /// The letter after the architecture's number, if any.
    pub suffix: Option<char>,
}

/// Reads `.version` and `.target`, which must come before anything but comments.
pub fn header(text: &[u8]) -> Option<Header> {
    let mut words = Words(text);
    if words.next()? != ".version" {
        return None;
    }
    let (major, minor) = words.next()?.split_once('.')?;
    let version = Version { major: major.parse().ok()?, minor: minor.parse().ok()? };

    if words.next()? != ".target" {
        return None;
    }
    let target = words.next()?;
    let architecture = target.strip_prefix("sm_").or(target.strip_prefix("compute_"))?;
    let number = architecture.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    Some(Header { version, sm: number.parse().ok()?, suffix: architecture[number.len()..].chars().next() })
}

/// The text that has not been read yet.
struct Words<'a>(&'a [u8]);

impl<'a> Words<'a> {
    /// Takes the next directive, name or number. Where something else comes next, the word is empty.
    fn next(&mut self) -> Option<&'a str> {
        self.skip_space_and_comments()?;
        let len = self.0.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"._".contains(byte)).count();
        std::str::from_utf8(self.0.split_off(..len)?).ok()
    }

    /// Returns `None` if a comment does not end.
    fn skip_space_and_comments(&mut self) -> Option<()> {
        loop {
            self.0 = self.0.trim_ascii_start();
            let (comment, terminator): (_, &[u8]) = match self.0 {
                [b'/', b'/', comment @ ..] => (comment, b"\n"),
                [b'/', b'*', comment @ ..] => (comment, b"*/"),
                _ => return Some(()),
            };
            let comment_bytes = memchr::memmem::find(comment, terminator)?;
            self.0 = &comment[comment_bytes + terminator.len()..];
        }
    }
}
