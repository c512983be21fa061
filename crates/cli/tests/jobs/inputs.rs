//! Where `map` takes its inputs from, and that they arrive unchanged.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn inputs_arrive_exactly_as_typed() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let inputs: [&[u8]; 14] = [
        b"two words",
        b" padded ",
        b"it's \"so\"",
        b"$(touch pwned)",
        b"`touch pwned`; x",
        b"*",
        b"a\\nb",
        b"a\nb",
        b"",
        b"--help",
        b"--",
        b"{} {#}",
        "größe".as_bytes(),
        b"\xff\xfe",
    ];
    let mut map = world.script("map", r#"printf %s "${1}" > got$OUTBOARD_TASK; [ $# = 1 ]"#);
    map.args(["sh", "{}", ":::"]).args(inputs.map(OsStr::from_bytes)).ok();
    for (number, input) in (1..).zip(inputs) {
        assert_eq!(std::fs::read(world.path(&format!("got{number}"))).unwrap(), input);
    }
    assert!(!std::path::Path::new(&world.path("pwned")).exists());
    assert_has(&map.end().err, &["14 succeeded"]);
}

#[test]
fn files_give_the_same_tasks_however_they_were_saved() {
    let world = World::new();
    let _pool = world.pool(["--simulate 2"]);
    let utf16 = |bytes: fn(u16) -> [u8; 2]| "\u{feff}a b\r\nç\r\n".encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let texts =
        ["a b\nç\n", "a b\nç", "a b\r\nç\r\n", "a b\rç\r", "\u{feff}a b\n\u{feff}ç\n", "\n\r\na b\n \t\n\nç\n\n"];
    for bytes in texts.map(Vec::from).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        world.write("list", &bytes);
        assert_eq!(world.outboard("map -k -a list -- printf <%s>").ok(), "<a b><ç>\n", "{bytes:?}");
    }
    assert_eq!(world.outboard("map -k -- printf <%s> :::: list").ok(), "<a b><ç>\n");
    world.write("list", "a\nb\0c\0");
    assert_eq!(world.outboard("map -k --null -a list -- printf <%s>").ok(), "<a\nb><c>\n");
    assert_has(&world.outboard("map -a list -- true").error(), &["list", "NUL", "--null"]);

    let mut map = world.outboard("map -k -- printf <%s>").start();
    map.say("\u{feff}x\r\n\ny");
    assert_eq!(map.finish().out, "<x><y>\n");
}

#[test]
fn a_list_in_an_encoding_that_would_have_to_be_guessed_is_refused() {
    let world = World::new();
    world.write("list", "one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert_has(&world.outboard("map --dry-run -a list -- echo").error(), &["list", "UTF-16", "save it as UTF-8"]);
    world.write("list", b"one\ncaf\xe9\n");
    assert_has(&world.outboard("map --dry-run -a list -- echo").error(), &["list", "line 2", "UTF-8", "--null"]);
}

#[test]
fn no_inputs_are_an_error() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    world.write("blank", "\u{feff}\r\n \n");
    for (arguments, source) in [
        ("-- true", "standard input"),
        ("--null -- true", "standard input"),
        ("--dry-run -a blank -- true", "blank"),
        ("-- true ::: a b :::: blank", "blank"),
    ] {
        let Ended { status, err, .. } = world.outboard(&format!("map {arguments}")).end();
        assert_eq!(status.code(), Some(125));
        assert_has(&err, &[&format!("no inputs in {source}")]);
    }
    assert_eq!(world.outboard("jobs --json").json()["jobs"], serde_json::json!([]));
}

#[test]
fn paired_files_stay_in_step() {
    let world = World::new();
    let pairs = |options: &str, names: &str, values: &str| {
        world.write("names", names);
        world.write("values", values);
        world.outboard(&format!("map --dry-run {options} -- {{1}}={{2}} :::: names ::::+ values"))
    };
    assert_eq!(pairs("", "a\n\nc\n\n\n", "1\r\n\r\n3").ok(), "a=1\nc=3\n");
    assert_has(&pairs("", "a\n\nc\nd\n", "1\n2\n\n4\n").error(), &["line 2 of names is blank"]);
    assert_has(&pairs("", "a\nb\n", "\n1\n2\n").error(), &["line 1 of values is blank"]);
    assert_has(&pairs("--null", "a\0\0c\0", "1\x002\0").error(), &["line 2 of names is blank"]);
    assert_has(&pairs("", "a\nb\nc\n", "1\n2\n").error(), &["3 and 2 inputs"]);
}

