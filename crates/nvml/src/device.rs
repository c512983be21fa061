//! Finding devices, and their names and ids, which are those that CUDA gives.

use std::ffi::c_char;

use outboard_abi::nvml::*;
use outboard_base::units::show_uuid;

use crate::machine::{Device, device, machine};
use crate::outputs::{check_version, field, get, get_text, put, put_text, require, version};
use crate::{Outcome, forward};

pub unsafe fn count(count: *mut u32) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(count, machine()?.devices.len() as u32) }
}

pub unsafe fn by_index(index: u32, handle: *mut nvmlDevice_t) -> Outcome {
    let device = machine()?.devices.get(index as usize).ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
    // SAFETY: the program's pointer.
    unsafe { put(handle, device.handle()) }
}

unsafe fn find(handle: *mut nvmlDevice_t, wanted: impl Fn(&Device) -> bool) -> Outcome {
    let mut devices = machine()?.devices.iter();
    require(handle)?;
    // SAFETY: the program's pointer.
    unsafe { put(handle, devices.find(|device| wanted(device)).ok_or(NVML_ERROR_NOT_FOUND)?.handle()) }
}

/// Reads `[domain:]bus:device[.function]`.
fn parse_pci(text: &str) -> Option<[u32; 3]> {
    let (place, function) = text.split_once('.').unwrap_or((text, "0"));
    let parts = place.split(':').chain([function]).map(|part| u32::from_str_radix(part, 16).ok());
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, device, 0] => Some([domain, bus, device]),
        [bus, device, 0] => Some([0, bus, device]),
        _ => None,
    }
}

pub unsafe fn by_pci(text: *const c_char, handle: *mut nvmlDevice_t) -> Outcome {
    machine()?;
    // SAFETY: the program's pointers.
    unsafe {
        let pci = parse_pci(&get_text(text)?).ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
        find(handle, |device| device.pci == pci)
    }
}

pub unsafe fn by_uuid(text: *const c_char, handle: *mut nvmlDevice_t) -> Outcome {
    machine()?;
    // SAFETY: the program's pointers.
    unsafe {
        let text = get_text(text)?;
        find(handle, |device| show_uuid(&device.uuid).eq_ignore_ascii_case(&text))
    }
}

pub unsafe fn by_versioned_uuid(uuid: *const nvmlUUID_t, handle: *mut nvmlDevice_t) -> Outcome {
    machine()?;
    // SAFETY: the program's pointers. Both members of the union are bytes, and the text gets a final zero.
    unsafe {
        check_version(uuid, 1)?;
        let mut uuid = get(uuid)?;
        uuid.value.str_[40] = 0;
        match uuid.type_ {
            NVML_UUID_TYPE_ASCII => by_uuid(uuid.value.str_.as_ptr(), handle),
            NVML_UUID_TYPE_BINARY => find(handle, |device| device.uuid == uuid.value.bytes),
            _ => Err(NVML_ERROR_INVALID_ARGUMENT),
        }
    }
}

pub unsafe fn by_serial(text: *const c_char, handle: *mut nvmlDevice_t) -> Outcome {
    machine()?;
    let serial = |device: &Device| {
        let mut text = [0; NVML_DEVICE_SERIAL_BUFFER_SIZE as usize];
        let arguments = [device.handle() as u64, text.as_mut_ptr() as u64, text.len() as u64];
        // SAFETY: a buffer of the length that is given.
        unsafe { forward::call("nvmlDeviceGetSerial", &arguments).and_then(|()| get_text(text.as_ptr())) }
    };
    // SAFETY: the program's pointers.
    unsafe {
        let wanted = Ok(get_text(text)?);
        find(handle, |device| serial(device) == wanted)
    }
}

pub unsafe fn index(handle: nvmlDevice_t, index: *mut u32) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(index, device(handle)?.index) }
}

pub unsafe fn name(handle: nvmlDevice_t, text: *mut c_char, room: u32) -> Outcome {
    // SAFETY: the program's buffer.
    unsafe { put_text(text, room, device(handle)?.card.name.as_bytes()) }
}

pub unsafe fn uuid(handle: nvmlDevice_t, text: *mut c_char, room: u32) -> Outcome {
    // SAFETY: the program's buffer.
    unsafe { put_text(text, room, show_uuid(&device(handle)?.uuid).as_bytes()) }
}

