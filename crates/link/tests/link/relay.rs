//! A bad network on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crate::support::{Random, until};

pub struct Relay {
    pub address: SocketAddr,
    listener: TcpListener,
    faults: Arc<Mutex<Faults>>,
}

#[derive(Default)]
pub struct Faults {
    pub connections: usize,
    /// Connections numbered below this swallow everything, their ends included.
    pub silent_below: usize,
    /// Connections numbered from this on are closed at once.
    pub closed_from: Option<usize>,
    /// With this, the relay cuts or damages a connection at random bytes.
    pub random: Option<Random>,
    /// How long each read of bytes for the client is kept.
    pub answer_delay: Duration,
    /// While this is set, nothing reaches the client.
    pub holds_answers: bool,
    pub bytes_to_fault: usize,
    pub cuts: usize,
    pub damages: usize,
    sockets: Vec<Arc<TcpStream>>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let (listener, faults) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Faults>>::default());
        let relay = Self {
            address: listener.local_addr().unwrap(),
            listener: listener.try_clone().unwrap(),
            faults: faults.clone(),
        };
        std::thread::spawn(move || {
            while let Ok((near, _)) = listener.accept() {
                let mut state = faults.lock().unwrap();
                let number = state.connections;
                state.connections += 1;
                if state.closed_from.is_some_and(|first| number >= first) {
                    continue;
                }
                let (near, far) = (Arc::new(near), Arc::new(TcpStream::connect(target).unwrap()));
                for (from, to, is_answer) in [(near.clone(), far.clone(), false), (far, near, true)] {
                    state.sockets.push(from.clone());
                    let faults = faults.clone();
                    std::thread::spawn(move || carry(&from, &to, number, is_answer, &faults));
                }
            }
        });
        relay
    }

    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap()
    }

    pub fn cut_all(&self) {
        for socket in self.faults().sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Resets the first connection towards the worker, and tells the client nothing.
    pub fn reset_far_side(&self) {
        let mut faults = self.faults();
        faults.silent_below = 1;
        rustix::net::connect_unspec(&faults.sockets[1]).unwrap();
    }

    /// The port refuses from now on, and stays ours.
    pub fn stop_listening(&self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, number: usize, is_answer: bool, faults: &Mutex<Faults>) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    loop {
        let mut len = from.read(&mut buffer).unwrap_or(0);
        if is_answer {
            let delay = faults.lock().unwrap().answer_delay;
            std::thread::sleep(delay);
        }
        until(|| !(is_answer && faults.lock().unwrap().holds_answers));
        let mut last = len == 0;
        let mut guard = faults.lock().unwrap();
        let state = &mut *guard;
        match &mut state.random {
            _ if number < state.silent_below && last => return,
            _ if number < state.silent_below => continue,
            Some(random) if state.bytes_to_fault < len => {
                // Short reads are preambles and handshakes, whose cleartext a flipped bit can turn into a refusal.
                if len > 10_000 && random.below(5) == 0 {
                    buffer[state.bytes_to_fault] ^= 1;
                    state.damages += 1;
                } else {
                    (len, last) = (state.bytes_to_fault, true);
                    state.cuts += 1;
                }
                // From inside the next handshake to deep inside striped bulk.
                let scale = [4 << 10, 256 << 10, 4 << 20, 24 << 20][random.below(4)];
                state.bytes_to_fault = random.below(scale);
            }
            Some(_) => state.bytes_to_fault -= len,
            None => {}
        }
        drop(guard);
        if to.write_all(&buffer[..len]).is_err() || last {
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            let ours = |socket: &Arc<TcpStream>| std::ptr::eq(&**socket, from) || std::ptr::eq(&**socket, to);
            return faults.lock().unwrap().sockets.retain(|socket| !ours(socket));
        }
    }
}
