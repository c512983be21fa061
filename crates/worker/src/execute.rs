//! Makes one call, and sees that its result is never lost: it is answered, or it poisons the context.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{
    self, Allocates, CodeKind, Malformed, MemoryRef, Mode, Needs, Notice, PinnedPages, QueryResult, ReferenceId,
    Request, VariableLookup, Work,
};

use crate::context::is_sticky;
use crate::id::Id;
use crate::progress::Load;
use crate::worker::{Call, Outcome, Worker};

impl Worker {
    /// Whether a call can go to the driver now without making the dispatcher wait.
    pub fn is_ready(&self, call: &Call) -> bool {
        let Some(stream) = self.streams.get(&call.stream) else {
            // Loading code may wait for the GPU, which may be waiting at a host node for this very thread.
            let loads = call.properties.needs == Needs::CodeLoading;
            return !(loads && self.host_nodes.exist && self.progress.is_busy()) && self.passes_gate(call, None);
        };
        match call.properties.needs {
            Needs::Release => stream.releases > 0,
            Needs::PatchRound(round) => self.host.step >= round,
            Needs::Fence(ticket) => !self.progress.open.contains(&ticket),
            Needs::Nothing
            | Needs::SwapAtRest
            | Needs::IdleContext
            | Needs::ResidentMemory
            | Needs::CodeLoading
            | Needs::Turn => {
                let has_room = call.route.mode == Mode::Capture || stream.has_room(self.limits.is_tight());
                has_room && self.passes_gate(call, Some(stream))
            }
        }
    }

    /// With `overtakes`, the call is an urgent one that runs ahead of parked calls which it would else follow.
    pub fn execute(&mut self, mut call: Call, overtakes: bool) -> Result<(), Malformed> {
        self.replace_flag();
        let route = call.route;
        if let Request::PatchMirror(patch) = &call.request {
            return self.host.apply(patch.address, &call.bulk);
        }
        self.answer.clear();
        self.handles.is_queued_call = !route.wants_reply;
        let is_known = !matches!(call.request, Request::Unknown(_));
        let result = if is_known {
            self.prepare(&call).and_then(|stream| match route.mode {
                Mode::DryRun => self.dry_run(&call),
                Mode::Run | Mode::Capture => self.make(&mut call, stream, overtakes),
            })
        } else {
            self.outbox.send(&Notice::Unsupported { tag: call.request.tag() }, &[]);
            Err(CUDA_ERROR_NOT_SUPPORTED)
        };
        log::trace!("{} {} -> {}", call.ticket, call.request.name(), result.err().unwrap_or(CUDA_SUCCESS));

        if let Err(error) = result {
            self.explain_lack_of_handles();
            if is_sticky(error) {
                self.poison(call.context, error, None);
            } else if !route.wants_reply && route.mode == Mode::Capture {
                self.spoil_capture(call.context, error);
            } else if !route.wants_reply {
                // The client has been told the name of an unknown request already.
                self.poison(call.context, error, is_known.then(|| call.request.tag()));
            }
            // A refused fence still stands for its stream's earlier work, if there is such a stream.
            let is_open = self.progress.open.contains(&call.ticket);
            if is_open && self.fence_at_leisure(call.stream, call.ticket).is_err() {
                self.progress.open.remove(&call.ticket);
                self.outbox.send(&Notice::Done { tickets: vec![call.ticket] }, &[]);
            }
        }
        if route.wants_reply {
            let result = result.err().unwrap_or(CUDA_SUCCESS);
            self.outbox.send(&Notice::Reply { ticket: call.ticket, result }, &self.answer);
        }
        Ok(())
    }

    /// Makes the call's context current, and gives its stream.
    fn prepare(&mut self, call: &Call) -> Outcome<CUstream> {
        let Call { context, stream, route, properties, .. } = *call;
        // A client that is short of memory waits for these, so that they can be refused.
        let grows_driver = properties.allocates == Allocates::UnknownAmount;
        if grows_driver && route.wants_reply && !self.supervisor.may_driver_grow() {
            return Err(CUDA_ERROR_OUT_OF_MEMORY);
        }
        if context != Id::NONE {
            self.enter(context)?;
        }
        if stream == Id::NONE {
            return Ok(std::ptr::null_mut());
        }
        let raw =
            self.streams.get(&stream).filter(|stream| stream.context == context).ok_or(CUDA_ERROR_INVALID_HANDLE)?.raw;
        let work = properties.stream.ok_or(CUDA_ERROR_INVALID_VALUE)?.work;
        let writers = match work {
            Work::Bookkeeping => return Ok(raw),
            Work::Inspection => None,
            Work::Silent => Some(0),
            Work::WithEffects => Some(1),
        };
        // Work after a refused call would compute from data that was never made.
        self.context(context)?.failure.map_or(Ok(()), Err)?;
        if let Some(writers) = writers.filter(|_| route.mode != Mode::Capture) {
            self.begin_work(stream, Load { calls: 1, writers, staged_bytes: 0 })?;
        }
        Ok(raw)
    }

