//! What a simulated device says of itself. Its limits are those of an H200, but it has few multiprocessors, so that
//! programs which size their grids by that number ask less of the CPU.
#![forbid(unsafe_code)]

use std::sync::LazyLock;

use outboard_abi::cuda::*;

use crate::config;

pub const MULTIPROCESSORS: u32 = 16;
pub const CLOCK_KHZ: u64 = 1_980_000;
pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// What a block may use without asking for more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
pub const MAX_SHARED_BYTES: usize = 227 << 10;
pub const SHARED_BYTES_PER_MULTIPROCESSOR: usize = 228 << 10;
/// Few enough never to limit a launch.
pub const REGISTERS_PER_THREAD: i32 = 32;

/// Attributes by number. Any other that `cuda.h` knows is zero.
#[rustfmt::skip]
const FIXED: &[(u32, i32)] = &[
    (1, 1024), (2, 1024), (3, 1024), (4, 64), (5, i32::MAX), (6, 65535), (7, 65535), (8, 49152), (9, 65536), (10, 32),
    (11, i32::MAX), (12, 65536), (14, 512), (15, 1), (19, 1), (21, 131072), (22, 131072), (23, 65536), (24, 16384),
    (25, 16384), (26, 16384), (27, 32768), (28, 32768), (29, 2048), (30, 512), (31, 1), (36, 3201000), (37, 6016),
    (38, 62914560), (39, 2048), (40, 3), (41, 1), (42, 32768), (43, 2048), (44, 1), (45, 32768), (46, 32768),
    (47, 8192), (48, 8192), (49, 32768), (51, 32), (52, 32768), (53, 32768), (54, 2046), (55, 32768), (56, 131072),
    (57, 65536), (58, 16384), (59, 16384), (60, 16384), (61, 32768), (62, 2048), (63, 32768), (64, 32768), (65, 2048),
    (66, 32768), (67, 32768), (68, 2046), (69, 268435456), (70, 131072), (71, 65000), (72, 2097120), (73, 32768),
    (74, 32768), (77, 32768), (78, 1), (79, 1), (80, 1), (81, 233472), (82, 65536), (83, 1), (87, 2), (89, 1), (90, 1),
    (91, 1), (95, 1), (97, 232448), (99, 1), (102, 1), (103, 1), (106, 32), (108, 39321600), (109, 134217728),
    (111, 1024), (113, 1), (115, 1), (119, 1), (122, 1), (123, 1), (125, 1), (126, 4), (131, -1), (141, 1), (142, 1),
    (144, 1), (145, 1),
];

/// The architecture, 90 for 9.0.
pub fn sm() -> u32 {
    let (major, minor) = config().compute_capability;
    major * 10 + minor
}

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
        _ => FIXED.iter().find(|(number, _)| *number == attribute).map_or(0, |(_, value)| *value),
    })
}

/// The finaliser of SplitMix64: one to one, and near inputs give unlike outputs.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// The PCI domain and bus.
pub fn pci(device: usize) -> (u16, u8) {
    (mix(config().identity) as u16, device as u8 + 1)
}

/// Devices differ in the first bytes too, since programs may name one by a prefix.
pub fn uuid(device: usize) -> [u8; 16] {
    let machine = mix(config().identity);
    (u128::from(mix(machine ^ device as u64)) << 64 | u128::from(machine)).to_be_bytes()
}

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

/// The newest PTX that a driver of our version takes.
pub fn ptx_version() -> (u32, u32) {
    let (major, minor) = (driver_version() as u32 / 1000, driver_version() as u32 % 1000 / 10);
    // CUDA 12.6 brought no new PTX.
    (major - 4, if major == 12 && minor >= 6 { minor - u32::from(minor != 7) } else { minor })
}

/// How many blocks fit on one multiprocessor.
pub fn blocks_per_multiprocessor(threads: u32, shared_bytes: usize) -> u32 {
    let by_shared = SHARED_BYTES_PER_MULTIPROCESSOR / (shared_bytes.min(1 << 30) + 1024).next_multiple_of(128);
    (64 / threads.div_ceil(32).max(1)).min(32).min(by_shared as u32)
}
