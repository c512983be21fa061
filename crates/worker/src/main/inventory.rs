//! Initialises a driver, and finds out what the server wants to know of it.

use std::ffi::CStr;

use anyhow::{Result, anyhow, ensure};
use outboard_abi::cuda::*;
use outboard_protocol::control::Card;
use outboard_protocol::supervisor::{Assignment, Inventory, Setup};

use crate::driver::{Driver, with_call_name};

/// How many attributes are asked for. It is more than the headers list, since a newer driver has more.
const ATTRIBUTES: u32 = CU_DEVICE_ATTRIBUTE_MAX + 64;

const TRIAL_PTX: &CStr = c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";

/// Initialises the driver, describes its GPUs, and makes the probe or the trial that the assignment asks for.
pub fn take(driver: &'static Driver, setup: &Setup) -> Result<Inventory> {
    with_call_name("cuInit", driver.init()).map_err(|error| match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(devices) => anyhow!("{error}, with CUDA_VISIBLE_DEVICES=\"{devices}\""),
        Err(_) => error,
    })?;
    let cuda_version = with_call_name("cuDriverGetVersion", driver.version())?;
    let count = with_call_name("cuDeviceGetCount", driver.device_count())?;
    ensure!(count > 0, "the driver finds no GPU");
    let devices = (0..count).map(|ordinal| with_call_name("cuDeviceGet", driver.device(ordinal)));
    let devices = devices.collect::<Result<Vec<_>>>()?;
    let cards = devices.iter().map(|&device| describe(driver, device, setup)).collect::<Result<_>>()?;

    let mut inventory =
        Inventory { cuda_version, cards, free_bytes: Vec::new(), confinement: None, trial_failure: None };
    match setup.assignment {
        Assignment::Probe if setup.simulation.is_none() => {
            let probe = |&device: &CUdevice| free_bytes(driver, device).map_err(|error| error.to_string());
            inventory.free_bytes = outboard_base::threads::at_once(&devices, probe);
        }
        Assignment::Trial => inventory.trial_failure = try_lazy_parts(driver).err().map(|error| error.to_string()),
        Assignment::Probe | Assignment::Session => {}
    }
    Ok(inventory)
}

fn describe(driver: &Driver, device: CUdevice, setup: &Setup) -> Result<Card> {
    let name = with_call_name("cuDeviceGetName", driver.device_name(device))?;
    let uuid = with_call_name("cuDeviceGetUuid", driver.device_uuid(device))?;
    let total_bytes = with_call_name("cuDeviceTotalMem", driver.device_memory_bytes(device))?;
    let mut attributes = Vec::from_iter((0..ATTRIBUTES).map(|which| driver.device_attribute(device, which).ok()));
    while attributes.last() == Some(&None) {
        attributes.pop();
    }
    let pci = [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
    let pci = pci.map(|part| driver.device_attribute(device, part).unwrap_or(0) as u32);
    Ok(Card { name, uuid, pci, total_bytes, simulated: setup.simulation.is_some(), attributes })
}

/// Makes a device's primary context current. The context lasts until the process exits.
fn enter_primary_context(driver: &Driver, device: CUdevice) -> Result<()> {
    let context = with_call_name("cuDevicePrimaryCtxRetain", driver.retain_primary_context(device))?;
    with_call_name("cuCtxSetCurrent", driver.set_current_context(context))
}

/// Returns what is free on a device beside one context.
fn free_bytes(driver: &Driver, device: CUdevice) -> Result<u64> {
    enter_primary_context(driver, device)?;
    Ok(with_call_name("cuMemGetInfo", driver.card_memory())?.free_bytes)
}

/// Uses the parts of a driver that open files or load libraries only when a program first needs them.
///
/// So a sandbox that is too tight for this machine shows when the server starts.
fn try_lazy_parts(driver: &Driver) -> Result<()> {
    enter_primary_context(driver, 0)?;
    with_call_name("cuMemHostAlloc", driver.try_pinning())?;
    let module = with_call_name("cuModuleLoadData", driver.load_ptx(TRIAL_PTX))?;
    with_call_name("cuModuleGetFunction", driver.load_function(module, c"nothing"))?;
    Ok(())
}
