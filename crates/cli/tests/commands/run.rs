//! `run`: it stays out of the program's way, and all the program's descendants see the same GPUs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use crate::world::*;

fn shell(world: &World, options: &str, script: &str) -> Command {
    let mut command = world.outboard(&format!("run {options} -- sh -c"));
    command.args([script, puppet()]);
    command
}

/// `run` becomes the program if it has nothing to do afterwards, and is its parent if it has.
fn both_ways(test: impl Fn(&World, &str)) {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    test(&world, &format!("--server {}", server.unix));
    test(&world, "--simulate 1");
}

#[test]
fn arguments_input_and_the_exit_status_pass_through() {
    both_ways(|world, options| {
        let mut program =
            shell(world, options, r#"read line; echo "$line|$1|$2"; exit 42"#).args(["--stats", "a  'b'"]).start();
        assert_eq!(program.ask("in"), "in|--stats|a  'b'");
        let ended = program.finish();
        assert_eq!((ended.status.code(), ended.err.as_str()), (Some(42), ""));
        assert_eq!(shell(world, options, "kill -SEGV $$").end().status.signal(), Some(libc::SIGSEGV));
        assert_eq!(shell(world, options, "kill -PIPE $$").end().status.signal(), Some(libc::SIGPIPE));
        let missing = world.outboard(&format!("run {options} ./absent")).end();
        assert_eq!(missing.status.code(), Some(127));
        assert_has(&missing.err, &["cannot run ./absent"]);
        assert_eq!(world.outboard(&format!("run {options} ./tmp")).end().status.code(), Some(126));
        assert_eq!(world.outboard(&format!("run {options} --gpus 2 true")).end().status.code(), Some(125));
    });
}

#[test]
fn signals_reach_the_program() {
    both_ways(|world, options| {
        let script = "for s in HUP INT USR1; do trap \"echo $s\" $s; done; trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
        let mut program = shell(world, options, script).start();
        assert_eq!(program.line(), "ready");
        for (sent, name) in [(Signal::HUP, "HUP"), (Signal::INT, "INT"), (Signal::USR1, "USR1")] {
            signal(program.pid(), sent);
            assert_eq!(program.line(), name);
        }
        signal(program.pid(), Signal::TERM);
        assert_eq!(program.wait().status.code(), Some(7));
    });
}

#[test]
fn the_program_has_the_terminal_and_keeps_its_gpu_through_ctrl_c() {
    use rustix::pty::{self, OpenptFlags};
    both_ways(|world, options| {
        let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&terminal).unwrap();
        let inside =
            pty::ioctl_tiocgptpeer(&terminal, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        let script = r#"trap 'echo; echo caught' INT; test -t 0 && echo ready; read line; "$0" check; read line; echo "got $line""#;
        let mut command = shell(world, options, script);
        command.stdin(inside.try_clone().unwrap()).stdout(inside);
        let take_terminal =
            || Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?);
        // SAFETY: the closure makes two system calls, and does not allocate.
        let mut child = unsafe { command.pre_exec(take_terminal) }.spawn().unwrap();
        drop(command);
        let mut keyboard = File::from(terminal);
        let screen = lines_of(keyboard.try_clone().unwrap());
        let next = || screen.recv_timeout(PATIENCE).unwrap();
        assert_eq!(next(), "ready");
        eventually("it reads", || {
            [child.id()].into_iter().chain(children_of(child.id())).all(|pid| status_of(pid, "State").starts_with('S'))
        });
        keyboard.write_all(b"\x03").unwrap();
        assert_eq!([next(), next()][1], "caught");
        // Shells differ on whether a signal ends a read.
        keyboard.write_all(b"word\nword\n").unwrap();
        let rest: Vec<_> =
            std::iter::from_fn(|| screen.recv_timeout(PATIENCE).ok()).filter(|line| line != "word").collect();
        assert_eq!(rest, ["ok", "ok", "got word"]);
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn a_private_server_ends_with_run_even_on_kill_9() {
    let world = World::new();
    for killed in [false, true] {
        let mut run = world.client("--simulate 1 --gpu-memory 256M");
        assert!(run.ask("memory").ends_with(" 256 ok"));
        let mut family = children_of(run.pid());
        family.extend(family.clone().into_iter().flat_map(children_of));
        assert!(family.len() >= 3, "a program, a server and a worker");
        let all_gone =
            || !family.iter().any(|&pid| is_running(pid)) && fs::read_dir(world.path("tmp")).unwrap().count() == 0;
        if killed {
            signal(run.pid(), Signal::KILL);
            eventually("nothing is left", all_gone);
        } else {
            assert!(run.finish().status.success() && all_gone());
        }
    }
}

#[test]
fn descendants_see_the_gpus_that_run_chose() {
    let world = World::new();
    let server = world.serve("s", "--simulate 4");
    let (options, all) = (format!("--server {}", server.unix), uuids_listed(&server.gpus()));
    let _busy = world.client(&options);
    let script = r#"cd /; "$0" ids; HOME=/nowhere sh -c '"$0" ids' "$0"; CUDA_VISIBLE_DEVICES=1 "$0" ids"#;
    let seen = uuids_seen(&shell(&world, "--server unix:s/outboard.sock --gpus 2", script).ok());
    assert_eq!(seen, [1, 2, 1, 2, 2].map(|index| all[index].clone()));
    let private = world.run("--simulate 2 --gpus all", "ids").env("CUDA_VISIBLE_DEVICES", "1").ok();
    assert_eq!(uuids_seen(&private), uuids_seen(&world.run("--simulate 2 --gpus all", "ids").ok())[1..]);
}

#[test]
fn programs_that_start_together_get_different_gpus() {
    let world = World::new();
    let server = world.serve("s", "--simulate 4");
    let start = |_| shell(&world, &format!("--server {}", server.unix), "echo $OUTBOARD_DEVICES; read line").start();
    let mut programs: Vec<_> = (0..4).map(start).collect();
    let mut chosen: Vec<_> = programs.iter_mut().map(Running::line).collect();
    chosen.sort();
    assert_eq!(chosen, [0, 1, 2, 3].map(|gpu| format!("{}#{gpu}", server.unix)));
}

#[test]
fn stats_adds_up_the_processes() {
    let world = World::new();
    let stats = |script: &str| {
        let ended = shell(&world, "--simulate 1 --stats", script).end();
        assert_eq!(ended.status.code(), Some(3));
        assert_has(&ended.err, &["\noutboard: wait: call=cuMemcpyDtoH"]);
        let words = ended.err.lines().next().unwrap().strip_prefix("outboard: stats: ").unwrap().split(' ');
        let pairs = words.map(|word| word.split_once('=').unwrap());
        pairs.map(|(key, value)| (key.to_owned(), value.parse().unwrap())).collect::<HashMap<String, u64>>()
    };
    let (one, two) = (stats(r#""$0" check; exit 3"#), stats(r#""$0" check; "$0" check; exit 3"#));
    assert_eq!((one["processes"], two["processes"], two["calls"]), (1, 2, 2 * one["calls"]));
    assert!(one["round_trips"] > 0 && one["sent_bytes"] > 16_384 && one["received_bytes"] > 16_384, "{one:?}");
    assert_eq!(fs::read_dir(world.path("tmp")).unwrap().count(), 0);
}

#[test]
fn keep_is_granted_up_to_the_servers_limit() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --max-keep 10m");
    let address = server.token("ada");
    let clients = ["", "--keep 5m", "--keep 2h"].map(|keep| world.client(&format!("--server {address} {keep}")));
    assert_eq!(
        server.sessions().iter().map(|it| it["keep_seconds"].as_u64().unwrap()).collect::<Vec<_>>(),
        [600, 300, 600]
    );
    assert_eq!(clients[1].errors(), "");
    assert_has(&clients[2].errors(), &["at most 10m", "--max-keep"]);
}

#[test]
fn the_log_shows_connections_on_both_sides_and_no_token() {
    let world = World::new();
    let server =
        world.started("s", world.outboard("serve --simulate 1 --listen 127.0.0.1:0").env("OUTBOARD_LOG", "trace"));
    let address = server.token("ada");
    let mut command = world.run(&format!("--server {address}"), "check");
    let client = command.env("OUTBOARD_LOG", "trace").end().err;
    assert_has(&client, &[&format!("connected to {}", server.endpoint), "opened session", "cuMemcpyDtoH"]);
    assert_has(&server.process.errors(), &["ada connected from 127.0.0.1:", " worker "]);
    for log in [client, server.process.errors()] {
        assert!(log.lines().all(|line| line.starts_with("outboard: ")) && !log.contains(token_of(&address)), "{log}");
    }
}

#[test]
fn a_damaged_or_unusable_cache_costs_nothing() {
    let world = World::new();
    let script = r#""$0" check; echo $LD_LIBRARY_PATH"#;
    let folder = |cache: &str| {
        let out = shell(&world, "--simulate 1", script).env("OUTBOARD_CACHE_DIR", world.path(cache)).ok();
        out.strip_prefix("ok\nok\n").unwrap().trim_end().to_owned()
    };
    let first = folder("cache");
    fs::write(format!("{first}/libcuda.so.1"), "damaged").unwrap();
    assert_eq!(folder("cache"), first);
    assert!(folder("a:b").starts_with(&world.path("tmp")));
}
