//! `outboard kill`. A session's id does not say which server has it, so every server is asked.

use std::process::ExitCode;

use anyhow::Result;
use outboard_base::text::without_tokens;
use outboard_protocol::control::{Kill, Reason};

use crate::output;
use crate::target::{Target, ask_all};

/// The arguments of `outboard kill`.
#[derive(clap::Args)]
pub struct Args {
    /// As `outboard ps` shows it
    #[arg(required = true, value_name = "SESSION")]
    sessions: Vec<String>,
    #[command(flatten)]
    target: Target,
}

/// Ends the named sessions. The command fails if any was not found.
pub fn run(args: Args) -> Result<ExitCode> {
    // An address given here by mistake must not be sent to the other servers.
    let sessions: Vec<String> = args.sessions.iter().map(|session| without_tokens(session.trim())).collect();
    let answers = ask_all(args.target.servers()?, |server| {
        let mut ended = Vec::new();
        for session in &sessions {
            ended.push(match server.ask(&Kill { session: session.clone(), is_copy: false }) {
                Ok(_) => true,
                Err(error) if error.reason() == Some(Reason::NotFound) => false,
                Err(error) => return Err(error),
            });
        }
        Ok(ended)
    });
    let mut status = answers.conclude();
    for (index, session) in sessions.iter().enumerate() {
        if answers.answered.iter().any(|(_, ended)| ended[index]) {
            output::line(format!("Ended session {session}"))?;
        } else {
            output::note(format!("found no session {session} that you may end; `outboard ps` lists them"));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
