//! The loops that carry bytes from the outbound ring to one connection. Each returns when its group has broken.

use std::io;
use std::ops::Range;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::connection::Sender;
use super::segment::{Ack, Header, Role, SegmentKind};
use super::transport::{OpenSecondaries, State, TlsTransport, count_segment_and_unlock};
use crate::spin::{growth_detector, spin_briefly};
use crate::sync::wait_while;

/// In a wait that is longer than this, waking the sender hardly counts.
const SHORT_WAIT: Duration = Duration::from_millis(2);

/// Sends small traffic, acknowledgements and heartbeats, and the goodbye once the link has ended.
pub(super) fn send_on_primary(
    transport: &TlsTransport,
    sender: &mut Sender,
    open_secondaries: Option<&OpenSecondaries>,
) -> io::Result<()> {
    let mut next_heartbeat = Instant::now();
    // Spinning pays only while frames keep coming.
    let mut is_worth_spinning = true;
    let mut state = transport.state();
    loop {
        transport.is_sender_woken.store(false, SeqCst);
        if !state.group.is_live() {
            return Ok(());
        }
        if transport.channel.has_ended() {
            drop(state);
            return sender.send(&[&Header::bare(SegmentKind::Goodbye).to_bytes()]);
        }

        let written = transport.written();
        let range = state.outgoing.claim(Role::Primary, written);
        let is_blocked = range.is_empty() && !state.outgoing.is_drained(written);
        if is_blocked && !state.is_sender_blocked {
            transport.backlog_grew.notify_all();
        }
        state.is_sender_blocked = is_blocked;

        let now = Instant::now();
        if state.is_ack_due || !range.is_empty() || now >= next_heartbeat {
            let kind = if state.is_closing { SegmentKind::Closing } else { SegmentKind::Data };
            let ack = state.ack();
            state.is_ack_due = false;
            state.last_acknowledged = ack.received;
            next_heartbeat = now + state.group.heartbeat;
            is_worth_spinning |= !range.is_empty();
            state = send_segment(transport, state, sender, header(kind, range, ack), open_secondaries)?;
            continue;
        }

        drop(state);
        let frames_event = transport.channel.outbound.frames_event();
        let is_woken = || transport.is_sender_woken.load(SeqCst);
        if is_blocked {
            // New frames could not be sent either, so the writer need not spend system calls on announcing them.
            frames_event.mute();
            frames_event.wait(Some(next_heartbeat), is_woken);
            frames_event.unmute();
        } else {
            let has_work = || transport.written() != written || is_woken();
            if is_worth_spinning {
                // A frame may be written at any moment while frames arrive, and at the end of a short wait.
                let inbound = &transport.channel.inbound;
                let mut received_more = growth_detector(|| inbound.written());
                let is_waiting = || inbound.frames_event().is_muted() && now.elapsed() < SHORT_WAIT;
                is_worth_spinning = spin_briefly(has_work, || received_more() || is_waiting());
            }
            if !is_worth_spinning {
                frames_event.wait(Some(next_heartbeat), has_work);
            }
        }
        state = transport.state();
    }
}

/// Sends a share of large backlogs, and heartbeats.
pub(super) fn send_on_secondary(transport: &TlsTransport, sender: &mut Sender) -> io::Result<()> {
    let mut state = transport.state();
    loop {
        let next_heartbeat = Instant::now() + state.group.heartbeat;
        state = wait_while(&transport.backlog_grew, state, Some(next_heartbeat), |state| {
            state.group.is_live() && !state.outgoing.is_for_secondaries(transport.written())
        });
        if !state.group.is_live() {
            return Ok(());
        }
        let range = state.outgoing.claim(Role::Secondary, transport.written());
        transport.unblock_sender_if_due(&mut state);
        state = send_segment(transport, state, sender, header(SegmentKind::Data, range, Ack::default()), None)?;
    }
}

fn header(kind: SegmentKind, range: Range<u64>, ack: Ack) -> Header {
    Header { kind, len: (range.end - range.start) as u32, offset: range.start, ack }
}

/// Sends `header` and the bytes that it announces, straight out of the ring. The lock is released meanwhile.
fn send_segment<'a>(
    transport: &'a TlsTransport,
    mut state: MutexGuard<'a, State>,
    sender: &mut Sender,
    header: Header,
    open_secondaries: Option<&OpenSecondaries>,
) -> io::Result<MutexGuard<'a, State>> {
    let Some(segment) = state.send_buffer.lend(header.range()) else {
        return Err(io::Error::other("a segment lies outside the ring; report this bug"));
    };
    if header.len > 0 {
        state.outgoing.note_sending(Instant::now);
    }
    count_segment_and_unlock(state, header.len.into(), open_secondaries);
    let sent = sender.send(&[&header.to_bytes(), segment.bytes()]);

    let mut state = transport.state();
    state.send_buffer.give_back(segment);
    sent?;
    Ok(state)
}
