//! The fields that nvidia-smi knows by name, read from the NVML that the loader finds.

use std::ffi::CStr;
use std::mem::offset_of;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use outboard_abi::nvml::*;
use outboard_base::units::wall_clock;

/// By `nvmlBrandType_t`.
const BRANDS: &[&str] = &[
    "Unknown",
    "Quadro",
    "Tesla",
    "NVS",
    "GRID",
    "GeForce",
    "Titan",
    "NVIDIA Virtual Applications",
    "NVIDIA Virtual PC",
    "NVIDIA Virtual Compute Server",
    "NVIDIA RTX Virtual Workstation",
    "NVIDIA Cloud Gaming",
    "Quadro RTX",
    "NVIDIA RTX",
    "NVIDIA",
    "GeForce RTX",
    "Titan RTX",
];
/// By `nvmlDeviceArchitecture_t`.
const ARCHITECTURES: &[&str] = &[
    "Unknown",
    "Unknown",
    "Kepler",
    "Maxwell",
    "Pascal",
    "Volta",
    "Turing",
    "Ampere",
    "Ada Lovelace",
    "Hopper",
    "Blackwell",
];

/// A call's first output, and what follows it.
#[repr(C, align(8))]
struct Output([u8; 256]);

pub struct Nvml(Library);

impl Nvml {
    pub fn start() -> Result<Nvml> {
        // SAFETY: the library of this name is Outboard's or NVIDIA's, and loading either runs nothing of ours.
        let library = unsafe { Library::new("libnvidia-ml.so.1") };
        let nvml = Nvml(library.context("cannot load NVML; use `outboard run -- nvidia-smi`")?);
        nvml.get_with("Init_v2", &[], 0).context("nvidia-smi has failed, as NVML did not start")?;
        Ok(nvml)
    }

    /// The handles of all GPUs.
    pub fn gpus(&self) -> Result<Vec<u64>> {
        let count = self.number::<4>("DeviceGetCount_v2", &[], 0).context("cannot count the GPUs")?;
        Ok((0..count).filter_map(|index| self.number::<8>("DeviceGetHandleByIndex_v2", &[index], 0)).collect())
    }

    /// The driver's, and CUDA's.
    pub fn versions(&self) -> (String, String) {
        let driver = self.text("SystemGetDriverVersion", &[], 0).unwrap_or_default();
        let cuda = self.number::<4>("SystemGetCudaDriverVersion_v2", &[], 0).unwrap_or(0);
        (driver, format!("{}.{}", cuda / 1000, cuda % 1000 / 10))
    }

    /// NVML's own version, without the major version of CUDA in front.
    pub fn nvml_version(&self) -> String {
        let version = self.text("SystemGetNVMLVersion", &[], 0).unwrap_or_default();
        version.split_once('.').map_or("N/A", |(_, rest)| rest).into()
    }

    /// Calls `nvml{name}` with `inputs`, a buffer, and then `last`. `None` if it fails.
    fn get_with(&self, name: &str, inputs: &[u64], last: u64) -> Option<Output> {
        let mut output = Output([0; 256]);
        let mut arguments = inputs.iter().copied().chain([(&raw mut output) as u64, last]);
        let [a, b, c, d] = std::array::from_fn(|_| arguments.next().unwrap_or(0));
        // SAFETY: each call that this module names takes these arguments, in registers, and stays within the buffer.
        let result = unsafe {
            self.0.get::<unsafe extern "C" fn(u64, u64, u64, u64) -> u32>(&*format!("nvml{name}")).ok()?(a, b, c, d)
        };
        (result == NVML_SUCCESS).then_some(output)
    }

