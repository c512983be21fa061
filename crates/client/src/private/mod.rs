//! The undocumented tables through which CUDA's runtime and libraries reach the driver. All are answered here.
//! A slot that nobody was seen to use refuses and names itself, which is how a new library release shows its needs.

mod handshake;
pub mod storage;

use std::ffi::c_void;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::*};

use crate::args::FromRaw;
use crate::code::module;
use crate::context::{self, current};
use crate::errors::say_once;
use crate::prelude::*;
use crate::{device, entry, stream};

const RUNTIME: usize = 0;
const HANDSHAKE: usize = 1;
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
/// Asked for by NVRTC and by NVIDIA's own NVML, which both do without.
const OPTIONAL_IDS: [u128; 2] = [0xda9151d3, 0x69a28e9f];
const PROFILER_ID: u128 = 0x2c8e0ad8;

extern "C" fn unknown_slot<const TABLE: usize, const TENS: usize, const ONES: usize>() -> CUresult {
    let (table, slot) = (IDS[TABLE] >> 96, TENS * 10 + ONES);
    entry::guard(|| refuse(format_args!("slot {slot} of the driver's private table {table:08x}")))
}

/// A table of `len` slots, with its size in bytes in the first, and the given slots filled.
fn build<const TABLE: usize>(len: usize, known: &[(usize, *const ())]) -> Vec<u64> {
    macro_rules! stubs {
        ($($tens:literal)*) => { [$(stubs!(@row $tens: 0 1 2 3 4 5 6 7 8 9)),*] };
        (@row $tens:literal: $($ones:literal)*) => { [$(unknown_slot::<TABLE, $tens, $ones> as *const () as u64),*] };
    }
    let mut table = stubs!(0 1 2 3 4 5 6 7 8 9).as_flattened()[..len].to_vec();
    table[0] = len as u64 * 8;
    known.iter().for_each(|&(slot, function)| table[slot] = function as u64);
    table
}

/// Makes a slot of a handler, as the build script makes an export.
macro_rules! slot {
    ($name:literal, $handler:expr, ($($arg:ident: $ty:ty),*)) => {{
        unsafe extern "C" fn slot($($arg: $ty),*) -> CUresult {
            // SAFETY: the runtime owes us what it owes NVIDIA's driver: pointers that are valid for this call.
            entry::enter::<true>($name, || $handler($(unsafe { FromRaw::from_raw($arg) }?),*))
        }
        slot as *const ()
    }};
}

type Handle = *mut c_void;

static TABLES: LazyLock<[Vec<u64>; IDS.len()]> = LazyLock::new(|| {
    let nothing = slot!("private: nothing", || Ok(()), ());
    let load = slot!("private: load module", module::load, (out: *mut Handle, image: *const c_void));
    let load_bare =
        slot!("private: load fatbin", |image, out| module::load(out, image), (image: *const c_void, out: *mut Handle));
    let primary = slot!("private: primary context", primary_handle, (out: *mut Handle, device: CUdevice));
    let switches = slot!("private: profiler switches", profiler_switches::<1024>, (out: *mut u64, count: *mut usize));
    let more_switches =
        slot!("private: profiler switches", profiler_switches::<14>, (out: *mut u64, count: *mut usize));
    let insert = slot!("private: store", storage::insert, (context: Handle, key: u64, value: u64, destructor: storage::Destructor));
    let delete = slot!("private: unstore", storage::delete, (context: Handle, key: u64));
    let look_up = slot!("private: look up", storage::look_up, (out: *mut u64, context: Handle, key: u64));
    let kind = slot!("private: context kind", context_kind, (context: Handle, green: *mut u32, parent: *mut Handle));
    let context_id = slot!("private: context id", context_id, (context: Handle, out: *mut u64));
    let stream_object =
        slot!("private: stream", stream_object, (context: Handle, stream: Handle, out: *mut Handle, per_thread: u8));
    let stream_id = slot!("private: stream id", |_: Id, id, out| stream::unique_id(id, out), (context: Handle, object: Handle, out: *mut u64));
    // cuBLASLt crashes without this table, but does well without what the slot would give.
    let no_data = slot!("private: GPU data", || Err(CUDA_ERROR_NOT_SUPPORTED), ());
    [
        build::<0>(13, &[(1, load), (2, primary), (6, load), (7, nothing), (8, load_bare), (12, nothing)]),
        build::<1>(
            3,
            &[(1, slot!("private: handshake", handshake::answer, (version: u32, time: u64, out: *mut [u8; 16])))],
        ),
        build::<2>(7, &[(2, switches), (6, more_switches)]),
        build::<3>(3, &[(2, slot!("private: current context", current::get, (out: *mut Handle)))]),
        build::<4>(4, &[(0, insert), (1, delete), (2, look_up)]),
        build::<5>(15, &[(2, kind), (3, nothing)]),
        build::<6>(93, &[(4, context_id), (39, stream_id), (51, stream_object)]),
        build::<7>(8, &[(7, each_kernel as *const ())]),
        build::<8>(17, &[(4, no_data)]),
        build::<9>(3, &[(1, nothing), (2, nothing)]),
    ]
});

