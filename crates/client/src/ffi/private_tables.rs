//! The undocumented tables through which CUDA's runtime and libraries reach the driver. The client answers them all.
//!
//! A slot that nobody was seen to use refuses and names itself, which is how a new release of a library shows its
//! needs.

use std::ffi::c_void;
use std::sync::LazyLock;

use outboard_abi::cuda::*;
use outboard_protocol::calls::TypedId;

use crate::api::{self, runtime};
use crate::errors::{Outcome, refuse, warn_once};
use crate::ffi::arguments::FromRaw;
use crate::ffi::{self, entry};
use crate::process::context_storage::StorageDestructor;
use crate::process::ids::Handle;
use crate::status;

/// The positions of two tables in [`IDS`].
const RUNTIME: usize = 0;
const HANDSHAKE: usize = 1;

/// The UUID of each table.
const IDS: [u128; 10] = [
    0x6bd5fb6c5bf4e74a8987d93912fd9df9,
    0xd4082055bde6704b8d34ba123c66e1f2,
    0xa094798c2e742e7493f20800200c0a66,
    0x42d85a8123f6cb478298f6e78a3aecdc,
    0xc693336e1121df11a8c368f355d89593,
    0x263e88607cd2614392f6bbd5006dfa7e,
    0x21318c60971432488ca641ff7324c8f2,
    0x6e163fbeb958444d835ce182aff1991e,
    0x1734dc26800d47458726c0f1e7dd8bca,
    0xf8cff95121468b4eb9e2fb469e7c0dd9,
];
/// The first words of UUIDs that NVRTC and NVIDIA's own NVML ask for. Both do without.
const OPTIONAL_IDS: [u128; 2] = [0xda9151d3, 0x69a28e9f];
/// The first word of the UUID that CUPTI asks for.
const PROFILER_ID: u128 = 0x2c8e0ad8;

extern "C" fn unknown_slot<const TABLE: usize, const TENS: usize, const ONES: usize>() -> CUresult {
    let slot = TENS * 10 + ONES;
    status::guard(|| refuse(format_args!("slot {slot} of the driver's private table {:08x}", IDS[TABLE] >> 96)))
}

/// Makes a table of `len` slots. The first holds the table's size in bytes, unless `known` fills it.
fn build<const TABLE: usize>(len: usize, known: &[(usize, *const ())]) -> Vec<u64> {
    macro_rules! unknown_slots {
        ($($tens:literal)*) => { [$(unknown_slots!(@row $tens: 0 1 2 3 4 5 6 7 8 9)),*] };
        (@row $tens:literal: $($ones:literal)*) => { [$(unknown_slot::<TABLE, $tens, $ones> as *const () as u64),*] };
    }
    let mut table = unknown_slots!(0 1 2 3 4 5 6 7 8 9).as_flattened()[..len].to_vec();
    table[0] = len as u64 * 8;
    for &(slot, function) in known {
        table[slot] = function as u64;
    }
    table
}

/// Defines an `unsafe` function for each slot, which calls its handler as an export does.
macro_rules! slots {
    ($($name:literal: unsafe fn $slot:ident($($arg:ident: $ty:ty),*) => $handler:expr;)*) => {$(
        #[allow(unused_unsafe, clippy::redundant_closure_call, reason = "the slots differ in what they need")]
        unsafe extern "C" fn $slot($($arg: $ty),*) -> CUresult {
            // SAFETY: the runtime owes us what it owes NVIDIA's driver: arguments that are valid for this slot.
            entry::enter::<true>($name, || unsafe { $handler($(FromRaw::from_raw($arg)?),*) })
        }
    )*};
}

