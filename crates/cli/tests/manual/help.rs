//! `--help`, `--version`, the man page and completions. Commands are found by reading the help, so none is left out.

use std::process::Command;
use std::sync::LazyLock;

use crate::world::{OUTBOARD, Run, World, assert_has};

pub struct Help {
    /// Such as "token create". It is empty for the program itself.
    pub path: String,
    pub text: String,
}

/// The program, then each command before those within it.
pub static ALL: LazyLock<Vec<Help>> = LazyLock::new(|| {
    fn walk(world: &World, path: String) -> Vec<Help> {
        let help = Help { text: world.outboard(&format!("{path} --help")).ok(), path };
        let inner = help.commands().flat_map(|name| walk(world, format!("{} {name}", help.path).trim().into()));
        let inner: Vec<_> = inner.collect();
        std::iter::once(help).chain(inner).collect()
    }
    let all = walk(&World::new(), String::new());
    assert!(all.len() > 30 && all.iter().any(|help| help.path == "token create"), "the help's layout has changed");
    all
});

impl Help {
    pub fn of(path: &str) -> &'static Help {
        ALL.iter().find(|help| help.path == path).unwrap()
    }

    pub fn section(&self, title: &str) -> impl Iterator<Item = &str> {
        let lines = self.text.lines().skip_while(move |line| *line != title).skip(1);
        lines.take_while(|line| !line.is_empty()).map(str::trim)
    }

    pub fn commands(&self) -> impl Iterator<Item = &str> {
        self.section("Commands:").filter_map(|line| line.split(' ').next()).filter(|name| *name != "help")
    }

    /// The long ones, without their dashes.
    pub fn options(&self) -> impl Iterator<Item = &str> {
        let lines = self.text.lines().filter(|line| line.trim_start().starts_with('-'));
        lines.filter_map(|line| line.split_once("--")?.1.split([' ', '[', '=']).next()).filter(|name| *name != "help")
    }
}

/// `.ci/run` installs these programs. Elsewhere, what needs a missing one is left out.
fn installed(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        eprintln!("skipping what needs {program}");
    }
    found
}

#[test]
fn every_command_has_an_example_of_itself() {
    for help in ALL.iter() {
        let call = format!("outboard {}", help.path);
        assert!(help.section("Examples:").any(|line| line.contains(&call)), "add `{call}` to src/help/examples.txt");
    }
}

#[test]
fn the_version_names_the_protocol_that_a_server_speaks() {
    let world = World::new();
    let server = world.serve("s", "--simulate 1");
    let mut connection = outboard_pool::Connection::open(&server.token("ada").parse().unwrap()).unwrap();
    connection.ask(&outboard_protocol::control::Ping {}).unwrap();
    let (version, link) = (&connection.welcome().unwrap().version, outboard_link::LINK_VERSION);
    let shown = world.outboard("--version").ok();
    assert!(shown.starts_with(&format!("outboard {} (protocol ", version.release)), "{shown}");
    assert!(shown.ends_with(&format!(" {}, link {link})\n", version.protocol)), "{shown}");
}

#[test]
fn the_man_page_has_every_command_option_and_example() {
    let world = World::new();
    let source = world.outboard("man").env_remove("HOME").ok();
    let plain = source.replace(r"\-", "-").replace(r"\*(Aq", "'").replace(r"\\", r"\");
    for help in &ALL[1..] {
        let (_, rest) = plain.split_once(&format!(".SS \"outboard {}\"\n", help.path)).expect(&help.path);
        let section = rest.split("\n.S").next().unwrap();
        help.options().for_each(|option| assert_has(section, &[&format!("--{option}")]));
        assert_has(section, &help.section("Examples:").collect::<Vec<_>>());
    }
    assert!(!plain.contains("outboard worker"));
    if installed("groff") {
        std::fs::write(world.path("outboard.1"), source).unwrap();
        let set = world.command("groff").args(["-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=140n", "outboard.1"]).end();
        assert_eq!((set.status.code(), &*set.err), (Some(0), ""));
        assert_has(
            &set.out,
            &["OUTBOARD(1)", "EXIT STATUS", "Exit status: 125", "outboard run [OPTIONS] <COMMAND>..."],
        );
    }
}

/// Checks what `offers` gives for each line that could be typed so far.
fn check_completions(offers: impl Fn(&str) -> String) {
    let offered = |typed: String| -> Vec<String> {
        offers(&typed).lines().filter_map(|line| Some(line.split_whitespace().next()?.into())).collect()
    };
    for help in ALL.iter() {
        let line = format!("outboard {}", help.path).trim().to_owned();
        let options = offered(format!("{line} --"));
        help.options().for_each(|it| assert!(options.contains(&format!("--{it}")), "{line} --{it}: {options:?}"));
        if help.commands().next().is_some() {
            let commands = offered(format!("{line} "));
            help.commands().for_each(|it| assert!(commands.contains(&it.into()), "{line} {it}: {commands:?}"));
            assert!(!commands.contains(&"worker".into()));
        }
    }
    assert_eq!(offered("outboard token cr".into()), ["create"]);
}

fn write_script(world: &World, shell: &str, name: &str) {
    std::fs::write(world.path(name), world.outboard(&format!("completions {shell}")).env_remove("HOME").ok()).unwrap();
}

#[test]
fn bash_completes_every_command_and_option() {
    let world = World::new();
    write_script(&world, "bash", "script");
    let script = r#"source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _outboard outboard "${@: -1}" "${@: -2:1}"; printf '%s\n' "${COMPREPLY[@]}""#;
    check_completions(|typed| world.command("bash").args(["-c", script, "bash"]).args(typed.split(' ')).ok());
}

#[test]
fn fish_completes_every_command_and_option() {
    if installed("fish") {
        let world = World::new();
        write_script(&world, "fish", "script");
        // It completes only programs that it can find.
        let script = "set -a PATH (dirname $argv[1]); source script; complete -C $argv[2]";
        check_completions(|typed| world.command("fish").args(["--no-config", "-c", script, OUTBOARD, typed]).ok());
    }
}

#[test]
fn zsh_takes_its_script_and_an_unknown_shell_is_refused() {
    let world = World::new();
    if installed("zsh") {
        write_script(&world, "zsh", "script");
        let script = "autoload compinit; compinit -u -D; source ./script && echo $_comps[outboard]";
        assert_eq!(world.command("zsh").args(["-fc", script]).ok(), "_outboard\n");
    }
    let refused = world.outboard("completions csh").end();
    assert_eq!((refused.status.code(), &*refused.out), (Some(2), ""));
    assert_has(&refused.err, &["csh", "bash", "fish", "zsh"]);
}
