//! The handlers of all copies. Each describes its copy as a [`Transfer`], and vouches for the host memory in it.
//!
//! An address whose kind the call does not say counts as host memory, unless the client's tables know better.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{ArrayId, ContextId, DriverMemory, MemoryRef, Side, Transfer, TypedId};

use crate::api;
use crate::api::copy::dispatch;
use crate::api::outputs::set_optional;
use crate::errors::{Outcome, require};
use crate::ffi::arguments;
use crate::objects::streams::StreamHandle;
use crate::process::ids::Handle;
use crate::sys::pointer::Ptr;
use crate::sys::rows::RowCopy;

/// Makes a copy. With no stream, it blocks.
///
/// # Safety
/// The program must have asked for this copy.
unsafe fn run(transfer: Transfer, stream: Option<StreamHandle>) -> Outcome {
    // SAFETY: the program vouches for both sides of its copy.
    dispatch::run(&unsafe { RowCopy::of_program(transfer) }, stream)
}

fn one_row(to: MemoryRef, from: MemoryRef, len_bytes: usize) -> Transfer {
    Transfer { from: Side::linear(from), to: Side::linear(to), extent: [len_bytes as u64, 1, 1] }
}

/// Handles `cuMemcpyHtoD`, `cuMemcpyDtoH` and `cuMemcpyDtoD`.
pub unsafe fn linear(to: MemoryRef, from: MemoryRef, len_bytes: usize) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(one_row(to, from, len_bytes), None) }
}

/// Handles `cuMemcpyHtoDAsync`, `cuMemcpyDtoHAsync` and `cuMemcpyDtoDAsync`.
pub unsafe fn linear_async(to: MemoryRef, from: MemoryRef, len_bytes: usize, stream: StreamHandle) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(one_row(to, from, len_bytes), Some(stream)) }
}

/// Handles `cuMemcpy`.
pub unsafe fn unified(to: u64, from: u64, len_bytes: usize) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { linear(MemoryRef::Host(to), MemoryRef::Host(from), len_bytes) }
}

/// Handles `cuMemcpyAsync`.
pub unsafe fn unified_async(to: u64, from: u64, len_bytes: usize, stream: StreamHandle) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { linear_async(MemoryRef::Host(to), MemoryRef::Host(from), len_bytes, stream) }
}

/// Handles `cuMemcpyPeer`.
pub unsafe fn peer(
    to: MemoryRef,
    to_context: Option<ContextId>,
    from: MemoryRef,
    from_context: Option<ContextId>,
    len_bytes: usize,
) -> Outcome {
    // SAFETY: the program vouches for both sides of its copy.
    let copy = unsafe { RowCopy::of_program(one_row(to, from, len_bytes)) };
    dispatch::between_contexts(&copy, [to_context, from_context])
}

/// Handles `cuMemcpyPeerAsync`. The addresses tell the devices, so the contexts are not needed.
pub unsafe fn peer_async(
    to: MemoryRef,
    _: u64,
    from: MemoryRef,
    _: u64,
    len_bytes: usize,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { linear_async(to, from, len_bytes, stream) }
}

/// Handles `cuMemcpyWithAttributesAsync`.
pub unsafe fn with_attributes(
    to: u64,
    from: u64,
    len_bytes: usize,
    attributes: &CUmemcpyAttributes,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: the program vouches for both sides of its copy.
    let copy = unsafe { RowCopy::of_program(one_row(MemoryRef::Host(to), MemoryRef::Host(from), len_bytes)) };
    dispatch::with_source_order(&copy, attributes.srcAccessOrder, stream)
}

/// Handles `cuMemcpyBatchAsync_v2`.
pub unsafe fn batch(
    destinations: Ptr<u64>,
    sources: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    attributes: Ptr<CUmemcpyAttributes>,
    run_starts: Ptr<usize>,
    run_count: usize,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: the program vouches for each copy, that the first three lists have `count` items, and that the others
    // have `run_count`.
    unsafe {
        for (index, attributes) in arguments::read_runs(count, attributes, run_starts, run_count)?.enumerate() {
            let to = destinations.item(index).read()?;
            let from = sources.item(index).read()?;
            with_attributes(to, from, lens.item(index).read()?, &attributes, stream)?;
        }
    }
    Ok(())
}

/// Handles `cuMemcpyBatchAsync`. No failure is put down to one copy.
pub unsafe fn batch_v1(
    destinations: Ptr<u64>,
    sources: Ptr<u64>,
    lens: Ptr<usize>,
    count: usize,
    attributes: Ptr<CUmemcpyAttributes>,
    run_starts: Ptr<usize>,
    run_count: usize,
    failed_index: Option<&mut usize>,
    stream: StreamHandle,
) -> Outcome {
    set_optional(failed_index, usize::MAX);
    // SAFETY: both calls have the same contract.
    unsafe { batch(destinations, sources, lens, count, attributes, run_starts, run_count, stream) }
}

