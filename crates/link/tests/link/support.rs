//! Links of both kinds, a stand-in for the server, and checked traffic.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use outboard_link::*;

pub const PATIENCE: Duration = Duration::from_secs(120);
/// Longer than any test may take, so a link that ends in a test has not ended by its grace.
pub const LONG_GRACE: Duration = Duration::from_secs(3600);

/// Fails a test that hangs.
pub fn in_time(test: impl FnOnce() + Send + 'static) {
    let (done, finished) = channel::<()>();
    let thread = std::thread::spawn(move || (test(), drop(done)).0);
    assert_ne!(finished.recv_timeout(PATIENCE), Err(RecvTimeoutError::Timeout), "the test hangs");
    thread.join().unwrap();
}

pub fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Serves each connection to a new port on a thread of its own.
pub fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> SocketAddr {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(stream));
        }
    });
    address
}

pub fn read_preamble(stream: &mut impl Read) -> Option<Preamble> {
    let mut bytes = [0; PREAMBLE_BYTES];
    stream.read_exact(&mut bytes).ok().map(|()| Preamble::parse(&bytes).unwrap())
}

pub fn answer(mut stream: TcpStream, bytes: &[u8]) {
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let _ = std::io::copy(&mut stream, &mut std::io::sink());
}

/// A worker's link behind a port.
pub fn serve_worker(grace: Duration) -> (Link, SocketAddr, ClientCredentials) {
    let (client, worker) = session_credentials().unwrap();
    let (link, acceptor) = Link::tls_worker(&worker, grace).unwrap();
    let address = listen(move |mut stream| match read_preamble(&mut stream) {
        Some(Preamble::Calls(session)) if session == worker.session => acceptor.accept(stream.into()),
        _ => answer(stream, &Refusal::SessionGone.to_bytes()),
    });
    (link, address, client)
}

pub fn shared_pair() -> (Link, Link) {
    let (near, far) = UnixStream::pair().unwrap();
    let worker = Link::shared_memory_worker(far.into()).unwrap();
    (Link::shared_memory_client(near.into(), PATIENCE).unwrap(), worker)
}

pub fn tls_pair() -> (Link, Link) {
    let (worker, address, credentials) = serve_worker(LONG_GRACE);
    (Link::tls_client(&address.into(), &credentials, LONG_GRACE).unwrap(), worker)
}

pub fn receive(reader: &mut Reader, handle: &LinkHandle) -> Result<Vec<u8>, Closed> {
    loop {
        if let Some(frame) = reader.try_next()? {
            let mut bytes = vec![0; frame.len_bytes()];
            frame.read(0, &mut bytes);
            return Ok(bytes);
        }
        handle.sleep(None);
    }
}

pub fn next(link: &mut Link) -> Vec<u8> {
    receive(&mut link.reader, &link.handle).unwrap()
}

/// Waits for the link's end, with no frame before it.
pub fn ending(link: &mut Link) -> String {
    receive(&mut link.reader, &link.handle).unwrap_err().to_string()
}

pub fn exchange(client: &mut Link, worker: &mut Link) {
    client.writer.send(&[b"ping"]).unwrap();
    assert_eq!(next(worker), b"ping");
    worker.writer.send(&[b"pong"]).unwrap();
    assert_eq!(next(client), b"pong");
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// Mostly small, now and then of any length, and sometimes the longest.
    pub fn frame(&mut self) -> &'static [u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let mut random = Random(1);
            (0..2 * MAX_FRAME_BYTES).map(|_| random.below(256) as u8).collect()
        });
        let len = match self.below(200) {
            0 => MAX_FRAME_BYTES,
            1..4 => self.below(MAX_FRAME_BYTES),
            4..20 => self.below(40_000),
            _ => self.below(200),
        };
        &NOISE[self.below(MAX_FRAME_BYTES)..][..len]
    }
}

/// Sends `count` frames each way at once, and compares every byte.
pub fn checked_traffic(client: &mut Link, worker: &mut Link, seed: u64, count: usize) {
    std::thread::scope(|scope| {
        for (Link { writer, reader, handle, .. }, sent, expected) in [(client, seed, !seed), (worker, !seed, seed)] {
            scope.spawn(move || {
                let mut random = Random(sent);
                for _ in 0..count {
                    let frame = random.frame();
                    let (head, tail) = frame.split_at(frame.len() / 3);
                    writer.send(&[head, tail]).unwrap();
                }
            });
            scope.spawn(move || {
                let mut random = Random(expected);
                for index in 0..count {
                    assert!(receive(reader, handle).unwrap() == random.frame(), "frame {index} differs");
                }
            });
        }
    });
}
