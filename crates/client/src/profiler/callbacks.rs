//! CUPTI's callback interface: the one subscriber, and the driver calls that it wants to hear of.

use std::collections::BTreeSet;

use parking_lot::RwLock;

use crate::profiler::results::{CuptiResult, Error, refuse};
use crate::sys::profiler_hooks::CallbackHook;
use crate::trace::listeners::Listener;

/// The domain of driver calls.
pub const DRIVER_DOMAIN: u32 = 1;
/// The domains that PyTorch and JAX subscribe to by default and can do without, and in which nothing is ever reported:
/// the life of resources, and CUPTI's own errors.
const SILENT_DOMAINS: [u32; 2] = [3, 6];
/// The subscriber's handle. Profilers only compare it with null.
const HANDLE: u64 = 0x10;

struct Subscriber {
    hook: CallbackHook,
    /// Whether the whole domain was last switched on.
    wants_all: bool,
    /// The functions that have since been switched the other way.
    exceptions: BTreeSet<u32>,
}

static SUBSCRIBER: RwLock<Option<Subscriber>> = RwLock::new(None);

/// Makes a function of the profiler the subscriber, and returns its handle.
pub fn subscribe(hook: CallbackHook) -> CuptiResult<u64> {
    let mut subscriber = SUBSCRIBER.write();
    if subscriber.is_some() {
        return Err(Error::MultipleSubscribers);
    }
    *subscriber = Some(Subscriber { hook, wants_all: false, exceptions: BTreeSet::new() });
    Ok(HANDLE)
}

/// Handles `cuptiUnsubscribe`.
pub fn unsubscribe(handle: u64) -> CuptiResult {
    SUBSCRIBER.write().take_if(|_| handle == HANDLE).ok_or(Error::InvalidParameter)?;
    Listener::Callbacks.switch(false);
    Ok(())
}

/// Forgets the subscriber, if there is one.
pub fn finalize() {
    let _ = unsubscribe(HANDLE);
}

/// Handles `cuptiEnableCallback`.
pub fn switch_one(is_on: u32, handle: u64, domain: u32, callback_id: u32) -> CuptiResult {
    change(is_on != 0, handle, domain, |subscriber| {
        if subscriber.wants_all == (is_on != 0) {
            subscriber.exceptions.remove(&callback_id);
        } else {
            subscriber.exceptions.insert(callback_id);
        }
    })
}

/// Handles `cuptiEnableDomain`.
pub fn switch_domain(is_on: u32, handle: u64, domain: u32) -> CuptiResult {
    change(is_on != 0, handle, domain, |subscriber| {
        subscriber.wants_all = is_on != 0;
        subscriber.exceptions.clear();
    })
}

fn change(is_on: bool, handle: u64, domain: u32, change: impl FnOnce(&mut Subscriber)) -> CuptiResult {
    let mut subscriber = SUBSCRIBER.write();
    let subscriber = subscriber.as_mut().filter(|_| handle == HANDLE).ok_or(Error::InvalidParameter)?;
    if domain == DRIVER_DOMAIN {
        change(subscriber);
        Listener::Callbacks.switch(subscriber.wants_all || !subscriber.exceptions.is_empty());
    } else if is_on && !SILENT_DOMAINS.contains(&domain) {
        return refuse(format_args!("CUPTI's callback domain {domain}"));
    }
    Ok(())
}

/// Returns the subscriber's function, if it wants to hear of a driver function.
pub fn hook_for(callback_id: u32) -> Option<CallbackHook> {
    if !Listener::Callbacks.is_on() {
        return None;
    }
    let subscriber = SUBSCRIBER.read();
    subscriber.as_ref().filter(|it| it.wants_all != it.exceptions.contains(&callback_id)).map(|it| it.hook)
}
