//! The project's own commands. Each one sets up all it needs, so it works on a fresh checkout.
//!
//! Fetching toolkits and running CUDA programs is the job of `tests/run.py`, which must also work on machines that
//! have no cargo. This program builds the Rust side and calls it.

#![forbid(unsafe_code)]

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

const USAGE: &str = "\
usage: cargo xtask COMMAND [ARGUMENT...]

  test        the crates' tests, then the behaviour tests on the simulated GPU
  behaviour   the behaviour tests alone
  matrix      one program built with every supported CUDA toolkit, on the simulator and on a GPU if there is one
  cluster     the cases that need Kubernetes, on a one-node cluster that it starts and removes
  dist        the packages of a release, in target/dist
  packages    the tests of those packages, in containers
  images      the container images, around the program that `dist` made
  fresh       the README's two commands, in a container with only Rust, a C and C++ compiler and Python
  licences    checks the dependencies' licences
  workflows   checks the workflows for GitHub, and the shell scripts

Each takes --help. See docs/testing.md and docs/releasing.md.";

type Result<T> = std::result::Result<T, String>;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.split_first().map(|(command, rest)| (command.as_str(), rest)) {
        Some(("test", rest)) => test_all(rest),
        Some((suite @ ("behaviour" | "matrix"), rest)) => run_programs(suite, rest),
        Some(("cluster", rest)) => run_with_outboard(&mut script("tests/cluster.py"), rest),
        Some((job @ ("dist" | "images" | "licences" | "workflows"), rest)) => {
            run(script("deploy/packages/release.py").arg(job).args(rest)).map(drop)
        }
        Some(("packages", rest)) => run(script("tests/packages.py").args(rest)).map(drop),
        Some(("fresh", rest)) => run(script("tests/fresh.py").args(rest)).map(drop),
        Some(("help" | "--help" | "-h", _)) => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("xtask: {message}");
            ExitCode::FAILURE
        }
    }
}

/// The subjects that run again while their sessions are moved and parked, and their servers restarted. The others
/// assert times or free memory, have contexts that have failed, or stop and trace their own processes.
const DISTURBED: &str = "--disturb move,park,restart --programs 20 arrays. capture. generated. graphs. kernels. \
                         managed_variables. modules. pools. references. symbols. virtual_memory.";
/// The subjects that run again with every run of launches made into a graph.
const BATCHED: &str = "--link unix blocking. callbacks. errors. generated. kernels. launches. linked. \
                       modules. references. streams.";

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn test_all(arguments: &[String]) -> Result<()> {
    test_crates()?;
    run_programs("behaviour", arguments)?;
    run_programs("behaviour", &words("--disturb move"))?;
    run_programs("behaviour", &words(DISTURBED))?;
    run_with_outboard(runner("behaviour").env("OUTBOARD_BATCHING", "always"), &words(BATCHED))
}

fn test_crates() -> Result<()> {
    let nvcc = run(runner("nvcc").stdout(Stdio::piped()))?;
    run(cargo().args(["test", "--workspace", "--no-fail-fast"]).env("OUTBOARD_NVCC", nvcc.trim())).map(drop)
}

fn run_programs(suite: &str, arguments: &[String]) -> Result<()> {
    run_with_outboard(&mut runner(suite), arguments)
}

fn run_with_outboard(tests: &mut Command, arguments: &[String]) -> Result<()> {
    // The whole workspace, so that dependencies get the features they had under `cargo test` and are built once.
    run(cargo().args(["build", "--workspace", "--bins"]))?;
    run(tests.arg("--outboard").arg(target_dir().join("debug/outboard")).args(arguments)).map(drop)
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

fn cargo() -> Command {
    let mut command = plain(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root());
    command
}

fn plain(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // `cargo run` describes this package in the environment. Build scripts that watch those variables would be run
    // again whenever a developer changes between `cargo xtask` and plain cargo.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

fn script(path: &str) -> Command {
    let mut command = plain("python3");
    command.arg(root().join(path));
    command
}

fn runner(subcommand: &str) -> Command {
    let mut command = script("tests/run.py");
    command.arg(subcommand);
    command
}

/// Runs `command` to its end, and returns its standard output if that was piped.
fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command
        .spawn()
        .and_then(|child| child.wait_with_output())
        .map_err(|cause| format!("cannot run {program}: {cause}; install it and put it on PATH"))?;
    if !output.status.success() {
        let arguments: Vec<_> = command.get_args().map(|argument| argument.to_string_lossy()).collect();
        return Err(format!("`{program} {}` failed ({})", arguments.join(" "), output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
