//! Texture and surface objects. Kernels consume them, so they are the driver's own values, and making one waits.

use outboard_protocol::calls::{Declaration, DeviceObject};

use crate::flatten;
use crate::order::Scope;
use crate::prelude::*;
use crate::remote::Forward;

/// What each was made of, by whether it is a surface, its context and its value.
pub type Textures = Map<(bool, Id, u64), flat::CUDA_RESOURCE_DESC>;

/// `request` makes the object from `resource`.
fn make(
    out: &mut u64,
    is_surface: bool,
    resource: flat::CUDA_RESOURCE_DESC,
    request: impl Declaration<Answer = DeviceObject> + Into<Request>,
) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    match resource.resType {
        CU_RESOURCE_TYPE_LINEAR => client.reach_address(context.session, resource.res.linear().devPtr)?,
        CU_RESOURCE_TYPE_PITCH2D => client.reach_address(context.session, resource.res.pitch2D().devPtr)?,
        _ => {}
    }
    *out = client.ask(context.target(), request)?.handle;
    client.textures.insert((is_surface, context.id, *out), resource);
    Ok(())
}

fn unmake(is_surface: bool, object: u64, call: Forward<'static>) -> Outcome {
    let (context, mut client) = (current()?, lock()?);
    if client.textures.remove(&(is_surface, context.id, object)).is_none() {
        return call.wait(&mut client, context.target());
    }
    // Launches that use it may still be parked in the worker.
    let launches = client.fence_scope(Scope::Context(context))?;
    client.clean_up_after(launches, move |client| call.queue(client, context.target()))
}

fn made_of(is_surface: bool, out: &mut flat::CUDA_RESOURCE_DESC, object: u64) -> Outcome {
    *out = *lock()?.textures.get(&(is_surface, current()?.id, object)).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    Ok(())
}

pub fn create(
    out: &mut u64,
    resource: flat::CUDA_RESOURCE_DESC,
    texture: &CUDA_TEXTURE_DESC,
    view: Option<&CUDA_RESOURCE_VIEW_DESC>,
) -> Outcome {
    let sampling = Box::new(Raw(flatten::sampling(texture)));
    let view = view.map(|view| Box::new(Raw(flatten::view(view))));
    make(out, false, resource, calls::CreateTexture { resource: Box::new(Raw(resource)), sampling, view })
}

pub fn create_surface(out: &mut u64, resource: flat::CUDA_RESOURCE_DESC) -> Outcome {
    make(out, true, resource, calls::CreateSurface { resource: Box::new(Raw(resource)) })
}

pub fn destroy(object: u64) -> Outcome {
    unmake(false, object, remote::cuTexObjectDestroy(object))
}

pub fn destroy_surface(object: u64) -> Outcome {
    unmake(true, object, remote::cuSurfObjectDestroy(object))
}

pub fn resource(out: &mut flat::CUDA_RESOURCE_DESC, object: u64) -> Outcome {
    made_of(false, out, object)
}

pub fn surface_resource(out: &mut flat::CUDA_RESOURCE_DESC, object: u64) -> Outcome {
    made_of(true, out, object)
}
