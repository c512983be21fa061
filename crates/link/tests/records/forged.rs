//! One stream of records, shown both to the link and to rustls under the same keys. They must accept the same data.
//!
//! The streams come from the link's sealer, or from a forger that also makes what no correct peer sends. Either kind
//! may then be damaged, as by somebody on the path.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use fastrand::Rng;
use outboard_link::record::{KeyChain, RECORDS_PER_KEY, RecordLayer, TrafficKey};
use rustls::kernel::KernelConnection;
use rustls::{ConnectionTrafficSecrets, ExtractedSecrets, SupportedCipherSuite};

use crate::handshake::{self, Configs};
use crate::support::*;

const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];
const USER_CANCELED: [u8; 2] = [1, 90];
/// More than any stream here uses.
const KEYS: usize = 128;

type Record = Vec<u8>;

/// The successive keys of one direction of a connection.
#[derive(Clone)]
struct Keys(Arc<Vec<ConnectionTrafficSecrets>>);

impl Keys {
    fn of_sender<Side>((secrets, mut schedule): (ExtractedSecrets, KernelConnection<Side>)) -> Self {
        let mut keys = vec![secrets.tx.1];
        while keys.len() < KEYS {
            keys.push(schedule.update_tx_secret().unwrap().1);
        }
        Self(Arc::new(keys))
    }

    /// The link's record layer with these keys for both directions, after `sequence` records under the first.
    fn record_layer(&self, sequence: u64) -> RecordLayer {
        let chain = || {
            let keys = self.0.clone();
            let mut index = 0;
            KeyChain::new(TrafficKey::new(&keys[0], sequence).unwrap(), move || {
                index += 1;
                TrafficKey::new(&keys[index], 0)
            })
        };
        RecordLayer::new(chain(), chain())
    }
}

/// A rustls connection that has finished its handshake, and the keys under which it receives.
struct Receivers {
    rustls: rustls::Connection,
    keys: Keys,
}

/// The data that each implementation took from one stream.
struct Accepted {
    by_link: Vec<u8>,
    by_rustls: Vec<u8>,
}

impl Receivers {
    fn new(suite: SupportedCipherSuite, rustls_is: RustlsIs) -> Self {
        let configs = Configs::for_suite(suite);
        match rustls_is {
            RustlsIs::Server => {
                let mut sender = configs.unbuffered_client();
                let mut rustls = configs.buffered_server();
                handshake::complete(&mut sender, &mut rustls);
                Self { rustls, keys: Keys::of_sender(sender.dangerous_into_kernel_connection().unwrap()) }
            }
            RustlsIs::Client => {
                let mut rustls = configs.buffered_client();
                let mut sender = configs.unbuffered_server();
                handshake::complete(&mut rustls, &mut sender);
                Self { rustls, keys: Keys::of_sender(sender.dangerous_into_kernel_connection().unwrap()) }
            }
        }
    }

    fn show(mut self, stream: &[u8], rng: &mut Rng) -> Accepted {
        Accepted {
            by_link: accepted_by_link(&mut self.keys.record_layer(0).opener, stream, rng),
            by_rustls: accepted_by_rustls(&mut self.rustls, stream),
        }
    }

    /// Checks that both accept the same data from `stream`, and returns it.
    fn agree_on(self, stream: &[u8], rng: &mut Rng) -> Vec<u8> {
        let Accepted { by_link, by_rustls } = self.show(stream, rng);
        assert_eq!(by_link.len(), by_rustls.len(), "bytes accepted by the link, and by rustls");
        assert!(by_link == by_rustls);
        by_link
    }
}

/// Seals any content as any type, with code that shares nothing with the link's.
struct Forger {
    keys: Keys,
    key_index: usize,
    sequence: u64,
    records: Vec<Record>,
    /// The content of all data records.
    data: Vec<u8>,
}

impl Forger {
    fn new(keys: Keys) -> Self {
        Self { keys, key_index: 0, sequence: 0, records: Vec::new(), data: Vec::new() }
    }

