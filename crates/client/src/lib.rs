//! The drop-in `libcuda.so.1`.

/// Marks this library as Outboard's, so that a worker never takes it for NVIDIA's driver.
#[unsafe(no_mangle)]
extern "C" fn outboardClientVersion() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
