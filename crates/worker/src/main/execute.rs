//! Makes one admitted call, by handing its operation the parts that it needs.
//!
//! A call's result is never lost: the client gets a reply, or else a failure poisons the call's context or spoils its
//! capture.

use std::ops::Range;
use std::time::Instant;

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, Allocates, Malformed, Mode, Notice, Payload, QueryResult, Request, Route, TimingOutcome, Work,
};
use outboard_protocol::supervisor::RunState;

use super::worker::Worker;
use crate::admission::{Admitted, Conditions, Position};
use crate::completion::{Load, Pacing, report_untimed};
use crate::connection::Call;
use crate::driver::placement::Placement;
use crate::driver::{CudaResult, StreamHandle, is_sticky};
use crate::journal::{self, Made};
use crate::objects::Caller;
use crate::ops::{self, graph};
use crate::vram::{AllocationId, ChunkParts};

/// The answer to a query whose work has not all reached the driver.
const NOT_DONE: CudaResult<QueryResult> = Ok(QueryResult { is_done: false });

fn caller_of(route: &Route) -> Caller {
    if route.wants_reply { Caller::Waits } else { Caller::HasGoneOn }
}

impl Worker {
    /// Makes a call, and deals with its result.
    pub fn execute(&mut self, admitted: Admitted) -> Result<(), Malformed> {
        let Admitted { mut call, position } = admitted;
        if self.batcher.is_wanted() && self.make_place_in_run(&call) {
            self.batcher.push(call);
            return Ok(());
        }
        self.tracker.replace_flag(&mut self.objects.contexts, &mut self.client);
        if let Request::PatchMirror(patch) = &call.request {
            return self.host_memory.mirrors.apply_patch(patch.address, &call.payload);
        }
        let result = self.make_and_journal(&mut call, position, None);
        let code = result.err().unwrap_or(CUDA_SUCCESS);
        log::trace!("{} {} -> {code}", call.ticket, call.request.name());
        if let Err(error) = result {
            self.handle_failure(&call, error);
        }
        if call.route.wants_reply {
            self.client.send(&Notice::Reply { ticket: call.ticket, result: code }, self.answer.bytes());
        }
        // If the call has asked the server for memory, the next call needs the allowance that came with the answer.
        self.scheduler.refresh_directive();
        Ok(())
    }

    /// Counts a launch as work of its stream, and returns whether it can join a run. A run that it cannot join goes first.
    fn make_place_in_run(&mut self, call: &Call) -> bool {
        let directive = self.scheduler.directive();
        let is_plain = matches!(&call.request, Request::Launch(launch) if launch.config.attributes.is_empty())
            && call.route.stream.is_some()
            && !call.is_timed
            && (call.route.mode, call.route.wants_reply) == (Mode::Run, false)
            && (directive.run_state, Pacing::of(directive)) == (RunState::Running, Pacing::Unpaced);
        let is_next = is_plain && self.batcher.first_of_run().is_some_and(|first| first.route == call.route);
        if let Some(stream) = call.route.stream.filter(|_| is_next) {
            // No marker may go in here, as it would come before the launches that it marks.
            self.client.gate.count_work();
            let load = Load { calls: 1, calls_with_effects: 1, staged_bytes: 0 };
            return self.tracker.stream_mut(stream).map(|stream| stream.add_load(load)).is_ok();
        }
        self.launch_run();
        self.tracker.replace_flag(&mut self.objects.contexts, &mut self.client);
        // To make or destroy a graph, the driver may wait for work that waits for this thread.
        let (_, conditions) = self.admission_and_conditions();
        is_plain && !conditions.may_wait_for_dispatcher(call.route.context) && self.prepare(call).is_ok()
    }

    /// Gives the driver the run of launches that is waiting, if one is.
    #[inline]
    pub fn launch_run(&mut self) {
        let Some(first) = self.batcher.first_of_run() else { return };
        let (Route { context: Some(context), stream: Some(stream), .. }, tag) = (first.route, first.request.tag())
        else {
            return;
        };
        let Worker { driver, objects, vram, tracker, batcher, client, journal, .. } = self;
        let stream = objects.contexts.enter(context).and_then(|()| Ok(tracker.stream(stream)?.handle));
        let image_of = |code| journal.image_of(code);
        let result =
            stream.and_then(|stream| batcher.launch_run(driver, objects, &mut vram.overhead, stream, image_of));
        if let Err(error) = result {
            batcher.drop_run();
            objects.contexts.poison(context, error, (!is_sticky(error)).then_some(tag), client);
        }
    }

