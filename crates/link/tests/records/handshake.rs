//! TLS handshakes in memory, between rustls's buffered and unbuffered connections. The benchmark shares this file.

use std::sync::{Arc, LazyLock};

use outboard_link::Identity;
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, SupportedCipherSuite};

/// Settings for both ends that allow only one cipher suite, and let the traffic keys be taken out.
pub struct Configs {
    pub client: ClientConfig,
    pub server: ServerConfig,
}

impl Configs {
    pub fn for_suite(suite: SupportedCipherSuite) -> Self {
        static IDENTITY: LazyLock<Identity> = LazyLock::new(|| Identity::generate().unwrap());
        let certificate = CertificateDer::from_pem_slice(IDENTITY.certificate_pem.as_bytes()).unwrap();
        let key = PrivateKeyDer::from_pem_slice(IDENTITY.key_pem.as_bytes()).unwrap();
        let provider = CryptoProvider { cipher_suites: vec![suite], ..rustls::crypto::aws_lc_rs::default_provider() };
        let provider = Arc::new(provider);

        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let mut client = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
        client.enable_secret_extraction = true;

        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let mut server = builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate], key).unwrap();
        server.enable_secret_extraction = true;
        server.send_tls13_tickets = 0;
        Self { client, server }
    }

    pub fn buffered_client(&self) -> rustls::Connection {
        ClientConnection::new(Arc::new(self.client.clone()), server_name()).unwrap().into()
    }

    pub fn buffered_server(&self) -> rustls::Connection {
        ServerConnection::new(Arc::new(self.server.clone())).unwrap().into()
    }

    pub fn unbuffered_client(&self) -> UnbufferedClientConnection {
        UnbufferedClientConnection::new(Arc::new(self.client.clone()), server_name()).unwrap()
    }

    pub fn unbuffered_server(&self) -> UnbufferedServerConnection {
        UnbufferedServerConnection::new(Arc::new(self.server.clone())).unwrap()
    }
}

fn server_name() -> ServerName<'static> {
    "outboard".try_into().unwrap()
}

/// Either end of a handshake.
pub trait Party {
    /// Takes a flight of the other end, and returns the answer.
    fn answer(&mut self, flight: Vec<u8>) -> Vec<u8>;
}

/// Runs the handshake to its end.
pub fn complete(client: &mut impl Party, server: &mut impl Party) {
    let client_hello = client.answer(Vec::new());
    let client_finished = client.answer(server.answer(client_hello));
    assert_eq!(server.answer(client_finished), []);
}

impl Party for rustls::Connection {
    fn answer(&mut self, flight: Vec<u8>) -> Vec<u8> {
        let mut unread = &flight[..];
        while !unread.is_empty() {
            self.read_tls(&mut unread).unwrap();
            self.process_new_packets().unwrap();
        }
        let mut answer = Vec::new();
        while self.wants_write() {
            self.write_tls(&mut answer).unwrap();
        }
        answer
    }
}

impl Party for UnbufferedClientConnection {
    fn answer(&mut self, mut flight: Vec<u8>) -> Vec<u8> {
        let mut answer = Vec::new();
        while let Some(used) = step::<ClientConnectionData>(self.process_tls_records(&mut flight), &mut answer) {
            flight.drain(..used);
        }
        answer
    }
}

impl Party for UnbufferedServerConnection {
    fn answer(&mut self, mut flight: Vec<u8>) -> Vec<u8> {
        let mut answer = Vec::new();
        while let Some(used) = step::<ServerConnectionData>(self.process_tls_records(&mut flight), &mut answer) {
            flight.drain(..used);
        }
        answer
    }
}

/// Does what rustls asks. Returns how many incoming bytes it has used, or `None` if it waits for the next flight.
fn step<Data>(status: UnbufferedStatus<Data>, answer: &mut Vec<u8>) -> Option<usize> {
    match status.state.unwrap() {
        ConnectionState::EncodeTlsData(mut data) => {
            let mut record = vec![0; 32 << 10];
            let len = data.encode(&mut record).unwrap();
            answer.extend(&record[..len]);
        }
        ConnectionState::TransmitTlsData(data) => data.done(),
        _ => return None,
    }
    Some(status.discard)
}
