//! A session's questions to the server. If the server has gone, nothing is granted, and the process is about to end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_server::channel::{Channel, Notice};
use outboard_worker::{Parcel, ParcelKey, Supervisor};
use serde::de::DeserializeOwned;

pub struct Server(pub Arc<Channel>);

impl Server {
    fn ask<T: DeserializeOwned + Default>(&mut self, notice: Notice, files: &[OwnedFd]) -> (T, Vec<OwnedFd>) {
        self.0.send(&notice, files).ok().and_then(|()| self.0.receive().ok()).unwrap_or_default()
    }
}

impl Supervisor for Server {
    fn request_memory(&mut self, device: usize, need_bytes: u64, want_bytes: u64) -> u64 {
        self.ask(Notice::RequestMemory { device, need_bytes, want_bytes }, &[]).0
    }

    fn return_memory(&mut self, device: usize, bytes: u64) {
        let _ = self.0.tell(&Notice::ReturnMemory { device, bytes });
    }

    fn available_memory(&mut self, device: usize) -> u64 {
        self.ask(Notice::AvailableMemory { device }, &[]).0
    }

    fn report_memory(&mut self, device: usize, used_bytes: u64) {
        let _ = self.0.tell(&Notice::ReportMemory { device, used_bytes });
    }

    fn publish(&mut self, parcel: Parcel) -> Option<ParcelKey> {
        self.ask(Notice::Publish { note: parcel.note }, &parcel.files).0
    }

    fn withdraw(&mut self, key: ParcelKey) {
        let _ = self.0.tell(&Notice::Withdraw { key });
    }

    fn fetch(&mut self, key: ParcelKey) -> Option<Parcel> {
        let (note, files) = self.ask::<Option<Vec<u8>>>(Notice::Fetch { key }, &[]);
        Some(Parcel { files, note: note? })
    }
}