    /// Makes a call that is not the client's, and only returns its result.
    ///
    /// In a replay, `placements` are the ranges that the call had at the source.
    pub fn make_unasked(&mut self, call: &mut Call, placements: Option<&[Placement]>) -> CudaResult {
        self.make_and_journal(call, Position::InOrder, placements)
    }

    /// Makes a call, and adds it to the journal if it leaves something that a replay has to make.
    #[inline]
    fn make_and_journal(&mut self, call: &mut Call, position: Position, wanted: Option<&[Placement]>) -> CudaResult {
        if call.properties.payload == Payload::Code {
            self.client.scan_for_printf(&call.payload);
        }
        self.answer.clear();
        self.objects.handles.set_caller(caller_of(&call.route));
        let Some(rule) = journal::rule_for(call) else { return self.prepare_and_make(call, position) };

        if rule.may_change_launches(call) {
            self.batcher.retire_graphs();
            // No graph may outlast its code or its context.
            if matches!(call.request, Request::UnloadCode(_) | Request::DestroyContext(_)) {
                self.batcher.destroy_retired(self.driver);
            }
        }
        for (context, placements) in self.objects.contexts.unjournalled_loads.drain(..) {
            self.journal.record_own_kernels(context, placements);
        }
        self.objects.handles.begin_trace();
        let driver = self.driver;
        let (result, placements) = match rule.takes_addresses {
            true => driver.while_loading(wanted, || self.prepare_and_make(call, position)),
            false => (self.prepare_and_make(call, position), Vec::new()),
        };
        if rule.loads.is_some() && wanted.is_some_and(|wanted| wanted != placements) {
            log::debug!("{:?} reserved {placements:x?}, and at the source {wanted:x?}", call.request);
            self.journal.has_shifted_code = true;
        }
        let pinned_start = |range: Range<u64>| self.host_memory.space.start_of_pinned(range.start);
        let made = Made {
            pinned: journal::memory_named_by(call).into_iter().filter_map(pinned_start).collect(),
            result: result.err().unwrap_or(CUDA_SUCCESS),
            answer: self.answer.bytes(),
            trace: self.objects.handles.end_trace(),
            placements,
        };
        self.journal.record(rule, call, made);
        if self.journal.has_doubled() {
            self.compact_journal();
        }
        result
    }

    #[inline]
    fn prepare_and_make(&mut self, call: &mut Call, position: Position) -> CudaResult {
        if call.is_timed {
            return self.make_timed(call, position);
        }
        let stream = self.prepare(call)?;
        match call.route.mode {
            Mode::Run | Mode::Capture => self.make(call, stream, position),
            Mode::DryRun => self.dry_run(call),
        }
    }

    /// Makes a call between the two events of a timer. The call is made even if it cannot be timed.
    #[cold]
    fn make_timed(&mut self, call: &mut Call, position: Position) -> CudaResult {
        let result = self.prepare(call).and_then(|handle| {
            let (context, stream) = call.route.context.zip(call.route.stream).ok_or(CUDA_ERROR_INVALID_HANDLE)?;
            if self.tracker.timers.start(call.ticket, context, handle).is_err() {
                report_untimed(call.ticket, TimingOutcome::Lost, &mut self.client);
            }
            self.make(call, handle, position)?;
            self.tracker.stop_timer(stream, &mut self.client);
            Ok(())
        });
        if result.is_err() {
            self.tracker.timers.cancel();
            report_untimed(call.ticket, TimingOutcome::Refused, &mut self.client);
        }
        result
    }

