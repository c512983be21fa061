//! Loading code, what is refused, and the checks of a launch.

use std::ffi::{CStr, c_void};

use crate::harness::*;

/// Returns the result of loading an image, and the error log. The caller vouches for the image as for [`load`].
unsafe fn refusal(image: &[u8]) -> (CUresult, String) {
    let mut log = [0u8; 512];
    let mut names = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), log.len() as *mut c_void];
    let code = cuModuleLoadDataEx(&mut null_mut(), image.as_ptr().cast(), 2, names.as_mut_ptr(), values.as_mut_ptr());
    (code, CStr::from_bytes_until_nul(&log).unwrap().to_str().unwrap().to_owned())
}

#[test]
fn devices_name_themselves() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        start();
        let name = made(|out: *mut [u8; 32]| cuDeviceGetName(out.cast(), 32, 0));
        assert_eq!(CStr::from_bytes_until_nul(&name), Ok(c"Simulated GPU"));
        let [first, second] = [0, 1].map(|device| made(|out| cuDeviceGetUuid_v2(out, device)).bytes);
        assert_ne!(first[..4], second[..4]);
        assert_eq!(cuDeviceGet(&mut 0, 3), CUDA_ERROR_INVALID_DEVICE);
        assert_eq!(cuCtxSynchronize(), CUDA_ERROR_INVALID_CONTEXT);
        assert!(outboard_sim::symbol("cuGraphicsMapResources").is_none());
    }
}

#[test]
fn bad_code_gets_the_real_codes_and_a_log() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        for (image, code, log) in [
            (ptx(".entry k() {\nfrobnicate.u32;\n}"), 218, "line 5; error: 'frobnicate' is not an instruction"),
            (ptx(".entry k() { mov.u32 %r1, 0; }"), 218, "unknown symbol '%r1'"),
            (ptx(".extern .func f(); .entry k() { call f; }"), 218, "unresolved extern function 'f'"),
            (ptx(".entry k() {"), 218, "ends too early"),
            (b".version 99.0\n.target sm_90\n\0".to_vec(), 222, "unsupported .version 99.0"),
            (compile("ordinary.cu", &["-fatbin", "-arch=compute_100"]), 209, "compute_100, but the device is sm_90"),
        ] {
            let found = refusal(&image);
            assert!(found.0 == code && found.1.contains(log), "{found:?}");
        }
    }
}

#[test]
fn damaged_ptx_is_refused_or_loads() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let text = ptx(include_str!("kernels/small.ptx"));
        for (at, byte) in (0..text.len() - 1).flat_map(|at| b"\0 {[,;0.".map(|byte| (at, byte))) {
            let damaged = [&text[..at], &[byte], &text[at + 1..]].concat();
            assert!([0, 200, 218, 222].contains(&refusal(&damaged).0), "{}", String::from_utf8_lossy(&damaged));
        }
    }
}

fn layout(function: CUfunction) -> Vec<(usize, usize)> {
    // SAFETY: the calls keep to CUDA's rules.
    unsafe {
        let info = |index| {
            let mut offset = 0;
            let mut len = 0;
            (cuFuncGetParamInfo(function, index, &mut offset, &mut len) == CUDA_SUCCESS).then_some((offset, len))
        };
        (0..).map_while(info).collect()
    }
}

#[test]
fn kernels_that_cannot_be_run_are_named_or_skipped() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        if !is_child() {
            let (_, error) = output_of(&mut again());
            assert!(
                error.contains("cannot run exotic: it lacks the instruction setmaxnreg.inc.sync.aligned.u32"),
                "{error}"
            );
            assert!(error.contains("cannot run saxpy: it runs PTX"), "{error}");
            assert_eq!(output_of(again().env("SIM_TEST_SKIP", "1")).1, "");
            return;
        }
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let module = load(&compile("ordinary.cu", &["-cubin", "-arch=sm_90"]));
        assert_eq!(layout(function(module, "saxpy")), [(0, 4), (4, 4), (8, 8), (16, 8)]);
        assert_eq!(
            made(|out| cuFuncGetAttribute(out, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function(module, "multiply"))),
            256
        );
        assert_eq!(
            download::<i32>(made(|out| cuModuleGetGlobal_v2(out, null_mut(), module, c"table".as_ptr())), 4),
            [1, 2, 3, 0]
        );
        let expected =
            if std::env::var_os("SIM_TEST_SKIP").is_some() { CUDA_SUCCESS } else { CUDA_ERROR_NOT_SUPPORTED };
        for function in [small("exotic"), function(module, "saxpy")] {
            assert_eq!(launch_on(null_mut(), function, 1, 1, &[1, 0, 0, 0]), expected);
        }
        ok!(run(small("append"), 1, 1, &[word.0, 3]));
        assert_eq!(word.read(), [3]);
    }
}

