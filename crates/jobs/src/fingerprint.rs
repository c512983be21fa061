//! What a sweep's program consists of, by content, so that results of two versions of it are not mixed.
//!
//! Only code and configuration count. Any other file that a command names may be one that its tasks write.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use outboard_programs::{content_hash, find_program};
use serde::{Deserialize, Serialize};

/// The extensions of source files, in which the names of further files are looked for.
const SOURCE_EXTENSIONS: &[&str] =
    &["py", "sh", "bash", "jl", "R", "r", "js", "mjs", "ts", "lua", "pl", "rb", "m", "cu", "cuh", "ipynb"];
/// The extensions of files that are part of a program, and in which no further names are looked for.
const OTHER_EXTENSIONS: &[&str] = &["ptx", "cubin", "fatbin", "jar", "yaml", "yml", "toml", "ini", "cfg", "conf"];
/// How much of a file is searched for names. A binary has those of its libraries near its start.
const SEARCHED_BYTES: u64 = 1 << 20;
const ELF_MAGIC: &[u8] = b"\x7fELF";

/// The parts of a program by name, each with a hash of its content.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    /// Takes the fingerprint of a command that runs in the current folder. `texts` are its words, without the
    /// replacement strings.
    pub fn of_command(texts: &[&[u8]]) -> Fingerprint {
        let folder = std::fs::canonicalize(".").unwrap_or_default();
        let mut parts = BTreeMap::new();
        let mut visited = BTreeSet::new();
        let mut unvisited = named_by_command(texts);
        while let Some(path) = unvisited.pop() {
            let Ok(path) = path.canonicalize() else { continue };
            if visited.insert(path.clone()) {
                let name = path.strip_prefix(&folder).unwrap_or(&path).display().to_string();
                parts.insert(name, content_hash(&path));
                unvisited.extend(named_by_file(&path));
            }
        }
        Fingerprint(parts)
    }

    /// Takes the fingerprint of a command that runs in containers, whose files cannot be read from here. `patch` is a
    /// file that changes how the containers are set up.
    pub fn of_image(image: &str, patch: Option<&Path>) -> Fingerprint {
        let mut parts = BTreeMap::from([("the image".to_owned(), image.to_owned())]);
        if let Some(patch) = patch {
            parts.insert("the patch".into(), content_hash(patch));
        }
        Fingerprint(parts)
    }

    /// Names the parts that are different in `later`, or gone from it. A new part is no change, since it may be
    /// something that a task made.
    pub(crate) fn changed_in(&self, later: &Fingerprint) -> Vec<String> {
        let changed = self.0.iter().filter(|(name, content)| later.0.get(*name) != Some(content));
        changed.map(|(name, _)| name.clone()).collect()
    }
}

/// Returns the programs, scripts and configuration that the command names, also within a script for `sh -c`.
fn named_by_command(texts: &[&[u8]]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for text in texts {
        let whole = Path::new(OsStr::from_bytes(text));
        for name in names_in(text).into_iter().chain([whole]) {
            paths.extend(find_program(name));
            // JSON on the command line is usually configuration. In a script it is as often a result.
            let is_configuration = has_extension(name, &["json"]) && name.is_file();
            if is_code(name) || is_configuration {
                paths.push(name.into());
            }
        }
        paths.extend(imported(text, &[Path::new(".")]));
    }
    // `python -m NAME` runs a module.
    for pair in texts.windows(2).filter(|pair| pair[0] == b"-m") {
        paths.extend(module_files(&String::from_utf8_lossy(pair[1]), &[Path::new(".")]));
    }
    paths
}

/// Returns the code that a script names or imports, or the libraries that a binary names. They are looked for in the
/// current folder, and beside the file.
fn named_by_file(path: &Path) -> Vec<PathBuf> {
    let content = start_of(path, SEARCHED_BYTES);
    let is_binary = content.starts_with(ELF_MAGIC);
    if !is_binary && !content.starts_with(b"#!") && !has_extension(path, SOURCE_EXTENSIONS) {
        return Vec::new();
    }
    let mut paths = Vec::new();
    for name in names_in(&content) {
        // By an absolute path, a binary names only the system's loader and libraries.
        if is_binary && (name.is_absolute() || !name.to_string_lossy().contains(".so")) {
            continue;
        }
        paths.push(name.to_owned());
        if name.extension().is_some() {
            // A script may name a file beside itself, as in `"$(dirname "$0")/train.py"`.
            paths.push(path.with_file_name(name.strip_prefix("/").unwrap_or(name)));
        }
    }
    paths.retain(|path| is_code(path));
    if !is_binary {
        let roots: Vec<&Path> = path.ancestors().skip(1).chain([Path::new(".")]).collect();
        paths.extend(imported(&content, &roots));
    }
    paths
}

/// Returns the words of `text` that could be paths.
fn names_in(text: &[u8]) -> BTreeSet<&Path> {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_-+./".contains(byte);
    let words = text.split(|byte| !is_in_name(byte)).filter(|word| !word.is_empty());
    words.map(|word| Path::new(OsStr::from_bytes(word))).collect()
}

/// Returns the files below `roots` of the modules that the Python code `source` imports.
fn imported(source: &[u8], roots: &[&Path]) -> Vec<PathBuf> {
    let mut modules = BTreeSet::new();
    for statement in String::from_utf8_lossy(source).split(['\n', ';']) {
        let words: Vec<&str> =
            statement.split([' ', '\t', '\r', ',', '(', ')']).filter(|word| !word.is_empty()).collect();
        match &words[..] {
            ["import", names @ ..] => modules.extend(names.iter().map(|name| name.to_string())),
            ["from", package, "import", names @ ..] => {
                modules.insert(package.to_string());
                modules.extend(names.iter().map(|name| format!("{package}.{name}")));
            }
            _ => {}
        }
    }
    modules.iter().flat_map(|module| module_files(module, roots)).collect()
}

/// Returns the files below `roots` that Python runs for a module and for the packages that it lies in.
fn module_files(module: &str, roots: &[&Path]) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for root in roots {
        let mut stem = root.to_path_buf();
        for part in module.split('.').filter(|part| !part.is_empty()) {
            stem.push(part);
            paths.extend([stem.with_extension("py"), stem.join("__init__.py")]);
        }
        paths.push(stem.join("__main__.py"));
    }
    paths.retain(|path| path.is_file());
    paths
}

fn is_code(path: &Path) -> bool {
    // Files of /proc and /sys have no length, and reading one may block.
    if !path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
        return false;
    }
    let start = start_of(path, ELF_MAGIC.len() as u64);
    let is_runnable = start.starts_with(ELF_MAGIC) || start.starts_with(b"#!");
    is_runnable || has_extension(path, SOURCE_EXTENSIONS) || has_extension(path, OTHER_EXTENSIONS)
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().and_then(OsStr::to_str).is_some_and(|extension| extensions.contains(&extension))
}

/// Returns the first bytes of a file, or none if it cannot be read.
fn start_of(path: &Path, len_bytes: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Ok(file) = File::open(path) {
        let _ = file.take(len_bytes).read_to_end(&mut bytes);
    }
    bytes
}
