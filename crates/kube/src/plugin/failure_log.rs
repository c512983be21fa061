//! Logging the failures of something that is tried again and again.

use anyhow::Result;
use parking_lot::Mutex;

/// Logs a failure, unless the try before failed in the same way.
#[derive(Default)]
pub struct FailureLog {
    last_failure: Mutex<Option<String>>,
}

impl FailureLog {
    /// Takes the result of one try.
    pub fn record(&self, result: &Result<()>) {
        let failure = result.as_ref().err().map(|error| format!("{error:#}"));
        let mut last_failure = self.last_failure.lock();
        if let Some(text) = &failure
            && failure != *last_failure
        {
            log::warn!("{text}");
        }
        *last_failure = failure;
    }
}
