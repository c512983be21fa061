//! Stream capture, and graphs.

use crate::harness::*;

fn capturing(flags: u32) -> CUstream {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let stream = stream(flags);
        // In global mode, a capture would forbid calls of the tests on other threads.
        ok!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        stream
    }
}

fn follow(later: CUstream, earlier: CUstream) -> CUresult {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let event = made(|out| cuEventCreate(out, 0));
        ok!(cuEventRecord(event, earlier));
        cuStreamWaitEvent(later, event, 0)
    }
}

/// A graph of launches of `append`, one after another.
fn chain(word: u64, digits: &[u64]) -> CUgraph {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let append = small("append");
        let stream = capturing(0);
        digits.iter().for_each(|&digit| ok!(launch_on(stream, append, 1, 1, &[word, digit])));
        made(|out| cuStreamEndCapture(stream, out))
    }
}

fn nodes(graph: CUgraph) -> Vec<CUgraphNode> {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let mut count = made(|out| cuGraphGetNodes(graph, null_mut(), out));
        let mut nodes = vec![null_mut(); count];
        ok!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count));
        nodes
    }
}

fn instantiate(graph: CUgraph) -> CUgraphExec {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe { made(|out| cuGraphInstantiateWithFlags(out, graph, 0)) }
}

/// What a launch makes of a word that starts as zero.
fn outcome(exec: CUgraphExec, word: Buffer<u32>) -> u32 {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        ok!(cuMemsetD32Async(word.0, 0, 1, null_mut()));
        ok!(cuGraphLaunch(exec, null_mut()));
        word.read()[0]
    }
}

#[test]
fn a_capture_forks_and_joins_and_reads_host_memory_at_each_launch() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let words = zeros::<u32>(2);
        let append = small("append");
        let mut host = [0u32; 2];
        let side = stream(0);
        let origin = capturing(0);
        let host = &raw mut host;
        ok!(cuMemcpyHtoDAsync_v2(words.0, host.cast(), 8, origin));
        ok!(follow(side, origin));
        assert_eq!(made(|out| cuStreamIsCapturing(side, out)), CU_STREAM_CAPTURE_STATUS_ACTIVE);
        ok!(launch_on(origin, append, 1, 1, &[words.0, 1]));
        ok!(launch_on(side, append, 1, 1, &[words.0 + 4, 2]));
        ok!(follow(origin, side));
        assert_eq!(
            made(|out| cuStreamGetCaptureInfo_v3(origin, &mut 0, null_mut(), null_mut(), null_mut(), null_mut(), out)),
            2
        );
        ok!(cuMemcpyDtoHAsync_v2(host.cast(), words.0, 8, origin));
        let graph = made(|out| cuStreamEndCapture(origin, out));
        assert_eq!(made(|out| cuStreamIsCapturing(side, out)), CU_STREAM_CAPTURE_STATUS_NONE);
        assert_eq!(
            (nodes(graph).len(), made(|out| cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), out))),
            (4, 4)
        );
        assert_eq!(words.read(), [0, 0]);
        let exec = instantiate(graph);
        ok!(cuGraphDestroy(graph));
        [origin, side, origin].into_iter().for_each(|stream| ok!(cuGraphLaunch(exec, stream)));
        ok!(cuCtxSynchronize());
        assert_eq!(*host, [111, 222]);
    }
}

#[test]
fn breaking_the_rules_of_capture_gets_the_real_codes() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let other = stream(CU_STREAM_NON_BLOCKING);
        let event = made(|out| cuEventCreate(out, 0));
        let end = |stream| cuStreamEndCapture(stream, &mut null_mut());
        let offences: [(&dyn Fn(CUstream) -> CUresult, CUresult); 7] = [
            (&|stream| cuStreamSynchronize(stream), 900),
            (&|_| cuCtxSynchronize(), 900),
            (&|_| cuStreamQuery(other), 900),
            (&|_| cuMemsetD8Async(word.0, 0, 1, null_mut()), 906),
            (&|stream| follow(stream, other), 905),
            (&|stream| cuEventRecord(event, stream).max(cuEventQuery(event)), 907),
            (&|stream| follow(other, stream).max(end(other)), 903),
        ];
        for (offence, code) in offences {
            let stream = capturing(0);
            assert_eq!(offence(stream), code);
            assert_eq!([cuMemsetD8Async(word.0, 0, 1, stream), end(stream), end(stream)], [901, 901, 401]);
        }
        let stream = capturing(0);
        ok!(follow(other, stream));
        ok!(cuMemsetD8Async(word.0, 0, 1, other));
        assert_eq!(end(stream), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
        let [a, b] = [0; 2].map(capturing);
        assert_eq!([follow(a, b), end(a), end(b)], [902, 901, 901]);
        assert_eq!(cuStreamBeginCapture_v2(null_mut(), 0), 900);
        assert_eq!(word.read(), [0]);
    }
}

