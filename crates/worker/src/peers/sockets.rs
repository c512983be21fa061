//! Brings the sockets that come with the server's orders to the ends that wait for them.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use outboard_base::Map;
use outboard_link::{PeerKey, SessionId};
use outboard_protocol::calls::PeerId;

/// How many sockets may wait for one end's handshake. Further ones are closed.
const MAX_QUEUED: usize = 4;

/// A socket, and the key that its other end must prove.
pub(super) type Offer = (OwnedFd, PeerKey);

struct Waiting {
    /// The key that the server has made for a receiving end.
    expected: Option<PeerKey>,
    offers: SyncSender<Offer>,
}

fn waiting() -> MutexGuard<'static, Map<PeerId, Waiting>> {
    static WAITING: LazyLock<Mutex<Map<PeerId, Waiting>>> = LazyLock::new(Mutex::default);
    WAITING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts to take sockets for an end. They come until [`stop_waiting`].
pub(super) fn wait_for(end: PeerId) -> Receiver<Offer> {
    let (offers, receiver) = mpsc::sync_channel(MAX_QUEUED);
    waiting().insert(end, Waiting { expected: None, offers });
    receiver
}

/// Takes no more sockets for an end.
pub(super) fn stop_waiting(end: PeerId) {
    waiting().remove(&end);
}

/// Notes the key that the server has made for a receiving end.
pub fn expect(end: PeerId, key: PeerKey) {
    waiting().entry(end).and_modify(|waiting| waiting.expected = Some(key));
}

/// Offers a socket to the end that expects the key with this id. If none does, the socket is closed.
pub fn take_incoming(id: SessionId, socket: OwnedFd) {
    let waiting = waiting();
    let mut expecting = waiting.values().filter_map(|waiting| Some((waiting, waiting.expected?)));
    if let Some((waiting, key)) = expecting.find(|(_, key)| key.id() == id) {
        let _ = waiting.offers.try_send((socket, key));
    }
}

/// Gives a sending end the socket that the server has dialled for it.
pub fn take_outgoing(end: PeerId, key: PeerKey, socket: OwnedFd) {
    if let Some(waiting) = waiting().get(&end) {
        let _ = waiting.offers.try_send((socket, key));
    }
}
