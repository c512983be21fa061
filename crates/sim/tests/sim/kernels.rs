//! What nvcc makes of ordinary kernels, against the same computations in Rust.

use std::sync::LazyLock;

use crate::harness::*;

/// A fatbin, so its PTX is compressed.
static ORDINARY: LazyLock<Vec<u8>> = LazyLock::new(|| compile("ordinary.cu", &["-fatbin", "-arch=compute_90"]));

pub fn kernel(name: &str) -> CUfunction {
    // SAFETY: nvcc made the image.
    unsafe { function(load(&ORDINARY), name) }
}

#[test]
fn a_loop_over_the_grid() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let x: Vec<f32> = (0..10_007).map(|i| i as f32).collect();
        let y = upload(&vec![1f32; x.len()]);
        ok!(run(kernel("saxpy"), 7, 100, &[x.len() as u64, 0.5f32.to_bits().into(), upload(&x).0, y.0]));
        assert_eq!(y.read(), x.iter().map(|x| 0.5 * x + 1.0).collect::<Vec<_>>());
    }
}

#[test]
fn the_mathematics_library() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        // The largest take the slow path of the trigonometric functions.
        let inputs: Vec<f64> = (0..64).map(|i| f64::from(0.01 * 1.5f32.powi(i))).collect();
        let single = zeros::<f32>(640);
        let double = zeros::<f64>(640);
        ok!(run(
            kernel("mathematics32"),
            1,
            64,
            &[upload(&inputs.iter().map(|&x| x as f32).collect::<Vec<_>>()).0, single.0]
        ));
        ok!(run(kernel("mathematics64"), 1, 64, &[upload(&inputs).0, double.0]));
        let exact = |&x: &f64| {
            [
                x.sin(),
                x.cos(),
                (-x / 1000.0).exp(),
                x.ln(),
                x.powf(1.5),
                x.tanh(),
                x.atan2(3.0),
                x.sqrt(),
                x % 0.75,
                x.cbrt(),
            ]
        };
        for (index, ((expected, single), double)) in
            inputs.iter().flat_map(exact).zip(single.read()).zip(double.read()).enumerate()
        {
            let error = |found: f64| (found - expected).abs() / expected.abs().max(1e-3);
            assert!(
                error(single.into()) < 1e-6 && error(double) < 1e-15,
                "{index}: {single} and {double} for {expected}"
            );
        }
    }
}

#[test]
fn half_precision() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<f32>(40);
        ok!(run(kernel("halves"), 1, 40, &[out.0]));
        assert_eq!(out.read(), (0..40).map(|i| (i * i + 3 * i) as f32 + 0.75).collect::<Vec<_>>());
    }
}

#[test]
fn lanes_that_diverge() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<u32>(300);
        ok!(run(kernel("collatz"), 3, 100, &[out.0]));
        let next = |&n: &u64| (n != 1).then_some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
        let steps = |start| std::iter::successors(Some(start), next).count() as u32 - 1;
        assert_eq!(out.read(), (1..=300).map(steps).collect::<Vec<_>>());
    }
}

#[test]
fn recursion_virtual_calls_and_the_heap_with_and_without_optimisation() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let expected: Vec<i32> =
            (0..64).map(|i| if i % 2 == 1 { i * i } else { 7 } + [1, 21, 221, 223, 243][i as usize % 5]).collect();
        for module in [load(&ORDINARY), load(&compile("ordinary.cu", &["-ptx", "-G", "-arch=compute_90"]))] {
            let out = zeros::<i32>(64);
            ok!(run(function(module, "calls"), 1, 64, &[out.0]));
            assert_eq!(out.read(), expected);
        }
    }
}

#[test]
fn static_and_dynamic_shared_memory() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        const N: usize = 24;
        let _gpu = Gpu::new();
        let c = zeros::<f32>(N * N);
        let [a, b] = [7, 11].map(|modulus| (0..N * N).map(|i| (i % modulus) as f32).collect::<Vec<_>>());
        let arguments = [upload(&a).0, upload(&b).0, c.0, N as u64];
        ok!(cuLaunchKernel(
            kernel("multiply"),
            3,
            3,
            1,
            8,
            8,
            1,
            256,
            null_mut(),
            pointers(&arguments).as_mut_ptr(),
            null_mut()
        ));
        let product = |at: usize| (0..N).map(|k| a[at / N * N + k] * b[k * N + at % N]).sum::<f32>();
        assert_eq!(c.read(), (0..N * N).map(product).collect::<Vec<_>>());
    }
}

