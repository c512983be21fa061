//! Memsets.

use crate::order::Scope;
use crate::prelude::*;
use crate::remote::Forward;

pub trait Element: Flat {
    fn line(to: u64, value: Self, count: usize) -> Forward<'static>;
    fn plane(to: u64, pitch: usize, value: Self, width: usize, height: usize) -> Forward<'static>;
}

macro_rules! elements {
    ($($ty:ty: $line:ident, $plane:ident;)*) => {$(
        impl Element for $ty {
            fn line(to: u64, value: $ty, count: usize) -> Forward<'static> {
                remote::$line(to, value, count, ())
            }
            fn plane(to: u64, pitch: usize, value: $ty, width: usize, height: usize) -> Forward<'static> {
                remote::$plane(to, pitch, value, width, height, ())
            }
        }
    )*};
}

elements! {
    u8: cuMemsetD8Async, cuMemsetD2D8Async;
    u16: cuMemsetD16Async, cuMemsetD2D16Async;
    u32: cuMemsetD32Async, cuMemsetD2D32Async;
}

/// With no stream, it is ordered in the default stream, and blocks if the program can see the memory.
fn fill<T: Element>(address: u64, pitch: usize, value: T, width: usize, height: usize, stream: Option<Id>) -> Outcome {
    let mut client = lock()?;
    let lane = client.work_lane(stream.unwrap_or_default())?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    let row_bytes = width.checked_mul(size_of::<T>()).filter(|row| height == 1 || *row <= pitch);
    let len = row_bytes
        .and_then(|row| pitch.checked_mul(height - 1)?.checked_add(row))
        .ok_or(CUDA_ERROR_INVALID_VALUE)? as u64;
    let end = address.checked_add(len).ok_or(CUDA_ERROR_INVALID_VALUE)?;
    require((address as usize | if height > 1 { pitch } else { 0 }).is_multiple_of(size_of::<T>()))?;

    let on_host = client
        .host
        .find(address)
        .map(|(region, offset)| (region.device_address + offset, client.host.covers(region, offset, len)));
    let (to, fits) = match on_host {
        Some(found) => found,
        None if client.memory.find(address).is_some() => (address, client.memory.covers(&(address..end))),
        None => (address, client.locate_in_driver(lane.context, address)?.is_some_and(|range| end <= range.end)),
    };
    require(fits)?;
    client.restore_graph_allocation(address)?;
    if on_host.is_some() {
        client.reach_address(lane.context.session, address)?;
        client.step_before(lane)?;
    }
    let call = if height == 1 { T::line(to, value, width) } else { T::plane(to, pitch, value, width, height) };
    call.queue(&mut client, lane.target())?;
    if (on_host.is_some() || client.order.strict) && stream.is_none() {
        client.synchronize(Scope::Stream(lane))
    } else {
        Ok(())
    }
}

pub fn line<T: Element>(to: u64, value: T, count: usize) -> Outcome {
    fill(to, 0, value, count, 1, None)
}

pub fn line_async<T: Element>(to: u64, value: T, count: usize, stream: Id) -> Outcome {
    fill(to, 0, value, count, 1, Some(stream))
}

pub fn plane<T: Element>(to: u64, pitch: usize, value: T, width: usize, height: usize) -> Outcome {
    fill(to, pitch, value, width, height, None)
}

pub fn plane_async<T: Element>(to: u64, pitch: usize, value: T, width: usize, height: usize, stream: Id) -> Outcome {
    fill(to, pitch, value, width, height, Some(stream))
}
