//! The link's record layer at one end of a connection, and rustls's at the other. Every byte must arrive.

use std::io::{ErrorKind, Write};

use fastrand::Rng;
use outboard_link::record::RecordLayer;
use rustls::crypto::CipherSuiteCommon;
use rustls::{SupportedCipherSuite, Tls13CipherSuite};

use crate::handshake::{self, Configs};
use crate::support::*;

struct Conversation {
    link: RecordLayer,
    rustls: rustls::Connection,
    rng: Rng,
}

impl Conversation {
    fn start(configs: &Configs, rustls_is: RustlsIs, rng: Rng) -> Self {
        let (link, mut rustls) = match rustls_is {
            RustlsIs::Server => {
                let mut client = configs.unbuffered_client();
                let mut server = configs.buffered_server();
                handshake::complete(&mut client, &mut server);
                let (secrets, schedule) = client.dangerous_into_kernel_connection().unwrap();
                (RecordLayer::after_handshake(secrets, schedule), server)
            }
            RustlsIs::Client => {
                let mut client = configs.buffered_client();
                let mut server = configs.unbuffered_server();
                handshake::complete(&mut client, &mut server);
                let (secrets, schedule) = server.dangerous_into_kernel_connection().unwrap();
                (RecordLayer::after_handshake(secrets, schedule), client)
            }
        };
        rustls.set_buffer_limit(None);
        Self { link: link.unwrap(), rustls, rng }
    }

    fn link_sends(&mut self, parts: &[&[u8]]) {
        let mut records = Vec::new();
        self.link.sealer.send(parts, &mut records).unwrap();
        assert!(accepted_by_rustls(&mut self.rustls, &records) == parts.concat());
    }

    /// Everything that rustls has to send, its key updates included.
    fn records_of_rustls(&mut self) -> Vec<u8> {
        let mut records = Vec::new();
        while self.rustls.wants_write() {
            self.rustls.write_tls(&mut records).unwrap();
        }
        records
    }

    /// Sends `data`, which is not empty.
    fn rustls_sends(&mut self, data: &[u8]) {
        self.rustls.writer().write_all(data).unwrap();
        let records = self.records_of_rustls();
        let mut source = Trickle { rest: &records, rng: self.rng.fork() };
        let mut received = Vec::new();
        while received.len() < data.len() {
            let mut piece = vec![0xAA; length(&mut self.rng, data.len() - received.len())];
            self.link.opener.read_exact(&mut piece, &mut source).unwrap();
            received.extend(piece);
        }
        assert!(received == data);
        assert!(source.rest.is_empty());
    }

    fn rustls_updates_its_key(&mut self) {
        match &mut self.rustls {
            rustls::Connection::Client(client) => client.refresh_traffic_keys().unwrap(),
            rustls::Connection::Server(server) => server.refresh_traffic_keys().unwrap(),
        }
    }
}

/// `suite`, with which rustls updates its key after `records` records.
fn with_key_limit(suite: SupportedCipherSuite, records: u64) -> SupportedCipherSuite {
    let suite = suite.tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: records, ..suite.common };
    SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common, ..*suite })))
}

#[test]
fn any_sizes_and_splits_arrive_both_ways_through_key_updates_until_rustls_closes() {
    for_cases(10, |Case { suite, rustls_is, mut rng }| {
        let mut configs = Configs::for_suite(with_key_limit(suite, rng.u64(4..40)));
        let fragment_size = if rng.bool() { Some(rng.usize(500..MAX_CONTENT_BYTES)) } else { None };
        configs.client.max_fragment_size = fragment_size;
        configs.server.max_fragment_size = fragment_size;
        let mut conversation = Conversation::start(&configs, rustls_is, rng.fork());
        let link_limit = rng.u64(1..40);
        conversation.link.sealer.limit_records_per_key(link_limit);

        for _ in 0..40 {
            let most = if rng.u8(..8) == 0 { 600_000 } else { 40_000 };
            if rng.bool() {
                let parts: Vec<_> = (0..rng.usize(..4)).map(|_| data(&mut rng, most)).collect();
                conversation.link_sends(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>());
                assert!(conversation.link.sealer.records_under_key() <= link_limit);
            } else {
                if rng.u8(..4) == 0 {
                    conversation.rustls_updates_its_key();
                }
                conversation.rustls_sends(&[&[1], &data(&mut rng, most)[..]].concat());
            }
        }

        // The alert ends the stream, whatever follows it.
        conversation.rustls.send_close_notify();
        let records = [conversation.records_of_rustls(), vec![23; 100_000]].concat();
        let error = conversation.link.opener.read(&mut [0; 8], &mut &records[..]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    });
}

#[test]
fn a_request_for_a_key_update_is_answered_once_before_the_next_data() {
    for_cases(1, |Case { suite, rustls_is, rng }| {
        let mut conversation = Conversation::start(&Configs::for_suite(suite), rustls_is, rng);
        for _ in 0..3 {
            conversation.link_sends(&[b"before"]);
        }
        assert_eq!(conversation.link.sealer.records_under_key(), 3);

        conversation.rustls_updates_its_key();
        conversation.rustls_sends(b"under a new key");
        for expected in [1, 2] {
            conversation.link_sends(&[b"after"]);
            assert_eq!(conversation.link.sealer.records_under_key(), expected);
        }
    });
}
