//! The session's contexts: which is current, and which have failed.

use outboard_abi::cuda::*;
use outboard_base::Map;
use outboard_protocol::calls::{ContextId, ContextKind, Notice, Tag, TypedId};

use crate::connection::ClientLink;
use crate::driver::placement::Placement;
use crate::driver::{ContextHandle, CudaResult, Driver, OwnKernels, is_sticky};

/// One context.
pub struct Context {
    /// The driver's handle.
    pub handle: ContextHandle,
    /// The context's device.
    pub device: u32,
    /// How the context was made, which decides how it is destroyed.
    pub kind: ContextKind,
    /// The error that has poisoned the context.
    pub failure: Option<CUresult>,
    /// The first error of a captured call that nobody waited for. The end of the capture reports it.
    pub capture_failure: Option<CUresult>,
    /// The worker's own kernels, or why they could not be loaded, once that has been tried.
    own_kernels: Option<CudaResult<OwnKernels>>,
}

/// The table of contexts.
pub struct Contexts {
    driver: &'static Driver,
    contexts: Map<ContextId, Context>,
    current: Option<ContextId>,
    /// The loads of the worker's own kernels that the journal has not been told of, with the driver's new ranges.
    pub unjournalled_loads: Vec<(ContextId, Vec<Placement>)>,
}

impl Contexts {
    /// Makes an empty table.
    pub fn new(driver: &'static Driver) -> Contexts {
        Contexts { driver, contexts: Map::default(), current: None, unjournalled_loads: Vec::new() }
    }

    /// Records a new context.
    pub fn insert(&mut self, id: ContextId, handle: ContextHandle, device: u32, kind: ContextKind) {
        self.contexts
            .insert(id, Context { handle, device, kind, failure: None, capture_failure: None, own_kernels: None });
    }

    /// Forgets a context that is about to be destroyed. No context counts as current afterwards.
    pub fn remove(&mut self, id: ContextId) -> CudaResult<Context> {
        let context = self.contexts.remove(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        self.current = None;
        Ok(context)
    }

    /// Returns a context.
    pub fn get(&self, id: ContextId) -> CudaResult<&Context> {
        self.contexts.get(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    /// Returns the ids of all contexts.
    pub fn ids(&self) -> impl Iterator<Item = ContextId> {
        self.contexts.keys().copied()
    }

    /// Returns the oldest context on a device.
    pub fn first_on(&self, device: u32) -> Option<ContextId> {
        self.contexts.iter().filter(|(_, context)| context.device == device).map(|(id, _)| *id).min()
    }

    /// Returns the context that is current in the driver, if it is one of the session's.
    pub fn current(&self) -> Option<ContextId> {
        self.current
    }

    /// Returns the current context and its device.
    pub fn current_with_device(&self) -> CudaResult<(ContextId, u32)> {
        let id = self.current.ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        Ok((id, self.get(id)?.device))
    }

    /// Makes a context current, unless it is so already.
    #[inline]
    pub fn enter(&mut self, id: ContextId) -> CudaResult {
        if self.current != Some(id) {
            self.driver.set_current_context(self.get(id)?.handle)?;
            self.current = Some(id);
        }
        Ok(())
    }

    /// Returns the worker's own kernels in the current context, unless the driver cannot load them.
    ///
    /// The first call loads them, for which the driver may wait for the GPU. So the session must have no work.
    pub fn own_kernels(&mut self) -> Option<OwnKernels> {
        self.load_own_kernels(None)
    }

    /// As [`Contexts::own_kernels`]. In a replay, `wanted` is where the driver reserved ranges for them at the source.
    pub fn load_own_kernels(&mut self, wanted: Option<&[Placement]>) -> Option<OwnKernels> {
        let id = self.current?;
        let context = self.contexts.get_mut(&id)?;
        let load = || {
            let (loaded, placements) = self.driver.while_loading(wanted, || self.driver.load_own_kernels());
            self.unjournalled_loads.push((id, placements));
            // A replay has made other streams by now, so the stream for this must take no range of the load.
            let loaded = loaded.and_then(|kernels| self.driver.store_digest_key(kernels).map(|()| kernels));
            loaded.inspect_err(|error| log::warn!("cannot load the kernels that find changed memory: error {error}"))
        };
        context.own_kernels.get_or_insert_with(load).ok()
    }

    /// Makes a context current that is the worker's own, and not the session's.
    pub fn enter_foreign(&mut self, handle: ContextHandle) -> CudaResult {
        self.driver.set_current_context(handle)?;
        self.current = None;
        Ok(())
    }

    /// Makes every later query and wait of a context report `error`, and tells the client.
    ///
    /// `refused` is the request, if the cause is that the driver refused a call for which nobody waited.
    pub fn poison(&mut self, id: ContextId, error: CUresult, refused: Option<Tag>, client: &mut ClientLink) {
        let Some(context) = self.contexts.get_mut(&id) else { return };
        if context.failure.is_some() {
            return;
        }
        context.failure = Some(error);
        if is_sticky(error) && self.enter(id).is_ok() {
            // This returns at once, and makes the driver print the failed assertion.
            let _ = self.driver.synchronize_context();
        }
        client.forward_kernel_output();
        log::debug!("context {:#x} failed with error {error}", id.bits());
        client.send(&Notice::ContextFailed { context: id, result: error, refused }, &[]);
    }

    /// Poisons every context, for the failure of a call that names none.
    pub fn poison_all(&mut self, error: CUresult, refused: Option<Tag>, client: &mut ClientLink) {
        for id in Vec::from_iter(self.ids()) {
            self.poison(id, error, refused, client);
        }
    }

    /// Makes a context's capture end in `error`, since a graph must never silently lack a call.
    pub fn spoil_capture(&mut self, id: ContextId, error: CUresult) {
        if let Some(context) = self.contexts.get_mut(&id) {
            context.capture_failure.get_or_insert(error);
        }
    }

    /// Takes the error that has spoiled a context's capture.
    pub fn take_capture_failure(&mut self, id: ContextId) -> CudaResult<Option<CUresult>> {
        let context = self.contexts.get_mut(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        Ok(context.capture_failure.take())
    }
}
