//! Where a sandboxed driver keeps the PTX that it has compiled.
//!
//! The driver reads the path of that folder when it starts, before the worker has a tenant. So the path names a
//! descriptor, which is later made to stand for the tenant's own folder.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};

use crate::driver::set_variable_while_single_threaded;

/// The descriptor through which the driver reaches its cache.
pub struct JitCache(OwnedFd);

impl JitCache {
    /// Points the driver at the folder for spare workers. Fails if the process has more than one thread.
    pub fn start_with(folder: &Path) -> Result<JitCache> {
        let folder = File::open(folder).with_context(|| format!("cannot open {}", folder.display()))?;
        set_variable_while_single_threaded("CUDA_CACHE_PATH", &format!("/proc/self/fd/{}", folder.as_raw_fd()))?;
        Ok(JitCache(folder.into()))
    }

    /// Points the driver at the tenant's folder. With none, nothing is kept, since all tenants share the first folder.
    pub fn switch_to(mut self, folder: Option<OwnedFd>) -> Result<()> {
        let folder = match folder {
            Some(folder) => folder,
            None => File::open("/dev/null")?.into(),
        };
        rustix::io::dup2(folder, &mut self.0)?;
        // The descriptor stays open for as long as the driver runs.
        std::mem::forget(self);
        Ok(())
    }
}
