//! Copies and fills.
//!
//! As with a real driver, a pageable source is read before the call returns, and a call with a pageable destination
//! waits until the bytes are there. All else happens when the stream gets to it.

use super::memory::is_reserved;
use super::*;
use crate::work::{Copy, Fill, Given, Side};
use crate::{engine, space};

/// One end of a `CUDA_MEMCPY3D`.
struct End {
    kind: CUmemorytype,
    host: u64,
    device: u64,
    array: CUarray,
    origin: [usize; 3],
    pitch: usize,
    height: usize,
}

fn side(state: &State, end: End, extent: [u64; 3], writing: bool) -> Result<Side> {
    let [x, y, z] = end.origin.map(|at| at as u64);
    let fits = |at: u64, len: u64, room: u64| at.checked_add(len).is_some_and(|end| end <= room);
    let (base, pitch_bytes, height) = match end.kind {
        CU_MEMORYTYPE_HOST => (end.host, end.pitch as u64, end.height as u64),
        CU_MEMORYTYPE_DEVICE | CU_MEMORYTYPE_UNIFIED => (end.device, end.pitch as u64, end.height as u64),
        CU_MEMORYTYPE_ARRAY => {
            let array = state.arrays.get(end.array.addr())?.layout;
            valid(fits(x, extent[0], array.pitch_bytes) && fits(y, extent[1], array.size[1]))?;
            valid(fits(z, extent[2], array.size[2]))?;
            (array.address, array.pitch_bytes, array.size[1])
        }
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    valid(extent[1..] == [1, 1] || extent[0] <= pitch_bytes)?;
    valid(extent[2] == 1 || extent[1] <= height)?;
    let slice_bytes = pitch_bytes.saturating_mul(height);
    let offsets = [z.saturating_mul(slice_bytes), y.saturating_mul(pitch_bytes), x];
    let address = offsets.into_iter().fold(base, u64::saturating_add);
    let is_known = space::read().find(address).is_some() || is_reserved(state, address, 1);
    let side = Side { address, pitch_bytes, slice_bytes, pageable: !is_known && end.kind != CU_MEMORYTYPE_DEVICE };
    check(side, extent, writing).map(|()| side)
}

fn check(side: Side, extent: [u64; 3], writing: bool) -> Result {
    let span = side.span(extent).filter(|span| side.address.checked_add(*span).is_some());
    valid(side.address != 0 && span.is_some_and(|it| side.pageable || space::read().covers(side.address, it, writing)))
}

/// Checks a copy, which must not be empty.
pub fn copy(state: &State, it: CUDA_MEMCPY3D) -> Result<Copy> {
    let extent = [it.WidthInBytes, it.Height, it.Depth].map(|len| len as u64);
    valid(!extent.contains(&0) && it.srcLOD == 0 && it.dstLOD == 0)?;
    let from = End {
        kind: it.srcMemoryType,
        host: it.srcHost as u64,
        device: it.srcDevice,
        array: it.srcArray,
        origin: [it.srcXInBytes, it.srcY, it.srcZ],
        pitch: it.srcPitch,
        height: it.srcHeight,
    };
    let to = End {
        kind: it.dstMemoryType,
        host: it.dstHost as u64,
        device: it.dstDevice,
        array: it.dstArray,
        origin: [it.dstXInBytes, it.dstY, it.dstZ],
        pitch: it.dstPitch,
        height: it.dstHeight,
    };
    let (from, to) = (side(state, from, extent, false)?, side(state, to, extent, true)?);
    Ok(Copy { from, to, extent, staged: Vec::new(), given: Given(it) })
}

pub unsafe fn cuMemcpy3DAsync_v2(description: *const CUDA_MEMCPY3D, stream: CUstream) -> Result {
    let (mut state, description, stream) = (enter()?, get(description)?, stream.addr());
    let (_, context) = state.stream(stream)?;
    if [description.WidthInBytes, description.Height, description.Depth].contains(&0) {
        return Ok(());
    }
    let mut copy = copy(&state, description)?;
    if state.is_capturing(stream)? {
        return state.submit(stream, Work::Copy(Arc::new(copy)));
    }
    let waits = copy.to.pageable;
    if copy.from.pageable && !waits {
        drop(state);
        copy.stage()?;
        state = enter()?;
    }
    let task = state.append(stream, |state, context, after| state.spawn(context, Work::Copy(Arc::new(copy)), after))?;
    if waits { engine::wait_to_the_end(state, &context, task) } else { Ok(()) }
}

unsafe fn flat(to: (CUmemorytype, u64), from: (CUmemorytype, u64), len: usize, stream: CUstream) -> Result {
    let mut it = CUDA_MEMCPY3D { WidthInBytes: len, Height: 1, Depth: 1, ..Default::default() };
    (it.dstMemoryType, it.srcMemoryType) = (to.0, from.0);
    if to.0 == CU_MEMORYTYPE_HOST {
        it.dstHost = to.1 as *mut c_void
    } else {
        it.dstDevice = to.1
    }
    if from.0 == CU_MEMORYTYPE_HOST {
        it.srcHost = from.1 as *const c_void
    } else {
        it.srcDevice = from.1
    }
    cuMemcpy3DAsync_v2(&it, stream)
}

pub unsafe fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream) -> Result {
    flat((CU_MEMORYTYPE_UNIFIED, to), (CU_MEMORYTYPE_UNIFIED, from), len, stream)
}

