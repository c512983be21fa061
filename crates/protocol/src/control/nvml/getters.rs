//! The calls of NVIDIA's NVML that a server makes for a client, and how their parameters travel.
//!
//! The lists hold only calls that change nothing, follow no pointer inside a structure, and tell nothing of other
//! tenants' programs. A client sends numbers and gets bytes: every buffer and every length is the server's own.

use std::ffi::c_char;

use outboard_abi::nvml::*;

/// What one parameter of a getter is, and how it travels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Param {
    /// A device's handle. It travels as one number, the GPU's index on the server.
    Device,
    /// An integer. It travels as one number.
    Number,
    /// An output of fixed size.
    Out {
        /// The output's size.
        len_bytes: usize,
    },
    /// An output that is text. It travels without its final NUL.
    Text,
    /// The room for the text in the parameter before. It does not travel.
    TextRoom,
    /// A structure that begins with inputs, of which the first holds the structure's version and size. The inputs
    /// travel as numbers, and the whole structure is an output.
    Versioned {
        /// How many 32-bit fields are inputs.
        words: usize,
        /// The structure's size in our header.
        len_bytes: usize,
    },
    /// The length of the lists in the parameters after it. It travels as two numbers: the room in those lists, and
    /// whether the caller has given lists at all. The new length is an output.
    Count,
    /// An output of as many items as were counted.
    List {
        /// The size of one item.
        item_bytes: usize,
    },
}

/// An NVML call that only reads, and that a server may make for a client.
#[derive(Clone, Debug, PartialEq)]
pub struct Getter {
    /// The call's name in `nvml.h`.
    pub name: &'static str,
    /// The call's parameters, in order.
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

/// Getters that end with lists, with the position of the count that comes before them.
const LISTS: &[(&str, usize)] = &[
    ("DeviceGetRetiredPages", 2),
    ("DeviceGetRetiredPages_v2", 2),
    ("DeviceGetSamples", 4),
    ("DeviceGetSupportedGraphicsClocks", 2),
    ("DeviceGetSupportedMemoryClocks", 1),
];

/// Which of the lists above a getter is in. The C types alone do not tell what a getter's pointers point to.
#[derive(Clone, Copy)]
enum Form {
    Plain,
    Versioned { words: usize },
    Lists { count_position: usize },
}

impl Form {
    /// Looks a call up by its name without the prefix `nvml`.
    fn of(short_name: &str) -> Option<Form> {
        if let Some(&(_, words)) = VERSIONED.iter().find(|(name, _)| *name == short_name) {
            return Some(Form::Versioned { words });
        }
        if let Some(&(_, count_position)) = LISTS.iter().find(|(name, _)| *name == short_name) {
            return Some(Form::Lists { count_position });
        }
        PLAIN.split_whitespace().any(|name| name == short_name).then_some(Form::Plain)
    }
}

impl Getter {
    /// Returns the getter of this name, or `None` if a server may not make the call.
    pub fn find(name: &str) -> Option<Getter> {
        let form = Form::of(name.strip_prefix("nvml")?)?;
        let &(name, declared) = SIGNATURES.iter().find(|(known, _)| *known == name)?;
        let mut params = Vec::new();
        for (position, &param) in declared.iter().enumerate() {
            let follows_text = position > 0 && declared[position - 1] == Param::Text;
            params.push(match (param, form) {
                (Param::Number, _) if follows_text => Param::TextRoom,
                (Param::Out { len_bytes }, Form::Versioned { words }) => Param::Versioned { words, len_bytes },
                (Param::Out { .. }, Form::Lists { count_position }) if position == count_position => Param::Count,
                (Param::Out { len_bytes }, Form::Lists { count_position }) if position > count_position => {
                    Param::List { item_bytes: len_bytes }
                }
                _ => param,
            });
        }
        Some(Getter { name, params })
    }
}

/// Returns the size that the first word of a [`Param::Versioned`] structure claims, if that size is acceptable.
///
/// The size must hold the `words` inputs, and be no larger than `len_bytes`. A structure that is larger than in our
/// header may have inputs or pointers that we know nothing of.
pub fn versioned_len(version: u32, words: usize, len_bytes: usize) -> Option<usize> {
    let claimed_bytes = version as usize & 0xff_ffff;
    (words * 4..=len_bytes).contains(&claimed_bytes).then_some(claimed_bytes)
}

/// A C type in NVML's signatures.
trait CType {
    /// What a parameter of this type is in a plain getter.
    const PARAM: Param = Param::Number;
}

impl CType for u32 {}
impl CType for i32 {}
impl CType for u64 {}
impl<T> CType for *const T {}
impl<T> CType for *mut T {
    const PARAM: Param = match size_of::<T>() {
        // A handle points to an opaque type.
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
