//! Running nvcc, unless its last result still stands.
//!
//! A stamp in the cache holds a hash of the command, of every file that went into the result, and of the result.
//! Contents decide, not times: a checkout that restores an old header rebuilds, and `touch` does not.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use outboard_base::files::Durability;
use outboard_base::{files, folders};
use serde::{Deserialize, Serialize};

use crate::arch::{self, Archs};

/// The variables that change what nvcc or its host compiler makes.
const VARIABLES: [&str; 7] = [
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
];

pub struct Build {
    pub nvcc: PathBuf,
    pub sources: Vec<PathBuf>,
    pub output: PathBuf,
    pub shared: bool,
    pub archs: Archs,
    pub flags: Vec<OsString>,
}

/// One that cannot be read is as good as none, so it needs no version.
#[derive(PartialEq, Serialize, Deserialize)]
struct Stamp {
    command: String,
    files: BTreeMap<PathBuf, String>,
}

/// The program that `name` means to a shell.
pub fn find_program(name: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if name.as_os_str().as_bytes().contains(&b'/') {
        return Some(name.to_owned()).filter(runs);
    }
    let search = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    env::split_paths(&search).map(|folder| folder.join(name)).find(runs)
}

pub fn find_nvcc(named: Option<&Path>) -> Result<PathBuf> {
    if let Some(name) = named {
        let found = find_program(name).or_else(|| find_program(&name.join("bin/nvcc")));
        return found.with_context(|| format!("{} is not a program; give the path of nvcc", name.display()));
    }
    let homes =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(|it| Path::new(&it).join("bin/nvcc"));
    let usual = ["nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"].map(PathBuf::from);
    homes.chain(usual).find_map(|name| find_program(&name)).context(
        "cannot find nvcc on PATH, in CUDA_HOME or in /usr/local/cuda; \
         install the CUDA toolkit (it needs no GPU or driver), or give --nvcc PATH",
    )
}

impl Build {
    /// Whether it compiled. The compiler's messages go to standard error.
    pub fn run(&self, force: bool) -> Result<bool> {
        self.check_arguments()?;
        let command = self.describe()?;
        let stamp_path = self.stamp_path();
        // Tasks of one job may all ask for the same build.
        let _lock = stamp_path.as_ref().and_then(|path| files::lock(&path.with_extension("lock")).ok());
        let stamp = stamp_path.as_ref().and_then(|path| serde_json::from_slice::<Stamp>(&fs::read(path).ok()?).ok());
        self.check_architectures()?;
        // Listed anew each time, since a new header may hide another. Hashed before compiling, so that an edit made
        // meanwhile is seen next time.
        let inputs = self.inputs().map(|paths| paths.into_iter().map(|path| (path.clone(), hash(&path))).collect());
        if !force && inputs.clone().is_some_and(|files| stamp == Some(self.stamp(&command, files))) {
            return Ok(false);
        }
        let mut nvcc = self.command(&self.archs);
        let status =
            nvcc.arg("-o").arg(&self.output).stdout(std::io::stderr()).status().with_context(|| self.unrunnable())?;
        ensure!(status.success(), "nvcc could not build {} ({status}); its messages are above", self.output.display());
        if let (Some(files), Some(path)) = (inputs, stamp_path) {
            let saved = serde_json::to_vec(&self.stamp(&command, files)).map_err(Into::into);
            if let Err(error) = saved.and_then(|bytes| files::replace(&path, &bytes, 0o600, Durability::Unsynced)) {
                log::warn!("cannot write {}, so the next build will not be skipped: {error}", path.display());
            }
        }
        Ok(true)
    }

    /// The stamp of the result as it is now, if `files` went into it.
    fn stamp(&self, command: &str, mut files: BTreeMap<PathBuf, String>) -> Stamp {
        files.insert(self.output.clone(), hash(&self.output));
        Stamp { command: command.into(), files }
    }

    fn check_arguments(&self) -> Result<()> {
        for source in &self.sources {
            let found = source.canonicalize().with_context(|| format!("cannot read {}", source.display()))?;
            ensure!(found.is_file(), "{} is not a file; name the sources themselves", source.display());
            let is_output = self.output.canonicalize().is_ok_and(|output| output == found);
            ensure!(!is_output, "the result would overwrite {}; give another name with -o", source.display());
        }
        for flag in self.flags.iter().map(|flag| flag.to_string_lossy()) {
            match flag.split('=').next().unwrap_or_default() {
                "-arch" | "--gpu-architecture" | "-code" | "--gpu-code" | "-gencode" | "--generate-code" => {
                    bail!(
                        "{flag} would clash with the pool's architectures; to choose others, give --arch before the --"
                    )
                }
                "-o" | "--output-file" => bail!("give -o before the --"),
                _ => {}
            }
        }
        let folder = self.output.parent().filter(|folder| !folder.as_os_str().is_empty());
        folder.map_or(Ok(()), |it| fs::create_dir_all(it).with_context(|| format!("cannot make {}", it.display())))
    }

    fn unrunnable(&self) -> String {
        format!("cannot run {}", self.nvcc.display())
    }

