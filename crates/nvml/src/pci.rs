//! PCI information. The address is the one that CUDA shows, and the maker's ids come from the server.
//!
//! The structures here have the layouts of NVML's, and can be read from bytes.

use std::mem::offset_of;

use outboard_abi::nvml::*;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::machine::{self, Device};
use crate::outcome::Outcome;
use crate::readings;

/// What an `nvmlPciInfo_t` held before it gained the longer bus id.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ShortPciInfo {
    short_bus_id: [u8; 16],
    /// The domain, bus and device.
    address: [u32; 3],
    maker_ids: [u32; 2],
}

/// An `nvmlPciInfo_t`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PciInfo {
    /// The part that the calls' earlier versions write.
    pub short: ShortPciInfo,
    bus_id: [u8; 32],
}

/// An `nvmlPciInfoExt_t`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ExtendedPciInfo {
    version: u32,
    /// The domain, bus and device.
    address: [u32; 3],
    maker_ids_and_classes: [u32; 4],
    bus_id: [u8; 32],
}

const _: () = {
    assert!(offset_of!(ShortPciInfo, address) == offset_of!(nvmlPciInfo_t, domain));
    assert!(offset_of!(PciInfo, bus_id) == offset_of!(nvmlPciInfo_t, busId));
    assert!(size_of::<PciInfo>() == size_of::<nvmlPciInfo_t>());
    assert!(offset_of!(ExtendedPciInfo, address) == offset_of!(nvmlPciInfoExt_t, domain));
    assert!(offset_of!(ExtendedPciInfo, bus_id) == offset_of!(nvmlPciInfoExt_t, busId));
    assert!(size_of::<ExtendedPciInfo>() == size_of::<nvmlPciInfoExt_t>());
};

impl PciInfo {
    fn set_address(&mut self, address: [u32; 3]) {
        self.short.address = address;
        self.short.short_bus_id = format_bus_id(address, 4);
        self.bus_id = format_bus_id(address, 8);
    }
}

/// Returns the PCI information of a device.
pub fn info(device: &Device) -> Outcome<PciInfo> {
    let mut info: PciInfo = read_or_zero("nvmlDeviceGetPciInfo_v3", device, &[])?;
    info.set_address(device.pci);
    Ok(info)
}

/// Returns the extended PCI information of a device. `version` is the structure's first word.
pub fn extended_info(device: &Device, version: u32) -> Outcome<ExtendedPciInfo> {
    let mut info: ExtendedPciInfo = read_or_zero("nvmlDeviceGetPciInfoExt", device, &[version])?;
    info.version = version;
    info.address = device.pci;
    info.bus_id = format_bus_id(device.pci, 8);
    Ok(info)
}

/// Returns the PCI information of the far end of an NVLink. If that end is a device of this process, it has the
/// address that the process knows it by.
pub fn remote_info(device: &Device, link: u32) -> Outcome<PciInfo> {
    let mut info: PciInfo = readings::read_value("nvmlDeviceGetNvLinkRemotePciInfo_v2", &[device], &[link])?;
    let is_far_end = |other: &Device| other.shares_server_with(device) && other.card.pci == info.short.address;
    if let Ok(far_end) = machine::current()?.find_device(is_far_end) {
        info.set_address(far_end.pci);
    }
    Ok(info)
}

/// Reads a structure from the server. If the server cannot tell, the structure is all zeros, since only the maker's
/// ids are then unknown.
fn read_or_zero<T: FromBytes>(call: &str, device: &Device, arguments: &[u32]) -> Outcome<T> {
    match readings::read_value(call, &[device], arguments) {
        Err(NVML_ERROR_NOT_SUPPORTED) => Ok(FromZeros::new_zeroed()),
        outcome => outcome,
    }
}

/// Returns a bus id as a text field of `N` bytes, cut to leave room for a final NUL.
fn format_bus_id<const N: usize>([domain, bus, device]: [u32; 3], domain_digits: usize) -> [u8; N] {
    let text = format!("{domain:0domain_digits$X}:{bus:02X}:{device:02X}.0");
    let len_bytes = text.len().min(N - 1);
    let mut field = [0; N];
    field[..len_bytes].copy_from_slice(&text.as_bytes()[..len_bytes]);
    field
}

/// Reads `[domain:]bus:device[.function]` as a domain, bus and device. A GPU's function is always 0.
pub fn parse_bus_id(text: &str) -> Option<[u32; 3]> {
    let (address, function) = text.split_once('.').unwrap_or((text, "0"));
    let parts = address.split(':').chain([function]).map(|part| u32::from_str_radix(part, 16).ok());
    match parts.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, device, 0] => Some([domain, bus, device]),
        [bus, device, 0] => Some([0, bus, device]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn bus_ids_are_read_in_every_spelling() {
        let read = ["00000001:3B:00.0", "0001:3b:00.0", "3b:01", "0:3b:00.1", "3b", ""].map(super::parse_bus_id);
        assert_eq!(read, [Some([1, 0x3b, 0]), Some([1, 0x3b, 0]), Some([0, 0x3b, 1]), None, None, None]);
    }
}
