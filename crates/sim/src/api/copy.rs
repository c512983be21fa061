//! Copies and memsets.
//!
//! As with a real driver, a pageable source is read before the call returns, and a call with a pageable destination
//! waits until the bytes are there. All else happens when the stream gets to it.
//!
//! # Safety
//! Any address that the devices do not know is taken for pageable host memory, unless the caller says that it is device
//! memory. The `unsafe` functions here require that such memory is *valid for the copy*: it must be readable if it is
//! the source, and writable if it is the destination, until the call returns. If the copy goes into a graph, that must
//! hold whenever the graph runs.
#![allow(unsafe_code)]

use super::stream::cuStreamSynchronize;
use super::*;
use crate::raw::{Access, CallerMemory, Verbatim};
use crate::transfer::{Extent, Layout, Memcpy, Memset};
use crate::{engine, space};

/// The fields of a `CUDA_MEMCPY3D` for one end of the copy.
struct End {
    memory_type: CUmemorytype,
    host_address: u64,
    device_address: u64,
    array: ArrayId,
    /// The position of the first byte: its offset in its row, its row, and its layer.
    origin: [usize; 3],
    pitch_bytes: usize,
    rows_per_layer: usize,
}

fn extent_of(params: &CUDA_MEMCPY3D) -> Extent {
    Extent { width_bytes: params.WidthInBytes as u64, height: params.Height as u64, depth: params.Depth as u64 }
}

/// Returns how many bytes a box spans in memory. Fails if its address is null, or if its end would overflow.
fn checked_span(layout: &Layout, extent: Extent) -> Result<u64> {
    let span_bytes = layout.span_bytes(extent).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    valid(layout.address != 0 && layout.address.checked_add(span_bytes).is_some())?;
    Ok(span_bytes)
}

/// Checks one end of a copy, and finds its memory.
///
/// # Safety
/// If the memory is pageable, it must be valid for the copy.
unsafe fn locate(state: &State, end: End, extent: Extent, access: Access) -> Result<Layout> {
    let [x, y, z] = end.origin.map(|position| position as u64);
    let mut row_pitch_bytes = end.pitch_bytes as u64;
    let mut rows_per_layer = end.rows_per_layer as u64;
    let base = match end.memory_type {
        CU_MEMORYTYPE_HOST => end.host_address,
        CU_MEMORYTYPE_DEVICE | CU_MEMORYTYPE_UNIFIED => end.device_address,
        CU_MEMORYTYPE_ARRAY => {
            let array = state.arrays.get(end.array)?.layout;
            row_pitch_bytes = array.pitch_bytes;
            rows_per_layer = array.size[1];
            valid(x.saturating_add(extent.width_bytes) <= row_pitch_bytes)?;
            valid(y.saturating_add(extent.height) <= rows_per_layer)?;
            valid(z.saturating_add(extent.depth) <= array.size[2])?;
            array.address
        }
        _ => return Err(CUDA_ERROR_INVALID_VALUE),
    };
    valid(extent.is_one_row() || extent.width_bytes <= row_pitch_bytes)?;
    valid(extent.depth == 1 || extent.height <= rows_per_layer)?;
    let layer_pitch_bytes = row_pitch_bytes.saturating_mul(rows_per_layer);
    let offsets = [z.saturating_mul(layer_pitch_bytes), y.saturating_mul(row_pitch_bytes), x];
    let address = offsets.into_iter().fold(base, u64::saturating_add);
    let mut layout = Layout { address, row_pitch_bytes, layer_pitch_bytes, pageable: None };
    let span_bytes = checked_span(&layout, extent)?;
    let is_known = space::read().find(address).is_some() || state.reservation_of(address, 1).is_some();
    if is_known || end.memory_type == CU_MEMORYTYPE_DEVICE {
        valid(space::read().covers(address, span_bytes, access))?;
    } else {
        // SAFETY: the address is not null. The caller vouches for the copy's rows, and only those are touched.
        layout.pageable = Some(unsafe { CallerMemory::new(address, span_bytes, access) });
    }
    Ok(layout)
}

