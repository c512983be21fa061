//! Ordered frames between two processes, over shared memory or TLS. Knows nothing of CUDA.
#![allow(unused)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// The largest frame.
pub const MAX_FRAME_BYTES: usize = 2 << 20;

/// Why a link has ended, as one line with cause and remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Closed(pub Arc<str>);

pub struct Link {
    pub writer: Writer,
    pub reader: Reader,
    pub bell: Bell,
    /// On one host, a sparse memfd of `SHARED_FILE_BYTES` that both ends hold, sealed against resizing.
    pub shared_file: Option<OwnedFd>,
}

pub const SHARED_FILE_BYTES: u64 = 1 << 40;

pub struct Writer;
impl Writer {
    /// Waits for room, and appends one frame made of `parts`. Safe to use from any thread, one at a time.
    pub fn send(&mut self, parts: &[&[u8]]) -> Result<(), Closed> {
        Ok(())
    }
}

pub struct Reader;
impl Reader {
    /// The oldest frame, if all of it has arrived. Never waits. Dropping the frame frees its room.
    /// Frames that arrived before the link ended are still delivered.
    pub fn try_next(&mut self) -> Result<Option<Frame<'_>>, Closed> {
        Ok(None)
    }
}

/// One received frame. The peer may still be able to write to it, so its bytes can only be copied out.
pub struct Frame<'a>(&'a mut Reader);
impl Frame<'_> {
    pub fn len_bytes(&self) -> usize {
        0
    }
    /// Fills `out` from `offset`. Panics if that passes the frame's end.
    pub fn read(&self, offset: usize, out: &mut [u8]) {}
}

/// Waits for frames without holding the reader.
#[derive(Clone)]
pub struct Bell;
impl Bell {
    /// Whether unread frames are there, or the link has ended. Two atomic loads.
    pub fn has_frames(&self) -> bool {
        false
    }
    /// Sleeps until a frame arrives, the link ends, `ring` is called or `timeout` passes. One thread at a time.
    pub fn sleep(&self, timeout: Option<Duration>) {}
    /// Ends the current `sleep`, or else the next one.
    pub fn ring(&self) {}
    /// While the guard lives its thread polls the reader, so the peer spends no system call on waking the sleeper.
    /// Dropping the last guard wakes the sleeper if frames are unread.
    pub fn polling(&self) -> Polling<'_> {
        Polling(self)
    }
    /// Ends the link on purpose, after trying for at most `patience` to deliver what was sent.
    pub fn close(&self, patience: Duration) {}
}
pub struct Polling<'a>(&'a Bell);

/// Closes the descriptors of every link in a forked child, with no goodbye. Async-signal-safe.
pub fn forget_after_fork() {}
