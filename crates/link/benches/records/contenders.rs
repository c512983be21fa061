//! The record layers that are compared, each used as efficiently as its API allows.

use std::io::{IoSlice, Read, Write};
use std::ops::Range;
use std::sync::Mutex;

use outboard_link::record::{Opener, RecordLayer, Sealer};
use rustls::client::UnbufferedClientConnection;
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256 as SUITE;
use rustls::crypto::cipher::{
    InboundOpaqueMessage, MessageDecrypter, MessageEncrypter, OutboundChunks, OutboundPlainMessage,
};
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::ConnectionState;
use rustls::{ConnectionTrafficSecrets, ContentType, ProtocolVersion};

use crate::handshake::{self, Configs};

const BUFFER_BYTES: usize = 272 << 10;
const RECORD_HEADER_BYTES: usize = 5;
const MAX_CONTENT_BYTES: usize = 16 << 10;
/// Up to this size a header and its bytes share a record, as in the link.
const SMALL_BYTES: usize = 1024;

pub trait SendHalf: Send {
    fn send(&mut self, header: &[u8], bytes: &[u8], sink: &mut dyn Write);
}

pub trait ReceiveHalf {
    fn read_exact(&mut self, out: &mut [u8], source: &mut dyn Read);
}

/// The client's sending half and the server's receiving half of a new connection.
pub struct Pair {
    pub sender: Box<dyn SendHalf>,
    pub receiver: Box<dyn ReceiveHalf>,
}

pub struct Contender {
    pub name: &'static str,
    pub connect: fn() -> Pair,
}

/// The link comes first.
pub const CONTENDERS: [Contender; 4] = [
    Contender { name: "link", connect: link },
    Contender { name: "rustls, buffered", connect: buffered },
    Contender { name: "rustls, unbuffered", connect: unbuffered },
    Contender { name: "rustls, ciphers only", connect: ciphers_only },
];

fn unbuffered_connections() -> (UnbufferedClientConnection, UnbufferedServerConnection) {
    let configs = Configs::for_suite(SUITE);
    let mut client = configs.unbuffered_client();
    let mut server = configs.unbuffered_server();
    handshake::complete(&mut client, &mut server);
    (client, server)
}

fn link() -> Pair {
    let (client, server) = unbuffered_connections();
    let (secrets, schedule) = client.dangerous_into_kernel_connection().unwrap();
    let sender = RecordLayer::after_handshake(secrets, schedule).unwrap().sealer;
    let (secrets, schedule) = server.dangerous_into_kernel_connection().unwrap();
    let receiver = RecordLayer::after_handshake(secrets, schedule).unwrap().opener;
    Pair { sender: Box::new(sender), receiver: Box::new(receiver) }
}

impl SendHalf for Sealer {
    fn send(&mut self, header: &[u8], bytes: &[u8], mut sink: &mut dyn Write) {
        Sealer::send(self, &[header, bytes], &mut sink).unwrap();
    }
}

impl ReceiveHalf for Opener {
    fn read_exact(&mut self, out: &mut [u8], mut source: &mut dyn Read) {
        Opener::read_exact(self, out, &mut source).unwrap();
    }
}

/// Received records, read from the source in pieces as large as the link's.
struct Inbox {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Inbox {
    fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES], unread: 0..0 }
    }

    fn receive_at_least(&mut self, wanted_bytes: usize, source: &mut dyn Read) {
        if self.unread.is_empty() || self.unread.start + wanted_bytes > BUFFER_BYTES {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        while self.unread.len() < wanted_bytes {
            let count = source.read(&mut self.buffer[self.unread.end..]).unwrap();
            assert!(count > 0);
            self.unread.end += count;
        }
    }

    fn next_record(&mut self, source: &mut dyn Read) -> &mut [u8] {
        self.receive_at_least(RECORD_HEADER_BYTES, source);
        let header = &self.buffer[self.unread.start..];
        let len = RECORD_HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]]));
        self.receive_at_least(len, source);
        self.unread.start += len;
        &mut self.buffer[self.unread.start - len..self.unread.start]
    }
}

