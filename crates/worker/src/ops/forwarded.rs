//! The calls that have an opcode in the table of calls. The driver layer makes them, with the session's objects.

use outboard_abi::cuda::*;
use outboard_abi::table::Opcode;
use outboard_protocol::calls::{AnyId, ObjectId};

use super::answer::Answer;
use crate::driver::{CudaResult, Driver, ForwardingSession, Handle, HandleTable, StreamHandle};
use crate::objects::{Objects, Owners};
use crate::vram::Overhead;

/// Makes one call. `inputs` is the call's payload.
pub fn forward(
    driver: &Driver,
    objects: &mut Objects,
    overhead: &mut Overhead,
    stream: StreamHandle,
    opcode: Opcode,
    inputs: &[u8],
    answer: &mut Answer,
) -> CudaResult {
    // The attribute's number follows the node's id.
    objects.has_device_node_handles |= opcode == Opcode::cuGraphKernelNodeGetAttribute
        && inputs.ends_with(&CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE.to_le_bytes());
    driver.forward(&mut Session { objects, overhead }, opcode, stream, inputs, answer.buffer())
}

/// The parts of the worker that forwarded calls use.
struct Session<'a> {
    objects: &'a mut Objects,
    overhead: &'a mut Overhead,
}

impl ForwardingSession for Session<'_> {
    fn handles(&self) -> &impl HandleTable {
        &self.objects.handles
    }

    fn ordinal(&self, device: u32) -> CudaResult<CUdevice> {
        self.objects.devices.ordinal(device)
    }

    fn check_room(&mut self) -> CudaResult {
        self.objects.handles.check_room()
    }

    fn check_vacant<O: ObjectId>(&mut self, id: O) -> CudaResult {
        self.objects.handles.check_vacant(id)
    }

    fn insert<O: ObjectId>(&mut self, id: O, handle: Handle<O::Target>) {
        self.objects.handles.insert(id, handle, Owners::parent(self.objects.contexts.current()));
    }

    fn identify<O: ObjectId>(&mut self, handle: Handle<O::Target>, owner: Option<AnyId>) -> Option<O> {
        self.objects.handles.identify(handle, owner)
    }

    fn remove<O: ObjectId>(&mut self, id: O) {
        self.objects.handles.remove(id);
    }

    fn cuCtxSetLimit(&mut self, limit: CUlimit, value: usize) -> CudaResult {
        self.overhead.set_limit(limit, value, &self.objects.contexts)
    }
}
