//! The calls on modules.

use std::ffi::CStr;

use super::image::Found;
use super::jit::Options;
use super::{give_variable, image};
use crate::prelude::*;

pub fn loading_mode(out: &mut CUmoduleLoadingMode) -> Outcome {
    *out = if super::eager::is_wanted() { CU_MODULE_EAGER_LOADING } else { CU_MODULE_LAZY_LOADING };
    Ok(())
}

fn load_image(out: &mut Id, image: Found<'_>, options: &Options) -> Outcome {
    let context = current()?;
    context.check()?;
    lock()?.load(Some(context), image, options).map(|id| *out = id)
}

pub fn load(out: &mut Id, address: u64) -> Outcome {
    load_with_options(out, address, 0, Items::NONE, Items::NONE)
}

pub fn load_with_options(out: &mut Id, address: u64, count: u32, names: Items<u32>, values: Items<u64>) -> Outcome {
    load_image(out, Found::at(address)?, &Options::read(count, names, values)?)
}

pub fn load_file(out: &mut Id, path: &CStr) -> Outcome {
    load_image(out, Found::alone(&image::in_file(path)?), &Options::default())
}

impl Client {
    /// The code and the context behind a module's handle.
    fn module(&mut self, handle: Id) -> Outcome<(Id, &'static Context)> {
        match self.code.views.get(&handle) {
            Some(view) => Ok(*view),
            None => Ok((handle, self.code.code(handle)?.context.ok_or(CUDA_ERROR_INVALID_HANDLE)?)),
        }
    }
}

pub fn unload(handle: Id) -> Outcome {
    let mut client = lock()?;
    if client.module(handle)?.0 == handle { client.unload(handle) } else { Err(CUDA_ERROR_NOT_PERMITTED) }
}

pub fn function(out: &mut Id, handle: Id, name: &CStr) -> Outcome {
    let mut client = lock()?;
    let (code, context) = client.module(handle)?;
    let kernel = client.kernel_named(code, name)?;
    client.resolve(kernel, Some(context)).map(|id| *out = id)
}

/// The worker is asked for each when it is first used.
pub fn all_functions(handle: Id) -> Outcome<Vec<Id>> {
    let mut client = lock()?;
    let (code, context) = client.module(handle)?;
    client.all_kernels(code)?.into_iter().map(|kernel| client.function_of(kernel, context)).collect()
}

pub fn function_count(out: &mut u32, handle: Id) -> Outcome {
    all_functions(handle).map(|all| *out = all.len() as u32)
}

pub fn functions(out: Items<Id>, capacity: u32, handle: Id) -> Outcome {
    out.write(all_functions(handle)?.into_iter().take(capacity as usize))
}

pub fn global(address: Option<&mut u64>, len_bytes: Option<&mut usize>, handle: Id, name: &CStr) -> Outcome {
    let mut client = lock()?;
    let (code, context) = client.module(handle)?;
    give_variable(client.variable(code, context, name, false)?, address, len_bytes)
}

fn reference(out: &mut Id, handle: Id, name: &CStr, kind: Kind) -> Outcome {
    let mut client = lock()?;
    let (code, context) = client.module(handle)?;
    client.load_on(code, context)?;
    client.find_reference(code, context, name, kind).map(|id| *out = id)
}

pub fn texture(out: &mut Id, handle: Id, name: &CStr) -> Outcome {
    reference(out, handle, name, Kind::TextureRef)
}

pub fn surface(out: &mut Id, handle: Id, name: &CStr) -> Outcome {
    reference(out, handle, name, Kind::SurfaceRef)
}
