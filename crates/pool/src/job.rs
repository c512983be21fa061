//! What `run` hands down through the environment, so that all its descendants see the same GPUs.
//!
//! A program and its libraries can be of different releases, so these formats may only grow.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use outboard_link::Address;
use outboard_program_token::{GpuSet, narrow_address};
use outboard_protocol::control::Process;

use crate::choose::{Choice, spell_choices};
pub use crate::environment::{
    CLASS_VARIABLE, COUNT_VARIABLE, DEVICES_VARIABLE, ID_VARIABLE, KEEP_VARIABLE, REACHES_VARIABLE,
};
use crate::environment::{SERVER_VARIABLE, variable};
use crate::nccl;
pub use crate::rank::Rank;

const MAX_COMMAND_CHARS: usize = 512;

/// A program with its descendants, and the GPUs that were chosen for them.
pub struct Job {
    /// The id by which servers know the job's processes.
    pub id: String,
    /// The servers that were chosen from, with the user's own tokens.
    pub servers: Vec<Address>,
    /// The job's GPUs, in the order in which its programs number them.
    pub choices: Vec<Choice>,
    /// How long the job's sessions should outlive a broken connection.
    pub keep: Option<Duration>,
}

impl Job {
    /// Returns a new random id.
    pub fn new_id() -> String {
        crate::rank::new_job_id()
    }

    /// Returns the servers that have GPUs of this job, each with a program token that is good only for those GPUs.
    pub fn addresses(&self) -> Vec<Address> {
        let narrow = |server: &Address| {
            let here = self.choices.iter().filter(|choice| choice.server == *server);
            let gpus: GpuSet = here.map(|choice| choice.gpu).collect();
            if gpus.is_empty() { None } else { Some(narrow_address(server, &gpus)) }
        };
        self.servers.iter().filter_map(narrow).collect()
    }

    /// Returns the variables that give a program this job's GPUs. They hold none of the user's own tokens.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let servers: Vec<_> = self.addresses().iter().map(Address::with_token).collect();
        let mut variables = vec![
            (SERVER_VARIABLE, servers.join(",")),
            (DEVICES_VARIABLE, spell_choices(&self.choices)),
            (ID_VARIABLE, self.id.clone()),
        ];
        if let Some(keep) = self.keep {
            variables.push((KEEP_VARIABLE, format!("{}s", keep.as_secs())));
        }
        variables.extend(nccl::plugin_variable(self.servers.iter()));
        variables.extend(nccl::placement_variable(&self.choices));
        variables
    }
}

/// Returns how this process appears in `outboard ps`, as a part of the job with the id `job`.
pub fn this_process(job: String) -> Process {
    let command = String::from_utf8_lossy(&std::fs::read("/proc/self/cmdline").unwrap_or_default()).replace('\0', " ");
    Process {
        command: outboard_base::text::without_tokens(command.trim_end()).chars().take(MAX_COMMAND_CHARS).collect(),
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        pid: std::process::id(),
        pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
        job,
        ancestors: Vec::new(),
        reaches: variable(REACHES_VARIABLE).iter().flat_map(|list| list.split(',')).map(String::from).collect(),
        class: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::choose::parse_choices;
    use crate::servers;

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
