//! `map`: where tasks run, their output, limits and retries.

use serde_json::json;

use crate::support::*;

#[test]
fn a_faster_gpu_takes_more_tasks() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let script = "case $OUTBOARD_DEVICES in *#0) await done6 ;; esac; touch done$1";
    world.map("", script, "1 2 3 4 5 6").ok();
    assert_eq!(world.column("gpu").iter().map(|gpu| gpu["index"].clone()).collect::<Vec<_>>(), [0, 1, 1, 1, 1, 1]);
}

#[test]
fn tasks_share_a_gpu_only_if_asked() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    for (options, expected) in
        [("", &[0, 1][..]), ("--per-gpu 3", &[0, 1, 0, 1, 0, 1]), ("--per-gpu 3 -j 3", &[0, 1, 0])]
    {
        let gate = format!("go{}", expected.len());
        let map = world.map(options, &format!("echo >> {gate}.started; await {gate}"), "1 2 3 4 5 6 7").start();
        world.await_lines(&format!("{gate}.started"), expected.len());
        let running = world.tasks().into_iter().filter(|task| task["state"] == "running");
        assert_eq!(running.map(|task| task["gpu"]["index"].clone()).collect::<Vec<_>>(), expected);
        world.write(&gate, "");
        assert!(map.finish().status.success());
    }
}

#[test]
fn output_is_kept_apart_by_task() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    // The first task cannot end before the third starts, which is after the second has ended.
    let script = "echo $1 > /dev/stdout; echo e$1 >&2; \
                  case $1 in a) await c$RUN ;; c) touch c$RUN ;; esac; echo $1$1 > /dev/stdout";
    let run = |options: &str| world.map(options, script, "a b c").env("RUN", options.len().to_string()).end();
    let Ended { out, err, .. } = run("");
    assert!(["b\nbb\na\naa\nc\ncc\n", "b\nbb\nc\ncc\na\naa\n"].contains(&&*out), "{out}");
    assert_has(&err, &["ea\n", "eb\n", "ec\n", "job 1: 3 succeeded"]);
    assert_eq!(run("-k").out, "a\naa\nb\nbb\nc\ncc\n");
    assert_eq!(run("-k --tag").out, "a\ta\na\taa\nb\tb\nb\tbb\nc\tc\nc\tcc\n");

    let mut live = world.map("--line-buffer", "echo early; await go", "a").start();
    assert_eq!(live.line(), "early");
    world.write("go", "");
    assert_eq!(live.finish().out, "");
}

#[test]
fn large_binary_output_is_exact_and_a_reader_may_leave() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let bytes: Vec<u8> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    world.write("data", &bytes);
    let shell = |line: &str| world.command("sh").args(["-c", line, OUTBOARD]).ok();
    shell("$0 map -- cat ::: data data > both");
    assert!(std::fs::read(world.path("both")).unwrap() == [&bytes[..], &bytes].concat());
    assert_eq!(world.column("truncated"), [true, true]);
    assert_eq!(shell("{ $0 map -- cat ::: data data data; echo $? > status; } | true; cat status"), "0\n");
}

#[test]
fn failures_stop_nothing_and_are_counted() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let script = "case $1 in bad) exit 3 ;; crash) kill -KILL $$ ;; esac";
    let Ended { status, err, .. } = world.map("", script, "bad a crash b").end();
    assert_eq!(status.code(), Some(2));
    assert_has(
        &err,
        &["task 1 (bad) failed", "exit status 3", "killed by SIGKILL", "2 succeeded, 2 failed", "--resume"],
    );
    assert_eq!(world.column("exit_status"), [3, 0, 137, 0]);

    assert_eq!(world.map("--fail-fast", script, "a bad b").end().status.code(), Some(2));
    assert_eq!(world.column("state"), ["succeeded", "failed", "pending"]);
    assert_eq!(world.map("--per-gpu 4", "false", &"x ".repeat(256)).end().status.code(), Some(101));
    assert_eq!(world.outboard("map -- {} ::: true ./absent").end().status.code(), Some(1));
    assert_eq!(world.column("exit_status"), [0, 127]);
}

