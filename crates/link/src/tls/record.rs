//! TLS 1.3 records (RFC 8446, section 5) under the keys of a handshake that rustls made.
//!
//! rustls's own record layer has one state for both directions, and allocates and copies for each record. Here the
//! directions are independent, and bytes are encrypted straight out of one ring and decrypted straight into another.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aws_lc_rs::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rustix::event::PollFlags;
use rustix::net::RecvFlags;
use rustls::kernel::KernelConnection;
use rustls::{ConnectionTrafficSecrets, ExtractedSecrets};

use crate::guest::lock;
use crate::socket::Socket;

pub(super) const HEAD_BYTES: usize = 5;
const TAG_BYTES: usize = 16;
const MAX_PLAIN_BYTES: usize = 16 << 10;
const MAX_BODY_BYTES: usize = MAX_PLAIN_BYTES + 256;
/// Enough to make system calls rare, and little enough to stay in a core's own cache.
const BUFFER_BYTES: usize = 272 << 10;
/// AES-GCM is safe for 2^24.5 records under one key.
const RECORDS_PER_KEY: u64 = 1 << 23;

const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
/// The message without its last byte, which asks for an update in return. Our peers do not ask.
const KEY_UPDATE: [u8; 4] = [24, 0, 0, 1];

type Secrets = (u64, ConnectionTrafficSecrets);
type NextSecrets = Box<dyn FnMut() -> Result<Secrets, rustls::Error> + Send>;

pub(super) struct Connection {
    pub sealer: Sealer,
    pub opener: Opener,
}

impl Connection {
    pub fn new<Side: Send + 'static>(
        socket: Arc<Socket>,
        (secrets, schedule): (ExtractedSecrets, KernelConnection<Side>),
    ) -> io::Result<Self> {
        let sending = Arc::new(Mutex::new(schedule));
        let receiving = sending.clone();
        let sealer = Sealer {
            socket: socket.clone(),
            key: Key::new(secrets.tx)?,
            next_secrets: Box::new(move || lock(&sending).update_tx_secret()),
            records_per_key: RECORDS_PER_KEY,
            buffer: vec![0; BUFFER_BYTES].into(),
            filled: 0,
        };
        let opener = Opener {
            socket,
            key: Key::new(secrets.rx)?,
            next_secrets: Box::new(move || lock(&receiving).update_rx_secret()),
            buffer: vec![0; BUFFER_BYTES].into(),
            sealed: 0..0,
            plain: 0..0,
        };
        Ok(Self { sealer, opener })
    }
}

struct Key {
    key: LessSafeKey,
    iv: [u8; NONCE_LEN],
    sequence: u64,
}

impl Key {
    fn new((sequence, secrets): Secrets) -> io::Result<Self> {
        let (algorithm, key, iv) = match &secrets {
            ConnectionTrafficSecrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            ConnectionTrafficSecrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => return Err(ErrorKind::Unsupported.into()),
        };
        let key = LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).map_err(io::Error::other)?);
        Ok(Self { key, iv: iv.as_ref().try_into().map_err(io::Error::other)?, sequence })
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = self.iv;
        nonce[NONCE_LEN - 8..].iter_mut().zip(self.sequence.to_be_bytes()).for_each(|(byte, count)| *byte ^= count);
        self.sequence += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// The sending half. After an error it must be dropped.
pub(super) struct Sealer {
    pub socket: Arc<Socket>,
    key: Key,
    next_secrets: NextSecrets,
    records_per_key: u64,
    buffer: Box<[u8]>,
    filled: usize,
}

impl Sealer {
    /// Waits for as long as the socket is full and open.
    pub fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        for plain in parts.iter().flat_map(|part| part.chunks(MAX_PLAIN_BYTES)) {
            if self.key.sequence >= self.records_per_key {
                self.seal(HANDSHAKE, &[&KEY_UPDATE[..], &[0]].concat())?;
                self.key = Key::new((self.next_secrets)().map_err(io::Error::other)?)?;
            }
            self.seal(APPLICATION_DATA, plain)?;
        }
        self.flush()
    }

    fn seal(&mut self, content_type: u8, plain: &[u8]) -> io::Result<()> {
        let body_bytes = plain.len() + 1 + TAG_BYTES;
        if self.filled + HEAD_BYTES + body_bytes > self.buffer.len() {
            self.flush()?;
        }
        let (head, body) = self.buffer[self.filled..][..HEAD_BYTES + body_bytes].split_at_mut(HEAD_BYTES);
        head.copy_from_slice(&[APPLICATION_DATA, 3, 3, (body_bytes >> 8) as u8, body_bytes as u8]);
        let (sealed, trailer) = body.split_at_mut(plain.len());
        let nonce = self.key.next_nonce();
        let result =
            self.key.key.seal_out_of_place_scatter(nonce, Aad::from(head), plain, sealed, &[content_type], trailer);
        self.filled += HEAD_BYTES + body_bytes;
        result.map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.until(None).write_all(&self.buffer[..std::mem::take(&mut self.filled)])
    }
}

pub(super) type Spin<'a> = &'a dyn Fn(&dyn Fn() -> bool);

/// How a read waits for bytes.
#[derive(Clone, Copy)]
pub(super) struct Wait<'a> {
    /// It fails with `TimedOut` when nothing at all arrives for this long.
    pub silence: Duration,
    /// Polls, before the thread sleeps, until the function that it is given finds bytes.
    pub spin: Option<Spin<'a>>,
}

