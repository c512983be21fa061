//! Small services of the kernel and of the C library.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use outboard_protocol::calls::OutputStream;
use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::IntoBytes;

/// The name of a thread among those that are alive. A thread that has ended may leave its name to a new one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ThreadName(pub u64);

/// Returns the calling thread's name.
pub fn this_thread() -> ThreadName {
    // SAFETY: the call has no arguments, and cannot fail.
    ThreadName(unsafe { libc::pthread_self() as u64 })
}

/// Returns the kernel's id of the calling thread.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// Reads the clock that all processes of this machine share, and that is never set.
pub fn monotonic_ns() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Returns the size of this machine's memory.
pub fn physical_memory_bytes() -> u64 {
    // SAFETY: the call only reads a setting.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    (pages as u64).saturating_mul(rustix::param::page_size() as u64)
}

/// Makes a flag that is set in this process, and that the kernel clears in a child, however the child was made.
pub fn flag_cleared_by_fork() -> io::Result<&'static AtomicBool> {
    let len = rustix::param::page_size();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: this is a new page of our own, which is never unmapped, and zero is a valid flag.
    let flag = unsafe {
        let page = mm::mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE)?;
        // On a kernel without this advice, the fork handler still clears the flag.
        let _ = mm::madvise(page, len, Advice::LinuxWipeOnFork);
        &*page.cast::<AtomicBool>()
    };
    flag.store(true, Relaxed);
    Ok(flag)
}

/// Has the C library run handlers around every `fork`. The child's must take no lock and allocate nothing.
pub fn run_around_forks(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Whether a debugger is attached to this process, or was within the last second.
pub fn is_traced() -> bool {
    static LAST_LOOK: Mutex<Option<(Instant, bool)>> = Mutex::new(None);
    let mut last_look = LAST_LOOK.lock();
    if last_look.is_none_or(|(time, _)| time.elapsed() > Duration::from_secs(1)) {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"));
        *last_look = Some((Instant::now(), tracer.is_some_and(|pid| pid.trim() != "0")));
    }
    last_look.is_some_and(|(_, is_traced)| is_traced)
}

/// Prints a line, and ends the process at once. No exit handler runs, as one might wait for a thread that is stuck.
pub fn end_process(line: impl Display) -> ! {
    log::error!("{line}");
    // SAFETY: the call only ends the process.
    unsafe { libc::_exit(1) }
}

/// Creates a file that holds `words`, and maps it for good.
pub fn map_new_file(path: &Path, words: &[u64]) -> io::Result<&'static [AtomicU64]> {
    let mut file = File::create_new(path)?;
    io::Write::write_all(&mut file, words.as_bytes())?;
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new and is never unmapped. The file is that long, and only this process changes it.
    unsafe {
        let start = mm::mmap(std::ptr::null_mut(), size_of_val(words), access, MapFlags::SHARED, &file, 0)?;
        Ok(std::slice::from_raw_parts(start.cast(), words.len()))
    }
}

/// Prints through the C library's streams, so that the text falls into order with what the program prints.
pub fn print(text: &[u8], stream: OutputStream) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        static stderr: *mut libc::FILE;
    }
    // SAFETY: these are the C library's own streams, and the buffer has the length that is given.
    unsafe {
        let file = match stream {
            OutputStream::Stdout => stdout,
            OutputStream::Stderr => stderr,
        };
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), file);
        libc::fflush(file);
    }
}
