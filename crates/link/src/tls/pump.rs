//! The loops that carry bytes between the rings and one connection. None holds the lock while it encrypts or waits.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Instant;

use super::MISSED_HEARTBEATS;
use super::record::{Opener, Sealer, Wait};
use super::segment::{HEADER_BYTES, Header, Kind, Lane, MAX_SEGMENT_BYTES, Report};
use super::session::{OnBulk, Session, State, Stop, wait_while};
use super::stream::Violation;
use crate::ring::{PREFIX_BYTES, Ring, SPAN_BYTES, footprint};
use crate::wake::spin_briefly;

/// Less than this is acknowledged only along with other traffic, or a heartbeat.
const ACKNOWLEDGE_BYTES: u64 = 512 << 10;
const _: () = assert!(MAX_SEGMENT_BYTES <= SPAN_BYTES as u64);

impl Session {
    pub fn send_first(&self, sealer: &mut Sealer, on_bulk: Option<&OnBulk>) -> Result<(), Stop> {
        let frames = &self.channel.outbound.positions().frames;
        let (mut next_beat, mut busy) = (Instant::now(), true);
        loop {
            self.nudged.store(false, SeqCst);
            let mut state = self.state();
            if !state.generation.is_live() {
                return Ok(());
            }
            if self.channel.has_ended() {
                drop(state);
                return Ok(sealer.send(&[&Header::bare(Kind::Goodbye).to_bytes()])?);
            }
            let written = self.written();
            let range = state.outgoing.claim(Lane::First, written);
            let parked = range.is_empty() && !state.outgoing.is_drained(written);
            if !std::mem::replace(&mut state.parked, parked) && parked {
                self.backlog.notify_all();
            }

            let now = Instant::now();
            if std::mem::take(&mut state.report_due) || !range.is_empty() || now >= next_beat {
                let (kind, report) = (if state.closing { Kind::Closing } else { Kind::Data }, self.report(&state));
                (state.reported, next_beat) = (report.received, now + state.generation.heartbeat);
                busy |= !range.is_empty();
                note_bulk(state, range.end - range.start, on_bulk);
                self.send_segment(sealer, kind, range, report)?;
                continue;
            }
            drop(state);

            if parked {
                frames.mute();
                frames.wait(Some(next_beat), || self.nudged.load(SeqCst));
                frames.unmute();
            } else {
                let ready = || self.written() != written || self.nudged.load(SeqCst);
                if !(busy && spin_briefly(ready, advances(&self.channel.inbound))) {
                    busy = false;
                    frames.wait(Some(next_beat), ready);
                }
            }
        }
    }

    pub fn send_stripe(&self, sealer: &mut Sealer) -> Result<(), Stop> {
        loop {
            let state = self.state();
            let next_beat = Instant::now() + state.generation.heartbeat;
            let mut state = wait_while(&self.backlog, state, Some(next_beat), |state| {
                state.generation.is_live() && !state.outgoing.is_for_stripes(self.written())
            });
            if !state.generation.is_live() {
                return Ok(());
            }
            let range = state.outgoing.claim(Lane::Stripe, self.written());
            self.unpark_if_due(&mut state);
            drop(state);
            self.send_segment(sealer, Kind::Data, range, Report::default())?;
        }
    }

    fn unpark_if_due(&self, state: &mut State) {
        if state.parked && !state.outgoing.is_for_stripes(self.written()) {
            state.parked = false;
            self.nudge();
        }
    }

    fn send_segment(&self, sealer: &mut Sealer, kind: Kind, range: Range<u64>, report: Report) -> Result<(), Stop> {
        let header = Header { kind, len: (range.end - range.start) as u32, offset: range.start, report };
        // SAFETY: a segment fits in the ring's span, and the writer leaves it alone until it is acknowledged. A peer
        // that acknowledges it early only garbles what it is sent: the cipher alone reads these bytes.
        let bytes = unsafe { std::slice::from_raw_parts(self.channel.outbound.at(range.start), header.len as usize) };
        Ok(sealer.send(&[&header.to_bytes(), bytes])?)
    }

