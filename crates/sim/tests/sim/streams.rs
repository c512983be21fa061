//! The order of work: streams, events, host functions and stream memory operations.

use std::ffi::c_void;
use std::time::Duration;

use crate::harness::*;

#[test]
fn the_legacy_stream_orders_with_blocking_streams_only() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let append = small("append");
        let [first, second, apart] = [0, 0, CU_STREAM_NON_BLOCKING].map(stream);
        let gate = Gate::closing(first);
        ok!(launch_on(first, append, 1, 1, &[word.0, 2]));
        ok!(cuStreamDestroy_v2(first));
        assert_eq!(cuStreamQuery(first), CUDA_ERROR_INVALID_HANDLE);
        assert_eq!(cuStreamQuery(null_mut()), CUDA_ERROR_NOT_READY);
        for (stream, digit) in [(1 as CUstream, 3), (second, 4), (apart, 1)] {
            ok!(launch_on(stream, append, 1, 1, &[word.0, digit]));
        }
        ok!(cuStreamSynchronize(apart));
        assert_eq!(cuStreamQuery(second), CUDA_ERROR_NOT_READY);
        gate.open();
        assert_eq!(word.read(), [1234]);
    }
}

#[test]
fn a_wait_takes_the_record_that_the_event_has_then() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let append = small("append");
        let [a, b, idle] = [CU_STREAM_NON_BLOCKING; 3].map(stream);
        let [before, event] = [0; 2].map(|flags| made(|out| cuEventCreate(out, flags)));
        ok!(cuEventQuery(event));
        assert_eq!(cuEventElapsedTime(&mut 0.0, before, event), CUDA_ERROR_INVALID_HANDLE);
        ok!(cuEventRecord(before, a));
        let gate = Gate::closing(a);
        ok!(launch_on(a, append, 1, 1, &[word.0, 1]));
        ok!(cuEventRecord(event, a));
        ok!(cuStreamWaitEvent(b, event, 0));
        assert_eq!([cuEventQuery(event), cuEventElapsedTime(&mut 0.0, before, event)], [CUDA_ERROR_NOT_READY; 2]);
        ok!(cuEventRecord(event, idle));
        ok!(cuEventSynchronize(event));
        ok!(launch_on(b, append, 1, 1, &[word.0, 2]));
        assert_eq!(cuStreamQuery(b), CUDA_ERROR_NOT_READY);
        gate.open();
        ok!(cuEventRecord(event, b));
        ok!(cuEventSynchronize(event));
        assert_eq!(word.read(), [12]);
        assert!(made(|out| cuEventElapsedTime(out, before, event)) > 0.0);
    }
}

#[test]
fn a_kernel_can_wait_for_another_stream_and_for_the_host() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let gate = Gate::new();
        let [a, b] = [CU_STREAM_NON_BLOCKING; 2].map(stream);
        ok!(launch_on(a, small("spin"), 40, 64, &[word.0]));
        ok!(launch_on(b, small("spin"), 1, 1, &[gate.address()]));
        ok!(launch_on(b, small("append"), 1, 1, &[word.0, 5]));
        assert_eq!([a, b].map(|stream| cuStreamQuery(stream)), [CUDA_ERROR_NOT_READY; 2]);
        gate.open();
        ok!(cuStreamSynchronize(a));
        assert_eq!(word.read(), [5]);
    }
}

#[test]
fn a_fault_ends_the_kernels_of_its_context_and_no_other() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let bystander = Gpu::new();
        let stream_of_bystander = stream(0);
        let gate = Gate::new();
        ok!(launch_on(stream_of_bystander, small("spin"), 1, 1, &[gate.address()]));
        let _gpu = Gpu::new();
        let fail = small("fail");
        let [a, b] = [CU_STREAM_NON_BLOCKING; 2].map(stream);
        ok!(launch_on(a, small("spin"), 1, 1, &[gate.address()]));
        ok!(launch_on(b, fail, 1, 1, &[]));
        assert_eq!(cuStreamSynchronize(a), CUDA_ERROR_LAUNCH_FAILED);
        ok!(cuCtxSetCurrent(bystander.0));
        assert_eq!(cuStreamQuery(stream_of_bystander), CUDA_ERROR_NOT_READY);
        gate.open();
        ok!(cuCtxSynchronize());
    }
}

