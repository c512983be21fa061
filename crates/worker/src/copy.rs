//! Copies. Each names its direction to the driver, which therefore never guesses that an address is the worker's own.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ArrayId, MemoryRef, Side, Ticket, Transfer};

use crate::id::Id;
use crate::progress::Load;
use crate::staging::Slot;
use crate::worker::{Outcome, Worker};

/// A slot that holds exactly the rows of `extent`.
fn packed(slot: &Slot, extent: [u64; 3]) -> Outcome<Side> {
    if volume(extent)? != slot.bytes().len() {
        return Err(CUDA_ERROR_INVALID_VALUE);
    }
    Ok(Side::packed(slot.address(), extent))
}

pub fn volume(extent: [u64; 3]) -> Outcome<usize> {
    extent
        .into_iter()
        .try_fold(1usize, |bytes, length| bytes.checked_mul(length as usize))
        .ok_or(CUDA_ERROR_INVALID_VALUE)
}

impl Worker {
    /// The bytes are in `slot` already, or else in `bulk`.
    pub fn upload(
        &mut self,
        context: Id,
        stream: Id,
        to: Side,
        extent: [u64; 3],
        slot: Option<Slot>,
        bulk: &[u8],
    ) -> Outcome {
        let fill = |mut slot: Slot| {
            slot.bytes_mut().copy_from_slice(bulk);
            slot
        };
        let slot = slot.map_or_else(|| self.stage(context, bulk.len()).map(fill), Ok)?;
        let from = packed(&slot, extent);
        let raw = self.lend(stream, slot, None)?;
        self.host.check(&to, extent)?;
        self.issue(raw, &Transfer { from: from?, to, extent })
    }

    pub fn download(&mut self, context: Id, stream: Id, ticket: Ticket, from: Side, extent: [u64; 3]) -> Outcome {
        self.host.check(&from, extent)?;
        let slot = self.stage(context, volume(extent)?)?;
        let raw = self.stream(stream)?.raw;
        let issued = packed(&slot, extent).and_then(|to| self.issue(raw, &Transfer { from, to, extent }));
        self.lend(stream, slot, issued.is_ok().then_some(ticket))?;
        issued.and_then(|()| self.fence(stream, ticket))
    }

    /// Keeps a slot until the stream has passed its next marker.
    fn lend(&mut self, stream: Id, slot: Slot, download: Option<Ticket>) -> Outcome<CUstream> {
        let stream = self.stream(stream)?;
        let load = Load { staged_bytes: slot.capacity_bytes(), ..Load::default() };
        stream.unmarked.load += load;
        stream.in_driver += load;
        stream.unmarked.slots.push((slot, download));
        Ok(stream.raw)
    }

    pub fn copy(&mut self, stream: CUstream, transfer: &Transfer) -> Outcome {
        self.check_transfer(transfer)?;
        self.issue(stream, transfer)
    }

    /// Also refuses a copy within host memory, for which the driver would block this thread. The client makes those.
    pub fn check_transfer(&self, transfer: &Transfer) -> Outcome {
        if let (MemoryRef::Host(_), MemoryRef::Host(_)) = (transfer.from.base, transfer.to.base) {
            return Err(CUDA_ERROR_INVALID_VALUE);
        }
        [&transfer.from, &transfer.to].into_iter().try_for_each(|side| self.host.check(side, transfer.extent))
    }

    pub fn describe_transfer(&self, transfer: &Transfer) -> Outcome<CUDA_MEMCPY3D> {
        transfer.to_driver(|id| self.handles.get::<ArrayId>(Id::of(id)))
    }

    /// Host addresses have been checked.
    pub fn issue(&self, stream: CUstream, transfer: &Transfer) -> Outcome {
        let Transfer { from, to, extent } = transfer;
        if let ([len, 1, 1], Some(source), Some(target)) = (*extent, from.span(*extent), to.span(*extent)) {
            let (source, target, len) = (source.start, target.start, len as usize);
            return match (from.base, to.base) {
                (MemoryRef::Host(_), _) => cu!(self.driver, cuMemcpyHtoDAsync_v2(target, source as _, len, stream)),
                (_, MemoryRef::Host(_)) => cu!(self.driver, cuMemcpyDtoHAsync_v2(target as _, source, len, stream)),
                _ => cu!(self.driver, cuMemcpyDtoDAsync_v2(target, source, len, stream)),
            };
        }
        let description = self.describe_transfer(transfer)?;
        cu!(self.driver, cuMemcpy3DAsync_v2(&raw const description, stream))
    }
}
