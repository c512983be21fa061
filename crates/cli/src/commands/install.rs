//! `outboard install`. It adds files and changes none, and records each before it writes it, so `--undo` can take
//! back even an installation that was cut short.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use outboard_base::text::shell_quoted;
use serde::{Deserialize, Serialize};

use crate::libraries::{self, JAX_PLUGIN, JAX_PLUGIN_PATH, PYTHON_STARTUP, alias};
use crate::output;

const RECORD: &str = "installed.json";
const RECORD_FORMAT: u32 = 1;
const MACHINE_HOME: &str = "opt/outboard";
const PYTHON_PACKAGE: &str = "outboard_libraries";
/// Where a driver may lie that the loader's cache does not list.
const SYSTEM_FOLDERS: [&str; 5] =
    ["usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib/wsl/lib", "usr/lib64", "usr/lib"];

/// The arguments of `outboard install`.
#[derive(clap::Args)]
pub struct Args {
    /// Set up the image whose root folder this is, and not this machine
    #[arg(long, value_name = "DIR", conflicts_with = "python")]
    root: Option<PathBuf>,
    /// Set up only this Python environment: its folder, or its interpreter
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Go ahead where NVIDIA's driver is installed, and make programs use the pool in its place
    #[arg(long)]
    hide_driver: bool,
    /// Remove what was installed
    #[arg(long, conflicts_with = "hide_driver")]
    undo: bool,
}

/// What an installation has made, relative to its base.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    format: u32,
    files: Vec<PathBuf>,
    /// The folders, with parents before children.
    folders: Vec<PathBuf>,
}

/// Where to install. All paths but `base` are relative to `base`.
struct Destination {
    base: PathBuf,
    /// The folder of the record, the libraries and a copy of this program.
    home: PathBuf,
    /// The folder for the stand-in for nvidia-smi.
    programs: PathBuf,
    kind: Kind,
}

/// What is being set up.
enum Kind {
    /// A machine or an image, whose root folder is the base.
    Machine,
    /// A Python environment of this machine, with its folder of packages.
    Python { packages: PathBuf },
}

/// What becomes of NVIDIA's driver, if it is installed now or later.
#[derive(Clone, Copy, PartialEq)]
enum RealDriver {
    /// Programs load NVIDIA's driver.
    Wins,
    /// Programs load Outboard's libraries all the same.
    Hidden,
}

/// A file to write.
struct NewFile {
    /// The path, relative to the base.
    path: PathBuf,
    bytes: Vec<u8>,
    mode: u32,
}

impl NewFile {
    fn text(path: PathBuf, text: &str) -> NewFile {
        NewFile { path, bytes: text.into(), mode: 0o644 }
    }

    fn executable(path: PathBuf, bytes: Vec<u8>) -> NewFile {
        NewFile { path, bytes, mode: 0o755 }
    }
}

/// Installs Outboard in place of any earlier installation, or removes it.
pub fn run(args: Args) -> Result<ExitCode> {
    let destination = match &args.python {
        Some(python) => Destination::of_python(python)?,
        None => Destination::of_machine(args.root.as_deref().unwrap_or(Path::new("/")))?,
    };
    let earlier = destination.record()?;
    let base = destination.base.display();
    if args.undo {
        destination.remove(&earlier.with_context(|| format!("Outboard is not installed in {base}"))?)?;
        destination.refresh_loader()?;
        output::line(format!("Removed Outboard from {base}."))?;
        return Ok(ExitCode::SUCCESS);
    }
    let real_driver = if args.hide_driver { RealDriver::Hidden } else { RealDriver::Wins };
    check_system(destination.system_root(), real_driver)?;
    let files = destination.files(real_driver, earlier.as_ref())?;
    for NewFile { path, .. } in &files {
        let is_ours = earlier.as_ref().is_some_and(|record| record.files.contains(path));
        let path = destination.base.join(path);
        ensure!(is_ours || path.symlink_metadata().is_err(), "{} is not Outboard's; move it away", path.display());
    }
    let failed = || format!("cannot install in {base}; that may need root, which --python does not");
    if let Some(record) = &earlier {
        destination.remove(record).with_context(failed)?;
    }
    destination.write(&files).with_context(failed)?;
    destination.refresh_loader()?;
    output::line(format!("Installed Outboard in {base}. Programs there use the saved pool, or OUTBOARD_SERVER."))?;
    Ok(ExitCode::SUCCESS)
}

