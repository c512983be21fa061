//! Has the driver check a call without running it, by capturing it in a stream that is then thrown away.
//!
//! This gives a program the driver's own error at the call, even while the call's real stream is held.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, FunctionId, Launch, LaunchConfig, ParamForm, ParamLayout, Request, Side, Transfer,
};

use crate::id::Id;
use crate::worker::{Call, Outcome, Worker};

impl Worker {
    /// Runs `check` on a capturing stream of the current context.
    fn in_discarded_capture(&mut self, check: impl FnOnce(&mut Worker, CUstream) -> Outcome) -> Outcome {
        let driver = self.driver;
        let stream = made!(driver, cuStreamCreate(_, CU_STREAM_NON_BLOCKING))?;
        let begun = cu!(driver, cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
        let verdict = begun.and_then(|()| check(self, stream));
        let mut graph = std::ptr::null_mut();
        // A refused launch invalidates the capture, which then gives no graph.
        if cu!(driver, cuStreamEndCapture(stream, &raw mut graph)).is_ok() {
            cu!(driver, cuGraphDestroy(graph))?;
        }
        cu!(driver, cuStreamDestroy_v2(stream)).and(verdict)
    }

    /// Gives the error that a call would give.
    pub fn dry_run(&mut self, call: &Call) -> Outcome {
        let context = call.context;
        self.in_discarded_capture(|worker, stream| match &call.request {
            Request::Launch(launch) => worker.issue_launch(stream, launch, &call.bulk),
            Request::CopyMemory(copy) => worker.copy(stream, &copy.transfer),
            &Request::Upload(calls::Upload { to, extent, .. }) => {
                worker.check_staged_copy(context, stream, extent, |from| Transfer { from, to, extent })
            }
            &Request::Download(calls::Download { from, extent }) => {
                worker.check_staged_copy(context, stream, extent, |to| Transfer { from, to, extent })
            }
            Request::MemoryOperations(batch) => worker.memory_operations(stream, &batch.operations),
            Request::Forwarded(forwarded) => worker.forward(forwarded.opcode, stream, &call.bulk),
            _ => Err(CUDA_ERROR_NOT_SUPPORTED),
        })
    }

    /// `transfer` makes the copy from its side in the staging buffer.
    fn check_staged_copy(
        &mut self,
        context: Id,
        stream: CUstream,
        extent: [u64; 3],
        transfer: impl FnOnce(Side) -> Transfer,
    ) -> Outcome {
        let slot = self.stage(context, crate::copy::volume(extent)?)?;
        let verdict = self.issue(stream, &transfer(Side::packed(slot.address(), extent)));
        self.context(context)?.staging.give_back(slot);
        verdict
    }

    /// Whether the driver refuses small blocks for a function. No attribute shows a block size that a kernel requires.
    pub fn restricts_block(&mut self, function: FunctionId, params: &[ParamLayout]) -> bool {
        let zeros = vec![0; params.last().map_or(0, |last| last.range().end)];
        // The driver takes a block of one thread to mean the required one.
        [2, 3].into_iter().any(|threads| {
            let config = LaunchConfig { grid: [1; 3], block: [threads, 1, 1], shared_bytes: 0, attributes: Vec::new() };
            let launch = Launch { function, config, param_form: ParamForm::List };
            let verdict = self.in_discarded_capture(|worker, stream| worker.issue_launch(stream, &launch, &zeros));
            verdict == Err(CUDA_ERROR_INVALID_VALUE)
        })
    }
}