    /// `stream` is the driver's handle of the call's stream.
    fn make(&mut self, call: &mut Call, stream: CUstream, overtakes: bool) -> Outcome {
        use Request::*;
        let (ticket, route, bulk) = (call.ticket, call.route, &mut call.bulk);
        match &call.request {
            Unknown(_) => Err(CUDA_ERROR_NOT_SUPPORTED),
            Barrier(_) | PatchMirror(_) | AwaitPatchRound(_) | AwaitFence(_) => Ok(()),
            Hello(it) => self.greet(it.session, it.base, it.device_bytes, it.host_bytes),
            Forwarded(it) => self.forward(it.opcode, stream, bulk),

            Fence(_) => self.fence(call.stream, ticket),
            OrderedFence(_) => self.fence_at_leisure(call.stream, ticket),
            Hold(_) => self.stream(call.stream).map(|stream| stream.releases -= 1),
            Release(_) => self.stream(call.stream).map(|stream| stream.releases += 1),
            QueryStream(_) if overtakes => self.answer::<calls::QueryStream>(QueryResult { is_done: false }),
            QueryEvent(_) if overtakes => self.answer::<calls::QueryEvent>(QueryResult { is_done: false }),
            QueryStream(_) => self.answer_query::<calls::QueryStream>(cu!(self.driver, cuStreamQuery(stream))),
            QueryEvent(it) => self.query_event(Id::of(it.event)),
            HostNodeDone(it) => self.host_nodes.finish(it.run),

            CreateContext(it) => self.create_context(Id::of(it.id), Id::of(it.legacy_stream), it.device, it.kind),
            DestroyContext(_) => self.destroy_context(call.context),
            SplitResourceByCount(it) => self.split_resource(it.input.0, it.groups, it.flags, it.min_count),
            SplitResource(it) => self.split_resource_as(it.input.0, &it.params, it.flags, it.makes_groups),
            DescribeResources(it) => self.describe_resources(Id::of(it.id), &it.resources),
            CreateStream(it) => self.create_stream(call.context, Id::of(it.id), it.flags, it.priority),
            DestroyStream(_) => self.destroy_stream(call.stream),
            RecordEvent(it) => {
                self.record_event(call.stream, Id::of(it.event), it.flags, it.is_fence.then_some(ticket))
            }
            ElapsedTime(it) => self.elapsed_time(Id::of(it.start), Id::of(it.end)),
            MemoryOperations(it) => self.memory_operations(stream, &it.operations),

            AskCredit(it) => self.ask_credit(it.device, it.need_bytes, it.want_bytes),
            ReturnCredit(it) => self.return_credit(it.device, it.bytes),
            AvailableMemory(it) => self.available_memory(it.device),
            Charge(it) => self.charge_fixed(it.device, it.bytes),
            CreateChunks(it) => self.back(it.device, it.address, it.chunk_bytes, it.count),
            ReleaseChunks(it) => self.unback(it.address, it.len_bytes),
            LocateAddress(it) => self.locate_address(it.address),
            CreateMemory(it) => self.create_memory(Id::of(it.id), it.len_bytes, it.properties),
            ReleaseMemory(it) => self.release_memory(Id::of(it.id)),
            MapMemory(it) => self.map(Id::of(it.id), it.address, it.len_bytes),
            UnmapMemory(it) => self.unmap(it.address, it.len_bytes),
            SetAccess(it) => self.set_access(it.address, it.len_bytes, &it.access),

            MirrorMapping(it) => self.mirror_mapping(it.address, it.location.0),
            UnmirrorMapping(it) => self.unmirror_mapping(it.address),
            MapArrays(it) => self.map_arrays(stream, &it.list),

            ExportIpc(it) => self.export(&it.what),
            WithdrawExport(it) => {
                self.withdraw(it.key);
                Ok(())
            }
            ImportChunks(it) => self.import_chunks(it.key, it.address, it.len_bytes),
            ImportMemory(it) => self.import_memory(it.key, Id::of(it.id)),
            CreateSharedEvent(it) => self.create_shared_event(Id::of(it.id), it.key),
            WaitSharedEvent(it) => self.wait_for_shared_event(stream, Id::of(it.id)),
            DestroySharedEvent(it) => self.destroy_shared_event(Id::of(it.id)),

            Pin(it) => self.pin(it.address, it.len_bytes, it.pages == PinnedPages::Mirrored),
            Unpin(it) => self.unpin(it.address),
            EndPatchRound(it) => {
                self.host.step = it.round;
                Ok(())
            }

            Upload(it) => self.upload(call.context, call.stream, it.to, it.extent, call.staged.take(), bulk),
            Download(it) => self.download(call.context, call.stream, ticket, it.from, it.extent),
            CopyMemory(it) => {
                if matches!(it.transfer.from.base, MemoryRef::Host(_)) && route.mode != Mode::Capture {
                    self.follow_implicit_order(call.stream)?;
                }
                self.copy(stream, &it.transfer)
            }

            LoadCode(it) => self.load_code(Id::of(it.id), it.kind == CodeKind::Library, &it.options, bulk),
            UnloadCode(it) => self.unload_code(Id::of(it.id)),
            ListKernels(it) => self.list_kernels(Id::of(it.code)),
            CheckKernel(it) => self.check_kernel(Id::of(it.library), &it.name),
            FindFunction(it) => self.find_function(Id::of(it.code), &it.name, Id::of(it.id), route.wants_reply),
            FindGlobal(it) => self.find_global(Id::of(it.code), &it.name, it.lookup == VariableLookup::Managed),
            FindReference(it) => match it.id {
                ReferenceId::Texture(id) => self.find_reference(Id::of(it.code), &it.name, Id::of(id)),
                ReferenceId::Surface(id) => self.find_reference(Id::of(it.code), &it.name, Id::of(id)),
            },
            MirrorVariable(it) => self.mirror_variable(it.variable, it.pages.clone()),
            LoadKernels(it) => self.load_kernels(Id::of(it.code)),
            CreateLinker(it) => self.create_linker(Id::of(it.id), &it.options),
            AddToLinker(it) => self.add_to_linker(Id::of(it.id), it.kind, it.name.as_deref(), &it.options, bulk),
            CompleteLinker(it) => self.complete_linker(Id::of(it.id)),
            DestroyLinker(it) => self.destroy_linker(Id::of(it.id)),

            Launch(launch) => self.launch(stream, launch, bulk),
            ClusterOccupancy(it) => self.cluster_occupancy(it),
            EncodeTensorMap(it) => self.encode_tensor_map(&it.tensor),
            CreateTexture(it) => self.create_texture(it),
            CreateSurface(it) => self.create_surface(it),

            BeginCapture(it) => self.begin_capture(stream, it.into.as_ref()),
            EndCapture(_) => self.end_capture(call.context, stream),
            GetCapturePoint(_) => self.capture_info(stream),
            UpdateCapture(it) => self.update_capture(stream, &it.dependencies, it.flags),
            HostFunction(it) => self.host_function(stream, it.callback),
            AddNode(it) => self.add_node(Id::of(it.graph), &it.dependencies, &it.params),
            SetNodeParams(it) => self.set_node_params(Id::of_optional(it.exec), Id::of(it.node), &it.params),
            FindOutermostOwner(it) => self.find_outermost_owner(it.node),
            GetNodeParams(it) => self.answer::<calls::GetNodeParams>(self.node_params(Id::of(it.node))?),
            ListNodes(it) => self.list_nodes(it.which),
            ChangeEdges(it) => self.change_edges(Id::of(it.graph), &it.from, &it.to, it.change),
            Instantiate(it) => self.instantiate(Id::of(it.id), Id::of(it.graph), it.flags),
            GetDeviceHandle(it) => self.device_handle(Id::of(it.exec)),
            UpdateExec(it) => self.update_exec(Id::of(it.exec), Id::of(it.graph)),
            CreateUserObject(it) => self.create_user_object(Id::of(it.id), it.destructor, it.count),
            PrintGraph(it) => self.print_graph(Id::of(it.graph), it.flags),
        }
    }
}