/// Refuses a system on which programs would not load Outboard's libraries.
fn check_system(root: &Path, real_driver: RealDriver) -> Result<()> {
    if real_driver == RealDriver::Wins
        && let Some(driver) = find_real_driver(root)
    {
        bail!("{} is NVIDIA's driver; use `outboard run`, or give --hide-driver to hide it", driver.display());
    }
    ensure!(
        !has_only_musl(root),
        "{} has musl, as Alpine does. Outboard and CUDA programs need glibc; use an image such as Debian or Ubuntu",
        root.display()
    );
    Ok(())
}

impl Destination {
    fn of_machine(root: &Path) -> Result<Destination> {
        let base = root.canonicalize().with_context(|| format!("cannot open {}", root.display()))?;
        ensure!(base.join("etc").is_dir(), "{} has no etc, so it is not a root folder", base.display());
        Ok(Destination { base, home: MACHINE_HOME.into(), programs: "usr/local/bin".into(), kind: Kind::Machine })
    }

    fn of_python(path: &Path) -> Result<Destination> {
        const QUESTION: &str =
            "import sysconfig\nfor name in 'data', 'purelib', 'scripts': print(sysconfig.get_path(name))";
        let python = if path.is_dir() { path.join("bin/python") } else { path.into() };
        let wrong = || format!("{} is not a Python interpreter; give one, or its environment", python.display());
        let answer = Command::new(&python).args(["-I", "-c", QUESTION]).output().with_context(wrong)?;
        let answer = String::from_utf8_lossy(&answer.stdout);
        let [base, packages, programs] = answer.lines().map(Path::new).collect::<Vec<_>>()[..] else { bail!(wrong()) };
        let within = |path: &Path| path.strip_prefix(base).map(PathBuf::from).with_context(wrong);
        let packages = within(packages)?;
        let programs = within(programs)?;
        Ok(Destination {
            base: base.into(),
            home: packages.join(PYTHON_PACKAGE),
            programs,
            kind: Kind::Python { packages },
        })
    }

    /// Returns the root folder of the system whose programs will run.
    fn system_root(&self) -> &Path {
        match self.kind {
            Kind::Machine => &self.base,
            Kind::Python { .. } => Path::new("/"),
        }
    }

