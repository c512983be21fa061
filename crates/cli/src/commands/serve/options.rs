//! The options that a server remembers: all but those that say where and how it is started.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::parser::ValueSource;
use outboard_base::stored::{self, Stored};
use outboard_server::state_dir::StateDir;
use serde::{Deserialize, Serialize};

/// The ids of the arguments that are not remembered.
const FORGOTTEN: &[&str] = &["detach", "state_dir", "new_options", "join", "role", "restarted", "check"];
/// The ids of the arguments that are paths. The next server may be started in another folder.
const PATHS: &[&str] = &["spill", "jit_cache"];

/// The file `options.json`.
#[derive(Default, Serialize, Deserialize)]
struct OptionsFile {
    options: Vec<String>,
}

impl Stored for OptionsFile {
    const FORMAT: u32 = 1;
}

fn path(state_dir: &StateDir) -> PathBuf {
    state_dir.path().join("options.json")
}

/// Returns the options to remember among the `arguments` of the command `serve`, each as one word.
pub fn given(serve: clap::Command, arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<String>> {
    let matches = serve.clone().try_get_matches_from(arguments)?;
    let mut options = Vec::new();
    for argument in serve.get_arguments() {
        let id = argument.get_id().as_str();
        let Some(name) = argument.get_long() else { continue };
        if FORGOTTEN.contains(&id) || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        if !argument.get_action().takes_values() {
            options.push(format!("--{name}"));
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten() {
            let value = if PATHS.contains(&id) { std::path::absolute(value)?.into() } else { value.to_owned() };
            let value = value.into_string().map_err(|_| anyhow!("--{name} is not UTF-8; give another path"))?;
            options.push(format!("--{name}={value}"));
        }
    }
    Ok(options)
}

/// Returns the options of the latest server in `state_dir`.
pub fn remembered(state_dir: &StateDir) -> Result<Vec<String>> {
    Ok(stored::load::<OptionsFile>(&path(state_dir))?.options)
}

/// Stores the options of a server that has started. A failure is only logged, as a server must start on a full disk.
pub fn remember(state_dir: &StateDir, options: &[String]) {
    if remembered(state_dir).is_ok_and(|known| known == options) {
        return;
    }
    let file = OptionsFile { options: options.into() };
    if let Err(error) = state_dir.reserve().lend(|| stored::save(&path(state_dir), &file)) {
        log::warn!("the server's options are not remembered: {error}");
    }
}
