//! Lets the GPU reach host memory, once a kernel may have been told of it.

use std::sync::LazyLock;

use outboard_protocol::calls::{self, PinnedPages};

use crate::errors::{Outcome, warn_once};
use crate::hostmem::mirrors::HasHostMemory;
use crate::hostmem::regions::{self, GpuAccess};
use crate::ordering::host_writes::ANY_ADDRESS;
use crate::stats::WaitCost;
use crate::transport::session::Session;

/// The environment variable with which the user has all host memory exposed from the start.
const SETTING: &str = "OUTBOARD_HOST_MEMORY";

/// Whether the user wants all host memory exposed from the start.
pub fn is_wanted_for_all() -> bool {
    static IS_WANTED: LazyLock<bool> = LazyLock::new(|| std::env::var(SETTING).is_ok_and(|value| value == "all"));
    *IS_WANTED
}

/// Tells the user what may have caused an illegal address.
pub fn explain_fault() {
    if regions::any_is_unexposed() {
        warn_once(format_args!(
            "a kernel used an address that the GPU cannot reach; if that was pinned host memory which it \
             found through a stored pointer, set {SETTING}=all"
        ));
    }
}

/// If an address is in host memory of this session, lets the GPU reach that memory from now on.
pub fn expose(lock: &mut impl HasHostMemory, session: &Session, address: u64) -> Outcome {
    let Some((region, _)) = lock.host().regions.find(address) else { return Ok(()) };
    if region.access != GpuAccess::None || region.context.session.number != session.number {
        return Ok(());
    }
    let region = region.clone();
    log::debug!("keeping {} bytes of host memory at {:#x} in step", region.len_bytes, region.address);
    let words = region.device_words();
    let request = calls::Pin { address: words.start, len_bytes: words.end - words.start, pages: PinnedPages::Mirrored };
    // A server that has no room must refuse this call, and not the context's later work. The lock stays held during the
    // wait, so that no other thread finds the region half made.
    lock.queue().send(region.context.target().replying(), request)?.reply(WaitCost::RoundTrip)?.result?;

    let range = region.range();
    let writers = lock.queue().host_writes.find_writers(&range);
    let downloads = Vec::from_iter(writers.filter(|(_, written)| *written != ANY_ADDRESS).map(|(fence, _)| *fence));
    lock.host().of(session).downloads.extend(downloads);
    lock.host().add_mirrored(region);
    Ok(())
}

/// Lets the GPU reach the host memory whose addresses are among a kernel's parameters.
pub fn expose_params(lock: &mut impl HasHostMemory, session: &Session, params: &[u8]) -> Outcome {
    if !regions::any_is_unexposed() {
        return Ok(());
    }
    let (words, _) = params.as_chunks();
    for word in words.iter().map(|word| u64::from_ne_bytes(*word)) {
        if session.addresses.host.contains(&word) {
            expose(lock, session, word)?;
        }
    }
    Ok(())
}
