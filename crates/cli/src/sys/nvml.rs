//! The NVML that the loader finds, as the stand-in for nvidia-smi calls it.
//!
//! Most calls take a few inputs and write one small output. Each is a constant here, whose type says what its inputs
//! are. No other module can make such a constant, so no call can be given arguments of the wrong kind.

use std::ffi::CStr;
use std::marker::PhantomData;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use outboard_abi::nvml::{NVML_SUCCESS, nvmlProcessInfo_t, nvmlReturn_t};
use zerocopy::FromBytes;

const OUTPUT_BYTES: usize = 256;
/// Far more processes than there is room for contexts on a GPU.
const MAX_PROCESSES: usize = 4096;

/// NVML's handle of a GPU.
#[derive(Clone, Copy, PartialEq)]
pub struct Gpu(u64);

/// A call that takes the inputs `I`, and writes at most [`OUTPUT_BYTES`] through the pointer that follows them.
pub struct Getter<I> {
    name: &'static str,
    last: LastArgument,
    inputs: PhantomData<I>,
}

/// What follows a getter's first output.
enum LastArgument {
    /// The length of the buffer for a text.
    TextRoom,
    /// A pointer to a second output of at most 8 bytes. A call with only one output never reads this argument.
    SecondOutput,
}

const fn text<I>(name: &'static str) -> Getter<I> {
    Getter { name, last: LastArgument::TextRoom, inputs: PhantomData }
}

const fn value<I>(name: &'static str) -> Getter<I> {
    Getter { name, last: LastArgument::SecondOutput, inputs: PhantomData }
}

/// The getters, under the names that NVML has for them.
pub mod getters {
    use super::{Getter, Gpu, text, value};

    pub const DRIVER_VERSION: Getter<()> = text("nvmlSystemGetDriverVersion");
    pub const NVML_VERSION: Getter<()> = text("nvmlSystemGetNVMLVersion");
    pub const CUDA_DRIVER_VERSION: Getter<()> = value("nvmlSystemGetCudaDriverVersion_v2");
    pub const COUNT: Getter<()> = value("nvmlDeviceGetCount_v2");
    pub const PROCESS_NAME: Getter<u32> = text("nvmlSystemGetProcessName");

    pub const NAME: Getter<Gpu> = text("nvmlDeviceGetName");
    pub const UUID: Getter<Gpu> = text("nvmlDeviceGetUUID");
    pub const SERIAL: Getter<Gpu> = text("nvmlDeviceGetSerial");
    pub const VBIOS_VERSION: Getter<Gpu> = text("nvmlDeviceGetVbiosVersion");
    pub const INDEX: Getter<Gpu> = value("nvmlDeviceGetIndex");
    pub const BRAND: Getter<Gpu> = value("nvmlDeviceGetBrand");
    pub const ARCHITECTURE: Getter<Gpu> = value("nvmlDeviceGetArchitecture");
    pub const MINOR_NUMBER: Getter<Gpu> = value("nvmlDeviceGetMinorNumber");
    pub const PCI_INFO: Getter<Gpu> = value("nvmlDeviceGetPciInfo_v3");
    pub const CUDA_COMPUTE_CAPABILITY: Getter<Gpu> = value("nvmlDeviceGetCudaComputeCapability");
    pub const COMPUTE_MODE: Getter<Gpu> = value("nvmlDeviceGetComputeMode");
    pub const PERSISTENCE_MODE: Getter<Gpu> = value("nvmlDeviceGetPersistenceMode");
    pub const DISPLAY_MODE: Getter<Gpu> = value("nvmlDeviceGetDisplayMode");
    pub const DISPLAY_ACTIVE: Getter<Gpu> = value("nvmlDeviceGetDisplayActive");
    pub const ECC_MODE: Getter<Gpu> = value("nvmlDeviceGetEccMode");
    pub const MIG_MODE: Getter<Gpu> = value("nvmlDeviceGetMigMode");
    pub const PERFORMANCE_STATE: Getter<Gpu> = value("nvmlDeviceGetPerformanceState");
    pub const MEMORY_INFO: Getter<Gpu> = value("nvmlDeviceGetMemoryInfo");
    pub const ENCODER_UTILIZATION: Getter<Gpu> = value("nvmlDeviceGetEncoderUtilization");
    pub const DECODER_UTILIZATION: Getter<Gpu> = value("nvmlDeviceGetDecoderUtilization");
    pub const UTILIZATION_RATES: Getter<Gpu> = value("nvmlDeviceGetUtilizationRates");
    pub const FAN_SPEED: Getter<Gpu> = value("nvmlDeviceGetFanSpeed");
    pub const POWER_USAGE: Getter<Gpu> = value("nvmlDeviceGetPowerUsage");
    pub const POWER_MANAGEMENT_LIMIT: Getter<Gpu> = value("nvmlDeviceGetPowerManagementLimit");
    pub const POWER_MANAGEMENT_DEFAULT_LIMIT: Getter<Gpu> = value("nvmlDeviceGetPowerManagementDefaultLimit");
    pub const ENFORCED_POWER_LIMIT: Getter<Gpu> = value("nvmlDeviceGetEnforcedPowerLimit");
    pub const CURR_PCIE_LINK_GENERATION: Getter<Gpu> = value("nvmlDeviceGetCurrPcieLinkGeneration");
    pub const MAX_PCIE_LINK_GENERATION: Getter<Gpu> = value("nvmlDeviceGetMaxPcieLinkGeneration");
    pub const CURR_PCIE_LINK_WIDTH: Getter<Gpu> = value("nvmlDeviceGetCurrPcieLinkWidth");
    pub const MAX_PCIE_LINK_WIDTH: Getter<Gpu> = value("nvmlDeviceGetMaxPcieLinkWidth");

