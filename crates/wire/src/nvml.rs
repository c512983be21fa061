//! What the drop-in NVML asks of a server, and the list of NVIDIA's calls that a server makes for it.
//!
//! The list holds only calls that change nothing, follow no pointer inside a structure, and tell nothing of other
//! tenants' programs. A client sends numbers and gets bytes: every buffer and every length is the server's own.

use std::ffi::c_char;

use outboard_abi::nvml::*;
use serde::{Deserialize, Serialize};

use crate::control::Process;

/// The most items of a list, or fields, that one request carries.
pub const MAX_ITEMS: usize = 1024;
/// Room for any of NVML's texts.
pub const TEXT_BYTES: usize = 256;

requests! {
    "nvml-describe" Describe -> Description;
    "nvml-usage" Usage -> Used;
    "nvml-read" Read -> Reading;
}

messages! {
    pub struct Describe {}

    pub struct Description {
        /// As `cuDriverGetVersion` gives it.
        pub cuda_version: i32,
        pub cards: Vec<crate::control::Card>,
        /// Absent if the server has no NVML that knows its GPUs. It then answers no [`Read`].
        pub driver: Option<DriverVersions>,
    }

    pub struct DriverVersions {
        pub driver: String,
        pub nvml: String,
    }

    pub struct Usage {
        pub gpu: u32,
        pub caller: Process,
    }

    pub struct Used {
        pub total_bytes: u64,
        pub free_bytes: u64,
        /// The tenant's programs whose process ids mean something to the caller.
        pub programs: Vec<Program>,
    }

    pub struct Program {
        pub pid: u32,
        pub used_bytes: u64,
    }

    /// One call of [`Getter::find`], or [`FIELDS`].
    pub struct Read {
        pub call: String,
        /// What the caller passes in, in the order of the parameters. [`Param`] says what each one adds.
        pub numbers: Vec<u64>,
    }

    pub struct Reading {
        pub result: nvmlReturn_t,
        /// One for each parameter that is an output.
        pub outputs: Vec<Vec<u8>>,
    }
}

impl Reading {
    pub fn failed(result: nvmlReturn_t) -> Reading {
        Reading { result, outputs: Vec::new() }
    }
}

/// Its numbers are the GPU, and then the id and scope of each field. Its one output is the array of values.
pub const FIELDS: &str = "nvmlDeviceGetFieldValues";

/// What one parameter of a getter is, and how it travels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Param {
    /// One number: the GPU's index on the server.
    Device,
    /// One number.
    Number,
    /// An output of fixed size.
    Out { len_bytes: usize },
    /// An output without its final zero.
    Text,
    /// The room for the text before it. It does not travel.
    TextRoom,
    /// A structure whose first `words` 32-bit fields are numbers. The first holds its version and size. The whole
    /// structure is an output.
    Versioned { words: usize, len_bytes: usize },
    /// Two numbers: the room in the lists after it, and whether the caller has lists at all. The count is an output.
    Count,
    /// An output of as many items as were counted.
    List { item_bytes: usize },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Getter {
    pub name: &'static str,
    pub params: Vec<Param>,
}

