//! A session's own thread. It answers the worker's messages, and ends the worker's process when there are no more.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_base::units::show_seconds;
use outboard_protocol::calls::IpcKey;
use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::{Fetched, WorkerMessage};

use super::registration::RegisteredSession;
use super::{group, memory, move_outcome, parking, review};
use crate::caches::Lease;
use crate::ids::DeviceIndex;
use crate::ipc_exports::IpcExport;
use crate::ledger::Counted;
use crate::session::{Moving, Session, clip};
use crate::shared::Shared;
use crate::workers::{AdoptedProcess, ChildProcess, WorkerHandle};

/// How long a worker may go on after its client has gone. One call that never returns would keep its memory for ever.
const LAST_CALLS_TIMEOUT: Duration = Duration::from_secs(10);

/// The process of a session's worker, which is killed when this is dropped.
pub enum WorkerProcess {
    /// This server has started the worker.
    Child(ChildProcess),
    /// An earlier server has.
    Adopted(AdoptedProcess),
}

impl WorkerProcess {
    /// Kills the process, and returns when it is gone. Only a child's exit status is known.
    fn end(&mut self) -> Option<ExitStatus> {
        match self {
            WorkerProcess::Child(child) => child.end().ok(),
            WorkerProcess::Adopted(adopted) => {
                adopted.end();
                None
            }
        }
    }
}

/// What a session's thread owns. The fields drop in this order, so the process is gone before its memory is given back.
pub struct SessionThread {
    /// The worker's process.
    pub process: WorkerProcess,
    /// The worker's sockets.
    pub worker: Arc<WorkerHandle>,
    /// The session's entry in the table.
    pub session: RegisteredSession,
    /// The server's parts.
    pub shared: Arc<Shared>,
    /// The lease on the tenant's caches.
    pub _caches: Option<Lease>,
}

impl SessionThread {
    /// Serves the worker until it leaves or the session is ended, and logs how that came about.
    pub fn run(mut self) {
        let outcome = self.answer_until_worker_leaves();
        let RegisteredSession { table, key, id, tenant, .. } = &self.session;
        move_outcome::note_worker_gone(table, *key, id);
        let mut table = table.lock();
        let usual_reason = table.sessions.get(key).map(why_client_left).unwrap_or_default();
        let ordered_reason = table.sessions.get(key).and_then(|session| session.end_reason.clone());
        table.mark_ending(*key, "");
        drop(table);
        // A worker that leaves by itself has told MPS already.
        if !matches!(outcome, Ok(None)) {
            self.shared.mps_helpers.terminate(tenant, self.worker.pid);
        }
        let status = self.process.end();
        match (ordered_reason, outcome) {
            (Some(reason), _) => log::info!("session {id} ended: {reason}"),
            (None, Ok(None)) => log::info!("session {id} ended: {usual_reason}"),
            (None, Ok(Some(error))) => log::warn!("session {id} ended: {}", clip(&error)),
            (None, Err(ReadError::Io(error))) if error.kind() != ErrorKind::Other => {
                log::warn!("session {id} ended: its worker {}", describe_exit(status));
            }
            (None, Err(error)) => log::warn!("session {id} ended, as its worker misbehaved: {error}"),
        }
    }

