//! Compares the link's TLS records with each way in which rustls's own API can do the same work.
//!
//! The work is the link's: a 32-byte header and then bytes out of a ring, received into another ring. All contenders
//! use AES-128-GCM from aws-lc and equally large buffers, and what arrives is checked. Each round times every
//! contender once, in CPU time, so other load on the machine matters little. The output has the medians of the rounds,
//! and the median of each round's ratio to the link.
//!
//! Data flows one way, so the lock that rustls's connections need for a second direction is never contended.

mod contenders;
#[path = "../../tests/records/handshake.rs"]
mod handshake;

use std::io::{Cursor, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use contenders::{CONTENDERS, Pair, ReceiveHalf, SendHalf};
use rustix::time::{ClockId, clock_gettime};

const ROUNDS: usize = 31;
const HEADER: [u8; 32] = [1; 32];
/// The sizes of the client's outbound ring and of the worker's inbound ring.
const SOURCE_BYTES: usize = 32 << 20;
const TARGET_BYTES: usize = 16 << 20;

/// Where the records go between sealing and opening.
#[derive(Clone, Copy)]
enum Path {
    /// A buffer, which leaves only the cost of the records.
    Memory,
    /// A loopback connection between two threads, with its system calls.
    Tcp,
}

struct Workload {
    name: &'static str,
    path: Path,
    segment_bytes: usize,
    segments: usize,
}

/// Large segments are not timed in memory. There the benchmark's own copies would decide the result, as some processors
/// copy several times slower at certain alignments.
const WORKLOADS: [Workload; 3] = [
    Workload { name: "256 KiB, over TCP", path: Path::Tcp, segment_bytes: 256 << 10, segments: 512 },
    Workload { name: "128 B, in memory", path: Path::Memory, segment_bytes: 128, segments: 32_768 },
    Workload { name: "128 B, over TCP", path: Path::Tcp, segment_bytes: 128, segments: 8192 },
];

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

impl Workload {
    fn send(&self, index: usize, sender: &mut dyn SendHalf, source: &[u8], sink: &mut dyn Write) {
        let start = index * self.segment_bytes % source.len();
        sender.send(&HEADER, &source[start..][..self.segment_bytes], sink);
    }

    fn receive(&self, index: usize, receiver: &mut dyn ReceiveHalf, target: &mut [u8], records: &mut dyn Read) {
        let mut header = [0; HEADER.len()];
        receiver.read_exact(&mut header, records);
        assert_eq!(header, HEADER);
        let start = index * self.segment_bytes % target.len();
        receiver.read_exact(&mut target[start..][..self.segment_bytes], records);
    }

    /// Returns the microseconds of CPU time that a segment takes to send and to receive.
    fn measure(&self, Pair { mut sender, mut receiver }: Pair, source: &[u8], target: &mut [u8]) -> f64 {
        target.fill(0);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut far, _) = listener.accept().unwrap();
        near.set_nodelay(true).unwrap();

        let start = cpu_time();
        match self.path {
            Path::Memory => {
                let mut records = Vec::new();
                for index in 0..self.segments {
                    records.clear();
                    self.send(index, &mut *sender, source, &mut records);
                    self.receive(index, &mut *receiver, target, &mut Cursor::new(&records));
                }
            }
            Path::Tcp => std::thread::scope(|scope| {
                scope.spawn(|| {
                    for index in 0..self.segments {
                        self.send(index, &mut *sender, source, &mut near);
                    }
                });
                for index in 0..self.segments {
                    self.receive(index, &mut *receiver, target, &mut far);
                }
            }),
        }
        let spent = cpu_time() - start;

        let arrived_bytes = target.len().min(self.segments * self.segment_bytes);
        assert!(target[..arrived_bytes] == source[..arrived_bytes]);
        spent.as_secs_f64() * 1e6 / self.segments as f64
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    // The source repeats, so that each place in the target always gets the same bytes.
    let mut target = vec![0; TARGET_BYTES];
    fastrand::fill(&mut target);
    let source = target.repeat(SOURCE_BYTES / TARGET_BYTES);

    println!("CPU time to send and receive one segment, in µs, and its ratio to the link's");
    print!("{:20}", "");
    for contender in &CONTENDERS {
        print!("{:>22}", contender.name);
    }
    println!();

    for workload in &WORKLOADS {
        let mut rounds = [[0.0; CONTENDERS.len()]; ROUNDS];
        for (number, round) in rounds.iter_mut().enumerate() {
            // Another contender goes first in each round.
            for turn in 0..CONTENDERS.len() {
                let index = (number + turn) % CONTENDERS.len();
                round[index] = workload.measure((CONTENDERS[index].connect)(), &source, &mut target);
            }
        }
        print!("{:20}", workload.name);
        for index in 0..CONTENDERS.len() {
            let time = median(rounds.iter().map(|round| round[index]).collect());
            let ratio = median(rounds.iter().map(|round| round[index] / round[0]).collect());
            print!("{time:15.2} ({ratio:.2})");
        }
        println!();
    }
}