    pub const TEMPERATURE: Getter<(Gpu, u32)> = value("nvmlDeviceGetTemperature");
    pub const CLOCK_INFO: Getter<(Gpu, u32)> = value("nvmlDeviceGetClockInfo");
    pub const MAX_CLOCK_INFO: Getter<(Gpu, u32)> = value("nvmlDeviceGetMaxClockInfo");
    pub const NVLINK_STATE: Getter<(Gpu, u32)> = value("nvmlDeviceGetNvLinkState");
    pub const NVLINK_REMOTE_DEVICE_TYPE: Getter<(Gpu, u32)> = value("nvmlDeviceGetNvLinkRemoteDeviceType");
    pub const NVLINK_REMOTE_PCI_INFO: Getter<(Gpu, u32)> = value("nvmlDeviceGetNvLinkRemotePciInfo_v2");

    pub const TOPOLOGY_COMMON_ANCESTOR: Getter<(Gpu, Gpu)> = value("nvmlDeviceGetTopologyCommonAncestor");
    pub const P2P_STATUS: Getter<(Gpu, Gpu, u32)> = value("nvmlDeviceGetP2PStatus");
}

/// The inputs of a getter.
pub trait Inputs {
    /// Returns the call's first arguments.
    fn arguments(self) -> Vec<u64>;
}

impl Inputs for () {
    fn arguments(self) -> Vec<u64> {
        Vec::new()
    }
}

impl Inputs for u32 {
    fn arguments(self) -> Vec<u64> {
        vec![self.into()]
    }
}

impl Inputs for Gpu {
    fn arguments(self) -> Vec<u64> {
        vec![self.0]
    }
}

impl<Second: Inputs> Inputs for (Gpu, Second) {
    fn arguments(self) -> Vec<u64> {
        [self.0.arguments(), self.1.arguments()].concat()
    }
}

impl Inputs for (Gpu, Gpu, u32) {
    fn arguments(self) -> Vec<u64> {
        [self.0.arguments(), self.1.arguments(), self.2.arguments()].concat()
    }
}

/// What a getter has written.
#[repr(C, align(8))]
pub struct Output {
    first: [u8; OUTPUT_BYTES],
    /// The second output, of a call that has one.
    pub second: u64,
}

impl Output {
    /// Returns the value that starts `offset_bytes` into the first output.
    pub fn read<T: FromBytes>(&self, offset_bytes: usize) -> Option<T> {
        let (value, _) = T::read_from_prefix(self.first.get(offset_bytes..)?).ok()?;
        Some(value)
    }

    /// Returns the text that starts `offset_bytes` into the first output.
    pub fn text(&self, offset_bytes: usize) -> Option<String> {
        Some(CStr::from_bytes_until_nul(self.first.get(offset_bytes..)?).ok()?.to_string_lossy().into_owned())
    }
}

