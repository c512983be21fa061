//! Calls of the getters that NVIDIA's NVML answers on the server. An answer is checked in full before any of it is
//! written.

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{Getter, Param, Read, versioned_len};

use super::pointers::{BytesOut, In};
use crate::machine::{self, Device};
use crate::outcome::Outcome;
use crate::readings;

/// One call of a getter, with its inputs read. It must not outlive the program's call.
pub struct GetterCall {
    devices: Vec<&'static Device>,
    request: Read,
    outputs: Vec<Output>,
}

/// A parameter that the getter writes.
struct Output {
    param: Param,
    buffer: BytesOut,
}

impl GetterCall {
    /// Reads the inputs of a call of the getter `name`.
    ///
    /// # Safety
    /// `arguments` must be the call's own, each widened to 64 bits. Each pointer among them must be null, or valid
    /// for as much as the getter's documentation says.
    pub unsafe fn new(name: &str, arguments: &[u64]) -> Outcome<GetterCall> {
        let machine = machine::current()?;
        let getter = Getter::find(name).ok_or(NVML_ERROR_NOT_SUPPORTED)?;
        let mut devices = Vec::new();
        let mut numbers = Vec::new();
        let mut outputs = Vec::new();
        let mut list_room = 0;
        for (position, (&param, &argument)) in getter.params.iter().zip(arguments).enumerate() {
            let next_argument = arguments.get(position + 1).copied();
            let words = argument as *const u32;
            let room_bytes = match param {
                Param::Device => {
                    let device = machine.device(argument as nvmlDevice_t)?;
                    numbers.push(device.place().index.into());
                    devices.push(device);
                    continue;
                }
                Param::Number => {
                    numbers.push(argument);
                    continue;
                }
                Param::TextRoom => continue,
                // The one text that no length follows is the version of the GSP's firmware.
                Param::Text => next_argument.map_or(NVML_GSP_FIRMWARE_VERSION_BUF_SIZE, |room| room as u32) as usize,
                Param::Out { len_bytes } => len_bytes,
                Param::Versioned { words: input_words, len_bytes } => {
                    // SAFETY: the caller guarantees the structure, which starts with its version.
                    let version = unsafe { In::new(words) }.read()?;
                    let claimed_bytes = versioned_len(version, input_words, len_bytes);
                    let claimed_bytes = claimed_bytes.ok_or(NVML_ERROR_ARGUMENT_VERSION_MISMATCH)?;
                    for index in 0..input_words {
                        // SAFETY: the caller guarantees the size that the structure claims, which holds these words.
                        let word = unsafe { In::new(words.add(index)) }.read()?;
                        numbers.push(word.into());
                    }
                    claimed_bytes
                }
                Param::Count => {
                    // SAFETY: the caller guarantees the count.
                    list_room = unsafe { In::new(words) }.read()? as usize;
                    let has_list = next_argument.is_some_and(|list| list != 0);
                    numbers.extend([list_room as u64, u64::from(has_list)]);
                    size_of::<u32>()
                }
                Param::List { item_bytes } => list_room * item_bytes,
            };
            // SAFETY: the room is that of the parameter's type, or what the program gave, so the caller guarantees it.
            let buffer = unsafe { BytesOut::new(argument as *mut u8, room_bytes) };
            outputs.push(Output { param, buffer });
        }
        Ok(GetterCall { devices, request: Read { call: name.into(), numbers }, outputs })
    }

    /// Has the server make the call, and writes the outputs.
    pub fn forward(self) -> Outcome {
        // Several getters let the program leave out one of two outputs, but not both.
        if self.outputs.iter().all(|output| output.buffer.is_null()) {
            return Err(NVML_ERROR_INVALID_ARGUMENT);
        }
        let reading = readings::read(&self.devices, &self.request)?;
        if ![NVML_SUCCESS, NVML_ERROR_INSUFFICIENT_SIZE].contains(&reading.result) {
            return Err(reading.result);
        }
        if reading.outputs.len() != self.outputs.len() {
            return Err(NVML_ERROR_UNKNOWN);
        }
        let mut values = Vec::new();
        for (output, bytes) in self.outputs.iter().zip(reading.outputs) {
            values.push(output.fit(bytes)?);
        }

        let succeeded = reading.result == NVML_SUCCESS;
        for (output, bytes) in self.outputs.iter().zip(values) {
            // A program whose list is too short still learns how long the list must be.
            if !output.buffer.is_null() && (succeeded || output.param == Param::Count) {
                output.buffer.write(&bytes)?;
            }
        }
        if succeeded { Ok(()) } else { Err(reading.result) }
    }
}

impl Output {
    /// Returns what to write for the server's `bytes`, if their length is right for this output.
    fn fit(&self, mut bytes: Vec<u8>) -> Outcome<Vec<u8>> {
        let room_bytes = self.buffer.room_bytes();
        match self.param {
            Param::Text if bytes.len() < room_bytes => bytes.push(0),
            Param::Text => return Err(NVML_ERROR_INSUFFICIENT_SIZE),
            Param::List { .. } if bytes.len() <= room_bytes => {}
            _ if bytes.len() == room_bytes => {}
            _ => return Err(NVML_ERROR_UNKNOWN),
        }
        Ok(bytes)
    }
}
