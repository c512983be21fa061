//! Seeded cases, and reading records with each implementation.

use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use fastrand::Rng;
use outboard_link::record::Opener;
use rustls::SupportedCipherSuite;

pub const MAX_CONTENT_BYTES: usize = 16 << 10;
const CASE_TIMEOUT: Duration = Duration::from_secs(120);

/// Every cipher suite of TLS 1.3 that rustls has.
pub fn suites() -> Vec<SupportedCipherSuite> {
    let all = rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES.iter().copied();
    let suites: Vec<_> = all.filter(|suite| suite.tls13().is_some()).collect();
    assert_eq!(suites.len(), 3);
    suites
}

/// Which end of the handshake rustls's record layer takes.
#[derive(Clone, Copy, Debug)]
pub enum RustlsIs {
    Client,
    Server,
}

/// One case's cipher suite, roles and random numbers.
pub struct Case {
    pub suite: SupportedCipherSuite,
    pub rustls_is: RustlsIs,
    pub rng: Rng,
}

/// Runs `test` on `count` cases for each cipher suite and role. A case that fails or hangs is named.
pub fn for_cases(count: u64, test: impl Fn(Case) + Send + 'static) {
    let setting = |name| std::env::var(name).map_or(1, |text| text.parse::<u64>().expect("a whole number"));
    let count = count * setting("OUTBOARD_FUZZ_SCALE");
    let mut seeds = Rng::with_seed(setting("OUTBOARD_FUZZ_SEED"));
    let (started, progress) = channel();
    let runner = std::thread::spawn(move || {
        for number in 0..count {
            for suite in suites() {
                for rustls_is in [RustlsIs::Client, RustlsIs::Server] {
                    let name = format!("case {number} with {suite:?}, where rustls is the {rustls_is:?}");
                    started.send(name.clone()).unwrap();
                    let case = Case { suite, rustls_is, rng: seeds.fork() };
                    assert!(catch_unwind(AssertUnwindSafe(|| test(case))).is_ok(), "{name} fails");
                }
            }
        }
    });
    let mut current = String::new();
    loop {
        match progress.recv_timeout(CASE_TIMEOUT) {
            Ok(name) => current = name,
            Err(RecvTimeoutError::Timeout) => panic!("{current} hangs"),
            Err(RecvTimeoutError::Disconnected) => return runner.join().unwrap(),
        }
    }
}

/// A length of at most `most`: often small, and often at the edge of a record or of the link's buffers.
pub fn length(rng: &mut Rng, most: usize) -> usize {
    let near = |rng: &mut Rng, edge: usize| edge - 2 + rng.usize(..5);
    let len = match rng.u8(..10) {
        0..3 => rng.usize(..4),
        3..6 => rng.usize(..300),
        6 => near(rng, 1024),
        7 => near(rng, MAX_CONTENT_BYTES),
        _ => rng.usize(..=most),
    };
    len.min(most)
}

/// Random bytes, which may end in zeroes as padding does.
pub fn data(rng: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; length(rng, most)];
    let zeroes = if rng.bool() { 0 } else { length(rng, bytes.len()) };
    let random_bytes = bytes.len() - zeroes;
    rng.fill(&mut bytes[..random_bytes]);
    bytes
}

/// A source that hands out its bytes in pieces of random length, as a socket does.
pub struct Trickle<'a> {
    pub rest: &'a [u8],
    pub rng: Rng,
}

impl Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = out.len().min(1 + length(&mut self.rng, 300_000));
        self.rest.read(&mut out[..count])
    }
}

/// The data that the link accepts from `records` before it refuses one or they end.
pub fn accepted_by_link(opener: &mut Opener, records: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut source = Trickle { rest: records, rng: rng.fork() };
    let mut accepted = Vec::new();
    loop {
        let mut out = vec![0xAA; 1 + length(rng, 3 * MAX_CONTENT_BYTES)];
        match opener.read(&mut out, &mut source) {
            Ok(count) => accepted.extend(&out[..count]),
            Err(_) => return accepted,
        }
    }
}

/// The data that rustls accepts from `records` before it refuses one or they end.
pub fn accepted_by_rustls(tls: &mut rustls::Connection, mut records: &[u8]) -> Vec<u8> {
    let mut accepted = Vec::new();
    while let Ok(1..) = tls.read_tls(&mut records) {
        let outcome = tls.process_new_packets();
        // This ends in `WouldBlock` once all is read.
        let _ = tls.reader().read_to_end(&mut accepted);
        if outcome.is_err() {
            break;
        }
    }
    accepted
}
