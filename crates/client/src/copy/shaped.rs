//! The calls that copy rows and layers, and those for arrays.

use outboard_protocol::calls::{DriverMemory, MemoryRef, Side, Transfer};

use super::linear::{check_batch_stream, honour_order};
use super::run;
use crate::prelude::*;

pub fn transfer(copy: &CUDA_MEMCPY3D) -> Outcome<Transfer> {
    Transfer::from_driver(copy, |DriverMemory { memory_type, host, device, array }| match memory_type {
        CU_MEMORYTYPE_HOST => Ok(MemoryRef::Host(host)),
        CU_MEMORYTYPE_DEVICE => Ok(MemoryRef::Device(device)),
        CU_MEMORYTYPE_ARRAY => Ok(MemoryRef::Array(Id(array as u64).typed()?)),
        CU_MEMORYTYPE_UNIFIED => Ok(MemoryRef::Host(device)),
        _ => Err(CUDA_ERROR_INVALID_VALUE),
    })
}

/// Makes a 3D description of the fields that all three of the driver's descriptions have.
macro_rules! widened {
    ($copy:expr, $($more:ident),*) => {
        widened!(@ $copy, srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch
            dstXInBytes dstY dstMemoryType dstHost dstDevice dstArray dstPitch WidthInBytes Height $($more)*)
    };
    (@ $copy:expr, $($field:ident)*) => {
        transfer(&CUDA_MEMCPY3D { $($field: $copy.$field,)* ..CUDA_MEMCPY3D { Depth: 1, ..Default::default() } })
    };
}

pub fn plane(copy: &CUDA_MEMCPY2D) -> Outcome {
    run(widened!(copy,)?, None)
}

pub fn plane_async(copy: &CUDA_MEMCPY2D, stream: Id) -> Outcome {
    run(widened!(copy,)?, Some(stream))
}

pub fn volume(copy: &CUDA_MEMCPY3D) -> Outcome {
    run(transfer(copy)?, None)
}

pub fn volume_async(copy: &CUDA_MEMCPY3D, stream: Id) -> Outcome {
    run(transfer(copy)?, Some(stream))
}

/// Runs a copy in the default stream, ordered with the legacy streams of both contexts before and after.
pub fn between_contexts(contexts: [Id; 2], copy: impl FnOnce() -> Outcome) -> Outcome {
    let mut client = lock()?;
    let own = client.work_lane(Id::NONE)?;
    let mut others = Vec::new();
    for context in contexts {
        let context = client.context(context)?;
        if context.id != own.context.id && context.usable().is_ok() {
            others.push(client.legacy_lane(context)?);
        }
    }
    others.iter().try_for_each(|other| client.order_streams(*other, own))?;
    client.unlocked(copy)?;
    others.iter().try_for_each(|other| client.order_streams(own, *other))
}

pub fn peer(copy: &CUDA_MEMCPY3D_PEER) -> Outcome {
    let contexts = [copy.srcContext, copy.dstContext].map(|context| Id(context as u64));
    between_contexts(contexts, || run(widened!(copy, srcZ, srcHeight, dstZ, dstHeight, Depth)?, None))
}

pub fn peer_async(copy: &CUDA_MEMCPY3D_PEER, stream: Id) -> Outcome {
    run(widened!(copy, srcZ, srcHeight, dstZ, dstHeight, Depth)?, Some(stream))
}

/// An operand as words: a pointer, its row length and its layer height, or an array and an offset in it.
fn operand(operand: &CUmemcpy3DOperand) -> (bool, [u64; 4]) {
    if operand.type_ == CU_MEMCPY_OPERAND_TYPE_ARRAY {
        // SAFETY: the program vouches for the member that the type names.
        let array = unsafe { &operand.op.array };
        (true, [array.array as u64, array.offset.x as u64, array.offset.y as u64, array.offset.z as u64])
    } else {
        // SAFETY: as above.
        let pointer = unsafe { &operand.op.ptr };
        (false, [pointer.ptr, pointer.rowLength as u64, pointer.layerHeight as u64, 0])
    }
}

