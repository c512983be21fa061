//! The threads of a group of connections. The thread that opened a connection sends on it, and a new one receives.
//!
//! Groups never overlap: the next starts only when every thread of the last has left the rings alone.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, Receiver};
use super::receive::receive;
use super::segment::{Epoch, Role};
use super::send::{send_on_primary, send_on_secondary};
use super::transport::{ConnectionError, Failure, OpenSecondaries, TlsTransport};
use crate::sync::wait_while;
use crate::thread::spawn_without_signals;

/// The most secondary connections that a group takes.
const MAX_SECONDARIES: usize = 16;
/// When a peer leaves, the end of a secondary connection can overtake the goodbye on the primary one. The goodbye gets
/// this long to arrive.
const GOODBYE_LAG: Duration = Duration::from_millis(50);

/// Serves the primary connection of a group that has been started, until all the group's threads have left.
pub(super) fn run_primary(
    transport: &Arc<TlsTransport>,
    connection: Connection,
    open_secondaries: Option<OpenSecondaries>,
) -> Failure {
    let Connection { mut sender, receiver } = connection;
    let outcome = match start_receiving(transport, receiver, Role::Primary, open_secondaries.clone()) {
        Ok(()) => send_on_primary(transport, &mut sender, open_secondaries.as_ref()),
        Err(error) => Err(error),
    };
    leave(transport, Role::Primary, outcome.map_err(ConnectionError::Io));

    let mut state = wait_while(&transport.changed, transport.state(), None, |state| state.group.threads > 0);
    state.outgoing.interrupt();
    state.receive_buffer.discard_out_of_order();
    let failure = state.group.failure.take();
    failure.unwrap_or_else(|| Failure { cause: ErrorKind::ConnectionAborted.into(), peer_notices_by: None })
}

/// Serves a secondary connection until the group of `epoch` breaks, which it may have done already.
pub(super) fn run_secondary(transport: &Arc<TlsTransport>, connection: Connection, epoch: Epoch) {
    let mut state = transport.state();
    if state.group.epoch != epoch || !state.group.is_live() || state.outgoing.secondaries >= MAX_SECONDARIES {
        return;
    }
    state.group.sockets.push(connection.socket());
    state.group.threads += 1;
    state.outgoing.secondaries += 1;
    drop(state);

    let Connection { mut sender, receiver } = connection;
    let outcome = match start_receiving(transport, receiver, Role::Secondary, None) {
        Ok(()) => send_on_secondary(transport, &mut sender),
        Err(error) => Err(error),
    };
    leave(transport, Role::Secondary, outcome.map_err(ConnectionError::Io));
}

fn start_receiving(
    transport: &Arc<TlsTransport>,
    mut receiver: Receiver,
    role: Role,
    open_secondaries: Option<OpenSecondaries>,
) -> io::Result<()> {
    transport.state().group.threads += 1;
    let for_thread = transport.clone();
    let spawned = spawn_without_signals("outboard-recv", move || {
        let outcome = receive(&for_thread, &mut receiver, role, open_secondaries.as_ref());
        leave(&for_thread, role, outcome);
    });
    if spawned.is_err() {
        transport.state().group.threads -= 1;
    }
    spawned
}

/// Takes the calling thread out of its group, and breaks the group, so that the other threads leave too.
fn leave(transport: &TlsTransport, role: Role, outcome: Result<(), ConnectionError>) {
    let cause = match outcome {
        Ok(()) => ErrorKind::ConnectionAborted.into(),
        Err(ConnectionError::Io(error)) => error,
        Err(ConnectionError::Violation(violation)) => {
            transport.channel.end_for_violation(violation);
            ErrorKind::InvalidData.into()
        }
    };
    let mut state = transport.state();
    if role == Role::Secondary {
        let deadline = Instant::now() + GOODBYE_LAG;
        state = wait_while(&transport.changed, state, Some(deadline), |state| state.group.is_live());
    }
    state.group.threads -= 1;
    transport.break_group(&mut state, cause);
}
