//! The loop that carries bytes from one connection into the inbound ring.

use std::time::Instant;

use super::connection::{Receiver, WaitPolicy};
use super::segment::{HEADER_BYTES, Header, Role, SegmentKind};
use super::timing::MISSED_HEARTBEATS;
use super::transport::{ConnectionError, OpenSecondaries, State, TlsTransport, count_segment_and_unlock};
use crate::ring::Violation;
use crate::spin::{growth_detector, spin_briefly};
use crate::sync::wait_while;

/// Less than this is acknowledged only along with other traffic, or with a heartbeat.
const ACK_THRESHOLD_BYTES: u64 = 512 << 10;

/// Receives segments until the connection fails or the peer ends the link.
///
/// The loop reads on even when the group has broken, as a goodbye may be waiting in the socket.
pub(super) fn receive(
    transport: &TlsTransport,
    receiver: &mut Receiver,
    role: Role,
    open_secondaries: Option<&OpenSecondaries>,
) -> Result<(), ConnectionError> {
    let channel = &transport.channel;
    let spin = |has_bytes: &dyn Fn() -> bool| {
        // An answer is likely while this end sends frames, and is awaited while a thread polls the reader.
        let mut sent_more = growth_detector(|| channel.outbound.written());
        spin_briefly(has_bytes, || sent_more() || channel.inbound.frames_event().is_muted());
    };
    let silence_timeout = MISSED_HEARTBEATS * transport.state().group.heartbeat;
    let mut policy = WaitPolicy { silence_timeout, spin: None };
    loop {
        let mut bytes = [0; HEADER_BYTES];
        receiver.read_exact(&mut bytes, policy)?;
        let header = Header::parse(&bytes).ok_or(Violation("a malformed segment"))?;
        match header.kind {
            SegmentKind::Data | SegmentKind::Closing => {}
            SegmentKind::Goodbye => {
                channel.end_by_peer();
                return Ok(());
            }
            SegmentKind::Rejected => {
                channel.end(&format!("{} rejected this session's secret; run the program again", channel.peer));
                return Ok(());
            }
        }
        let range = header.range();
        let has_bytes = !range.is_empty();
        // Only small traffic is worth spinning for, and a heartbeat says that none is coming.
        policy.spin = if role == Role::Primary && has_bytes { Some(&spin) } else { None };

        let mut state = transport.state();
        state.last_heard = Instant::now();
        state.group.is_confirmed = true;
        if role == Role::Primary {
            transport.take_ack(&mut state, header.ack)?;
            if header.kind == SegmentKind::Closing {
                state.is_peer_closing = true;
                acknowledge_if_due(transport, &mut state);
            }
        }

        if has_bytes {
            // Only a secondary connection may run ahead of the window.
            if role == Role::Secondary {
                let lacks_room = |state: &State| range.end > state.receive_buffer.window_end();
                state =
                    wait_while(&transport.window_grew, state, None, |state| lacks_room(state) && state.group.is_live());
                if lacks_room(&state) {
                    return Ok(());
                }
            }
            let mut segment = state.receive_buffer.reserve(range)?;
            drop(state);
            let received = receiver.read_exact(segment.bytes_mut(), policy);

            state = transport.state();
            if let Err(error) = received {
                state.receive_buffer.cancel(segment);
                return Err(error.into());
            }
            state.receive_buffer.complete(segment)?;
            acknowledge_if_due(transport, &mut state);
        }

        count_segment_and_unlock(state, header.len.into(), open_secondaries);
        if has_bytes && channel.inbound.has_frames() {
            channel.inbound.frames_event().notify();
        }
    }
}

/// Has the primary connection's sender acknowledge what has arrived, if that is enough or the peer waits for it.
fn acknowledge_if_due(transport: &TlsTransport, state: &mut State) {
    let threshold = if state.is_peer_closing { 1 } else { ACK_THRESHOLD_BYTES };
    let unacknowledged = state.receive_buffer.received() - state.last_acknowledged;
    if unacknowledged >= threshold && !state.is_ack_due {
        state.is_ack_due = true;
        transport.wake_sender();
    }
}
