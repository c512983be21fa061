//! Runs the examples of the help and the manual, in bash, against a server with simulated GPUs.

use crate::habits::Detached;
use crate::help::ALL;
use crate::pages;
use crate::world::{OUTBOARD, Run, World, puppet};

/// What examples say, and what is run in its place, so that all stays on this machine and its simulator.
const STAND_INS: &[(&str, &str)] = &[
    ("0.0.0.0:7462", "127.0.0.1:0"),
    ("gpu.example.com:40022", "127.0.0.1"),
    ("H100", "Simulated"),
    ("--gpu-memory 50%", "--gpu-memory 2G"),
    ("outboard://TOKEN@HOST:PORT/FINGERPRINT", "ADDRESS"),
    ("ADDRESS", "\"$(cat address.txt)\""),
    ("leave HOST:PORT", "leave \"$(first_row servers)\""),
    ("remove HOST:PORT", "remove \"$(a_member)\""),
    ("SESSION", "\"$(a_session)\""),
];

/// Only lines that start with one of these are run.
const PROGRAMS: &[&str] = &["outboard", "eval", "source", "export", "python3"];

/// Nor are those that name another machine, a path outside the home folder, or something that the stage lacks.
const OUT_OF_REACH: &[&str] = &[
    "://",
    " /",
    "=/",
    "--kubernetes",
    "--to HOST",
    "drain --move",
    "device-plugin",
    "hostfile",
    "tests/",
    "examples/",
    "| man",
    "gdb",
    "nvitop",
    "a.cu",
    "./program",
];

/// The commands of these pages need containers or packages or several servers, and are run by the tests of those.
const OTHER_PAGES: &[&str] = &["kubernetes", "containers", "swarm-and-mpi", "install", "deploy/", "team-server"];

/// The line as it is run, if it can be.
fn runnable(line: &str) -> Option<String> {
    let line = line.split(" #").next()?.trim();
    let line = STAND_INS.iter().fold(line.to_owned(), |line, (said, run)| line.replace(said, run));
    let words: Vec<_> = line.split(' ').collect();
    let names_a_host = words.windows(2).any(|pair| match pair[0] {
        "--server" | "join" => !["-", "\"$(cat"].contains(&pair[1]),
        "--listen" | "--advertise" => !pair[1].starts_with("127.0.0.1"),
        _ => false,
    });
    let changes_the_machine = line.contains("outboard install") && !line.contains("--python .venv")
        || line.contains("outboard cdi") && !(line.contains("--output ~/") && line.contains("--dir ~/"));
    let allowed = PROGRAMS.contains(words.iter().find(|word| !word.contains('='))?);
    (allowed && !names_a_host && !changes_the_machine && !OUT_OF_REACH.iter().any(|it| line.contains(it)))
        .then_some(line)
}

/// Runs what it can of each named example, and returns the lines that were run.
fn run_all(examples: impl Iterator<Item = (String, String)>) -> Vec<String> {
    let nvcc = std::env::var("OUTBOARD_NVCC").expect("this test needs OUTBOARD_NVCC, which `cargo xtask test` sets");
    let (mut ran, mut failures) = (Vec::new(), Vec::new());
    for (name, example) in examples {
        let lines: Vec<_> = example.lines().filter_map(runnable).collect();
        if lines.is_empty() {
            continue;
        }
        let (Detached(world), script) = (&Detached(World::new()), lines.join("\n"));
        // `set -e` overlooks a failure before `&&`.
        let staged = format!("{}{}", include_str!("stage.sh"), script.replace(" && ", "; "));
        let variables = [("OUTBOARD", OUTBOARD), ("PUPPET", puppet()), ("OUTBOARD_NVCC", &nvcc)];
        let ended = world.command("bash").args(["-c", &staged]).envs(variables).end();
        if !ended.status.success() {
            failures.push(format!("{name}:\n{script}\n{}: {}", ended.status, ended.err));
        }
        ran.extend(lines);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    eprintln!("ran {} lines", ran.len());
    ran
}

#[test]
fn the_examples_in_the_help_work() {
    let ran = run_all(ALL.iter().flat_map(|help| {
        // Each comment opens an example.
        let lines = help.section("Examples:").collect::<Vec<_>>().join("\n");
        lines.split("\n#").map(|it| (format!("{} --help", help.path), format!("#{it}"))).collect::<Vec<_>>()
    }));
    let unrun = ALL.iter().filter(|help| !ran.iter().any(|line| line.contains(&format!("outboard {}", help.path))));
    assert_eq!(unrun.map(|help| &help.path).collect::<Vec<_>>(), ["device-plugin", "hostfile", "man"]);
}

#[test]
fn the_commands_in_the_manual_work() {
    let pages = pages::all();
    let ours = pages.iter().filter(|page| !OTHER_PAGES.iter().any(|other| page.name.contains(other)));
    let ran = run_all(ours.flat_map(|page| page.scripts.iter().map(|script| (page.name.clone(), script.clone()))));
    assert!(ran.len() > 30, "only these were run: {ran:#?}");
}