pub fn table(out: &mut u64, id: &CUuuid) -> Outcome {
    let id = u128::from_be_bytes(id.bytes.map(|byte| byte as _));
    *out = IDS.iter().position(|known| *known == id).map_or(0, |table| TABLES[table].as_ptr() as u64);
    match id >> 96 {
        start if *out != 0 || OPTIONAL_IDS.contains(&start) => {}
        PROFILER_ID => say_once("GPU profiling (CUPTI) is not supported; profile on the server"),
        _ => say_once(format_args!("the driver's private table {id:032x} is not supported")),
    }
    require(*out != 0)
}

/// Does not retain it: the runtime asks for every device's, and most are never used.
fn primary_handle(out: &mut Id, ordinal: CUdevice) -> Outcome {
    device::device(ordinal).map(|device| *out = device.primary.id)
}

/// All zero means that no profiler listens.
fn profiler_switches<const COUNT: usize>(out: &mut u64, count: &mut usize) -> Outcome {
    static SWITCHES: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
    (*out, *count) = (SWITCHES.as_ptr() as u64, COUNT);
    Ok(())
}

/// For an ordinary context, the parent must be left alone.
fn context_kind(handle: Id, green: &mut u32, parent: Items<Id>) -> Outcome {
    let context = context::named(handle)?;
    *green = (context.green != Id::NONE).into();
    if *green == 1 && !parent.is_null() { parent.set(0, context.device()?.primary.id) } else { Ok(()) }
}

fn context_id(handle: Id, out: &mut u64) -> Outcome {
    *out =
        handle.some().map_or(Ok(0), |handle| context::named(handle).map(|context| context.unique_id.load(Acquire)))?;
    Ok(())
}

/// The object is the stream's own id, so that cuBLAS keeps a workspace for each stream.
fn stream_object(_: Id, stream: Id, out: &mut Id, per_thread: u8) -> Outcome {
    let stream = if stream == Id::NONE && per_thread != 0 { stream::PER_THREAD } else { stream };
    lock()?.lane(stream).map(|lane| *out = lane.id)
}

/// cuFFT finds its kernels this way. Returns their number, not a result.
extern "C" fn each_kernel(
    _: Handle,
    module: Handle,
    visit: Option<extern "C" fn(Handle, u64, u64)>,
    user: Handle,
) -> u32 {
    let mut functions = Vec::new();
    entry::enter::<false>("private: kernels", || module::all_functions(Id(module as u64)).map(|all| functions = all));
    if let Some(visit) = visit {
        functions.iter().for_each(|function| visit(user, function.0, function.0));
    }
    functions.len() as u32
}