    fn seal(&mut self, content_type: u8, content: &[u8], padding_bytes: usize) {
        let (algorithm, key, iv) = match &self.keys.0[self.key_index] {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => panic!("an unknown cipher"),
        };
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).unwrap());
        let nonce = Nonce::assume_unique_for_key(rustls::crypto::cipher::Nonce::new(iv, self.sequence).0);
        let mut body = [content, &[content_type], &vec![0; padding_bytes]].concat();
        let header = rustls::crypto::cipher::make_tls13_aad(body.len() + algorithm.tag_len());
        key.seal_in_place_append_tag(nonce, Aad::from(header), &mut body).unwrap();

        self.sequence += 1;
        self.records.push([&header[..], &body].concat());
        if content_type == DATA {
            self.data.extend(content);
        }
    }

    fn change_key(&mut self) {
        self.key_index += 1;
        self.sequence = 0;
    }

    fn update_key(&mut self) {
        self.seal(HANDSHAKE, &KEY_UPDATE, 0);
        self.change_key();
    }

    /// Adds something that the standard allows.
    fn add_legal(&mut self, rng: &mut Rng) {
        if rng.u8(..4) > 0 {
            let content = data(rng, MAX_CONTENT_BYTES);
            let padding_bytes = if rng.bool() { 0 } else { length(rng, MAX_CONTENT_BYTES - content.len()) };
            return self.seal(DATA, &content, padding_bytes);
        }
        let mut message = KEY_UPDATE;
        message[4] = rng.u8(..2);
        for fragment in message.chunks(rng.usize(1..10)) {
            self.seal(HANDSHAKE, fragment, length(rng, 1000));
        }
        self.change_key();
    }

    /// Adds something that the standard forbids, or that is near one of rustls's limits.
    fn add_doubtful(&mut self, rng: &mut Rng) {
        match rng.u8(..12) {
            0 => self.seal(DATA, &vec![7; MAX_CONTENT_BYTES + rng.usize(..300)], 0),
            1 => self.seal(DATA, b"padded", MAX_CONTENT_BYTES - 8 + length(rng, 300)),
            2 => self.seal(0, &[], length(rng, 100)),
            3 => self.seal(rng.u8(..), &data(rng, 8), 0),
            4 => self.seal(CHANGE_CIPHER_SPEC, &[1], 0),
            5 => {
                let description = rng.choice([0, 10, 20, 90, 255]).unwrap();
                self.seal(ALERT, &[rng.u8(..4), description, 0][..rng.usize(..4)], 0);
            }
            6 => {
                for _ in 0..rng.usize(1..7) {
                    self.seal(ALERT, &USER_CANCELED, 0);
                }
            }
            7 => {
                for _ in 0..rng.usize(30..36) {
                    self.seal(DATA, &[], 0);
                }
            }
            8 => {
                for _ in 0..rng.usize(30..36) {
                    self.update_key();
                }
            }
            9 => {
                let mut message = [KEY_UPDATE, KEY_UPDATE].concat();
                message[rng.usize(..5)] ^= rng.u8(..4);
                message.truncate(rng.choice([0, 4, 5, 5, 5, 6, 10]).unwrap());
                self.seal(HANDSHAKE, &message, 0);
                if rng.u8(..4) > 0 {
                    self.change_key();
                }
            }
            10 => {
                let (start, end) = KEY_UPDATE.split_at(rng.usize(1..5));
                self.seal(HANDSHAKE, start, 0);
                match rng.u8(..3) {
                    0 => self.seal(DATA, &data(rng, 3), 0),
                    1 => self.seal(ALERT, &USER_CANCELED, 0),
                    _ => self.seal(HANDSHAKE, &[], 0),
                }
                self.seal(HANDSHAKE, end, 0);
                self.change_key();
            }
            _ => self.change_key(),
        }
    }
}

/// A correct stream, and the data in it.
struct Stream {
    records: Vec<Record>,
    data: Vec<u8>,
}

fn legal_stream_of_forger(keys: &Keys, rng: &mut Rng) -> Stream {
    let mut forger = Forger::new(keys.clone());
    for _ in 0..rng.usize(1..12) {
        forger.add_legal(rng);
    }
    forger.seal(DATA, b"the end", 0);
    Stream { records: forger.records, data: forger.data }
}

fn stream_of_link(keys: &Keys, rng: &mut Rng) -> Stream {
    let mut sealer = keys.record_layer(0).sealer;
    sealer.limit_records_per_key(rng.u64(1..10));
    let mut parts: Vec<_> = (0..rng.usize(1..8)).map(|_| data(rng, 40_000)).collect();
    parts.push(b"the end".into());
    let mut bytes = Vec::new();
    for part in &parts {
        sealer.send(&[part], &mut bytes).unwrap();
    }
    Stream { records: split_records(&bytes), data: parts.concat() }
}

fn split_records(mut bytes: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    while let [_, _, _, high, low, ..] = *bytes {
        let len = 5 + usize::from(u16::from_be_bytes([high, low]));
        records.push(bytes.split_off(..len).unwrap().to_vec());
    }
    records
}

fn legal_stream(keys: &Keys, rng: &mut Rng) -> Stream {
    if rng.bool() { legal_stream_of_forger(keys, rng) } else { stream_of_link(keys, rng) }
}

/// Changes the stream so that its last record, which has data, must not be accepted. Leaves the first three bytes of
/// each record alone.
fn damage(records: &mut Vec<Record>, rng: &mut Rng) {
    let at = rng.usize(..records.len());
    let len = records[at].len();
    match rng.u8(..8) {
        0 => records[at][rng.usize(3..len)] ^= 1 << rng.u8(..8),
        1 => records[at][rng.usize(3..5)] ^= 1 << rng.u8(..8),
        // The whole stream is cut short, or only one record.
        2 => {
            records.truncate(at + 1);
            records[at].truncate(rng.usize(..len));
        }
        3 => {
            records[at].remove(rng.usize(5..len));
        }
        // A record is replayed, moved or lost.
        4 if at > 0 => records.insert(at, records[rng.usize(..at)].clone()),
        5 if at > 0 => records.swap(at, rng.usize(..at)),
        6 => {
            records.remove(at);
        }
        // Somebody without the key adds a record.
        _ => {
            let unprotected: [&[u8]; 4] = [
                &[CHANGE_CIPHER_SPEC, 3, 3, 0, 1, 1],
                &[ALERT, 3, 3, 0, 2, 1, 0],
                &[HANDSHAKE, 3, 3, 0, 5, 24, 0, 0, 1, 0],
                &[DATA, 3, 3, 0, 0],
            ];
            records.insert(at, rng.choice(unprotected).unwrap().to_vec());
        }
    }
}

