//! Reaching machines with the user's own `ssh`, so that their keys, agent and configuration apply.

mod enrolling;
mod tunnel;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use outboard_base::text::shell_quoted;
use outboard_pool::servers::Login;

pub use enrolling::{enrol, revoke};
pub use tunnel::{close_tunnel, is_in_use, keep_open, open_tunnel, open_tunnels};

/// A host's configuration is written for interactive logins. These settings undo the parts of it that would break a
/// login of ours, take the ports of the user's own, or lend the machine the user's agent or display. `scp` does the same.
const PLAIN_LOGIN: [&str; 7] = [
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "RequestTTY=no",
    "PermitLocalCommand=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ConnectTimeout=15",
];
/// The same for running a command. They came with OpenSSH 8.7, and an `ssh` that does not know one refuses it.
const RUNS_A_COMMAND: [(&str, &str); 3] =
    [("sessiontype", "default"), ("stdinnull", "no"), ("forkafterauthentication", "no")];

/// The way to `destination`. `ssh` is the program and its options, quoted as for a POSIX shell.
pub fn login(ssh: &str, destination: &str) -> Result<Login> {
    let destination = destination.trim_end_matches('/');
    let rest = destination.strip_prefix("ssh://").unwrap_or_default();
    let plain = rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._@:[]%".contains(c));
    let sound = plain && rest.split('@').all(|part| !part.is_empty() && !part.starts_with('-'));
    ensure!(sound, "the address must look like ssh://USER@HOST or ssh://USER@HOST:PORT");
    let ssh = shlex::split(ssh).context("--ssh has a quote that is not closed, or ends with a backslash")?;
    let folder = std::env::current_dir().ok().and_then(|folder| folder.into_os_string().into_string().ok());
    Ok(Login { ssh, destination: destination.into(), folder })
}

/// The host that the destination stands for, which may be an alias.
pub fn host_name(login: &Login) -> Option<String> {
    value_of(&configuration(login), "hostname").map(String::from)
}

/// The user's `ssh` with their options, then `options`, and then the destination.
fn command(login: &Login, options: &[&str]) -> Command {
    let mut command = Command::new(login.ssh.first().map_or("ssh", String::as_str));
    command.args(login.ssh.iter().skip(1)).args(options).args(["--", &login.destination]);
    if let Some(folder) = login.folder.as_deref().filter(|folder| Path::new(folder).is_dir()) {
        command.current_dir(folder);
    }
    command
}

/// As [`command`], for logging in. `ssh` takes the first value of a setting, so these come before its files'.
fn login_command(login: &Login, flags: &[&str], settings: &[&str]) -> Command {
    let mut options = flags.to_vec();
    for setting in settings.iter().chain(&PLAIN_LOGIN) {
        options.extend(["-o", setting]);
    }
    command(login, &options)
}

/// A login that runs `script` with `sh`, whatever the user's shell is there.
fn script_command(login: &Login, script: &str) -> Command {
    let configuration = configuration(login);
    let known = RUNS_A_COMMAND.iter().filter(|(name, _)| value_of(&configuration, name).is_some());
    let known: Vec<String> = known.map(|(name, value)| format!("{name}={value}")).collect();
    // It may use the user's master connection. As the master itself, it would leave their logins without forwardings.
    let mut settings = vec!["ControlMaster=no"];
    settings.extend(known.iter().map(String::as_str));
    let mut command = login_command(login, &["-T"], &settings);
    command.arg(format!("sh -c {}", shell_quoted(script)));
    command
}

/// What `ssh -G` prints: a line for each setting, with its name in lower case. It makes no connection.
fn configuration(login: &Login) -> String {
    let printed = command(login, &["-G"]).stdin(Stdio::null()).output().map(|output| output.stdout);
    String::from_utf8_lossy(&printed.unwrap_or_default()).into()
}

fn value_of<'a>(configuration: &'a str, name: &str) -> Option<&'a str> {
    configuration.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
}
