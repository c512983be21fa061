//! The memory of sparse arrays.

use outboard_protocol::calls::MapArrays;

use crate::driver::{CudaResult, Driver, StreamHandle};
use crate::objects::Objects;
use crate::vram::{AllocationId, DeviceMemory};

/// Maps memory into arrays. Such memory stays on the card from then on, as only the driver knows where it is mapped.
pub fn map(
    driver: &Driver,
    objects: &Objects,
    vram: &mut DeviceMemory,
    stream: StreamHandle,
    request: &MapArrays,
) -> CudaResult {
    vram.has_mapped_arrays = true;
    let memory_of = |id| vram.fix(AllocationId::Created(id))?.resident_handle();
    driver.map_arrays(stream, &request.list, &objects.handles, memory_of, |device| objects.devices.ordinal(device))
}