    /// Makes a call's context current, and counts the call as work of its stream. Returns that stream's handle.
    fn prepare(&mut self, call: &Call) -> CudaResult<StreamHandle> {
        let Call { route, properties, .. } = call;
        if let Request::Unknown(_) = call.request {
            self.client.send(&Notice::Unsupported { tag: call.request.tag() }, &[]);
            return Err(CUDA_ERROR_NOT_SUPPORTED);
        }
        // A client that is short of memory waits for such calls, so that they can be refused.
        if properties.allocates == Allocates::UnknownAmount
            && route.wants_reply
            && !self.vram.overhead.may_driver_grow()
        {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        if let Some(context) = route.context {
            self.objects.contexts.enter(context)?;
        }
        let Some(id) = route.stream else { return Ok(StreamHandle::NULL) };
        let stream = self.tracker.stream(id)?;
        if Some(stream.context) != route.context {
            return Err(CUDA_ERROR_INVALID_HANDLE);
        }
        let handle = stream.handle;
        let work = properties.stream.ok_or(CUDA_ERROR_INVALID_VALUE)?.work;
        if work == Work::Bookkeeping {
            return Ok(handle);
        }
        // Work after a refused call would compute from data that was never made.
        if let Some(failure) = self.objects.contexts.get(stream.context)?.failure {
            return Err(failure);
        }
        let calls_with_effects = match work {
            Work::Bookkeeping | Work::Inspection => return Ok(handle),
            Work::Silent => 0,
            Work::WithEffects => 1,
        };
        if route.mode != Mode::Capture {
            self.client.gate.count_work();
            let load = Load { calls: 1, calls_with_effects, staged_bytes: 0 };
            self.precedence.note_work(self.scheduler.directive());
            let pacing = Pacing::of(self.scheduler.directive());
            self.tracker.begin_work(id, load, pacing, &mut self.objects.contexts, &mut self.client)?;
        }
        Ok(handle)
    }

    /// Sees that the program learns of a call's failure, and that it does not wait for the call for ever.
    fn handle_failure(&mut self, call: &Call, error: CUresult) {
        let contexts = &mut self.objects.contexts;
        let client = &mut self.client;
        if let Some(refusal) = self.objects.handles.take_refusal() {
            client.explain_refusal(refusal);
        }
        let mut poison = |refused| match call.route.context {
            Some(context) => contexts.poison(context, error, refused, client),
            None => contexts.poison_all(error, refused, client),
        };
        if is_sticky(error) {
            poison(None);
        } else if call.route.wants_reply {
            // The reply carries the error.
        } else if call.route.mode == Mode::Capture {
            if let Some(context) = call.route.context {
                contexts.spoil_capture(context, error);
            }
        } else if let Request::Unknown(_) = call.request {
            // The client has been told which request it was already.
            poison(None);
        } else {
            poison(Some(call.request.tag()));
        }
        if self.tracker.is_fence_open(call.ticket) {
            self.tracker.fence_after_failure(call.route.stream, call.ticket, contexts, client);
        }
    }

    /// Has the driver check a call without running it, which works even while the call's real stream is held.
    fn dry_run(&mut self, call: &Call) -> CudaResult {
        let Worker { driver, objects, vram, host_memory, answer, .. } = self;
        let payload = &call.payload;
        // The run has a stream of its own, and may come while a host node waits.
        let lender = call.route.context.filter(|context| objects.spare_streams.give_up_one(driver, *context));
        let verdict = driver.dry_run(|stream| match &call.request {
            Request::Launch(request) => ops::launch::issue(driver, objects, stream, request, payload),
            Request::CopyMemory(request) => {
                ops::copy::copy(driver, &objects.handles, host_memory, stream, &request.transfer)
            }
            Request::Upload(request) => ops::copy::check_upload(driver, objects, host_memory, stream, request),
            Request::Download(request) => ops::copy::check_download(driver, objects, host_memory, stream, request),
            Request::MemoryOperations(request) => driver.batch_memory_operations(stream, &request.operations),
            Request::Forwarded(request) => {
                ops::forwarded::forward(driver, objects, &mut vram.overhead, stream, request.opcode, payload, answer)
            }
            // The other requests declare `DryRun::Impossible`.
            _ => Err(CUDA_ERROR_NOT_SUPPORTED),
        });
        if let Some(context) = lender {
            objects.spare_streams.take_back_one(driver, context);
        }
        verdict
    }

    /// Runs a call's operation. `stream` is the driver's handle of the call's stream.
    ///
    /// There is one arm for each request. A request that is one method of one part needs no function in `ops`.
    fn make(&mut self, call: &mut Call, stream: StreamHandle, position: Position) -> CudaResult {
        use Request::*;
        let Worker {
            driver,
            intake,
            answer,
            vram,
            tracker,
            host_memory,
            card_mirrors,
            peers,
            objects,
            journal,
            client,
            scheduler,
            ..
        } = self;
        let Call { ticket, route, payload, staged_payload, .. } = call;
        let ticket = *ticket;
        // These are errors only for a request that needs them.
        let context_id = route.context.ok_or(CUDA_ERROR_INVALID_CONTEXT);
        let stream_id = route.stream.ok_or(CUDA_ERROR_INVALID_HANDLE);

        match &call.request {
            // The session.
            Hello(it) => {
                let welcome = ops::greeting::greet(driver, objects, vram, host_memory, it, || intake.cache_samples());
                answer.set_from(it, welcome)?;
                journal.hello = Some(it.clone());
                Ok(())
            }
            Forwarded(it) => {
                graph::callbacks::note_forwarded(driver, objects, tracker, route, it.opcode, payload)?;
                ops::forwarded::forward(driver, objects, &mut vram.overhead, stream, it.opcode, payload, answer)
            }
            Unknown(_) => Err(CUDA_ERROR_NOT_SUPPORTED),
            SyncClock(calls::SyncClock { arrival_ns }) | TimeNextCall(calls::TimeNextCall { arrival_ns }) => {
                client.timeline.sync(Instant::now(), *arrival_ns);
                Ok(())
            }

            // Ordering. For a barrier and the two waits, being admitted is all there is to do.
            Barrier(_) | AwaitFence(_) | AwaitPatchRound(_) => Ok(()),
            Fence(_) => tracker.awaited_fence(stream_id?, ticket, &mut objects.contexts, host_memory, client),
            OrderedFence(_) => tracker.fence(stream_id?, ticket, &mut objects.contexts, client),
            Hold(_) => ops::stream::pass_hold(tracker, stream_id?),
            Release(_) => ops::stream::release(tracker, stream_id?),

            // Contexts.
            CreateContext(it) => {
                answer.set_from(it, ops::context::create(driver, objects, vram, host_memory, tracker, it))
            }
            DestroyContext(_) => {
                card_mirrors.leave_context(context_id?, &mut objects.contexts);
                ops::context::destroy(driver, objects, vram, host_memory, tracker, client, context_id?)
            }
            SplitResourceByCount(it) => answer.set_from(it, driver.split_resource_by_count(it)),
            SplitResource(it) => answer.set_from(it, driver.split_resource(it)),
            DescribeResources(it) => ops::context::describe_resources(driver, &mut objects.handles, it),

            // Streams and events. The driver knows nothing of parked calls, so a query that overtakes any is not done.
            CreateStream(it) => ops::stream::create(driver, objects, tracker, context_id?, it),
            DestroyStream(_) => ops::stream::destroy(driver, objects, tracker, client, stream_id?),
            QueryStream(it) if position == Position::AheadOfParked => answer.set_from(it, NOT_DONE),
            QueryStream(it) => {
                let result = ops::stream::query(driver, &mut objects.contexts, host_memory, tracker, client, stream);
                answer.set_from(it, result)
            }
            MemoryOperations(it) => driver.batch_memory_operations(stream, &it.operations),
            RecordEvent(it) => ops::event::record(driver, objects, tracker, client, stream_id?, it, ticket),
            QueryEvent(it) if position == Position::AheadOfParked => answer.set_from(it, NOT_DONE),
            QueryEvent(it) => {
                answer.set_from(it, ops::event::query(driver, objects, host_memory, tracker, client, it.event))
            }
            ElapsedTime(it) => answer.set_from(it, ops::event::elapsed_time(driver, objects, it)),

            // Credit and the heap.
            AskCredit(it) => {
                answer.set_from(it, ops::memory::ask_credit(&mut vram.accounts, &mut objects.contexts, it))
            }
            ReturnCredit(it) => vram.accounts.return_credit(it.device, it.bytes),
            AvailableMemory(it) => {
                answer.set_from(it, ops::memory::available(&vram.accounts, &mut objects.contexts, scheduler, it.device))
            }
            Charge(it) => vram.accounts.spend_fixed(it.device, it.bytes),
            CreateChunks(it) => ops::memory::create_chunks(vram, host_memory, it),
            ReleaseChunks(it) => vram.free_chunks(it.address, it.len_bytes, host_memory),
            LocateAddress(it) => answer.set_from(it, driver.allocation_at(it.address)),

            // The program's virtual memory.
            CreateMemory(it) => {
                let gpu = tracker.gpu_activity();
                ops::virtual_memory::create(&mut objects.contexts, vram, host_memory, client, gpu, it)
            }
            ReleaseMemory(it) => vram.free(AllocationId::Created(it.id), host_memory),
            MapMemory(it) => ops::virtual_memory::map(vram, it),
            UnmapMemory(it) => vram.allocations.unmap(it.address, it.len_bytes, &mut host_memory.mirrors),
            SetAccess(it) => vram.allocations.set_access(it.address, it.len_bytes, &it.access),

            // Host memory. `execute` has applied a patch already, since a bad one ends the session.
            Pin(it) => {
                ops::host_memory::pin(driver, &mut objects.contexts, host_memory, client, tracker.gpu_activity(), it)
            }
            Unshare(it) => ops::host_memory::unshare(host_memory, it.address, payload),
            Unpin(it) => ops::host_memory::unpin(driver, host_memory, peers, client, it.address),
            MirrorPart(it) => {
                ops::host_memory::mirror_part(&mut objects.contexts, host_memory, client, tracker.gpu_activity(), it)
            }
            PatchMirror(_) => Ok(()),
            EndPatchRound(it) => {
                host_memory.mirrors.end_round(it.round);
                Ok(())
            }
            MirrorVariable(it) => {
                ops::host_memory::mirror_variable(&mut objects.code, &mut host_memory.mirrors, client, it)
            }
            MirrorMapping(it) => {
                ops::host_memory::mirror_mapping(&mut objects.contexts, vram, host_memory, tracker, client, it)
            }
            UnmirrorMapping(it) => ops::host_memory::unmirror_mapping(vram, &mut host_memory.mirrors, it.address),

            // Card mirrors. For the last two requests, being admitted is all there is to do.
            OpenCardMirror(it) => {
                let parts = &mut ChunkParts { vram, host_memory, contexts: &mut objects.contexts, client };
                answer.set_from(it, card_mirrors.open(it, |range| objects.code.is_managed(range), parts))
            }
            MakeRoom(it) => {
                // The client asks again until the session has no work, which only markers can show.
                tracker.mark_all(&mut objects.contexts, client);
                let parts = &mut ChunkParts { vram, host_memory, contexts: &mut objects.contexts, client };
                answer.set_from(it, card_mirrors.make_room(it, tracker.gpu_activity(), parts))
            }
            UploadedToMirror(_) | AwaitCardWrites(_) => Ok(()),

            // Sharing with other processes.
            ExportIpc(it) => answer.set_from(it, ops::ipc::export(driver, objects, vram, &it.what)),
            WithdrawExport(it) => {
                objects.exports.withdraw(it.key);
                Ok(())
            }
            ImportChunks(it) => ops::ipc::import_chunks(driver, objects, vram, host_memory, it),
            ImportMemory(it) => ops::ipc::import_memory(driver, &objects.exports, vram, host_memory, it),
            CreateSharedEvent(it) => objects.shared_events.create(it.id, it.key, &objects.contexts, &objects.exports),
            WaitSharedEvent(it) => objects.shared_events.wait_in_stream(it.id, stream),
            DestroySharedEvent(it) => objects.shared_events.destroy(it.id, &mut objects.exports),

            // Peer connections.
            OpenPeer(it) => peers.open(it, client),
            PassMessage(it) => {
                peers.pass(it, &host_memory.space, client);
                Ok(())
            }
            ClosePeer(it) => {
                peers.close(it.id);
                Ok(())
            }

            // Copies.
            Upload(it) => {
                let slot = match staged_payload.take() {
                    Some(slot) => slot,
                    None => ops::copy::stage_rows(host_memory, &mut objects.contexts, context_id?, payload)?,
                };
                ops::copy::upload(driver, &objects.handles, host_memory, tracker, stream_id?, it, slot)
            }
            Download(it) => {
                ops::copy::download(driver, objects, host_memory, tracker, stream_id?, it, ticket)?;
                // The download's timer has to come before the marker that ends the download.
                tracker.stop_timer(stream_id?, client);
                tracker.awaited_fence(stream_id?, ticket, &mut objects.contexts, host_memory, client)
            }
            CopyMemory(it) => {
                if ops::copy::reads_host_memory(&it.transfer) && route.mode != Mode::Capture {
                    tracker.enforce_implicit_order(stream_id?)?;
                }
                ops::copy::copy(driver, &objects.handles, host_memory, stream, &it.transfer)
            }

            // Code.
            LoadCode(it) => ops::code::load(driver, objects, it, payload, answer),
            UnloadCode(it) => ops::code::unload(driver, objects, &mut host_memory.mirrors, it.id),
            ListKernels(it) => answer.set_from(it, ops::code::list_kernels(driver, &objects.code, it.code)),
            LoadKernels(it) => ops::code::load_kernels(driver, &objects.code, it.code),
            CheckKernel(it) => ops::code::check_kernel(driver, &objects.code, it),
            FindFunction(it) => {
                answer.set_from(it, ops::code::find_function(driver, objects, &mut vram.overhead, it, caller_of(route)))
            }
            FindGlobal(it) => answer.set_from(it, ops::code::find_global(driver, objects, it)),
            FindReference(it) => ops::code::find_reference(driver, objects, it),
            CreateLinker(it) => answer.set_from(it, ops::linker::create(driver, objects, it)),
            AddToLinker(it) => ops::linker::add(driver, objects, it, std::mem::take(payload), answer),
            CompleteLinker(it) => ops::linker::complete(driver, objects, it, answer),
            DestroyLinker(it) => ops::linker::destroy(driver, objects, it.id),

            // Launches, and the objects that kernels use.
            Launch(it) => ops::launch::launch(driver, objects, &mut vram.overhead, stream, it, payload),
            ClusterOccupancy(it) => answer.set_from(it, ops::launch::cluster_occupancy(driver, objects, it)),
            EncodeTensorMap(it) => answer.set_from(it, ops::tensor_map::encode(driver, it)),
            CreateTexture(it) => answer.set_from(it, ops::texture::create(driver, &objects.handles, it)),
            CreateSurface(it) => answer.set_from(it, ops::texture::create_surface(driver, &objects.handles, it)),
            MapArrays(it) => ops::array::map(driver, objects, vram, stream, it),

            // Graphs.
            BeginCapture(it) => graph::capture::begin(driver, &objects.handles, stream, it),
            EndCapture(_) => graph::capture::end(driver, objects, context_id?, stream, answer),
            GetCapturePoint(it) => answer.set_from(it, graph::capture::point(driver, &mut objects.handles, stream)),
            UpdateCapture(it) => graph::capture::update(driver, &objects.handles, stream, it),
            AddNode(it) => answer.set_from(it, graph::nodes::add(driver, objects, &mut vram.overhead, host_memory, it)),
            SetNodeParams(it) => graph::nodes::set_params(driver, objects, &mut vram.overhead, host_memory, it),
            GetNodeParams(it) => answer.set_from(it, graph::nodes::get_params(driver, objects, host_memory, it.node)),
            FindOutermostOwner(it) => answer.set_from(it, graph::nodes::outermost_owner(&objects.handles, it.node)),
            ListNodes(it) => answer.set_from(it, graph::edges::list_nodes(driver, &mut objects.handles, it.which)),
            ChangeEdges(it) => graph::edges::change(driver, &objects.handles, it),
            PrintGraph(it) => answer.set_from(it, graph::edges::print(driver, &objects.handles, it)),
            Instantiate(it) => graph::instances::instantiate(driver, objects, it, answer),
            UpdateExec(it) => graph::instances::update(driver, &mut objects.handles, it, answer),
            GetDeviceHandle(it) => answer.set_from(it, graph::instances::device_handle(&objects.handles, it.exec)),
            HostFunction(it) => {
                graph::callbacks::capture_host_function(driver, &mut objects.host_nodes, stream, it.callback)
            }
            HostNodeDone(it) => objects.host_nodes.finish_run(it.run),
            CreateUserObject(it) => graph::callbacks::create_user_object(driver, objects, it),
        }
    }
}
