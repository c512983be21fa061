//! Opens a session: client and worker agree on a range of addresses that both can reserve.

use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_link::{Link, SHARED_FILE_BYTES};
use outboard_protocol::calls::{self, Notice, OutgoingCall, Route, Welcome, frame};

use crate::stats::{self, WaitCost};
use crate::sys::addresses::Claim;
use crate::transport::inbox::Inbox;
use crate::transport::outbox::Outbox;
use crate::transport::receiver::{self, NoticeHandler};
use crate::transport::session::{Session, SessionAddresses};

/// A worker answers as soon as its driver has started, which is slow on a machine with many GPUs.
const GREETING_TIMEOUT: Duration = Duration::from_secs(120);

/// Card mirrors get this part of the device addresses.
const MIRRORS_DIVISOR: u64 = 8;

/// Returns the ranges to try, each as its base and the length of its part for device memory.
///
/// The first lie far from where Linux puts things. Smaller ones follow, for many sessions or a driver with less room.
/// Then come ranges for kernels with 39-bit addresses, and last for a worker that has a limit on address space.
fn candidates() -> impl Iterator<Item = (u64, u64)> {
    let series = |base: u64, len: u64, count: u64| (0..count).map(move |index| (base + index * 2 * len, len));
    series(0x2000_0000_0000, 1 << 43, 3)
        .chain(series(0x0200_0000_0000, 1 << 39, 30))
        .chain(series(0x10_0000_0000, 1 << 36, 2))
        .chain((30..36).rev().map(|bits| (0x50_0000_0000 + (2 << bits), 1 << bits)))
}

/// Proposes one range. Returns `None` if the worker cannot reserve it.
fn greet(link: &mut Link, hello: calls::Hello) -> Result<Option<Welcome>, String> {
    let start = Instant::now();
    let mut bytes = Vec::new();
    let call = OutgoingCall { route: Route { wants_reply: true, ..Default::default() }, request: &hello.into() };
    frame::begin(&call, &mut bytes).map_err(|error| error.to_string())?;
    link.writer.send(&[&bytes]).map_err(|closed| closed.to_string())?;
    while start.elapsed() < GREETING_TIMEOUT {
        let Some(frame) = link.reader.try_next().map_err(|closed| closed.to_string())? else {
            link.handle.sleep(Some(Duration::from_secs(1)));
            continue;
        };
        let (notice, payload_at) = receiver::read_notice(&frame, &mut bytes).map_err(|error| error.to_string())?;
        bytes.resize(frame.len_bytes() - payload_at, 0);
        frame.read(payload_at, &mut bytes);
        stats::count_wait(start.elapsed(), WaitCost::RoundTrip);
        let Notice::Reply { result: CUDA_SUCCESS, .. } = notice else { return Ok(None) };
        return frame::decode(&mut &bytes[..]).map(Some).map_err(|error| error.to_string());
    }
    Err("its worker did not answer; look at the server's log".into())
}

/// Greets a worker, and returns the outbox of the new session. An error is a line for the user.
pub fn open(number: usize, opened: outboard_pool::Session, handler: Box<dyn NoticeHandler>) -> Result<Outbox, String> {
    let outboard_pool::Session { mut link, server, .. } = opened;
    let explain = |cause: &str| format!("cannot use the GPUs at {server}: {cause}");
    let mut call_count = 0;
    for (base, device_bytes) in candidates() {
        let host_bytes = device_bytes.min(SHARED_FILE_BYTES);
        let host = base + device_bytes..base + device_bytes + host_bytes;
        let mirrors = host.start - device_bytes / MIRRORS_DIVISOR..host.start;
        let device = base..mirrors.start;
        let Some(claim) = Claim::new(base..host.end) else { continue };
        call_count += 1;
        let hello = calls::Hello { session: number as u8, base, device_bytes, host_bytes };
        let Some(mut welcome) = greet(&mut link, hello).map_err(|cause| explain(&cause))? else { continue };
        log::debug!("session {number} is open at {server}, with addresses from {base:#x}");

        let cached_samples = welcome.cached.take();
        let addresses = SessionAddresses { device, mirrors, host, claim };
        let inbox = Inbox::new(server.clone());
        let session = Session::start(number, welcome, addresses, inbox, link, handler)
            .map_err(|_| explain("cannot start a thread"))?;
        return Ok(Outbox::new(session, call_count, cached_samples));
    }
    Err(explain("no range of addresses is free at both ends; raise the server's limit on address space (ulimit -v)"))
}