    /// Reads on even when the generation has broken, as a goodbye may be waiting in the socket.
    pub fn receive(&self, opener: &mut Opener, lane: Lane, on_bulk: Option<&OnBulk>) -> Result<(), Stop> {
        let spin = |ready: &dyn Fn() -> bool| {
            let (mut sends, frames) = (advances(&self.channel.outbound), &self.channel.inbound.positions().frames);
            spin_briefly(ready, || sends() || frames.is_muted());
        };
        let mut wait = Wait { silence: MISSED_HEARTBEATS * self.state().generation.heartbeat, spin: None };
        loop {
            let mut bytes = [0; HEADER_BYTES];
            opener.read_exact(&mut bytes, wait)?;
            let header = Header::parse(&bytes).ok_or("a malformed segment")?;
            match header.kind {
                Kind::Data | Kind::Closing => {}
                Kind::Goodbye => {
                    self.channel.end_by_peer();
                    return Ok(());
                }
                Kind::Rejected => {
                    let peer = &self.channel.peer;
                    self.channel.end(&format!("{peer} rejected this session's secret; run the program again"));
                    return Ok(());
                }
            }
            let range = header.offset..header.offset + u64::from(header.len);
            wait.spin = (lane == Lane::First && !range.is_empty()).then_some(&spin);

            let mut state = self.state();
            (state.last_heard, state.generation.confirmed) = (Instant::now(), true);
            if lane == Lane::First {
                self.take_report(&mut state, header.report)?;
                if header.kind == Kind::Closing {
                    state.peer_closing = true;
                    self.report_if_due(&mut state);
                }
            }
            if !range.is_empty() {
                if lane == Lane::First && range.end > self.limit() {
                    return Err("more than there is room for".into());
                }
                state =
                    wait_while(&self.room, state, None, |state| range.end > self.limit() && state.generation.is_live());
                if range.end > self.limit() {
                    return Ok(());
                }
                state.incoming.reserve(range.clone())?;
                drop(state);
                // SAFETY: a segment fits in the ring's span. It lies below the limit, so the reader is done with this
                // room, and it is reserved, so no other thread writes it or reads it before `complete`.
                let room = unsafe {
                    std::slice::from_raw_parts_mut(self.channel.inbound.at(range.start), header.len as usize)
                };
                opener.read_exact(room, wait)?;
                state = self.state();
                state.incoming.complete(range.start);
                self.publish_frames(state.incoming.received())?;
                self.report_if_due(&mut state);
            }
            note_bulk(state, header.len.into(), on_bulk);
            if !range.is_empty() && self.has_unread_frames() {
                self.channel.inbound.positions().frames.published();
            }
        }
    }

    pub fn take_report(&self, state: &mut State, report: Report) -> Result<(), Violation> {
        let before = state.outgoing.acknowledged();
        state.outgoing.take_report(report, self.written())?;
        if report.received > before {
            let positions = self.channel.outbound.positions();
            positions.freed.0.store(report.received, Release);
            positions.room.wake();
            if state.closing {
                self.changed.notify_all();
            }
        }
        self.unpark_if_due(state);
        Ok(())
    }

    fn report_if_due(&self, state: &mut State) {
        let threshold = if state.peer_closing { 1 } else { ACKNOWLEDGE_BYTES };
        if state.incoming.received() - state.reported >= threshold && !std::mem::replace(&mut state.report_due, true) {
            self.nudge();
        }
    }

    /// Shows the reader the frames that are whole. The lock must be held.
    fn publish_frames(&self, received: u64) -> Result<(), Violation> {
        let ring = &self.channel.inbound;
        let (mut whole, mut outcome) = (ring.positions().written.0.load(Relaxed), Ok(()));
        while whole + PREFIX_BYTES as u64 <= received {
            match ring.frame_len(whole).map(footprint) {
                Some(bytes) if whole + bytes <= received => whole += bytes,
                Some(_) => break,
                None => {
                    outcome = Err("a frame of impossible length");
                    break;
                }
            }
        }
        ring.positions().written.0.store(whole, Release);
        outcome
    }

    fn has_unread_frames(&self) -> bool {
        let positions = self.channel.inbound.positions();
        positions.written.0.load(Relaxed) != positions.freed.0.load(Relaxed)
    }
}

/// Tells whether frames have entered `ring` since it was last asked. While they do, an answer may be due at any moment.
fn advances(ring: &Ring) -> impl FnMut() -> bool {
    let mut seen = 0;
    move || std::mem::replace(&mut seen, ring.positions().written.0.load(Relaxed)) != seen
}

/// Releases the lock, and asks for stripes if the first connection has carried a full segment.
fn note_bulk(mut state: std::sync::MutexGuard<'_, State>, len_bytes: u64, on_bulk: Option<&OnBulk>) {
    let generation = &mut state.generation;
    generation.saw_bulk |= len_bytes == MAX_SEGMENT_BYTES;
    let due = generation.confirmed && std::mem::take(&mut generation.saw_bulk);
    let number = generation.number;
    drop(state);
    if let Some(on_bulk) = on_bulk.filter(|_| due) {
        on_bulk(number);
    }
}
