//! The command lines of `ssh`.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use outboard_base::text::shell_quoted;
use outboard_pool::servers::Login;

/// The settings of every login. A host's configuration is written for interactive logins. These undo the parts of it
/// that would break Outboard's login, take the ports of the user's own login, or lend the machine the user's agent or
/// display. `scp` does the same.
const PLAIN_LOGIN: [&str; 7] = [
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "RequestTTY=no",
    "PermitLocalCommand=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "ConnectTimeout=15",
];
/// The further settings of a login that runs a command. They came with OpenSSH 8.7, and an `ssh` that does not know a
/// setting refuses it.
const RUNS_A_COMMAND: [(&str, &str); 3] =
    [("sessiontype", "default"), ("stdinnull", "no"), ("forkafterauthentication", "no")];

/// Checks `destination`, and returns the way to it. `ssh` is the program and its options, quoted as for a POSIX shell.
pub fn login(ssh: &str, destination: &str) -> Result<Login> {
    let destination = destination.trim_end_matches('/');
    let rest = destination.strip_prefix("ssh://").unwrap_or_default();
    let is_plain = rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._@:[]%".contains(c));
    let is_well_formed = is_plain && rest.split('@').all(|part| !part.is_empty() && !part.starts_with('-'));
    ensure!(is_well_formed, "the address must look like ssh://USER@HOST or ssh://USER@HOST:PORT");
    let ssh = shlex::split(ssh).context("--ssh has a quote that is not closed, or ends with a backslash")?;
    let folder = std::env::current_dir().ok().and_then(|folder| folder.into_os_string().into_string().ok());
    Ok(Login { ssh, destination: destination.into(), folder })
}

/// Returns the host that the destination stands for. The destination itself may be an alias.
pub fn host_name(login: &Login) -> Option<String> {
    value_of(&configuration(login), "hostname").map(String::from)
}

/// Returns the user's `ssh` with their options, then `options`, and then the destination.
pub(super) fn command(login: &Login, options: &[&str]) -> Command {
    let mut command = Command::new(login.ssh.first().map_or("ssh", String::as_str));
    command.args(login.ssh.iter().skip(1)).args(options).args(["--", &login.destination]);
    if let Some(folder) = login.folder.as_deref().filter(|folder| Path::new(folder).is_dir()) {
        command.current_dir(folder);
    }
    command
}

/// Returns a [`command`] that logs in. `ssh` takes the first value of a setting, so `settings` win over its files.
pub(super) fn login_command(login: &Login, flags: &[&str], settings: &[&str]) -> Command {
    let mut options = flags.to_vec();
    for setting in settings.iter().chain(&PLAIN_LOGIN) {
        options.extend(["-o", setting]);
    }
    command(login, &options)
}

/// Returns a login that runs `script` with `sh`, whatever the user's shell is there.
pub(super) fn script_command(login: &Login, script: &str) -> Command {
    let configuration = configuration(login);
    let known = RUNS_A_COMMAND.iter().filter(|(name, _)| value_of(&configuration, name).is_some());
    let known: Vec<String> = known.map(|(name, value)| format!("{name}={value}")).collect();
    // This login may use the user's master connection. It must not become the master, or the user's own logins would
    // have no forwardings.
    let mut settings = vec!["ControlMaster=no"];
    settings.extend(known.iter().map(String::as_str));
    let mut command = login_command(login, &["-T"], &settings);
    command.arg(format!("sh -c {}", shell_quoted(script)));
    command
}

/// Returns what `ssh -G` prints: a line for each setting, with its name in lower case. That makes no connection.
fn configuration(login: &Login) -> String {
    let printed = command(login, &["-G"]).stdin(Stdio::null()).output().map(|output| output.stdout);
    String::from_utf8_lossy(&printed.unwrap_or_default()).into()
}

fn value_of<'a>(configuration: &'a str, name: &str) -> Option<&'a str> {
    configuration.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
}
