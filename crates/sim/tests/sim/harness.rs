//! The simulator's functions under their C names, and the helpers that all tests share.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::process::Command;
pub use std::ptr::{null, null_mut};
use std::sync::Once;
use std::time::Duration;

pub use outboard_abi::cuda::*;
use outboard_sim::Config;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const MIB: usize = 1 << 20;
pub const MEMORY_BYTES: usize = 256 * MIB;

/// Defines each function of `cuda.h` as a call of the simulator's, which has the same rules.
macro_rules! driver {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {$(
        #[allow(non_snake_case, dead_code, clippy::too_many_arguments)]
        pub unsafe fn $name($($arg: $ty),*) -> CUresult {
            let address = outboard_sim::symbol(stringify!($name)).expect(stringify!($name));
            // SAFETY: the symbol has the signature in `cuda.h`, and the caller vouches for the arguments.
            unsafe { std::mem::transmute::<*const c_void, unsafe extern "C" fn($($ty),*) -> CUresult>(address)($($arg),*) }
        }
    )*};
}
outboard_abi::for_each_cuda_function!(driver);

macro_rules! ok {
    ($call:expr) => {
        assert_eq!($call, CUDA_SUCCESS, "{}", stringify!($call))
    };
}

/// Makes a call that must succeed, and returns what it wrote through its output.
pub fn made<T: Default>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = T::default();
    ok!(call(&mut value));
    value
}

/// Starts the driver, once, with three devices. Only the test of finite memory uses the last.
pub fn start() {
    static START: Once = Once::new();
    START.call_once(|| {
        outboard_sim::configure(Config {
            devices: 3,
            memory_bytes: MEMORY_BYTES as u64,
            ledger: std::env::var_os("SIM_TEST_LEDGER").map(Into::into),
            skip_unknown_kernels: std::env::var_os("SIM_TEST_SKIP").is_some(),
            ..Config::default()
        });
        // SAFETY: the call takes no pointer.
        ok!(unsafe { cuInit(0) });
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_secs(600));
            eprintln!("the simulator's tests have hung");
            std::process::abort();
        });
    });
}

/// A context of the test's own, so that its faults reach no other test.
pub struct Gpu(pub CUcontext);

impl Gpu {
    pub fn new() -> Gpu {
        Gpu::on(0)
    }

    pub fn on(device: CUdevice) -> Gpu {
        // SAFETY: the only pointer is the output, which `made` provides.
        unsafe {
            start();
            Gpu(made(|out| cuCtxCreate_v2(out, 0, device)))
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        unsafe {
            cuCtxDestroy_v2(self.0);
        }
    }
}

/// Device memory, freed with its context.
#[derive(Clone, Copy)]
pub struct Buffer<T>(pub CUdeviceptr, pub usize, PhantomData<T>);

pub fn upload<T: IntoBytes + Immutable>(data: &[T]) -> Buffer<T> {
    // SAFETY: the source is a slice, which the driver reads before it returns.
    unsafe {
        let address = made(|out| cuMemAlloc_v2(out, size_of_val(data)));
        ok!(cuMemcpyHtoD_v2(address, data.as_ptr().cast(), size_of_val(data)));
        Buffer(address, data.len(), PhantomData)
    }
}

pub fn zeros<T: Copy + FromZeros + IntoBytes + Immutable>(len: usize) -> Buffer<T> {
    upload(&vec![T::new_zeroed(); len])
}

pub fn download<T: Copy + FromBytes>(address: CUdeviceptr, len: usize) -> Vec<T> {
    // SAFETY: the vector has room for the bytes, and any bytes are a valid `T`.
    unsafe {
        let mut data = vec![T::new_zeroed(); len];
        ok!(cuMemcpyDtoH_v2(data.as_mut_ptr().cast(), address, size_of_val(&data[..])));
        data
    }
}

impl<T: Copy + FromBytes> Buffer<T> {
    pub fn read(self) -> Vec<T> {
        download(self.0, self.1)
    }
}

pub fn stream(flags: u32) -> CUstream {
    // SAFETY: the only pointer is the output, which `made` provides.
    unsafe { made(|out| cuStreamCreateWithPriority(out, flags, 0)) }
}

pub fn ptx(body: &str) -> Vec<u8> {
    format!(".version 8.0\n.target sm_90\n.address_size 64\n{body}\0").into_bytes()
}

/// Loads a module that must load. The caller vouches that the image is whole, or is text that ends in a NUL.
pub unsafe fn load(image: &[u8]) -> CUmodule {
    let mut log = [0u8; 512];
    let mut names = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let (mut values, mut module) = ([log.as_mut_ptr().cast(), log.len() as *mut c_void], null_mut());
    let code = cuModuleLoadDataEx(&mut module, image.as_ptr().cast(), 2, names.as_mut_ptr(), values.as_mut_ptr());
    assert_eq!(code, CUDA_SUCCESS, "{}", String::from_utf8_lossy(&log[..values[1].addr()]));
    module
}

pub fn function(module: CUmodule, name: &str) -> CUfunction {
    // SAFETY: the name is a C string, and `made` provides the output.
    unsafe {
        let name = CString::new(name).unwrap();
        made(|out| cuModuleGetFunction(out, module, name.as_ptr()))
    }
}

/// Returns a launch's `kernelParams`, for arguments that each lie in the low bytes of a word.
pub fn pointers(arguments: &[u64]) -> Vec<*mut c_void> {
    arguments.iter().map(|argument| std::ptr::from_ref(argument).cast_mut().cast()).collect()
}

/// Launches a kernel. The caller vouches for an argument for each of the kernel's parameters.
pub unsafe fn launch_on(stream: CUstream, function: CUfunction, grid: u32, block: u32, arguments: &[u64]) -> CUresult {
    cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream, pointers(arguments).as_mut_ptr(), null_mut())
}

