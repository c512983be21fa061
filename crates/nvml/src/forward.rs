//! Getters that NVIDIA's library answers on the server. An answer is checked in full before any of it is written.

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{FIELDS, Getter, MAX_ITEMS, Param, Read, Reading, versioned_len};

use crate::machine::{Device, machine};
use crate::outputs::{get, put_bytes, require};
use crate::{Outcome, card};

/// `arguments` are those of the call `name`, each widened to 64 bits.
pub unsafe fn call(name: &str, arguments: &[u64]) -> Outcome {
    let (machine, getter) = (machine()?, Getter::find(name).ok_or(NVML_ERROR_NOT_SUPPORTED)?);
    let (mut numbers, mut devices) = (Vec::new(), Vec::new());
    // Each output's kind, its address, and the room there in bytes.
    let mut outputs: Vec<(Param, *mut u8, usize)> = Vec::new();
    let mut items = 0;
    for (at, (&param, &argument)) in getter.params.iter().zip(arguments).enumerate() {
        let (pointer, words_at) = (argument as *mut u8, argument as *const u32);
        match param {
            Param::Device => {
                let device = machine.device(pointer.cast())?;
                numbers.push(device.gpu.into());
                devices.push(device);
            }
            Param::Number => numbers.push(argument),
            Param::TextRoom => {}
            Param::Text => {
                let room = arguments.get(at + 1).map_or(NVML_GSP_FIRMWARE_VERSION_BUF_SIZE, |room| *room as u32);
                outputs.push((param, pointer, room as usize));
            }
            Param::Out { len_bytes } => outputs.push((param, pointer, len_bytes)),
            Param::Versioned { words, len_bytes } => {
                // SAFETY: the program's structure, which starts with its version.
                let claimed = versioned_len(unsafe { get(words_at)? }, words, len_bytes);
                outputs.push((param, pointer, claimed.ok_or(NVML_ERROR_ARGUMENT_VERSION_MISMATCH)?));
                for word in 0..words {
                    // SAFETY: the size that the structure claims holds these words.
                    numbers.push(unsafe { get(words_at.add(word))? }.into());
                }
            }
            Param::Count => {
                // SAFETY: the program's count.
                items = unsafe { get(words_at)? } as usize;
                numbers.extend([items as u64, u64::from(arguments[at + 1] != 0)]);
                outputs.push((param, pointer, 4));
            }
            Param::List { item_bytes } => outputs.push((param, pointer, items * item_bytes)),
        }
    }
    // Several getters let the program leave out one of two outputs.
    if outputs.iter().all(|(_, pointer, _)| pointer.is_null()) {
        return Err(NVML_ERROR_INVALID_ARGUMENT);
    }
    let reading = read(&devices, Read { call: name.into(), numbers })?;
    if ![NVML_SUCCESS, NVML_ERROR_INSUFFICIENT_SIZE].contains(&reading.result) {
        return Err(reading.result);
    }
    let values = fit(&outputs, reading.outputs)?;
    for ((param, pointer, _), bytes) in outputs.into_iter().zip(values).filter(|((_, to, _), _)| !to.is_null()) {
        if reading.result == NVML_SUCCESS || param == Param::Count {
            // SAFETY: `fit` has checked the bytes against the room that the program gave.
            unsafe { put_bytes(pointer, &bytes)? };
        }
    }
    if reading.result == NVML_SUCCESS { Ok(()) } else { Err(reading.result) }
}

/// The bytes to write for each output, if they all fit.
fn fit(outputs: &[(Param, *mut u8, usize)], mut values: Vec<Vec<u8>>) -> Outcome<Vec<Vec<u8>>> {
    if outputs.len() != values.len() {
        return Err(NVML_ERROR_UNKNOWN);
    }
    for (&(param, _, room), bytes) in outputs.iter().zip(&mut values) {
        match param {
            Param::Text if bytes.len() < room => bytes.push(0),
            Param::Text => return Err(NVML_ERROR_INSUFFICIENT_SIZE),
            Param::List { .. } if bytes.len() <= room => {}
            _ if bytes.len() == room => {}
            _ => return Err(NVML_ERROR_UNKNOWN),
        }
    }
    Ok(values)
}

/// Asks the server of `devices`, or the first one for a call without a device.
fn read(devices: &[&Device], read: Read) -> Outcome<Reading> {
    let index = devices.first().map_or(0, |device| device.server);
    let server = &machine()?.servers[index];
    if server.description.driver.is_some() && devices.iter().all(|device| device.server == index) {
        return server.ask(&read);
    }
    let known = card::answer(devices, &read).ok_or(NVML_ERROR_NOT_SUPPORTED)?;
    Ok(Reading { result: NVML_SUCCESS, outputs: vec![known] })
}

pub unsafe fn fields(handle: nvmlDevice_t, count: i32, values: *mut nvmlFieldValue_t) -> Outcome {
    let device = machine()?.device(handle)?;
    require(values)?;
    let count = usize::try_from(count).map_err(|_| NVML_ERROR_INVALID_ARGUMENT)?;
    // SAFETY: the program's array, of the length that it gave.
    for values in unsafe { std::slice::from_raw_parts_mut(values, count) }.chunks_mut(MAX_ITEMS) {
        let wanted = values.iter().flat_map(|value| [value.fieldId, value.scopeId]);
        let numbers = std::iter::once(device.gpu).chain(wanted).map(u64::from).collect();
        match read(&[device], Read { call: FIELDS.into(), numbers }) {
            Ok(Reading { result: NVML_SUCCESS, outputs }) => {
                let bytes = outputs.first().filter(|bytes| bytes.len() == size_of_val(values));
                // SAFETY: the lengths are equal, and a field is only numbers.
                unsafe { put_bytes(values.as_mut_ptr().cast(), bytes.ok_or(NVML_ERROR_UNKNOWN)?)? };
            }
            Err(NVML_ERROR_NOT_SUPPORTED) => values.iter_mut().for_each(|value| {
                let (id, scope) = (value.fieldId, value.scopeId);
                *value = nvmlFieldValue_t::default();
                (value.fieldId, value.scopeId, value.nvmlReturn) = (id, scope, NVML_ERROR_NOT_SUPPORTED);
            }),
            Ok(Reading { result, .. }) | Err(result) => return Err(result),
        }
    }
    Ok(())
}
