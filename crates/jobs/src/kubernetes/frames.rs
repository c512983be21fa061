//! A task's two streams, carried exactly through a pod's one log of text lines, and still fit to read there.
//!
//! A line is `out| ` or `err| ` and the task's line, with `+` for the bar if that had no newline. Bytes that container
//! runtimes alter are written as `%XX`.

/// Begins each attempt.
pub const ATTEMPT: &str = "--- attempt\n";
const STREAMS: [&str; 2] = ["out", "err"];

pub fn encode(stream: usize, line: &[u8]) -> Vec<u8> {
    let (line, mark) = line.strip_suffix(b"\n").map_or((line, '+'), |line| (line, '|'));
    let mut frame = format!("{}{mark} ", STREAMS[stream]);
    for chunk in line.utf8_chunks() {
        frame += &chunk.valid().replace('%', "%25").replace('\r', "%0D");
        frame.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    (frame + "\n").into()
}

/// The last attempt's standard output and standard error. Lines that are not frames are left out.
pub fn decode(log: &[u8]) -> [Vec<u8>; 2] {
    let mut streams = [Vec::new(), Vec::new()];
    for line in log.split_inclusive(|byte| *byte == b'\n') {
        if line == ATTEMPT.as_bytes() {
            streams.iter_mut().for_each(Vec::clear);
        }
        for (name, bytes) in STREAMS.iter().zip(&mut streams) {
            let Some([mark @ (b'|' | b'+'), b' ', text @ .., b'\n']) = line.strip_prefix(name.as_bytes()) else {
                continue;
            };
            let mut parts = text.split(|byte| *byte == b'%');
            bytes.extend(parts.next().unwrap_or_default());
            for (digits, rest) in parts.filter_map(|part| part.split_at_checked(2)) {
                bytes.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 16).ok()));
                bytes.extend(rest);
            }
            bytes.extend((*mark == b'|').then_some(b'\n'));
        }
    }
    streams
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_the_last_attempt_comes_back() {
        let bytes: Vec<u8> = (0..=255).chain(*b"%41\r\n\n--- attempt\nout| x").collect();
        let mut log =
            [encode(0, b"earlier\n"), ATTEMPT.into(), encode(1, b"e\n"), b"outboard: a note\n".into()].concat();
        log.extend(bytes.split_inclusive(|byte| *byte == b'\n').flat_map(|line| encode(0, line)));
        assert!(str::from_utf8(&log).is_ok_and(|text| !text.contains('\r')));
        assert_eq!(decode(&log), [bytes, b"e\n".into()]);
    }
}
