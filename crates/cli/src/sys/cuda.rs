//! The few driver calls that the programs of `demo` and `bench` make. The driver is whichever `libcuda.so.1` the loader
//! finds, as for any CUDA program.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use outboard_abi::cuda::{CUDA_SUCCESS, CUcontext, CUdevice, CUdeviceptr, CUfunction, CUmodule, CUresult, CUstream};

const EMPTY_PTX: &CStr = c".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n";
const MANDELBROT_PTX: &str = concat!(include_str!("demo.ptx"), "\0");
const MANDELBROT_BLOCK_THREADS: u32 = 128;
/// The size of one point of the Mandelbrot kernel: `c` and `z`, with two `i32` each, and an `i32` that counts steps.
const MANDELBROT_POINT_BYTES: usize = 20;

/// Declares `Driver`, with a function pointer for each call, and `Driver::load`. Calling a pointer is `unsafe`.
macro_rules! driver_calls {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Driver {
            $($name: unsafe extern "C" fn($($parameter),*) -> CUresult,)*
        }

        impl Driver {
            /// # Safety
            /// `library` must implement `cuda.h`.
            unsafe fn load(library: &'static Library) -> Result<Driver, libloading::Error> {
                // SAFETY: each signature is that of `cuda.h`, which the caller guarantees that the library follows.
                unsafe { Ok(Driver { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

driver_calls! {
    cuInit(c_uint);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemcpyHtoD_v2(CUdeviceptr, *const c_void, usize);
    cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
}

fn check(call: &str, result: CUresult) -> Result<()> {
    let name = || outboard_abi::result_name(result).map_or("an unknown error".into(), CStr::to_string_lossy);
    ensure!(result == CUDA_SUCCESS, "{call} failed with {} ({result})", name());
    Ok(())
}

/// The first GPU, whose primary context is current on the thread that opened it.
pub struct Gpu {
    driver: Driver,
    /// The GPU's name.
    pub name: String,
}

/// An allocation of device memory.
pub struct DeviceMemory {
    address: CUdeviceptr,
    len_bytes: usize,
}

/// A kernel that takes nothing and does nothing.
pub struct EmptyKernel(CUfunction);

/// A kernel that takes each point of an array one step further in the Mandelbrot iteration.
pub struct MandelbrotKernel(CUfunction);

impl Gpu {
    /// Loads the driver, and opens its first GPU.
    pub fn open() -> Result<Gpu> {
        // SAFETY: loading runs the library's constructors, which is what any CUDA program does.
        let library = unsafe { Library::new("libcuda.so.1") }.context("cannot load libcuda.so.1")?;
        // SAFETY: a library of that name implements `cuda.h`.
        let driver = unsafe { Driver::load(Box::leak(Box::new(library))) }.context("cannot load libcuda.so.1")?;
        let mut device = 0;
        let mut context = null_mut();
        let mut name = [0u8; 256];
        // SAFETY: each pointer is to a local of the type that the call writes, and `name` is longer than is said.
        unsafe {
            check("cuInit", (driver.cuInit)(0))?;
            check("cuDeviceGet", (driver.cuDeviceGet)(&mut device, 0))?;
            check("cuDeviceGetName", (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device))?;
            check("cuDevicePrimaryCtxRetain", (driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
            check("cuCtxSetCurrent", (driver.cuCtxSetCurrent)(context))?;
        }
        Ok(Gpu { driver, name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into() })
    }

    /// Waits until all work is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes nothing.
        check("cuCtxSynchronize", unsafe { (self.driver.cuCtxSynchronize)() })
    }

    /// Allocates device memory.
    pub fn allocate(&self, len_bytes: usize) -> Result<DeviceMemory> {
        let mut address = 0;
        // SAFETY: the pointer is to a local of the type that the call writes.
        check("cuMemAlloc_v2", unsafe { (self.driver.cuMemAlloc_v2)(&mut address, len_bytes) })?;
        Ok(DeviceMemory { address, len_bytes })
    }

    /// Frees device memory.
    pub fn free(&self, memory: DeviceMemory) -> Result<()> {
        // SAFETY: the address came from `allocate`, and its only owner is used up here.
        check("cuMemFree_v2", unsafe { (self.driver.cuMemFree_v2)(memory.address) })
    }

    /// Copies `bytes` to the start of `memory`.
    pub fn upload(&self, memory: &DeviceMemory, bytes: &[u8]) -> Result<()> {
        ensure!(bytes.len() <= memory.len_bytes, "the upload is longer than its allocation");
        // SAFETY: both sides are at least as long as the copy, and the call has read `bytes` when it returns.
        let result = unsafe { (self.driver.cuMemcpyHtoD_v2)(memory.address, bytes.as_ptr().cast(), bytes.len()) };
        check("cuMemcpyHtoD_v2", result)
    }

    /// Fills `bytes` from the start of `memory`.
    pub fn download(&self, memory: &DeviceMemory, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() <= memory.len_bytes, "the download is longer than its allocation");
        // SAFETY: both sides are at least as long as the copy, and the call has written `bytes` when it returns.
        let result = unsafe { (self.driver.cuMemcpyDtoH_v2)(bytes.as_mut_ptr().cast(), memory.address, bytes.len()) };
        check("cuMemcpyDtoH_v2", result)
    }

    /// Loads the kernel that does nothing.
    pub fn load_empty_kernel(&self) -> Result<EmptyKernel> {
        self.load(EMPTY_PTX, c"nothing").map(EmptyKernel)
    }

    /// Launches one thread of the kernel that does nothing.
    pub fn launch_empty(&self, kernel: &EmptyKernel) -> Result<()> {
        // SAFETY: this kernel has no parameters.
        unsafe { self.launch(kernel.0, 1, 1, null_mut()) }
    }

    /// Loads the Mandelbrot kernel.
    pub fn load_mandelbrot_kernel(&self) -> Result<MandelbrotKernel> {
        self.load(CStr::from_bytes_with_nul(MANDELBROT_PTX.as_bytes())?, c"step").map(MandelbrotKernel)
    }

    /// Takes each point in `points` one step further.
    pub fn launch_mandelbrot(&self, kernel: &MandelbrotKernel, points: &DeviceMemory) -> Result<()> {
        let mut address = points.address;
        let mut count = u32::try_from(points.len_bytes / MANDELBROT_POINT_BYTES)?;
        let blocks = count.div_ceil(MANDELBROT_BLOCK_THREADS);
        let mut parameters = [(&raw mut address).cast(), (&raw mut count).cast()];
        // SAFETY: this kernel takes an address and a `u32`, and touches only that many points there.
        unsafe { self.launch(kernel.0, blocks, MANDELBROT_BLOCK_THREADS, parameters.as_mut_ptr()) }
    }

    fn load(&self, ptx: &CStr, name: &CStr) -> Result<CUfunction> {
        let mut module = null_mut();
        let mut function = null_mut();
        // SAFETY: the results go to locals, and both texts end with a zero.
        unsafe {
            check("cuModuleLoadData", (self.driver.cuModuleLoadData)(&mut module, ptx.as_ptr().cast()))?;
            check("cuModuleGetFunction", (self.driver.cuModuleGetFunction)(&mut function, module, name.as_ptr()))?;
        }
        Ok(function)
    }

    /// # Safety
    /// `function` must come from [`Gpu::load`], and `parameters` must lead to a value for each of its parameters.
    unsafe fn launch(
        &self,
        function: CUfunction,
        blocks: u32,
        threads: u32,
        parameters: *mut *mut c_void,
    ) -> Result<()> {
        // SAFETY: the caller guarantees the function and its parameters. Null is the default stream, and no extras.
        let result = unsafe {
            (self.driver.cuLaunchKernel)(function, blocks, 1, 1, threads, 1, 1, 0, null_mut(), parameters, null_mut())
        };
        check("cuLaunchKernel", result)
    }
}
