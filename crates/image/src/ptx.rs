//! The directives that open PTX text.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The language's version, major first.
    pub version: (u32, u32),
    /// The target architecture, 90 for `sm_90` and `sm_90a`.
    pub sm: u32,
    /// The letter after the architecture's number, if any.
    pub suffix: Option<char>,
}

/// Reads `.version` and `.target`, which must come before anything but comments.
pub fn header(text: &[u8]) -> Option<Header> {
    let mut rest = text;
    if word(&mut rest)? != ".version" {
        return None;
    }
    let (major, minor) = word(&mut rest)?.split_once('.')?;
    if word(&mut rest)? != ".target" {
        return None;
    }
    let target = word(&mut rest)?;
    let target = target.strip_prefix("sm_").or(target.strip_prefix("compute_"))?;
    let number = target.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    Some(Header {
        version: (major.parse().ok()?, minor.parse().ok()?),
        sm: number.parse().ok()?,
        suffix: target[number.len()..].chars().next(),
    })
}

fn word<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    loop {
        *rest = rest.trim_ascii_start();
        let close: &[u8] = match rest {
            [b'/', b'/', ..] => b"\n",
            [b'/', b'*', ..] => b"*/",
            _ => break,
        };
        *rest = &rest[2 + rest[2..].windows(close.len()).position(|window| window == close)? + close.len()..];
    }
    let len = rest.iter().take_while(|c| c.is_ascii_alphanumeric() || b"._".contains(c)).count();
    std::str::from_utf8(rest.split_off(..len)?).ok()
}
