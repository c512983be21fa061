//! The calls on arrays and mipmaps.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{self, AnyId, ArrayId, MipmapId, Raw};

use crate::api::wait;
use crate::client::root::lock;
use crate::errors::{Outcome, refuse, require};
use crate::memory::reclaim;
use crate::objects::arrays::{self, Array};
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::process::connected::device;
use crate::process::current;
use crate::process::ids::{self, Handle};
use crate::queue::forward::{self, PackedCall};
use crate::queue::send::{HasQueue, Validity};
use crate::queue::stream_ref::Scope;

/// Makes an array or a mipmap of `level_factor` times the size of its shape. `creation` and `destruction` are its
/// calls.
fn make(
    id: AnyId,
    shape: flat::CUDA_ARRAY3D_DESCRIPTOR,
    level_factor: u64,
    creation: PackedCall<'_>,
    destruction: PackedCall<'_>,
) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    client.captures.forbid_unsafe_call()?;
    let mut array = Array { context, shape, paid_bytes: 0, parent: None };
    array.paid_bytes = array.estimated_bytes().saturating_mul(level_factor);
    // Paying comes first, because it makes room on a shared card.
    let paid = reclaim::spend_on_fixed(client, context, array.paid_bytes);
    // The array is made in any case, so that a wrong shape gets the driver's error, however large it is.
    let made = creation.wait(client, context.target());
    if paid.is_err() {
        made?;
        destruction.queue(client, context.target())?;
        return paid;
    }
    client.arrays.insert(id, array);
    if made.is_err() {
        let _ = arrays::forget(client, id);
    }
    made
}

/// Handles `cuArray3DCreate`.
pub fn create(out: &mut Handle<ArrayId>, shape: &CUDA_ARRAY3D_DESCRIPTOR) -> Outcome {
    let id = ArrayId::new(current::context()?.session.number, ids::new_number());
    let shape = shape.into();
    make(id.into(), shape, 1, forward::cuArray3DCreate_v2(id, &shape), forward::cuArrayDestroy(id))?;
    *out = id.into();
    Ok(())
}

/// Handles `cuArrayCreate`.
pub fn create_2d(out: &mut Handle<ArrayId>, shape: &CUDA_ARRAY_DESCRIPTOR) -> Outcome {
    let shape = CUDA_ARRAY3D_DESCRIPTOR {
        Width: shape.Width,
        Height: shape.Height,
        Depth: 0,
        Format: shape.Format,
        NumChannels: shape.NumChannels,
        Flags: 0,
    };
    create(out, &shape)
}

/// Handles `cuMipmappedArrayCreate`.
pub fn create_mipmap(out: &mut Handle<MipmapId>, shape: &CUDA_ARRAY3D_DESCRIPTOR, levels: u32) -> Outcome {
    let id = MipmapId::new(current::context()?.session.number, ids::new_number());
    let shape = shape.into();
    // Each level is at most half of the one before, so all together are at most twice the first.
    make(
        id.into(),
        shape,
        2,
        forward::cuMipmappedArrayCreate(id, &shape, levels),
        forward::cuMipmappedArrayDestroy(id),
    )?;
    *out = id.into();
    Ok(())
}

fn unmake(id: AnyId, destruction: PackedCall<'_>) -> Outcome {
    let client = &mut lock()?;
    let Array { context, parent: None, .. } = client.arrays.get(id)? else { return Err(CUDA_ERROR_INVALID_HANDLE) };
    // The driver would wait for the GPU inside this call, and the worker must not.
    wait::wait_or_skip(client, Scope::Context(context))?;
    destruction.queue(client, context.target())?;
    client.arrays.forget_parts_of(id);
    arrays::forget(client, id)
}

/// Handles `cuArrayDestroy`.
pub fn destroy(id: ArrayId) -> Outcome {
    unmake(id.into(), forward::cuArrayDestroy(id))
}

