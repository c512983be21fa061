//! A worker's requests for memory. Each waits if leaving sessions hold what it needs, changes the ledger, and then lets
//! the scheduler decide.

use outboard_protocol::supervisor::{Status, WithDirective};

use crate::ids::{DeviceIndex, SessionKey};
use crate::ledger::Counted;
use crate::scheduling::{reschedule, reschedule_for};
use crate::table::SharedTable;

/// Grants a session between `need_bytes` and `want_bytes` of a device, or nothing.
pub fn request(
    table: &SharedTable,
    key: SessionKey,
    device: DeviceIndex,
    need_bytes: u64,
    want_bytes: u64,
) -> WithDirective<u64> {
    let mut table = table.wait_for_release(key, |table| !table.ledger.is_worth_waiting(key, device, need_bytes));
    table.provide_swap();
    let mut granted_bytes = table.ledger.request(key, device, need_bytes, want_bytes);
    let has_swap = table.provide_swap();
    if !has_swap {
        table.ledger.give_back(key, device, granted_bytes);
        granted_bytes = 0;
    }
    table.pass_on_promises(key);
    WithDirective { answer: granted_bytes, directive: reschedule_for(table, key) }
}

/// Takes back credit that a session returns.
pub fn give_back(table: &SharedTable, key: SessionKey, device: DeviceIndex, bytes: u64) {
    let mut table = table.lock();
    table.ledger.give_back(key, device, bytes);
    table.pass_on_promises(key);
    reschedule(table);
}

/// Lets a session keep a context and `bytes` on a card for good, if they fit.
pub fn fix(table: &SharedTable, key: SessionKey, device: DeviceIndex, bytes: u64) -> WithDirective<bool> {
    let locked = table.lock();
    // A session's first claim on a device is for its context.
    let in_the_way = match locked.ledger.holding(key, device) {
        Some(holding) if holding.promised_bytes() == 0 => locked.ledger.in_the_way(holding.gpu),
        _ => Vec::new(),
    };
    drop(locked);
    table.wait_for_departure(key, &in_the_way);

    let mut table = table.wait_for_room(key, |table, counted| table.ledger.could_fix(key, device, bytes, counted));
    let is_fixed = table.ledger.fix(key, device, bytes);
    table.provide_swap();
    table.pass_on_promises(key);
    WithDirective { answer: is_fixed, directive: reschedule_for(table, key) }
}

/// Lets a session's driver hold `bytes` of a device by itself, and returns whether they fit.
pub fn declare_overhead(table: &SharedTable, key: SessionKey, device: DeviceIndex, bytes: u64) -> bool {
    let mut table =
        table.wait_for_room(key, |table, counted| table.ledger.could_declare_overhead(key, device, bytes, counted));
    let fits = table.ledger.declare_overhead(key, device, bytes);
    table.provide_swap();
    table.pass_on_promises(key);
    reschedule(table);
    fits
}

/// Lets a session hold `bytes` of host memory in all, unless its tenant or all tenants would pass their limit.
pub fn hold_host_memory(table: &SharedTable, key: SessionKey, tenant: &str, bytes: u64) -> Result<(), String> {
    let mut table =
        table.wait_for_room(key, |table, counted| table.check_host_memory(key, tenant, bytes, counted).is_ok());
    table.check_host_memory(key, tenant, bytes, Counted::All)?;
    if let Some(session) = table.sessions.get_mut(&key) {
        session.host_bytes = bytes;
    }
    table.provide_swap();
    Ok(())
}

/// Passes a worker's status on to the ledger and the scheduler.
pub fn receive_status(table: &SharedTable, key: SessionKey, status: &Status) {
    let mut table = table.lock();
    for (device, usage) in status.devices.iter().enumerate() {
        table.ledger.report(key, DeviceIndex(device), usage.used_bytes, usage.swapped_bytes);
    }
    table.turns.receive_status(key, status);
    reschedule(table);
}
