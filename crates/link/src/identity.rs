//! Keys and secrets: a server's lasting identity, a session's short-lived credentials, and the TLS settings that pin
//! them.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use serde::{Deserialize, Serialize};

use crate::address::Fingerprint;
use crate::preamble::SessionId;

/// Why an identity or credentials cannot be made or used.
#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    /// The certificate cannot be parsed.
    #[error("the certificate is damaged ({0}); restore it, or remove it and its key and hand out new addresses")]
    Certificate(String),
    /// The private key cannot be parsed, or belongs to another certificate.
    #[error(
        "the key is damaged or is not the certificate's ({0}); restore it, or remove both and hand out new addresses"
    )]
    Key(String),
    /// A new key or secret could not be made.
    #[error("cannot make a key ({0}); check that the kernel's random numbers are available")]
    Generate(String),
}

/// A server's self-signed certificate and its private key.
#[derive(Clone)]
pub struct Identity {
    /// The certificate.
    pub certificate_pem: String,
    /// The private key.
    pub key_pem: String,
}

impl Identity {
    /// Makes a new key and a certificate for it.
    #[cfg(feature = "generate")]
    pub fn generate() -> Result<Self, IdentityError> {
        let made = rcgen::generate_simple_self_signed(["outboard".to_owned()]).map_err(cannot_generate)?;
        Ok(Self { certificate_pem: made.cert.pem(), key_pem: made.signing_key.serialize_pem() })
    }

    /// The certificate's fingerprint, which ends the server's addresses.
    pub fn fingerprint(&self) -> Result<Fingerprint, IdentityError> {
        Ok(Fingerprint::of(&self.certificate()?))
    }

    /// The server's settings for control connections: TLS 1.3, with no client certificates and no tickets.
    pub fn server_config(&self) -> Result<ServerConfig, IdentityError> {
        let key = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())
            .map_err(|_| IdentityError::Key("no private key in PEM".into()))?;
        let certificate = self.certificate()?;
        let mut config = server_builder()
            .and_then(|builder| builder.with_single_cert(vec![certificate], key))
            .map_err(|error| IdentityError::Key(error.to_string()))?;
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn certificate(&self) -> Result<CertificateDer<'static>, IdentityError> {
        CertificateDer::from_pem_slice(self.certificate_pem.as_bytes())
            .map_err(|error| IdentityError::Certificate(error.to_string()))
    }
}

/// 32 random bytes that are never shown.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 32]);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("hidden")
    }
}

/// What a client needs to reach its worker. It travels on the control connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientCredentials {
    /// The session that the worker serves.
    pub session: SessionId,
    /// The fingerprint of the worker's public key.
    pub(crate) worker: Fingerprint,
    /// What the client shows the worker.
    pub(crate) secret: Secret,
}

/// What a worker needs to prove itself to its client, and to recognise it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerCredentials {
    /// The session that the worker serves.
    pub session: SessionId,
    key_seed: Secret,
    /// What the client must show.
    pub(crate) secret: Secret,
}

/// Makes a new session's id, Ed25519 key and secret.
pub fn session_credentials() -> Result<(ClientCredentials, WorkerCredentials), IdentityError> {
    credentials_of(SessionId(random()?), Secret(random()?), Secret(random()?))
}

/// Returns both ends' credentials for an id, the seed of an Ed25519 key, and a secret.
pub(crate) fn credentials_of(
    session: SessionId,
    key_seed: Secret,
    secret: Secret,
) -> Result<(ClientCredentials, WorkerCredentials), IdentityError> {
    let pair = Ed25519KeyPair::from_seed_unchecked(&key_seed.0).map_err(cannot_generate)?;
    let worker = Fingerprint::of(pair.public_key().as_der().map_err(cannot_generate)?.as_ref());
    let for_client = ClientCredentials { session, worker, secret: secret.clone() };
    let for_worker = WorkerCredentials { session, key_seed, secret };
    Ok((for_client, for_worker))
}

impl WorkerCredentials {
    /// The worker's settings for call connections: a raw public key, and traffic keys that [`crate::record`] can take.
    pub(crate) fn server_config(&self) -> Result<ServerConfig, IdentityError> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&self.key_seed.0).map_err(cannot_generate)?;
        let public = pair.public_key().as_der().map_err(cannot_generate)?.as_ref().to_vec();
        let private = PrivateKeyDer::Pkcs8(pair.to_pkcs8v1().map_err(cannot_generate)?.as_ref().to_vec().into());
        let signer = provider().key_provider.load_private_key(private).map_err(cannot_generate)?;
        let resolver = AlwaysResolvesServerRawPublicKeys::new(Arc::new(CertifiedKey::new(vec![public.into()], signer)));
        let mut config = server_builder().map_err(cannot_generate)?.with_cert_resolver(Arc::new(resolver));
        config.send_tls13_tickets = 0;
        config.enable_secret_extraction = true;
        Ok(config)
    }
}

/// Returns random bytes for a key or a secret.
pub(crate) fn random<const N: usize>() -> Result<[u8; N], IdentityError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(cannot_generate)?;
    Ok(bytes)
}

fn cannot_generate(cause: impl fmt::Display) -> IdentityError {
    IdentityError::Generate(cause.to_string())
}

fn provider() -> Arc<CryptoProvider> {
    // AES-128 first: it has four rounds fewer, and encrypting bounds the rate of a connection.
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    Arc::new(CryptoProvider { cipher_suites, ..default_provider() })
}

fn server_builder() -> Result<rustls::ConfigBuilder<ServerConfig, rustls::server::WantsServerCert>, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(provider());
    Ok(builder.with_protocol_versions(&[&rustls::version::TLS13])?.with_no_client_auth())
}

/// What the other end must prove that it holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pin {
    /// A server's certificate, on a control connection.
    Certificate(Fingerprint),
    /// A worker's public key, on a call connection.
    RawKey(Fingerprint),
}

impl Pin {
    /// The settings of a client that accepts only this certificate or key.
    pub fn client_config(self) -> Result<Arc<ClientConfig>, rustls::Error> {
        let provider = provider();
        let verifier = PinVerifier { pin: self, algorithms: provider.signature_verification_algorithms };
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        config.enable_secret_extraction = matches!(self, Self::RawKey(_));
        Ok(Arc::new(config))
    }
}

/// A name to give rustls. The pin alone decides, so no name is sent or checked.
pub(crate) fn any_server_name() -> ServerName<'static> {
    ServerName::from(std::net::Ipv4Addr::UNSPECIFIED)
}

/// Accepts the one certificate or key that is pinned, whoever signed it.
#[derive(Debug)]
struct PinVerifier {
    pin: Pin,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (Pin::Certificate(expected) | Pin::RawKey(expected)) = self.pin;
        if Fingerprint::of(presented) == expected {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self.pin {
            Pin::Certificate(_) => rustls::crypto::verify_tls13_signature(message, presented, signed, &self.algorithms),
            Pin::RawKey(_) => {
                let key = SubjectPublicKeyInfoDer::from(presented.as_ref());
                rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }

    fn requires_raw_public_keys(&self) -> bool {
        matches!(self.pin, Pin::RawKey(_))
    }
}
