//! Catches what the driver prints for kernels (`printf`, failed assertions), and passes it to the client.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use outboard_protocol::calls::{Notice, OutputStream};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::outbox::Outbox;

/// This much of each file can be looked at without a system call, which would be a tenth of a launch and its wait.
const WINDOW_BYTES: usize = 1 << 30;
/// Unwritten bytes are zero. Text has one among its first that is not.
const PEEK_BYTES: usize = 64;

/// Larger code is taken to print, as searching it would delay its load by more than a millisecond or two.
const SEARCHED_BYTES: usize = 256 << 10;

/// A file and not a pipe, because the driver writes from inside our own calls and must never block.
struct Caught {
    file: File,
    window: &'static [AtomicU8],
    sent_bytes: u64,
}

impl Caught {
    fn new(descriptor: i32) -> io::Result<Caught> {
        let file = File::from(rustix::fs::memfd_create("outboard-output", MemfdFlags::CLOEXEC)?);
        file.set_len(WINDOW_BYTES as u64)?;
        // SAFETY: a new mapping that is never unmapped, of a file that is that long and never shrinks.
        let window = unsafe {
            let start = mm::mmap(std::ptr::null_mut(), WINDOW_BYTES, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
            std::slice::from_raw_parts(start.cast(), WINDOW_BYTES)
        };
        // SAFETY: replaces a standard descriptor, which stays open; `serve` says that it does so.
        match unsafe { libc::dup2(file.as_raw_fd(), descriptor) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(Caught { file, window, sent_bytes: 0 }),
        }
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let next = self.window.get(self.sent_bytes as usize..).and_then(|rest| rest.get(..PEEK_BYTES));
        if next.is_some_and(|next| next.iter().all(|byte| byte.load(Relaxed) == 0)) {
            return None;
        }
        let end = self.file.stream_position().ok().filter(|end| *end > self.sent_bytes)?;
        let mut text = vec![0; (end - self.sent_bytes) as usize];
        self.file.read_exact_at(&mut text, self.sent_bytes).ok()?;
        let _ = rustix::fs::fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, end);
        self.sent_bytes = end;
        Some(text)
    }
}

pub struct Output {
    /// Descriptors 1 and 2.
    caught: [Caught; 2],
    /// Whether any code that was loaded may call `printf`. Until then, no wait pays for having the driver flush it.
    pub expected: bool,
}

impl Output {
    pub fn capture() -> io::Result<Output> {
        Ok(Output { caught: [Caught::new(1)?, Caught::new(2)?], expected: false })
    }

    pub fn note_code(&mut self, image: &[u8]) {
        self.expected = self.expected || outboard_image::may_print(image, SEARCHED_BYTES);
    }

    pub fn forward(&mut self, outbox: &mut Outbox) {
        // SAFETY: a null stream flushes all of the C library's streams.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        for (caught, stream) in self.caught.iter_mut().zip([OutputStream::Stdout, OutputStream::Stderr]) {
            if let Some(text) = caught.take() {
                outbox.send(&Notice::Output(stream), &text);
            }
        }
    }
}