/// Data of a record that was longer than the read which opened it.
#[derive(Default)]
struct Leftover(Vec<u8>);

impl Leftover {
    /// Moves what is kept to the front of `out`, as far as it fits.
    fn drain_into(&mut self, out: &mut &mut [u8]) {
        let count = out.write(&self.0).unwrap();
        self.0.drain(..count);
    }

    /// Copies `data` to the front of `out`, and keeps what does not fit.
    fn deliver(&mut self, data: &[u8], out: &mut &mut [u8]) {
        let count = out.write(data).unwrap();
        self.0.extend_from_slice(&data[count..]);
    }
}

/// `rustls::Connection`, which encrypts into buffers of its own and writes them out with one vectored call.
fn buffered() -> Pair {
    let configs = Configs::for_suite(SUITE);
    let mut client = configs.buffered_client();
    let mut server = configs.buffered_server();
    handshake::complete(&mut client, &mut server);
    client.set_buffer_limit(None);
    let receiver = BufferedReceiver { tls: Mutex::new(server), inbox: Inbox::new() };
    Pair { sender: Box::new(BufferedSender(Mutex::new(client))), receiver: Box::new(receiver) }
}

struct BufferedSender(Mutex<rustls::Connection>);

impl SendHalf for BufferedSender {
    fn send(&mut self, header: &[u8], bytes: &[u8], sink: &mut dyn Write) {
        let mut tls = self.0.lock().unwrap();
        let taken = tls.writer().write_vectored(&[IoSlice::new(header), IoSlice::new(bytes)]).unwrap();
        assert_eq!(taken, header.len() + bytes.len());
        while tls.wants_write() {
            tls.write_tls(sink).unwrap();
        }
    }
}

/// `read_tls` asks for only 4 KiB at a time, so the inbox spares it most system calls.
struct BufferedReceiver {
    tls: Mutex<rustls::Connection>,
    inbox: Inbox,
}

impl ReceiveHalf for BufferedReceiver {
    fn read_exact(&mut self, mut out: &mut [u8], source: &mut dyn Read) {
        let mut tls = self.tls.lock().unwrap();
        while !out.is_empty() {
            if let Ok(count) = tls.reader().read(out) {
                out = &mut out[count..];
                continue;
            }
            let mut record = &*self.inbox.next_record(source);
            while !record.is_empty() {
                tls.read_tls(&mut record).unwrap();
            }
            tls.process_new_packets().unwrap();
        }
    }
}

/// rustls's unbuffered API, which works in the caller's buffers.
fn unbuffered() -> Pair {
    let (client, server) = unbuffered_connections();
    let sender = UnbufferedSender { tls: Mutex::new(client), gathered: Vec::new(), records: vec![0; BUFFER_BYTES] };
    let receiver = UnbufferedReceiver { tls: Mutex::new(server), inbox: Inbox::new(), leftover: Leftover::default() };
    Pair { sender: Box::new(sender), receiver: Box::new(receiver) }
}

struct UnbufferedSender {
    tls: Mutex<UnbufferedClientConnection>,
    gathered: Vec<u8>,
    records: Vec<u8>,
}

impl SendHalf for UnbufferedSender {
    fn send(&mut self, header: &[u8], bytes: &[u8], sink: &mut dyn Write) {
        let mut tls = self.tls.lock().unwrap();
        let Ok(ConnectionState::WriteTraffic(mut traffic)) = tls.process_tls_records(&mut []).state else {
            panic!("the connection cannot send");
        };
        let mut filled = 0;
        if header.len() + bytes.len() <= SMALL_BYTES {
            header.clone_into(&mut self.gathered);
            self.gathered.extend_from_slice(bytes);
            filled += traffic.encrypt(&self.gathered, &mut self.records).unwrap();
        } else {
            for part in [header, bytes] {
                filled += traffic.encrypt(part, &mut self.records[filled..]).unwrap();
            }
        }
        drop(tls);
        sink.write_all(&self.records[..filled]).unwrap();
    }
}

