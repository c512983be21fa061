//! Each device's primary context. Its handle stays the same however often it is released or reset.

use std::sync::atomic::Ordering::*;

use outboard_protocol::calls::ContextKind;

use super::life;
use crate::device::device;
use crate::prelude::*;

impl Client {
    /// A context in which to ask about a device: the current one if it is there, else the primary one.
    pub fn context_on(&mut self, ordinal: CUdevice) -> Outcome<&'static Context> {
        let primary = device(ordinal)?.primary;
        if let Some(context) = current().ok().filter(|context| context.ordinal == ordinal) {
            return Ok(context);
        }
        if !primary.alive.load(Acquire) {
            self.unlocked(|| {
                let _life = primary.life.lock();
                life::start(primary, ContextKind::Primary)
            })?;
        }
        Ok(primary)
    }
}

pub fn retain(out: &mut Id, ordinal: CUdevice) -> Outcome {
    let context = device(ordinal)?.primary;
    let _life = context.life.lock();
    life::start(context, ContextKind::Primary)?;
    lock()?.record(context.id)?.retained += 1;
    context.active.store(true, Release);
    *out = context.id;
    Ok(())
}

pub fn release(ordinal: CUdevice) -> Outcome {
    let context = device(ordinal)?.primary;
    let _life = context.life.lock();
    let mut client = lock()?;
    let record = client.record(context.id)?;
    record.retained = record.retained.checked_sub(1).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    let last = record.retained == 0;
    drop(client);
    if last { life::stop(context) } else { Ok(()) }
}

/// The first version lets a context be released that nobody retains.
pub fn release_v1(ordinal: CUdevice) -> Outcome {
    release(ordinal).or_else(|error| if error == CUDA_ERROR_INVALID_CONTEXT { Ok(()) } else { Err(error) })
}

pub fn reset(ordinal: CUdevice) -> Outcome {
    let context = device(ordinal)?.primary;
    let _life = context.life.lock();
    context.flags.store(0, Relaxed);
    life::stop(context)
}

pub fn set_flags(ordinal: CUdevice, flags: u32) -> Outcome {
    let context = device(ordinal)?.primary;
    life::check_flags(flags).map(|()| context.flags.store(flags, Relaxed))
}

pub fn state(ordinal: CUdevice, flags: &mut u32, active: &mut i32) -> Outcome {
    let context = device(ordinal)?.primary;
    (*flags, *active) = (context.flags.load(Relaxed), context.active.load(Acquire).into());
    Ok(())
}
