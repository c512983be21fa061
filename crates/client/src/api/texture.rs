//! The calls on texture and surface objects. Kernels use them, so they are the driver's own values, and making one
//! waits.

use outboard_abi::cuda::*;
use outboard_abi::flat;
use outboard_protocol::calls::{self, Declaration, DeviceObject, Raw, Request};

use crate::client::root::lock;
use crate::errors::Outcome;
use crate::hostmem::exposure;
use crate::memory::deferred::{self, Cleanup};
use crate::objects::textures::TextureKind;
use crate::process::current;
use crate::queue::forward::{self, PackedCall};
use crate::queue::send::HasQueue;
use crate::queue::stream_ref::Scope;

/// Makes an object from `resource` with `request`, and returns its value.
fn make(
    kind: TextureKind,
    resource: flat::CUDA_RESOURCE_DESC,
    request: impl Declaration<Answer = DeviceObject> + Into<Request>,
) -> Outcome<u64> {
    let context = current::context()?;
    let client = &mut lock()?;
    match resource.resType {
        CU_RESOURCE_TYPE_LINEAR => exposure::expose(client, context.session, resource.res.linear().devPtr)?,
        CU_RESOURCE_TYPE_PITCH2D => exposure::expose(client, context.session, resource.res.pitch2D().devPtr)?,
        _ => {}
    }
    let object = client.ask(context.target(), request)?.handle;
    client.textures.objects.insert((kind, context.id, object), resource);
    Ok(object)
}

/// Handles `cuTexObjectCreate`.
pub fn create(
    out: &mut u64,
    resource: flat::CUDA_RESOURCE_DESC,
    sampling: &CUDA_TEXTURE_DESC,
    view: Option<&CUDA_RESOURCE_VIEW_DESC>,
) -> Outcome {
    // Programs need not set the reserved words, so those are not sent.
    let sampling = Box::new(Raw(CUDA_TEXTURE_DESC { reserved: Default::default(), ..*sampling }));
    let view = view.map(|view| CUDA_RESOURCE_VIEW_DESC { reserved: Default::default(), ..*view });
    let view = view.map(|view| Box::new(Raw((&view).into())));
    let request = calls::CreateTexture { resource: Box::new(Raw(resource)), sampling, view };
    *out = make(TextureKind::Texture, resource, request)?;
    Ok(())
}

/// Handles `cuSurfObjectCreate`.
pub fn create_surface(out: &mut u64, resource: flat::CUDA_RESOURCE_DESC) -> Outcome {
    *out = make(TextureKind::Surface, resource, calls::CreateSurface { resource: Box::new(Raw(resource)) })?;
    Ok(())
}

fn unmake(kind: TextureKind, object: u64, destruction: PackedCall<'static>) -> Outcome {
    let context = current::context()?;
    let client = &mut lock()?;
    if client.textures.objects.remove(&(kind, context.id, object)).is_none() {
        return destruction.wait(client, context.target());
    }
    // Launches that use the object may still be parked in the worker.
    let streams = client.queue.find_busy(Scope::Context(context));
    let fences = client.queue.fence_all(&streams)?;
    deferred::run_after(client, fences, Cleanup::Destroy(destruction, context.target()))
}

/// Handles `cuTexObjectDestroy`.
pub fn destroy(object: u64) -> Outcome {
    unmake(TextureKind::Texture, object, forward::cuTexObjectDestroy(object))
}

/// Handles `cuSurfObjectDestroy`.
pub fn destroy_surface(object: u64) -> Outcome {
    unmake(TextureKind::Surface, object, forward::cuSurfObjectDestroy(object))
}

fn resource_of(kind: TextureKind, object: u64) -> Outcome<flat::CUDA_RESOURCE_DESC> {
    lock()?.textures.objects.get(&(kind, current::context()?.id, object)).copied().ok_or(CUDA_ERROR_INVALID_VALUE)
}

/// Handles `cuTexObjectGetResourceDesc`.
pub fn resource(out: &mut flat::CUDA_RESOURCE_DESC, object: u64) -> Outcome {
    *out = resource_of(TextureKind::Texture, object)?;
    Ok(())
}

/// Handles `cuSurfObjectGetResourceDesc`.
pub fn surface_resource(out: &mut flat::CUDA_RESOURCE_DESC, object: u64) -> Outcome {
    *out = resource_of(TextureKind::Surface, object)?;
    Ok(())
}