/// Getters whose pointers are all to single values or to text.
const PLAIN: &str = "
    DeviceGetAPIRestriction DeviceGetAccountingBufferSize DeviceGetAdaptiveClockInfoStatus DeviceGetApplicationsClock
    DeviceGetArchitecture DeviceGetAutoBoostedClocksEnabled DeviceGetBAR1MemoryInfo DeviceGetBoardId
    DeviceGetBoardPartNumber DeviceGetBrand DeviceGetBridgeChipInfo DeviceGetBusType DeviceGetC2cModeInfoV
    DeviceGetClkMonStatus DeviceGetClock DeviceGetClockInfo DeviceGetComputeMode DeviceGetConfComputeMemSizeInfo
    DeviceGetConfComputeProtectedMemoryUsage DeviceGetCurrPcieLinkGeneration DeviceGetCurrPcieLinkWidth
    DeviceGetCurrentClocksEventReasons DeviceGetCurrentClocksThrottleReasons DeviceGetDecoderUtilization
    DeviceGetDefaultApplicationsClock DeviceGetDefaultEccMode DeviceGetDetailedEccErrors DeviceGetDisplayActive
    DeviceGetDisplayMode DeviceGetDriverModel DeviceGetDriverModel_v2 DeviceGetDynamicPstatesInfo DeviceGetEccMode
    DeviceGetEncoderCapacity DeviceGetEncoderStats DeviceGetEncoderUtilization DeviceGetEnforcedPowerLimit
    DeviceGetFBCStats DeviceGetFanControlPolicy_v2 DeviceGetFanSpeed DeviceGetFanSpeed_v2
    DeviceGetGpcClkMinMaxVfOffset DeviceGetGpcClkVfOffset DeviceGetGpuFabricInfo DeviceGetGpuMaxPcieLinkGeneration
    DeviceGetGpuOperationMode DeviceGetGspFirmwareMode DeviceGetGspFirmwareVersion DeviceGetHostVgpuMode
    DeviceGetInforomConfigurationChecksum DeviceGetInforomImageVersion DeviceGetInforomVersion DeviceGetIrqNum
    DeviceGetJpgUtilization DeviceGetLastBBXFlushTime DeviceGetMaxClockInfo DeviceGetMaxCustomerBoostClock
    DeviceGetMaxMigDeviceCount DeviceGetMaxPcieLinkGeneration DeviceGetMaxPcieLinkWidth DeviceGetMemClkMinMaxVfOffset
    DeviceGetMemClkVfOffset DeviceGetMemoryBusWidth DeviceGetMemoryErrorCounter DeviceGetMigMode
    DeviceGetMinMaxClockOfPState DeviceGetMinMaxFanSpeed DeviceGetMinorNumber DeviceGetModuleId DeviceGetMultiGpuBoard
    DeviceGetNumFans DeviceGetNumGpuCores DeviceGetNvLinkCapability DeviceGetNvLinkErrorCounter
    DeviceGetNvLinkRemoteDeviceType DeviceGetNvLinkRemotePciInfo_v2 DeviceGetNvLinkState DeviceGetNvLinkVersion
    DeviceGetOfaUtilization DeviceGetP2PStatus DeviceGetPciInfo_v3 DeviceGetPcieLinkMaxSpeed
    DeviceGetPcieReplayCounter DeviceGetPcieSpeed DeviceGetPcieThroughput DeviceGetPerformanceState
    DeviceGetPersistenceMode DeviceGetPowerManagementDefaultLimit DeviceGetPowerManagementLimit
    DeviceGetPowerManagementLimitConstraints DeviceGetPowerManagementMode DeviceGetPowerMizerMode_v1
    DeviceGetPowerSource DeviceGetPowerState DeviceGetPowerUsage DeviceGetRemappedRows
    DeviceGetRetiredPagesPendingStatus DeviceGetRowRemapperHistogram DeviceGetSerial
    DeviceGetSupportedClocksEventReasons DeviceGetSupportedClocksThrottleReasons DeviceGetTargetFanSpeed
    DeviceGetTemperature DeviceGetTemperatureThreshold DeviceGetThermalSettings DeviceGetTopologyCommonAncestor
    DeviceGetTotalEccErrors DeviceGetTotalEnergyConsumption DeviceGetUnrepairableMemoryFlag_v1
    DeviceGetUtilizationRates DeviceGetVbiosVersion DeviceGetViolationStatus DeviceGetVirtualizationMode
    DeviceOnSameBoard GpmQueryIfStreamingEnabled SystemGetConfComputeCapabilities SystemGetConfComputeGpusReadyState
    SystemGetConfComputeState SystemGetNvlinkBwMode
";

/// Getters that fill versioned structures, with how many leading fields the caller sets.
const VERSIONED: &[(&str, usize)] = &[
    ("DeviceGetAddressingMode", 1),
    ("DeviceGetCapabilities", 1),
    ("DeviceGetClockOffsets", 3),
    ("DeviceGetCoolerInfo", 2),
    ("DeviceGetCurrentClockFreqs", 1),
    ("DeviceGetDramEncryptionMode", 1),
    ("DeviceGetFanSpeedRPM", 2),
    ("DeviceGetGpuFabricInfoV", 1),
    ("DeviceGetMarginTemperature", 1),
    ("DeviceGetNvLinkInfo", 1),
    ("DeviceGetNvlinkBwMode", 1),
    ("DeviceGetNvlinkSupportedBwModes", 1),
    ("DeviceGetPciInfoExt", 1),
    ("DeviceGetPdi", 1),
    ("DeviceGetPerformanceModes", 1),
    ("DeviceGetPlatformInfo", 1),
    ("DeviceGetRepairStatus", 1),
    ("DeviceGetSramEccErrorStatus", 1),
    ("DeviceGetTemperatureV", 2),
    ("SystemGetConfComputeSettings", 1),
];

