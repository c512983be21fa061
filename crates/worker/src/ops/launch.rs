//! Launches of kernels.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ClusterLimit, ClusterOccupancy, FunctionId, Launch, LaunchConfig, ParamForm};

use crate::driver::{CudaResult, Driver, HandleTable, StreamHandle};
use crate::objects::Objects;
use crate::vram::Overhead;

/// Launches a kernel, once the server has agreed to its stacks. `params` are the bytes of the kernel's parameters.
pub fn launch(
    driver: &Driver,
    objects: &Objects,
    overhead: &mut Overhead,
    stream: StreamHandle,
    request: &Launch,
    params: &[u8],
) -> CudaResult {
    overhead.pay_for_stacks(request.function, &objects.contexts)?;
    issue(driver, objects, stream, request, params)
}

/// Gives a launch to the driver without paying for its stacks. Alone, that is right only for a dry run.
pub fn issue(driver: &Driver, objects: &Objects, stream: StreamHandle, request: &Launch, params: &[u8]) -> CudaResult {
    let function = objects.code.function(request.function)?;
    driver.launch(stream, function, request, params, &objects.handles)
}

/// Whether the driver refuses small blocks for a function. No attribute shows a block size that a kernel requires.
pub fn restricts_block(driver: &Driver, objects: &Objects, id: FunctionId) -> bool {
    let Ok(function) = objects.code.function(id) else { return false };
    let zeros = vec![0; function.params().last().map_or(0, |last| last.range().end)];
    // The driver takes a block of one thread to mean the required block, so two other sizes are tried.
    [2, 3].into_iter().any(|threads| {
        let config = LaunchConfig { grid: [1; 3], block: [threads, 1, 1], shared_bytes: 0, attributes: Vec::new() };
        let launch = Launch { function: id, config, param_form: ParamForm::List };
        driver.dry_run(|stream| issue(driver, objects, stream, &launch, &zeros)) == Err(CUDA_ERROR_INVALID_VALUE)
    })
}

/// Answers how large a launch's clusters can be, or how many of them fit on the device.
pub fn cluster_occupancy(driver: &Driver, objects: &Objects, request: &ClusterOccupancy) -> CudaResult<ClusterLimit> {
    let function = objects.handles.get(request.function)?;
    Ok(ClusterLimit { most: driver.cluster_occupancy(function, &request.config, request.question, &objects.handles)? })
}