#[test]
fn host_functions_run_in_turn_and_may_not_call_the_driver() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        unsafe extern "C" fn append_code(word: *mut c_void) {
            *word.cast::<u32>() = *word.cast::<u32>() * 1000 + cuCtxSynchronize();
        }
        let _gpu = Gpu::new();
        let stream = stream(0);
        let word = made(|out| cuMemHostAlloc(out, 4, 0));
        ok!(cuStreamWriteValue32_v2(stream, word as u64, 1, 0));
        ok!(cuLaunchHostFunc(stream, Some(append_code), word));
        ok!(launch_on(stream, small("append"), 1, 1, &[word as u64, 2]));
        assert_eq!(download::<u32>(word as u64, 1), [18002]);
    }
}

#[test]
fn waiting_for_a_value_counts_round_the_clock() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = upload(&[0xFFFF_FFF0u32]);
        let [a, b] = [CU_STREAM_NON_BLOCKING; 2].map(stream);
        ok!(cuStreamWaitValue32_v2(a, word.0, 3, CU_STREAM_WAIT_VALUE_GEQ));
        ok!(cuStreamWaitValue32_v2(b, word.0, 0x10, CU_STREAM_WAIT_VALUE_AND));
        ok!(cuStreamSynchronize(b));
        assert_eq!(cuStreamQuery(a), CUDA_ERROR_NOT_READY);
        let mut write = CUstreamBatchMemOpParams::default();
        write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
        write.writeValue.address = word.0;
        write.writeValue.__bindgen_anon_1.value = 4;
        ok!(cuStreamBatchMemOp_v2(b, 1, &mut write, 0));
        ok!(cuStreamSynchronize(a));
        assert_eq!(cuStreamWriteValue64_v2(a, word.0, 1, 0), CUDA_ERROR_INVALID_VALUE);
    }
}

#[test]
fn resetting_the_primary_context_clears_its_fault() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        start();
        let context = made(|out| cuDevicePrimaryCtxRetain(out, 1));
        ok!(cuCtxSetCurrent(context));
        let old = stream(0);
        assert_eq!(run(small("fail"), 1, 1, &[]), CUDA_ERROR_LAUNCH_FAILED);
        ok!(cuDevicePrimaryCtxReset_v2(1));
        assert_eq!(made(|out| cuDevicePrimaryCtxRetain(out, 1)), context);
        assert_eq!([cuCtxSynchronize(), cuStreamQuery(old)], [CUDA_SUCCESS, CUDA_ERROR_INVALID_HANDLE]);
    }
}

#[test]
fn an_idle_device_is_never_scheduled() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        if !is_child() {
            output_of(&mut again());
            return;
        }
        let _gpu = Gpu::new();
        ok!(run(small("append"), 1, 1, &[zeros::<u32>(1).0, 1]));
        // What the kernel says of our threads, which includes how often each has been switched out.
        let threads = || {
            let all = std::fs::read_dir("/proc/self/task").unwrap();
            let all = all.map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap());
            let ours = all.filter(|status| status.contains("\tsim-engine") || status.contains("\tsim-host"));
            let wanted = |line: &&str| line.contains("ctxt_switches") || line.starts_with("State");
            ours.map(|status| status.lines().filter(wanted).collect()).collect::<Vec<String>>()
        };
        let is_still = |_| {
            let before = threads();
            std::thread::sleep(Duration::from_millis(200));
            before.len() == 2 && before.iter().all(|it| it.contains("sleeping")) && threads() == before
        };
        assert!((0..50).any(is_still));
    }
}

#[test]
fn limits_are_kept_and_cublas_can_read_the_one_that_it_needs() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        ok!(cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 4096));
        let limits = [CU_LIMIT_STACK_SIZE, CU_LIMIT_CIG_ENABLED];
        assert_eq!(limits.map(|limit| made(|out| cuCtxGetLimit(out, limit))), [4096, 0]);
        assert_eq!([cuCtxSetLimit(99, 1), cuCtxGetLimit(&mut 0, 99)], [CUDA_ERROR_INVALID_VALUE; 2]);
    }
}
