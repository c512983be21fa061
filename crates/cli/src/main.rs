//! The one program, `outboard`. Each command is a file in [`commands`]; what they share lies beside this one.

// They panic when the reader has gone; `output` does not.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod background;
mod commands;
mod fan_out;
mod finding;
mod help;
mod libraries;
mod output;
mod screen;
mod ssh;
mod supervise;
mod target;

use std::process::ExitCode;

use clap::{FromArgMatches, Parser};
use outboard_base::text::without_tokens;

#[derive(Parser)]
#[command(name = "outboard", version, about)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let command = match help::command_line().try_get_matches().and_then(|mut it| Cli::from_arg_matches_mut(&mut it)) {
        Ok(cli) => cli.command,
        // Clap quotes what it did not expect, which may be an address.
        Err(error) if error.to_string().contains("outboard://") && error.use_stderr() => {
            output::aside(without_tokens(&error.to_string()).trim_end());
            return ExitCode::from(2);
        }
        Err(error) => error.exit(),
    };
    if !command.starts_its_own_log() {
        outboard_base::logging::init("cli");
    }
    let failure = command.failure_status();
    command.run().unwrap_or_else(|error| {
        output::note(format!("{error:#}"));
        ExitCode::from(failure)
    })
}
