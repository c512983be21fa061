//! `map`'s options as words: those that a job keeps for when it is resumed, and those that were typed among its inputs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args as _, Command, FromArgMatches};
use outboard_jobs::ids::JobId;
use outboard_jobs::inputs;
use outboard_jobs::words::quoted;
use outboard_pool::servers;

use super::args::Args;

/// The options that a job does not keep. They are about the inputs or about one call, and not about how tasks run.
const NOT_KEPT: &[&str] = &[
    "arg-file",
    "from-csv",
    "commas",
    "null",
    "replace",
    "resume",
    "if-changed",
    "new-options",
    "dry-run",
    "json",
    "csv",
    "detach",
    "in-background",
    "no-progress",
];

/// A parsed command line of `map`.
pub struct CommandLine(ArgMatches);

fn definition() -> Command {
    Args::augment_args(Command::new("map").no_binary_name(true))
}

impl CommandLine {
    /// Parses the command line of this process.
    pub fn typed() -> Result<CommandLine> {
        Ok(CommandLine::parse_after(&[])?)
    }

    /// Parses the command line of this process, with `options` in front.
    fn parse_after(options: &[OsString]) -> Result<CommandLine, clap::Error> {
        let after_map = std::env::args_os().skip(2);
        definition().try_get_matches_from(options.iter().cloned().chain(after_map)).map(CommandLine)
    }

    /// Returns the options' values.
    pub fn args(&self) -> Result<Args> {
        Ok(Args::from_arg_matches(&self.0)?)
    }

    fn was_given(&self, option: &Arg) -> bool {
        self.0.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
    }

    /// Returns the options to keep with the job, each as one word. They hold no token, and mean the same in any folder.
    pub fn options_to_keep(&self) -> Result<Vec<OsString>> {
        let mut words = Vec::new();
        for option in definition().get_arguments().filter(|option| self.was_given(option)) {
            let Some(name) = option.get_long().filter(|name| !NOT_KEPT.contains(name)) else { continue };
            if !option.get_action().takes_values() {
                words.push(format!("--{name}").into());
                continue;
            }
            for value in self.0.get_raw(option.get_id().as_str()).into_iter().flatten() {
                let mut word = OsString::from(format!("--{name}="));
                match name {
                    "server" => word.push(server_names(value)?),
                    "state-dir" | "patch" => word.push(std::path::absolute(value)?),
                    _ => word.push(value),
                }
                words.push(word);
            }
        }
        Ok(words)
    }

    /// Adds the options that `job` has `kept`, except where a typed one takes their place.
    pub fn with_kept_options(self, job: JobId, kept: &[OsString]) -> Result<CommandLine> {
        let definition = definition();
        let excludes = |one: &Arg, other: &Arg| definition.get_arg_conflicts_with(one).contains(&other);
        let is_replaced = |word: &OsString| {
            let Some(option) = option_named(&definition, word) else { return false };
            let mut typed = definition.get_arguments().filter(|typed| self.was_given(typed));
            typed.any(|typed| typed == option || excludes(typed, option) || excludes(option, typed))
        };
        let added: Vec<OsString> = kept.iter().filter(|word| !is_replaced(word)).cloned().collect();
        if added.is_empty() {
            return Ok(self);
        }
        for names in added.iter().filter_map(|word| word.to_str()?.strip_prefix("--server=")) {
            ensure!(
                servers::parse_list(names, "--server").is_ok(),
                "job {job} ran on {names}, which is not in your saved pool; give its address with --server"
            );
        }
        let shown = quoted(&added);
        let merged = CommandLine::parse_after(&added).map_err(|_| {
            anyhow!("job {job} ran with {shown}, which does not go with these options; add --new-options")
        })?;
        crate::output::note(format!("job {job} keeps its options {shown}"));
        Ok(merged)
    }
}

/// Returns a value of `--server`, without tokens.
fn server_names(value: &OsStr) -> Result<String> {
    let addresses = servers::parse_list(value.to_str().context("--server is not UTF-8")?, "--server")?;
    Ok(addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
}

/// Returns the option that `word` gives, as in `--jobs`, `--jobs=4`, `-j` and `-j4`.
fn option_named<'a>(definition: &'a Command, word: &OsStr) -> Option<&'a Arg> {
    let mut options = definition.get_arguments();
    match word.as_bytes() {
        [b'-', b'-', rest @ ..] => {
            let name = rest.split(|byte| *byte == b'=').next()?;
            options.find(|option| option.get_long().is_some_and(|long| long.as_bytes() == name))
        }
        // A dash and then a digit is a negative number, and no option.
        [b'-', letter, digits @ ..] if letter.is_ascii_alphabetic() && digits.iter().all(u8::is_ascii_digit) => {
            options.find(|option| option.get_short() == Some(char::from(*letter)))
        }
        _ => None,
    }
}

/// Refuses an option of `map` that stands after `:::`, where it would be taken for an input.
pub fn refuse_among_inputs(words: &[OsString]) -> Result<()> {
    let definition = definition();
    let mut inputs = words.iter().skip_while(|word| !inputs::is_separator(word));
    match inputs.find(|word| option_named(&definition, word).is_some()) {
        None => Ok(()),
        Some(word) => bail!(
            "{} is an option of map, and stands among the inputs; put it before the command, or if it is an input, \
             give the inputs in a file",
            word.display()
        ),
    }
}
