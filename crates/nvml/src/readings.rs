//! Having NVIDIA's NVML on a server answer a getter.

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{Read, Reading};
use zerocopy::FromBytes;

use crate::derived;
use crate::machine::{self, Device};
use crate::outcome::Outcome;

/// Sends `request` to the server of `devices`, or to the first server if the getter has no device.
///
/// The answer is derived instead if that server has no NVML, or if the devices are on different servers.
pub fn read(devices: &[&Device], request: &Read) -> Outcome<Reading> {
    let server = match devices.first() {
        Some(device) => &device.place().server,
        None => &machine::current()?.devices[0].place().server,
    };
    let are_on_one_server = devices.iter().all(|device| device.shares_server_with(devices[0]));
    if server.description.driver.is_some() && are_on_one_server {
        return server.ask(request);
    }
    let output = derived::answer(devices, request).ok_or(NVML_ERROR_NOT_SUPPORTED)?;
    Ok(Reading { result: NVML_SUCCESS, outputs: vec![output] })
}

/// Calls a getter whose parameters are `devices`, then `arguments`, and then one output. Returns the output's bytes.
pub fn read_bytes(call: &str, devices: &[&Device], arguments: &[u32]) -> Outcome<Vec<u8>> {
    let indexes = devices.iter().map(|device| device.place().index);
    let numbers = indexes.chain(arguments.iter().copied()).map(u64::from).collect();
    let reading = read(devices, &Read { call: call.into(), numbers })?;
    if reading.result != NVML_SUCCESS {
        return Err(reading.result);
    }
    let [output] = reading.outputs.try_into().map_err(|_| NVML_ERROR_UNKNOWN)?;
    Ok(output)
}

/// Does what [`read_bytes`] does, for an output of the type `T`.
pub fn read_value<T: FromBytes>(call: &str, devices: &[&Device], arguments: &[u32]) -> Outcome<T> {
    let bytes = read_bytes(call, devices, arguments)?;
    T::read_from_bytes(&bytes).map_err(|_| NVML_ERROR_UNKNOWN)
}
