//! A session's questions to the server. If the server has gone, nothing is granted, and the process is about to end.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use outboard_protocol::calls::IpcKey;
use outboard_protocol::supervisor::{Channel, WithDirective, WorkerMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::directives::post_directive;

/// Memory or an event that one session offers to the other sessions of its tenant.
#[derive(Debug)]
pub struct IpcExport {
    /// The descriptors of the memory, or of the event's page. There are at most [`IpcExport::MAX_FILES`].
    pub files: Vec<OwnedFd>,
    /// What an importer needs to know beside the descriptors, in at most 4 KiB. The server does not read it.
    pub note: Vec<u8>,
}

impl IpcExport {
    /// The most descriptors that the server takes in one export.
    pub const MAX_FILES: usize = 200;
}

/// The socket on which a worker talks to its server. Each part that has questions holds a clone.
///
/// Any thread may tell the server something, but only the dispatcher asks. The server answers promptly. Every `device`
/// is a number in the session.
#[derive(Clone)]
pub struct ServerChannel {
    channel: Arc<Channel>,
    sending: Arc<Mutex<()>>,
}

impl ServerChannel {
    /// Wraps the worker's second socket.
    pub fn new(channel: Channel) -> ServerChannel {
        ServerChannel { channel: Arc::new(channel), sending: Arc::default() }
    }

    fn send(&self, message: &impl Serialize, files: &[OwnedFd]) -> io::Result<()> {
        let _one_at_a_time = self.sending.lock();
        self.channel.send(message, files)
    }

    /// Sends a message that has no answer.
    pub fn tell(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(message, &[])
    }

    /// Returns the answer and its descriptors, or the answer's default if the server has gone.
    fn ask_with_files<T: DeserializeOwned + Default>(
        &self,
        question: WorkerMessage,
        files: &[OwnedFd],
    ) -> (T, Vec<OwnedFd>) {
        if self.send(&question, files).is_err() {
            return Default::default();
        }
        self.channel.receive().unwrap_or_default()
    }

    fn ask<T: DeserializeOwned + Default>(&self, question: WorkerMessage) -> T {
        self.ask_with_files(question, &[]).0
    }

    /// Asks a question whose answer brings a directive, so that a program which fits never waits for its allowance.
    fn ask_with_directive<T: DeserializeOwned + Default>(&self, question: WorkerMessage) -> T {
        let WithDirective { answer, directive } = self.ask(question);
        if let Some(directive) = directive {
            post_directive(directive);
        }
        answer
    }

    /// Asks for more credit. Returns between `need_bytes` and `want_bytes`, or 0.
    pub fn request_memory(&self, device: u32, need_bytes: u64, want_bytes: u64) -> u64 {
        self.ask_with_directive(WorkerMessage::RequestMemory { device: device as usize, need_bytes, want_bytes })
    }

    /// Gives credit back.
    pub fn return_memory(&self, device: u32, bytes: u64) {
        let _ = self.tell(&WorkerMessage::ReturnMemory { device: device as usize, bytes });
    }

    /// Returns the most that [`ServerChannel::request_memory`] could grant now.
    pub fn available_memory(&self, device: u32) -> u64 {
        self.ask(WorkerMessage::AvailableMemory { device: device as usize })
    }

    /// Returns what other sessions have been granted of a device, and could be made to take off it.
    pub fn evictable_memory(&self, device: u32) -> u64 {
        self.ask(WorkerMessage::EvictableMemory { device: device as usize })
    }

    /// Asks to keep a context, and `bytes` of the granted memory, on the card for good. Less is never refused.
    pub fn fix_memory(&self, device: u32, bytes: u64) -> bool {
        self.ask_with_directive(WorkerMessage::FixMemory { device: device as usize, bytes })
    }

    /// Asks that the driver may hold `bytes` for stacks, heaps and further contexts. Less is never refused.
    pub fn declare_overhead(&self, device: u32, bytes: u64) -> bool {
        self.ask(WorkerMessage::Overhead { device: device as usize, bytes })
    }

    /// Asks whether the driver may take more device memory for code and graphs.
    pub fn may_driver_grow(&self) -> bool {
        self.ask(WorkerMessage::MayDriverGrow)
    }

    /// Asks to hold `bytes` of the host's memory in all. Less is never refused. An error is a line for the user.
    pub fn hold_host_memory(&self, bytes: u64) -> Result<(), String> {
        let answer: Option<_> = self.ask(WorkerMessage::HostMemory { bytes });
        answer.unwrap_or_else(|| Err("the server has gone".into()))
    }

    /// Has the server keep an export until it is withdrawn or this session ends. Returns `None` at the tenant's limit.
    pub fn publish(&self, export: IpcExport) -> Option<IpcKey> {
        self.ask_with_files(WorkerMessage::Publish { note: export.note }, &export.files).0
    }

    /// Takes back an export of this session.
    pub fn withdraw(&self, key: IpcKey) {
        let _ = self.tell(&WorkerMessage::Withdraw { key });
    }

    /// Returns an export of any session of the same tenant.
    pub fn fetch(&self, key: IpcKey) -> Option<IpcExport> {
        let (note, files) = self.ask_with_files::<Option<Vec<u8>>>(WorkerMessage::Fetch { key }, &[]);
        Some(IpcExport { files, note: note? })
    }
}