    /// The `index`th number of `N` bytes in the output.
    pub fn number<const N: usize>(&self, name: &str, inputs: &[u64], index: usize) -> Option<u64> {
        // For the calls that have a second output.
        let mut second = 0u64;
        let Output(bytes) = self.get_with(name, inputs, (&raw mut second) as u64)?;
        Some(bytes[index * N..][..N].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn text(&self, name: &str, inputs: &[u64], offset: usize) -> Option<String> {
        let Output(bytes) = self.get_with(name, inputs, 255)?;
        Some(CStr::from_bytes_until_nul(&bytes[offset..]).ok()?.to_string_lossy().into_owned())
    }

    /// The bus id in the output of a call that writes an `nvmlPciInfo_t`.
    pub fn bus_id(&self, name: &str, inputs: &[u64]) -> Option<String> {
        self.text(name, inputs, offset_of!(nvmlPciInfo_t, busId))
    }

    /// The processors that are nearest to a GPU, in ascending order.
    pub fn near_cpus(&self, gpu: u64) -> Option<Vec<usize>> {
        let words = size_of::<Output>() / size_of::<u64>();
        let Output(bits) = self.get_with("DeviceGetCpuAffinity", &[gpu, words as u64], 0)?;
        Some((0..bits.len() * 8).filter(|cpu| bits[cpu / 8] >> (cpu % 8) & 1 == 1).collect())
    }

    /// The compute programs on a GPU.
    pub fn programs(&self, gpu: u64) -> Result<Vec<nvmlProcessInfo_t>> {
        let mut programs = vec![nvmlProcessInfo_t::default(); 4096];
        let mut count = programs.len() as u32;
        type List = unsafe extern "C" fn(u64, *mut u32, *mut nvmlProcessInfo_t) -> u32;
        // SAFETY: that is the call's type, and the list is as long as it is told.
        let result = unsafe {
            self.0.get::<List>("nvmlDeviceGetComputeRunningProcesses_v3")?(gpu, &mut count, programs.as_mut_ptr())
        };
        ensure!(result == NVML_SUCCESS, "cannot list a GPU's programs: NVML's error {result}");
        programs.truncate(count as usize);
        Ok(programs)
    }

    /// A field of `--query-gpu`.
    pub fn gpu_field(&self, gpu: u64, name: &str) -> Result<Field> {
        let word = |call: &str| self.number::<4>(&format!("DeviceGet{call}"), &[gpu], 0);
        let word_of = |call: &str, of: u32| self.number::<4>(&format!("DeviceGet{call}"), &[gpu, of.into()], 0);
        let text = |call: &str| (self.text(&format!("DeviceGet{call}"), &[gpu], 0), "");
        let shown = |number: Option<u64>, unit| (number.map(|number| number.to_string()), unit);
        let memory = |index| shown(self.number::<8>("DeviceGetMemoryInfo", &[gpu], index).map(|it| it >> 20), "MiB");
        let watts = |call| (word(call).map(|milliwatts| format!("{:.2}", milliwatts as f64 / 1e3)), "W");
        let named = |call, names: &[&str]| (word(call).and_then(|it| Some(names.get(it as usize)?.to_string())), "");
        let switch = |call| named(call, &["Disabled", "Enabled"]);
        let pci = |offset: usize, digits: usize| {
            let number = self.number::<4>("DeviceGetPciInfo_v3", &[gpu], offset / 4);
            (number.map(|number| format!("0x{number:0digits$X}")), "")
        };
        Ok(match name.strip_prefix("gpu_").unwrap_or(name) {
            "timestamp" => (Some(timestamp()), ""),
            "count" => shown(self.number::<4>("DeviceGetCount_v2", &[], 0), ""),
            "driver_version" => (self.text("SystemGetDriverVersion", &[], 0), ""),
            "index" => shown(word("Index"), ""),
            "name" => text("Name"),
            "uuid" => text("UUID"),
            "serial" => text("Serial"),
            "vbios_version" => text("VbiosVersion"),
            "brand" => named("Brand", BRANDS),
            "architecture" => named("Architecture", ARCHITECTURES),
            "minor_number" => shown(word("MinorNumber"), ""),
            "pci.bus_id" | "bus_id" => (self.bus_id("DeviceGetPciInfo_v3", &[gpu]), ""),
            "pci.domain" => pci(offset_of!(nvmlPciInfo_t, domain), 4),
            "pci.bus" => pci(offset_of!(nvmlPciInfo_t, bus), 2),
            "pci.device" => pci(offset_of!(nvmlPciInfo_t, device), 2),
            "pci.device_id" => pci(offset_of!(nvmlPciInfo_t, pciDeviceId), 8),
            "pci.sub_device_id" => pci(offset_of!(nvmlPciInfo_t, pciSubSystemId), 8),
            "compute_cap" => {
                let mut minor = 0u32;
                let major = self.get_with("DeviceGetCudaComputeCapability", &[gpu], (&raw mut minor) as u64);
                (major.map(|Output(major)| format!("{}.{minor}", major[0])), "")
            }
            "compute_mode" => named("ComputeMode", &["Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"]),
            "persistence_mode" => switch("PersistenceMode"),
            "display_mode" => switch("DisplayMode"),
            "display_active" => switch("DisplayActive"),
            "ecc.mode.current" => switch("EccMode"),
            "mig.mode.current" => switch("MigMode"),
            "pstate" => (word("PerformanceState").map(|state| format!("P{state}")), ""),
            "memory.total" => memory(0),
            "memory.free" => memory(1),
            "memory.used" => memory(2),
            "memory.reserved" => shown(self.reserved_bytes(gpu).map(|bytes| bytes >> 20), "MiB"),
            "utilization.encoder" => shown(word("EncoderUtilization"), "%"),
            "utilization.decoder" => shown(word("DecoderUtilization"), "%"),
            "utilization.gpu" => shown(word("UtilizationRates"), "%"),
            "utilization.memory" => shown(self.number::<4>("DeviceGetUtilizationRates", &[gpu], 1), "%"),
            "fan.speed" => shown(word("FanSpeed"), "%"),
            "temperature.gpu" => shown(word_of("Temperature", NVML_TEMPERATURE_GPU), ""),
            "power.draw" => watts("PowerUsage"),
            "power.limit" => watts("PowerManagementLimit"),
            "power.default_limit" => watts("PowerManagementDefaultLimit"),
            "enforced.power.limit" => watts("EnforcedPowerLimit"),
            "clocks.gr" | "clocks.current.graphics" => shown(word_of("ClockInfo", NVML_CLOCK_GRAPHICS), "MHz"),
            "clocks.sm" | "clocks.current.sm" => shown(word_of("ClockInfo", NVML_CLOCK_SM), "MHz"),
            "clocks.mem" | "clocks.current.memory" => shown(word_of("ClockInfo", NVML_CLOCK_MEM), "MHz"),
            "clocks.max.gr" | "clocks.max.graphics" => shown(word_of("MaxClockInfo", NVML_CLOCK_GRAPHICS), "MHz"),
            "clocks.max.sm" => shown(word_of("MaxClockInfo", NVML_CLOCK_SM), "MHz"),
            "clocks.max.mem" | "clocks.max.memory" => shown(word_of("MaxClockInfo", NVML_CLOCK_MEM), "MHz"),
            "pcie.link.gen.current" => shown(word("CurrPcieLinkGeneration"), ""),
            "pcie.link.gen.max" => shown(word("MaxPcieLinkGeneration"), ""),
            "pcie.link.width.current" => shown(word("CurrPcieLinkWidth"), ""),
            "pcie.link.width.max" => shown(word("MaxPcieLinkWidth"), ""),
            _ => bail!("the stand-in for nvidia-smi has no field \"{name}\"; install NVIDIA's nvidia-smi for the rest"),
        })
    }

    /// What is neither free nor used.
    fn reserved_bytes(&self, gpu: u64) -> Option<u64> {
        let Output(bytes) = self.get_with("DeviceGetMemoryInfo", &[gpu], 0)?;
        let [total, free, used] = bytes.as_chunks().0.first_chunk()?.map(u64::from_ne_bytes);
        Some(total.saturating_sub(free + used))
    }

    /// A field of `--query-compute-apps`.
    pub fn program_field(&self, gpu: u64, program: &nvmlProcessInfo_t, name: &str) -> Result<Field> {
        Ok(match name {
            "pid" => (Some(program.pid.to_string()), ""),
            "name" | "process_name" => (self.text("SystemGetProcessName", &[program.pid.into()], 0), ""),
            "used_memory" | "used_gpu_memory" => (Some((program.usedGpuMemory >> 20).to_string()), "MiB"),
            _ => self.gpu_field(gpu, name)?,
        })
    }

    /// The value with its unit, for people.
    pub fn show(&self, gpu: u64, name: &str) -> String {
        match self.gpu_field(gpu, name) {
            Ok((Some(value), unit)) => value + unit,
            _ => "N/A".into(),
        }
    }
}

/// A value, if there is one, and its unit.
pub type Field = (Option<String>, &'static str);

fn timestamp() -> String {
    let now = wall_clock();
    format!("{}.{:03}", local_time(now, c"%Y/%m/%d %H:%M:%S"), now.subsec_millis())
}

/// A time since 1970 in this machine's zone, in a `format` of `strftime`.
pub fn local_time(time: Duration, format: &CStr) -> String {
    let mut text = [0u8; 64];
    // SAFETY: zeros are a valid `tm`, all pointers are to locals, and the buffer is as long as `strftime` is told.
    let len_bytes = unsafe {
        let mut local = std::mem::zeroed();
        libc::localtime_r(&(time.as_secs() as _), &mut local);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &local)
    };
    String::from_utf8_lossy(&text[..len_bytes]).into()
}
