//! Converts copies to and from the driver's own description of them.

use outboard_abi::cuda::*;

use crate::calls::shapes::{Place, Side, Transfer};

/// `array` gives the handle that stands for an array's id.
pub fn to_driver<E>(
    copy: &Transfer,
    array: impl Fn(crate::calls::Id) -> Result<CUarray, E>,
) -> Result<CUDA_MEMCPY3D, E> {
    let mut out = CUDA_MEMCPY3D::default();
    [out.WidthInBytes, out.Height, out.Depth] = copy.extent.map(|length| length as usize);
    [out.srcXInBytes, out.srcY, out.srcZ] = copy.from.origin.map(|at| at as usize);
    [out.dstXInBytes, out.dstY, out.dstZ] = copy.to.origin.map(|at| at as usize);
    (out.srcPitch, out.srcHeight) = (copy.from.pitch_bytes as usize, copy.from.layer_rows as usize);
    (out.dstPitch, out.dstHeight) = (copy.to.pitch_bytes as usize, copy.to.layer_rows as usize);
    match copy.from.place {
        Place::Device(address) => (out.srcMemoryType, out.srcDevice) = (CU_MEMORYTYPE_DEVICE, address),
        Place::Host(address) => (out.srcMemoryType, out.srcHost) = (CU_MEMORYTYPE_HOST, address as _),
        Place::Array(id) => (out.srcMemoryType, out.srcArray) = (CU_MEMORYTYPE_ARRAY, array(id)?),
    }
    match copy.to.place {
        Place::Device(address) => (out.dstMemoryType, out.dstDevice) = (CU_MEMORYTYPE_DEVICE, address),
        Place::Host(address) => (out.dstMemoryType, out.dstHost) = (CU_MEMORYTYPE_HOST, address as _),
        Place::Array(id) => (out.dstMemoryType, out.dstArray) = (CU_MEMORYTYPE_ARRAY, array(id)?),
    }
    Ok(out)
}

/// `place` interprets a side's memory type, host address, device address and array.
pub fn from_driver<E>(
    copy: &CUDA_MEMCPY3D,
    place: impl Fn(CUmemorytype, u64, u64, CUarray) -> Result<Place, E>,
) -> Result<Transfer, E> {
    let side = |place, origin: [usize; 3], pitch: usize, rows: usize| Side {
        place,
        origin: origin.map(|at| at as u64),
        pitch_bytes: pitch as u64,
        layer_rows: rows as u64,
    };
    let from = place(copy.srcMemoryType, copy.srcHost as u64, copy.srcDevice, copy.srcArray)?;
    let to = place(copy.dstMemoryType, copy.dstHost as u64, copy.dstDevice, copy.dstArray)?;
    Ok(Transfer {
        from: side(from, [copy.srcXInBytes, copy.srcY, copy.srcZ], copy.srcPitch, copy.srcHeight),
        to: side(to, [copy.dstXInBytes, copy.dstY, copy.dstZ], copy.dstPitch, copy.dstHeight),
        extent: [copy.WidthInBytes, copy.Height, copy.Depth].map(|length| length as u64),
    })
}
