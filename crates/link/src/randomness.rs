//! Keeps a new thread's handshake from aborting a process that is exiting.
//!
//! aws-lc shuts its random generator down in a destructor, which runs before the client closes its links. From then on,
//! a thread that has used the generator before merely blocks in it, but any other thread aborts the process.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// How long an exit waits for threads that are being prepared. In a forked child, those threads do not exist.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static PREPARING_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Has the calling thread use the generator, unless the process is exiting. Returns whether it may make handshakes.
pub(crate) fn prepare_thread() -> bool {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler touches only statics. Such handlers run before any library's destructors.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(note_exit) });
    PREPARING_COUNT.fetch_add(1, SeqCst);
    let is_ready = !IS_EXITING.load(SeqCst) && aws_lc_rs::rand::fill(&mut [0]).is_ok();
    PREPARING_COUNT.fetch_sub(1, SeqCst);
    is_ready
}

extern "C" fn note_exit() {
    IS_EXITING.store(true, SeqCst);
    let start = Instant::now();
    while PREPARING_COUNT.load(SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Is set for the copy of the test that exits.
    const IS_CHILD: &str = "OUTBOARD_TEST_EXITING";

    /// Destructors with a priority run after those without one, such as aws-lc's.
    #[used]
    #[unsafe(link_section = ".fini_array.00101")]
    static LAST_DESTRUCTOR: extern "C" fn() = start_a_thread;

    extern "C" fn start_a_thread() {
        if std::env::var_os(IS_CHILD).is_some() {
            println!("may make handshakes: {:?}", std::thread::spawn(prepare_thread).join());
        }
    }

    #[test]
    fn a_thread_that_starts_during_an_exit_does_not_abort_the_process() {
        assert!(prepare_thread());
        if std::env::var_os(IS_CHILD).is_some() {
            return;
        }
        let mut child = Command::new("timeout");
        child.arg("20").arg(std::env::current_exe().unwrap()).arg("a_thread_that_starts_during_an_exit");
        let ended = child.env(IS_CHILD, "1").output().unwrap();
        assert!(ended.status.success(), "{ended:?}");
        assert!(ended.stdout.ends_with(b"may make handshakes: Ok(false)\n"), "{ended:?}");
    }
}