    fn ask(&self, flag: &str) -> Result<Option<String>> {
        let output = Command::new(&self.nvcc).arg(flag).output().with_context(|| self.unrunnable())?;
        Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    fn check_architectures(&self) -> Result<()> {
        // A compiler too old to list them reports the lack itself.
        let listed = self.ask("--list-gpu-code")?.unwrap_or_default();
        let known: Archs = listed.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let (Some(oldest), Some(newest)) = (known.first(), known.last()) else { return Ok(()) };
        match self.archs.iter().find(|arch| known.iter().all(|it| it.number() != arch.number())) {
            None => Ok(()),
            Some(lacking) => bail!(
                "{} cannot build for sm_{lacking}: it knows sm_{oldest} to sm_{newest}; give {} toolkit's compiler \
                 with --nvcc, or leave those GPUs out with --server or --arch",
                self.nvcc.display(),
                if lacking < oldest { "an older" } else { "a newer" }
            ),
        }
    }

    fn command(&self, archs: &Archs) -> Command {
        let mut command = Command::new(&self.nvcc);
        command.stdin(Stdio::null()).args(arch::for_nvcc(archs).split(' '));
        if self.shared {
            command.args(["-shared", "-Xcompiler=-fPIC"]);
        }
        // Libraries must follow the sources that use them.
        command.args(self.sources.iter().map(|path| Path::new(".").join(path))).args(&self.flags);
        // NVIDIA's Python wheels keep the runtime in `lib`, where their nvcc does not look.
        let root = self.nvcc.canonicalize().ok().and_then(|path| Some(path.parent()?.parent()?.to_owned()));
        if let Some(root) = root.filter(|it| it.join("lib/libcudadevrt.a").exists() && !it.join("lib64").exists()) {
            command.arg("-L").arg(root.join("lib"));
        }
        command
    }

    /// A hash of all that decides the result, other than files.
    fn describe(&self) -> Result<String> {
        let version = self.ask("--version")?;
        let version = version.with_context(|| format!("`{} --version` failed; is it nvcc?", self.nvcc.display()))?;
        let all = (self.command(&self.archs), version, env::current_dir().ok(), VARIABLES.map(env::var_os));
        Ok(blake3::hash(format!("{all:?}").as_bytes()).to_string())
    }

    fn stamp_path(&self) -> Option<PathBuf> {
        let folder = folders::cache().ok()?.join("builds");
        files::create_private_dir(&folder).ok()?;
        let output = std::path::absolute(&self.output).ok()?;
        Some(folder.join(&blake3::hash(output.as_os_str().as_bytes()).to_string()[..32]))
    }

    /// Sources, headers, host compilers, and the files and libraries that flags name. `None` if nvcc cannot list them.
    fn inputs(&self) -> Option<BTreeSet<PathBuf>> {
        let mut paths: BTreeSet<PathBuf> = self.sources.iter().cloned().collect();
        // A header may be included for one architecture only.
        for arch in &self.archs {
            let listed = self.command(&[*arch].into()).arg("-M").output().ok().filter(|it| it.status.success())?;
            paths.extend(prerequisites(&listed.stdout));
        }
        if !paths.iter().all(|path| path.is_file()) {
            return None;
        }
        let named = self.flags.iter().flat_map(|flag| flag.as_bytes().split(|byte| b"=,".contains(byte)));
        paths.extend(named.map(|name| PathBuf::from(OsStr::from_bytes(name))).filter(|path| path.is_file()));
        let mut folders: Vec<PathBuf> = self.values_of("-L", "--library-path").into_iter().map(Into::into).collect();
        folders.extend(env::var_os("LIBRARY_PATH").iter().flat_map(env::split_paths));
        for name in self.values_of("-l", "--library") {
            paths.extend(folders.iter().map(|folder| folder.join(format!("lib{name}.a"))));
        }
        paths.extend(self.host_compilers());
        Some(paths)
    }

    /// The programs among which nvcc finds its host compiler: the one that is named, or else GCC.
    fn host_compilers(&self) -> Vec<PathBuf> {
        let named = self.values_of("-ccbin", "--compiler-bindir").pop().map(OsString::from);
        let named = PathBuf::from(named.or(env::var_os("NVCC_CCBIN")).unwrap_or_default());
        [named.join("gcc"), named.join("g++"), named].iter().filter_map(|name| find_program(name)).collect()
    }

    /// The values of a flag, as in `-la`, `-l a,b` and `--library=a`.
    fn values_of(&self, short: &str, long: &str) -> Vec<String> {
        let mut words = self.flags.iter().map(|flag| flag.to_string_lossy().into_owned());
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            let joined = word.strip_prefix(&format!("{long}=")).or(word.strip_prefix(short));
            let value = if word == short || word == long { words.next() } else { joined.map(Into::into) };
            values.extend(value.iter().flat_map(|it| it.trim_start_matches('=').split(',')).map(String::from));
        }
        values
    }
}

/// The hash of a file's content. It is empty for a file that is missing, so that its arrival is a change too.
pub(crate) fn hash(path: &Path) -> String {
    let mut hasher = blake3::Hasher::new();
    let hashed = fs::File::open(path).and_then(|file| hasher.update_reader(file).map(|it| it.finalize()));
    hashed.map_or(String::new(), |hash| hash.to_string())
}

/// The files in nvcc's Makefile rules, which have one to a line and escape only spaces.
fn prerequisites(rules: &[u8]) -> Vec<PathBuf> {
    let path = |line: &str| {
        let line = if line.starts_with(' ') { line } else { line.split_once(" : ")?.1 };
        Some(PathBuf::from(line.trim_end_matches(" \\").trim_start().replace("\\ ", " ")))
    };
    String::from_utf8_lossy(rules).lines().filter_map(path).filter(|path| !path.as_os_str().is_empty()).collect()
}
