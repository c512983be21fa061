//! Memory and events shared with the tenant's other processes. They travel as parcels through the server, so no
//! handle that a client holds means anything to another tenant's driver.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use outboard_abi::cuda::*;
use outboard_wire::Id;
use outboard_wire::request::Export;

use crate::memory::{Physical, Piece};
use crate::worker::{Outcome, Worker};
use crate::{Parcel, ParcelKey};

const FILE: CUmemAllocationHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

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

    pub fn export(&mut self, what: &Export) -> Outcome {
        let mut parcel = Parcel { files: Vec::new(), note: Vec::new() };
        match *what {
            Export::Chunks { mut address, count } => {
                for _ in 0..count {
                    let chunk = self.fix(Piece::Chunk(address))?;
                    parcel.files.push(self.export_file(chunk)?);
                    address += chunk.len_bytes;
                }
            }
            Export::Memory(id) => {
                let memory = self.fix(Piece::Created(id))?;
                parcel.files.push(self.export_file(memory)?);
            }
            Export::Event(id) => return self.export_event(id).and_then(|key| self.answer(key)),
        }
        let key = self.supervisor.publish(parcel).ok_or(CUDA_ERROR_OUT_OF_MEMORY)?;
        self.answer(key)
    }

    pub fn fetch(&mut self, key: ParcelKey) -> Outcome<Parcel> {
        self.supervisor.fetch(key).ok_or(CUDA_ERROR_NOT_FOUND)
    }

    pub fn import_chunks(&mut self, key: ParcelKey, address: u64, chunk_bytes: u64, count: u32) -> Outcome {
        let parcel = self.fetch(key)?;
        let (mut files, device) = (parcel.files.iter(), self.context(self.current)?.device);
        self.map_chunks(device, address, chunk_bytes, count, |worker| worker.import_file(files.next(), chunk_bytes))
    }

    pub fn import_memory(&mut self, key: ParcelKey, id: Id) -> Outcome {
        let parcel = self.fetch(key)?;
        let physical = self.import_file(parcel.files.first(), 0)?;
        let old = self.memory.pieces.insert(Piece::Created(id), physical);
        old.map_or(Ok(()), |old| self.release_physical(Piece::Created(id), old))
    }
}
