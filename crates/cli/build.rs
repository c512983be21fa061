//! Builds the client libraries with a cargo of its own, for the program to carry inside it: `cargo install` copies
//! only executables. `OUTBOARD_CLIENT_DIR` names a folder of libraries that are already built, to take instead.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const LIBRARIES: &[Library] = &[
    Library { package: "outboard-client", built: "libcuda.so", name: "libcuda.so" },
    Library { package: "outboard-nvml", built: "libnvidia_ml.so", name: "libnvidia-ml.so" },
];

struct Library {
    package: &'static str,
    /// The file that cargo makes.
    built: &'static str,
    /// The name that linkers look for. Programs load it with `.1` added.
    name: &'static str,
}

/// Without it, aws-lc gathers CPU jitter for 10-50 ms in each process that opens a connection.
const NO_JITTER: &str = "AWS_LC_SYS_NO_JITTER_ENTROPY";

fn main() {
    if !env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        return println!(
            "cargo::error=Outboard and CUDA programs need Linux with glibc. On a Mac, on Windows or with musl \
             (Alpine), build it in a container such as Debian; see docs/install.md"
        );
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-env-changed=OUTBOARD_CLIENT_DIR");
    let prebuilt = env::var_os("OUTBOARD_CLIENT_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folder = prebuilt.as_ref().map_or_else(|| build(&out), |folder| workspace().join(folder));

    let (mut list, mut hasher) = (String::new(), DefaultHasher::new());
    for Library { built, name, .. } in LIBRARIES {
        let installed = folder.join(format!("{name}.1"));
        let path = if installed.exists() { installed } else { folder.join(built) };
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
        if prebuilt.is_some() {
            watch(&path);
        } else {
            watch_sources(&path.with_extension("d"));
        }
        hasher.write(&bytes);
        fs::write(out.join(name), bytes).expect("OUT_DIR is writable");
        list += &format!("({name:?}, include_bytes!({:?})),", out.join(name));
    }
    let hash = hasher.finish();
    let code = format!("const LIBRARIES: &[(&str, &[u8])] = &[{list}];\nconst HASH: &str = \"{hash:016x}\";\n");
    fs::write(out.join("libraries.rs"), code).expect("OUT_DIR is writable");
}

fn workspace() -> PathBuf {
    Path::new(&env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR")).join("../..")
}

/// Returns the folder that holds the results.
fn build(out: &Path) -> PathBuf {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let release = env::var("PROFILE").is_ok_and(|profile| profile == "release");
    let (profile, folder) = if release { ("client", "client") } else { ("dev", "debug") };
    // Not the outer build's folder, which is locked. Above OUT_DIR, so that check, build and test share the work.
    let target_dir = out.ancestors().nth(3).unwrap_or(out).join("client-libraries");
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(workspace()).args(["build", "--locked", "--profile", profile, "--target", &target]);
    cargo.args(LIBRARIES.iter().flat_map(|library| ["--package", library.package]));
    cargo.arg("--target-dir").arg(&target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir);
    // Under clippy these would lint the libraries, and make the next plain build start over.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CLIPPY_ARGS");
    cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let built = cargo.output().expect("cargo can be run");
    assert!(built.status.success(), "the client libraries did not build");
    println!("cargo::rerun-if-env-changed={NO_JITTER}");
    if env::var_os(NO_JITTER).is_none() {
        link_same_cryptography(&String::from_utf8_lossy(&built.stdout), out);
    }
    ["Cargo.toml", "Cargo.lock"].iter().for_each(|name| watch(&workspace().join(name)));
    target_dir.join(target).join(folder)
}

/// `cargo install --git` ignores `.cargo/config.toml`, which sets [`NO_JITTER`]. The libraries' cargo does read it, so
/// the program links the aws-lc that was built for them. Taken whole, it leaves nothing to be taken from the other.
fn link_same_cryptography(messages: &str, out: &Path) {
    let folder = messages.lines().filter(|line| line.contains("#aws-lc-sys@")).find_map(|line| {
        let (_, rest) = line.split_once(r#""out_dir":""#)?;
        Some(rest.split_once('"')?.0)
    });
    let files = folder.into_iter().flat_map(fs::read_dir).flatten().flatten();
    match files.map(|file| file.path()).find(|path| path.to_string_lossy().ends_with("_crypto.a")) {
        Some(archive) => {
            // Under its own name, the linker would find the other one first.
            fs::copy(archive, out.join("libcrypto_without_jitter.a")).expect("OUT_DIR is writable");
            println!("cargo::rustc-link-search=native={}", out.display());
            println!("cargo::rustc-link-lib=static:+whole-archive=crypto_without_jitter");
        }
        None => println!("cargo::warning=connections will open more slowly; build with {NO_JITTER}=1"),
    }
}

/// Watches every source in cargo's Makefile rule for a library, and the manifests beside them.
fn watch_sources(rule: &Path) {
    let rule = fs::read_to_string(rule).unwrap_or_else(|error| panic!("cannot read {}: {error}", rule.display()));
    let rule = rule.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1).map(|word| workspace().join(word.replace('\0', " "))) {
        // Generated files are newer than this script's start, so watching them would run it twice.
        if !source.iter().any(|part| part == "client-libraries") {
            watch(&source);
        }
        if source.ends_with("src/lib.rs") {
            watch(&source.with_file_name("../Cargo.toml"));
        }
    }
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}
