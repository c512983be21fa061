//! What ends a job early: Ctrl-C, SIGTERM and `outboard jobs cancel`.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How often a job looks for a request to cancel it.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Why a job is to end early.
#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    /// The job's command got this signal.
    Signal(i32),
    /// Another command has cancelled the job.
    Cancelled,
}

impl Interruption {
    /// Returns the word for a job or a task that has ended in this way.
    pub fn word(self) -> &'static str {
        match self {
            Interruption::Signal(_) => "interrupted",
            Interruption::Cancelled => "cancelled",
        }
    }
}

/// Calls `notify` at the first SIGINT or SIGTERM, and when the file `cancel_request` appears, on threads of its own.
///
/// A second signal ends this process at once. The processes that clean up after it then end its tasks.
pub fn on_interrupt(cancel_request: PathBuf, notify: impl Fn(Interruption) + Clone + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let notify_of_signal = notify.clone();
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            notify_of_signal(Interruption::Signal(signal));
        }
        for signal in signals.forever() {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
    std::thread::spawn(move || {
        while !cancel_request.exists() {
            std::thread::sleep(CANCEL_POLL_INTERVAL);
        }
        notify(Interruption::Cancelled);
    });
    Ok(())
}
