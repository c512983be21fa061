//! What `run` hands down through the environment, so that all its descendants see the same GPUs.
//!
//! A program and its libraries can be of different releases, so these formats may only grow.

mod patience;
mod rank;

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use outboard_link::Address;
use outboard_protocol::control::Process;

use crate::choose::Choice;
use crate::program_token::{self, GpuSet};
use crate::servers;
pub(crate) use patience::insist;
pub use rank::Rank;

/// The chosen GPUs, as comma-separated `SERVER#INDEX`. A server is written without its token.
pub const DEVICES_VARIABLE: &str = "OUTBOARD_DEVICES";
/// How many GPUs to choose where `run` has not: a number, or `all`.
pub const COUNT_VARIABLE: &str = "OUTBOARD_GPUS";
pub const ID_VARIABLE: &str = "OUTBOARD_JOB";
/// How long sessions should outlive a broken connection.
pub const KEEP_VARIABLE: &str = "OUTBOARD_KEEP";

const MAX_COMMAND_CHARS: usize = 512;

/// A program with its descendants, and the GPUs that were chosen for them.
pub struct Job {
    /// What servers know its processes by.
    pub id: String,
    /// The servers that were chosen from, with the user's own tokens.
    pub servers: Vec<Address>,
    /// Its GPUs, in the order in which it numbers them.
    pub choices: Vec<Choice>,
    /// How long its sessions should outlive a broken connection.
    pub keep: Option<Duration>,
}

impl Job {
    pub fn new_id() -> String {
        outboard_base::units::hex(&outboard_base::random::<8>().unwrap_or_default())
    }

    /// The servers that have GPUs of this job, each with a program token that is good only for those.
    pub fn addresses(&self) -> Vec<Address> {
        let narrow = |server: &Address| {
            let here = self.choices.iter().filter(|choice| choice.server == *server);
            let gpus: GpuSet = here.map(|choice| choice.gpu).collect();
            if gpus.is_empty() { None } else { Some(program_token::narrow_address(server, &gpus)) }
        };
        self.servers.iter().filter_map(narrow).collect()
    }

    /// The variables that give a program this job's GPUs. They hold none of the user's own tokens.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let servers: Vec<_> = self.addresses().iter().map(Address::with_token).collect();
        let mut variables = vec![
            (servers::VARIABLE, servers.join(",")),
            (DEVICES_VARIABLE, spell_choices(&self.choices)),
            (ID_VARIABLE, self.id.clone()),
        ];
        variables.extend(self.keep.map(|keep| (KEEP_VARIABLE, format!("{}s", keep.as_secs()))));
        variables
    }
}

/// A variable's value, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned()).filter(|value| !value.trim().is_empty())
}

pub(crate) fn spell_choices(choices: &[Choice]) -> String {
    choices.iter().map(|Choice { server, gpu }| format!("{server}#{gpu}")).collect::<Vec<_>>().join(",")
}

/// Reads [`DEVICES_VARIABLE`]'s value. `None` if it is malformed, or names a server that is not among `servers`.
pub(crate) fn parse_choices(text: &str, servers: &[Address]) -> Option<Vec<Choice>> {
    let parse = |item: &str| {
        let (name, gpu) = item.trim().rsplit_once('#')?;
        let server = servers.iter().find(|server| server.to_string() == name)?.clone();
        Some(Choice { server, gpu: gpu.parse().ok()? })
    };
    text.split(',').map(parse).collect()
}

/// How this process appears in `outboard ps`.
pub fn this_process(job: String) -> Process {
    let command = String::from_utf8_lossy(&std::fs::read("/proc/self/cmdline").unwrap_or_default()).replace('\0', " ");
    Process {
        command: outboard_base::text::without_tokens(command.trim_end()).chars().take(MAX_COMMAND_CHARS).collect(),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
        pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
        job,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_survive_the_environment() {
        let servers = servers::parse_list(&format!("outboard://t@[::1]:7/{},unix:/a#b", "0".repeat(64)), "").unwrap();
        let choices =
            vec![Choice { server: servers[1].clone(), gpu: 3 }, Choice { server: servers[0].clone(), gpu: 0 }];
        let job = Job { id: "j".into(), servers: servers.clone(), choices: choices.clone(), keep: None };
        let variables = job.environment();
        assert_eq!(variables[1], (DEVICES_VARIABLE, "unix:/a#b#3,[::1]:7#0".into()));
        assert_eq!(servers::parse_list(&variables[0].1, "").unwrap(), job.addresses());
        assert_eq!(parse_choices(&variables[1].1, &servers), Some(choices));
        assert_eq!(parse_choices("unix:/other#0", &servers), None);
    }
}
