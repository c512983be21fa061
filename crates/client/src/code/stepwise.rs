//! The launches from before CUDA 4, whose shape and parameters are set on the function, one call at a time.

use outboard_abi::params::MAX_BYTES;

use crate::prelude::*;

#[derive(Clone)]
pub struct Steps {
    block: [u32; 3],
    shared_bytes: u32,
    /// What has been set, which may be more or less than a launch takes.
    params: Vec<u8>,
    params_bytes: usize,
}

fn with_steps<T>(handle: Id, change: impl FnOnce(&mut Steps) -> T) -> Outcome<T> {
    let mut client = lock()?;
    let id = client.resolve(handle, None)?;
    let unset = || Box::new(Steps { block: [1; 3], shared_bytes: 0, params: Vec::new(), params_bytes: 0 });
    Ok(change(client.code.function(id)?.steps.get_or_insert_with(unset)))
}

pub fn set_block(function: Id, x: i32, y: i32, z: i32) -> Outcome {
    require(x > 0 && y > 0 && z > 0)?;
    with_steps(function, |steps| steps.block = [x, y, z].map(|len| len as u32))
}

pub fn set_shared(function: Id, bytes: u32) -> Outcome {
    with_steps(function, |steps| steps.shared_bytes = bytes)
}

pub fn set_size(function: Id, bytes: u32) -> Outcome {
    require(bytes as usize <= MAX_BYTES)?;
    with_steps(function, |steps| steps.params_bytes = bytes as usize)
}

fn set_param(function: Id, offset: i32, bytes: &[u8]) -> Outcome {
    let (start, end) = (offset as usize, (offset as usize).saturating_add(bytes.len()));
    require(end <= MAX_BYTES)?;
    with_steps(function, |steps| {
        steps.params.resize(steps.params.len().max(end), 0);
        steps.params[start..end].copy_from_slice(bytes);
    })
}

pub fn set_number<T: Flat>(function: Id, offset: i32, value: T) -> Outcome {
    set_param(function, offset, value.as_bytes())
}

pub fn set_bytes(function: Id, offset: i32, bytes: Items<u8>, len_bytes: u32) -> Outcome {
    require(!bytes.is_null() || len_bytes == 0)?;
    set_param(function, offset, bytes.bytes(len_bytes as usize))
}

/// A kernel finds its texture references by itself.
pub fn set_texture(function: Id, _unit: i32, _texture: Id) -> Outcome {
    with_steps(function, |_| ())
}

pub fn launch(function: Id) -> Outcome {
    launch_grid(function, 1, 1)
}

pub fn launch_grid(function: Id, width: i32, height: i32) -> Outcome {
    launch_in(function, width, height, Id::NONE)
}

pub fn launch_in(function: Id, width: i32, height: i32, stream: Id) -> Outcome {
    let Steps { block: [x, y, z], shared_bytes, mut params, params_bytes } =
        with_steps(function, |steps| steps.clone())?;
    params.resize(params_bytes, 0);
    let [buffer, size, end] =
        [CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, CU_LAUNCH_PARAM_END_AS_INT]
            .map(|tag| tag as usize);
    let mut extra = [buffer, params.as_ptr() as usize, size, (&raw const params_bytes) as usize, end];
    let (list, extra) = (std::ptr::null_mut(), extra.as_mut_ptr().cast());
    crate::launch::plain(function, width as u32, height as u32, 1, x, y, z, shared_bytes, stream, list, extra)
}
