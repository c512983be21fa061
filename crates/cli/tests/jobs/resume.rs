//! `map --resume`: which tasks run, what is printed, the options that are kept, and results that are out of date.

use std::fs;

use crate::support::*;

/// Notes each input in the file `ran`, and fails on `b` and `d` until the file `mended` exists.
const FAILS_UNTIL_MENDED: &str = "echo $1 >> ran; case $1 in b | d) [ -e mended ] || exit 1 ;; esac; echo result $1";

#[test]
fn inputs_are_known_by_value_and_jobs_by_command() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let script = "echo $OUTBOARD_TASK $1 | tee -a ran; [ $1 != b ] || [ -e mended ]";
    let first = world.map("--resume", script, "a b a").end();
    assert_eq!(first.out, "1 a\n2 b\n3 a\n");
    assert_has(&first.err, &["no earlier job"]);
    world.map("", script, "x y").ok();
    world.write("mended", "");
    world.write("ran", "");
    let second = world.map("--resume", script, "a b a").end();
    assert_eq!(second.out, "1 a\n3 a\n2 b\n");
    assert_has(&second.err, &["job 1: 1 succeeded, 2 had succeeded before"]);
    assert_eq!(world.map("--resume", script, "z y x y").ok(), "2 y\n1 x\n3 z\n4 y\n");
    assert_eq!(world.map("--resume", script, "z y x y").ok(), "3 z\n2 y\n1 x\n4 y\n");
    assert_eq!(world.lines("ran"), ["2 b", "3 z", "4 y"]);
    assert_eq!(world.map("", script, "x").ok(), "1 x\n");

    world.map("", "cat $1", "later").end();
    world.write("later", "found\n");
    assert_eq!(world.outboard("map --resume=4").current_dir("/").ok(), "found\n");
}

#[test]
fn the_output_is_that_of_a_sweep_that_never_failed() {
    for options in ["-k", "-k --tag", "--line-buffer", ""] {
        let world = World::new();
        let _pool = world.pool(["--simulate 2"]);
        let script = format!("{FAILS_UNTIL_MENDED}; echo note $1 >&2");
        assert_eq!(world.map(options, &script, "a b c d e").end().status.code(), Some(2));
        world.write("mended", "");
        world.write("ran", "");
        let resumed = world.map(&format!("{options} --resume"), &script, "a b c d e").end();
        assert_eq!(sorted(&world.lines("ran").join("\n")), ["b", "d"]);
        assert_has(&resumed.err, &["note a\n", "note b\n", "note e\n"]);
        let whole = world.map(options, &script, "a b c d e").ok();
        assert_eq!((sorted(&resumed.out), whole.lines().count()), (sorted(&whole), 5));
        assert!(!options.contains("-k") || resumed.out == whole, "{}", resumed.out);
    }
}

#[test]
fn a_job_keeps_its_options_until_they_are_given_anew() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let script = "[ $1 = quick -o -e mended ] || sleep 200; echo $1";
    world.map("--timeout 1s --retries 1 --tag -k", script, "slow").end();
    for mut resume in [world.outboard("map --resume=1"), world.map("--resume", script, "slow")] {
        let Ended { status, err, .. } = resume.end();
        assert_eq!(status.code(), Some(1));
        assert_has(&err, &["keeps its options", "--timeout=1s"]);
        assert_eq!(world.column("error"), ["ran past its time limit of 1s"]);
    }
    assert_eq!(world.column("attempts"), [6]);

    // What is given anew holds from then on, also in place of an option that it excludes.
    world.outboard("map --resume=1 --timeout 2s --retries 0 --line-buffer").end();
    world.outboard("map --resume=1").end();
    assert_eq!(world.column("attempts"), [8]);
    assert_eq!(world.column("error"), ["ran past its time limit of 2s"]);
    world.write("mended", "");
    assert_eq!(world.outboard("map --resume=1 --timeout 80s").ok(), "slow\tslow\n");
    assert_eq!(world.outboard("map --resume=1 --new-options").ok(), "slow\n");
}

#[test]
fn a_job_stays_on_the_servers_that_it_was_given() {
    let world = World::new();
    let [_first, second] = world.pool(["--simulate 1", "--simulate 1"]);
    let unsaved = world.serve("unsaved", "--simulate 1");
    let address = unsaved.token("ada");
    let script = "[ -e mended ] && echo $OUTBOARD_DEVICES";
    for target in [&format!("--server {}", second.endpoint), "--state-dir unsaved", &format!("--server {address}")] {
        world.map(target, script, "a b").end();
    }
    world.write("mended", "");
    let resume = |job: u32| world.outboard(&format!("map --resume={job}"));
    assert_eq!(resume(1).ok(), format!("{}#0\n", second.endpoint).repeat(2));
    assert_eq!(resume(2).current_dir("/").ok(), format!("{}#0\n", unsaved.unix).repeat(2));
    assert_has(&resume(3).error(), &[&unsaved.endpoint, "--server"]);
    assert_eq!(resume(3).args(["--server", &address]).ok(), format!("{}#0\n", unsaved.endpoint).repeat(2));
}

