//! Carries out the scheduler's decisions.
//!
//! A thread that has changed the table has the scheduler decide at once, and sends the orders itself. One more thread,
//! the timer, does the same when only time has passed.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use outboard_base::units::show_seconds;
use outboard_protocol::supervisor::{Directive, Order};
use outboard_sched::Action;

use crate::ids::SessionKey;
use crate::table::{SharedTable, Table, TableGuard};
use crate::threads;

/// Has the scheduler decide, releases the lock, and sends the orders to the workers.
pub fn reschedule(table: TableGuard) {
    decide_and_send(table, None);
}

/// As [`reschedule`], but the directive of the session `asking` is returned, to go out with the answer to its worker.
pub fn reschedule_for(table: TableGuard, asking: SessionKey) -> Option<Directive> {
    decide_and_send(table, Some(asking))
}

fn decide_and_send(mut table: TableGuard, asking: Option<SessionKey>) -> Option<Directive> {
    let actions = table.turns.decide();
    let returned = asking.and_then(|key| table.turns.directive(key));
    let mut orders = Vec::new();
    for (key, file) in table.swap.take_unsent_files() {
        orders.push((table.worker(key), Order::Spill, Some(OwnedFd::from(file))));
    }
    for action in actions {
        match action {
            Action::Send(session, directive) => {
                let key = SessionKey(session.0);
                if directive.own_word.is_some() || !directive.gives_way_to.is_empty() {
                    let file = unsent_busy_words(&mut table, key);
                    orders.extend(file.map(|file| (table.worker(key), Order::BusyWords, Some(file))));
                }
                if asking != Some(key) {
                    orders.push((table.worker(key), Order::Directive(directive), None));
                }
            }
            Action::End(session) => {
                let time = show_seconds(table.turns.switch_deadline().as_secs());
                let reason = format!("its work kept others from the GPU's memory for {time} (serve --switch-deadline)");
                table.end(SessionKey(session.0), &reason);
            }
        }
    }
    drop(table);
    for (worker, order, file) in orders {
        if let Some(worker) = worker {
            // The scheduler sends a directive again if the worker does not confirm it.
            let _ = worker.order(&order, file.as_slice());
        }
    }
    returned
}

/// Returns the page of busy words for a session's worker, unless that has it already.
fn unsent_busy_words(table: &mut Table, key: SessionKey) -> Option<OwnedFd> {
    let session = table.sessions.get_mut(&key).filter(|session| !session.has_busy_words)?;
    let file = table.turns.busy_words().inspect_err(|error| log::warn!("classes have no effect: {error}")).ok()?;
    session.has_busy_words = session.worker.is_some();
    Some(file)
}

/// Starts the thread that has the scheduler decide whenever a decision is due.
pub fn start_timer(table: Arc<SharedTable>) -> io::Result<()> {
    threads::spawn("turns", move || {
        table.lock().turns.register_timer();
        loop {
            let mut locked = table.lock();
            locked.turns.note_timer_awake();
            reschedule(locked);
            let until_next = table.lock().turns.set_alarm();
            match until_next {
                Some(time) => std::thread::park_timeout(time),
                None => std::thread::park(),
            }
        }
    })
}
