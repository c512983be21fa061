//! Programs under MPI's launchers, by the variables that those set. `cargo xtask cluster` runs the real ones.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::*;

const OPEN_MPI: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"];
const PMI: [&str; 3] = ["PMI_RANK", "PMI_SIZE", "PMI_JOBID"];
const SLURM: [&str; 3] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"];

/// A puppet as one rank of a job, with its session open, and the GPUs that it sees.
fn rank(mut puppet: Command, launcher: [&str; 3], [rank, size, job]: [usize; 3]) -> (Running, Vec<String>) {
    let mut rank = puppet.envs(launcher.into_iter().zip([rank, size, job].map(|it| it.to_string()))).start();
    assert_eq!(rank.line(), "ok");
    let gpus = uuids_seen(&rank.ask("ids"));
    (rank, gpus)
}

fn jobs_on(servers: &[&Server]) -> BTreeSet<String> {
    servers.iter().flat_map(|server| server.sessions()).map(|session| session["process"]["job"].to_string()).collect()
}

#[test]
fn each_launchers_ranks_go_round_the_pool_as_one_job_with_or_without_run() {
    let world = World::new();
    let (a, b) = (world.serve("a", "--simulate 2"), world.serve("b", "--simulate 1"));
    let gpus = uuids_listed(&[a.gpus(), b.gpus()].concat());
    // The order in which a host lists the servers makes no difference.
    let pools = [format!("{},{}", a.unix, b.unix), format!("{},{}", b.unix, a.unix)];
    let mut ranks = Vec::new();
    for (job, launcher) in [OPEN_MPI, PMI, SLURM].into_iter().enumerate() {
        for number in 0..4 {
            let pool = &pools[number % 2];
            let puppet = if number == 2 { world.bare(pool, "") } else { world.run(&format!("--server {pool}"), "") };
            let (running, seen) = rank(puppet, launcher, [number, 4, job]);
            assert_eq!(seen, [gpus[number % 3].clone()], "rank {number} of {launcher:?}");
            ranks.push(running);
        }
        assert_eq!(jobs_on(&[&a, &b]).len(), job + 1);
    }
}

#[test]
fn ranks_take_several_gpus_each_and_env_follows_them() {
    let world = World::new();
    let server = world.serve("a", "--simulate 4");
    let gpus = uuids_listed(&server.gpus());
    let run = |options: &str| world.run(&format!("--server {} {options}", server.unix), "");
    assert_eq!(rank(run("--gpus 2"), OPEN_MPI, [1, 2, 7]).1, gpus[2..]);
    assert_eq!(rank(run("--gpus all"), OPEN_MPI, [1, 2, 7]).1, gpus);
    let as_rank = || PMI.into_iter().zip(["3", "8", "7"]);
    assert_has(&server.outboard("env").envs(as_rank()).ok(), &["outboard.sock#3'"]);
    assert_has(&run("--gpus 5").envs(as_rank()).error(), &["asked for 5 GPUs", "4 x Simulated GPU"]);
    assert_has(&server.outboard("env --min-memory 5G").envs(as_rank()).error(), &["of at least 5 GiB"]);
}

#[test]
fn a_job_smaller_than_the_pool_takes_the_idle_gpus_however_late_its_ranks_come() {
    let world = World::new();
    let server = world.serve("a", "--simulate 4");
    let (gpus, options) = (uuids_listed(&server.gpus()), format!("--server {}", server.token("ada")));
    let start = |number, job| rank(world.run(&options, ""), OPEN_MPI, [number, 2, job]);
    let first = [start(1, 1), start(0, 1)];
    let early = start(0, 2);
    // By now the last GPU is the only idle one, so a plan made afresh would begin with it.
    let late = start(1, 2);
    let seen = [&first[1], &first[0], &early, &late].map(|(_, seen)| seen[0].clone());
    assert_eq!(seen.as_slice(), gpus);
}

