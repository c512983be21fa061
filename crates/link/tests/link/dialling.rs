//! Control connections, and each way of failing to open one.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_link::*;

use crate::support::*;

fn address(endpoint: impl ToString, fingerprint: Fingerprint) -> Address {
    format!("outboard://s3cret@{}/{fingerprint}", endpoint.to_string()).parse().unwrap()
}

/// A server that echoes on control connections. Returns its port.
fn echo_server(identity: &Identity) -> u16 {
    let config = Arc::new(identity.server_config().unwrap());
    let address = listen(move |mut stream| {
        assert_eq!(read_preamble(&mut stream), Some(Preamble::Control));
        let mut tls = rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream);
        let mut bytes = [0; 4096];
        while let Ok(count @ 1..) = tls.read(&mut bytes) {
            tls.write_all(&bytes[..count]).unwrap();
        }
    });
    address.port()
}

fn failure(endpoint: impl ToString) -> DialFailure {
    let error = dial(&address(endpoint.to_string(), Fingerprint([7; 32]))).err().unwrap();
    let line = error.to_string();
    assert!(line.contains(&endpoint.to_string()) && line.contains("; ") && !line.contains("s3cret"), "{line}");
    error.cause
}

#[test]
fn a_control_connection_carries_bytes_until_its_deadline() {
    let identity = Identity::generate().unwrap();
    let port = echo_server(&identity);
    for host in ["127.0.0.1", "localhost"] {
        let mut control = dial(&address(format!("{host}:{port}"), identity.fingerprint().unwrap())).unwrap();
        control.set_deadline(Some(Instant::now() + PATIENCE));
        let (sent, mut echo) = (b"abcde".repeat(10_000), vec![0; 50_000]);
        control.write_all(&sent).unwrap();
        control.read_exact(&mut echo).unwrap();
        assert!(sent == echo && control.unix_socket().is_none());
        control.set_deadline(Some(Instant::now() + Duration::from_millis(10)));
        assert_eq!(control.read(&mut echo).unwrap_err().kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn a_unix_connection_carries_descriptors_or_a_refusal() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("outboard.sock");
    let address = Address::Unix(path.clone());
    assert!(matches!(dial(&address).err().unwrap().cause, DialFailure::Refused));
    let listener = UnixListener::bind(path).unwrap();

    let (mut control, mut served) = (dial(&address).unwrap(), listener.accept().unwrap().0);
    assert_eq!(read_preamble(&mut served), Some(Preamble::Control));
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(b"inside", 0).unwrap();
    assert!(send_with_descriptors(&served, b"", &[file.as_fd()]).is_err());
    assert_eq!(send_with_descriptors(&served, b"hello!", &[file.as_fd()]).unwrap(), 6);
    let (mut bytes, mut descriptors) = ([0; 6], Vec::new());
    assert_eq!((control.read_with_descriptors(&mut bytes, &mut descriptors).unwrap(), &bytes), (6, b"hello!"));
    std::fs::File::from(descriptors.remove(0)).read_exact_at(&mut bytes, 0).unwrap();
    assert_eq!(&bytes, b"inside");

    let mut control = dial(&address).unwrap();
    listener.accept().unwrap().0.write_all(&Refusal::Busy.to_bytes()).unwrap();
    assert!(control.read(&mut bytes).unwrap_err().to_string().contains("too many connections"));
}

#[test]
fn each_failure_to_dial_has_its_own_cause() {
    in_time(|| {
        // Bound but not listening, so that no other test can take the port.
        let dead =
            rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
        rustix::net::bind(&dead, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
        assert!(matches!(
            failure(TcpListener::from(dead.try_clone().unwrap()).local_addr().unwrap()),
            DialFailure::Refused
        ));

        assert!(matches!(failure("outboard.invalid:1"), DialFailure::UnknownHost(_)));
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(matches!(failure(silent.local_addr().unwrap()), DialFailure::Silent));
        assert!(matches!(failure(listen(drop)), DialFailure::HungUp));

        let saying = |bytes: &'static [u8]| failure(listen(move |stream| answer(stream, bytes)));
        assert!(matches!(saying(b"HTTP/1.1 400 Bad Request\r\n\r\n"), DialFailure::NotOutboard));
        assert!(matches!(saying(b"\x15\x03\x03\0\x02\x02\x0a"), DialFailure::NotOutboard));
        assert!(matches!(saying(b"OUTBOARD\x09\0\x02\0"), DialFailure::Version(9)));
        assert!(matches!(saying(b"OUTBOARD\x01\0\x03\0"), DialFailure::Busy));

        let port = echo_server(&Identity::generate().unwrap());
        assert!(matches!(failure(format!("127.0.0.1:{port}")), DialFailure::WrongFingerprint));
    });
}

#[test]
fn a_damaged_identity_is_reported() {
    let (good, other) = (Identity::generate().unwrap(), Identity::generate().unwrap());
    let no_certificate = Identity { certificate_pem: "nonsense".into(), ..good.clone() };
    assert!(matches!(no_certificate.fingerprint(), Err(IdentityError::Certificate(_))));
    for key_pem in [String::new(), other.key_pem] {
        assert!(matches!(Identity { key_pem, ..good.clone() }.server_config(), Err(IdentityError::Key(_))));
    }
}