/// Describes a copy of rows and layers.
pub fn describe(copy: &CUDA_MEMCPY3D) -> Outcome<Transfer> {
    Transfer::from_driver(copy, |DriverMemory { memory_type, host, device, array }| match memory_type {
        CU_MEMORYTYPE_HOST => Ok(MemoryRef::Host(host)),
        CU_MEMORYTYPE_DEVICE => Ok(MemoryRef::Device(device)),
        CU_MEMORYTYPE_ARRAY => Ok(MemoryRef::Array(ArrayId::from_handle(array as u64)?)),
        CU_MEMORYTYPE_UNIFIED => Ok(MemoryRef::Host(device)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    })
}

/// Makes a `CUDA_MEMCPY3D` from the fields that all of the driver's descriptions have, and from some more.
macro_rules! as_3d {
    ($copy:expr, $($more:ident)*) => {
        as_3d!(@ $copy, srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch
            dstXInBytes dstY dstMemoryType dstHost dstDevice dstArray dstPitch WidthInBytes Height $($more)*)
    };
    (@ $copy:expr, $($field:ident)*) => {
        CUDA_MEMCPY3D { $($field: $copy.$field,)* ..CUDA_MEMCPY3D { Depth: 1, ..Default::default() } }
    };
}

fn describe_2d(copy: &CUDA_MEMCPY2D) -> Outcome<Transfer> {
    describe(&as_3d!(copy,))
}

fn describe_peer(copy: &CUDA_MEMCPY3D_PEER) -> Outcome<Transfer> {
    describe(&as_3d!(copy, srcZ srcHeight dstZ dstHeight Depth))
}

/// Handles `cuMemcpy2D`.
pub unsafe fn plane(copy: &CUDA_MEMCPY2D) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(describe_2d(copy)?, None) }
}

/// Handles `cuMemcpy2DAsync`.
pub unsafe fn plane_async(copy: &CUDA_MEMCPY2D, stream: StreamHandle) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(describe_2d(copy)?, Some(stream)) }
}

/// Handles `cuMemcpy3D`.
pub unsafe fn volume(copy: &CUDA_MEMCPY3D) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(describe(copy)?, None) }
}

/// Handles `cuMemcpy3DAsync`.
pub unsafe fn volume_async(copy: &CUDA_MEMCPY3D, stream: StreamHandle) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(describe(copy)?, Some(stream)) }
}

/// Handles `cuMemcpy3DPeer`.
pub unsafe fn peer_volume(copy: &CUDA_MEMCPY3D_PEER) -> Outcome {
    let from_context = Handle::from_pointer(copy.srcContext).optional_id()?;
    let to_context = Handle::from_pointer(copy.dstContext).optional_id()?;
    // SAFETY: the program vouches for both sides of its copy.
    let copy = unsafe { RowCopy::of_program(describe_peer(copy)?) };
    dispatch::between_contexts(&copy, [from_context, to_context])
}

/// Handles `cuMemcpy3DPeerAsync`.
pub unsafe fn peer_volume_async(copy: &CUDA_MEMCPY3D_PEER, stream: StreamHandle) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(describe_peer(copy)?, Some(stream)) }
}

/// Reads one side of a batched copy. Its lengths are still in elements.
///
/// # Safety
/// The member of the union that the operand's type names must be initialised.
unsafe fn read_operand(operand: &CUmemcpy3DOperand, extent: CUextent3D) -> Outcome<Side> {
    if operand.type_ == CU_MEMCPY_OPERAND_TYPE_ARRAY {
        // SAFETY: the caller vouches for this member.
        let array = unsafe { &operand.op.array };
        let base = MemoryRef::Array(Handle::from_pointer(array.array).id()?);
        let origin = [array.offset.x, array.offset.y, array.offset.z].map(|offset| offset as u64);
        return Ok(Side { origin, ..Side::linear(base) });
    }
    // SAFETY: the caller vouches for this member.
    let pointer = unsafe { &operand.op.ptr };
    let row_length = if pointer.rowLength == 0 { extent.width } else { pointer.rowLength };
    let layer_rows = if pointer.layerHeight == 0 { extent.height } else { pointer.layerHeight };
    Ok(Side {
        pitch_bytes: row_length as u64,
        layer_rows: layer_rows as u64,
        ..Side::linear(MemoryRef::Host(pointer.ptr))
    })
}

