//! Jobs in the background, and waiting for and cancelling jobs.

use serde_json::Value;

use crate::support::*;

/// Notes the task's process, and waits unless its input is `quick`.
const HOLDS: &str = "[ $1 = quick ] || { echo $$ >> pids; await go; }; echo $1";

/// Cancels the last job when a test ends, so that a failed test leaves no job running.
struct Cancelling<'a>(&'a World);

impl Drop for Cancelling<'_> {
    fn drop(&mut self) {
        let _ = self.0.outboard("jobs cancel").output();
    }
}

fn state(world: &World) -> Value {
    world.outboard("jobs show --json").json()["state"].clone()
}

fn task_pids(world: &World) -> Vec<u32> {
    world.lines("pids").iter().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn a_detached_job_outlives_its_terminal_and_wait_reports_it() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let _cancelling = Cancelling(&world);
    // `$(...)` returns only when the job has let go of the pipe, and the hang-up reaches the shell's whole group.
    let line = r#"job=$(printf 'a\nbad\nc\n' | "$0" map --detach -- sh -c "$1" sh {} 2>&1); echo "$job"; kill -HUP 0"#;
    let script = r#"until [ -e go ] || [ $((n += 1)) -gt 4000 ]; do sleep 0.02; done; echo $1 $WORD; [ $1 != bad ]"#;
    let started = world.command("sh").args(["-c", line, OUTBOARD, script]).env("WORD", "kept").end();
    assert_has(&started.out, &["1\noutboard: job 1 runs in the background"]);
    eventually("two tasks run", || world.column("state") == ["running", "running", "pending"]);

    let mut wait = world.outboard("jobs wait 1").start();
    let interrupted = world.outboard("jobs wait").start();
    signal(interrupted.pid(), Signal::INT);
    interrupted.wait();
    assert_eq!(state(&world), "running");
    assert!(!wait.has_ended());
    world.write("go", "");
    let Ended { status, out, err } = wait.finish();
    assert_eq!((status.code(), &*out), (Some(1), ""));
    assert_has(&err, &["task 2 (bad) failed on", "job 1: 2 succeeded, 1 failed", "--resume=1"]);
    assert_eq!(world.outboard("jobs log").ok(), "a kept\nbad kept\nc kept\n");
    assert_eq!(world.outboard("jobs wait").end().status.code(), Some(1));
}

#[test]
fn a_job_that_cannot_start_fails_before_it_detaches() {
    let world = World::new();
    let no_pool = world.outboard("map --detach -- true ::: a").end();
    assert_eq!((no_pool.status.code(), &*no_pool.out), (Some(125), ""));
    assert_has(&no_pool.err, &["your pool is empty"]);
    let _pool = world.pool(["--simulate 1"]);
    assert_has(&world.outboard("map --detach -- ./missing ::: a").error(), &["cannot find the program"]);
    assert_eq!(world.outboard("map --detach --json -- true ::: a").end().status.code(), Some(2));
    assert_has(&world.outboard("jobs wait").error(), &["there are no jobs"]);
    assert_has(&world.outboard("jobs cancel 7").error(), &["there is no job 7"]);
}

#[test]
fn a_cancelled_job_keeps_its_results_and_can_be_resumed() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let _cancelling = Cancelling(&world);
    assert_eq!(world.map("--detach -k", HOLDS, "quick a b c").ok(), "1\n");
    world.await_lines("pids", 2);
    let cancelled = world.outboard("jobs cancel").end();
    assert!(cancelled.status.success());
    assert_has(&cancelled.err, &["job 1 was cancelled: 1 succeeded, 3 unfinished"]);
    assert!(!task_pids(&world).into_iter().any(is_running));
    assert_eq!(state(&world), "cancelled");
    assert_eq!(world.column("state"), ["succeeded", "pending", "pending", "pending"]);
    assert_eq!(world.outboard("jobs wait").end().status.code(), Some(3));
    assert_has(&world.outboard("jobs cancel").end().err, &["job 1 is not running"]);

    // Neither the request to cancel nor `--detach` carries over to the next run.
    let resumed = world.outboard("map --resume=1").start();
    world.await_lines("pids", 4);
    world.write("go", "");
    assert_eq!(resumed.finish().out, "quick\na\nb\nc\n");
    assert_eq!(world.outboard("jobs wait").end().err, "outboard: job 1: 4 succeeded\n");
}

#[test]
fn cancel_stops_only_the_named_job_also_in_the_foreground() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let _cancelling = Cancelling(&world);
    let map = world.map("-j 1", HOLDS, "a b").start();
    world.await_lines("pids", 1);
    assert_eq!(world.script("each --detach", "echo $$ >> pids; await go; echo $RANK").ok(), "2\n");
    world.await_lines("pids", 3);
    world.outboard("jobs cancel 1").ok();
    let Ended { status, err, .. } = map.finish();
    assert_eq!(status.code(), Some(2));
    assert_has(&err, &["cancelled; ending the tasks", "2 unfinished"]);
    world.write("go", "");
    world.outboard("jobs wait 2").ok();
    assert_eq!(world.column("stdout"), ["0\n", "1\n"]);
}

#[test]
fn wait_returns_when_a_detached_job_is_killed() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let _cancelling = Cancelling(&world);
    world.map("--detach", HOLDS, "quick a").ok();
    world.await_lines("pids", 1);
    let wait = world.outboard("jobs wait").start();
    let parent = |pid: u32| status_of(pid, "PPid").parse().unwrap();
    let task = task_pids(&world)[0];
    let executor = parent(task);
    signal(parent(executor), Signal::KILL);
    assert_eq!(wait.finish().status.code(), Some(1));
    assert!(!is_running(task));
    assert_eq!(state(&world), "unfinished");
}
