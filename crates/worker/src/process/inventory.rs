//! Starts a driver, and describes its GPUs.

use std::ffi::CStr;

use crate::Driver;
use anyhow::{Result, anyhow, ensure};
use outboard_abi::cuda::*;
use outboard_protocol::control::Card;
use outboard_protocol::supervisor::Inventory;

/// Beyond the last one in our headers, as a newer driver has more.
const ATTRIBUTES: u32 = CU_DEVICE_ATTRIBUTE_MAX + 64;

pub fn check(call: &str, result: CUresult) -> Result<()> {
    let name = outboard_abi::result_name(result).map_or("an unknown error".into(), CStr::to_string_lossy);
    ensure!(result == CUDA_SUCCESS, "{call} failed with {name} ({result})");
    Ok(())
}

/// With `measure`, it makes a context on each GPU for a moment, to learn how much memory is free.
pub fn take(driver: &'static Driver, simulated: bool, measure: bool) -> Result<Inventory> {
    let (mut cuda_version, mut count) = (0, 0);
    // SAFETY: the pointers are to locals of the types that the calls write.
    unsafe {
        check("cuInit", (driver.cuInit)(0)).map_err(|error| match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(devices) => anyhow!("{error}, with CUDA_VISIBLE_DEVICES=\"{devices}\""),
            Err(_) => error,
        })?;
        check("cuDriverGetVersion", (driver.cuDriverGetVersion)(&mut cuda_version))?;
        check("cuDeviceGetCount", (driver.cuDeviceGetCount)(&mut count))?;
    }
    ensure!(count > 0, "the driver finds no GPU");
    let devices = (0..count).map(|ordinal| {
        let mut device = 0;
        // SAFETY: the pointer is to a local of the type that the call writes.
        check("cuDeviceGet", unsafe { (driver.cuDeviceGet)(&mut device, ordinal) }).map(|()| device)
    });
    let devices = devices.collect::<Result<Vec<_>>>()?;
    let cards = devices.iter().map(|&device| describe(driver, device, simulated)).collect::<Result<_>>()?;
    let measured = if measure { &devices[..] } else { &[] };
    let free_bytes =
        outboard_base::threads::at_once(measured, |&device| free_bytes(driver, device).map_err(|it| it.to_string()));
    Ok(Inventory { cuda_version, cards, free_bytes, confinement: None, trial_failure: None })
}

fn describe(driver: &Driver, device: CUdevice, simulated: bool) -> Result<Card> {
    let (mut name, mut uuid, mut total_bytes) = ([0u8; 256], [0u8; 16], 0);
    // SAFETY: each pointer is to a local of the size that the call writes. A `CUuuid` is 16 bytes.
    unsafe {
        check("cuDeviceGetName", (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device))?;
        check("cuDeviceGetUuid", (driver.cuDeviceGetUuid_v2)(uuid.as_mut_ptr().cast(), device))?;
        check("cuDeviceTotalMem", (driver.cuDeviceTotalMem_v2)(&mut total_bytes, device))?;
    }
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: the pointer is to a local of the type that the call writes.
        (unsafe { (driver.cuDeviceGetAttribute)(&mut value, attribute, device) } == CUDA_SUCCESS).then_some(value)
    };
    let pci = [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
    let mut attributes: Vec<_> = (0..ATTRIBUTES).map(attribute).collect();
    while attributes.pop_if(|last| last.is_none()).is_some() {}
    Ok(Card {
        name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
        uuid,
        pci: pci.map(|part| attribute(part).unwrap_or(0) as u32),
        total_bytes: total_bytes as u64,
        simulated,
        attributes,
    })
}

/// The context lasts until the process exits.
fn free_bytes(driver: &Driver, device: CUdevice) -> Result<u64> {
    let (mut context, mut free_bytes, mut total_bytes) = (std::ptr::null_mut(), 0, 0);
    // SAFETY: the pointers are to locals of the types that the calls write, and the context is the driver's own.
    unsafe {
        check("cuDevicePrimaryCtxRetain", (driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
        check("cuCtxSetCurrent", (driver.cuCtxSetCurrent)(context))?;
        check("cuMemGetInfo", (driver.cuMemGetInfo_v2)(&mut free_bytes, &mut total_bytes))?;
    }
    Ok(free_bytes as u64)
}
