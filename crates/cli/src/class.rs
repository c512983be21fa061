//! The option `--class` of the commands that start programs.

use anyhow::{Context, Result};
use outboard_link::Address;
use outboard_pool::job::CLASS_VARIABLE;
use outboard_protocol::control::{Class, ListGpus};

use crate::target::ask_all;

/// The class that programs are to ask for.
#[derive(Clone, Copy, clap::Args)]
pub struct ClassOption {
    /// On a shared GPU, go before other programs (interactive) or give way to them (batch) [default: normal]
    #[arg(long, value_name = "interactive|normal|batch", env = CLASS_VARIABLE)]
    pub class: Option<Class>,
}

impl ClassOption {
    /// Refuses the class if one of `servers` would. A server that does not answer is left to the caller.
    pub fn require_allowed<'a>(self, servers: impl IntoIterator<Item = &'a Address>) -> Result<()> {
        let Some(class) = self.class else { return Ok(()) };
        let mut servers = Vec::from_iter(servers.into_iter().cloned());
        servers.dedup();
        for (server, list) in ask_all(servers, |server| server.ask(&ListGpus {})).answered {
            class.require_at_most(list.highest_class).with_context(|| format!("cannot run as {class} on {server}"))?;
        }
        Ok(())
    }

    /// Returns the variable that makes a program ask for the class.
    pub fn variable(self) -> Option<(&'static str, &'static str)> {
        self.class.map(|class| (CLASS_VARIABLE, class.name()))
    }
}
