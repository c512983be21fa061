//! Catches what the driver prints for kernels: the text of `printf`, and failed assertions.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use outboard_protocol::calls::OutputStream;
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// How much of the file can be looked at without a system call, which would be a tenth of a launch and its wait.
const MAPPED_BYTES: usize = 1 << 30;
/// How many bytes are looked at for new text. Unwritten bytes are zero, and text has some other among its first.
const PEEK_BYTES: usize = 64;

/// Has the C library write out what the driver has printed through it.
pub fn flush_c_streams() {
    // SAFETY: a null stream stands for all of the C library's streams.
    unsafe { libc::fflush(null_mut()) };
}

/// One of the process's standard streams, redirected to a file in memory.
///
/// It is a file and not a pipe, because the driver writes from inside the worker's own calls and must never block.
pub struct CapturedOutput {
    file: File,
    mapped: &'static [AtomicU8],
    taken_bytes: u64,
}

impl CapturedOutput {
    /// Takes over the descriptor of a standard stream.
    pub fn new(stream: OutputStream) -> io::Result<CapturedOutput> {
        let file = File::from(rustix::fs::memfd_create("outboard-output", MemfdFlags::CLOEXEC)?);
        file.set_len(MAPPED_BYTES as u64)?;
        // SAFETY: this is a new mapping, at an address of the kernel's choice.
        let start = unsafe { mm::mmap(null_mut(), MAPPED_BYTES, ProtFlags::READ, MapFlags::SHARED, &file, 0) }?;
        // SAFETY: the mapping is never unmapped, and its file is that long and never shrinks.
        let mapped = unsafe { std::slice::from_raw_parts(start.cast(), MAPPED_BYTES) };
        match stream {
            OutputStream::Stdout => rustix::stdio::dup2_stdout(&file)?,
            OutputStream::Stderr => rustix::stdio::dup2_stderr(&file)?,
        }
        Ok(CapturedOutput { file, mapped, taken_bytes: 0 })
    }

    /// Takes the text that has been printed since the last call, and frees its memory.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        let next = self.mapped.get(self.taken_bytes as usize..).and_then(|rest| rest.get(..PEEK_BYTES));
        if next.is_some_and(|next| next.iter().all(|byte| byte.load(Relaxed) == 0)) {
            return None;
        }
        let end = self.file.stream_position().ok().filter(|end| *end > self.taken_bytes)?;
        let mut text = vec![0; (end - self.taken_bytes) as usize];
        self.file.read_exact_at(&mut text, self.taken_bytes).ok()?;
        let _ = rustix::fs::fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, end);
        self.taken_bytes = end;
        Some(text)
    }
}
