//! A session's questions to the server. If the server has gone, nothing is granted, and the process is about to end.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use crate::{IpcKey, Parcel, Supervisor};
use outboard_protocol::supervisor::{Channel, Status, WithDirective, WorkerMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Any thread may tell, but only the dispatcher asks.
#[derive(Clone)]
pub struct Server {
    channel: Arc<Channel>,
    sending: Arc<Mutex<()>>,
}

impl Server {
    pub fn new(channel: Channel) -> Server {
        Server { channel: Arc::new(channel), sending: Arc::default() }
    }

    fn send(&self, message: &impl Serialize, files: &[OwnedFd]) -> std::io::Result<()> {
        let _alone = self.sending.lock();
        self.channel.send(message, files)
    }

    pub fn tell(&self, message: &impl Serialize) -> std::io::Result<()> {
        self.send(message, &[])
    }

    fn ask<T: DeserializeOwned + Default>(&mut self, notice: WorkerMessage, files: &[OwnedFd]) -> (T, Vec<OwnedFd>) {
        self.send(&notice, files).ok().and_then(|()| self.channel.receive().ok()).unwrap_or_default()
    }

    /// The allowance comes with the answer, so that a program which fits never waits for it.
    fn ask_with_terms<T: DeserializeOwned + Default>(&mut self, notice: WorkerMessage) -> T {
        let (WithDirective { answer, directive }, _) = self.ask(notice, &[]);
        directive.into_iter().for_each(crate::post_terms);
        answer
    }
}

impl Supervisor for Server {
    fn request_memory(&mut self, device: usize, need_bytes: u64, want_bytes: u64) -> u64 {
        self.ask_with_terms(WorkerMessage::RequestMemory { device, need_bytes, want_bytes })
    }

    fn return_memory(&mut self, device: usize, bytes: u64) {
        let _ = self.tell(&WorkerMessage::ReturnMemory { device, bytes });
    }

    fn available_memory(&mut self, device: usize) -> u64 {
        self.ask(WorkerMessage::AvailableMemory { device }, &[]).0
    }

    fn evictable_memory(&mut self, device: usize) -> u64 {
        self.ask(WorkerMessage::EvictableMemory { device }, &[]).0
    }

    fn fix_memory(&mut self, device: usize, bytes: u64) -> bool {
        self.ask_with_terms(WorkerMessage::FixMemory { device, bytes })
    }

    fn declare_overhead(&mut self, device: usize, bytes: u64) -> bool {
        self.ask(WorkerMessage::Overhead { device, bytes }, &[]).0
    }

    fn may_driver_grow(&mut self) -> bool {
        self.ask(WorkerMessage::MayDriverGrow, &[]).0
    }

    fn hold_host_memory(&mut self, bytes: u64) -> Result<(), String> {
        self.ask::<Option<_>>(WorkerMessage::HostMemory { bytes }, &[]).0.unwrap_or(Err("the server has gone".into()))
    }

    fn report(&mut self, status: &Status) {
        let _ = self.tell(&WorkerMessage::Status(status.clone()));
    }

    fn publish(&mut self, parcel: Parcel) -> Option<IpcKey> {
        self.ask(WorkerMessage::Publish { note: parcel.note }, &parcel.files).0
    }

    fn withdraw(&mut self, key: IpcKey) {
        let _ = self.tell(&WorkerMessage::Withdraw { key });
    }

    fn fetch(&mut self, key: IpcKey) -> Option<Parcel> {
        let (note, files) = self.ask::<Option<Vec<u8>>>(WorkerMessage::Fetch { key }, &[]);
        Some(Parcel { files, note: note? })
    }
}
