//! The dispatcher's table of the ends of peer connections.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{Notice, OpenPeer, PassMessage, PeerEvent, PeerId, PeerUse};

use super::sockets;
use super::thread::{EndThread, Interrupter};
use crate::connection::ClientLink;
use crate::driver::{AddressSpace, CudaResult, PinnedLoan};

/// The most ends of one session. Each takes a thread and two descriptors.
const MAX_ENDS: usize = 400;
/// The most messages that may wait at one end. NCCL has at most 32.
const MAX_WAITING_MESSAGES: usize = 256;

struct End {
    used_by: PeerUse,
    messages: Sender<PinnedLoan>,
    /// The pinned range of each message that has not been reported, oldest first.
    waiting: VecDeque<u64>,
    interrupter: Arc<Interrupter>,
    thread: JoinHandle<()>,
}

/// A session's ends of peer connections.
pub struct Peers {
    ends: Map<PeerId, End>,
    events: Receiver<(PeerId, PeerEvent)>,
    event_sender: Sender<(PeerId, PeerEvent)>,
}

impl Peers {
    /// Starts with no ends.
    pub fn new() -> Peers {
        let (event_sender, events) = mpsc::channel();
        Peers { ends: Map::default(), events, event_sender }
    }

    /// Whether NCCL has a connection here.
    pub fn serves_nccl(&self) -> bool {
        self.ends.values().any(|end| end.used_by == PeerUse::Nccl)
    }

    /// Whether a message has not been reported.
    pub fn is_busy(&self) -> bool {
        self.ends.values().any(|end| !end.waiting.is_empty())
    }

    /// Opens an end, whose thread waits for a socket.
    pub fn open(&mut self, &OpenPeer { id, role, used_by }: &OpenPeer, client: &mut ClientLink) -> CudaResult {
        if self.ends.contains_key(&id) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        if self.ends.len() >= MAX_ENDS {
            client.explain_refusal(format!("a process may have at most {MAX_ENDS} connections to other servers' GPUs"));
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        let (messages, received_messages) = mpsc::channel();
        let interrupter = Arc::new(Interrupter::default());
        let thread = EndThread {
            id,
            role,
            offers: sockets::wait_for(id),
            messages: received_messages,
            events: self.event_sender.clone(),
            interrupter: interrupter.clone(),
        };
        let Ok(thread) = std::thread::Builder::new().name("peer".into()).spawn(|| thread.run()) else {
            sockets::stop_waiting(id);
            return Err(CUDA_ERROR_OPERATING_SYSTEM);
        };
        self.ends.insert(id, End { used_by, messages, waiting: VecDeque::new(), interrupter, thread });
        Ok(())
    }

    /// Has an end send or receive a message. If it cannot, the connection fails, and the program's context does not.
    pub fn pass(&mut self, request: &PassMessage, space: &AddressSpace, client: &mut ClientLink) {
        // The client has been told of an end that has failed, or that a move has left behind.
        let Some(end) = self.ends.get_mut(&request.id) else { return };
        match space.lend(request.memory.clone()).filter(|_| end.waiting.len() < MAX_WAITING_MESSAGES) {
            Some(memory) => {
                end.waiting.push_back(memory.pinned_start());
                let _ = end.messages.send(memory);
            }
            None => self.fail(request.id, "a message is not in pinned memory, or too many are waiting", client),
        }
    }

    /// Closes an end, and waits until its thread has left the session's memory.
    pub fn close(&mut self, id: PeerId) {
        let Some(End { messages, interrupter, thread, .. }) = self.ends.remove(&id) else { return };
        sockets::stop_waiting(id);
        drop(messages);
        interrupter.interrupt();
        let _ = thread.join();
    }

    /// Fails the connections that have messages in the pinned range at an address, which is about to go.
    pub fn abandon_messages_in(&mut self, pinned: u64, client: &mut ClientLink) {
        let users = self.ends.iter().filter(|(_, end)| end.waiting.contains(&pinned));
        for id in Vec::from_iter(users.map(|(id, _)| *id)) {
            self.fail(id, "the program has freed the memory of a message", client);
        }
    }

    fn fail(&mut self, id: PeerId, cause: &str, client: &mut ClientLink) {
        self.close(id);
        client.send(&Notice::Peer(id, PeerEvent::Failed(cause.into())), &[]);
    }

    /// Tells the client what the threads have done. Returns whether they had done anything.
    #[inline]
    pub fn report(&mut self, client: &mut ClientLink) -> bool {
        let mut has_reported = false;
        while !self.ends.is_empty()
            && !client.is_muted
            && let Ok((id, event)) = self.events.try_recv()
        {
            let Some(end) = self.ends.get_mut(&id) else { continue };
            match event {
                PeerEvent::Connected => {}
                PeerEvent::Passed { .. } => _ = end.waiting.pop_front(),
                PeerEvent::Failed(_) => self.close(id),
            }
            client.send(&Notice::Peer(id, event), &[]);
            has_reported = true;
        }
        has_reported
    }
}
