//! NVML, the tools that read it, profilers, a model server, and the ways in which programs find the libraries. All run
//! on the simulator.

mod finding;
mod llama;
mod nvml;
mod profilers;
mod stand_in;
mod tools;
#[allow(dead_code)]
#[path = "../commands/world.rs"]
mod world;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/monitors");

/// The interpreter itself, since a version manager's shim needs the user's own home.
fn python() -> String {
    let found = std::process::Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    String::from_utf8(found.unwrap().stdout).unwrap().trim().into()
}

/// `command` under `run`.
fn under(world: &world::World, options: &str, command: &[&str]) -> std::process::Command {
    let mut run = world.outboard(&format!("run {options} --"));
    run.args(command);
    run
}