slots! {
    "private: nothing": unsafe fn nothing() => || Ok(());
    "private: load module": unsafe fn load_module(out: *mut CUmodule, image: *const c_void) => ffi::code::load_module;
    "private: load fatbin": unsafe fn load_fatbin(image: *const c_void, out: *mut CUmodule)
        => |image, out| ffi::code::load_module(out, image);
    "private: primary context": unsafe fn primary(out: *mut CUcontext, device: CUdevice) => runtime::primary_handle;
    "private: handshake": unsafe fn handshake(version: u32, time: u64, out: *mut [u8; 16]) => answer_handshake;
    "private: profiler switches": unsafe fn switches(out: *mut u64, count: *mut usize)
        => runtime::profiler_switches::<1024>;
    "private: profiler switches": unsafe fn more_switches(out: *mut u64, count: *mut usize)
        => runtime::profiler_switches::<14>;
    "private: current context": unsafe fn current_context(out: *mut CUcontext) => api::context::stack::get;
    "private: store": unsafe fn store(context: u64, key: u64, value: u64, destructor: StorageDestructor)
        => runtime::store;
    "private: unstore": unsafe fn remove_stored(context: u64, key: u64) => runtime::remove_stored;
    "private: look up": unsafe fn look_up(out: *mut u64, context: u64, key: u64) => runtime::look_up;
    "private: context kind": unsafe fn context_kind(context: CUcontext, is_green: *mut u32, parent: *mut CUcontext)
        => runtime::context_kind;
    "private: context id": unsafe fn context_id(context: CUcontext, out: *mut u64) => runtime::context_id;
    "private: stream": unsafe fn stream_object(context: u64, stream: CUstream, out: *mut CUstream, is_per_thread: u8)
        => runtime::stream_object;
    "private: stream id": unsafe fn stream_id(context: u64, object: CUstream, out: *mut u64) => runtime::stream_id;
    // cuBLASLt crashes without this slot's table, but does well without what the slot would give.
    "private: GPU data": unsafe fn no_gpu_data() => || Err(CUDA_ERROR_NOT_SUPPORTED);
}

/// Lists the known slots of a table, each by its position.
macro_rules! known {
    ($($position:literal: $function:ident),*) => { &[$(($position, $function as *const ())),*] };
}

static TABLES: LazyLock<[Vec<u64>; IDS.len()]> = LazyLock::new(|| {
    [
        build::<RUNTIME>(
            13,
            known![1: load_module, 2: primary, 6: load_module, 7: nothing, 8: load_fatbin, 12: nothing],
        ),
        build::<HANDSHAKE>(3, known![1: handshake]),
        build::<2>(7, known![2: switches, 6: more_switches]),
        build::<3>(3, known![2: current_context]),
        build::<4>(4, known![0: store, 1: remove_stored, 2: look_up]),
        build::<5>(15, known![2: context_kind, 3: nothing]),
        build::<6>(93, known![4: context_id, 39: stream_id, 51: stream_object]),
        build::<7>(8, known![7: visit_kernels]),
        build::<8>(17, known![4: no_gpu_data]),
        build::<9>(3, known![1: nothing, 2: nothing]),
    ]
});

/// Handles `cuGetExportTable`.
pub fn get(out: &mut u64, id: &CUuuid) -> Outcome {
    let id = u128::from_be_bytes(id.bytes.map(|byte| byte as _));
    if let Some(position) = IDS.iter().position(|known| *known == id) {
        *out = TABLES[position].as_ptr() as u64;
        return Ok(());
    }
    *out = 0;
    match id >> 96 {
        first_word if OPTIONAL_IDS.contains(&first_word) => {}
        PROFILER_ID => {
            warn_once("NVIDIA's own CUPTI is not supported; use torch.profiler, jax.profiler or `outboard run --trace`")
        }
        _ => warn_once(format_args!("the driver's private table {id:032x} is not supported")),
    }
    Err(CUDA_ERROR_INVALID_VALUE)
}

fn answer_handshake(version: u32, time: u64, out: &mut [u8; 16]) -> Outcome {
    let addresses = [TABLES[RUNTIME].as_ptr() as u64, TABLES[HANDSHAKE].as_ptr() as u64, TABLES[HANDSHAKE][1]];
    *out = runtime::handshake(version, time, addresses)?;
    Ok(())
}

/// cuFFT finds a module's kernels this way. The slot returns their number, and not a result.
extern "C" fn visit_kernels(
    _context: CUcontext,
    module: CUmodule,
    visit: Option<extern "C" fn(*mut c_void, u64, u64)>,
    argument: *mut c_void,
) -> u32 {
    let mut functions = Vec::new();
    entry::enter::<false>("private: kernels", || {
        functions = api::code::module::functions(Handle::from_pointer(module).id()?)?;
        Ok(())
    });
    if let Some(visit) = visit {
        for function in &functions {
            visit(argument, function.bits(), function.bits());
        }
    }
    functions.len() as u32
}
