//! The requests of the drop-in NVML. Readings come from the NVML helper. Memory and programs come from the ledger, and
//! show a tenant only its own.

use outboard_protocol::control::nvml::{Describe, Description, Program, Read, Reading, Usage, Used};
use outboard_protocol::control::{Answer, Process};

use super::context::Context;

/// Describes the server's GPUs and driver.
pub fn describe(context: &mut Context, _: Describe) -> Answer<Description> {
    let shared = context.shared;
    let driver = shared.nvml_helper.versions();
    Ok(Description { cuda_version: shared.cuda_version, cards: shared.cards.clone(), driver })
}

/// Makes one call of NVIDIA's NVML.
pub fn read(context: &mut Context, read: Read) -> Answer<Reading> {
    context.shared.nvml_helper.read(read)
}

/// Tells how much of a GPU the caller's tenant has, and which of its programs use the GPU.
///
/// The free memory is what `cuMemGetInfo` would say in the calling process. If that process has no session, the free
/// memory is that of the tenant's program with the most room.
pub fn usage(context: &mut Context, Usage { gpu, caller: asking }: Usage) -> Answer<Used> {
    context.require_sees_gpu(gpu)?;
    let gpu = context.shared.check_gpus(&[gpu])?[0];
    let tenant = &context.caller.tenant;
    let table = context.shared.table.lock();
    let mut own_room_bytes = None;
    let mut most_room_bytes = None;
    let mut programs = Vec::new();
    for (key, session) in table.live_sessions().filter(|(_, session)| session.tenant() == tenant.name) {
        let Some(device) = table.ledger.device_of(key, gpu) else { continue };
        let holding = &table.ledger.holdings(key)[device.0];
        let room_bytes = table.ledger.available_bytes(key, device) + holding.granted_bytes - holding.used_bytes;
        // NVIDIA's library does not list a program that has only counted the GPUs either.
        let uses_gpu = holding.granted_bytes > 0;
        if uses_gpu {
            most_room_bytes = most_room_bytes.max(Some(room_bytes));
        }
        if !share_process_ids(&session.process, &asking) {
            continue;
        }
        if session.process.pid == asking.pid {
            own_room_bytes = Some(room_bytes);
        }
        if uses_gpu {
            programs.push(Program { pid: session.process.pid, used_bytes: holding.used_bytes });
        }
    }
    // This is the last resort. With swap a new session always has the whole card, which would hide what programs hold.
    let new_sessions_bytes = table.ledger.room_for_new_session_bytes(gpu, tenant);
    let total_bytes = table.ledger.visible_bytes(gpu, tenant.memory);
    let free_bytes = own_room_bytes.or(most_room_bytes).unwrap_or(new_sessions_bytes).min(total_bytes);
    Ok(Used { total_bytes, free_bytes, programs })
}

/// Returns whether two processes are in one namespace of process ids. The first namespace of every machine has the same
/// number, so the host's name counts too.
fn share_process_ids(one: &Process, other: &Process) -> bool {
    one.pid_namespace == other.pid_namespace && one.host == other.host
}