pub unsafe fn capability(handle: nvmlDevice_t, major: *mut i32, minor: *mut i32) -> Outcome {
    let capability = device(handle)?.card.compute_capability();
    // SAFETY: the program's pointers.
    unsafe { put(major, capability.0).and(put(minor, capability.1)) }
}

/// `info` at the place `pci`.
pub fn placed(info: nvmlPciInfo_t, [domain, bus, device]: [u32; 3]) -> nvmlPciInfo_t {
    let text = |digits: usize| format!("{domain:0digits$X}:{bus:02X}:{device:02X}.0").into_bytes();
    nvmlPciInfo_t { domain, bus, device, busIdLegacy: field(&text(4)), busId: field(&text(8)), ..info }
}

/// Where only the maker's ids are unknown, they stay zero.
fn supported_or_zero(outcome: Outcome) -> Outcome {
    outcome.or_else(|error| if error == NVML_ERROR_NOT_SUPPORTED { Ok(()) } else { Err(error) })
}

fn pci_of(handle: nvmlDevice_t) -> Outcome<nvmlPciInfo_t> {
    let mut info = nvmlPciInfo_t::default();
    // SAFETY: a local of the type that the call writes.
    supported_or_zero(unsafe { forward::call("nvmlDeviceGetPciInfo_v3", &[handle as u64, (&raw mut info) as u64]) })?;
    Ok(placed(info, device(handle)?.pci))
}

pub unsafe fn pci(handle: nvmlDevice_t, info: *mut nvmlPciInfo_t) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put(info, pci_of(handle)?) }
}

/// Writes only what the structure held before it gained the longer bus id.
pub unsafe fn put_old_pci(to: *mut nvmlPciInfo_t, info: nvmlPciInfo_t) -> Outcome {
    type Old = [u8; std::mem::offset_of!(nvmlPciInfo_t, busId)];
    // SAFETY: the start of a local without padding, and the program's pointer.
    unsafe { put(to.cast::<Old>(), get((&raw const info).cast())?) }
}

pub unsafe fn old_pci(handle: nvmlDevice_t, info: *mut nvmlPciInfo_t) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { put_old_pci(info, pci_of(handle)?) }
}

pub unsafe fn extended_pci(handle: nvmlDevice_t, to: *mut nvmlPciInfoExt_t) -> Outcome {
    let place = placed(nvmlPciInfo_t::default(), device(handle)?.pci);
    let mut info = nvmlPciInfoExt_t { version: version::<nvmlPciInfoExt_t>(1), ..Default::default() };
    // SAFETY: the program's pointer, and a local of the type that the call writes.
    unsafe {
        check_version(to, 1)?;
        supported_or_zero(forward::call("nvmlDeviceGetPciInfoExt", &[handle as u64, (&raw mut info) as u64]))?;
        (info.domain, info.bus, info.device, info.busId) = (place.domain, place.bus, place.device, place.busId);
        put(to, info)
    }
}

/// For flags and masks of what a pool's GPU never is or offers.
pub unsafe fn zero<T: Default>(handle: nvmlDevice_t, value: *mut T) -> Outcome {
    device(handle)?;
    // SAFETY: the program's pointer.
    unsafe { put(value, T::default()) }
}

/// For lists in which a tenant can have nothing, such as graphics programs.
pub unsafe fn no_items<T>(handle: nvmlDevice_t, count: *mut u32, _items: *mut T) -> Outcome {
    // SAFETY: the program's pointer.
    unsafe { zero(handle, count) }
}

pub fn no_instance(handle: nvmlDevice_t, _index: u32, _instance: *mut nvmlDevice_t) -> Outcome {
    device(handle).and(Err(NVML_ERROR_NOT_FOUND))
}

#[cfg(test)]
mod tests {
    #[test]
    fn bus_ids_are_read_in_every_spelling() {
        let read = ["00000001:3B:00.0", "0001:3b:00.0", "3b:01", "0:3b:00.1", "3b", ""].map(super::parse_pci);
        assert_eq!(read, [Some([1, 0x3b, 0]), Some([1, 0x3b, 0]), Some([0, 0x3b, 1]), None, None, None]);
    }
}