#[test]
fn shuffles_votes_and_tiles() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<[u32; 10]>(64);
        ok!(run(kernel("together"), 1, 64, &[out.0]));
        let expected = |i: u32| {
            [
                if i % 8 >= 3 { i - 3 } else { i },
                if i % 32 < 27 { i + 5 } else { i },
                i / 4 * 4 + 2,
                if i % 2 == 1 { i - 1 + 1000 } else { 3 * (i + 1) },
                if i < 32 { 0x4924_9249 } else { 0x9249_2492 },
                0xF << (i % 32 / 4 * 4),
                if i < 32 { 496 } else { 1520 },
                i / 4 * 16 + 6,
                2016,
                if i < 40 { 10 } else { 0 },
            ]
        };
        assert_eq!(out.read(), (0..64).map(expected).collect::<Vec<_>>());
    }
}

#[test]
fn lanes_of_one_warp_can_wait_for_each_other() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let words = zeros::<u32>(2);
        ok!(run(kernel("locked"), 3, 96, &[words.0, words.0 + 4]));
        assert_eq!(words.read(), [0, 288]);
    }
}

#[test]
fn a_cooperative_grid_meets_and_must_fit() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let values = zeros::<u32>(4096);
        let out = zeros::<u32>(4096);
        let function = kernel("whole_grid");
        let arguments = [values.0, out.0];
        let launch = |grid| {
            cuLaunchCooperativeKernel(function, grid, 1, 1, 64, 1, 1, 0, null_mut(), pointers(&arguments).as_mut_ptr())
        };
        let per_multiprocessor = made(|out| cuOccupancyMaxActiveBlocksPerMultiprocessor(out, function, 64, 0));
        let multiprocessors = made(|out| cuDeviceGetAttribute(out, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
        assert_eq!(launch((per_multiprocessor * multiprocessors) as u32 + 1), CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
        ok!(launch(64));
        assert_eq!(out.read(), (0..4096).rev().collect::<Vec<_>>());
    }
}

#[test]
fn blocks_of_a_cluster_share_memory() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<u32>(8);
        assert_eq!(launch_on(null_mut(), kernel("neighbours"), 6, 1, &[out.0]), CUDA_ERROR_INVALID_CLUSTER_SIZE);
        ok!(run(kernel("neighbours"), 8, 33, &[out.0]));
        assert_eq!(out.read(), [11, 22, 33, 0, 51, 62, 73, 40]);
    }
}

#[test]
fn a_library_has_variables_for_each_context_but_managed_ones_once() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        start();
        let library = made(|out| {
            cuLibraryLoadData(out, ORDINARY.as_ptr().cast(), null_mut(), null_mut(), 0, null_mut(), null_mut(), 0)
        });
        let kernel: CUkernel = made(|out| cuLibraryGetKernel(out, library, c"variables".as_ptr()));
        for (device, expected) in [(0, 1117), (1, 1118)] {
            let _gpu = Gpu::on(device);
            let table = made(|out| cuLibraryGetGlobal(out, null_mut(), library, c"table".as_ptr()));
            assert_eq!(download::<i32>(table, 4), [1, 2, 3, 0]);
            ok!(run(kernel.cast(), 1, 1, &[zeros::<i32>(1).0]));
            assert_eq!(download::<i32>(table, 4), [1, 2, 3, expected]);
        }
        let managed = made(|out| cuLibraryGetManaged(out, null_mut(), library, c"shared_with_host".as_ptr()));
        assert_eq!(*(managed as *const i32), 1002);
        assert_eq!(cuLibraryGetManaged(&mut 0, null_mut(), library, c"table".as_ptr()), CUDA_ERROR_NOT_FOUND);
        ok!(cuLibraryUnload(library));
        assert_eq!(cuKernelGetName(&mut null(), kernel), CUDA_ERROR_INVALID_HANDLE);
    }
}

#[test]
fn printf_and_assert() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        if is_child() {
            let _gpu = Gpu::new();
            assert_eq!(run(kernel("speak"), 1, 2, &[41]), CUDA_ERROR_ASSERT);
            return;
        }
        let (out, error) = output_of(&mut again());
        assert!(out.contains("41  1.50|ab  |10000000000 z 1%\n42  1.50|ab  |10000000000 z 1%\n"), "{out}");
        assert!(
            error.contains(": void speak(int): block: [0,0,0], thread: [1,0,0] Assertion `thread() != 1` failed.\n"),
            "{error}"
        );
    }
}

#[test]
fn cub_sorts_and_scans() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let sums = zeros::<i32>(512);
        let mut keys: Vec<i32> = (0..512).map(|i| i * 7919 % 1009 - 500).collect();
        let on_device = upload(&keys);
        let module = load(&compile("library.cu", &["-ptx", "-arch=compute_80"]));
        ok!(run(function(module, "sort_and_scan"), 1, 128, &[on_device.0, sums.0]));
        keys.sort_unstable();
        assert_eq!(on_device.read(), keys);
        assert_eq!(sums.read(), (1..=512).map(|len| keys[..len].iter().sum()).collect::<Vec<i32>>());
    }
}

