//! The tenant's cache of pieces of payloads, and the thread that writes to it.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};

use outboard_cache::PieceCache;

/// How many pieces may wait for the disk before the dispatcher does.
const MAX_QUEUED_PIECES: usize = 128;

struct WriterThread {
    queue: SyncSender<Vec<u8>>,
    thread: JoinHandle<()>,
}

/// The cache of one tenant, as one session uses it.
pub struct TenantCache {
    pieces: Arc<PieceCache>,
    /// This starts with the first piece that is to be kept.
    writer: Option<WriterThread>,
}

impl TenantCache {
    /// Opens the cache in a file that may hold `capacity_bytes`.
    pub fn new(file: File, capacity_bytes: u64) -> TenantCache {
        TenantCache { pieces: Arc::new(PieceCache::new(file, capacity_bytes)), writer: None }
    }

    /// Returns the pieces, to look one up.
    pub fn pieces(&self) -> &PieceCache {
        &self.pieces
    }

    /// Has a piece written. If no thread can be started for that, the piece is not kept.
    pub fn keep(&mut self, piece: &[u8]) {
        if self.writer.is_none() {
            self.writer = self.start_writer();
        }
        if let Some(writer) = &self.writer {
            let _ = writer.queue.send(piece.to_vec());
        }
    }

    fn start_writer(&self) -> Option<WriterThread> {
        let (queue, receiver) = mpsc::sync_channel::<Vec<u8>>(MAX_QUEUED_PIECES);
        let pieces = self.pieces.clone();
        let write_all = move || {
            for piece in receiver {
                pieces.put(&piece);
            }
        };
        let thread = thread::Builder::new().name("cache".into()).spawn(write_all).ok()?;
        Some(WriterThread { queue, thread })
    }

    /// Waits until all pieces are written.
    pub fn flush(&mut self) {
        if let Some(WriterThread { queue, thread }) = self.writer.take() {
            drop(queue);
            let _ = thread.join();
        }
    }
}