#[test]
fn an_option_among_the_inputs_is_refused() {
    let world = World::new();
    for (words, option) in [
        ("echo ::: a b --retries 2", "--retries"),
        ("-- echo ::: a --timeout=1s ::: b", "--timeout=1s"),
        ("-- echo :::: list --resume", "--resume"),
        ("-- echo ::: a -j4", "-j4"),
        ("-- echo ::: a -k", "-k"),
    ] {
        assert_has(&world.outboard(&format!("map {words}")).error(), &[&format!("{option} is an option of map")]);
    }
    let others = world.outboard("map --dry-run -- x --retries ::: -0 -0.5 --fast -abc").ok();
    assert_eq!(others, "x --retries -0\nx --retries -0.5\nx --retries --fast\nx --retries -abc\n");
    world.write("list", "--retries\n");
    assert_eq!(world.outboard("map --dry-run -- x :::: list").ok(), "x --retries\n");
}

#[test]
fn an_input_inside_code_arrives_as_typed_or_nothing_runs() {
    let world = World::new();
    let _pool = world.pool(["--simulate 1"]);
    let commands: [&[&str]; 8] = [
        &["sh", "-c", "echo {}"],
        &["sh", "-ec", "echo \"{}\""],
        &["/bin/bash", "-o", "pipefail", "-c", "echo '{1}'"],
        &["env", "A=1", "timeout", "60", "sh", "-c", "eval echo {}"],
        &["sh", "-c", "cat <<END\n{}\nEND"],
        &["python3", "-c", "print('{}')"],
        &["awk", "BEGIN { print \"{}\" }"],
        &["flock", "lock", "-c", "echo {}"],
    ];
    let map = |command: &[&str], inputs: &[&str]| {
        let mut map = world.outboard("map -k --");
        map.args(command).arg(":::").args(inputs);
        map
    };
    for command in commands {
        assert_eq!(map(command, &["d/a-1.txt", "größe=0,5"]).ok(), "d/a-1.txt\ngröße=0,5\n");
        for input in ["$(touch ran)", "`touch ran`", "a;touch ran", "'", "\"", "a  b", "a\nb", "*", "~", "a\\b"] {
            assert_has(&map(command, &["first", input]).error(), &["as code", "\"$1\""]);
        }
    }
    assert_has(&map(&["sh", "-c"], &["touch ran"]).error(), &["as code"]);
    assert_has(&world.outboard("map -I @ -- sh -c x@ ::: a;b").error(), &["as code"]);
    assert!(!std::path::Path::new(&world.path("ran")).exists());
    assert_eq!(world.outboard("jobs --json").json()["jobs"].as_array().unwrap().len(), commands.len());
    // Only the part that goes into the code counts.
    assert_eq!(map(&["sh", "-c", "echo {/.} \"$1\"", "sh", "{}"], &["my data/a.txt"]).ok(), "a my data/a.txt\n");
}

#[test]
fn replacement_strings_and_several_sources_work_as_in_gnu_parallel() {
    let world = World::new();
    let commands = |line: &str| world.outboard(&format!("map --dry-run {line}")).ok();
    assert_eq!(commands("-- x {} {.} {/} {//} {/.} n{#} {%} ::: d/a.txt"), "x d/a.txt d/a a.txt d a n1 1\n");
    assert_eq!(commands("-- x {2}-{1.} ::: a.c b.c ::: 1 2"), "x 1-a\nx 2-a\nx 1-b\nx 2-b\n");
    assert_eq!(commands("x ::: a b :::+ 1 ;"), "x a 1\nx b ';'\n");
    assert_eq!(commands("-I @ -- x {3} {} @.out ::: a"), "x {3} {} a.out\n");
}

#[test]
fn mistakes_are_refused_before_anything_runs() {
    let world = World::new();
    for command in ["map -- true ::: a", "each -- true"] {
        assert_has(&world.outboard(command).error(), &["your pool is empty", "outboard join"]);
        assert_eq!(world.outboard(command).end().status.code(), Some(125));
    }
    let _pool = world.pool(["--simulate 1"]);
    world.write("my-script", "");
    for (arguments, part) in [
        ("map -- ::: a", "there is no command"),
        ("map -- true :::", "nothing follows :::"),
        ("map -- true :::: gone", "cannot read inputs from gone"),
        ("map -- true {2} ::: a", "-I"),
        ("map -- true ::: a b :::+ 1", "2 and 1 inputs"),
        ("map -- absent-program ::: a", "cannot find the program absent-program"),
        ("each -- my-script", "write ./my-script"),
        ("each -- ./my-script", "make it executable"),
        ("map --resume=9", "there is no job 9"),
        ("map --resume=9 -- true ::: a", "leave them out"),
    ] {
        assert_has(&world.outboard(arguments).error(), &[part]);
    }
    assert_has(&world.outboard("map --").args(["echo {} > x", ":::", "a"]).error(), &["no shell", "sh -c"]);
    assert_eq!(world.outboard("jobs --json").json()["jobs"], serde_json::json!([]));
}
