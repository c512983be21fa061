//! Streams that the worker holds only to keep their place in the driver's pool.
//!
//! When that pool is empty, making a stream waits for the GPU, which may be at a host node that waits for the worker.
//! So the worker takes spares before it launches a graph with host nodes, and gives one up for each stream that it has to
//! make meanwhile.

use outboard_base::Map;
use outboard_protocol::calls::ContextId;

use crate::driver::{Driver, StreamHandle};

/// How many streams a program can make while a host node waits, before it has to wait too.
const SPARE_COUNT: usize = 32;

/// The spares of each context that has launched a graph with host nodes.
#[derive(Default)]
pub struct SpareStreams(Map<ContextId, Vec<StreamHandle>>);

impl SpareStreams {
    /// Whether a context has a spare.
    pub fn any_in(&self, context: ContextId) -> bool {
        self.0.get(&context).is_some_and(|spares| !spares.is_empty())
    }

    /// Gives the current context its full number of spares. No work may be waiting for the worker.
    pub fn fill(&mut self, driver: &Driver, context: ContextId) {
        let spares = self.0.entry(context).or_default();
        let missing = SPARE_COUNT - spares.len();
        spares.extend((0..missing).map_while(|_| driver.create_private_stream().ok()));
    }

    /// Returns a spare of the current context to the driver's pool, if it has one. Returns whether it had.
    pub fn give_up_one(&mut self, driver: &Driver, context: ContextId) -> bool {
        self.0.get_mut(&context).and_then(Vec::pop).is_some_and(|spare| driver.destroy_stream(spare).is_ok())
    }

    /// Takes back the place that [`SpareStreams::give_up_one`] has freed, once its user has freed it again.
    pub fn take_back_one(&mut self, driver: &Driver, context: ContextId) {
        self.0.entry(context).or_default().extend(driver.create_private_stream());
    }

    /// Destroys the spares of the current context, which is about to go.
    pub fn remove_context(&mut self, driver: &Driver, context: ContextId) {
        while self.give_up_one(driver, context) {}
        self.0.remove(&context);
    }
}
