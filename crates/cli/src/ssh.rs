//! Reaching machines with the user's own `ssh`, so that their keys, agent and configuration apply.

mod tunnel;

use std::fs::File;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use outboard_link::Endpoint;
use outboard_pool::servers::Tunnel;
use outboard_pool::text::shell_quoted;
pub use tunnel::{close_tunnel, keep_open, open_tunnels};

use crate::commands::enrol::{self, Enrolment};

/// A machine, and how to log in to it.
pub struct Machine {
    /// The program and its options.
    pub ssh: Vec<String>,
    /// `ssh://[USER@]HOST[:PORT]`.
    pub destination: String,
}

impl Machine {
    pub fn new(ssh: &str, destination: &str) -> Result<Machine> {
        let destination = destination.trim_end_matches('/');
        let rest = destination.strip_prefix("ssh://").unwrap_or_default();
        let plain = rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._@:[]%".contains(c));
        let sound = plain && rest.split('@').all(|part| !part.is_empty() && !part.starts_with('-'));
        ensure!(sound, "the address must look like ssh://USER@HOST or ssh://USER@HOST:PORT");
        Ok(Machine { ssh: ssh.split_whitespace().map(String::from).collect(), destination: destination.into() })
    }

    fn command(&self, options: &[&str]) -> Command {
        let mut command = Command::new(self.ssh.first().map_or("ssh", String::as_str));
        command.args(self.ssh.iter().skip(1)).args(["-o", "ConnectTimeout=15"]).args(options);
        command.args(["--", &self.destination]);
        command
    }

    /// The host that the destination stands for, which may be an alias.
    pub fn host_name(&self) -> Option<String> {
        let settings = self.command(&["-G"]).stdin(Stdio::null()).output().ok()?.stdout;
        String::from_utf8_lossy(&settings).lines().find_map(|line| Some(line.strip_prefix("hostname ")?.to_owned()))
    }

    /// Copies this program to `folder`, starts a server unless one runs, and makes a token. It logs in only once.
    pub fn enrol(&self, folder: &str, name: &str, serve_arguments: &[String]) -> Result<Enrolment> {
        let machine = format!("Linux {}", std::env::consts::ARCH);
        let arguments: Vec<_> = serve_arguments.iter().map(|word| shell_quoted(word)).collect();
        let script = format!(
            "set -e; umask 077; kind=$(uname -sm); \
             if [ \"$kind\" != '{machine}' ]; then \
             echo \"outboard: that machine is $kind, and this program is for {machine}; install Outboard there\" >&2; \
             exit 1; fi; \
             if ldd --version 2>&1 | grep -q musl; then \
             echo 'outboard: that machine has musl, as Alpine does, and Outboard needs glibc; use Debian or Ubuntu' >&2; \
             exit 1; fi; \
             d={}; mkdir -p \"$d\"; cat > \"$d/.new$$\"; chmod 700 \"$d/.new$$\"; mv \"$d/.new$$\" \"$d/outboard\"; \
             exec \"$d/outboard\" enrol {} -- {}",
            shell_quoted(folder),
            shell_quoted(name),
            arguments.join(" ")
        );
        let mut command = self.command(&["-T"]);
        command
            .arg(format!("sh -c {}", shell_quoted(&script)))
            .stdin(File::open("/proc/self/exe")?)
            .stderr(Stdio::inherit());
        let output = command.output().context("cannot run ssh; install OpenSSH's client, or name it with --ssh")?;
        // A login script may print too.
        let printed = String::from_utf8_lossy(&output.stdout);
        match printed.lines().find_map(|line| line.split_once(enrol::MARK)) {
            Some((_, json)) => serde_json::from_str(json).ok().context("the other machine's answer is malformed"),
            None if output.status.code() == Some(255) => {
                bail!("cannot log in to {0}; check that `ssh {0}` works", self.destination)
            }
            None => bail!("cannot start a server on {}, for the reason above", self.destination),
        }
    }

    /// Opens a tunnel to `far_end` from a free port on loopback.
    pub fn new_tunnel(&self, far_end: &Endpoint) -> Result<(Endpoint, Tunnel)> {
        let near_end = Endpoint::from(TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        let tunnel =
            Tunnel { ssh: self.ssh.clone(), destination: self.destination.clone(), far_end: far_end.to_string() };
        tunnel::open(&tunnel, &near_end, &[])?;
        Ok((near_end, tunnel))
    }
}