    /// Answers the worker's messages. Returns the error that the worker left with, if any.
    fn answer_until_worker_leaves(&self) -> Result<Option<String>, ReadError> {
        let RegisteredSession { table, tenant, id, .. } = &self.session;
        let key = self.session.key;
        let idle_after = self.shared.limits.park_idle_after;
        let channel = &self.worker.messages;
        let mut deadline = None;
        loop {
            let Some((message, files)) = self.receive_before(deadline)? else {
                let seconds = LAST_CALLS_TIMEOUT.as_secs();
                return Ok(Some(format!("a worker was still in a call {seconds} s after its client had gone")));
            };
            // Each answer is worked out in a statement of its own, so that the lock is released before it is sent.
            match message {
                WorkerMessage::RequestMemory { device, need_bytes, want_bytes } => {
                    parking::make_room(table, key, idle_after, |table| {
                        table.ledger.available_bytes(key, DeviceIndex(device)) >= need_bytes
                    });
                    let granted = memory::request(table, key, DeviceIndex(device), need_bytes, want_bytes);
                    channel.tell(&granted)?;
                }
                WorkerMessage::ReturnMemory { device, bytes } => {
                    memory::give_back(table, key, DeviceIndex(device), bytes);
                }
                WorkerMessage::AvailableMemory { device } => {
                    let bytes = table.lock().ledger.available_bytes(key, DeviceIndex(device));
                    channel.tell(&bytes)?;
                }
                WorkerMessage::EvictableMemory { device } => {
                    let bytes = self.evictable_bytes(DeviceIndex(device));
                    channel.tell(&bytes)?;
                }
                WorkerMessage::FixMemory { device, bytes } => {
                    parking::make_room(table, key, idle_after, |table| {
                        table.ledger.could_fix(key, DeviceIndex(device), bytes, Counted::Staying)
                    });
                    let fixed = memory::fix(table, key, DeviceIndex(device), bytes);
                    channel.tell(&fixed)?;
                }
                WorkerMessage::Overhead { device, bytes } => {
                    let fits = memory::declare_overhead(table, key, DeviceIndex(device), bytes);
                    channel.tell(&fits)?;
                }
                WorkerMessage::MayDriverGrow => {
                    let may_grow = table.lock().ledger.driver_may_grow(key);
                    channel.tell(&may_grow)?;
                }
                WorkerMessage::HostMemory { bytes } => {
                    let held = memory::hold_host_memory(table, key, tenant, bytes);
                    channel.tell(&held)?;
                }
                WorkerMessage::ConnectionEvent(event) => review::note_connection_event(table, key, event),
                WorkerMessage::Finishing => {
                    deadline.get_or_insert(Instant::now() + LAST_CALLS_TIMEOUT);
                    // From now on, other sessions wait for this one's memory and are not refused.
                    table.lock().ledger.begin_closing(key);
                }
                WorkerMessage::Status(status) => memory::receive_status(table, key, &status),
                WorkerMessage::Publish { note, key: old_key } => {
                    let is_arriving =
                        table.lock().sessions.get(&key).is_some_and(|it| it.moving == Some(Moving::Arriving));
                    let ipc_key = old_key.filter(|_| is_arriving).unwrap_or(IpcKey(outboard_base::random()?));
                    let export = IpcExport { owner: key, files, note };
                    let is_published = table.lock().ipc_exports.publish(tenant, ipc_key, export);
                    channel.tell(&is_published.then_some(ipc_key))?;
                }
                WorkerMessage::Withdraw { key: ipc_key } => {
                    let export = table.lock().ipc_exports.withdraw(tenant, key, ipc_key);
                    drop(export);
                }
                WorkerMessage::Fetch { key: ipc_key } => match self.import(ipc_key) {
                    Some((fetched, export)) => channel.send(&Some(fetched), &export.files)?,
                    None => channel.tell(&None::<Fetched>)?,
                },
                WorkerMessage::Parked(outcome) => parking::note_outcome(table, key, outcome),
                WorkerMessage::Unpark => {
                    let answer = parking::unpark(table, key, idle_after);
                    channel.tell(&answer)?;
                }
                WorkerMessage::FreeOnCard { device } => {
                    let bytes = self.free_on_card(DeviceIndex(device));
                    channel.tell(&bytes)?;
                }
                WorkerMessage::MoveProgress { sent_bytes, left_bytes } => {
                    move_outcome::note_progress(table, id, sent_bytes, left_bytes);
                }
                WorkerMessage::Reach { stage, group } => {
                    let reached = move_outcome::reach(&self.shared, key, stage, group);
                    channel.tell(&reached)?;
                }
                WorkerMessage::CommitMove { group } => {
                    let committed = move_outcome::commit(&self.shared, key, group);
                    channel.tell(&committed)?;
                }
                WorkerMessage::Moved { pause, sent_bytes, pause_bytes } => {
                    move_outcome::note_moved(table, key, id, pause, [sent_bytes, pause_bytes])
                }
                WorkerMessage::Stayed { reason } => move_outcome::note_stayed(table, key, &reason),
                WorkerMessage::Arrived => move_outcome::note_arrived(table, key),
                WorkerMessage::Leaving { error } => return Ok(error),
            }
        }
    }

