//! The report of `nvidia-smi -q`, as text or as XML. Labels and tags are NVIDIA's, since scripts search for them.

use anyhow::{Result, ensure};
use outboard_base::text::printable;
use outboard_base::units::wall_clock;
use quick_xml::escape::escape;

use super::fields::{self, Field, Versions};
use crate::sys::clock::local_time;
use crate::sys::nvml::{Gpu, Nvml};

/// The width of a label with its indentation.
const LABEL_CHARS: usize = 42;

/// One entry of a report.
pub struct Entry {
    label: String,
    tag: &'static str,
    /// The XML attribute `id`.
    id: Option<String>,
    content: Content,
}

enum Content {
    Value(String),
    Entries(Vec<Entry>),
}

/// One line or group of a GPU's report: a label, an XML tag, and a field of `--query-gpu` or further items.
enum Item {
    Value(&'static str, &'static str, &'static str),
    Group(&'static str, &'static str, &'static [Item]),
}

use Item::{Group, Value};

/// The items of a GPU's report, each after the name by which `--display` selects it, if it has one.
#[rustfmt::skip]
const GPU_ITEMS: &[(&str, Item)] = &[
    ("", Value("Product Name", "product_name", "name")),
    ("", Value("Product Brand", "product_brand", "brand")),
    ("", Value("Product Architecture", "product_architecture", "architecture")),
    ("", Value("Display Mode", "display_mode", "display_mode")),
    ("", Value("Display Active", "display_active", "display_active")),
    ("", Value("Persistence Mode", "persistence_mode", "persistence_mode")),
    ("", Group("MIG Mode", "mig_mode", &[Value("Current", "current_mig", "mig.mode.current")])),
    ("", Value("Serial Number", "serial", "serial")),
    ("", Value("GPU UUID", "uuid", "uuid")),
    ("", Value("Minor Number", "minor_number", "minor_number")),
    ("", Value("VBIOS Version", "vbios_version", "vbios_version")),
    ("", Group("PCI", "pci", &[
        Value("Bus Id", "pci_bus_id", "pci.bus_id"),
        Group("GPU Link Info", "pci_gpu_link_info", &[
            Group("PCIe Generation", "pcie_gen", &[
                Value("Max", "max_link_gen", "pcie.link.gen.max"),
                Value("Current", "current_link_gen", "pcie.link.gen.current"),
            ]),
        ]),
    ])),
    ("", Value("Fan Speed", "fan_speed", "fan.speed")),
    ("PERFORMANCE", Value("Performance State", "performance_state", "pstate")),
    ("MEMORY", Group("FB Memory Usage", "fb_memory_usage", &[
        Value("Total", "total", "memory.total"),
        Value("Reserved", "reserved", "memory.reserved"),
        Value("Used", "used", "memory.used"),
        Value("Free", "free", "memory.free"),
    ])),
    ("COMPUTE", Value("Compute Mode", "compute_mode", "compute_mode")),
    ("UTILIZATION", Group("Utilization", "utilization", &[
        Value("Gpu", "gpu_util", "utilization.gpu"),
        Value("Memory", "memory_util", "utilization.memory"),
        Value("Encoder", "encoder_util", "utilization.encoder"),
        Value("Decoder", "decoder_util", "utilization.decoder"),
    ])),
    ("ECC", Group("ECC Mode", "ecc_mode", &[Value("Current", "current_ecc", "ecc.mode.current")])),
    ("TEMPERATURE", Group("Temperature", "temperature", &[Value("GPU Current Temp", "gpu_temp", "temperature.gpu")])),
    ("POWER", Group("GPU Power Readings", "gpu_power_readings", &[
        Value("Power Draw", "power_draw", "power.draw"),
        Value("Current Power Limit", "current_power_limit", "enforced.power.limit"),
        Value("Requested Power Limit", "requested_power_limit", "power.limit"),
        Value("Default Power Limit", "default_power_limit", "power.default_limit"),
    ])),
    ("CLOCK", Group("Clocks", "clocks", &[
        Value("Graphics", "graphics_clock", "clocks.gr"),
        Value("SM", "sm_clock", "clocks.sm"),
        Value("Memory", "mem_clock", "clocks.mem"),
    ])),
    ("CLOCK", Group("Max Clocks", "max_clocks", &[
        Value("Graphics", "graphics_clock", "clocks.max.gr"),
        Value("SM", "sm_clock", "clocks.max.sm"),
        Value("Memory", "mem_clock", "clocks.max.mem"),
    ])),
];

/// The name by which `--display` selects the list of programs.
const PROGRAMS: &str = "PIDS";

impl Entry {
    fn value(label: &str, tag: &'static str, value: impl ToString) -> Entry {
        Entry { label: label.into(), tag, id: None, content: Content::Value(printable(&value.to_string())) }
    }

    fn field(label: &str, tag: &'static str, Field { value, unit }: Field) -> Entry {
        Entry::value(label, tag, value.map_or("N/A".into(), |value| format!("{value} {unit}").trim_end().to_owned()))
    }

    fn group(label: &str, tag: &'static str, entries: Vec<Entry>) -> Entry {
        Entry { label: label.into(), tag, id: None, content: Content::Entries(entries) }
    }
}

fn heading(nvml: &Nvml) -> Vec<Entry> {
    let Versions { driver, cuda } = fields::versions(nvml);
    vec![
        Entry::value("Timestamp", "timestamp", local_time(wall_clock(), c"%a %b %e %H:%M:%S %Y")),
        Entry::value("Driver Version", "driver_version", driver),
        Entry::value("CUDA Version", "cuda_version", cuda),
    ]
}

/// Returns the report of `--unit`. Units are external enclosures of GPUs, of which a pool shows none.
pub fn of_units(nvml: &Nvml) -> Vec<Entry> {
    let mut entries = heading(nvml);
    entries.push(Entry::value("Attached Units", "attached_units", 0));
    entries
}

/// Returns the report of `gpus`. If `sections` are named, the report has only those.
pub fn of_gpus(nvml: &Nvml, gpus: &[Gpu], sections: &[String]) -> Result<Vec<Entry>> {
    for section in sections.iter().map(|section| section.to_ascii_uppercase()) {
        ensure!(
            section == PROGRAMS || GPU_ITEMS.iter().any(|(name, _)| !name.is_empty() && *name == section),
            "the stand-in for nvidia-smi has no section \"{section}\"; install NVIDIA's nvidia-smi for the rest"
        );
    }
    let is_shown =
        |name: &str| sections.is_empty() || sections.iter().any(|section| section.eq_ignore_ascii_case(name));
    let mut entries = heading(nvml);
    entries.push(Entry::value("Attached GPUs", "attached_gpus", nvml.gpus()?.len()));
    for &gpu in gpus {
        let items = GPU_ITEMS.iter().filter(|(section, _)| is_shown(section));
        let mut parts = items.map(|(_, item)| read(nvml, gpu, item)).collect::<Result<Vec<_>>>()?;
        if is_shown(PROGRAMS) {
            parts.push(programs(nvml, gpu)?);
        }
        let bus_id = fields::show(nvml, gpu, "pci.bus_id");
        entries.push(Entry { id: Some(bus_id.clone()), ..Entry::group(&format!("GPU {bus_id}"), "gpu", parts) });
    }
    Ok(entries)
}

fn read(nvml: &Nvml, gpu: Gpu, item: &Item) -> Result<Entry> {
    Ok(match *item {
        // The one field whose unit NVIDIA's CSV leaves out.
        Value(label, tag, name @ "temperature.gpu") => {
            Entry::field(label, tag, Field { unit: "C", ..fields::of_gpu(nvml, gpu, name)? })
        }
        Value(label, tag, name) => Entry::field(label, tag, fields::of_gpu(nvml, gpu, name)?),
        Group(label, tag, items) => {
            Entry::group(label, tag, items.iter().map(|item| read(nvml, gpu, item)).collect::<Result<_>>()?)
        }
    })
}

fn programs(nvml: &Nvml, gpu: Gpu) -> Result<Entry> {
    let mut entries = Vec::new();
    for program in nvml.programs(gpu)? {
        let details = vec![
            Entry::value("Process ID", "pid", program.pid),
            Entry::value("    Type", "type", "C"),
            Entry::field("    Name", "process_name", fields::of_program(nvml, gpu, &program, "name")?),
            Entry::field("    Used GPU Memory", "used_memory", fields::of_program(nvml, gpu, &program, "used_memory")?),
        ];
        entries.push(Entry::group("", "process_info", details));
    }
    Ok(Entry::group("Processes", "processes", entries))
}

/// Writes a report as lines of `label : value`.
pub fn text(entries: &[Entry]) -> String {
    fn write(entries: &[Entry], depth: usize, out: &mut String) {
        for entry in entries {
            let label = "    ".repeat(depth) + &entry.label;
            match &entry.content {
                Content::Value(value) => *out += &format!("{label:LABEL_CHARS$}: {value}\n"),
                Content::Entries(inner) if inner.is_empty() => *out += &format!("{label:LABEL_CHARS$}: None\n"),
                Content::Entries(inner) if entry.label.is_empty() => write(inner, depth, out),
                Content::Entries(inner) => {
                    *out += &format!("{label}\n");
                    write(inner, depth + 1, out);
                }
            }
        }
    }
    let mut out = String::from("\n==============NVSMI LOG==============\n\n");
    write(entries, 0, &mut out);
    out
}

/// Writes a report as XML. Each value has a line of its own, since micromamba and others search the text with a
/// pattern.
pub fn xml(entries: &[Entry]) -> String {
    fn write(entries: &[Entry], depth: usize, out: &mut String) {
        for Entry { tag, id, content, .. } in entries {
            let indent = "\t".repeat(depth);
            let attribute = id.as_ref().map_or(String::new(), |id| format!(" id=\"{}\"", escape(id)));
            match content {
                Content::Value(value) => *out += &format!("{indent}<{tag}{attribute}>{}</{tag}>\n", escape(value)),
                Content::Entries(inner) => {
                    *out += &format!("{indent}<{tag}{attribute}>\n");
                    write(inner, depth + 1, out);
                    *out += &format!("{indent}</{tag}>\n");
                }
            }
        }
    }
    let mut out = String::from("<?xml version=\"1.0\" ?>\n<nvidia_smi_log>\n");
    write(entries, 1, &mut out);
    out + "</nvidia_smi_log>"
}
