//! Copies in graphs, which read and write host memory at every launch.

use std::sync::atomic::Ordering::Relaxed;

use outboard_protocol::calls::{MemoryRef, Side, Transfer};

use super::End;
use crate::callback::Callback;
use crate::graph::buffers::Buffer;
use crate::prelude::*;
use crate::stream::Lane;

/// A copy as a graph can hold it: the worker's part, and what this process must copy before and after.
pub struct Replayed {
    pub before: Option<Callback>,
    pub transfer: Option<Transfer>,
    pub after: Option<Callback>,
    /// The pinned memory between the two parts.
    pub buffer: Option<Buffer>,
}

impl Client {
    /// Pinned memory is kept in step. Other host memory is copied by a host node, through a buffer.
    /// A copy from host memory to host memory is a host node alone.
    pub fn replayed(&mut self, context: &'static Context, transfer: Transfer) -> Outcome<Replayed> {
        let (extent, mut ends) = (transfer.extent, Vec::new());
        let here = Transfer { from: self.as_host(transfer.from), to: self.as_host(transfer.to), extent };
        // NVIDIA's driver makes a graph's copy within host memory in the launch call, which would block the worker.
        if self.is_on_host(transfer.from, extent, context)? && self.is_on_host(transfer.to, extent, context)? {
            return Ok(Replayed { before: Some(Callback::Copy(here)), transfer: None, after: None, buffer: None });
        }
        for side in [transfer.from, transfer.to] {
            if let MemoryRef::Device(address) | MemoryRef::Host(address) = side.base {
                self.reach_address(context.session, address)?;
            }
            ends.push(match self.find_end(side, extent, context)? {
                End::There { home, .. } if home.session.number != context.session.number => {
                    return refuse("a graph across servers");
                }
                end => end,
            });
        }
        context.peers.fetch_or(self.peers_in(&transfer, context), Relaxed);
        let mut buffer = None;
        let (before, transfer, after) = match (ends[0], ends[1]) {
            (End::There { side: from, .. }, End::There { side: to, .. }) => {
                (None, Some(Transfer { from, to, extent }), None)
            }
            (End::There { side: from, .. }, _) => {
                let to = buffer.insert(self.buffer_for(context, here)?).side;
                (None, Some(Transfer { from, to, extent }), Some(Transfer { from: to, ..here }))
            }
            (_, End::There { side: to, .. } | End::Here { side: to, .. }) => {
                let from = buffer.insert(self.buffer_for(context, here)?).side;
                (Some(Transfer { to: from, ..here }), Some(Transfer { from, to, extent }), None)
            }
        };
        Ok(Replayed { before: before.map(Callback::Copy), transfer, after: after.map(Callback::Copy), buffer })
    }

    /// Whether one side of a copy is host memory of any kind.
    fn is_on_host(&mut self, side: Side, extent: [u64; 3], context: &'static Context) -> Outcome<bool> {
        let is_known = side.span(extent).is_some_and(|span| self.host.find(span.start).is_some());
        Ok(self.find_end(side, extent, context)?.is_host() || is_known)
    }

    pub(super) fn capture_copy(&mut self, lane: Lane, transfer: Transfer) -> Outcome {
        let Replayed { before, transfer, after, buffer } = self.replayed(lane.context, transfer)?;
        self.capture(lane)?.holdings.add_buffers(Id::NONE, buffer);
        before.map_or(Ok(()), |callback| self.queue_callback(lane, callback))?;
        transfer.map_or(Ok(()), |transfer| self.send(lane.target(), &calls::CopyMemory { transfer }.into(), &[]))?;
        after.map_or(Ok(()), |callback| self.queue_callback(lane, callback))
    }
}
