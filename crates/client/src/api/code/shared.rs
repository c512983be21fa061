//! What the calls on modules and on libraries have in common.

use std::ops::Range;

use outboard_protocol::calls::{self, CodeId};

use crate::api::outputs::set_optional;
use crate::api::wait;
use crate::client::root::Client;
use crate::errors::{Outcome, require};
use crate::hostmem::regions::RegionSource;
use crate::memory::host_pools;
use crate::objects::code::loading;
use crate::process::connected::process;
use crate::process::context::Context;
use crate::queue::stream_ref::Scope;

/// Unloads a module or a library from every worker that has it.
pub fn unload(client: &mut Client, id: CodeId) -> Outcome {
    let code = client.code.get(id)?;
    let context = code.context;
    let mut sessions = process()?.sessions.clone();
    sessions.retain(|session| code.sessions.contains(&session.number));
    for session in &sessions {
        // The driver would wait for the GPU inside this call, and the worker must not.
        wait::wait_or_skip(client, Scope::Session(session))?;
    }

    host_pools::free_regions(client, |region| region.source == RegionSource::Variables(id))?;
    for (_, variable) in Vec::from_iter(client.code.variables.extract_if(|(code, ..), _| *code == id)) {
        client.allocations.all.remove(&variable.address);
    }
    client.textures.forget_code(id);
    client.code.forget(id);
    for session in sessions {
        let target = context.map_or(session.target(), Context::target);
        client.queue.send(target.writing(id), calls::UnloadCode { id })?;
    }
    loading::refund_variables(client, |code, _| code == id)
}

/// Gives the program a variable's address or its size, of which it must want at least one.
pub fn give_variable(variable: Range<u64>, address: Option<&mut u64>, len_bytes: Option<&mut usize>) -> Outcome {
    require(address.is_some() || len_bytes.is_some())?;
    set_optional(address, variable.start);
    set_optional(len_bytes, (variable.end - variable.start) as usize);
    Ok(())
}
