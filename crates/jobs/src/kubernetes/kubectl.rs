//! Talking to a cluster through the user's kubectl, which knows every way of logging in.

use std::fmt;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize)]
pub struct Kubectl {
    /// Absent inside a pod, where kubectl uses the pod's own account.
    context: Option<String>,
    namespace: Option<String>,
}

impl fmt::Display for Kubectl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the namespace {}", self.namespace.as_deref().unwrap_or("of this pod"))?;
        self.context.iter().try_for_each(|context| write!(out, " of {context}"))
    }
}

impl Kubectl {
    /// Settles the context and namespace now, as the user may switch to others while the job runs.
    pub fn pin(context: Option<&str>, namespace: Option<&str>) -> Result<Kubectl> {
        let given = Kubectl { context: context.map(Into::into), namespace: namespace.map(Into::into) };
        let config: Value = serde_json::from_slice(&given.run(&["config", "view", "--output=json"], b"")?)?;
        let Some(context) = context.or(config["current-context"].as_str()).filter(|name| !name.is_empty()) else {
            let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
            ensure!(
                in_pod,
                "kubectl has no current cluster; choose one with `kubectl config use-context`, or --context"
            );
            return Ok(given);
        };
        let entry = config["contexts"].as_array().into_iter().flatten().find(|entry| entry["name"] == context);
        let entry =
            entry.with_context(|| format!("there is no context {context}; see `kubectl config get-contexts`"))?;
        let namespace = namespace.or(entry["context"]["namespace"].as_str()).unwrap_or("default");
        Ok(Kubectl { context: Some(context.into()), namespace: Some(namespace.into()) })
    }

    /// Its standard output. Secrets go in `input`, as arguments can be read by every user of the machine.
    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new("kubectl");
        command.args(self.context.iter().map(|context| format!("--context={context}")));
        command.args(self.namespace.iter().map(|namespace| format!("--namespace={namespace}")));
        // Any flag about the connection makes kubectl ignore a pod's own account.
        command.args(self.context.as_ref().map(|_| "--request-timeout=60s")).args(arguments);
        // Ctrl-C must not cut a request short, or we would not know what exists.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run kubectl, which must be installed and on PATH")?;
        let mut stdin = child.stdin.take().context("kubectl has no input")?;
        let output = std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output()
        })?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "kubectl {} failed: {}",
            arguments[0],
            errors.trim().lines().last().unwrap_or("")
        );
        Ok(output.stdout)
    }
}
