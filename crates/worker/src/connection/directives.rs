//! Hands the scheduler's directives to the dispatcher.
//!
//! A directive arrives either on the thread that reads the server's orders, or with the answer to a question. So
//! directives may arrive out of order, and only the newest is kept.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use outboard_protocol::supervisor::Directive;

use super::wake::wake_dispatcher;

static NEWEST: Mutex<Option<Directive>> = Mutex::new(None);
/// Whether `NEWEST` has changed since it was last taken, so that the dispatcher can look without a lock.
static IS_FRESH: AtomicBool = AtomicBool::new(false);

/// Keeps a directive for the dispatcher, unless a newer one has been posted. Any thread may call this.
pub fn post_directive(directive: Directive) {
    let mut newest = NEWEST.lock().unwrap_or_else(PoisonError::into_inner);
    if newest.as_ref().is_none_or(|newest| newest.serial <= directive.serial) {
        *newest = Some(directive);
        IS_FRESH.store(true, SeqCst);
        wake_dispatcher();
    }
}

/// Returns the newest directive, if one has been posted since the last call.
#[inline]
pub fn take_posted_directive() -> Option<Directive> {
    if !IS_FRESH.load(SeqCst) {
        return None;
    }
    IS_FRESH.store(false, SeqCst);
    NEWEST.lock().unwrap_or_else(PoisonError::into_inner).clone()
}
