//! The function table of a CUDA driver: NVIDIA's, or the simulated one.

use std::ffi::c_void;

use outboard_abi::cuda::*;

/// Where NVIDIA's library is looked for. WSL keeps it in a folder of its own.
const LIBRARIES: [&str; 2] = ["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"];

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot load NVIDIA's driver: {0}")]
    Absent(String),
    #[error("libcuda.so.1 here is Outboard's own client, not NVIDIA's driver; take its folder out of LD_LIBRARY_PATH")]
    OurOwn,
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
        // SAFETY: loading runs the library's constructors, which is what any CUDA program does.
        let open = |name| unsafe { libloading::Library::new(name) };
        let library = open(LIBRARIES[0]).or_else(|first| open(LIBRARIES[1]).map_err(|_| first)).map_err(|error| {
            LoadError::Absent(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        })?;
        let library = &*Box::leak(Box::new(library));
        // SAFETY: only the address is taken here.
        let symbol = |name: &str| unsafe { library.get::<*const c_void>(name) }.ok().map(|address| *address);
        if symbol("outboardClientVersion").is_some() {
            return Err(LoadError::OurOwn);
        }
        // SAFETY: NVIDIA's library implements its header, and is never unloaded.
        Ok(unsafe { Driver::from_symbols(symbol) })
    }
}
