//! A stand-in for nvidia-smi: its table, lists, reports, versions and topology. It refuses whatever else it is asked.

mod fields;
mod report;
mod topology;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::ArgGroup;
use outboard_abi::nvml::nvmlProcessInfo_t;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::fields::{Field, Versions};
use crate::output;
use crate::sys::nvml::{Gpu, Nvml};

/// The longest pause of `--loop`.
const MAX_LOOP_SECONDS: u64 = 1 << 20;

/// The arguments of `outboard smi`.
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

/// Prints what the arguments ask for, once or in a loop.
pub fn run(mut args: Args) -> Result<ExitCode> {
    let nvml = Nvml::start()?;
    let mut gpus = nvml.gpus()?;
    if !args.id.is_empty() {
        gpus = args.id.iter().map(|id| find_gpu(&nvml, &gpus, id)).collect::<Result<_>>()?;
    }
    for name in args.query_gpu.iter_mut().chain(&mut args.query_compute_apps) {
        *name = name.trim().into();
    }
    loop {
        print(&nvml, &gpus, &args)?;
        let Some(seconds) = args.every else { return Ok(ExitCode::SUCCESS) };
        let has_reader_gone = wait_for_hang_up(seconds.clamp(1, MAX_LOOP_SECONDS));
        if has_reader_gone {
            return Ok(ExitCode::SUCCESS);
        }
        args.format.push("noheader".into());
    }
}

/// Returns the GPU whose index, UUID or bus id is `id`.
fn find_gpu(nvml: &Nvml, gpus: &[Gpu], id: &str) -> Result<Gpu> {
    let has_id = |gpu: &Gpu| {
        ["index", "uuid", "bus_id"].iter().any(|name| fields::show(nvml, *gpu, name).eq_ignore_ascii_case(id))
    };
    gpus.iter().copied().find(has_id).with_context(|| format!("there is no GPU \"{id}\"; `nvidia-smi -L` lists them"))
}

/// Waits up to `seconds` for the reader of standard output to go, as `head` does. Returns whether it has gone.
fn wait_for_hang_up(seconds: u64) -> bool {
    let stdout = std::io::stdout();
    let timeout = Timespec { tv_sec: seconds as i64, tv_nsec: 0 };
    matches!(poll(&mut [PollFd::new(&stdout, PollFlags::empty())], Some(&timeout)), Ok(1..))
}

fn print(nvml: &Nvml, gpus: &[Gpu], args: &Args) -> Result<()> {
    if args.version {
        let Versions { driver, cuda } = fields::versions(nvml);
        // NVIDIA's nvidia-smi has the version of its driver, and scripts read that from the first line.
        return output::line(format!(
            "NVIDIA-SMI version  : {driver}\nNVML version        : {}\nDRIVER version      : {driver}\n\
             CUDA Version        : {cuda}",
            fields::nvml_version(nvml)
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
        for &gpu in gpus {
            let [index, name, uuid] = ["index", "name", "uuid"].map(|field| fields::show(nvml, gpu, field));
            output::line(format!("GPU {index}: {name} (UUID: {uuid})"))?;
        }
        return Ok(());
    }
    if !args.query_gpu.is_empty() {
        return print_gpu_query(nvml, gpus, &Csv::new(&args.query_gpu, &args.format));
    }
    if !args.query_compute_apps.is_empty() {
        return print_program_query(nvml, gpus, &Csv::new(&args.query_compute_apps, &args.format));
    }
    print_table(nvml, gpus)
}

/// The columns and the `--format` of a query.
struct Csv<'a> {
    names: &'a [String],
    has_header: bool,
    has_units: bool,
}

impl<'a> Csv<'a> {
    fn new(names: &'a [String], format: &[String]) -> Csv<'a> {
        let is_given = |word| format.iter().any(|given| given == word);
        Csv { names, has_header: !is_given("noheader"), has_units: !is_given("nounits") }
    }

    /// Prints the header, unless there is to be none. Either way, it fails if `read` does not know a column.
    fn print_header(&self, read: impl Fn(&str) -> Result<Field>) -> Result<()> {
        let mut heads = Vec::new();
        for name in self.names {
            let unit = read(name)?.unit;
            heads.push(if unit.is_empty() { name.clone() } else { format!("{name} [{unit}]") });
        }
        if self.has_header { output::line(heads.join(", ")) } else { Ok(()) }
    }

    fn print_row(&self, read: impl Fn(&str) -> Result<Field>) -> Result<()> {
        let mut cells = Vec::new();
        for name in self.names {
            let Field { value, unit } = read(name)?;
            cells.push(match value {
                None => "[N/A]".into(),
                Some(value) if unit.is_empty() || !self.has_units => value,
                Some(value) => format!("{value} {unit}"),
            });
        }
        output::line(cells.join(", "))
    }
}

fn print_gpu_query(nvml: &Nvml, gpus: &[Gpu], csv: &Csv) -> Result<()> {
    let first = *gpus.first().context("there is no GPU")?;
    csv.print_header(|name| fields::of_gpu(nvml, first, name))?;
    for &gpu in gpus {
        csv.print_row(|name| fields::of_gpu(nvml, gpu, name))?;
    }
    Ok(())
}

fn print_program_query(nvml: &Nvml, gpus: &[Gpu], csv: &Csv) -> Result<()> {
    let first = *gpus.first().context("there is no GPU")?;
    csv.print_header(|name| fields::of_program(nvml, first, &nvmlProcessInfo_t::default(), name))?;
    for &gpu in gpus {
        for program in nvml.programs(gpu)? {
            csv.print_row(|name| fields::of_program(nvml, gpu, &program, name))?;
        }
    }
    Ok(())
}

/// Prints the default table. Scripts look for the versions in its first line, and for memory as `USEDMiB / TOTALMiB`.
fn print_table(nvml: &Nvml, gpus: &[Gpu]) -> Result<()> {
    let Versions { driver, cuda } = fields::versions(nvml);
    output::line(format!("Outboard's nvidia-smi    Driver Version: {driver}    CUDA Version: {cuda}\n"))?;
    let row = |&gpu: &Gpu| {
        let show = |name| fields::show(nvml, gpu, name);
        let power = format!("{} / {}", show("power.draw"), show("power.limit"));
        let memory = format!("{} / {}", show("memory.used"), show("memory.total"));
        [show("index"), show("name"), show("bus_id"), show("temperature.gpu"), power, memory, show("utilization.gpu")]
    };
    output::table(["GPU", "Name", "Bus-Id", "Temp", "Power", "Memory-Usage", "GPU-Util"], gpus.iter().map(row))?;
    let mut rows = Vec::new();
    for &gpu in gpus {
        for program in nvml.programs(gpu)? {
            let show = |name| -> Result<String> {
                let Field { value, unit } = fields::of_program(nvml, gpu, &program, name)?;
                Ok(value.unwrap_or_default() + unit)
            };
            rows.push([show("index")?, show("pid")?, show("name")?, show("used_memory")?]);
        }
    }
    output::line("")?;
    if rows.is_empty() {
        return output::line("No running processes found");
    }
    output::table(["GPU", "PID", "Process name", "GPU Memory"], rows)
}
