//! A code image, as the program has it and as it is sent.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;

use outboard_abi::cuda::*;
use outboard_image::fatbin;
use outboard_protocol::calls::JitOptions;

use crate::errors::{self, Outcome, warn_once};
use crate::nccl;
use crate::process::connected;
use crate::process::device::{Device, Fingerprint, fingerprint, fingerprint_of_bytes};
use crate::transport::session::Session;

/// An image as the program has it.
pub struct ProgramImage<'a> {
    /// The image itself.
    pub whole: &'a [u8],
    /// For device-linked code, the fatbins that were linked. The driver links their PTX for a GPU that the linker did
    /// not know of.
    pub linked_parts: Vec<&'a [u8]>,
}

impl ProgramImage<'_> {
    /// Makes an image that has no linked parts.
    pub fn alone(whole: &[u8]) -> ProgramImage<'_> {
        ProgramImage { whole, linked_parts: Vec::new() }
    }
}

/// An image as it is sent.
pub struct Image<'a> {
    /// What the worker is sent.
    pub bytes: Cow<'a, [u8]>,
    /// Stands for the bytes and the compiler's options.
    pub fingerprint: Fingerprint,
    /// What messages need to know.
    pub summary: ImageSummary,
}

/// What messages need to know of the program's image.
#[derive(Clone)]
pub struct ImageSummary {
    /// The architectures that the image has code for.
    architectures: String,
    /// Where the program had the image. This address is never read.
    address: u64,
}

impl<'a> Image<'a> {
    /// Leaves out what the devices could never use, which is most of a library.
    pub fn for_devices(image: ProgramImage<'a>, devices: &[&Device], options: &JitOptions) -> Outcome<Image<'a>> {
        let mut architectures = Vec::from_iter(devices.iter().map(|device| device.architecture()));
        architectures.dedup();
        let cut_down = |image: &'a [u8]| match architectures[..] {
            [only] => outboard_image::for_architecture(image, only).map_err(report_damage),
            _ => Ok(Cow::from(image)),
        };
        let mut bytes = cut_down(image.whole)?;
        let is_usable_ptx = |entry: fatbin::Entry| {
            entry.kind == fatbin::EntryKind::Ptx && architectures.iter().any(|sm| entry.may_run_on(*sm))
        };
        if image.linked_parts.iter().flat_map(|part| fatbin::entries(part).unwrap_or_default()).any(is_usable_ptx) {
            for part in image.linked_parts {
                bytes.to_mut().extend_from_slice(&cut_down(part)?);
            }
        }
        let fingerprint = fingerprint(&(fingerprint_of_bytes(&bytes), &options.values));
        let architectures = outboard_image::describe(image.whole);
        Ok(Image { bytes, fingerprint, summary: ImageSummary { architectures, address: image.whole.as_ptr() as u64 } })
    }

    /// Copies the bytes, so that they outlive the program's.
    pub fn into_owned(self) -> Image<'static> {
        Image { bytes: self.bytes.into_owned().into(), ..self }
    }
}

impl ImageSummary {
    /// Tells the user why a session's GPUs cannot take the image, which the error alone does not. Returns the error.
    pub fn explain(&self, error: CUresult, session: &Session) -> CUresult {
        let contents = &self.architectures;
        let server = session.server();
        let result = errors::name_of(error);
        match (error, connected::devices_of(session).next()) {
            // NCCL tries each of its kernels at the start, and does without those that are for other GPUs.
            (CUDA_ERROR_NO_BINARY_FOR_GPU, _) if nccl::is_in_library(self.address) => {}
            (CUDA_ERROR_NO_BINARY_FOR_GPU, Some(gpu)) => warn_once(format_args!(
                "{result}: the code holds {contents}, but the {} at {server} is sm_{}; \
                 build for that, as `outboard arch` prints it",
                gpu.info.name,
                gpu.architecture()
            )),
            (CUDA_ERROR_UNSUPPORTED_PTX_VERSION, _) => warn_once(format_args!(
                "{result}: the code holds {contents}, but the driver at {server} is for CUDA {}; \
                 upgrade it, or build for its GPU",
                errors::dotted(session.welcome.driver_version)
            )),
            _ => {}
        }
        error
    }
}

/// Tells the user what is wrong with an image, and returns the error for the program.
pub fn report_damage(cause: impl Display) -> CUresult {
    warn_once(format_args!("cannot load GPU code: {cause}"));
    CUDA_ERROR_INVALID_IMAGE
}

/// Reads a file that the program has named.
pub fn read_file(path: &CStr) -> Outcome<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(path.to_bytes())).map_err(|_| CUDA_ERROR_FILE_NOT_FOUND)
}

/// Reads an image from a file, and checks it.
pub fn from_file(path: &CStr) -> Outcome<Vec<u8>> {
    let mut image = read_file(path)?;
    if outboard_image::kind_of(&image) == outboard_image::Kind::Ptx {
        image.push(0);
    }
    outboard_image::validate(&image).map_err(report_damage)?;
    Ok(image)
}
