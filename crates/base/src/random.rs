//! Random bytes, good enough for keys and tokens.

use std::io;

use rustix::rand::{GetRandomFlags, getrandom};

/// Returns bytes from the kernel's generator, which fails only on kernels too old to run CUDA.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))?;
    }
    Ok(bytes)
}
