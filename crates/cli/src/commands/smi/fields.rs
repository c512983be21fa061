//! The fields that nvidia-smi knows by name, and the NVML call behind each.

use std::mem::offset_of;

use anyhow::{Result, bail};
use outboard_abi::nvml::*;
use outboard_base::units::wall_clock;

use crate::sys::clock::local_time;
use crate::sys::nvml::{Getter, Gpu, Inputs, Nvml, getters};

/// The names of the brands, by `nvmlBrandType_t`.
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
/// The names of the architectures, by `nvmlDeviceArchitecture_t`.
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

const COMPUTE_MODES: &[&str] = &["Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"];

/// One value that nvidia-smi prints.
pub struct Field {
    /// The value, if NVML has one.
    pub value: Option<String>,
    /// The value's unit, which may be empty.
    pub unit: &'static str,
}

impl Field {
    fn new(value: Option<impl ToString>, unit: &'static str) -> Field {
        Field { value: value.map(|value| value.to_string()), unit }
    }

    fn plain(value: Option<impl ToString>) -> Field {
        Field::new(value, "")
    }
}

/// The versions that nvidia-smi prints.
pub struct Versions {
    /// The driver's version.
    pub driver: String,
    /// CUDA's version.
    pub cuda: String,
}

/// Reads the versions of the driver and of CUDA.
pub fn versions(nvml: &Nvml) -> Versions {
    let driver = nvml.text(getters::DRIVER_VERSION, ()).unwrap_or_default();
    let cuda = nvml.number(getters::CUDA_DRIVER_VERSION, ()).unwrap_or(0);
    Versions { driver, cuda: format!("{}.{}", cuda / 1000, cuda % 1000 / 10) }
}

/// Reads NVML's own version, without the major version of CUDA in front.
pub fn nvml_version(nvml: &Nvml) -> String {
    let version = nvml.text(getters::NVML_VERSION, ()).unwrap_or_default();
    version.split_once('.').map_or("N/A", |(_, rest)| rest).into()
}

/// Reads the bus id with a getter that writes an `nvmlPciInfo_t`.
pub fn bus_id<I: Inputs>(nvml: &Nvml, getter: Getter<I>, inputs: I) -> Option<String> {
    nvml.get(getter, inputs)?.text(offset_of!(nvmlPciInfo_t, busId))
}

