//! Catches what the driver prints for kernels (`printf`, failed assertions), and passes it to the client.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use outboard_wire::notice::Notice;
use rustix::fs::{FallocateFlags, MemfdFlags};

use crate::outbox::Outbox;

/// Files and not pipes, because the driver writes from inside our own calls and must never block.
pub struct Output {
    /// For descriptors 1 and 2: the file, and how much of it has been sent.
    files: [(File, u64); 2],
}

impl Output {
    pub fn capture() -> io::Result<Output> {
        let capture = |descriptor| {
            let file = File::from(rustix::fs::memfd_create("outboard-output", MemfdFlags::CLOEXEC)?);
            // SAFETY: replaces a standard descriptor, which stays open; `serve` says that it does so.
            match unsafe { libc::dup2(file.as_raw_fd(), descriptor) } {
                -1 => Err(io::Error::last_os_error()),
                _ => Ok((file, 0)),
            }
        };
        Ok(Output { files: [capture(1)?, capture(2)?] })
    }

    pub fn forward(&mut self, outbox: &mut Outbox) {
        // SAFETY: a null stream flushes all of the C library's streams.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        for ((file, sent), stderr) in self.files.iter_mut().zip([false, true]) {
            let end = file.stream_position().unwrap_or(*sent);
            let mut text = vec![0; end.saturating_sub(*sent) as usize];
            if !text.is_empty() && file.read_exact_at(&mut text, *sent).is_ok() {
                outbox.send(&Notice::Output { stderr }, &text);
                let _ = rustix::fs::fallocate(&*file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, end);
                *sent = end;
            }
        }
    }
}
