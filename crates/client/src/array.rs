//! Arrays and mipmaps. The driver allocates their memory itself, so it is counted by an estimate of its size.

use crate::client::State;
use crate::order::Scope;
use crate::prelude::*;
use crate::remote::Forward;

#[derive(Clone, Copy)]
pub struct Array {
    pub context: &'static Context,
    shape: flat::CUDA_ARRAY3D_DESCRIPTOR,
    charged_bytes: u64,
    /// For a level or a plane, the mipmap or array that it dies with.
    whole: Id,
}

impl Array {
    /// `None` for a format whose elements are not each their own bytes, such as a compressed or planar one.
    fn element_bytes(&self) -> Option<u64> {
        let channel_bytes = match self.shape.Format {
            CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => 4,
            CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 2,
            CU_AD_FORMAT_UNORM_INT16X1..=CU_AD_FORMAT_UNORM_INT16X4
            | CU_AD_FORMAT_SNORM_INT16X1..=CU_AD_FORMAT_SNORM_INT16X4 => 2,
            CU_AD_FORMAT_UNSIGNED_INT8 | CU_AD_FORMAT_SIGNED_INT8 | CU_AD_FORMAT_UNORM_INT_101010_2 => 1,
            CU_AD_FORMAT_UNORM_INT8X1..=CU_AD_FORMAT_UNORM_INT8X4
            | CU_AD_FORMAT_SNORM_INT8X1..=CU_AD_FORMAT_SNORM_INT8X4 => 1,
            _ => return None,
        };
        Some(channel_bytes * u64::from(self.shape.NumChannels))
    }

    /// An estimate, where there is nothing exact.
    pub fn item_bytes(&self) -> u64 {
        self.element_bytes().unwrap_or(self.shape.NumChannels.into())
    }

    /// For copies that count in elements.
    pub fn exact_item_bytes(&self) -> Outcome<u64> {
        self.element_bytes().map_or_else(|| refuse("a batched copy of an array in a compressed or video format"), Ok)
    }
}

impl State {
    pub fn array(&mut self, id: Id) -> Outcome<Array> {
        self.arrays.get(&id).copied().ok_or(CUDA_ERROR_INVALID_HANDLE)
    }
}

impl Client {
    fn forget_array(&mut self, id: Id) -> Outcome {
        let array = self.arrays.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
        self.release_array_memory(id)?;
        self.refund_fixed(array.context, array.charged_bytes)
    }

    pub fn forget_arrays_of(&mut self, context: &Context) -> Outcome {
        let owned =
            Vec::from_iter(self.arrays.iter().filter(|(_, array)| array.context.id == context.id).map(|(id, _)| *id));
        owned.into_iter().try_for_each(|id| self.forget_array(id))
    }
}

fn make<'a>(kind: Kind, shape: &CUDA_ARRAY3D_DESCRIPTOR, call: impl FnOnce(Id) -> Forward<'a>) -> Outcome<Id> {
    let (context, mut client) = (current()?, lock()?);
    client.forbid_in_capture()?;

    let mut array = Array { context, shape: shape.into(), charged_bytes: 0, whole: Id::NONE };
    let bytes = [shape.Width, shape.Height, shape.Depth]
        .iter()
        .fold(array.item_bytes(), |bytes, length| bytes.saturating_mul(*length.max(&1) as u64));
    // Each level of a mipmap is at most half of the one before.
    array.charged_bytes = bytes.saturating_mul(if kind == Kind::Mipmap { 2 } else { 1 });
    if shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
        // The program brings the memory.
        array.charged_bytes = 0;
    }
    let id = client.new_id(kind, context.session);
    // Paid for first, which makes room on a shared card.
    let paid = client.pay_for_fixed(context, array.charged_bytes);
    // Made in any case, so that a wrong shape gets the driver's error, however large it is.
    let made = call(id).wait(&mut client, context.target());
    if let Err(error) = paid {
        return made.and_then(|_| destruction(id).queue(&mut client, context.target())).and(Err(error));
    }
    client.arrays.insert(id, array);
    made.map(|_| id).inspect_err(|_| _ = client.forget_array(id))
}

fn destruction(id: Id) -> Forward<'static> {
    if id.is(Kind::Mipmap) { remote::cuMipmappedArrayDestroy(id) } else { remote::cuArrayDestroy(id) }
}

fn unmake(kind: Kind, id: Id) -> Outcome {
    let mut client = lock()?;
    let array = client
        .array(id)
        .ok()
        .filter(|array| id.is(kind) && array.whole == Id::NONE)
        .ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    // The driver would wait for the GPU here, and the worker must not.
    client.wait_if_visible(Scope::Context(array.context))?;
    destruction(id).queue(&mut client, array.context.target())?;
    client.arrays.retain(|_, part| part.whole != id);
    client.forget_array(id)
}

