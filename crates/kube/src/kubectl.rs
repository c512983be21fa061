//! Talking to a cluster through the user's kubectl, which knows every way of logging in.

use std::fmt;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::items;

/// The user's kubectl, fixed to one context and namespace.
#[derive(Serialize, Deserialize)]
pub struct Kubectl {
    /// `None` inside a pod, where kubectl uses the pod's own service account.
    context: Option<String>,
    namespace: Option<String>,
}

impl fmt::Display for Kubectl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the namespace {}", self.namespace.as_deref().unwrap_or("of this pod"))?;
        if let Some(context) = &self.context {
            write!(out, " of {context}")?;
        }
        Ok(())
    }
}

impl Kubectl {
    /// Fills in the current context and namespace where none is given. They are fixed now, since the user may switch
    /// to others while a job runs.
    pub fn new(context: Option<&str>, namespace: Option<&str>) -> Result<Kubectl> {
        let as_given = Kubectl { context: context.map(Into::into), namespace: namespace.map(Into::into) };
        let config: Value = serde_json::from_slice(&as_given.run(&["config", "view", "--output=json"])?)?;
        let Some(context) = context.or(config["current-context"].as_str()).filter(|name| !name.is_empty()) else {
            let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
            ensure!(
                is_in_pod,
                "kubectl has no current cluster; choose one with `kubectl config use-context`, or --context"
            );
            return Ok(as_given);
        };
        let Some(entry) = items(&config["contexts"]).find(|entry| entry["name"] == context) else {
            bail!("there is no context {context}; see `kubectl config get-contexts`");
        };
        let namespace = namespace.or(entry["context"]["namespace"].as_str()).unwrap_or("default");
        Ok(Kubectl { context: Some(context.into()), namespace: Some(namespace.into()) })
    }

    /// Runs kubectl, and returns its standard output.
    pub fn run(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.run_with_input(arguments, b"")
    }

    /// Runs kubectl with `input` on its standard input, and returns its standard output.
    ///
    /// Secrets belong in `input`, since every user of the machine can read the arguments.
    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = self.command();
        command.args(arguments);
        let mut child = command.spawn().context("cannot run kubectl, which must be installed and on PATH")?;
        let mut stdin = child.stdin.take().context("kubectl has no input")?;
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output()
        })?;
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            bail!("kubectl {} failed: {}", arguments[0], errors.trim().lines().last().unwrap_or(""));
        }
        Ok(output.stdout)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("kubectl");
        if let Some(context) = &self.context {
            command.arg(format!("--context={context}"));
        }
        if let Some(namespace) = &self.namespace {
            command.arg(format!("--namespace={namespace}"));
        }
        // Any flag about the connection makes kubectl ignore a pod's own account, so a pod gets no timeout.
        if self.context.is_some() {
            command.arg("--request-timeout=60s");
        }
        // Ctrl-C must not cut a request short, or we would not know which objects exist.
        command.process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}