pub unsafe fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream) -> Result {
    flat((CU_MEMORYTYPE_DEVICE, to), (CU_MEMORYTYPE_HOST, from as u64), len, stream)
}

pub unsafe fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream) -> Result {
    flat((CU_MEMORYTYPE_HOST, to as u64), (CU_MEMORYTYPE_DEVICE, from), len, stream)
}

pub unsafe fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream) -> Result {
    flat((CU_MEMORYTYPE_DEVICE, to), (CU_MEMORYTYPE_DEVICE, from), len, stream)
}

const LEGACY: CUstream = std::ptr::null_mut();

pub unsafe fn cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, len: usize) -> Result {
    cuMemcpyHtoDAsync_v2(to, from, len, LEGACY).and_then(|()| super::stream::cuStreamSynchronize(LEGACY))
}

pub unsafe fn cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, len: usize) -> Result {
    cuMemcpyDtoHAsync_v2(to, from, len, LEGACY).and_then(|()| super::stream::cuStreamSynchronize(LEGACY))
}

/// Checks a fill, which must not be empty.
pub fn fill(it: CUDA_MEMSET_NODE_PARAMS) -> Result<Work> {
    let (size, (side, extent)) = (u64::from(it.elementSize), Fill(it).layout());
    valid(matches!(size, 1 | 2 | 4) && it.dst.is_multiple_of(size) && !extent.contains(&0))?;
    valid(it.height == 1 || side.pitch_bytes >= extent[0] && side.pitch_bytes.is_multiple_of(size))?;
    check(side, extent, true).map(|()| Work::Fill(Fill(it)))
}

fn set<T: Into<u32>>(
    dst: CUdeviceptr,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
    stream: CUstream,
) -> Result {
    let mut state = enter()?;
    state.stream(stream.addr())?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    let elementSize = size_of::<T>() as c_uint;
    state.submit(
        stream.addr(),
        fill(CUDA_MEMSET_NODE_PARAMS { dst, pitch, value: value.into(), elementSize, width, height })?,
    )
}

macro_rules! fills {
    ($($flat:ident $pitched:ident $element:ty;)*) => {$(
        pub unsafe fn $flat(to: CUdeviceptr, value: $element, count: usize, stream: CUstream) -> Result {
            set(to, 0, value, count, 1, stream)
        }

        pub unsafe fn $pitched(
            to: CUdeviceptr,
            pitch: usize,
            value: $element,
            width: usize,
            height: usize,
            stream: CUstream,
        ) -> Result {
            set(to, pitch, value, width, height, stream)
        }
    )*};
}
fills! {
    cuMemsetD8Async cuMemsetD2D8Async u8;
    cuMemsetD16Async cuMemsetD2D16Async u16;
    cuMemsetD32Async cuMemsetD2D32Async u32;
}
