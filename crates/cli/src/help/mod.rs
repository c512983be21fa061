//! What the program says of itself beyond its options: examples, exit statuses and its version. `--help` and the man
//! page both take them from here.

pub mod man_page;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use clap::{Command, CommandFactory};
use outboard_protocol::control::Version;

/// A `[command]` line opens each command's examples. The tests run them, or at least parse them.
const EXAMPLES: &str = include_str!("examples.txt");

/// A status, and what it means.
type Status = (&'static str, &'static str);

/// The whole command line, ready to parse.
pub fn command_line() -> Command {
    static VERSION: LazyLock<String> = LazyLock::new(|| {
        let Version { release, protocol } = Version::ours();
        format!("{release} (protocol {protocol}, link {})", outboard_link::LINK_VERSION)
    });
    with_endings(crate::Cli::command().version(VERSION.as_str()), "outboard")
}

/// Leaves out the commands that only Outboard itself starts.
pub fn public_commands(parent: &Command) -> impl Iterator<Item = &Command> {
    parent.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

/// `path` is what the user types, such as "outboard token create".
fn examples(path: &str) -> Vec<&'static str> {
    let heading = format!("[{}]", path.strip_prefix("outboard ").unwrap_or(path));
    EXAMPLES.lines().skip_while(|line| *line != heading).skip(1).take_while(|line| !line.is_empty()).collect()
}

/// Those of the program as a whole, and of the commands that differ from it.
fn statuses(path: &str) -> &'static [Status] {
    match path {
        "outboard" => &[
            ("0", "success"),
            ("1", "failure; a line on standard error gives the cause"),
            ("2", "bad arguments"),
            ("others", "run, each and map report on their programs; see their help"),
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
        _ => &[],
    }
}

fn with_endings(command: Command, path: &str) -> Command {
    let (heading, mut sections) = (*command.get_styles().get_header(), Vec::new());
    sections.extend(command.get_after_help().map(ToString::to_string));
    let examples = examples(path).into_iter().map(|line| format!("\n  {line}")).collect();
    let statuses = statuses(path).iter().map(|(status, meaning)| format!("\n  {status:10}{meaning}")).collect();
    let titled: [(_, String); 2] = [("Examples:", examples), ("Exit status:", statuses)];
    let titled = titled.into_iter().filter(|(_, lines)| !lines.is_empty());
    sections.extend(titled.map(|(title, lines)| format!("{heading}{title}{heading:#}{lines}")));
    command.after_help(sections.join("\n\n")).mut_subcommands(|inner| {
        let path = format!("{path} {}", inner.get_name());
        if inner.is_hide_set() { inner } else { with_endings(inner, &path) }
    })
}
