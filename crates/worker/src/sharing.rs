//! Memory and events shared with the tenant's other processes. They travel as parcels through the server, so no
//! handle that a client holds means anything to another tenant's driver.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ExportIpc, Exportable, IpcExport, frame};
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::memory::{Physical, Piece};
use crate::worker::{Outcome, Worker};
use crate::{IpcKey, Parcel};

const FILE: CUmemAllocationHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// The most descriptors that the server takes in one parcel.
const PARCEL_FILES: usize = 200;

/// What travels with the descriptors of some memory.
#[derive(Serialize, Deserialize)]
struct Note {
    lens_bytes: Vec<u64>,
    /// The parcel with the chunks that follow.
    next: Option<IpcKey>,
}

impl Worker {
    fn export_file(&self, physical: Physical) -> Outcome<OwnedFd> {
        let mut file: i32 = -1;
        cu!(self.driver, cuMemExportToShareableHandle((&raw mut file).cast(), physical.handle, FILE, 0))?;
        // SAFETY: the driver has just opened this descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }

    fn import_file(&self, file: Option<&OwnedFd>, len_bytes: u64) -> Outcome<Physical> {
        let file = file.ok_or(CUDA_ERROR_INVALID_VALUE)?.as_raw_fd() as usize;
        let handle = made!(self.driver, cuMemImportFromShareableHandle(_, file as _, FILE))?;
        Ok(Physical::imported(handle, len_bytes))
    }

    pub fn export(&mut self, what: &Exportable) -> Outcome {
        let pieces = match *what {
            Exportable::Chunks { address, len_bytes } => self.memory.chunks_in(address, len_bytes)?,
            Exportable::Memory(id) => vec![Piece::Created(Id::of(id))],
            Exportable::Event(id) => {
                return self.export_event(Id::of(id)).and_then(|key| self.answer::<ExportIpc>(IpcExport { key }));
            }
        };
        // The last parcel goes first, so that each can name the next.
        let mut first = None;
        for pieces in pieces.chunks(PARCEL_FILES).rev() {
            let key =
                self.publish(pieces, first).inspect_err(|_| first.into_iter().for_each(|key| self.withdraw(key)))?;
            self.next_parcels.extend(first.map(|next| (key, next)));
            first = Some(key);
        }
        self.answer::<ExportIpc>(IpcExport { key: first.ok_or(CUDA_ERROR_INVALID_VALUE)? })
    }

    fn publish(&mut self, pieces: &[Piece], next: Option<IpcKey>) -> Outcome<IpcKey> {
        let mut parcel = Parcel { files: Vec::new(), note: Vec::new() };
        let mut note = Note { lens_bytes: Vec::new(), next };
        for piece in pieces {
            let physical = self.fix(*piece)?;
            parcel.files.push(self.export_file(physical)?);
            note.lens_bytes.push(physical.len_bytes);
        }
        frame::encode(&note, &mut parcel.note);
        self.supervisor.publish(parcel).ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Takes back a parcel, and those that continue it.
    pub fn withdraw(&mut self, key: IpcKey) {
        let mut next = Some(key);
        while let Some(key) = next {
            self.supervisor.withdraw(key);
            next = self.next_parcels.remove(&key);
        }
    }

    pub fn fetch(&mut self, key: IpcKey) -> Outcome<Parcel> {
        self.supervisor.fetch(key).ok_or(CUDA_ERROR_NOT_FOUND)
    }

    pub fn import_chunks(&mut self, key: IpcKey, address: u64, len_bytes: u64) -> Outcome {
        let device = self.context(self.current)?.device;
        let mut next = Some(key);
        let mut chunks = VecDeque::new();
        self.map_chunks(device, address, len_bytes, |worker| {
            if chunks.is_empty() {
                let parcel = worker.fetch(next.ok_or(CUDA_ERROR_INVALID_VALUE)?)?;
                let note: Note = frame::decode(&mut &parcel.note[..]).or(Err(CUDA_ERROR_INVALID_VALUE))?;
                chunks.extend(parcel.files.into_iter().zip(note.lens_bytes));
                next = note.next;
            }
            let (file, len_bytes) = chunks.pop_front().ok_or(CUDA_ERROR_INVALID_VALUE)?;
            worker.import_file(Some(&file), len_bytes)
        })
    }

    pub fn import_memory(&mut self, key: IpcKey, id: Id) -> Outcome {
        let parcel = self.fetch(key)?;
        let physical = self.import_file(parcel.files.first(), 0)?;
        let old = self.memory.pieces.insert(Piece::Created(id), physical);
        old.map_or(Ok(()), |old| self.release_physical(Piece::Created(id), old))
    }
}
