//! Adopting the sessions that an earlier server has left. Who a session belongs to comes from its record. What it holds
//! comes from its worker, and is checked against the limits.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use outboard_base::units::wall_clock;
use outboard_protocol::supervisor::{Holdings, ParkOutcome};

use super::parking;
use super::registration::RegisteredSession;
use super::thread::{SessionThread, WorkerProcess};
use crate::ids::{DeviceIndex, GpuIndex, SessionKey};
use crate::ipc_exports::IpcExport;
use crate::presence::Presence;
use crate::scheduling::reschedule;
use crate::session::{Moving, Parking, Session};
use crate::session_files::{Orphan, SessionFiles, SessionRecord};
use crate::shared::Shared;
use crate::table::Table;
use crate::threads;
use crate::workers::{AdoptedWorker, Restatement};

/// Adopts the orphans that may go on, and ends the others. Returns the file in which their simulators count memory.
pub fn adopt(shared: &Arc<Shared>, orphans: Vec<Orphan>) -> Option<OwnedFd> {
    // All are contacted at once, so that the time limits of silent workers do not add up.
    let orphans = Vec::from_iter(orphans.into_iter().map(|orphan| parking_lot::Mutex::new(Some(orphan))));
    let mut adopted = outboard_base::threads::at_once(&orphans, |orphan| contact(shared, orphan.lock().take()?));
    let simulated_memory = adopted.iter_mut().flatten().find_map(|it| it.worker.restatement.simulated_memory.take());

    let mut session_threads = Vec::new();
    let mut restatements = Vec::new();
    for contacted in adopted.into_iter().flatten() {
        let (thread, restatement) = register(shared, contacted);
        restatements.push((thread.session.key, restatement));
        session_threads.push(thread);
    }
    let mut table = shared.table.lock();
    restore_all(&mut table, restatements);
    // Each worker gets a directive as its first order, by which it knows that it has been adopted.
    reschedule(table);
    for thread in session_threads {
        if let Err(error) = threads::spawn("session", move || thread.run()) {
            log::error!("an adopted session ended, as its thread did not start: {error}");
        }
    }
    simulated_memory
}

/// An orphan whose worker has answered.
struct Contacted {
    files: SessionFiles,
    record: SessionRecord,
    worker: AdoptedWorker,
}

/// Makes contact with an orphan's worker, or else ends the orphan and logs why.
fn contact(shared: &Arc<Shared>, orphan: Orphan) -> Option<Contacted> {
    let reason_to_end = match orphan.running() {
        None => Some("its worker left while there was no server"),
        Some(record) if shared.tokens.current().confirm(&record.caller).is_err() => {
            Some("its token was revoked or has expired")
        }
        Some(record) if shared.check_gpus(&record.gpus).is_err() => Some("this server lacks its GPUs"),
        Some(_) => None,
    };
    if let Some(reason) = reason_to_end {
        orphan.end();
        log::info!("session {} ended: {reason}", orphan.id);
        return None;
    }
    let Orphan { id, files, found } = orphan;
    let (record, process) = found?;
    match AdoptedWorker::contact(process, &files.socket, shared.limits.outage) {
        Ok(worker) => Some(Contacted { files, record, worker }),
        Err(cause) => {
            files.remove();
            log::warn!("session {id} ended: {cause}");
            None
        }
    }
}