    /// Reads the record of an earlier installation, if there is one.
    fn record(&self) -> Result<Option<Record>> {
        let path = self.base.join(&self.home).join(RECORD);
        let Ok(bytes) = fs::read(&path) else { return Ok(None) };
        let record: Record =
            serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))?;
        ensure!(record.format <= RECORD_FORMAT, "{} is from a newer Outboard; use that one", path.display());
        record.files.iter().chain(&record.folders).try_for_each(|path| self.check_inside(path))?;
        Ok(Some(record))
    }

    /// Refuses a path that leads out of the base. In an image, a link such as `/opt -> /var/opt` leads to this
    /// machine's own folders.
    fn check_inside(&self, path: &Path) -> Result<()> {
        let full = self.base.join(path);
        let base = self.base.canonicalize()?;
        let real = full.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok()).unwrap_or_default();
        let is_plain = path.components().all(|part| matches!(part, std::path::Component::Normal(_)));
        ensure!(is_plain && real.starts_with(&base), "{} leads out of {}", full.display(), base.display());
        Ok(())
    }

    /// Returns all files to write, but for the folder of the libraries.
    fn files(&self, real_driver: RealDriver, earlier: Option<&Record>) -> Result<Vec<NewFile>> {
        // This is the home folder as the installation's own programs see it.
        let home = match self.kind {
            Kind::Machine => Path::new("/").join(&self.home),
            Kind::Python { .. } => self.base.join(&self.home),
        };
        let home = home.to_str().context("the path of the environment is not UTF-8")?;
        let mut files = match &self.kind {
            Kind::Machine => self.machine_files(home, real_driver),
            Kind::Python { packages } => self.python_files(packages, real_driver),
        };
        let smi = self.programs.join("nvidia-smi");
        let is_smi_taken = self.base.join(&smi).exists() && earlier.is_none_or(|record| !record.files.contains(&smi));
        if !is_smi_taken && !self.system_root().join("usr/bin/nvidia-smi").exists() {
            let [libraries, program] = ["lib", "outboard"].map(|name| shell_quoted(&format!("{home}/{name}")));
            let script = format!("#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {program} smi \"$@\"\n");
            files.push(NewFile::executable(smi, script.into()));
            files.push(NewFile::executable(self.home.join("outboard"), fs::read("/proc/self/exe")?));
        }
        Ok(files)
    }

    fn python_files(&self, packages: &Path, real_driver: RealDriver) -> Vec<NewFile> {
        let mut files = vec![
            NewFile::text(self.home.join("__init__.py"), PYTHON_STARTUP),
            NewFile::text(packages.join("outboard.pth"), &format!("import {PYTHON_PACKAGE}\n")),
            NewFile::text(packages.join(JAX_PLUGIN_PATH), JAX_PLUGIN),
        ];
        if real_driver == RealDriver::Hidden {
            files.push(NewFile::text(self.home.join("hide-driver"), ""));
        }
        for name in libraries::names() {
            let alias = alias::shared_object(name, &format!("{name}.1"));
            files.push(NewFile::executable(self.home.join("aliases").join(name), alias));
        }
        files
    }

    fn machine_files(&self, home: &str, real_driver: RealDriver) -> Vec<NewFile> {
        // The loader takes a library from the first folder that is listed.
        let (name, folders_ahead): (_, &[_]) = match real_driver {
            RealDriver::Wins => ("zz-outboard.conf", &SYSTEM_FOLDERS),
            RealDriver::Hidden => ("00-0-outboard.conf", &[]),
        };
        let ahead: String = folders_ahead.iter().map(|folder| format!("/{folder}\n")).collect();
        let mut files = vec![NewFile::text(Path::new("etc/ld.so.conf.d").join(name), &format!("{ahead}{home}/lib\n"))];
        // These scripts make `-lcuda` link. They are named as archives, since the loader would stumble over a script
        // named `libcuda.so`, and would prefer a link of that name to a driver that is installed later.
        for name in libraries::names() {
            let script = format!("/* GNU ld script */\nINPUT({home}/lib/{name}.1)\n");
            files.push(NewFile::text(Path::new("usr/local/lib").join(name).with_extension("a"), &script));
        }
        for folder in self.python_folders() {
            files.push(NewFile::text(folder.join(JAX_PLUGIN_PATH), JAX_PLUGIN));
        }
        files
    }

    /// Returns the folders of packages of a machine's Pythons, where images usually have them.
    fn python_folders(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for lib in ["usr/local/lib", "opt/conda/lib", "opt/venv/lib"].map(Path::new) {
            let names =
                fs::read_dir(self.base.join(lib)).into_iter().flatten().flatten().map(|entry| entry.file_name());
            for name in names.filter(|name| name.to_string_lossy().starts_with("python3")) {
                found.extend(["site-packages", "dist-packages"].map(|last| lib.join(&name).join(last)));
            }
        }
        found.retain(|folder| self.base.join(folder).is_dir() && !self.base.join(folder).join(PYTHON_PACKAGE).exists());
        found
    }

    /// Writes the record, and then the libraries and `files`.
    fn write(&self, files: &[NewFile]) -> Result<()> {
        let record_path = self.home.join(RECORD);
        let paths = files.iter().map(|file| file.path.clone());
        let mut record = Record { format: RECORD_FORMAT, files: paths.collect(), folders: Vec::new() };
        for path in record.files.iter().chain([&record_path]) {
            self.check_inside(path)?;
            let missing_folders = path.ancestors().skip(1).filter(|folder| !self.base.join(folder).exists());
            record.folders.extend(missing_folders.map(PathBuf::from));
        }
        record.folders.sort();
        record.folders.dedup();
        // Every user must be able to read an installation.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        libraries::write_if_changed(&self.base.join(record_path), &serde_json::to_vec_pretty(&record)?, 0o644)?;
        libraries::write(&self.base.join(&self.home).join("lib"))?;
        for NewFile { path, bytes, mode } in files {
            let path = self.base.join(path);
            libraries::write_if_changed(&path, bytes, *mode)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// Removes what `record` lists, with what Python has compiled of it.
    fn remove(&self, record: &Record) -> Result<()> {
        let remove = |path: PathBuf| match fs::remove_file(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        };
        for path in record.files.iter().map(|path| self.base.join(path)) {
            if path.extension().is_some_and(|extension| extension == "py") {
                let cache = path.with_file_name("__pycache__");
                let stem = path.file_stem().unwrap_or_default();
                let compiled = fs::read_dir(&cache).into_iter().flatten().flatten().map(|entry| entry.path());
                compiled.filter(|file| file.file_prefix() == Some(stem)).try_for_each(remove)?;
                let _ = fs::remove_dir(cache);
            }
            remove(path)?;
        }
        let home = self.base.join(&self.home);
        if libraries::is_ours(&home.join("lib")) {
            fs::remove_dir_all(home.join("lib"))?;
        }
        remove(home.join(RECORD))?;
        for folder in record.folders.iter().rev() {
            // A folder that has since been given other files stays.
            let _ = fs::remove_dir(self.base.join(folder));
        }
        Ok(())
    }

    /// Rebuilds the loader's cache of a machine.
    fn refresh_loader(&self) -> Result<()> {
        if let Kind::Machine = self.kind {
            // With -X, ldconfig leaves other libraries' links as they are.
            let done = ldconfig(&self.base, "-X").context("cannot run ldconfig, which glibc provides")?;
            ensure!(done.status.success(), "ldconfig failed: {}", String::from_utf8_lossy(&done.stderr).trim());
        }
        Ok(())
    }
}

fn ldconfig(root: &Path, flag: &str) -> std::io::Result<std::process::Output> {
    let program = ["/sbin/ldconfig", "/usr/sbin/ldconfig"].into_iter().find(|path| Path::new(path).exists());
    Command::new(program.unwrap_or("ldconfig")).arg("-r").arg(root).arg(flag).output()
}

fn has_only_musl(root: &Path) -> bool {
    // In an image these may be links that lead nowhere from here.
    let has = |path: &str| root.join(path).symlink_metadata().is_ok();
    let glibc = ["lib64/ld-linux-x86-64.so.2", "lib/ld-linux-aarch64.so.1"];
    has(&format!("lib/ld-musl-{}.so.1", std::env::consts::ARCH)) && !glibc.into_iter().any(has)
}

/// Returns a `libcuda.so.1` below `root` that programs would load, and that is not Outboard's.
fn find_real_driver(root: &Path) -> Option<PathBuf> {
    let cache = ldconfig(root, "-p").map(|done| done.stdout).unwrap_or_default();
    let cache = String::from_utf8_lossy(&cache);
    let listed = cache.lines().filter_map(|line| line.split_once(" => /")?.1.strip_suffix("/libcuda.so.1"));
    let folders =
        listed.chain(SYSTEM_FOLDERS).map(|folder| root.join(folder)).filter(|folder| !libraries::is_ours(folder));
    folders.map(|folder| folder.join("libcuda.so.1")).find(|path| path.symlink_metadata().is_ok())
}