/// The receiving half. After an error it must be dropped.
pub(super) struct Opener {
    pub socket: Arc<Socket>,
    key: Key,
    next_secrets: NextSecrets,
    buffer: Box<[u8]>,
    /// Received and not yet decrypted.
    sealed: Range<usize>,
    /// Decrypted and not yet read.
    plain: Range<usize>,
}

impl Opener {
    /// After an error, `out` may hold bytes that are not authentic.
    pub fn read_exact(&mut self, mut out: &mut [u8], wait: Wait) -> io::Result<()> {
        while !out.is_empty() {
            let count = if self.plain.is_empty() {
                self.open_record(out, wait)?
            } else {
                let count = self.plain.len().min(out.len());
                out[..count].copy_from_slice(&self.buffer[self.plain.start..][..count]);
                self.plain.start += count;
                count
            };
            out = &mut out[count..];
        }
        Ok(())
    }

    /// Decrypts into `out` and returns how much, if the record fits there with its type. Otherwise fills `self.plain`.
    fn open_record(&mut self, out: &mut [u8], wait: Wait) -> io::Result<usize> {
        let damaged = || io::Error::new(ErrorKind::InvalidData, "a TLS record was damaged on the way");
        self.fill(HEAD_BYTES, wait)?;
        let head: [u8; HEAD_BYTES] = std::array::from_fn(|index| self.buffer[self.sealed.start + index]);
        let body_bytes = body_bytes(&head);
        if head[0] != APPLICATION_DATA || !(TAG_BYTES + 1..=MAX_BODY_BYTES).contains(&body_bytes) {
            return Err(damaged());
        }
        self.fill(HEAD_BYTES + body_bytes, wait)?;
        let start = self.sealed.start + HEAD_BYTES;
        self.sealed.start = start + body_bytes;

        let (sealed, tag) = self.buffer[start..][..body_bytes].split_at_mut(body_bytes - TAG_BYTES);
        let (nonce, direct) = (self.key.next_nonce(), sealed.len() <= out.len());
        let inner: &[u8] = if direct {
            let inner = &mut out[..sealed.len()];
            self.key.key.open_separate_gather(nonce, Aad::from(head), sealed, tag, inner).map_err(|_| damaged())?;
            inner
        } else {
            self.key.key.open_in_place_separate_tag(nonce, Aad::from(head), tag, sealed).map_err(|_| damaged())?
        };
        let len = inner.iter().rposition(|&byte| byte != 0).ok_or_else(damaged)?;
        match inner[len] {
            APPLICATION_DATA if direct => return Ok(len),
            APPLICATION_DATA => self.plain = start..start + len,
            HANDSHAKE if inner[..len.saturating_sub(1)] == KEY_UPDATE => {
                self.key = Key::new((self.next_secrets)().map_err(io::Error::other)?)?;
            }
            // An alert, or a message that our peers never send.
            _ => return Err(ErrorKind::UnexpectedEof.into()),
        }
        Ok(0)
    }

    fn fill(&mut self, wanted_bytes: usize, wait: Wait) -> io::Result<()> {
        if self.sealed.is_empty() || self.sealed.start + wanted_bytes > self.buffer.len() {
            self.buffer.copy_within(self.sealed.clone(), 0);
            self.sealed = 0..self.sealed.len();
        }
        while self.sealed.len() < wanted_bytes {
            let now = Instant::now();
            if let Some(spin) = wait.spin {
                // Unlike `recv`, `poll` does not take the socket's lock from the thread that sends.
                spin(&|| self.socket.wait(PollFlags::IN, Some(now)).is_ok());
            }
            let room = &mut self.buffer[self.sealed.end..];
            match self.socket.receive(room, RecvFlags::empty(), Some(now + wait.silence))? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => self.sealed.end += count,
            }
        }
        Ok(())
    }
}

pub(super) fn body_bytes(head: &[u8; HEAD_BYTES]) -> usize {
    u16::from_be_bytes([head[3], head[4]]).into()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::identity::Pin;
    use crate::tls::handshake;
    use crate::{PREAMBLE_BYTES, session_credentials};

    /// The peer is rustls's own record layer, which checks every record and key update against the standard.
    #[test]
    fn records_and_key_updates_agree_with_rustls() {
        let (client, worker) = session_credentials().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        let message: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251 * (index % 3)) as u8).collect();
        let expected = message.clone();
        let peer = std::thread::spawn(move || {
            far.read_exact(&mut [0; PREAMBLE_BYTES]).unwrap();
            let tls = rustls::ServerConnection::new(Arc::new(worker.server_config().unwrap())).unwrap();
            let mut stream = rustls::StreamOwned::new(tls, far);
            let mut received = vec![0; expected.len()];
            stream.read_exact(&mut received).unwrap();
            assert!(received == expected);
            for piece in received.chunks(100_001) {
                stream.conn.refresh_traffic_keys().unwrap();
                stream.write_all(piece).unwrap();
            }
            stream
        });
        let config = Pin::RawKey(client.worker).client_config().unwrap();
        let deadline = Instant::now() + Duration::from_secs(30);
        let mut connection = handshake::as_client(Socket::new(near.into()), config, client.session, deadline).unwrap();
        connection.sealer.records_per_key = 7;
        connection.sealer.send(&[&message[..5], &[], &message[5..]]).unwrap();
        assert!(connection.sealer.key.sequence <= 7);

        let mut echo = vec![0; message.len()];
        for piece in echo.chunks_mut(40_000) {
            connection.opener.read_exact(piece, Wait { silence: Duration::from_secs(30), spin: None }).unwrap();
        }
        assert!(echo == message);
        peer.join().unwrap();
    }
}
