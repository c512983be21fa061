//! The launches from before CUDA 4, whose shape and parameters are set on the function, one call at a time.

use outboard_abi::flat::Flat;
use outboard_abi::params::MAX_BYTES;
use outboard_protocol::calls::LaunchConfig;

use crate::api::launch;
use crate::client::root::lock;
use crate::errors::{Outcome, require};
use crate::objects::code::code_table::{KernelHandle, LegacyLaunch};
use crate::objects::code::resolving;
use crate::objects::streams::StreamHandle;
use crate::sys::kernel_params::KernelParams;

fn with_state<T>(handle: KernelHandle, access: impl FnOnce(&mut LegacyLaunch) -> T) -> Outcome<T> {
    let client = &mut lock()?;
    let id = resolving::function(client, handle, None)?;
    let unset = || Box::new(LegacyLaunch { block: [1; 3], shared_bytes: 0, params: Vec::new(), params_bytes: 0 });
    Ok(access(client.code.function(id)?.legacy_launch.get_or_insert_with(unset)))
}

/// Handles `cuFuncSetBlockShape`.
pub fn set_block(function: KernelHandle, x: i32, y: i32, z: i32) -> Outcome {
    require(x > 0 && y > 0 && z > 0)?;
    with_state(function, |state| state.block = [x, y, z].map(|len| len as u32))
}

/// Handles `cuFuncSetSharedSize`.
pub fn set_shared(function: KernelHandle, bytes: u32) -> Outcome {
    with_state(function, |state| state.shared_bytes = bytes)
}

/// Handles `cuParamSetSize`.
pub fn set_size(function: KernelHandle, bytes: u32) -> Outcome {
    require(bytes as usize <= MAX_BYTES)?;
    with_state(function, |state| state.params_bytes = bytes as usize)
}

/// Does the work of `cuParamSetv`.
pub fn set_bytes(function: KernelHandle, offset: i32, bytes: &[u8]) -> Outcome {
    let start = offset as usize;
    let end = start.saturating_add(bytes.len());
    require(end <= MAX_BYTES)?;
    with_state(function, |state| {
        state.params.resize(state.params.len().max(end), 0);
        state.params[start..end].copy_from_slice(bytes);
    })
}

/// Handles `cuParamSeti` and `cuParamSetf`.
pub fn set_number<T: Flat>(function: KernelHandle, offset: i32, value: T) -> Outcome {
    set_bytes(function, offset, value.as_bytes())
}

/// Handles `cuParamSetTexRef`. A kernel finds its texture references by itself, so only the function is checked.
pub fn set_texture(function: KernelHandle, _unit: i32, _texture: u64) -> Outcome {
    with_state(function, |_| ())
}

/// Handles `cuLaunch`.
pub fn launch_block(function: KernelHandle) -> Outcome {
    launch_grid(function, 1, 1)
}

/// Handles `cuLaunchGrid`.
pub fn launch_grid(function: KernelHandle, width: i32, height: i32) -> Outcome {
    launch_grid_async(function, width, height, StreamHandle::DEFAULT)
}

/// Handles `cuLaunchGridAsync`.
pub fn launch_grid_async(function: KernelHandle, width: i32, height: i32, stream: StreamHandle) -> Outcome {
    let LegacyLaunch { block, shared_bytes, mut params, params_bytes } = with_state(function, |state| state.clone())?;
    params.resize(params_bytes, 0);
    let config = LaunchConfig { grid: [width as u32, height as u32, 1], block, shared_bytes, attributes: Vec::new() };
    launch::kernel(function, config, stream, KernelParams::in_buffer(&params))
}
