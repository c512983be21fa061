//! `jobs`, and the file behind it.

use serde_json::json;

use crate::support::*;

fn sql(world: &World, statement: &str) -> String {
    let program = "import sqlite3, sys; print(sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchall())";
    world.command("python3").args(["-c", program, ".local/state/outboard/jobs/jobs.sqlite", statement]).ok()
}

#[test]
fn each_tasks_state_gpu_time_status_error_and_log_are_shown() {
    let world = World::new();
    let [server] = world.pool(["--simulate 1"]);
    let script = "echo out $1; echo err $1 >&2; case $1 in bad) exit 3 ;; slow) echo > slow; await go ;; esac";
    let map = world.map("", script, "good bad slow late").start();
    world.await_lines("slow", 1);
    assert_eq!(world.column("state"), ["succeeded", "failed", "running", "pending"]);
    eventually("a running task's log can be read", || world.outboard("jobs log last 3").ok() == "out slow\n");
    let listed = world.outboard("jobs --json").json()["jobs"][0].clone();
    assert_eq!(listed["counts"], json!({ "pending": 1, "running": 1, "succeeded": 1, "failed": 1 }));
    assert_eq!([&listed["state"], &listed["kind"], &listed["command"][0]], ["running", "map", "sh"]);
    world.write("go", "");
    map.finish();

    let bad = &world.tasks()[1];
    let gpu = json!({ "server": server.endpoint, "index": 0, "name": "Simulated GPU" });
    let fields = ["input", "gpu", "exit_status", "error", "stdout", "stderr"].map(|field| bad[field].clone());
    assert_eq!(json!(fields), json!([["bad"], gpu, 3, "exit status 3", "out bad\n", "err bad\n"]));
    assert!(bad["seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(std::fs::read_to_string(bad["stderr_file"].as_str().unwrap()).unwrap(), "err bad\n");
    let row = world.outboard("jobs show 1").ok().lines().nth(2).unwrap().to_owned();
    assert_has(&row, &["2", "bad", "failed", &format!("{}#0 (Simulated GPU)", server.endpoint), "exit status 3"]);
    let row =
        world.outboard("jobs").ok().lines().nth(1).unwrap().split_whitespace().map(String::from).collect::<Vec<_>>();
    assert_eq!([&row[..3], &row[4..9]].concat(), ["1", "map", "failed", "0", "0", "3", "1", "sh"]);
    let Ended { out, err, .. } = world.outboard("jobs log 1 2").end();
    assert_eq!([out, err], ["out bad\n", "err bad\n"]);
    assert_eq!(world.outboard("jobs log").ok(), "out good\nout bad\nout slow\nout late\n");
    assert_has(&world.outboard("jobs log 1 5").error(), &["job 1 has no task 5"]);

    world.outboard("jobs remove 1").ok();
    assert!(!std::path::Path::new(bad["stderr_file"].as_str().unwrap()).exists());
    assert_has(&world.outboard("jobs show 1").error(), &["there is no job 1"]);
    assert_has(&world.outboard("jobs show").error(), &["there are no jobs"]);
    assert_eq!(world.outboard("map --json -- true ::: a").json()["id"], 2);
}

#[test]
fn records_are_sqlite_with_a_format_and_hold_no_token() {
    let world = World::new();
    let server = world.serve("server", "--simulate 1");
    let address = server.token("ada");
    world.outboard(&format!("map --server {address} -- true ::: a")).ok();
    assert_eq!(sql(&world, "PRAGMA user_version"), "[(1,)]\n");
    assert_eq!(sql(&world, "SELECT job, number, state, exit_status FROM tasks"), "[(1, 1, 'succeeded', 0)]\n");
    assert_eq!(world.command("grep").args(["-rqFe", token_of(&address), ".local"]).end().status.code(), Some(1));
    assert_eq!(world.outboard("jobs --json").env("OUTBOARD_JOBS_DIR", "other").json()["jobs"], json!([]));

    sql(&world, "PRAGMA user_version = 2");
    assert_has(&world.outboard("jobs").error(), &["format 2", "upgrade"]);
    world.write("other/jobs.sqlite", "This is not a database, and is not to be overwritten.");
    assert_has(
        &world.outboard("jobs").env("OUTBOARD_JOBS_DIR", "other").error(),
        &["other/jobs.sqlite", "not a database"],
    );
    assert_eq!(world.lines("other/jobs.sqlite").len(), 1);
}

#[test]
fn the_first_releases_records_open_whole_and_resume() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    std::fs::create_dir_all(world.path(".local/state/outboard/jobs/1")).unwrap();
    let folder = world.path("");
    let script = format!(
        "CREATE TABLE jobs (
             id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, command BLOB NOT NULL, marker TEXT,
             folder BLOB NOT NULL, inputs_hash TEXT NOT NULL, created REAL NOT NULL);
         CREATE TABLE tasks (
             job INTEGER NOT NULL, number INTEGER NOT NULL, input BLOB NOT NULL, state TEXT NOT NULL DEFAULT 'pending',
             attempts INTEGER NOT NULL DEFAULT 0, server TEXT, gpu INTEGER, gpu_name TEXT, started REAL, seconds REAL,
             exit_status INTEGER, error TEXT, PRIMARY KEY (job, number)) WITHOUT ROWID;
         INSERT INTO jobs VALUES (1, 'map', x'6563686f00', NULL, CAST('{folder}' AS BLOB), '', 5);
         INSERT INTO tasks VALUES (1, 1, x'6100', 'succeeded', 2, 'host:1', 3, 'H100', 6, 1.5, 0, NULL),
                                  (1, 2, x'6200', 'failed', 1, 'host:1', 0, 'H100', 7, 2.5, 9, 'exit status 9');
         PRAGMA user_version = 1; PRAGMA journal_mode = WAL;"
    );
    let program = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    world.command("python3").args(["-c", program, ".local/state/outboard/jobs/jobs.sqlite", &script]).ok();
    world.write(".local/state/outboard/jobs/1/1.out", "kept\n");

    let fields = ["input", "state", "attempts", "started", "seconds", "exit_status", "error", "stdout"];
    assert_eq!(
        json!(fields.map(|field| world.column(field))),
        json!([
            [["a"], ["b"]],
            ["succeeded", "failed"],
            [2, 1],
            [6.0, 7.0],
            [1.5, 2.5],
            [0, 9],
            [null, "exit status 9"],
            ["kept\n", ""]
        ])
    );
    assert_eq!(world.column("gpu")[0], json!({ "server": "host:1", "index": 3, "name": "H100" }));
    assert_eq!(world.outboard("map --resume=1").ok(), "kept\nb\n");
    assert_eq!(sql(&world, "PRAGMA user_version"), "[(1,)]\n");
}

#[test]
fn jobs_that_start_together_share_the_records() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let maps: Vec<_> = (0..4).map(|_| world.map("", "true", &"x ".repeat(20)).start()).collect();
    assert!(maps.into_iter().all(|map| map.finish().status.success()));
    assert_eq!(sql(&world, "SELECT count(DISTINCT job), count(*) FROM tasks WHERE state = 'succeeded'"), "[(4, 80)]\n");
}
