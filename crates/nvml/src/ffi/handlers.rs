//! The handlers that `build.rs` names. Each reads the program's inputs, asks the modules below, and writes the outputs.

use std::time::Duration;

use outboard_abi::nvml::*;
use outboard_base::units::show_uuid;
use zerocopy::IntoBytes;

use super::pointers::{
    ArrayOut, DetailList, FieldArray, ListOut, Out, ShortPciOut, TextIn, TextOut, Uuid, UuidIn, Versioned,
};
use crate::machine::{self, Device};
pub use crate::machine::{init, shutdown};
use crate::outcome::Outcome;
use crate::usage::ProgramEntry;
use crate::{fields, pci, readings, system, topology, usage};

/// Fails a call that is not offered with `error`, unless the library is not initialised.
pub fn refuse(error: nvmlReturn_t) -> Outcome {
    machine::current()?;
    Err(error)
}

/// Gives NVML's version. This call works before initialisation.
pub fn nvml_version(out: TextOut) -> Outcome {
    out.write(system::driver_versions(machine::if_ever_initialised()).nvml.as_bytes())
}

/// Gives the driver's version.
pub fn driver_version(out: TextOut) -> Outcome {
    let machine = machine::current()?;
    out.write(system::driver_versions(Some(machine)).driver.as_bytes())
}

/// Gives the version of CUDA.
pub fn cuda_version(out: Out<i32>) -> Outcome {
    out.write(system::cuda_version(machine::current()?)?)
}

/// Gives 0, as the count of hardware that a pool never shows.
pub fn zero_count(out: Out<u32>) -> Outcome {
    machine::current()?;
    out.write(0)
}

/// Gives an event set.
pub fn create_event_set(out: Out<nvmlEventSet_t>) -> Outcome {
    machine::current()?;
    out.write(system::empty_event_set())
}

/// Accepts an event set. There is nothing to free.
pub fn free_event_set(set: nvmlEventSet_t) -> Outcome {
    machine::current()?;
    system::check_event_set(set)
}

/// Waits until the time is up.
pub fn wait_for_event(set: nvmlEventSet_t, event: Out<nvmlEventData_t>, timeout_ms: u32) -> Outcome {
    machine::current()?;
    system::check_event_set(set)?;
    event.check_not_null()?;
    system::wait_for_event(Duration::from_millis(timeout_ms.into()))
}

/// Gives the number of devices.
pub fn device_count(out: Out<u32>) -> Outcome {
    out.write(machine::current()?.devices.len() as u32)
}

/// Gives the handle of the device that has this number.
pub fn handle_by_index(index: u32, out: Out<nvmlDevice_t>) -> Outcome {
    let device = machine::current()?.devices.get(index as usize).ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
    out.write(device.handle())
}

/// Gives the handle of the device that has this PCI address.
pub fn handle_by_bus_id(bus_id: TextIn, out: Out<nvmlDevice_t>) -> Outcome {
    machine::current()?;
    let address = pci::parse_bus_id(&bus_id.read()?).ok_or(NVML_ERROR_INVALID_ARGUMENT)?;
    give_handle(out, |device| device.pci == address)
}

/// Gives the handle of the device that has this UUID.
pub fn handle_by_uuid(uuid: TextIn, out: Out<nvmlDevice_t>) -> Outcome {
    machine::current()?;
    let uuid = Uuid::Text(uuid.read()?);
    give_handle(out, |device| has_uuid(device, &uuid))
}

/// Gives the handle of the device that has this UUID, which may be text or bytes.
pub fn handle_by_versioned_uuid(uuid: UuidIn, out: Out<nvmlDevice_t>) -> Outcome {
    machine::current()?;
    let uuid = uuid.read()?;
    give_handle(out, |device| has_uuid(device, &uuid))
}

/// Gives the handle of the device that has this serial number.
pub fn handle_by_serial(serial: TextIn, out: Out<nvmlDevice_t>) -> Outcome {
    machine::current()?;
    let wanted = serial.read()?;
    give_handle(out, |device| {
        readings::read_bytes("nvmlDeviceGetSerial", &[device], &[]).is_ok_and(|serial| serial == wanted.as_bytes())
    })
}

fn has_uuid(device: &Device, uuid: &Uuid) -> bool {
    match uuid {
        Uuid::Text(text) => show_uuid(&device.uuid).eq_ignore_ascii_case(text),
        Uuid::Bytes(bytes) => device.uuid == *bytes,
    }
}

fn give_handle(out: Out<nvmlDevice_t>, is_wanted: impl Fn(&Device) -> bool) -> Outcome {
    out.check_not_null()?;
    out.write(machine::current()?.find_device(is_wanted)?.handle())
}

/// Gives a device's number.
pub fn index(device: &Device, out: Out<u32>) -> Outcome {
    out.write(device.index)
}

/// Gives a device's name.
pub fn name(device: &Device, out: TextOut) -> Outcome {
    out.write(device.card.name.as_bytes())
}