/// Getters that end with lists, with the place of the count that comes before them.
const LISTS: &[(&str, usize)] = &[
    ("DeviceGetRetiredPages", 2),
    ("DeviceGetRetiredPages_v2", 2),
    ("DeviceGetSamples", 4),
    ("DeviceGetSupportedGraphicsClocks", 2),
    ("DeviceGetSupportedMemoryClocks", 1),
];

impl Getter {
    /// `None` unless a server may make this call.
    pub fn find(name: &str) -> Option<Getter> {
        let short = name.strip_prefix("nvml")?;
        let among = |list: &[(&str, usize)]| list.iter().find(|(name, _)| *name == short).map(|(_, number)| *number);
        let (words, count_at) = (among(VERSIONED), among(LISTS));
        if words.is_none() && count_at.is_none() && !PLAIN.split_whitespace().any(|name| name == short) {
            return None;
        }
        let &(name, types) = SIGNATURES.iter().find(|(known, _)| *known == name)?;
        let params = types.iter().enumerate().map(|(at, &param)| match (param, words, count_at) {
            (Param::Number, ..) if at > 0 && types[at - 1] == Param::Text => Param::TextRoom,
            (Param::Out { len_bytes }, Some(words), _) => Param::Versioned { words, len_bytes },
            (Param::Out { .. }, _, Some(count_at)) if at == count_at => Param::Count,
            (Param::Out { len_bytes }, _, Some(count_at)) if at > count_at => Param::List { item_bytes: len_bytes },
            _ => param,
        });
        Some(Getter { name, params: params.collect() })
    }
}

/// The size that a structure's first word claims, if it holds the `words` inputs and is no larger than in our header.
/// A larger one may have inputs or pointers that we know nothing of.
pub fn versioned_len(version: u32, words: usize, len_bytes: usize) -> Option<usize> {
    Some(version as usize & 0xff_ffff).filter(|claimed| (words * 4..=len_bytes).contains(claimed))
}

/// What a C type would be in a plain getter.
trait CType {
    const PARAM: Param = Param::Number;
}

impl CType for u32 {}
impl CType for i32 {}
impl CType for u64 {}
impl<T> CType for *const T {}
impl<T> CType for *mut T {
    const PARAM: Param = match size_of::<T>() {
        0 => Param::Device,
        len_bytes if len_bytes == size_of::<c_char>() => Param::Text,
        len_bytes => Param::Out { len_bytes },
    };
}

macro_rules! signatures {
    ($($name:ident($($param:ident: $ty:ty),*) -> $result:ty;)*) => {
        static SIGNATURES: &[(&str, &[Param])] = &[$((stringify!($name), &[$(<$ty as CType>::PARAM),*])),*];
    };
}

outboard_abi::for_each_nvml_function!(signatures);

#[cfg(test)]
mod tests {
    use super::Param::*;
    use super::*;

    #[test]
    fn every_listed_call_is_in_the_header_and_only_reads() {
        for short in PLAIN.split_whitespace().chain(VERSIONED.iter().chain(LISTS).map(|(name, _)| *name)) {
            let getter = Getter::find(&format!("nvml{short}")).unwrap_or_else(|| panic!("{short} is not a call"));
            assert!(["DeviceGet", "SystemGet", "DeviceOn", "GpmQuery"].iter().any(|verb| short.starts_with(verb)));
            assert!(getter.params.len() <= 6, "{short} needs more than registers");
        }
        assert_eq!(Getter::find("nvmlDeviceSetPowerManagementLimit"), None);
        assert_eq!(Getter::find("nvmlDeviceGetComputeRunningProcesses_v3"), None);
    }

    #[test]
    fn parameters_follow_from_the_header() {
        let params = |name| Getter::find(name).unwrap().params;
        assert_eq!(params("nvmlDeviceGetInforomVersion"), [Device, Number, Text, TextRoom]);
        assert_eq!(params("nvmlDeviceGetP2PStatus"), [Device, Device, Number, Out { len_bytes: 4 }]);
        assert_eq!(params("nvmlDeviceGetTemperatureV"), [Device, Versioned { words: 2, len_bytes: 12 }]);
        let samples = [Device, Number, Number, Out { len_bytes: 4 }, Count, List { item_bytes: 16 }];
        assert_eq!(params("nvmlDeviceGetSamples"), samples);
    }
}
