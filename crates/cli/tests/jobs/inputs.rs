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
    assert_has(&world.outboard("map -- true").end().err, &["inputs is empty", "0 succeeded"]);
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