/// Handles `cuMipmappedArrayDestroy`.
pub fn destroy_mipmap(id: MipmapId) -> Outcome {
    unmake(id.into(), forward::cuMipmappedArrayDestroy(id))
}

/// Looks up a level or a plane of `parent`, with the call that `lookup` packs.
fn find_part(
    out: &mut Handle<ArrayId>,
    parent: AnyId,
    lookup: impl FnOnce(&mut Handle<ArrayId>) -> PackedCall<'_>,
) -> Outcome {
    let client = &mut lock()?;
    let mut part = Array { paid_bytes: 0, parent: Some(parent), ..client.arrays.get(parent)? };
    lookup(out).wait(client, part.context.target())?;
    forward::cuArray3DGetDescriptor_v2(&mut part.shape, out.id()?).wait(client, part.context.target())?;
    client.arrays.insert(out.id()?, part);
    Ok(())
}

/// Handles `cuMipmappedArrayGetLevel`.
pub fn level(out: &mut Handle<ArrayId>, mipmap: MipmapId, index: u32) -> Outcome {
    find_part(out, mipmap.into(), |out| forward::cuMipmappedArrayGetLevel(out, mipmap, index))
}

/// Handles `cuArrayGetPlane`.
pub fn plane(out: &mut Handle<ArrayId>, array: ArrayId, index: u32) -> Outcome {
    find_part(out, array.into(), |out| forward::cuArrayGetPlane(out, array, index))
}

/// Does the work of `cuMemMapArrayAsync`: gives memory to sparse arrays or those with deferred mapping, or takes it
/// away.
pub fn map(mut list: Vec<flat::CUarrayMapInfo>, stream: StreamHandle) -> Outcome {
    let client = &mut lock()?;
    let stream = stream_life::resolve_for_work(client, stream)?;
    let mut given = Vec::new();
    for item in &mut list {
        let device = device(item.deviceBitMask.trailing_zeros() as CUdevice).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let id = AnyId::from_bits(*item.resource.array()).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        let array = client.arrays.get(id)?;
        require(item.deviceBitMask.is_power_of_two())?;
        require([array.context.session.number, device.session.number] == [stream.session().number; 2])?;
        item.deviceBitMask = 1 << device.index;
        if array.shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING != 0 {
            // The driver ignores these for such an array, so the program may not have set them.
            item.subresourceType = CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_SPARSE_LEVEL;
            item.subresource = Default::default();
        }
        if let Some(memory) = Handle::from_bits(*item.memHandle.memHandle()).optional_id()? {
            client.mappings.get(memory)?;
            given.push((id, memory));
        }
    }
    // The memory is kept before the call is sent, since the program may release it while the call is still parked.
    for (array, memory) in given {
        client.mappings.give_to_array(array, memory)?;
    }
    let request = calls::MapArrays { list: list.into_iter().map(Raw).collect() };
    client.submit(stream.target(), &request.into(), &[], Validity::Uncertain)
}

/// Handles `cuArray3DGetDescriptor`.
pub fn shape(out: &mut flat::CUDA_ARRAY3D_DESCRIPTOR, id: ArrayId) -> Outcome {
    *out = lock()?.arrays.get(id)?.shape;
    Ok(())
}

/// Handles `cuArrayGetDescriptor`.
pub fn shape_2d(out: &mut CUDA_ARRAY_DESCRIPTOR, id: ArrayId) -> Outcome {
    let shape = lock()?.arrays.get(id)?.shape;
    *out = CUDA_ARRAY_DESCRIPTOR {
        Width: shape.Width,
        Height: shape.Height,
        Format: shape.Format,
        NumChannels: shape.NumChannels,
    };
    Ok(())
}

/// Returns the size of an array's elements, for a copy that counts in elements.
pub fn element_bytes(id: ArrayId) -> Outcome<u64> {
    match lock()?.arrays.get(id)?.element_bytes() {
        Some(len_bytes) => Ok(len_bytes),
        None => refuse("a batched copy of an array in a compressed or planar format"),
    }
}
