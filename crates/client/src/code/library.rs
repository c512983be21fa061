//! The calls on libraries, which belong to the process and not to a context.

use std::ffi::CStr;

use super::image::Found;
use super::jit::Options;
use super::{give_variable, image};
use crate::prelude::*;

/// Library options are a promise that the image stays, and a table of host addresses for unified functions, which
/// are not offered. Neither changes what we do.
pub fn load(
    out: &mut Id,
    address: u64,
    names: Items<u32>,
    values: Items<u64>,
    count: u32,
    _: u64,
    _: u64,
    _: u32,
) -> Outcome {
    let (image, options) = (Found::at(address)?, Options::read(count, names, values)?);
    lock()?.load(None, image, &options).map(|id| *out = id)
}

pub fn load_file(
    out: &mut Id,
    path: &CStr,
    names: Items<u32>,
    values: Items<u64>,
    count: u32,
    _: u64,
    _: u64,
    _: u32,
) -> Outcome {
    let (image, options) = (image::in_file(path)?, Options::read(count, names, values)?);
    lock()?.load(None, Found::alone(&image), &options).map(|id| *out = id)
}

/// The client's lock, if `id` is a library.
fn lock_for(id: Id) -> Outcome<Client> {
    let mut client = lock()?;
    if client.code.code(id)?.context.is_none() { Ok(client) } else { Err(CUDA_ERROR_INVALID_HANDLE) }
}

pub fn unload(id: Id) -> Outcome {
    lock_for(id)?.unload(id)
}

pub fn kernel(out: &mut Id, id: Id, name: &CStr) -> Outcome {
    let mut client = lock_for(id)?;
    let kernel = client.kernel_named(id, name)?;
    client.check_exists(kernel).map(|()| *out = kernel)
}

pub fn kernel_count(out: &mut u32, id: Id) -> Outcome {
    lock_for(id)?.all_kernels(id).map(|all| *out = all.len() as u32)
}

pub fn kernels(out: Items<Id>, capacity: u32, id: Id) -> Outcome {
    out.write(lock_for(id)?.all_kernels(id)?.into_iter().take(capacity as usize))
}

impl Client {
    /// The module handle that stands for a library in a context.
    pub(super) fn view(&mut self, library: Id, context: &'static Context) -> Id {
        let known =
            self.code.views.iter().find(|(_, view)| view.0 == library && view.1.id == context.id).map(|(id, _)| *id);
        let id = known.unwrap_or_else(|| self.new_id(Kind::Code, context.session));
        self.code.views.insert(id, (library, context));
        id
    }
}

pub fn module(out: &mut Id, id: Id) -> Outcome {
    *out = lock_for(id)?.view(id, current()?);
    Ok(())
}

pub fn global(address: Option<&mut u64>, len_bytes: Option<&mut usize>, id: Id, name: &CStr) -> Outcome {
    give_variable(lock_for(id)?.variable(id, current()?, name, false)?, address, len_bytes)
}

pub fn managed(address: Option<&mut u64>, len_bytes: Option<&mut usize>, id: Id, name: &CStr) -> Outcome {
    let mut client = lock_for(id)?;
    let context = client.context_on(current().map_or(0, |context| context.ordinal))?;
    give_variable(client.variable(id, context, name, true)?, address, len_bytes)
}