pub fn with_attributes(copy: &CUDA_MEMCPY3D_BATCH_OP, flags: u64, stream: Id) -> Outcome {
    require(flags == 0).and(check_batch_stream(stream))?;
    let (from, to) = (operand(&copy.src), operand(&copy.dst));
    // Lengths are in an array's elements if there is an array, and else in bytes.
    let array = [from, to].into_iter().find(|(is_array, _)| *is_array);
    let item_bytes = array.map_or(Ok(1), |(_, words)| lock()?.array(Id(words[0]))?.exact_item_bytes())?;
    let [width, height, depth] = [copy.extent.width, copy.extent.height, copy.extent.depth].map(|length| length as u64);
    let side = |(is_array, [base, first, second, third]): (bool, [u64; 4])| match is_array {
        true => Id(base).typed().map(|array| Side {
            origin: [first.saturating_mul(item_bytes), second, third],
            ..Side::linear(MemoryRef::Array(array))
        }),
        false => Ok(Side {
            pitch_bytes: if first == 0 { width } else { first }.saturating_mul(item_bytes),
            layer_rows: if second == 0 { height } else { second },
            ..Side::linear(MemoryRef::Host(base))
        }),
    };
    run(
        Transfer { from: side(from)?, to: side(to)?, extent: [width.saturating_mul(item_bytes), height, depth] },
        Some(stream),
    )?;
    honour_order(copy.srcAccessOrder, from.1[0], stream)
}

pub fn batch(count: usize, copies: Items<CUDA_MEMCPY3D_BATCH_OP>, flags: u64, stream: Id) -> Outcome {
    require(count > 0)?;
    (0..count).try_for_each(|index| with_attributes(&copies.get(index)?, flags, stream))
}

pub fn batch_v1(
    count: usize,
    copies: Items<CUDA_MEMCPY3D_BATCH_OP>,
    failed: Option<&mut usize>,
    flags: u64,
    stream: Id,
) -> Outcome {
    failed.into_iter().for_each(|failed| *failed = usize::MAX);
    batch(count, copies, flags, stream)
}

/// Copies within the first row of an array. Each end is a place and an offset in it.
fn line(to: (MemoryRef, usize), from: (MemoryRef, usize), len_bytes: usize, stream: Option<Id>) -> Outcome {
    let side = |(place, offset): (MemoryRef, usize)| Side {
        base: place,
        origin: [offset as u64, 0, 0],
        pitch_bytes: len_bytes as u64,
        layer_rows: 1,
    };
    run(Transfer { from: side(from), to: side(to), extent: [len_bytes as u64, 1, 1] }, stream)
}

pub fn host_to_array(to: Id, offset: usize, from: u64, len_bytes: usize) -> Outcome {
    line((MemoryRef::Array(to.typed()?), offset), (MemoryRef::Host(from), 0), len_bytes, None)
}

pub fn host_to_array_async(to: Id, offset: usize, from: u64, len_bytes: usize, stream: Id) -> Outcome {
    line((MemoryRef::Array(to.typed()?), offset), (MemoryRef::Host(from), 0), len_bytes, Some(stream))
}

pub fn array_to_host(to: u64, from: Id, offset: usize, len_bytes: usize) -> Outcome {
    line((MemoryRef::Host(to), 0), (MemoryRef::Array(from.typed()?), offset), len_bytes, None)
}

pub fn array_to_host_async(to: u64, from: Id, offset: usize, len_bytes: usize, stream: Id) -> Outcome {
    line((MemoryRef::Host(to), 0), (MemoryRef::Array(from.typed()?), offset), len_bytes, Some(stream))
}

pub fn device_to_array(to: Id, offset: usize, from: u64, len_bytes: usize) -> Outcome {
    line((MemoryRef::Array(to.typed()?), offset), (MemoryRef::Device(from), 0), len_bytes, None)
}

pub fn array_to_device(to: u64, from: Id, offset: usize, len_bytes: usize) -> Outcome {
    line((MemoryRef::Device(to), 0), (MemoryRef::Array(from.typed()?), offset), len_bytes, None)
}

pub fn array_to_array(to: Id, to_offset: usize, from: Id, from_offset: usize, len_bytes: usize) -> Outcome {
    line((MemoryRef::Array(to.typed()?), to_offset), (MemoryRef::Array(from.typed()?), from_offset), len_bytes, None)
}