#[test]
fn results_of_a_program_that_has_changed_are_not_reused_unasked() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let set_version = |version: u32| {
        world.write("solve.sh", format!("[ $1 = a -o -e mended ] && echo version {version} of $1\n"));
    };
    let map = |options: &str| world.outboard(&format!("map -k {options} -- sh solve.sh ::: a b"));
    set_version(1);
    map("").end();
    set_version(1);
    assert_eq!(map("--resume").end().out, "version 1 of a\n");

    set_version(2);
    world.write("mended", "");
    for mut resume in [map("--resume"), world.outboard("map --resume=1")] {
        let Ended { status, out, err } = resume.end();
        assert_eq!((status.code(), &*out), (Some(125), ""));
        assert_has(&err, &["solve.sh changed", "--if-changed=rerun", "--if-changed=keep"]);
    }
    assert_eq!(world.column("stdout"), ["version 1 of a\n", ""]);
    assert_eq!(map("--resume --if-changed=keep").ok(), "version 1 of a\nversion 2 of b\n");
    assert_eq!(map("--resume").ok(), "version 1 of a\nversion 2 of b\n");
    set_version(3);
    assert_eq!(map("--resume --if-changed=rerun").ok(), "version 3 of a\nversion 3 of b\n");
}

#[test]
fn a_program_that_has_no_results_yet_may_change() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    world.write("solve.sh", "exit 1");
    world.outboard("map -- sh solve.sh ::: a").end();
    world.write("solve.sh", "echo $1");
    assert_eq!(world.outboard("map --resume=1").ok(), "a\n");
}

#[test]
fn a_program_is_its_binary_scripts_modules_libraries_and_configuration() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    fs::create_dir_all(world.path("my code/layers")).unwrap();
    for (name, text) in [
        ("my code/run.sh", r#"./solver && python3 "$(dirname "$0")/train.py" && echo $2 >> results.csv"#),
        ("my code/train.py", "import os, model\nopen('metrics.json', 'a').write('1')\n"),
        ("my code/model.py", "from layers import dense\n"),
        ("my code/layers/__init__.py", ""),
        ("my code/layers/dense.py", "from .shapes import *\n"),
        ("my code/layers/shapes.py", ""),
        ("my code/plot.py", "pass"),
        ("settings.json", "{}"),
        ("results.csv", "input\n"),
        ("metrics.json", "0"),
        ("value.c", "int value(void) { return 0; }"),
        ("solver.c", "int value(void); int main() { return value(); }"),
    ] {
        world.write(name, text);
    }
    let compile = "cc -shared -fPIC value.c -o libvalue.so && cc solver.c -L. -lvalue -Wl,-rpath,. -o solver";
    world.command("sh").args(["-c", compile]).ok();
    world
        .outboard("map -- sh")
        .args(["my code/run.sh", "--config=settings.json", "{}", "results.csv", ":::", "a"])
        .ok();
    let change = |name: &str| world.write(name, [fs::read(world.path(name)).unwrap(), b"\n".into()].concat());

    change("my code/plot.py");
    world.outboard("map --resume=1").ok();
    let sources = ["run.sh", "train.py", "model.py", "layers/__init__.py", "layers/shapes.py"];
    let others = ["settings.json", "solver", "libvalue.so"].map(String::from);
    for name in sources.map(|name| format!("my code/{name}")).into_iter().chain(others) {
        change(&name);
        assert_has(&world.outboard("map --resume=1").error(), &[&format!("outboard: {name} changed")]);
        world.outboard("map --resume=1 --if-changed=keep").ok();
    }
    assert_eq!(world.lines("results.csv"), ["input", "a"]);
}

#[test]
fn a_changed_input_file_or_a_lost_log_outdates_only_its_task() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    for name in ["a", "b", "c", "d"] {
        world.write(name, format!("first {name}\n"));
    }
    // A task may rewrite its input, and the user may delete one that is done.
    let map = |options: &str| world.map(options, "echo $1 >> ran; cat $1; echo seen >> $1", "a b c d");
    map("-k").ok();
    fs::remove_file(world.path("d")).unwrap();
    map("--resume").ok();

    world.write("b", "second b\n");
    fs::remove_file(world.column("stdout_file")[2].as_str().unwrap()).unwrap();
    assert_has(&map("--resume").end().err, &["b, the saved output of task 3 changed after 2 of"]);
    assert_eq!(map("--resume --if-changed=rerun").ok(), "first a\nsecond b\nfirst c\nseen\nfirst d\n");
    assert_eq!(world.lines("ran"), ["a", "b", "c", "d", "b", "c"]);
}
