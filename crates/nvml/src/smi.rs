//! The private table without which nvidia-smi does not start. It skips a slot that is null, and then uses the public
//! call if there is one. Recent releases list programs only through the table.

use std::ffi::{c_char, c_void};

use outboard_abi::nvml::*;
use outboard_protocol::control::nvml::Program;

use crate::outputs::{field, get, put};
use crate::usage::{self, Entry};
use crate::{device, enter, topology};

const TABLE_ID: [u8; 16] = 0xc4fe3e6c_c98f_6c4e_a327_ee696e12f7c4_u128.to_be_bytes();
/// As in driver 580. The first holds the table's size.
const SLOTS: usize = 256;
const PATH: usize = 23;
const FIRST_LIST: usize = 213;

type List = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut NamedProgram) -> nvmlReturn_t;

#[repr(C)]
struct Table {
    len_bytes: usize,
    first: [usize; PATH - 1],
    path: unsafe extern "C" fn(*const c_char, *const c_char, *mut u32) -> nvmlReturn_t,
    before: [usize; FIRST_LIST - PATH - 1],
    lists: [List; 3],
    after: [usize; SLOTS - FIRST_LIST - 3],
}

static TABLE: Table = Table {
    len_bytes: size_of::<Table>(),
    first: [0; _],
    path,
    before: [0; _],
    lists: [compute, others, others],
    after: [0; _],
};

#[repr(C)]
struct NamedProgram {
    detail: nvmlProcessDetail_v1_t,
    name: [c_char; 4096],
}

const _: () = assert!(size_of::<NamedProgram>() == 4128);

impl Entry for NamedProgram {
    fn of(program: &Program) -> Self {
        // A row without a name is dropped.
        let name = usage::name_of(program.pid).unwrap_or_else(|| b"[Not Found]".into());
        NamedProgram { detail: Entry::of(program), name: field(&name) }
    }
}

/// For `topo -m`: how far apart two PCI devices are, by their bus ids. It counts the public levels from one switch, 0,
/// to the whole system, 4. A device that is not ours, such as this machine's network card, is as far as can be.
unsafe extern "C" fn path(one: *const c_char, other: *const c_char, out: *mut u32) -> nvmlReturn_t {
    // SAFETY: the program's pointers, and locals of the type that the call writes.
    enter("the private path between PCI devices", || unsafe {
        let mut ends = [std::ptr::null_mut(); 2];
        let level = match device::by_pci(one, &raw mut ends[0]).and(device::by_pci(other, &raw mut ends[1])) {
            Ok(()) => topology::level(ends[0], ends[1])?,
            Err(_) => NVML_TOPOLOGY_SYSTEM,
        };
        put(out, level.max(NVML_TOPOLOGY_SINGLE) / NVML_TOPOLOGY_SINGLE - 1)
    })
}

unsafe extern "C" fn compute(handle: nvmlDevice_t, count: *mut u32, entries: *mut NamedProgram) -> nvmlReturn_t {
    // SAFETY: the program's pointers.
    enter("the private list of compute programs", || unsafe { usage::programs(handle, count, entries) })
}

unsafe extern "C" fn others(handle: nvmlDevice_t, count: *mut u32, entries: *mut NamedProgram) -> nvmlReturn_t {
    // SAFETY: the program's pointers.
    enter("a private list of other programs", || unsafe { device::no_items(handle, count, entries) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlInternalGetExportTable(table: *mut *const c_void, id: *const [u8; 16]) -> nvmlReturn_t {
    // SAFETY: the program's pointers.
    enter("nvmlInternalGetExportTable", || unsafe {
        match get(id)? {
            TABLE_ID => put(table, (&raw const TABLE).cast()),
            other => {
                log::warn!("NVML's private table {} is not supported", outboard_base::units::hex(&other));
                Err(NVML_ERROR_NOT_SUPPORTED)
            }
        }
    })
}
