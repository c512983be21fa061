//! What installers and scripts ask the stand-in for nvidia-smi: versions, reports and the topology.

use std::process::Command;

use serde_json::{Value, json};

use crate::world::*;
use crate::{HERE, python, under};

/// A machine that has no nvidia-smi of NVIDIA's on its `PATH`.
fn without_nvidia_smi(world: &World, options: &str, command: &[&str]) -> Command {
    let mut command = under(world, options, command);
    command.env("PATH", world.path("tmp"));
    command
}

fn smi(world: &World, options: &str, arguments: &str) -> Command {
    let mut command = without_nvidia_smi(world, options, &["nvidia-smi"]);
    command.args(arguments.split(' '));
    command
}

/// The texts of the elements at each path, as an XML parser reads them.
fn texts_at(world: &World, xml: &str, paths: &[&str]) -> Value {
    let script = "import json, sys, xml.etree.ElementTree as tree
root = tree.fromstring(sys.argv[1])
print(json.dumps([[element.text for element in root.findall(path)] for path in sys.argv[2:]]))";
    world.command(&python()).args(["-c", script, xml]).args(paths).json()
}

/// As `cuDriverGetVersion` gives it to a program.
fn cuda_version(world: &World, options: &str) -> String {
    let script = "from ctypes import *
cuda, version = CDLL('libcuda.so.1'), c_int()
cuda.cuInit(0), cuda.cuDriverGetVersion(byref(version))
print(f'{version.value // 1000}.{version.value % 1000 // 10}')";
    under(world, options, &[&python(), "-c", script]).ok().trim().into()
}

#[test]
fn installers_learn_the_version_of_cuda() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let options = format!("--server {}", server.unix);
    let cuda = cuda_version(&world, &options);
    for arguments in ["--query -u -x", "-q -x", "-x -q -i 0"] {
        let xml = smi(&world, &options, arguments).ok();
        assert_eq!(texts_at(&world, &xml, &["cuda_version", "driver_version"]), json!([[cuda], ["580.00.00"]]));
    }
    assert_has(&smi(&world, &options, "-q").ok(), &[&format!("\n{:42}: {cuda}\n", "CUDA Version")]);
    let versions = smi(&world, &options, "--version").ok();
    assert_has(&versions, &["DRIVER version      : 580.00.00\n", &format!("CUDA Version        : {cuda}\n")]);

    let micromamba = world.command("sh").args(["-c", "command -v micromamba"]).end().out;
    if micromamba.is_empty() {
        return eprintln!("skipping what needs micromamba");
    }
    let info = without_nvidia_smi(&world, &options, &[micromamba.trim(), "info"]).ok();
    assert_has(&info, &[&format!("__cuda={cuda}=")]);
}

#[test]
fn the_report_has_each_gpus_memory_and_programs() {
    let world = World::new();
    let server = world.serve("s", "--simulate 2 --gpu-memory 1G");
    let options = format!("--server {} --gpus all", server.unix);
    let name = "./<b>&\"\u{1b}";
    std::os::unix::fs::symlink(puppet(), world.path(name)).unwrap();
    let mut client = under(&world, &options, &[name]).start();
    assert_eq!([client.line(), client.ask("hold=256")], ["ok", "ok"]);
    server.await_used_mib(256);

    let paths = ["gpu/uuid", "gpu/fb_memory_usage/used", "gpu/fb_memory_usage/free", ".//pid", ".//process_name"];
    let uuids: Vec<Value> = server.gpus().iter().map(|gpu| gpu["uuid"].clone()).collect();
    assert_eq!(
        texts_at(&world, &smi(&world, &options, "-q -x").ok(), &paths),
        json!([uuids, ["256 MiB", "0 MiB"], ["768 MiB", "1024 MiB"], [client.pid().to_string()], ["./<b>&\"\\u{1b}"]])
    );
    let memory = smi(&world, &options, "-q -d memory -i 0").ok();
    let lines: Vec<String> = memory.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    assert_eq!(
        lines[lines.len() - 6..],
        ["FB Memory Usage", "Total : 1024 MiB", "Reserved : 0 MiB", "Used : 256 MiB", "Free : 768 MiB", ""]
    );
    assert_has(&smi(&world, &options, "-q -d COLOUR").error(), &["no section \"COLOUR\""]);
}

#[test]
fn the_topology_and_readings_are_those_of_each_server() {
    let world = World::new();
    world.command("cc").args(["-shared", "-fPIC", "-o", "libnvidia-ml.so.1", &format!("{HERE}/linked.c")]).ok();
    let mut serve = world.outboard("serve --listen 127.0.0.1:0 --simulate 3");
    let linked = world.started("linked", serve.env("LD_LIBRARY_PATH", world.path("")));
    let other = world.serve("other", "--simulate 1");
    let options = format!("--server {} --server {} --gpus all", linked.unix, other.unix);
    let matrix = smi(&world, &options, "topo -m").ok();
    let cells = |line: &str| Vec::from_iter(line.split('\t').take(5)).join("|");
    assert_eq!(
        matrix.lines().take(5).map(cells).collect::<Vec<_>>(),
        [
            "|GPU0|GPU1|GPU2|GPU3",
            "GPU0| X |NV3|PHB|SYS",
            "GPU1|NV3| X |PHB|SYS",
            "GPU2|PHB|PHB| X |SYS",
            "GPU3|SYS|SYS|SYS| X "
        ]
    );
    let report = smi(&world, &options, "-q -x").ok();
    assert_eq!(texts_at(&world, &report, &[".//gpu_temp"]), json!([["41 C", "42 C", "43 C", "N/A"]]));
}