/// Gives a device's UUID.
pub fn uuid(device: &Device, out: TextOut) -> Outcome {
    out.write(show_uuid(&device.uuid).as_bytes())
}

/// Gives a device's compute capability.
pub fn compute_capability(device: &Device, major_out: Out<i32>, minor_out: Out<i32>) -> Outcome {
    let (major, minor) = device.card.compute_capability();
    let major_written = major_out.write(major);
    let minor_written = minor_out.write(minor);
    major_written.and(minor_written)
}

/// Gives a device's PCI information.
pub fn pci_info(device: &Device, out: Out<nvmlPciInfo_t>) -> Outcome {
    out.write_bytes(pci::info(device)?.as_bytes())
}

/// Gives a device's PCI information, without the longer bus id.
pub fn short_pci_info(device: &Device, out: ShortPciOut) -> Outcome {
    out.write(pci::info(device)?.short)
}

/// Gives a device's PCI information, with its class.
pub fn extended_pci_info(device: &Device, structure: Versioned<nvmlPciInfoExt_t>) -> Outcome {
    let (version, out) = structure.into_out(1)?;
    out.write_bytes(pci::extended_info(device, version)?.as_bytes())
}

/// Gives the PCI information of the far end of an NVLink.
pub fn remote_pci_info(device: &Device, link: u32, out: Out<nvmlPciInfo_t>) -> Outcome {
    out.write_bytes(pci::remote_info(device, link)?.as_bytes())
}

/// Gives the PCI information of the far end of an NVLink, without the longer bus id.
pub fn short_remote_pci_info(device: &Device, link: u32, out: ShortPciOut) -> Outcome {
    out.write(pci::remote_info(device, link)?.short)
}

/// Gives 0, as a flag, a mask or a count of something that a tenant never has, such as graphics programs.
pub fn zero<T: Default>(_device: &Device, out: Out<T>) -> Outcome {
    out.write(T::default())
}

/// Finds no MIG device, since a pool's GPU is never shown as divided.
pub fn mig_device(_device: &Device) -> Outcome {
    Err(NVML_ERROR_NOT_FOUND)
}

/// Fills in the fields that the program asks for.
pub fn field_values(device: &Device, array: FieldArray) -> Outcome {
    let values = fields::read(device, &array.ids()?)?;
    array.write(values)
}

/// Lists the devices that are within `level` of a device.
pub fn nearest_gpus(device: &Device, level: nvmlGpuTopologyLevel_t, list: ListOut<nvmlDevice_t>) -> Outcome {
    let handles: Vec<nvmlDevice_t> = topology::nearest(device, level)?.into_iter().map(Device::handle).collect();
    // In this call, a count of 0 only asks how many there are.
    if list.room()? == 0 { list.write_count(handles.len()) } else { list.write(handles) }
}

/// Gives the mask of the processors that are ideal for a device.
pub fn cpu_affinity(_device: &Device, mask: ArrayOut<u64>) -> Outcome {
    mask.fill(topology::ideal_cpus()?)
}

/// Changes nothing, since the thread already runs on the processors that [`cpu_affinity`] gives.
pub fn keep_cpu_affinity(_device: &Device) -> Outcome {
    Ok(())
}

/// Gives a device's memory.
pub fn memory(device: &Device, out: Out<nvmlMemory_t>) -> Outcome {
    out.write(usage::memory(device)?)
}

/// Gives a device's memory. None is reserved, as what the driver reserves is outside the total that a tenant sees.
pub fn memory_v2(device: &Device, structure: Versioned<nvmlMemory_v2_t>) -> Outcome {
    let nvmlMemory_t { total, free, used } = usage::memory(device)?;
    let (version, out) = structure.into_out(2)?;
    out.write(nvmlMemory_v2_t { version, total, reserved: 0, free, used })
}

/// Lists the tenant's programs on a device.
pub fn programs<T: ProgramEntry>(device: &Device, list: ListOut<T>) -> Outcome {
    list.write(usage::programs(device)?)
}

/// Lists the tenant's programs of one kind on a device. All are compute programs.
pub fn program_details(device: &Device, structure: DetailList) -> Outcome {
    const COMPUTE: u32 = 0;
    const GRAPHICS: u32 = 1;
    const MPS: u32 = 2;
    let (mode, list) = structure.into_mode_and_list()?;
    match mode {
        COMPUTE => programs(device, list),
        GRAPHICS | MPS => list.write_count(0),
        _ => Err(NVML_ERROR_INVALID_ARGUMENT),
    }
}

/// Gives a process's name. A long name is cut, as NVIDIA's library cuts it.
pub fn process_name(pid: u32, out: TextOut) -> Outcome {
    machine::current()?;
    let name = usage::process_name(pid).ok_or(NVML_ERROR_NOT_FOUND)?;
    out.write_truncated(&name)
}