pub fn create(out: &mut Id, shape: &CUDA_ARRAY3D_DESCRIPTOR) -> Outcome {
    let flat = shape.into();
    make(Kind::Array, shape, |id| remote::cuArray3DCreate_v2(id, &flat)).map(|id| *out = id)
}

pub fn create_flat(out: &mut Id, flat: &CUDA_ARRAY_DESCRIPTOR) -> Outcome {
    let &CUDA_ARRAY_DESCRIPTOR { Width: width, Height: height, Format: format, NumChannels: channels } = flat;
    create(
        out,
        &CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: height,
            Depth: 0,
            Format: format,
            NumChannels: channels,
            Flags: 0,
        },
    )
}

pub fn create_mipmap(out: &mut Id, shape: &CUDA_ARRAY3D_DESCRIPTOR, levels: u32) -> Outcome {
    let flat = shape.into();
    make(Kind::Mipmap, shape, |id| remote::cuMipmappedArrayCreate(id, &flat, levels)).map(|id| *out = id)
}

pub fn destroy(id: Id) -> Outcome {
    unmake(Kind::Array, id)
}

pub fn destroy_mipmap(id: Id) -> Outcome {
    unmake(Kind::Mipmap, id)
}

/// `find` is the call that names a part of `whole`.
fn part(out: &mut Id, whole: Id, find: impl FnOnce(&mut Id) -> Forward<'_>) -> Outcome {
    let mut client = lock()?;
    let mut part = Array { charged_bytes: 0, whole, ..client.array(whole)? };
    find(out).wait(&mut client, part.context.target())?;
    remote::cuArray3DGetDescriptor_v2(&mut part.shape, *out).wait(&mut client, part.context.target())?;
    client.arrays.insert(*out, part);
    Ok(())
}

pub fn level(out: &mut Id, mipmap: Id, index: u32) -> Outcome {
    part(out, mipmap, |out| remote::cuMipmappedArrayGetLevel(out, mipmap, index))
}

pub fn plane(out: &mut Id, array: Id, index: u32) -> Outcome {
    part(out, array, |out| remote::cuArrayGetPlane(out, array, index))
}

/// Gives memory to sparse arrays, or to those that are mapped later, or takes it away.
pub fn map(list: Items<CUarrayMapInfo>, count: u32, stream: Id) -> Outcome {
    let (mut list, mut client) = (list.read_flat(count as usize)?, lock()?);
    let (lane, mut used) = (client.work_lane(stream)?, Vec::new());
    for item in &mut list {
        let array = Id(*item.resource.array());
        let device =
            process()?.device(item.deviceBitMask.trailing_zeros() as CUdevice).or(Err(CUDA_ERROR_INVALID_VALUE))?;
        let sessions = [client.array(array)?.context.session.number, device.session.number];
        require(item.deviceBitMask.is_power_of_two() && sessions == [lane.context.session.number; 2])?;
        item.deviceBitMask = 1 << device.index;
        if client.array(array)?.shape.Flags & CUDA_ARRAY3D_DEFERRED_MAPPING != 0 {
            // The driver ignores these for such an array, so the program may not have set them.
            item.subresourceType = CU_ARRAY_SPARSE_SUBRESOURCE_TYPE_SPARSE_LEVEL;
            item.subresource = Default::default();
        }
        if let Some(memory) = Id(*item.memHandle.memHandle()).some() {
            client.memory.mappings.get(memory)?;
            used.push((array, memory));
        }
    }
    // First, as the program may release the memory while the call is still parked.
    used.into_iter().for_each(|(array, memory)| client.memory.mappings.lend_to_array(array, memory));
    client.submit(lane.target(), &calls::MapArrays { list: list.into_iter().map(Raw).collect() }.into(), &[], false)
}

pub fn shape(out: &mut flat::CUDA_ARRAY3D_DESCRIPTOR, id: Id) -> Outcome {
    lock()?.array(id).map(|array| *out = array.shape)
}

pub fn flat_shape(out: &mut CUDA_ARRAY_DESCRIPTOR, id: Id) -> Outcome {
    let shape = lock()?.array(id)?.shape;
    *out = CUDA_ARRAY_DESCRIPTOR {
        Width: shape.Width,
        Height: shape.Height,
        Format: shape.Format,
        NumChannels: shape.NumChannels,
    };
    Ok(())
}