/// Handles `cuMemcpy3DWithAttributesAsync`.
pub unsafe fn volume_with_attributes(copy: &CUDA_MEMCPY3D_BATCH_OP, flags: u64, stream: StreamHandle) -> Outcome {
    require(flags == 0)?;
    // SAFETY: the program vouches for both operands.
    let mut sides = unsafe { [read_operand(&copy.src, copy.extent)?, read_operand(&copy.dst, copy.extent)?] };
    // Lengths are in an array's elements if there is an array, and else in bytes.
    let element_bytes = match sides.map(|side| side.base) {
        [MemoryRef::Array(array), _] | [_, MemoryRef::Array(array)] => api::array::element_bytes(array)?,
        _ => 1,
    };
    for side in &mut sides {
        match side.base {
            MemoryRef::Array(_) => side.origin[0] = side.origin[0].saturating_mul(element_bytes),
            MemoryRef::Host(_) | MemoryRef::Device(_) => {
                side.pitch_bytes = side.pitch_bytes.saturating_mul(element_bytes)
            }
        }
    }
    let [from, to] = sides;
    let extent =
        [(copy.extent.width as u64).saturating_mul(element_bytes), copy.extent.height as u64, copy.extent.depth as u64];
    // SAFETY: the program vouches for both sides of its copy.
    let rows = unsafe { RowCopy::of_program(Transfer { from, to, extent }) };
    dispatch::with_source_order(&rows, copy.srcAccessOrder, stream)
}

/// Handles `cuMemcpy3DBatchAsync_v2`.
pub unsafe fn volume_batch(
    count: usize,
    copies: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
    flags: u64,
    stream: StreamHandle,
) -> Outcome {
    require(count > 0)?;
    // SAFETY: the program vouches for `count` copies.
    (0..count).try_for_each(|index| unsafe { volume_with_attributes(&copies.item(index).read()?, flags, stream) })
}

/// Handles `cuMemcpy3DBatchAsync`. No failure is put down to one copy.
pub unsafe fn volume_batch_v1(
    count: usize,
    copies: Ptr<CUDA_MEMCPY3D_BATCH_OP>,
    failed_index: Option<&mut usize>,
    flags: u64,
    stream: StreamHandle,
) -> Outcome {
    set_optional(failed_index, usize::MAX);
    // SAFETY: both calls have the same contract.
    unsafe { volume_batch(count, copies, flags, stream) }
}

/// Describes a copy within the first row of an array. Each side is a place and an offset in that place.
fn array_row(to: (MemoryRef, usize), from: (MemoryRef, usize), len_bytes: usize) -> Transfer {
    let side = |(base, offset): (MemoryRef, usize)| Side {
        base,
        origin: [offset as u64, 0, 0],
        pitch_bytes: len_bytes as u64,
        layer_rows: 1,
    };
    Transfer { from: side(from), to: side(to), extent: [len_bytes as u64, 1, 1] }
}

/// Handles `cuMemcpyHtoA` and `cuMemcpyDtoA`.
pub unsafe fn to_array(to: ArrayId, offset: usize, from: MemoryRef, len_bytes: usize) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(array_row((MemoryRef::Array(to), offset), (from, 0), len_bytes), None) }
}

/// Handles `cuMemcpyHtoAAsync`.
pub unsafe fn to_array_async(
    to: ArrayId,
    offset: usize,
    from: MemoryRef,
    len_bytes: usize,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(array_row((MemoryRef::Array(to), offset), (from, 0), len_bytes), Some(stream)) }
}

/// Handles `cuMemcpyAtoH` and `cuMemcpyAtoD`.
pub unsafe fn from_array(to: MemoryRef, from: ArrayId, offset: usize, len_bytes: usize) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(array_row((to, 0), (MemoryRef::Array(from), offset), len_bytes), None) }
}

/// Handles `cuMemcpyAtoHAsync`.
pub unsafe fn from_array_async(
    to: MemoryRef,
    from: ArrayId,
    offset: usize,
    len_bytes: usize,
    stream: StreamHandle,
) -> Outcome {
    // SAFETY: this is the program's copy.
    unsafe { run(array_row((to, 0), (MemoryRef::Array(from), offset), len_bytes), Some(stream)) }
}

/// Handles `cuMemcpyAtoA`.
pub fn between_arrays(to: ArrayId, to_offset: usize, from: ArrayId, from_offset: usize, len_bytes: usize) -> Outcome {
    let transfer = array_row((MemoryRef::Array(to), to_offset), (MemoryRef::Array(from), from_offset), len_bytes);
    // SAFETY: this is the program's copy, and neither side is host memory.
    unsafe { run(transfer, None) }
}