struct UnbufferedReceiver {
    tls: Mutex<UnbufferedServerConnection>,
    inbox: Inbox,
    leftover: Leftover,
}

impl ReceiveHalf for UnbufferedReceiver {
    fn read_exact(&mut self, mut out: &mut [u8], source: &mut dyn Read) {
        self.leftover.drain_into(&mut out);
        while !out.is_empty() {
            let record = self.inbox.next_record(source);
            let mut tls = self.tls.lock().unwrap();
            let Ok(ConnectionState::ReadTraffic(mut traffic)) = tls.process_tls_records(record).state else {
                panic!("a record without data");
            };
            while let Some(data) = traffic.next_record() {
                self.leftover.deliver(data.unwrap().payload, &mut out);
            }
        }
    }
}

/// Only rustls's ciphers for single records, which need no lock. Splitting the stream into records, counting them,
/// alerts and key updates would still be the link's to write.
fn ciphers_only() -> Pair {
    let (client, server) = unbuffered_connections();
    let algorithm = SUITE.tls13().unwrap().aead_alg;
    let key_of = |secrets| match secrets {
        ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (key, iv),
        _ => panic!("another cipher"),
    };
    let (key, iv) = key_of(client.dangerous_into_kernel_connection().unwrap().0.tx.1);
    let sender = CipherSender { cipher: algorithm.encrypter(key, iv), sequence: 0, records: Vec::new() };
    let (key, iv) = key_of(server.dangerous_into_kernel_connection().unwrap().0.rx.1);
    let cipher = algorithm.decrypter(key, iv);
    let receiver = CipherReceiver { cipher, sequence: 0, inbox: Inbox::new(), leftover: Leftover::default() };
    Pair { sender: Box::new(sender), receiver: Box::new(receiver) }
}

struct CipherSender {
    cipher: Box<dyn MessageEncrypter>,
    sequence: u64,
    records: Vec<Vec<u8>>,
}

impl SendHalf for CipherSender {
    fn send(&mut self, header: &[u8], bytes: &[u8], sink: &mut dyn Write) {
        let parts = [header, bytes];
        let mut rest = OutboundChunks::new(&parts);
        self.records.clear();
        while !rest.is_empty() {
            let (payload, after) = rest.split_at(rest.len().min(MAX_CONTENT_BYTES));
            let version = ProtocolVersion::TLSv1_2;
            let message = OutboundPlainMessage { typ: ContentType::ApplicationData, version, payload };
            self.records.push(self.cipher.encrypt(message, self.sequence).unwrap().encode());
            self.sequence += 1;
            rest = after;
        }
        if let [only] = &self.records[..] {
            return sink.write_all(only).unwrap();
        }
        let mut slices: Vec<_> = self.records.iter().map(|record| IoSlice::new(record)).collect();
        let mut unwritten = &mut slices[..];
        while !unwritten.is_empty() {
            let count = sink.write_vectored(unwritten).unwrap();
            IoSlice::advance_slices(&mut unwritten, count);
        }
    }
}

struct CipherReceiver {
    cipher: Box<dyn MessageDecrypter>,
    sequence: u64,
    inbox: Inbox,
    leftover: Leftover,
}

impl ReceiveHalf for CipherReceiver {
    fn read_exact(&mut self, mut out: &mut [u8], source: &mut dyn Read) {
        self.leftover.drain_into(&mut out);
        while !out.is_empty() {
            let body = &mut self.inbox.next_record(source)[RECORD_HEADER_BYTES..];
            let message = InboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, body);
            self.leftover.deliver(self.cipher.decrypt(message, self.sequence).unwrap().payload, &mut out);
            self.sequence += 1;
        }
    }
}
