//! The private table of functions without which nvidia-smi does not start.
//!
//! nvidia-smi skips a slot that is null, and then uses the public call if there is one. Its recent releases list
//! programs only through the table.

use std::ffi::{c_char, c_void};

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::Program;

use super::guard::guard;
use super::handlers;
use super::pointers::{ListOut, Out, TextIn};
use crate::machine::{self, Device};
use crate::outcome::Outcome;
use crate::usage::{self, ProgramEntry};
use crate::{pci, topology};

const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f_6c4e_a327_ee696e12f7c4_u128.to_be_bytes();
/// The number of slots in driver 580. The first slot holds the table's size.
const SLOT_COUNT: usize = 256;
const PCI_DISTANCE_SLOT: usize = 23;
const FIRST_LIST_SLOT: usize = 213;
const LIST_COUNT: usize = 3;
const NAME_BYTES: usize = 4096;

type PciDistance = unsafe extern "C" fn(*const c_char, *const c_char, *mut u32) -> nvmlReturn_t;
type ListPrograms = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut NamedProgram) -> nvmlReturn_t;

#[repr(C)]
struct Table {
    len_bytes: usize,
    null_before_distance: [usize; PCI_DISTANCE_SLOT - 1],
    pci_distance: PciDistance,
    null_before_lists: [usize; FIRST_LIST_SLOT - PCI_DISTANCE_SLOT - 1],
    lists: [ListPrograms; LIST_COUNT],
    null_after_lists: [usize; SLOT_COUNT - FIRST_LIST_SLOT - LIST_COUNT],
}

static TABLE: Table = Table {
    len_bytes: size_of::<Table>(),
    null_before_distance: [0; _],
    pci_distance,
    null_before_lists: [0; _],
    lists: [list_compute_programs, list_other_programs, list_other_programs],
    null_after_lists: [0; _],
};

/// An entry of the table's lists of programs.
#[repr(C)]
struct NamedProgram {
    detail: nvmlProcessDetail_v1_t,
    name: [u8; NAME_BYTES],
}

const _: () = assert!(size_of::<NamedProgram>() == 4128);

impl ProgramEntry for NamedProgram {
    fn of(program: &Program) -> Self {
        // nvidia-smi drops a row that has no name.
        let mut text = usage::process_name(program.pid).unwrap_or_else(|| b"[Not Found]".into());
        text.truncate(NAME_BYTES - 1);
        let mut name = [0; NAME_BYTES];
        name[..text.len()].copy_from_slice(&text);
        NamedProgram { detail: ProgramEntry::of(program), name }
    }
}

/// Returns the address of the table that has this id.
pub fn find(id: [u8; 16]) -> Outcome<*const c_void> {
    if id != TABLE_ID {
        log::warn!("NVML's private table {} is not supported", outboard_base::units::hex(&id));
        return Err(NVML_ERROR_NOT_SUPPORTED);
    }
    Ok((&raw const TABLE).cast())
}

/// Gives `topo -m` the distance between two PCI devices, from 0 for one switch to 4 for the whole system.
unsafe extern "C" fn pci_distance(one: *const c_char, other: *const c_char, out: *mut u32) -> nvmlReturn_t {
    // SAFETY: the program guarantees that both bus ids are null or C strings.
    let bus_ids = unsafe { [TextIn::new(one), TextIn::new(other)] };
    // SAFETY: the program guarantees that the pointer is null or valid for this call.
    let out = unsafe { Out::new(out) };
    guard("the private path between PCI devices", || {
        let level = match bus_ids.map(device_at) {
            [Some(one), Some(other)] => topology::common_ancestor(one, other)?,
            // A device that is not the pool's, such as this machine's network card, is as far away as can be.
            _ => NVML_TOPOLOGY_SYSTEM,
        };
        // The public levels are multiples of `NVML_TOPOLOGY_SINGLE`.
        out.write(level.max(NVML_TOPOLOGY_SINGLE) / NVML_TOPOLOGY_SINGLE - 1)
    })
}

fn device_at(bus_id: TextIn) -> Option<&'static Device> {
    let machine = machine::current().ok()?;
    let address = pci::parse_bus_id(&bus_id.read().ok()?)?;
    machine.find_device(|device| device.pci == address).ok()
}

unsafe extern "C" fn list_compute_programs(
    handle: nvmlDevice_t,
    count: *mut u32,
    entries: *mut NamedProgram,
) -> nvmlReturn_t {
    // SAFETY: the program guarantees the count, and the room for as many entries.
    let list = unsafe { ListOut::new(count, entries) };
    guard("the private list of compute programs", || handlers::programs(machine::current()?.device(handle)?, list))
}

unsafe extern "C" fn list_other_programs(handle: nvmlDevice_t, count: *mut u32, _: *mut NamedProgram) -> nvmlReturn_t {
    // SAFETY: the program guarantees that the pointer is null or valid for this call.
    let count = unsafe { Out::new(count) };
    guard("a private list of other programs", || handlers::zero(machine::current()?.device(handle)?, count))
}
