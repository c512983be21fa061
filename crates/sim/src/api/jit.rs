//! What the simulator has of a compiler: reading a caller's image, and reporting through its options.

use outboard_image::Kind;

use super::*;
use crate::code::{self, Refusal, Variables};
use crate::program::Program;

/// The bytes of an image, for which load calls give no length.
unsafe fn image<'a>(mut start: *const c_void) -> Result<&'a [u8]> {
    valid(!start.is_null())?;
    let kind = |start: *const c_void| {
        // Text may be shorter than a magic number, none of which holds a zero.
        let (mut magic, len) = ([0; 4], libc::strnlen(start.cast(), 4));
        magic.as_mut_ptr().copy_from(start.cast(), len);
        outboard_image::kind(magic)
    };
    if kind(start) == Kind::Wrapper {
        start = get(start.byte_add(8).cast())?;
        require(!start.is_null(), CUDA_ERROR_INVALID_IMAGE)?;
    }
    if kind(start) == Kind::Ptx {
        return Ok(CStr::from_ptr(start.cast()).to_bytes());
    }
    let read = |offset, buffer: &mut [u8]| {
        buffer.as_mut_ptr().copy_from(start.byte_add(offset).cast(), buffer.len());
        true
    };
    list(start.cast(), outboard_image::measure(read).or(Err(CUDA_ERROR_INVALID_IMAGE))?)
}

/// For the wrapper of device-linked code, the fatbins that were linked. `image` has accepted `start`.
unsafe fn parts<'a>(start: *const c_void, whole: &[u8]) -> Result<Vec<&'a [u8]>> {
    if whole.as_ptr() == start.cast() || get(start.cast::<u64>())? != outboard_image::LINKED_WRAPPER {
        return Ok(Vec::new());
    }
    let list: *const *const c_void = get(start.byte_add(16).cast())?;
    (0..)
        .map_while(|index| get(list.wrapping_add(index)).ok().filter(|part| !part.is_null()))
        .map(|part| image(part))
        .collect()
}

/// The caller's JIT options. Only the logs and the time mean anything here.
#[derive(Clone, Copy)]
pub struct Options {
    pub count: c_uint,
    pub names: *mut CUjit_option,
    pub values: *mut *mut c_void,
}

impl Options {
    unsafe fn value(self, name: CUjit_option) -> Option<*mut *mut c_void> {
        let index = list(self.names, self.count as usize).ok()?.iter().position(|&it| it == name)?;
        (!self.values.is_null()).then(|| self.values.add(index))
    }

    /// The sizes of the buffers of the information log and the error log.
    pub unsafe fn log_sizes(self) -> [usize; 2] {
        let size = |name| self.value(name).map_or(0, |value| (*value).addr() as c_uint as usize);
        [CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES].map(size)
    }

    pub unsafe fn report<T>(self, sizes: [usize; 2], outcome: std::result::Result<T, Refusal>) -> Result<T> {
        let error = outcome.as_ref().err().map_or(String::new(), |Refusal(_, line)| format!("simulated JIT, {line}\n"));
        let logs = [
            (CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, ""),
            (CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, &error),
        ];
        for ((buffer, size, text), room) in logs.into_iter().zip(sizes) {
            let written = self.value(buffer).and_then(|buffer| put_text((*buffer).cast(), room, text).ok());
            self.value(size).inspect(|&size| offer(size, written.unwrap_or(0) as *mut c_void));
        }
        self.value(CU_JIT_WALL_TIME).inspect(|&time| offer(time, null_mut()));
        outcome.map_err(|Refusal(code, line)| {
            log::info!("the simulated GPU refused a code image: {line}");
            code
        })
    }

    pub unsafe fn compile(self, start: *const c_void) -> Result<(Arc<Program>, Arc<Variables>)> {
        let whole = image(start)?;
        let program = code::link(&parts(start, whole)?).map_or_else(|| code::compile(whole), Ok);
        let program = self.report(self.log_sizes(), program)?;
        let managed = Variables::new(&program, true)?;
        Ok((Arc::new(program), Arc::new(managed)))
    }
}
