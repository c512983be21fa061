//! Makes one call, and sees that its result is never lost: it is answered, or it poisons the context.

use outboard_abi::cuda::*;
use outboard_protocol::calls::{Id, Malformed, Notice, Place, Request, Route};

use crate::context::is_sticky;
use crate::progress::Load;
use crate::worker::{Call, Outcome, Worker};

impl Worker {
    /// Whether a call can go to the driver now without making the dispatcher wait.
    pub fn is_ready(&self, call: &Call) -> bool {
        let Some(stream) = self.streams.get(&call.route.stream) else {
            // Loading code may wait for the GPU, which may be waiting at a host node for this very thread.
            let loads = matches!(
                call.request,
                Request::LoadCode { .. }
                    | Request::LoadKernels { .. }
                    | Request::FindFunction { .. }
                    | Request::FindGlobal { .. }
                    | Request::FindReference { .. }
            );
            return !(loads && self.host_nodes.exist && self.progress.is_busy()) && self.passes_gate(call, None);
        };
        match call.request {
            Request::Hold => stream.releases > 0,
            Request::AwaitStep { step } => self.host.step >= step,
            Request::AwaitFence { ticket } => !self.progress.open.contains(&ticket),
            _ => {
                (call.route.captured || stream.has_room(self.limits.is_tight())) && self.passes_gate(call, Some(stream))
            }
        }
    }

    /// With `overtakes`, the call is an urgent one that runs ahead of parked calls which it would else follow.
    pub fn execute(&mut self, mut call: Call, overtakes: bool) -> Result<(), Malformed> {
        self.replace_flag();
        let route = call.route;
        if let Request::Patch { address } = call.request {
            return self.host.apply(address, &call.bulk);
        }
        self.answer.clear();
        self.handles.is_queued_call = !route.reply;
        let result = self.prepare(&call).and_then(|stream| match route.dry_run {
            true => self.dry_run(&call),
            false => self.make(&mut call, stream, overtakes),
        });
        log::trace!("{} {} -> {}", call.ticket, call.request.name(), result.err().unwrap_or(CUDA_SUCCESS));

        if let Err(error) = result {
            self.explain_lack_of_handles();
            if is_sticky(error) {
                self.poison(route.context, error, None);
            } else if !route.reply && route.captured {
                self.spoil_capture(route.context, error);
            } else if !route.reply {
                self.poison(route.context, error, Some(call.request.name()));
            }
            // A refused fence still stands for its stream's earlier work, if there is such a stream.
            let is_open = self.progress.open.contains(&call.ticket);
            if is_open && self.fence_at_leisure(route.stream, call.ticket).is_err() {
                self.progress.open.remove(&call.ticket);
                self.outbox.send(&Notice::Done { tickets: vec![call.ticket] }, &[]);
            }
        }
        if route.reply {
            let result = result.err().unwrap_or(CUDA_SUCCESS);
            self.outbox.send(&Notice::Reply { ticket: call.ticket, result }, &self.answer);
        }
        Ok(())
    }

