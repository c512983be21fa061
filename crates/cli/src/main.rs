//! The one program, `outboard`.
//!
//! A module imports only modules in its own row or a later one:
//!
//! | Modules | Subject |
//! |---|---|
//! | `commands`, `fan_out`, `moving` | one file for each command, and what several of them share |
//! | `help` | examples, exit statuses and the man page |
//! | `launch`, `stats`, `trace` | giving a program its GPUs, and reporting its calls and its work afterwards |
//! | `queueing`, `class` | waiting in the queue for GPUs, and asking for a class |
//! | `target` | which servers a command talks to |
//! | `ssh` | setting servers up on other machines, and tunnels to them |
//! | `background` | servers and other processes that a command starts |
//! | `libraries` | the drop-in libraries that this program carries |
//! | `output`, `screen` | printing |
//! | `sys` | safe wrappers of the C library, CUDA and NVML: the only module with `unsafe` |

#![deny(unsafe_code)]
// `println!` and `eprintln!` panic when the reader has gone, and the functions of `output` do not.
#![cfg_attr(not(test), deny(clippy::print_stdout, clippy::print_stderr))]

mod background;
mod class;
mod commands;
mod fan_out;
mod help;
mod launch;
mod libraries;
mod moving;
mod output;
mod queueing;
mod screen;
mod ssh;
mod stats;
#[allow(unsafe_code)]
mod sys;
mod target;
mod trace;

use std::process::ExitCode;

use outboard_base::text::without_tokens;

use crate::commands::Command;

/// The exit status for bad arguments, as clap has it.
const USAGE_STATUS: u8 = 2;

fn main() -> ExitCode {
    let command = match Command::parse() {
        Ok(command) => command,
        // Clap quotes what it did not expect, which may be an address with its token.
        Err(error) if error.to_string().contains("outboard://") && error.use_stderr() => {
            output::aside(without_tokens(&error.to_string()).trim_end());
            return ExitCode::from(USAGE_STATUS);
        }
        Err(error) => error.exit(),
    };
    if !command.starts_its_own_log() {
        outboard_base::logging::init("cli");
    }
    let failure_status = command.failure_status();
    match command.run() {
        Ok(status) => status,
        Err(error) => {
            output::note(format!("{error:#}"));
            ExitCode::from(failure_status)
        }
    }
}
