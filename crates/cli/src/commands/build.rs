//! `outboard build`: compiling CUDA sources for the pool's architectures.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use outboard_compile::arch::{self, Arch};
use outboard_compile::{Build, BuildOutcome, Nvcc, Rebuild};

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

impl Args {
    fn makes_library(&self) -> bool {
        self.shared || self.output.as_ref().is_some_and(|path| path.extension() == Some("so".as_ref()))
    }

    /// Returns the path that `--output` gives, or else `NAME` or `libNAME.so` beside the first source.
    fn output_path(&self) -> PathBuf {
        if let Some(path) = &self.output {
            return path.clone();
        }
        let first_source = &self.sources[0];
        let stem = first_source.file_stem().unwrap_or_default();
        if !self.makes_library() {
            return first_source.with_file_name(stem);
        }
        first_source.with_file_name(OsString::from_iter(["lib".as_ref(), stem, ".so".as_ref()]))
    }
}

/// Builds the sources, unless the result is up to date.
pub fn run(args: Args) -> Result<ExitCode> {
    let nvcc = Nvcc::find(args.nvcc.as_deref())?;
    let archs =
        if args.arch.is_empty() { super::arch::of_pool(&args.target)? } else { args.arch.iter().copied().collect() };
    let build = Build {
        nvcc,
        output: args.output_path(),
        shared: args.makes_library(),
        sources: args.sources,
        archs,
        flags: args.flags,
    };
    let outcome = build.run(if args.force { Rebuild::Always } else { Rebuild::IfChanged })?;

    let name = build.output.display();
    let archs = arch::join(&build.archs, ", ", |arch| format!("sm_{arch}"));
    match outcome {
        BuildOutcome::Compiled => output::line(format!("Built {name} for {archs}"))?,
        BuildOutcome::UpToDate => output::line(format!("{name} is up to date for {archs}"))?,
    }
    Ok(ExitCode::SUCCESS)
}