/// Checks a copy, which must not be empty.
///
/// # Safety
/// Pageable memory must be valid for the copy.
pub unsafe fn checked_memcpy(state: &State, params: CUDA_MEMCPY3D) -> Result<Memcpy> {
    let extent = extent_of(&params);
    valid(!extent.is_empty() && params.srcLOD == 0 && params.dstLOD == 0)?;
    let source = End {
        memory_type: params.srcMemoryType,
        host_address: params.srcHost as u64,
        device_address: params.srcDevice,
        array: params.srcArray.into(),
        origin: [params.srcXInBytes, params.srcY, params.srcZ],
        pitch_bytes: params.srcPitch,
        rows_per_layer: params.srcHeight,
    };
    let destination = End {
        memory_type: params.dstMemoryType,
        host_address: params.dstHost as u64,
        device_address: params.dstDevice,
        array: params.dstArray.into(),
        origin: [params.dstXInBytes, params.dstY, params.dstZ],
        pitch_bytes: params.dstPitch,
        rows_per_layer: params.dstHeight,
    };
    // SAFETY: the caller vouches for the source.
    let from = unsafe { locate(state, source, extent, Access::Read) }?;
    // SAFETY: the caller vouches for the destination.
    let to = unsafe { locate(state, destination, extent, Access::Write) }?;
    Ok(Memcpy { from, to, extent, staged: None, params: Verbatim(params) })
}

/// Checks a copy, and gives it to a stream.
///
/// # Safety
/// Pageable memory must be valid for the copy.
unsafe fn submit_memcpy(params: CUDA_MEMCPY3D, stream: StreamId) -> Result {
    let mut state = lock_state()?;
    let (_, context) = state.resolve_stream(stream)?;
    if extent_of(&params).is_empty() {
        return Ok(());
    }
    // SAFETY: the caller vouches for the memory. Outside a capture, the code below is done with it before returning.
    let mut memcpy = unsafe { checked_memcpy(&state, params) }?;
    if state.is_capturing(stream)? {
        return state.submit(stream, Work::Memcpy(Arc::new(memcpy)));
    }
    if memcpy.to.pageable.is_some() {
        let task = state.enqueue(stream, Work::Memcpy(Arc::new(memcpy)))?;
        return engine::wait_even_if_failed(state, &context, task);
    }
    if memcpy.from.pageable.is_some() {
        // The source may be large, so other threads get the lock meanwhile.
        drop(state);
        memcpy.stage()?;
        state = lock_state()?;
    }
    state.enqueue(stream, Work::Memcpy(Arc::new(memcpy)))?;
    Ok(())
}

/// Describes a copy of one row between device addresses. Callers replace an end that is of another kind.
fn one_row(to: CUdeviceptr, from: CUdeviceptr, len_bytes: usize) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcMemoryType: CU_MEMORYTYPE_DEVICE,
        srcDevice: from,
        dstMemoryType: CU_MEMORYTYPE_DEVICE,
        dstDevice: to,
        WidthInBytes: len_bytes,
        Height: 1,
        Depth: 1,
        ..Default::default()
    }
}

/// Copies a box between any two kinds of memory.
///
/// # Safety
/// Pageable memory must be valid for the copy.
pub unsafe fn cuMemcpy3DAsync_v2(params: In<CUDA_MEMCPY3D>, stream: StreamId) -> Result {
    check_callable()?;
    // SAFETY: the caller vouches for the memory.
    unsafe { submit_memcpy(params.read()?, stream) }
}

/// Copies between two addresses, each of which may be the host's or a device's.
///
/// # Safety
/// Pageable memory must be valid for the copy.
pub unsafe fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len_bytes: usize, stream: StreamId) -> Result {
    let mut params = one_row(to, from, len_bytes);
    params.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    params.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
    // SAFETY: the caller vouches for the memory.
    unsafe { submit_memcpy(params, stream) }
}

/// Copies from the host to a device.
///
/// # Safety
/// A pageable source must be valid for the copy.
pub unsafe fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len_bytes: usize, stream: StreamId) -> Result {
    let params = CUDA_MEMCPY3D { srcMemoryType: CU_MEMORYTYPE_HOST, srcHost: from, ..one_row(to, 0, len_bytes) };
    // SAFETY: the caller vouches for the source, and the destination is device memory.
    unsafe { submit_memcpy(params, stream) }
}

