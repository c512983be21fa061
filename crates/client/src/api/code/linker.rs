//! The calls on the driver's linker.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{self, LinkerId};

use crate::api::outputs::set_optional;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::objects::code::code_table::Linker;
use crate::objects::code::image;
use crate::process::{current, ids};
use crate::queue::send::HasQueue;
use crate::sys::compiler_options::CompilerOptions;
use crate::transport::inbox;

/// Does the work of `cuLinkCreate`.
pub fn create(options: CompilerOptions) -> Outcome<LinkerId> {
    let context = current::context()?;
    let client = &mut lock()?;
    let id = LinkerId::new(context.session.number, ids::new_number());
    client.ask(context.target(), calls::CreateLinker { id, options: options.wanted.clone() })?;
    client.code.linkers.insert(id, Linker { context, options, output: Vec::new() });
    Ok(id)
}

/// Does the work of `cuLinkAddData`. The logs are written even if the driver refuses the input.
pub fn add(
    id: LinkerId,
    kind: CUjitInputType,
    input: &[u8],
    name: Option<&CStr>,
    options: &CompilerOptions,
) -> Outcome {
    let client = &mut lock()?;
    let target = client.code.linker(id)?.context.target();
    let request = calls::AddToLinker { id, kind, name: name.map(Into::into), options: options.wanted.clone() };
    let reply = client.exchange(target, &request.into(), input)?;
    if let Ok(reports) = inbox::decode_answer::<calls::AddToLinker>(&reply.answer) {
        client.code.linker(id)?.options.write_report(reports.linker)?;
        options.write_report(reports.input)?;
    }
    reply.result
}

/// Does the work of `cuLinkAddFile`.
pub fn add_file(id: LinkerId, kind: CUjitInputType, path: &CStr, options: &CompilerOptions) -> Outcome {
    let mut input = image::read_file(path)?;
    if kind == CU_JIT_INPUT_PTX {
        input.push(0);
    }
    add(id, kind, &input, Some(path), options)
}

/// Handles `cuLinkComplete`. The logs are written even if linking fails.
pub fn complete(id: LinkerId, address: &mut u64, len_bytes: Option<&mut usize>) -> Outcome {
    let client = &mut lock()?;
    let target = client.code.linker(id)?.context.target();
    let reply = client.exchange(target, &calls::CompleteLinker { id }.into(), &[])?;
    let Ok(linked) = inbox::decode_answer::<calls::CompleteLinker>(&reply.answer) else {
        return reply.result.and(Err(CUDA_ERROR_UNKNOWN));
    };
    let linker = client.code.linker(id)?;
    linker.options.write_report(linked.report)?;
    reply.result?;
    linker.output = linked.image;
    *address = linker.output.as_ptr() as u64;
    set_optional(len_bytes, linker.output.len());
    Ok(())
}

/// Handles `cuLinkDestroy`.
pub fn destroy(id: LinkerId) -> Outcome {
    let client = &mut lock()?;
    let linker = client.code.linkers.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    client.queue.send(linker.context.session.target(), calls::DestroyLinker { id })?;
    Ok(())
}
