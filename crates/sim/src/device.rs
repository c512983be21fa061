//! The attributes and limits of a simulated device.
//!
//! The limits are those of an H200. But the device has few multiprocessors, so that programs which size their grids by
//! that number ask less of the CPU.

use std::sync::LazyLock;

use outboard_abi::cuda::*;

use crate::config;

/// The number of multiprocessors.
pub const MULTIPROCESSORS: u32 = 16;
/// The clock rate, at which a kernel's `clock()` advances.
pub const CLOCK_KHZ: u64 = 1_980_000;
/// The most threads in a block.
pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
/// The largest size of a block along each axis.
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
/// The largest size of a grid along each axis.
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The shared memory that a block may use unless its function opts in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// The most shared memory that a function can opt in to.
pub const MAX_SHARED_BYTES: usize = 227 << 10;
/// The shared memory of a multiprocessor.
pub const SHARED_BYTES_PER_MULTIPROCESSOR: usize = 228 << 10;
/// The shared memory that the device keeps for itself in each block.
pub const RESERVED_SHARED_BYTES: usize = 1024;
/// The unit in which a multiprocessor gives shared memory to blocks.
pub const SHARED_STEP_BYTES: usize = 128;
/// The number of registers that every kernel reports, which is few enough never to limit a launch.
pub const REGISTERS_PER_THREAD: i32 = 32;

/// The attributes that no setting changes. Any attribute of `cuda.h` that is neither here nor in [`attribute`] is zero.
const FIXED_ATTRIBUTES: &[(CUdevice_attribute, i32)] = &[
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, i32::MAX),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152),
    (CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 65536),
    (CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32),
    (CU_DEVICE_ATTRIBUTE_MAX_PITCH, i32::MAX),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536),
    (CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 512),
    (CU_DEVICE_ATTRIBUTE_GPU_OVERLAP, 1),
    (CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_WIDTH, 131072),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH, 131072),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_HEIGHT, 65536),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_HEIGHT, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LAYERED_LAYERS, 2048),
    (CU_DEVICE_ATTRIBUTE_SURFACE_ALIGNMENT, 512),
    (CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1),
    (CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 3201000),
    (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 6016),
    (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 62914560),
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048),
    (CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 3),
    (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LAYERED_LAYERS, 2048),
    (CU_DEVICE_ATTRIBUTE_CAN_TEX2D_GATHER, 1),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_GATHER_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_GATHER_HEIGHT, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE, 8192),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_HEIGHT_ALTERNATE, 8192),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE3D_DEPTH_ALTERNATE, 32768),
    (CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT, 32),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURECUBEMAP_LAYERED_LAYERS, 2046),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_WIDTH, 131072),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_HEIGHT, 65536),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_WIDTH, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_HEIGHT, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE3D_DEPTH, 16384),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE1D_LAYERED_LAYERS, 2048),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_HEIGHT, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACE2D_LAYERED_LAYERS, 2048),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_LAYERED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_SURFACECUBEMAP_LAYERED_LAYERS, 2046),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_LINEAR_WIDTH, 268435456),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_WIDTH, 131072),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_HEIGHT, 65000),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_LINEAR_PITCH, 2097120),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_HEIGHT, 32768),
    (CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH, 32768),
    (CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_GLOBAL_L1_CACHE_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_LOCAL_L1_CACHE_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536),
    (CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 1),
    (CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 2),
    (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 1),
    (CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
    (CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448),
    (CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32),
    (CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE, 39321600),
    (CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE, 134217728),
    (CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, 1024),
    (CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES, 1),
    (CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS, 1),
    (CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR, 1),
    (CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_MEM_SYNC_DOMAIN_COUNT, 4),
    (CU_DEVICE_ATTRIBUTE_NUMA_ID, -1),
    (CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED, 1),
    (CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
];

/// Returns the compute capability as one number: 90 for 9.0.
pub fn sm() -> u32 {
    let (major, minor) = config().compute_capability;
    major * 10 + minor
}

/// Returns an attribute of a device, unless `cuda.h` has no such attribute.
pub fn attribute(attribute: CUdevice_attribute, device: usize) -> Option<i32> {
    Some(match attribute {
        0 | CU_DEVICE_ATTRIBUTE_MAX.. => return None,
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE => CLOCK_KHZ as i32,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => MULTIPROCESSORS as i32,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => config().compute_capability.0 as i32,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => config().compute_capability.1 as i32,
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => pci(device).0.into(),
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => pci(device).1.into(),
        CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH | CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED => (sm() >= 90).into(),
        _ => FIXED_ATTRIBUTES.iter().find(|(number, _)| *number == attribute).map_or(0, |(_, value)| *value),
    })
}

/// Scrambles a number, with the finaliser of SplitMix64. Distinct inputs give distinct outputs.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// Returns a device's PCI domain and bus.
pub fn pci(device: usize) -> (u16, u8) {
    (mix(config().identity) as u16, device as u8 + 1)
}

/// Returns a device's UUID. Devices differ in the first bytes too, since programs may name one by a prefix.
pub fn uuid(device: usize) -> [u8; 16] {
    let machine = mix(config().identity);
    (u128::from(mix(machine ^ device as u64)) << 64 | u128::from(machine)).to_be_bytes()
}

/// Returns the CUDA version that the driver reports: 12080 for 12.8.
pub fn driver_version() -> i32 {
    static VERSION: LazyLock<i32> = LazyLock::new(|| {
        let Ok(text) = std::env::var("OUTBOARD_SIM_DRIVER_VERSION") else { return CUDA_VERSION as i32 };
        text.parse().ok().filter(|version| *version >= 11000).unwrap_or_else(|| {
            log::warn!("OUTBOARD_SIM_DRIVER_VERSION is {text:?}, so it is ignored; write 12080 for CUDA 12.8");
            CUDA_VERSION as i32
        })
    });
    *VERSION
}

/// Returns the major and minor version of the newest PTX that a driver of the reported version accepts.
pub fn newest_ptx_version() -> (u32, u32) {
    let cuda_major = driver_version() as u32 / 1000;
    let cuda_minor = driver_version() as u32 % 1000 / 10;
    let minor = match (cuda_major, cuda_minor) {
        // CUDA 12.6 brought no new PTX, so 12.6, 12.8 and 12.9 have PTX 8.5, 8.7 and 8.8.
        (12, 6 | 8..) => cuda_minor - 1,
        _ => cuda_minor,
    };
    (cuda_major - 4, minor)
}

/// Returns how many blocks of a size fit on one multiprocessor.
pub fn blocks_per_multiprocessor(threads: u32, shared_bytes: usize) -> u32 {
    const MAX_WARPS: u32 = 64;
    const MAX_BLOCKS: u32 = 32;
    let by_warps = MAX_WARPS / threads.div_ceil(32).max(1);
    let block_bytes = (shared_bytes.min(1 << 30) + RESERVED_SHARED_BYTES).next_multiple_of(SHARED_STEP_BYTES);
    let by_shared_memory = (SHARED_BYTES_PER_MULTIPROCESSOR / block_bytes) as u32;
    MAX_BLOCKS.min(by_warps).min(by_shared_memory)
}

/// Returns whether the size of a grid or a block is at least 1, and within a limit, along each axis.
pub fn is_within(size: [u32; 3], limit: [u32; 3]) -> bool {
    size.iter().zip(limit).all(|(size, limit)| (1..=limit).contains(size))
}