#[test]
fn a_refused_launch_spoils_nothing() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let peek = small("peek");
        let launch = |[x, y, threads, shared]: [u32; 4]| {
            cuLaunchKernel(
                peek,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared,
                null_mut(),
                pointers(&[word.0]).as_mut_ptr(),
                null_mut(),
            )
        };
        for shape in [[0, 1, 1, 0], [1, 65536, 1, 0], [1, 1, 65, 0], [1, 1, 1, 48 * 1024 - 999]] {
            assert_eq!(launch(shape), CUDA_ERROR_INVALID_VALUE, "{shape:?}");
        }
        assert_eq!(launch_on(null_mut(), 8 as CUfunction, 1, 1, &[]), CUDA_ERROR_INVALID_HANDLE);
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        assert_eq!(cuFuncSetAttribute(peek, attribute, 227 * 1024), CUDA_ERROR_INVALID_VALUE);
        ok!(cuFuncSetAttribute(peek, attribute, 100_000));
        ok!(launch([1, 1, 64, 100_000]));
        ok!(cuCtxSynchronize());
        assert_eq!(made(|out| cuOccupancyMaxActiveBlocksPerMultiprocessor(out, peek, 64, 100_000)), 2);
        assert_eq!(made(|out| cuOccupancyMaxPotentialBlockSize(&mut 0, out, peek, None, 0, 0)), 64);
        let _other = Gpu::new();
        assert_eq!(launch([1, 1, 1, 0]), CUDA_ERROR_INVALID_HANDLE);
    }
}

#[test]
fn arguments_in_one_block_and_a_module_unloaded_early() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let word = zeros::<u32>(1);
        let stream = stream(0);
        let append = small("append");
        let gate = Gate::closing(stream);
        let block = [word.0, 6];
        let len = 12usize;
        assert_eq!(layout(append), [(0, 8), (8, 4)]);
        let mut extra = [1, block.as_ptr() as usize, 2, &raw const len as usize, 0].map(|it| it as *mut c_void);
        let mut config = CUlaunchConfig { hStream: stream, ..Default::default() };
        [config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ] =
            [1; 6];
        ok!(cuLaunchKernelEx(&config, append, null_mut(), extra.as_mut_ptr()));
        ok!(cuModuleUnload(made(|out| cuFuncGetModule(out, append))));
        assert_eq!(cuLaunchKernelEx(&config, append, null_mut(), extra.as_mut_ptr()), CUDA_ERROR_INVALID_HANDLE);
        gate.open();
        assert_eq!(word.read(), [6]);
    }
}

#[test]
fn the_linker_joins_external_names_and_keeps_others_apart() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<u32>(1);
        let caller =
            ptx(".extern .func (.reg .b32 r) f(.reg .b32 x); .extern .global .u32 shared; .global .u32 own = 1;
        .visible .entry k(.param .u64 o) { .reg .b32 a, b; .reg .b64 p; ld.global.u32 a, [own]; call (a), f, (a);
            ld.global.u32 b, [shared]; add.u32 a, a, b; ld.param.u64 p, [o]; st.global.u32 [p], a; }");
        let callee = ptx(".visible .global .u32 shared = 300; .global .u32 own = 20;
        .visible .func (.reg .b32 r) f(.reg .b32 x) { ld.global.u32 r, [own]; add.u32 r, r, x; ret; }");
        let link = made(|out| cuLinkCreate_v2(0, null_mut(), null_mut(), out));
        let add = |text: &[u8]| {
            cuLinkAddData_v2(link, CU_JIT_INPUT_PTX, text.as_ptr() as _, text.len(), null(), 0, null_mut(), null_mut())
        };
        ok!(add(&caller));
        assert_eq!([cuLinkComplete(link, &mut null_mut(), &mut 0), add(&ptx("junk"))], [CUDA_ERROR_INVALID_PTX; 2]);
        ok!(add(&callee));
        let image = made(|out| cuLinkComplete(link, out, &mut 0));
        let module = made(|out| cuModuleLoadData(out, image));
        ok!(cuLinkDestroy(link));
        ok!(run(function(module, "k"), 1, 1, &[out.0]));
        assert_eq!(out.read(), [321]);
    }
}

#[test]
fn tensor_maps_check_their_arguments_and_follow_them() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        #[repr(align(128))]
        struct Map([u64; 16]);
        let _gpu = Gpu::new();
        let encode = |address: usize, stride: u64, tile: [u32; 2]| {
            let mut map = Map([0; 16]);
            let kind = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
            let out = map.0.as_mut_ptr().cast();
            let sizes = [64, 64];
            let steps = [1, 1];
            let code = cuTensorMapEncodeTiled(
                out,
                kind,
                2,
                address as _,
                sizes.as_ptr(),
                &stride,
                tile.as_ptr(),
                steps.as_ptr(),
                0,
                0,
                0,
                0,
            );
            (code, map)
        };
        for (address, stride, tile) in
            [(4100, 256, [8, 8]), (4096, 260, [8, 8]), (4096, 256, [3, 8]), (4096, 256, [8, 257])]
        {
            assert_eq!(encode(address, stride, tile).0, CUDA_ERROR_INVALID_VALUE);
        }
        let (code, mut map) = encode(4096, 256, [8, 8]);
        ok!(code);
        ok!(cuTensorMapReplaceAddress(map.0.as_mut_ptr().cast(), 8192 as _));
        assert_eq!(map.0, encode(8192, 256, [8, 8]).1.0);
        assert_ne!(map.0, encode(8192, 256, [8, 4]).1.0);
    }
}
