//! Arrays and mipmapped arrays. An array is device memory in tightly packed rows.

use super::*;
use crate::objects::{Array, DeviceMemory, ElementFormat};
use crate::run::Texture;

fn check_descriptor(descriptor: &CUDA_ARRAY3D_DESCRIPTOR) -> Result {
    let &CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth, Flags, .. } = descriptor;
    let supported_flags = CUDA_ARRAY3D_LAYERED
        | CUDA_ARRAY3D_SURFACE_LDST
        | CUDA_ARRAY3D_CUBEMAP
        | CUDA_ARRAY3D_TEXTURE_GATHER
        | CUDA_ARRAY3D_VIDEO_ENCODE_DECODE;
    require(Flags & !supported_flags == 0, CUDA_ERROR_NOT_SUPPORTED)?;
    let [widths, heights, depths] = if Flags & CUDA_ARRAY3D_LAYERED != 0 {
        [1..=32768, 0..=32768, 1..=2048]
    } else if Depth == 0 {
        [1..=131072, 0..=65536, 0..=0]
    } else {
        [1..=16384, 1..=16384, 1..=16384]
    };
    valid(widths.contains(&Width) && heights.contains(&Height) && depths.contains(&Depth))
}

fn create_array(descriptor: CUDA_ARRAY3D_DESCRIPTOR) -> Result<ArrayId> {
    let context = current_context()?;
    check_descriptor(&descriptor)?;
    let CUDA_ARRAY3D_DESCRIPTOR { Width, Height, Depth, Format, NumChannels, .. } = descriptor;
    let is_planar = Format == CU_AD_FORMAT_NV12;
    let mut format = ElementFormat { channel: Format, channels: NumChannels };
    if is_planar {
        valid(NumChannels == 3 && Depth == 0 && Width % 2 == 0 && Height % 2 == 0)?;
        format = ElementFormat { channel: CU_AD_FORMAT_UNSIGNED_INT8, channels: 1 };
    }
    let mut layout = Texture::packed(0, [Width, Height, Depth], format)?;
    let memory = DeviceMemory::new(&context, layout.pitch_bytes * layout.size[1] * layout.size[2])?;
    layout.address = memory.allocation.address();
    let mut planes = Vec::new();
    if is_planar {
        // Each plane is an array of its own. The second has two channels, for every other row and column.
        let luma = CUDA_ARRAY3D_DESCRIPTOR { Format: format.channel, NumChannels: 1, ..descriptor };
        let chroma = CUDA_ARRAY3D_DESCRIPTOR { Width: Width / 2, Height: Height / 2, NumChannels: 2, ..luma };
        planes = vec![create_array(luma)?, create_array(chroma)?];
    }
    Ok(lock_state()?.arrays.add(Array { descriptor, layout, planes, memory }))
}

/// Creates an array in the current context.
pub fn cuArray3DCreate_v2(out: Out<CUarray>, descriptor: In<CUDA_ARRAY3D_DESCRIPTOR>) -> Result {
    current_context()?;
    out.check()?;
    out.write(create_array(descriptor.read()?)?)
}

/// Returns the description that an array was created with.
pub fn cuArray3DGetDescriptor_v2(out: Out<CUDA_ARRAY3D_DESCRIPTOR>, array: ArrayId) -> Result {
    out.write(lock_state()?.arrays.get(array)?.descriptor)
}

/// Destroys an array. Like NVIDIA's driver, it first waits for all work of the array's context.
pub fn cuArrayDestroy(array: ArrayId) -> Result {
    let context = lock_state()?.arrays.get(array)?.memory.context;
    let wait_result = super::context::synchronize(context);
    let mut state = lock_state()?;
    for plane in state.arrays.remove(array)?.planes {
        state.arrays.discard(plane);
    }
    wait_result
}

/// Returns one plane of a planar array.
pub fn cuArrayGetPlane(out: Out<CUarray>, array: ArrayId, index: c_uint) -> Result {
    let state = lock_state()?;
    let plane = state.arrays.get(array)?.planes.get(index as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    out.write(*plane)
}

/// Creates a mipmapped array, whose levels are ordinary arrays. No texture can be made of the whole.
pub fn cuMipmappedArrayCreate(
    out: Out<CUmipmappedArray>,
    descriptor: In<CUDA_ARRAY3D_DESCRIPTOR>,
    level_count: c_uint,
) -> Result {
    let base = descriptor.read()?;
    out.check()?;
    // The depth of a layered array or a cubemap counts layers, which every level has all of.
    let depth_shrinks = base.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) == 0;
    let longest_side = base.Width.max(base.Height).max(if depth_shrinks { base.Depth } else { 1 });
    let max_level_count = 1 + longest_side.max(1).ilog2();
    let mut levels = Vec::new();
    for level in 0..level_count.clamp(1, max_level_count) {
        let shrink = |len: usize| if len == 0 { 0 } else { (len >> level).max(1) };
        let Depth = if depth_shrinks { shrink(base.Depth) } else { base.Depth };
        let descriptor =
            CUDA_ARRAY3D_DESCRIPTOR { Width: shrink(base.Width), Height: shrink(base.Height), Depth, ..base };
        match create_array(descriptor) {
            Ok(array) => levels.push(array),
            Err(code) => {
                lock_state()?.arrays.remove_where(|array, _| levels.contains(&array));
                return Err(code);
            }
        }
    }
    out.write(lock_state()?.mipmaps.add(levels))
}

/// Returns one level of a mipmapped array.
pub fn cuMipmappedArrayGetLevel(out: Out<CUarray>, mipmap: MipmapId, level: c_uint) -> Result {
    let state = lock_state()?;
    let array = state.mipmaps.get(mipmap)?.get(level as usize).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    out.write(*array)
}

/// Destroys every level of a mipmapped array, and reports the first failure.
pub fn cuMipmappedArrayDestroy(mipmap: MipmapId) -> Result {
    let levels = lock_state()?.mipmaps.remove(mipmap)?;
    let mut result = Ok(());
    for level in levels {
        let destroyed = cuArrayDestroy(level);
        result = result.and(destroyed);
    }
    result
}
