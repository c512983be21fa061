//! What CUDA's runtime and libraries ask through the driver's undocumented tables.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use md2::{Digest, Md2};
use outboard_abi::cuda::*;
use outboard_protocol::calls::{ContextId, StreamId};
use zerocopy::IntoBytes;

use crate::api::context::stack;
use crate::api::outputs::set_optional;
use crate::api::stream;
use crate::client::root::lock;
use crate::errors::Outcome;
use crate::objects::stream_life;
use crate::objects::streams::StreamHandle;
use crate::process::connected::{self, process};
use crate::process::context_storage::{ContextStorage, StorageDestructor};
use crate::process::ids::Handle;
use crate::sys::os;

const HANDSHAKE_KEY: u128 = 0x146addae53a9a752aa0841360bf55a9f;
/// The answers for runtimes whose version ends in 0 and in 1.
const FIXED_ANSWERS: [u128; 2] = [0x5c67cb031c184133e8d14c1faa83d38e, 0x5c67cb031c184118e8d14c1faa83d38e];

/// `words` are the driver's version, the runtime's, the process and the thread. `longs` are three addresses and the
/// time.
fn digest(words: [u32; 4], longs: [u64; 4], devices: impl Iterator<Item = ([u8; 16], [u32; 3])>) -> [u8; 16] {
    let keyed = |pad: u8| Md2::new().chain_update(HANDSHAKE_KEY.to_be_bytes().map(|byte| byte ^ pad));
    let mut inner = keyed(0x36).chain_update(words.as_bytes()).chain_update(longs.as_bytes());
    for (uuid, pci) in devices {
        inner.update(uuid);
        inner.update(pci.as_bytes());
    }
    keyed(0x5c).chain_update(inner.finalize()).finalize().into()
}

/// Returns the keyed hash by which a runtime checks that it talks to a driver.
///
/// The hash covers addresses and ids of this process, so it cannot be forwarded. `addresses` are those of the runtime's
/// table, of the handshake's table, and of the handshake's function.
pub fn handshake(version: u32, time: u64, addresses: [u64; 3]) -> Outcome<[u8; 16]> {
    if let Some(fixed) = FIXED_ANSWERS.get(version as usize % 10) {
        return Ok(fixed.to_be_bytes());
    }
    let process = process()?;
    let words = [process.driver_version as u32, version, std::process::id(), os::this_thread().0 as u32];
    let longs = [addresses[0], addresses[1], addresses[2], time];
    Ok(digest(words, longs, process.devices.iter().map(|device| (device.uuid, device.pci))))
}

/// Gives a primary context's handle without retaining it. The runtime asks for every device's, and uses few.
pub fn primary_handle(out: &mut Handle<ContextId>, ordinal: CUdevice) -> Outcome {
    *out = connected::primary_context(ordinal)?.id.into();
    Ok(())
}

/// Gives the profiler's switches. All are zero, which means that no profiler listens.
pub fn profiler_switches<const COUNT: usize>(out: &mut u64, count: &mut usize) -> Outcome {
    static SWITCHES: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
    *out = SWITCHES.as_ptr() as u64;
    *count = COUNT;
    Ok(())
}

/// A null or all-ones handle means the current context.
fn storage(context: u64) -> Outcome<&'static ContextStorage> {
    let id = if context == u64::MAX { None } else { Handle::from_bits(context).optional_id()? };
    Ok(&stack::named(id)?.storage)
}

/// Stores a runtime's value in a context.
pub fn store(context: u64, key: u64, value: u64, destructor: StorageDestructor) -> Outcome {
    storage(context)?.insert(key, value, destructor);
    Ok(())
}

/// Removes a runtime's value from a context.
pub fn remove_stored(context: u64, key: u64) -> Outcome {
    storage(context)?.remove(key)
}

/// Gives a runtime's value in a context.
pub fn look_up(out: &mut u64, context: u64, key: u64) -> Outcome {
    *out = storage(context)?.get(key)?;
    Ok(())
}

/// Tells whether a context is green, and if so its parent. For an ordinary context, the parent must be left alone.
pub fn context_kind(id: Option<ContextId>, is_green: &mut u32, parent: Option<&mut Handle<ContextId>>) -> Outcome {
    let context = stack::named(id)?;
    *is_green = context.green().is_some().into();
    if context.green().is_some() {
        set_optional(parent, connected::primary_context(context.ordinal())?.id.into());
    }
    Ok(())
}

/// Gives a context's unique id, or zero for a null handle.
pub fn context_id(id: Option<ContextId>, out: &mut u64) -> Outcome {
    *out = if id.is_some() { stack::named(id)?.unique_id.load(Acquire) } else { 0 };
    Ok(())
}

/// Gives the object behind a stream's handle. That is the stream's id, so that cuBLAS keeps a workspace for each
/// stream.
pub fn stream_object(_context: u64, handle: StreamHandle, out: &mut Handle<StreamId>, is_per_thread: u8) -> Outcome {
    let handle = if handle == StreamHandle::DEFAULT && is_per_thread != 0 { StreamHandle::PER_THREAD } else { handle };
    *out = stream_life::resolve(&mut lock()?, handle)?.id.into();
    Ok(())
}

/// Gives the unique id of what [`stream_object`] gave.
pub fn stream_id(_context: u64, object: StreamHandle, out: &mut u64) -> Outcome {
    stream::unique_id(object, out)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_digest_matches_one_that_runtimes_accept() {
        let longs = [0x7f0000001000, 0x7f0000002000, 0x7f0000003000, 1700000000];
        let device = (std::array::from_fn(|index| index as u8), [0, 0x3b, 0]);
        let digest = super::digest([13000, 12082, 1234, 0x12345678], longs, [device].into_iter());
        assert_eq!(u128::from_be_bytes(digest), 0x1dac362eb653fe60322ece56203a0bc5);
    }
}
