//! Copies whose bytes pass through the link, in pieces that overlap each other's copying and sending.

use std::ops::Range;
use std::time::{Duration, Instant};

use outboard_protocol::calls::frame::PIECE_BYTES;
use outboard_protocol::calls::{Side, Transfer, UploadTiming};

use super::rows;
use crate::order::Scope;
use crate::prelude::*;
use crate::session::{Fence, MIN_CACHED_BYTES};
use crate::stream::Lane;
use crate::threads::FEEDER;

/// Bytes that are sent ahead keep the GPU fed, so an upload from pinned memory waits this long for room. It waits no
/// longer, since its stream may be waiting for the caller.
const PATIENCE_FOR_ROOM: Duration = Duration::from_millis(500);

/// Splits an extent into parts of at most `max_bytes`: each one's position and extent.
pub fn pieces(extent: [u64; 3], max_bytes: u64) -> impl Iterator<Item = ([u64; 3], [u64; 3])> {
    let width = extent[0].min(max_bytes);
    let height = extent[1].min(max_bytes / width);
    let depth = if height == extent[1] { extent[2].min(max_bytes / (width * height)) } else { 1 };
    let step = [width, height, depth];
    let along = move |axis: usize| (0..extent[axis]).step_by(step[axis] as usize);
    let starts = along(2).flat_map(move |z| along(1).flat_map(move |y| along(0).map(move |x| [x, y, z])));
    starts.map(move |at| (at, [0, 1, 2].map(|axis| step[axis].min(extent[axis] - at[axis]))))
}

pub fn shifted(side: Side, by: [u64; 3]) -> Side {
    Side { origin: [0, 1, 2].map(|axis| side.origin[axis].saturating_add(by[axis])), ..side }
}

fn parts(transfer: Transfer) -> impl Iterator<Item = Transfer> {
    let part = move |(at, extent)| Transfer { from: shifted(transfer.from, at), to: shifted(transfer.to, at), extent };
    pieces(transfer.extent, PIECE_BYTES as u64).map(part)
}

/// The bytes of a part's source, gathered into `buffer` if they are not one row.
fn source<'a>(part: &Transfer, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let mut rows = rows(part.from, part.extent).map(|row| row.bytes(part.extent[0] as usize));
    if part.extent[1..] == [1, 1] {
        return rows.next().unwrap_or_default();
    }
    buffer.clear();
    rows.for_each(|row| buffer.extend_from_slice(row));
    buffer
}

