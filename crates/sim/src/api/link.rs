//! The linker, which takes only PTX.

use super::jit::Options;
use super::*;
use crate::code::{self, Choice, Refusal};
use crate::state::Link;
use crate::work::Given;

pub unsafe fn cuLinkCreate_v2(
    count: c_uint,
    names: *mut CUjit_option,
    values: *mut *mut c_void,
    out: *mut CUlinkState,
) -> Result {
    current().and(valid(!out.is_null()))?;
    let log_sizes = Options { count, names, values }.log_sizes();
    let link = Link { text: String::new(), output: Vec::new(), options: Given((count, names, values)), log_sizes };
    put(out, enter()?.links.add(link) as CUlinkState)
}

unsafe fn report<T>(link: &Link, outcome: std::result::Result<T, Refusal>) -> Result<T> {
    let (count, names, values) = link.options.0;
    Options { count, names, values }.report(link.log_sizes, outcome)
}

pub unsafe fn cuLinkAddData_v2(
    link: CUlinkState,
    kind: CUjitInputType,
    data: *mut c_void,
    len: usize,
    _name: *const c_char,
    _: c_uint,
    _: *mut CUjit_option,
    _: *mut *mut c_void,
) -> Result {
    let mut state = enter()?;
    let link = state.links.get_mut(link.addr())?;
    valid(kind < CU_JIT_NUM_INPUT_TYPES && len > 0)?;
    let data = list(data.cast(), len)?;
    let text = match matches!(kind, CU_JIT_INPUT_PTX | CU_JIT_INPUT_FATBINARY).then(|| code::choose(data)) {
        Some(Ok(Choice::Ptx(text))) => code::check(&text).map(|()| text),
        Some(Err(Refusal(CUDA_ERROR_INVALID_IMAGE, line))) if kind == CU_JIT_INPUT_PTX => {
            Err(Refusal(CUDA_ERROR_INVALID_PTX, line))
        }
        Some(Err(refusal)) => Err(refusal),
        _ => Err(Refusal(CUDA_ERROR_NOT_SUPPORTED, "the simulated GPU links only PTX".into())),
    };
    report(link, text).map(|text| link.text.extend([&text, "\n"]))
}

/// The result is the inputs one after another, which the simulator loads as one module.
pub unsafe fn cuLinkComplete(link: CUlinkState, out: *mut *mut c_void, len: *mut usize) -> Result {
    let mut state = enter()?;
    let link = state.links.get_mut(link.addr())?;
    report(link, code::compile(link.text.as_bytes()))?;
    link.output = [link.text.as_bytes(), b"\0"].concat();
    offer(len, link.output.len());
    put(out, link.output.as_mut_ptr().cast())
}

pub unsafe fn cuLinkDestroy(link: CUlinkState) -> Result {
    enter()?.links.remove(link.addr()).map(drop)
}