#[test]
fn arrays_textures_and_surfaces() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let flags = CUDA_ARRAY3D_SURFACE_LDST;
        let shape = CUDA_ARRAY3D_DESCRIPTOR {
            Width: 2,
            Height: 2,
            Depth: 0,
            Format: CU_AD_FORMAT_FLOAT,
            NumChannels: 1,
            Flags: flags,
        };
        let array = made(|out| cuArray3DCreate_v2(out, &shape));
        let texels = [1f32, 2.0, 3.0, 4.0];
        let mut copy = CUDA_MEMCPY3D { WidthInBytes: 8, Height: 2, Depth: 1, ..Default::default() };
        copy.srcMemoryType = CU_MEMORYTYPE_HOST;
        copy.srcHost = texels.as_ptr().cast();
        copy.srcPitch = 8;
        copy.dstMemoryType = CU_MEMORYTYPE_ARRAY;
        copy.dstArray = array;
        ok!(cuMemcpy3DAsync_v2(&copy, null_mut()));
        assert_eq!(cuMemcpy3DAsync_v2(&CUDA_MEMCPY3D { dstY: 1, ..copy }, null_mut()), CUDA_ERROR_INVALID_VALUE);

        let mut source = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_ARRAY, ..Default::default() };
        source.res.array.hArray = array;
        let surface = made(|out| cuSurfObjectCreate(out, &source));
        ok!(run(kernel("twice"), 2, 2, &[surface]));
        let at = upload(&[[0.5f32, 0.5], [1.0, 1.0], [1.25, 0.5], [-3.25, 0.75]]);
        let out = zeros::<f32>(4);
        for (filter, mode, flags, expected) in [
            (CU_TR_FILTER_MODE_POINT, CU_TR_ADDRESS_MODE_CLAMP, 0, [2.0, 8.0, 4.0, 2.0]),
            (CU_TR_FILTER_MODE_LINEAR, CU_TR_ADDRESS_MODE_BORDER, 0, [2.0, 5.0, 3.5, 0.0]),
            (CU_TR_FILTER_MODE_POINT, CU_TR_ADDRESS_MODE_WRAP, CU_TRSF_NORMALIZED_COORDINATES, [8.0, 2.0, 6.0, 8.0]),
        ] {
            let sampling =
                CUDA_TEXTURE_DESC { filterMode: filter, addressMode: [mode; 3], flags, ..Default::default() };
            ok!(run(
                kernel("sample"),
                1,
                4,
                &[made(|out| cuTexObjectCreate(out, &source, &sampling, null())), at.0, out.0]
            ));
            assert_eq!(out.read(), expected);
        }

        let mut linear = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_LINEAR, ..Default::default() };
        let out = zeros::<i32>(3);
        linear.res.linear.devPtr = upload(&[1i16, -2, 3, 4]).0;
        linear.res.linear.sizeInBytes = 8;
        linear.res.linear.format = CU_AD_FORMAT_SIGNED_INT16;
        linear.res.linear.numChannels = 2;
        let sampling = CUDA_TEXTURE_DESC { flags: CU_TRSF_READ_AS_INTEGER, ..Default::default() };
        ok!(run(kernel("fetch"), 1, 3, &[made(|out| cuTexObjectCreate(out, &linear, &sampling, null())), out.0]));
        assert_eq!(out.read(), [-2, 4, 0]);
        assert_eq!(run(kernel("twice"), 3, 2, &[surface]), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
}

#[test]
fn tensor_cores_multiply_and_barriers_count_copies() {
    // SAFETY: the test keeps to CUDA's rules.
    unsafe {
        let _gpu = Gpu::new();
        let out = zeros::<f32>(256);
        let module = load(&compile("recent.cu", &["-ptx", "-arch=compute_90"]));
        let product =
            |at: usize| (0..16).map(|k| (at / 16 * 16 + k) % 7 * ((k * 16 + at % 16) % 5)).sum::<usize>() as f32 + 1.0;
        for name in ["by_fragments", "by_registers"] {
            ok!(cuMemsetD32Async(out.0, 0, 256, null_mut()));
            ok!(run(function(module, name), 1, 32, &[out.0]));
            assert_eq!(out.read(), (0..256).map(product).collect::<Vec<_>>(), "{name}");
        }
        let words = upload(&(0..512).collect::<Vec<i32>>());
        ok!(run(function(module, "reverse_in_stages"), 1, 128, &[words.0]));
        assert_eq!(words.read(), (0..512).map(|i| i ^ 127).collect::<Vec<_>>());
    }
}
