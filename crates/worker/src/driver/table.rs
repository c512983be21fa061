//! Loads the function table of a CUDA driver: NVIDIA's, or the simulated one.

use std::error::Error;
use std::ffi::c_void;
use std::path::Path;

use libloading::Library;
use outboard_abi::cuda::*;

/// WSL keeps NVIDIA's libraries in a folder of its own, which the loader does not always know.
const WSL_FOLDER: &str = "/usr/lib/wsl/lib";

/// Why a library of NVIDIA's driver could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The loader found no such library. The value is the loader's own message.
    #[error("cannot load NVIDIA's driver: {0}; {remedy}", remedy = remedy_for_absence())]
    Absent(String),
    /// The loader found Outboard's stand-in for the library.
    #[error("libcuda.so.1 here is Outboard's own client, not NVIDIA's driver; take its folder out of LD_LIBRARY_PATH")]
    OurOwn,
}

fn remedy_for_absence() -> &'static str {
    if Path::new(WSL_FOLDER).is_dir() {
        "under WSL, install it in Windows and not in Linux"
    } else {
        "install it, or start this container with `--gpus all`"
    }
}

/// Loads the library `name` of NVIDIA's driver. Outboard's stand-in for that library is known by the symbol `our_mark`.
pub fn load_nvidia_library(name: &str, our_mark: &str) -> Result<Library, LoadError> {
    match open_unless_ours(name, our_mark) {
        Err(absent @ LoadError::Absent(_)) => {
            open_unless_ours(&format!("{WSL_FOLDER}/{name}"), our_mark).map_err(|_| absent)
        }
        found => found,
    }
}

fn open_unless_ours(path: &str, our_mark: &str) -> Result<Library, LoadError> {
    // SAFETY: loading runs the library's constructors, which is what any CUDA program does.
    let opened = unsafe { Library::new(path) };
    let library = opened.map_err(|error| LoadError::Absent(error.source().unwrap_or(&error).to_string()))?;
    // SAFETY: the symbol is only looked for, and never used.
    let is_ours = unsafe { library.get::<*const c_void>(our_mark) }.is_ok();
    if is_ours { Err(LoadError::OurOwn) } else { Ok(library) }
}

/// Defines `Driver` from the list of the functions of `cuda.h`.
macro_rules! define_driver {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// A CUDA driver. A function of `cuda.h` that this driver lacks answers `CUDA_ERROR_NOT_SUPPORTED`.
        #[allow(non_snake_case, dead_code, reason = "each function of `cuda.h` is a field, used or not")]
        pub struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($ty),*) -> CUresult,)*
        }

        impl Driver {
            /// Makes a driver from a function that finds symbols by name.
            ///
            /// # Safety
            /// Each address that `symbol` gives must be that function of `cuda.h`, and stay valid for ever.
            unsafe fn from_symbols(symbol: impl Fn(&str) -> Option<*const c_void>) -> &'static Driver {
                Box::leak(Box::new(Driver {$(
                    $name: {
                        type Function = unsafe extern "C" fn($($ty),*) -> CUresult;
                        extern "C" fn absent($(_: $ty),*) -> CUresult {
                            log::debug!("this driver has no {}", stringify!($name));
                            CUDA_ERROR_NOT_SUPPORTED
                        }
                        let address = symbol(stringify!($name)).unwrap_or(absent as *const c_void);
                        // SAFETY: the caller vouches for the signature, and `absent` has that signature too.
                        unsafe { std::mem::transmute::<*const c_void, Function>(address) }
                    },
                )*}))
            }
        }
    };
}
outboard_abi::for_each_cuda_function!(define_driver);

impl Driver {
    /// Loads NVIDIA's driver, without initialising it.
    pub fn nvidia() -> Result<&'static Driver, LoadError> {
        let library = load_nvidia_library("libcuda.so.1", "outboardClientVersion")?;
        let library: &'static Library = Box::leak(Box::new(library));
        // SAFETY: only the symbol's address is taken here.
        let symbol = |name: &str| unsafe { library.get::<*const c_void>(name) }.ok().map(|address| *address);
        // SAFETY: NVIDIA's library implements its header, and is never unloaded.
        Ok(unsafe { Driver::from_symbols(symbol) })
    }

    /// Sets the simulator up, and returns it as a driver that has not been initialised.
    pub(crate) fn simulated(config: outboard_sim::Config) -> &'static Driver {
        outboard_sim::configure(config);
        // SAFETY: the simulator's functions are those of `cuda.h`, and are part of this executable.
        unsafe { Driver::from_symbols(outboard_sim::symbol) }
    }
}