    /// Makes the call's context current, and gives its stream.
    fn prepare(&mut self, call: &Call) -> Outcome<CUstream> {
        use Request::*;
        let Route { context, stream, captured, reply, .. } = call.route;
        // A client that is short of memory waits for these, so that they can be refused.
        let grows_driver = matches!(call.request, LoadCode { .. } | FindFunction { .. } | Instantiate { .. });
        if grows_driver && reply && !self.supervisor.may_driver_grow() {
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
        if matches!(call.request, Hold | Release | AwaitStep { .. } | AwaitFence { .. } | DestroyStream) {
            return Ok(raw);
        }
        // Work after a refused call would compute from data that was never made.
        self.context(context)?.failure.map_or(Ok(()), Err)?;
        let queries = matches!(call.request, Fence | QueryStream | BeginCapture { .. } | EndCapture | CaptureInfo);
        if !captured && !queries {
            let moves = matches!(call.request, Upload { .. } | Download { .. } | RecordEvent { .. });
            self.begin_work(stream, Load { calls: 1, writers: u32::from(!moves), staged_bytes: 0 })?;
        }
        Ok(raw)
    }

    fn make(&mut self, call: &mut Call, stream: CUstream, overtakes: bool) -> Outcome {
        use Request::*;
        let (ticket, route, bulk) = (call.ticket, call.route, &mut call.bulk);
        match &call.request {
            Piece(_) | Barrier { .. } | Patch { .. } | AwaitStep { .. } | AwaitFence { .. } => Ok(()),
            &Hello { session, base, device_bytes, host_bytes } => self.greet(session, base, device_bytes, host_bytes),
            &Driver { opcode } => self.forward(opcode, stream, bulk),

            Fence => self.fence(route.stream, ticket),
            Hold => self.stream(route.stream).map(|stream| stream.releases -= 1),
            Release => self.stream(route.stream).map(|stream| stream.releases += 1),
            QueryStream | QueryEvent { .. } if overtakes => self.answer(false),
            QueryStream => self.answer_query(cu!(self.driver, cuStreamQuery(stream))),
            &QueryEvent { event } => self.query_event(event),
            &HostNodeDone { run } => self.host_nodes.finish(run),

            &CreateContext { id, legacy_stream, device, kind } => self.create_context(id, legacy_stream, device, kind),
            DestroyContext => self.destroy_context(route.context),
            SplitResource { input, groups, flags, min_count } => {
                self.split_resource(input.0, *groups, *flags, *min_count)
            }
            SplitResourceAs { input, groups, flags, make } => self.split_resource_as(input.0, groups, *flags, *make),
            DescribeResources { id, resources } => self.describe_resources(*id, resources),
            &CreateStream { id, flags, priority } => self.create_stream(route.context, id, flags, priority),
            DestroyStream => self.destroy_stream(route.stream),
            &RecordEvent { event, flags, fence } => {
                self.record_event(route.stream, event, flags, fence.then_some(ticket))
            }
            &ElapsedTime { start, end } => self.elapsed_time(start, end),
            MemoryOperations { operations } => self.memory_operations(stream, operations),

            &AskCredit { device, need_bytes, want_bytes } => self.ask_credit(device, need_bytes, want_bytes),
            &ReturnCredit { device, bytes } => self.return_credit(device, bytes),
            &AvailableMemory { device } => self.available_memory(device),
            &Charge { device, bytes } => self.charge_fixed(device, bytes),
            &Back { device, address, chunk_bytes, count } => self.back(device, address, chunk_bytes, count),
            &Unback { address, len_bytes } => self.unback(address, len_bytes),
            &LocateAddress { address } => self.locate_address(address),
            &CreateMemory { id, len_bytes, properties } => self.create_memory(id, len_bytes, properties),
            &ReleaseMemory { id } => self.release_memory(id),
            &Map { id, address, len_bytes } => self.map(id, address, len_bytes),
            &Unmap { address, len_bytes } => self.unmap(address, len_bytes),
            SetAccess { address, len_bytes, access } => self.set_access(*address, *len_bytes, access),

            &MirrorMapping { address, access } => self.mirror_mapping(address, access.0),
            MapArrays { list } => self.map_arrays(stream, list),

            Export(what) => self.export(what),
            &Withdraw { key } => {
                self.withdraw(key);
                Ok(())
            }
            &ImportChunks { key, address, len_bytes } => self.import_chunks(key, address, len_bytes),
            &ImportMemory { key, id } => self.import_memory(key, id),
            &CreateSharedEvent { id, key } => self.create_shared_event(id, key),
            &WaitSharedEvent { id } => self.wait_for_shared_event(stream, id),
            &DestroySharedEvent { id } => self.destroy_shared_event(id),

            &Pin { address, len_bytes, mirror } => self.pin(address, len_bytes, mirror),
            &Unpin { address } => self.unpin(address),
            &Stepped { step } => {
                self.host.step = step;
                Ok(())
            }

            &Upload { to, extent, .. } => self.upload(route, to, extent, call.staged.take(), bulk),
            &Download { from, extent } => self.download(route, ticket, from, extent),
            Copy(transfer) => {
                if matches!(transfer.from.place, Place::Host(_)) && !route.captured {
                    self.follow_implicit_order(route.stream)?;
                }
                self.copy(stream, transfer)
            }

            LoadCode { id, library, options } => self.load_code(*id, *library, options, bulk),
            &UnloadCode { id } => self.unload_code(id),
            &ListKernels { code } => self.list_kernels(code),
            FindFunction { code, name, id } => self.find_function(*code, name, *id, route.reply),
            FindGlobal { code, name, managed } => self.find_global(*code, name, *managed),
            FindReference { code, name, id } => self.find_reference(*code, name, *id),
            MirrorVariable { variable, pages } => self.mirror_variable(*variable, pages.clone()),
            &LoadKernels { code } => self.load_kernels(code),
            CreateLinker { id, options } => self.create_linker(*id, options),
            AddToLinker { id, kind, name, options } => self.add_to_linker(*id, *kind, name.as_deref(), options, bulk),
            &CompleteLinker { id } => self.complete_linker(id),
            &DestroyLinker { id } => self.destroy_linker(id),

            Launch(launch) => self.launch(stream, launch, bulk),
            ClusterOccupancy { launch, size } => self.cluster_occupancy(launch, *size),
            EncodeTensorMap(map) => self.encode_tensor_map(map),
            CreateTexture(texture) => self.create_texture(texture),

            BeginCapture { into } => self.begin_capture(stream, into.as_ref()),
            EndCapture => self.end_capture(route.context, stream),
            CaptureInfo => self.capture_info(stream),
            UpdateCapture { edges, flags } => self.update_capture(stream, edges, *flags),
            &HostFunction { callback } => self.host_function(stream, callback),
            AddNode { graph, edges, params } => self.add_node(*graph, edges, params),
            SetNodeParams { exec, node, params } => self.set_node_params(*exec, *node, params),
            &OutermostGraph { node } => self.answer(self.handles.outermost_owner(node)),
            &GetNodeParams { node } => self.node_params(node).and_then(|params| self.answer(params)),
            &ListNodes { of, which } => self.list_nodes(of, which),
            ChangeEdges { graph, from, to, add } => self.change_edges(*graph, from, to, *add),
            &Instantiate { id, graph, flags } => self.instantiate(id, graph, flags),
            &DeviceHandle { exec } => self.device_handle(exec),
            &UpdateExec { exec, graph } => self.update_exec(exec, graph),
            &CreateUserObject { id, callback, count } => self.create_user_object(id, callback, count),
            &PrintGraph { graph, flags } => self.print_graph(graph, flags),
        }
    }
}
