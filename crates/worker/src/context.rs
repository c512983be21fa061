//! Contexts, and their failure.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, ContextId, ContextInfo, ContextKind, GreenContextId, Kind, Notice, ResourceSetId, Tag,
};

use crate::id::Id;
use crate::staging::Staging;
use crate::stream::{Class, Stream};
use crate::worker::{Outcome, Worker};

const LEGACY_STREAM: CUstream = 1 as _;

pub struct Context {
    raw: CUcontext,
    pub device: u32,
    kind: ContextKind,
    pub failure: Option<CUresult>,
    /// The first refusal of a captured call that nobody waited for.
    pub capture_failure: Option<CUresult>,
    /// Whether the legacy stream or a blocking one had the last work.
    pub last_class: Class,
    pub spare_events: Vec<CUevent>,
    pub staging: Staging,
}

/// Whether an error means that the context is lost, whichever call reported it.
pub fn is_sticky(error: CUresult) -> bool {
    matches!(
        error,
        CUDA_ERROR_ILLEGAL_ADDRESS | CUDA_ERROR_LAUNCH_TIMEOUT | CUDA_ERROR_ASSERT | CUDA_ERROR_HARDWARE_STACK_ERROR
            ..=CUDA_ERROR_LAUNCH_FAILED
                | CUDA_ERROR_TENSOR_MEMORY_LEAK
                | CUDA_ERROR_ECC_UNCORRECTABLE
                | CUDA_ERROR_NVLINK_UNCORRECTABLE
    )
}

impl Worker {
    pub fn context(&mut self, id: Id) -> Outcome<&mut Context> {
        self.contexts.get_mut(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    pub fn enter(&mut self, id: Id) -> Outcome {
        if self.current != id {
            let raw = self.context(id)?.raw;
            cu!(self.driver, cuCtxSetCurrent(raw))?;
            self.current = id;
        }
        Ok(())
    }

    pub fn create_context(&mut self, id: Id, legacy_stream: Id, device: u32, kind: ContextKind) -> Outcome {
        self.handles.vacant(Kind::Context, id)?;
        self.handles.vacant(Kind::Stream, legacy_stream)?;
        let (driver, ordinal) = (self.driver, self.ordinal(device)?);
        self.memory.admit_context(device)?;
        let raw = match kind {
            ContextKind::Primary => {
                self.with_context(id, device, || made!(driver, cuDevicePrimaryCtxRetain(_, ordinal)))?
            }
            // How a thread waits is the client's business.
            ContextKind::Created { flags } => {
                self.with_context(id, device, || made!(driver, cuCtxCreate_v2(_, flags & !CU_CTX_SCHED_MASK, ordinal)))?
            }
            ContextKind::Green { id: green_id, resources, flags } => {
                let (green_id, resources) = (Id::of(green_id), Id::of(resources));
                self.handles.vacant(Kind::GreenContext, green_id)?;
                let resources = self.handles.get::<ResourceSetId>(resources)?;
                let green = made!(driver, cuGreenCtxCreate(_, resources, ordinal, flags))?;
                self.handles.insert(green_id, green as usize, Default::default());
                made!(driver, cuCtxFromGreenCtx(_, green))?
            }
        };
        let (spare_events, staging) = Default::default();
        let (failure, capture_failure, last_class) = (None, None, Class::Legacy);
        let context = Context { raw, device, kind, failure, capture_failure, last_class, spare_events, staging };
        self.contexts.insert(id, context);
        self.handles.insert(id, raw as usize, Default::default());
        self.add_stream(legacy_stream, Stream::new(LEGACY_STREAM, id, Class::Legacy));
        self.enter(id)?;

        let mut info = ContextInfo::default();
        cu!(driver, cuCtxGetStreamPriorityRange(&raw mut info.least_priority, &raw mut info.greatest_priority))?;
        let limit = |which| made!(driver, cuCtxGetLimit(_, which)).map(|value: usize| value as u64);
        info.limits = (0..CU_LIMIT_MAX).map(limit).collect();
        self.answer::<calls::CreateContext>(info)
    }

    /// The client has waited for the context's work.
    pub fn destroy_context(&mut self, id: Id) -> Outcome {
        self.retire_streams(id);
        self.destroy_shared_events_of(id);
        self.unpin_shelter();
        let raw = self.handles.get::<ContextId>(id)?;
        let context = self.contexts.remove(&id).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        self.forget_managed_variables(id);
        self.forget_overhead_of(id, context.device);
        context.staging.free(self.driver);
        self.count_staging();
        self.handles.remove(id);
        self.programs.forget_dead(&self.handles);
        self.current = Id::NONE;
        match context.kind {
            ContextKind::Primary => {
                let ordinal = self.ordinal(context.device)?;
                cu!(self.driver, cuDevicePrimaryCtxRelease_v2(ordinal))?;
                // Somebody else in this process may hold it too, as a green context does.
                cu!(self.driver, cuDevicePrimaryCtxReset_v2(ordinal))
            }
            ContextKind::Created { .. } => cu!(self.driver, cuCtxDestroy_v2(raw)),
            ContextKind::Green { id, .. } => {
                let id = Id::of(id);
                let green = self.handles.get::<GreenContextId>(id)?;
                self.handles.remove(id);
                cu!(self.driver, cuGreenCtxDestroy(green))
            }
        }
    }

    /// Makes every later query and wait of a context report `result`. With no context, does so for all.
    pub fn poison(&mut self, id: Id, result: CUresult, refused: Option<Tag>) {
        if id == Id::NONE {
            let all = Vec::from_iter(self.contexts.keys().copied());
            return all.into_iter().for_each(|id| self.poison(id, result, refused));
        }
        let Some(context) = self.contexts.get_mut(&id).filter(|context| context.failure.is_none()) else { return };
        context.failure = Some(result);
        if is_sticky(result) && self.enter(id).is_ok() {
            // Returns at once, and makes the driver print the failed assertion.
            let _ = cu!(self.driver, cuCtxSynchronize());
        }
        self.output.forward(&mut self.outbox);
        log::debug!("context {:#x} failed with error {result}", id.0);
        if let Ok(context) = id.typed() {
            self.outbox.send(&Notice::ContextFailed { context, result, refused }, &[]);
        }
    }
}
