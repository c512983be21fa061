//! The request to restart: the server replaces its own process with a successor, which adopts the sessions.

use std::time::Duration;

use outboard_protocol::control::{Answer, Done, Reason, Refusal, Restart};

use super::context::Context;
use crate::config::{Origin, Successor};
use crate::session::Session;
use crate::session_files::SessionFiles;
use crate::shared::Shared;
use crate::table::Phase;

/// How long a restart waits for the sessions that are opening.
const OPENING_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a restart waits for the sessions that are being ended.
const ENDING_TIMEOUT: Duration = Duration::from_secs(10);

/// Restarts the server. This returns only if the server goes on as it was.
pub fn restart(context: &mut Context, Restart { options }: Restart) -> Answer<Done> {
    context.require_operator()?;
    // Options name folders and can turn the sandbox off, which is more than an operator's token allows.
    if options.is_some() && !context.connection.peer.needs_no_token() {
        let message = "only the server's own user may change its options; run this on its machine, with --state-dir";
        return Err(Refusal::new(Reason::Forbidden, message));
    }
    let name = &context.caller.tenant.name;
    log::info!("{name} asked for a restart");
    let Err(cause) = replace_process(context.shared, options.as_deref());
    log::warn!("not restarted: {cause}");
    Err(Refusal::new(Reason::Other, format!("not restarted, and still serving: {cause}")))
}

fn replace_process(shared: &Shared, options: Option<&[String]>) -> Result<std::convert::Infallible, String> {
    if shared.is_private() {
        return Err("this server is private to one `outboard run`, and ends with it".into());
    }
    let successor = shared.successor.try_lock().ok_or("another restart is under way; wait for it")?;
    let has_sessions = || !shared.table.lock().sessions.is_empty();
    let had_sessions = has_sessions();
    // The check starts a driver, which takes seconds, so sessions may still open meanwhile.
    successor.check(options)?;
    let _no_opening = shared.opening.try_write_for(OPENING_TIMEOUT).ok_or("a session is still opening; try again")?;
    if !had_sessions && has_sessions() {
        successor.check(options)?;
    }
    require_records(shared)?;

    // The successor would not know of these children, and so would never reap them.
    shared.spawner.end_spares();
    let _no_helper = shared.nvml_helper.suspend();
    let cause = exec(shared, &**successor, options);
    shared.spawner.start_spares();
    Err(cause)
}

/// Fails if a session has no record, and so would end with this server.
fn require_records(shared: &Shared) -> Result<(), String> {
    let names = |(_, session): (_, &Session)| (session.id.clone(), session.files_name.clone());
    let sessions = Vec::from_iter(shared.table.lock().live_sessions().map(names));
    for (id, files_name) in sessions {
        // A session that has ended meanwhile has no record either.
        let is_live = || shared.table.lock().live_sessions().any(|(_, session)| session.files_name == files_name);
        if !SessionFiles::new(&shared.state_dir, &files_name).exist() && is_live() {
            return Err(format!("session {id} has no record in the state folder; wait for it, or `outboard kill` it"));
        }
    }
    Ok(())
}

/// Saves what is not on disk yet, and replaces the process. Returns why that failed.
fn exec(shared: &Shared, successor: &dyn Successor, options: Option<&[String]>) -> String {
    let sockets = match shared.sockets.duplicate() {
        Ok(sockets) => sockets,
        Err(error) => return format!("cannot pass the server's sockets on: {error}"),
    };
    shared.state_dir.reserve().lend(|| shared.history.save());
    // The successor would adopt a session that has been ended, unless its worker has been killed by then.
    let table = shared.table.wait_until(ENDING_TIMEOUT, |table| !table.sessions.values().any(Session::is_ending));
    match table.phase {
        Phase::Serving => successor.exec(options, Origin::Restart, sockets),
        Phase::Draining => successor.exec(options, Origin::RestartWhileDraining, sockets),
        Phase::Stopping => "the server is stopping".into(),
    }
}