#[test]
fn edges_decide_the_order_and_children_are_copies() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let graph = chain(word.0, &[1]);
        let child = chain(word.0, &[2, 3]);
        let first = nodes(graph)[0];
        let inner = made(|out| cuGraphAddChildGraphNode(out, graph, null(), 0, child));
        ok!(cuGraphDestroy(child));
        ok!(cuGraphAddDependencies_v2(graph, &inner, &first, null(), 1));
        assert_eq!(cuGraphAddDependencies_v2(graph, &inner, &first, null(), 1), CUDA_ERROR_INVALID_VALUE);
        let clone = made(|out| cuGraphClone(out, graph));
        ok!(cuGraphAddDependencies_v2(graph, &first, &inner, null(), 1));
        assert_eq!(cuGraphInstantiateWithFlags(&mut null_mut(), graph, 0), CUDA_ERROR_INVALID_VALUE);
        ok!(cuGraphRemoveDependencies_v2(graph, &inner, &first, null(), 1));
        assert_eq!([graph, clone].map(|it| outcome(instantiate(it), word)), [123, 231]);
        ok!(cuGraphDestroyNode(made(|out| cuGraphNodeFindInClone(out, inner, clone))));
        assert_eq!(outcome(instantiate(clone), word), 1);
    }
}

#[test]
fn an_executable_graph_changes_only_when_it_is_told_to() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let graph = chain(word.0, &[1, 2]);
        let exec = instantiate(graph);
        let node = nodes(graph)[1];
        let mut params = made(|out| cuGraphKernelNodeGetParams_v2(node, out));
        assert_eq!(*(*params.kernelParams.add(1)).cast::<u32>(), 2);
        let arguments = [word.0, 7];
        let mut pointers = pointers(&arguments);
        params.kernelParams = pointers.as_mut_ptr();
        ok!(cuGraphKernelNodeSetParams_v2(node, &params));
        assert_eq!([exec, instantiate(graph)].map(|it| outcome(it, word)), [12, 17]);

        let mut info = CUgraphExecUpdateResultInfo::default();
        assert_eq!(cuGraphExecUpdate_v2(exec, chain(word.0, &[1]), &mut info), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
        assert_eq!(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
        ok!(cuGraphExecUpdate_v2(exec, chain(word.0, &[4, 5]), &mut info));
        assert_eq!(outcome(exec, word), 45);
        ok!(cuGraphExecKernelNodeSetParams_v2(exec, node, &params));
        assert_eq!(outcome(exec, word), 47);
        ok!(cuGraphNodeSetEnabled(exec, node, 0));
        assert_eq!(outcome(exec, word), 4);
    }
}

#[test]
fn event_nodes_order_a_graph_with_streams() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let append = small("append");
        let [before, after] = [0; 2].map(|flags| made(|out| cuEventCreate(out, flags)));
        let [a, b] = [CU_STREAM_NON_BLOCKING; 2].map(stream);
        let stream = capturing(CU_STREAM_NON_BLOCKING);
        ok!(cuStreamWaitEvent(stream, before, CU_EVENT_WAIT_EXTERNAL));
        ok!(launch_on(stream, append, 1, 1, &[word.0, 2]));
        ok!(cuEventRecordWithFlags(after, stream, CU_EVENT_RECORD_EXTERNAL));
        let exec = instantiate(made(|out| cuStreamEndCapture(stream, out)));
        let gate = Gate::closing(a);
        ok!(launch_on(a, append, 1, 1, &[word.0, 1]));
        ok!(cuEventRecord(before, a));
        ok!(cuGraphLaunch(exec, stream));
        ok!(cuStreamWaitEvent(b, after, 0));
        ok!(launch_on(b, append, 1, 1, &[word.0, 3]));
        assert_eq!(cuEventQuery(after), CUDA_ERROR_NOT_READY);
        gate.open();
        ok!(cuStreamSynchronize(b));
        assert_eq!(word.read(), [123]);
    }
}

