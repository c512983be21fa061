//! Other people's programs. They have to be downloaded, so these tests run only when asked for, as CI does.

use std::process::Command;
use std::sync::LazyLock;

use crate::world::*;
use crate::{HERE, under};

/// The path of a program that `fetch-tools` has got.
fn tool(name: &str) -> String {
    const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/monitors-1");
    static FETCHED: LazyLock<bool> =
        LazyLock::new(|| Command::new(format!("{HERE}/fetch-tools")).arg(FOLDER).status().unwrap().success());
    assert!(*FETCHED, "the tools could not be downloaded");
    format!("{FOLDER}/bin/{name}")
}

#[test]
#[ignore = "downloads nvidia-smi, nvtop, gpustat and nvitop"]
fn monitors_show_the_gpu_and_the_program() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    let options = format!("--server {}", server.token("ada"));
    let mut client = world.client(&options);
    assert_eq!(client.ask("hold=256"), "ok");
    server.await_used_mib(256);
    let (pid, uuid) = (client.pid().to_string(), server.gpus()[0]["uuid"].as_str().unwrap().to_owned());
    let run = |name: &str, arguments: &str| {
        let mut command = under(&world, &options, &[&tool(name)]);
        command.args(arguments.split_whitespace());
        command
    };
    assert_has(&run("nvidia-smi", "").ok(), &["Simulated GPU", "256MiB /  1024MiB", &format!("{pid}      C ")]);
    assert_eq!(run("nvidia-smi", "-L").ok(), format!("GPU 0: Simulated GPU (UUID: {uuid})\n"));
    assert_has(&run("nvidia-smi", "-q").ok(), &["FB Memory Usage", "768 MiB", &uuid, &pid]);
    let csv = run("nvidia-smi", "--query-gpu=name,memory.used,compute_cap --format=csv,noheader").ok();
    assert_eq!(csv, "Simulated GPU, 256 MiB, 9.0\n");
    assert!(!run("nvidia-smi", "--compute-mode=PROHIBITED").end().status.success());
    let gpu = &run("gpustat", "--json").json()["gpus"][0];
    assert_eq!((&gpu["memory.used"], &gpu["processes"][0]["pid"]), (&256.into(), &client.pid().into()));
    assert_has(&run("nvitop", "--once").ok(), &["Simulated GPU", &pid]);

    let screen = "import os, pty, sys
pid, terminal = pty.fork()
if pid == 0: os.execve(sys.argv[1], sys.argv[1:2], dict(os.environ, TERM='xterm', LINES='40', COLUMNS='160'))
seen = b''
while b'Simulated GPU' not in seen or sys.argv[2].encode() not in seen: seen += os.read(terminal, 4096)
os.kill(pid, 9)";
    run("python", "-c").args([screen, &tool("nvtop"), &pid]).ok();
}

#[test]
#[ignore = "downloads nvidia-smi"]
fn the_topology_of_several_gpus_is_shown() {
    let matrix = under(&World::new(), "--simulate 2 --gpus 2", &[&tool("nvidia-smi"), "topo", "-m"]).ok();
    assert_has(&matrix, &["GPU0\t X \tSYS\t", "GPU1\tSYS\t X \t"]);
}

#[test]
#[ignore = "downloads nvidia-smi"]
fn every_line_of_the_stand_ins_reports_is_one_of_nvidias() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2");
    let options = format!("--server {} --gpus all", server.unix);
    let mut client = world.client(&options);
    assert_eq!(client.ask("hold=256"), "ok");
    server.await_used_mib(256);
    for arguments in ["-q", "-q -x", "-q -u -x", "-q -d MEMORY,PIDS"] {
        let print = |program: &[&str]| under(&world, &options, program).args(arguments.split(' ')).ok();
        let (ours, theirs) = (print(&[OUTBOARD, "smi"]), print(&[&tool("nvidia-smi")]));
        let mut rest = theirs.lines();
        for line in ours.lines().filter(|line| !line.is_empty() && !line.contains("imestamp")) {
            assert!(rest.any(|other| other == line), "{line:?} is not in its place in:\n{theirs}");
        }
    }
}

#[test]
#[ignore = "downloads JAX"]
fn jax_tries_its_cuda_backend_without_a_device_node() {
    let script = "import jax
from jax._src import xla_bridge
xla_bridge.register_backend_factory('cuda', lambda: print('tried'))
jax.devices()";
    assert_eq!(under(&World::new(), "--simulate 1", &[&tool("python"), "-c", script]).ok(), "tried\n");
}
