//! The virtual memory calls, pinned memory, copies, and the limit on memory.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use crate::harness::*;

const CHUNK: usize = 2 * MIB;

fn location(type_: CUmemLocationType, id: i32) -> CUmemLocation {
    let mut location = CUmemLocation { type_, ..Default::default() };
    location.__bindgen_anon_1.id = id;
    location
}

fn device(id: i32) -> CUmemLocation {
    location(CU_MEM_LOCATION_TYPE_DEVICE, id)
}

/// Creates exportable memory. The caller vouches that `out` is writable.
unsafe fn create(out: *mut u64, len: usize, location: CUmemLocation) -> CUresult {
    let type_ = CU_MEM_ALLOCATION_TYPE_PINNED;
    let kinds = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    cuMemCreate(
        out,
        len,
        &CUmemAllocationProp { type_, requestedHandleTypes: kinds, location, ..Default::default() },
        0,
    )
}

fn allow(address: u64, len: usize, location: CUmemLocation, flags: CUmemAccess_flags) {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        ok!(cuMemSetAccess(address, len, &CUmemAccessDesc { location, flags }, 1));
    }
}

/// Maps a handle at a new address, for device 0.
fn mapped(handle: u64) -> u64 {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let address = made(|out| cuMemAddressReserve(out, CHUNK, 0, 0, 0));
        ok!(cuMemMap(address, CHUNK, 0, handle, 0));
        allow(address, CHUNK, device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        address
    }
}

#[test]
fn chunks_join_up_in_a_reservation_at_the_hinted_address() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let hint = 0x30_0000_0000;
        let len = 64 << 30;
        let base = made(|out| cuMemAddressReserve(out, len, 0, hint, 0));
        assert_eq!(base, hint);
        let handles = [0; 2].map(|_| made(|out| create(out, CHUNK, device(0))));
        for (index, handle) in [handles[0], handles[1], handles[0]].into_iter().enumerate() {
            ok!(cuMemMap(base + (index * CHUNK) as u64, CHUNK, 0, handle, 0));
        }
        assert_eq!(cuMemMap(base, CHUNK, 0, handles[1], 0), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cuMemMap(base + len as u64, CHUNK, 0, handles[1], 0), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cuMemsetD8Async(base, 0, 1, null_mut()), CUDA_ERROR_INVALID_VALUE);
        allow(base, 3 * CHUNK, device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        handles.into_iter().for_each(|handle| ok!(cuMemRelease(handle)));

        let data: Vec<u32> = (0..CHUNK as u32 / 2).collect();
        ok!(cuMemcpyHtoDAsync_v2(base, data.as_ptr().cast(), 2 * CHUNK, null_mut()));
        assert!(download::<u32>(base, 3 * CHUNK / 4) == [&data[..], &data[..CHUNK / 4]].concat());
        assert_eq!(cuMemsetD8Async(base, 0, 3 * CHUNK + 1, null_mut()), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cuMemAddressFree(base, len), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cuMemUnmap(base, CHUNK / 2), CUDA_ERROR_INVALID_VALUE);
        ok!(cuMemUnmap(base, 3 * CHUNK));
        ok!(cuMemAddressFree(base, len));
    }
}

#[test]
fn rights_are_per_device_and_faults_are_sticky() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        start();
        let address = mapped(made(|out| create(out, CHUNK, device(0))));
        let outcome = |on, name, address| {
            let _gpu = Gpu::on(on);
            let code = run(small(name), 1, 1, &[address, 1]);
            assert_eq!(cuStreamCreate(&mut null_mut(), 0), code);
            code
        };
        assert_eq!(outcome(1, "peek", address), CUDA_ERROR_ILLEGAL_ADDRESS);
        allow(address, CHUNK, device(1), CU_MEM_ACCESS_FLAGS_PROT_READ);
        ok!(outcome(1, "peek", address));
        assert_eq!(outcome(1, "append", address), CUDA_ERROR_ILLEGAL_ADDRESS);
        ok!(outcome(0, "append", address));
        assert_eq!(outcome(0, "peek", address + 2), CUDA_ERROR_MISALIGNED_ADDRESS);
        assert_eq!(outcome(0, "peek", 0), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(outcome(0, "fail", 0), CUDA_ERROR_LAUNCH_FAILED);
    }
}

#[test]
fn unmapping_does_not_wait_for_queued_work() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let stream = stream(0);
        let address = mapped(made(|out| create(out, CHUNK, device(0))));
        let gate = Gate::closing(stream);
        ok!(cuMemsetD8Async(address, 1, 16, stream));
        ok!(cuMemUnmap(address, CHUNK));
        gate.open();
        assert_eq!(cuStreamSynchronize(stream), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
}

#[test]
fn an_exported_allocation_is_the_same_memory() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let host = location(CU_MEM_LOCATION_TYPE_HOST_NUMA, 0);
        let handle = made(|out| create(out, CHUNK, host));
        let fd: i32 = made(|out: *mut i32| cuMemExportToShareableHandle(out.cast(), handle, kind, 0));
        let first = mapped(handle);
        let second = mapped(made(|out| cuMemImportFromShareableHandle(out, fd as _, kind)));
        allow(second, CHUNK, host, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        ok!(run(small("append"), 1, 1, &[first + 8, 7]));
        assert_eq!(*((second + 8) as *const u32), 7);
        let other = std::os::fd::IntoRawFd::into_raw_fd(tempfile::tempfile().unwrap());
        assert_eq!(cuMemImportFromShareableHandle(&mut 0, other as _, kind), CUDA_ERROR_INVALID_VALUE);
    }
}

