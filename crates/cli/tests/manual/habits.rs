//! What every command owes to scripts and terminals: JSON, plain text in a pipe, `NO_COLOR` and exit statuses.

use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use rustix::pty::{self, OpenptFlags};

use crate::help::{ALL, Help};
use crate::world::{Run, World, assert_has, dead_port, eventually};

/// A use of each command, in an order in which they work, with its status and, if it lists things, a key of its JSON.
const USES: &[(&str, i32, Option<&str>)] = &[
    ("serve --simulate 1 --gpu-memory 32M --listen 127.0.0.1:0 --detach", 0, None),
    ("token create ben", 0, None),
    ("token list", 0, Some("tokens")),
    ("token update ben --weight 2", 0, None),
    ("token revoke ben", 0, None),
    ("join ADDRESS", 0, None),
    ("servers", 0, Some("servers")),
    ("gpus", 0, Some("gpus")),
    ("ps", 0, Some("sessions")),
    ("queue", 0, Some("jobs")),
    ("pool invite", 0, None),
    ("pool members", 0, Some("members")),
    ("pool remove 127.0.0.1:1", 1, None),
    ("pool backup backup", 0, None),
    ("pool restore backup --state-dir restored", 0, None),
    ("top", 0, Some("servers")),
    ("usage", 0, Some("usage")),
    ("dashboard", 0, Some("dashboards")),
    ("doctor", 0, Some("checks")),
    ("bench", 0, Some("round_trip_seconds")),
    ("arch", 0, Some("architectures")),
    ("kill nothing", 1, None),
    ("park nothing", 1, None),
    ("move nothing", 1, None),
    ("run --stats -- true", 0, None),
    ("each -- echo rank", 0, Some("tasks")),
    ("map -- echo ::: a b", 0, Some("tasks")),
    ("jobs", 0, Some("jobs")),
    ("jobs show", 0, Some("tasks")),
    ("jobs log", 0, None),
    ("jobs wait", 0, None),
    ("jobs cancel", 0, None),
    ("jobs remove last", 0, None),
    ("build missing.cu", 1, None),
    ("demo --simulate", 0, None),
    ("lib folder", 0, None),
    ("env", 0, None),
    ("install --python missing", 1, None),
    ("cdi --output cdi.json --dir mounts", 0, None),
    ("device-plugin --node here", 1, None),
    ("hostfile --dns localhost", 0, Some("hosts")),
    ("completions bash", 0, None),
    ("man", 0, None),
    ("restart", 0, None),
    ("drain", 0, None),
    ("leave 127.0.0.1", 0, None),
    ("stop", 0, None),
];

/// Stops the server that a test has detached.
pub struct Detached(pub World);

impl Drop for Detached {
    fn drop(&mut self) {
        let _ = self.0.outboard("stop").output();
    }
}

fn for_each_use(check: impl Fn(&World, &str, i32, Option<&str>)) {
    let Detached(world) = &Detached(World::new());
    for &(arguments, status, key) in USES {
        let address = arguments.contains("ADDRESS").then(|| world.outboard("token create ada").ok());
        check(world, &arguments.replace("ADDRESS", &address.unwrap_or_default()), status, key);
    }
}

/// The help of the command that `arguments` use.
fn help_for(arguments: &str) -> &'static Help {
    ALL.iter().rfind(|help| format!("{arguments} ").starts_with(&format!("{} ", help.path))).unwrap()
}

#[test]
fn no_command_is_left_out_here() {
    let is_group =
        |help: &Help| help.text.lines().any(|line| line.starts_with("Usage:") && line.ends_with(" <COMMAND>"));
    for help in ALL.iter().filter(|help| !is_group(help)) {
        let (_, _, key) = USES.iter().find(|it| help_for(it.0).path == help.path).expect(&help.path);
        let lists = ["List ", "Show ", "Watch ", "Check "].iter().any(|verb| help.text.starts_with(verb));
        assert_eq!(key.is_some(), lists || help.options().any(|it| it == "json"), "{} and --json", help.path);
    }
}

#[test]
fn a_pipe_gets_plain_text_and_every_listing_has_json() {
    for_each_use(|world, arguments, status, key| {
        let ended = world.outboard(arguments).env("TERM", "xterm-256color").end();
        let text = ended.out + &ended.err;
        assert_eq!(ended.status.code(), Some(status), "{arguments}: {text}");
        assert!(!text.contains(|it: char| it.is_control() && it != '\n' && it != '\t'), "{arguments}: {text:?}");
        if let Some(key) = key {
            let path = &help_for(arguments).path;
            let json = world.outboard(&arguments.replacen(path, &format!("{path} --json"), 1)).json();
            assert!(!json[key].is_null(), "{arguments}: {json}");
        }
    });
    ALL.iter().for_each(|help| assert!(!help.text.contains('\u{1b}'), "{}", help.path));
}

fn status_with_no_reader(command: &mut Command) -> Option<i32> {
    let (_, pipe) = std::io::pipe().unwrap();
    let mut child = command.stdin(Stdio::null()).stdout(pipe.try_clone().unwrap()).stderr(pipe).spawn().unwrap();
    eventually("the command ends", || child.try_wait().unwrap().is_some());
    child.wait().unwrap().code()
}

#[test]
fn a_reader_that_has_gone_changes_no_status() {
    for_each_use(|world, arguments, status, _| {
        assert_eq!(status_with_no_reader(&mut world.outboard(arguments)), Some(status), "{arguments}");
    });
    let world = World::new();
    for (arguments, status) in [("--help", 0), ("gpus", 1), ("gpus outboard://a", 2), ("run --simulate 1 ./none", 127)]
    {
        assert_eq!(status_with_no_reader(&mut world.outboard(arguments)), Some(status), "{arguments}");
    }
}

