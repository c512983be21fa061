//! Code images, starting from what nvcc makes.

use std::ffi::c_void;
use std::process::Command;
use std::ptr::null_mut;

use outboard_abi::cuda::*;
use outboard_image::{cubin, describe, fatbin, for_architecture, measure, ptx, validate};

use crate::mutate::fuzz;

const PTX_WORDS: &[&str] = &[
    "{", "}", "[", "]", "(", ")", "<", ">", ";", ",", "\"", "/*", "//", "@", "!", "-", "+", "=", "|", "%r1", "%tid.x",
    "0x", "0f", ".reg", ".param", ".shared", ".global", ".align", ".entry", ".func", "v4", "b8", "b128", "f16x2",
    "pred", "call", "bra", "ld", "cvt", "mov",
];

fn compile(source: &str, flags: &str) -> Vec<u8> {
    let (nvcc, output) = (std::env::var("OUTBOARD_NVCC").unwrap_or("nvcc".into()), tempfile::tempdir().unwrap());
    let (source, output) = (format!("{}/../../{source}", env!("CARGO_MANIFEST_DIR")), output.path().join("image"));
    let status = Command::new(nvcc).args(flags.split(' ')).arg(source).arg("-o").arg(&output).status();
    assert!(status.expect("these tests need nvcc; run them with `cargo xtask test`").success());
    std::fs::read(output).unwrap()
}

fn read_cubin(image: &[u8]) {
    let _ = (cubin::architecture(image), cubin::contents(image));
}

#[test]
fn a_fatbin_or_cubin_is_refused_or_stays_within_its_bytes() {
    let seeds = [
        "-cubin -arch=sm_90",
        "-fatbin -arch=sm_90 --compress-mode=none",
        "-fatbin -arch=sm_90 --compress-mode=speed",
        "-fatbin -arch=sm_80 --compress-mode=size",
    ];
    fuzz(20_000, &seeds.map(|flags| compile("tests/cuda/images/sample.cu", flags)), &[], |image| {
        let read =
            |at: usize, out: &mut [u8]| image.get(at..at + out.len()).map(|it| out.copy_from_slice(it)).is_some();
        assert!(measure(read).unwrap_or(0) <= image.len());
        assert!(!describe(image).is_empty());
        read_cubin(image);
        for entry in fatbin::entries(image).unwrap_or_default() {
            let contents = entry.contents().unwrap_or_default();
            ptx::header(&contents);
            read_cubin(&contents);
        }
        let valid = validate(image).is_ok();
        if valid && let Ok(slim) = for_architecture(image, 90) {
            assert_eq!(validate(&slim), Ok(()));
        }
        valid
    });
}

/// Calls a function of the simulator, whose parameters have the types of the arguments.
macro_rules! simulator {
    ($name:ident($($argument:expr => $kind:ty),*)) => {{
        let address = outboard_sim::symbol(stringify!($name)).unwrap();
        // SAFETY: the types are those of `cuda.h`, and each pointer is to a live local.
        unsafe { std::mem::transmute::<*const c_void, unsafe extern "C" fn($($kind),*) -> CUresult>(address)($($argument),*) }
    }};
}

/// The simulator turns a panic into `CUDA_ERROR_UNKNOWN`, which is therefore not among the refusals.
#[test]
fn ptx_is_refused_or_loads() {
    let sources = ["tests/cuda/images/sample.cu", "crates/sim/tests/sim/kernels/recent.cu"];
    let seeds = sources.map(|source| compile(source, "-ptx -arch=compute_90"));
    outboard_sim::configure(outboard_sim::Config { memory_bytes: 64 << 20, ..Default::default() });
    let mut context = null_mut();
    assert_eq!(simulator!(cuInit(0 => u32)), CUDA_SUCCESS);
    assert_eq!(simulator!(cuCtxCreate_v2(&mut context => *mut CUcontext, 0 => u32, 0 => CUdevice)), CUDA_SUCCESS);
    fuzz(5000, &seeds, PTX_WORDS, |text| {
        let (text, mut module) = ([text, &[0; 4]].concat(), null_mut());
        assert!(!describe(&text).is_empty());
        let (no_options, no_values) = (null_mut(), null_mut());
        let result = simulator!(cuModuleLoadDataEx(
            &mut module => *mut CUmodule, text.as_ptr() => *const u8, 0 => u32, no_options => *mut u32, no_values => *mut u64
        ));
        let refusals = [
            CUDA_ERROR_INVALID_IMAGE,
            CUDA_ERROR_INVALID_PTX,
            CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            CUDA_ERROR_NO_BINARY_FOR_GPU,
            CUDA_ERROR_OUT_OF_MEMORY,
        ];
        if result == CUDA_SUCCESS {
            assert_eq!(simulator!(cuModuleUnload(module => CUmodule)), CUDA_SUCCESS);
        }
        assert!(result == CUDA_SUCCESS || refusals.contains(&result), "error {result}");
        result == CUDA_SUCCESS
    });
}
