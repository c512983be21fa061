//! The function table of a CUDA driver: NVIDIA's, or the simulated one.

use std::ffi::c_void;
use std::path::Path;

use libloading::Library;
use outboard_abi::cuda::*;

/// WSL keeps NVIDIA's libraries in a folder of its own, which the loader does not always know.
const WSL_FOLDER: &str = "/usr/lib/wsl/lib";

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot load NVIDIA's driver: {0}; {remedy}", remedy = remedy_for_absence())]
    Absent(String),
    #[error("libcuda.so.1 here is Outboard's own client, not NVIDIA's driver; take its folder out of LD_LIBRARY_PATH")]
    OurOwn,
}

fn remedy_for_absence() -> &'static str {
    match Path::new(WSL_FOLDER).is_dir() {
        true => "under WSL, install it in Windows and not in Linux",
        false => "install it, or start this container with `--gpus all`",
    }
}

/// Loads the library `name` of NVIDIA's driver. Outboard's stand-in for it is known by the symbol `our_mark`.
pub fn load_nvidia_library(name: &str, our_mark: &str) -> Result<Library, LoadError> {
    let open = |path: &str| {
        // SAFETY: loading runs the library's constructors, which is what any CUDA program does.
        let library = unsafe { Library::new(path) }.map_err(|error| {
            LoadError::Absent(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        })?;
        // SAFETY: the symbol is only looked for.
        if unsafe { library.get::<*const c_void>(our_mark) }.is_ok() { Err(LoadError::OurOwn) } else { Ok(library) }
    };
    match open(name) {
        Err(absent @ LoadError::Absent(_)) => open(&format!("{WSL_FOLDER}/{name}")).map_err(|_| absent),
        found => found,
    }
}

macro_rules! driver {
    ($($name:ident($($arg:ident: $ty:ty),*) -> CUresult;)*) => {
        /// Every function of `cuda.h`. One that this driver lacks answers `CUDA_ERROR_NOT_SUPPORTED`.
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($ty),*) -> CUresult,)*
        }

        impl Driver {
            /// # Safety
            /// Each address that `symbol` gives must be that function of `cuda.h`, and stay valid for ever.
            pub unsafe fn from_symbols(symbol: impl Fn(&str) -> Option<*const c_void>) -> &'static Driver {
                Box::leak(Box::new(Driver {$(
                    $name: {
                        extern "C" fn absent($(_: $ty),*) -> CUresult {
                            log::debug!("this driver has no {}", stringify!($name));
                            CUDA_ERROR_NOT_SUPPORTED
                        }
                        let address = symbol(stringify!($name)).unwrap_or(absent as *const c_void);
                        // SAFETY: the caller vouches for the signature, and `absent` has it too.
                        unsafe { std::mem::transmute::<*const c_void, unsafe extern "C" fn($($ty),*) -> CUresult>(address) }
                    },
                )*}))
            }
        }
    };
}
outboard_abi::for_each_cuda_function!(driver);

impl Driver {
    /// Loads NVIDIA's driver, without initialising it.
    pub fn nvidia() -> Result<&'static Driver, LoadError> {
        let library = &*Box::leak(Box::new(load_nvidia_library("libcuda.so.1", "outboardClientVersion")?));
        // SAFETY: only the address is taken here.
        let symbol = |name: &str| unsafe { library.get::<*const c_void>(name) }.ok().map(|address| *address);
        // SAFETY: NVIDIA's library implements its header, and is never unloaded.
        Ok(unsafe { Driver::from_symbols(symbol) })
    }
}