/// Reads a field of `--query-gpu`.
pub fn of_gpu(nvml: &Nvml, gpu: Gpu, name: &str) -> Result<Field> {
    use getters::*;

    let number = |getter, unit| Field::new(nvml.number(getter, gpu), unit);
    let text = |getter| Field::plain(nvml.text(getter, gpu));
    let named =
        |getter, names: &[&str]| Field::plain(nvml.number(getter, gpu).and_then(|code| names.get(code as usize)));
    let switch = |getter| named(getter, &["Disabled", "Enabled"]);
    let clock = |getter, kind: u32| Field::new(nvml.number(getter, (gpu, kind)), "MHz");
    let watts = |getter| {
        let milliwatts = nvml.number(getter, gpu);
        Field::new(milliwatts.map(|milliwatts| format!("{:.2}", f64::from(milliwatts) / 1e3)), "W")
    };
    let pci = |offset_bytes: usize, digits: usize| {
        let number = nvml.get(PCI_INFO, gpu).and_then(|info| info.read::<u32>(offset_bytes));
        Field::plain(number.map(|number| format!("0x{number:0digits$X}")))
    };
    // An `nvmlMemory_t` has what is there in all, what is free and what is used.
    let memory = |pick_bytes: fn([u64; 3]) -> u64| {
        let info = nvml.get(MEMORY_INFO, gpu).and_then(|info| info.read(0));
        Field::new(info.map(|info| pick_bytes(info) >> 20), "MiB")
    };
    Ok(match name.strip_prefix("gpu_").unwrap_or(name) {
        "timestamp" => Field::plain(Some(timestamp())),
        "count" => Field::plain(nvml.number(COUNT, ())),
        "driver_version" => Field::plain(nvml.text(DRIVER_VERSION, ())),
        "index" => number(INDEX, ""),
        "name" => text(NAME),
        "uuid" => text(UUID),
        "serial" => text(SERIAL),
        "vbios_version" => text(VBIOS_VERSION),
        "brand" => named(BRAND, BRANDS),
        "architecture" => named(ARCHITECTURE, ARCHITECTURES),
        "minor_number" => number(MINOR_NUMBER, ""),
        "pci.bus_id" | "bus_id" => Field::plain(bus_id(nvml, PCI_INFO, gpu)),
        "pci.domain" => pci(offset_of!(nvmlPciInfo_t, domain), 4),
        "pci.bus" => pci(offset_of!(nvmlPciInfo_t, bus), 2),
        "pci.device" => pci(offset_of!(nvmlPciInfo_t, device), 2),
        "pci.device_id" => pci(offset_of!(nvmlPciInfo_t, pciDeviceId), 8),
        "pci.sub_device_id" => pci(offset_of!(nvmlPciInfo_t, pciSubSystemId), 8),
        "compute_cap" => Field::plain(compute_capability(nvml, gpu)),
        "compute_mode" => named(COMPUTE_MODE, COMPUTE_MODES),
        "persistence_mode" => switch(PERSISTENCE_MODE),
        "display_mode" => switch(DISPLAY_MODE),
        "display_active" => switch(DISPLAY_ACTIVE),
        "ecc.mode.current" => switch(ECC_MODE),
        "mig.mode.current" => switch(MIG_MODE),
        "pstate" => Field::plain(nvml.number(PERFORMANCE_STATE, gpu).map(|state| format!("P{state}"))),
        "memory.total" => memory(|[total, _, _]| total),
        "memory.free" => memory(|[_, free, _]| free),
        "memory.used" => memory(|[_, _, used]| used),
        "memory.reserved" => memory(|[total, free, used]| total.saturating_sub(free + used)),
        "utilization.encoder" => number(ENCODER_UTILIZATION, "%"),
        "utilization.decoder" => number(DECODER_UTILIZATION, "%"),
        "utilization.gpu" => number(UTILIZATION_RATES, "%"),
        "utilization.memory" => {
            let rates = nvml.get(UTILIZATION_RATES, gpu).and_then(|rates| rates.read::<[u32; 2]>(0));
            Field::new(rates.map(|[_gpu, memory]| memory), "%")
        }
        "fan.speed" => number(FAN_SPEED, "%"),
        "temperature.gpu" => Field::plain(nvml.number(TEMPERATURE, (gpu, NVML_TEMPERATURE_GPU))),
        "power.draw" => watts(POWER_USAGE),
        "power.limit" => watts(POWER_MANAGEMENT_LIMIT),
        "power.default_limit" => watts(POWER_MANAGEMENT_DEFAULT_LIMIT),
        "enforced.power.limit" => watts(ENFORCED_POWER_LIMIT),
        "clocks.gr" | "clocks.current.graphics" => clock(CLOCK_INFO, NVML_CLOCK_GRAPHICS),
        "clocks.sm" | "clocks.current.sm" => clock(CLOCK_INFO, NVML_CLOCK_SM),
        "clocks.mem" | "clocks.current.memory" => clock(CLOCK_INFO, NVML_CLOCK_MEM),
        "clocks.max.gr" | "clocks.max.graphics" => clock(MAX_CLOCK_INFO, NVML_CLOCK_GRAPHICS),
        "clocks.max.sm" => clock(MAX_CLOCK_INFO, NVML_CLOCK_SM),
        "clocks.max.mem" | "clocks.max.memory" => clock(MAX_CLOCK_INFO, NVML_CLOCK_MEM),
        "pcie.link.gen.current" => number(CURR_PCIE_LINK_GENERATION, ""),
        "pcie.link.gen.max" => number(MAX_PCIE_LINK_GENERATION, ""),
        "pcie.link.width.current" => number(CURR_PCIE_LINK_WIDTH, ""),
        "pcie.link.width.max" => number(MAX_PCIE_LINK_WIDTH, ""),
        _ => bail!("the stand-in for nvidia-smi has no field \"{name}\"; install NVIDIA's nvidia-smi for the rest"),
    })
}

/// Reads a field of `--query-compute-apps`, which may also be one of the program's GPU.
pub fn of_program(nvml: &Nvml, gpu: Gpu, program: &nvmlProcessInfo_t, name: &str) -> Result<Field> {
    Ok(match name {
        "pid" => Field::plain(Some(program.pid)),
        "name" | "process_name" => Field::plain(nvml.text(getters::PROCESS_NAME, program.pid)),
        "used_memory" | "used_gpu_memory" => Field::new(Some(program.usedGpuMemory >> 20), "MiB"),
        _ => of_gpu(nvml, gpu, name)?,
    })
}

/// Reads a field of a GPU, and writes it with its unit, for people.
pub fn show(nvml: &Nvml, gpu: Gpu, name: &str) -> String {
    match of_gpu(nvml, gpu, name) {
        Ok(Field { value: Some(value), unit }) => value + unit,
        _ => "N/A".into(),
    }
}

fn compute_capability(nvml: &Nvml, gpu: Gpu) -> Option<String> {
    let output = nvml.get(getters::CUDA_COMPUTE_CAPABILITY, gpu)?;
    let major: u32 = output.read(0)?;
    Some(format!("{major}.{}", output.second))
}

fn timestamp() -> String {
    let now = wall_clock();
    format!("{}.{:03}", local_time(now, c"%Y/%m/%d %H:%M:%S"), now.subsec_millis())
}
