//! Interprocess events. NVIDIA's own meet in a file of /dev/shm, which a sandboxed worker cannot reach and every tenant
//! could. Ours are a page of counters that travels as a parcel: a record is a number that its stream writes there, and
//! a wait is for that number.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::Kind;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::id::Id;
use crate::worker::{Outcome, Worker};
use crate::{IpcKey, Parcel};

/// The first word counts records. Each record has a word of its own among the rest, as records in different streams
/// may finish in any order.
const WORDS: usize = 1024;
const BYTES: usize = WORDS * 4;

struct SharedEvent {
    words: &'static [AtomicU32; WORDS],
    file: OwnedFd,
    context: Id,
    exported: Option<IpcKey>,
}

impl SharedEvent {
    fn word_of(&self, record: u32) -> &AtomicU32 {
        &self.words[1 + record as usize % (WORDS - 1)]
    }
}

#[derive(Default)]
pub struct SharedEvents {
    live: Map<Id, SharedEvent>,
    /// Destroyed, but streams may still use their pages.
    dead: Vec<SharedEvent>,
}

impl SharedEvents {
    pub fn contains(&self, id: Id) -> bool {
        !self.live.is_empty() && self.live.contains_key(&id)
    }

    fn get(&mut self, id: Id) -> Outcome<&mut SharedEvent> {
        self.live.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

fn new_file() -> rustix::io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create("outboard-event", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&file, BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
}

impl Worker {
    /// With a key, opens another process's.
    pub fn create_shared_event(&mut self, id: Id, key: Option<IpcKey>) -> Outcome {
        if !id.is(Kind::Event) || self.shared_events.contains(id) {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let file = match key {
            Some(key) => self.fetch(key)?.files.pop().ok_or(CUDA_ERROR_INVALID_VALUE)?,
            None => new_file().map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?,
        };
        if !rustix::fs::fstat(&file).is_ok_and(|status| status.st_size as usize == BYTES) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        // SAFETY: a new mapping, of a file that is long enough and cannot shrink.
        let page = unsafe {
            mm::mmap(std::ptr::null_mut(), BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, &file, 0)
        };
        let page = page.map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?;
        // SAFETY: the page stays mapped until the event is dropped in `free_dead_events`.
        let event = SharedEvent { words: unsafe { &*page.cast() }, file, context: self.current, exported: None };
        self.shared_events.live.insert(id, event);
        cu!(self.driver, cuMemHostRegister_v2(page, BYTES, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
    }

    pub fn export_event(&mut self, id: Id) -> Outcome<IpcKey> {
        let event = self.shared_events.get(id)?;
        if event.exported.is_none() {
            let files = vec![event.file.try_clone().map_err(|_| CUDA_ERROR_OUT_OF_MEMORY)?];
            event.exported = self.supervisor.publish(Parcel { files, note: Vec::new() });
        }
        event.exported.ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }

    pub fn record_shared_event(&mut self, stream: CUstream, id: Id) -> Outcome {
        let event = self.shared_events.get(id)?;
        let record = event.words[0].fetch_add(1, SeqCst).wrapping_add(1);
        let address = event.word_of(record).as_ptr() as u64;
        cu!(self.driver, cuStreamWriteValue32_v2(stream, address, record, CU_STREAM_WRITE_VALUE_DEFAULT))
    }

    /// The address and number of the latest record, if it has not finished.
    pub fn unfinished_record(&mut self, id: Id) -> Outcome<Option<(u64, u32)>> {
        let event = self.shared_events.get(id)?;
        let record = event.words[0].load(SeqCst);
        let word = event.word_of(record);
        Ok(((word.load(SeqCst).wrapping_sub(record) as i32) < 0).then_some((word.as_ptr() as u64, record)))
    }

    pub fn wait_for_shared_event(&mut self, stream: CUstream, id: Id) -> Outcome {
        let Some((address, record)) = self.unfinished_record(id)? else { return Ok(()) };
        cu!(self.driver, cuStreamWaitValue32_v2(stream, address, record, CU_STREAM_WAIT_VALUE_GEQ))
    }

    pub fn destroy_shared_event(&mut self, id: Id) -> Outcome {
        let event = self.shared_events.live.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        event.exported.inspect(|key| self.supervisor.withdraw(*key));
        self.shared_events.dead.push(event);
        Ok(())
    }

    /// Only while no work is in the driver, which would also make unregistering wait.
    pub fn free_dead_events(&mut self) {
        for event in std::mem::take(&mut self.shared_events.dead) {
            let page = event.words.as_ptr().cast_mut().cast();
            let _ = self.enter(event.context).and_then(|()| cu!(self.driver, cuMemHostUnregister(page)));
            // SAFETY: the event's own page, to which nothing refers any more.
            let _ = unsafe { mm::munmap(page, BYTES) };
        }
    }

    /// The context's work has finished.
    pub fn destroy_shared_events_of(&mut self, context: Id) {
        let owned = self.shared_events.live.iter().filter(|(_, event)| event.context == context).map(|(id, _)| *id);
        Vec::from_iter(owned).into_iter().for_each(|id| _ = self.destroy_shared_event(id));
    }
}
