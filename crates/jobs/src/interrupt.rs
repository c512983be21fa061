//! Ctrl-C and SIGTERM while a job runs.

use std::io;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Calls `on_first` with the first SIGINT or SIGTERM, on a thread of its own.
///
/// A second signal ends this process at once. The processes that clean up after it then end its tasks.
pub fn on_interrupt(on_first: impl FnOnce(i32) + Send + 'static) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            on_first(signal);
        }
        for signal in signals.forever() {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
    Ok(())
}
