//! `outboard install`. It adds files and changes none, and records each before it writes it, so `--undo` can take
//! back even an installation that was cut short.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use outboard_base::text::shell_quoted;
use serde::{Deserialize, Serialize};

use crate::finding::{self, JAX_PLUGIN, JAX_PLUGIN_PATH, alias};
use crate::{libraries, output};

const RECORD: &str = "installed.json";
const RECORD_FORMAT: u32 = 1;
const MACHINE_HOME: &str = "opt/outboard";
const PYTHON_PACKAGE: &str = "outboard_libraries";
/// Where a driver may lie that the loader's cache does not list.
const SYSTEM_FOLDERS: [&str; 5] =
    ["usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib/wsl/lib", "usr/lib64", "usr/lib"];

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

/// What was made, relative to the place's base.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    format: u32,
    files: Vec<PathBuf>,
    /// Parents before children.
    folders: Vec<PathBuf>,
}

/// Where to install. All but `base` are relative to it.
struct Place {
    base: PathBuf,
    /// Holds the record, the libraries and a copy of this program.
    home: PathBuf,
    programs: PathBuf,
    /// For a Python environment, its folder of packages.
    packages: Option<PathBuf>,
}

/// A path relative to the base, its content and its mode.
type File = (PathBuf, Vec<u8>, u32);

pub fn run(args: Args) -> Result<ExitCode> {
    let place = match (&args.python, args.root) {
        (Some(python), _) => Place::of_python(python)?,
        (None, root) => Place::of_machine(&root.unwrap_or("/".into()))?,
    };
    let (before, base) = (place.record()?, place.base.display());
    if args.undo {
        place.remove(&before.with_context(|| format!("Outboard is not installed in {base}"))?)?;
        place.refresh_loader()?;
        return output::line(format!("Removed Outboard from {base}.")).map(|()| ExitCode::SUCCESS);
    }
    let machine = if place.packages.is_some() { Path::new("/") } else { &place.base };
    if let Some(driver) = real_driver(machine).filter(|_| !args.hide_driver) {
        bail!("{} is NVIDIA's driver; use `outboard run`, or give --hide-driver to hide it", driver.display());
    }
    ensure!(
        !has_only_musl(machine),
        "{} has musl, as Alpine does. Outboard and CUDA programs need glibc; use an image such as Debian or Ubuntu",
        machine.display()
    );
    let files = place.files(args.hide_driver, before.as_ref())?;
    for (path, ..) in &files {
        let ours = before.as_ref().is_some_and(|record| record.files.contains(path));
        let path = place.base.join(path);
        ensure!(ours || path.symlink_metadata().is_err(), "{} is not Outboard's; move it away", path.display());
    }
    let written = before.map_or(Ok(()), |record| place.remove(&record)).and_then(|()| place.write(&files));
    written.with_context(|| format!("cannot install in {base}; that may need root, which --python does not"))?;
    place.refresh_loader()?;
    output::line(format!("Installed Outboard in {base}. Programs there use the saved pool, or OUTBOARD_SERVER."))?;
    Ok(ExitCode::SUCCESS)
}

impl Place {
    fn of_machine(root: &Path) -> Result<Place> {
        let base = root.canonicalize().with_context(|| format!("cannot open {}", root.display()))?;
        ensure!(base.join("etc").is_dir(), "{} has no etc, so it is not a root folder", base.display());
        Ok(Place { base, home: MACHINE_HOME.into(), programs: "usr/local/bin".into(), packages: None })
    }