/// All that a command writes to a terminal.
fn on_terminal(mut command: Command, variables: &[(&str, &str)]) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let near = pty::openpt(flags).unwrap();
    pty::unlockpt(&near).unwrap();
    let far = || pty::ioctl_tiocgptpeer(&near, flags).unwrap();
    command.env("TERM", "xterm-256color").envs(variables.iter().copied());
    let mut child = command.stdin(Stdio::null()).stdout(far()).stderr(far()).spawn().unwrap();
    drop(command);
    let reader = std::thread::spawn(move || {
        let mut shown = Vec::new();
        // A terminal's end is an error.
        let _ = File::from(near).read_to_end(&mut shown);
        String::from_utf8_lossy(&shown).into_owned()
    });
    eventually("the command ends", || child.try_wait().unwrap().is_some() && reader.is_finished());
    reader.join().unwrap()
}

fn has_colour(text: &str) -> bool {
    let is_style = |rest: &str| rest.trim_start_matches(|it: char| it.is_ascii_digit() || it == ';').starts_with('m');
    text.split("\u{1b}[").skip(1).any(is_style)
}

#[test]
fn no_color_takes_the_styles_off_a_terminal() {
    let world = World::new();
    let helps = ALL.iter().map(|help| format!("{} --help", help.path));
    for arguments in helps.chain(["gpus --wrong".into()]) {
        assert!(has_colour(&on_terminal(world.outboard(&arguments), &[])), "{arguments}");
        assert!(!on_terminal(world.outboard(&arguments), &[("NO_COLOR", "1")]).contains('\u{1b}'), "{arguments}");
    }
    for_each_use(|world, arguments, _, _| {
        // Only a dumb terminal makes `top` print once, and end.
        let kind = if arguments == "top" { "dumb" } else { "xterm-256color" };
        let shown = on_terminal(world.outboard(arguments), &[("NO_COLOR", "1"), ("TERM", kind)]);
        assert!(!has_colour(&shown) && (kind != "dumb" || shown.starts_with("127.0.0.1:")), "{arguments}: {shown:?}");
    });
}

#[test]
fn exit_statuses_are_those_that_the_help_gives() {
    let world = World::new();
    let status = |arguments: &str| world.outboard(arguments).end().status.code().unwrap();
    ALL.iter().for_each(|help| assert_eq!(status(&format!("{} --wrong", help.path)), 2, "{}", help.path));
    let server = world.serve("s", "--simulate 1");
    let pool = format!("--server {}", server.unix);
    for (arguments, expected, entry) in [
        (format!("gpus {pool}"), 0, "0 "),
        ("gpus".into(), 1, "1 "),
        (format!("run {pool} -- false"), 1, "any "),
        (format!("run {pool} --gpus 2 -- true"), 125, "125 "),
        (format!("run {pool} -- ./tmp"), 126, "126 "),
        (format!("run {pool} -- ./none"), 127, "127 "),
        (format!("each {pool} -- false"), 1, "1 to 101 "),
        (format!("map {pool} -- false ::: a b c"), 3, "1 to 101 "),
        ("jobs wait".into(), 3, "1 to 101 "),
        ("jobs wait 99".into(), 125, "125 "),
        ("map -- true ::: a".into(), 125, "125 "),
    ] {
        assert_eq!(status(&arguments), expected, "{arguments}");
        let mut entries: Vec<_> = help_for(&arguments).section("Exit status:").collect();
        if entries.is_empty() {
            entries.extend(Help::of("").section("Exit status:"));
        }
        assert!(entries.iter().any(|line| line.starts_with(entry)), "{arguments}: {entries:?}");
    }
}

#[test]
fn the_json_of_doctor_top_and_dashboard_says_what_their_text_does() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1 --gpu-memory 1G");
    let (address, (port, _held)) = (server.token("ada"), dead_port());
    let dead = format!("127.0.0.1:{port}");
    let pool = format!("--server {address},{}", address.replace(&server.endpoint, &dead));
    let mut client = world.client(&format!("--server {address}"));
    assert_eq!(client.ask("hold=64"), "ok");

    let doctor = world.outboard(&format!("doctor --json {pool}")).end();
    let report: serde_json::Value = serde_json::from_str(&doctor.out).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let failed: Vec<_> = checks.iter().filter(|check| check["verdict"] == "fail").collect();
    assert_eq!((doctor.status.code(), failed.len()), (Some(1), 1), "{report}");
    assert_eq!([&failed[0]["server"], &failed[0]["subject"]], [&*dead, "port"]);
    assert_has(failed[0]["text"].as_str().unwrap(), &["cannot reach"]);
    assert!(checks[0]["server"].is_null() && checks.iter().any(|check| check["subject"] == "compute"), "{report}");

    let top = world.outboard(&format!("top --json {pool}")).json();
    assert_eq!(top["servers"][0]["gpus"][0]["memory_bytes"], 1 << 30);
    assert_eq!(top["servers"][0]["sessions"][0]["process"]["pid"], client.pid());
    assert_eq!(top["unreachable"][0]["server"], dead);

    let site = &world.outboard(&format!("dashboard --json {pool}")).json()["dashboards"][0];
    assert_eq!(site["url"], format!("http://{}/", server.endpoint));
    assert_eq!(site["fingerprint"], address.rsplit('/').next().unwrap());
}
