//! `outboard completions`.

use std::process::ExitCode;

use clap::{Command, ValueHint};
use clap_complete::Shell;

use crate::{help, output};

/// The arguments of `outboard completions`.
#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

/// Prints the script that completes `command_line` in a shell.
pub fn run(args: Args, command_line: Command) -> anyhow::Result<ExitCode> {
    // The generators offer hidden commands too, so they get a program that has none.
    let commands: Vec<_> = help::public_commands(&command_line).cloned().map(with_program_hint).collect();
    let mut program = Command::new("outboard").version(env!("CARGO_PKG_VERSION")).subcommands(commands);
    // The generators panic if a write fails, as it does when the reader has gone. So they write to memory.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "outboard", &mut script);
    output::line(String::from_utf8(script)?.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

/// Lets a shell complete the program after `run --`, and that program's arguments.
fn with_program_hint(command: Command) -> Command {
    command.mut_args(
        |arg| if arg.is_trailing_var_arg_set() { arg.value_hint(ValueHint::CommandWithArguments) } else { arg },
    )
}
