//! The values of `nvmlDeviceGetFieldValues`.

use std::mem::offset_of;

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::{FIELDS, MAX_ITEMS};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::machine::Device;
use crate::outcome::Outcome;
use crate::readings;

/// What the program fills in to ask for a field.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FieldId {
    field: u32,
    scope: u32,
}

/// An `nvmlFieldValue_t`, with its union as a number, so that it can be read from bytes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FieldValue {
    id: FieldId,
    timestamp: i64,
    latency_micros: i64,
    value_type: u32,
    result: nvmlReturn_t,
    value: u64,
}

const _: () = {
    assert!(size_of::<FieldValue>() == size_of::<nvmlFieldValue_t>());
    assert!(offset_of!(FieldId, scope) == offset_of!(nvmlFieldValue_t, scopeId));
    assert!(offset_of!(FieldValue, result) == offset_of!(nvmlFieldValue_t, nvmlReturn));
};

/// Returns a value for each of `ids`. On a GPU without NVIDIA's NVML, each value says that it is not supported.
pub fn read(device: &Device, ids: &[FieldId]) -> Outcome<Vec<FieldValue>> {
    let mut values = Vec::new();
    for batch in ids.chunks(MAX_ITEMS) {
        let arguments: Vec<u32> = batch.iter().flat_map(|id| [id.field, id.scope]).collect();
        match readings::read_bytes(FIELDS, &[device], &arguments) {
            Ok(bytes) if bytes.len() == batch.len() * size_of::<FieldValue>() => {
                values.extend(bytes.chunks_exact(size_of::<FieldValue>()).flat_map(FieldValue::read_from_bytes));
            }
            Ok(_) => return Err(NVML_ERROR_UNKNOWN),
            Err(result @ NVML_ERROR_NOT_SUPPORTED) => {
                values.extend(batch.iter().map(|&id| FieldValue { id, result, ..FieldValue::default() }));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(values)
}
