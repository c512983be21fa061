//! Pools, tasks written in shell, and reading the records.

use std::process::Command;

use serde_json::Value;

pub use crate::world::*;

/// For a task's script: `await FILE` waits until the test makes that file, but not for ever.
const AWAIT: &str =
    r#"await() { n=0; until [ -e "$1" ]; do [ $((n += 1)) -lt 6000 ] || exit 99; sleep 0.02; done; }; "#;

pub fn nvcc() -> String {
    std::env::var("OUTBOARD_NVCC").expect("these tests need OUTBOARD_NVCC, which `cargo xtask test` sets")
}

impl World {
    /// Starts a server with each of the options, and joins it over TLS.
    pub fn pool<const N: usize>(&self, options: [&str; N]) -> [Server<'_>; N] {
        std::array::from_fn(|index| {
            let server = self.serve(&format!("server{index}"), options[index]);
            self.outboard(&format!("join {}", server.token("ada"))).ok();
            server
        })
    }

    /// Four GPUs on three servers, of two architectures.
    pub fn mixed_pool(&self) -> [Server<'_>; 3] {
        self.pool(["--simulate 2", "--simulate 1 --simulate-arch 8.0", "--simulate 1"])
    }

    /// `outboard map`, with a script that has its input in `$1`.
    pub fn map(&self, options: &str, script: &str, inputs: &str) -> Command {
        let mut command = self.script(&format!("map {options}"), script);
        command.args(["sh", "{}", ":::"]).args(inputs.split_whitespace());
        command
    }

    pub fn script(&self, arguments: &str, script: &str) -> Command {
        let mut command = self.outboard(&format!("{arguments} -- sh -c"));
        command.arg(format!("{AWAIT}{script}"));
        command
    }

    pub fn build(&self, arguments: &str) -> Command {
        let mut command = self.outboard(&format!("build {arguments}"));
        command.env("OUTBOARD_NVCC", nvcc());
        command
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        std::fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(Into::into).collect()
    }

    #[track_caller]
    pub fn await_lines(&self, name: &str, count: usize) -> Vec<String> {
        eventually(&format!("{name} has {count} lines"), || self.lines(name).len() >= count);
        self.lines(name)
    }

    /// The last job's tasks, or none if there is no job yet.
    pub fn tasks(&self) -> Vec<Value> {
        let shown = self.outboard("jobs show --json").end().out;
        serde_json::from_str::<Value>(&shown).map_or(Vec::new(), |job| job["tasks"].as_array().unwrap().clone())
    }

    /// One field of each of the last job's tasks.
    pub fn column(&self, field: &str) -> Vec<Value> {
        self.tasks().iter().map(|task| task[field].clone()).collect()
    }
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}