#[test]
fn a_time_limit_ends_a_task_that_ignores_the_signal_or_exits_with_zero() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let script = "case $1 in deaf) trap '' TERM ;; *) trap 'exit 0' TERM ;; esac; sleep 200 & echo $! >> pids; wait";
    assert_eq!(world.map("--timeout 2s", script, "deaf polite").end().status.code(), Some(2));
    assert_eq!(world.column("error"), ["ran past its time limit of 2s"; 2]);
    assert!(world.lines("pids").iter().all(|pid| !is_running(pid.parse().unwrap())));
}

#[test]
fn retries_go_to_another_gpu_and_only_the_last_attempt_is_printed() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let job =
        world.map("--retries 1 --json", "echo on ${OUTBOARD_DEVICES#*#}; [ ${OUTBOARD_DEVICES#*#} = 1 ]", "a").json();
    let task = &job["tasks"][0];
    assert_eq!([&task["attempts"], &task["stdout"], &task["error"]], [&json!(2), &json!("on 1\n"), &json!(null)]);
    let ended = world.map("--retries 2", "echo >> tries; wc -l < tries; false", "a").end();
    assert_eq!((ended.status.code(), &*ended.out), (Some(1), "3\n"));
}

#[test]
fn a_terminal_gets_a_progress_bar_with_the_time_left() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let on_terminal = |options: &str| {
        let map = world.map(options, "[ $1 != a ] || exit 1; sleep 1", "a b c");
        let mut python = world.command("python3");
        python.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", OUTBOARD]).args(map.get_args());
        python.env("TERM", "xterm").start().wait().out
    };
    assert_has(&on_terminal(""), &["2/3 done, 1 failed", "s left"]);
    assert!(!on_terminal("--no-progress").contains("left"));
}

/// For a task's script: fails unless 128 MiB can be allocated.
fn allocates() -> String {
    format!(r#"[ "$({} hold=128 | xargs)" = "ok ok" ]"#, puppet())
}

#[test]
fn a_full_gpu_fails_no_task_while_another_has_room() {
    for holder in ["ada2", "ada"] {
        let world = World::new();
        let [server] = world.pool(["--simulate 2 --gpu-memory 256M --swap 0"]);
        // Another tenant's program, or one of the sweep's own tenant.
        let options = if holder == "ada" { String::new() } else { format!("--server {}", server.token(holder)) };
        let mut holder = world.client(&options);
        assert_eq!(holder.ask("hold=240"), "ok");
        server.await_used_mib(240);
        let full = server.gpus().iter().position(|gpu| gpu["used_bytes"] != 0).unwrap();
        let Ended { status, out, err } =
            world.map("-k", &format!("{} && echo $1", allocates()), "1 2 3 4 5 6 7 8").end();
        assert_eq!((status.code(), &*out), (Some(0), "1\n2\n3\n4\n5\n6\n7\n8\n"), "{err}");
        assert_has(&err, &["other programs hold memory of its GPU; it will run again"]);
        assert!(world.column("gpu").iter().all(|gpu| gpu["index"] != full));

        // A task that fails where there is most room has failed.
        assert_eq!(world.map("", "false", "a b c d").end().status.code(), Some(4));
        assert!(world.column("attempts").iter().all(|attempts| attempts.as_u64().unwrap() <= 2));
    }
}

#[test]
fn a_task_that_fills_its_gpu_and_fails_does_not_run_again() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2 --gpu-memory 256M --swap 0"]);
    // The kill leaves the session, with its memory, on the server for a while.
    let script = format!(
        "{{ echo hold=200; sleep 200; }} | {} > held$1 & \
                          until [ \"$(xargs < held$1)\" = 'ok ok' ]; do sleep 0.02; done; kill -KILL $!; false",
        puppet()
    );
    assert_eq!(world.map("--timeout 80s", &script, "a").end().status.code(), Some(1));
    assert_eq!((world.column("attempts"), world.column("error")), (vec![json!(1)], vec![json!("exit status 1")]));
}

#[test]
fn a_gpu_that_fails_every_task_at_once_is_paused() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let script = "case $OUTBOARD_DEVICES in *#0) exit 1 ;; esac; await go";
    let map = world.map("", script, &"x ".repeat(20)).start();
    eventually("three tasks have failed", || map.errors().matches("failed on").count() >= 3);
    world.write("go", "");
    // Three at first, and one more after 2, 4 and 8 tasks of the other GPU at the earliest.
    assert!((3..=6).contains(&map.finish().status.code().unwrap()));
}
