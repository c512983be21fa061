//! Doing several slow things at the same time, without an async runtime.

use std::thread;

/// Runs `work` for all `items` at the same time, and returns the results in the order of the items.
///
/// The calling thread takes the first item, and any item for which no thread can be started. No thread outlives the
/// call.
pub fn at_once<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let Some((first, rest)) = items.split_first() else { return Vec::new() };
    let work = &work;
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for item in rest {
            threads.push(thread::Builder::new().spawn_scoped(scope, move || work(item)));
        }
        let mut results = vec![work(first)];
        for (item, thread) in rest.iter().zip(threads) {
            let result = match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(_) => work(item),
            };
            results.push(result);
        }
        results
    })
}

/// Whether the calling thread is the only one of its process. If so, that holds until this thread starts another.
pub fn is_only_thread() -> std::io::Result<bool> {
    Ok(std::fs::read_dir("/proc/self/task")?.count() == 1)
}
