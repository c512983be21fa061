//! Interprocess events.
//!
//! NVIDIA's own meet in a file of `/dev/shm`, which a sandboxed worker cannot reach and every tenant could. Here an
//! event is a page of counters that travels as an IPC export. A record is a number that its stream writes to the page,
//! and a wait is for that number.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, EventId, IpcKey};
use serde::{Deserialize, Serialize};

use super::contexts::Contexts;
use super::ipc::IpcExports;
use crate::connection::IpcExport;
use crate::driver::{CudaResult, Driver, SharedPage, StreamHandle};

struct SharedEvent {
    page: SharedPage,
    /// The context in which the page was registered.
    context: Option<ContextId>,
    export: Option<IpcKey>,
    /// The export that the event was opened from.
    import: Option<IpcKey>,
}

/// An interprocess event, as another worker can make it again. Its records have all finished, so it has no state.
#[derive(Serialize, Deserialize)]
pub struct SharedEventLayout {
    id: EventId,
    context: Option<ContextId>,
    export: Option<IpcKey>,
    import: Option<IpcKey>,
}

impl SharedEvent {
    /// Returns the word that counts the event's records.
    fn record_count(&self) -> &AtomicU32 {
        &self.page.words()[0]
    }

    /// Returns the word to which a record is written. Each has its own, as streams may finish in any order.
    fn word_of(&self, record: u32) -> &AtomicU32 {
        &self.page.words()[1 + record as usize % (SharedPage::WORDS - 1)]
    }

    /// Returns the number of the latest record, if that record has not finished.
    fn unfinished_record(&self) -> Option<u32> {
        let record = self.record_count().load(SeqCst);
        let written = self.word_of(record).load(SeqCst);
        let is_behind = (written.wrapping_sub(record) as i32) < 0;
        is_behind.then_some(record)
    }
}

/// The table of a session's interprocess events.
pub struct SharedEvents {
    driver: &'static Driver,
    live: Map<EventId, SharedEvent>,
    /// Events that have been destroyed, and whose pages streams may still use.
    destroyed: Vec<SharedEvent>,
}

impl SharedEvents {
    /// Makes an empty table.
    pub fn new(driver: &'static Driver) -> SharedEvents {
        SharedEvents { driver, live: Map::default(), destroyed: Vec::new() }
    }

    /// Whether there are no events, not even ones that wait to be freed.
    pub fn is_empty(&self) -> bool {
        self.live.is_empty() && self.destroyed.is_empty()
    }

    /// Whether an event is an interprocess one.
    pub fn contains(&self, id: EventId) -> bool {
        !self.live.is_empty() && self.live.contains_key(&id)
    }

    fn get(&self, id: EventId) -> CudaResult<&SharedEvent> {
        self.live.get(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Makes an event in the current context. With a key, opens the event of another process.
    pub fn create(
        &mut self,
        id: EventId,
        key: Option<IpcKey>,
        contexts: &Contexts,
        exports: &IpcExports,
    ) -> CudaResult {
        if self.contains(id) {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let file = match key {
            Some(key) => exports.fetch(key)?.files.pop().ok_or(CUDA_ERROR_INVALID_VALUE)?,
            None => SharedPage::new_file().map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?,
        };
        let page = SharedPage::map(file)?;
        let registered = page.register(self.driver);
        self.live.insert(id, SharedEvent { page, context: contexts.current(), export: None, import: key });
        registered
    }

    /// Returns the key by which other processes can open an event.
    pub fn export(&mut self, id: EventId, exports: &mut IpcExports) -> CudaResult<IpcKey> {
        let event = self.live.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        if let Some(key) = event.export {
            return Ok(key);
        }
        let file = event.page.file().try_clone().map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        let key = exports.publish(IpcExport { files: vec![file], note: Vec::new() }, None, None)?;
        event.export = Some(key);
        Ok(key)
    }

    /// Describes all events.
    pub fn layout(&self) -> Vec<SharedEventLayout> {
        let describe =
            |(&id, &SharedEvent { context, export, import, .. })| SharedEventLayout { id, context, export, import };
        self.live.iter().map(describe).collect()
    }

    /// Makes an event of a session that is moving here. The exports of its group must have been published again.
    pub fn make_as(&mut self, wanted: &SharedEventLayout, contexts: &mut Contexts, exports: &IpcExports) -> CudaResult {
        let &SharedEventLayout { id, context, export, import } = wanted;
        contexts.enter(context.ok_or(CUDA_ERROR_INVALID_CONTEXT)?)?;
        // If the owner has destroyed the event, no other process may use it any more.
        let key = import.or(export).filter(|key| exports.fetch(*key).is_ok());
        self.create(id, key, contexts, exports)?;
        self.live.entry(id).and_modify(|event| (event.export, event.import) = (export, import));
        Ok(())
    }

    /// Records an event after a stream's work so far.
    pub fn record(&mut self, id: EventId, stream: StreamHandle) -> CudaResult {
        let event = self.get(id)?;
        let record = event.record_count().fetch_add(1, SeqCst).wrapping_add(1);
        self.driver.write_word(stream, event.word_of(record).as_ptr() as u64, record)
    }

    /// Whether an event's latest record has finished.
    pub fn is_done(&self, id: EventId) -> CudaResult<bool> {
        Ok(self.get(id)?.unfinished_record().is_none())
    }

    /// Makes a stream's later work wait for an event's latest record.
    pub fn wait_in_stream(&self, id: EventId, stream: StreamHandle) -> CudaResult {
        let event = self.get(id)?;
        let Some(record) = event.unfinished_record() else { return Ok(()) };
        self.driver.wait_for_word(stream, event.word_of(record).as_ptr() as u64, record)
    }

    /// Destroys an event. Its page stays until [`SharedEvents::free_destroyed`].
    pub fn destroy(&mut self, id: EventId, exports: &mut IpcExports) -> CudaResult {
        let event = self.live.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        if let Some(key) = event.export {
            exports.withdraw(key);
        }
        self.destroyed.push(event);
        Ok(())
    }

    /// Destroys the events of a context whose work has finished.
    pub fn destroy_all_of(&mut self, context: ContextId, exports: &mut IpcExports) {
        let owned = self.live.iter().filter(|(_, event)| event.context == Some(context));
        for id in Vec::from_iter(owned.map(|(id, _)| *id)) {
            let _ = self.destroy(id, exports);
        }
    }

    /// Frees the pages of destroyed events. No work may be in the driver, which would also make unregistering wait.
    pub fn free_destroyed(&mut self, contexts: &mut Contexts) {
        for event in std::mem::take(&mut self.destroyed) {
            if let Some(context) = event.context
                && contexts.enter(context).is_ok()
            {
                let _ = event.page.unregister(self.driver);
            }
        }
    }
}