    fn of_python(path: &Path) -> Result<Place> {
        const QUESTION: &str =
            "import sysconfig\nfor name in 'data', 'purelib', 'scripts': print(sysconfig.get_path(name))";
        let python = if path.is_dir() { path.join("bin/python") } else { path.into() };
        let wrong = || format!("{} is not a Python interpreter; give one, or its environment", python.display());
        let answer = Command::new(&python).args(["-I", "-c", QUESTION]).output().with_context(wrong)?;
        let answer = String::from_utf8_lossy(&answer.stdout);
        let [base, packages, programs] = answer.lines().map(Path::new).collect::<Vec<_>>()[..] else { bail!(wrong()) };
        let within = |path: &Path| path.strip_prefix(base).map(PathBuf::from).with_context(wrong);
        let (packages, programs) = (within(packages)?, within(programs)?);
        Ok(Place { base: base.into(), home: packages.join(PYTHON_PACKAGE), programs, packages: Some(packages) })
    }

    fn record(&self) -> Result<Option<Record>> {
        let path = self.base.join(&self.home).join(RECORD);
        let Ok(bytes) = fs::read(&path) else { return Ok(None) };
        let record: Record =
            serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))?;
        ensure!(record.format <= RECORD_FORMAT, "{} is from a newer Outboard; use that one", path.display());
        record.files.iter().chain(&record.folders).try_for_each(|path| self.check_inside(path))?;
        Ok(Some(record))
    }

    /// In an image, a link such as `/opt -> /var/opt` leads out to this machine's own folders.
    fn check_inside(&self, path: &Path) -> Result<()> {
        let (full, base) = (self.base.join(path), self.base.canonicalize()?);
        let real = full.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok()).unwrap_or_default();
        let plain = path.components().all(|part| matches!(part, std::path::Component::Normal(_)));
        ensure!(plain && real.starts_with(&base), "{} leads out of {}", full.display(), base.display());
        Ok(())
    }

    /// Everything but the libraries' folder.
    fn files(&self, hide_driver: bool, before: Option<&Record>) -> Result<Vec<File>> {
        let text = |path: PathBuf, text: &str| (path, text.as_bytes().to_vec(), 0o644);
        // As the place's own programs see it.
        let home = if self.packages.is_some() { self.base.join(&self.home) } else { Path::new("/").join(&self.home) };
        let home = home.to_str().context("the path of the environment is not UTF-8")?;
        let mut files = Vec::new();
        if let Some(packages) = &self.packages {
            files.push(text(self.home.join("__init__.py"), include_str!("../finding/startup.py")));
            files.push(text(packages.join("outboard.pth"), &format!("import {PYTHON_PACKAGE}\n")));
            files.push(text(packages.join(JAX_PLUGIN_PATH), JAX_PLUGIN));
            files.extend(hide_driver.then(|| text(self.home.join("hide-driver"), "")));
            for name in libraries::names() {
                let alias = alias::shared_object(name, &format!("{name}.1"));
                files.push((self.home.join("aliases").join(name), alias, 0o755));
            }
        } else {
            // The loader takes the first that is listed, so a driver that is installed later wins.
            let ahead = SYSTEM_FOLDERS.iter().filter(|_| !hide_driver).map(|folder| format!("/{folder}\n"));
            let name = if hide_driver { "00-0-outboard.conf" } else { "zz-outboard.conf" };
            files.push(text(
                Path::new("etc/ld.so.conf.d").join(name),
                &format!("{}{home}/lib\n", ahead.collect::<String>()),
            ));
            // Scripts by which `-lcuda` links. They are named as archives, since the loader would stumble over a
            // script named `libcuda.so`, and would prefer a link of that name to a driver that is installed later.
            for name in libraries::names() {
                let script = format!("/* GNU ld script */\nINPUT({home}/lib/{name}.1)\n");
                files.push(text(Path::new("usr/local/lib").join(name).with_extension("a"), &script));
            }
            files.extend(self.python_folders().iter().map(|folder| text(folder.join(JAX_PLUGIN_PATH), JAX_PLUGIN)));
        }
        let smi = self.programs.join("nvidia-smi");
        let system = if self.packages.is_some() { Path::new("/") } else { &self.base };
        let taken = self.base.join(&smi).exists() && before.is_none_or(|record| !record.files.contains(&smi));
        if !taken && !system.join("usr/bin/nvidia-smi").exists() {
            let [libraries, program] = ["lib", "outboard"].map(|name| shell_quoted(&format!("{home}/{name}")));
            let script = format!("#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {program} smi \"$@\"\n");
            files.push((smi, script.into(), 0o755));
            files.push((self.home.join("outboard"), fs::read("/proc/self/exe")?, 0o755));
        }
        Ok(files)
    }

    /// The folders of packages of a machine's Pythons, where images usually have them.
    fn python_folders(&self) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for lib in ["usr/local/lib", "opt/conda/lib", "opt/venv/lib"].map(Path::new) {
            let names = fs::read_dir(self.base.join(lib)).into_iter().flatten().flatten().map(|it| it.file_name());
            for name in names.filter(|name| name.to_string_lossy().starts_with("python3")) {
                found.extend(["site-packages", "dist-packages"].map(|last| lib.join(&name).join(last)));
            }
        }
        found.retain(|folder| self.base.join(folder).is_dir() && !self.base.join(folder).join(PYTHON_PACKAGE).exists());
        found
    }

    fn write(&self, files: &[File]) -> Result<()> {
        let (record_path, paths) = (self.home.join(RECORD), files.iter().map(|(path, ..)| path.clone()));
        let mut record = Record { format: RECORD_FORMAT, files: paths.collect(), folders: Vec::new() };
        for path in record.files.iter().chain([&record_path]) {
            self.check_inside(path)?;
            record
                .folders
                .extend(path.ancestors().skip(1).filter(|it| !self.base.join(it).exists()).map(PathBuf::from));
        }
        record.folders.sort();
        record.folders.dedup();
        // Every user must be able to read an installation.
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        finding::write_if_changed(&self.base.join(record_path), &serde_json::to_vec_pretty(&record)?, 0o644)?;
        libraries::write(&self.base.join(&self.home).join("lib"))?;
        for (path, bytes, mode) in files {
            let path = self.base.join(path);
            finding::write_if_changed(&path, bytes, *mode)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn remove(&self, record: &Record) -> Result<()> {
        let remove = |path: PathBuf| match fs::remove_file(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        };
        for path in record.files.iter().map(|path| self.base.join(path)) {
            if path.extension().is_some_and(|extension| extension == "py") {
                let (cache, stem) = (path.with_file_name("__pycache__"), path.file_stem().unwrap_or_default());
                let compiled = fs::read_dir(&cache).into_iter().flatten().flatten().map(|entry| entry.path());
                compiled.filter(|it| it.file_prefix() == Some(stem)).try_for_each(remove)?;
                let _ = fs::remove_dir(cache);
            }
            remove(path)?;
        }
        let home = self.base.join(&self.home);
        if libraries::is_ours(&home.join("lib")) {
            fs::remove_dir_all(home.join("lib"))?;
        }
        remove(home.join(RECORD))?;
        // One that has since been given other files stays.
        record.folders.iter().rev().for_each(|folder| drop(fs::remove_dir(self.base.join(folder))));
        Ok(())
    }

    fn refresh_loader(&self) -> Result<()> {
        if self.packages.is_none() {
            // It leaves other libraries' links as they are.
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

/// A `libcuda.so.1` below `root` that programs would load and that is not ours.
fn real_driver(root: &Path) -> Option<PathBuf> {
    let cache = ldconfig(root, "-p").map(|done| done.stdout).unwrap_or_default();
    let cache = String::from_utf8_lossy(&cache);
    let listed = cache.lines().filter_map(|line| line.split_once(" => /")?.1.strip_suffix("/libcuda.so.1"));
    let folders = listed.chain(SYSTEM_FOLDERS).map(|folder| root.join(folder)).filter(|it| !libraries::is_ours(it));
    folders.map(|folder| folder.join("libcuda.so.1")).find(|path| path.symlink_metadata().is_ok())
}