    /// Returns what other sessions could be made to take off a device, by eviction or by being parked.
    fn evictable_bytes(&self, device: DeviceIndex) -> u64 {
        let key = self.session.key;
        let table = self.session.table.lock();
        let Some(holding) = table.ledger.holding(key, device) else { return 0 };
        let idle = parking::idle_on(&table, key, holding.gpu, self.shared.limits.park_idle_after);
        table.ledger.evictable_bytes(key, device) + idle.iter().map(|(_, floor_bytes)| floor_bytes).sum::<u64>()
    }

    /// Returns how much of a device no process holds. A simulated GPU has no users outside the pool to look out for.
    fn free_on_card(&self, device: DeviceIndex) -> Option<u64> {
        let gpu = self.session.table.lock().ledger.holding(self.session.key, device)?.gpu;
        if self.shared.cards[gpu.0].simulated { None } else { self.shared.nvml_helper.free_bytes(gpu) }
    }

    /// Returns the worker's next message with its descriptors, or `None` once `deadline` has passed.
    fn receive_before(&self, deadline: Option<Instant>) -> Result<Option<(WorkerMessage, Vec<OwnedFd>)>, ReadError> {
        let channel = &self.worker.messages;
        loop {
            if let Some(deadline) = deadline {
                let left = deadline.saturating_duration_since(Instant::now());
                channel.socket().set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            }
            let received = channel.receive();
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(None);
            }
            match received {
                // A socket's timer is coarser than the clock, and may end the wait a little early.
                Err(ReadError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
                received => return received.map(Some),
            }
        }
    }

    /// Returns an IPC export of the same tenant. Sessions that share memory may wait for each other, so this session
    /// joins the gang of the export's owner.
    fn import(&self, ipc_key: IpcKey) -> Option<(Fetched, Arc<IpcExport>)> {
        let RegisteredSession { table, key, tenant, .. } = &self.session;
        let mut table = table.lock();
        let importer = table.sessions.get(key)?;
        let is_visible = |owner| table.sessions.get(&owner).is_some_and(|owner| group::may_import(importer, owner));
        let export = table.ipc_exports.fetch(tenant, ipc_key, is_visible)?;
        let living = importer.imported_from.iter().copied().filter(|owner| table.sessions.contains_key(owner));
        let owners = living.chain([export.owner]).collect();
        table.sessions.get_mut(key)?.imported_from = owners;
        table.turns.join(*key, export.owner);
        table.ledger.note_import(*key, export.owner);
        let owner = table.sessions.get(&export.owner)?.id.clone();
        Some((Fetched { note: export.note.clone(), owner }, export))
    }
}

/// Says why a worker has left that had no error, and that nobody ended.
fn why_client_left(session: &Session) -> String {
    // The server hears of a silence a few heartbeats after the worker has begun to count.
    const NOTICE_TIME: Duration = Duration::from_secs(8);
    match session.presence.silent_since() {
        Some(since) if !session.presence.has_hung_up() && since.elapsed() + NOTICE_TIME >= session.keep => {
            format!("its client was silent for {}", show_seconds(session.keep.as_secs()))
        }
        _ => "its program has ended".into(),
    }
}

fn describe_exit(status: Option<ExitStatus>) -> String {
    match status.map(|status| (status.signal(), status.code())) {
        Some((Some(signal), _)) => format!("was killed by signal {signal}"),
        Some((_, Some(code))) => format!("exited with status {code}"),
        _ => "vanished".into(),
    }
}
