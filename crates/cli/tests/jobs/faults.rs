//! Lost servers, and a command that is interrupted or killed.

use std::os::unix::process::ExitStatusExt;

use crate::support::*;

/// Leaves a child, and a grandchild in a session of its own.
const SPAWNS: &str = "[ $1 = quick ] || [ -e again ] || \
                      { (setsid sleep 200 & echo $! >> pids); sleep 200 & echo $! >> pids; echo $$ >> pids; wait; }; echo $1";

fn all_gone(world: &World) -> bool {
    world.lines("pids").iter().all(|pid| !is_running(pid.parse().unwrap()))
}

#[test]
fn no_task_outlives_the_command_and_no_result_is_lost() {
    for how in [Signal::INT, Signal::TERM, Signal::HUP, Signal::KILL] {
        let world = World::new();
        let _pool = world.pool(["--simulate 2"]);
        let map = world.map("", SPAWNS, "quick a b c").start();
        world.await_lines("pids", 6);
        assert_has(&world.map("--resume", SPAWNS, "quick a b c").error(), &["job 1 is still running"]);
        assert_has(&world.outboard("jobs remove 1").error(), &["job 1 is still running"]);
        // The whole group, as a terminal or `timeout` would.
        rustix::process::kill_process_group(rustix::process::Pid::from_raw(map.pid() as i32).unwrap(), how).unwrap();
        let ended = map.wait();
        assert_eq!(ended.status.signal(), Some(how.as_raw()));
        if [Signal::INT, Signal::TERM].contains(&how) {
            assert!(all_gone(&world));
            assert_has(&ended.err, &["1 succeeded, 3 unfinished"]);
        }
        eventually("the tasks are gone", || all_gone(&world));
        assert_eq!(world.column("state"), ["succeeded", "pending", "pending", "pending"]);
        world.write("again", "");
        assert_eq!(world.map("--resume -k", SPAWNS, "quick a b c").ok(), "quick\na\nb\nc\n");
    }
}

#[test]
fn a_success_that_the_command_never_heard_of_is_kept() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let script = "echo $$ >> pids; await go; echo $1";
    let map = world.map("", script, "a b").start();
    world.await_lines("pids", 1);
    signal(map.pid(), Signal::STOP);
    world.write("go", "");
    eventually("the task has ended", || all_gone(&world));
    signal(map.pid(), Signal::KILL);
    map.wait();
    assert_eq!(world.map("--resume", script, "a b").ok(), "a\nb\n");
    assert_eq!(world.lines("pids").len(), 2);
    assert_eq!(world.column("stdout"), ["a\n", "b\n"]);
}

#[test]
fn what_a_task_leaves_running_ends_with_it() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    assert_eq!(world.map("", "setsid sleep 200 & echo $! >> pids; echo $1", "a").ok(), "a\n");
    assert!(all_gone(&world));
}

#[test]
fn a_killed_executor_fails_its_task_only() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let ended = world.map("", "[ $1 = b ] || { echo $$ >> pids; kill -KILL $PPID; exec sleep 200; }", "a b").end();
    assert_eq!((ended.status.code(), world.column("state")), (Some(1), vec!["failed".into(), "succeeded".into()]));
    eventually("the task is gone", || all_gone(&world));
}

#[test]
fn a_hanging_task_of_a_lost_server_goes_to_another() {
    let world = World::new();
    let [doomed, other] = world.pool(["--simulate 1", "--simulate 1"]);
    let script = format!("echo $$ >> pids; [ $OUTBOARD_DEVICES = {}#0 ] || sleep 200", other.endpoint);
    let map = world.map("--lost-after 1s", &script, "a b").start();
    world.await_lines("pids", 2);
    drop(doomed);
    let Ended { status, err, .. } = map.finish();
    assert!(status.success(), "{err}");
    assert_has(&err, &["lost a server", "its server was lost; it will run again"]);
    assert!(world.column("gpu").iter().all(|gpu| gpu["server"] == *other.endpoint));
}

#[test]
fn a_server_that_drains_gets_no_tasks_until_it_is_back() {
    let world = World::new();
    let [server] = world.pool(["--simulate 1"]);
    let map = world.map("", "echo >> started; await go", "a b").start();
    world.await_lines("started", 1);
    let drain = server.outboard("drain").start();
    eventually("the drain is seen", || map.errors().contains("is draining"));
    world.write("go", "");
    eventually("only the first has run", || world.column("state") == ["succeeded", "pending"]);
    drop(drain);
    server.outboard("drain --cancel").ok();
    assert_has(&map.finish().err, &["is back", "2 succeeded"]);
}

#[test]
fn with_every_server_lost_it_ends_and_can_be_resumed() {
    let world = World::new();
    let [server] = world.pool(["--simulate 1"]);
    let map = world.map("--lost-after 1s", "echo >> started; await never", "a b").start();
    world.await_lines("started", 1);
    drop(server);
    let Ended { status, err, .. } = map.finish();
    assert_eq!(status.code(), Some(2));
    assert_has(&err, &["no server has taken tasks", "2 unfinished", "--resume"]);
}

#[test]
fn a_sweep_survives_the_death_of_a_server_and_then_its_own() {
    let world = World::new();
    let [_a, doomed, _c] = world.mixed_pool();
    world.write("probe.cu", include_str!("probe.cu"));
    world.build("probe.cu").ok();
    let inputs: String = (1..=24).map(|input| format!("{input} ")).collect();
    // Tasks 9 to 12 hold one GPU each while the server dies, and the last six wait for the command's death.
    // Those between wait until the lost task is back in the queue, or the last six would take every GPU before it.
    let script = "echo $1 >> ran; [ $1 -le 8 ] || { echo >> held; await lost; }; [ $1 -le 12 ] || await queued; \
                  [ $1 -le 18 ] || await killed; ./probe $1";
    let map = world.map("", script, &inputs).start();
    world.await_lines("held", 4);
    let endpoint = doomed.endpoint.clone();
    drop(doomed);
    world.write("lost", "");
    eventually("the lost task is to run again", || map.errors().contains("it will run again"));
    world.write("queued", "");
    let succeeded = || world.tasks().into_iter().filter(|task| task["state"] == "succeeded").collect::<Vec<_>>();
    eventually("18 tasks have succeeded", || succeeded().len() == 18);
    assert_has(&map.errors(), &[&format!("failed on {endpoint}#0"), "its server was lost; it will run again"]);
    signal(map.pid(), Signal::KILL);
    map.wait();

    let before = succeeded();
    let mut resumed = world.map("--resume", script, &inputs);
    world.write("ran", "");
    let resumed = resumed.start();
    world.await_lines("ran", 1);
    world.write("killed", "");
    assert!(resumed.finish().status.success());
    assert_eq!(sorted(&world.lines("ran").join("\n")), ["19", "20", "21", "22", "23", "24"]);
    let after = succeeded();
    assert_eq!((after.len(), &after[..18]), (24, &before[..]));
    for (input, task) in (1..).zip(after) {
        let arch = if task["gpu"]["server"] == *endpoint { 800 } else { 900 };
        assert_eq!(task["stdout"], format!("{arch} 1 {}\n", input * input));
    }
}