fn span(side: &Side, extent: [u64; 3]) -> Outcome<Range<u64>> {
    side.span(extent).ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// Fills in for the hold that a stream has reached, with all but the first `sent` parts of a transfer.
fn feed(lane: Lane, transfer: Transfer, sent: usize) -> Outcome {
    let mut buffer = Vec::new();
    for part in parts(transfer).skip(sent) {
        let request = calls::Upload { to: part.to, extent: part.extent, timing: UploadTiming::AtHold };
        lock()?.send(lane.target(), &request.into(), source(&part, &mut buffer))?;
    }
    lock()?.send(lane.target(), &calls::Release.into(), &[])
}

impl Client {
    /// Takes the bytes now, unless they are pinned and earlier work may still write them.
    pub(super) fn upload(
        &mut self,
        lane: Lane,
        transfer: Transfer,
        sure: bool,
        pinned: bool,
        blocking: bool,
    ) -> Outcome {
        let unsettled = self.order.writers(&span(&transfer.from, transfer.extent)?).next().is_some();
        let may_wait = blocking || !pinned;
        if unsettled && !may_wait {
            return self.upload_on_arrival(lane, transfer, sure, 0);
        }
        if unsettled && blocking {
            self.wait_if_visible(Scope::BeforeNext(lane))?;
        }
        let bounced = (sure && (may_wait || self.busy_in(Scope::BeforeNext(lane)).is_empty()))
            .then(|| self.bounce_up(lane, transfer))
            .flatten();
        bounced.unwrap_or_else(|| self.send_rows(lane, transfer, sure, may_wait))?;
        match blocking {
            true if self.order.strict => self.synchronize(Scope::Stream(lane)),
            true => self.wait_if_visible(Scope::Stream(lane)),
            false => Ok(()),
        }
    }

    /// Holds the stream, and sends all but the first `sent` parts when it gets there.
    fn upload_on_arrival(&mut self, lane: Lane, transfer: Transfer, sure: bool, sent: usize) -> Outcome {
        for part in parts(transfer).skip(sent).filter(|_| !sure) {
            let request = calls::Upload { to: part.to, extent: part.extent, timing: UploadTiming::InOrder };
            self.exchange(lane.target().dry_run(), &request.into(), &[])?.result?;
        }
        let job = move || FEEDER.post(move || _ = feed(lane, transfer, sent));
        self.post(lane.target(), &calls::Hold.into(), &[], Fence::Then(Box::new(job)))?;
        self.note_hold(lane, 0..0)
    }

    /// Unless the caller `may_wait` for the stream, what finds no room for a while is left to [`feed`].
    fn send_rows(&mut self, lane: Lane, transfer: Transfer, sure: bool, may_wait: bool) -> Outcome {
        // Weights go to addresses that nothing was uploaded to before. A stream of data keeps using the same ones, and
        // so is never hashed or stored.
        let large = transfer.to.span(transfer.extent).filter(|span| span.end - span.start >= MIN_CACHED_BYTES as u64);
        let reusable = large.is_some_and(|span| self.memory.is_first_upload(lane.context.session, span));
        let (target, mut buffer) = (Target { reusable, ..lane.target() }, Vec::new());
        for (index, part) in parts(transfer).enumerate() {
            if index > 0 {
                // Also lets other threads in.
                self.unlocked(|| ());
                self.throttle(lane)?;
            }
            match self.make_room_for_upload(lane, (!may_wait).then(|| Instant::now() + PATIENCE_FOR_ROOM)) {
                Err(CUDA_ERROR_NOT_READY) => return self.upload_on_arrival(lane, transfer, sure, index),
                room => room?,
            }
            let request = calls::Upload { to: part.to, extent: part.extent, timing: UploadTiming::InOrder };
            let bytes = source(&part, &mut buffer);
            self.submit(target, &request.into(), bytes, sure)?;
            self.count_upload(lane, bytes.len())?;
        }
        Ok(())
    }

    /// The receiver puts the bytes in place as they arrive.
    pub(super) fn download(&mut self, lane: Lane, transfer: Transfer, sure: bool, wait: bool) -> Outcome {
        if let Some(copied) = (sure && wait).then(|| self.bounce_down(lane, transfer)).flatten() {
            return copied.and(self.synchronize(Scope::Stream(lane)));
        }
        let judged = !sure && !self.may_be_held(lane.target());
        for part in parts(transfer).filter(|_| !sure && !judged) {
            let request = calls::Download { from: part.from, extent: part.extent };
            self.exchange(lane.target().dry_run(), &request.into(), &[])?.result?;
        }
        let target = if judged { lane.target().replying() } else { lane.target() };
        let mut tickets = Vec::new();
        for part in parts(transfer) {
            let request = calls::Download { from: part.from, extent: part.extent };
            tickets.push(self.post(target, &request.into(), &[], Fence::Download(part.to, part.extent))?);
        }
        let verdicts = tickets.iter().filter(|_| judged);
        let verdict = self.unlocked(|| verdicts.map(|ticket| ticket.reply()?.result).fold(Ok(()), Result::and));
        if !wait {
            return self.note_outstanding(lane, span(&transfer.to, transfer.extent)?).and(verdict);
        }
        self.wait_for(&tickets)?;
        self.prune();
        self.release_freed().and(lane.context.check()).and(verdict)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn pieces_cover_an_extent_exactly_once() {
        for extent in [[250, 1, 1], [250, 3, 2], [30, 7, 3], [10, 3, 8], [1, 1, 1], [100, 1, 4]] {
            let mut seen = std::collections::HashSet::new();
            for (at, part) in super::pieces(extent, 100) {
                assert!(part.iter().product::<u64>() <= 100);
                for index in 0..part.iter().product::<u64>() {
                    let point =
                        [at[0] + index % part[0], at[1] + index / part[0] % part[1], at[2] + index / part[0] / part[1]];
                    assert!((0..3).all(|axis| point[axis] < extent[axis]) && seen.insert(point));
                }
            }
            assert_eq!(seen.len() as u64, extent.iter().product::<u64>());
        }
    }
}
