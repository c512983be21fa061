//! The thread of one end of a peer connection.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use outboard_link::{PeerKey, PeerReceiver, PeerSender};
use outboard_protocol::calls::{PeerEvent, PeerId, PeerRole};
use rustix::net::Shutdown;

use super::sockets::{self, Offer};
use crate::connection::wake_dispatcher;
use crate::driver::PinnedLoan;

/// Lets the dispatcher end whatever the thread is doing on its socket.
#[derive(Default)]
pub(super) struct Interrupter(Mutex<Interruption>);

#[derive(Default)]
struct Interruption {
    socket: Option<OwnedFd>,
    has_happened: bool,
}

impl Interrupter {
    /// Shuts the thread's socket down, and any that it would use later.
    pub fn interrupt(&self) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.has_happened = true;
        if let Some(socket) = state.socket.take() {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
    }

    fn watch(&self, socket: &OwnedFd) -> io::Result<()> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if state.has_happened {
            return Err(ErrorKind::Interrupted.into());
        }
        state.socket = Some(socket.try_clone()?);
        Ok(())
    }
}

/// What the thread works with.
pub(super) struct EndThread {
    pub id: PeerId,
    pub role: PeerRole,
    pub offers: Receiver<Offer>,
    /// The memory of each message, in their order.
    pub messages: Receiver<PinnedLoan>,
    pub events: Sender<(PeerId, PeerEvent)>,
    pub interrupter: Arc<Interrupter>,
}

impl EndThread {
    /// Connects, and passes messages until the end is closed or the connection fails.
    pub fn run(self) {
        let served = match self.role {
            PeerRole::Sender => self.send(),
            PeerRole::Receiver => self.receive(),
        };
        // The other end learns of a failure at once.
        self.interrupter.interrupt();
        if let Err(error) = served {
            self.report(PeerEvent::Failed(match error.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                    "the other end has closed it, so its program or its server has probably ended".into()
                }
                _ => error.to_string(),
            }));
        }
    }

    fn send(&self) -> io::Result<()> {
        let Ok(offer) = self.offers.recv() else { return Ok(()) };
        let mut sender = self.open(offer, PeerSender::open)?;
        self.pass_messages(|message| sender.send(message).map(|()| message.len()))
    }

    fn receive(&self) -> io::Result<()> {
        // A socket that proves nothing disturbs nothing.
        let Some(mut receiver) = self.offers.iter().find_map(|offer| self.open(offer, PeerReceiver::open).ok()) else {
            return Ok(());
        };
        self.pass_messages(|room| receiver.receive(room))
    }

    fn open<T>(&self, (socket, key): Offer, handshake: fn(OwnedFd, &PeerKey) -> io::Result<T>) -> io::Result<T> {
        self.interrupter.watch(&socket)?;
        let connection = handshake(socket, &key)?;
        sockets::stop_waiting(self.id);
        self.report(PeerEvent::Connected);
        Ok(connection)
    }

    fn pass_messages(&self, mut pass: impl FnMut(&mut [u8]) -> io::Result<usize>) -> io::Result<()> {
        for mut memory in &self.messages {
            let len_bytes = pass(memory.bytes_mut())? as u32;
            // The client may free the memory as soon as it hears of the message.
            drop(memory);
            self.report(PeerEvent::Passed { len_bytes });
        }
        Ok(())
    }

    fn report(&self, event: PeerEvent) {
        let _ = self.events.send((self.id, event));
        wake_dispatcher();
    }
}
