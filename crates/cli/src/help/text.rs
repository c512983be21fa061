//! The examples and exit statuses of each command. `--help` and the man page both take them from here.

use std::sync::LazyLock;

use clap::Command;
use outboard_protocol::control::Version;

/// The examples. A `[command]` line opens those of each command. The tests run them, or at least parse them.
pub(super) const EXAMPLES: &str = include_str!("examples.txt");

/// An exit status, and what it means.
type Status = (&'static str, &'static str);

/// Adds the full version, and each command's examples and exit statuses, to the definition of the command line.
pub fn complete(program: Command) -> Command {
    static VERSION: LazyLock<String> = LazyLock::new(|| {
        let Version { release, protocol } = Version::ours();
        format!("{release} (protocol {protocol}, link {})", outboard_link::LINK_VERSION)
    });
    with_examples_and_statuses(program.version(VERSION.as_str()), "outboard")
}

/// Returns the subcommands of `parent`, without those that only Outboard itself starts.
pub fn public_commands(parent: &Command) -> impl Iterator<Item = &Command> {
    parent.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

/// Returns the lines of a command's examples. `path` is what the user types, such as "outboard token create".
pub(super) fn examples(path: &str) -> Vec<&'static str> {
    let heading = format!("[{}]", path.strip_prefix("outboard ").unwrap_or(path));
    EXAMPLES.lines().skip_while(|line| *line != heading).skip(1).take_while(|line| !line.is_empty()).collect()
}

/// Returns the exit statuses of the program as a whole, or of a command whose statuses differ from those.
pub(super) fn statuses(path: &str) -> &'static [Status] {
    match path {
        "outboard" => &[
            ("0", "success"),
            ("1", "failure; a line on standard error gives the cause"),
            ("2", "bad arguments"),
            ("others", "run, each, map and jobs wait report on their programs; see their help"),
        ],
        "outboard run" => &[
            ("any", "the program's own status or signal"),
            ("2", "bad arguments"),
            ("125", "Outboard failed, and the program did not start"),
            ("126", "the program cannot be executed"),
            ("127", "the program was not found"),
        ],
        "outboard each" | "outboard map" => &[
            ("0", "every task succeeded"),
            ("1 to 101", "this many tasks did not succeed; 101 also stands for more"),
            ("2", "also bad arguments"),
            ("125", "the job could not run"),
        ],
        "outboard jobs wait" => &[
            ("0", "every task succeeded"),
            ("1 to 101", "this many tasks did not succeed; 101 also stands for more"),
            ("2", "also bad arguments"),
            ("125", "there is no such job, or its records cannot be read"),
        ],
        _ => &[],
    }
}

fn with_examples_and_statuses(command: Command, path: &str) -> Command {
    let style = *command.get_styles().get_header();
    let examples: String = examples(path).into_iter().map(|line| format!("\n  {line}")).collect();
    let statuses: String = statuses(path).iter().map(|(status, meaning)| format!("\n  {status:10}{meaning}")).collect();
    let mut sections = Vec::new();
    sections.extend(command.get_after_help().map(ToString::to_string));
    for (title, lines) in [("Examples:", examples), ("Exit status:", statuses)] {
        if !lines.is_empty() {
            sections.push(format!("{style}{title}{style:#}{lines}"));
        }
    }
    command.after_help(sections.join("\n\n")).mut_subcommands(|inner| {
        let path = format!("{path} {}", inner.get_name());
        if inner.is_hide_set() { inner } else { with_examples_and_statuses(inner, &path) }
    })
}
