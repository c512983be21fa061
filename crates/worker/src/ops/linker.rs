//! The driver's linker. Each answer holds the linker's logs so far.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    AddToLinker, CompleteLinker, CreateLinker, InputReports, JitReport, LinkedImage, LinkerId,
};

use super::answer::Answer;
use crate::driver::{CudaResult, Driver, Linker};
use crate::objects::{Objects, Owners};

/// Makes a linker.
pub fn create(driver: &Driver, objects: &mut Objects, request: &CreateLinker) -> CudaResult<JitReport> {
    objects.handles.check_vacant(request.id)?;
    let linker = Linker::new(driver, &request.options)?;
    let report = linker.report();
    objects.handles.insert(request.id, linker.handle(), Owners::NONE);
    objects.linkers.insert(request.id, linker);
    Ok(report)
}

/// Adds an input, and answers even if the driver refuses it.
pub fn add(
    driver: &Driver,
    objects: &mut Objects,
    request: &AddToLinker,
    input: Vec<u8>,
    answer: &mut Answer,
) -> CudaResult {
    let linker = objects.linkers.get_mut(&request.id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    let added = linker.add(driver, request, input)?;
    answer.set(request, InputReports { linker: linker.report(), input: added.report });
    added.result
}

/// Links the inputs, and answers even if that fails.
pub fn complete(driver: &Driver, objects: &mut Objects, request: &CompleteLinker, answer: &mut Answer) -> CudaResult {
    let linker = objects.linkers.get_mut(&request.id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    let (image, result) = match linker.complete(driver) {
        Ok(image) => (image, Ok(())),
        Err(error) => (Vec::new(), Err(error)),
    };
    answer.set(request, LinkedImage { report: linker.report(), image });
    result
}

/// Destroys a linker.
pub fn destroy(driver: &Driver, objects: &mut Objects, id: LinkerId) -> CudaResult {
    let linker = objects.linkers.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    objects.handles.remove(id);
    linker.destroy(driver)
}
