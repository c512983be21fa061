//! Code that was linked for the device, with the fatbins that it was linked from. If it has no machine code for the
//! GPU, the driver links it again from their PTX. It takes them in the wrapper that CUDA's runtime would give it.

use std::ffi::c_void;

use outboard_abi::cuda::*;
use outboard_image::fatbin;

use crate::worker::Outcome;

pub struct Linked {
    /// The magic number and version, the linked fatbin, and the list of the others, which follows and ends in a null.
    words: Box<[u64]>,
    _fatbins: Vec<u8>,
}

impl Linked {
    /// `None` unless `image` is a fatbin that others follow.
    pub fn new(image: &[u8]) -> Outcome<Option<Linked>> {
        let starts = fatbin::starts(image).map_err(|_| CUDA_ERROR_INVALID_IMAGE)?;
        if starts.len() < 2 {
            return Ok(None);
        }
        let fatbins = image.to_vec();
        let parts = starts[1..].iter().map(|start| fatbins[*start..].as_ptr() as u64);
        let head = [outboard_image::LINKED_WRAPPER, fatbins.as_ptr() as u64, 0];
        let mut words = Box::<[u64]>::from_iter(head.into_iter().chain(parts).chain([0]));
        words[2] = words[head.len()..].as_ptr() as u64;
        Ok(Some(Linked { words, _fatbins: fatbins }))
    }

    pub fn wrapper(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }
}
