//! Finding NVIDIA's compiler, and asking it about itself.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use outboard_programs::find_program;

use crate::arch::Archs;

/// An nvcc on this machine.
pub struct Nvcc {
    path: PathBuf,
}

impl Nvcc {
    /// Finds the compiler that is `named` by its path or its toolkit's folder, or else one in the usual places.
    pub fn find(named: Option<&Path>) -> Result<Nvcc> {
        let path = match named {
            Some(name) => find_program(name)
                .or_else(|| find_program(&name.join("bin/nvcc")))
                .with_context(|| format!("{} is not a program; give the path of nvcc", name.display()))?,
            None => find_in_usual_places().context(
                "cannot find nvcc on PATH, in CUDA_HOME or in /usr/local/cuda; \
                 install the CUDA toolkit (it needs no GPU or driver), or give --nvcc PATH",
            )?,
        };
        Ok(Nvcc { path })
    }

    /// Returns a command that runs the compiler, with no arguments yet.
    pub(crate) fn command(&self) -> Command {
        Command::new(&self.path)
    }

    /// Returns the message for a failure to start the compiler.
    pub(crate) fn cannot_run(&self) -> String {
        format!("cannot run {}", self.path.display())
    }

    /// Returns what `--version` prints.
    pub(crate) fn version(&self) -> Result<String> {
        self.output_of("--version")?.with_context(|| format!("`{} --version` failed; is it nvcc?", self.path.display()))
    }

    /// Refuses an architecture that this compiler does not know.
    pub(crate) fn check_knows(&self, archs: &Archs) -> Result<()> {
        let listed = self.output_of("--list-gpu-code")?.unwrap_or_default();
        let known: Archs = listed.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        // A compiler that is too old to list its architectures reports a missing one itself.
        let (Some(oldest), Some(newest)) = (known.first(), known.last()) else { return Ok(()) };
        for arch in archs {
            if known.iter().all(|known| known.number() != arch.number()) {
                let age = if arch < oldest { "an older" } else { "a newer" };
                bail!(
                    "{} cannot build for sm_{arch}: it knows sm_{oldest} to sm_{newest}; give {age} toolkit's \
                     compiler with --nvcc, or leave those GPUs out with --server or --arch",
                    self.path.display()
                );
            }
        }
        Ok(())
    }

    /// Returns the flags that the compiler needs to find its own runtime.
    ///
    /// NVIDIA's Python wheels keep the runtime in `lib`, where their nvcc does not look.
    pub(crate) fn runtime_flags(&self) -> Vec<OsString> {
        let Ok(path) = self.path.canonicalize() else { return Vec::new() };
        let Some(toolkit) = path.parent().and_then(Path::parent) else { return Vec::new() };
        let is_wheel = toolkit.join("lib/libcudadevrt.a").exists() && !toolkit.join("lib64").exists();
        if is_wheel { vec!["-L".into(), toolkit.join("lib").into()] } else { Vec::new() }
    }

    /// Returns what the compiler prints for `flag`, or `None` if it fails.
    fn output_of(&self, flag: &str) -> Result<Option<String>> {
        let output = self.command().arg(flag).output().with_context(|| self.cannot_run())?;
        Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
    }
}

fn find_in_usual_places() -> Option<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os);
    let in_toolkits = toolkits.map(|toolkit| Path::new(&toolkit).join("bin/nvcc"));
    let defaults = ["nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"].map(PathBuf::from);
    in_toolkits.chain(defaults).find_map(|name| find_program(&name))
}
