//! Lets any thread end the dispatcher's sleep.

use std::sync::OnceLock;

use outboard_link::LinkHandle;

static LINK: OnceLock<LinkHandle> = OnceLock::new();

/// Names the link on which the dispatcher sleeps.
pub fn wake_dispatcher_through(link: LinkHandle) {
    let _ = LINK.set(link);
}

/// Wakes the dispatcher, if it has started.
pub fn wake_dispatcher() {
    if let Some(link) = LINK.get() {
        link.wake();
    }
}
