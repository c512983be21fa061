//! `outboard build`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use outboard_jobs::arch::{self, Arch};
use outboard_jobs::compile::{Build, find_nvcc};

use crate::output;
use crate::target::Target;

#[derive(clap::Args)]
pub struct Args {
    /// The sources, and any object files
    #[arg(required = true, value_name = "FILE")]
    sources: Vec<PathBuf>,
    /// Where the result goes [default: NAME or libNAME.so, beside the first source]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Make a shared library; an output that ends in .so implies it
    #[arg(long)]
    shared: bool,
    /// Build for these architectures, such as 8.6,9.0, and do not ask the pool
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    arch: Vec<Arch>,
    /// The compiler [default: found in CUDA_HOME, on PATH or in /usr/local/cuda]
    #[arg(long, value_name = "PATH", env = "OUTBOARD_NVCC")]
    nvcc: Option<PathBuf>,
    /// Compile even if nothing has changed
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: Target,
    /// Passed on to nvcc
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let nvcc = find_nvcc(args.nvcc.as_deref())?;
    let archs =
        if args.arch.is_empty() { super::arch::of_pool(&args.target)? } else { args.arch.into_iter().collect() };
    let shared = args.shared || args.output.as_ref().is_some_and(|path| path.extension() == Some("so".as_ref()));
    let output = args.output.unwrap_or_else(|| {
        let (first, mut name) = (&args.sources[0], OsString::from(if shared { "lib" } else { "" }));
        name.extend([first.file_stem().unwrap_or_default(), if shared { ".so" } else { "" }.as_ref()]);
        first.with_file_name(name)
    });
    let build = Build { nvcc, sources: args.sources, output, shared, archs, flags: args.flags };
    let (name, archs) = (build.output.display(), arch::join(&build.archs, ", ", |arch| format!("sm_{arch}")));
    match build.run(args.force)? {
        true => output::line(format!("Built {name} for {archs}")),
        false => output::line(format!("{name} is up to date for {archs}")),
    }?;
    Ok(ExitCode::SUCCESS)
}
