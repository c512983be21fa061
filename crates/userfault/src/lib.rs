//! Opens Linux's userfaultfd with the features that the client needs. `outboard doctor` tries the same.

#![warn(missing_docs)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general as kernel;
use rustix::ioctl::opcode;
use rustix::mm::{self, UserfaultfdFlags};

/// The group and the number of an ioctl that reads and writes a structure.
#[derive(Clone, Copy)]
pub struct Ioctl(pub u8, pub u8);

impl Ioctl {
    /// Returns one of userfaultfd's own ioctls.
    pub const fn of_userfaultfd(number: u32) -> Ioctl {
        Ioctl(kernel::UFFDIO as u8, number as u8)
    }

    /// Makes the ioctl, and returns its result.
    ///
    /// # Safety
    /// `T` must be this call's structure, and what the call does with the addresses in it must be sound.
    pub unsafe fn call<T>(self, file: &impl AsRawFd, argument: &mut T) -> io::Result<usize> {
        let request = opcode::read_write::<T>(self.0, self.1);
        // SAFETY: the caller vouches for the structure, whose size is part of the request.
        let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, std::ptr::from_mut(argument)) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }
}

/// Opens a descriptor that reports every access to a missing page, the kernel's own included, and that can move pages.
///
/// That takes Linux 6.8, and one of these: root, `vm.unprivileged_userfaultfd`, or access to `/dev/userfaultfd`.
pub fn open_for_paging() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    // SAFETY: the descriptor affects no memory until a range is registered with it.
    let file = match unsafe { mm::userfaultfd(flags) } {
        Ok(file) => file,
        Err(refusal) => open_through_device(flags).map_err(|_| refusal)?,
    };
    with_features(file, kernel::UFFD_FEATURE_MOVE | kernel::UFFD_FEATURE_PAGEFAULT_FLAG_WP)
}

/// Opens a descriptor with which the kernel notes writes and lets them go on. That takes Linux 6.7, and no privilege.
pub fn open_for_watching() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(kernel::UFFD_USER_MODE_ONLY);
    // SAFETY: the descriptor affects no memory until a range is registered with it.
    let file = unsafe { mm::userfaultfd(flags) }?;
    with_features(file, kernel::UFFD_FEATURE_WP_UNPOPULATED | kernel::UFFD_FEATURE_WP_ASYNC)
}

fn open_through_device(flags: UserfaultfdFlags) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
    let request = opcode::none(kernel::USERFAULTFD_IOC as u8, 0);
    // SAFETY: the call takes the flags as a number.
    let file = unsafe { libc::ioctl(device.as_raw_fd(), request as _, flags.bits() as libc::c_ulong) };
    if file < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has just opened this descriptor for its caller.
    Ok(unsafe { OwnedFd::from_raw_fd(file) })
}

fn with_features(file: OwnedFd, features: u32) -> io::Result<OwnedFd> {
    let mut handshake = kernel::uffdio_api { api: kernel::UFFD_API.into(), features: features.into(), ioctls: 0 };
    // SAFETY: this is the call's structure, and it holds no address.
    unsafe { Ioctl::of_userfaultfd(kernel::_UFFDIO_API).call(&file, &mut handshake) }?;
    Ok(file)
}