/// Launches a kernel as [`launch_on`] does, and returns the result of waiting for it.
pub unsafe fn run(function: CUfunction, grid: u32, block: u32, arguments: &[u64]) -> CUresult {
    ok!(launch_on(null_mut(), function, grid, block, arguments));
    cuCtxSynchronize()
}

/// Compiles a file of `kernels/` with the nvcc that `OUTBOARD_NVCC` names.
pub fn compile(file: &str, options: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let status = Command::new(std::env::var_os("OUTBOARD_NVCC").unwrap_or("nvcc".into()))
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim/kernels"))
        .args([file, "-std=c++17", "-o"])
        .arg(folder.path().join("image"))
        .args(options)
        .status()
        .expect("nvcc is needed: run `cargo xtask test`, or set OUTBOARD_NVCC");
    assert!(status.success(), "nvcc failed on {file}");
    let mut image = std::fs::read(folder.path().join("image")).unwrap();
    image.push(0);
    image
}

/// A command that runs the calling test again in a new process, where `is_child` is true.
pub fn again() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]).env("SIM_TEST_CHILD", "1");
    command
}

pub fn is_child() -> bool {
    std::env::var_os("SIM_TEST_CHILD").is_some()
}

/// The standard output and error of a child that must pass.
pub fn output_of(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{out}{error}");
    (out, error)
}

/// Small kernels for the tests of everything but kernels.
pub fn small(name: &str) -> CUfunction {
    // SAFETY: `ptx` ends the text with a NUL.
    unsafe { function(load(&ptx(include_str!("kernels/small.ptx"))), name) }
}

/// Holds up a stream until it is opened, by a plain store of the host's.
pub struct Gate(*mut u32);

impl Gate {
    pub fn new() -> Gate {
        // SAFETY: the only pointer is the output, which `made` provides.
        Gate(made(|out| unsafe { cuMemHostAlloc(out, 4, 0) }).cast())
    }

    pub fn closing(stream: CUstream) -> Gate {
        let gate = Gate::new();
        // SAFETY: the call takes no pointer.
        ok!(unsafe { cuStreamWaitValue32_v2(stream, gate.address(), 1, CU_STREAM_WAIT_VALUE_EQ) });
        gate
    }

    pub fn address(&self) -> CUdeviceptr {
        self.0 as CUdeviceptr
    }

    /// Opens the gate. The caller vouches that the gate's context, which owns its memory, still exists.
    pub unsafe fn open(&self) {
        self.0.write_volatile(1)
    }
}
