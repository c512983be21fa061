//! PyTorch's and JAX's profilers, and a program that uses CUPTI by NVIDIA's own headers.
//!
//! They have to be downloaded, so these tests run only when asked for, as CI does. The simulator skips the libraries'
//! kernels, so only the records are checked.

use std::process::Command;
use std::sync::LazyLock;

use crate::world::*;
use crate::{HERE, under};

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/profilers-1");
const SKIPPING: &str = "--simulate 1 --skip-unknown-kernels";

/// The Python of the environment that `fetch-profilers` has made.
fn python() -> String {
    static FETCHED: LazyLock<bool> =
        LazyLock::new(|| Command::new(format!("{HERE}/fetch-profilers")).arg(FOLDER).status().unwrap().success());
    assert!(*FETCHED, "the profilers could not be downloaded");
    format!("{FOLDER}/bin/python")
}

/// Runs some checks of `tests/apps/profiles.py` in one process.
fn check(names: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/apps/profiles.py");
    let ended = under(&World::new(), SKIPPING, &[&python(), script]).args(names).end();
    assert_eq!(ended.out, names.iter().map(|name| format!("{name} ok\n")).collect::<String>(), "{}", ended.err);
    assert!(ended.status.success() && !ended.err.contains("outboard:"), "{}", ended.err);
}

#[test]
#[ignore = "downloads PyTorch"]
fn torchs_profiler_ties_kernels_copies_and_memsets_to_their_operators() {
    check(&["torch"]);
}

#[test]
#[ignore = "downloads JAX"]
fn jaxs_profiler_does_so_too_and_leaves_room_for_torchs() {
    check(&["jax", "torch"]);
}

#[test]
#[ignore = "downloads CUPTI's headers"]
fn records_and_callbacks_are_as_nvidias_headers_describe_them() {
    let world = World::new();
    let wheels = world.command(&python()).args(["-c", "import nvidia; print(*nvidia.__path__)"]).ok();
    let toolkit = format!("{}/cu13", wheels.trim_end());
    let server = world.serve("s", "--simulate 1");
    let linking = format!("{toolkit}/lib/libcupti.so.13 -Wl,-rpath,{toolkit}/lib -lcuda");
    let build = ["sh", "-c", &format!("cc {HERE}/cupti.c -I {toolkit}/include {linking} -o cupti")];
    under(&world, &format!("--server {}", server.unix), &build).ok();
    for address in [server.unix.clone(), server.token("ada")] {
        let ended = under(&world, &format!("--server {address}"), &["env", "LD_PRELOAD=libcuda.so.1", "./cupti"]).end();
        assert_eq!(ended.out, "ok\n", "{}", ended.err);
        let refused = ["cuptiActivityEnable for the kind 30", "CUPTI's callback domain 2", "cuptiActivityFlushPeriod"];
        let line = |what| format!("outboard: {what} is not supported; for that, profile on the server's machine\n");
        assert_eq!(ended.err, refused.map(line).concat());
    }
}