#[test]
fn nonsense_ranks_and_private_servers_get_a_line_and_still_run() {
    let world = World::new();
    let run = |rank| world.run("--simulate 1", "check").envs(PMI.into_iter().zip([rank, "2", "7"])).end();
    for (rank, line) in [("two", "PMI_RANK=two is no rank of PMI_SIZE=2"), ("0", "each rank has a private server")] {
        let Ended { out, err, .. } = run(rank);
        assert_eq!(out, "ok\nok\n", "{err}");
        assert_has(&err, &[line]);
    }
}

#[test]
fn a_hostfile_is_replaced_through_its_link_and_bad_input_leaves_it_alone() {
    let world = World::new();
    let hostfile = |options: &str| world.outboard(&format!("hostfile {options}"));
    assert_eq!(hostfile("--dns localhost").ok(), "127.0.0.1 slots=1\n");
    let listed = serde_json::json!({ "hosts": [{ "address": "127.0.0.1", "slots": 2 }] });
    assert_eq!(hostfile("--dns localhost --slots 2 --json").json(), listed);
    fs::write(world.path("real"), "old\n").unwrap();
    fs::set_permissions(world.path("real"), fs::Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::symlink("real", world.path("link")).unwrap();

    let without_tools = |options| hostfile(&format!("{options} -o link")).env("PATH", world.path("tmp")).error();
    assert_has(&without_tools(""), &["give --service, --project, --selector or --dns"]);
    assert_has(&without_tools("--service compute"), &["cannot run docker", "--dns"]);
    assert_has(&without_tools("--selector app=compute"), &["cannot run kubectl"]);
    for options in
        ["--dns localhost --slots 0", "--dns localhost --service a", "--project a --selector b", "--selector="]
    {
        assert_eq!(hostfile(&format!("{options} -o link")).end().status.code(), Some(2), "{options}");
    }
    assert_has(&hostfile("--dns localhost -o no/folder").error(), &["cannot write no/folder"]);
    assert_eq!(fs::read_to_string(world.path("link")).unwrap(), "old\n");

    assert_eq!(hostfile("--dns localhost --slots 3 --format mpich --output link").ok(), "");
    assert_eq!(fs::read_to_string(world.path("real")).unwrap(), "127.0.0.1:3\n");
    assert_eq!(fs::metadata(world.path("real")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_plugin_can_use_the_gpus_while_it_is_being_loaded() {
    let world = World::new();
    let (a, b) = (world.serve("a", "--simulate 1"), world.serve("b", "--simulate 1"));
    let sources = ["jobs/plugin.c", "commands/puppet.c"].map(|it| format!("{}/tests/{it}", env!("CARGO_MANIFEST_DIR")));
    world.command("cc").args(["-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "plugin.so"]).args(sources).ok();
    let mut load = world.command("python3");
    load.args(["-c", "import ctypes; ctypes.CDLL('./plugin.so')"]).env("LD_LIBRARY_PATH", world.path("lib"));
    load.env("OUTBOARD_SERVER", format!("{},{}", a.unix, b.token("ada"))).env("OUTBOARD_GPUS", "all");
    world.outboard("lib lib").ok();
    assert_eq!(load.ok(), "2\nok\nok\nok\nok\n");
}

#[test]
fn a_rank_waits_for_a_busy_server_but_not_for_a_wrong_address() {
    let world = World::new();
    let server = world.serve("a", "--simulate 1");
    let address = server.token("ada");
    let as_rank = |address: &str| {
        let mut puppet = world.run(&format!("--server {address}"), "check");
        puppet.envs(OPEN_MPI.into_iter().zip(["0", "400", "1"]));
        puppet
    };
    let (port, _held) = dead_port();
    assert_has(
        &as_rank(&address.replace(&server.endpoint, &format!("127.0.0.1:{port}"))).error(),
        &["nothing listens"],
    );
    signal(server.process.pid(), Signal::STOP);
    let waiting = as_rank(&address).start();
    eventually("it says that it waits", || waiting.errors().contains("as 400 ranks are starting, each keeps trying"));
    signal(server.process.pid(), Signal::CONT);
    assert_eq!(waiting.finish().out, "ok\nok\n");
}