#[test]
fn conditional_nodes_choose_and_loop() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let append = small("append");
        let count_down = crate::kernels::kernel("count_down");
        for (type_, size, value, expected) in [
            (CU_GRAPH_COND_TYPE_IF, 1, 0, 0),
            (CU_GRAPH_COND_TYPE_IF, 2, 5, 1),
            (CU_GRAPH_COND_TYPE_IF, 2, 0, 2),
            (CU_GRAPH_COND_TYPE_SWITCH, 3, 2, 3),
            (CU_GRAPH_COND_TYPE_WHILE, 1, 1, 1111),
        ] {
            let graph = made(|out| cuGraphCreate(out, 0));
            let left = upload(&[4]);
            let stream = stream(0);
            let handle =
                made(|out| cuGraphConditionalHandleCreate(out, graph, null_mut(), value, CU_GRAPH_COND_ASSIGN_DEFAULT));
            let mut params = CUgraphNodeParams { type_: CU_GRAPH_NODE_TYPE_CONDITIONAL, ..Default::default() };
            params.__bindgen_anon_1.conditional =
                CUDA_CONDITIONAL_NODE_PARAMS { handle, type_, size, ..Default::default() };
            ok!(cuGraphAddNode_v2(&mut null_mut(), graph, null(), null(), 0, &mut params));
            for index in 0..size {
                let body = *params.__bindgen_anon_1.conditional.phGraph_out.add(index as usize);
                ok!(cuStreamBeginCaptureToGraph(stream, body, null(), null(), 0, CU_STREAM_CAPTURE_MODE_RELAXED));
                ok!(launch_on(stream, append, 1, 1, &[word.0, u64::from(index) + 1]));
                ok!(launch_on(stream, count_down, 1, 1, &[handle, left.0]));
                ok!(cuStreamEndCapture(stream, null_mut()));
            }
            let exec = instantiate(graph);
            assert_eq!(outcome(exec, word), expected);
            // The default is assigned again, and the count has run out.
            assert_eq!(outcome(exec, word), expected % 10);
        }
    }
}

#[test]
fn a_user_object_outlives_its_graph_until_the_last_launch_ends() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        use std::sync::mpsc::{Sender, channel};
        unsafe extern "C" fn destructor(sender: *mut std::ffi::c_void) {
            Box::from_raw(sender.cast::<Sender<()>>()).send(()).unwrap();
        }
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let stream = stream(0);
        let (sender, destroyed) = channel::<()>();
        let graph = chain(word.0, &[1]);
        let data = Box::into_raw(Box::new(sender)).cast();
        let object = made(|out| cuUserObjectCreate(out, data, Some(destructor), 2, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
        ok!(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
        assert_eq!([2, 1].map(|count| cuUserObjectRelease(object, count)), [CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS]);
        let exec = instantiate(graph);
        let gate = Gate::closing(stream);
        ok!(cuGraphLaunch(exec, stream));
        ok!(cuGraphDestroy(graph));
        ok!(cuGraphExecDestroy(exec));
        assert!(destroyed.recv_timeout(std::time::Duration::from_millis(50)).is_err());
        gate.open();
        assert_eq!((destroyed.recv(), word.read()), (Ok(()), vec![1]));
    }
}

#[test]
fn a_node_returns_the_flags_of_its_memory_barrier() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let stream = capturing(0);
        let mut barrier = CUstreamBatchMemOpParams::default();
        barrier.memoryBarrier.operation = CU_STREAM_MEM_OP_BARRIER;
        barrier.memoryBarrier.flags = CU_STREAM_MEMORY_BARRIER_TYPE_GPU;
        ok!(cuStreamBatchMemOp_v2(stream, 1, &mut barrier, 0));
        let graph = made(|out| cuStreamEndCapture(stream, out));
        let params = made(|out| cuGraphBatchMemOpNodeGetParams(nodes(graph)[0], out));
        let returned = (*params.paramArray).memoryBarrier;
        assert_eq!(params.count, 1);
        assert_eq!(returned.operation, CU_STREAM_MEM_OP_BARRIER);
        assert_eq!(returned.flags, CU_STREAM_MEMORY_BARRIER_TYPE_GPU);
    }
}
