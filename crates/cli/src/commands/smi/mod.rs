//! A stand-in for nvidia-smi: its table, lists, reports, versions and topology. It refuses whatever else it is asked.

mod fields;
mod report;
mod topology;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ArgGroup;
use outboard_abi::nvml::nvmlProcessInfo_t;

use self::fields::{Field, Nvml};
use crate::output;

#[derive(clap::Args)]
#[command(name = "nvidia-smi", about = "Outboard's stand-in for nvidia-smi", long_about = None)]
#[command(group = ArgGroup::new("question").args(["list_gpus", "query", "query_gpu", "query_compute_apps", "version", "topo"]))]
pub struct Args {
    /// With -m, show how the GPUs are connected
    #[arg(value_parser = ["topo"], requires = "matrix")]
    topo: Option<String>,
    /// After topo: print the matrix of connections
    #[arg(short, long, requires = "topo")]
    matrix: bool,
    /// Print the versions of the driver and of CUDA
    #[arg(long)]
    version: bool,
    /// Print a report of each GPU
    #[arg(short, long)]
    query: bool,
    /// Report on external enclosures, of which there are none, and not on GPUs
    #[arg(short, long, requires = "query")]
    unit: bool,
    /// Print the report as XML
    #[arg(short, long, requires = "query")]
    xml_format: bool,
    /// Report only these sections, such as MEMORY
    #[arg(short, long, value_delimiter = ',', value_name = "SECTIONS", requires = "query")]
    display: Vec<String>,
    /// List the GPUs
    #[arg(short = 'L', long)]
    list_gpus: bool,
    /// Show only these GPUs, by index, UUID or PCI id
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<String>,
    /// Print these fields of each GPU
    #[arg(long, value_delimiter = ',', value_name = "FIELDS")]
    query_gpu: Vec<String>,
    /// Print these fields of each program
    #[arg(long, value_delimiter = ',', value_name = "FIELDS")]
    query_compute_apps: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = ["csv", "noheader", "nounits"])]
    format: Vec<String>,
    /// Repeat after this many seconds
    #[arg(short = 'l', long = "loop", value_name = "SECONDS", num_args = 0..=1, default_missing_value = "5")]
    every: Option<u64>,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let nvml = Nvml::start()?;
    let all = nvml.gpus()?;
    let find = |id: &String| {
        let is_it =
            |gpu: &u64| ["index", "uuid", "bus_id"].iter().any(|it| nvml.show(*gpu, it).eq_ignore_ascii_case(id));
        all.iter().copied().find(is_it).with_context(|| format!("there is no GPU \"{id}\"; `nvidia-smi -L` lists them"))
    };
    let gpus = if args.id.is_empty() { all.clone() } else { args.id.iter().map(find).collect::<Result<_>>()? };
    args.query_gpu.iter_mut().chain(&mut args.query_compute_apps).for_each(|name| *name = name.trim().into());
    loop {
        print(&nvml, &gpus, &args)?;
        let Some(seconds) = args.every else { return Ok(ExitCode::SUCCESS) };
        // Sleeps, unless the reader has gone, as after `| head`.
        let mut out = libc::pollfd { fd: libc::STDOUT_FILENO, events: 0, revents: 0 };
        // SAFETY: the pointer is to the one entry that the call is told of.
        if unsafe { libc::poll(&mut out, 1, seconds.clamp(1, 1 << 20) as i32 * 1000) } > 0 {
            return Ok(ExitCode::SUCCESS);
        }
        args.format.push("noheader".into());
    }
}

fn print(nvml: &Nvml, gpus: &[u64], args: &Args) -> Result<()> {
    if args.version {
        let (driver, cuda) = nvml.versions();
        // NVIDIA's nvidia-smi has the version of its driver, and scripts read that from the first line.
        return output::line(format!(
            "NVIDIA-SMI version  : {driver}\nNVML version        : {}\nDRIVER version      : {driver}\n\
             CUDA Version        : {cuda}",
            nvml.nvml_version()
        ));
    }
    if args.matrix {
        return output::line(topology::matrix(nvml, gpus)?);
    }
    if args.query {
        let entries = if args.unit { report::of_units(nvml) } else { report::of_gpus(nvml, gpus, &args.display)? };
        return output::line(if args.xml_format { report::xml(&entries) } else { report::text(&entries) });
    }
    if args.list_gpus {
        return gpus.iter().try_for_each(|&gpu| {
            let [index, name, uuid] = ["index", "name", "uuid"].map(|field| nvml.show(gpu, field));
            output::line(format!("GPU {index}: {name} (UUID: {uuid})"))
        });
    }
    let (names, of_gpus) = match (&args.query_gpu[..], &args.query_compute_apps[..]) {
        ([], []) => return table(nvml, gpus),
        ([], names) => (names, false),
        (names, _) => (names, true),
    };
    let row = |gpu, program: &nvmlProcessInfo_t| -> Result<Vec<Field>> {
        let field =
            |name: &String| if of_gpus { nvml.gpu_field(gpu, name) } else { nvml.program_field(gpu, program, name) };
        names.iter().map(field).collect()
    };
    let (nobody, has) = (nvmlProcessInfo_t::default(), |word| args.format.iter().any(|given| given == word));
    let units = row(*gpus.first().context("there is no GPU")?, &nobody)?;
    if !has("noheader") {
        let head = |(name, (_, unit)): (&String, Field)| {
            if unit.is_empty() { name.clone() } else { format!("{name} [{unit}]") }
        };
        output::line(names.iter().zip(units).map(head).collect::<Vec<_>>().join(", "))?;
    }
    let cell = |field: Field| match field {
        (None, _) => "[N/A]".into(),
        (Some(value), unit) if unit.is_empty() || has("nounits") => value,
        (Some(value), unit) => format!("{value} {unit}"),
    };
    for &gpu in gpus {
        for program in if of_gpus { vec![nobody] } else { nvml.programs(gpu)? } {
            output::line(row(gpu, &program)?.into_iter().map(cell).collect::<Vec<_>>().join(", "))?;
        }
    }
    Ok(())
}

/// Scripts look for the versions in the first line, and for memory as `USEDMiB / TOTALMiB`.
fn table(nvml: &Nvml, gpus: &[u64]) -> Result<()> {
    let (driver, cuda) = nvml.versions();
    output::line(format!("Outboard's nvidia-smi    Driver Version: {driver}    CUDA Version: {cuda}\n"))?;
    let row = |&gpu: &u64| {
        let show = |name| nvml.show(gpu, name);
        let (power, memory) = (["power.draw", "power.limit"].map(show), ["memory.used", "memory.total"].map(show));
        let [index, name, bus, heat, load] =
            ["index", "name", "bus_id", "temperature.gpu", "utilization.gpu"].map(show);
        [index, name, bus, heat, power.join(" / "), memory.join(" / "), load]
    };
    output::table(["GPU", "Name", "Bus-Id", "Temp", "Power", "Memory-Usage", "GPU-Util"], gpus.iter().map(row))?;
    let mut rows = Vec::new();
    for &gpu in gpus {
        for program in nvml.programs(gpu)? {
            let show = |name| nvml.program_field(gpu, &program, name).map(|(it, unit)| it.unwrap_or_default() + unit);
            rows.push([show("index")?, show("pid")?, show("name")?, show("used_memory")?]);
        }
    }
    output::line(if rows.is_empty() { "\nNo running processes found" } else { "" })?;
    if rows.is_empty() { Ok(()) } else { output::table(["GPU", "PID", "Process name", "GPU Memory"], rows) }
}
