//! Running nvcc, unless its last result is still up to date.
//!
//! A stamp in the cache holds hashes of the command, of every file that went into the result, and of the result.
//! Contents decide, not times: a checkout that restores an old header causes a rebuild, and `touch` does not.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use outboard_base::files::Durability;
use outboard_base::{files, folders};
use outboard_programs::content_hash;
use serde::{Deserialize, Serialize};

use crate::arch::Archs;
use crate::flags;
use crate::nvcc::Nvcc;

/// The environment variables that change what nvcc or its host compiler makes.
const COMPILER_VARIABLES: [&str; 7] = [
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
];

/// One program or library to build.
pub struct Build {
    /// The compiler.
    pub nvcc: Nvcc,
    /// The sources, and any object files.
    pub sources: Vec<PathBuf>,
    /// Where the result goes.
    pub output: PathBuf,
    /// Whether the result is a shared library.
    pub shared: bool,
    /// The architectures to build for.
    pub archs: Archs,
    /// The user's further flags for nvcc.
    pub flags: Vec<OsString>,
}

/// When to run the compiler.
#[derive(Clone, Copy, PartialEq)]
pub enum Rebuild {
    /// Only if the result is out of date.
    IfChanged,
    /// In any case.
    Always,
}

/// What a build that succeeded has done.
#[derive(Clone, Copy, PartialEq)]
pub enum BuildOutcome {
    /// It ran the compiler.
    Compiled,
    /// It left the last result as it was.
    UpToDate,
}

/// What a result was built from. A stamp that cannot be read only causes a rebuild, so its format has no version.
#[derive(PartialEq, Serialize, Deserialize)]
struct Stamp {
    /// The hash of everything but files that decides the result.
    command: String,
    /// The hashes of the inputs and of the result.
    files: BTreeMap<PathBuf, String>,
}

impl Stamp {
    fn load(path: &Path) -> Option<Stamp> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    fn save(&self, path: &Path) -> io::Result<()> {
        files::replace(path, &serde_json::to_vec(self)?, 0o600, Durability::Unsynced)
    }

    fn hash_file(&mut self, path: &Path) {
        self.files.insert(path.into(), content_hash(path));
    }
}

impl Build {
    /// Brings the result up to date. The compiler's messages go to standard error.
    pub fn run(&self, rebuild: Rebuild) -> Result<BuildOutcome> {
        self.check_sources()?;
        flags::check(&self.flags)?;
        self.create_output_folder()?;
        let command_hash = self.command_hash()?;
        let stamp_path = self.stamp_path();
        // The tasks of one job may all ask for the same build.
        let _lock = stamp_path.as_ref().and_then(|path| files::lock(&path.with_extension("lock")).ok());
        let last_stamp = stamp_path.as_deref().and_then(Stamp::load);
        self.nvcc.check_knows(&self.archs)?;

        // The inputs are hashed before compiling, so that the next build sees an edit that is made meanwhile.
        let stamp = self.take_stamp(command_hash);
        if rebuild == Rebuild::IfChanged && stamp.is_some() && stamp == last_stamp {
            return Ok(BuildOutcome::UpToDate);
        }
        self.compile()?;
        if let (Some(mut stamp), Some(path)) = (stamp, stamp_path) {
            stamp.hash_file(&self.output);
            if let Err(error) = stamp.save(&path) {
                log::warn!("cannot write {}, so the next build will not be skipped: {error}", path.display());
            }
        }
        Ok(BuildOutcome::Compiled)
    }

    fn check_sources(&self) -> Result<()> {
        for source in &self.sources {
            let found = source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
            ensure!(found.is_file(), "{} is not a file; name the sources themselves", source.display());
            let is_output = self.output.canonicalize().is_ok_and(|output| output == found);
            ensure!(!is_output, "the result would overwrite {}; give another name with -o", source.display());
        }
        Ok(())
    }

    fn create_output_folder(&self) -> Result<()> {
        let Some(folder) = self.output.parent() else { return Ok(()) };
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))
    }

    fn compile(&self) -> Result<()> {
        let mut command = self.command(&self.archs);
        command.arg("-o").arg(&self.output).stdout(io::stderr());
        let status = command.status().with_context(|| self.nvcc.cannot_run())?;
        ensure!(status.success(), "nvcc could not build {} ({status}); its messages are above", self.output.display());
        Ok(())
    }

    /// Returns the command that builds for `archs`, without its output.
    fn command(&self, archs: &Archs) -> Command {
        let mut command = self.nvcc.command();
        command.stdin(Stdio::null());
        command.args(archs.iter().flat_map(|arch| arch.gencode_flags()));
        if self.shared {
            command.args(["-shared", "-Xcompiler=-fPIC"]);
        }
        // With `./` in front, no source is taken for a flag.
        command.args(self.sources.iter().map(|path| Path::new(".").join(path)));
        // Libraries must follow the sources that use them.
        command.args(&self.flags);
        command.args(self.nvcc.runtime_flags());
        command
    }

    fn command_hash(&self) -> Result<String> {
        let variables = COMPILER_VARIABLES.map(env::var_os);
        let description = (self.command(&self.archs), self.nvcc.version()?, env::current_dir().ok(), variables);
        Ok(blake3::hash(format!("{description:?}").as_bytes()).to_string())
    }

    /// Returns where the result's stamp is kept, or `None` if there is no cache.
    fn stamp_path(&self) -> Option<PathBuf> {
        let folder = folders::cache().ok()?.join("builds");
        files::create_private_dir(&folder).ok()?;
        let output = std::path::absolute(&self.output).ok()?;
        let hash = blake3::hash(output.as_os_str().as_bytes()).to_string();
        Some(folder.join(&hash[..32]))
    }

    /// Hashes the inputs and the result as they are now. Returns `None` if nvcc cannot list the inputs.
    fn take_stamp(&self, command_hash: String) -> Option<Stamp> {
        let mut stamp = Stamp { command: command_hash, files: BTreeMap::new() };
        // The inputs are listed anew each time, since a new header may hide another.
        for path in self.inputs()? {
            stamp.hash_file(&path);
        }
        stamp.hash_file(&self.output);
        Some(stamp)
    }

    /// Lists the sources, their headers, the files and libraries that flags name, and the host compilers.
    fn inputs(&self) -> Option<BTreeSet<PathBuf>> {
        let mut paths: BTreeSet<PathBuf> = self.sources.iter().cloned().collect();
        // A header may be included for one architecture only.
        for arch in &self.archs {
            let rules = self.command(&[*arch].into()).arg("-M").output().ok()?;
            if !rules.status.success() {
                return None;
            }
            paths.extend(String::from_utf8_lossy(&rules.stdout).lines().filter_map(prerequisite));
        }
        if !paths.iter().all(|path| path.is_file()) {
            return None;
        }
        paths.extend(flags::named_files(&self.flags));
        paths.extend(flags::static_libraries(&self.flags));
        paths.extend(flags::host_compilers(&self.flags));
        Some(paths)
    }
}

/// Returns the file on one line of nvcc's Makefile rules, which have one file to a line and escape only spaces.
fn prerequisite(line: &str) -> Option<PathBuf> {
    let after_target = if line.starts_with(' ') { line } else { line.split_once(" : ")?.1 };
    let path = after_target.trim_end_matches(" \\").trim_start().replace("\\ ", " ");
    if path.is_empty() { None } else { Some(path.into()) }
}
