//! A session's questions and reports to the server. While there is no server, a question waits for the next one.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use outboard_link::ConnectionEvent;
use outboard_protocol::calls::IpcKey;
use outboard_protocol::control::moves::MoveId;
use outboard_protocol::supervisor::{
    Channel, DeviceHoldings, Directive, Fetched, ParkOutcome, Stage, Status, WithDirective, WorkerMessage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::directives::post_directive;
use super::restatement::{IpcExport, Restatement};

/// The socket on which a worker talks to its server. Each part that has questions holds a clone.
///
/// Any thread may tell the server something, but only the dispatcher asks. Every `device` is a number in the session.
#[derive(Clone)]
pub struct ServerChannel {
    conversation: Arc<Mutex<Conversation>>,
    /// Notified when a server has adopted the worker, and when the client has gone.
    changed: Arc<Condvar>,
}

/// The state under the lock. A message is sent and noted under one hold of the lock, so a new server learns of each
/// change exactly once: from the restatement, or from the message.
#[derive(Default)]
struct Conversation {
    /// The socket, unless the server has gone.
    channel: Option<Arc<Channel>>,
    restatement: Restatement,
    /// The latest change in the connection to the client.
    connection_event: Option<ConnectionEvent>,
    /// When the client went, if it has.
    client_left: Option<Instant>,
}

impl Conversation {
    fn tell(&self, message: &impl Serialize) {
        if let Some(channel) = &self.channel {
            // The next server gets the restatement in place of a message that is lost.
            let _ = channel.tell(message);
        }
    }

    fn follow(&mut self, directive: Option<Directive>) {
        if let Some(directive) = directive {
            self.restatement.note_directive(&directive);
            post_directive(directive);
        }
    }

    fn hang_up(&mut self) {
        if let Some(channel) = self.channel.take() {
            channel.shut_down();
        }
    }
}

// The coming and going of servers.
impl ServerChannel {
    /// Wraps the worker's second socket. `simulated_memory` is the file in which the simulator counts memory.
    pub fn new(channel: Channel, simulated_memory: Option<OwnedFd>) -> ServerChannel {
        let restatement = Restatement { simulated_memory, ..Restatement::default() };
        let conversation = Conversation { channel: Some(Arc::new(channel)), restatement, ..Conversation::default() };
        ServerChannel { conversation: Arc::new(Mutex::new(conversation)), changed: Arc::default() }
    }

    /// Notes that the session has `device_count` devices, and holds nothing of them yet.
    pub fn start_session(&self, device_count: usize, is_arriving: bool) {
        let holdings = &mut self.lock().restatement.holdings;
        holdings.devices = vec![DeviceHoldings::default(); device_count];
        holdings.is_arriving = is_arriving;
    }

    /// Keeps the session's spill file for the next server.
    pub fn keep_spill_file(&self, file: OwnedFd) {
        self.lock().restatement.spill_file.get_or_insert(file);
    }

    /// Notes that the server has gone.
    pub fn note_server_gone(&self) {
        self.lock().hang_up();
    }

    /// Returns whether the server has gone, and no other has adopted the worker yet.
    pub fn is_server_gone(&self) -> bool {
        self.lock().channel.is_none()
    }

    /// Restates what the session holds to a new server on `orders`, and talks to that server on `channel` from now on.
    pub fn change_server(&self, orders: &Channel, channel: Channel) -> io::Result<()> {
        let mut conversation = self.lock();
        conversation.restatement.send(orders)?;
        conversation.channel = Some(Arc::new(channel));
        if let Some(event) = conversation.connection_event {
            conversation.tell(&WorkerMessage::ConnectionEvent(event));
        }
        if conversation.client_left.is_some() {
            conversation.tell(&WorkerMessage::Finishing);
        }
        self.changed.notify_all();
        Ok(())
    }

    /// Returns when the client went, if it has.
    pub fn client_left(&self) -> Option<Instant> {
        self.lock().client_left
    }

    /// Returns whether the client's own machine has closed its connection, and the client has not dialled again.
    pub fn has_client_hung_up(&self) -> bool {
        self.lock().connection_event == Some(ConnectionEvent::HungUp { tunnelled: false })
    }

    fn lock(&self) -> MutexGuard<'_, Conversation> {
        self.conversation.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks until a server answers. Returns the answer with its descriptors, and the lock under which to note it.
    ///
    /// If the client has gone and there is no server, nobody is left to wait for, and the answer is its default.
    fn ask_with_files<T: DeserializeOwned + Default>(
        &self,
        question: WorkerMessage,
        files: &[OwnedFd],
    ) -> (T, Vec<OwnedFd>, MutexGuard<'_, Conversation>) {
        let must_wait = |it: &mut Conversation| it.channel.is_none() && it.client_left.is_none();
        let mut conversation = self.lock();
        loop {
            conversation = self.changed.wait_while(conversation, must_wait).unwrap_or_else(PoisonError::into_inner);
            let Some(channel) = conversation.channel.clone() else { return (T::default(), Vec::new(), conversation) };
            let sent = channel.send(&question, files);
            drop(conversation);
            let received = sent.ok().and_then(|()| channel.receive().ok());
            conversation = self.lock();
            // A new server has not been told of what the old one granted last, so it must be asked again.
            if !conversation.channel.as_ref().is_some_and(|current| Arc::ptr_eq(current, &channel)) {
                continue;
            }
            match received {
                Some((answer, files)) => return (answer, files, conversation),
                None => conversation.hang_up(),
            }
        }
    }

    fn ask<T: DeserializeOwned + Default>(&self, question: WorkerMessage) -> (T, MutexGuard<'_, Conversation>) {
        let (answer, _, conversation) = self.ask_with_files(question, &[]);
        (answer, conversation)
    }

    /// Lowers the amount that `amount_of` picks to `bytes`, unless it is less. Returns whether that settles the matter,
    /// as there is no server to tell.
    ///
    /// An amount is lowered before the server hears of it, since the server may give the difference to others at once.
    fn lower(&self, bytes: u64, amount_of: impl FnOnce(&mut Restatement) -> Option<&mut u64>) -> bool {
        let mut conversation = self.lock();
        match amount_of(&mut conversation.restatement) {
            Some(amount) if bytes <= *amount => *amount = bytes,
            _ => return false,
        }
        conversation.channel.is_none()
    }
}

// Reports, which never wait for a server.
impl ServerChannel {
    /// Sends a message that has no answer, and that no later server needs.
    pub fn tell(&self, message: &impl Serialize) {
        self.lock().tell(message);
    }

    /// Hands a directive that came as an order to the dispatcher.
    pub fn follow(&self, directive: Directive) {
        self.lock().follow(Some(directive));
    }

    /// Reports what the worker is doing.
    pub fn report_status(&self, status: &Status) {
        let mut conversation = self.lock();
        conversation.restatement.note_status(status);
        conversation.tell(&WorkerMessage::Status(status.clone()));
    }

    /// Reports a change in the connection to a client on another host.
    pub fn report_connection(&self, event: ConnectionEvent) {
        let mut conversation = self.lock();
        conversation.connection_event = Some(event);
        conversation.tell(&WorkerMessage::ConnectionEvent(event));
    }

    /// Reports that the client has gone.
    pub fn report_client_gone(&self) {
        let mut conversation = self.lock();
        conversation.client_left = Some(Instant::now());
        conversation.tell(&WorkerMessage::Finishing);
        self.changed.notify_all();
    }

    /// Reports the outcome of the order to park.
    pub fn report_parking(&self, outcome: ParkOutcome) {
        let mut conversation = self.lock();
        conversation.restatement.holdings.parked = Some(outcome).filter(|it| matches!(it, ParkOutcome::Parked { .. }));
        conversation.tell(&WorkerMessage::Parked(outcome));
    }

    /// Reports that the session has moved here.
    pub fn report_arrival(&self) {
        let mut conversation = self.lock();
        conversation.restatement.holdings.is_arriving = false;
        conversation.tell(&WorkerMessage::Arrived);
    }

    /// Gives credit back.
    pub fn return_memory(&self, device: u32, bytes: u64) {
        let device = device as usize;
        let mut conversation = self.lock();
        if let Some(held) = conversation.restatement.device(device) {
            held.granted_bytes = held.granted_bytes.saturating_sub(bytes);
        }
        conversation.tell(&WorkerMessage::ReturnMemory { device, bytes });
    }

    /// Returns the key and the note of each export of this session.
    pub fn exports(&self) -> Vec<(IpcKey, Vec<u8>)> {
        self.lock().restatement.exports.iter().map(|(key, export)| (*key, export.note.clone())).collect()
    }

    /// Takes back an export of this session.
    pub fn withdraw(&self, key: IpcKey) {
        let mut conversation = self.lock();
        conversation.restatement.exports.remove(&key);
        conversation.tell(&WorkerMessage::Withdraw { key });
    }
}

// Questions.
impl ServerChannel {
    /// Asks for more credit. Returns between `need_bytes` and `want_bytes`, or 0.
    pub fn request_memory(&self, device: u32, need_bytes: u64, want_bytes: u64) -> u64 {
        let device = device as usize;
        let (WithDirective { answer: granted_bytes, directive }, mut conversation) =
            self.ask(WorkerMessage::RequestMemory { device, need_bytes, want_bytes });
        if granted_bytes > 0
            && let Some(held) = conversation.restatement.device(device)
        {
            held.granted_bytes += granted_bytes;
            held.has_context = true;
        }
        conversation.follow(directive);
        granted_bytes
    }

    /// Returns the most that [`ServerChannel::request_memory`] could grant now.
    pub fn available_memory(&self, device: u32) -> u64 {
        self.ask(WorkerMessage::AvailableMemory { device: device as usize }).0
    }

    /// Returns what other sessions have been granted of a device, and could be made to take off it.
    pub fn evictable_memory(&self, device: u32) -> u64 {
        self.ask(WorkerMessage::EvictableMemory { device: device as usize }).0
    }

    /// Asks to keep a context, and `bytes` of the granted memory, on the card for good. Less is never refused.
    pub fn fix_memory(&self, device: u32, bytes: u64) -> bool {
        let device = device as usize;
        if self.lower(bytes, |all| Some(&mut all.device(device).filter(|held| held.has_context)?.fixed_bytes)) {
            return true;
        }
        let (WithDirective { answer: is_agreed, directive }, mut conversation) =
            self.ask(WorkerMessage::FixMemory { device, bytes });
        if is_agreed && let Some(held) = conversation.restatement.device(device) {
            held.fixed_bytes = bytes;
            held.has_context = true;
        }
        conversation.follow(directive);
        is_agreed
    }

    /// Asks that the driver may hold `bytes` for stacks, heaps and further contexts. Less is never refused.
    pub fn declare_overhead(&self, device: u32, bytes: u64) -> bool {
        let device = device as usize;
        if self.lower(bytes, |all| Some(&mut all.device(device)?.overhead_bytes)) {
            return true;
        }
        let (is_agreed, mut conversation) = self.ask(WorkerMessage::Overhead { device, bytes });
        if is_agreed && let Some(held) = conversation.restatement.device(device) {
            held.overhead_bytes = bytes;
        }
        is_agreed
    }

    /// Asks whether the driver may take more device memory for code and graphs.
    pub fn may_driver_grow(&self) -> bool {
        self.ask(WorkerMessage::MayDriverGrow).0
    }

    /// Asks to hold `bytes` of the host's memory in all. Less is never refused. An error is a line for the user.
    pub fn hold_host_memory(&self, bytes: u64) -> Result<(), String> {
        if self.lower(bytes, |all| Some(&mut all.holdings.host_bytes)) {
            return Ok(());
        }
        let (answer, mut conversation) = self.ask::<Option<Result<(), String>>>(WorkerMessage::HostMemory { bytes });
        answer.ok_or("the server has gone")??;
        conversation.restatement.holdings.host_bytes = bytes;
        Ok(())
    }

    /// Asks that a parked session may return. An error is a line for the user, who has to wait.
    pub fn unpark(&self) -> Result<(), String> {
        let (answer, mut conversation) = self.ask::<Option<WithDirective<Option<String>>>>(WorkerMessage::Unpark);
        let WithDirective { answer: refusal, directive } = answer.ok_or("the server has gone")?;
        conversation.follow(directive);
        refusal.map_or(Ok(()), Err)?;
        conversation.restatement.holdings.parked = None;
        Ok(())
    }

    /// Returns how much of a device no process holds, if the server can tell.
    pub fn free_on_card(&self, device: u32) -> Option<u64> {
        self.ask(WorkerMessage::FreeOnCard { device: device as usize }).0
    }

    /// Reports the stage of this session's departure. Returns the last stage that all of its group have been at
    /// together, or why they stay.
    pub fn reach(&self, stage: Stage, group: MoveId) -> Result<Stage, String> {
        self.ask::<Option<Result<Stage, String>>>(WorkerMessage::Reach { stage, group })
            .0
            .ok_or("the server has gone")?
    }

    /// Has the server record that the session is with the target of its move. An error says why it is not.
    pub fn commit_move(&self, group: Option<MoveId>) -> Result<(), String> {
        self.ask::<Option<Result<(), String>>>(WorkerMessage::CommitMove { group }).0.ok_or("the server has gone")?
    }

    /// Has the server keep an export until it is withdrawn or this session ends. Returns `None` at the tenant's limit.
    ///
    /// A session that is moving here names the `key` that the export had before.
    pub fn publish(&self, export: IpcExport, key: Option<IpcKey>) -> Option<IpcKey> {
        let question = WorkerMessage::Publish { note: export.note.clone(), key };
        let (key, _, mut conversation) = self.ask_with_files::<Option<IpcKey>>(question, &export.files);
        conversation.restatement.exports.insert(key?, export);
        key
    }

    /// Returns an export of any session of the same tenant.
    pub fn fetch(&self, key: IpcKey) -> Option<IpcExport> {
        let (fetched, files, mut conversation) =
            self.ask_with_files::<Option<Fetched>>(WorkerMessage::Fetch { key }, &[]);
        let Fetched { note, owner } = fetched?;
        conversation.restatement.holdings.imported_from.insert(owner);
        Some(IpcExport { files, note })
    }
}
