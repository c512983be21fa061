//! A kernel's parameters, as a launch gives them.

use std::ffi::c_void;

use outboard_protocol::calls::{ParamForm, ParamLayout};

use crate::errors::Outcome;

/// The parameters of one launch. Only the kernel's own layout tells how to read the program's lists.
#[derive(Clone, Copy)]
pub struct KernelParams<'a>(Source<'a>);

#[derive(Clone, Copy)]
enum Source<'a> {
    Program { list: *mut *mut c_void, extra: *mut *mut c_void },
    Buffer(&'a [u8]),
}

impl<'a> KernelParams<'a> {
    /// Stands for a launch's `kernelParams` and `extra`.
    ///
    /// # Safety
    /// During `'a`, both must be as CUDA requires for the kernel that is launched with them.
    pub unsafe fn of_program(list: *mut *mut c_void, extra: *mut *mut c_void) -> KernelParams<'a> {
        KernelParams(Source::Program { list, extra })
    }

    /// Stands for parameters that are laid out already.
    pub fn in_buffer(bytes: &'a [u8]) -> KernelParams<'a> {
        KernelParams(Source::Buffer(bytes))
    }

    /// Returns the form in which the driver must be given the parameters.
    pub fn form(self) -> ParamForm {
        match self.0 {
            Source::Program { extra, .. } if extra.is_null() => ParamForm::List,
            Source::Program { .. } | Source::Buffer(_) => ParamForm::Buffer,
        }
    }

    /// Replaces the content of `out` by the parameters.
    ///
    /// # Safety
    /// `layout` must be that of the kernel for which the parameters were given.
    pub unsafe fn gather(self, layout: &[ParamLayout], out: &mut Vec<u8>) -> Outcome {
        match self.0 {
            // SAFETY: whoever made this value vouched for the lists, and the caller vouches for the layout.
            Source::Program { list, extra } => unsafe {
                outboard_abi::params::gather(layout.iter().map(ParamLayout::range), list, extra, out)
            },
            Source::Buffer(bytes) => {
                out.clear();
                out.extend_from_slice(bytes);
                Ok(())
            }
        }
    }
}
