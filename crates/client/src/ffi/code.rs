//! The handlers about code that take images, the compiler's options, or lists.

use std::ffi::CStr;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{CodeId, FunctionId, KernelId, LinkerId};

use crate::api::code::{library, linker, module};
use crate::errors::{Outcome, require};
use crate::ffi::images;
use crate::objects::code::image::{self, ProgramImage};
use crate::process::ids::Handle;
use crate::sys::compiler_options::CompilerOptions;
use crate::sys::pointer::Ptr;

type OptionNames = Ptr<CUjit_option>;
type OptionValues = Ptr<u64>;

/// Handles `cuModuleLoadData` and `cuModuleLoadFatBinary`.
pub unsafe fn load_module(out: &mut Handle<CodeId>, address: u64) -> Outcome {
    // SAFETY: the program vouches for the image during this call.
    let image = unsafe { images::find(address) }?;
    module::load(out, image, &CompilerOptions::default())
}

/// Handles `cuModuleLoadDataEx`.
pub unsafe fn load_module_with_options(
    out: &mut Handle<CodeId>,
    address: u64,
    count: u32,
    names: OptionNames,
    values: OptionValues,
) -> Outcome {
    // SAFETY: the program vouches for the image and the options during this call.
    unsafe { module::load(out, images::find(address)?, &CompilerOptions::read(count, names, values)?) }
}

/// Handles `cuLibraryLoadData`.
///
/// A library's own options are a promise that the image stays, and a table of host addresses for unified functions,
/// which are not offered. Neither changes what the client does.
pub unsafe fn load_library(
    out: &mut Handle<CodeId>,
    address: u64,
    names: OptionNames,
    values: OptionValues,
    count: u32,
    _library_names: u64,
    _library_values: u64,
    _library_count: u32,
) -> Outcome {
    // SAFETY: the program vouches for the image and the options during this call.
    unsafe { library::load(out, images::find(address)?, &CompilerOptions::read(count, names, values)?) }
}

/// Handles `cuLibraryLoadFromFile`.
pub unsafe fn load_library_file(
    out: &mut Handle<CodeId>,
    path: &CStr,
    names: OptionNames,
    values: OptionValues,
    count: u32,
    _library_names: u64,
    _library_values: u64,
    _library_count: u32,
) -> Outcome {
    let bytes = image::from_file(path)?;
    // SAFETY: the program vouches for the options during this call.
    let options = unsafe { CompilerOptions::read(count, names, values) }?;
    library::load(out, ProgramImage::alone(&bytes), &options)
}

/// Handles `cuModuleEnumerateFunctions`.
pub unsafe fn functions(out: Ptr<Handle<FunctionId>>, capacity: u32, id: CodeId) -> Outcome {
    let handles = module::functions(id)?.into_iter().map(Handle::from);
    // SAFETY: the program vouches for the list's capacity.
    unsafe { out.write_list(capacity as usize, handles) }
}

/// Handles `cuLibraryEnumerateKernels`.
pub unsafe fn kernels(out: Ptr<Handle<KernelId>>, capacity: u32, id: CodeId) -> Outcome {
    let handles = library::kernels(id)?.into_iter().map(Handle::from);
    // SAFETY: the program vouches for the list's capacity.
    unsafe { out.write_list(capacity as usize, handles) }
}

/// Handles `cuLinkCreate`.
pub unsafe fn create_linker(
    count: u32,
    names: OptionNames,
    values: OptionValues,
    out: &mut Handle<LinkerId>,
) -> Outcome {
    // SAFETY: the program vouches for the options until it destroys the linker.
    let options = unsafe { CompilerOptions::read(count, names, values) }?;
    *out = linker::create(options)?.into();
    Ok(())
}

/// Handles `cuLinkAddData`.
pub unsafe fn add_to_linker(
    id: LinkerId,
    kind: CUjitInputType,
    input: Ptr<u8>,
    len_bytes: usize,
    name: Option<&CStr>,
    count: u32,
    names: OptionNames,
    values: OptionValues,
) -> Outcome {
    require(!input.is_null())?;
    // SAFETY: the program vouches for the input and the options during this call.
    unsafe { linker::add(id, kind, input.bytes(len_bytes)?, name, &CompilerOptions::read(count, names, values)?) }
}

/// Handles `cuLinkAddFile`.
pub unsafe fn add_file_to_linker(
    id: LinkerId,
    kind: CUjitInputType,
    path: &CStr,
    count: u32,
    names: OptionNames,
    values: OptionValues,
) -> Outcome {
    // SAFETY: the program vouches for the options during this call.
    let options = unsafe { CompilerOptions::read(count, names, values) }?;
    linker::add_file(id, kind, path, &options)
}
