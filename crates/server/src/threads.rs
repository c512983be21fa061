//! Starting the server's threads. None is ever joined, and one that panics ends only its own connection or session.

/// Starts a named thread. Unlike `std::thread::spawn`, this returns an error when threads have run out.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work)?;
    Ok(())
}
