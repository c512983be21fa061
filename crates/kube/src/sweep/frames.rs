//! Carrying a task's two streams exactly through a pod's one log of text lines, so that people can still read it.
//!
//! A frame is `out| ` or `err| `, and then one line of the task. It has `+` in place of the bar if that line had no
//! newline. Bytes that container runtimes alter are written as `%XX`.

use outboard_jobs::logs::Stream;
use outboard_jobs::show::Framing;

/// The line that begins each attempt.
const ATTEMPT: &str = "--- attempt\n";

/// How a pod prints its task's output.
pub const FRAMING: Framing = Framing { attempt_start: ATTEMPT, encode_line: encode };

/// Returns the frame for one line of a stream.
pub fn encode(stream: Stream, line: &[u8]) -> Vec<u8> {
    let (text, mark) = match line.strip_suffix(b"\n") {
        Some(text) => (text, '|'),
        None => (line, '+'),
    };
    let mut frame = format!("{}{mark} ", stream.name());
    for chunk in text.utf8_chunks() {
        frame += &chunk.valid().replace('%', "%25").replace('\r', "%0D");
        frame.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    frame.push('\n');
    frame.into()
}

/// Returns the last attempt's standard output and standard error. Lines that are not frames are left out.
pub fn decode(log: &[u8]) -> [Vec<u8>; 2] {
    let mut streams: [Vec<u8>; 2] = Default::default();
    for line in log.split_inclusive(|byte| *byte == b'\n') {
        if line == ATTEMPT.as_bytes() {
            streams = Default::default();
        }
        for (stream, bytes) in Stream::BOTH.into_iter().zip(&mut streams) {
            match line.strip_prefix(stream.name().as_bytes()) {
                Some([b'+', b' ', text @ .., b'\n']) => unescape(text, bytes),
                Some([b'|', b' ', text @ .., b'\n']) => {
                    unescape(text, bytes);
                    bytes.push(b'\n');
                }
                _ => {}
            }
        }
    }
    streams
}

/// Appends `text` to `bytes`, with each `%XX` turned back into its byte.
fn unescape(text: &[u8], bytes: &mut Vec<u8>) {
    let mut parts = text.split(|byte| *byte == b'%');
    bytes.extend(parts.next().unwrap_or_default());
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(2)) {
        if let Ok(byte) = u8::from_str_radix(&String::from_utf8_lossy(digits), 16) {
            bytes.push(byte);
        }
        bytes.extend(rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_the_last_attempt_comes_back() {
        let bytes: Vec<u8> = (0..=255).chain(*b"%41\r\n\n--- attempt\nout| x").collect();
        let mut log = [
            encode(Stream::Out, b"earlier\n"),
            ATTEMPT.into(),
            encode(Stream::Err, b"e\n"),
            b"outboard: a note\n".into(),
        ]
        .concat();
        log.extend(bytes.split_inclusive(|byte| *byte == b'\n').flat_map(|line| encode(Stream::Out, line)));
        assert!(str::from_utf8(&log).is_ok_and(|text| !text.contains('\r')));
        assert_eq!(decode(&log), [bytes, b"e\n".into()]);
    }
}