/// Enters a session in the table, as yet with nothing promised to it.
fn register(shared: &Arc<Shared>, Contacted { files, record, worker }: Contacted) -> (SessionThread, Restatement) {
    let id = record.id;
    let AdoptedWorker { process, handle, restatement } = worker;
    let worker = Arc::new(handle);
    let tenant = record.caller.tenant.name.clone();
    let gpus = Vec::from_iter(record.gpus.iter().map(|&gpu| GpuIndex(gpu as usize)));
    let now = Instant::now();
    let session = Session {
        id: id.clone(),
        files_name: files.name.clone(),
        caller: record.caller,
        process: record.process,
        opened: now.checked_sub(wall_clock().saturating_sub(record.opened)).unwrap_or(now),
        keep: record.keep,
        link: record.link,
        worker: Some(worker.clone()),
        end_reason: None,
        host_bytes: 0,
        // If the client has ever reached its worker, the worker's first message says so.
        presence: match record.link {
            None => Presence::Local,
            Some(_) if record.has_moved_here => Presence::Elsewhere { since: now },
            Some(_) => Presence::Abandoned { since: now },
        },
        arena: record.arena,
        release: record.release,
        parking: match restatement.holdings.parked {
            Some(ParkOutcome::Parked { contexts_stay }) => Parking::Parked(contexts_stay),
            _ => Parking::NotTried,
        },
        moving: restatement.holdings.is_arriving.then_some(Moving::Arriving),
        arrival: None,
        imported_from: BTreeSet::new(),
        has_busy_words: false,
    };
    let key = shared.table.lock().insert(session, &gpus);
    log::info!("session {id} of {tenant} adopted, with worker {}", worker.pid);
    let lease = shared.caches.of_tenant(&tenant).map(|caches| caches.lease);
    let session = RegisteredSession { table: shared.table.clone(), key, id, tenant, files };
    (
        SessionThread {
            process: WorkerProcess::Adopted(process),
            worker,
            session,
            shared: shared.clone(),
            _caches: lease,
        },
        restatement,
    )
}

/// Enters what the sessions hold in the table, and ends those whose claims cannot be true.
fn restore_all(table: &mut Table, mut restatements: Vec<(SessionKey, Restatement)>) {
    // True claims always fit together. The smallest go first, so a false claim cannot push out a more modest one.
    restatements.sort_by_key(|(_, restatement)| claimed_bytes(&restatement.holdings));
    for (key, restatement) in restatements {
        if !restore(table, key, restatement) {
            table.end(key, "its worker claimed more memory than it can have been granted");
        }
    }
    table.provide_swap();
}

fn claimed_bytes(holdings: &Holdings) -> u64 {
    let amounts = holdings.devices.iter().flat_map(|held| [held.granted_bytes, held.fixed_bytes, held.overhead_bytes]);
    amounts.fold(0, u64::saturating_add)
}

/// Enters what one session holds in the table. Returns whether its device memory is within the limits.
fn restore(table: &mut Table, key: SessionKey, restatement: Restatement) -> bool {
    let Restatement { holdings, exports, spill_file, .. } = restatement;
    let tenant = table.sessions[&key].tenant().to_owned();
    let residence = parking::residence_of(table.sessions[&key].parking);
    for (device, held) in holdings.devices.iter().enumerate() {
        if !table.ledger.restore(key, DeviceIndex(device), held, residence, !holdings.imported_from.is_empty()) {
            return false;
        }
    }
    for (device, usage) in holdings.status.devices.iter().enumerate() {
        table.ledger.report(key, DeviceIndex(device), usage.used_bytes, usage.swapped_bytes);
    }
    table.restore_host_memory(key, &tenant, holdings.host_bytes);
    table.swap.restore(key, holdings.directive.host_bytes, spill_file.map(Into::into));
    table.pass_on_promises(key);
    table.turns.resume(key, &holdings);

    for (ipc_key, note, files) in exports {
        table.ipc_exports.publish(&tenant, ipc_key, IpcExport { owner: key, files, note });
    }
    let is_owner = |session: &Session| session.tenant() == tenant && holdings.imported_from.contains(&session.id);
    let owners = BTreeSet::from_iter(table.sessions.iter().filter(|(_, it)| is_owner(it)).map(|(other, _)| *other));
    for &owner in &owners {
        table.turns.join(key, owner);
    }
    table.sessions.entry(key).and_modify(|session| session.imported_from = owners);
    true
}
