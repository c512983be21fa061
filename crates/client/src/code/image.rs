//! Finds the bytes of a code image. Load calls give an address and no length, so the image's own headers must tell it,
//! and they may lie.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use outboard_image::Kind;
use outboard_image::fatbin::{self, Entry, EntryKind};
use rustix::mm::{self, MsyncFlags};

use super::jit::Options;
use super::{Fingerprint, fingerprint, fingerprint_of_bytes};
use crate::device::Device;
use crate::errors::say_once;
use crate::prelude::{CUDA_ERROR_FILE_NOT_FOUND, CUDA_ERROR_INVALID_IMAGE, Items, Outcome, require};
use crate::session::addresses::is_readable;

/// An image as the program has it.
pub struct Found<'a> {
    whole: &'a [u8],
    /// For device-linked code, the fatbins that were linked. The driver links their PTX for a GPU that the linker did
    /// not know of.
    parts: Vec<&'a [u8]>,
}

impl<'a> Found<'a> {
    pub fn alone(whole: &'a [u8]) -> Found<'a> {
        Found { whole, parts: Vec::new() }
    }

    pub fn at(address: u64) -> Outcome<Found<'a>> {
        let (mut found, words) = (Found::alone(at(address)?), Items::<u64>::at(address));
        // Only a wrapper leads elsewhere.
        if found.whole.as_ptr() as u64 != address && words.get(0)? == outboard_image::LINKED_WRAPPER {
            let list = Items::<u64>::at(words.get(2)?);
            let addresses = (0..).map_while(|index| list.get(index).ok().filter(|part| *part != 0));
            found.parts = addresses.map(at).collect::<Outcome<_>>()?;
            found.parts.retain(|part| outboard_image::kind_of(part) == Kind::Fatbin);
        }
        Ok(found)
    }
}

/// An image as it is sent.
pub struct Image<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// Of the bytes and the compiler's options.
    pub fingerprint: Fingerprint,
    pub contents: Contents,
}

/// What messages need to know of the program's image.
#[derive(Clone)]
pub struct Contents {
    pub architectures: String,
    /// Where the program had it. It is never read.
    pub address: u64,
}

impl<'a> Image<'a> {
    /// Leaves out what the devices could never use, which is most of a library.
    pub fn for_devices(Found { whole, parts }: Found<'a>, devices: &[Device], options: &Options) -> Outcome<Image<'a>> {
        let mut architectures = Vec::from_iter(devices.iter().map(Device::architecture));
        architectures.dedup();
        let slim = |image: &'a [u8]| match architectures[..] {
            [only] => outboard_image::for_architecture(image, only).map_err(damaged),
            _ => Ok(Cow::from(image)),
        };
        let mut bytes = slim(whole)?;
        let suits = |entry: Entry| entry.kind == EntryKind::Ptx && architectures.iter().any(|sm| entry.may_run_on(*sm));
        if parts.iter().flat_map(|part| fatbin::entries(part).unwrap_or_default()).any(suits) {
            parts.into_iter().try_for_each(|part| slim(part).map(|part| bytes.to_mut().extend_from_slice(&part)))?;
        }
        let fingerprint = fingerprint(&(fingerprint_of_bytes(&bytes), &options.wanted.values));
        let contents = Contents { architectures: outboard_image::describe(whole), address: whole.as_ptr() as u64 };
        Ok(Image { bytes, fingerprint, contents })
    }

    pub fn into_owned(self) -> Image<'static> {
        Image { bytes: self.bytes.into_owned().into(), ..self }
    }
}

/// The program's bytes, if they are all mapped, and readable at both ends.
fn bytes<'a>(address: u64, len_bytes: usize) -> Option<&'a [u8]> {
    let page_of = |address: u64| address & !(rustix::param::page_size() as u64 - 1);
    let last = address.checked_add(len_bytes.max(1) as u64 - 1)?;
    let (first_page, last_page) = (page_of(address), page_of(last));
    // SAFETY: an asynchronous `msync` only checks that the range is mapped.
    let mapped = || unsafe { mm::msync(first_page as _, (last - first_page + 1) as usize, MsyncFlags::ASYNC) }.is_ok();
    let whole = is_readable(first_page) && (first_page == last_page || (mapped() && is_readable(last_page)));
    whole.then(|| Items::at(address).bytes(len_bytes))
}

fn damaged(cause: impl std::fmt::Display) -> u32 {
    say_once(format_args!("cannot load GPU code: {cause}"));
    CUDA_ERROR_INVALID_IMAGE
}

/// The image at an address. Of a runtime's wrapper, the fatbin that it points to.
fn at<'a>(address: u64) -> Outcome<&'a [u8]> {
    require(address != 0)?;
    let mut magic = [0; 4];
    // Text may end before its fourth byte.
    let start = Items::<u8>::at(address);
    for (index, byte) in magic.iter_mut().enumerate() {
        *byte = start.get(index)?;
        if *byte == 0 {
            break;
        }
    }
    let image = match outboard_image::kind(magic) {
        Kind::Wrapper => return at(Items::<u64>::at(address).get(1)?),
        // SAFETY: the program vouches that text ends in a NUL.
        Kind::Ptx => unsafe { CStr::from_ptr(address as _) }.to_bytes_with_nul(),
        Kind::Fatbin | Kind::Cubin => {
            let read = |offset: usize, out: &mut [u8]| {
                address
                    .checked_add(offset as u64)
                    .and_then(|at| bytes(at, out.len()))
                    .map(|part| out.copy_from_slice(part))
                    .is_some()
            };
            let len_bytes = outboard_image::measure(read).map_err(damaged)?;
            bytes(address, len_bytes).ok_or_else(|| damaged("the image is shorter than its header says"))?
        }
    };
    outboard_image::validate(image).map_err(damaged).map(|()| image)
}

pub fn read_file(path: &CStr) -> Outcome<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(path.to_bytes())).map_err(|_| CUDA_ERROR_FILE_NOT_FOUND)
}

pub fn in_file(path: &CStr) -> Outcome<Vec<u8>> {
    let mut image = read_file(path)?;
    if outboard_image::kind_of(&image) == Kind::Ptx {
        image.push(0);
    }
    outboard_image::validate(&image).map_err(damaged).map(|()| image)
}
