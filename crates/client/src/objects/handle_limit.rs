//! The worker's limit on driver objects.

use crate::queue::send::Validity;
use crate::transport::session::Session;

/// The client's lock, held, with a count of the objects that are made without waiting.
pub trait CountsHandles {
    /// Returns how many events, streams and functions there are.
    fn handle_count(&self) -> usize;

    /// Returns whether a worker is certain to have room for another object.
    fn room_for_handle(&self, session: &Session) -> Validity {
        Validity::certain_if(self.handle_count() < session.welcome.max_handles / 2)
    }
}
