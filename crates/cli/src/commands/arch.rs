//! `outboard arch`: the pool's GPU architectures, as each build system takes them.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use outboard_compile::arch::{self, Arch, Archs};
use outboard_protocol::control::ListGpus;

use crate::output;
use crate::target::{Target, ask_all};

#[derive(clap::Args)]
pub struct Args {
    /// Print only what this tool takes
    tool: Option<Tool>,
    /// Print JSON
    #[arg(long, conflicts_with = "tool")]
    json: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Tool {
    /// Flags for nvcc
    Nvcc,
    /// A value for CMAKE_CUDA_ARCHITECTURES
    Cmake,
    /// A value for TORCH_CUDA_ARCH_LIST
    #[value(alias = "torch")]
    Pytorch,
    /// A CMake flag for Kokkos
    Kokkos,
}

/// Returns the architectures of all servers that answer. A draining server counts too, as it may come back.
pub fn of_pool(target: &Target) -> Result<Archs> {
    let answers = ask_all(target.servers()?, |server| server.ask(&ListGpus {}));
    let gpus = answers.answered.iter().flat_map(|(_, list)| &list.gpus);
    let archs: Archs = gpus.map(|gpu| Arch::new(gpu.card.compute_capability())).collect();
    let errors: Vec<_> = answers.unreachable.into_iter().map(|server| server.error).collect();
    if archs.is_empty() {
        bail!("no server told of a GPU: {}", errors.join("; and "));
    }
    for error in errors {
        log::warn!("leaving out a server's architectures: {error}");
    }
    Ok(archs)
}

/// Prints the pool's architectures.
pub fn run(args: Args) -> Result<ExitCode> {
    let archs = of_pool(&args.target)?;
    let nvcc = arch::for_nvcc(&archs);
    let cmake = arch::for_cmake(&archs);
    let pytorch = arch::for_pytorch(&archs);
    let kokkos = arch::for_kokkos(&archs).context("Kokkos has no name for the pool's oldest architecture")?;
    match args.tool {
        Some(Tool::Nvcc) => output::line(nvcc),
        Some(Tool::Cmake) => output::line(cmake),
        Some(Tool::Pytorch) => output::line(pytorch),
        Some(Tool::Kokkos) => output::line(kokkos),
        None if args.json => output::json(&serde_json::json!({
            "architectures": archs.iter().map(|arch| arch.dotted()).collect::<Vec<_>>(),
            "nvcc": nvcc, "cmake": cmake, "pytorch": pytorch, "kokkos": kokkos,
        })),
        None => output::line(format!(
            "nvcc     {nvcc}\ncmake    -DCMAKE_CUDA_ARCHITECTURES='{cmake}'\n\
             pytorch  TORCH_CUDA_ARCH_LIST='{pytorch}'\nkokkos   {kokkos}"
        )),
    }?;
    Ok(ExitCode::SUCCESS)
}
