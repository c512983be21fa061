//! Answers a worker's questions, and ends its process when it has no more.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboard_protocol::calls::IpcKey;
use outboard_protocol::control::ReadError;
use outboard_protocol::supervisor::WorkerMessage;

use super::{LAST_CALLS, Row, SessionKey, Table, WorkerHandle, await_release, clip, note_contact};
use crate::caches::Lease;
use crate::host_budget::Held;
use crate::ledger::Standing;
use crate::parcels::Parcel;
use crate::{Shared, lock, turns, workers};

/// The thread that answers one worker. The fields drop in this order: the process before its row.
pub(super) struct Attendant {
    pub process: workers::Process,
    pub worker: Arc<WorkerHandle>,
    pub row: Row,
    pub _caches: Option<Lease>,
}

impl Attendant {
    pub fn run(mut self) {
        let outcome = self.answer_until_it_leaves();
        let Row { shared, key, id, .. } = &self.row;
        let mut table = lock(&shared.table);
        let ordered = table.sessions.get(key).and_then(|session| session.ending.clone());
        table.sessions.entry(*key).and_modify(|session| _ = session.ending.get_or_insert_default());
        table.ledger.begin_closing(*key);
        table.turns.begin_closing(*key);
        drop(table);
        let status = self.process.end();
        match (ordered, outcome) {
            (Some(why), _) => log::info!("session {id} ended: {why}"),
            (None, Ok(None)) => log::info!("session {id} ended"),
            (None, Ok(Some(error))) => log::warn!("session {id} ended: {}", clip(&error)),
            (None, Err(ReadError::Io(error))) if error.kind() != ErrorKind::Other => {
                let how = match status.map(|status| (status.signal(), status.code())) {
                    Ok((Some(signal), _)) => format!("was killed by signal {signal}"),
                    Ok((_, Some(code))) => format!("exited with status {code}"),
                    _ => "vanished".into(),
                };
                log::warn!("session {id} ended: its worker {how}");
            }
            (None, Err(error)) => log::warn!("session {id} ended, as its worker misbehaved: {error}"),
        }
    }

    /// Returns the error that the worker left with, if any.
    fn answer_until_it_leaves(&self) -> Result<Option<String>, ReadError> {
        let (Row { shared, key: session, tenant, .. }, channel) = (&self.row, &self.worker.notices);
        let (session, table) = (*session, || lock(&shared.table));
        let mut deadline: Option<Instant> = None;
        loop {
            if let Some(deadline) = deadline {
                let left = deadline.saturating_duration_since(Instant::now());
                channel.socket().set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            }
            let received = channel.receive();
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                let seconds = LAST_CALLS.as_secs();
                return Ok(Some(format!("a worker was still in a call {seconds} s after its client had gone")));
            }
            let (notice, files) = match received {
                // The timer's ticks are coarser than the clock's.
                Err(ReadError::Io(error)) if error.kind() == ErrorKind::WouldBlock => continue,
                received => received?,
            };
            match notice {
                WorkerMessage::RequestMemory { device, need_bytes, want_bytes } => {
                    channel.tell(&turns::request_memory(shared, session, device, need_bytes, want_bytes))?;
                }
                WorkerMessage::ReturnMemory { device, bytes } => turns::return_memory(shared, session, device, bytes),
                WorkerMessage::AvailableMemory { device } => {
                    let bytes = table().ledger.available_bytes(session, device);
                    channel.tell(&bytes)?;
                }
                WorkerMessage::EvictableMemory { device } => {
                    let bytes = table().ledger.evictable_bytes(session, device);
                    channel.tell(&bytes)?;
                }
                WorkerMessage::FixMemory { device, bytes } => {
                    channel.tell(&turns::fix_memory(shared, session, device, bytes))?
                }
                WorkerMessage::Overhead { device, bytes } => {
                    channel.tell(&turns::declare_overhead(shared, session, device, bytes))?
                }
                WorkerMessage::MayDriverGrow => {
                    let may_grow = table().ledger.driver_may_grow(session);
                    channel.tell(&may_grow)?
                }
                WorkerMessage::HostMemory { bytes } => {
                    channel.tell(&hold_host_memory(shared, session, tenant, bytes))?
                }
                WorkerMessage::ConnectionEvent(contact) => note_contact(shared, session, contact),
                // From now on others wait for its memory, and are not refused.
                WorkerMessage::Finishing => {
                    deadline.get_or_insert(Instant::now() + LAST_CALLS);
                    table().ledger.begin_closing(session);
                }
                WorkerMessage::Status(status) => turns::hear(shared, session, &status),
                WorkerMessage::Publish { note } => {
                    let key = outboard_base::random()?;
                    let published = table().parcels.publish(tenant, session, key, Parcel { files, note });
                    channel.tell(&published.then_some(IpcKey(key)))?;
                }
                WorkerMessage::Withdraw { key: IpcKey(key) } => {
                    let parcel = table().parcels.withdraw(tenant, session, key);
                    drop(parcel);
                }
                WorkerMessage::Fetch { key: IpcKey(key) } => {
                    let owner = table().parcels.owner(tenant, key);
                    if let Some(owner) = owner {
                        table().turns.join(session, owner);
                        table().ledger.note_import(session, owner);
                    }
                    let parcel = table().parcels.fetch(tenant, key);
                    let parcel = parcel.as_deref();
                    channel.send(&parcel.map(|it| &it.note), parcel.map_or(&[][..], |it| &it.files))?;
                }
                WorkerMessage::Leaving { error } => return Ok(error),
            }
        }
    }
}

/// Lets a session hold `bytes` of this machine's memory in all, unless its tenant or all tenants would pass their limit.
fn hold_host_memory(shared: &Shared, key: SessionKey, tenant: &str, bytes: u64) -> Result<(), String> {
    let check = |table: &Table, counted: Standing| {
        if table.sessions.get(&key).is_some_and(|session| bytes <= session.host_bytes) {
            return Ok(());
        }
        let mut held = Held { tenant_bytes: 0, total_bytes: table.promised_swap_bytes(counted) };
        for (&other, session) in &table.sessions {
            if other == key || (counted == Standing::Staying && table.ledger.is_leaving(other)) {
                continue;
            }
            held.total_bytes += session.host_bytes;
            if session.caller.tenant.name == tenant {
                held.tenant_bytes += session.host_bytes;
            }
        }
        table.host_budget.check(tenant, bytes, held)
    };
    let settled = |table: &Table| check(table, Standing::Ending).is_ok() || check(table, Standing::Staying).is_err();
    let mut table = await_release(shared, key, settled);
    check(&table, Standing::Ending)?;
    table.sessions.entry(key).and_modify(|session| session.host_bytes = bytes);
    table.provide_swap();
    Ok(())
}
