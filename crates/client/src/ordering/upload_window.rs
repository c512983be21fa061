//! Bounds the bytes of uploads that wait on a server, over all streams together.

use std::collections::VecDeque;

use outboard_base::Map;
use outboard_protocol::calls::StreamId;

use crate::ordering::progress::Progress;

/// The window is sized for a link that has at least this much on its way.
const MIN_LINK_BYTES: usize = 32 << 20;
/// The streams are fenced each time that this much has been sent.
const FENCE_EVERY_BYTES: usize = 4 << 20;

/// Some uploads of one stream.
struct Batch<F> {
    stream: StreamId,
    /// Done when the GPU has taken the bytes.
    fence: F,
    len_bytes: usize,
}

/// The uploads that the GPU may not have taken yet.
pub struct UploadWindow<F> {
    /// The bytes that no fence follows yet, by stream.
    unfenced: Map<StreamId, usize>,
    unfenced_bytes: usize,
    /// The oldest first.
    fenced: VecDeque<Batch<F>>,
}

impl<F> Default for UploadWindow<F> {
    fn default() -> UploadWindow<F> {
        UploadWindow { unfenced: Map::default(), unfenced_bytes: 0, fenced: VecDeque::new() }
    }
}

impl<F: Progress> UploadWindow<F> {
    /// Counts an upload. If it is time to fence the streams, returns the unfenced bytes of each.
    pub fn count(&mut self, stream: StreamId, len_bytes: usize) -> Option<Map<StreamId, usize>> {
        *self.unfenced.entry(stream).or_default() += len_bytes;
        self.unfenced_bytes += len_bytes;
        if self.unfenced_bytes < FENCE_EVERY_BYTES {
            return None;
        }
        self.unfenced_bytes = 0;
        Some(std::mem::take(&mut self.unfenced))
    }

    /// Notes the fence after bytes that [`UploadWindow::count`] has returned.
    pub fn add_fenced(&mut self, stream: StreamId, fence: F, len_bytes: usize) {
        self.fenced.push_back(Batch { stream, fence, len_bytes });
    }

    fn fenced_bytes(&self) -> usize {
        self.fenced.iter().map(|batch| batch.len_bytes).sum()
    }

    /// Returns a fence that must be done before a stream may upload more, or `None` if there is room.
    ///
    /// The window has room for the `link_bytes` that the stream's link can have on their way, and for half as much on
    /// the server. Up to twice `link_bytes`, a stream waits only for its own uploads, since another stream may be held
    /// for as long as the program likes.
    pub fn find_blocker(&mut self, stream: StreamId, link_bytes: usize) -> Option<F> {
        let link_bytes = link_bytes.max(MIN_LINK_BYTES);
        let window_bytes = link_bytes + link_bytes / 2;
        if self.fenced_bytes() <= window_bytes {
            return None;
        }
        self.fenced.retain(|batch| !batch.fence.is_done());
        let total_bytes = self.fenced_bytes();
        let own = self.fenced.iter().find(|batch| batch.stream == stream).filter(|_| total_bytes > window_bytes);
        let oldest = self.fenced.front().filter(|_| total_bytes > 2 * link_bytes);
        own.or(oldest).map(|batch| batch.fence)
    }
}
