//! Setting a server up on another machine, with one token for this user, and taking that token back.

use std::fs::File;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use outboard_base::folders;
use outboard_base::stored::{self, Stored};
use outboard_base::text::shell_quoted;
use outboard_base::units::hex;
use outboard_pool::servers::{Login, SshToken};
use serde::{Deserialize, Serialize};

use super::enrolment::{Enrolment, MARK, NAME_PREFIX};
use super::login::script_command;

/// The exit status by which `ssh` tells its own failure from that of the remote command.
const SSH_FAILED_STATUS: i32 = 255;
const CANNOT_RUN_SSH: &str = "cannot run ssh; install OpenSSH's client, or name it with --ssh";

/// The file that holds the name of this user's tokens on the servers that they set up. As the name stays the same, a
/// token that was made and never saved is replaced by the next.
#[derive(Default, Serialize, Deserialize)]
struct ClientFile {
    token_name: String,
}

impl Stored for ClientFile {
    const FORMAT: u32 = 1;
}

/// Returns the name of this user's tokens, which is made up on first use.
fn token_name() -> Result<String> {
    stored::update(&folders::config()?.join("client.json"), |file: &mut ClientFile| {
        if file.token_name.is_empty() {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let host = host.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            // Machines that have the same name must not replace each other's tokens.
            file.token_name = format!("{NAME_PREFIX}{host}-{}", hex(&outboard_base::random::<3>()?));
        }
        Ok(file.token_name.clone())
    })
}

/// Copies this program to `folder` on the other machine and runs `outboard enrol` there, with one login. `saved`
/// describes the tokens that this user has already, as [`super::enrolment::describe_saved`] does.
pub fn enrol(login: &Login, folder: &str, saved: &[String], serve_arguments: &[String]) -> Result<Enrolment> {
    let machine = format!("Linux {}", std::env::consts::ARCH);
    let mut arguments = vec![token_name()?];
    arguments.extend(saved.iter().map(|token| format!("--saved={token}")));
    arguments.push("--".into());
    arguments.extend_from_slice(serve_arguments);
    let script = format!(
        "set -e; umask 077; kind=$(uname -sm); \
         if [ \"$kind\" != '{machine}' ]; then \
         echo \"outboard: that machine is $kind, and this program is for {machine}; install Outboard there\" >&2; \
         exit 1; fi; \
         if ldd --version 2>&1 | grep -q musl; then \
         echo 'outboard: that machine has musl, as Alpine does, and Outboard needs glibc; use Debian or Ubuntu' >&2; \
         exit 1; fi; \
         d={}; mkdir -p \"$d\"; cat > \"$d/.new$$\"; chmod 700 \"$d/.new$$\"; mv \"$d/.new$$\" \"$d/outboard\"; \
         exec \"$d/outboard\" enrol {}",
        shell_quoted(folder),
        quoted_words(arguments.iter().map(String::as_str))
    );
    let mut command = script_command(login, &script);
    command.stdin(File::open("/proc/self/exe")?).stderr(Stdio::inherit());
    let output = command.output().context(CANNOT_RUN_SSH)?;
    // A login script may print too.
    let printed = String::from_utf8_lossy(&output.stdout);
    match printed.lines().find_map(|line| line.split_once(MARK)) {
        Some((_, json)) => serde_json::from_str(json).ok().context("the other machine's answer is malformed"),
        None if output.status.code() == Some(SSH_FAILED_STATUS) => {
            bail!("cannot log in to {0}; check that `ssh {0}` works", login.destination)
        }
        None => bail!("cannot start a server on {}, for the reason above", login.destination),
    }
}

/// Revokes a token in its server's state folder, so the server need not run.
pub fn revoke(SshToken { login, name, program, state_dir }: &SshToken) -> Result<()> {
    let script = quoted_words([program, "token", "revoke", "--state-dir", state_dir, "--", name]);
    let output = script_command(login, &script).stdin(Stdio::null()).output().context(CANNOT_RUN_SSH)?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.lines().next_back().unwrap_or("ssh failed"));
    Ok(())
}

fn quoted_words<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    words.into_iter().map(shell_quoted).collect::<Vec<_>>().join(" ")
}
