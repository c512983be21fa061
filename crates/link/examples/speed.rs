//! Measures both transports beside one plain TCP stream on loopback, in interleaved rounds, and prints medians.
//!
//! `speed [RELAY RTT_MICROSECONDS]` adds a round-trip time to TCP and TLS. RELAY is a program that is started as
//! `RELAY LISTEN_PORT TARGET_PORT RTT_MICROSECONDS`.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use outboard_link::{DEFAULT_GRACE, Link, PREAMBLE_BYTES, session_credentials};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// One end of a path.
type End = Box<dyn Path>;

const ROUNDS: usize = 5;
const SMALL_BYTES: usize = 100;
/// A burst fits in every ring, so it times the sender alone.
const BURST_FRAMES: usize = 50_000;
const CHUNK_BYTES: usize = 1 << 20;
const BULK_CHUNKS: usize = 1024;
const PING_TIME: Duration = Duration::from_millis(200);

/// Moves messages whose length both ends know.
trait Path: Send {
    fn put(&mut self, bytes: &[u8]) -> Result<()>;
    fn get(&mut self, bytes: &mut [u8]) -> Result<()>;
}

impl Path for TcpStream {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.write_all(bytes)?)
    }

    fn get(&mut self, bytes: &mut [u8]) -> Result<()> {
        Ok(self.read_exact(bytes)?)
    }
}

/// A link, and how long its reader polls before it sleeps.
struct Polled(Link, Duration);

impl Path for Polled {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.writer.send(&[bytes])?)
    }

    fn get(&mut self, bytes: &mut [u8]) -> Result<()> {
        let mut since = None;
        loop {
            if let Some(frame) = self.0.reader.try_next()? {
                frame.read(0, bytes);
                return Ok(());
            }
            if since.get_or_insert_with(Instant::now).elapsed() >= self.1 {
                self.0.handle.sleep(None);
            }
        }
    }
}

/// Returns the seconds that `put` took, and those until the receiver had everything.
fn stream(from: &mut dyn Path, to: &mut dyn Path, len_bytes: usize, count: usize) -> Result<(f64, f64)> {
    let (sent, mut received) = (vec![1; len_bytes], vec![2; len_bytes]);
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| (0..count).try_for_each(|_| to.get(&mut received)));
        let start = Instant::now();
        (0..count).try_for_each(|_| from.put(&sent))?;
        let sending = start.elapsed();
        receiver.join().map_err(|_| "the receiver panicked")??;
        Ok((sending.as_secs_f64(), start.elapsed().as_secs_f64()))
    })
}

fn round_trip_seconds(near: &mut dyn Path, far: &mut dyn Path) -> Result<f64> {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut message = [1; SMALL_BYTES];
            while message[0] == 1 && far.get(&mut message).and_then(|()| far.put(&message)).is_ok() {}
        });
        let (start, mut times, mut message) = (Instant::now(), Vec::new(), [1; SMALL_BYTES]);
        while message[0] == 1 {
            let sent = Instant::now();
            message[0] = (sent - start < PING_TIME).into();
            near.put(&message)?;
            near.get(&mut message)?;
            times.push(sent.elapsed().as_secs_f64());
        }
        Ok(median(times))
    })
}

fn measure(client: &mut dyn Path, worker: &mut dyn Path) -> Result<[f64; 4]> {
    let gigabytes = (CHUNK_BYTES * BULK_CHUNKS) as f64 / 1e9;
    let upload = gigabytes / stream(client, worker, CHUNK_BYTES, BULK_CHUNKS)?.1;
    let download = gigabytes / stream(worker, client, CHUNK_BYTES, BULK_CHUNKS)?.1;
    let round_trip = round_trip_seconds(client, worker)? * 1e6;
    let send = stream(client, worker, SMALL_BYTES, BURST_FRAMES)?.0 * 1e9 / BURST_FRAMES as f64;
    Ok([send, round_trip, upload, download])
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

struct Relay(Child);

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Where to connect to reach `target`.
fn route(target: SocketAddr) -> Result<(SocketAddr, Option<Relay>)> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok((target, None)),
        [program, round_trip] => {
            let front = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            let arguments = [&front.port().to_string(), &target.port().to_string(), round_trip];
            let relay = Command::new(program).args(arguments).spawn().map_err(|error| format!("{program}: {error}"))?;
            Ok((front, Some(Relay(relay))))
        }
        _ => Err("usage: speed [RELAY RTT_MICROSECONDS]".into()),
    }
}

fn connect_once_listening(address: SocketAddr) -> Result<TcpStream> {
    let start = Instant::now();
    loop {
        match TcpStream::connect(address) {
            Err(_) if start.elapsed() < Duration::from_secs(5) => std::thread::sleep(Duration::from_millis(10)),
            outcome => return Ok(outcome?),
        }
    }
}

fn main() -> Result<()> {
    let cores = std::thread::available_parallelism()?.get();
    let spin = Duration::from_micros(200);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (front, _relay) = route(listener.local_addr()?)?;

    let (near, far) = (connect_once_listening(front)?, listener.accept()?.0);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let mut paths: Vec<(&str, End, End)> = vec![("plain TCP", Box::new(near), Box::new(far))];

    let (for_client, for_worker) = session_credentials()?;
    let (worker, acceptor) = Link::tls_worker(&for_worker, DEFAULT_GRACE)?;
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            if socket.read_exact(&mut [0; PREAMBLE_BYTES]).is_ok() {
                acceptor.accept(socket.into());
            }
        }
    });
    let start = Instant::now();
    let client = Link::tls_client(&front.into(), &for_client, DEFAULT_GRACE)?;
    println!("{cores} cores; the TLS link opened in {:.2} ms", start.elapsed().as_secs_f64() * 1e3);
    // Polling readers would take the cores that the link's own threads need.
    let tls_spin = if cores >= 8 { spin } else { Duration::ZERO };
    paths.push(("TLS", Box::new(Polled(client, tls_spin)), Box::new(Polled(worker, tls_spin))));

    let (near, far) = UnixStream::pair()?;
    let (worker, client) =
        (Link::shared_memory_worker(far.into())?, Link::shared_memory_client(near.into(), DEFAULT_GRACE)?);
    paths.push(("shared memory", Box::new(Polled(client, spin)), Box::new(Polled(worker, spin))));

    let mut rounds = vec![Vec::new(); paths.len()];
    for _ in 0..ROUNDS {
        for ((_, client, worker), results) in paths.iter_mut().zip(&mut rounds) {
            results.push(measure(&mut **client, &mut **worker)?);
        }
    }
    let medians = |path: usize| [0, 1, 2, 3].map(|column| median(rounds[path].iter().map(|row| row[column]).collect()));
    println!(
        "{:14}{:>14}{:>16}{:>22}{:>22}",
        "", "send 100 B, ns", "round trip, µs", "up, GB/s (of TCP)", "down, GB/s (of TCP)"
    );
    for (index, (name, ..)) in paths.iter().enumerate() {
        let ([send, round_trip, up, down], [.., plain_up, plain_down]) = (medians(index), medians(0));
        let (up_ratio, down_ratio) = (up / plain_up, down / plain_down);
        println!("{name:14}{send:14.1}{round_trip:16.1}{up:15.2} ({up_ratio:.2}){down:15.2} ({down_ratio:.2})");
    }
    Ok(())
}
