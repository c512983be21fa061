//! The driver's linker.

use std::ffi::CStr;

use outboard_protocol::calls::{Declaration, LinkedImage};

use super::image;
use super::jit::Options;
use crate::client::answer_to;
use crate::prelude::*;

pub struct Linker {
    context: &'static Context,
    options: Options,
    /// Lives until the linker is destroyed.
    output: Vec<u8>,
}

impl Client {
    fn linker(&mut self, id: Id) -> Outcome<&mut Linker> {
        self.code.linkers.get_mut(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    /// Makes a call on a linker. Gives the result, and the answer if there is one.
    fn link<R: Declaration + Into<Request>>(
        &mut self,
        id: Id,
        request: R,
        bulk: &[u8],
    ) -> Outcome<(Outcome, Option<R::Answer>)> {
        let target = self.linker(id)?.context.target();
        let reply = self.exchange(target, &request.into(), bulk)?;
        Ok((reply.result, answer_to::<R>(&reply.answer).ok()))
    }
}

pub fn create(count: u32, names: Items<u32>, values: Items<u64>, out: &mut Id) -> Outcome {
    let (options, context, mut client) = (Options::read(count, names, values)?, current()?, lock()?);
    let id = client.new_id(Kind::Linker, context.session);
    client
        .exchange(
            context.target(),
            &calls::CreateLinker { id: id.typed()?, options: options.wanted.clone() }.into(),
            &[],
        )?
        .result?;
    client.code.linkers.insert(id, Linker { context, options, output: Vec::new() });
    *out = id;
    Ok(())
}

fn add_bytes(id: Id, kind: CUjitInputType, input: &[u8], name: Option<&CStr>, options: &Options) -> Outcome {
    let mut client = lock()?;
    let request =
        calls::AddToLinker { id: id.typed()?, kind, name: name.map(Into::into), options: options.wanted.clone() };
    let (result, reports) = client.link(id, request, input)?;
    if let Some(reports) = reports {
        client.linker(id)?.options.report(reports.linker)?;
        options.report(reports.input)?;
    }
    result
}

pub fn add(
    id: Id,
    kind: u32,
    input: Items<u8>,
    len_bytes: usize,
    name: Option<&CStr>,
    count: u32,
    names: Items<u32>,
    values: Items<u64>,
) -> Outcome {
    require(!input.is_null())?;
    add_bytes(id, kind, input.bytes(len_bytes), name, &Options::read(count, names, values)?)
}

pub fn add_file(
    id: Id,
    kind: CUjitInputType,
    path: &CStr,
    count: u32,
    names: Items<u32>,
    values: Items<u64>,
) -> Outcome {
    let mut input = image::read_file(path)?;
    input.extend((kind == CU_JIT_INPUT_PTX).then_some(0));
    add_bytes(id, kind, &input, Some(path), &Options::read(count, names, values)?)
}

pub fn complete(id: Id, address: &mut u64, len_bytes: Option<&mut usize>) -> Outcome {
    let mut client = lock()?;
    let (result, linked) = client.link(id, calls::CompleteLinker { id: id.typed()? }, &[])?;
    let Some(LinkedImage { report, image: output }) = linked else { return result.and(Err(CUDA_ERROR_UNKNOWN)) };
    client.linker(id)?.options.report(report)?;
    result?;
    *address = output.as_ptr() as u64;
    len_bytes.into_iter().for_each(|out| *out = output.len());
    client.linker(id).map(|linker| linker.output = output)
}

pub fn destroy(id: Id) -> Outcome {
    let mut client = lock()?;
    let linker = client.code.linkers.remove(&id).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
    client.send(linker.context.session.target(), &calls::DestroyLinker { id: id.typed()? }.into(), &[])
}