#[test]
fn kernels_reach_host_memory_only_while_it_is_registered() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let mut word = Box::new(4u32);
        let append = small("append");
        let start = &raw mut *word;
        ok!(cuMemHostRegister_v2(start.cast(), 4, 0));
        assert_eq!(cuMemHostRegister_v2(start.cast(), 4, 0), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        assert_eq!(cuMemHostRegister_v2(4096 as _, 4, 0), CUDA_ERROR_INVALID_VALUE);
        ok!(run(append, 1, 1, &[start as u64, 2]));
        ok!(cuMemHostUnregister(start.cast()));
        assert_eq!(cuMemHostUnregister(start.cast()), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        assert_eq!(run(append, 1, 1, &[start as u64, 3]), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(*word, 42);
    }
}

#[test]
fn pageable_sources_are_read_at_the_call_and_pinned_ones_in_turn() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let stream = stream(0);
        let out = zeros::<u32>(2);
        let mut pageable = 1u32;
        let pinned = made(|out| cuMemHostAlloc(out, 4, 0)).cast::<u32>();
        let gate = Gate::closing(stream);
        ok!(cuMemcpyAsync(out.0, &raw const pageable as u64, 4, stream));
        ok!(cuMemcpyAsync(out.0 + 4, pinned as u64, 4, stream));
        [&raw mut pageable, pinned].into_iter().for_each(|source| source.write_volatile(2));
        gate.open();
        assert_eq!(out.read(), [1, 2]);
    }
}

#[test]
fn pitched_fills_and_copies() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let cube = upload(&(0..27).collect::<Vec<u16>>());
        ok!(cuMemsetD2D16Async(cube.0 + 2 * 22, 6, 0x1234, 1, 2, null_mut()));
        assert_eq!(cuMemsetD32Async(cube.0 + 2, 0, 1, null_mut()), CUDA_ERROR_INVALID_VALUE);
        let mut corner = [0u16; 8];
        let mut copy = CUDA_MEMCPY3D { WidthInBytes: 4, Height: 2, Depth: 2, ..Default::default() };
        copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
        copy.srcDevice = cube.0;
        copy.srcPitch = 6;
        copy.srcHeight = 3;
        copy.srcXInBytes = 2;
        copy.srcY = 1;
        copy.srcZ = 1;
        copy.dstMemoryType = CU_MEMORYTYPE_HOST;
        copy.dstHost = corner.as_mut_ptr().cast();
        copy.dstPitch = 4;
        copy.dstHeight = 2;
        ok!(cuMemcpy3DAsync_v2(&copy, null_mut()));
        assert_eq!(corner, [13, 14, 16, 17, 0x1234, 23, 0x1234, 26]);
    }
}

#[test]
fn memory_is_finite_and_comes_back_with_its_last_mapping() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::on(2);
        let free = || made(|out| cuMemGetInfo_v2(out, null_mut()));
        let handle = made(|out| create(out, CHUNK, device(2)));
        let address = mapped(handle);
        ok!(cuMemRelease(handle));
        assert_eq!(free(), MEMORY_BYTES - CHUNK);
        assert_eq!(create(&mut 0, MEMORY_BYTES, device(2)), CUDA_ERROR_OUT_OF_MEMORY);
        ok!(cuMemUnmap(address, CHUNK));
        ok!(create(&mut 0, MEMORY_BYTES, device(2)));
        assert_eq!(free(), 0);
    }
}

/// Each child takes three quarters of the memory if it can, and signals an event once its input is closed.
#[test]
fn processes_share_memory_and_events_through_the_ledger() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        if is_child() {
            let _gpu = Gpu::new();
            let stream = stream(0);
            let code = create(&mut 0, MEMORY_BYTES / 4 * 3, device(0));
            let mut handle = CUipcEventHandle::default();
            if let Ok(text) = std::env::var("SIM_TEST_EVENT") {
                handle.reserved.iter_mut().zip(text.split(',')).for_each(|(byte, text)| *byte = text.parse().unwrap());
                let event = made(|out| cuIpcOpenEventHandle(out, handle));
                ok!(cuStreamWaitEvent(stream, event, 0));
                println!("\nreport {code} {} {}", cuEventQuery(event), cuStreamQuery(stream));
                ok!(cuEventSynchronize(event));
                return ok!(cuStreamSynchronize(stream));
            }
            let event = made(|out| cuEventCreate(out, 6));
            let gate = Gate::closing(stream);
            ok!(cuEventRecord(event, stream));
            ok!(cuIpcGetEventHandle(&mut handle, event));
            println!("\nreport {code} {}", handle.reserved.map(|byte| byte.to_string()).join(","));
            std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
            gate.open();
            return std::thread::sleep(std::time::Duration::from_secs(120));
        }
        let folder = tempfile::tempdir().unwrap();
        let spawn = |event: Option<&str>| {
            let mut command = again();
            command.env("SIM_TEST_LEDGER", folder.path().join("ledger")).envs(event.map(|it| ("SIM_TEST_EVENT", it)));
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
            let report = lines.find_map(|line| Some(line.unwrap().strip_prefix("report ")?.to_owned())).unwrap();
            (child, report)
        };
        let (mut holder, report) = spawn(None);
        let event = report.strip_prefix("0 ").unwrap();
        let (mut waiter, report) = spawn(Some(event));
        drop(holder.stdin.take());
        let waited = waiter.wait().unwrap();
        holder.kill().unwrap();
        holder.wait().unwrap();
        assert_eq!((&*report, waited.success()), ("2 600 600", true));
        let (mut heir, report) = spawn(Some(event));
        assert!(heir.wait().unwrap().success() && report.starts_with("0 0 "), "{report}");
    }
}
