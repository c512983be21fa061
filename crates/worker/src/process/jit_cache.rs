//! Where a sandboxed driver keeps the PTX that it has compiled. The driver reads the path when it starts, before the
//! worker has a tenant. So the path names a descriptor, which is later made to stand for the tenant's own folder.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};

pub struct JitCache(OwnedFd);

impl JitCache {
    /// # Safety
    /// The process must have one thread, as this changes its environment.
    pub unsafe fn start_with(folder: &Path) -> Result<JitCache> {
        let folder = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
        // SAFETY: the caller vouches that no other thread reads the environment.
        unsafe { std::env::set_var("CUDA_CACHE_PATH", format!("/proc/self/fd/{}", folder.as_raw_fd())) };
        Ok(JitCache(folder.into()))
    }

    /// With no folder nothing is kept, since the first one is every tenant's.
    pub fn turn_to(mut self, folder: Option<OwnedFd>) -> Result<()> {
        let folder = folder.map_or_else(|| File::open("/dev/null").map(Into::into), Ok)?;
        rustix::io::dup2(folder, &mut self.0)?;
        std::mem::forget(self);
        Ok(())
    }
}