/// Copies from a device to the host.
///
/// # Safety
/// A pageable destination must be valid for the copy.
pub unsafe fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len_bytes: usize, stream: StreamId) -> Result {
    let params = CUDA_MEMCPY3D { dstMemoryType: CU_MEMORYTYPE_HOST, dstHost: to, ..one_row(0, from, len_bytes) };
    // SAFETY: the caller vouches for the destination, and the source is device memory.
    unsafe { submit_memcpy(params, stream) }
}

/// Copies between device addresses.
pub fn cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len_bytes: usize, stream: StreamId) -> Result {
    // SAFETY: both ends are device memory, so neither is taken for pageable.
    unsafe { submit_memcpy(one_row(to, from, len_bytes), stream) }
}

/// Copies from the host to a device in the legacy stream, and waits.
///
/// # Safety
/// A pageable source must be valid for the copy.
pub unsafe fn cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, len_bytes: usize) -> Result {
    // SAFETY: the caller vouches for the source.
    unsafe { cuMemcpyHtoDAsync_v2(to, from, len_bytes, StreamId::NULL) }?;
    cuStreamSynchronize(StreamId::NULL)
}

/// Copies from a device to the host in the legacy stream, and waits.
///
/// # Safety
/// A pageable destination must be valid for the copy.
pub unsafe fn cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, len_bytes: usize) -> Result {
    // SAFETY: the caller vouches for the destination.
    unsafe { cuMemcpyDtoHAsync_v2(to, from, len_bytes, StreamId::NULL) }?;
    cuStreamSynchronize(StreamId::NULL)
}

/// Checks a memset, which must not be empty.
pub fn checked_memset(params: CUDA_MEMSET_NODE_PARAMS) -> Result<Work> {
    let memset = Memset(params);
    let layout = memset.layout();
    let extent = memset.extent();
    let element_bytes = u64::from(params.elementSize);
    valid(matches!(element_bytes, 1 | 2 | 4) && layout.address.is_multiple_of(element_bytes) && !extent.is_empty())?;
    if !extent.is_one_row() {
        valid(layout.row_pitch_bytes >= extent.width_bytes && layout.row_pitch_bytes.is_multiple_of(element_bytes))?;
    }
    let span_bytes = checked_span(&layout, extent)?;
    valid(space::read().covers(layout.address, span_bytes, Access::Write))?;
    Ok(Work::Memset(memset))
}

/// Sets `height` rows of `width` elements to a value.
fn memset_rows<T: Into<u32>>(
    dst: CUdeviceptr,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
    stream: StreamId,
) -> Result {
    let mut state = lock_state()?;
    state.resolve_stream(stream)?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    let elementSize = size_of::<T>() as c_uint;
    let params = CUDA_MEMSET_NODE_PARAMS { dst, pitch, value: value.into(), elementSize, width, height };
    state.submit(stream, checked_memset(params)?)
}

/// Sets `count` bytes to a value.
pub fn cuMemsetD8Async(to: CUdeviceptr, value: u8, count: usize, stream: StreamId) -> Result {
    memset_rows(to, 0, value, count, 1, stream)
}

/// Sets `count` elements of 16 bits to a value.
pub fn cuMemsetD16Async(to: CUdeviceptr, value: u16, count: usize, stream: StreamId) -> Result {
    memset_rows(to, 0, value, count, 1, stream)
}

/// Sets `count` elements of 32 bits to a value.
pub fn cuMemsetD32Async(to: CUdeviceptr, value: u32, count: usize, stream: StreamId) -> Result {
    memset_rows(to, 0, value, count, 1, stream)
}

/// Sets rows of bytes to a value.
pub fn cuMemsetD2D8Async(
    to: CUdeviceptr,
    pitch: usize,
    value: u8,
    width: usize,
    height: usize,
    stream: StreamId,
) -> Result {
    memset_rows(to, pitch, value, width, height, stream)
}

/// Sets rows of elements of 16 bits to a value.
pub fn cuMemsetD2D16Async(
    to: CUdeviceptr,
    pitch: usize,
    value: u16,
    width: usize,
    height: usize,
    stream: StreamId,
) -> Result {
    memset_rows(to, pitch, value, width, height, stream)
}

/// Sets rows of elements of 32 bits to a value.
pub fn cuMemsetD2D32Async(
    to: CUdeviceptr,
    pitch: usize,
    value: u32,
    width: usize,
    height: usize,
    stream: StreamId,
) -> Result {
    memset_rows(to, pitch, value, width, height, stream)
}