/// A started `libnvidia-ml.so.1`, which is Outboard's or NVIDIA's.
pub struct Nvml(Library);

impl Nvml {
    /// Loads the library, and starts it.
    pub fn start() -> Result<Nvml> {
        // SAFETY: loading runs the library's constructors, which is what any program that uses NVML does.
        let library = unsafe { Library::new("libnvidia-ml.so.1") };
        let nvml = Nvml(library.context("cannot load NVML; use `outboard run -- nvidia-smi`")?);
        // SAFETY: the call takes nothing.
        let result = unsafe { nvml.call("nvmlInit_v2", &[]) };
        ensure!(result.is_ok_and(|result| result == NVML_SUCCESS), "nvidia-smi has failed, as NVML did not start");
        Ok(nvml)
    }

    /// Calls a getter, and returns what it has written unless it failed.
    pub fn get<I: Inputs>(&self, getter: Getter<I>, inputs: I) -> Option<Output> {
        let mut output = Output { first: [0; OUTPUT_BYTES], second: 0 };
        let mut arguments = inputs.arguments();
        arguments.push((&raw mut output.first) as u64);
        arguments.push(match getter.last {
            LastArgument::TextRoom => OUTPUT_BYTES as u64 - 1,
            LastArgument::SecondOutput => (&raw mut output.second) as u64,
        });
        // SAFETY: only this module makes getters, and each takes its inputs, an output that fits, and its last
        // argument.
        let result = unsafe { self.call(getter.name, &arguments) }.ok()?;
        (result == NVML_SUCCESS).then_some(output)
    }

    /// Calls a getter whose output is a 32-bit number.
    pub fn number<I: Inputs>(&self, getter: Getter<I>, inputs: I) -> Option<u32> {
        self.get(getter, inputs)?.read(0)
    }

    /// Calls a getter whose output is a text.
    pub fn text<I: Inputs>(&self, getter: Getter<I>, inputs: I) -> Option<String> {
        self.get(getter, inputs)?.text(0)
    }

    /// Returns all GPUs.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let count = self.number(getters::COUNT, ()).context("cannot count the GPUs")?;
        let handle = |index: u32| self.get(value("nvmlDeviceGetHandleByIndex_v2"), index)?.read(0).map(Gpu);
        Ok((0..count).filter_map(handle).collect())
    }

    /// Returns the processors that are nearest to a GPU, in ascending order.
    pub fn near_cpus(&self, gpu: Gpu) -> Option<Vec<usize>> {
        const WORDS: usize = OUTPUT_BYTES / 8;
        let bits: [u64; WORDS] = self.get(value("nvmlDeviceGetCpuAffinity"), (gpu, WORDS as u32))?.read(0)?;
        Some((0..WORDS * 64).filter(|cpu| (bits[cpu / 64] >> (cpu % 64)) & 1 == 1).collect())
    }

    /// Returns the compute programs on a GPU.
    pub fn programs(&self, gpu: Gpu) -> Result<Vec<nvmlProcessInfo_t>> {
        let mut programs = vec![nvmlProcessInfo_t::default(); MAX_PROCESSES];
        let mut count = MAX_PROCESSES as u32;
        let arguments = [gpu.0, (&raw mut count) as u64, programs.as_mut_ptr() as u64];
        // SAFETY: the call takes NVML's own handle, a count, and a list with room for that many records.
        let result = unsafe { self.call("nvmlDeviceGetComputeRunningProcesses_v3", &arguments) }?;
        ensure!(result == NVML_SUCCESS, "cannot list a GPU's programs: NVML's error {result}");
        programs.truncate(count as usize);
        Ok(programs)
    }

    /// Makes a call. It is an error if the library lacks it.
    ///
    /// # Safety
    /// `arguments` must start with what the call `name` takes: at most five integers or pointers.
    unsafe fn call(&self, name: &str, arguments: &[u64]) -> Result<nvmlReturn_t, libloading::Error> {
        // On x86-64 and aarch64 all five travel in registers, of which a function reads only its own.
        type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64) -> nvmlReturn_t;
        let [a, b, c, d, e] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        // SAFETY: the caller guarantees that the function takes these arguments, so the type suits it.
        unsafe { Ok(self.0.get::<Function>(name)?(a, b, c, d, e)) }
    }
}