#[test]
fn both_accept_all_of_a_legal_stream_with_any_padding_and_key_updates() {
    for_cases(25, |Case { suite, rustls_is, mut rng }| {
        let receivers = Receivers::new(suite, rustls_is);
        let stream = legal_stream(&receivers.keys, &mut rng);
        assert!(receivers.agree_on(&stream.records.concat(), &mut rng) == stream.data);
    });
}

#[test]
fn both_stop_at_the_same_byte_of_a_damaged_stream() {
    for_cases(60, |Case { suite, rustls_is, mut rng }| {
        let receivers = Receivers::new(suite, rustls_is);
        let mut stream = legal_stream(&receivers.keys, &mut rng);
        damage(&mut stream.records, &mut rng);
        let accepted = receivers.agree_on(&stream.records.concat(), &mut rng);
        assert!(stream.data.starts_with(&accepted) && accepted.len() < stream.data.len());
    });
}

#[test]
fn both_accept_or_both_refuse_what_a_faulty_peer_seals() {
    static ACCEPTED: AtomicUsize = AtomicUsize::new(0);
    static REFUSED: AtomicUsize = AtomicUsize::new(0);
    for_cases(120, |Case { suite, rustls_is, mut rng }| {
        let receivers = Receivers::new(suite, rustls_is);
        let mut forger = Forger::new(receivers.keys.clone());
        for _ in 0..rng.usize(1..3) {
            for _ in 0..rng.usize(..3) {
                forger.add_legal(&mut rng);
            }
            forger.add_doubtful(&mut rng);
        }
        forger.seal(DATA, b"the end", 0);
        let accepted = receivers.agree_on(&forger.records.concat(), &mut rng);
        let count = if accepted.ends_with(b"the end") { &ACCEPTED } else { &REFUSED };
        count.fetch_add(1, Relaxed);
    });
    assert!(ACCEPTED.load(Relaxed) > 20 && REFUSED.load(Relaxed) > 200);
}

/// rustls authenticates the header that a record should have, and the link the header that it has.
#[test]
fn the_link_refuses_a_record_whose_type_or_version_was_altered() {
    for_cases(10, |Case { suite, rustls_is, mut rng }| {
        let receivers = Receivers::new(suite, rustls_is);
        let mut forger = Forger::new(receivers.keys.clone());
        forger.seal(DATA, b"intact", 0);
        forger.seal(DATA, b", altered", 0);
        forger.records[1][rng.usize(..3)] ^= 1 << rng.u8(..8);
        let accepted = receivers.show(&forger.records.concat(), &mut rng);
        assert_eq!(accepted.by_link, b"intact");
        assert!(accepted.by_rustls.starts_with(b"intact") && forger.data.starts_with(&accepted.by_rustls));
    });
}

#[test]
fn the_link_refuses_a_session_ticket() {
    // A lifetime of 60 s, an age offset, no nonce, a ticket of one byte and no extensions.
    const TICKET: [u8; 18] = [4, 0, 0, 14, 0, 0, 0, 60, 0, 0, 0, 0, 0, 0, 1, 7, 0, 0];
    for_cases(1, |Case { suite, rustls_is, mut rng }| {
        let receivers = Receivers::new(suite, rustls_is);
        let mut forger = Forger::new(receivers.keys.clone());
        forger.seal(HANDSHAKE, &TICKET, 0);
        forger.seal(DATA, b"after", 0);
        let accepted = receivers.show(&forger.records.concat(), &mut rng);
        assert_eq!(accepted.by_link, b"");
        assert_eq!(accepted.by_rustls.is_empty(), matches!(rustls_is, RustlsIs::Server));
    });
}

#[test]
fn the_key_changes_at_the_limit_on_its_use() {
    for_cases(1, |Case { suite, rustls_is, mut rng }| {
        assert!(RECORDS_PER_KEY <= suite.tls13().unwrap().common.confidentiality_limit);
        let keys = Receivers::new(suite, rustls_is).keys;
        let mut forger = Forger { sequence: RECORDS_PER_KEY - 1, ..Forger::new(keys.clone()) };
        forger.seal(DATA, b"last", 0);
        forger.update_key();
        forger.seal(DATA, b"first", 0);

        let mut link = keys.record_layer(RECORDS_PER_KEY - 1);
        let mut sealed = Vec::new();
        link.sealer.send(&[b"last"], &mut sealed).unwrap();
        link.sealer.send(&[b"first"], &mut sealed).unwrap();
        assert_eq!(split_records(&sealed), forger.records);
        assert_eq!(accepted_by_link(&mut link.opener, &sealed, &mut rng), b"lastfirst");
    });
}
